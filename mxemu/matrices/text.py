"""Lines and fields of text files, as editors, shells and spreadsheets save them."""

import codecs
import csv
import io
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

from mxemu.errors import FileFormatError
from mxemu.files import open_binary

MAX_LINE = 1 << 26
_BATCH_CHARACTERS = 1 << 20
_SNIFF_BYTES = 1 << 14

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)
_PADDING = " \t\n\ufeff\xa0\u200b\x1a"
# A spreadsheet's #N/A, #DIV/0! or ##### stands for a number, so its row must not pass for a comment.
_HASH = r"""#(?!(N/?[ADV]|[^\s#,;]{2,12}[!?])($|[\t,;"]| +[-+\d])|#{2,}[,;\t])"""
_COMMENT = re.compile(rf'^"?({_HASH}|%|//|```).*|(?<=[\s,;])({_HASH}|//).*')


class Line(NamedTuple):
    number: int
    text: str


class Place(NamedTuple):
    """Where to resume reading: a stream's position, and how many lines lie before it."""

    position: int = 0
    lines: int = 0


def fault(path: object, line: int, cause: object) -> FileFormatError:
    return FileFormatError(f"{path}, line {line}: {cause}")


def quoted(field: object) -> str:
    text = repr(field)
    return text if len(text) <= 70 else f"{text[:60]}..."


def first_bytes(path: Path) -> bytes:
    with open_binary(path) as stream:
        return stream.read(_SNIFF_BYTES)


def open_text(path: Path) -> TextIO:
    encoding = _encoding(first_bytes(path))
    # Numbers are ASCII, so a title or comment in a legacy encoding does no harm.
    return io.TextIOWrapper(open_binary(path), encoding, errors="replace")


def first_text(path: Path) -> str:
    """The first line that is no comment, or as much of it as lies near the start of the file."""
    start = first_bytes(path)
    lines = (line.strip(_PADDING) for line in start.decode(_encoding(start), "replace").splitlines())
    return next((line for line in lines if line and not _COMMENT.match(line)), "")


def is_text(start: bytes) -> bool:
    return "\0" not in start.decode(_encoding(start), "replace")


def _encoding(start: bytes) -> str:
    return next((name for mark, name in _MARKS if start.startswith(mark)), "utf-8")


class Lines:
    """A file's lines without padding, comments or blank lines. Use it in a `with` statement."""

    def __init__(self, path: Path, start: Place | None = None) -> None:
        position, self._number = start or Place()
        self._path = path
        self._stream = open_text(path)
        self._stream.seek(position)

    def __enter__(self) -> "Lines":
        return self

    def __exit__(self, *_: object) -> None:
        self._stream.close()

    def __iter__(self) -> Iterator[Line]:
        while text := self._stream.readline(MAX_LINE + 1):
            self._number += 1
            if len(text) > MAX_LINE:
                raise fault(self._path, self._number, f"longer than the limit of {MAX_LINE:,} characters")
            # A leading tab is kept: it can stand for an empty first field.
            text = text.lstrip("\ufeff").rstrip(_PADDING)
            marked = "#" in text or "/" in text or "%" in text or "`" in text
            if marked and not text.lstrip().startswith("{"):
                text = _COMMENT.sub("", text.lstrip(" ")).rstrip()
            # pandas writes a NaN in a single column as "", which is no blank line.
            if text.strip(' \t,;"') or text == '""':
                yield Line(self._number, text)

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


def split_fields(text: str, separator: str | None) -> list[str]:
    """A line's fields without quotes, padding or empty ones at the end. None separates by white space."""
    if separator is None:
        return [field.strip("\"'") for field in text.split()] if '"' in text or "'" in text else text.split()
    try:
        quotes = '"' in text
        fields = next(csv.reader([text], delimiter=separator, skipinitialspace=True)) if quotes else None
    except csv.Error:
        fields = None
    fields = [field.strip(_PADDING + "'") for field in fields or text.split(separator)]
    while len(fields) > 1 and not fields[-1]:
        fields.pop()
    return fields
