"""A panel is a few rows of a, or columns of b, over a chunk of k, decoded once and laid out [k][lane]."""

import math
from typing import NamedTuple

from mxemu.formats import FP64, Format, Specials
from mxemu.kernels.simd.floats import ABSENT, exponent_of, is_finite, power_of_two
from mxemu.kernels.simd.ir import (
    BOOL,
    F32,
    F64,
    I16,
    I32,
    I64,
    INTEGERS,
    Function,
    Value,
    Variable,
    maximum,
    where,
)

MAX_CHUNK = 128
MAX_LANES = 32

# A panel's parts, as offsets. Block scales have a panel of their own, right after their operand's.
WILD = 0
VALUES = 64
EXPONENTS = VALUES + MAX_CHUNK * MAX_LANES * F64.size
# Each exponent twice in 32 bits: x86 spreads those over a register as it loads them, unlike 16.
TWIN_EXPONENTS = EXPONENTS + MAX_CHUNK * MAX_LANES * I16.size
SCALES = TWIN_EXPONENTS + MAX_CHUNK * MAX_LANES * I32.size
PANEL_BYTES = 2 * SCALES


class Reading(NamedTuple):
    """How a unit reads one operand, or its scales."""

    format: Format
    emin: int | None
    """The lowest exponent. With None every nonzero value has exponent 0, so that its scale's is all."""
    flush: bool
    window: int
    """A panel is wild unless each of its values is zero, or from 2^-window to 2^window."""


def decoder_source(reading: Reading, lanes: int) -> str:
    """A function (words, depth, panel) that fills a panel from words[k][lane]."""
    function, fmt = Function(3), reading.format
    words, depth, panel = function.arguments
    wild = Variable(function.constant(0, BOOL, lanes))
    for first in function.range(depth * lanes, lanes):
        value = load_values(words + first * fmt.word_dtype.itemsize, fmt, lanes)
        if reading.flush:
            value = where(abs(value) < 2.0**fmt.emin, 0, value)
        (panel + VALUES + first * value.type.size).store(value)
        if fmt is FP64:
            continue
        zero = value.equals(0)
        if reading.emin is None:
            exponent = where(zero, ABSENT, function.constant(0, I32))
        else:
            exponent = exponent_of(value, reading.emin)
        (panel + EXPONENTS + first * I16.size).store(exponent.to(I16))
        (panel + TWIN_EXPONENTS + first * I32.size).store(exponent << 16 | exponent & 0xFFFF)
        outside = (abs(value) > 2.0**reading.window) | (abs(value) < 2.0**-reading.window)
        wild.set(wild.get() | ~is_finite(value) | (outside & ~zero))
    (panel + WILD).store(wild.get().any().to(I64, signed=False))
    return function.source()


def load_values(address: Value, fmt: Format, lanes: int) -> Value:
    """The words at an address, as float32; or as float64 if they are fp64."""
    if fmt is FP64:
        return address.load(F64, lanes)
    word = address.load(INTEGERS[8 * fmt.word_dtype.itemsize], lanes).to(I32, signed=False)
    if fmt.exponent_bits == 8 and fmt.has_zero:
        return (word >> fmt.padding_bits << F32.fraction_bits - fmt.fraction_bits).as_float()
    magnitude = word & (1 << fmt.magnitude_bits) - 1
    if fmt.has_zero:
        above_emin = maximum(magnitude >> fmt.fraction_bits, 1) - 1
        significand = magnitude - (above_emin << fmt.fraction_bits)
        value = significand.to(F32) * power_of_two(above_emin + (fmt.emin - fmt.fraction_bits), F32)
    else:
        value = where(magnitude.equals(0), 2.0**fmt.emin, (magnitude << F32.fraction_bits).as_float())
    if fmt.specials is Specials.FNUZ:
        value = where(word.equals(fmt.sign_mask), math.nan, value)
    elif fmt.specials is not Specials.NONE:
        value = where(magnitude > fmt.largest_magnitude, math.nan, value)
    if fmt.inf_word is not None:
        value = where(magnitude.equals(fmt.inf_word), math.inf, value)
    return (value.bits() | (word & fmt.sign_mask) << 32 - fmt.bits).as_float()
