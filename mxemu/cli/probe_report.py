"""What `mxemu probe` shows of a device's answers."""

from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Executor
from pathlib import Path

import click

from mxemu.cli.output import plain, print_json, print_table, progress_bar
from mxemu.errors import InputError
from mxemu.files import refuse_overwrite
from mxemu.probes.protocol import describe
from mxemu.results.captures import compact
from mxemu.results.captures.check import model_for
from mxemu.results.captures.record import Capture
from mxemu.results.captures.report import Report, report, stem
from mxemu.units.record import Unit

_EXAMPLES_SHOWN = 3


def report_on(
    captures: Sequence[Capture],
    arch: str | Unit | None,
    instruction: str | None,
    folder: Path | None,
    *,
    executor: Executor,
    force: bool,
    as_json: bool,
) -> bool:
    """Print each capture's report, write its compact form, and return whether the models agree."""
    models = [model_for(capture, arch, instruction) for capture in captures]
    targets = [None] * len(captures) if folder is None else _compact_paths(captures, folder, force)
    reports, entries = [], []
    for capture, model, target in zip(captures, models, targets, strict=True):
        with progress_bar(f"Checking {stem(capture)}") as advance:
            found = report(capture, model, executor=executor, progress=advance)
        if target:
            compact.write_compact(target, capture, model, found.tally)
        if not as_json:
            _print_report(found, target)
        reports.append(found)
        entries.append({**found.to_dict(), "compact": target and str(target)})
    if as_json:
        print_json({"captures": entries})
    elif len(reports) > 1:
        rows = [(stem(each.capture), f"{each.capture.count:,}", _mismatches(each)) for each in reports]
        print_table(("capture", "cases", "mismatches"), rows, right=("cases", "mismatches"))
    return not any(each.mismatches for each in reports)


def _compact_paths(captures: Sequence[Capture], folder: Path, force: bool) -> list[Path]:
    paths = [folder / (stem(capture) + compact.SUFFIX) for capture in captures]
    for path, count in Counter(paths).items():
        if count > 1:
            raise InputError(f"{count} captures would become {path}; read them one at a time")
        refuse_overwrite(path, force=force)
    return paths


def _mismatches(found: Report) -> str:
    return (
        "no model"
        if found.model is None
        else f"{'' if found.tally.exact else 'at least '}{found.mismatches:,}"
    )


def _print_report(found: Report, written: Path | None) -> None:
    capture, said = found.capture, found.capture.labels
    click.echo(plain(f"{capture.path}: {describe(capture.signature)}"))
    device = ", ".join(filter(None, said[1:])) or "an unnamed device"
    click.echo(plain(" ".join(device.split())))
    if said.origin != "hardware":
        click.echo("These answers are model output, and no evidence about any hardware.")
    if found.interrupted:
        click.echo("The capture was interrupted. Its whole chunks are read.")
    click.echo()
    _print_features(found)
    asked = f"{capture.vectors.size:,} vectors and {capture.suite_size:,} random cases"
    if found.model is None:
        click.echo(f"\n{asked}. No model is known for this device; `mxemu refine` derives one.")
    else:
        click.echo(plain(f"\n{asked} against {found.model}: {_mismatches(found)} mismatches."))
    for example in found.tally.examples[:_EXAMPLES_SHOWN]:
        click.echo(f"  {example['where']}: the device gave {example['device']}, the model {example['model']}")
    click.echo(plain(f"Wrote {written}.\n") if written else "")


def _print_features(found: Report) -> None:
    rows = {name: row for name, row in found.features.items() if row.text != "no vector"}
    expected = {name: row.text for name, row in found.model_features.items() if row != found.features[name]}
    if expected:
        cells = [(row.title, row.text, expected.get(name, "")) for name, row in rows.items()]
        print_table(("feature", "device", "model, where it differs"), cells)
    else:
        print_table(("feature", "device"), [(row.title, row.text) for row in rows.values()])
