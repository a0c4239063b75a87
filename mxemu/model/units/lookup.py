"""From the names a user gives, or a unit file, to a unit."""

import dataclasses
import os
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from mxemu.errors import InputError, InputTypeError
from mxemu.model.formats import (
    E4M3,
    E4M3FNUZ,
    E5M2,
    E5M2FNUZ,
    FP32,
    FP64,
    INT32,
    TF32,
    UE4M3,
    UE8M0,
    Format,
    FormatLike,
    FormatsLike,
    Specials,
    format_named,
)
from mxemu.model.units.architectures import ARCHITECTURES, Architecture, architecture_named, instruction_of
from mxemu.model.units.loading import load_unit
from mxemu.model.units.rows import Pair
from mxemu.model.units.unit import Scaling, Unit

ArchLike = str | tuple[int, int] | Unit | os.PathLike[str]
"""A chip's name or compute capability, a unit, or the path of a unit file."""


def unit(
    arch: ArchLike,
    fmt: FormatsLike | None = None,
    *,
    acc: FormatsLike | None = None,
    instruction: str | None = None,
    scale: FormatLike | None = None,
    scale_block: int | None = None,
) -> Unit:
    """The unit that a chip uses for these formats: by default, the dense one that its vendor's libraries use.

    Args:
        arch: An architecture, target, product or NVIDIA compute capability; a `Unit`; or a unit file.
        fmt: The format of a and b, or one for each. A unit or a unit file needs none.
        acc: The format of c and d, or one for each: by default fp32, or fp64 or int32 for such inputs.
        instruction: An instruction, its family such as "mma.sync", or "sparse" for the default sparse one.
        scale: "ue8m0" or "ue4m3", for a block-scaled form.
        scale_block: The k per scale: by default 32 for ue8m0 and 16 for ue4m3, and twice that if sparse.

    Returns:
        The unit, which goes wherever an `arch` does.

    Raises:
        InputError: The chip has no model or no such unit, or the arguments contradict a given unit.
    """
    if instruction is not None and not isinstance(instruction, str):
        raise InputTypeError(f"instruction is a name such as 'mma.sync', not {instruction!r}")
    scales = _asked_scales(scale, scale_block)
    if is_capability(arch):
        arch = str(arch)
    if isinstance(arch, os.PathLike) or (isinstance(arch, str) and names_a_file(arch)):
        arch = load_unit(arch)
    if isinstance(arch, Unit):
        return _confirm(arch, fmt, acc, instruction, scales and scales.scaling(sparse=bool(arch.sparsity)))
    if not isinstance(arch, str):
        raise InputTypeError(f"arch is a GPU's name such as 'h100', a unit or a unit file, not {arch!r}")
    chip = architecture_named(arch)
    if fmt is None:
        raise InputError(f"give a format; {chip.name} takes {_input_names(chip.units)}")
    inputs = format_pair(fmt, chip.eight_bit)
    return _choose(chip.name, inputs, None if acc is None else format_pair(acc), instruction, scales)


def is_capability(arch: object) -> bool:
    """Whether this is a compute capability as PyTorch gives it, such as (9, 0), and not two chips."""
    return type(arch) is tuple and len(arch) == 2 and all(type(part) is int for part in arch)


def default_accumulator(a: Format, b: Format) -> Format:
    if FP64 in (a, b):
        return FP64
    return INT32 if a.is_integer else FP32


def format_pair(names: FormatsLike, eight_bit: Pair | None = None) -> Pair:
    """Two formats from one name or a pair of names."""
    if not isinstance(names, tuple | list):
        return (format_named(names, eight_bit),) * 2
    if len(names) != 2:
        raise InputError(f"give one format or a pair, not {len(names)}: {names!r}")
    return format_named(names[0], eight_bit), format_named(names[1], eight_bit)


def chip_or_unit(arch: ArchLike) -> Architecture | Unit:
    """The architecture that a name stands for, or the one unit that was given or is in a file."""
    arch = str(arch) if is_capability(arch) else arch
    return architecture_named(arch) if isinstance(arch, str) and not names_a_file(arch) else unit(arch)


def names_a_file(name: str) -> bool:
    try:
        architecture_named(name)
    except InputError:
        return name.lower().endswith(".json") or os.path.isfile(name)
    return False


class _AskedScales(NamedTuple):
    format: Format
    block: int | None

    def scaling(self, *, sparse: bool) -> Scaling:
        usual = 32 if self.format is UE8M0 else 16
        return Scaling(self.format, self.block or usual * (2 if sparse else 1))


def _asked_scales(scale: FormatLike | None, block: int | None) -> _AskedScales | None:
    if scale is None and block is None:
        return None
    fmt = UE8M0 if scale is None else format_named(scale)
    fmt = UE4M3 if fmt == E4M3 else fmt
    if fmt not in (UE8M0, UE4M3) or block not in (None, 16, 32, 64):
        raise InputError(f"scales are ue8m0 or ue4m3, per 16, 32 or 64 k, not {fmt} per {block}")
    return _AskedScales(fmt, block and int(block))


def scaling_named(scale: FormatLike | None, block: int | None) -> Scaling | None:
    """A dense instruction's block scales, as `unit` reads its `scale` and `scale_block`."""
    asked = _asked_scales(scale, block)
    return asked and asked.scaling(sparse=False)


def _answers_to(candidate: Unit, instruction: str) -> bool:
    """Whether a name is the unit's instruction, its family, or its family with a fitting shape."""
    name = instruction.strip().lower()
    if name == candidate.instruction.lower() or (name == "sparse" and candidate.sparsity):
        return True
    if candidate.instruction.startswith("v_"):
        row = instruction_of(candidate)
        family = (row.family if row else candidate.instruction.split("_")[1]).removeprefix("v_")
        return name.removeprefix("v_") in (family, *family.split("."))
    family = re.sub(r"\.(m\d+n\d+)?k\d+$", "", candidate.instruction)
    m, n, k = candidate.shape
    tile = {"wgmma": r"m64n\d+", "tcgen05": r"m\d+n\d+"}.get(family.partition(".")[0], f"m{m}n{n}")
    return re.fullmatch(rf"{re.escape(family)}(\.({tile})?k{k})?", name) is not None


@lru_cache(maxsize=1024)
def _choose(
    arch: str, inputs: Pair, acc: Pair | None, instruction: str | None, scales: _AskedScales | None
) -> Unit:
    chip = ARCHITECTURES[arch]
    label = f"{inputs[0]}" if inputs[0] == inputs[1] else f"{inputs[0]} by {inputs[1]}"
    every = chip.units_for(inputs)
    if not every:
        raise InputError(f"{arch} has no instruction for {label}; {_other_inputs(chip, inputs)}")

    found = [u for u in every if (not u.sparsity if instruction is None else _answers_to(u, instruction))]
    if not found:
        offered = _listed([u.instruction for u in every])
        raise InputError(f"{arch} has no instruction {instruction!r} for {label}; it has {offered}")
    label += f" through {instruction}" if instruction else ""

    # An instruction that exists only with scales stands for its first scaled form.
    scaling = scales and scales.scaling(sparse=bool(found[0].sparsity))
    if scaling or any(u.scaling is None for u in found):
        offered = _listed([str(u.scaling) for u in found if u.scaling]) or "no block scales"
        others = [u.instruction for u in every if u.scaling == scaling and u not in found]
        if instruction and others:
            offered += f", and {others[0]} takes these"
        found = [u for u in found if u.scaling == scaling]
        if not found:
            raise InputError(f"{arch} does not take {scaling} for {label}; it takes {offered}")

    acc = acc or format_pair(default_accumulator(*inputs))
    for candidate in found:
        if (candidate.c_format, candidate.d_format) == acc:
            return candidate
    offered = _listed([_pair_name((u.c_format, u.d_format)) for u in found])
    label += f" with {scaling}" if scaling else ""
    raise InputError(f"{arch} has no {_pair_name(acc)} accumulator for {label}; it has {offered}")


def _other_inputs(chip: Architecture, inputs: Pair) -> str:
    if inputs == (FP32, FP32) and any(u.a_format == TF32 for u in chip.units):
        return "its tensor cores read float32 arrays as 'tf32', and mxemu.gemm runs 'fp32' on its CUDA cores"
    if inputs == (TF32, TF32) and chip.name == "cdna4":
        return "hipBLASLt runs it as three bf16 products, and so does mxemu.gemm"
    if inputs[0].is_integer != inputs[1].is_integer:
        return "no instruction multiplies integers by floats"
    if chip.eight_bit != (E4M3, E5M2) and {E4M3, E5M2} & set(inputs):
        return f"its 8-bit formats are {chip.eight_bit[0]} ('fp8') and {chip.eight_bit[1]} ('bf8')"
    if inputs[0] != inputs[1] and any(u.a_format != u.b_format for u in chip.units):
        return f"it takes {_input_names(chip.units)}, and mixes only some formats of at most 8 bits"
    return f"it takes {_input_names(chip.units)}"


def _input_names(units: Sequence[Unit]) -> str:
    return _listed([u.a_format.name for u in units])


def _pair_name(pair: Pair) -> str:
    return pair[0].name if pair[0] == pair[1] else str(pair)


def _listed(names: list[str]) -> str:
    return ", ".join(dict.fromkeys(names))


def _confirm(
    given: Unit,
    fmt: FormatsLike | None,
    acc: FormatsLike | None,
    instruction: str | None,
    scaling: Scaling | None,
) -> Unit:
    """Check the other arguments against a given unit, and switch it to the scales asked for."""
    inputs, accumulators = (given.a_format, given.b_format), (given.c_format, given.d_format)
    chip = ARCHITECTURES.get(given.arch)
    eight_bit = (E4M3FNUZ, E5M2FNUZ) if given.a_format.specials is Specials.FNUZ else (E4M3, E5M2)
    if fmt is not None and format_pair(fmt, eight_bit) != inputs:
        raise InputError(f"fmt={fmt!r} contradicts the unit, {given}")
    if acc is not None and format_pair(acc) != accumulators:
        raise InputError(f"acc={acc!r} contradicts the unit, {given}")
    if instruction is not None and not _answers_to(given, instruction):
        raise InputError(f"instruction={instruction!r} contradicts the unit, {given}")
    if scaling in (None, given.scaling):
        return given
    if given.custom or chip is None:
        return dataclasses.replace(given, scaling=scaling)
    kind = (given.c_format, given.sparsity, given.rule, scaling)
    siblings = [u for u in chip.units_for(inputs) if (u.c_format, u.sparsity, u.rule, u.scaling) == kind]
    if siblings:
        return min(siblings, key=lambda sibling: sibling.shape != given.shape)
    raise InputError(f"{given} does not take {scaling}; name the GPU, or give scale= to mxemu.unit")
