"""`mxemu list`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import click

from mxemu.cli.names import arch_or_unit, format_names
from mxemu.cli.output import json_option, plain, print_json, print_table
from mxemu.errors import InputError
from mxemu.units.architectures import ARCHITECTURES, Architecture, architecture_named
from mxemu.units.evidence import KINDS, Counts, counts_of
from mxemu.units.lookup import format_pair, unit
from mxemu.units.record import Unit


@click.command("list")
@click.argument("gpu", required=False)
@click.option("--arch", metavar="GPU|FILE", help="The same as the argument.")
@click.option("--fmt", metavar="FORMAT[,FORMAT]", help="Only the units for these formats of a and b.")
@click.option("--units", "every_unit", is_flag=True, help="List the units of every architecture.")
@json_option
def command(gpu: str | None, arch: str | None, fmt: str | None, every_unit: bool, as_json: bool) -> None:
    """Show the architectures and their evidence; with a GPU or a unit file, its units.

    A unit is one instruction with its formats. Its evidence counts the public results for exactly that
    unit, all of which mxemu reproduces. Results for the same rule by another route are shown apart.
    """
    if gpu and arch:
        raise click.UsageError("name the GPU once, as the argument or with --arch")
    name = gpu if arch is None else arch
    chosen = None if name is None else arch_or_unit(name)
    if isinstance(chosen, Unit):
        chips, units = [], [unit(chosen, format_names(fmt))]
    else:
        chips = [architecture_named(chosen)] if chosen else list(ARCHITECTURES.values())
        units = _units(chips, fmt)
    if as_json:
        print_json({"architectures": list(map(_chip_entry, chips)), "units": list(map(_unit_entry, units))})
    elif chosen or fmt or every_unit:
        _print_units(units)
    else:
        _print_chips(chips)


def _units(chips: Sequence[Architecture], fmt: str | None) -> list[Unit]:
    units = [
        u
        for chip in chips
        for u in chip.units
        if fmt is None or (u.a_format, u.b_format) == format_pair(format_names(fmt), chip.eight_bit)
    ]
    if not units and len(chips) == 1:
        unit(chips[0].name, format_names(fmt))  # raises the error that says what this chip takes
    if not units:
        raise InputError(f"no GPU has an instruction for {fmt}")
    return units


def _chip_entry(chip: Architecture) -> dict[str, Any]:
    counts = counts_of(chip.units)
    return {
        "name": chip.name,
        "vendor": chip.vendor,
        "targets": chip.targets,
        "products": chip.products,
        "formats": list(dict.fromkeys(u.a_format.name for u in chip.units)),
        "units": len(chip.units),
        "evidence": {"kind": counts.best_kind, **dataclasses.asdict(counts)},
    }


def _unit_entry(chosen: Unit) -> dict[str, Any]:
    return chosen.to_dict() | {"evidence": dataclasses.asdict(chosen.evidence) if chosen.evidence else None}


def _print_chips(chips: Sequence[Architecture]) -> None:
    rows = []
    for chip in chips:
        entry = _chip_entry(chip)
        counts = [f"{entry['evidence'][kind]:,}" for kind in ("raw", "stated", "paper")]
        rows.append(
            [chip.name, chip.targets[0], ", ".join(chip.products[:3]), " ".join(entry["formats"]), *counts]
        )
    headers = ("architecture", "target", "products", "inputs", "raw", "stated", "paper")
    print_table(headers, rows, right=headers[-3:])
    click.echo()
    for vendor in dict.fromkeys(chip.vendor for chip in chips):
        click.echo(
            f"{vendor}: {counts_of(u for chip in chips if chip.vendor == vendor for u in chip.units)}."
        )
    _print_legend(["raw", "stated", "paper"])
    click.echo("For the units and open questions of one GPU, run for example: mxemu list mi300x")


def _print_units(units: Sequence[Unit]) -> None:
    questions: dict[str, int] = {}
    rows = []
    for u in units:
        evidence = u.evidence
        numbers = sorted(questions.setdefault(text, len(questions) + 1) for text in evidence.open_questions)
        formats = u.formats_label + (f", {u.scaling}" if u.scaling else "")
        own = Counts.__str__(evidence) if evidence.total else evidence.kind or "none: custom"
        others = [str(counts or "") for counts in (evidence.other_instructions, evidence.other_formats)]
        rows.append([u.arch, u.instruction, formats, _rule(u), own, *others, " ".join(map(str, numbers))])
    headers = ("architecture", "instruction", "formats", "rule", "evidence")
    print_table((*headers, "other instructions", "other formats", "open"), rows)
    click.echo()
    _print_legend(list(KINDS))
    click.echo("other instructions, other formats: results for the same architecture and rule")
    click.echo("L: the step; F: the alignment bits")
    if questions:
        click.echo(
            plain("\n".join(["\nOpen questions:", *(f"{n:3}. {text}" for text, n in questions.items())]))
        )


def _rule(chosen: Unit) -> str:
    width = getattr(chosen.rule, "align_bits", None)
    return f"{chosen.rule.family} L={chosen.rule.step}" + (f" F={width}" if width else "")


def _print_legend(kinds: Sequence[str]) -> None:
    for kind in kinds:
        click.echo(f"{kind}: {KINDS[kind]}")
