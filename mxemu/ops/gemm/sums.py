"""A schedule's sums: the results of its chains, added up outside the unit."""

import math
from collections.abc import Callable

import numpy as np

from mxemu.formats import FP32, Array, Format
from mxemu.kernels.float_mode import ieee_mode
from mxemu.kernels.operands import Operands
from mxemu.ops.gemm.chains import Multiply, Words, run_chains
from mxemu.ops.gemm.problem import working_format
from mxemu.units.plan.schedule import Chain, Schedule, Sum, chain_of, chains_in
from mxemu.units.record import Unit

# Up to this many words of operands and results, a kernel call costs more than copying them does.
_WORTH_STACKING = 1 << 18
# Ctrl-C has to wait for a whole piece, and longer ones gain nothing by sharing a call.
_LONGEST_PIECE = 1 << 10


def accumulate(unit: Unit, words: Words, schedule: Schedule, multiply: Multiply) -> Array:
    """The accumulators [..., M, N] that the schedule gives."""
    (m, k), n = words.a.shape[-2:], words.b.shape[-1]
    chains = list(chains_in(schedule))
    if math.prod(words.batch) * (m * n * len(chains) + (m + n) * k) <= _WORTH_STACKING:
        return np.asarray(add_up(schedule, run_chains([unit], words, chains, multiply).__getitem__)[0])
    return _in_turn(unit, words, schedule, multiply)


def _in_turn(unit: Unit, words: Words, node: Schedule, multiply: Multiply) -> Array:
    """One call at a time, so that memory does not grow with the number of chains."""

    def run(chain: Chain, total: Array | None = None) -> Array:
        def from_total(unit: Unit, operands: Operands, zeros: Array) -> Array:
            return multiply(unit, operands, zeros if total is None else total[None].view(np.uint32))

        return np.asarray(run_chains([unit], words, [chain], from_total)[chain][0])

    if isinstance(node, Chain) or node.format or words.scales or working_format(unit) is not FP32:
        return add_up(node, run, in_place=True)
    total = None
    # To add chains to an fp32 total is to promote them, which the kernel does while they are in the cache.
    for terms in _as_pieces(node, math.lcm(unit.shape.k, unit.scaling.block if unit.scaling else 1)):
        if len(terms) > 1:
            chains = list(chains_in(Sum(tuple(terms))))
            total = run(chain_of((x for chain in chains for x in chain.tiles), chains[0].length), total)
        else:
            part = _in_turn(unit, words, terms[0], multiply)
            with ieee_mode(), np.errstate(all="ignore"):
                total = part if total is None else np.add(total, part, out=total)
    assert total is not None
    return total


def _as_pieces(node: Sum, step: int) -> list[list[Schedule]]:
    """The terms, in runs that could be one promoted chain's pieces: of one length, or the last shorter."""

    def length(term: Schedule) -> int:
        size = term.length if isinstance(term, Chain) and not term.promote_every else 0
        return 0 if size % step or size > _LONGEST_PIECE else size

    runs = [[node.terms[0]]]
    for term in node.terms[1:]:
        if 0 < length(term) <= length(runs[-1][-1]) == length(runs[-1][0]):
            runs[-1].append(term)
        else:
            runs.append([term])
    return runs


def add_up(schedule: Schedule, partial: Callable[[Chain], Array], *, in_place: bool = False) -> Array:
    """The schedule's sum of every `partial(chain)`. `in_place` overwrites them."""

    def value(node: Schedule) -> Array:
        if isinstance(node, Chain):
            return partial(node)
        total = _through(value(node.terms[0]), node.format)
        for term in node.terms[1:]:
            total = _through(np.add(total, value(term), out=total if in_place else None), node.format)
        return total

    with ieee_mode(), np.errstate(all="ignore"):
        return value(schedule)


def _through(x: Array, fmt: Format | None) -> Array:
    """x rounded to nearest-even in a narrower format, and widened again."""
    return x if fmt is None else x.astype(fmt.dtype).astype(x.dtype)
