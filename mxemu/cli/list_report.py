"""What `mxemu list` prints. Every table fits 80 columns."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

import click

from mxemu.cli.output import print_table, say
from mxemu.errors import plain
from mxemu.model.units.architectures import Architecture, instruction_of
from mxemu.model.units.evidence import KINDS, Counts, counts_of
from mxemu.model.units.unit import Unit

Key = TypeVar("Key", bound=Hashable)

_COUNTED = ("raw", "stated", "paper")
_LEGEND = KINDS | {"guess": "assumed to follow a related instruction; nobody has measured it"}


def print_chips(chips: Sequence[Architecture]) -> None:
    rows = []
    for chip in chips:
        counts = counts_of(chip.units)
        figures = (f"{getattr(counts, kind):,}" for kind in _COUNTED)
        rows.append([chip.name, chip.targets[0] if chip.is_gpu else "", chip.products[0], *figures])
    print_table(("architecture", "target", "for example", *_COUNTED), rows, right=_COUNTED)
    click.echo()
    for vendor in dict.fromkeys(chip.vendor for chip in chips if chip.is_gpu):
        say(f"{vendor}: {counts_of(u for chip in chips if chip.vendor == vendor for u in chip.units)}.")
    _print_legend(_COUNTED)
    say("For one GPU: mxemu list mi300x. For one format: mxemu list --fmt e4m3.")


def print_summary(chip: Architecture) -> None:
    """A line for each family of instructions and kind of input."""
    targets = f" ({', '.join(chip.targets)})" if chip.is_gpu else ""
    say(f"{chip.name}{targets}: {', '.join(chip.products)}", "  ")
    say(f"Units: {len(chip.units)}. Results: {counts_of(chip.units)}.")
    click.echo()
    rows = []
    for family, members in _grouped(chip.units, _family).items():
        for number, (_, units) in enumerate(_grouped(members, _kind_of_input).items()):
            rules = _joined(u.rule.family for u in units)
            sums = _joined(u.d_format.name for u in units)
            rows.append(["" if number else family, _inputs(units), sums, rules, _evidence(units)])
    print_table(("instructions", "inputs", "sums", "rule", "evidence"), rows, right=("evidence",))
    click.echo()
    if any("scaled" in row[1] or "-bit" in row[1] for row in rows):
        say("8-bit: fp8 and bf8; 4- to 8-bit: also e3m2, e2m3 and e2m1; in any pair")
    _print_legend(row[-1].split()[-1] for row in rows)
    say(f"For each unit, and the open questions: mxemu list {chip.name} --fmt FORMAT, or --units.")


def print_defaults(units: Sequence[Unit]) -> None:
    """Each architecture's first unit among these."""
    firsts = [own[0] for own in _grouped(units, lambda u: u.arch).values()]
    rows = [(u.arch, u.instruction, _rule(u), _evidence([u]).split()[-1]) for u in firsts]
    print_table(("architecture", "default instruction", "rule", "evidence"), rows)
    click.echo()
    say("L: the products in a step; F: the alignment bits")
    _print_legend(row[-1] for row in rows)
    say("For the other instructions, name a GPU or add --units.")


def print_units(units: Sequence[Unit]) -> None:
    """Every unit under its inputs, with its relatives' results and its open questions."""
    questions: dict[str, int] = {}
    rows = {u: (u.instruction, _sums(u), _rule(u), _evidence([u])) for u in units}
    for heading, members in _grouped(units, _heading).items():
        say(heading)
        widths = [max(len(rows[u][column]) for u in members) for column in range(3)]
        for u in members:
            click.echo(plain("  " + "  ".join(map(str.ljust, rows[u], (*widths, 0)))))
            evidence = u.evidence
            numbers = sorted(
                questions.setdefault(text, len(questions) + 1) for text in evidence.open_questions
            )
            notes = {
                "other instructions": evidence.other_instructions,
                "other formats": evidence.other_formats,
                "open": " ".join(map(str, numbers)),
            }
            if any(notes.values()):
                say("      " + "; ".join(f"{name}: {note}" for name, note in notes.items() if note), " " * 6)
        click.echo()
    say("L: the products in a step; F: the alignment bits")
    _print_legend(row[-1].split()[-1] for row in rows.values())
    say("other instructions, other formats: results for the same architecture and rule", "  ")
    if questions:
        click.echo("\nOpen questions:")
    for text, number in questions.items():
        say(f"{number:3}. {text}", " " * 5)


def _grouped(units: Iterable[Unit], key: Callable[[Unit], Key]) -> dict[Key, list[Unit]]:
    groups: dict[Key, list[Unit]] = {}
    for u in units:
        groups.setdefault(key(u), []).append(u)
    return groups


def _joined(names: Iterable[str]) -> str:
    return " ".join(dict.fromkeys(names))


def _family(chosen: Unit) -> str:
    row = instruction_of(chosen)
    return row.family if row else chosen.instruction


def _kind_of_input(chosen: Unit) -> tuple[object, ...]:
    if chosen.arch == "ieee":
        return chosen.a_format.is_integer, bool(chosen.scaling)
    return chosen.rule.family, chosen.a_format.bits > 8, bool(chosen.scaling)


def _inputs(units: Sequence[Unit]) -> str:
    formats = dict.fromkeys(u.a_format for u in units)
    if units[0].a_format.is_integer:
        signs = "" if all(fmt.signed for fmt in formats) else "(u)"
        return _joined(f"{signs}int{fmt.bits}" for fmt in formats)
    widths = sorted({fmt.bits for fmt in formats})
    if len(formats) == 1 or widths[0] > 8:
        names = _joined(fmt.name for fmt in formats)
    elif widths[-1] > 8:
        names = "any float"
    else:
        names = "8-bit" if widths[0] == 8 else f"{widths[0]}- to 8-bit"
    return f"scaled {names}" if units[0].scaling else names


def _heading(chosen: Unit) -> str:
    inputs = " x ".join(dict.fromkeys((chosen.a_format.name, chosen.b_format.name)))
    return ", ".join(map(str, filter(None, (f"{chosen.arch}: {inputs}", chosen.scaling, chosen.sparsity))))


def _sums(chosen: Unit) -> str:
    return " to ".join(dict.fromkeys((chosen.c_format.name, chosen.d_format.name)))


def _rule(chosen: Unit) -> str:
    width = chosen.rule.parameters().get("align_bits")
    return f"{chosen.rule.family} L={chosen.step}" + (f" F={width}" if width else "")


def _evidence(units: Sequence[Unit]) -> str:
    """The best kind that these units have, with its count."""
    counts: Counts = counts_of(u for u in units if u.evidence)
    if counts:
        return f"{getattr(counts, counts.best_kind):,} {counts.best_kind}"
    return "guess" if units[0].evidence.is_guess else units[0].evidence.kind or "none: custom"


def _print_legend(shown: Iterable[str]) -> None:
    kinds = set(shown)
    for kind in filter(kinds.__contains__, _LEGEND):
        say(f"{kind}: {_LEGEND[kind]}", "  ")
