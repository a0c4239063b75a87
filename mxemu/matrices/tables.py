"""A matrix in text, as spreadsheets, pandas, MATLAB and people write it."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

import numpy as np

from mxemu.errors import InputError
from mxemu.formats import Array, Format
from mxemu.matrices.dialect import find_dialect, split_cells
from mxemu.matrices.layout import find_layout
from mxemu.matrices.npy import check_size
from mxemu.matrices.options import GIVE_FORMAT, SETTLE_BITS, SETTLE_HEADER, Options
from mxemu.matrices.text import Line, Lines, batches, content, described, doubt, fault, quoted
from mxemu.matrices.words import FieldError, looks_like_word, parse_values, parse_words

_SAMPLE_LINES = 200
_HEX = re.compile(r"[0-9a-fA-F]+")
_PREFIXED = re.compile(r"0[xX][0-9a-fA-F]+|0[bB][01]{4,}")
# Octave says only in comments that its rows are not those of one matrix.
_OCTAVE = re.compile(r"\s*[#%] (name: \w+$|ndims: |type: .*(matrix|scalar|range|struct|cell|string))")
_NOT_PLAIN = re.compile(" (ndims|type: .*(sparse|diag|permut|range|struct|cell|string))")


def read_text_matrix(path: Path, options: Options) -> tuple[Array, list[str]]:
    """The matrix, and a description of each part of the file that was taken for no data."""
    hollow: dict[str, Line] = {}
    with Lines(path) as lines:
        rows = _rows(lines, hollow)
        sample = next(batches(islice(rows, _SAMPLE_LINES)), [])
        sample += islice(rows, max(4 - len(sample), 0))
        if not sample:
            raise InputError("it has no row of numbers")
        separator, decimal = find_dialect(path, sample, options)
        start, labelled = find_layout(path, sample, separator, options)
        first, cells = sample[start], split_cells(sample[start].text, separator)
        width = len(cells) - labelled
        matrix = read_rows(path, chain(sample[start:], rows), width, options, separator, decimal, labelled)
    # pandas writes a row of NaN as bare separators, and a spreadsheet a wide number as hashes.
    for kind, line in hollow.items():
        if width == 1 if kind == "hashes" else line > first:
            doubt(path, line.number, f"{quoted(line.text)} is skipped; if it is a row, fill it with numbers")
    if options.header is None and _begins_with_size(matrix):
        cause = f"{quoted(first.text)} is read as data, and could be the size of the rest"
        doubt(path, first.number, f"{cause}; {SETTLE_HEADER}")
    skipped = described(sample[:start]) + [f"the row labels ({quoted(cells[0])}, ...)"] * labelled
    return matrix, skipped + ["an empty last column"] * first.text.endswith(",")


def _rows(lines: Lines, hollow: dict[str, Line]) -> Iterator[Line]:
    """The lines with content. `hollow` gains the last inner line of "separators", and of "hashes"."""
    keys: set[str] = set()
    gap = None
    for line in lines.whole():
        if text := content(line.text):
            hollow |= {"separators": gap} if gap else {}
            yield Line(line.number, text)
        elif re.fullmatch(r'\s*[,;"]+', line.text):
            gap = line
        elif re.fullmatch(r"\s*#{3,20}", line.text):
            hollow["hashes"] = line
        elif "%%matrixmarket" in line.text.lower():
            raise InputError(f"Matrix Market's banner must come first, and is in line {line.number}")
        elif match := _OCTAVE.match(line.text):
            if (key := match[1][:4]) in keys or _NOT_PLAIN.search(line.text):
                raise InputError("Octave text with other or more than one plain matrix; use save -v7")
            keys.add(key)


def read_rows(
    path: Path,
    lines: Iterable[Line],
    width: int,
    options: Options,
    separator: str | None = None,
    decimal: str = ".",
    labelled: bool = False,
) -> Array:
    """Lines of `width` numbers each, after any label. Any other line is an error."""
    parts: list[Array] = []
    first = size = 0
    for batch in batches(lines):
        first = first or batch[0].number
        cells: list[str] = []
        for line in batch:
            if len(row := split_cells(line.text, separator)[labelled:]) != width:
                cause = f"{len(row)} entries, where line {first} has {width}: {quoted(line.text)}"
                raise fault(path, line.number, cause + _advice(options, line in batch[1:2] and not parts))
            cells += row
        try:
            if not parts:
                fmt = _format_of_words(path, first, cells, options)
            parts.append(parse_words(cells, fmt).view(fmt.dtype) if fmt else parse_values(cells, decimal))
        except FieldError as error:
            index, column = divmod(error.index, width)
            advice = _advice(options, batch[index].number == first, not column and not labelled and width > 1)
            cause = f"in column {column + 1 + labelled}, {error}{advice}"
            raise fault(path, batch[index].number, cause) from None
        check_size((size := size + len(batch), width), 16, "the matrix")
    return np.concatenate(parts or [np.empty(0)]).reshape(-1, width)


def _advice(options: Options, on_top: bool, at_left: bool = False) -> str:
    header = "; --header skips a first row" * (on_top and options.header is None)
    return header + "; --labels skips a first column" * (at_left and options.labels is None)


def _format_of_words(path: Path, line: int, cells: list[str], options: Options) -> Format | None:
    """The format, if the cells are bit patterns, and None if they are values."""
    fmt, bits = options.fmt, options.bits
    if bits is False:
        return None
    all_hex, lengths = all(map(_HEX.fullmatch, cells)), set(map(len, cells))
    digits = lengths.pop() if all_hex and len(lengths) == 1 else 0
    # One --bits serves all of a command's files, so it lets a file of nothing but values through.
    asked = bits and (all_hex or any(looks_like_word(cell, fmt) for cell in cells))
    lettered = digits in (2, 4, 8, 16) and any(re.search("(?i)[a-df]|^e|e$", cell) for cell in cells)
    if asked or lettered or any(map(_PREFIXED.fullmatch, cells[:1000])):
        if fmt is None:
            raise FieldError(0, f"{quoted(cells[0])} is a bit pattern, which needs its format; {GIVE_FORMAT}")
        return fmt
    if fmt and digits == fmt.bits > 4 and set("".join(cells)) <= set("01"):
        return fmt
    cause = f"{quoted(cells[0])} could be a value or a bit pattern"
    if digits in (8, 16, 32, 64) or (digits in (2, 4, 6) and re.search("(?i)e| 0", " " + " ".join(cells))):
        raise FieldError(0, f"{cause}; {SETTLE_BITS}")
    if fmt and digits == 2 * fmt.dtype.itemsize and fmt.bits >= 6:
        doubt(path, line, f"{cause}, and is read as a value; {SETTLE_BITS}")
    return None


def _begins_with_size(matrix: Array) -> bool:
    """Whether the first row counts the rest: as rows and columns, or as a sparse matrix's triplets."""
    count, width, size = len(matrix) - 1, matrix.shape[1], matrix[0].tolist()
    if matrix.dtype != np.float64 or count < 2 or width > 3:
        return False
    fractional = (np.trunc(matrix) != matrix).any(axis=0).tolist()
    if width == 2:
        return bool(sorted(size) == sorted([count, 2]))
    return bool(size[-1] == count and fractional == [False] * (width - 1) + [True])
