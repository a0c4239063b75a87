"""`mxemu explain`."""

import math
import os
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import click
import numpy as np

from mxemu.analysis.exact import as_float64
from mxemu.analysis.explain import explain
from mxemu.cli.matrices import matrix_options
from mxemu.cli.names import arch_or_unit, format_names, listed
from mxemu.cli.output import json_option, plain, print_json
from mxemu.errors import ConversionWarning, FileFormatError, InputError
from mxemu.formats import FP32, Array, Format
from mxemu.matrices.containers import MissingArrayError
from mxemu.matrices.loading import load_matrix, split_name
from mxemu.ops.casting import from_bits
from mxemu.units.lookup import unit
from mxemu.units.plan import Plan, load_plan
from mxemu.units.record import Unit

_EPILOGUE = {
    "alpha": "A factor of the product.",
    "beta": "The factor of C.",
    "bias": "Added after C.",
    "scale_a": "A scalar, or one scale per row or block.",
    "scale_b": "A scalar, or one scale per column or block.",
    "scale_out": "The scale of an 8-bit output.",
}


def _epilogue_options(function: Callable[..., None]) -> Callable[..., None]:
    for name, text in reversed(_EPILOGUE.items()):
        function = click.option(f"--{name.replace('_', '-')}", metavar="NUMBERS|FILE", help=text)(function)
    return function


# An operand such as -1,2 looks like an option.
@click.command("explain", context_settings={"ignore_unknown_options": True})
@click.argument("operands", nargs=-1, metavar="A B [C] | FILE")
@click.option("--fmt", metavar="FORMAT[,FORMAT]", help="The format of a and b. Only a unit file needs none.")
@click.option(
    "--arch",
    "archs",
    multiple=True,
    default=["h100,mi300x"],
    metavar="GPU|FILE",
    help="A GPU or a unit file; repeat it, or use commas.  [default: h100,mi300x]",
)
@click.option("--at", metavar="I,J", help="Which output of a matrix product, counted from 0.")
@click.option("--acc", metavar="FORMAT[,FORMAT]", help="The format of c and d.  [default: fp32]")
@click.option("--instruction", metavar="NAME", help="An instruction in place of each GPU's usual one.")
@click.option(
    "--plan",
    "plans",
    multiple=True,
    metavar="PLAN",
    help="A plan file, a preset, or fields: splits=3,promote_every=128. Repeat it for one plan per GPU.",
)
@_epilogue_options
@click.option("--scale-block", metavar="M,N,K", help="The block of block-wise scales.")
@click.option("--out", metavar="FORMAT", help="The output format.")
@matrix_options
@click.option("--all-steps", is_flag=True, help="Show every step of a long chain.")
@json_option
def command(
    operands: tuple[str, ...],
    fmt: str | None,
    archs: tuple[str, ...],
    at: str | None,
    acc: str | None,
    instruction: str | None,
    plans: tuple[str, ...],
    scale_block: str | None,
    out: str | None,
    all_steps: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Trace one output of A @ B + C on each GPU, and split its error by cause.

    An operand is a list such as 1,-0.5,2^-24,0x1.8p-3,0x3c00 (the last is a bit pattern), or a file
    as in `mxemu compare`. C starts the chain of instructions. With --plan, --out or any option of the
    epilogue, the call explained is a library's GEMM, where C is added last.
    """
    if stray := [text for text in operands if re.match("--[a-z]", text) and not os.path.exists(text)]:
        raise click.NoSuchOption(plain(stray[0]))
    if not 1 <= len(operands) <= 3:
        raise click.UsageError("give A, B and perhaps C, as in: mxemu explain 1,2^-24 1,1 --fmt bf16")
    chips = [arch_or_unit(name) for name in listed(archs)]
    choice: dict[str, Any] = {"acc": format_names(acc), "instruction": instruction}
    units = [unit(chip, format_names(fmt), **choice) for chip in chips] if fmt else _given_units(chips)

    typed = {name: options.pop(name) for name in _EPILOGUE}
    keywords: dict[str, Any] = {
        name: _read(text, name, FP32, options) for name, text in typed.items() if text is not None
    }
    a, b, c = _read_operands(operands, units, options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ConversionWarning)
        explanation = explain(
            a,
            b,
            c,
            format_names(fmt),
            chips,
            at=_integers(at, "--at"),
            plan=[_plan(text) for text in plans] or None,
            scale_block=_integers(scale_block, "--scale-block"),
            out=out,
            **choice,
            **keywords,
        )
    for message in dict.fromkeys(str(warning.message) for warning in caught):
        click.echo(plain(f"Warning: {message}"), err=True)
    if as_json:
        print_json(explanation.to_dict())
    else:
        click.echo(plain(explanation.text(all_steps=all_steps)))


def _given_units(chips: Sequence[str | Unit]) -> list[Unit]:
    units = [chip for chip in chips if isinstance(chip, Unit)]
    if len(units) < len(chips):
        raise click.UsageError("give the operands' format, as in --fmt bf16")
    return units


def _read_operands(
    texts: Sequence[str], units: list[Unit], reading: dict[str, Any]
) -> tuple[Array, Array, Any]:
    # Where "fp8" means two formats, bit patterns have no one meaning.
    choices = {name: {getattr(each, f"{name}_format") for each in units} for name in "abc"}
    formats = {name: found.pop() if len(found) == 1 else None for name, found in choices.items()}
    if len(texts) > 1:
        a, b, *c = (
            _read(text, name, formats[name], reading) for text, name in zip(texts, "abc", strict=False)
        )
    else:
        a, b = (load_matrix(texts[0], formats[name], name=name, **reading) for name in "ab")
        try:
            c = [load_matrix(texts[0], formats["c"], name="c", **reading)]
        except FileFormatError as error:
            if not isinstance(error.__cause__, MissingArrayError):
                raise
            c = []
    # A text file holds a vector as one line or as one column, whichever operand it is.
    if a.size == b.size and all(x.ndim <= 2 and x.size == max(x.shape, default=1) for x in (a, b)):
        is_product = a.ndim == b.ndim == 2 and a.shape[1] == b.shape[0]
        a, b = (a, b) if is_product else (a.reshape(-1), b.reshape(-1))
    a, b = np.atleast_1d(a, b)
    return a, b, (c[0].reshape(()) if c[0].size == 1 else c[0]) if c else None


def _read(text: str, name: str, fmt: Format | None, reading: dict[str, Any]) -> Array:
    """A file's array, or typed numbers."""
    words = re.split(r"\s*,\s*|\s+", text.strip().strip("[]").strip())
    if not os.path.exists(split_name(text)[0] if text else ""):
        try:
            return np.array([_number(word, name, fmt) for word in words])
        except InputError:
            raise
        except (ValueError, OverflowError) as error:
            raise InputError(
                f"{name}: {text!r} is neither a file nor a list of numbers such as 1,-0.5,2^-24,0x1.8p-3"
            ) from error
    return load_matrix(text, fmt, **reading)


def _number(word: str, name: str, fmt: Format | None) -> float:
    if re.fullmatch("0[xX][0-9a-fA-F]{1,16}", word):
        if fmt is None:
            raise InputError(
                f"{name}: the GPUs differ in its format, so the bit pattern {word} has no one value"
            )
        return float(as_float64(from_bits(np.uint64(int(word, 16)), fmt)))
    if power := re.fullmatch(r"([+-]?)2(?:\^|\*\*)([+-]?\d+)", word):
        return math.ldexp(float(f"{power[1]}1"), int(power[2]))
    # A signed hex integer could be meant as a value or as bits, so it is neither.
    return float.fromhex(word) if re.match("[+-]?0[xX].*[pP.]", word) else float(word)


def _integers(text: str | None, option: str) -> tuple[int, ...] | None:
    if text is not None and not re.fullmatch(r"\s*-?\d{1,18}(\s*,\s*-?\d{1,18})*\s*", text):
        raise InputError(f"{option} takes integers with commas between them, not {text!r}")
    return None if text is None else tuple(map(int, text.split(",")))


def _plan(text: str) -> Plan:
    if os.path.exists(text) or text.lower().endswith(".json"):
        return load_plan(text)
    parts = [part.strip() for part in text.split(",")]
    preset = "plain" if "=" in parts[0] else parts.pop(0)
    fields = {
        name.strip().replace("-", "_"): value.strip() for name, _, value in (p.partition("=") for p in parts)
    }
    return Plan.preset(
        preset, **{k: int(v) if re.fullmatch(r"-?\d{1,18}", v) else v for k, v in fields.items()}
    )
