"""Which way terms are cut at alignment and sums are rounded, for each sign."""

from collections.abc import Iterator
from fractions import Fraction

from mxemu.probes.vectors.record import Claim, Draft, Match, Needs, feature, threshold
from mxemu.probes.vectors.space import Space
from mxemu.probes.vectors.widths import (
    ONE_PRODUCT,
    WIDTHS,
    at_least,
    beside_products,
    step_beyond,
    two_and_tail,
)
from mxemu.probes.vectors.words import ONE, THREE_HALVES, ZERO, two
from mxemu.units.rules import ROUNDINGS

NEAREST = ("rne", "rna")
SIGNS = {"+": 1, "-": -1}
# What is left over beyond a whole number of units in the last place, and the roundings that go up on it.
_REMAINDERS = {
    "tie-even": (Fraction(1, 2), ("rna",)),
    "tie-odd": (Fraction(3, 2), NEAREST),
    "three-quarters": (Fraction(3, 4), NEAREST),
}


def _claims(sign: int, nearest: tuple[str, ...], away: Fraction, toward: Fraction | Match) -> list[Claim]:
    """The magnitude goes up under the rounding directed that way, and under those of `nearest`."""
    modes = {*nearest, "ru" if sign > 0 else "rd"}
    smaller = toward if isinstance(toward, Match) else sign * toward
    return [Claim(sign * away, modes), Claim(smaller, set(ROUNDINGS) - modes)]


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
    whose run holds the measured width counts.""",
    impossible=ONE_PRODUCT,
)
def c_rounding(space: Space) -> Iterator[Draft]:
    for label, sign, widths, ones in _windows(space, 8):
        x = space.above_c(widths.stop)
        claims = _claims(sign, NEAREST, x * two(-widths.start), Match.ELSE)
        products = {0: THREE_HALVES * x, 1: -THREE_HALVES * x}
        yield Draft(label, products, sign * x * ones, claims, {"c-bits": widths})


@feature(
    "product-rounding",
    "Rounding of products at alignment",
    ROUNDINGS,
    why="As c-rounding, but the run of ones is a product, in the place that product-bits gives it.",
    impossible=f"{ONE_PRODUCT}, or products cannot lie far enough apart",
)
def product_rounding(space: Space) -> Iterator[Draft]:
    fractions = sorted((space.a.fraction_bits, space.b.fraction_bits))
    # 63 = 7 * 9 and 15 = 3 * 5 are longer runs than a narrow operand holds alone.
    bits = 8 if fractions[1] >= 7 else 6 if fractions >= [2, 3] else 4 if fractions[1] >= 2 else 2
    for label, sign, widths, ones in _windows(space, bits):
        x = space.above_product(widths.stop)
        products, c = beside_products(space, THREE_HALVES * x, sign * x * ones)
        claims = _claims(sign, NEAREST, x * two(-widths.start), Match.ELSE)
        yield Draft(label, products, c, claims, {"product-bits": widths, **step_beyond(max(products))})


@feature(
    "c-cutoff",
    "Binades below which c is dropped",
    WIDTHS,
    why="""Two products X and -X cancel, and in rung n c = -X / 2^n. Where c is rounded down at alignment,
    even the smallest negative c leaves one unit of the last kept bit; a zero shows that c was dropped
    first.""",
    impossible=f"{ONE_PRODUCT}, or c cannot lie that far below a product",
)
def c_cutoff(space: Space) -> Iterator[Draft]:
    for n in (*range(22, 29), 32, 40, space.deepest):
        x = space.above_c(n)
        claims = [Claim(Match.ZERO, range(n)), Claim(Match.ELSE, at_least(n))]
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
        claims = _claims(sign, NEAREST, Fraction(3), Match.ELSE)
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


def _tie_breakers(space: Space, tie: Fraction, above: Fraction) -> Iterator[Draft]:
    """X + tie lies halfway between an even neighbour and the odd one above, in units of X's last place."""
    bits = space.precision
    needs = {"rounding": ("rne",), "result-bits": (bits,), "c-bits": at_least(bits), **step_beyond(1)}
    for n in (*range(bits + 3, bits + 12), space.deepest):
        x = space.large_c(bits + 1, n)
        claims = threshold(x + x * above * space.ulp, n, WIDTHS)
        yield Draft(n, {0: x * tie * space.ulp, 1: x * two(-n)}, x, claims, needs)


@feature(
    "sum-bits",
    "Bits that decide a tie above a power of two",
    WIDTHS,
    why="""c = X and a product of half its last place make a tie, which goes to X. In rung n a second product
    X / 2^n breaks the tie upward, if that bit is still there when the sum is rounded to nearest.""",
    impossible=ONE_PRODUCT,
)
def sum_bits(space: Space) -> Iterator[Draft]:
    yield from _tie_breakers(space, Fraction(1, 2), ONE)


@feature(
    "sum-bits-below",
    "Bits that decide a tie below a power of two",
    WIDTHS,
    why="""As sum-bits, with a tie just below X. One more bit than there shows a cut made after the sum is
    normalised; the same number shows a cut made where the sum is aligned to c.""",
    impossible=ONE_PRODUCT,
)
def sum_bits_below(space: Space) -> Iterator[Draft]:
    yield from _tie_breakers(space, Fraction(-3, 4), Fraction(-1, 2))


FEATURES = (c_rounding, product_rounding, c_cutoff, rounding, product_sum_rounding, sum_bits, sum_bits_below)
