"""The general kernel's two entry points: decode an operand, and chain the steps of a tile."""

import numpy as np

from mxemu.formats import Array
from mxemu.kernels.jit import helper, kernel
from mxemu.kernels.softfloat import (
    INFINITE,
    NAN,
    NEGATIVE,
    NOT_FINITE,
    Record,
    Value,
    binade,
    decode,
    magnitude_of,
    word_of,
)
from mxemu.kernels.steps import (
    ABSENT,
    exact_sum,
    exponent_of,
    fma,
    fused,
    late_add,
    lowered,
    pairwise,
    put,
    round_result,
    special_sum,
    sum_groups,
)
from mxemu.units.rules import FAMILIES

TERM = np.dtype([("significand", np.int64), ("lsb", np.int32), ("top", np.int32), ("flags", np.int64)])

LOWERED, GROUPED, LATE_ADD, EXACT, PAIRWISE, FMA = (
    list(FAMILIES).index(name) for name in ("lowered", "grouped", "late-add", "exact", "pairwise", "fma")
)


@kernel
def decode_operand(
    words: Array, fmt: Record, scales: Array, scale_fmt: Record, reading: Record, factors: Array
) -> None:
    """Fill factors[row, k] from words[row, k], flushed and scaled, and pad each row with +0."""
    for row in range(words.shape[0]):
        for k in range(words.shape[1]):
            flags, significand, lsb = decode(words[row, k], fmt)
            if reading.flush and not flags & NOT_FINITE and significand >> fmt.fraction_bits == 0:
                flags = significand = 0
            top = exponent_of((flags, significand, lsb), reading.emin)
            if reading.scale_block:
                scale = decode(scales[row, k // reading.scale_block], scale_fmt)
                flags = NAN if scale[0] & NAN else flags
                significand, lsb = significand * scale[1], lsb + scale[2]
                top = exponent_of(scale, scale_fmt.emin) + (0 if reading.scale_sets_exponent else top)
            put(factors[row, k], (flags, significand, lsb), top if significand else ABSENT)
        for k in range(words.shape[1], factors.shape[1]):
            put(factors[row, k], (0, 0, 0), ABSENT)


@kernel
def chain_tile(
    a: Array,
    b: Array,
    accumulators: Array,
    c_emin: int,
    rule: Record,
    carrier: Record,
    group_of: Array,
    terms: Array,
    spare: Array,
    limbs: Array,
) -> None:
    """Continue accumulators[t, i, j], words of the carrier format, over a[t, i, :] and b[t, j, :]."""
    for t in range(a.shape[0]):
        for i in range(a.shape[1]):
            for j in range(b.shape[1]):
                row, column = a[t, i], b[t, j]
                total, emin = decode(accumulators[t, i, j], carrier), c_emin
                for start in range(0, row.size, rule.step):
                    if total[0] & NAN:
                        break
                    if rule.flush_c and not total[0] & INFINITE and exponent_of(total, ABSENT) < emin:
                        total = (0, 0, 0)
                    total = _step(row, column, start, total, emin, rule, group_of, terms, spare, limbs)
                    if not rule.signed_zeros and total[1] == 0 and not total[0] & NOT_FINITE:
                        total = (0, 0, 0)
                    emin = rule.emin
                accumulators[t, i, j] = _encode(total, rule, carrier)


@helper
def _encode(value: Value, rule: Record, carrier: Record) -> int:
    flags, significand, lsb = value
    if flags & NAN:
        return int(rule.nan)
    magnitude = carrier.largest_magnitude + 1 if flags & INFINITE else magnitude_of(significand, lsb, carrier)
    return word_of(flags & NEGATIVE, magnitude, carrier)


@helper
def _step(
    row: Array,
    column: Array,
    start: int,
    c: Value,
    c_emin: int,
    rule: Record,
    group_of: Array,
    terms: Array,
    spare: Array,
    limbs: Array,
) -> Value:
    special = c[0]
    for k in range(rule.step):
        _multiply(row[start + k], column[start + k], rule, terms[k])
        if terms[k].flags & NOT_FINITE:
            special = special_sum(special, terms[k].flags)
    # These two can overflow on the way, so they meet their specials one addition at a time.
    if rule.family == PAIRWISE:
        return pairwise(terms, c, rule, spare, limbs)
    if rule.family == LOWERED:
        return lowered(terms, c, rule, group_of, spare, limbs)
    if special & NOT_FINITE:
        return special, 0, 0
    if rule.family == FMA:
        return fma(row[start], column[start], terms[0], c, rule, spare, limbs)

    count = rule.step
    if rule.family == GROUPED:
        sum_groups(terms, rule)
        count = rule.groups
    put(terms[count], c, exponent_of(c, c_emin))
    if rule.family == LATE_ADD:
        return late_add(terms, rule, group_of)
    if rule.family == EXACT:
        total = exact_sum(terms, count + 1, limbs)
        return round_result(total, rule.fraction_bits, rule.rounding, rule.flush_sums, rule)
    return fused(terms, count + 1, rule)


@helper
def _multiply(x: Record, y: Record, rule: Record, product: Record) -> None:
    flags = (x.flags ^ y.flags) & NEGATIVE
    if (x.flags | y.flags) & NOT_FINITE:
        times_zero = not (x.significand or x.flags & INFINITE) or not (y.significand or y.flags & INFINITE)
        put(product, (NAN if times_zero else flags | INFINITE, 0, 0), ABSENT)
        return
    if x.significand == 0 or y.significand == 0:
        put(product, (flags, 0, 0), ABSENT)
        return
    put(product, (flags, x.significand * y.significand, x.lsb + y.lsb), x.top + y.top)
    if not rule.checks_products:
        return
    exponent = _fp64_binade(x, y) if rule.fraction_bits == 52 else binade(product.significand, x.lsb + y.lsb)
    if rule.flush_products and exponent < rule.emin:
        put(product, (flags, 0, 0), ABSENT)
    elif rule.product_overflow and exponent > rule.emax:
        put(product, (flags | INFINITE, 0, 0), ABSENT)
    elif rule.normalise_products:
        product.top = exponent


@helper
def _fp64_binade(x: Record, y: Record) -> int:
    """floor(log2) of a product too wide for an int64."""
    x_high, x_low = x.significand >> 27, x.significand & ((1 << 27) - 1)
    y_high, y_low = y.significand >> 27, y.significand & ((1 << 27) - 1)
    upper = x_high * y_high + ((x_high * y_low + x_low * y_high + (x_low * y_low >> 27)) >> 27)
    lsb = x.lsb + y.lsb
    return binade(upper, lsb + 54) if upper else binade(x.significand * y.significand, lsb)
