"""The titles and headers of a harness's results.

A cell is a number, a name, or neither. Only names are ever skipped unasked, so a mistyped or missing
number, which is neither, stays among the data and is reported there.
"""

import re
from collections.abc import Callable
from enum import Enum, auto

IsNumber = Callable[[str], bool]

# A name begins with a letter, perhaps in a legacy encoding, or is the rule under a header.
_NAME = re.compile(r"\W*([^\W\d¼-¾⅐-⅞]|\ufffd{2}).*|[-=:+]{3,}")
_FOUR_LETTERS = re.compile(r"[^\W\d]{4}")
# What programs write for a number that is missing, and numbers with a slip that makes them look like names.
_STAND_IN = re.compile(
    r"""\W*(n[./]?[ad]|nat|null|none|nil|missing|masked|undefined|true|false|err:\d+|(?-i:ERR(OR)?))\W*
    | \W*(inf|infinity|[qs]?nan)\b.* | \#.*[!?]                 # with a stray sign or word; #DIV/0!
    | ([^\s=_]{1,12}\ ?[+-]?\d+|[lo])([.,]\d+(e[+-]?\d+)?\)?|\.\))   # EUR 1.5, tensor(1.), l.5
    """,
    re.IGNORECASE | re.VERBOSE,
)
# A faulty row has so many bad cells among its numbers, or that many in front of them.
_MOST_BAD_AMONG, _MOST_BAD_IN_FRONT = 2, 4


class _Cell(Enum):
    NUMBER = auto()
    NAME = auto()
    NEITHER = auto()

    @classmethod
    def of(cls, text: str, is_number: IsNumber) -> "_Cell":
        if is_number(text):
            return cls.NUMBER
        return cls.NAME if _NAME.fullmatch(text) and not _STAND_IN.fullmatch(text) else cls.NEITHER


def counts_up(numbers: list[int]) -> bool:
    """Whether they are 0, 1, 2, ... or 1, 2, 3, ..."""
    return numbers in (list(range(len(numbers))), list(range(1, len(numbers) + 1)))


def is_heading(cells: list[str], data_cells: list[str], is_number: IsNumber) -> bool:
    """Whether a line above the results is a title or a header. `data_cells` are those of a row of results."""
    line = [_Cell.of(text, is_number) for text in cells]
    data = [_Cell.of(text, is_number) for text in data_cells]
    numbers, has_name = line.count(_Cell.NUMBER), _Cell.NAME in line
    rows_have_labels = len(set(data)) > 1 and data[0] is _Cell.NAME
    after_label = line[1:] if rows_have_labels else line
    if len(line) == len(data):
        return not numbers and _Cell.NAME in after_label

    # Above a single column, a title may end in a count, as in "run 3".
    ends_in_count = data == [_Cell.NUMBER] and numbers == 1 and cells[-1].isdigit()
    if not numbers or ends_in_count:
        return has_name or bool(_FOUR_LETTERS.search(" ".join(cells)))

    # A title may hold a date or a seed, but starts with none, and is mostly words.
    if line[0] is _Cell.NUMBER or not has_name or 2 * numbers > len(line):
        return False
    if numbers < data.count(_Cell.NUMBER) - 1:
        return True
    is_labelled_alike = not rows_have_labels or line[0] is _Cell.NAME
    is_faulty_row = (is_labelled_alike and _has_a_short_gap(after_label)) or _has_a_bad_start(line)
    return not is_faulty_row


def _has_a_short_gap(line: list[_Cell]) -> bool:
    """Whether all cells are numbers, but for a few neighbours."""
    bad = [place for place, cell in enumerate(line) if cell is not _Cell.NUMBER]
    return not bad or bad[-1] - bad[0] < _MOST_BAD_AMONG


def _has_a_bad_start(line: list[_Cell]) -> bool:
    """Whether a few other cells stand in front of two or more numbers."""
    start = line.index(_Cell.NUMBER)
    rest = line[start:]
    return start <= _MOST_BAD_IN_FRONT and len(rest) >= 2 and set(rest) == {_Cell.NUMBER}
