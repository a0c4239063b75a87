"""One product on several units, measured against the exact result and against each other."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from mxemu.analysis.exact import as_float64, exact_error, exact_product, ulp_size
from mxemu.errors import InputError
from mxemu.formats import FP32, TF32, Array, Format
from mxemu.ops.arrays import operand_words
from mxemu.ops.products import mfma
from mxemu.ops.shapes import product_shape, refuse_oversized
from mxemu.units.record import Unit

# The exact product, the errors and their temporaries, all in float64.
_BYTES_PER_OUTPUT = 64


@dataclass(frozen=True)
class Comparison:
    """How one unit did. Errors are those of its arithmetic alone: the operands are taken as it reads them."""

    unit: Unit
    error: float
    """The root mean square of d - exact, over that of the exact result."""
    bias: float
    """The mean of (d - exact) * sign(exact), over the mean of |exact|. Below zero, results shrink."""
    median_ulps: float
    max_ulps: float
    differs: float
    """The share of outputs whose bits differ from the first unit's."""
    not_finite: int
    """Outputs left out of the errors, because they or the exact result are Inf or NaN."""


def seeded_operands(m: int, n: int, k: int, seed: int) -> tuple[Array, Array]:
    """Standard normal a[m, k] and b[k, n]. NumPy promises never to change RandomState's stream."""
    refuse_oversized((m + n, k), 16, "the operands")
    random = np.random.RandomState(seed)
    return random.standard_normal((m, k)), random.standard_normal((k, n))


def compare(
    a: Array, b: Array, c: Array | None, units: Sequence[Unit], *, threads: int | None = None
) -> Iterator[Comparison]:
    """A comparison for each unit, in order."""
    shape = product_shape(a.shape, b.shape).result
    if not math.prod(shape) or not a.size:
        raise InputError(f"a has shape {a.shape} and b {b.shape}, so there is nothing to compare")
    refuse_oversized(shape, _BYTES_PER_OUTPUT, "comparing a result")
    first, formats = None, None
    for unit in units:
        if formats != (formats := (unit.a_format, unit.b_format, unit.c_format)):
            held = [
                None if x is None else _held(x, fmt, name)
                for x, fmt, name in zip((a, b, c), formats, "abc", strict=True)
            ]
            read = [_as_read(x, fmt) for x, fmt in zip(held, formats, strict=True)]
            exact = np.atleast_1d(exact_product(*read))
        d = np.asarray(mfma(held[0], held[1], held[2], None, unit, threads=threads))
        first = d if first is None else first
        # Beside an fp32 result, float64's own rounding of the exact product is negligible.
        with np.errstate(invalid="ignore"):
            errors = np.atleast_1d(exact_error(d, *read) if d.itemsize == 8 else as_float64(d) - exact)
        yield _measured(unit, errors, exact, _share_differing(d, first))


def _held(x: Array, fmt: Format, name: str) -> Array:
    return operand_words(x, fmt, name, strict=False).view(fmt.dtype)


def _as_read(x: Array | None, fmt: Format) -> Array | None:
    if x is None or fmt is not TF32:
        return x
    return np.asarray(x.view(FP32.word_dtype) >> fmt.padding_bits << fmt.padding_bits).view(fmt.dtype)


def _share_differing(d: Array, first: Array) -> float:
    if d.dtype != first.dtype:
        d, first = as_float64(d), as_float64(first)
    return float(np.mean(d.view(f"u{d.itemsize}") != first.view(f"u{d.itemsize}")))


def _measured(unit: Unit, errors: Array, exact: Array, differs: float) -> Comparison:
    finite = np.isfinite(errors)
    left_out = int(finite.size - np.count_nonzero(finite))
    if not finite.any():
        return Comparison(unit, math.nan, math.nan, math.nan, math.nan, differs, left_out)
    errors, exact = errors[finite], exact[finite]
    with np.errstate(all="ignore"):
        ulps = np.abs(errors) / ulp_size(exact, unit.d_format)
        # Scaled first, so that squares of fp64 results neither overflow nor vanish.
        scale = np.abs(exact).max() or 1.0
        errors, exact = errors / scale, exact / scale
        error = np.sqrt(np.sum(errors**2) / np.sum(exact**2)) if errors.any() else 0.0
        bias = np.sum(errors * np.sign(exact)) / (np.sum(np.abs(exact)) or 1.0)
    return Comparison(
        unit, float(error), float(bias), float(np.median(ulps)), float(ulps.max()), differs, left_out
    )
