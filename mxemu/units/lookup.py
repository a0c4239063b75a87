"""From the names a user gives, or a unit file, to a unit."""

import dataclasses
import os
import re
from collections.abc import Sequence
from functools import lru_cache

from mxemu.errors import InputError, InputTypeError
from mxemu.formats import (
    E4M3,
    E4M3FNUZ,
    E5M2,
    E5M2FNUZ,
    FP32,
    FP64,
    TF32,
    UE4M3,
    UE8M0,
    Format,
    Specials,
    format_named,
)
from mxemu.units.architectures import ARCHITECTURES, Architecture, architecture_named
from mxemu.units.loading import load_unit
from mxemu.units.record import Scaling, Unit

ArchLike = str | Unit | os.PathLike[str]
Pair = tuple[Format, Format]


def unit(
    arch: ArchLike,
    fmt: object = None,
    *,
    acc: object = None,
    instruction: str | None = None,
    scale: object = None,
    scale_block: int | None = None,
) -> Unit:
    """The unit that a chip uses for these formats: by default, the one its vendor's libraries use.

    `arch` is an architecture, target or product, a `Unit`, or the path of a unit file. `fmt` is a
    format or an (a, b) pair; `acc` a format or a (c, d) pair. `scale` ("ue8m0" or "ue4m3") and
    `scale_block` (16 or 32) choose a block-scaled form.
    """
    if instruction is not None and not isinstance(instruction, str):
        raise InputTypeError(f"instruction is a name such as 'mma.sync', not {instruction!r}")
    scaling = _scaling(scale, scale_block)
    if isinstance(arch, os.PathLike) or (isinstance(arch, str) and names_a_file(arch)):
        arch = load_unit(arch)
    if isinstance(arch, Unit):
        return _confirm(arch, fmt, acc, instruction, scaling)
    if not isinstance(arch, str):
        raise InputTypeError(f"arch is a GPU's name such as 'h100', a unit or a unit file, not {arch!r}")
    chip = architecture_named(arch)
    if fmt is None:
        raise InputError(f"give a format; {chip.name} takes {_input_names(chip.units)}")
    inputs = format_pair(fmt, chip.eight_bit)
    return _choose(chip.name, inputs, None if acc is None else format_pair(acc), instruction, scaling)


def format_pair(names: object, eight_bit: Pair | None = None) -> Pair:
    """Two formats from one name or a pair of names."""
    if not isinstance(names, tuple | list):
        return (format_named(names, eight_bit),) * 2
    if len(names) != 2:
        raise InputError(f"give one format or a pair, not {len(names)}: {names!r}")
    return format_named(names[0], eight_bit), format_named(names[1], eight_bit)


def chip_or_unit(arch: ArchLike) -> Architecture | Unit:
    """The architecture that a name stands for, or the one unit that was given or is in a file."""
    return architecture_named(arch) if isinstance(arch, str) and not names_a_file(arch) else unit(arch)


def names_a_file(name: str) -> bool:
    try:
        architecture_named(name)
    except InputError:
        return name.lower().endswith(".json") or os.path.isfile(name)
    return False


def _scaling(scale: object, block: int | None) -> Scaling | None:
    if scale is None and block is None:
        return None
    fmt = UE8M0 if scale is None else format_named(scale)
    fmt = UE4M3 if fmt == E4M3 else fmt
    if fmt not in (UE8M0, UE4M3) or block not in (None, 16, 32):
        raise InputError(f"scales are ue8m0 or ue4m3, per 16 or 32 k, not {fmt} per {block}")
    return Scaling(fmt, int(block or (32 if fmt == UE8M0 else 16)))


def _answers_to(candidate: Unit, instruction: str) -> bool:
    """Whether a name is the unit's instruction, its family, or its family with a fitting shape."""
    name = instruction.strip().lower()
    if name == candidate.instruction.lower():
        return True
    if candidate.instruction.startswith("v_mfma"):
        return name in ("mfma", "v_mfma")
    family = re.sub(r"\.(m\d+n\d+)?k\d+$", "", candidate.instruction)
    m, n, k = candidate.shape
    tile = {"wgmma": r"m64n\d+", "tcgen05.mma": r"m\d+n\d+"}.get(family, f"m{m}n{n}")
    return re.fullmatch(rf"{re.escape(family)}(\.({tile})?k{k})?", name) is not None


@lru_cache(maxsize=1024)
def _choose(
    arch: str, inputs: Pair, acc: Pair | None, instruction: str | None, scaling: Scaling | None
) -> Unit:
    chip = ARCHITECTURES[arch]
    label = f"{inputs[0]}" if inputs[0] == inputs[1] else f"{inputs[0]} by {inputs[1]}"
    found = [u for u in chip.units if (u.a_format, u.b_format) == inputs]
    if not found:
        raise InputError(f"{arch} has no instruction for {label}; {_other_inputs(chip, inputs)}")

    if instruction is not None:
        offered = _listed([u.instruction for u in found])
        found = [u for u in found if _answers_to(u, instruction)]
        if not found:
            raise InputError(f"{arch} has no instruction {instruction!r} for {label}; it has {offered}")
        label += f" through {instruction}"

    # An instruction that exists only with scales stands for its first scaled form.
    if scaling or any(u.scaling is None for u in found):
        offered = _listed([str(u.scaling) for u in found if u.scaling]) or "no block scales"
        found = [u for u in found if u.scaling == scaling]
        if not found:
            raise InputError(f"{arch} does not take {scaling} for {label}; it takes {offered}")

    acc = acc or (FP64 if inputs[0] == FP64 else FP32,) * 2
    for candidate in found:
        if (candidate.c_format, candidate.d_format) == acc:
            return candidate
    offered = _listed([_pair_name((u.c_format, u.d_format)) for u in found])
    label += f" with {scaling}" if scaling else ""
    raise InputError(f"{arch} has no {_pair_name(acc)} accumulator for {label}; it has {offered}")


def _other_inputs(chip: Architecture, inputs: Pair) -> str:
    if inputs == (FP32, FP32) and any(u.a_format == TF32 for u in chip.units):
        return "its tensor cores read float32 arrays as 'tf32'"
    if chip.eight_bit != (E4M3, E5M2) and {E4M3, E5M2} & set(inputs):
        return f"its 8-bit formats are {chip.eight_bit[0]} ('fp8') and {chip.eight_bit[1]} ('bf8')"
    mixes = any(u.a_format != u.b_format for u in chip.units)
    return f"it takes {_input_names(chip.units)}" + ", and mixes only formats of at most 8 bits" * mixes


def _input_names(units: Sequence[Unit]) -> str:
    return _listed([u.a_format.name for u in units])


def _pair_name(pair: Pair) -> str:
    return pair[0].name if pair[0] == pair[1] else str(pair)


def _listed(names: list[str]) -> str:
    return ", ".join(dict.fromkeys(names))


def _confirm(given: Unit, fmt: object, acc: object, instruction: str | None, scaling: Scaling | None) -> Unit:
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
    for sibling in chip.units:
        same_formats = (sibling.a_format, sibling.b_format, sibling.c_format) == (*inputs, given.c_format)
        if same_formats and (sibling.scaling, sibling.rule) == (scaling, given.rule):
            return sibling
    raise InputError(f"{given} does not take {scaling}; name the GPU, or give scale= to mxemu.unit")
