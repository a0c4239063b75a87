"""`identify`: which units, input conversions and plans reproduce a GPU's output."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, product
from typing import Any, NamedTuple

from mxemu.analysis.identify.search import Candidate, Search
from mxemu.analysis.identify.space import alike, candidate_plans, candidate_units, chains_of
from mxemu.errors import InputError, checked_count
from mxemu.formats import BF16, FP16, FP32, FP64, TF32, Array, Format, format_named, format_of_dtype
from mxemu.ops.arrays import as_array, checked_threads, operand_words
from mxemu.ops.gemm.problem import Problem, problem_of
from mxemu.ops.gemm.schedule import Words, piece_blocks, runnable
from mxemu.units.lookup import ArchLike
from mxemu.units.plan import INPUT_ROUNDINGS, MAX_SPLITS, Plan, checked_plan
from mxemu.units.record import Unit

_NEAREST = 5
_LINES_SHOWN = 12
# Multiply-adds spent on confirming matches, unless the search is exhaustive. Some are always confirmed.
_CONFIRMATION_WORK = 1 << 35
_ALWAYS_CONFIRMED = 32


class Match(NamedTuple):
    unit: Unit
    plan: Plan
    mismatches: int
    """On the whole result."""
    call: str
    """Either "gemm", or "mfma" if c starts the chain; the plan then gives only the input rounding."""


@dataclass(frozen=True, repr=False)
class Identification:
    matches: list[Match]
    """What reproduces every bit, simplest plan first. Of plans with the same additions, one is listed."""
    nearest: list[Match]
    """If nothing does, the best that was found, fewest mismatches first."""
    outputs: int
    tried: int
    """How many different computations were candidates."""
    unconfirmed: int
    """How many of them were left untried on the whole, because so many matched already."""

    def __repr__(self) -> str:
        groups = defaultdict(list)
        for match in self.matches or self.nearest:
            groups[match.call, match.plan, match.mismatches, match.unit.formats_label].append(match.unit)
        verdict = "Exact matches" if self.matches else "No match. Nearest misses"
        lines = [f"{verdict} on {self.outputs:,} outputs, from {self.tried:,} candidates:"]
        for (call, plan, mismatches, formats), units in islice(groups.items(), _LINES_SHOWN):
            missed = f"{mismatches:,} wrong: " if mismatches else ""
            lines.append(f"  {missed}{call}, {formats}, {plan}")
            lines += [f"    {line}" for line in _unit_lines(units)]
        if len(groups) > _LINES_SHOWN:
            lines.append(
                f"  and {len(groups) - _LINES_SHOWN:,} more plans: these data tell few candidates apart"
            )
        if self.unconfirmed:
            lines.append(f"  {self.unconfirmed:,} more may match; exhaustive=True tries them on the whole")
        return "\n".join(lines)


def identify(
    a: Any,
    b: Any,
    c: Any,
    d: Any,
    fmt: object,
    *,
    arch: ArchLike | Sequence[ArchLike] | None = None,
    plan: Plan | Sequence[Plan] | None = None,
    max_splits: int = 32,
    exhaustive: bool = False,
    seed: int = 0,
    acc: object = None,
    instruction: str | None = None,
    strict: bool = False,
    threads: int | None = None,
    **keywords: Any,
) -> Identification:
    """Find the units and plans under which a @ b + c has exactly the bits of d.

    It takes `gemm`'s keywords; `out` defaults to the format of d. `arch`, `instruction`, `acc` and `plan`
    narrow the search, and `arch` and `plan` can also be lists, with units and plans of your own.
    Where the data let very many candidates match, only `exhaustive` confirms them all.
    """
    result = as_array(d, "d")
    out = _output_format(result, fmt, keywords.pop("out", None))
    problem = problem_of(a, b, c, out=out, **keywords)
    if result.shape != problem.shape.result or not result.size:
        raise InputError(
            f"d has shape {result.shape} and a @ b {problem.shape.result}: they must be equal, and not empty"
        )
    expected = _expected_words(result, out)

    units = candidate_units(_listed(arch, "arch"), fmt, acc, instruction, out)
    units = _able(units, problem, strict)
    plans = _listed(plan, "plan")
    candidates: list[Candidate] = []
    if plans is None and all(value is None for value in keywords.values()):
        candidates += _chain_candidates(problem, units, expected, out)
    if plans is None:
        narrow = out.name if out in (FP16, BF16) else None
        plans = candidate_plans(
            problem.shape.k, checked_count("max_splits", max_splits, 1, MAX_SPLITS), narrow
        )
    candidates += _gemm_candidates(problem, units, [checked_plan(each) for each in plans])

    search = Search(problem, expected, out, seed, checked_threads(threads))
    work = math.prod(problem.shape.result) * max(problem.shape.k, 1)
    found, left = search.find(
        candidates, None if exhaustive else max(_CONFIRMATION_WORK // work, _ALWAYS_CONFIRMED)
    )
    near = [] if found else search.nearest(candidates)[:_NEAREST]
    matches, nearest = (
        [Match(unit, x.plan, search.mismatches.get(x, 0), x.call) for x in chosen for unit in x.units]
        for chosen in (found, near)
    )
    return Identification(matches, nearest, result.size, len(candidates), len(left))


def _listed(choice: Any, name: str) -> list[Any] | None:
    if isinstance(choice, list | tuple) and not choice:
        raise InputError(f"{name} is empty; leave it out to search them all")
    return None if choice is None else list(choice) if isinstance(choice, list | tuple) else [choice]


def _output_format(d: Array, fmt: object, out: object) -> Format:
    own = format_of_dtype(d.dtype)
    if out is not None:
        # "fp8" and "bf8" are the chip's own, which only d's dtype can tell.
        return format_named(out, (own, own) if own and own.bits == 8 else None)
    if own in (FP64, None):
        # Text files and lists give float64, whatever the GPU wrote.
        named = fmt[0] if isinstance(fmt, tuple | list) and fmt else fmt
        return FP64 if format_named(named, (FP32, FP32)) is FP64 else FP32
    assert own is not None
    return own


def _expected_words(d: Array, out: Format) -> Array:
    try:
        return operand_words(d, out, "d", strict=True)
    except InputError as error:
        raise InputError(
            f"d holds values that are not {out} numbers; give the GPU's own output, and its format as out="
        ) from error


def _able(units: list[Unit], problem: Problem, strict: bool) -> list[Unit]:
    """The units whose formats can take the operands."""
    refusals: dict[tuple[Format, Format], InputError | None] = {}
    for unit in units:
        if (inputs := (unit.a_format, unit.b_format)) not in refusals:
            refusals[inputs] = None
            try:
                Words.of(problem, unit, None, strict=strict)
            except InputError as refusal:
                refusals[inputs] = refusal
    able = [unit for unit in units if not refusals[unit.a_format, unit.b_format]]
    if not able:
        raise next(refusal for refusal in refusals.values() if refusal)
    return able


def _roundings(problem: Problem, unit: Unit) -> Sequence[str | None]:
    """The input roundings that can differ on these operands."""
    if unit.a_format is not TF32:
        return [None]
    words = Words.of(problem, unit, None)
    return INPUT_ROUNDINGS if any((x % (1 << TF32.padding_bits)).any() for x in words[:2]) else [None]


def _chain_candidates(
    problem: Problem, units: list[Unit], expected: Array, out: Format
) -> Iterator[Candidate]:
    # Without a c, a bare chain differs from the plain plan only in keeping a -0 and its own NaN.
    if problem.terms.c is None and not (out.is_nan(expected) | (expected == out.sign_mask)).any():
        return
    for group in alike([unit for unit in units if unit.d_format is out and not unit.scaling], same_k=True):
        for rounding in _roundings(problem, group[0]):
            yield Candidate(tuple(group), Plan(input_rounding=rounding), "mfma")


def _gemm_candidates(problem: Problem, units: list[Unit], plans: list[Plan]) -> list[Candidate]:
    groups = [(group, _roundings(problem, group[0])) for group in alike(units, same_k=False)]
    candidates, refusal = [], None
    for plan, (group, roundings) in product(plans, groups):
        able = []
        for unit in group:
            try:
                _check(plan, unit, problem)
                able.append(unit)
            except InputError as error:
                refusal = refusal or error
        for rounding in roundings if able and plan.input_rounding is None else [None] * bool(able):
            rounded = plan.replace(input_rounding=rounding) if rounding else plan
            candidates.append(Candidate(tuple(able), rounded, "gemm"))
    if refusal and not candidates:
        raise refusal
    return candidates


def _check(plan: Plan, unit: Unit, problem: Problem) -> None:
    length = runnable(plan, unit, problem).promote_every
    if problem.block_scales and length:
        for chain in chains_of(plan, problem.shape.k):
            piece_blocks(chain, length, problem.block_scales.block)


def _unit_lines(units: list[Unit]) -> list[str]:
    instructions = defaultdict(list)
    for unit in units:
        instructions["custom " * unit.custom + unit.arch].append(unit.instruction)
    return [
        f"{arch}: {', '.join(names[:3])}" + f" and {len(names) - 3} more" * (len(names) > 3)
        for arch, names in instructions.items()
    ]
