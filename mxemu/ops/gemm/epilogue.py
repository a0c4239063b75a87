"""What a library does with a finished accumulator: scale it, add c and the bias, and cast it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mxemu.errors import InputError
from mxemu.formats import FP32, FP64, Array, Format, Specials
from mxemu.kernels.float_mode import ieee_mode
from mxemu.kernels.operands import spans
from mxemu.ops.arrays import operand_words
from mxemu.ops.gemm.fma import fma

# Outputs at a time: few enough that the intermediate arrays stay in the cache.
_CHUNK = 1 << 15


class Terms(NamedTuple):
    """The epilogue's numbers. Each broadcasts to [..., M, N], and is None if it takes no part."""

    alpha: Array | None = None
    scale_a: Array | None = None
    scale_b: Array | None = None
    beta: Array | None = None
    c: Array | None = None
    bias: Array | None = None
    scale_out: Array | None = None

    def map(self, change: Callable[[Array], Array]) -> "Terms":
        return Terms._make(x if x is None or not x.ndim else change(x) for x in self)

    def rounded(self, fmt: Format, *, strict: bool = False) -> "Terms":
        return Terms._make(
            None if x is None else operand_words(x, fmt, name, strict=strict).view(fmt.dtype)
            for name, x in zip(self._fields, self, strict=True)
        )


class Output(NamedTuple):
    format: Format
    saturate: bool


def finish(accumulators: Array, terms: Terms, output: Output) -> Array:
    """The result, from accumulators[..., M, N] and terms in the same dtype."""
    with ieee_mode(), np.errstate(all="ignore"):
        if accumulators.size <= _CHUNK:
            return _cast(scaled(accumulators, terms), output)
        result = np.empty(accumulators.shape, output.format.dtype)
        whole = terms.map(lambda x: np.broadcast_to(x, result.shape))
        for part in _chunks(result.shape):
            own = whole.map(lambda x, part=part: x[part])  # type: ignore[misc]
            result[part] = _cast(scaled(accumulators[part], own), output)
        return result


def scaled(accumulators: Array, terms: Terms) -> Array:
    """All but the cast. A step that is left out, a multiplication by 1, would change no bit."""
    one, zero = np.ones((), accumulators.dtype), np.zeros((), accumulators.dtype)
    alpha, scale_a, scale_b, beta = (one if x is None else x for x in terms[:4])
    if terms.alpha is terms.scale_a is terms.scale_b is None:
        y = accumulators + zero
    else:
        y = fma(accumulators, alpha * (scale_a * scale_b), zero)
    if terms.c is not None and beta != 0:
        y = y + terms.c if beta == 1 else fma(beta, terms.c, y)
    if terms.bias is not None:
        y += terms.bias
    if terms.scale_out is not None:
        y *= terms.scale_out
    return np.asarray(y)


def _cast(y: Array, output: Output) -> Array:
    fmt = output.format
    if output.saturate:
        y = np.clip(y, -fmt.largest, fmt.largest)
    if y.dtype == FP64.dtype and fmt.bits < FP32.bits:
        y = _narrowed_to_odd(y)
    result = y.astype(fmt.dtype, copy=False)
    # Without saturation, a format that has no Inf overflows to NaN.
    nans = np.isnan(y if output.saturate or fmt.inf_word is not None else result)
    if nans.any():
        if fmt.nan_word is None:
            raise InputError(f"the result holds a NaN, and {fmt} has none; choose another out format")
        result.view(fmt.word_dtype)[nans] = fmt.sign_mask - (fmt.specials is not Specials.FNUZ)
    return result


def _narrowed_to_odd(y: Array) -> Array:
    """ml_dtypes casts fp64 by way of fp32. Rounding to odd keeps that from rounding twice."""
    narrow = y.astype(np.float32)
    words = (narrow.view(np.uint32) - (np.abs(narrow) > np.abs(y))) | (narrow != y)
    return np.asarray(words.view(np.float32))


def _chunks(shape: tuple[int, ...]) -> list[tuple[int | slice, ...]]:
    axis, inner = len(shape) - 1, 1
    while axis and inner * shape[axis] <= _CHUNK:
        axis, inner = axis - 1, inner * shape[axis]
    return [
        (*outer, span) for outer in np.ndindex(shape[:axis]) for span in spans(shape[axis], _CHUNK // inner)
    ]
