"""Functions that PyTorch would take apart differently on a GPU, caught before it does so for the CPU."""

import threading
from contextlib import nullcontext
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

from mxemu.torch.attention import fused_call
from mxemu.torch.autocast import cuda_casts, lowered
from mxemu.torch.chip import Chip
from mxemu.torch.scopes import Scope

_RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


def scope_of(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Scope | None:
    if func is scaled_dot_product_attention:
        query = args[0] if args else kwargs["query"]
        narrow = query.itemsize == 2 or torch.is_autocast_enabled(query.device.type)
        return Scope.WIDENED_ATTENTION if narrow else None
    return Scope.RECURRENT if func in _RECURRENT else None


def call(chip: Chip, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if func is scaled_dot_product_attention:
        args, kwargs = lowered((args, kwargs))
        if (output := fused_call(chip, *args, **kwargs)) is not None:
            return output
    args, kwargs = cuda_casts(getattr(func, "__name__", ""), args, kwargs)
    with _SPELLED_OUT if func in _RECURRENT else nullcontext():
        return func(*args, **kwargs)


class _SpelledOut:
    """Turns oneDNN and cuDNN off while any thread needs it: each makes one operator of a recurrent layer."""

    def __init__(self) -> None:
        self._lock, self._holders, self._saved = threading.Lock(), 0, (True, True)

    def __enter__(self) -> None:
        with self._lock:
            if not self._holders:
                self._saved = self._swap(False, False)
            self._holders += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders:
                self._swap(*self._saved)

    @staticmethod
    def _swap(onednn: bool, cudnn: bool) -> tuple[bool, bool]:
        before = torch._C._get_mkldnn_enabled(), torch._C._get_cudnn_enabled()
        torch._C._set_mkldnn_enabled(onednn)
        torch._C._set_cudnn_enabled(cudnn)
        return before


_SPELLED_OUT = _SpelledOut()
