"""`mxemu probe`."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import click
from click.core import ParameterSource

from mxemu.cli.names import arch_or_unit, format_names
from mxemu.cli.output import force_option, json_option, plain, print_json, progress_bar
from mxemu.cli.probe_report import report_on
from mxemu.cli.scheduler import scheduler_options
from mxemu.errors import InputError
from mxemu.files import refuse_overwrite
from mxemu.formats import E4M3, FP32, FP64, UE4M3, UE8M0, format_named
from mxemu.probes import kits, suites
from mxemu.probes.cases import Signature
from mxemu.probes.kits.folder import DEFAULT_CASES
from mxemu.probes.protocol import checked_signature, describe
from mxemu.probes.runner import EmulatedRunner, Runner, RunnerError
from mxemu.probes.vectors import as_cases, targeted
from mxemu.results.captures import compact, full
from mxemu.results.captures.report import find_captures
from mxemu.tasks import open_executor
from mxemu.units.architectures import architecture_named
from mxemu.units.lookup import format_pair, unit
from mxemu.units.record import Scaling, Unit

_FORMAT_OPTIONS = {"fmt", "acc", "k", "scale", "scale_block"}
_SUITE_OPTIONS = {"cases", "seed"}
_READING_OPTIONS = {"timeout", "scheduler", "workers"}


@dataclass(frozen=True)
class _Names:
    """The options that choose a unit or, without a GPU, only its formats."""

    arch: str | None
    instruction: str | None
    fmt: str | None
    acc: str | None
    k: int | None
    scale: str | None
    scale_block: int | None

    def unit(self, arch: str) -> Unit:
        scales: dict[str, Any] = {"scale": self.scale, "scale_block": self.scale_block}
        formats, accumulator = format_names(self.fmt), format_names(self.acc)
        chosen = unit(arch, formats, acc=accumulator, instruction=self.instruction, **scales)
        if self.k not in (None, chosen.shape.k):
            raise InputError(
                f"{chosen} has k = {chosen.shape.k}, not {self.k}; --instruction chooses a shape"
            )
        return chosen

    def signature(self) -> Signature:
        if self.fmt is None or self.instruction is not None:
            raise click.UsageError("give --arch, or without --instruction just --fmt")
        a, b = format_pair(format_names(self.fmt))
        c, d = format_pair(format_names(self.acc) or (FP64 if a == FP64 else FP32))
        scaling = None
        if self.scale is not None or self.scale_block is not None:
            named = format_named(self.scale or UE8M0)
            scaling = Scaling(
                UE4M3 if named == E4M3 else named, self.scale_block or (32 if named == UE8M0 else 16)
            )
        k = self.k if self.k is not None else 32 if scaling else 16
        return checked_signature(Signature(a, b, k, c, d, scaling))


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
    "--cases", default=DEFAULT_CASES, show_default=True, metavar="N", help="Random cases to capture."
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
    names = _Names(**options)
    _check_usage(read, runner, emulate)
    model: str | Unit | None
    if read:
        found, model = find_captures(answers), None if names.arch is None else arch_or_unit(names.arch)
    elif output is None:
        raise click.UsageError("give -o, the folder to write")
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
    names: _Names, path: Path, no_kit: bool, suite: dict[str, int], force: bool, as_json: bool
) -> None:
    if names.arch is None or no_kit:
        folder = _vectors_folder(names, path)
    else:
        try:
            folder = _kit_folder(_kit_units(names, names.arch), path, suite)
        except kits.NoKitError as error:
            folder = _vectors_folder(names, path, f"Note: {error}.\n")
    kits.write_folder(path, folder.contents, force=force)
    if as_json:
        report = {"folder": str(path), "kit": "Makefile" in folder.contents, "for": folder.subjects}
        print_json({**report, "files": sorted(folder.contents)})
    else:
        subject = folder.subjects[0] if len(folder.subjects) == 1 else f"{len(folder.subjects)} units"
        click.echo(plain(f"Wrote {folder.kind} for {subject} to {path}.\n{folder.advice}"))


def _vectors_folder(names: _Names, path: Path, note: str = "") -> _Folder:
    model = None if names.arch is None else names.unit(names.arch)
    signature = Signature.of(model) if model else names.signature()
    advice = f"{note}{path / 'README.md'} says how to run them."
    return _Folder("vectors", [describe(signature)], kits.vector_files(signature, model), advice)


def _kit_folder(units: list[Unit], path: Path, suite: dict[str, int]) -> _Folder:
    quoted = shlex.quote(str(path))
    advice = f"On the GPU's machine: make -C {quoted} -j8 run\nThen: mxemu probe --read {quoted} -o results"
    return _Folder("vectors and a kit", list(map(str, units)), kits.kit_files(units, **suite), advice)


def _kit_units(names: _Names, arch: str) -> list[Unit]:
    narrowed = any(value is not None for name, value in vars(names).items() if name != "arch")
    if narrowed or isinstance(arch_or_unit(arch), Unit):
        return [names.unit(arch)]
    return kits.kit_units(architecture_named(arch).name)


def _capture(
    device: Runner | EmulatedRunner, signature: Signature, folder: Path, cases: int, seed: int, force: bool
) -> full.FullCapture:
    suites.check_suite(cases, seed)
    stem = folder / kits.signature_name(signature)
    path = Path(f"{stem}{full.SUFFIX}")
    refuse_overwrite(f"{stem}{compact.SUFFIX}", force=force or path.exists())
    vectors = as_cases(targeted(signature))
    kits.make_folder(folder)
    try:
        with progress_bar("Capturing") as advance:
            suite: dict[str, Any] = {"cases": cases, "seed": seed}
            return full.record(path, device, signature, vectors, force=force, progress=advance, **suite)
    except RunnerError as error:
        if not path.exists():
            raise
        raise RunnerError(f"{error}. The finished chunks are kept in {path}; run again to go on") from error
