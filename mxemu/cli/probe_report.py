"""What `mxemu probe` shows of a device's answers."""

from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

import click

from mxemu.cli.output import print_table, progress_bar, say
from mxemu.errors import InputError, plain
from mxemu.hardware.answers.captures import compact
from mxemu.hardware.answers.captures.capture import Capture
from mxemu.hardware.answers.captures.report import Report, model_for, report
from mxemu.hardware.protocol import RunnerLabels, describe
from mxemu.io.files import refuse_overwrite
from mxemu.model.units.unit import Unit

MODEL_OUTPUT = "These answers are model output, and no evidence about any hardware."

_EXAMPLES_SHOWN = 3
_UNREAD = ("no vector", "n/a", "needs a model")


def report_on(
    captures: Sequence[Capture],
    arch: str | Unit | None,
    instruction: str | None,
    folder: Path | None,
    *,
    executor: Executor,
    force: bool,
    details: bool,
    as_json: bool,
) -> list[dict[str, Any]]:
    """Write each capture's compact form, print the reports unless JSON is wanted, and return them."""
    models = [model_for(capture, arch, instruction) for capture in captures]
    targets = [None] * len(captures) if folder is None else _compact_paths(captures, folder, force)
    reports = []
    for capture, model, target in zip(captures, models, targets, strict=True):
        with progress_bar(f"Checking {capture.stem}") as advance:
            reports.append(report(capture, model, executor=executor, progress=advance))
        if target:
            compact.write_compact(target, capture, model, reports[-1].tally)
    if not as_json:
        if len(reports) > 1:
            _print_summary(reports)
        if details or len(reports) == 1:
            for found in reports:
                _print_report(found)
        if folder and reports:
            written = targets[0] if len(reports) == 1 else f"{len(reports)} files to {folder}"
            click.echo(plain(f"Wrote {written}."))
    return [
        {**found.to_dict(), "compact": target and str(target)}
        for found, target in zip(reports, targets, strict=True)
    ]


def _compact_paths(captures: Sequence[Capture], folder: Path, force: bool) -> list[Path]:
    paths = [folder / (capture.stem + compact.SUFFIX) for capture in captures]
    for path, count in Counter(paths).items():
        if count > 1:
            raise InputError(f"{count} captures would become {path}; read them one at a time")
        refuse_overwrite(path, force=force)
    return paths


def mismatch_count(found: Report) -> str:
    if found.model is None:
        return "no model"
    return f"at least {found.mismatches:,}" if found.tally.at_least else f"{found.mismatches:,}"


def device_line(labels: RunnerLabels) -> str:
    return " ".join(", ".join(filter(None, labels[1:])).split()) or "an unnamed device"


def print_prose(text: str) -> None:
    """In a pipe or a log, a paragraph stays on one line."""
    say(text, in_pipe=1000)


def _remarks(found: Report) -> list[str]:
    remarks = []
    if found.capture.labels.origin != "hardware":
        remarks.append(MODEL_OUTPUT)
    if found.interrupted:
        remarks.append("A capture was interrupted. Its whole chunks are read.")
    if found.tally.any_nan:
        remarks.append(
            f"{found.tally.any_nan:,} NaNs pass with any payload, which their unit does not model."
        )
    if found.caveat:
        remarks.append(f"Note: {found.caveat}.")
    return remarks


def _print_summary(reports: Sequence[Report]) -> None:
    rows = [(each.capture.stem, f"{each.capture.count:,}", mismatch_count(each)) for each in reports]
    print_table(("capture", "cases", "mismatches"), rows, right=("cases", "mismatches"))
    if emulated := sum(found.capture.labels.origin != "hardware" for found in reports):
        print_prose(f"\n{emulated} of these are model output, and no evidence about any hardware.")
    remarks = dict.fromkeys(text for found in reports for text in _remarks(found) if text != MODEL_OUTPUT)
    print_prose("\n".join(["", *remarks, "--details shows each one's features and first mismatches."]))


def _print_report(found: Report) -> None:
    capture = found.capture
    asked = f"{capture.vectors.size:,} vectors and {capture.suite_size:,} random cases"
    if found.model is None:
        verdict = f"{asked}. No model is known for this device; `mxemu refine` derives one."
    else:
        verdict = f"{asked} against {found.model}: {mismatch_count(found)} mismatches."
    heading = f"{capture.path}: {describe(capture.signature)}", device_line(capture.labels)
    print_prose("\n".join([*heading, verdict, *_remarks(found)]))
    print_details(found)
    click.echo()


def print_details(found: Report) -> None:
    for example in found.tally.first[:_EXAMPLES_SHOWN]:
        click.echo(f"  {example.where}: the device gave {example.recorded}, the model {example.computed}")
    click.echo()
    rows = {name: row for name, row in found.features.items() if row.text not in _UNREAD}
    model = {name: row.text for name, row in found.model_features.items() if name in rows}
    if expected := {name: text for name, text in model.items() if text != rows[name].text}:
        cells = [(row.title, row.text, expected.get(name, "")) for name, row in rows.items()]
        print_table(("feature", "device", "model, where it differs"), cells)
    else:
        print_table(("feature", "device"), [(row.title, row.text) for row in rows.values()])
    if any(row.text == "needs a model" for row in found.features.values()):
        print_prose("The other features need a model that fits, which `mxemu refine` derives.")
