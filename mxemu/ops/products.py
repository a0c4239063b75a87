"""`mfma` and `dot`."""

import math
from functools import lru_cache
from typing import Any

import numpy as np

from mxemu.errors import InputError, InputTypeError
from mxemu.formats import UE4M3, UE8M0, Array
from mxemu.kernels.engine import multiply
from mxemu.kernels.operands import Operands, Scales
from mxemu.ops.arrays import as_array, checked_threads, operand_words
from mxemu.ops.distributed import any_dask_array, mfma_by_chunks
from mxemu.ops.shapes import ProductShape, broadcast, common_batch, product_shape, refuse_oversized
from mxemu.ops.tensors import like_inputs
from mxemu.units.lookup import ArchLike, names_a_file, unit
from mxemu.units.record import Unit

_ZERO = bytes(8)


def mfma(
    a: Any,
    b: Any,
    c: Any,
    fmt: object,
    arch: ArchLike,
    *,
    acc: object = None,
    instruction: str | None = None,
    scale_a: Any = None,
    scale_b: Any = None,
    strict: bool = False,
    threads: int | None = None,
) -> Any:
    """a[..., M, K] @ b[..., K, N] + c, bit for bit as a GPU's matrix unit computes it.

    Shapes follow `numpy.matmul`; c is None or broadcasts to the result. `fmt`, `arch`, `acc` and
    `instruction` choose the unit as in `mxemu.unit`. An array in its format's dtype is used bit for
    bit; other numbers are rounded to nearest-even, or refused if inexact under `strict`. Block scales
    have shapes [..., M, ceil(K / block)] and [..., ceil(K / block), N], and their dtype gives their
    format. `threads` defaults to every CPU that the process may use, and never changes a bit.
    """
    if any_dask_array(a, b, c, scale_a, scale_b):
        options = {"acc": acc, "instruction": instruction, "strict": strict, "threads": threads}
        return mfma_by_chunks(mfma, a, b, c, fmt, arch, scale_a=scale_a, scale_b=scale_b, **options)
    left, right = as_array(a, "a"), as_array(b, "b")
    shape = product_shape(left.shape, right.shape)
    scales = _scale_arrays(scale_a, scale_b)
    if scales and left.ndim == 1:
        scales = np.atleast_2d(scales[0]), scales[1]
    if scales and right.ndim == scales[1].ndim == 1:
        scales = scales[0], scales[1][:, None]
    chosen = choose_unit(arch, fmt, acc, instruction, scales, shape.k)
    left = operand_words(left, chosen.a_format, "a", strict=strict)
    right = operand_words(right, chosen.b_format, "b", strict=strict)
    if right.ndim == 1:
        right = right[:, None]
    return like_inputs(_product(chosen, left, right, c, scales, shape, strict, threads), a, b, c)


def dot(
    a: Any,
    b: Any,
    c: Any,
    fmt: object,
    arch: ArchLike,
    *,
    acc: object = None,
    instruction: str | None = None,
    scale_a: Any = None,
    scale_b: Any = None,
    strict: bool = False,
    threads: int | None = None,
) -> Any:
    """Independent dot products over the last axis: c[...] + sum(a[..., k] * b[..., k]).

    The other axes broadcast, and both scales have shape [..., ceil(K / block)]. All else is as in `mfma`.
    """
    left, right = as_array(a, "a"), as_array(b, "b")
    if not left.ndim or not right.ndim or left.shape[-1] != right.shape[-1]:
        raise InputError(
            f"a has shape {left.shape} and b {right.shape}: their last axes must be equally long"
        )
    batch = common_batch(left.shape[:-1], right.shape[:-1], left.shape, right.shape)
    shape = ProductShape(batch, 1, 1, left.shape[-1], batch)
    scales = _scale_arrays(scale_a, scale_b)
    scales = scales and (np.atleast_1d(scales[0])[..., None, :], np.atleast_1d(scales[1])[..., :, None])
    chosen = choose_unit(arch, fmt, acc, instruction, scales, shape.k)
    left = operand_words(left, chosen.a_format, "a", strict=strict)[..., None, :]
    right = operand_words(right, chosen.b_format, "b", strict=strict)[..., :, None]
    return like_inputs(_product(chosen, left, right, c, scales, shape, strict, threads), a, b, c)


def choose_unit(
    arch: ArchLike,
    fmt: object,
    acc: object,
    instruction: str | None,
    scales: tuple[Array, Array] | None,
    k: int,
) -> Unit:
    """The unit for a call. Scales give their format by their dtype, and their block by their shape."""
    if scales is None:
        chosen = None
        if type(arch) is str and type(fmt) is str and acc is None and instruction is None:
            chosen = _catalogued(arch, fmt)
        chosen = chosen or unit(arch, fmt, acc=acc, instruction=instruction)
        if chosen.scaling:
            raise InputError(f"{chosen} needs scale_a and scale_b")
        return chosen

    scale_format = UE8M0 if scales[0].dtype == UE8M0.dtype else UE4M3
    if min(scales[0].ndim, scales[1].ndim) < 2:
        raise InputError(
            f"scale_a has shape {scales[0].shape} and scale_b {scales[1].shape}; "
            "they must be [M, ceil(K / block)] and [ceil(K / block), N]"
        )
    counts = {scales[0].shape[-1], scales[1].shape[-2]}
    blocks = [block for block in (32, 16) if counts == {-(-k // block)}]
    if not blocks:
        raise InputError(
            f"scale_a has {scales[0].shape[-1]} scales along K and scale_b {scales[1].shape[-2]}; K = {k} "
            f"needs {-(-k // 32)} each for blocks of 32, or {-(-k // 16)} for blocks of 16"
        )
    # Up to K = 16 one scale fits either block, and both give the same bits.
    block = blocks[0]
    if len(blocks) > 1 and (scale_format is UE4M3 or (isinstance(arch, Unit) and arch.scaling)):
        block = arch.scaling.block if isinstance(arch, Unit) and arch.scaling else 16
    return unit(arch, fmt, acc=acc, instruction=instruction, scale=scale_format, scale_block=block)


@lru_cache(maxsize=256)
def _catalogued(arch: str, fmt: str) -> Unit | None:
    """A shortcut for calls in a loop. A unit from a file is not kept, since the file can change."""
    return None if names_a_file(arch) else unit(arch, fmt)


def _scale_arrays(scale_a: Any, scale_b: Any) -> tuple[Array, Array] | None:
    if scale_a is None and scale_b is None:
        return None
    if scale_a is None or scale_b is None:
        raise InputError("give both scale_a and scale_b, or neither")
    left, right = as_array(scale_a, "scale_a"), as_array(scale_b, "scale_b")
    if left.dtype != right.dtype or left.dtype not in (UE8M0.dtype, UE4M3.dtype):
        raise InputTypeError(
            f"block scales are both float8_e8m0fnu or both float8_e4m3fn, not {left.dtype} and "
            f"{right.dtype}; make them with mxemu.cast(x, 'ue8m0') or mxemu.cast(x, 'ue4m3')"
        )
    return left, right


def _product(
    chosen: Unit,
    a: Array,
    b: Array,
    c: Any,
    scales: tuple[Array, Array] | None,
    shape: ProductShape,
    strict: bool,
    threads: int | None,
) -> Array:
    """a and b are words; c is still as the user gave it."""
    batch, m, n, k, result = shape
    threads = checked_threads(threads)
    refuse_oversized(result, max(chosen.d_format.dtype.itemsize, 4))
    if c is None or (type(c) in (int, float) and c == 0 and math.copysign(1, c) > 0):
        addend = np.ndarray((*batch, m, n), chosen.c_format.word_dtype, _ZERO, 0, (0,) * (len(batch) + 2))
    else:
        addend = operand_words(as_array(c, "c"), chosen.c_format, "c", strict=strict)
        addend = broadcast(addend, result, "c").reshape(*batch, m, n)

    block_scales = None
    if scales and chosen.scaling:
        count = scales[0].shape[-1]
        block_scales = Scales(
            broadcast(scales[0].view(np.uint8), (*batch, m, count), "scale_a", "[..., M, ceil(K / block)] ="),
            broadcast(scales[1].view(np.uint8), (*batch, count, n), "scale_b", "[..., ceil(K / block), N] ="),
            chosen.scaling.block,
        )
    operands = Operands(broadcast(a, (*batch, m, k), "a"), broadcast(b, (*batch, k, n), "b"), block_scales)
    return multiply(chosen, operands, addend, threads=threads).view(chosen.d_format.dtype).reshape(result)
