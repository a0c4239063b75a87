"""A matrix in text, as spreadsheets, pandas, MATLAB and people write it."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

import numpy as np

from mxemu.errors import InputError
from mxemu.formats import Array, Format
from mxemu.matrices.dialect import Dialect, find_dialect
from mxemu.matrices.npy import check_size
from mxemu.matrices.text import Line, Lines, batches, fault, open_text, quoted
from mxemu.matrices.words import FieldError, looks_numeric, parse_words, stands_for_number, value_of

_SAMPLE_LINES = 200
_PLAIN = re.compile(r"[0-9eE.+-]*")
_HEX = re.compile(r"[0-9a-fA-F]+")
_PREFIXED = re.compile(r"0[xX][0-9a-fA-F]+|0[bB][01]{4,}")
_OCTAVE_PART = re.compile(r"\s*# (name:|ndims:|nnz:|type: (range|diag|double_range|permutation))")
GIVE_FORMAT = "give one format with --fmt (in Python, fmt)"
SETTLE_BITS = "say which with --values or --bits (in Python, bits=False or True)"
_SETTLE_HEADER = "say which with --header or --no-header (in Python, header=True or False)"

Row = tuple[int, list[str]]


@dataclass(frozen=True)
class _Layout:
    first_line: int
    width: int
    labelled: bool
    """Whether each row begins with its number or name."""


def read_text_matrix(
    path: Path, fmt: Format | None, bits: bool | None, header: bool | None, decimal: str | None
) -> Array:
    _refuse_other_layouts(path)
    with Lines(path) as lines:
        sample = next(batches(islice(lines, _SAMPLE_LINES)), [])
        sample += islice(lines, max(4 - len(sample), 0))
    dialect = find_dialect(path, sample, decimal)
    layout = _find_layout(path, sample, dialect, header)
    parts: list[Array] = []
    with Lines(path) as lines:
        for batch in batches(line for line in lines if line.number >= layout.first_line):
            rows = list(_rows(path, batch, dialect, layout))
            fields = list(chain.from_iterable(fields for _, fields in rows))
            try:
                if not parts:
                    words_of = _format_of_words(fields, fmt, bits)
                parts.append(
                    parse_words(fields, words_of).view(words_of.dtype)
                    if words_of
                    else _values(fields, dialect)
                )
            except FieldError as error:
                row, column = divmod(error.index, layout.width)
                raise fault(
                    path, rows[row][0], f"in column {column + 1 + layout.labelled}, {error}"
                ) from None
            check_size((sum(map(len, parts)) // layout.width, layout.width), 16, "the matrix")
    return np.concatenate(parts).reshape(-1, layout.width)


def _refuse_other_layouts(path: Path) -> None:
    """Matrix Market and Octave say only in comments that their rows are not those of one matrix."""
    with open_text(path) as stream:
        start = stream.read(100)
        if "%matrixmarket" in start.lower():
            raise InputError("a Matrix Market file; read it with scipy.io.mmread, and save it as .npy")
        stream.seek(0)
        if "# Created by Octave" in start and sum(1 for line in stream if _OCTAVE_PART.match(line)) > 1:
            raise InputError("Octave text with more than one plain matrix; save it with save -v7")


def _find_layout(path: Path, sample: list[Line], dialect: Dialect, header: bool | None) -> _Layout:
    """Title rows and a header row come first. The rest are numbers, perhaps after a column of labels."""
    rows = [(line.number, dialect.fields(line.text) or [""]) for line in sample]
    start = next(
        (index for index, (_, fields) in enumerate(rows) if not _is_heading(fields, rows[-1][1])), None
    )
    if start is None:
        raise InputError("it has no row of numbers")
    while start and rows[start - 1][1] == [""]:
        start -= 1
    line, fields = rows[start]
    heading = rows[start - 1][1] if start else None
    is_labelled_by_numbers = _counts_up(fields[1:]) and not fields[0]
    if is_labelled_by_numbers or (header and (heading is None or len(heading) != len(fields))):
        heading, start = fields, start + 1
    elif header is None and len(heading or ()) != len(fields) and _may_be_labels(fields, rows[start + 1 :]):
        raise fault(
            path, line, f"{', '.join(fields[:3])}... could be column labels or data; {_SETTLE_HEADER}"
        )
    if start == len(rows):
        raise InputError("it has a header and no row of numbers")
    line, fields = rows[start]
    # Commas and spaces also occur in titles, so for them a longer heading proves nothing by itself.
    if heading and len(heading) > len(fields) and (dialect.is_unmistakable or sample[start].text[-1] == ","):
        raise fault(path, line, f"{len(fields)} entries, where the header has {len(heading)}")
    labelled = _has_labels(heading, rows[start:])
    return _Layout(line, len(fields) - labelled, labelled)


def _is_heading(fields: list[str], last: list[str]) -> bool:
    """A row with a typing error is not a heading, so it is reported and never dropped."""
    if len(fields) == len(last) > 1 and all(map(_is_number, fields[1:])):
        return False
    if len(fields) != len(last) and not _is_number(fields[0]):
        return sum(map(_is_number, fields)) <= max(len(fields) // 2, 1) and not stands_for_number(fields[0])
    return not any(_is_number(field) or stands_for_number(field) for field in fields)


def _is_number(field: str) -> bool:
    return looks_numeric(field.replace(",", ".")) or bool(re.fullmatch("[a-fA-F]{2}", field))


def _counts_up(fields: Iterable[str]) -> bool:
    fields = list(fields)
    return bool(fields) and fields in (
        [str(n) for n in range(first, first + len(fields))] for first in (0, 1)
    )


def _integers(rows: list[Row]) -> list[bool]:
    return [field.lstrip("+-").isdigit() for _, fields in rows for field in fields]


def _may_be_labels(first: list[str], rest: list[Row]) -> bool:
    """pandas heads its columns 0, 1, 2 and people 1, 2, 3, but small examples begin that way too."""
    if not _counts_up(first) or _counts_up(chain(first, *(fields for _, fields in rest))):
        return False
    if first[0] == "0":
        return len(first) > 2 or not all(_integers(rest))
    return len(first) > 2 and not any(_integers(rest))


def _has_labels(heading: list[str] | None, rows: list[Row]) -> bool:
    firsts, width = [fields[0] for _, fields in rows], len(rows[0][1])
    if width < 2:
        return False
    if heading and len(heading) == width and re.fullmatch(r"|Unnamed: 0|index|idx|id|row", heading[0], re.I):
        return True
    if heading and len(heading) == width - 1 and _counts_up(firsts) and not all(_integers(rows)):
        return True
    return len(rows) > 1 and all(
        first and not _is_number(first) and not stands_for_number(first) for first in firsts
    )


def _rows(path: Path, batch: list[Line], dialect: Dialect, layout: _Layout) -> Iterator[Row]:
    for line in batch:
        fields = dialect.fields(line.text)[layout.labelled :]
        if len(fields) != layout.width:
            cause = f"{len(fields)} entries, where line {layout.first_line} has {layout.width}"
            raise fault(path, line.number, f"{cause}: {quoted(line.text)}")
        yield line.number, fields


def _format_of_words(fields: list[str], fmt: Format | None, bits: bool | None) -> Format | None:
    """The format, if the fields are bit patterns, and None if they are values."""
    if bits is False:
        return None
    is_words = any(map(_PREFIXED.fullmatch, fields[:1000]))
    if not is_words and all(map(_HEX.fullmatch, fields)):
        lengths = set(map(len, fields))
        digits = lengths.pop() if len(lengths) == 1 else 0
        has_letters = any(re.search("[a-dfA-DF]|^[eE]|[eE]$", field) for field in fields)
        is_words = bool(bits) or (has_letters and digits in (2, 4, 8, 16))
        odd = any(field[0] == "0" or not field.isdigit() for field in fields)
        if not is_words and (digits in (8, 16, 32, 64) or (digits in (2, 4, 6) and odd)):
            if fmt and digits == fmt.bits > 4 and set("".join(fields)) <= set("01"):
                return fmt
            raise FieldError(0, f"{quoted(fields[0])} could be a value or a bit pattern; {SETTLE_BITS}")
    if is_words and fmt is None:
        raise FieldError(0, f"{quoted(fields[0])} is a bit pattern, which needs its format; {GIVE_FORMAT}")
    return fmt if is_words else None


def _values(fields: list[str], dialect: Dialect) -> Array:
    fields = dialect.with_points(fields)
    # NumPy would also take underscores and other scripts' digits, so it gets only plain fields.
    if _PLAIN.fullmatch("".join(fields)):
        try:
            if np.isfinite(values := np.array(fields, np.float64)).all():
                return values
        except ValueError:
            pass
    return np.array([_value(index, field) for index, field in enumerate(fields)], np.float64)


def _value(index: int, field: str) -> float:
    try:
        value = value_of(field)
    except InputError as error:
        raise FieldError(index, str(error)) from None
    if value is not None:
        return value
    if not field:
        raise FieldError(index, "the entry is empty; write 0 or nan")
    advice = "; with bit patterns, pass --bits (in Python, bits=True)" * bool(_HEX.fullmatch(field))
    raise FieldError(index, f"{quoted(field)} is not a number{advice}")
