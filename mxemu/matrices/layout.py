"""Where the numbers of a text matrix begin: below any title and header, and beside any row labels."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from mxemu.errors import InputError
from mxemu.matrices.dialect import split_cells
from mxemu.matrices.headings import IsNumber, counts_up, is_heading, is_name
from mxemu.matrices.options import SETTLE_HEADER, SETTLE_LABELS, Options
from mxemu.matrices.text import Line, fault, quoted
from mxemu.matrices.words import looks_like_word, looks_numeric

_INDEX = re.compile("index|idx|id|row", re.IGNORECASE)
_NEAR_WORD = re.compile(r"(?=.*[\W\d_])\W*([\da-f]{2}|[\da-f]\S[\da-f])\S*", re.IGNORECASE)


class Layout(NamedTuple):
    headings: int
    """How many rows lie above the data."""
    labelled: bool
    width: int


class _Row(NamedTuple):
    line: Line
    cells: list[str]


def find_layout(path: Path, sample: Sequence[Line], separator: str | None, options: Options) -> Layout:
    """From a file's first rows. Whatever could be data is data, or an error that names the option."""
    rows = [_Row(line, split_cells(line.text, separator)) for line in sample]
    last, is_number = rows[-1].cells, _number_test(rows, options)
    start = next((i for i, row in enumerate(rows) if not is_heading(row.cells, last, is_number)), len(rows))
    if options.header is False:
        start = min(start, next(i for i, row in enumerate(rows) if len(row.cells) == len(last)))
    if start == len(rows):
        raise InputError(f"it has no row of numbers; the last row is {quoted(sample[-1].text)}")

    def labelled_below(start: int) -> bool:
        heading = rows[start - 1] if start and options.header is not False else None
        labels = options.labels
        return _has_labels(path, heading, rows[start:], is_number) if labels is None else labels

    above, first = rows[start - 1].cells if start else [], rows[start]
    has_header = len(above) == len(last) or (len(above) == len(last) - 1 > 0 and labelled_below(start))
    if _is_pandas_header(rows[start:]) if options.header is None else options.header and not has_header:
        start, has_header = start + 1, True
    if start == len(rows):
        raise InputError("it has a header and no row of numbers")

    labelled, width = labelled_below(start), len(rows[start].cells)
    data = [row.cells[labelled:] for row in rows[start:]]
    if options.header is None and not has_header and _may_be_header(data):
        cause = f"{quoted(first.line.text)} could be column labels or data"
        raise fault(path, first.line.number, f"{cause}; {SETTLE_HEADER}")
    # Commas and spaces also occur in titles, so for them a longer heading proves nothing by itself.
    if len(above) > width and (separator not in (None, ",") or first.line.text.endswith(",")):
        raise fault(path, first.line.number, f"{width} entries, where the header has {len(above)}")
    if width == labelled:
        raise fault(path, first.line.number, "it has a label and no numbers")
    return Layout(start, labelled, width - labelled)


def _number_test(rows: list[_Row], options: Options) -> IsNumber:
    """b8 or face is a name above decimal numbers, and data among bit patterns, even with a slip in it."""
    last = rows[-1].cells
    lone = len(last) == 1 or (len(last) == 2 and not looks_like_word(last[0], None, short=True))
    cells = [x for row in rows for x in row.cells[len(last) > 1 :] if looks_numeric(x.replace(",", "."))]
    others = sum(not looks_like_word(cell, options.fmt) for cell in cells)
    has_words = others <= bool(options.fmt and cells[1:]) if options.bits is None else options.bits

    def is_number(cell: str) -> bool:
        is_word = looks_like_word(cell, options.fmt) or (lone and bool(_NEAR_WORD.fullmatch(cell)))
        return looks_numeric(cell.replace(",", ".")) or (has_words and is_word)

    return is_number


def _integers(rows: Sequence[Sequence[str]]) -> list[bool]:
    return [cell.lstrip("+-").isdigit() for cells in rows for cell in cells]


def _is_pandas_header(rows: list[_Row]) -> bool:
    """An empty corner and then 0, 1, 2, above rows that could not follow a row with a missing number."""
    (corner, *columns), below = rows[0].cells, [row.cells for row in rows[1:]]
    if corner or not counts_up(columns) or not below:
        return False
    firsts = [cells[0] for cells in below]
    if not any(map(looks_numeric, firsts)) or (counts_up(firsts) and firsts[0] == columns[0]):
        return True
    return columns[0] == "0" and all(_integers([firsts])) and not all(_integers(below))


def _may_be_header(data: list[list[str]]) -> bool:
    """pandas heads its columns 0, 1, 2 and people 1, 2, 3, but small examples begin that way too."""
    first, rest = data[0], data[1:]
    if not counts_up(first) or counts_up([cell for cells in data for cell in cells]):
        return False
    if first[0] == "0":
        return len(first) > 2 or not all(_integers(rest))
    return len(first) > 2 and not any(_integers(rest))


def _has_labels(path: Path, heading: _Row | None, rows: list[_Row], is_number: IsNumber) -> bool:
    (line, cells), firsts = rows[0], [row.cells[0] for row in rows]
    names, width = heading.cells if heading else [], len(cells)
    distinct, whole = len(set(firsts)) == len(firsts), all(_integers([firsts]))
    if width < 2:
        return False
    if len(names) == width and names[0] in ("", "Unnamed: 0"):
        # pandas and R leave the corner empty, whatever their labels are.
        sure = whole or not any(map(is_number, firsts))
    elif len(rows) > 1 and all(is_name(first, is_number) for first in firsts):
        sure = distinct
    elif len(names) == width and _INDEX.fullmatch(names[0]) and whole and distinct:
        sure = counts_up(firsts)
    elif whole and re.fullmatch(r' *"\d+"[^"]+', line.text):
        sure = True  # R quotes its labels, and not its numbers.
    elif heading and len(names) == width - 1 and counts_up(firsts) and _could_head(names, is_number):
        # Both also leave the corner out. Unlike a title, such a header is aligned, or reads V1 V2.
        aligned = len(heading.line.text) == len(line.text) and heading.line.text.startswith("  ")
        sure = aligned or counts_up([name.lstrip("VX") for name in names])
        if not sure and all(_integers([row.cells for row in rows])):
            return False
    else:
        return False
    if not sure:
        cause = f"the first column ({', '.join(map(quoted, firsts[:3]))}) could be row labels or data"
        raise fault(path, line.number, f"{cause}; {SETTLE_LABELS}")
    return True


def _could_head(names: list[str], is_number: IsNumber) -> bool:
    return counts_up(names) or all(re.search(r"\w", name) and not is_number(name) for name in names)
