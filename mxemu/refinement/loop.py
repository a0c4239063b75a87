"""The part of the loop that every source of answers shares: fit, look for a refutation, fit again."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from mxemu.formats import Array
from mxemu.probes.cases import Cases, Signature, emulate
from mxemu.refinement.fitter import Fitter
from mxemu.refinement.pool import Pool
from mxemu.refinement.result import AnyNan, Counterexample, Fit, Ranges, Round, compact
from mxemu.refinement.shrink import sparsest
from mxemu.refinement.space import Space
from mxemu.refinement.trial import MISS, Answered, Trial

Progress = Callable[[float, float], None]

EXAMPLES = 8
"""How many mismatches of one batch are shrunk, learned from or reported."""

_SEARCHES = 3
_REFUTATIONS_PER_RIVAL = 16


class NoModelError(Exception):
    """The search has given up. `refine` turns this into its result."""


class Loop(ABC):
    total: int
    """How many cases a model must pass."""

    def __init__(self, spaces: Sequence[Space], seed: int, progress: Progress) -> None:
        self.signature: Signature = spaces[0].signature
        self.seed = seed
        self.random = np.random.default_rng(seed)
        self.progress = progress
        self.rounds: list[Round] = []
        self.nans_alike = False
        """Set once the answers hold two NaN words. No rule fits then, but the rest is still worth finding."""
        self._spaces = spaces
        self._passed: set[tuple[int, object]] = set()

    @property
    @abstractmethod
    def origin(self) -> str: ...

    @abstractmethod
    def run(self) -> Fit: ...

    @abstractmethod
    def batches(self) -> Iterable[Answered]:
        """The answers in hand beyond the pool. A batch keeps its place from one call to the next."""

    @abstractmethod
    def simplest(self, wrong: Answered) -> Answered:
        """A few of the cases that the present model gets wrong, as simple as they can be had."""

    @abstractmethod
    def doubt(self) -> None:
        """Called when a search fails, as the fault may lie in the answers. Raises if it does."""

    def begin(self, source: str, answered: Answered) -> None:
        self.fitter = Fitter(self._spaces, Pool(self.signature, answered), self.random)
        self._refit(source, len(answered.d), 0, len(answered.d))

    def learn(self, source: str, checked: Answered, telling: Array) -> None:
        """Take in the telling cases of a batch, and the simplest forms of those that refute the model."""
        wrong = self.wrong(checked)
        learned = checked.select(telling)
        if len(wrong.d):
            learned = Answered.joined(
                [learned, wrong.select(sparsest(wrong.cases, 8 * EXAMPLES)), self.simplest(wrong)]
            )
        self.fitter.pool.add(learned)
        self._refit(source, len(checked.d), len(wrong.d), len(learned.d))

    def sift(self, source: str) -> None:
        """Learn from the batches until the model and its rivals explain them all."""
        rounds = None
        while rounds != len(self.rounds):
            rounds = len(self.rounds)
            for index, batch in enumerate(self.batches()):
                while len(telling := self._refuting(index, batch)):
                    self.learn(source, batch, telling)

    def against_rivals(self, batch: Answered, rivals: Iterable[tuple[Space, Array]]) -> Array:
        """The indices of some cases on which a rival misses the answer."""
        trial, missed = Trial(self.signature, batch), np.zeros(len(batch.d), bool)
        for space, rows in rivals:
            missed |= trial.losses(space, rows, limit=_REFUTATIONS_PER_RIVAL * MISS).by_case > 0
        return np.flatnonzero(missed)

    def wrong(self, answered: Answered) -> Answered:
        return answered.select(self.differ(self.predicted(answered.cases), answered.d))

    def predicted(self, cases: Cases) -> Array:
        # A model seldom lasts long enough to repay compiling its SIMD path.
        return emulate(self.fitter.unit, cases, path="general")

    def differ(self, found: Array, wanted: Array) -> Array:
        is_nan = self.signature.d_format.is_nan
        differ: Array = found != wanted
        return differ & ~(is_nan(found) & is_nan(wanted)) if self.nans_alike else differ

    def record(self, source: str, cases: int, mismatches: int, learned: int) -> None:
        families = tuple(space.family for space in self._spaces if space.family in self.fitter.survivors)
        self.rounds.append(Round(source, cases, mismatches, learned, families, self.fitter.unit))

    def fitted(self, source: str) -> Fit:
        """The result once the model has passed every case, unless its NaN words were let pass."""
        if self.nans_alike:
            self.nans_alike = False
            raise NoModelError
        self.record(source, self.total, 0, 0)
        return self.result(
            status="fit", unit=self.fitter.unit, cases=self.total, mismatches=0, survivors=self._ranges()
        )

    def unexplained(self, cases: int, mismatches: int, wrong: Answered) -> Fit:
        examples = self.simplest(wrong)
        expected = self.predicted(examples.cases)
        counterexamples = tuple(
            Counterexample.of(self.signature, examples.cases.select(i), [answer], expected[i])
            for i, answer in enumerate(examples.d)
        )
        return self.result(
            status="no_model",
            nearest=self.fitter.unit,
            survivors=self._ranges(),
            cases=cases,
            mismatches=mismatches,
            counterexamples=counterexamples,
        )

    def result(self, **fields: Any) -> Fit:
        return Fit(signature=self.signature, origin=self.origin, rounds=tuple(self.rounds), **fields)

    def _refit(self, source: str, cases: int, mismatches: int, learned: int) -> None:
        pool = self.fitter.pool
        self.nans_alike = len(pool.nan_words) > 1
        for search in range(_SEARCHES):
            self.progress(0, self.total)
            found = self.fitter.update()
            self.record(source, cases, mismatches, learned)
            if found:
                return
            self.doubt()
            if search == _SEARCHES - 1:
                raise NoModelError
            # A minimal case depends on few parameters, so it shows a search the way.
            wrong = self.wrong(pool.answered)
            simplest = self.simplest(wrong)
            source, cases, mismatches, learned = "shrinking", pool.size, len(wrong.d), len(simplest.d)
            pool.add(simplest)

    def _refuting(self, index: int, batch: Answered) -> Array:
        unit = self.fitter.unit
        if (index, unit) not in self._passed:
            if len(wrong := np.flatnonzero(self.differ(self.predicted(batch.cases), batch.d))):
                return wrong[:EXAMPLES]
            self._passed.add((index, unit))
        rivals = list(self._untried_rivals(index))
        telling = self.against_rivals(batch, rivals)
        if not len(telling):
            self._passed.update((index, row.tobytes()) for _, rows in rivals for row in rows)
        return telling

    def _untried_rivals(self, index: int) -> Iterator[tuple[Space, Array]]:
        for space, rows in self.fitter.rivals:
            yield space, rows[[(index, row.tobytes()) not in self._passed for row in rows]]

    def _ranges(self) -> dict[str, Ranges]:
        nan = tuple(self.fitter.pool.nan_words) or AnyNan(self.signature.d_format)
        return {
            family: {**{name: compact(values) for name, values in ranges.items()}, "nan": nan}
            for family, ranges in self.fitter.ranges().items()
        }
