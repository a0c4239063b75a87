"""The search. A candidate that fails on the whole result shows which outputs tell candidates apart.

Those outputs are the sample on which the others are tried. A random one would do for an fp32 result,
but after a cast to 16 bits nearly every candidate gets nearly every output right.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator
from itertools import compress
from typing import NamedTuple

import numpy as np

from mxemu.analysis.exact import ulp_distance
from mxemu.analysis.identify.space import chains_of
from mxemu.formats import Array, Format
from mxemu.kernels.operands import spans
from mxemu.ops.gemm import solve
from mxemu.ops.gemm.epilogue import finish
from mxemu.ops.gemm.problem import Problem, sample_places, working_format
from mxemu.ops.gemm.schedule import Words, merge, run_chains, runnable
from mxemu.ops.products import mfma
from mxemu.units.plan import Chain, Plan
from mxemu.units.record import Unit

# From a failed candidate's wrong outputs: two remove most of the others cheaply, then more are tried.
_SIEVES = (slice(0, 2), slice(2, 16))
# When nothing matches: (outputs in the sample, candidates kept) for each round of the ranking.
_HEATS = ((8, 256), (64, 32), (512, 8))
# Words of operands and results in one batch.
_BATCH_WORDS = 1 << 23
# After this many matches the data evidently tell little apart, and a small result is confirmed in bulk.
_MANY_MATCHES, _SMALL_RESULT = 16, 1 << 12


class Candidate(NamedTuple):
    units: tuple[Unit, ...]
    """They compute the same under this plan."""
    plan: Plan
    call: str


class Search:
    def __init__(
        self, problem: Problem, expected: Array, out: Format, seed: int, threads: int | None
    ) -> None:
        self.problem, self.expected, self.out = problem, expected.reshape(-1), out
        self.seed, self.threads = seed, threads
        self.mismatches: dict[Candidate, int] = {}
        """Of each candidate that was run by itself on the whole."""
        self.telling: list[Array] = []

    def find(self, candidates: list[Candidate], most: int | None) -> tuple[list[Candidate], list[Candidate]]:
        """Up to `most` candidates that match on the whole, and the rest of those that no sample refuted."""
        alive = candidates[::-1]
        matches: list[Candidate] = []
        while alive and len(matches) != most:
            if len(matches) == _MANY_MATCHES and self.expected.size <= _SMALL_RESULT:
                rest, room = alive[::-1], len(alive) if most is None else most - len(matches)
                return matches + list(self._confirmed(rest[:room])), rest[room:]
            candidate = alive.pop()
            wrong = self._wrong_outputs(candidate)
            if not wrong.size:
                matches.append(candidate)
            for places in (wrong[sieve] for sieve in _SIEVES):
                if alive and places.size:
                    right = (self._outputs(alive, self.problem.at(places)) == self.expected[places]).all(
                        axis=1
                    )
                    alive = [alive[i] for i in np.flatnonzero(right)]
        return matches, alive[::-1]

    def nearest(self, candidates: list[Candidate]) -> list[Candidate]:
        """Run the best on a sample on the whole too. Return all that were run on it, best first."""
        random = sample_places(self.expected.shape, _HEATS[-1][0], self.seed)
        # Taking from each failure in turn keeps one candidate's faults from filling the sample.
        turns = [place for i in range(_HEATS[-1][0]) for wrong in self.telling for place in wrong[i : i + 1]]
        pool = np.array(list(dict.fromkeys([*turns, *random])))
        order = {candidate: index for index, candidate in enumerate(candidates)}
        for size, kept in _HEATS:
            words, expected = (
                self._outputs(candidates, self.problem.at(pool[:size])),
                self.expected[pool[:size]],
            )
            ulps = np.minimum(ulp_distance(words, expected, self.out), 2.0**64).sum(axis=1)
            ranking = np.lexsort((ulps, (words != expected).sum(axis=1)))
            candidates = [candidates[i] for i in np.sort(ranking[:kept])]
        for candidate in candidates:
            if candidate not in self.mismatches:
                self._wrong_outputs(candidate)
        return sorted(self.mismatches, key=lambda candidate: (self.mismatches[candidate], order[candidate]))

    def _confirmed(self, candidates: list[Candidate]) -> Iterator[Candidate]:
        for span in spans(len(candidates), _BATCH_WORDS // self.expected.size):
            right = (self._outputs(candidates[span], self.problem) == self.expected).all(axis=1)
            yield from compress(candidates[span], right)

    def _wrong_outputs(self, candidate: Candidate) -> Array:
        """Run a candidate on the whole. Return some of the outputs that it gets wrong, in random order."""
        wrong = np.flatnonzero(self._run(self.problem, candidate) != self.expected)
        self.mismatches[candidate] = wrong.size
        if wrong.size:
            wrong = wrong[sample_places(wrong.shape, _HEATS[-1][0], self.seed)]
            self.telling.append(wrong)
        return wrong

    def _run(self, problem: Problem, candidate: Candidate) -> Array:
        unit, plan = candidate.units[0], candidate.plan
        if candidate.call == "gemm":
            result = solve(problem, unit, plan, threads=self.threads)
        else:
            words = Words.of(problem, unit, plan.input_rounding)
            a, b = words.a.view(unit.a_format.dtype), words.b.view(unit.b_format.dtype)
            result = mfma(a, b, problem.terms.c, None, unit, threads=self.threads)
        return result.reshape(-1).view(self.out.word_dtype)

    def _outputs(self, candidates: list[Candidate], problem: Problem) -> Array:
        """words[candidate, output]. Units that run the same plans share the gathering and the merges."""
        words = np.empty((len(candidates), math.prod(problem.shape.result)), self.out.word_dtype)
        families: dict[Hashable, list[int]] = defaultdict(list)
        for index, (units, plan, call) in enumerate(candidates):
            if call == "gemm":
                families[id(units[0]), plan.input_rounding, plan.promote_every].append(index)
            else:
                words[index] = self._run(problem, candidates[index])
        grids: dict[tuple[tuple[Plan, ...], Hashable], list[list[int]]] = defaultdict(list)
        for family in families.values():
            unit = candidates[family[0]].units[0]
            reading = unit.a_format, unit.b_format, problem.output(unit).format
            grids[tuple(candidates[index].plan for index in family), reading].append(family)
        for (plans, _), grid in grids.items():
            units = tuple(candidates[family[0]].units[0] for family in grid)
            for column, outputs in self._run_grid(problem, units, plans):
                words[[family[column] for family in grid]] = outputs
        return words

    def _run_grid(
        self, problem: Problem, units: tuple[Unit, ...], plans: tuple[Plan, ...]
    ) -> Iterator[tuple[int, Array]]:
        """Each plan's index and its words[unit, output]. Plans that differ in their merge share chains."""
        shared = runnable(plans[0], units[0], problem)
        operands = Words.of(problem, units[0], shared.input_rounding)
        terms = problem.terms_for(units[0]).rounded(working_format(units[0]))
        batch, m, n, k, _ = problem.shape
        schedules: dict[int, tuple[list[Chain], list[int]]] = {}
        for index, plan in enumerate(plans):
            chains = chains_of(plan, k)
            schedules.setdefault(id(chains), (chains, []))[1].append(index)
        size = math.prod(batch) * ((m + n) * k + m * n * len(units) * max(plan.splits for plan in plans))
        listed = list(schedules.values())
        for span in spans(len(listed), max(_BATCH_WORDS // size, 1)):
            every_chain = (chain for chains, _ in listed[span] for chain in chains)
            partials = run_chains(units, operands, every_chain, shared.promote_every, self.threads)
            merged: dict[int, Array] = {}
            for chains, members in listed[span]:
                own = [partials[chain] for chain in chains]
                merged |= {index: merge(plans[index], own.__getitem__) for index in members}
            outputs = finish(np.array([*merged.values()]), terms, problem.output(units[0]))
            yield from zip(
                merged, outputs.view(self.out.word_dtype).reshape(len(merged), len(units), -1), strict=True
            )
