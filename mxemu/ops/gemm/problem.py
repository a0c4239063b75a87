"""`gemm`'s arguments, checked. They are not yet in any unit's formats, so one problem serves many units."""

import math
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from mxemu.errors import InputError, InputTypeError, unknown_name
from mxemu.formats import E4M3, E5M2, FP32, FP64, TF32, Array, Format, format_named
from mxemu.kernels.operands import Scales
from mxemu.ops.arrays import as_array
from mxemu.ops.gemm.epilogue import Output, Terms
from mxemu.ops.shapes import Dimensions, ProductShape, broadcast, product_shape
from mxemu.units.architectures import ARCHITECTURES
from mxemu.units.record import Unit

KEYWORDS = ("alpha", "beta", "bias", "scale_a", "scale_b", "scale_block", "scale_out", "out", "saturate")


class Problem(NamedTuple):
    a: Array  # [..., M, K], with batch axes that broadcast
    b: Array  # [..., K, N]
    shape: ProductShape
    block_scales: Scales | None
    terms: Terms
    out: object
    saturate: bool | None

    def output(self, unit: Unit) -> Output:
        """The output format. It depends on the unit for its default, and for what "fp8" means."""
        chip = ARCHITECTURES.get(unit.arch)
        fmt = working_format(unit)
        if self.out is not None:
            fmt = format_named(self.out, chip.eight_bit if chip else (E4M3, E5M2))
        if fmt is TF32 or not fmt.signed:
            raise InputError(f"out must be fp64, fp32, fp16, bf16 or a format of at most 8 bits, not {fmt}")
        if fmt.nan_word is None and self.saturate is False:
            raise InputError(f"{fmt} has neither Inf nor NaN to overflow to; leave out saturate=False")
        return Output(fmt, fmt.bits <= 8 if self.saturate is None else self.saturate)

    def terms_for(self, unit: Unit) -> Terms:
        """As in cuBLASLt, only an output of at most 8 bits takes the output scale."""
        return self.terms if self.output(unit).format.bits <= 8 else self.terms._replace(scale_out=None)

    def at(self, places: Array) -> "Problem":
        """The outputs at these flat indices of the result, as a batch of 1 x 1 problems."""
        batch, m, n, k, _ = self.shape
        *stack, rows, columns = np.unravel_index(places, (*batch, m, n))

        def rows_of(x: Array) -> Array:
            return np.asarray(np.broadcast_to(x, (*batch, m, x.shape[-1]))[*stack, rows, None, :])

        def columns_of(x: Array) -> Array:
            return np.asarray(np.broadcast_to(x.mT, (*batch, n, x.shape[-2]))[*stack, columns, :, None])

        scales = self.block_scales
        return self._replace(
            a=rows_of(self.a),
            b=columns_of(self.b),
            shape=ProductShape((len(places),), 1, 1, k, (len(places),)),
            block_scales=scales and Scales(rows_of(scales.a), columns_of(scales.b), scales.block),
            terms=self.terms.map(
                lambda x: np.broadcast_to(x, (*batch, m, n))[*stack, rows, columns, None, None]
            ),
        )


def working_format(unit: Unit) -> Format:
    """The format of the merge and of the epilogue."""
    return FP64 if unit.d_format is FP64 else FP32


def problem_of(a: Any, b: Any, c: Any = None, **keywords: Any) -> Problem:
    """Check the operands and `KEYWORDS` against each other."""
    for name in keywords.keys() - KEYWORDS:
        raise InputTypeError(str(unknown_name("keyword of gemm", name, KEYWORDS)))
    given = dict.fromkeys(KEYWORDS) | keywords
    if given["saturate"] is not None and not isinstance(given["saturate"], bool | np.bool_):
        raise InputTypeError(f"saturate is True, False or None, not {given['saturate']!r}")
    left, right = as_array(a, "a"), as_array(b, "b")
    shape = product_shape(left.shape, right.shape)

    block_scales = scale_a = scale_b = None
    if given["scale_block"] is None:
        scale_a = _scale(given["scale_a"], "scale_a", shape, (shape.m, 1), "[M, 1]")
        scale_b = _scale(given["scale_b"], "scale_b", shape, (1, shape.n), "[1, N]")
    else:
        block_scales = _block_scales(given["scale_a"], given["scale_b"], given["scale_block"], shape)
    terms = Terms(
        scale_a=scale_a,
        scale_b=scale_b,
        c=_addend(c, "c", shape),
        bias=_addend(given["bias"], "bias", shape),
        **{name: _scalar(given[name], name) for name in ("alpha", "beta", "scale_out")},
    )
    left, right = np.atleast_2d(left), right[:, None] if right.ndim == 1 else right
    saturate = None if given["saturate"] is None else bool(given["saturate"])
    return Problem(left, right, shape, block_scales, terms, given["out"], saturate)


def sample_places(shape: Dimensions, count: int, seed: Any) -> Array:
    """Flat indices of up to `count` different outputs, in random order."""
    try:
        random = np.random.default_rng(seed)
    except (TypeError, ValueError) as error:
        raise InputError(f"seed must be None, an integer from 0 up or a Generator, not {seed!r}") from error
    size = math.prod(shape)
    return random.choice(size, min(count, size), replace=False)


def _scalar(x: Any, name: str) -> Array | None:
    if x is None:
        return None
    array = as_array(x, name)
    if array.size != 1:
        raise InputError(f"{name} must be one number, not an array of shape {array.shape}")
    return array.reshape(())


def _addend(x: Any, name: str, shape: ProductShape) -> Array | None:
    if x is None:
        return None
    array = as_array(x, name)
    whole = broadcast(array, shape.result, name)
    return whole.reshape(*shape.batch, shape.m, shape.n) if array.ndim else array


def _scale(x: Any, name: str, shape: ProductShape, matrix: Dimensions, meaning: str) -> Array | None:
    if x is None:
        return None
    array = as_array(x, name)
    if array.size == 1:
        return array.reshape(())
    if array.shape[-2:] not in (matrix, (1, 1)):
        raise InputError(
            f"{name} has shape {array.shape}; it must be a scalar or {meaning} = {list(matrix)}, "
            "or block-wise with scale_block=(m, n, k)"
        )
    broadcast(array, (*shape.batch, *matrix), name, f"[..., {meaning[1:]} =")
    return array


def _block_scales(scale_a: Any, scale_b: Any, block: Any, shape: ProductShape) -> Scales:
    """The scales with one row for each row of a, and one column for each column of b."""
    sizes = tuple(block) if isinstance(block, tuple | list) else ()
    if len(sizes) != 3 or not all(
        type(x) is not bool and isinstance(x, Integral) and int(x) > 0 for x in sizes
    ):
        raise InputError(
            f"scale_block is three positive integers (m, n, k), as in (1, 128, 128), not {block!r}"
        )
    if scale_a is None or scale_b is None:
        raise InputError("scale_block needs both scale_a and scale_b")
    m, n, k = map(int, sizes)
    rows, columns, count = -(-shape.m // m), -(-shape.n // n), -(-shape.k // k)
    left, right = as_array(scale_a, "scale_a"), as_array(scale_b, "scale_b")
    for name, x, matrix, meaning in (
        ("scale_a", left, (rows, count), "[ceil(M / m), ceil(K / k)]"),
        ("scale_b", right, (count, columns), "[ceil(K / k), ceil(N / n)]"),
    ):
        if x.shape[-2:] != matrix:
            raise InputError(
                f"{name} has shape {x.shape}; scale_block={(m, n, k)} needs {meaning} = {list(matrix)}"
            )
        broadcast(x, (*shape.batch, *matrix), name, f"[..., {meaning[1:]} =")
    row_blocks = np.arange(shape.m) // min(m, shape.m + 1)
    column_blocks = np.arange(shape.n) // min(n, shape.n + 1)
    return Scales(left[..., row_blocks, :], right[..., column_blocks], k)
