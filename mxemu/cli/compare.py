"""`mxemu compare`."""

import re
import warnings
from collections.abc import Sequence
from typing import Any

import click

from mxemu.analysis.compare import Comparison, compare, seeded_operands
from mxemu.cli.matrices import matrix_options
from mxemu.cli.names import arch_or_unit, format_names, listed
from mxemu.cli.output import json_option, plain, print_json, print_table, progress_bar
from mxemu.errors import ConversionWarning, FileFormatError, InputError
from mxemu.formats import Array, format_of_dtype
from mxemu.matrices.containers import MissingArrayError
from mxemu.matrices.loading import load_matrix
from mxemu.ops.shapes import product_shape
from mxemu.units.architectures import ARCHITECTURES
from mxemu.units.lookup import unit
from mxemu.units.record import Unit

_DEFAULT_SHAPE = "64x64x1024"
_DEFAULT_FORMAT = "fp16"


@click.command("compare")
@click.argument("files", nargs=-1, metavar="[A B [C] | FILE]")
@click.option(
    "--fmt",
    metavar="FORMAT[,FORMAT]",
    help="The format of a and b.  [default: the files' narrow type, or fp16]",
)
@click.option(
    "--arch",
    "archs",
    multiple=True,
    metavar="GPU|FILE",
    help="A GPU or a unit file; repeat it, or use commas.  [default: every architecture]",
)
@click.option("--acc", metavar="FORMAT[,FORMAT]", help="The format of c and d.  [default: fp32]")
@click.option("--instruction", metavar="NAME", help="An instruction in place of each GPU's usual one.")
@click.option(
    "--shape", metavar="MxNxK", help=f"The size of the seeded product.  [default: {_DEFAULT_SHAPE}]"
)
@click.option(
    "--seed", type=click.IntRange(0, 2**32 - 1), metavar="N", help="The seed of its data.  [default: 0]"
)
@matrix_options
@click.option("--threads", type=click.IntRange(min=1), metavar="N", help="[default: one per CPU]")
@json_option
def command(
    files: tuple[str, ...],
    fmt: str | None,
    archs: tuple[str, ...],
    acc: str | None,
    instruction: str | None,
    shape: str | None,
    seed: int | None,
    threads: int | None,
    as_json: bool,
    **reading: Any,
) -> None:
    """Compute A @ B + C as each GPU does, and compare the errors.

    With no files, A and B are seeded normal matrices. Files may be .npy, .npz, .mat, .safetensors or
    text such as .csv. FILE:NAME picks one array of several; a lone FILE holds arrays named a, b and
    perhaps c.
    """
    if len(files) > 3 or (files and (shape is not None or seed is not None)):
        raise click.UsageError("give two or three files, or one that holds a and b, or --shape and --seed")
    chips = [arch_or_unit(name) for name in listed(archs)]
    formats = format_names(fmt) or next(
        ([u.a_format, u.b_format] for u in chips if isinstance(u, Unit)), None
    )
    if files:
        a, b, c = _read(files, _units(chips, formats, acc, instruction)[0] if formats else [], reading)
    else:
        (a, b), c = seeded_operands(*_sizes(shape), seed or 0), None
    units, left_out = _units(chips, formats or _own_formats(a, b), acc, instruction)
    rows = []
    with progress_bar("Comparing") as advance, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ConversionWarning)
        for row in compare(a, b, c, units, threads=threads):
            rows.append(row)
            advance(len(rows), len(units))
    for message in dict.fromkeys(str(warning.message) for warning in caught):
        click.echo(plain(f"Warning: {message}"), err=True)
    batch, m, n, k, _ = product_shape(a.shape, b.shape)
    about = {"files": files, "seed": None if files else seed or 0, "batch": batch, "m": m, "n": n, "k": k}
    report = about | {"rows": list(map(_entry, rows)), "left_out": left_out}
    if as_json:
        print_json(report)
    else:
        _print(report)


def _sizes(shape: str | None) -> tuple[int, int, int]:
    if not (
        match := re.fullmatch(r"(\d{1,12})[x,](\d{1,12})[x,](\d{1,12})", (shape or _DEFAULT_SHAPE).lower())
    ):
        raise InputError(f"--shape is MxNxK, such as {_DEFAULT_SHAPE}, not {shape!r}")
    return int(match[1]), int(match[2]), int(match[3])


def _own_formats(a: Array, b: Array) -> object:
    formats = [format_of_dtype(x.dtype) for x in (a, b)]
    return formats if all(fmt and fmt.bits <= 16 for fmt in formats) else _DEFAULT_FORMAT


def _units(
    chips: Sequence[str | Unit], formats: object, acc: str | None, instruction: str | None
) -> tuple[list[Unit], dict[str, str]]:
    """The units, and why each other architecture has none. A GPU that was named must have one."""
    units, left_out = [], {}
    for chip in chips or ARCHITECTURES:
        try:
            units.append(unit(chip, formats, acc=format_names(acc), instruction=instruction))
        except InputError as error:
            if chips:
                raise
            left_out[str(chip)] = str(error)
    if not units:
        raise InputError(left_out["hopper"])
    return units, left_out


def _read(
    files: Sequence[str], units: Sequence[Unit], reading: dict[str, Any]
) -> tuple[Array, Array, Array | None]:
    def load(operand: str, file: str, name: str | None = None) -> Array:
        # Where "fp8" means two formats, bit patterns have no one meaning.
        formats = {getattr(u, f"{operand}_format") for u in units}
        return load_matrix(file, formats.pop() if len(formats) == 1 else None, name=name, **reading)

    if len(files) > 1:
        return load("a", files[0]), load("b", files[1]), load("c", files[2]) if files[2:] else None
    a, b = load("a", files[0], "a"), load("b", files[0], "b")
    try:
        return a, b, load("c", files[0], "c")
    except FileFormatError as error:
        if not isinstance(error.__cause__, MissingArrayError):
            raise
        return a, b, None


def _entry(row: Comparison) -> dict[str, Any]:
    chosen = row.unit
    about = {
        "arch": chosen.arch,
        "gpu": "custom" if chosen.custom else ARCHITECTURES[chosen.arch].products[0],
        "instruction": chosen.instruction,
        "formats": chosen.formats_label,
        "evidence": chosen.evidence.kind,
    }
    return about | {name: value for name, value in vars(row).items() if name != "unit"}


def _print(report: dict[str, Any]) -> None:
    rows = report["rows"]
    data = ", ".join(report["files"]) or f"standard normal data, seed {report['seed']}"
    formats = " or ".join(dict.fromkeys(row["formats"] for row in rows))
    click.echo(plain(f"M = {report['m']}, N = {report['n']}, K = {report['k']}; {formats}; {data}\n"))
    headers = ("architecture", "GPU", "error", "bias", "median ulps", "differ")
    cells = [
        (
            row["arch"],
            row["gpu"],
            f"{row['error']:.2e}",
            f"{row['bias']:+.2e}",
            f"{row['median_ulps']:.3g}",
            _share(row["differs"]),
        )
        for row in rows
    ]
    print_table(headers, cells, right=headers[2:])
    notes = [
        "",
        "error: relative RMS error against the exact product of the rounded inputs",
        "bias: mean relative error; below zero, results are pulled toward zero",
        f"differ: the share of outputs whose bits differ from {rows[0]['arch']}'s, in the first row",
    ]
    if worst := max(row["not_finite"] for row in rows):
        notes.append(f"Outputs that are Inf or NaN (up to {worst:,}) are left out of the errors.")
    if report["left_out"]:
        notes.append(f"No such instruction on {', '.join(report['left_out'])}.")
    click.echo(plain("\n".join(notes)))


def _share(share: float) -> str:
    """Rounding never makes some outputs look like none or all."""
    return "<0.1%" if 0 < share < 0.001 else ">99.9%" if 0.999 < share < 1 else f"{share:.1%}"
