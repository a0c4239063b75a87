"""Each named rule written out in plain arithmetic, with no tree. It shares no code with mxemu's
implementations, which all read the same trees and would agree on a wrong one.

Numbers are Python floats where they are not finite or are zero, so that IEEE gives specials and signs, and
fractions otherwise.
"""

import math
from fractions import Fraction
from functools import cache
from typing import NamedTuple

import numpy as np

from mxemu.model.formats import BF16, FP16, FP32

TO_INTEGER = {
    "rne": round,
    "rna": lambda x: math.trunc(x + Fraction(1 if x > 0 else -1, 2)),
    "rz": math.trunc,
    "ru": math.ceil,
    "rd": math.floor,
}


class Term(NamedTuple):
    value: Fraction | float
    exponent: int | None


def regular(x):
    return isinstance(x, Fraction)


def finite(x):
    return regular(x) or x == 0


def sign(x):
    return (1.0 if x > 0 else -1.0) if regular(x) else math.copysign(1, x)


def number(word, fmt):
    word = int(word) >> fmt.padding_bits << fmt.padding_bits
    with np.errstate(invalid="ignore"):
        x = float(np.array(word, fmt.word_dtype).view(fmt.dtype).astype(np.float64))
    x = x if fmt.signed else abs(x)
    return Fraction(x) if math.isfinite(x) and x else x


def word_of(x, fmt):
    return int(np.array(float(x)).astype(fmt.dtype).view(fmt.word_dtype))


def times(x, y):
    return x * y if regular(x) and regular(y) else math.prod(sign(z) if regular(z) else z for z in (x, y))


def total(values):
    """The exact sum, where a zero is +0."""
    return sum((x for x in values if not regular(x)), 0.0) or sum(filter(regular, values)) or 0.0


def binade(x):
    guess = x.numerator.bit_length() - x.denominator.bit_length()
    return guess - (abs(x) < Fraction(2) ** guess)


def term(x, fmt):
    return Term(x, max(binade(x), fmt.emin) if regular(x) else None)


def top(terms, *least):
    return max((*(t.exponent for t in terms if t.exponent is not None), *least), default=None)


def cut(x, grid, mode):
    if not regular(x):
        return x
    return TO_INTEGER[mode](x / Fraction(2) ** grid) * Fraction(2) ** grid or sign(x) * 0.0


def aligned(terms, grid, mode):
    return total([cut(t.value, grid, mode) for t in terms])


def tiny(x, fmt):
    return finite(x) and abs(x) < Fraction(2) ** fmt.emin


class Oracle:
    def __init__(self, unit, rule=None):
        """Another rule may take the unit's own rule's place, even one that its formats forbid."""
        self.unit, self.rule, self.result = unit, rule or unit.rule, unit.d_format
        self.keeps_signs = self.rule.family in ("reversed-fma", "complement", "floor")
        # Most products of a targeted vector are the same zero.
        self.read = cache(self._read)

    def dot(self, a, b, c, scale_a=(), scale_b=()):
        unit, rule = self.unit, self.rule
        padding = [0] * (-len(a) % unit.products_in(unit.shape.k))
        a, b, c, fmt = [*a, *padding], [*b, *padding], int(c), unit.c_format
        for start in range(0, len(a), rule.step):
            ks = range(start, start + rule.step)
            operands = [(a[k], b[k], self.scale_at(scale_a, k), self.scale_at(scale_b, k)) for k in ks]
            pairs, products = zip(*(self.read(*words) for words in operands), strict=True)
            step = getattr(self, rule.family.replace("-", "_"))
            d = step(products, term(self.flushed("c", number(c, fmt), fmt), fmt))
            if d != d:
                c = self.nan([(a[k], b[k]) for k in ks], pairs, products, c, fmt)
            else:
                plus = d == 0 and not rule.signed_zeros and not (self.result is BF16 and self.is_radeon)
                c = word_of(0.0 if plus else d, self.result)
            fmt = self.result
        return c

    @property
    def is_radeon(self):
        return self.rule.family in ("complement", "floor")

    def flushed(self, site, x, fmt):
        if site not in self.rule.flush or not tiny(x, fmt):
            return x
        return sign(x) * 0.0 if self.keeps_signs or site in ("products", "sums") else 0.0

    def scale_at(self, scales, k):
        """None where there is no scale, as for padding."""
        if not self.unit.scaling:
            return None
        block = k // self.unit.products_in(self.unit.scaling.block)
        return scales[block] if block < len(scales) else None

    def _read(self, a, b, scale_a, scale_b):
        """The two factors of these words, and their product."""
        x, y = self.factor("a", a, scale_a), self.factor("b", b, scale_b)
        return (x, y), self.product(x, y)

    def factor(self, site, word, scale_word):
        fmt, scaling, family = getattr(self.unit, f"{site}_format"), self.unit.scaling, self.rule.family
        x = term(self.flushed(site, number(word, fmt), fmt), FP16 if family == "lowered" else fmt)
        if scale_word is None:
            return x
        scale = term(number(scale_word, scaling.format), scaling.format)
        own = 0 if family == "grouped" else x.exponent or 0
        return Term(times(x.value, scale.value), own + (scale.exponent or 0))

    def product(self, x, y):
        p, fields = times(x.value, y.value), self.rule.parameters()
        if self.rule.family != "pairwise":
            p = self.flushed("products", p, self.result)
        if regular(p) and fields.get("product_overflow") and binade(p) > self.result.emax:
            p = sign(p) * math.inf
        if not regular(p):
            return Term(p, None)
        return Term(p, binade(p) if fields.get("normalise_products") else x.exponent + y.exponent)

    def rounded(self, x, mode=None, bits=None, site="sums", fmt=None):
        fmt = fmt or self.result
        if not regular(x):
            return x
        unbounded = self.keeps_signs and site in self.rule.flush
        exponent = binade(x) if unbounded else max(binade(x), fmt.emin)
        x = cut(x, exponent - (bits or fmt.fraction_bits), mode or self.rule.rounding)
        if abs(x) > fmt.largest:
            x = sign(x) * math.inf if self.rule.overflow == "inf" else Fraction(sign(x) * fmt.largest)
        return self.flushed(site, x, fmt)

    def add(self, x, y, mode=None, fmt=None):
        """One IEEE addition."""
        if (exact := total([x, y])) == 0:
            negative = (max if (mode or self.rule.rounding) == "rd" else min)(sign(x) < 0, sign(y) < 0)
            return -0.0 if negative else 0.0
        return self.rounded(exact, mode, fmt=fmt)

    def fused(self, products, c):
        rule, terms = self.rule, [*products, c]
        largest = top(terms, rule.exponent_floor)
        x = aligned(terms, largest - rule.align_bits, rule.align_rounding)
        if rule.carry_bits and regular(x):
            x = total([x, -cut(x, largest + 2 + rule.carry_bits, "rz")])
        return self.rounded(x, bits=rule.result_bits)

    def interleaved(self, products):
        rule = self.rule
        places = [k // rule.group_run % rule.groups for k in range(rule.step)]
        return [[p for p, at in zip(products, places, strict=True) if at == g] for g in range(rule.groups)]

    def runs(self, products):
        size = len(products) // self.rule.groups
        return [products[k : k + size] for k in range(0, len(products), size)]

    def lowered(self, products, c):
        partial = 0.0
        for group in self.interleaved(products):
            partial = self.fused(group, term(partial, self.result))
        return self.add(partial, c.value, self.rule.add_rounding)

    def grouped(self, products, c):
        return self.fused([self.group_sum(run) for run in self.runs(products)], c)

    def group_sum(self, products):
        return Term(total([p.value for p in products]), top(products))

    def late_add(self, products, c):
        rule, mode = self.rule, self.rule.merge_rounding
        groups = [
            Term(aligned(group, (top(group) or 0) - rule.align_bits, rule.align_rounding), top(group))
            for group in self.interleaved(products)
        ]
        merged = aligned(groups, (top(groups) or 0) - rule.group_bits, mode)
        largest = top([*groups, c], rule.exponent_floor)
        far = rule.c_cutoff and c.exponent is not None and c.exponent < largest - rule.c_cutoff
        x = total(
            [
                cut(merged, largest - rule.sum_bits, mode),
                0.0 if far else cut(c.value, largest - rule.c_bits, mode),
            ]
        )
        return self.rounded(cut(x, (term(x, self.result).exponent or 0) - rule.normalised_bits, mode))

    def exact(self, products, c):
        return self.rounded(total([t.value for t in (*products, c)]))

    def pairwise(self, products, c):
        level = [self.rounded(p.value, site="products") for p in products]
        while len(level) > 1:
            paired = len(level) // 2 * 2 if self.rule.order == "tree" else 2
            level = [self.add(*level[i : i + 2]) for i in range(0, paired, 2)] + level[paired:]
        return self.add(level[0], c.value)

    def fma(self, products, c):
        return self.add(products[0].value, c.value)

    def reversed_fma(self, products, c):
        x = c.value
        for p in reversed(products):
            x = self.add(p.value, x)
        return x

    def scalar(self, products, c):
        ps = [p.value for p in products]
        if self.result is FP32:
            x = self.rounded(total(ps[:2]))
            for y in (*ps[2:], c.value):
                x = self.add(x, y)
            return x
        x = c.value
        for k in range(0, len(ps), 2):
            x = self.add(x, self.add(ps[k], ps[k + 1], fmt=FP32), fmt=FP32)
        return self.rounded(x)

    def radeon_grid(self, terms, c):
        own = () if c.exponent is None else (c.exponent + self.rule.c_offset,)
        return top(terms, self.rule.exponent_floor, *own) - self.rule.align_bits

    def radeon_result(self, x):
        if self.result is not BF16:
            return self.rounded(x)
        single = self.rounded(x, fmt=FP32)
        single = 0.0 if single == 0 and not self.rule.signed_zeros else single
        return cut(single, (term(single, BF16).exponent or 0) - BF16.fraction_bits, "rz")

    def complement(self, products, c):
        if top([*products, c]) is None:
            return total([t.value for t in (*products, c)])
        grid = self.radeon_grid(products, c)
        against = [
            int(sign(p.value)) * Fraction(2) ** grid for p in products if sign(p.value) != sign(c.value)
        ]
        return self.radeon_result(total([aligned([*products, c], grid, "rz"), *against]))

    def floor(self, products, c):
        bits = self.rule.align_bits
        groups = [Term(aligned(run, (top(run) or 0) - bits, "rd"), top(run)) for run in self.runs(products)]
        grid = self.radeon_grid(groups, c)
        far = c.exponent is not None and c.exponent < grid
        return self.radeon_result(aligned(groups if far else [*groups, c], grid, "rd"))

    def nan(self, words, pairs, products, c, c_format):
        def quieted(word, fmt):
            fraction = (
                int(word) & (1 << fmt.fraction_bits) - 1
            ) << self.result.fraction_bits - fmt.fraction_bits
            return self.result.sign_mask * bool(word & fmt.sign_mask) | self.result.nan_word | fraction

        if self.is_radeon:
            if any(x.value != x.value for pair in pairs for x in pair):
                return self.rule.operand_nan
            plain = total([p.value for p in products])
            return quieted(c, c_format) if plain == plain and c_format.is_nan(c) else self.rule.nan
        if self.rule.family == "reversed-fma":
            sources = [*((word, self.unit.a_format) for pair in words for word in pair), (c, c_format)]
            return next((quieted(word, fmt) for word, fmt in sources if fmt.is_nan(word)), self.rule.nan)
        return self.rule.nan


def integer_dot(unit, a, b, c):
    def value(word, fmt):
        return int(word) - 2 * (int(word) & fmt.sign_mask)

    x = value(c, unit.c_format)
    products = [value(p, unit.a_format) * value(q, unit.b_format) for p, q in zip(a, b, strict=True)]
    for start in range(0, len(products), unit.step):
        x += sum(products[start : start + unit.step])
        x = max(-(2**31), min(x, 2**31 - 1)) if unit.overflow == "saturate" else x
    return x % 2**32
