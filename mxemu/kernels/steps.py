"""One step of each rule in integers, for any values of its fields.

A step works on `terms`: records of flags, significand, lsb and top, the exponent a term is aligned
by. The products come first, then one free slot.
"""

from mxemu.formats import Array
from mxemu.kernels.jit import helper
from mxemu.kernels.softfloat import (
    INFINITE,
    NAN,
    NEGATIVE,
    NOT_FINITE,
    RD,
    Record,
    Value,
    binade,
    bit_length,
    from_signed,
    shift_right,
    shift_signed,
)

ABSENT = -(1 << 20)
"""The `top` of a term that takes no part in a largest exponent."""

LIMB_BITS = 32
LIMBS = 4400 // LIMB_BITS
"""Enough for an exact sum over the whole range of fp64 products."""


@helper
def put(term: Record, value: Value, top: int) -> None:
    term.flags, term.significand, term.lsb = value
    term.top = top


@helper
def value_of(term: Record) -> Value:
    return term.flags, term.significand, term.lsb


@helper
def exponent_of(value: Value, emin: int) -> int:
    return max(binade(value[1], value[2]), emin) if value[1] else ABSENT


@helper
def special_sum(x: int, y: int) -> int:
    """The flags of the sum of two values if either is not finite; otherwise flags that are finite."""
    if (x | y) & NAN or (x & y & INFINITE and (x ^ y) & NEGATIVE):
        return NAN
    return x if x & INFINITE else y


@helper
def round_result(value: Value, bits: int, mode: int, flush: int, rule: Record) -> Value:
    """A value in the result's format, with `bits` fraction bits; then overflow, then the flush."""
    flags, significand, lsb = value
    if significand == 0:
        return value
    grid = exponent_of(value, rule.emin) - bits
    significand = shift_right(flags, significand, grid - lsb, mode)
    exponent = binade(significand, grid)
    if significand and exponent > rule.emax:
        if rule.saturate:
            return flags, (2 << rule.fraction_bits) - 1, rule.emax - rule.fraction_bits
        return flags | INFINITE, 0, 0
    return flags, 0 if flush and exponent < rule.emin else significand, grid


@helper
def _aligned(term: Record, grid: int, mode: int) -> int:
    negative = term.flags & NEGATIVE
    magnitude = shift_right(
        negative, term.significand, min(grid - term.lsb, 63) & -(term.significand != 0), mode
    )
    return int((magnitude ^ -negative) + negative)


@helper
def fused(terms: Array, count: int, rule: Record) -> Value:
    top = rule.exponent_floor
    for i in range(count):
        top = max(top, terms[i].top)
    grid = top - rule.align_bits
    total = 0
    for i in range(count):
        total += _aligned(terms[i], grid, rule.align_rounding)
    flags, significand, _ = from_signed(total, grid)
    if rule.carry_bits:
        significand &= (1 << (rule.align_bits + 2 + rule.carry_bits)) - 1
        flags = flags if significand else 0
    return round_result((flags, significand, grid), rule.result_bits, rule.rounding, rule.flush_sums, rule)


@helper
def sum_groups(terms: Array, rule: Record) -> None:
    """Replace the first terms by the exact sums of the groups, whose products share their scales."""
    size = rule.step // rule.groups
    for group in range(rule.groups):
        top = ABSENT
        for k in range(group * size, (group + 1) * size):
            top = max(top, terms[k].top)
        # Two e2m1 values and two ue4m3 scales have eight fraction bits between them.
        grid, total = top - 8, 0
        for k in range(group * size, (group + 1) * size):
            total += _aligned(terms[k], grid, rule.align_rounding)
        put(terms[group], from_signed(total, grid), top)


@helper
def lowered(terms: Array, c: Value, rule: Record, group_of: Array, spare: Array, limbs: Array) -> Value:
    partial = (0, 0, 0)
    for group in range(rule.groups):
        flags, count = partial[0], 0
        for k in range(rule.step):
            if group_of[k] == group:
                flags = special_sum(flags, terms[k].flags)
                put(spare[count], value_of(terms[k]), terms[k].top)
                count += 1
        put(spare[count], partial, exponent_of(partial, rule.emin))
        partial = (flags, 0, 0) if flags & NOT_FINITE else fused(spare, count + 1, rule)
    return add(partial, c, rule.add_rounding, rule, spare, limbs)


@helper
def late_add(terms: Array, rule: Record, group_of: Array) -> Value:
    product_top = ABSENT
    for k in range(rule.step):
        product_top = max(product_top, terms[k].top)
    product_sum = 0
    for group in range(rule.groups):
        group_top, group_sum = ABSENT, 0
        for k in range(rule.step):
            if group_of[k] == group:
                group_top = max(group_top, terms[k].top)
        for k in range(rule.step):
            if group_of[k] == group:
                group_sum += _aligned(terms[k], group_top - rule.align_bits, rule.align_rounding)
        shift = (product_top - rule.group_bits) - (group_top - rule.align_bits)
        product_sum += shift_signed(group_sum, shift, rule.merge_rounding)

    c = terms[rule.step]
    top = max(product_top, c.top, rule.exponent_floor)
    bits = max(rule.sum_bits, rule.c_bits)
    shift = (top - rule.sum_bits) - (product_top - rule.group_bits)
    total = shift_signed(product_sum, shift, rule.merge_rounding) << (bits - rule.sum_bits)
    if not (rule.c_cutoff and c.top < top - rule.c_cutoff):
        total += _aligned(c, top - rule.c_bits, rule.merge_rounding) << (bits - rule.c_bits)
    if total == 0:
        return 0, 0, 0

    flags, significand, lsb = from_signed(total, top - bits)
    grid = exponent_of((flags, significand, lsb), rule.emin) - rule.normalised_bits
    normalised = flags, shift_right(flags, significand, grid - lsb, rule.merge_rounding), grid
    return round_result(normalised, rule.fraction_bits, rule.rounding, rule.flush_sums, rule)


@helper
def pairwise(terms: Array, c: Value, rule: Record, spare: Array, limbs: Array) -> Value:
    count = rule.step
    for k in range(count):
        product = round_result(
            value_of(terms[k]), rule.fraction_bits, rule.rounding, rule.flush_products, rule
        )
        put(terms[k], product, 0)
    stride = 1
    while stride < count:
        # A tree adds neighbours at twice the distance on each level; a serial sum adds all to the first.
        for k in range(0, 1 if rule.serial else count - stride, 2 * stride):
            put(
                terms[k],
                add(value_of(terms[k]), value_of(terms[k + stride]), rule.rounding, rule, spare, limbs),
                0,
            )
        stride = stride + 1 if rule.serial else 2 * stride
    return add(value_of(terms[0]), c, rule.rounding, rule, spare, limbs)


@helper
def fma(a: Record, b: Record, product: Record, c: Value, rule: Record, spare: Array, limbs: Array) -> Value:
    if product.top == ABSENT or rule.fraction_bits < 52:
        return add(value_of(product), c, rule.rounding, rule, spare, limbs)
    # An fp64 product has 106 bits, so it enters the sum as the products of its factors' halves.
    a_high, a_low = a.significand >> 27, a.significand & ((1 << 27) - 1)
    b_high, b_low = b.significand >> 27, b.significand & ((1 << 27) - 1)
    flags, lsb = product.flags, a.lsb + b.lsb
    put(spare[0], (flags, a_high * b_high, lsb + 54), 0)
    put(spare[1], (flags, a_high * b_low + a_low * b_high, lsb + 27), 0)
    put(spare[2], (flags, a_low * b_low, lsb), 0)
    put(spare[3], c, 0)
    return _round_ieee_sum(exact_sum(spare, 4, limbs), flags, c[0], rule.rounding, rule)


@helper
def add(x: Value, y: Value, mode: int, rule: Record, spare: Array, limbs: Array) -> Value:
    """One IEEE addition."""
    flags = special_sum(x[0], y[0])
    if flags & NOT_FINITE:
        return flags, 0, 0
    put(spare[0], x, 0)
    put(spare[1], y, 0)
    return _round_ieee_sum(exact_sum(spare, 2, limbs), x[0], y[0], mode, rule)


@helper
def _round_ieee_sum(total: Value, x_flags: int, y_flags: int, mode: int, rule: Record) -> Value:
    if total[1] == 0:
        return x_flags | y_flags if mode == RD else x_flags & y_flags, 0, 0
    return round_result(total, rule.fraction_bits, mode, rule.flush_sums, rule)


@helper
def exact_sum(terms: Array, count: int, limbs: Array) -> Value:
    """The sum of finite terms below 2^56: exact, or 61 bits of it with the rest in a sticky last bit."""
    low, high = -ABSENT, ABSENT
    for i in range(count):
        if terms[i].significand:
            low = min(low, terms[i].lsb)
            high = max(high, terms[i].lsb + bit_length(terms[i].significand))
    if high - low <= 55:
        total = 0
        for i in range(count):
            total += _aligned(terms[i], low, RD)
        return from_signed(total, low)

    used = (high - low) // LIMB_BITS + 3
    flags = 0
    if _accumulate(terms, count, low, 0, limbs, used) < 0:
        flags = NEGATIVE
        _accumulate(terms, count, low, NEGATIVE, limbs, used)
    while used > 1 and limbs[used - 1] == 0:
        used -= 1
    dropped = max((used - 1) * LIMB_BITS + bit_length(limbs[used - 1]) - 61, 0)
    significand = 0
    for i in range(used):
        shift = min(dropped - i * LIMB_BITS, LIMB_BITS)
        if shift <= 0:
            significand |= limbs[i] << -shift
        else:
            significand |= limbs[i] >> shift | (limbs[i] & ((1 << shift) - 1) != 0)
    return flags, significand, low + dropped


@helper
def _accumulate(terms: Array, count: int, low: int, flip: int, limbs: Array, used: int) -> int:
    """Sum the terms, negated if `flip`, into limbs. The carry out is negative if the sum is."""
    mask = (1 << LIMB_BITS) - 1
    for i in range(used):
        limbs[i] = 0
    for i in range(count):
        significand = terms[i].significand
        if significand:
            index, shift = (terms[i].lsb - low) >> 5, (terms[i].lsb - low) & 31
            sign = -1 if terms[i].flags ^ flip else 1
            upper = significand >> (LIMB_BITS - shift)
            limbs[index] += sign * ((significand << shift) & mask)
            limbs[index + 1] += sign * (upper & mask)
            limbs[index + 2] += sign * (upper >> LIMB_BITS)
    carry = 0
    for i in range(used):
        carry += limbs[i]
        limbs[i] = carry & mask
        carry >>= LIMB_BITS
    return carry
