"""A plan at work: each split's k gathered and run through the kernels, and the partial results merged."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from mxemu.errors import InputError
from mxemu.formats import FORMATS, FP32, TF32, Array, Format
from mxemu.kernels.engine import multiply
from mxemu.kernels.float_mode import ieee_mode
from mxemu.kernels.operands import Operands, Scales
from mxemu.ops.arrays import operand_words, round_to_words
from mxemu.ops.gemm.problem import Problem, working_format
from mxemu.ops.shapes import Dimensions
from mxemu.units.plan import MAX_LENGTH, Chain, Plan, chain_length
from mxemu.units.record import Unit

# Up to this many words of operands and results, a kernel call costs more than copying them does.
_WORTH_STACKING = 1 << 18
_ONE = np.ones((1, 1), np.float32)


class Words(NamedTuple):
    """A problem's operands in a unit's formats, and its block-wise scales in fp32."""

    a: Array
    b: Array
    scales: Scales | None
    batch: Dimensions

    @classmethod
    def of(cls, problem: Problem, unit: Unit, input_rounding: str | None, *, strict: bool = False) -> "Words":
        def single(x: Array, name: str) -> Array:
            return operand_words(x, FP32, name, strict=strict).view(np.float32)

        scales = problem.block_scales
        return cls(
            _input_words(problem.a, unit.a_format, "a", input_rounding, strict),
            _input_words(problem.b, unit.b_format, "b", input_rounding, strict),
            scales and Scales(single(scales.a, "scale_a"), single(scales.b, "scale_b"), scales.block),
            problem.shape.batch,
        )


def runnable(plan: Plan, unit: Unit, problem: Problem) -> Plan:
    """The plan, checked against the unit. Block-wise scales promote at least once a block."""
    if unit.scaling:
        raise InputError(
            f"gemm's scales are fp32 and are applied outside the unit; for {unit}, use mxemu.mfma"
        )
    if scales := problem.block_scales:
        if working_format(unit) is not FP32:
            raise InputError(f"block-wise scales are applied in fp32, and {unit} accumulates in fp64")
        if scales.block % unit.shape.k:
            raise InputError(
                f"scale_block's k = {scales.block} would cut an instruction in two: "
                f"it must be a multiple of K = {unit.shape.k} for {unit}"
            )
        if plan.promote_every is None:
            plan = plan.replace(promote_every=min(scales.block, MAX_LENGTH // unit.shape.k * unit.shape.k))
    plan.check_for(unit)
    return plan


def accumulate(unit: Unit, words: Words, plan: Plan, threads: int | None) -> Array:
    """The merged accumulators [..., M, N], in the working format."""
    (m, k), n = words.a.shape[-2:], words.b.shape[-1]
    chains = plan.chains(k)
    if math.prod(words.batch) * (m * n * plan.splits + (m + n) * k) <= _WORTH_STACKING:
        partials = run_chains([unit], words, chains, plan.promote_every, threads)
        return np.asarray(merge(plan, lambda split: partials[chains[split]])[0])

    def partial(split: int) -> Array:
        operands = _stack(words, [chains[split]], plan.promote_every, unit.shape.k)
        return np.asarray(_run(unit, operands, threads)[0])

    # One split at a time, so that memory does not grow with their number.
    return merge(plan, partial, in_place=True)


def run_chains(
    units: Sequence[Unit],
    words: Words,
    chains: Iterable[Chain],
    promote_every: int | None,
    threads: int | None,
) -> dict[Chain, Array]:
    """Each chain's partial results [unit, ..., M, N]. Chains of one length share a call of the kernel."""
    by_length = defaultdict(list)
    for chain in dict.fromkeys(chains):
        by_length[chain_length(chain)].append(chain)
    partials: dict[Chain, Array] = {}
    for stack in by_length.values():
        operands = _stack(words, stack, promote_every, math.lcm(*(unit.shape.k for unit in units)))
        partials.update(
            zip(stack, np.stack([_run(unit, operands, threads) for unit in units], 1), strict=True)
        )
    return partials


def merge(plan: Plan, partial: Callable[[int], Array], *, in_place: bool = False) -> Array:
    """The sum of every `partial(split)`, in the plan's order and formats. `in_place` overwrites them."""
    if plan.splits == 1:
        return partial(0)

    def add(x: Array, y: Array) -> Array:
        return np.asarray(np.add(x, y, out=x if in_place else None))

    with ieee_mode(), np.errstate(all="ignore"):
        slots = (
            reduce(add, (_through(partial(split), plan.partials) for split in splits))
            for splits in plan.merge_order()
        )
        total = _through(next(slots), plan.running_sum)
        for slot in slots:
            total = _through(add(total, slot), plan.running_sum)
    return total


def chain_ks(chain: Chain) -> Array:
    """The k at each place of a chain, and -1 where it is padded."""
    return _gathered(np.arange(1, max((run.stop for run in chain), default=0) + 1), chain, -1) - 1


def piece_blocks(chain: Chain, promote_every: int, block: int) -> Array:
    """Which block of scales each promoted piece of a chain takes."""
    ks = chain_ks(chain)
    # Only a first tile is padded, so padding belongs to the block of the k before it.
    ks = np.where(ks < 0, np.maximum.accumulate(ks), ks)
    blocks = ks // min(block, 1 << 62)
    firsts = blocks[::promote_every]
    strays = blocks != firsts[np.arange(blocks.size) // promote_every]
    if strays.any():
        stray = int(np.argmax(strays))
        raise InputError(
            f"the plan puts k = {ks[stray - 1]} and k = {ks[stray]} in one piece, but their scales "
            f"differ; choose a tile and promote_every that keep each piece within a scale block of {block}"
        )
    return np.asarray(firsts)


def _input_words(x: Array, fmt: Format, name: str, rounding: str | None, strict: bool) -> Array:
    words = operand_words(x, fmt, name, strict=strict)
    if fmt is TF32 and rounding not in (None, "rz"):
        return round_to_words(words.view(np.float32), TF32, name, rounding=rounding)
    return words


def _stack(words: Words, chains: list[Chain], promote_every: int | None, instruction_k: int) -> Operands:
    """Operands [chain, ...], for chains of one length."""
    m, n, depth = words.a.shape[-2], words.b.shape[-1], chain_length(chains[0])
    lead = (len(chains), *words.batch)

    def stacked(parts: list[Array], rows: int, columns: int) -> Array:
        x = parts[0][None] if len(parts) == 1 else np.array(parts)
        x = x.reshape(len(parts), *[1] * (len(lead) + 2 - x.ndim), *x.shape[1:])
        return np.broadcast_to(x, (*lead, rows, columns))

    promotion = None
    # Promoting a chain's only piece could change a -0 or a NaN's bits, and the epilogue forgets both.
    if promote_every and depth > (0 if words.scales else promote_every):
        length = min(promote_every, depth + -depth % instruction_k)
        count = -(-depth // length)
        left = right = [_ONE]
        if scales := words.scales:
            blocks = [piece_blocks(chain, length, scales.block) for chain in chains]
            left, right = [scales.a[..., own] for own in blocks], [scales.b[..., own, :] for own in blocks]
        promotion = Scales(stacked(left, m, count), stacked(right, count, n), length)
    a = stacked([_gathered(words.a, chain, -1) for chain in chains], m, depth)
    b = stacked([_gathered(words.b, chain, -2) for chain in chains], depth, n)
    return Operands(a, b, promotion=promotion)


def _run(unit: Unit, operands: Operands, threads: int | None) -> Array:
    """The products from +0, in the working format."""
    start, result = (FP32, FP32) if operands.promotion else (unit.c_format, unit.d_format)
    shape = (*operands.a.shape[:-1], operands.b.shape[-1])
    # The kernel copies a whole row of zeros faster than it repeats one.
    zeros = np.broadcast_to(np.zeros(shape[-1], start.word_dtype), shape)
    d = multiply(unit, operands, zeros, threads=threads)
    return d.view(result.dtype).astype(working_format(unit).dtype, copy=False)


def _gathered(x: Array, chain: Chain, axis: int) -> Array:
    """The chain's k along the last axis of x, or the one before. One run gives a view."""
    parts = []
    for start, stop, padding in chain or [(0, 0, 0)]:
        parts.append(x[..., start:stop] if axis == -1 else x[..., start:stop, :])
        if padding:
            parts.append(np.zeros((*x.shape[:axis], padding, *x.shape[x.ndim + axis + 1 :]), x.dtype))
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis)


def _through(x: Array, fmt: str | None) -> Array:
    """x rounded to nearest-even in a narrower format, and widened again."""
    return x if fmt is None else x.astype(FORMATS[fmt].dtype).astype(x.dtype)
