"""Which units a study runs on: every given architecture with every given format that it has."""

from collections.abc import Sequence
from typing import NamedTuple

from mxemu.errors import InputError
from mxemu.formats import format_named
from mxemu.ops.quantize import SCHEMES, scheme_name
from mxemu.units.lookup import chip_or_unit, unit
from mxemu.units.record import Unit

BASELINE = "IEEE fp32"


class Target(NamedTuple):
    arch: str
    """An architecture's name, or the path of a unit file as the user gave it."""
    fmt: str
    """The name under which architectures are compared: fp8 covers both e4m3 and e4m3fnuz."""
    unit: Unit


def baseline(fmt: str = "fp32") -> Target:
    """One IEEE fp32 fused multiply-add per k, which is what AMD's fp32 instruction computes."""
    return Target(BASELINE, fmt, unit("cdna1", "fp32"))


def choose_targets(
    archs: Sequence[str],
    fmts: Sequence[str],
    instruction: str | None,
    default_archs: Sequence[str],
    default_fmts: Sequence[str],
    *,
    schemes: bool = False,
) -> tuple[list[Target], list[str]]:
    """The targets, and why any GPU or pair that the user named is left out. Each format must find some GPU.

    With `schemes`, a format may also be one with block scales, such as mxfp4.
    """
    chips = dict(map(_labelled, archs or default_archs))
    asked = list(dict.fromkeys(map(format_label, fmts)))
    own = [_own_format(chip) for chip in chips.values() if isinstance(chip, Unit)]
    targets, missing = [], {}
    for fmt in asked or dict.fromkeys(own or default_fmts):
        for name, chip in chips.items():
            try:
                targets.append(Target(name, fmt, _unit_for(chip, fmt, instruction, schemes)))
            except InputError as error:
                missing[name, fmt] = str(error)

    used_fmts = {target.fmt for target in targets}
    for (_, fmt), reason in missing.items():
        if not targets or (asked and fmt not in used_fmts):
            raise InputError(reason)
    used_archs = {target.arch for target in targets}
    named = [why for (name, _), why in missing.items() if archs and (asked or name not in used_archs)]
    return targets, named


def _labelled(name: str) -> tuple[str, str | Unit]:
    found = chip_or_unit(name)
    return (name, found) if isinstance(found, Unit) else (found.name, found.name)


def format_label(name: str) -> str:
    spelling = name.strip().lower()
    return spelling if spelling in ("fp8", "bf8") else scheme_name(name) or format_named(name).name


def _own_format(given: Unit) -> str:
    name = given.a_format.name
    return {"e4m3": "fp8", "e5m2": "bf8"}.get(name.removesuffix("fnuz"), name)


def _unit_for(chip: str | Unit, fmt: str, instruction: str | None, schemes: bool) -> Unit:
    if scheme := SCHEMES.get(fmt):
        if not schemes:
            raise InputError(f"{fmt} has block scales, which only the llm study uses")
        try:
            return scheme.unit_of(chip, instruction)
        except InputError as error:
            raise InputError(f"no {fmt}: {error}") from error
    chosen = unit(chip, fmt, instruction=instruction)
    if chosen.scaling:
        raise InputError(f"the studies use no block scales, which {chosen} needs")
    return chosen
