"""The answers that models are fitted on, and a kernel that tries many trees on them in one call.

`emulate` decodes the cases and encodes the tree on every call, and most candidates fail on their first case.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from mxemu.hardware.answers.sets import ANY_ZERO, Answers
from mxemu.hardware.cases.dot_products import Signature
from mxemu.kernels.general import factors
from mxemu.kernels.general.chains import Scratch, chain_word, new_scratch
from mxemu.kernels.general.table import NONE, ROW, A, B, D, code, encode, layouts
from mxemu.kernels.jit import helper, kernel
from mxemu.kernels.softfloat import Record, bit_length
from mxemu.model.formats import Array
from mxemu.model.rules.datapath import MAX_STEP, Align, Datapath, Round
from mxemu.model.rules.rule import Rule
from mxemu.model.units.unit import Shape, Unit

MISS = 8
"""The least loss of a wrong answer. Up to twice as much is added for how many bits it is off."""
NO_LIMIT = 1 << 62

_COLUMNS = ROW.names or ()
_NO_NAN_CASES = np.array([[NONE, NONE, 0]])
_NO_CELLS = np.zeros(0, np.int64)


class Variants(NamedTuple):
    """Trees of one shape: the kernel's table, and for each tree the values of some of its cells."""

    table: Array
    cells: Array = _NO_CELLS
    values: Array = _NO_CELLS[None]

    @classmethod
    def of(cls, tree: Datapath) -> "Variants":
        return cls(encode(tree))

    def only(self, rows: Array) -> "Variants":
        return self._replace(values=self.values[rows])


class Losses(NamedTuple):
    by_tree: Array
    by_case: Array


def cells_of(places: Sequence[int], name: str) -> Array:
    """Where a field such as "align.bits" lies in a flattened table, for the terms at these places."""
    column = name.replace(".", "_") if name.endswith(".bits") else name.rpartition(".")[2]
    return np.array(places, np.int64) * len(_COLUMNS) + _COLUMNS.index(column)


@cache
def code_of(name: str, value: Any) -> int:
    """What such a cell holds for a value of the field."""
    part, _, field = name.rpartition(".")
    return code({"align": Align, "round": Round}.get(part, Datapath), field, value)


def unit_of(signature: Signature, rule: Rule, *, nan_payloads: bool = True) -> Unit:
    """A unit that follows a rule, and whose K is the fewest steps that cover a case."""
    steps = math.ceil(signature.k / rule.step)
    return Unit(
        arch="refined",
        instruction="dot",
        a_format=signature.a_format,
        b_format=signature.b_format,
        c_format=signature.c_format,
        d_format=signature.d_format,
        shape=Shape(1, 1, steps * rule.step),
        scaling=signature.scaling,
        rule=rule,
        nan_payloads=nan_payloads,
    )


class Pool:
    """Answers as the kernel reads them. Here every NaN equals every other."""

    def __init__(self, signature: Signature, answers: Answers) -> None:
        self.signature = signature
        self.order = np.arange(answers.size)
        """The cases in the order to try them: first those that last ruled a tree out."""
        self.work = 0
        """About how many rows of tables have been run: a measure of time that is the same in every run."""
        a, b, _, c, d, scaling = signature
        self._layouts = layouts(a, b, c, d, scaling.format if scaling else None)
        self._scratch = new_scratch()
        # No case can tell a step of k + 1 from a longer one, so none is tried.
        self._longest_step = min(signature.k + 1, MAX_STEP)
        self._decode(answers)

    @property
    def size(self) -> int:
        return self.answers.size

    @property
    def nan_words(self) -> list[int]:
        """The NaN words that the answers record, commonest first."""
        d = self.answers.d[self.answers.flags == 0]
        words, counts = np.unique(d[self.signature.d_format.is_nan(d)], return_counts=True)
        return [int(word) for word in words[np.argsort(-counts, kind="stable")]]

    def add(self, answers: Answers) -> None:
        before = self.size
        self._decode(Answers.joined([self.answers, answers]))
        self.order = np.concatenate([np.arange(before, self.size), self.order])

    def sharpest(self, count: int) -> Answers:
        return self.answers.select(self.order[:count])

    def promote(self, picks: Array) -> None:
        """Have these cases tried first."""
        if len(picks):
            stays = np.ones(self.size, bool)
            stays[picks] = False
            self.order = np.concatenate([picks, self.order[stays[self.order]]])

    def explained_by(self, tree: Datapath) -> bool:
        return bool(self.explained_by_each(Variants.of(tree))[0])

    def explained_by_each(self, variants: Variants) -> Array:
        """For each tree, whether it gives every answer."""
        by_tree, by_case = self.losses(variants, self.order, limit=0)
        self.promote(self.order[by_case > 0])
        explains: Array = by_tree == 0
        return explains

    def losses(
        self,
        variants: Variants,
        picks: Array | None = None,
        limit: int = NO_LIMIT,
        weights: Array | None = None,
    ) -> Losses:
        """Run each tree on the picked cases in turn, until its weighted loss passes the limit."""
        picks = np.arange(self.size) if picks is None else np.ascontiguousarray(picks)
        table, step = variants.table.copy(), int(variants.table["step"][-1])
        assert step <= self._longest_step, "the kernel would read beyond the padded cases"
        steps = math.ceil(self.signature.k / step)
        losses = Losses(np.zeros(len(variants.values), np.int64), np.zeros(len(picks), np.int64))
        runs = _try_trees(
            table,
            table.view(np.int64),
            variants.cells,
            np.ascontiguousarray(variants.values),
            *self._words,
            steps * step,
            picks,
            self._no_weights if weights is None else weights,
            limit,
            _NO_NAN_CASES,
            self._layouts,
            *self._scratch,
            *losses,
        )
        # Hard cases are sparse, and the kernel passes quickly over steps that hold only zeros.
        self.work += runs * (len(table) * min(steps, 3) + steps * step // 2)
        return losses

    def _decode(self, answers: Answers) -> None:
        self.answers = answers
        cases, k = answers.cases, self.signature.k
        block = self.signature.scaling.block if self.signature.scaling else 0
        padded_length = k + self._longest_step
        self._words = (
            factors(cases.a, A, self._layouts, padded_length, cases.scale_a, block),
            factors(cases.b, B, self._layouts, padded_length, cases.scale_b, block),
            cases.c.astype(np.int64),
            answers.d.astype(np.int64),
            answers.flags == ANY_ZERO,
        )
        self._no_weights = np.ones(answers.size, np.int64)


@helper
def _loss(found: int, wanted: int, any_zero: bool, fmt: Record) -> int:
    x, y = found & fmt.magnitude_mask, wanted & fmt.magnitude_mask
    infinity = fmt.largest_magnitude + 1
    both_nan = min(x, y) > infinity
    if found == wanted or both_nan or (any_zero and x == 0):
        return 0
    signs_differ = (found ^ wanted) & fmt.sign_mask
    # In last places. Across zero it is about x + y, which could overflow; x | y has about as many bits.
    distance = (x | y) if signs_differ else abs(x - y)
    return MISS + min(bit_length(distance) // 2, 2 * MISS)


@kernel
def _try_trees(  # Arrays are passed one by one, since Numba types a tuple slowly.
    table: Array,
    flat: Array,
    cells: Array,
    values: Array,
    a: Array,
    b: Array,
    c: Array,
    d: Array,
    any_zero: Array,
    length: int,
    picks: Array,
    weights: Array,
    limit: int,
    nans: Array,
    formats: Array,
    stack: Array,
    rows: Array,
    limbs: Array,
    by_tree: Array,
    by_case: Array,
) -> int:
    """`flat` is the table's own memory, as one row of cells. Returns how many cases were run."""
    runs, scratch = 0, Scratch(stack, rows, limbs)
    for tree in range(len(values)):
        for index in range(cells.size):
            flat[cells[index]] = values[tree, index]
        for position, i in enumerate(picks):
            found = chain_word(a[i, :length], b[i, :length], c[i], table, nans, formats, scratch)
            loss = _loss(found, d[i], any_zero[i], formats[D])
            runs += 1
            by_case[position] += loss
            by_tree[tree] += loss * weights[i]
            if by_tree[tree] > limit:
                break
    return runs
