"""Which of PyTorch's operators are emulated, and which others have matrix products inside."""

import re
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from mxemu.torch import attention, convolution, products, scaled
from mxemu.torch.chip import CannotEmulate, Chip

_EMULATED: dict[str, Callable[..., Any]] = {
    "mm": partial(products.mm, (2, 2)),
    "bmm": partial(products.mm, (3, 3)),
    "mv": partial(products.mm, (2, 1)),
    "dot": partial(products.mm, (1, 1)),
    "vdot": partial(products.mm, (1, 1)),
    "addmm": partial(products.addmm, (2, 2)),
    "baddbmm": partial(products.addmm, (3, 3)),
    "addmv": partial(products.addmm, (2, 1)),
    "addbmm": products.addbmm,
    "_addmm_activation": products.addmm_activation,
    "_int_mm": products.int_mm,
    "_grouped_mm": products.grouped_mm,
    "_scaled_mm": scaled.scaled_mm,
    "_scaled_mm_v2": scaled.scaled_mm_v2,
    "_scaled_grouped_mm": scaled.scaled_grouped_mm,
    "_scaled_grouped_mm_v2": scaled.scaled_grouped_mm_v2,
    "convolution": convolution.convolution,
    "_convolution": convolution.convolution,
    "convolution_backward": convolution.convolution_backward,
    "_scaled_dot_product_flash_attention_for_cpu": attention.flash,
    "_scaled_dot_product_flash_attention_for_cpu_backward": attention.flash_backward,
    "_scaled_dot_product_efficient_attention": attention.efficient,
    "_scaled_dot_product_efficient_attention_backward": attention.efficient_backward,
}

# By name, so that the operators of extensions and of later releases are caught too. Frozen TorchScript
# convolves behind the dispatcher's back, and only its to_mkldnn shows.
_HOLDS_PRODUCTS = re.compile(
    r"mm(_|$)|matmul|gemm|linear|conv(?!ert)|attention|attn|rnn|lstm|gru(_|$)|transformer"
    r"|cdist|euclidean_dist|to_mkldnn|affine_grid|ormqr|geqrf|cholesky|triangular_solve|lu_solve"
    r"|linalg_(matrix_exp|householder|solve|inv|lu|ldl|qr|svd|eig|lstsq|pinv|det|slogdet)"
)
_HOLDS_NONE = re.compile(r"upsample|(pre|un|_)pack(_|$)|reorder|flatten_weight|_thnn_fused")


def name_of(operator: Any) -> str:
    return str(operator.name()).partition(".")[0].removeprefix("aten::")


@cache
def is_composite(operator: Any) -> bool:
    """Whether it only ever runs as other operators. Autograd takes it apart, except in inference mode."""
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
    try:
        return bool(has_kernel("CompositeImplicitAutograd") and not has_kernel("CPU"))
    except RuntimeError:
        return False


def is_users_own(operator: Any) -> bool:
    """Whether it comes from `torch.library`, so that its kernel can be Python that calls other operators."""
    return bool(getattr(operator, "_defined_in_python", False) and operator.namespace != "prims")


@cache
def holds_products(operator: Any) -> bool:
    name = name_of(operator)
    bare = name.rpartition("::")[2]
    return name.removesuffix("_") in _EMULATED or bool(
        _HOLDS_PRODUCTS.search(bare) and not _HOLDS_NONE.search(bare)
    )


def compute(chip: Chip, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The operator's result on the chip. It writes in place, or to `out`, if the operator does."""
    name = name_of(operator)
    function = _EMULATED.get(name.removesuffix("_"))
    if function is None or "out0" in kwargs:
        raise CannotEmulate("mxemu cannot reach the products inside it")
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
    if any(x.layout != torch.strided or x.is_nested or x.is_meta for x in tensors):
        raise CannotEmulate("its tensors are sparse, nested or without values")

    result = function(chip, *args, **{key: value for key, value in kwargs.items() if key != "out"})
    target = args[0] if name.endswith("_") else kwargs.get("out")
    if target is None:
        return result
    if target.dtype != result.dtype or (target is args[0] and target.shape != result.shape):
        raise CannotEmulate("the result does not fit the tensor that is to hold it")
    return (target if target.shape == result.shape else target.resize_(result.shape)).copy_(result)
