"""One output of a unit: its operands read, and its steps chained."""

from collections.abc import Iterable
from typing import NamedTuple

import gmpy2
from gmpy2 import is_nan, is_regular, mpfr

from mxemu.model.formats import Format
from mxemu.model.reference.numbers import Number, decode, encode, exactly, exponent_in, log2_floor
from mxemu.model.reference.steps import Evaluation, Value, value_in
from mxemu.model.reference.trace import Step
from mxemu.model.rules.datapath import Datapath
from mxemu.model.units.unit import Unit


class _Factor(NamedTuple):
    word: int
    given: Number
    value: Number
    """What is left of the given value after the flush."""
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
    """The word of c + sum(a[k] * b[k]), from the operands' words. Steps are appended to `trace`.

    For a sparse unit, a holds the stored entries and b those that they name.
    """
    datapath, result = unit.datapath, unit.d_format
    with exactly():
        left = _factors(unit, unit.a_format, datapath.flush_a, a, scale_a)
        right = _factors(unit, unit.b_format, datapath.flush_b, b, scale_b)
        word, fmt = int(c), unit.c_format
        if not left and fmt is not result:
            return datapath.nan if fmt.is_nan(word) else encode(decode(word, fmt), result)
        for start in range(0, len(left), unit.step):
            record = Step(start, decode(word, fmt))
            pairs = [(left[k], right[k]) for k in range(start, start + unit.step)]
            products = [_product(datapath, result, x, y, record) for x, y in pairs]
            addend = _flushed(record.c, fmt, datapath.flush_c)
            if addend == 0 != record.c:
                record.change("flushing", "c", record.c, addend)
            evaluation = Evaluation(datapath, result, products, value_in(addend, fmt), record)
            record.result = evaluation.value(datapath.root).number
            if is_nan(record.result):
                word = _nan_word(unit, pairs, products, word, fmt)
            else:
                word = encode(record.result, result)
            fmt = result
            if trace is not None:
                trace.append(record)
        return word


def _flushed(x: Number, fmt: Format, flush: str) -> Number:
    if flush == "none" or not (x == 0 or (is_regular(x) and log2_floor(x) < fmt.emin)):
        return x
    return x * 0 if flush == "signed" else mpfr(0)


def _factors(
    unit: Unit, fmt: Format, flush: str, words: Iterable[int], scales: Iterable[int]
) -> list[_Factor]:
    """An operand's values, scaled, and padded with +0 to whole instructions."""
    datapath, scale_words = unit.datapath, list(scales)
    factors = []
    for k, word in enumerate(map(int, words)):
        given = decode(word, fmt)
        value = _flushed(given, fmt, flush)
        exponent = exponent_in(value, datapath.exponent_format or fmt)
        if unit.scaling:
            scale = decode(int(scale_words[k // unit.products_in(unit.scaling.block)]), unit.scaling.format)
            given, value = given * scale, value * scale
            own_exponent = 0 if datapath.product_exponent == "scales" else exponent
            exponent = own_exponent + exponent_in(scale, unit.scaling.format)
        factors.append(_Factor(word, given, value, exponent))
    return factors + [_Factor(0, mpfr(0), mpfr(0), 0)] * (-len(factors) % unit.products_in(unit.shape.k))


def _product(datapath: Datapath, result: Format, x: _Factor, y: _Factor, record: Step) -> Value:
    label = f"p{record.first_k + len(record.products)}"
    given, number = x.given * y.given, x.value * y.value
    record.products.append(given)
    if given != number and not is_nan(given):
        record.change("flushing", label, given, number)
    if not is_regular(number):
        return Value(number, None)
    binade = log2_floor(number)
    if datapath.product_underflow and binade < result.emin:
        return Value(record.change("flushing", label, number, number * 0), None)
    if datapath.product_overflow and binade > result.emax:
        return Value(record.change("rounding", label, number, number * gmpy2.inf()), None)
    return Value(number, binade if datapath.product_exponent == "normalised" else x.exponent + y.exponent)


def _nan_word(
    unit: Unit, pairs: list[tuple[_Factor, _Factor]], products: list[Value], c: int, c_format: Format
) -> int:
    """The word of the first NaN case that applies to a step."""
    infinities = {p.number for p in products if gmpy2.is_infinite(p.number)}
    for case in unit.datapath.nans:
        ks = range(len(pairs)) if case.k is None else [case.k]
        sources = {
            "a": [(pairs[k][0].word, unit.a_format) for k in ks if is_nan(pairs[k][0].value)],
            "b": [(pairs[k][1].word, unit.b_format) for k in ks if is_nan(pairs[k][1].value)],
            "c": [(c, c_format)] if c_format.is_nan(c) else [],
        }
        if case.source == "invalid":
            applies = any(
                is_nan(products[k].number) and not any(is_nan(x.value) for x in pairs[k]) for k in ks
            )
        else:
            applies = len(infinities) == 2 if case.source == "opposed" else bool(sources[case.source])
        if applies:
            return _quieted(*sources[case.source][0], unit.d_format) if case.word is None else case.word
    return unit.datapath.nan


def _quieted(word: int, fmt: Format, result: Format) -> int:
    """A quiet NaN with a word's sign and payload. An operand that is NaN only by its scale has no payload."""
    fraction = fmt.magnitude(word) % (1 << fmt.fraction_bits) if fmt.is_nan(word) else 0
    sign = result.sign_mask if word & fmt.sign_mask else 0
    # The fraction keeps its top bits, whether the result's is wider or narrower.
    payload = (fraction << result.fraction_bits) >> fmt.fraction_bits
    return int(sign | (result.nan_word or 0) | payload)
