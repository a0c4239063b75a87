"""Finding the best tree of a grid without running every tree on every case.

The trees are changes of one tree, which gets some cases wrong and the rest right. A change *mends* loss on
the wrong cases, and does *harm* on the right ones. Each heat runs the trees that are left on more of both.
A tree drops out once what it mends, scaled up to all the wrong cases, is no more than the harm seen so far.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from mxemu.hardware.fit.pool import Pool, Variants
from mxemu.model.formats import Array

# Each heat runs so many times the cases of the one before, and so many right cases for each wrong one.
_GROWTH = 8
_RIGHT_PER_WRONG = 2
# The trees that go on to the second heat, and to a final on the whole pool.
_IN_SECOND_HEAT = 48
_IN_FINAL = 12


class Winner(NamedTuple):
    choice: int
    """Its index in the grid."""
    gain: float
    """An estimate of the loss that it saves on the whole pool."""


class _Heat(NamedTuple):
    """The wrong and the right cases that have been run by its end, and how many trees go on."""

    wrong_cases: int
    right_cases: int
    going_on: int


class Race:
    def __init__(self, pool: Pool, trees: Variants, losses: Array, weights: Array, wrong: Array) -> None:
        """`losses` are the unchanged tree's, and `wrong` the cases that have one, in the order to try."""
        self._pool = pool
        self._trees = trees
        self._losses = losses
        self._weights = weights
        self._wrong = wrong
        self._running = np.arange(len(trees.values))
        self._mended = np.zeros(len(trees.values))
        self._harm = np.zeros(len(trees.values))
        self._wrong_seen = 0
        self._right_seen = 0

    def run(self, sample: int) -> Winner | None:
        """The first heat has `sample` wrong cases. None means that every tree dropped out."""
        for heat in self._heats(sample):
            self._run_wrong_cases(heat.wrong_cases)
            if not len(self._running):
                return None
            self._run_right_cases(heat.right_cases)
            if not len(self._running):
                return None
            best_first = np.argsort(-self._net_gain()[self._running], kind="stable")
            self._running = self._running[best_first[: heat.going_on]]
        winner = int(self._running[0])
        return Winner(winner, self._net_gain()[winner])

    def _heats(self, sample: int) -> list[_Heat]:
        larger = _GROWTH * sample
        first = _Heat(sample, _RIGHT_PER_WRONG * sample, _IN_SECOND_HEAT)
        if len(self._wrong) > larger:
            return [first, _Heat(larger, _RIGHT_PER_WRONG * larger, 1)]
        # With so few wrong cases a small harm decides, so the finalists run the whole pool.
        return [first, _Heat(larger, _RIGHT_PER_WRONG * larger, _IN_FINAL), _Heat(larger, self._pool.size, 1)]

    @cached_property
    def _right(self) -> Array:
        """Those that last ruled a tree out come first. Most races end before they are needed."""
        order = self._pool.order
        return np.asarray(order[self._losses[order] == 0])

    def _run_wrong_cases(self, up_to: int) -> None:
        picks, running = self._wrong[self._wrong_seen : up_to], self._running
        if len(picks):
            before = int(self._losses[picks] @ self._weights[picks])
            # A tree that loses more than this has mended nothing, on balance.
            limit = before + int(self._mended[running].max())
            after = self._pool.losses(self._trees.only(running), picks, limit, self._weights).by_tree
            self._mended[running] += before - after
            self._wrong_seen += len(picks)
        self._drop_the_harmful()

    def _run_right_cases(self, up_to: int) -> None:
        picks, running = self._right[self._right_seen : up_to], self._running
        if len(picks):
            limit = int(self._gain()[running].max())
            losses = self._pool.losses(self._trees.only(running), picks, limit, self._weights)
            self._pool.promote(picks[losses.by_case > 0])
            self._harm[running] += losses.by_tree
            self._right_seen += len(picks)
        self._drop_the_harmful()

    def _drop_the_harmful(self) -> None:
        is_worthwhile = self._gain() > self._harm
        self._running = self._running[is_worthwhile[self._running]]

    def _gain(self) -> Array:
        return self._mended * len(self._wrong) / self._wrong_seen

    def _net_gain(self) -> Array:
        # The sharpest cases come first, so the rest will add less harm than their number suggests.
        harm = self._harm * np.sqrt(len(self._right) / max(self._right_seen, 1))
        return np.asarray(self._gain() - harm)
