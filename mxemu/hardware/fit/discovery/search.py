"""The search's strategy: where descents start, and what to try when one stalls."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from mxemu.hardware.answers.sets import Answers
from mxemu.hardware.fit.discovery.descent import EVERYTHING, FIELDS, REGULAR, Descent, Scored, Tier, better
from mxemu.hardware.fit.discovery.moves import inner_round
from mxemu.hardware.fit.discovery.shape import Classes, Nesting, likely_shapes, other_shapes
from mxemu.hardware.fit.discovery.trees import complexity, options_of, tree_of
from mxemu.hardware.fit.discovery.tuning import first_fit
from mxemu.hardware.fit.pool import Pool
from mxemu.model.rules.datapath import Datapath

# The rows of tables that one search may run, and all the searches of a run. A billion take some 10 seconds.
_WORK_PER_SEARCH = 1.5e9
_WORK_PER_RUN = 6e9
_WORK_TO_SIMPLIFY = 5e8
# A tree that was found with the last of the run's work may still need a field mended.
_LEAST_WORK_PER_SEARCH = 1e8
# A tree that misses this share of the pool more likely has the wrong shape than a wrong field.
_FAR = 0.08
# The complexity that a tree may gain in one search before a fresh start competes with it.
_GROWTH = 1.5
# A stalled search tries so many fresh starts at a time, and so many drifts, which are random.
_RESTARTS = 2
_DRIFTS = 2
# The fields that most often stand in for others.
_STAND_INS = (
    "offset",
    "bits",
    "drop",
    "align.wrap",
    "align.floor",
    "exponent_format",
    "product_exponent",
    "product_underflow",
)


class Clues(NamedTuple):
    """What the search for a tree starts from."""

    easy: Answers
    """Cases that depend on few fields. They are the first pool."""
    shape: Nesting
    classes: Classes
    ask_about_nans: Callable[[int], Answers]
    """For a step's length, cases that show which NaN wins."""


class TreeSearch:
    """Keeps the simplest tree found that explains a growing pool. Here every NaN equals every other."""

    def __init__(
        self,
        pool: Pool,
        clues: Clues,
        guesses: Sequence[Datapath],
        random: Generator,
        suggest: Callable[[Datapath], Datapath | None],
    ) -> None:
        """`guesses` compete with the clues as starts. `suggest` offers another for a tree that stalls."""
        self.tree: Datapath | None = None
        """The last search's result."""
        self._pool = pool
        self._clues = clues
        self._guesses = [replace(tree, nans=()) for tree in guesses]
        self._random = random
        self._suggest = suggest
        self._first_start: Datapath | None = None
        self._is_simplified = False
        self._failures = 0
        """How many searches in a row have failed. Each makes the next try harder."""

    def refit(self) -> tuple[Datapath, bool]:
        """The best tree that one more search finds, and whether it explains the pool."""
        work_left = max(_WORK_PER_RUN - self._pool.work, _LEAST_WORK_PER_SEARCH)
        descent = Descent(self._pool, self._random, min(_WORK_PER_SEARCH, work_left))
        found = descent.simplest(self._searched(descent))
        self._failures = self._failures + 1 if found.loss else 0
        self.tree = found.tree
        return found.tree, not found.loss

    def simplified(self) -> Datapath | None:
        """A plainer tree, if the rarer fields of this one only make up for a field that it lacks.

        This is slow, and so is tried once.
        """
        if self._is_simplified or self.tree is None:
            return None
        self._is_simplified = True
        descent = Descent(self._pool, self._random, _WORK_TO_SIMPLIFY)
        best = first = descent.scored(self.tree)
        for name in _STAND_INS:
            if name in options_of(best.tree):
                found = descent.do_without(best.tree, name, REGULAR)
                if not found.loss:
                    best = better(best, descent.simplest(found))
        if best is first:
            return None
        self.tree = best.tree
        return best.tree

    def _searched(self, descent: Descent) -> Scored:
        """Go on from the last tree. Where that stalls, try ever bolder ways out."""
        # After a failure, the starts that it tried are passed over.
        starts = islice(self._starts(descent), _RESTARTS * self._failures, None)
        first = self.tree or next(starts)
        self._first_start = self._first_start or first

        attempt = _Attempt(descent, first, starts, self._random, self._failures)
        attempt.follow(self._suggest)
        if self._first_start is not first and not self._failures:
            # The first pool may have had no need of sums that the clues showed, and that this one needs.
            attempt.descend(self._first_start, REGULAR)
        for _ in range(1 + self._failures):
            self._try_ways_out(attempt)

        best = attempt.best
        # A tree that grew to meet new cases may only be patching a bad start.
        has_grown = self.tree is not None and best.complexity > complexity(first) + _GROWTH
        if has_grown and not best.loss and (start := next(starts, None)):
            best = better(best, descent.descend(start, REGULAR))
        return best

    def _try_ways_out(self, attempt: "_Attempt") -> None:
        """The cheapest first. Once the attempt is over, the rest do nothing."""
        attempt.follow(self._suggest)
        is_far = np.count_nonzero(attempt.best.losses) > _FAR * self._pool.size
        if is_far:
            attempt.restart()
        attempt.drop_each_option(attempt.best.tree)
        if self.tree:
            # A change that gained at once may have led astray, so the last search's tree is tried too.
            attempt.drop_each_option(self.tree)
        attempt.descend(attempt.best.tree, EVERYTHING, careful=True)
        attempt.follow(self._suggest)
        attempt.drift()
        if not is_far:
            attempt.restart()
        attempt.escape()

    def _starts(self, descent: Descent) -> Iterator[Datapath]:
        """The shapes that the clues show and the guesses, best first; then the usual shapes, best first."""
        signature = self._pool.signature
        likely = likely_shapes(signature, self._clues.shape, self._clues.classes)
        others = other_shapes(signature, self._clues.shape, self._clues.classes)
        others = [shape for shape in others if shape not in likely]
        guessed = [descent.scored(tree) for tree in self._guesses]
        for shapes in (likely, others):
            if shapes:
                yield from self._best_first(descent, shapes, guessed)
                guessed = []

    def _best_first(self, descent: Descent, shapes: list[Nesting], guessed: list[Scored]) -> list[Datapath]:
        """Give each shape its best widths, and rank those trees with the guesses. Few guesses are kept."""
        signature = self._pool.signature
        fitted: list[Scored] = []
        for shape in shapes:
            if any(not scored.loss for scored in (*fitted, *guessed)):
                break
            tree = tree_of(shape, signature.d_format.nan_word or 0, inner_round(signature))
            fitted.append(descent.sweep(descent.scored(tree), first_fit))
        ranked = sorted([*fitted, *guessed], key=lambda scored: scored.rank)
        return [scored.tree for scored in ranked[: len(shapes) + 1]]


class _Attempt:
    """One search: the best tree so far, and the ways out of a descent that has stalled."""

    def __init__(
        self, descent: Descent, first: Datapath, starts: Iterator[Datapath], random: Generator, failures: int
    ) -> None:
        """The more searches have failed before this one, the harder each way out tries."""
        self.best = descent.descend(first, REGULAR)
        self._descent = descent
        self._starts = starts
        self._random = random
        self._failures = failures
        self._dropped: set[tuple[Datapath, str]] = set()
        self._followed: set[Datapath] = set()

    @property
    def _is_over(self) -> bool:
        return not self.best.loss or self._descent.spent

    def _keep_if_better(self, found: Scored) -> None:
        self.best = better(self.best, found)

    def descend(self, tree: Datapath, tiers: Sequence[Tier], *, careful: bool = False) -> None:
        if not self._is_over:
            self._keep_if_better(self._descent.descend(tree, tiers, careful=careful))

    def follow(self, suggest: Callable[[Datapath], Datapath | None]) -> None:
        """Go on from the tree that is suggested for the best one."""
        if self._is_over or self.best.tree in self._followed:
            return
        self._followed.add(self.best.tree)
        if suggested := suggest(self.best.tree):
            self._keep_if_better(self._descent.descend(suggested, FIELDS))

    def restart(self) -> None:
        """Descend from the next few starts. One that beats the best tree goes on with every kind of move."""
        for _ in range(_RESTARTS + self._failures):
            start = None if self._is_over else next(self._starts, None)
            if start is None:
                return
            found = self._descent.descend(start, REGULAR)
            if found.loss < self.best.loss:
                found = self._descent.descend(found.tree, EVERYTHING, careful=True)
            self._keep_if_better(found)

    def drop_each_option(self, tree: Datapath) -> None:
        """Make a tree do without each optional field that the best one uses, one field at a time."""
        if self._is_over:
            return
        tiers = REGULAR if self._failures else FIELDS
        for name in self._random.permutation(list(options_of(self.best.tree))).tolist():
            if self._is_over:
                return
            if (tree, name) not in self._dropped and name in options_of(self.best.tree):
                self._dropped.add((tree, name))
                self._keep_if_better(self._descent.do_without(tree, name, tiers))

    def drift(self) -> None:
        for _ in range(_DRIFTS):
            if not self._is_over:
                self._keep_if_better(self._descent.drift(self.best))

    def escape(self) -> None:
        if not self._is_over:
            self._keep_if_better(self._descent.escape(self.best, rounds=1 + self._failures))
