"""`mxemu refine`."""

import os
import pkgutil
import sys
from collections.abc import Callable, Collection
from contextlib import redirect_stdout
from itertools import groupby
from pathlib import Path
from typing import Any

import click
import numpy as np

from mxemu.cli.names import format_names
from mxemu.cli.output import force_option, json_option, plain, print_json, print_table, progress_bar
from mxemu.cli.scheduler import scheduler_options
from mxemu.errors import InputError
from mxemu.probes.protocol import describe
from mxemu.probes.runner import Runner
from mxemu.refinement import Counterexample, Fit, refine
from mxemu.refinement.journal import REPORT_FILE, UNIT_FILE
from mxemu.refinement.result import AnyNan
from mxemu.results.captures.stored import Captures
from mxemu.units.lookup import unit
from mxemu.units.record import Unit
from mxemu.units.rules import FLUSH_SITES

_ORIGINS = {
    "hardware": "The answers are labelled as measured on hardware.",
    "model": "The answers are model output or unlabelled, and are no evidence about any hardware.",
    "unknown": "The answers came from a function, whose origin is unknown.",
}


@click.command("refine")
@click.argument("captures", nargs=-1, type=click.Path(path_type=Path))
@click.option("--runner", metavar="COMMAND", help="Ask this command, such as a kit's ./runner.")
@click.option("--callable", "function", metavar="MODULE:NAME", help="Ask this Python function of (a, b, c).")
@click.option("--emulate", metavar="GPU|FILE", help="Let an emulated unit stand in for the device.")
@click.option("--instruction", metavar="NAME", help="With --emulate: the GPU's instruction.")
@click.option("--fmt", metavar="FORMAT[,FORMAT]", help="The format of a and b. Captures state their own.")
@click.option("--acc", metavar="FORMAT[,FORMAT]", help="The format of c and d.  [default: fp32]")
@click.option("--k", type=int, metavar="K", help="Products per case: the instruction's K.  [default: 16]")
@click.option(
    "--cases", default=10_000_000, show_default=True, metavar="N", help="Fresh cases a model must pass."
)
@click.option("--seed", default=0, show_default=True, metavar="N", help="Chooses the cases.")
@click.option(
    "--timeout",
    default=60.0,
    show_default=True,
    metavar="SECONDS",
    help="How long a runner may take per batch.",
)
@click.option(
    "-o",
    "--output",
    "--workdir",
    "workdir",
    type=click.Path(path_type=Path),
    default="refined",
    show_default=True,
    metavar="FOLDER",
    help="Receives unit.json, report.json and the answers that let the same command resume.",
)
@scheduler_options
@force_option
@json_option
def command(
    captures: tuple[Path, ...],
    runner: str | None,
    function: str | None,
    emulate: str | None,
    instruction: str | None,
    fmt: str | None,
    acc: str | None,
    timeout: float,
    workdir: Path,
    as_json: bool,
    **options: Any,
) -> None:
    """Derive a bit-exact model from a device, or from results already captured.

    Give one source of answers: CAPTURES (files or folders that `mxemu verify` reads), --runner,
    --callable or --emulate. An interrupted run goes on when the same command is given again.

    The exit status is 0 for a fit, 1 if no model fits or the device is flaky, and 2 for bad usage or a
    runner that fails.
    """
    if sum(source is not None for source in (captures or None, runner, function, emulate)) != 1:
        raise click.UsageError("give one source of answers: CAPTURES, --runner, --callable or --emulate")
    if instruction is not None and emulate is None:
        raise click.UsageError("--instruction goes with --emulate")
    if fmt is None and (runner is not None or function is not None):
        raise click.UsageError("give --fmt, the format of the device's operands")
    formats, accumulator = format_names(fmt), format_names(acc)

    device: Any
    if runner is not None:
        device = Runner(runner, timeout=timeout)
    elif function is not None:
        device = _imported(function)
    elif emulate is not None:
        device = unit(emulate, formats, acc=accumulator, instruction=instruction)
    else:
        device = Captures(captures)
    with progress_bar("Refining") as advance:
        fit = refine(device, formats, acc=accumulator, workdir=workdir, progress=advance, **options)
    if as_json:
        print_json(fit.to_dict())
    else:
        _print_report(fit, workdir, captured=bool(captures))
    raise SystemExit(0 if fit.status == "fit" else 1)


def _imported(name: str) -> Callable[..., Any]:
    """The user's function. What it raises becomes one message, and what it prints stays out of the report."""
    sys.path.append(os.getcwd())

    def guarded(action: str, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            with redirect_stdout(sys.stderr):
                return function(*arguments)
        except Exception as error:
            raise InputError(plain(f"{action} {name} failed: {type(error).__name__}: {error}")) from error

    function = guarded("importing", pkgutil.resolve_name, name)
    if not callable(function):
        raise InputError(f"{name} is not a function; --callable takes MODULE:NAME")
    return lambda a, b, c: guarded("calling", function, a, b, c)


def _print_report(fit: Fit, workdir: Path, *, captured: bool) -> None:
    if fit.rounds:
        print_table(
            ("round", "source", "cases", "mismatches", "learned", "families that fit"),
            (
                (
                    number,
                    turn.source,
                    *(f"{count:,}" for count in turn[1:4]),
                    ", ".join(turn.families) or "none",
                )
                for number, turn in enumerate(fit.rounds, 1)
            ),
            right=("round", "cases", "mismatches", "learned"),
        )
        click.echo()
    if model := fit.unit or fit.nearest:
        _print_model(fit, model)
    for example in fit.counterexamples:
        click.echo(_example_text(example, fit) + "\n")

    counted = f"{fit.cases:,} {'captured results' if captured else 'fresh cases'}"
    verdict = {
        "fit": f"a model of {describe(fit.signature)} gives the bits of all {counted}.",
        "no_model": f"no rule was found; the nearest misses {fit.mismatches:,} of {fit.cases:,} cases.",
        "flaky": f"the same inputs got different answers, in {fit.mismatches:,} of {fit.cases:,} cases.",
    }[fit.status]
    if fit.status == "no_model" and fit.survivors:
        verdict = (
            "the device has several NaN words, and a rule has one. The nearest gives all its other bits."
        )
    click.echo(f"{fit.status}: {verdict}\n{_ORIGINS[fit.origin]}")
    written = [workdir / UNIT_FILE] * (fit.unit is not None) + [workdir / REPORT_FILE]
    click.echo(plain(f"Wrote {' and '.join(map(str, written))}."))


def _print_model(fit: Fit, model: Unit) -> None:
    values = {"family": model.rule.family, **model.rule.parameters()}
    undetermined = fit.undetermined
    rows = [
        (
            name,
            _value_text(name, values[name]) if name in values else "-",
            _range_text(name, undetermined[name]) if name in undetermined else "",
        )
        for name in {**values, **undetermined}
    ]
    if fit.unit:
        print_table(("parameter", "value", "undetermined within"), rows)
    else:
        print_table(("parameter", "nearest rule"), (row[:2] for row in rows))
    click.echo()


def _value_text(name: str, value: Any) -> str:
    if name == "flush":
        return ", ".join(value) or "none"
    return hex(value) if name == "nan" else str(value)


def _range_text(name: str, values: Collection[Any]) -> str:
    if isinstance(values, AnyNan):
        return "any NaN"
    if name == "flush":
        either = [site for site in FLUSH_SITES if len({site in sites for sites in values}) > 1]
        return f"with or without {', '.join(either)}"
    numbers = sorted(value for value in values if type(value) is int)
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda x: x[1] - x[0])]
    spans = [f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return ", ".join([*spans, *(str(value) for value in values if type(value) is not int)])


def _example_text(example: Counterexample, fit: Fit) -> str:
    words = example.to_dict(fit.signature)
    lines = [
        f"  a[{k}] * b[{k}] = {_number(example.a[k])} * {_number(example.b[k])}  ({a} * {b})"
        for k, (a, b) in enumerate(zip(words["a"], words["b"], strict=True))
        if int(a, 16) or int(b, 16)
    ]
    lines.append(f"  c = {_number(example.c)}  ({words['c']})")
    lines += [
        f"  device: {_number(d)}  ({word})" for d, word in zip(example.answers, words["answers"], strict=True)
    ]
    if example.expected is not None:
        lines.append(f"  nearest rule: {_number(example.expected)}  ({words['expected']})")
    return "\n".join(["Counterexample (any other a and b are +0):", *lines])


def _number(value: Any) -> str:
    with np.errstate(invalid="ignore"):
        return repr(float(value))
