"""The context, and its record of what ran in it."""

import contextlib
import copy
import sys
import threading
import warnings
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any, Self

import torch
from torch.utils._python_dispatch import _disable_current_modes

from mxemu.formats import TF32
from mxemu.torch import operators
from mxemu.torch.chip import CannotEmulate, Chip
from mxemu.torch.interception import intercepting
from mxemu.torch.threads import watching_threads
from mxemu.units.lookup import ArchLike
from mxemu.units.plan import Plan

_ROUNDINGS = {"rz": "by truncation", "rna": "to nearest, ties away", "rne": "to nearest, ties to even"}
_LIBRARIES = Path(__file__).parents[1], Path(torch.__file__).parent, Path(contextlib.__file__)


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
        self._lock = threading.Lock()
        self._entered: dict[int, list[contextlib.ExitStack]] = defaultdict(list)

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            stack.enter_context(watching_threads(self._missed_thread))
            stack.enter_context(intercepting(self._run))
            self._entered[threading.get_ident()].append(stack.pop_all())
        return self

    def __exit__(self, *_: object) -> None:
        self._entered[threading.get_ident()].pop().close()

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
        # Each call has its own list, since threads can share a context.
        chip = copy.copy(self._chip)
        chip.used = []
        try:
            result = operators.compute(chip, operator, args, kwargs)
        except CannotEmulate as refusal:
            reason = str(refusal)
        else:
            with self._lock:
                self.emulated[name] += 1
                self._lines[False, name, " and ".join(dict.fromkeys(chip.used))] += 1
            return result
        # An enclosing context must not run it on another GPU.
        with _disable_current_modes():
            result = operator(*args, **kwargs)
        self._skip(name, reason)
        return result

    def _missed_thread(self) -> None:
        self._skip("another thread", "a context covers one thread; enter it in each that multiplies")

    def _skip(self, name: str, reason: str) -> None:
        with self._lock:
            self.skipped[name] += 1
            self._lines[True, name, reason] += 1
            first = self._lines[True, name, reason] == 1
        if first:
            warnings.warn(f"{name} was not emulated: {reason}", NotEmulatedWarning, stacklevel=_users_level())


def _users_level() -> int:
    """The stack level, for the caller's warning, of the first line outside mxemu and PyTorch."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and any(map(Path(frame.f_code.co_filename).is_relative_to, _LIBRARIES)):
        frame, level = frame.f_back, level + 1
    return level
