"""`mxemu bench`."""

import click

from mxemu.bench.ladder import PEER_CHECK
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
    target is marked and is no failure. The exit status is 1 only if mmasim is installed and gives other bits.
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
            click.echo()
            print_table(
                (name, "unit", "measured", "", "target", ""), map(_row, found[name]), right=["measured"]
            )
    if as_json:
        entries = {name: [row._asdict() for row in rows] for name, rows in found.items()}
        print_json({"machine": setup, **settings._asdict(), "tables": entries})
    if any(row.work == PEER_CHECK and row.value for row in found.get("ladder", ())):
        raise SystemExit(1)


def _row(row: Measurement) -> tuple[str, ...]:
    value = f"{row.value:.3g}" if row.value < 100 else f"{row.value:,.0f}"
    target = f">= {row.at_least:g}" if row.at_least else "" if row.at_most is None else f"<= {row.at_most:g}"
    return row.work, row.unit, value, row.measure, target, "missed" if row.misses_target else ""
