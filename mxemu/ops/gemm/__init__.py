"""`gemm`: a whole library call, with its schedule and its epilogue."""

from typing import Any

import numpy as np

from mxemu.formats import Array
from mxemu.kernels.operands import spans
from mxemu.ops.arrays import checked_threads
from mxemu.ops.gemm.epilogue import finish
from mxemu.ops.gemm.problem import Problem, problem_of, working_format
from mxemu.ops.gemm.schedule import Words, accumulate, runnable
from mxemu.ops.shapes import refuse_oversized
from mxemu.ops.tensors import like_inputs
from mxemu.units.lookup import ArchLike, unit
from mxemu.units.plan import Plan, checked_plan
from mxemu.units.record import Unit

# Operands gathered at a time for a sample of the outputs.
_SAMPLED_OPERANDS = 1 << 22


def gemm(
    a: Any,
    b: Any,
    fmt: object,
    arch: ArchLike,
    *,
    plan: Plan | None = None,
    c: Any = None,
    alpha: Any = None,
    beta: Any = None,
    bias: Any = None,
    scale_a: Any = None,
    scale_b: Any = None,
    scale_block: tuple[int, int, int] | None = None,
    scale_out: Any = None,
    out: object = None,
    saturate: bool | None = None,
    acc: object = None,
    instruction: str | None = None,
    strict: bool = False,
    threads: int | None = None,
) -> Any:
    """alpha * scale_a * scale_b * (a @ b) + beta * c + bias, as a library computes it around a matrix unit.

    `plan` gives the order of k: by default one chain from +0, which c never enters. Then, in fp32:

        y = fma(accumulator, alpha * (scale_a * scale_b), +0)
        y = fma(beta, c, y)    unless beta is 0
        y = y + bias
        y = y * scale_out      only for an `out` of at most 8 bits

    and y is rounded to `out`, nearest-even. Factors default to 1, `out` to fp32, and `saturate` to whether
    `out` has at most 8 bits. For fp64 operands, read fp64 for fp32.

    scale_a is a scalar or [M, 1], and scale_b a scalar or [1, N]. With `scale_block=(m, n, k)` they are
    [ceil(M / m), ceil(K / k)] and [ceil(K / k), ceil(N / n)], and scale each promoted piece instead.
    c and bias broadcast to the result. The other arguments are as in `mfma`.
    """
    scales = {"scale_a": scale_a, "scale_b": scale_b, "scale_block": scale_block, "scale_out": scale_out}
    problem = problem_of(a, b, c, alpha=alpha, beta=beta, bias=bias, out=out, saturate=saturate, **scales)
    chosen = unit(arch, fmt, acc=acc, instruction=instruction)
    result = solve(problem, chosen, checked_plan(plan), strict=strict, threads=checked_threads(threads))
    return like_inputs(result, a, b, c)


def solve(
    problem: Problem, chosen: Unit, plan: Plan, *, strict: bool = False, threads: int | None = None
) -> Array:
    """The result of a checked problem, in the output format's dtype."""
    plan = runnable(plan, chosen, problem)
    output, working = problem.output(chosen), working_format(chosen)
    # The accumulators and the result; in a merge, also a slot, a partial and their sum.
    refuse_oversized(problem.shape.result, working.dtype.itemsize * (2 if plan.splits == 1 else 4))
    terms = problem.terms_for(chosen).rounded(working, strict=strict)
    words = Words.of(problem, chosen, plan.input_rounding, strict=strict)
    return finish(accumulate(chosen, words, plan, threads), terms, output).reshape(problem.shape.result)


def solve_at(
    problem: Problem,
    places: Array,
    chosen: Unit,
    plan: Plan,
    *,
    strict: bool = False,
    threads: int | None = None,
) -> Array:
    """The outputs at some flat indices of the result. Only their rows and columns are read."""
    result = np.empty(places.size, problem.output(chosen).format.dtype)
    for span in spans(places.size, max(_SAMPLED_OPERANDS // max(problem.shape.k, 1), 1)):
        result[span] = solve(problem.at(places[span]), chosen, plan, strict=strict, threads=threads)
    return result
