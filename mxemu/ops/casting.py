"""`cast`, `to_bits` and `from_bits`."""

from typing import Any

import numpy as np

from mxemu.errors import InputError, InputTypeError, unknown_name
from mxemu.formats import format_named, format_of_dtype
from mxemu.ops.arrays import as_array, round_to_words
from mxemu.ops.tensors import like_inputs
from mxemu.units.rules import CAST_ROUNDINGS


def cast(x: Any, fmt: object, *, rounding: str = "rne", saturate: bool = False, seed: Any = None) -> Any:
    """`x` rounded once to a format, in that format's dtype.

    `rounding` is rne, rna, rz, ru, rd, odd or stochastic; `seed` makes the last repeatable. A finite
    value that overflows warns, or raises where the format has no Inf. With `saturate` it becomes
    the largest finite value instead, and so does Inf.
    """
    target = format_named(fmt)
    if not isinstance(rounding, str) or rounding not in CAST_ROUNDINGS:
        raise unknown_name("rounding", rounding, CAST_ROUNDINGS)
    array = as_array(x, "x")
    if format_of_dtype(array.dtype) is target and not saturate:
        return like_inputs(array.copy(), x)
    try:
        random = np.random.default_rng(seed) if rounding == "stochastic" else None
    except (TypeError, ValueError) as error:
        raise InputError(f"seed must be None, an integer from 0 up or a Generator, not {seed!r}") from error
    words = round_to_words(array, target, "x", rounding=rounding, saturate=bool(saturate), random=random)
    return like_inputs(np.require(words, requirements=("C", "W")).view(target.dtype), x)


def to_bits(x: Any) -> Any:
    """The bit patterns of an array in a format's dtype, as unsigned integers of the same width."""
    array = as_array(x, "x")
    fmt = format_of_dtype(array.dtype)
    if fmt is None:
        raise InputTypeError(f"{array.dtype} is no format's dtype; use mxemu.cast to choose a format first")
    return like_inputs(array.view(fmt.word_dtype).copy(), x)


def from_bits(words: Any, fmt: object) -> Any:
    """The values that have these bit patterns, in the format's dtype. tf32 takes whole 32-bit words."""
    target = format_named(fmt)
    array = _integers(words)
    if array.dtype.kind == "i" and array.itemsize * 8 == target.bits:
        array = array.view(target.word_dtype)
    if array.size:
        for extreme in (int(array.min()), int(array.max())):
            if extreme >> target.bits:
                raise InputError(f"{extreme:#x} is not a word of {target}, which has {target.bits} bits")
    return like_inputs(array.astype(target.word_dtype).view(target.dtype), words)


def _integers(words: Any) -> Any:
    array = as_array(words, "words")
    if array.dtype.kind in "iu":
        return array
    # NumPy makes floats of an empty list, and of one with integers on both sides of 2^63.
    if isinstance(words, list | tuple):
        listed = np.array(words, object)
        if all(isinstance(word, int | np.integer) and word >= 0 for word in listed.flat):
            return listed.astype(np.uint64)
    raise InputTypeError(f"bit patterns are integers, not {array.dtype}; for values, use mxemu.cast")
