"""A call of `gemm` as data: the unit, the operands' words, each block's schedule, and the epilogue."""

from collections import defaultdict
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from mxemu.errors import InputError
from mxemu.formats import FP64, Array
from mxemu.ops.gemm.chains import Multiply, Words, accumulate, as_windows, check_schedule, taken
from mxemu.ops.gemm.epilogue import Epilogue
from mxemu.ops.gemm.problem import Problem
from mxemu.ops.shapes import refuse_oversized
from mxemu.units.plan import Plan
from mxemu.units.plan.blocks import Place
from mxemu.units.plan.building import lanes_for, schedule_of, unit_for, variant_at
from mxemu.units.plan.schedule import Chain, Schedule
from mxemu.units.record import Unit

Indices = slice | Array
_ALL = slice(None)

_schedule = lru_cache(maxsize=256)(schedule_of)


class Region(NamedTuple):
    """Outputs that share a schedule: some rows by some columns of every matrix, or part of a sample."""

    schedule: Schedule
    rows: Indices = _ALL
    columns: Indices = _ALL
    members: Array | None = None
    """In a sample, which of its outputs."""

    @property
    def selector(self) -> tuple[Any, ...]:
        """Selects the region from an array [..., M, N]."""
        if self.members is not None:
            return (self.members,)
        if isinstance(self.rows, slice) or isinstance(self.columns, slice):
            return ..., self.rows, self.columns
        return ..., self.rows[:, None], self.columns

    def store(self, part: Array, whole: Array) -> None:
        """whole[self.selector] = part, which for two lists of indices is much quicker by runs of columns."""
        if isinstance(self.columns, slice):
            whole[self.selector] = part
            return
        edges = [0, *np.flatnonzero(np.diff(self.columns) > 1) + 1, self.columns.size]
        for start, stop in pairwise(edges):
            whole[..., self.rows, self.columns[start] : self.columns[stop - 1] + 1] = part[..., start:stop]

    def of_rows(self, x: Array) -> Array:
        """The region's part of an array [..., M, *], such as a."""
        return x[..., self.rows, :] if self.members is None else x[self.members]

    def of_columns(self, x: Array) -> Array:
        """The region's part of an array [..., *, N], such as b."""
        if self.members is not None:
            return x[self.members]
        return (
            x[..., self.columns] if isinstance(self.columns, slice) else taken(x, self.columns[None], -1)[0]
        )


class Job(NamedTuple):
    """All that decides the bits of a call. `gemm` runs it, and `explain` and `error_bound` read it."""

    unit: Unit
    """The plan's own instruction, if it names one."""
    words: Words
    regions: list[Region]
    epilogue: Epilogue

    @classmethod
    def of(cls, problem: Problem, unit: Unit, plan: Plan, *, strict: bool = False) -> "Job":
        epilogue = problem.epilogue(unit, plan, strict=strict)
        unit, plan = runnable(problem, unit, plan)
        regions = regions_of(problem, unit, plan)
        for region in regions:
            check_schedule(problem, unit, region.schedule)
        # The accumulators and the result; in a sum, also a slot, a partial and their total.
        arrays = 2 if all(isinstance(region.schedule, Chain) for region in regions) else 4
        refuse_oversized(problem.shape.result, arrays * epilogue.working.dtype.itemsize)
        return cls(unit, Words.of(problem, unit, plan.input_rounding, strict=strict), regions, epilogue)

    def run(self, multiply: Multiply) -> Array:
        """The result [..., M, N], in the output format's dtype."""
        unit, words, regions, epilogue = self
        if len(regions) == 1:
            return epilogue.finish(accumulate(unit, words, regions[0].schedule, multiply), in_place=True)
        totals = None
        words, schedules = as_windows(words, [region.schedule for region in regions])
        for region, schedule in zip(regions, schedules, strict=True):
            part = accumulate(unit, words.select(region.of_rows, region.of_columns), schedule, multiply)
            if totals is None:
                totals = np.empty((*words.batch, words.a.shape[-2], words.b.shape[-1]), part.dtype)
            region.store(part, totals)
        assert totals is not None
        return epilogue.finish(totals, in_place=True)


def runnable(problem: Problem, unit: Unit, plan: Plan) -> tuple[Unit, Plan]:
    """The unit that runs the plan, and the plan, in which block-wise scales promote at least once a block."""
    unit = unit_for(plan, unit)
    if unit.scaling and not problem.unit_scales:
        raise InputError(f"{unit} needs scale_a and scale_b in that format, and no scale_block")
    if problem.unit_scales and not unit.scaling:
        raise InputError(f"scale_a and scale_b are an instruction's own, and {unit} takes none")
    if scales := problem.block_scales:
        if unit.d_format is FP64:
            raise InputError(f"block-wise scales are applied in fp32, and {unit} accumulates in fp64")
        if scales.block % unit.shape.k:
            raise InputError(
                f"scale_block's k = {scales.block} would cut an instruction in two: "
                f"it must be a multiple of K = {unit.shape.k} for {unit}"
            )
    return unit, problem.promoted(plan)


def regions_of(problem: Problem, unit: Unit, plan: Plan) -> list[Region]:
    """The problem's outputs, grouped by their schedule."""
    lanes, (_, m, n, k, result) = lanes_for(plan, unit), problem.shape

    def schedule_at(place: Place) -> Schedule:
        return _schedule(plan, lanes, k, variant_at(plan, k, place))

    if not (plan.stagger or plan.stream_k) or 0 in result:
        return [Region(schedule_at(Place()))]
    if sites := problem.sites:
        members = defaultdict(list)
        for i, (row, column) in enumerate(zip(sites.rows.tolist(), sites.columns.tolist(), strict=True)):
            members[schedule_at(Place(row, column, sites.m, sites.n))].append(i)
        return [Region(schedule, members=np.array(own)) for schedule, own in members.items()]

    column_bands, rows_by_kind = _bands(plan, "columns", n), defaultdict(list)
    for rows in _bands(plan, "rows", m):
        columns_by_schedule = defaultdict(list)
        for columns in column_bands:
            columns_by_schedule[schedule_at(Place(rows.start, columns.start, m, n))].append(columns)
        for schedule, own in columns_by_schedule.items():
            rows_by_kind[schedule, tuple(own)].append(rows)
    return [
        Region(schedule, _indices(rows), _indices(list(own)))
        for (schedule, own), rows in rows_by_kind.items()
    ]


def _bands(plan: Plan, axis: str, size: int) -> list[range]:
    """Runs of rows, or of columns, within which the schedule cannot change."""
    edges = {0, size}
    if plan.stagger and plan.stagger.axis == axis:
        edges.update(range(0, size, plan.stagger.block))
    if plan.stream_k:
        edges.update(range(0, size, getattr(plan.stream_k, axis)))
    return [range(*ends) for ends in pairwise(sorted(edges))]


def _indices(bands: list[range]) -> Indices:
    if bands[-1].stop - bands[0].start == sum(map(len, bands)):
        return slice(bands[0].start, bands[-1].stop)
    return np.concatenate([np.arange(band.start, band.stop) for band in bands])
