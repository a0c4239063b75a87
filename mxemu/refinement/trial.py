"""Tries many rules on many answered cases in one call of the general kernel's steps.

`emulate` spends 100 microseconds on each new unit, and most candidates fail on their first case.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from mxemu.formats import FP16, FP32, UE8M0, Array, Format
from mxemu.kernels.chains import TERM, chain_tile, decode_operand
from mxemu.kernels.float_mode import ieee_mode
from mxemu.kernels.jit import helper, kernel
from mxemu.kernels.softfloat import Record, bit_length, layout
from mxemu.kernels.steps import ABSENT, LIMBS
from mxemu.probes.cases import Cases, Signature
from mxemu.refinement.space import EXTRA_COLUMNS, SEARCHED, Space
from mxemu.units.rules import MAX_STEP, LateAddRule

MISS = 8
"""The least loss of a wrong answer. Up to twice as much is added for how many bits it is off."""

_NO_LIMIT = 1 << 62
_GROUPS, _RUNS, _KS = np.ogrid[
    : LateAddRule.allowed("groups")[-1] + 1, : LateAddRule.allowed("group_run")[-1] + 1, :MAX_STEP
]
_GROUP_OF = (_KS // np.maximum(_RUNS, 1) % np.maximum(_GROUPS, 1)).astype(np.int64)


class Answered(NamedTuple):
    """Cases with a device's answers."""

    cases: Cases
    d: Array

    def select(self, rows: Any) -> "Answered":
        return Answered(self.cases.select(rows), self.d[rows])

    @classmethod
    def joined(cls, parts: Sequence["Answered"]) -> "Answered":
        return cls(Cases.joined([part.cases for part in parts]), np.concatenate([part.d for part in parts]))


class Losses(NamedTuple):
    by_model: Array
    by_case: Array


class _Scratch(NamedTuple):
    """Kernels allocate nothing."""

    factors: Array
    """[side, flush, k]: one case, decoded when a rule first needs it, and padded with +0."""
    next_term: Array
    """For each k, the first from there on whose a or b is not +0."""
    terms: Array
    limbs: Array
    total: Array
    no_scales: Array


class Trial:
    """Answered cases as the kernel reads them. Here every NaN equals every other."""

    def __init__(self, signature: Signature, answered: Answered) -> None:
        self.answered = answered
        cases, d = answered
        self._carrier = layout(FP32 if signature.d_format is FP16 else signature.d_format)
        self._words = (
            cases.a.astype(np.int64, order="C"),
            cases.b.astype(np.int64, order="C"),
            _carried(cases.c, signature.c_format),
            _carried(d, signature.d_format),
        )
        self.everything = np.arange(len(d))
        longest = signature.k + 2 * MAX_STEP
        self._scratch = _Scratch(
            factors=np.zeros((2, 2, longest), TERM),
            next_term=np.full(longest, _NO_LIMIT),
            terms=np.empty((2, MAX_STEP + 1), TERM),
            limbs=np.empty(LIMBS, np.int64),
            total=np.empty((1, 1, 1), np.int64),
            no_scales=np.empty((0, 0), np.int64),
        )
        self._scratch.factors["top"] = ABSENT

    def losses(self, space: Space, rows: Array, picks: Array | None = None, limit: int = _NO_LIMIT) -> Losses:
        """Run each row on the picked cases in turn, until its loss passes the limit."""
        picks = self.everything if picks is None else np.ascontiguousarray(picks)
        rows = np.atleast_2d(rows)
        result = Losses(np.zeros(len(rows), np.int64), np.zeros(len(picks), np.int64))
        if len(rows) and len(picks):
            rules = np.ascontiguousarray(rows[:, : -len(EXTRA_COLUMNS)]).view(space.kernel.rule.dtype)[:, 0]
            runs, padded = np.ascontiguousarray(rows[:, -len(EXTRA_COLUMNS) :].T)
            lengths = (-(-space.signature.k // rules["step"]) + padded) * rules["step"]
            models = rules, runs, lengths, _GROUP_OF, np.arange(len(rows))
            _try_rules(
                self._words, picks, _inputs(space), self._carrier, models, limit, self._scratch, tuple(result)
            )
        return result


@lru_cache(maxsize=len(SEARCHED))
def _inputs(space: Space) -> tuple[Array, Array, int]:
    """The operands' formats, how each is read without and with a flush, and c's emin."""
    signature = space.signature
    readings = np.array([[space.kernel.read_a] * 2, [space.kernel.read_b] * 2])
    readings["flush"] = 0, 1
    formats = np.array([layout(signature.a_format), layout(signature.b_format), layout(UE8M0)])
    return formats, readings, signature.c_format.emin


def _carried(words: Array, fmt: Format) -> Array:
    """Accumulators as the kernel holds them: fp16 widened to fp32, and all in int64."""
    if fmt is FP16:
        with ieee_mode(), np.errstate(invalid="ignore"):
            words = words.view(np.float16).astype(np.float32).view(np.uint32)
    return words.astype(np.int64)


@helper
def _loss(found: int, wanted: int, carrier: Record) -> int:
    x, y = found & carrier.magnitude_mask, wanted & carrier.magnitude_mask
    if found == wanted or min(x, y) > carrier.largest_magnitude + 1:
        return 0
    distance = x | y if (found ^ wanted) & carrier.sign_mask else abs(x - y)
    return MISS + min(bit_length(distance) // 2, 2 * MISS)


@helper
def _chain(
    row: Array,
    column: Array,
    c: int,
    c_emin: int,
    rule: Record,
    carrier: Record,
    groups: Array,
    scratch: _Scratch,
) -> int:
    """One rule's result. Most cases are sparse, so runs of steps on zeros are cut short."""
    total, next_term, terms = scratch.total, scratch.next_term, scratch.terms
    total[0, 0, 0], start = c, 0
    while start < row.size:
        end, before = start + rule.step, total[0, 0, 0]
        while end < row.size and next_term[end] < end + rule.step:
            end += rule.step
        a, b = row[start:end].reshape(1, 1, end - start), column[start:end].reshape(1, 1, end - start)
        emin = rule.emin if start else c_emin
        chain_tile(a, b, total, emin, rule, carrier, groups, terms[0], terms[1], scratch.limbs)
        # A step on zeros that changed nothing would change nothing again.
        idle = next_term[start] >= end and total[0, 0, 0] == before and emin == rule.emin
        start = next_term[start] // rule.step * rule.step if idle else end
    return int(total[0, 0, 0])


@kernel
def _try_rules(
    words: tuple[Array, ...],
    picks: Array,
    inputs: tuple[Array, Array, int],
    carrier: Record,
    models: tuple[Array, ...],
    limit: int,
    scratch: _Scratch,
    result: tuple[Array, ...],
) -> None:
    a, b, c, d = words
    formats, readings, c_emin = inputs
    rules, runs, lengths, group_of, alive = models
    factors, next_term = scratch.factors, scratch.next_term
    by_model, by_case = result
    count, k = alive.size, a.shape[1]
    for position, i in enumerate(picks):
        for place in range(k - 1, -1, -1):
            next_term[place] = place if a[i, place] | b[i, place] else next_term[place + 1]
        decoded = kept = 0
        for slot in range(count):
            j = alive[slot]
            rule = rules[j]
            for side in range(2):
                flush = rule.flush_b if side else rule.flush_a
                if not decoded >> (2 * side + flush) & 1:
                    decoded |= 1 << (2 * side + flush)
                    operand, reading = (b if side else a)[i : i + 1], readings[side, flush]
                    target = factors[side, flush, :k].reshape(1, k)
                    decode_operand(operand, formats[side], scratch.no_scales, formats[2], reading, target)
            row, column = factors[0, rule.flush_a, : lengths[j]], factors[1, rule.flush_b, : lengths[j]]
            found = _chain(row, column, c[i], c_emin, rule, carrier, group_of[rule.groups, runs[j]], scratch)
            loss = _loss(found, d[i], carrier)
            by_model[j] += loss
            by_case[position] += loss
            alive[kept] = j
            kept += by_model[j] <= limit
        count = kept
        if not count:
            return
