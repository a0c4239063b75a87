"""Checking stored results against the models, bit for bit and a chunk at a time."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from mxemu.dumps.discover import Source
from mxemu.dumps.gemm_calls import Call, GemmCalls
from mxemu.dumps.record import Labels, ResultSet, Tiles
from mxemu.dumps.text import blaming
from mxemu.dumps.tiles import AlteredResults
from mxemu.errors import InputError
from mxemu.formats import Array, Format
from mxemu.kernels.engine import multiply
from mxemu.kernels.operands import Operands, Scales
from mxemu.tasks import run_tasks
from mxemu.units.architectures import architecture_named
from mxemu.units.record import Unit

_CALLS_PER_TASK = 16


@dataclass(frozen=True)
class Model:
    """What to check results against, in place of the unit that their labels name."""

    arch: str | Unit | None = None
    instruction: str | None = None

    def unit_for(self, labels: Labels) -> Unit:
        if self.arch is None or isinstance(self.arch, Unit) or self.instruction:
            own = labels.instruction if self.arch is None else None
            return labels.unit_on(self.arch or labels.arch, self.instruction or own or None)
        try:
            return labels.unit_on(self.arch, labels.instruction or None)
        except InputError:
            return labels.unit_on(self.arch, None)


@dataclass(frozen=True)
class Mismatch:
    index: int
    """Counted through the set from 0."""
    line: int | None
    recorded: str
    computed: str
    inputs: dict[str, list[str]] = field(default_factory=dict)


class _Tally(NamedTuple):
    results: int
    mismatches: int
    partly_recorded: int
    first: list[Mismatch]


@dataclass
class Outcome:
    """How one set, or one file of GEMM calls, fared."""

    source: Source
    unit: Unit | None = None
    skipped: str | None = None
    """Why the model that was asked for cannot compute this set."""
    results: int = 0
    mismatches: int = 0
    partly_recorded: int = 0
    """Results whose source gave no NaN payload or no sign of zero. Their other bits are compared."""
    first: list[Mismatch] = field(default_factory=list)
    altered: str | None = None


class _Task(NamedTuple):
    number: int
    weight: int
    check: Callable[[], _Tally]


def verify(
    sources: Sequence[Source],
    *,
    model: Model | None = None,
    show: int = 5,
    executor: Executor | None = None,
    progress: Callable[[float, float], None] | None = None,
) -> list[Outcome]:
    """An outcome for each source, with its first `show` mismatches.

    Files are read here and their chunks sent to the executor, so a cluster needs no shared disk.
    """
    if model and isinstance(model.arch, str):
        architecture_named(model.arch)
    outcomes = [_prepared(source, model) for source in sources]
    if outcomes and all(outcome.skipped for outcome in outcomes):
        raise InputError(f"{outcomes[0].source.name}: {outcomes[0].skipped}")
    done, total = 0, sum(outcome.source.count for outcome in outcomes if not outcome.skipped)
    for task, tally in run_tasks(
        _run, _tasks(outcomes, model or Model(), show), executor=executor, ordered=True
    ):
        outcome = outcomes[task.number]
        outcome.results += tally.results
        outcome.mismatches += tally.mismatches
        outcome.partly_recorded += tally.partly_recorded
        outcome.first += tally.first[: show - len(outcome.first)]
        done += task.weight
        if progress:
            progress(done, total)
    for outcome in outcomes:
        if outcome.altered and not outcome.mismatches:
            raise AlteredResults(outcome.altered)
    return outcomes


def _prepared(source: Source, model: Model | None) -> Outcome:
    """A set that names no known unit is an error. One that the user's own choice cannot run is left out."""
    every = (
        [source.labels]
        if isinstance(source, ResultSet)
        else {call.labels for call in source.calls()}
        if model
        else []
    )
    try:
        units = [(model or Model()).unit_for(labels) for labels in every]
    except InputError as error:
        if model is None:
            raise InputError(
                f"{source.name}: {error}. To check it against another unit, pass --arch"
            ) from error
        return Outcome(source, skipped=str(error))
    return Outcome(source, units[0] if isinstance(source, ResultSet) else None)


def _tasks(outcomes: Sequence[Outcome], model: Model, show: int) -> Iterator[_Task]:
    for number, outcome in enumerate(outcomes):
        source, start = outcome.source, 0
        if isinstance(source, GemmCalls) and not outcome.skipped:
            calls = source.calls()
            while batch := list(islice(calls, _CALLS_PER_TASK)):
                with blaming(source.name):
                    units = [model.unit_for(call.labels) for call in batch]
                yield _Task(number, len(batch), partial(_check_calls, units, batch, start, show))
                start += sum(call.d.size for call in batch)
        elif isinstance(source, ResultSet) and outcome.unit:
            try:
                for tiles in source.chunks():
                    yield _Task(number, tiles.d.size, partial(_check_tiles, outcome.unit, tiles, start, show))
                    start += tiles.d.size
            except AlteredResults as error:
                outcome.altered = str(error)


def _run(task: _Task) -> _Tally:
    return task.check()


def emulate_tiles(unit: Unit, tiles: Tiles) -> Array:
    """A unit's words for these inputs, shaped as d."""
    scales = None
    if unit.scaling and tiles.scale_a is not None and tiles.scale_b is not None:
        scales = Scales(tiles.scale_a, tiles.scale_b, unit.scaling.block)
    return multiply(unit, Operands(tiles.a, tiles.b, scales), tiles.c, threads=1)


def _check_tiles(unit: Unit, tiles: Tiles, start: int, show: int) -> _Tally:
    words = emulate_tiles(unit, tiles)
    wrong = np.flatnonzero(tiles.mismatches(words, unit.d_format))
    first = []
    for index in wrong[:show]:
        t, i, j = np.unravel_index(index, words.shape)
        inputs = {"a": _hex(tiles.a[t, i], unit.a_format), "b": _hex(tiles.b[t, :, j], unit.b_format)}
        if unit.scaling and tiles.scale_a is not None and tiles.scale_b is not None:
            inputs["scale_a"] = _hex(tiles.scale_a[t, i], unit.scaling.format)
            inputs["scale_b"] = _hex(tiles.scale_b[t, :, j], unit.scaling.format)
        inputs["c"] = _hex([tiles.c[t, i, j]], unit.c_format)
        recorded, computed = _hex([tiles.d[t, i, j], words[t, i, j]], unit.d_format)
        line = None if tiles.lines is None else int(tiles.lines[t])
        first.append(Mismatch(start + int(index), line, recorded, computed, inputs))
    partly_recorded = 0 if tiles.unknown is None else int(np.count_nonzero(tiles.unknown))
    return _Tally(words.size, len(wrong), partly_recorded, first)


def _check_calls(units: list[Unit], calls: list[Call], start: int, show: int) -> _Tally:
    results, mismatches = 0, 0
    first: list[Mismatch] = []
    for unit, call in zip(units, calls, strict=True):
        words = call.emulate(unit)
        wrong = np.flatnonzero(words != call.d)
        for index in wrong[: show - len(first)]:
            recorded, computed = _hex([call.d.flat[index], words.flat[index]], call.out)
            first.append(Mismatch(start + results + int(index), call.line, recorded, computed))
        results, mismatches = results + words.size, mismatches + len(wrong)
    return _Tally(results, mismatches, 0, first)


def _hex(words: Any, fmt: Format) -> list[str]:
    return [fmt.hex(word) for word in words]
