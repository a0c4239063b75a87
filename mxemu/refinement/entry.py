"""`refine`: checks its arguments, and runs the loop that suits the device."""

import os
from collections.abc import Callable
from typing import Any

from mxemu.errors import InputError, InputTypeError, checked_count
from mxemu.files import PathLike
from mxemu.formats import FP32, FP64
from mxemu.probes import suites
from mxemu.probes.cases import Signature
from mxemu.probes.protocol import describe
from mxemu.probes.runner import EmulatedRunner, Runner
from mxemu.refinement.device import CallableDevice, Device
from mxemu.refinement.journal import Journal
from mxemu.refinement.live import MAX_CASES, LiveLoop
from mxemu.refinement.loop import Progress
from mxemu.refinement.recorded import RecordedLoop
from mxemu.refinement.result import Fit
from mxemu.refinement.space import Space
from mxemu.results.captures.stored import Captures
from mxemu.tasks import open_executor
from mxemu.units.lookup import format_pair, unit
from mxemu.units.record import MAX_DIMENSION, Unit
from mxemu.units.rules import MAX_STEP

DEFAULT_K = 16
MAX_K = 256
"""For a device that is asked. No instruction is a quarter as long, and longer cases only cost time."""
MAX_CAPTURED_K = MAX_DIMENSION - 2 * MAX_STEP
"""A unit's K must cover a case, with room for its padding."""

_SCALED = "refine fits units without block scales; check a scaled one's results with `mxemu verify`"


def refine(
    device: Callable[[Any, Any, Any], Any] | Runner | Captures | Unit,
    fmt: object = None,
    *,
    k: int | None = None,
    acc: object = None,
    cases: int = 10_000_000,
    seed: int = 0,
    workdir: PathLike | None = None,
    force: bool = False,
    scheduler: str | None = None,
    workers: int | None = None,
    progress: Progress | None = None,
) -> Fit:
    """Derive a unit that gives a device's bits, or show that there is none.

    `device` is a `Runner`, `Captures`, a unit that stands in for a device, or a function from a[n, k],
    b[n, k] and c[n] to d[n], all in the formats' dtypes. `k` defaults to 16; captures and units supply
    their own `fmt`, `acc` and `k`. A fit has passed `cases` suite cases that were not used for fitting,
    or every captured result. `workdir` keeps each answer, so that the same call resumes, and receives
    unit.json and report.json; `force` discards what it holds. Suite chunks are computed by `workers`
    threads or on a Dask `scheduler`. `progress` is called with the cases done and the total.
    """
    cases, seed = checked_count("cases", cases, 1, MAX_CASES), checked_count("seed", seed, 0, suites.MAX_SEED)
    if workdir is not None and not isinstance(workdir, str | os.PathLike):
        raise InputTypeError(f"workdir is the path of a folder, not {workdir!r}")
    if progress is not None and not callable(progress):
        raise InputTypeError(f"progress is a function of (done, total), not {progress!r}")
    progress = progress or (lambda done, total: None)

    with open_executor(scheduler, workers=workers) as executor:
        if isinstance(device, Captures):
            spaces = Space.all_for(_captured_signature(device, fmt, k, acc))
            recorded = RecordedLoop(spaces, seed, progress, device)
            journal = Journal(workdir, spaces[0].signature, recorded.source, seed, force)
            fit = recorded.run()
        else:
            source, signature = _live_source(device, fmt, k, acc)
            spaces = Space.all_for(signature)
            journal = Journal(workdir, signature, "device", seed, force)
            fit = LiveLoop(spaces, seed, progress, Device(source, signature, journal), cases, executor).run()
    journal.finish(fit)
    return fit


def _live_source(
    device: object, fmt: object, k: int | None, acc: object
) -> tuple[CallableDevice | Runner | EmulatedRunner, Signature]:
    if isinstance(device, Unit):
        if device.scaling:
            raise InputError(_SCALED)
        signature = Signature.of(unit(device, fmt, acc=acc))
        return EmulatedRunner(device), signature._replace(
            k=checked_count("k", signature.k if k is None else k, 1, MAX_K)
        )
    if not isinstance(device, Runner | EmulatedRunner) and not callable(device):
        raise InputTypeError(
            f"the device is a function, mxemu.Runner(argv), mxemu.Captures(paths) or a unit, not {device!r}"
        )
    if fmt is None:
        raise InputError("give the format of the device's operands, such as 'bf16'")
    a, b = format_pair(fmt)
    c, d = format_pair(acc if acc is not None else FP64 if a == FP64 else FP32)
    signature = Signature(a, b, checked_count("k", DEFAULT_K if k is None else k, 1, MAX_K), c, d)
    return device if isinstance(device, Runner | EmulatedRunner) else CallableDevice(device), signature


def _captured_signature(captures: Captures, fmt: object, k: int | None, acc: object) -> Signature:
    """The one kind of result among the captures that agrees with the arguments given."""
    held = captures.signatures()
    found = [
        signature
        for signature in held
        if (fmt is None or format_pair(fmt) == (signature.a_format, signature.b_format))
        and (acc is None or format_pair(acc) == (signature.c_format, signature.d_format))
        and k in (None, signature.k)
    ]
    unscaled = [signature for signature in found if not signature.scaling]
    if len(unscaled) == 1:
        if unscaled[0].k > MAX_CAPTURED_K:
            raise InputError(f"refine takes results with k up to {MAX_CAPTURED_K}, not {unscaled[0].k}")
        return unscaled[0]
    if found and not unscaled:
        raise InputError(_SCALED)
    listed = "; ".join(map(describe, unscaled or held))
    if unscaled:
        raise InputError(f"the captures hold several kinds of result; choose one by fmt, acc and k: {listed}")
    raise InputError(f"the captures hold no result with that fmt, acc and k; they hold: {listed}")
