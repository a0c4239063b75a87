"""The error of a whole call: input conversion, the accumulators, and the epilogue up to its last cast."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from mxemu.analysis.bounds.balls import SLACK, ZERO, Ball, last_place_at, quantum_of
from mxemu.analysis.bounds.steps import power
from mxemu.analysis.bounds.sums import OperandSide, Start, accumulators, per_k
from mxemu.analysis.exact import as_float64, held_by_float64, word_values
from mxemu.analysis.request import given_epilogue
from mxemu.blas.chains import Words
from mxemu.blas.epilogue import Add, Cast, Epilogue, EpilogueTerms, Scale
from mxemu.blas.job import GemmJob
from mxemu.blas.plan import Plan
from mxemu.blas.plan.fields import ROUNDINGS
from mxemu.blas.problem import Problem, working_format
from mxemu.model.formats import FP64, TF32, Array, Format
from mxemu.model.units.unit import Unit
from mxemu.ops.arrays import operand_words


class Outcome(NamedTuple):
    """The outputs [..., M, N] before their last cast."""

    ball: Ball
    working: Format
    cast: Cast

    @property
    def casts(self) -> bool:
        return self.cast.format.bits < self.working.bits

    def bound(self) -> Array:
        """On the distance from the exact value, and from that value rounded to float64."""
        ball, (fmt, saturate, rounding) = self.ball, self.cast
        if self.casts or (saturate and not fmt.is_integer):
            ball = ball.rounded(fmt, rounding, saturate=saturate)
        error = (ball.error + (ball.error > 0) * last_place_at(ball.magnitude, FP64) / 2) * (1 + SLACK)
        return np.where(np.isfinite(ball.magnitude), error, np.inf)


def of_chain(problem: Problem, unit: Unit, *, strict: bool) -> Outcome:
    """For `mfma`, where c starts the one chain."""
    job = GemmJob.of(problem, unit, Plan(input_rounding="rz"), strict=strict)
    given = read = ZERO
    if (c := problem.terms.c) is not None:
        given, read = as_float64(held_by_float64(c, "c")), _converted(c, unit.c_format, "c", strict=strict)
    ball = _accumulators(problem, job, Start(read, ZERO, quantum_of(read)))
    ball = ball._replace(value=ball.value + (given - read)).widened(abs(given - read))
    return Outcome(ball, unit.d_format, Cast(unit.d_format, False))


def of_plan(problem: Problem, unit: Unit, plan: Plan | None, *, strict: bool) -> Outcome:
    """For `gemm`. With no plan, for the library's own."""
    plan = problem.default_plan(unit) if plan is None else plan
    job = GemmJob.of(problem, unit, plan, strict=strict)
    ball = _accumulators(problem, job, Start())
    return _finished(ball, unit, _wide_epilogue(problem, unit, plan), loose=False)


def of_any_order(problem: Problem, units: Sequence[Unit], *, strict: bool) -> Outcome:
    """For any kernel on one of these units: the largest error under each choice that a kernel has."""
    alike = defaultdict[tuple[str | None, object], dict[object, Unit]](dict)
    for unit in units:
        for rounding in ROUNDINGS if unit.a_format is TF32 else [None]:
            alike[rounding, OperandSide.reading(unit)][unit.datapath, unit.c_format] = unit
    outcomes = (
        _in_any_order(problem, [*own.values()], Plan(input_rounding=rounding), strict)
        for (rounding, _), own in alike.items()
    )
    return reduce(widest, outcomes)


def widest(one: Outcome, other: Outcome) -> Outcome:
    """What covers two outcomes of one problem."""
    return one._replace(ball=one.ball._replace(error=np.maximum(one.ball.error, other.ball.error)))


def given_operands(problem: Problem, unit: Unit) -> tuple[Array, Array]:
    """a and b transposed, in float64, each times its scales along K."""
    problem = problem.for_unit(unit)
    a, b = as_float64(held_by_float64(problem.a, "a")), as_float64(held_by_float64(problem.b, "b")).mT
    if scales := problem.block_scales:
        left, right, block = as_float64(scales.a), as_float64(scales.b), scales.block
    elif problem.unit_scales and unit.scaling:
        # The unit ignores the sign of a ue4m3 scale.
        (left, right), block = (abs(as_float64(x)) for x in problem.unit_scales), unit.scaling.block
    else:
        return a, b
    return a * per_k(left, block, problem.shape.k), b * per_k(right.mT, block, problem.shape.k)


def affine(problem: Problem, unit: Unit, plan: Plan) -> tuple[Array, Array]:
    """The epilogue without its roundings is gain * accumulator + offset."""
    gain, offset = ZERO + 1, ZERO
    for step in _wide_epilogue(problem, unit, plan).steps:
        if isinstance(step, Scale):
            gain, offset = (reduce(np.multiply, step.factors, x) for x in (gain, offset))
        elif isinstance(step, Add):
            offset = offset + step.addend * (1 if step.weight is None else step.weight)
    return gain, offset


def _in_any_order(problem: Problem, units: list[Unit], plan: Plan, strict: bool) -> Outcome:
    unit = units[0]
    words = Words.of(problem, unit, plan.input_rounding, strict=strict)
    epilogue = _wide_epilogue(problem, unit, plan)
    if strict:
        problem.terms_for(unit).rounded(epilogue.working, strict=True)
    block = words.scales.block if words.scales else None

    def shuffled(a: OperandSide, b: OperandSide) -> Ball:
        return accumulators(units, a, b, None, block, _possible_start(epilogue))

    ball = _with_conversion(problem, unit, words, shuffled)
    outcome = _finished(ball, unit, epilogue, loose=True)
    if not outcome.casts or epilogue.out.bits <= 8:
        return outcome
    for late in ("c", "bias"):
        if getattr(problem.terms, late) is not None:
            unfused = _wide_epilogue(problem, unit, plan.replace(after_cast=late))
            outcome = widest(outcome, _finished(ball, unit, unfused, loose=True))
    return outcome


def _possible_start(epilogue: Epilogue) -> Start:
    """A kernel may load c or the bias into its accumulators before the first product."""
    gain, room, quantum = ZERO + 1, ZERO, ZERO + np.inf
    for step in epilogue.steps:
        if isinstance(step, Scale):
            gain = reduce(np.multiply, step.factors, gain)
        elif isinstance(step, Add):
            addend = np.where(gain == 0, 0, step.addend * (1 if step.weight is None else step.weight) / gain)
            room, quantum = room + abs(addend) * (1 + 2.0**-7), np.minimum(quantum, quantum_of(addend))
    return Start(ZERO, room, quantum)


def _accumulators(problem: Problem, job: GemmJob, start: Start) -> Ball:
    unit, words, regions, _ = job
    block = words.scales.block if words.scales else None

    def by_region(a: OperandSide, b: OperandSide) -> Ball:
        if len(regions) == 1:
            return accumulators([unit], a, b, regions[0].schedule, block, start)
        whole = Ball(*np.empty((3, *problem.shape.batch, problem.shape.m, problem.shape.n)))
        for region in regions:
            own = a.map(region.of_rows), OperandSide._make(region.of_columns(x.mT).mT for x in b)
            for array, part in zip(whole, accumulators([unit], *own, region.schedule, block), strict=True):
                array[region.selector] = part
        return whole

    return _with_conversion(problem, unit, words, by_region)


def _with_conversion(
    problem: Problem, unit: Unit, words: Words, summed: Callable[[OperandSide, OperandSide], Ball]
) -> Ball:
    """The accumulators, measured from the operands as they were given. What conversion does is known."""
    left, right = OperandSide.of(words, unit, "a"), OperandSide.of(words, unit, "b")
    ball, (a, b) = summed(left, right), given_operands(problem, unit)
    if not words.scales and np.array_equal(a, left.values) and np.array_equal(b, right.values):
        return ball
    read_a, read_b = (
        side.values * per_k(side.scales, words.scales.block, problem.shape.k) if words.scales else side.values
        for side in (left, right)
    )
    shift, mass = a @ b.mT - read_a @ read_b.mT, abs(a) @ abs(b).mT + ball.mass
    doubt = (problem.shape.k + 4) * (2.0**-52 * mass + power(FP64.emin))
    return Ball(ball.value + shift, mass, ball.error + abs(shift) + doubt)


def _wide_epilogue(problem: Problem, unit: Unit, plan: Plan) -> Epilogue:
    problem = problem.for_unit(unit)
    terms = problem.terms._asdict().items()
    wide = EpilogueTerms._make(x if x is None else as_float64(held_by_float64(x, name)) for name, x in terms)
    out = problem.output(unit).format
    return given_epilogue(problem._replace(terms=wide, out=out), unit, plan)


def _finished(ball: Ball, unit: Unit, epilogue: Epilogue, *, loose: bool) -> Outcome:
    """`loose` allows for the steps in another order, fused or not."""
    working, (*steps, last) = epilogue

    def term(x: Array) -> Ball:
        return Ball.around(x, _converted(x, working, "the epilogue", strict=False))

    def product(x: Ball, y: Ball) -> Ball:
        return x.times(y).rounded(working)

    if working is not working_format(unit):
        ball = ball.rounded(working)
    for step in steps:
        match step:
            case Add("zero", _, _):
                continue
            case Add(_, addend, weight):
                ball = ball.plus(term(addend) if weight is None else term(addend).times(term(weight)))
                ball = ball.rounded(working)
            case Scale(_, factors, _):
                ball = product(ball, reduce(product, map(term, reversed(factors))))
            case Cast(fmt, saturate, rounding):
                ball = ball.rounded(fmt, rounding, saturate=saturate)
        if loose and not working.is_integer:
            ball = ball.widened((ball.mass + ball.error) * 2.0 ** (1 - working.fraction_bits))
    assert isinstance(last, Cast)
    return Outcome(ball, working, last)


def _converted(x: Array, fmt: Format, name: str, *, strict: bool) -> Array:
    return word_values(operand_words(x, fmt, name, strict=strict), fmt)
