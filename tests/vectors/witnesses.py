"""For each feature, devices that differ in it, and what each device's finding is.

Most are units with other fields. Where no rule has a field for the feature, a unit is given altered
operands, which makes it act as such a device would.
"""

from collections.abc import Callable
from itertools import product
from typing import NamedTuple

import numpy as np

import mxemu
from mxemu.probes.cases import Cases, Signature, emulate
from mxemu.probes.vectors.structure import grouping
from mxemu.units.record import Unit
from mxemu.units.rules import ROUNDINGS, ExactRule, FmaRule, FusedRule, LateAddRule, PairwiseRule

NAN = 0x7FFFFFFF
BF16 = mxemu.unit("hopper", "bf16")
TF32 = mxemu.unit("hopper", "tf32")
HALF = mxemu.unit("hopper", "fp16", acc="fp16")
MIXED = mxemu.unit("volta", "fp16", acc=("fp16", "fp32"))
E5M2 = mxemu.unit("blackwell", "e5m2")
LOWERED = mxemu.unit("hopper", "e5m2", instruction="mma.sync")
MX = mxemu.unit("blackwell", "e4m3", scale="ue8m0")
FP4 = mxemu.unit("blackwell", "e2m1", scale="ue8m0")
NVFP4 = mxemu.unit("blackwell", "e2m1", scale="ue4m3")
FP64 = mxemu.unit("cdna3", "fp64")
LATE = BF16.with_rule(LateAddRule(step=16, nan=NAN))
EXACT = BF16.with_rule(ExactRule(step=16, nan=NAN))
PAIRWISE = BF16.with_rule(PairwiseRule(step=16, flush=(), nan=NAN))
FMA = BF16.with_rule(FmaRule(nan=NAN))
UNGROUPED = FP4.with_rule(FusedRule(step=64, align_bits=35, exponent_floor=-139, nan=NAN))
WIDTHS = range(1, 49)


class Altered(NamedTuple):
    """A unit with something done to its operands, or to its answers."""

    unit: Unit
    before: Callable[[Cases], Cases] = lambda cases: cases
    after: Callable[[np.ndarray, Cases], np.ndarray] = lambda d, cases: d


def ask(device, make_cases):
    """The device's signature and answers. Its k stays that of the catalogued unit it was made from."""
    unit, before, after = device if isinstance(device, Altered) else Altered(device)
    original = mxemu.unit(unit.arch, (unit.a_format, unit.b_format), instruction=unit.instruction)
    signature = Signature.of(unit)._replace(k=original.shape.k)
    cases = make_cases(signature)
    return signature, after(emulate(unit, before(cases), path="general"), cases)


def vary(field, values, *units, finding=lambda value: value, **fixed):
    return [(unit.replace(**{field: value}, **fixed), finding(value)) for unit in units for value in values]


def switch(field, off, on, *units, **fixed):
    return vary(field, (False, True), *units, finding=(off, on).__getitem__, **fixed)


def flush(site, *units):
    return vary("flush", ((), site), *units, finding=lambda sites: "flushed" if sites else "kept")


def widths_with(field, off, on, unit, widths):
    return [pair for bits in widths for pair in switch(field, off, on, unit, align_bits=bits)]


def descending(cases):
    return cases._replace(a=cases.a[:, ::-1].copy(), b=cases.b[:, ::-1].copy())


def zeros_that_count(cases):
    """A zero times b becomes two products that cancel, and so keep an exponent."""
    a, b, rows = cases.a.copy(), cases.b.copy(), (cases.a[:, 0] == 0) & (cases.b[:, 0] != 0)
    a[rows, :2], b[rows, 1] = (0x0080, 0x8080), b[rows, 0]
    return cases._replace(a=a, b=b)


def zero_groups_that_count(cases):
    """A zero group becomes one that cancels, under nonzero scales."""
    a, b = cases.a.copy(), cases.b.copy()
    rows = (cases.scale_a[:, 0] == 0) | ~a.any(axis=1)
    a[rows, :2], b[rows, :2] = (0x2, 0xA), 0x2
    return cases._replace(a=a, b=b, scale_a=np.maximum(cases.scale_a, 0x08))


def nan_scales_as_one(cases):
    return cases._replace(
        **{k: np.where(s == 0xFF, np.uint8(0x7F), s) for k, s in cases._asdict().items() if "scale" in k}
    )


def finite_for_special(d, cases):
    return np.where(d & 0x7F800000 == 0x7F800000, d & 0x80000000 | 0x7F7FFFFF, d)


def nan_of_c(d, cases):
    return np.where(cases.c & 0x7FFFFFFF > 0x7F800000, cases.c, d)


def signed_scale(d, cases):
    return d ^ (cases.scale_a[:, 0] >> 7).astype(np.uint32) << 31


def rounded_to_tf32(cases):
    special = cases.a & 0x7F800000 == 0x7F800000
    return cases._replace(a=np.where(special, cases.a | (cases.a & 1) << 22, cases.a + 0x1000))


def tied_widths(bits):
    return LATE.replace(sum_bits=48, normalised_bits=bits, align_bits=48, group_bits=48)


_NAN_WORDS = {
    NAN: "all ones",
    0xFFC00000: "negative quiet",
    0x7FC00000: "positive quiet",
    NAN - 1: "another NaN",
}
_ALIGNMENTS = [
    pair
    for bits in (5, 8, 15, 16, 24, 31, 35, 47)
    for pair in vary("align_rounding", ROUNDINGS, BF16, align_bits=bits)
]

WITNESSES = {
    "subnormal-a": flush("a", BF16, E5M2, FP64, MX, FP4),
    "subnormal-b": flush("b", BF16, E5M2, FP64, MX, FP4),
    "subnormal-c": flush("c", BF16, E5M2, FP64, MIXED, HALF),
    "subnormal-product": flush("products", BF16, PAIRWISE, FP64, HALF, MX),
    "subnormal-result": flush("sums", BF16, PAIRWISE, FP64, HALF, MX),
    "subnormal-partial-sum": flush("sums", PAIRWISE),
    "step": [
        *vary("step", range(1, 17), BF16, LATE, EXACT, HALF),
        *vary("step", (2, 3, 4, 8, 16), PAIRWISE),
        *vary("step", (1, 2, 3, 4), MIXED),
        *vary("step", (8, 16, 32), E5M2, LOWERED, align_bits=13, result_bits=13),
        *(
            pair
            for mode in ROUNDINGS
            for pair in vary("step", (4, 16), BF16, align_bits=9, align_rounding=mode)
        ),
        (FMA, 1),
    ],
    "c-bits": [
        *vary("align_bits", WIDTHS, BF16),
        *vary("align_bits", (13, 25, 35), HALF, MIXED, MX, FP4, NVFP4),
        *vary("c_bits", (20, 24, 30), LATE),
        (FMA, 23),
        (EXACT, 64),
        (LOWERED, 64),
    ],
    "product-bits": [
        *vary("align_bits", WIDTHS, BF16),
        *vary("align_bits", (13, 24, 25), HALF, MIXED, MX, FP4, E5M2, LOWERED, LATE),
        (PAIRWISE, 23),
        (EXACT, 64),
    ],
    "result-bits": [
        *vary("result_bits", range(1, 24), BF16),
        *vary("result_bits", (5, 10), HALF, MIXED, FP4),
    ],
    "exact-products": [(BF16, "exact"), (FP64, "exact"), (BF16.replace(align_bits=13), "cut")],
    "c-rounding": [*_ALIGNMENTS, *vary("merge_rounding", ROUNDINGS, LATE)],
    "product-rounding": [*_ALIGNMENTS, *vary("align_rounding", ROUNDINGS, LATE, E5M2, LOWERED, MX, FP4)],
    "c-cutoff": vary("c_cutoff", (None, *range(21, 29), 35, 45), LATE, finding=lambda n: n or 64),
    "rounding": [
        *vary("rounding", ROUNDINGS, BF16, LATE, EXACT, PAIRWISE, FP64, HALF, MIXED, FP4),
        *vary("rounding", ROUNDINGS, BF16, align_bits=13, result_bits=13),
        *vary("add_rounding", ROUNDINGS, LOWERED),
    ],
    "product-sum-rounding": vary("rounding", ROUNDINGS, BF16, LOWERED, EXACT),
    "sum-bits": [
        *((tied_widths(bits), bits) for bits in range(25, 36)),
        *vary("sum_bits", (26, 30), LATE),
        (EXACT, 64),
    ],
    "sum-bits-below": [
        *((tied_widths(bits), bits + 1) for bits in range(24, 35)),
        *vary("sum_bits", (26, 30), LATE),
        (EXACT, 64),
    ],
    "order": [
        *((unit, "aligned together") for unit in (BF16, LATE, HALF, E5M2, MX)),
        (PAIRWISE, "pairs first"),
        (PAIRWISE.replace(order="serial"), "left to right"),
        (LOWERED, "in passes"),
        (EXACT, "exact"),
    ],
    "groups": [
        *(
            (LATE.replace(groups=n, group_run=run), grouping(n, run))
            for n, run in product((1, 2, 3), (1, 2, 4))
        ),
        (LATE.replace(groups=2, group_run=8, align_bits=13), grouping(2, 8)),
        *vary("groups", (2, 3, 4), LOWERED, finding=lambda n: grouping(n, 2)),
        (BF16, "one"),
    ],
    "c-joins": [
        *(
            (unit, "with the products")
            for unit in (BF16, EXACT, HALF, E5M2, FP4, BF16.replace(rounding="rne"))
        ),
        *((unit, "after the products") for unit in (LATE, PAIRWISE, LOWERED, LATE.replace(rounding="rz"))),
    ],
    "step-order": [(FMA, "ascending"), (FP64, "ascending"), (Altered(FMA, descending), "other")],
    "product-normalisation": [
        *widths_with("normalise_products", "not normalised", "normalised", BF16, range(10, 37)),
        *switch("normalise_products", "not normalised", "normalised", LATE, E5M2, LOWERED, MX, HALF),
    ],
    "subnormal-exponent": [
        *widths_with("normalise_products", "the smallest normal's", "its own", BF16, (10, 17, 24, 36)),
        *switch("normalise_products", "the smallest normal's", "its own", TF32, LATE, E5M2),
    ],
    "zero-exponent": [(BF16, "ignored"), (LATE, "ignored"), (Altered(BF16, zeros_that_count), "counted")],
    "sum-normalisation": [
        *vary("align_bits", (13, 23, 24, 25, 35), BF16, finding=lambda _: "not normalised"),
        (PAIRWISE, "normalised"),
        (FMA, "normalised"),
    ],
    "carry-bits": vary("carry_bits", (None, *range(1, 7)), BF16, MX, FP4, finding=lambda bits: bits or 7),
    "monotonicity": [
        *((BF16.replace(align_bits=bits), "violated") for bits in (23, 24, 25)),
        (BF16.replace(align_bits=13, result_bits=13), "violated"),
        *((unit, "no violation seen") for unit in (EXACT, PAIRWISE, FMA, LATE)),
    ],
    "overflow": vary("overflow", ("inf", "saturate"), BF16, LATE, HALF, FP64, FP4),
    "product-overflow": [
        *switch("product_overflow", "kept", "overflow", BF16, LATE, EXACT, HALF, FP4, BF16.replace(step=1)),
        (PAIRWISE, "overflow"),
    ],
    "underflow-depth": [
        *vary("exponent_floor", range(-147, -124), BF16, finding=lambda floor: 25 - floor),
        *vary("exponent_floor", range(-147, -140), FP4, finding=lambda floor: 35 - floor),
        *vary("exponent_floor", range(-136, -124), BF16, finding=lambda floor: 25 - floor, rounding="rne"),
        *vary("exponent_floor", (-22, -21, -15), HALF, finding=lambda floor: 25 - floor),
    ],
    "underflow-sticky": [
        (LATE, "tie goes to zero"),
        (LATE.replace(align_rounding="rd"), "tie is broken"),
        (EXACT, "tie is broken"),
    ],
    "zero-sum": [
        (BF16, "+0"),
        (EXACT, "+0"),
        (PAIRWISE.replace(flush=True), "+0"),
        (PAIRWISE, "-0"),
        (FP64, "-0"),
    ],
    "zero-cancellation": [(FMA, "+0"), (BF16, "+0"), (FMA.replace(rounding="rd"), "-0")],
    "zero-underflow": [
        *switch("signed_zeros", "+0", "-0", BF16, LATE, EXACT, HALF, FP64),
        (EXACT.replace(rounding="rd"), "not zero"),
    ],
    "zero-flush": switch("signed_zeros", "+0", "-0", PAIRWISE, BF16, HALF, flush="sums"),
    "infinities": [
        *((unit, "propagate") for unit in (BF16, LATE, PAIRWISE, FP4)),
        (Altered(BF16, after=finite_for_special), "do not propagate"),
    ],
    "nan": [
        *vary("nan", _NAN_WORDS, BF16, MIXED, FP4, finding=_NAN_WORDS.get),
        (Altered(BF16, after=nan_of_c), "payload kept"),
        (Altered(BF16, after=finite_for_special), "not NaN"),
    ],
    "operand-padding": [(TF32, "cleared"), (Altered(TF32, rounded_to_tf32), "used")],
    "scale-nan": [(MX, "gives NaN"), (NVFP4, "gives NaN"), (Altered(MX, nan_scales_as_one), "is ignored")],
    "scale-sign": [(NVFP4, "ignored"), (Altered(NVFP4, after=signed_scale), "used")],
    "group-exponent": [
        *vary("align_bits", range(20, 45, 4), FP4, finding=lambda _: "the scales' alone"),
        *vary("align_bits", range(20, 45, 4), UNGROUPED, finding=lambda _: "includes the operands'"),
    ],
    "zero-group": [(MX, "ignored"), (NVFP4, "ignored"), (Altered(NVFP4, zero_groups_that_count), "counted")],
    "group-size": vary("groups", (2, 4, 8, 16, 32, 64), FP4, finding=lambda groups: 64 // groups),
}
