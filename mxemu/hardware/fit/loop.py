"""The part of the loop that every source of answers shares: fit, look for a refutation, and fit again."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from mxemu.hardware.answers.sets import Answers
from mxemu.hardware.cases.dot_products import Cases, Signature, emulate
from mxemu.hardware.fit.discovery.search import Clues
from mxemu.hardware.fit.fitter import Fitter
from mxemu.hardware.fit.pool import MISS, Pool, Variants
from mxemu.hardware.fit.result import Counterexample, Fit, Turn
from mxemu.hardware.fit.shrink import sparsest
from mxemu.model.formats import Array
from mxemu.model.units.unit import Unit
from mxemu.tasks import Progress

EXAMPLES = 8
"""How many mismatches of one batch are shrunk, learned from or reported."""

# Each search tries harder than the one before, and has simpler cases to go by.
_SEARCHES_BEFORE_GIVING_UP = 3
# A rival stops being run on some cases once it has missed about so many of them.
_REFUTATIONS_PER_RIVAL = 16
# A pool holds its cases decoded, which takes many times their memory.
_CASES_PER_POOL = 8192


class NoModelError(Exception):
    """The search has given up. `refine` turns this into its result."""


class Loop(ABC):
    total: int
    """How many cases a model must pass."""
    fitter: Fitter

    def __init__(self, signature: Signature, seed: int, progress: Progress, named_rules: bool) -> None:
        self.signature = signature
        self.seed = seed
        self.random = np.random.default_rng(seed)
        self.progress = progress
        self.rounds: list[Turn] = []
        self._named_rules = named_rules
        self._passed_by_model: set[tuple[int, Unit]] = set()
        self._passed_by_rival: set[tuple[int, Unit]] = set()
        """A batch's number, and a unit that explains it. A rival's NaN words are not compared."""

    @property
    @abstractmethod
    def origin(self) -> str: ...

    @abstractmethod
    def run(self) -> Fit: ...

    @abstractmethod
    def batches(self) -> Iterable[Answers]:
        """The answers in hand beyond the pool. Each keeps its number until `clues` is called."""

    @abstractmethod
    def simplest(self, wrong: Answers) -> Answers:
        """A few of the cases that the model gets wrong, as simple as they can be had."""

    @abstractmethod
    def recheck_device(self) -> None:
        """Raise an error if the device does not stand by the pool's answers."""

    @abstractmethod
    def clues(self, probes: Answers) -> Clues:
        """What the search for a tree starts from. The pool so far, `probes`, must be among the batches."""

    def training_cases(self, wrong: Answers) -> Answers:
        """What to learn from, given cases that the model gets wrong."""
        return self.simplest(wrong)

    def begin(self, source: str, probes: Answers) -> None:
        self.fitter = Fitter(self.signature, probes, self.random, named_rules=self._named_rules)
        self.refit(source, probes.size, 0, probes.size)

    def refit_until_consistent(self, source: str) -> None:
        """Learn from the batches until the model, and each rival that is left, explains them all."""
        while self._learned_in_one_pass(source):
            pass

    def _learned_in_one_pass(self, source: str) -> bool:
        has_learned, was_searching = False, self.fitter.is_searching
        for number, batch in enumerate(self.batches()):
            while len(rows := self._refuting(number, batch)):
                self.learn(source, batch, rows)
                has_learned = True
                if self.fitter.is_searching != was_searching:
                    return True  # The search has brought new batches, so the numbers have changed.
        return has_learned

    def learn(self, source: str, batch: Answers, refuting: Array) -> None:
        """Take in some rows of a batch, and the simplest forms of those that the model gets wrong."""
        wrong = self.mismatches_in(batch)
        learned = batch.select(refuting)
        if wrong.size:
            sparse = wrong.select(sparsest(wrong.cases, 8 * EXAMPLES))
            learned = Answers.joined([learned, sparse, self.training_cases(wrong)])
        self.fitter.pool.add(learned)
        self.refit(source, batch.size, wrong.size, learned.size)

    def refit(self, source: str, cases: int, mismatches: int, learned: int) -> None:
        """Find a model of the pool, or raise NoModelError. The arguments describe the round."""
        fitter = self.fitter
        if not fitter.is_searching:
            if self._named_rules and self._updated(source, cases, mismatches, learned):
                return
            fitter.start_search(self.clues(fitter.pool.answers))
            self._passed_by_model.clear()
            self._passed_by_rival.clear()
            source, cases, mismatches, learned = "discovery", fitter.pool.size, 0, fitter.pool.size
        for search in range(1, _SEARCHES_BEFORE_GIVING_UP + 1):
            if self._updated(source, cases, mismatches, learned):
                return
            self.recheck_device()
            if search < _SEARCHES_BEFORE_GIVING_UP:
                # A minimal case depends on few fields, so it shows the next search the way.
                wrong = self.mismatches_in(fitter.pool.answers)
                simplest = self.training_cases(wrong)
                source, cases, mismatches, learned = "shrinking", fitter.pool.size, wrong.size, simplest.size
                fitter.pool.add(simplest)
        raise NoModelError

    def predicted(self, cases: Cases) -> Array:
        # A model seldom lasts long enough to repay compiling its SIMD path.
        return emulate(self.fitter.unit, cases, path="general")

    def is_wrong(self, answers: Answers) -> Array:
        return answers.mismatches(self.predicted(answers.cases), self.fitter.unit)

    def mismatches_in(self, answers: Answers) -> Answers:
        return answers.select(self.is_wrong(answers))

    def refuting_rivals(self, batch: Answers, rivals: Sequence[Unit]) -> Array:
        """The rows of some cases on which a rival misses the answer."""
        if not rivals:
            return np.zeros(0, np.int64)
        missed = np.zeros(batch.size, bool)
        trees = [Variants.of(rival.datapath) for rival in rivals]
        for start in range(0, batch.size, _CASES_PER_POOL):
            rows = slice(start, start + _CASES_PER_POOL)
            pool = Pool(self.signature, batch.select(rows))
            for tree in trees:
                missed[rows] |= pool.losses(tree, limit=_REFUTATIONS_PER_RIVAL * MISS).by_case > 0
        return np.flatnonzero(missed)

    def fitted(self, source: str) -> Fit:
        """The result once the model has passed every case."""
        unit = self.fitter.unit
        self.rounds.append(Turn(source, self.total, 0, 0, (unit.rule.family,), unit))
        survivors = {unit.rule.family: self.fitter.freedom.ranges}
        return self.result(status="fit", unit=unit, cases=self.total, mismatches=0, survivors=survivors)

    def unexplained(self, cases: int, mismatches: int, wrong: Answers) -> Fit:
        examples = self.simplest(wrong)
        expected = self.predicted(examples.cases)
        counterexamples = tuple(
            Counterexample.of(self.signature, examples.cases.select(row), [answer], expected[row])
            for row, answer in enumerate(examples.d)
        )
        return self.result(
            status="no_model",
            nearest=self.fitter.unit,
            cases=cases,
            mismatches=mismatches,
            counterexamples=counterexamples,
        )

    def result(self, **fields: Any) -> Fit:
        return Fit(signature=self.signature, origin=self.origin, rounds=tuple(self.rounds), **fields)

    def _updated(self, source: str, cases: int, mismatches: int, learned: int) -> bool:
        self.progress(0, self.total)
        fits = self.fitter.update()
        families = (self.fitter.unit.rule.family,) if fits else ()
        self.rounds.append(Turn(source, cases, mismatches, learned, families, self.fitter.unit))
        return fits

    def _refuting(self, number: int, batch: Answers) -> Array:
        """Some rows of a batch that refute the model or, if none does, one of its rivals."""
        if batch.size and (number, self.fitter.unit) not in self._passed_by_model:
            wrong = np.flatnonzero(self.is_wrong(batch))
            if len(wrong):
                return wrong[:EXAMPLES]
            self._passed_by_model.add((number, self.fitter.unit))
        rivals = [
            rival for rival in self.fitter.freedom.rivals if (number, rival) not in self._passed_by_rival
        ]
        rows = self.refuting_rivals(batch, rivals)
        if batch.size and not len(rows):
            self._passed_by_rival.update((number, rival) for rival in rivals)
        return rows
