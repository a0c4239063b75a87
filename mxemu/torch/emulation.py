"""`emulate`. It catches operators below autograd, where the products of both passes go by."""

import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves

from mxemu.formats import TF32
from mxemu.torch import operators
from mxemu.torch.chip import CannotEmulate, Chip
from mxemu.units.lookup import ArchLike
from mxemu.units.plan import Plan

_ROUNDINGS = {"rz": "by truncation", "rna": "to nearest, ties away", "rne": "to nearest, ties to even"}
_LIBRARIES = Path(__file__).parents[1], Path(torch.__file__).parent


class NotEmulatedWarning(UserWarning):
    """A matrix product ran on PyTorch's own arithmetic."""


def emulate(
    arch: ArchLike,
    *,
    fmt: object = None,
    backward_fmt: object = None,
    plan: Plan | None = None,
    instruction: str | None = None,
    threads: int | None = None,
) -> "Emulation":
    """A context in which PyTorch's matrix products, forward and backward, are `mxemu.gemm`'s on this GPU.

    Only the products are emulated, all under one plan, so a whole model comes close to the GPU's output
    and is not identical to it. A tensor's dtype picks its format, except that float32 runs as `fmt`
    ("tf32" or "bf16") and by default is left untouched. tf32 is rounded as the vendor's libraries do,
    unless the plan says otherwise. `backward_fmt="bf16"` is MI200's alternate backward path for float16.
    Print the context for a report. Each product that it leaves to PyTorch raises `NotEmulatedWarning`.
    """
    return Emulation(Chip(arch, fmt, backward_fmt, plan, instruction, threads))


class Emulation:
    """The context that `emulate` returns, and the record of what ran in it."""

    def __init__(self, chip: Chip) -> None:
        self.emulated: Counter[str] = Counter()
        """How often each operator was emulated."""
        self.skipped: Counter[str] = Counter()
        """How often each operator with a matrix product in it was left to PyTorch."""
        self.tf32_rounding = chip.tf32_rounding if chip.float32 is TF32 else None
        """How float32 becomes tf32: "rz", "rna" or "rne"."""
        self._chip = chip
        self._lines: Counter[tuple[bool, str, str]] = Counter()
        self._entered: list[ExitStack] = []

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            # Attention that PyTorch takes apart, as for dropout, would otherwise be widened to float32.
            keep_narrow = torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp
            stack.callback(keep_narrow, torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed())
            keep_narrow(True)
            stack.enter_context(_Functions(self))
            stack.enter_context(_Operators(self))
            self._entered.append(stack.pop_all())
        return self

    def __exit__(self, *_: object) -> None:
        self._entered.pop().close()

    def __repr__(self) -> str:
        lines = [f"Matrix products on {self._chip.arch}, under {self._chip.plan}"]
        if rounding := self.tf32_rounding:
            lines.append(f"float32 becomes tf32 {_ROUNDINGS[rounding]} ({rounding})")
        for (skipped, name, detail), count in sorted(self._lines.items()):
            lines.append(f"  {'NOT emulated' if skipped else 'emulated'}: {count} x {name}: {detail}")
        lines.append("All else ran on PyTorch, so a whole model is close to the GPU's output, not identical.")
        return "\n".join(lines)

    def _run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = operators.name_of(operator)
        self._chip.used.clear()
        try:
            result = operators.compute(self._chip, operator, args, kwargs)
        except CannotEmulate as refusal:
            reason = str(refusal)
        else:
            self.emulated[name] += 1
            self._lines[False, name, " and ".join(dict.fromkeys(self._chip.used))] += 1
            return result
        result = operator(*args, **kwargs)
        self.skipped[name] += 1
        self._lines[True, name, reason] += 1
        if self._lines[True, name, reason] == 1:
            warnings.warn(f"{name} was not emulated: {reason}", NotEmulatedWarning, stacklevel=_users_level())
        return result


class _Operators(TorchDispatchMode):
    def __init__(self, emulation: Emulation) -> None:
        super().__init__()
        self.emulation = emulation

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(kind is not Tensor for kind in types):
            # A tensor subclass unwraps itself first, and its products then come back here.
            return NotImplemented
        if operators.is_composite(func) and not any(x.is_nested for x in _tensors(args)):
            with self:
                return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if operators.holds_products(func):
            return self.emulation._run(func, args, kwargs)
        return func(*args, **kwargs)


class _Functions(TorchFunctionMode):
    """Carries the emulation into a backward pass that starts after the context has ended.

    Its presence also keeps PyTorch's transformer layers off their fused fast path.
    """

    def __init__(self, emulation: Emulation) -> None:
        super().__init__()
        self.emulation = emulation

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not torch.is_grad_enabled():
            return func(*args, **kwargs)
        earlier = {x.grad_fn for x in _tensors((args, kwargs))}
        seen = self.emulation._lines.total()
        result = func(*args, **kwargs)
        if self.emulation._lines.total() > seen:
            for node in _nodes_since(result, earlier):
                self._hook(node)
        return result

    def _hook(self, node: Any) -> None:
        stack = ExitStack()

        def enter(*_: object) -> None:
            if not any(isinstance(mode, _Operators) for mode in _get_current_dispatch_mode_stack()):
                stack.enter_context(_Operators(self.emulation))

        node.register_prehook(enter)
        node.register_hook(lambda *_: stack.close())


def _tensors(tree: Any) -> Iterator[Tensor]:
    return (x for x in tree_leaves(tree) if isinstance(x, Tensor))


def _nodes_since(result: Any, earlier: set[Any]) -> Iterator[Any]:
    """The autograd nodes between a call's results and its inputs' nodes."""
    pending, seen = [x.grad_fn for x in _tensors(result)], {None, *earlier}
    while pending:
        node = pending.pop()
        if node is not None and node not in seen and node.next_functions:
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
            yield node


def _users_level() -> int:
    """The stack level, for the caller's warning, of the first line outside mxemu and PyTorch."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and any(map(Path(frame.f_code.co_filename).is_relative_to, _LIBRARIES)):
        frame, level = frame.f_back, level + 1
    return level
