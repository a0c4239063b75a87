"""`mxemu probe`."""

import os
import shlex
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import click
from click.core import ParameterSource

from mxemu.cli.names import arch_or_unit
from mxemu.cli.output import force_option, json_option, plain, print_json, progress_bar
from mxemu.cli.probe_names import Names
from mxemu.cli.probe_report import report_on
from mxemu.cli.scheduler import scheduler_options
from mxemu.files import locked, refuse_overwrite
from mxemu.probes import kits, suites
from mxemu.probes.cases import Signature
from mxemu.probes.protocol import describe
from mxemu.probes.runner import EmulatedRunner, Runner, RunnerError
from mxemu.probes.vectors import as_cases, targeted
from mxemu.results.captures import compact, full
from mxemu.results.captures.report import find_captures
from mxemu.tasks import open_executor
from mxemu.units.record import Unit

_FORMAT_OPTIONS = {"fmt", "acc", "k", "scale", "scale_block"}
_SUITE_OPTIONS = {"cases", "seed"}
_READING_OPTIONS = {"timeout", "scheduler", "workers"}


@click.command("probe")
@click.argument("answers", nargs=-1, type=click.Path(path_type=Path))
@click.option("--arch", metavar="GPU|FILE", help="The GPU or unit file to probe, or to compare answers with.")
@click.option(
    "--fmt", metavar="FORMAT[,FORMAT]", help="The format of a and b.  [default: every unit of --arch]"
)
@click.option("--acc", metavar="FORMAT[,FORMAT]", help="The format of c and d.  [default: fp32]")
@click.option("--instruction", metavar="NAME", help="The instruction, if not the GPU's default.")
@click.option(
    "--k", type=int, metavar="K", help="Without --arch: products per case.  [default: 16; scaled, 32]"
)
@click.option("--scale", metavar="FORMAT", help="Block scales: ue8m0 or ue4m3.")
@click.option("--scale-block", type=int, metavar="16|32", help="How many k share a scale.")
@click.option("--no-kit", is_flag=True, help="Write the vectors without GPU code.")
@click.option("--read", is_flag=True, help="Report on ANSWERS: captures, or folders that hold them.")
@click.option("--runner", metavar="COMMAND", help="Capture this command's answers, and report on them.")
@click.option("--emulate", metavar="GPU|FILE", help="The same with an emulated unit; marked as model output.")
@click.option(
    "--cases", default=kits.DEFAULT_CASES, show_default=True, metavar="N", help="Random cases to capture."
)
@click.option("--seed", default=0, show_default=True, metavar="N", help="Chooses the random cases.")
@click.option(
    "--timeout", default=60.0, show_default=True, metavar="SECONDS", help="A runner's time per chunk."
)
@scheduler_options
@click.option("-o", "--output", type=click.Path(path_type=Path), metavar="FOLDER", help="Where to write.")
@force_option
@json_option
def command(
    answers: tuple[Path, ...],
    no_kit: bool,
    read: bool,
    runner: str | None,
    emulate: str | None,
    cases: int,
    seed: int,
    timeout: float,
    scheduler: str | None,
    workers: int | None,
    output: Path | None,
    force: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Write test vectors and a GPU kit, or read a device's answers.

    \b
    mxemu probe --arch mi300x --fmt bf16 -o kit    vectors and a kit for one unit
    mxemu probe --arch h100 -o kit                 the same for every unit of a GPU
    mxemu probe --fmt e4m3,e5m2 --k 32 -o vectors  vectors for a runner of your own
    mxemu probe --read kit -o results              features, mismatches and compact captures
    mxemu probe --runner ./mine --fmt fp16 -o out  capture and read; give it again to resume

    The exit status is 0 for success, 1 if answers differ from the model, and 2 for bad usage, an
    unreadable file or a runner that fails.
    """
    names = Names(**options)
    _check_usage(read, runner, emulate)
    if output is None and not read:
        raise click.UsageError("give -o, the folder to write")
    with nullcontext() if output is None else locked(output):
        model: str | Unit | None
        if read or output is None:
            found, model = find_captures(answers), None if names.arch is None else arch_or_unit(names.arch)
        elif runner is None and emulate is None:
            return _write_folder(names, output, no_kit, {"cases": cases, "seed": seed}, force, as_json)
        else:
            device = (
                Runner(runner, timeout=timeout)
                if runner is not None
                else EmulatedRunner(names.unit(emulate or ""))
            )
            model = None if names.arch is None else names.unit(names.arch)
            known = device.unit if isinstance(device, EmulatedRunner) else model
            signature = Signature.of(known) if known else names.signature()
            found = [_capture(device, signature, output, cases, seed, force)]
            force = True  # The compact form follows the capture that it was made from.
        with open_executor(scheduler, workers=workers) as executor:
            settings: dict[str, Any] = {"executor": executor, "force": force, "as_json": as_json}
            agrees = report_on(found, model, names.instruction, output, **settings)
    raise SystemExit(0 if agrees else 1)


def _check_usage(read: bool, runner: str | None, emulate: str | None) -> None:
    """Refuse an option that would do nothing."""
    context = click.get_current_context()
    given = {name for name in context.params if context.get_parameter_source(name) != ParameterSource.DEFAULT}
    if read + (runner is not None) + (emulate is not None) > 1:
        raise click.UsageError("give only one of --read, --runner and --emulate")
    if read != bool(context.params["answers"]):
        raise click.UsageError("--read and the files or folders to read go together")
    if read:
        mode, idle = "--read", {*_FORMAT_OPTIONS, *_SUITE_OPTIONS, "no_kit", "timeout"}
    elif runner is not None:
        mode, idle = "--runner", {"no_kit"}
    elif emulate is not None:
        mode, idle = "--emulate", {"no_kit", "timeout"}
    elif "arch" in given and "no_kit" not in given:
        mode, idle = "a kit", _READING_OPTIONS
    else:
        mode, idle = "vectors alone", _SUITE_OPTIONS | _READING_OPTIONS
    if unused := sorted(given & idle):
        raise click.UsageError(f"--{unused[0].replace('_', '-')} does not go with {mode}")


class _Folder(NamedTuple):
    kind: str
    subjects: list[str]
    contents: dict[str, bytes]
    advice: str


def _write_folder(
    names: Names, path: Path, no_kit: bool, suite: dict[str, int], force: bool, as_json: bool
) -> None:
    if names.arch is None or no_kit:
        folder = _vectors_folder(names, path)
    else:
        try:
            folder = _kit_folder(names, names.arch, path, suite)
        except kits.NoKitError as error:
            folder = _vectors_folder(names, path, f"Note: {error}.\n")
    kits.write_folder(path, folder.contents, force=force)
    if as_json:
        report = {"folder": str(path), "kit": "Makefile" in folder.contents, "for": folder.subjects}
        print_json({**report, "files": sorted(folder.contents)})
    else:
        subject = folder.subjects[0] if len(folder.subjects) == 1 else f"{len(folder.subjects)} units"
        click.echo(plain(f"Wrote {folder.kind} for {subject} to {path}.\n{folder.advice}"))


def _vectors_folder(names: Names, path: Path, note: str = "") -> _Folder:
    model = None if names.arch is None else names.unit(names.arch)
    signature = Signature.of(model) if model else names.signature()
    advice = f"{note}{path / 'README.md'} says how to run them."
    return _Folder("vectors", [describe(signature)], kits.vector_files(signature, model), advice)


def _kit_folder(names: Names, arch: str, path: Path, suite: dict[str, int]) -> _Folder:
    chip, recipes = _kit_for(names, arch)
    quoted, device = shlex.quote(str(path)), chip.toolchain.device
    advice = (
        f"On the {device}'s machine: make -C {quoted} -j8 run\nThen: mxemu probe --read {quoted} -o results"
    )
    if not chip.catalogued:
        advice = f"mxemu has no model of {chip.name}. The kit runs the instructions of {chip.arch}.\n{advice}"
    return _Folder(
        "vectors and a kit", list(map(str, recipes)), kits.kit_files(chip, recipes, **suite), advice
    )


def _kit_for(names: Names, arch: str) -> tuple[kits.Chip, list[kits.Recipe]]:
    if os.path.isfile(arch) and isinstance(arch_or_unit(arch), Unit):
        own = names.unit(arch)
        chip = kits.chip_of(own)
        return chip, [chip.recipe_for(own)]
    chip = kits.chip_named(arch)
    return chip, [names.recipe(chip)] if names.narrowed else chip.recipes


def _capture(
    device: Runner | EmulatedRunner, signature: Signature, folder: Path, cases: int, seed: int, force: bool
) -> full.FullCapture:
    suites.check_suite(cases, seed)
    stem = folder / kits.signature_name(signature)
    path = Path(f"{stem}{full.SUFFIX}")
    refuse_overwrite(f"{stem}{compact.SUFFIX}", force=force or path.exists())
    vectors = as_cases(targeted(signature))
    try:
        with progress_bar("Capturing") as advance:
            suite: dict[str, Any] = {"cases": cases, "seed": seed}
            return full.record(path, device, signature, vectors, force=force, progress=advance, **suite)
    except RunnerError as error:
        if not path.exists():
            raise
        raise RunnerError(f"{error}. The finished chunks are kept in {path}; run again to go on") from error
