"""A call of `gemm` as data: the unit, the operands' words, each block's schedule, and the epilogue."""

import math
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from mxemu.blas.chains import Multiply, Words, check_schedule, routed, run_route
from mxemu.blas.epilogue import Epilogue
from mxemu.blas.libraries import input_rounding
from mxemu.blas.plan import Plan, checked_plan
from mxemu.blas.plan.building import unit_for
from mxemu.blas.problem import Problem
from mxemu.blas.regions import Region, in_blocks, regions_of
from mxemu.blas.sums import accumulate
from mxemu.errors import InputError
from mxemu.kernels import engine
from mxemu.model.formats import FP64, Array
from mxemu.model.schedule import Chain, OuterSum, Schedule, chains_in
from mxemu.model.units.unit import Unit, saturates
from mxemu.ops.shapes import refuse_oversized
from mxemu.tasks import available_cpus, run_all

if TYPE_CHECKING:
    from mxemu.kernels.gpu import Device

# Multiply-adds, below which threads and routes cost more than they save.
_LARGE_WORK = 1 << 23
# Listing a chain's k takes about as much memory as this many rows of float64.
_INDEX_ROWS = 4


class GemmJob(NamedTuple):
    """All that decides the bits of a call. `gemm` runs it, and `explain` and `error_bound` read it."""

    unit: Unit
    """The plan's own instruction, if it names one."""
    words: Words
    regions: list[Region]
    epilogue: Epilogue

    @classmethod
    def of(cls, problem: Problem, unit: Unit, plan: Plan | None, *, strict: bool = False) -> "GemmJob":
        """With no plan, the job is the library's own."""
        problem = problem.for_unit(unit)
        plan = problem.default_plan(unit) if plan is None else checked_plan(plan)
        epilogue = problem.epilogue(unit, plan, strict=strict)
        unit, plan = runnable(problem, unit, plan)
        regions = regions_of(problem, unit, plan)
        for region in regions:
            _refuse_oversized_padding(problem, region.schedule)
            check_schedule(problem, unit, region.schedule)
        # The accumulators and the result; in a sum, also a slot, a partial and their total.
        arrays = 2 if all(isinstance(region.schedule, Chain) for region in regions) else 4
        refuse_oversized(problem.shape.result, arrays * epilogue.working.dtype.itemsize)
        return cls(unit, Words.of(problem, unit, plan.input_rounding, strict=strict), regions, epilogue)

    def run(self, threads: int | None = None, device: "Device | None" = None) -> Array:
        """The result [..., M, N], in the output format's dtype.

        A large schedule makes many calls, so each thread takes a block of outputs through all of them and
        the epilogue. The kernel gets the threads that are left over.
        """
        unit, words, blocks, epilogue = self
        m, k = words.a.shape[-2:]
        n = words.b.shape[-1]
        shape = (*words.batch, m, n)
        if unit.d_format.is_integer and not saturates(unit) and not words.scales:
            blocks = [Region(Plan().schedule(unit, k))]  # sums that wrap are the same in any order

        # The GPU, and the BLAS behind integer units, share out their work themselves.
        is_large = not device and not unit.d_format.is_integer and math.prod(shape) * k >= _LARGE_WORK
        has_many_chains = len(blocks) > 1 or isinstance(blocks[0].schedule, OuterSum)
        routes: dict[Schedule, Array] = {}
        workers = 1
        if is_large and has_many_chains:
            words, routes = routed(unit, words, [block.schedule for block in blocks])
            if len(blocks) > 1 or not routes:
                threads = threads or available_cpus()
                blocks = in_blocks(blocks, m, n, threads)
                workers = min(threads, len(blocks))
                threads //= workers
        multiply = _multiplier(threads, device)

        def totals(words: Words, schedule: Schedule) -> Array:
            if routes:
                return run_route(unit, words, routes[schedule], multiply)
            return accumulate(unit, words, schedule, multiply)

        if len(blocks) == 1:
            return epilogue.finish(totals(words, blocks[0].schedule), in_place=True)
        result = np.empty(shape, epilogue.out.dtype)

        def compute(block: Region) -> None:
            part = totals(words.select(block.of_rows, block.of_columns), block.schedule)
            block.store(epilogue.at(shape, block.selector).finish(part, in_place=True), result)

        run_all(compute, blocks, workers)
        return result


def _multiplier(threads: int | None, device: "Device | None") -> Multiply:
    if device is None:
        return partial(engine.multiply, threads=threads)
    from mxemu.kernels import gpu

    return partial(gpu.multiply, device=device)


def _refuse_oversized_padding(problem: Problem, schedule: Schedule) -> None:
    """A short tile that is filled with zeros is copied whole, however long the tile."""
    batch, m, n, k, _ = problem.shape
    padding = max(chain.length for chain in chains_in(schedule)) - k
    if padding > 0:
        refuse_oversized((*batch, m + n + _INDEX_ROWS, padding), 8, "the plan's padding")


def runnable(problem: Problem, unit: Unit, plan: Plan) -> tuple[Unit, Plan]:
    """The unit that runs the plan, and the plan with nothing left to the library or to the scales.

    Its `input_rounding` is spelled out, and block-wise scales promote at least once a block.
    """
    if plan.input_rounding is None and (rounding := input_rounding(unit)):
        plan = plan.replace(input_rounding=rounding)
    unit = unit_for(plan, unit)
    problem = problem.for_unit(unit)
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
