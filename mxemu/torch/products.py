"""PyTorch's matrix products as calls of `gemm`. After `chip`, the arguments are the ATen operator's.

A malformed call is left to PyTorch, so that it fails with the error that its author knows.
"""

from typing import Any

import torch
from torch import Tensor

from mxemu.torch.chip import CannotEmulate, Chip

Ranks = tuple[int, int]

# torch.nn.functional.ScalingType's TensorWise and RowWise.
_WHOLE_K_RECIPES = ([0], [1])
_BLOCK = 128


def mm(ranks: Ranks, chip: Chip, a: Tensor, b: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
    _require(_conform(ranks, a, b) and a.dtype == b.dtype)
    return chip.multiply(a, b, out_dtype or a.dtype)


def addmm(
    ranks: Ranks,
    chip: Chip,
    c: Tensor,
    a: Tensor,
    b: Tensor,
    out_dtype: torch.dtype | None = None,
    *,
    beta: Any = 1,
    alpha: Any = 1,
) -> Tensor:
    _require(_conform(ranks, a, b) and a.dtype == b.dtype and c.dtype in (a.dtype, out_dtype))
    shape = a.shape[:-1] + b.shape[-1:] if b.ndim > 1 else a.shape[:-1]
    _require(
        c.ndim <= len(shape)
        and all(n in (1, size) for n, size in zip(c.shape[::-1], shape[::-1], strict=False))
    )
    return chip.multiply(a, b, out_dtype or a.dtype, c=c, alpha=None if alpha == 1 else alpha, beta=beta)


def addbmm(chip: Chip, c: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    """One product, whose k runs through the batch."""
    _require(_conform((3, 3), a, b))
    return addmm((2, 2), chip, c, a.transpose(0, 1).flatten(1), b.flatten(0, 1), beta=beta, alpha=alpha)


def scaled_mm(
    chip: Chip,
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    _require(_conform((2, 2), a, b))
    if scale_a.dtype != torch.float32 or scale_b.dtype != torch.float32:
        raise CannotEmulate("its scales are an instruction's block scales, which mxemu.mfma takes")
    scales = {"scale_a": scale_a, "scale_b": scale_b, "scale_block": _scale_block(a, b, scale_a, scale_b)}
    out = out_dtype or a.dtype
    return chip.multiply(a, b, out, promote=not use_fast_accum, bias=bias, scale_out=scale_result, **scales)


def scaled_mm_v2(
    chip: Chip,
    a: Tensor,
    b: Tensor,
    scale_a: list[Tensor],
    recipe_a: list[int],
    swizzle_a: list[int],
    scale_b: list[Tensor],
    recipe_b: list[int],
    swizzle_b: list[int],
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    contraction_dim: list[int] | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    if recipe_a not in _WHOLE_K_RECIPES or recipe_b not in _WHOLE_K_RECIPES or contraction_dim:
        raise CannotEmulate("only its tensor-wise and row-wise scales are emulated")
    return scaled_mm(chip, a, b, scale_a[0], scale_b[0], bias, None, out_dtype, use_fast_accum)


def _scale_block(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> tuple[int, int, int] | None:
    """PyTorch tells its blocks of 1 x 128 and 128 x 128 from the scales' shapes."""
    m, n = a.shape[0], b.shape[1]
    if scale_a.ndim != 2 or scale_b.ndim != 2:
        return None
    if scale_a.shape in ((m, 1), (1, 1)) and scale_b.shape in ((1, n), (1, 1)):
        return None
    return (1 if scale_a.shape[0] == m else _BLOCK), (1 if scale_b.shape[1] == n else _BLOCK), _BLOCK


def _conform(ranks: Ranks, a: Tensor, b: Tensor) -> bool:
    if (a.ndim, b.ndim) != ranks:
        return False
    return a.shape[:-2] == b.shape[:-2] and a.shape[-1] == b.shape[-min(b.ndim, 2)]


def _require(well_formed: bool) -> None:
    if not well_formed:
        raise CannotEmulate("its shapes or dtypes do not agree")
