"""The lines of text files, as editors, shells and spreadsheets save them."""

import gzip
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from mxemu.errors import FileFormatError, FileWarning
from mxemu.files import open_binary
from mxemu.matrices.npy import reading
from mxemu.ops.arrays import warn

MAX_LINE = 1 << 26
GZIP_MAGIC = b"\x1f\x8b"
PADDING = " \t\n\ufeff\xa0\u200b\x1a"

_BATCH_CHARACTERS = 1 << 20
_SNIFF_BYTES = 1 << 14
# A spreadsheet's #N/A, #DIV/0! or ##### stands for a number, so it must not pass for a comment.
_ERROR_CODE = r"""(N/?[ADV]|[^\s#,;]{2,12}[!?])($|[\t,;|"]| +[-+\da-fA-F])"""
_HASH = rf"#(?!{_ERROR_CODE}|##+[,;|\t]|###+ [-+., \da-fA-FpxX]+$)"
_COMMENT = re.compile(rf'^ *"?({_HASH}|%|//|```).*|(?<=[\s,;])(?!#{{3,}}$)({_HASH}|//).*')


class Line(NamedTuple):
    number: int
    text: str


class Place(NamedTuple):
    """Where to resume reading: a stream's position, and how many lines lie before it."""

    position: int = 0
    lines: int = 0


def fault(path: object, line: int, cause: object) -> FileFormatError:
    return FileFormatError(f"{path}, line {line}: {cause}")


def doubt(path: object, line: int, cause: object) -> None:
    warn(f"{path}, line {line}: {cause}", FileWarning)


def quoted(field: object) -> str:
    text = repr(field)
    return text if len(text) <= 70 else f"{text[:60]}..."


def described(lines: Iterable[Line]) -> list[str]:
    return [f"line {line.number} ({quoted(line.text.strip())})" for line in lines]


def first_bytes(path: Path) -> bytes:
    with open_binary(path) as stream:
        return stream.read(_SNIFF_BYTES)


def _decoded(start: bytes) -> str:
    return start.decode(json.detect_encoding(start), "replace")


def first_text(path: Path) -> str:
    """The first line that is no comment, or as much of it as lies near the start of the file."""
    lines = (line.strip(PADDING) for line in _decoded(first_bytes(path)).splitlines())
    return next((line for line in lines if line and not _COMMENT.match(line)), "")


def is_text(start: bytes) -> bool:
    return start.startswith(GZIP_MAGIC) or "\0" not in _decoded(start)


def content(text: str) -> str:
    """A line without its comment, or "" if that leaves nothing but separators."""
    if ("#" in text or "/" in text or "%" in text or "`" in text) and not text.lstrip().startswith("{"):
        text = _COMMENT.sub("", text).rstrip()
    # pandas writes a NaN in a single column as "", which is no blank line.
    return text if text.strip(' \t,;"') or text == '""' else ""


class Lines(ExitStack):
    """The lines of a file, gzipped or not, that have any `content`. Use it in a `with` statement."""

    def __init__(self, path: Path, start: Place | None = None) -> None:
        super().__init__()
        position, self._number = start or Place()
        self._path = path
        opener = gzip.open if first_bytes(path).startswith(GZIP_MAGIC) else open
        with reading(path), opener(path, "rb") as stream:
            encoding = json.detect_encoding(stream.read(4))
        # Numbers are ASCII, so a title or comment in a legacy encoding does no harm.
        self._stream = self.enter_context(opener(path, "rt", encoding=encoding, errors="replace"))
        self._stream.seek(position)

    def __iter__(self) -> Iterator[Line]:
        return (Line(line.number, text) for line in self.whole() if (text := content(line.text)))

    def whole(self) -> Iterator[Line]:
        """Every line, with its comment."""
        with reading(self._path):
            while text := self._stream.readline(MAX_LINE + 1):
                self._number += 1
                if len(text) > MAX_LINE:
                    raise fault(self._path, self._number, f"longer than the limit of {MAX_LINE:,} characters")
                # A leading tab is kept: it can stand for an empty first field.
                yield Line(self._number, text.lstrip("\ufeff").rstrip(PADDING))

    @property
    def place(self) -> Place:
        return Place(self._stream.tell(), self._number)


def batches(lines: Iterable[Line]) -> Iterator[list[Line]]:
    """Consecutive lines, about a megabyte at a time."""
    batch: list[Line] = []
    size = 0
    for line in lines:
        batch.append(line)
        size += len(line.text)
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
