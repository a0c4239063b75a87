"""Users' numbers become a format's words here, and nowhere else."""

import os
import sys
import warnings
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from mxemu.errors import ConversionWarning, InputError, InputTypeError
from mxemu.formats import FP32, FP64, TF32, Array, Format, format_of_dtype
from mxemu.kernels.float_mode import ieee_mode
from mxemu.kernels.simd import casts
from mxemu.ops.tensors import is_tensor, tensor_to_array

_PACKAGE = str(Path(__file__).parents[1]) + os.sep


def as_array(x: object, name: str) -> Array:
    """Real numbers as a NumPy array in native byte order, copied only if need be."""
    if type(x) is np.ndarray:
        array = x
    elif is_tensor(x):
        array = tensor_to_array(x, name)
    elif isinstance(x, np.ma.MaskedArray) and np.ma.is_masked(x):
        raise InputTypeError(f"{name} has masked entries; choose their value with .filled()")
    else:
        try:
            array = np.asarray(x)
        except ValueError as error:
            raise InputError(f"{name} is not a rectangular array: its rows differ in length") from error
    dtype = array.dtype
    if not dtype.isnative and not dtype.fields:
        array = array.view(f"u{dtype.itemsize}").byteswap() if dtype.itemsize == 2 else array.byteswap()
        array = array.view(dtype := dtype.newbyteorder())
    if dtype.kind in "fiub" or (
        dtype.type.__module__ == "ml_dtypes" and "complex" not in dtype.type.__name__
    ):
        return array
    advice = {
        "c": "multiply its real and imaginary parts separately",
        "V": "if numpy.save dropped its type, use from_bits on its bytes as unsigned integers",
    }.get(dtype.kind, "convert it to an array of floats or of integers of up to 64 bits")
    what = "None" if x is None else f"dtype {dtype}"
    raise InputTypeError(f"{name} must hold real numbers, not {what}; {advice}")


def operand_words(x: Array, fmt: Format, name: str, *, strict: bool) -> Array:
    """The words that a unit is given for `x`: its own bits, or its values rounded to nearest-even.

    tf32 operands become fp32 words, which the unit truncates as the chip does.
    """
    if x.dtype == fmt.dtype:
        words = x.view(fmt.word_dtype)
    else:
        words = round_to_words(x, FP32 if fmt is TF32 else fmt, name, strict=strict)
    if strict and fmt is TF32:
        truncated = (words % (1 << TF32.padding_bits) != 0) & ~TF32.is_nan(words)
        if truncated.any():
            raise _inexact(x, int(np.argmax(truncated)), fmt, name)
    return words


def round_to_words(
    x: Array,
    fmt: Format,
    name: str,
    *,
    rounding: str = "rne",
    saturate: bool = False,
    strict: bool = False,
    random: np.random.Generator | None = None,
) -> Array:
    """The words of `x` rounded once to `fmt`. Overflow warns; what the format cannot hold raises."""
    if not all(x.strides) and x.size > 1 and random is None:
        # Convert a broadcast array's values once each, not once per repetition.
        distinct = x[tuple(slice(None) if stride else slice(1) for stride in x.strides)]
        if distinct.size < x.size:
            words = round_to_words(distinct, fmt, name, rounding=rounding, saturate=saturate, strict=strict)
            return np.broadcast_to(words, x.shape)

    if not strict:
        floats = x.astype(np.float64) if _fits_float64(x) else x
        own = format_of_dtype(floats.dtype)
        if own and (quick := casts.cast(floats, own, fmt, rounding, saturate)) is not None:
            return quick

    # Numba takes longer to import than an ordinary first call does to run.
    from mxemu.kernels.convert import Event, convert

    source_words, source, wide = _exactly(x.reshape(-1))
    words, events = convert(source_words, source, fmt, rounding, saturate=saturate, random=random, wide=wide)
    saturation = f"clamp it by saturation: mxemu.cast(x, '{fmt}', saturate=True)"
    for event, problem in (
        (Event.UNHELD_NAN, "has no NaN"),
        (Event.UNHELD_INF, f"has no Inf; {saturation}"),
        (Event.UNHELD_SIGN, "has no negative values" if fmt.has_zero else "has only positive values"),
    ):
        if event in events:
            raise InputError(f"{_entry(x, events[event], name)}, and {fmt} {problem}")
    if Event.OVERFLOW in events:
        overflow = f"{_entry(x, events[Event.OVERFLOW], name)}, beyond the largest {fmt} ({fmt.largest:g})"
        if fmt.inf_word is None or strict:
            raise InputError(f"{overflow}; scale the data, or {saturation}")
        warn(f"{overflow}, and becomes infinite; scale the data, or {saturation}", ConversionWarning)
    if strict and Event.INEXACT in events:
        raise _inexact(x, events[Event.INEXACT], fmt, name)
    return words.reshape(x.shape)


def warn(message: str, category: type[Warning]) -> None:
    """Warn at the line that called into mxemu."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def _fits_float64(x: Array) -> bool:
    """Whether x holds integers, all of which a float64 holds exactly."""
    if x.dtype.kind not in "iub":
        return False
    return x.itemsize < 8 or max(-int(x.min(initial=0)), int(x.max(initial=0))) <= 1 << 53


def _exactly(flat: Array) -> tuple[Array, Format, tuple[Array, Array] | None]:
    """Any real array as `convert` takes it, with nothing lost."""
    if source := format_of_dtype(flat.dtype):
        return flat.view(source.word_dtype), source, None
    with ieee_mode(), np.errstate(all="ignore"):
        if flat.dtype.kind == "f" and flat.itemsize > 8:
            finite = np.isfinite(flat)
            fraction, exponent = np.frexp(np.where(finite, np.abs(flat), 0))
            scaled = np.ldexp(fraction, 62)
            significands = scaled.astype(np.int64) | (scaled != np.floor(scaled))
            signs = np.where(finite, np.copysign(1, flat), flat).astype(np.float64)
            return signs.view(np.uint64), FP64, (significands, exponent.astype(np.int64) - 62)
        words = flat.astype(np.float64).view(np.uint64)
    if flat.dtype.kind not in "iu" or flat.itemsize < 8:
        return words, FP64, None
    magnitudes = np.abs(flat).view(np.uint64)
    shifts = np.where(magnitudes >> 62, np.uint64(2), np.uint64(0))
    significands = magnitudes >> shifts | (magnitudes >> shifts << shifts != magnitudes)
    return words, FP64, (significands.astype(np.int64), shifts.astype(np.int64))


def _entry(x: Array, flat_index: int, name: str) -> str:
    index = np.unravel_index(flat_index, x.shape)
    return f"{name}{list(map(int, index)) if index else ''} is {x[index]!s}"


def _inexact(x: Array, flat_index: int, fmt: Format, name: str) -> InputError:
    return InputError(
        f"{_entry(x, flat_index, name)}, which {fmt} cannot hold exactly (strict=True); "
        f"round it first with mxemu.cast(x, '{fmt}')"
    )


def checked_threads(threads: Any) -> int | None:
    if threads is None:
        return None
    if not isinstance(threads, Integral) or isinstance(threads, bool) or threads < 1:
        raise InputError(f"threads must be a positive integer, or None for every CPU, not {threads!r}")
    return int(threads)
