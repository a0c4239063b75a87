"""Which exponent a term is given, what happens to carries, and the anomaly that follows from both."""

from collections.abc import Iterator, Mapping
from fractions import Fraction

from mxemu.hardware.cases.vectors.feature import (
    AnswerKind,
    Claim,
    Draft,
    FactorPair,
    Needs,
    either,
    feature,
    first_left,
    threshold,
)
from mxemu.hardware.cases.vectors.space import Space
from mxemu.hardware.cases.vectors.widths import ADDED_LAST, LIKELY_WIDTHS, ONE_PRODUCT, at_least, step_beyond
from mxemu.hardware.cases.vectors.words import ONE, THREE_HALVES, ZERO, two

_CHIP_WIDTHS = (13, 23, 24, 25, 35)
CARRIES = range(1, 8)
NORMALISED = ("not normalised", "normalised")


def _powers(space: Space, x: Fraction) -> tuple[Fraction, Fraction]:
    """Normal powers of two a and b with the product x, which is at least 1."""
    a = min(x, two(space.a.emax))
    return a, x / a


@feature(
    "product-normalisation",
    "Normalisation of products",
    NORMALISED,
    why="""1.5 * 1.5 X and its negative cancel beside a term on the accumulator's last bit, X / 2^n for the
    measured width n. The term comes back if the products keep the exponent of X. If 2.25 X is normalised
    first, its exponent is one higher and the term is lost.""",
    impossible=ONE_PRODUCT,
)
def product_normalisation(space: Space) -> Iterator[Draft]:
    # A lowered unit never aligns c, so there the last bit has to be a product's.
    as_product = space.eight_bit and not space.scaling and space.k >= 8 and space.gap > 25
    above_last_bit = space.above_product if as_product else space.above_c
    for n in LIKELY_WIDTHS:
        x = ONE if space.scaling else min(above_last_bit(n), two(space.d.emax - 1))
        a, b = (THREE_HALVES * power for power in _powers(space, x))
        large, last_bit = {0: FactorPair(a, b), 1: FactorPair(-a, b)}, x * two(-n)
        claims = either(last_bit, "not normalised", AnswerKind.ELSE, "normalised")
        if as_product:
            yield Draft(n, {**large, 4: last_bit}, ZERO, claims, {"product-bits": (n,), **step_beyond(4)})
        else:
            yield Draft(n, large, last_bit, claims, {"c-bits": (n,), **step_beyond(1)})


@feature(
    "subnormal-exponent",
    "Exponent of a subnormal operand",
    ("the smallest normal's", "its own"),
    why="""Two products X and -X with a subnormal a cancel, and c lies within the measured width below X. c
    comes back if a is normalised. If a keeps the smallest normal exponent, the products count as larger than
    they are, and c falls off the end.""",
    impossible=ONE_PRODUCT,
)
def subnormal_exponent(space: Space) -> Iterator[Draft]:
    depth = space.a.fraction_bits if space.c.bits > 16 else min(2, space.a.fraction_bits)
    a, b = two(space.a.emin - depth), ONE if space.fp4_form else two(space.b.emax)
    for n in LIKELY_WIDTHS[::depth]:
        c = a * b * two(-n)
        claims = either(c, "its own", AnswerKind.ELSE, "the smallest normal's")
        needs = {"c-bits": range(n, n + depth), **step_beyond(1)}
        yield Draft(n, {0: FactorPair(a, b), 1: FactorPair(-a, b)}, c, claims, needs)


ZERO_TERMS = ("ignored", "counted")


def beside_small_c(space: Space, label: str, zero: Mapping[int, Fraction | FactorPair]) -> Draft:
    """Whether products that come to zero cost the smallest normal c its bits."""
    c = two(space.c.emin)
    claims = [Claim(c, ZERO_TERMS[:1]), Claim(AnswerKind.SAME, ZERO_TERMS, "c is lost anyway")]
    return Draft(
        label, zero, c, [*claims, Claim(AnswerKind.ELSE, ZERO_TERMS[1:])], control=Draft("control", {}, c)
    )


@feature(
    "zero-exponent",
    "Exponent of a zero product",
    ZERO_TERMS,
    why="""Zero times the largest b stands beside the smallest normal c. c comes back unless the product, for
    all that it is zero, sets the exponent that c is aligned to. The control has c alone.""",
)
def zero_exponent(space: Space) -> Iterator[Draft]:
    yield beside_small_c(space, "a", {0: FactorPair(ZERO, two(space.b.emax))})


@feature(
    "sum-normalisation",
    "Normalisation of partial sums",
    NORMALISED,
    why="""X + X carries into the next binade before negative terms bring the sum back, and one more term sits
    on the accumulator's last bit, X / 2^n for the measured width n. It comes back if the carry only widens
    the sum. If a partial sum is normalised and rounded, as it is where a step ends early, it is lost.""",
    impossible="there are fewer than three products",
)
def sum_normalisation(space: Space) -> Iterator[Draft]:
    for n in sorted({space.precision, *_CHIP_WIDTHS}):
        x = min(space.above_c(n), two(space.d.emax - 1))
        claims = either(x * two(-n), "not normalised", AnswerKind.ELSE, "normalised")
        yield Draft(n, {0: x, 1: x, 2: -x, 3: -x}, x * two(-n), claims, {"c-bits": (n,)})
    x = space.above_product(space.precision)
    claims = either(x / 2 + x * space.ulp, "not normalised", AnswerKind.ELSE, "normalised")
    needs = {"product-bits": (space.precision,), "result-bits": (space.precision,), **step_beyond(2)}
    yield Draft("product", {0: x, 1: x, 2: x * space.ulp}, -THREE_HALVES * x, claims, needs)


@feature(
    "carry-bits",
    "Carry bits",
    CARRIES,
    why="""A product's significand is below 4, so a sum of 2^(m+1) or more needs m carry bits above those two.
    2^m products of 1.5 * 1.5 make such a sum; a narrower adder drops its leading bit. In "full", the products
    are as large as significands get, and c tops their sum up to just past 2^(m+2), the most that this many
    can reach; a narrower adder leaves only the excess. In "group", scaled 4-bit products under the exponent 0
    sum to 288.""",
    impossible=ONE_PRODUCT,
)
def carry_bits(space: Space) -> Iterator[Draft]:
    a_ulp, b_ulp = two(-space.a.fraction_bits), two(-space.b.fraction_bits)
    aligned: Needs = {"c-bits": range(2, ADDED_LAST), "product-normalisation": NORMALISED[:1]}
    # No width holds a whole fp64 product.
    whole_products = at_least(space.a.fraction_bits + space.b.fraction_bits + 1)
    for m in CARRIES[:-1]:
        count = 1 << m
        needs: Needs = {**aligned, **step_beyond(count - 1), "result-bits": at_least(3)}
        if m > 1:
            products = dict.fromkeys(range(count), FactorPair(THREE_HALVES, THREE_HALVES))
            yield Draft(count, products, ZERO, threshold(count * THREE_HALVES**2, m, CARRIES), needs)
        if whole_products and (c := 2 * count * (a_ulp + b_ulp)) < 2:
            needs = {**needs, "product-bits": whole_products}
            claims = [Claim(count * a_ulp * b_ulp, CARRIES[:m]), Claim(AnswerKind.ELSE, CARRIES[m:])]
            yield Draft(
                f"{count}-full",
                dict.fromkeys(range(count), FactorPair(2 - a_ulp, 2 - b_ulp)),
                c,
                claims,
                needs,
            )
    if space.fp4_form:
        products = dict.fromkeys(range(8), FactorPair(6 * ONE, 6 * ONE))
        needs = {"group-exponent": ("the scales' alone",), "result-bits": at_least(3)}
        yield Draft("group", products, ZERO, threshold(288 * ONE, CARRIES[-1], CARRIES), needs)


MONOTONIC = ("no violation seen", "violated")


@feature(
    "monotonicity",
    "Monotonicity",
    MONOTONIC,
    why="""The control has c = X and some products of half the accumulator's last bit, which are all lost: d =
    X. With c one place below X, the exponent drops by one and the products all count. There are enough to
    bring d one place above X, so a smaller c gives a larger d. Vector F-P is for F accumulator bits and P
    result bits. In F-P-short a product takes 3/4 X away; d then has finer places, and fewer products do.""",
    impossible="there are too few products, or c is too coarse, to gain more than one place of c",
    settle=first_left,
)
def monotonicity(space: Space) -> Iterator[Draft]:
    claims = [Claim(AnswerKind.ABOVE, MONOTONIC[1:]), Claim(AnswerKind.ELSE, MONOTONIC, "no violation")]
    full = space.precision
    for width, bits in sorted({(full, full), (full + 1, full), (full + 2, full), (13, min(13, full))}):
        x = space.large_c(width + 1, width + 1)
        lost, to_place = x * two(-width - 1), 1 << (width - bits)
        short = {0: -x * 3 / 4, **dict.fromkeys(range(1, 1 + to_place + max(to_place // 2, 1)), lost)}
        for suffix, products in (("", dict.fromkeys(range(3 * to_place), lost)), ("-short", short)):
            label = f"{width}-{bits}{suffix}"
            control = Draft(f"{label}-control", products, x)
            yield Draft(label, products, x - x * two(-bits - 1), claims, control=control)


FEATURES = (
    product_normalisation,
    subnormal_exponent,
    zero_exponent,
    sum_normalisation,
    carry_bits,
    monotonicity,
)
