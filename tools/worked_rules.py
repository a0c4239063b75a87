"""The chips' rules worked out in plain fractions, with their numbers written in.

These give the answers in testvectors/. They share no code and no table with the emulator, and leave out
every field that no chip uses, so the committed answers check the emulator and do not come from it.
"""

import math
from fractions import Fraction
from typing import NamedTuple

from mxemu.formats import FP16, FP32, Format
from mxemu.probes.vectors import Vector
from mxemu.probes.vectors.words import binade, two, value_of, word_of

Number = Fraction | float
"""Zeros, infinities and NaN are floats."""


class Term(NamedTuple):
    value: Number
    exponent: int | None


def regular(x):
    return isinstance(x, Fraction)


def multiply(x, y):
    if regular(x) and regular(y):
        return x * y
    return math.prod((1.0 if z > 0 else -1.0) if regular(z) else z for z in (x, y))


def add(*terms):
    """The exact sum, with the zeros and specials of IEEE 754."""
    rest = sum((x for x in terms if not regular(x)), -0.0)
    if math.isfinite(rest) and any(map(regular, terms)):
        return sum(filter(regular, terms)) or 0.0
    return rest


def cut(x, grid, rounding):
    """x as a multiple of 2^grid. `round` on a fraction is to nearest, ties to even."""
    return rounding(x / two(grid)) * two(grid) or (0.0 if x > 0 else -0.0) if regular(x) else x


def exponent(x, fmt):
    return max(binade(x), fmt.emin) if regular(x) else None


def rounded(x, fmt, rounding=round, bits=None):
    if regular(x):
        x = cut(x, exponent(x, fmt) - (bits or fmt.fraction_bits), rounding)
    return multiply(x, math.inf) if regular(x) and binade(x) > fmt.emax else x


def top(terms, *more):
    return max([term.exponent for term in terms if term.exponent is not None] + list(more), default=None)


def aligned_sum(terms, grid, rounding):
    return add(*(cut(term.value, grid, rounding) for term in terms))


class Chip:
    length: int
    """L: the products of one step."""

    def read(self, word: int, fmt: Format) -> Term:
        x = value_of(word, fmt)
        return Term(x, exponent(x, fmt))

    def products(self, vector: Vector) -> list[Term]:
        a_format, b_format, _, _, _, scaling = vector.signature
        products = []
        for k, words in enumerate(zip(vector.a, vector.b, strict=True)):
            factors = [self.read(words[0], a_format), self.read(words[1], b_format)]
            if scaling:
                scales = vector.scale_a[k // scaling.block], vector.scale_b[k // scaling.block]
                factors += [Chip.read(self, word, scaling.format) for word in scales]
            value = factors[0].value
            for factor in factors[1:]:
                value = multiply(value, factor.value)
            products.append(Term(value, self.exponent_of(factors) if regular(value) else None))
        return products

    def exponent_of(self, factors: list[Term]) -> int:
        return sum(factor.exponent for factor in factors)

    def answer(self, vector: Vector) -> int:
        products, fmt = self.products(vector), vector.signature.d_format
        d = value_of(vector.c, vector.signature.c_format)
        for k in range(0, len(products), self.length):
            c = Term(d, exponent(d, fmt if k else vector.signature.c_format))
            d = self.step(products[k : k + self.length], c, fmt)
        return self.nan_word(fmt) if d != d else word_of(d, fmt)

    def nan_word(self, fmt: Format) -> int:
        return 0xFFC00000 if fmt == FP32 else 0xFFF8000000000000

    def step(self, products: list[Term], c: Term, fmt: Format) -> Number:
        raise NotImplementedError


class Fused(Chip):
    def __init__(self, length, align_bits, result_bits, floor):
        self.length, self.align_bits, self.result_bits, self.floor = length, align_bits, result_bits, floor

    def nan_word(self, fmt):
        return 0x7FFF if fmt == FP16 else 0x7FFFFFFF

    def step(self, products, c, fmt):
        terms = [*products, c]
        total = aligned_sum(terms, top(terms, self.floor) - self.align_bits, math.trunc)
        return (
            rounded(total, fmt) if fmt == FP16 else rounded(total, fmt, math.trunc, self.result_bits)
        ) or 0.0


class Lowered(Fused):
    def read(self, word, fmt):
        x = value_of(word, fmt)
        return Term(x, exponent(x, FP16))

    def step(self, products, c, fmt):
        first = super().step([p for k, p in enumerate(products) if k % 4 < 2], Term(0.0, None), fmt)
        second = super().step(
            [p for k, p in enumerate(products) if k % 4 >= 2], Term(first, exponent(first, fmt)), fmt
        )
        return rounded(add(second, c.value), fmt)


class Grouped(Fused):
    def exponent_of(self, factors):
        return super().exponent_of(factors[2:])

    def step(self, products, c, fmt):
        groups = [products[k : k + 16] for k in range(0, 64, 16)]
        return super().step([Term(add(*(p.value for p in group)), top(group)) for group in groups], c, fmt)


class Exact(Chip):
    def __init__(self, length):
        self.length = length

    def step(self, products, c, fmt):
        return rounded(add(*(term.value for term in (*products, c))) or 0.0, fmt)


class Pairwise(Exact):
    def read(self, word, fmt):
        x = value_of(word, fmt)
        return Term(0.0, None) if abs(x) < two(fmt.emin) else Term(x, exponent(x, fmt))

    def step(self, products, c, fmt):
        def operation(x):
            x = rounded(x, fmt)
            return multiply(x, 0.0) if abs(x) < two(fmt.emin) else x

        level = [operation(product.value) for product in products]
        while len(level) > 1:
            level = [operation(add(x, y)) for x, y in zip(level[::2], level[1::2], strict=True)]
        return operation(add(0.0 if abs(c.value) < two(fmt.emin) else c.value, level[0]))


class LateAdd(Chip):
    def __init__(self, length, align_bits=24, groups=(slice(None),)):
        self.length, self.align_bits, self.groups = length, align_bits, groups

    def step(self, products, c, fmt):
        values = [multiply(x, math.inf) if regular(x) and binade(x) >= 128 else x for x, _ in products]
        if not regular(special := add(*values, c.value)) and not math.isfinite(special):
            return special
        groups = [group for members in self.groups if top(group := products[members]) is not None]
        sums = [Term(aligned_sum(g, top(g) - self.align_bits, math.trunc), top(g)) for g in groups]
        product_sum = aligned_sum(sums, top(sums) - 24, math.floor) if sums else 0.0
        c_exponent = -126 if c.exponent is None else c.exponent
        largest = top(sums, c_exponent)
        # Only the 8-bit instructions have two groups, and only they drop a small c.
        dropped = len(self.groups) == 2 and c_exponent < largest - 25
        addend = 0.0 if dropped else cut(c.value, largest - 24, math.floor)
        total = add(cut(product_sum, largest - 32, math.floor), addend)
        return rounded(rounded(total, fmt, math.floor, 31), fmt) or 0.0


class Fma(Chip):
    length = 1

    def step(self, products, c, fmt):
        return rounded(add(products[0].value, c.value), fmt)
