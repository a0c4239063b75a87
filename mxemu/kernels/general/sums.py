"""One sum of a datapath, in integers: its alignment, its addition and its rounding."""

import numpy as np

from mxemu.kernels.general.exact import exact_sum
from mxemu.kernels.general.table import (
    AS_IEEE,
    CLAMP,
    COMPLEMENT,
    FLUSH_AFTER,
    FLUSH_BEFORE,
    GRADUAL,
    NONE,
    PLUS_ZERO,
    SIGNED_ZERO,
    TO_INF,
    UNBOUNDED,
)
from mxemu.kernels.jit import helper, inlined
from mxemu.kernels.softfloat import (
    INFINITE,
    NAN,
    NEGATIVE,
    NOT_FINITE,
    ODD,
    RD,
    RU,
    RZ,
    Record,
    Value,
    binade,
    from_signed,
    shift_right,
)
from mxemu.model.formats import Array

TERM = np.dtype([(name, np.int64) for name in ("flags", "significand", "lsb", "exponent")])
"""A `Value` with the exponent that it is aligned by, or NONE."""


@inlined
def exponent_of(value: Value, emin: int) -> int:
    return max(binade(value[1], value[2]), emin) if value[1] and not value[0] & NAN else NONE


@inlined
def sum_of(
    terms: Array, rows: Array, table: Array, node: Record, formats: Array, limbs: Array, plain: bool
) -> tuple[Value, int]:
    """A sum's value and exponent. `rows` are its terms' places in the table; plain ones have no options."""
    every, some, exponent = NEGATIVE, 0, NONE
    for i in range(terms.size):
        every, some = every & terms[i].flags, some | terms[i].flags
        exponent = max(exponent, terms[i].exponent)
    if some & NOT_FINITE:
        total = _special_sum(terms), 0, 0
    else:
        if exponent == NONE:
            total = 0, 0, 0
        elif node.cut != NONE:
            total = _aligned_sum(terms, rows, table, node, exponent, plain)
        elif terms.size == 1:
            total = some, terms[0].significand, terms[0].lsb
        else:
            total = exact_sum(terms, limbs)
        if total[1] == 0:
            # In IEEE 754 a zero sum is negative if every term is or, when it rounds down, if some term is.
            ieee_sign = some if node.mode == RD else every
            signed = node.mode == NONE or node.zero == SIGNED_ZERO
            total = ieee_sign if signed else 0, 0, 0
    if node.mode == NONE:
        return total, exponent
    fmt = formats[node.format]
    total = _rounded(total, node, fmt)
    return total, exponent_of(total, fmt.emin)


@helper
def _special_sum(terms: Array) -> int:
    found = 0
    for i in range(terms.size):
        flags = terms[i].flags
        if flags & NAN or (flags & found & INFINITE and flags != found):
            return NAN
        found = flags if flags & INFINITE else found
    return found


@inlined
def _aligned_sum(terms: Array, rows: Array, table: Array, node: Record, exponent: int, plain: bool) -> Value:
    top, finest, total = max(exponent, node.floor), node.align_bits, 0
    if plain and node.cut == RZ:
        for i in range(terms.size):
            total += _signed(terms[i].flags, _cut(terms[i], top - finest, RZ))
    else:
        top, finest = node.floor, 0
        for i in range(terms.size):
            row = table[rows[i]]
            top = max(top, terms[i].exponent + row.offset)
            finest = max(finest, node.align_bits if row.bits == NONE else row.bits)
        for i in range(terms.size):
            term, row = terms[i], table[rows[i]]
            bits = node.align_bits if row.bits == NONE else row.bits
            units = _cut(term, top - bits, RZ if node.cut == COMPLEMENT else node.cut)
            units *= (row.drop == NONE) | (term.exponent >= top - row.drop)
            units += (node.cut == COMPLEMENT) & (term.flags != terms[-1].flags)
            total += _signed(term.flags, units << (finest - bits))
    flags, significand, lsb = from_signed(total, top - finest)
    if node.wrap != NONE:
        significand &= (1 << min(finest + node.wrap, 62)) - 1
    return flags, significand, lsb


@inlined
def _cut(term: Record, grid: int, mode: int) -> int:
    # Only a zero can seem to need a longer shift to the left.
    return shift_right(term.flags, term.significand, max(grid - term.lsb, -63), mode)


@inlined
def _signed(negative: int, magnitude: int) -> int:
    return (magnitude ^ -negative) + negative


@inlined
def _rounded(value: Value, node: Record, fmt: Record) -> Value:
    flags, significand, lsb = value
    negative = flags & NEGATIVE
    largest = negative, (2 << fmt.fraction_bits) - 1, fmt.emax - fmt.fraction_bits
    if significand == 0:
        return largest if flags & INFINITE and node.over == CLAMP else value

    exponent = binade(significand, lsb)
    if node.under == FLUSH_BEFORE and exponent < fmt.emin:
        significand = 0
    bits = fmt.fraction_bits if node.round_bits == NONE else node.round_bits
    grid = (exponent if node.under == FLUSH_AFTER else max(exponent, fmt.emin)) - bits
    significand = shift_right(negative, significand, grid - lsb, node.mode)
    exponent = binade(significand, grid)
    if significand == 0 or (exponent < fmt.emin and node.under != GRADUAL):
        return 0 if node.zero == PLUS_ZERO else negative, 0, 0
    if exponent <= fmt.emax or node.over == UNBOUNDED:
        return negative, significand, grid
    inward = node.mode == RZ or node.mode == ODD or node.mode == (RU if negative else RD)
    infinite = node.over == TO_INF or (node.over == AS_IEEE and not inward)
    return (negative | INFINITE, 0, 0) if infinite else largest
