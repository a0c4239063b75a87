"""One step of each rule on vectors, in two forms from one source.

The *wide* form holds products in float64, where every one is exact and IEEE addition gives the rules'
specials, so it takes any data. The *guarded* form holds them in float32 and sums in int32; it leaves
out what `guard.py` has ruled out: special operands, and underflow and overflow in fp32.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from itertools import chain
from typing import NamedTuple

from mxemu.formats import FP16, FP32, Format
from mxemu.kernels.simd.floats import (
    ABSENT,
    binade,
    exponent_of,
    is_finite,
    power_of_two,
    round_gradually,
    round_normal,
    round_to_integer,
    round_to_odd,
    round_to_odd_if_inexact,
    shorten,
    three_sum,
    two_sum,
    with_sign_of,
)
from mxemu.kernels.simd.guard import LOWEST_BIT
from mxemu.kernels.simd.ir import F16, F32, F64, I32, Operand, Type, Value, intrinsic, maximum, minimum, where
from mxemu.units.rules import (
    ExactRule,
    FmaRule,
    FusedRule,
    GroupedRule,
    LateAddRule,
    LoweredRule,
    PairwiseRule,
    Rule,
    group_members,
)

# With more, 2^(F - E) could leave float32's range.
_INT32_ALIGN_BITS = 25

# Adding this rounds a float64 below 2^47 to a multiple of 2^-4.
_SPLITTER = 1.5 * 2.0**48

# Bounds on every exponent of a finite product or c, which keep 2^(their difference) a normal float64.
_WIDE_EXPONENTS = (-300, 600)


Pause = Callable[..., Sequence[Value]]
"""Lets the other rows catch up. It takes the values that the step still needs, and gives them back."""


def go_on(*values: Value) -> Sequence[Value]:
    return values


class Factors(NamedTuple):
    """One operand over a step. Reading each k only where it is used keeps registers free."""

    value: Callable[[int], Value]
    exponent: Callable[[int], Value]


def factor_type(rule: Rule, result: Format, guarded: bool) -> Type:
    """The type in which a step wants its operands."""
    if isinstance(rule, FmaRule | PairwiseRule):
        return F32 if result is FP32 else F64
    if isinstance(rule, ExactRule):
        fits = rule.step <= 2 and rule.rounding == "rne" and result is FP32
    else:
        fits = isinstance(rule, GroupedRule) or rule.parameters()["align_bits"] <= _INT32_ALIGN_BITS
    return F32 if guarded and fits else F64


class Step:
    """The step of a rule over given factors. Results and c are in the carrier's type."""

    def __init__(
        self,
        rule: Rule,
        result: Format,
        guarded: bool,
        converts_half: bool,
        a: Factors,
        b: Factors,
        pause: Pause,
    ) -> None:
        # A lowered sum's c waits outside its fused sums, so a pause in those would lose it.
        self.pause = go_on if isinstance(rule, LoweredRule) else pause
        self.rule, self.format, self.guarded, self.a, self.b = rule, result, guarded, a, b
        self.converts_half = converts_half and result is FP16 and rule.overflow == "inf"
        self.in_range = guarded and result is not FP16
        """Whether no result can be subnormal or overflow."""
        self.lowest = LOWEST_BIT if guarded else _WIDE_EXPONENTS[0]
        self.flushes_products = "products" in rule.flush and not guarded
        self.overflows_products = getattr(rule, "product_overflow", False) and not guarded

    def result(self, c: Value, c_emin: Value | int) -> Value:
        rule, ks = self.rule, range(self.rule.step)
        if "c" in rule.flush:
            c = self._flushed_addend(c, c_emin)
        match rule:
            case LoweredRule():
                d = self._lowered(rule, c)
            case GroupedRule():
                d = self._fused(rule, self._group_sums(rule), rule.groups, self._top(ks), c, c_emin)
            case FusedRule():
                d = self._fused(rule, map(self._product, ks), len(ks), self._top(ks), c, c_emin)
            case LateAddRule():
                d = self._late_add(rule, c, c_emin)
            case ExactRule():
                d = self._exact(c)
            case PairwiseRule():
                d = self._pairwise(rule, c)
            case _:
                d = self._flushed(self._plus_product(0, c), "sums")
        never_negative_zero = self.in_range and type(rule) in (FusedRule, LateAddRule, ExactRule)
        return d if rule.signed_zeros or never_negative_zero else d + 0.0

    def _flushed_addend(self, c: Value, emin: Value | int) -> Value:
        if isinstance(emin, Value):
            return where(abs(c) < power_of_two(emin, c.type), 0, c)
        return c + 0.0 if self.in_range else where(abs(c) < 2.0**emin, 0, c)

    def _product(self, k: int) -> Value:
        product = self.a.value(k) * self.b.value(k)
        if self.overflows_products:
            product = where(abs(product) < 2.0 ** (self.format.emax + 1), product, product * math.inf)
        return self._flushed(product, "products")

    def _plus_product(self, k: int, addend: Value) -> Value:
        if self.flushes_products or self.overflows_products:
            return addend + self._product(k)
        return intrinsic("fma", self.a.value(k), self.b.value(k), addend)

    def _top(self, ks: Sequence[int]) -> Value:
        """The largest exponent of these products."""
        if getattr(self.rule, "normalise_products", False):
            largest = reduce(maximum, (abs(self._product(k)).bits() for k in ks))
            return minimum(binade(largest.as_float()), _WIDE_EXPONENTS[1])

        def exponent(k: int) -> Value:
            total = self.a.exponent(k) + self.b.exponent(k)
            return where(self._product(k).equals(0), ABSENT, total) if self.flushes_products else total

        return reduce(maximum, map(exponent, ks)).to(I32)

    def _aligned_sum(self, terms: Iterable[Value], count: int, top: Value, bits: int, rounding: str) -> Value:
        """The sum of the terms, each rounded to a multiple of 2^(top - bits), counted in those multiples."""
        if factor_type(self.rule, self.format, self.guarded) == F64 or isinstance(self.rule, GroupedRule):
            scale = power_of_two(bits - top, F64)
            aligned = (round_to_integer(term.to(F64) * scale, rounding) for term in terms)
            return sum(aligned, scale.like(0))

        scale = power_of_two(bits - top, F32)
        # A term is below 2^(bits + 2), or equal to it if it was rounded up. So many fit an int32.
        capacity = (1 << 29 - bits) - (rounding != "rz")
        runs: list[Value] = []
        for index, term in enumerate(terms):
            scaled = term * scale
            integer = (scaled if rounding == "rz" else round_to_integer(scaled, rounding)).to(I32)
            runs.append(runs.pop() + integer if index % capacity else integer)
        if count << bits + 2 <= 1 << F32.fraction_bits + 1:
            return runs[0].to(F32)
        return runs[0] if count < capacity else reduce(Value.__add__, (run.to(F64) for run in runs))

    def _fused(
        self, rule: FusedRule, terms: Iterable[Value], count: int, top: Value, c: Value, c_emin: Operand
    ) -> Value:
        top = maximum(maximum(top, self._exponent(c, c_emin)), max(rule.exponent_floor, self.lowest))
        top, c = self.pause(top, c)
        total = self._aligned_sum(chain(terms, [c]), count + 1, top, rule.align_bits, rule.align_rounding)
        total, top, c = self.pause(total, top, c)
        if total.type == I32:
            total = self._as_real(rule, total)
        if rule.carry_bits is not None:
            wrap = 2.0 ** (rule.align_bits + 2 + rule.carry_bits)
            total = where(is_finite(total), total - round_to_integer(total * (1 / wrap), "rz") * wrap, total)
        if self.in_range and rule.align_bits <= _INT32_ALIGN_BITS:
            # Rounding commutes with scaling here, and scaling is cheaper in float32.
            d = self._round(total, rule.result_bits) * power_of_two(top - rule.align_bits, F32)
        else:
            d = self._round(total * power_of_two(top - rule.align_bits, total.type), rule.result_bits)
        return self._keep_special(c, d)

    def _as_real(self, rule: FusedRule, total: Value) -> Value:
        """A float that rounds as the integer would: a float32, which is cheaper, where one can."""
        if rule.carry_bits is not None or (
            rule.rounding != "rz" and rule.result_bits > F32.fraction_bits - 2
        ):
            return total.to(F64)
        return shorten(total, sticky=rule.rounding != "rz")

    def _lowered(self, rule: LoweredRule, c: Value) -> Value:
        partial = c.like(0)
        for ks in group_members(rule):
            top = self._top(ks) if ks else c.bits().like(ABSENT)
            partial = self._fused(rule, map(self._product, ks), len(ks), top, partial, self.format.emin)
        if self.format is FP32:
            return self._flushed(partial + c, "sums")
        # This rounds twice, which is harmless: float32 has more than twice the bits of fp16.
        return self._round(partial + c, self.format.fraction_bits, "rne")

    def _group_sums(self, rule: GroupedRule) -> Iterable[Value]:
        size = rule.step // rule.groups
        for start in range(0, rule.step, size):
            total = self._product(start)
            for k in range(start + 1, start + size):
                total = self._plus_product(k, total)
            yield total

    def _late_add(self, rule: LateAddRule, c: Value, c_emin: Operand) -> Value:
        def cut(total: Value, exponent: Value) -> Value:
            return round_to_integer(total.to(F64) * power_of_two(exponent, F64), rule.merge_rounding)

        members = list(filter(None, group_members(rule)))
        c, *tops = self.pause(c, *(maximum(self._top(ks), self.lowest) for ks in members))
        sums = [
            self._aligned_sum(map(self._product, ks), len(ks), top, rule.align_bits, rule.align_rounding)
            for ks, top in zip(members, tops, strict=True)
        ]
        c, *held = self.pause(c, *sums, *tops)
        groups = list(zip(held[: len(members)], held[len(members) :], strict=True))
        product_top = reduce(maximum, (top for _, top in groups))
        if len(groups) == 1 and rule.group_bits == rule.align_bits:
            product_sum = groups[0][0]
        else:
            shift = (rule.group_bits - rule.align_bits) - product_top
            product_sum = reduce(Value.__add__, (cut(total, top + shift) for total, top in groups))

        c_exponent = self._exponent(c, c_emin)
        top = maximum(maximum(product_top, c_exponent), max(rule.exponent_floor, self.lowest))
        kept = c if rule.c_cutoff is None else where((c_exponent < top - rule.c_cutoff) & is_finite(c), 0, c)
        total = cut(product_sum, product_top - top + (rule.sum_bits - rule.group_bits))
        total = total + cut(kept, rule.c_bits - top) * 2.0 ** (rule.sum_bits - rule.c_bits)
        total, top, c = self.pause(total, top, c)
        total = (total + 0.0) * power_of_two(top - rule.sum_bits, F64)
        normalised = self._cut(total, rule.normalised_bits, rule.merge_rounding)
        return self._keep_special(c, self._round(normalised, self.format.fraction_bits))

    def _exact(self, c: Value) -> Value:
        real, ks = factor_type(self.rule, self.format, self.guarded), range(self.rule.step)
        addend = c.to(real)
        if len(ks) <= 2:
            high, low = three_sum(*self._pair_sum(addend.like(0)), addend)
            total = high + low if real == F32 else round_to_odd(*two_sum(high, low))
        elif self.guarded:
            high, low, c = self.pause(*self._split_sum(addend), c)
            total = high + low
            total = round_to_odd_if_inexact(total, low - (total - high))
        else:
            total = round_to_odd(*two_sum(*three_sum(*two_sum(*self._split_sum(addend.like(0))), addend)))
        if not self.guarded:
            plain = sum(map(self._product, ks), addend)
            total = where(is_finite(plain), total, plain)
        return self._keep_special(c, self._round(total + 0.0, self.format.fraction_bits))

    def _pair_sum(self, zero: Value) -> tuple[Value, Value]:
        """`two_sum` of at most two products, in multiply-adds, which leave the adders to the rest."""
        first = self._product(0)
        if self.rule.step == 1:
            return first, zero
        total = self._plus_product(1, first)
        second_part = total - first
        return total, self._plus_product(0, second_part - total) + self._plus_product(1, -second_part)

    def _split_sum(self, addend: Value) -> tuple[Value, Value]:
        """The exact sum of the products and the addend, all multiples of 2^-48, as two float64."""
        high = addend + _SPLITTER
        low = addend - (high - _SPLITTER)
        for k in range(self.rule.step):
            before, high = high, self._plus_product(k, high)
            low = low + self._plus_product(k, before - high)
        return high - _SPLITTER, low

    def _pairwise(self, rule: PairwiseRule, c: Value) -> Value:
        level = [self._product(k) for k in range(rule.step)]
        while len(level) > 1:
            paired = len(level) // 2 * 2 if rule.order == "tree" else 2
            sums = [self._flushed(level[i] + level[i + 1], "sums") for i in range(0, paired, 2)]
            level = sums + level[paired:]
        return self._flushed(level[0] + c, "sums")

    def _exponent(self, c: Value, emin: Operand) -> Value:
        if not self.guarded:
            return exponent_of(c, emin)
        # Here a nonzero c is a normal float32, and the binade of a zero lies below every other.
        if self.in_range and isinstance(emin, int):
            return binade(c)
        return where(c.equals(0), binade(c), maximum(binade(c), emin))

    def _keep_special(self, c: Value, d: Value) -> Value:
        """Finite products leave an Inf or NaN as it is. In the wide form the sum has seen to that."""
        return where(is_finite(c), d, c) if self.guarded else d

    def _cut(self, x: Value, bits: int, rounding: str) -> Value:
        if self.in_range:
            return round_normal(x, bits, rounding)
        moderate = self.guarded and not self.rule.signed_zeros and not isinstance(self.rule, LoweredRule)
        return round_gradually(x, bits, rounding, self.format.emin, moderate=moderate)

    def _round(self, x: Value, bits: int, rounding: str | None = None) -> Value:
        """x in the result's format, with `bits` fraction bits; then overflow, then the flush."""
        rounding = rounding or self.rule.rounding
        if self.in_range and (bits, rounding) == (F32.fraction_bits, "rne"):
            return x.to(F32)
        if self.converts_half and (x.type, bits, rounding) == (F32, F16.fraction_bits, "rne"):
            return self._flushed(x.to(F16).to(F32), "sums")
        rounded = self._cut(x, bits, rounding).to(F32)
        if self.in_range:
            return rounded
        beyond = abs(rounded) > self.format.largest
        if self.rule.overflow == "inf":
            rounded = where(beyond, rounded * math.inf, rounded)
        else:
            rounded = where(beyond & is_finite(x), with_sign_of(rounded, self.format.largest), rounded)
        return self._flushed(rounded, "sums")

    def _flushed(self, x: Value, site: str) -> Value:
        if site not in self.rule.flush or self.in_range:
            return x
        return where(abs(x) < 2.0**self.format.emin, with_sign_of(x, 0), x)
