"""Tries many rules on many answered cases in one call of the general kernel's steps.

`emulate` spends 100 microseconds on each new unit, and most candidates fail on their first case.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mxemu.formats import FP16, FP32, UE8M0, Array, Format
from mxemu.kernels.chains import TERM, chain_tile, decode_operand
from mxemu.kernels.float_mode import ieee_mode
from mxemu.kernels.jit import helper, kernel
from mxemu.kernels.softfloat import Record, bit_length, layout
from mxemu.kernels.steps import LIMBS
from mxemu.probes.cases import Cases, Signature
from mxemu.probes.refine.space import EXTRA_COLUMNS, Space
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

    def losses(self, space: Space, rows: Array, picks: Array | None = None, limit: int = _NO_LIMIT) -> Losses:
        """Run each row on the picked cases in turn, until its loss passes the limit."""
        picks = self.everything if picks is None else picks
        rows = np.atleast_2d(rows)
        signature, reading = space.signature, space.kernel
        rules = np.ascontiguousarray(rows[:, : -len(EXTRA_COLUMNS)]).view(reading.rule.dtype)[:, 0]
        runs, padded = np.ascontiguousarray(rows[:, -len(EXTRA_COLUMNS) :].T)
        lengths = (-(-signature.k // rules["step"]) + padded) * rules["step"]
        readings = np.array([[reading.read_a] * 2, [reading.read_b] * 2])
        readings["flush"] = 0, 1
        result = Losses(np.zeros(len(rows), np.int64), np.zeros(len(picks), np.int64))
        if not len(rows):
            return result
        needed = np.array(
            [[(rules[name] == flush).any() for flush in (0, 1)] for name in ("flush_a", "flush_b")]
        )
        formats = np.array([layout(signature.a_format), layout(signature.b_format), layout(UE8M0)])
        scratch = (
            np.empty((2, 2, 1, lengths.max()), TERM),
            np.empty((2, MAX_STEP + 1), TERM),
            np.empty(LIMBS, np.int64),
            np.empty((1, 1, 1), np.int64),
            np.empty((0, 0), np.int64),
            np.arange(len(rows)),
        )
        _try_rules(
            self._words,
            np.ascontiguousarray(picks),
            (formats, readings, needed, signature.c_format.emin),
            self._carrier,
            (rules, runs, lengths, _GROUP_OF),
            limit,
            scratch,
            tuple(result),
        )
        return result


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


@kernel
def _try_rules(
    words: tuple[Array, ...],
    picks: Array,
    inputs: tuple[Array, Array, Array, int],
    carrier: Record,
    models: tuple[Array, ...],
    limit: int,
    scratch: tuple[Array, ...],
    result: tuple[Array, ...],
) -> None:
    a, b, c, d = words
    formats, readings, needed, c_emin = inputs
    rules, runs, lengths, group_of = models
    factors, terms, limbs, total, no_scales, alive = scratch
    by_model, by_case = result
    count = alive.size
    for position, i in enumerate(picks):
        for side in range(2):
            operand = b[i : i + 1] if side else a[i : i + 1]
            for flush in range(2):
                if needed[side, flush]:
                    reading, decoded = readings[side, flush], factors[side, flush]
                    decode_operand(operand, formats[side], no_scales, formats[2], reading, decoded)
        kept = 0
        for slot in range(count):
            j = alive[slot]
            rule, length = rules[j], lengths[j]
            row = factors[0, rule.flush_a, 0, :length].reshape(1, 1, length)
            column = factors[1, rule.flush_b, 0, :length].reshape(1, 1, length)
            total[0, 0, 0] = c[i]
            groups = group_of[rule.groups, runs[j]]
            chain_tile(row, column, total, c_emin, rule, carrier, groups, terms[0], terms[1], limbs)
            loss = _loss(total[0, 0, 0], d[i], carrier)
            by_model[j] += loss
            by_case[position] += loss
            alive[kept] = j
            kept += by_model[j] <= limit
        count = kept
        if not count:
            return
