"""`mxemu bench`."""

import re

import click

from mxemu.bench.run import TABLES, machine, measure
from mxemu.bench.timing import Measurement, Settings
from mxemu.cli.output import json_option, print_json, print_table, progress_bar


@click.command("bench")
@click.argument("tables", nargs=-1, type=click.Choice(list(TABLES)))
@click.option(
    "--size",
    type=click.IntRange(16, 4096),
    default=1024,
    show_default=True,
    help="The edge of the square products. The targets are for the default.",
)
@click.option(
    "--repeats",
    type=click.IntRange(1),
    default=3,
    show_default=True,
    help="The best of this many runs counts.",
)
@json_option
def command(tables: tuple[str, ...], size: int, repeats: int, as_json: bool) -> None:
    """Time the emulator against float32 BLAS, on one thread each.

    Name some tables, or none for all: that takes a few minutes, and wants an idle machine. A missed
    target is marked and is no failure. The exit status is 1 only if an installed peer (mmasim, mmaemu)
    gives other bits.
    """
    settings, setup = Settings(size, repeats), machine()
    names = list(dict.fromkeys(tables or TABLES))
    if not as_json:
        click.echo(", ".join(f"{name}: {value}" for name, value in setup.items()))
    found = {}
    for index, name in enumerate(names):
        with progress_bar(f"Measuring {name}") as advance:
            advance(index, len(names))
            found[name] = measure(name, settings)
        if not as_json:
            shared = found[name][0].measure if len({row.measure for row in found[name]}) == 1 else ""
            click.echo()
            print_table(
                (name, "unit", shared or "measured", "target"), (_row(row, shared) for row in found[name])
            )
    if as_json:
        entries = {name: [row._asdict() for row in rows] for name, rows in found.items()}
        print_json({"machine": setup, **settings._asdict(), "tables": entries})
    if any(row.at_most == 0 and row.value for row in found.get("ladder", ())):
        raise SystemExit(1)


def _row(row: Measurement, shared_measure: str) -> tuple[str, ...]:
    value = f"{row.value:.3g}" if row.value < 100 else f"{row.value:,.0f}"
    target = f">= {row.at_least:g}" if row.at_least else "" if row.at_most is None else f"<= {row.at_most:g}"
    # The chip and the operands are enough here; --json has each unit in full.
    unit = re.sub(r"^(\S+) \S+ \((.*?) ->.*", r"\1 \2", row.unit)
    measured = value if shared_measure else f"{value} {row.measure}"
    return row.work, unit, measured, target + " missed" * row.misses_target
