"""The general kernel: any input and any rule, in integers."""

from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np

from mxemu.formats import FP16, FP32, UE8M0, Array
from mxemu.kernels.chains import TERM, chain_tile, decode_operand
from mxemu.kernels.operands import Operands, carrier_nan, carrier_of, spans
from mxemu.kernels.parallel import Checkpoint
from mxemu.kernels.softfloat import Record, as_record, layout
from mxemu.kernels.steps import LIMBS
from mxemu.units.record import Shape, Unit
from mxemu.units.rules import (
    CAST_ROUNDINGS,
    FAMILIES,
    FLUSH_SITES,
    MAX_STEP,
    FmaRule,
    GroupedRule,
    LoweredRule,
)

# One call decodes about this many factors and stays in the cache; with the tile's edge it also
# bounds the time until Ctrl-C is seen.
_FACTORS_PER_CALL = 1 << 15
_TILE_EDGE = 64

_ROUNDING_FIELDS = ("rounding", "align_rounding", "merge_rounding", "add_rounding")
_NUMBER_FIELDS = (
    *("step", "groups", "align_bits", "result_bits", "exponent_floor", "carry_bits", "group_bits"),
    *("sum_bits", "c_bits", "c_cutoff", "normalised_bits"),
    *("normalise_products", "product_overflow", "signed_zeros"),
)

_PROMOTER = Unit(
    arch="host",
    instruction="fma",
    a_format=FP32,
    b_format=FP32,
    shape=Shape(1, 1, 1),
    rule=FmaRule(nan=0x7FFFFFFF),
)


class Parameters(NamedTuple):
    rule: Record
    read_a: Record
    read_b: Record
    group_of: Array


@lru_cache(maxsize=4096)
def parameters(unit: Unit) -> Parameters:
    """A unit as the kernel reads it. A field that its rule lacks, or that is None, becomes 0."""
    rule, result = unit.rule, unit.d_format
    fields = rule.parameters()
    per_product = (
        fields.get("normalise_products") or fields.get("product_overflow") or "products" in rule.flush
    )
    record = as_record(
        family=list(FAMILIES).index(rule.family),
        **{name: fields.get(name) or 0 for name in _NUMBER_FIELDS},
        **{name: CAST_ROUNDINGS.index(fields.get(name, "rz")) for name in _ROUNDING_FIELDS},
        **{f"flush_{site}": site in rule.flush for site in FLUSH_SITES},
        # The pairwise rule flushes a product only after rounding it.
        checks_products=bool(per_product) and rule.family != "pairwise",
        serial=fields.get("order") == "serial",
        saturate=rule.overflow == "saturate",
        nan=int(np.uint64(carrier_nan(unit)).view(np.int64)),
        emin=result.emin,
        emax=result.emax,
        fraction_bits=result.fraction_bits,
    )
    read_a, read_b = (
        as_record(
            flush=name in rule.flush,
            emin=FP16.emin if isinstance(rule, LoweredRule) else fmt.emin,
            scale_block=unit.scaling.block if unit.scaling else 0,
            scale_sets_exponent=isinstance(rule, GroupedRule),
        )
        for name, fmt in (("a", unit.a_format), ("b", unit.b_format))
    )
    group_of = np.arange(rule.step, dtype=np.int64) // fields.get("group_run", 1) % fields.get("groups", 1)
    return Parameters(record, read_a, read_b, group_of)


def run(unit: Unit, operands: Operands, c: Array, d: Array, checkpoint: Checkpoint) -> None:
    """Set d[t, i, j], words of the carrier as c is. `checkpoint` is called often."""
    count, rows, depth = operands.a.shape
    columns = d.shape[2]
    edges = min(rows, _TILE_EDGE) + min(columns, _TILE_EDGE)
    period = operands.period(unit)
    slab = max(_FACTORS_PER_CALL // edges // period, 1) * period
    batch = max(_FACTORS_PER_CALL // (edges * min(slab, depth + period)), 1)
    for tile in product(spans(count, batch), spans(rows, _TILE_EDGE), spans(columns, _TILE_EDGE)):
        totals = c[tile].astype(np.int64, order="C")
        for ks in spans(depth, slab):
            checkpoint()
            part = operands.select(*tile, ks)
            if part.promotion:
                _promote(unit, part, totals)
            else:
                _chain(unit, part, totals, (unit.d_format if ks.start else unit.c_format).emin)
        d[tile] = totals


def _promote(unit: Unit, operands: Operands, totals: Array) -> None:
    assert operands.promotion is not None
    scale_a, scale_b, length = operands.promotion
    everything = slice(None)
    for index, ks in enumerate(spans(operands.a.shape[2], length)):
        piece = np.zeros_like(totals)
        _chain(unit, operands.select(everything, everything, everything, ks), piece, unit.d_format.emin)
        with np.errstate(all="ignore"):
            factor = (scale_a[:, :, index, None] * scale_b[:, None, index, :]).view(np.uint32)
        singles = Operands(piece.reshape(-1, 1, 1), factor.reshape(-1, 1, 1))
        _chain(_PROMOTER, singles, totals.reshape(-1, 1, 1), FP32.emin)
    totals[FP32.is_nan(totals)] = carrier_nan(unit)


def _chain(unit: Unit, operands: Operands, accumulators: Array, c_emin: int) -> None:
    rule, read_a, read_b, group_of = parameters(unit)
    scales = operands.scales
    a = _factors(unit, operands.a, layout(unit.a_format), scales.a if scales else None, read_a)
    b = _factors(unit, operands.b.mT, layout(unit.b_format), scales.b.mT if scales else None, read_b)
    terms, spare = np.empty((2, MAX_STEP + 1), TERM)
    limbs = np.empty(LIMBS, np.int64)
    carrier = layout(carrier_of(unit))
    chain_tile(a, b, accumulators, c_emin, rule, carrier, group_of, terms, spare, limbs)


def _factors(unit: Unit, words: Array, fmt: Record, scales: Array | None, reading: Record) -> Array:
    """words[t, row, k], decoded and padded to whole instructions."""
    count, rows, depth = words.shape
    factors = np.empty((count * rows, depth + -depth % unit.shape.k), TERM)
    flat_scales = np.empty((0, 0), np.int64) if scales is None else _flat(scales)
    scale_fmt = layout(unit.scaling.format if unit.scaling else UE8M0)
    decode_operand(_flat(words), fmt, flat_scales, scale_fmt, reading, factors)
    return factors.reshape(count, rows, -1)


def _flat(words: Array) -> Array:
    return words.astype(np.int64, order="C").reshape(-1, words.shape[2])
