"""`refine`: checks its arguments, and runs the loop that suits the device."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

from mxemu.errors import FileWarning, InputError, InputTypeError, checked_count
from mxemu.hardware.answers.finding import Captures, find_answers
from mxemu.hardware.answers.harness import Harness
from mxemu.hardware.answers.sets import Labels, ResultSet
from mxemu.hardware.cases import suites
from mxemu.hardware.cases.dot_products import Signature, is_probed
from mxemu.hardware.fit.device import CallableDevice, LiveDevice
from mxemu.hardware.fit.journal import Journal
from mxemu.hardware.fit.live import MAX_CASES, LiveLoop
from mxemu.hardware.fit.pool import unit_of
from mxemu.hardware.fit.recorded import RecordedLoop
from mxemu.hardware.fit.result import Fit
from mxemu.hardware.protocol import describe
from mxemu.hardware.runner import EmulatedRunner, Runner
from mxemu.io.files import PathLike, locked
from mxemu.model.formats import FormatLike, FormatsLike
from mxemu.model.rules.datapath import MAX_STEP
from mxemu.model.rules.named import FmaRule
from mxemu.model.units.lookup import default_accumulator, format_pair, scaling_named, unit
from mxemu.model.units.unit import MAX_DIMENSION, Unit
from mxemu.ops.arrays import warn
from mxemu.tasks import Progress, open_executor

DEFAULT_K = 16
MAX_K = 256
"""For a device that is asked. No instruction is a quarter as long, and longer cases only cost time."""
MAX_CAPTURED_K = MAX_DIMENSION - 2 * MAX_STEP
"""A unit's K must cover a case, with room for its padding."""


def refine(
    device: Callable[..., Any] | Runner | Captures | Unit,
    fmt: FormatsLike | None = None,
    *,
    k: int | None = None,
    acc: FormatsLike | None = None,
    cases: int = 10_000_000,
    seed: int = 0,
    workdir: PathLike | None = None,
    force: bool = False,
    scheduler: str | None = None,
    workers: int | None = None,
    progress: Progress | None = None,
    scale: FormatLike | None = None,
    scale_block: int | None = None,
    named_rules: bool = True,
) -> Fit:
    """Derive a unit that gives a device's bits: a tree of sums, or the named rule that equals it.

    Args:
        device: A `Runner`, `Captures`, a unit as a stand-in, or a function from a[n, k], b[n, k] and c[n]
            to d[n], all in the formats' dtypes. With `scale`, it also gets both scales[n, blocks].
        fmt: The format of a and b, or one for each. Units and labelled files supply their own formats and k.
        k: The products of a case, best the instruction's K. By default 16, or one block of scales.
        acc: The format of c and d, or one for each. By default fp32, or fp64 for fp64 operands.
        cases: How many suite cases, not used for fitting, a fit must pass. Captures must be passed whole.
        seed: Chooses the cases.
        workdir: Keeps each answer, so that the same call resumes, and receives unit.json and report.json.
        force: Discard the run that `workdir` holds.
        scheduler: The address of a Dask cluster that computes the model's side of the suite.
        workers: Otherwise, how many threads do.
        progress: Called with the cases done and the total.
        scale: "ue8m0" or "ue4m3", for a device with block scales.
        scale_block: The k per scale: by default 32 for ue8m0 and 16 for ue4m3.
        named_rules: If false, the catalogue is not tried and no name is looked for: the result is a tree.

    Returns:
        A `Fit` with the status "fit", "no_model" or "flaky". Its `str` is a short report.

    Raises:
        InputError: An argument or an answer is bad, the runner failed, or `workdir` holds another run.
    """
    cases, seed = checked_count("cases", cases, 1, MAX_CASES), checked_count("seed", seed, 0, suites.MAX_SEED)
    if workdir is not None and not isinstance(workdir, str | os.PathLike):
        raise InputTypeError(f"workdir is the path of a folder, not {workdir!r}")
    if progress is not None and not callable(progress):
        raise InputTypeError(f"progress is a function of (done, total), not {progress!r}")
    progress = progress or (lambda done, total: None)

    said = _Description(fmt, k, acc, scale, scale_block)
    with open_executor(scheduler, workers=workers) as executor, ExitStack() as stack:

        def journal_of(signature: Signature, source: str) -> Journal:
            folder = None if workdir is None else stack.enter_context(locked(workdir))
            return Journal(folder, signature, source, seed, force)

        if isinstance(device, Captures):
            recorded = RecordedLoop(_chosen_sets(device, said), seed, progress, named_rules)
            journal = journal_of(recorded.signature, recorded.source)
            fit = recorded.run()
        else:
            source, signature = _live_source(device, said)
            journal = journal_of(signature, "device")
            live = LiveDevice(source, signature, journal)
            fit = LiveLoop(live, seed, progress, named_rules, cases, executor).run()
        journal.finish(fit)
    return fit


class _Description(NamedTuple):
    """What the arguments say of the device."""

    fmt: FormatsLike | None
    k: int | None
    acc: FormatsLike | None
    scale: FormatLike | None
    scale_block: int | None

    def signature(self, k: int) -> Signature:
        assert self.fmt is not None
        a, b = format_pair(self.fmt)
        c, d = format_pair(default_accumulator(a, b) if self.acc is None else self.acc)
        return Signature(a, b, k, c, d, scaling_named(self.scale, self.scale_block))

    def admits(self, signature: Signature) -> bool:
        return (
            (self.fmt is None or format_pair(self.fmt) == (signature.a_format, signature.b_format))
            and (self.acc is None or format_pair(self.acc) == (signature.c_format, signature.d_format))
            and self.k in (None, signature.k)
            and scaling_named(self.scale, self.scale_block) in (None, signature.scaling)
        )


def _plainest_unit(signature: Signature) -> Unit:
    """A chain of fused multiply-adds. Raises InputError unless a floating-point unit has such formats."""
    a, b, _, _, d, _ = signature
    if a.is_integer or b.is_integer:
        raise InputError(
            f"refine fits floating-point units, not {describe(signature)}; `mxemu verify` checks those"
        )
    return unit_of(signature, FmaRule(nan=d.nan_word or 0))


def _live_source(
    device: object, said: _Description
) -> tuple[CallableDevice | Runner | EmulatedRunner, Signature]:
    if isinstance(device, Unit):
        chosen = unit(device, said.fmt, acc=said.acc, scale=said.scale, scale_block=said.scale_block)
        if not is_probed(chosen):
            kind = "multiplies integers" if chosen.a_format.is_integer else "is sparse"
            raise InputError(f"{chosen} {kind}; refine takes dense floating-point units only")
        k = checked_count("k", chosen.shape.k if said.k is None else said.k, 1, MAX_K)
        return EmulatedRunner(device), Signature.of(chosen)._replace(k=k)
    if not isinstance(device, Runner | EmulatedRunner) and not callable(device):
        raise InputTypeError(
            f"the device is a function, mxemu.Runner(argv), mxemu.Captures(paths) or a unit, not {device!r}"
        )
    if said.fmt is None:
        raise InputError("give the format of the device's operands, such as 'bf16'")
    scaling = scaling_named(said.scale, said.scale_block)
    default_k = scaling.block if scaling else DEFAULT_K
    k = checked_count("k", default_k if said.k is None else said.k, 1, MAX_K)
    source = device if isinstance(device, Runner | EmulatedRunner) else CallableDevice(device)
    signature = said.signature(k)
    _plainest_unit(signature)
    return source, signature


def _chosen_sets(captures: Captures, said: _Description) -> list[ResultSet]:
    """The sets of the one signature that agrees with the arguments."""
    harness = None
    if said.fmt is not None:
        # A harness's file gives its own k.
        like = _plainest_unit(said.signature(1))
        harness = Harness(
            Labels.of(like, device="", origin=None), captures.notation, partial(warn, category=FileWarning)
        )
    found = find_answers(captures.paths, harness=harness, harness_options="--fmt (in Python, fmt)")
    gemms = [source.name for source in found.sources if not isinstance(source, ResultSet)]
    gemms += [library.path for library in found.libraries]
    if gemms:
        reason = (
            f"refine fits one instruction, and a library's GEMMs are for `mxemu verify`: {', '.join(gemms)}"
        )
        if not found.sets:
            raise InputError(reason)
        warn(f"passed over, since {reason}", FileWarning)

    held = list(dict.fromkeys(results.signature for results in found.sets))
    admitted = list(filter(said.admits, held))
    if said.scale is None:
        # Scaled results are chosen by naming their scales, unless there are no others.
        admitted = [signature for signature in admitted if signature.scaling is None] or admitted
    if not admitted:
        listed = "; ".join(map(describe, held))
        raise InputError(f"the captures hold no result with that fmt, acc, k and scale; they hold: {listed}")
    if len(admitted) > 1:
        listed = "; ".join(map(describe, admitted))
        raise InputError(
            f"the captures hold several kinds of result; choose one by fmt, acc, k and scale: {listed}"
        )
    [signature] = admitted
    if signature.k > MAX_CAPTURED_K:
        raise InputError(f"refine takes results with k up to {MAX_CAPTURED_K}, not {signature.k}")
    _plainest_unit(signature)
    return [results for results in found.sets if results.signature == signature]
