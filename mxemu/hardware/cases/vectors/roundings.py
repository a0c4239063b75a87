"""Which way terms are cut at alignment and sums are rounded, for each sign."""

from collections.abc import Callable, Collection, Iterator, Sequence
from fractions import Fraction
from itertools import product

from mxemu.hardware.cases.vectors.feature import AnswerKind, Claim, Draft, Finding, Needs, feature, threshold
from mxemu.hardware.cases.vectors.space import Space
from mxemu.hardware.cases.vectors.widths import (
    LIKELY_WIDTHS,
    ONE_PRODUCT,
    WIDTHS,
    at_least,
    beside_products,
    step_beyond,
    two_and_tail,
)
from mxemu.hardware.cases.vectors.words import ONE, THREE_HALVES, ZERO, two
from mxemu.model.rules.datapath import ROUNDINGS

_Findings = Collection[Finding]

NEAREST = ("rne", "rna")
SIGNS = {"+": 1, "-": -1}
# What is left over beyond a whole number of units in the last place, and the roundings that go up on it.
_REMAINDERS = {
    "tie-even": (Fraction(1, 2), ("rna",)),
    "tie-odd": (Fraction(3, 2), NEAREST),
    "three-quarters": (Fraction(3, 4), NEAREST),
}


def _claims(
    sign: int, nearest: tuple[str, ...], away: Fraction, toward: Fraction | AnswerKind
) -> list[Claim]:
    """The magnitude goes up under the rounding directed that way, and under those of `nearest`."""
    modes = {*nearest, "ru" if sign > 0 else "rd"}
    smaller = toward if isinstance(toward, AnswerKind) else sign * toward
    return [Claim(sign * away, modes), Claim(smaller, set(ROUNDINGS) - modes)]


def _ones_in_a_product(space: Space) -> int:
    """The longest run of ones, up to 8, that a product can have."""
    narrower, wider = sorted((space.a.fraction_bits, space.b.fraction_bits))
    if wider >= 7:
        return 8
    if narrower >= 2 and wider >= 3:
        return 6  # 63 = 7 * 9
    if wider >= 2:
        return 4  # 15 = 5 * 3
    return 2


def _windows(space: Space, bits: int) -> Iterator[tuple[str, int, range, Fraction]]:
    """Runs of ones, of both signs, for every width. A cut anywhere within a run leaves at least a half."""
    for start in range(0, space.deepest - 1, bits):
        widths = range(start, min(start + bits, space.deepest))
        for mark, sign in SIGNS.items():
            yield f"{mark}{start}", sign, widths, two(-start) - two(-start - bits)


@feature(
    "c-rounding",
    "Rounding of c at alignment",
    ROUNDINGS,
    why="""As in c-bits, two products cancel, but now c is a run of ones across the last kept bit. Rounded
    away from zero, the run carries into a single power of two; cut toward zero, it does not. Only the pair
    whose run holds the measured width counts. In tie-n, c is exactly half of bit n, which tells ties that go
    to even from ties that go away.""",
    impossible=ONE_PRODUCT,
)
def c_rounding(space: Space) -> Iterator[Draft]:
    for label, sign, widths, ones in _windows(space, 8):
        x = space.above_c(widths.stop)
        claims = _claims(sign, NEAREST, x * two(-widths.start), AnswerKind.ELSE)
        products = {0: THREE_HALVES * x, 1: -THREE_HALVES * x}
        needs = {"c-bits": widths, "result-bits": at_least(8), **step_beyond(1)}
        yield Draft(label, products, sign * x * ones, claims, needs)
    for n in sorted({*LIKELY_WIDTHS, space.precision}):
        x = space.above_c(n + 1)
        claims = _claims(1, ("rna",), x * two(-n), AnswerKind.ZERO)
        yield Draft(f"tie-{n}", {0: x, 1: -x}, x * two(-n - 1), claims, {"c-bits": (n,), **step_beyond(1)})


@feature(
    "product-rounding",
    "Rounding of products at alignment",
    ROUNDINGS,
    why="As c-rounding, with a product in place of c. It stands where product-bits puts it.",
    impossible=f"{ONE_PRODUCT}, or products cannot lie far enough apart",
)
def product_rounding(space: Space) -> Iterator[Draft]:
    bits = _ones_in_a_product(space)
    for label, sign, widths, ones in _windows(space, bits):
        x = space.above_product(widths.stop)
        products, c = beside_products(space, THREE_HALVES * x, sign * x * ones)
        claims = _claims(sign, NEAREST, x * two(-widths.start), AnswerKind.ELSE)
        needs = {"product-bits": widths, "result-bits": at_least(bits), **step_beyond(max(products))}
        yield Draft(label, products, c, claims, needs)
    for n in LIKELY_WIDTHS:
        x = space.above_product(n + 1)
        products, c = beside_products(space, x, x * two(-n - 1))
        claims = _claims(1, ("rna",), x * two(-n), AnswerKind.ZERO)
        yield Draft(f"tie-{n}", products, c, claims, {"product-bits": (n,), **step_beyond(max(products))})


@feature(
    "c-cutoff",
    "Binades below which c is dropped",
    WIDTHS,
    why="""Two products X and -X cancel, and in vector n c = -X / 2^n. Where c is rounded down at alignment,
    even the smallest negative c leaves one unit of the last kept bit; a zero shows that c was dropped
    first.""",
    impossible=f"{ONE_PRODUCT}, or c cannot lie that far below a product",
)
def c_cutoff(space: Space) -> Iterator[Draft]:
    for n in (*range(22, 29), 32, 40, space.deepest):
        x = space.above_c(n)
        claims = [Claim(AnswerKind.ZERO, range(n)), Claim(AnswerKind.ELSE, at_least(n))]
        yield Draft(n, {0: x, 1: -x}, -x * two(-n), claims, {"c-rounding": ("rd",)})


@feature(
    "rounding",
    "Rounding of the result",
    ROUNDINGS,
    why="""A sum just above 2 in magnitude is made from terms below 2, so that alignment loses nothing and the
    carry pushes bits out of the result. They are half a unit in the last place above an even neighbour, half
    above an odd one, or three quarters. For a result narrower than its format, c is all ones, which is at
    least a tie above an odd neighbour at any width: only rounding away from zero gives 3.""",
)
def rounding(space: Space) -> Iterator[Draft]:
    bits, ulp = space.precision, 2 * space.ulp
    for mark, sign in SIGNS.items():
        for name, (units, nearest) in _REMAINDERS.items():
            claims = _claims(sign, nearest, 2 + (units // 1 + 1) * ulp, 2 + units // 1 * ulp)
            needs: Needs = {"result-bits": (bits,), "c-bits": at_least(bits + (units.denominator > 2))}
            if units.denominator == 2:
                yield two_and_tail(space, mark + name, sign, units * ulp, claims, needs)
            else:
                c = Fraction(1, 2) + units * ulp
                yield Draft(mark + name, {0: sign * THREE_HALVES}, sign * c, claims, needs)
        needs = {"result-bits": range(1, bits), "c-rounding": ("rz",)}
        claims = _claims(sign, NEAREST, Fraction(3), AnswerKind.ELSE)
        yield Draft(f"{mark}ones", {0: sign * ONE}, sign * (2 - space.ulp), claims, needs)


@feature(
    "product-sum-rounding",
    "Rounding of a sum of products",
    ROUNDINGS,
    why="""As rounding, with two products and c = 0. It differs from that on a unit which rounds its products'
    sum to the result's format before it adds c.""",
    impossible=f"{ONE_PRODUCT}, or products cannot lie far enough apart",
)
def product_sum_rounding(space: Space) -> Iterator[Draft]:
    x = space.above_product(space.precision + 2)
    ulp = x * space.ulp
    needs = {"result-bits": (space.precision,), "product-bits": at_least(space.precision + 2)}
    for mark, sign in SIGNS.items():
        for name, (units, nearest) in _REMAINDERS.items():
            claims = _claims(sign, nearest, x + (units // 1 + 1) * ulp, x + units // 1 * ulp)
            yield Draft(mark + name, {0: sign * x, space.apart(1): sign * units * ulp}, ZERO, claims, needs)


def _tie_needs(space: Space, last_k: int) -> Needs:
    bits = space.precision
    return {"rounding": ("rne",), "result-bits": (bits,), "c-bits": at_least(bits), **step_beyond(last_k)}


def beside_c(
    space: Space, widths: Sequence[int], pieces: int, findings: Callable[[int], tuple[_Findings, _Findings]]
) -> Iterator[tuple[int, Draft]]:
    """For each n: c = X, and X / 2^n split into equal products, placed so that d is X only if they are lost.

    `findings` gives for each n what it means if they are lost, and if they count.
    """
    for mode, n in product(("rz", "rne"), widths):
        depth = n + pieces.bit_length() - 1
        if mode == "rz":
            x = space.large_c(depth, depth)
            products = dict.fromkeys(range(pieces), -x * two(-depth))
            needs: Needs = {"rounding": ("rz",), **step_beyond(pieces - 1)}
        elif n > space.precision + 1:
            x = space.large_c(space.precision + 1, depth)
            products = {0: x * space.ulp / 2, **dict.fromkeys(range(1, pieces + 1), x * two(-depth))}
            needs = _tie_needs(space, pieces)
        else:
            continue
        lost, counted = findings(n)
        yield n, Draft(f"{mode}-{n}", products, x, [Claim(x, lost), Claim(AnswerKind.ELSE, counted)], needs)


@feature(
    "sum-bits",
    "Bits below c where a product counts",
    WIDTHS,
    why="""c = X, and vector n has a product of X / 2^n. Where results are rounded toward zero it is negative,
    and d falls below X if it counts. Where they are rounded to nearest it joins a product of half the last
    place of X: that tie goes to X, unless the small product is still there to break it.""",
    impossible="c cannot lie far enough above a product",
)
def sum_bits(space: Space) -> Iterator[Draft]:
    for _, draft in beside_c(space, (*LIKELY_WIDTHS, space.deepest), 1, lambda n: (range(n), at_least(n))):
        yield draft


@feature(
    "sum-bits-below",
    "Bits below c, when d loses a binade",
    WIDTHS,
    why="""As sum-bits under rounding to nearest, with a tie just below X. One more bit than there shows a cut
    made after the sum is normalised; the same number shows a cut made where the sum is aligned to c.""",
    impossible=f"{ONE_PRODUCT}, or c cannot lie far enough above a product",
)
def sum_bits_below(space: Space) -> Iterator[Draft]:
    bits = space.precision
    needs = {**_tie_needs(space, 1), "sum-bits": at_least(bits + 2)}
    for n in (*range(bits + 3, LIKELY_WIDTHS.stop), max(space.deepest, bits + 3)):
        x = space.large_c(bits + 1, n)
        claims = threshold(x - x * space.ulp / 2, n, WIDTHS)
        yield Draft(n, {0: -x * space.ulp * 3 / 4, 1: x * two(-n)}, x, claims, needs)


FEATURES = (c_rounding, product_rounding, c_cutoff, rounding, product_sum_rounding, sum_bits, sum_bits_below)
