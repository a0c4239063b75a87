"""A matrix in text, as spreadsheets, pandas, R, NumPy and MATLAB save it."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import numpy as np

from mxemu.errors import FileFormatError, InputError
from mxemu.io.matrices import printed
from mxemu.io.matrices.cells import SPACES, split_cells, without_empty_end
from mxemu.io.matrices.grammar import EMPTY_ROW, MatrixLayout, counts_up, find_layout, is_row_of
from mxemu.io.matrices.npy import check_size
from mxemu.io.matrices.options import GIVE_FORMAT, SETTLE_BITS, SETTLE_DECIMAL, ReadOptions, skip_advice
from mxemu.io.matrices.text import PADDING, Line, Lines, batches, quoted, without_comment
from mxemu.io.matrices.words import FieldError, is_value, looks_like_word, parse_values, parse_words
from mxemu.model.formats import Array, Format
from mxemu.ops.shapes import refuse_oversized

_ONLY_HASHES = re.compile(r'\s*"?#{3,}"?\s*')
_PREFIXED_WORD = re.compile(r"0[xX][0-9a-fA-F]+")
# It searches cells that are joined by spaces.
_ZERO_PADDED = re.compile(r" ([-+]?0\d+) ")
_COMMA_NOT_OF_THOUSANDS = re.compile(r",(?!\d{3}(?![\deE]))")
# What a line costs in memory, besides its characters.
_BYTES_PER_LINE = 200


@dataclass(frozen=True)
class MatrixFile:
    """An array that was read, and what else its file held."""

    values: Array
    is_text: bool = False
    skipped: tuple[str, ...] = ()
    """A description of each part that was taken for no data."""
    overruled: tuple[str, ...] = ()
    """The options without which more of the file's numbers would be rows or columns."""


def read_text_matrix(path: Path, options: ReadOptions) -> MatrixFile:
    every_line, is_of_octave = read_lines(path)
    if is_of_octave and options.header is None:
        options = replace(options, header=False)
    passed_over = [line for line in every_line if line.number <= options.skip]
    lines = every_line[len(passed_over) :]
    if not lines:
        raise InputError("it has no row of numbers")

    layout = find_layout(lines, options)
    table = NumberTable(lines[layout.start :], layout, options)
    values = table.read()

    skipped = [str(line) for line in passed_over + lines[: layout.start]]
    if layout.has_labels:
        skipped.append(f"the row labels ({quoted(next(table.labels()))}, ...)")
    overruled = list(layout.overruled)
    if any(is_row_of(layout, line, options) for line in passed_over):
        overruled.append("skip")
    if options.decimal == "," and layout.separator == SPACES and layout.width == 1 and table.holds(","):
        overruled.append("decimal")
    return MatrixFile(values, is_text=True, skipped=tuple(skipped), overruled=tuple(overruled))


def read_lines(path: Path, *, has_banner: bool = False) -> tuple[list[Line], bool]:
    """The lines that are neither blank nor comments, and whether Octave's `save` wrote them.

    `has_banner` marks a Matrix Market file, whose comments need no check.
    """
    lines: list[Line] = []
    octave_keys: set[str] = set()
    size = 0
    with Lines(path) as file:
        for batch in batches(file.whole()):
            for line in batch:
                # A spreadsheet shows hashes for a number that is too wide for its column.
                text = line.text if _ONLY_HASHES.fullmatch(line.text) else without_comment(line.text)
                if text.strip():
                    printed.check_line(line)
                    lines.append(Line(path, line.number, text))
                    size += len(text) + _BYTES_PER_LINE
                elif not has_banner:
                    printed.check_comment(line, octave_keys)
            # A small gzipped file can unpack to any size.
            refuse_oversized((size,), 1, "its text")
            check_size((len(lines),), 8, "its first column")
    return lines, "type" in octave_keys


@dataclass(frozen=True)
class NumberTable:
    """Rows of numbers, whose layout is known."""

    rows: list[Line]
    layout: MatrixLayout
    options: ReadOptions

    def read(self) -> Array:
        """The values. Any cell that is not a number is an error that names it."""
        width = self.layout.width - self.layout.has_labels
        check_size((len(self.rows), width), 16, "the matrix")
        if not width:
            raise self.rows[0].fault(EMPTY_ROW)
        fmt, mark = self._format_of_words(), self._decimal_mark()
        parts = []
        # The first row goes alone, so that a title is reported as such, and not as a row of another width.
        for batch in chain(batches(self.rows[:1]), batches(self.rows[1:])):
            cells = [cell for row in batch for cell in self._numbers(row)]
            try:
                if fmt:
                    parts.append(parse_words(cells, fmt)[0].view(fmt.dtype))
                else:
                    parts.append(self._values(cells, mark))
            except FieldError as error:
                index, column = divmod(cells.index(error.field), width)
                raise self._cell_fault(batch[index], column, error) from None
        return np.concatenate(parts or [np.empty(0)]).reshape(-1, width)

    def labels(self) -> Iterator[str]:
        return (split_cells(row.text, self.layout.separator)[0] for row in self.rows)

    def holds(self, text: str) -> bool:
        """Whether any number has this text in it."""
        return any(text in cell for cell in self._cells_of_rows_with(text))

    def _cells_of_rows_with(self, text: str) -> Iterator[str]:
        return (cell for row in self.rows if text in row.text for cell in self._numbers(row))

    def _numbers(self, row: Line) -> list[str]:
        """A row's cells, less its label."""
        layout = self.layout
        cells = split_cells(row.text, layout.separator)
        if len(cells) < layout.width or any(cells[layout.width :]):
            raise self._ragged_fault(row, len(without_empty_end(cells)))
        return cells[layout.has_labels : layout.width]

    def _format_of_words(self) -> Format | None:
        """The format, if the cells are bit patterns, and None if they are values."""
        fmt, bits = self.options.fmt, self.options.bits
        if bits is None:
            cells = (cell for prefix in ("0x", "0X") for cell in self._cells_of_rows_with(prefix))
            bits = any(_PREFIXED_WORD.fullmatch(cell) for cell in cells)
            self._refuse_bare_words(is_prefixed=bits)
        if bits and fmt is None:
            raise self.rows[0].fault(f"it holds bit patterns, which need their format; {GIVE_FORMAT}")
        return fmt if bits else None

    def _refuse_bare_words(self, *, is_prefixed: bool) -> None:
        """Refuse a table of nothing but hex words, though 3e80 is also a decimal number, and b8 a name."""
        layout, options = self.layout, self.options
        if not self._are_words(self._cells_of_rows_with("")):
            return
        if not is_prefixed:
            for row in self.rows:
                if lettered := [cell for cell in self._numbers(row) if not cell.isdigit()]:
                    raise row.fault(f"{quoted(lettered[0])} could be a value or a bit pattern; {SETTLE_BITS}")
        if layout.header and options.header is None:
            self._refuse_words_as_names(layout.header, split_cells(layout.header.text, layout.separator))
        if layout.has_labels and options.labels is None:
            self._refuse_words_as_names(self.rows[0], list(self.labels()))

    def _refuse_words_as_names(self, line: Line, names: list[str]) -> None:
        # Bit patterns cannot be read without their format, so there a1, a2, a3 can only be names.
        numbers = [name[1:] for name in names]
        if self.options.fmt is None and (counts_up(numbers, 0) or counts_up(numbers, 1)):
            return
        if names[0][:1].isalpha() and self._are_words(without_empty_end(names)):
            raise line.fault(f"{quoted(names[0])} could be a name or a bit pattern; {SETTLE_BITS}")

    def _are_words(self, cells: Iterable[str]) -> bool:
        return all(cell == "0" or looks_like_word(cell, self.options.fmt) for cell in cells)

    def _decimal_mark(self) -> str:
        if self.options.decimal:
            return self.options.decimal
        if self.layout.separator in (",", SPACES) or not self.holds(","):
            return "."
        if any(_COMMA_NOT_OF_THOUSANDS.search(cell) for cell in self._cells_of_rows_with(",")):
            return ","
        row, cell = next((row, cell) for row in self.rows for cell in self._numbers(row) if "," in cell)
        cause = f"the comma in {quoted(cell)} could be for decimals or thousands"
        raise row.fault(f"{cause}; {SETTLE_DECIMAL}, or remove the separators of thousands")

    def _values(self, cells: list[str], mark: str) -> Array:
        values = parse_values(cells, mark)
        if self.options.bits is None and (padded := _ZERO_PADDED.search(f" {' '.join(cells)} ")):
            raise FieldError(padded[1], f"is padded with zeros, as a bit pattern is; {SETTLE_BITS}")
        return values

    def _cell_fault(self, row: Line, column: int, error: FieldError) -> FileFormatError:
        if not row.text.strip(f'{PADDING},;|"'):
            return row.fault(EMPTY_ROW)
        cause = f"in column {column + 1 + self.layout.has_labels}, {error}"
        is_text = not is_value(error.field)
        if is_text and column == 0 and self.layout.width > 1 and not self.layout.has_labels:
            cause += ". If the first column holds labels, pass --labels"
        may_be_title = self.layout.header is None or row.text.lstrip(' "')[:1].isalpha()
        if is_text and row is self.rows[0] and may_be_title:
            cause += f". {skip_advice(row.number)}"
        return printed.printed_fault(row) or row.fault(cause)

    def _ragged_fault(self, row: Line, count: int) -> FileFormatError:
        first, width = self.rows[0], self.layout.width
        if fault := printed.printed_fault(row):
            return fault
        expected = f"line {first.number} has" if self.layout.header is None else "a row has"
        cause = f"{count} entries, where {expected} {width}: {quoted(row.text)}"
        # The first line may be a title, unless this one is no row of numbers either.
        if self.layout.header is None and self.rows[1:2] == [row] and any(map(str.isdigit, row.text)):
            cause += f". {skip_advice(first.number)}"
        return row.fault(cause)
