"""One step of each rule, on exact numbers."""

from typing import NamedTuple

import gmpy2
from gmpy2 import is_finite, mpfr

from mxemu.formats import Format
from mxemu.reference.numbers import Number, exponent_in, log2_floor, round_to_multiple, scaled
from mxemu.reference.trace import Step
from mxemu.units.rules import (
    ExactRule,
    FusedRule,
    GroupedRule,
    LateAddRule,
    LoweredRule,
    PairwiseRule,
    Rule,
    group_members,
)


class Term(NamedTuple):
    label: str
    value: Number
    exponent: int | None
    """None for a term that takes no part in a largest exponent."""


def term_of(label: str, value: Number, fmt: Format) -> Term:
    return Term(label, value, exponent_in(value, fmt) if gmpy2.is_regular(value) else None)


def _largest_exponent(terms: list[Term]) -> int | None:
    return max((term.exponent for term in terms if term.exponent is not None), default=None)


def _total(terms: list[Term]) -> Number:
    """The exact sum. Where a term is not finite, IEEE addition gives the rules' special result."""
    return sum((term.value for term in terms), mpfr(0))


class Arithmetic:
    """The steps of one rule with one result format. `record` is told of every bit that is lost."""

    def __init__(self, rule: Rule, result_format: Format, record: Step) -> None:
        self.rule = rule
        self.format = result_format
        self.record = record

    def step(self, products: list[Term], c: Term) -> Number:
        rule = self.rule
        if not isinstance(rule, PairwiseRule):
            products = [self._limit_range(product) for product in products]
        match rule:
            case LoweredRule():
                result = self._lowered(rule, products, c)
            case GroupedRule():
                result = self._fused(rule, [*self._group_sums(rule, products), c])
            case FusedRule():
                result = self._fused(rule, [*products, c])
            case LateAddRule():
                result = self._late_add(rule, products, c)
            case ExactRule():
                result = self._round("sum", _total([*products, c]), rule.rounding)
            case PairwiseRule():
                result = self._pairwise(rule, products, c)
            case _:
                result = self._add("sum", products[0].value, c.value, rule.rounding)
        return result if rule.signed_zeros or result != 0 else mpfr(0)

    def _fused(self, rule: FusedRule, terms: list[Term], suffix: str = "") -> Number:
        top = _largest_exponent(terms)
        if top is None or not is_finite(_total(terms)):
            return _total(terms)
        top = self.record.exponents[f"E{suffix}"] = max(top, rule.exponent_floor)
        total = self._aligned_sum(terms, top - rule.align_bits, rule.align_rounding)
        if rule.carry_bits is not None:
            carries = round_to_multiple(total, top + 2 + rule.carry_bits, "rz")
            total = self.record.change("alignment", f"carries{suffix}", total, total - carries)
        return self._round(f"sum{suffix}", total, rule.rounding, rule.result_bits)

    def _lowered(self, rule: LoweredRule, products: list[Term], c: Term) -> Number:
        partial = mpfr(0)
        for index, members in enumerate(group_members(rule)):
            carried = term_of(f"sum{index - 1}", partial, self.format)
            partial = self._fused(rule, [*(products[k] for k in members), carried], str(index))
        return self._add("sum + c", partial, c.value, rule.add_rounding)

    def _group_sums(self, rule: GroupedRule, products: list[Term]) -> list[Term]:
        """A group that cancels keeps its exponent; only one without a nonzero product has none."""
        size = rule.step // rule.groups
        groups = [products[start : start + size] for start in range(0, rule.step, size)]
        return [Term(f"group{i}", _total(group), _largest_exponent(group)) for i, group in enumerate(groups)]

    def _late_add(self, rule: LateAddRule, products: list[Term], c: Term) -> Number:
        if not is_finite(special := _total([*products, c])):
            return special
        groups = []
        for index, members in enumerate(group_members(rule)):
            group = [products[k] for k in members]
            if (top := _largest_exponent(group)) is not None:
                self.record.exponents[f"Eg{index}"] = top
                total = self._aligned_sum(group, top - rule.align_bits, rule.align_rounding)
                groups.append(Term(f"group{index}", total, top))

        product_sum = mpfr(0)
        if (top := _largest_exponent(groups)) is not None:
            self.record.exponents["Ep"] = top
            product_sum = self._aligned_sum(groups, top - rule.group_bits, rule.merge_rounding)

        if (top := _largest_exponent([*groups, c])) is None:
            return mpfr(0)
        top = self.record.exponents["E"] = max(top, rule.exponent_floor)
        total = self._align("products", product_sum, top - rule.sum_bits, rule.merge_rounding)
        if rule.c_cutoff is not None and c.exponent is not None and c.exponent < top - rule.c_cutoff:
            self.record.change("alignment", "c", c.value, mpfr(0))
        else:
            total += self._align("c", c.value, top - rule.c_bits, rule.merge_rounding)
        if total == 0:
            return mpfr(0)

        grid = exponent_in(total, self.format) - rule.normalised_bits
        normalised = round_to_multiple(total, grid, rule.merge_rounding)
        self.record.change("rounding", "normalised sum", total, normalised, grid)
        return self._round("sum", normalised, rule.rounding)

    def _pairwise(self, rule: PairwiseRule, products: list[Term], c: Term) -> Number:
        level = [(p.label, self._round(p.label, p.value, rule.rounding, site="products")) for p in products]

        def add(left: tuple[str, Number], right: tuple[str, Number]) -> tuple[str, Number]:
            label = f"{left[0].partition('..')[0]}..{right[0].rpartition('..')[2]}"
            return label, self._add(label, left[1], right[1], rule.rounding)

        while len(level) > 1:
            paired = len(level) // 2 * 2 if rule.order == "tree" else 2
            level = [add(level[i], level[i + 1]) for i in range(0, paired, 2)] + level[paired:]
        return self._add("sum + c", level[0][1], c.value, rule.rounding)

    def _limit_range(self, product: Term) -> Term:
        """Flush a product below the result format's normal range, or make one above it infinite."""
        if product.exponent is None:
            return product
        label, value, binade = product.label, product.value, log2_floor(product.value)
        if "products" in self.rule.flush and binade < self.format.emin:
            return Term(label, self.record.change("flushing", label, value, value * 0), None)
        if getattr(self.rule, "product_overflow", False) and binade > self.format.emax:
            return Term(label, self.record.change("rounding", label, value, value * gmpy2.inf()), None)
        return (
            product._replace(exponent=binade) if getattr(self.rule, "normalise_products", False) else product
        )

    def _align(self, label: str, value: Number, grid: int, rounding: str) -> Number:
        if value == 0:
            return value
        return self.record.change("alignment", label, value, round_to_multiple(value, grid, rounding), grid)

    def _aligned_sum(self, terms: list[Term], grid: int, rounding: str) -> Number:
        return sum((self._align(term.label, term.value, grid, rounding) for term in terms), mpfr(0))

    def _add(self, label: str, x: Number, y: Number, rounding: str) -> Number:
        """One IEEE addition. When it rounds down, opposite values cancel to -0."""
        return self._round(label, -(-x - y) if rounding == "rd" else x + y, rounding)

    def _round(
        self, label: str, x: Number, rounding: str, bits: int | None = None, site: str = "sums"
    ) -> Number:
        """x in the result's format, with `bits` fraction bits; then overflow, then the flush."""
        if not gmpy2.is_regular(x):
            return x
        fmt = self.format
        grid = exponent_in(x, fmt) - (fmt.fraction_bits if bits is None else bits)
        rounded = round_to_multiple(x, grid, rounding)
        if abs(rounded) > fmt.largest:
            rounded = gmpy2.sign(x) * (gmpy2.inf() if self.rule.overflow == "inf" else mpfr(fmt.largest))
        self.record.change("rounding", label, x, rounded, grid)
        if site in self.rule.flush and 0 < abs(rounded) < scaled(mpfr(1), fmt.emin):
            return self.record.change("flushing", label, rounded, rounded * 0)
        return rounded
