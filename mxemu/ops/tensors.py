"""PyTorch tensors in and out. PyTorch is never imported here: a caller with a tensor has done that."""

import sys
from typing import Any

import numpy as np

from mxemu.errors import InputTypeError
from mxemu.formats import FORMATS, Array

_BY_TORCH_NAME = {f"torch.{fmt.dtype.name}": fmt.dtype for fmt in FORMATS.values()}


def is_tensor(x: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(x, torch.Tensor)


def tensor_to_array(tensor: Any, name: str) -> Array:
    """The tensor's bits, without a copy if it is on the CPU."""
    torch = sys.modules["torch"]
    dtype = _BY_TORCH_NAME.get(str(tensor.dtype))
    try:
        tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
        if dtype is None:
            return np.asarray(tensor.numpy())
        return np.asarray(tensor.view(getattr(torch, f"int{8 * dtype.itemsize}")).numpy()).view(dtype)
    except (TypeError, RuntimeError, NotImplementedError) as error:
        raise InputTypeError(
            f"{name} must be a dense tensor of real numbers, one to an element, not {tensor.dtype} "
            f"({tensor.layout}, on {tensor.device})"
        ) from error


def like_inputs(result: Array, *inputs: object) -> Any:
    """The result as a tensor on the first input tensor's device, or unchanged if there is none."""
    torch = sys.modules.get("torch")
    if torch is None:
        return result
    for model in inputs:
        if isinstance(model, torch.Tensor):
            dtype = getattr(torch, result.dtype.name, None)
            if dtype is None:
                raise InputTypeError(f"PyTorch has no dtype for {result.dtype.name}; pass a NumPy array")
            return torch.from_numpy(result.view(f"i{result.itemsize}")).view(dtype).to(model.device)
    return result
