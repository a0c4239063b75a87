"""Which instructions have a kit, what they are called there, and how their operands are stored."""

import re
from collections.abc import Sequence

from mxemu.errors import InputError
from mxemu.formats import E2M1, FP16, Format
from mxemu.probes.cases import Signature
from mxemu.probes.suites import codes_of
from mxemu.units.architectures import ARCHITECTURES, all_units
from mxemu.units.record import Unit

_LANES = {"MFMA": 64, "WGMMA": 128}


class NoKitError(InputError):
    """No kit runs a unit's instruction."""


def safe_name(text: str) -> str:
    """Text that means nothing special to C, make, a shell or a file system. All names go through this."""
    if not re.fullmatch(r"[a-z0-9][a-z0-9_.-]{0,99}", text):
        raise InputError(f"{text!r} cannot name anything in a kit: use lower-case letters, digits and _.-")
    return text


def _formats_name(signature: Signature) -> str:
    a, b, _, c, d, scaling = signature
    parts = [a.name if a == b else f"{a}_{b}", d.name if c == d else f"{c}_{d}"]
    return "-".join(parts + ([f"{scaling.format}_{scaling.block}"] if scaling else []))


def signature_name(signature: Signature) -> str:
    return safe_name(f"k{signature.k}-{_formats_name(signature)}")


def unit_name(unit: Unit) -> str:
    """Unique within an architecture. An AMD mnemonic holds its formats already."""
    suffix = "" if layout(unit) == "MFMA" else f"-{_formats_name(Signature.of(unit))}"
    return safe_name(unit.instruction + suffix)


def has_kit(unit: Unit) -> bool:
    return not unit.instruction.startswith("tcgen05")


def kit_units(arch: str) -> list[Unit]:
    return [unit for unit in ARCHITECTURES[arch].units if has_kit(unit)]


def kit_unit(unit: Unit) -> Unit:
    """The catalogue's unit whose kit runs this one's instruction. A changed rule makes no difference."""
    signature = Signature.of(unit)
    alike = [other for other in all_units() if Signature.of(other) == signature and has_kit(other)]
    for other in alike:
        if (other.arch, other.instruction) == (unit.arch, unit.instruction):
            return other
    advice = ""
    if nearby := [other.instruction for other in alike if other.arch == unit.arch]:
        advice = f"; --instruction {nearby[0]} has one"
    elif alike:
        advice = f"; --arch {alike[-1].arch} --instruction {alike[-1].instruction} has one for these formats"
    raise NoKitError(f"there is no kit for {str(unit)!r}{advice}")


def layout(unit: Unit) -> str:
    """Its name in layout.h."""
    if unit.instruction.startswith("v_mfma"):
        return "MFMA"
    if unit.instruction == "mma.sync.m8n8k4" and unit.a_format == FP16:
        return "MMA_QUAD_PAIRS"
    return unit.instruction.partition(".")[0].upper()


def lanes(unit: Unit) -> int:
    return _LANES.get(layout(unit), 32)


def slot_bits(unit: Unit, fmt: Format) -> int:
    """Only the K = 64 form packs two e2m1 values into a byte."""
    return 4 if fmt == E2M1 and unit.shape.k == 64 else 8 * fmt.dtype.itemsize


def bits_per_lane(unit: Unit, matrix: str) -> int:
    """How much of a, b, c or d each lane holds."""
    m, n, k = unit.shape
    elements = {"a": m * k, "b": n * k}.get(matrix, m * n) * unit.blocks
    return elements * slot_bits(unit, getattr(unit, f"{matrix}_format")) // lanes(unit)


def instructions_header(units: Sequence[Unit]) -> str:
    rows = "".join(map(_row, units))
    return (
        "// The units of this kit, written by `mxemu probe`.\n"
        '#pragma once\n\n#include "layout.h"\n\n'
        f"const Instruction INSTRUCTIONS[] = {{\n{rows}}};\n"
    )


def _row(unit: Unit) -> str:
    scale, block = unit.scaling or (None, 0)
    sizes = ", ".join(str(int(size)) for size in (lanes(unit), unit.blocks, *unit.shape, block))
    formats = unit.a_format, unit.b_format, unit.c_format, scale, scale, unit.d_format
    operands = ",\n      ".join(_operand(unit, fmt) for fmt in formats)
    names = f'"{unit_name(unit)}", "{safe_name(unit.instruction)}"'
    return f"    {{{names}, {layout(unit)}, {sizes},\n     {{{operands}}}}},\n"


def _operand(unit: Unit, fmt: Format | None) -> str:
    if fmt is None:
        return '{"", 0, 0, {}}'
    codes, bits = codes_of(fmt), slot_bits(unit, fmt)
    fields = [*map(str, codes[:6]), *(f"{word % (1 << 64):#x}u" for word in codes[6:])]
    shift = 2 if fmt == E2M1 and bits == 8 else 0
    return f'{{"{safe_name(fmt.name)}", {bits}, {shift}, {{{", ".join(fields)}}}}}'
