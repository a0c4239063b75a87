"""What the commands share for showing results: tables, JSON and progress."""

import json
import math
import shutil
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import click
from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from mxemu.errors import plain

json_option = click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
force_option = click.option("--force", is_flag=True, help="Overwrite existing files.")


def note(text: object) -> None:
    """A remark on standard error, which leaves the report and its JSON clean."""
    click.echo(plain(text), err=True)


def say(text: str, indent: str = "", *, in_pipe: int = 80, err: bool = False) -> None:
    """Paragraphs, wrapped to the terminal or else to `in_pipe`. Wrapped lines start with `indent`."""
    width = shutil.get_terminal_size((in_pipe, 24)).columns
    # A long path stays whole, so that it can be copied.
    wrap = textwrap.TextWrapper(width, "", indent, break_on_hyphens=False, break_long_words=False)
    click.echo("\n".join(map(wrap.fill, plain(text).split("\n"))), err=err)


def print_table(
    headers: Sequence[str], rows: Iterable[Sequence[object]], *, right: Sequence[str] = ()
) -> None:
    """A table whose cells are never read as markup. Columns named in `right` are right-aligned."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for header in headers:
        table.add_column(Text(plain(header)), justify="right" if header in right else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(plain(cell)) for cell in row))
    console = Console()
    # In a pipe or a log, a row stays on one line however long it is.
    (console if console.is_terminal else Console(width=1000)).print(table)


def print_json(report: object) -> None:
    """Strict JSON: Inf and NaN become the strings "inf", "-inf" and "nan"."""
    click.echo(json.dumps(_finite(report), indent=2, allow_nan=False))


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


@contextmanager
def progress_bar(description: str) -> Iterator[Callable[[float, float], None]]:
    """A bar on standard error, moved by calling the result with (done, total).

    Where that is not a terminal, a run that lasts prints a line every ten seconds instead.
    """
    console = Console(stderr=True)
    label = TextColumn("{task.description}", markup=False)
    columns = label, BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    bar = Progress(*columns, console=console, transient=True)
    with bar if console.is_terminal else nullcontext():
        task = bar.add_task(plain(description), total=None)
        reported = bar.get_time()

        def advance(done: float, total: float) -> None:
            nonlocal reported
            bar.update(task, completed=done, total=total)
            if not console.is_terminal and total and bar.get_time() - reported >= 10:
                reported = bar.get_time()
                click.echo(f"{plain(description)}: {done / total:.0%}", err=True)

        yield advance
