"""The emulated GPU: which unit and plan a product of tensors gets."""

from typing import Any

import torch
from torch import Tensor

from mxemu.errors import InputError
from mxemu.formats import BF16, FP16, FP32, TF32, Format, format_named
from mxemu.ops.arrays import checked_threads
from mxemu.ops.gemm import gemm
from mxemu.units.architectures import ARCHITECTURES
from mxemu.units.lookup import ArchLike, chip_or_unit, unit
from mxemu.units.plan import Plan, checked_plan
from mxemu.units.record import Unit


class CannotEmulate(Exception):
    """Says why an operation is left to PyTorch."""


class Chip:
    def __init__(
        self,
        arch: ArchLike,
        fmt: object,
        backward_fmt: object,
        plan: Plan | None,
        instruction: str | None,
        threads: int | None,
    ) -> None:
        found = chip_or_unit(arch)
        self.arch = found if isinstance(found, Unit) else found.name
        self.instruction, self.threads = instruction, checked_threads(threads)
        known = ARCHITECTURES.get(self.arch if isinstance(self.arch, str) else self.arch.arch)
        self.nvidia = known is not None and known.vendor == "NVIDIA"
        self.plan, self.plan_given = checked_plan(plan), plan is not None
        self.tf32_rounding = self.plan.input_rounding or ("rna" if self.nvidia else "rz")

        if fmt is None and isinstance(self.arch, Unit) and self.arch.a_format in (FP32, TF32):
            fmt = self.arch.a_format
        self.float32 = self._format("fmt", fmt, (TF32, BF16, FP16, FP32))
        self.backward_float16 = self._format("backward_fmt", backward_fmt, (BF16, FP16))
        if instruction is not None:
            self._check_instruction()
        self.used: list[str] = []
        """What ran each product since the list was last cleared."""

    def multiply(
        self, a: Tensor, b: Tensor, out: torch.dtype, *, promote: bool = False, **keywords: Any
    ) -> Tensor:
        """`gemm` on tensors. `promote` asks for what NVIDIA's libraries do without fast accumulation."""
        chosen, plan = self.unit_for(a, b), self.plan
        if chosen.a_format is TF32:
            plan = plan.replace(input_rounding=self.tf32_rounding)
        if promoted := promote and self.nvidia and not self.plan_given:
            plan = Plan.preset("promoted")
        result: Tensor = gemm(a, b, None, chosen, plan=plan, out=out, threads=self.threads, **keywords)
        self.used.append(f"{chosen}, {plan}" if promoted else str(chosen))
        return result

    def unit_for(self, a: Tensor, b: Tensor) -> Unit:
        formats = self._format_of(a), self._format_of(b)
        try:
            return unit(self.arch, formats, instruction=self.instruction)
        except InputError as error:
            if isinstance(self.arch, Unit):
                raise CannotEmulate(f"the unit takes {self.arch.formats_label}, not {a.dtype}") from error
            raise CannotEmulate(str(error)) from error

    def _format_of(self, x: Tensor) -> Format:
        if x.dtype == torch.float32:
            if self.float32 is None:
                raise CannotEmulate(
                    "float32 is left untouched unless fmt= says how it runs ('tf32' or 'bf16')"
                )
            return self.float32
        if x.dtype == torch.float16 and self.backward_float16 and torch._C._current_graph_task_id() != -1:
            return self.backward_float16
        try:
            return format_named(x.dtype)
        except InputError:
            raise CannotEmulate(f"mxemu has no model for {x.dtype}") from None

    def _format(self, option: str, name: object, allowed: tuple[Format, ...]) -> Format | None:
        if name is None or (isinstance(name, str) and name == "untouched"):
            return None
        fmt = format_named(name)
        if fmt not in allowed:
            raise InputError(f"{option} must be None or one of {', '.join(map(str, allowed))}, not {fmt}")
        self.plan.check_for(unit(self.arch, fmt, instruction=self.instruction))
        return fmt

    def _check_instruction(self) -> None:
        """Refuse a name that no format would find, which would leave every product to PyTorch."""
        offered = [self.arch] if isinstance(self.arch, Unit) else ARCHITECTURES[self.arch].units
        refusals = []
        for formats in dict.fromkeys((each.a_format, each.b_format) for each in offered):
            try:
                unit(self.arch, formats, instruction=self.instruction)
            except InputError as refusal:
                refusals.append(refusal)
            else:
                return
        raise refusals[0]
