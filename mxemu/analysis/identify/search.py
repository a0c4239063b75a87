"""The search. A candidate that fails on the whole result shows which outputs tell candidates apart.

Those outputs are the sample on which the others are tried. A random one would do for an fp32 result,
but after a cast to 16 bits nearly every candidate gets nearly every output right.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from mxemu.analysis.exact import ulp_distance
from mxemu.analysis.identify.space import chains_of
from mxemu.formats import Array, Format
from mxemu.ops.gemm import solve
from mxemu.ops.gemm.epilogue import finish
from mxemu.ops.gemm.problem import Problem, sample_places, working_format
from mxemu.ops.gemm.schedule import Words, merge, run_chains, runnable
from mxemu.ops.products import mfma
from mxemu.units.plan import Plan
from mxemu.units.record import Unit

# From a failed candidate's wrong outputs: two remove most of the others cheaply, then more are tried.
_SIEVES = (slice(0, 2), slice(2, 16))
# When nothing matches: (outputs in the sample, candidates kept) for each round of the ranking.
_HEATS = ((8, 256), (64, 32), (512, 8))
# Words of gathered operands in one batch of chains.
_BATCH_WORDS = 1 << 23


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
        """Of each candidate that was run on the whole."""
        self.telling: list[Array] = []

    def find(self, candidates: list[Candidate], most: int | None) -> tuple[list[Candidate], list[Candidate]]:
        """Up to `most` candidates that match on the whole, and the rest of those that no sample refuted."""
        alive = candidates[::-1]
        matches: list[Candidate] = []
        while alive and len(matches) != most:
            candidate = alive.pop()
            wrong = self._wrong_outputs(candidate)
            if not wrong.size:
                matches.append(candidate)
            for places in (wrong[sieve] for sieve in _SIEVES):
                if alive and places.size:
                    right = (self._sampled(alive, places) == self.expected[places]).all(axis=1)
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
            words, expected = self._sampled(candidates, pool[:size]), self.expected[pool[:size]]
            ulps = np.minimum(ulp_distance(words, expected, self.out), 2.0**64).sum(axis=1)
            ranking = np.lexsort((ulps, (words != expected).sum(axis=1)))
            candidates = [candidates[i] for i in np.sort(ranking[:kept])]
        for candidate in candidates:
            if candidate not in self.mismatches:
                self._wrong_outputs(candidate)
        return sorted(self.mismatches, key=lambda candidate: (self.mismatches[candidate], order[candidate]))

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

    def _sampled(self, candidates: list[Candidate], places: Array) -> Array:
        """words[candidate, place]. Plans that differ only in their merge share their chains."""
        sample = self.problem.at(places)
        words = np.empty((len(candidates), places.size), self.out.word_dtype)
        families = defaultdict(list)
        for index, candidate in enumerate(candidates):
            if candidate.call == "gemm":
                plan = candidate.plan
                families[id(candidate.units[0]), plan.input_rounding, plan.promote_every].append(index)
            else:
                words[index] = self._run(sample, candidate)
        batch = max(_BATCH_WORDS // max(places.size * sample.shape.k, 1), 1)
        for family in families.values():
            for start in range(0, len(family), batch):
                members = family[start : start + batch]
                plans = [candidates[index].plan for index in members]
                words[members] = self._run_family(sample, candidates[members[0]].units[0], plans)
        return words

    def _run_family(self, sample: Problem, unit: Unit, plans: list[Plan]) -> Array:
        shared = runnable(plans[0], unit, sample)
        operands = Words.of(sample, unit, shared.input_rounding)
        schedules = {id(chains): chains for chains in (chains_of(plan, sample.shape.k) for plan in plans)}
        every_chain = (chain for chains in schedules.values() for chain in chains)
        partials = run_chains(unit, operands, every_chain, shared.promote_every, self.threads)
        merged = [
            merge(plan, [partials[chain] for chain in chains_of(plan, sample.shape.k)].__getitem__)
            for plan in plans
        ]
        terms = sample.terms_for(unit).rounded(working_format(unit))
        return finish(np.array(merged), terms, sample.output(unit)).view(self.out.word_dtype)[..., 0, 0]
