"""Which text is surely no data.

A cell is a number, a name, or neither. Only names are ever skipped unasked, so a mistyped or missing
number, which is neither, stays among the data and is reported there.
"""

import re
from collections.abc import Callable, Sequence

IsNumber = Callable[[str], bool]

# A name begins with a letter, perhaps in a legacy encoding, or is the rule under a header.
_NAME = re.compile(r"\W*([^\W\d]|\ufffd{2}).*|[-=:+]{3,}")
_STAND_IN = re.compile(
    r"""\W*(n[./]?[ad]|nat|null|none|nil|missing|masked|undefined|true|false|(?-i:ERR(OR)?))\W*
    | \W*(inf|infinity|[qs]?nan)\b.* | \#.*[!?]                 # with a stray sign or word; #DIV/0!
    | ([^\s=_]{1,12}\ ?[+-]?\d+|[lo])[.,]\d+(e[+-]?\d+)?\)?     # EUR 1.5, np.float64(1.5), l.5
    """,
    re.IGNORECASE | re.VERBOSE,
)


def is_name(cell: str, is_number: IsNumber) -> bool:
    return bool(_NAME.fullmatch(cell)) and not _STAND_IN.fullmatch(cell) and not is_number(cell)


def is_heading(cells: Sequence[str], last: Sequence[str], is_number: IsNumber) -> bool:
    """Whether a row above the data is a title or a header. `last` is a row of the data."""
    numbers = sum(map(is_number, cells))
    named, labels = ([is_name(cell, is_number) for cell in row] for row in (cells, last))
    if len(cells) == len(last):
        return not numbers and any(named[labels[0] and not all(labels) :])
    if not numbers:
        return any(named) or any(re.search(r"[^\W\d]{4}", cell) for cell in cells)
    # A title may hold a date or a seed. A row with one bad cell has all its other numbers, and is no prose.
    lacks_numbers = numbers < sum(map(is_number, last)) - 1 and 2 * numbers <= len(cells) and any(named)
    return not is_number(cells[0]) and (lacks_numbers or sum(named) - sum(labels) > 2 * numbers)


def counts_up(cells: Sequence[str]) -> bool:
    """Whether cells read 0, 1, 2, ... or 1, 2, 3, ..."""
    return bool(cells) and any(all(cell == str(n) for n, cell in enumerate(cells, first)) for first in (0, 1))
