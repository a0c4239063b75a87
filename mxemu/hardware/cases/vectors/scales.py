"""Block scales, and the exact groups in which scaled 4-bit products are summed."""

from collections.abc import Iterator
from dataclasses import replace

from mxemu.hardware.cases.vectors.feature import (
    AnswerKind,
    Claim,
    Draft,
    FactorPair,
    Needs,
    either,
    feature,
    threshold,
)
from mxemu.hardware.cases.vectors.normalisation import ZERO_TERMS, beside_small_c
from mxemu.hardware.cases.vectors.space import FP4_GROUP, Space
from mxemu.hardware.cases.vectors.widths import step_beyond
from mxemu.hardware.cases.vectors.words import ONE, ZERO, Word, two
from mxemu.model.formats import UE4M3

_UNSCALED = "there are no block scales"
_NOT_FP4 = "the operands are not scaled e2m1 with 64 products"
GROUP_SIZES = range(1, 2 * FP4_GROUP + 1)


@feature(
    "scale-nan",
    "A NaN scale",
    ("gives NaN", "is ignored"),
    why="""One scale of a block is NaN, and c = 1. d should be NaN, even where all the block's products are
    zero.""",
    impossible=_UNSCALED,
)
def scale_nan(space: Space) -> Iterator[Draft]:
    if space.scaling and space.scaling.format.nan_word:
        nan = Word(space.scaling.format.nan_word)
        claims = either(AnswerKind.NAN, "gives NaN", AnswerKind.ELSE, "is ignored")
        yield Draft("a", {0: ONE}, ONE, claims, scales=FactorPair(nan, ONE))
        yield Draft("b-times-zero", {}, ONE, claims, scales=FactorPair(ONE, nan))


@feature(
    "scale-sign",
    "Sign bit of a ue4m3 scale",
    ("ignored", "used"),
    why="The product is 1, and one scale is 2 with its sign bit set: d is 2, or -2 if the bit is read.",
    impossible="there are no ue4m3 scales",
)
def scale_sign(space: Space) -> Iterator[Draft]:
    if space.scaling and space.scaling.format == UE4M3:
        claims = either(2 * ONE, "ignored", -2 * ONE, "used")
        yield Draft("two", {0: ONE}, ZERO, claims, scales=FactorPair(Word(0xC0), ONE))


@feature(
    "group-exponent",
    "Exponent of a scaled 4-bit term",
    ("the scales' alone", "includes the operands'"),
    why="""4 * 4 and its negative cancel under scales of 1, and c = 2^-n lies within the measured width below
    1. c comes back if the scales alone give the exponent. If the operands add their 4 binades, it is
    lost.""",
    impossible=_NOT_FP4,
)
def group_exponent(space: Space) -> Iterator[Draft]:
    if not space.fp4_form:
        return
    products = {0: FactorPair(4 * ONE, 4 * ONE), 1: FactorPair(-4 * ONE, 4 * ONE)}
    for n in range(20, 45, 4):
        claims = either(two(-n), "the scales' alone", AnswerKind.ELSE, "includes the operands'")
        yield Draft(n, products, two(-n), claims, {"c-bits": range(n, n + 4)})


@feature(
    "zero-group",
    "Exponent of a zero group",
    ZERO_TERMS,
    why="""A block has the largest scales but only zero products, or nonzero products and a zero scale, and c
    is the smallest normal number. c comes back unless the group sets the exponent that c is aligned to. A
    group that is zero because it cancels does set it: that is what c-bits measures.""",
    impossible=_UNSCALED,
)
def zero_group(space: Space) -> Iterator[Draft]:
    if space.scaling:
        largest = two(space.scaling.format.emax)
        yield replace(beside_small_c(space, "products", {}), scales=FactorPair(largest, largest))
        yield replace(beside_small_c(space, "scale", {0: ONE}), scales=FactorPair(ZERO, largest))


@feature(
    "group-size",
    "Scaled 4-bit products summed exactly",
    GROUP_SIZES,
    why="""c = X, and the products at k = 0 and k = j are each minus half of the accumulator's 35th bit. Cut
    one by one they vanish, and d = X. Summed exactly first they make a whole bit, and rounding toward zero
    gives the number just below X.""",
    impossible=_NOT_FP4,
)
def group_size(space: Space) -> Iterator[Draft]:
    if not space.fp4_form:
        return
    x = space.large_c(36, 36)
    needs: Needs = {
        "c-bits": (35,),
        "rounding": ("rz",),
        "result-bits": (space.precision,),
        **step_beyond(FP4_GROUP),
    }
    for j in (1, 2, 3, 4, 7, 8, 15, 16, 31):
        together, _ = threshold(x - x * space.ulp / 2, j + 1, GROUP_SIZES)
        yield Draft(j, dict.fromkeys((0, j), -x * two(-36)), x, [together, Claim(x, range(1, j + 1))], needs)


FEATURES = (scale_nan, scale_sign, group_exponent, zero_group, group_size)
