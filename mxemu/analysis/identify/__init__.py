"""`identify`: which units, input conversions and plans reproduce a GPU's output."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from mxemu.analysis.identify import space
from mxemu.analysis.identify.grid import Candidate, Grid
from mxemu.analysis.identify.outputs import expected_words, output_format, sampled
from mxemu.analysis.identify.report import Identification, Match
from mxemu.analysis.identify.rounds import Rounds
from mxemu.analysis.identify.search import Search
from mxemu.analysis.identify.staggers import find_staggers
from mxemu.analysis.identify.units import able_units, candidate_units
from mxemu.errors import InputError, checked_count
from mxemu.formats import FormatsLike
from mxemu.ops.arrays import as_array, checked_threads
from mxemu.ops.gemm import is_scaled
from mxemu.ops.gemm.problem import problem_of
from mxemu.units.lookup import ArchLike, is_capability
from mxemu.units.plan import Plan, checked_plan
from mxemu.units.plan.fields import MAX_SPLITS

__all__ = ["Identification", "Match", "identify"]

_NEAREST = 5
# Multiply-adds spent on confirming matches, unless the search is exhaustive. Some are always confirmed.
_CONFIRMATION_WORK = 1 << 35
_ALWAYS_CONFIRMED = 32


def identify(
    a: Any,
    b: Any,
    c: Any,
    d: Any,
    fmt: FormatsLike,
    *,
    arch: ArchLike | Sequence[ArchLike] | None = None,
    plan: Plan | Sequence[Plan] | None = None,
    at: tuple[Any, ...] | None = None,
    max_splits: int = 32,
    exhaustive: bool = False,
    seed: int = 0,
    acc: FormatsLike | None = None,
    instruction: str | None = None,
    strict: bool = False,
    threads: int | None = None,
    **keywords: Any,
) -> Identification:
    """Find the units and plans under which a @ b + c has exactly the bits of d.

    It takes `gemm`'s keywords; `out` defaults to the format of d. `arch`, `instruction`, `acc` and `plan`
    narrow the search, and `arch` and `plan` can also be lists, with units and plans of your own.
    If d holds only some outputs, `at=(rows, columns)` says which: d is `result[rows, columns]`.

    Rarer kinds of plan are tried only while nothing matches. Where the data let very many candidates
    match, only `exhaustive` confirms them all.

    Returns the matches, or else the nearest misses and a diagnosis. Raises `InputError` if d has another
    shape than the product or is not in its format, or if no unit or no given plan can run the product.
    """
    result, archs, plans = as_array(d, "d"), _listed(arch, "arch"), _listed(plan, "plan")
    out = output_format(result, fmt, keywords.pop("out", None))
    problem = problem_of(a, b, c, scaled=any(map(is_scaled, archs or ())), out=out, **keywords)
    if at is not None:
        problem, result = sampled(problem, at, result), result.reshape(-1)
    if result.shape != problem.shape.result or not result.size:
        raise InputError(
            f"d has shape {result.shape} and a @ b {problem.shape.result}: they must be equal, and not empty"
        )
    expected = expected_words(result, out)
    if problem.kept is not None and instruction is None:
        instruction = "sparse"
    claimed, narrower = candidate_units(problem, archs, fmt, acc, instruction, out)
    units = able_units(claimed + narrower, problem, strict)
    rounds = Rounds(problem, units, out, checked_count("max_splits", max_splits, 1, MAX_SPLITS))

    search = Search(problem, expected, out, seed, checked_threads(threads))
    work = result.size * max(problem.shape.k, 1)
    most = math.inf if exhaustive else max(_CONFIRMATION_WORK // work, _ALWAYS_CONFIRMED)
    if plans is None:
        found, first = search.confirm(rounds.chains(expected)), rounds.plain(space.common)
    else:
        found, first = [], rounds.given([checked_plan(each) for each in plans])
    found += _matches(search, first, most)
    if not found and plans is None:
        found = next(filter(None, _rarer(search, rounds, first, most, cores=instruction is None)), [])
    near = [] if found else search.nearest(first)[:_NEAREST]
    matches, nearest = (
        [Match(unit, x.plan, search.mismatches.get(x, 0), x.call) for x in chosen for unit in x.units]
        for chosen in (found, near)
    )
    return Identification(matches, nearest, result.size, search.tried, search.unconfirmed)


def _rarer(
    search: Search, rounds: Rounds, first: list[Grid], most: float, *, cores: bool
) -> Iterator[list[Candidate]]:
    """The matches of each later round."""
    bases = list(first)
    for make, kind in (
        (rounds.with_lanes, space.few_tensile),
        (rounds.plain, space.cutlass),
        (rounds.with_lanes, space.rotated),
        (rounds.with_lanes, space.many_tensile),
    ):
        yield _matches(search, grids := make(kind), most)
        bases += grids
    yield _matches(search, rounds.on_cores() if cores else [], most)
    yield find_staggers(search, bases)
    yield _matches(search, rounds.with_lanes(space.streamed), most)


def _matches(search: Search, grids: list[Grid], most: float) -> list[Candidate]:
    return [match for grid in grids for match in search.find(grid, most)]


def _listed(choice: Any, name: str) -> list[Any] | None:
    if isinstance(choice, list | tuple) and not choice:
        raise InputError(f"{name} is empty; leave it out to search them all")
    return (
        None
        if choice is None
        else list(choice)
        if isinstance(choice, list | tuple) and not is_capability(choice)
        else [choice]
    )
