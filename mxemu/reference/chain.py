"""One output of a unit: its operands read, and its steps chained."""

from collections.abc import Iterable
from typing import NamedTuple

import gmpy2
from gmpy2 import mpfr

from mxemu.formats import FP16, Format
from mxemu.reference.numbers import Number, decode, encode, exactly, exponent_in, log2_floor
from mxemu.reference.steps import Arithmetic, Term, term_of
from mxemu.reference.trace import Step
from mxemu.units.record import Unit
from mxemu.units.rules import GroupedRule, LoweredRule


class _Factor(NamedTuple):
    given: Number
    value: Number
    """What is left of the given value after the rule's flush."""
    exponent: int


def dot(
    unit: Unit,
    a: Iterable[int],
    b: Iterable[int],
    c: int,
    *,
    scale_a: Iterable[int] = (),
    scale_b: Iterable[int] = (),
    trace: list[Step] | None = None,
) -> int:
    """The word of c + sum(a[k] * b[k]), from the operands' words. Steps are appended to `trace`."""
    with exactly():
        left = _factors(unit, "a", unit.a_format, a, scale_a)
        right = _factors(unit, "b", unit.b_format, b, scale_b)
        if not left and unit.c_format == unit.d_format:
            return int(c)
        total, total_format = decode(int(c), unit.c_format), unit.c_format
        for start in range(0, len(left), unit.rule.step):
            record = Step(start, total)
            ks = range(start, start + unit.rule.step)
            products = [_product(f"p{k}", left[k], right[k], record) for k in ks]
            addend = _flushed(total, total_format) if "c" in unit.rule.flush else total
            if addend == 0 != total:
                record.change("flushing", "c", total, addend)
            arithmetic = Arithmetic(unit.rule, unit.d_format, record)
            total = record.result = arithmetic.step(products, term_of("c", addend, total_format))
            total_format = unit.d_format
            if trace is not None:
                trace.append(record)
        return unit.rule.nan if gmpy2.is_nan(total) else encode(total, unit.d_format)


def _flushed(x: Number, fmt: Format) -> Number:
    return mpfr(0) if x == 0 or (gmpy2.is_finite(x) and log2_floor(x) < fmt.emin) else x


def _factors(
    unit: Unit, name: str, fmt: Format, words: Iterable[int], scales: Iterable[int]
) -> list[_Factor]:
    """An operand's values, scaled, and padded with +0 to whole instructions."""
    scale_words = list(scales)
    factors = []
    for k, word in enumerate(words):
        given = decode(int(word), fmt)
        value = _flushed(given, fmt) if name in unit.rule.flush else given
        exponent = exponent_in(value, FP16 if isinstance(unit.rule, LoweredRule) else fmt)
        if unit.scaling:
            scale = decode(int(scale_words[k // unit.scaling.block]), unit.scaling.format)
            given, value = given * scale, value * scale
            own_exponent = 0 if isinstance(unit.rule, GroupedRule) else exponent
            exponent = own_exponent + exponent_in(scale, unit.scaling.format)
        factors.append(_Factor(given, value, exponent))
    return factors + [_Factor(mpfr(0), mpfr(0), 0)] * (-len(factors) % unit.shape.k)


def _product(label: str, x: _Factor, y: _Factor, record: Step) -> Term:
    given, value = x.given * y.given, x.value * y.value
    record.products.append(given)
    if given != value and not gmpy2.is_nan(given):
        record.change("flushing", label, given, value)
    return Term(label, value, x.exponent + y.exponent if gmpy2.is_regular(value) else None)
