"""Exponents, roundings and error-free sums on vectors of floats."""

import math

from mxemu.kernels.simd.ir import (
    F32,
    I16,
    I32,
    INTEGERS,
    Operand,
    Type,
    Value,
    Variable,
    intrinsic,
    maximum,
    minimum,
    where,
)

ABSENT = -5000
"""The exponent of a zero. Four of them add up within 16 bits, and one outweighs any three others."""

# AVX-512 lets a conversion name its own rounding.
_AVX512_MODES = {"rne": 8, "rd": 9, "ru": 10, "rz": 11}
_TO_INTEGER = {"rne": "rint", "rna": "round", "rz": "trunc", "ru": "ceil", "rd": "floor"}


def _bias(real: Type) -> int:
    return 127 if real == F32 else 1023


def is_finite(x: Value) -> Value:
    return abs(x) < math.inf


def binade(x: Value) -> Value:
    """floor(log2 |x|) of a normal number. Zeros and subnormals give emin - 1; Inf and NaN emax + 1."""
    return (abs(x).bits() >> x.type.fraction_bits).to(I32) - _bias(x.type)


def exponent_of(x: Value, emin: Operand) -> Value:
    return where(x.equals(0), ABSENT, maximum(binade(x), emin))


def power_of_two(exponent: Value, real: Type) -> Value:
    """2^exponent, which must be a normal number."""
    field = (exponent + _bias(real)).to(INTEGERS[real.bits], signed=False)
    return (field << real.fraction_bits).as_float()


def with_sign_of(x: Value, magnitude: Operand) -> Value:
    return intrinsic("copysign", magnitude, x)


def round_to_integer(x: Value, rounding: str) -> Value:
    if rounding == "odd":
        # Between two integers, the odd one is 1 above twice the floor of half.
        return where(intrinsic("floor", x).equals(x), x, intrinsic("floor", x * 0.5) * 2 + 1)
    return intrinsic(_TO_INTEGER[rounding], x)


def to_int32(x: Value, rounding: str) -> Value:
    if rounding == "rz":
        return x.to(I32)
    if rounding == "odd":
        below = to_int32(x, "rd")
        return below | to_int32(x, "ru") - below
    if rounding in _AVX512_MODES and x.function.has_avx512:
        mode, everywhere = x.function.constant(_AVX512_MODES[rounding], I32), x.function.constant(-1, I16)
        return x.by_registers(
            "llvm.x86.avx512.mask.cvtps2dq.512", I32, x.function.constant(0, I32, 16), everywhere, mode
        )
    return round_to_integer(x, rounding).to(I32)


def round_normal(x: Value, bits: int, rounding: str) -> Value:
    """A finite x with `bits` fraction bits, at least one, in an unbounded exponent range."""
    lost = x.type.fraction_bits - bits
    if lost <= 0:
        return x
    word, mask = x.bits(), (1 << lost) - 1
    # A carry out of the fraction lands in the exponent, which is just what rounding up needs.
    if rounding == "rne":
        word = word + (word >> lost & 1) + (mask >> 1)
    elif rounding == "rna":
        word = word + (1 << lost - 1)
    elif rounding == "odd":
        word = word | (word & mask) + mask
    elif rounding != "rz":
        word = where(x < 0 if rounding == "rd" else x > 0, word + mask, word)
    return (word & ~mask).as_float()


def round_gradually(x: Value, bits: int, rounding: str, emin: int) -> Value:
    """x with `bits` fraction bits, and fewer below 2^emin."""
    fraction, bias = x.type.fraction_bits, _bias(x.type)
    leading = (x.bits() & (2 * bias + 1) << fraction).as_float()
    # The upper limit matters only to Inf and NaN, which any finite unit leaves as they are.
    unit = minimum(maximum(leading, 2.0**emin), 2.0 ** (bias - 1)) * 2.0**-bits
    inverse = ((2 * bias << fraction) - unit.bits()).as_float()
    return round_to_integer(x * inverse, rounding) * unit


def two_sum(x: Value, y: Value) -> tuple[Value, Value]:
    """The rounded sum and its error (Knuth)."""
    total = x + y
    y_part = total - x
    return total, (x - (total - y_part)) + (y - y_part)


def round_to_odd(total: Value, error: Value) -> Value:
    """total + error, cut toward zero with a sticky last bit, so that a later rounding is the only one."""
    word = total.bits()
    toward_zero = word - ((word ^ error.bits()) >> word.type.bits - 1)
    return where(error.equals(0), word, toward_zero | 1).as_float()


def round_to_odd_if_inexact(total: Value, error: Value) -> Value:
    """`round_to_odd` behind a branch, for sums that seldom have an error."""
    result = Variable(total)
    with total.function.when((~error.equals(0)).any()):
        result.set(round_to_odd(total, error))
    return result.get()


def shorten(integer: Value, *, sticky: bool) -> Value:
    """An int32 as a float32: cut toward zero and, if `sticky`, made odd where that lost something."""
    if integer.function.has_avx512:
        mode = integer.function.constant(_AVX512_MODES["rz"], I32)
        cut = integer.by_registers("llvm.x86.avx512.sitofp.round.v16f32.v16i32", F32, mode)
    else:
        # The leading bit, shifted by 24, clears the first bit to be lost. So the conversion rounds down.
        size = abs(integer)
        cut = with_sign_of(integer.as_float(), (size & ~(size >> F32.fraction_bits + 1)).to(F32))
    return where(cut.to(I32).equals(integer), cut.bits(), cut.bits() | 1).as_float() if sticky else cut


def three_sum(pair: Value, pair_error: Value, z: Value) -> tuple[Value, Value]:
    """From a `two_sum` and z, two numbers whose sum rounds as all three do (Boldo and Melquiond, 2008)."""
    total, total_error = two_sum(pair, z)
    return total, round_to_odd(*two_sum(pair_error, total_error))
