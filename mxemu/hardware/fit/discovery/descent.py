"""Local search for a tree that explains a pool of cases. Here every NaN equals every other."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from mxemu.errors import InputError
from mxemu.hardware.fit.discovery.moves import Anatomy, Move
from mxemu.hardware.fit.discovery.race import Race
from mxemu.hardware.fit.discovery.reshaping import irregular_shapes, regular_shapes
from mxemu.hardware.fit.discovery.simplifying import simpler, single_removals
from mxemu.hardware.fit.discovery.trees import (
    complexity,
    default_of,
    in_order,
    merged,
    options_of,
    with_field,
)
from mxemu.hardware.fit.discovery.tuning import shared_fields, single_fields
from mxemu.hardware.fit.pool import Pool, Variants
from mxemu.model.formats import Array
from mxemu.model.rules.datapath import Datapath
from mxemu.model.rules.limits import Formats, check

Tier = Callable[[Anatomy], Iterable[Move]]
"""One kind of move. Cheap and likely kinds come first."""

FIELDS: Sequence[Tier] = (shared_fields, simpler)
REGULAR = (*FIELDS, regular_shapes)
EVERYTHING = (*REGULAR, single_removals, single_fields, irregular_shapes)

# Each unit of complexity must pay for itself with this share of the loss, or chance gains would pile up.
_PRICE = 0.015
# A move must first mend one of this many wrong cases; before a careful descent gives up, one of that many.
_QUICK_SAMPLE = 12
_CAREFUL_SAMPLE = 64
# After a sweep that leaves less than this share of the loss, the cheapest tier is worth trying again.
_LARGE_GAIN = 0.8
# A move that promises to leave less than this share of the loss ends a sweep.
_DECISIVE = 0.1
# While more than this share of the cases is wrong, a sum that is needed hardly shows in the loss.
_TOO_FAR_TO_SIMPLIFY = 0.25
# Combining a change with the others runs the whole pool, so a sweep combines only its best so many.
_MOST_WINNERS = 24
# A drift tries so many moves, and so many trees of each.
_DRIFT_TRIES = 16
# In each round of an escape, a case that is still wrong counts so many times more.
_ESCAPE_FACTOR = 4
# Building a move takes about as long as running this many rows of a table.
_WORK_PER_MOVE = 20_000


def _markup(complexity: float) -> float:
    """The factor by which so much complexity raises a loss."""
    return math.pow(1 + _PRICE, complexity)


class Scored(NamedTuple):
    tree: Datapath
    losses: Array
    """The loss on each case of the pool, without weights."""
    loss: int
    complexity: float

    @property
    def priced_loss(self) -> float:
        return self.loss * _markup(self.complexity)

    @property
    def rank(self) -> tuple[float, float]:
        """Lower is better. Of trees without any loss, the simpler wins."""
        return self.priced_loss, self.complexity


def better(incumbent: Scored, challenger: Scored) -> Scored:
    return challenger if challenger.rank < incumbent.rank else incumbent


class _Promise(NamedTuple):
    """A changed tree, and an estimate of its rank."""

    rank: float
    tree: Datapath


class Descent:
    def __init__(self, pool: Pool, random: Generator, budget: float) -> None:
        self._pool = pool
        self._random = random
        self._work_limit = pool.work + budget
        a, b, _, _, d, scaling = pool.signature
        self._formats = Formats(a, b, d, scaling.format if scaling else None)
        self._weights = np.ones(pool.size, np.int64)
        self._banned = ""
        """A field that no move may set."""

    @property
    def spent(self) -> bool:
        """The budget counts work and not time, so that a resumed run repeats itself."""
        return self._pool.work > self._work_limit

    def scored(self, tree: Datapath) -> Scored:
        losses = self._pool.losses(Variants.of(tree)).by_case
        return Scored(tree, losses, int(losses @ self._weights), complexity(tree))

    def descend(self, tree: Datapath, tiers: Sequence[Tier], *, careful: bool = False) -> Scored:
        """Go through the tiers, and back to the first after any large gain, until none gains.

        A careful descent then goes through them once more, with a larger sample of the wrong cases.
        """
        now, sample = self.scored(tree), _QUICK_SAMPLE
        tier = idle_sweeps = 0
        while now.loss and not self.spent:
            before = now.loss
            is_far = np.count_nonzero(now.losses) > _TOO_FAR_TO_SIMPLIFY * self._pool.size
            if not (is_far and tiers[tier] is simpler):
                now = self.sweep(now, tiers[tier], sample)
            idle_sweeps = 0 if now.loss < before else idle_sweeps + 1
            tier = 0 if now.loss < _LARGE_GAIN * before else (tier + 1) % len(tiers)
            if idle_sweeps >= len(tiers):
                can_look_closer = sample < _CAREFUL_SAMPLE and sample < np.count_nonzero(now.losses)
                if not (careful and can_look_closer):
                    break
                idle_sweeps, sample = 0, _CAREFUL_SAMPLE
        return now

    def escape(self, stuck: Scored, rounds: int) -> Scored:
        """Let the cases that stay wrong count more and more, until mending them is worth breaking others."""
        now = stuck
        for _ in range(rounds):
            self._weights[now.losses > 0] *= _ESCAPE_FACTOR
            now = self.descend(now.tree, EVERYTHING)
        self._weights[:] = 1
        return self.descend(now.tree, EVERYTHING)

    def do_without(self, tree: Datapath, name: str, tiers: Sequence[Tier] = FIELDS) -> Scored:
        """One field can pass for another, as a floor for a flush. Take it away, and let others make up."""
        with suppress(InputError):
            tree = self._checked(with_field(tree, options_of(tree).get(name, ()), name, default_of(name)))
        self._banned = name
        found = self.descend(tree, tiers)
        self._banned = ""
        return self.descend(found.tree, FIELDS)

    def drift(self, stuck: Scored) -> Scored:
        """Make changes that do no harm, since a case may need one of them as well as another."""
        tree = stuck.tree
        moves = list(shared_fields(Anatomy(tree, self._pool.signature, self._random)))
        for index in self._random.permutation(len(moves))[:_DRIFT_TRIES]:
            variants = moves[index].variants()
            tried = self._random.permutation(len(variants.values))[:_DRIFT_TRIES]
            losses = self._pool.losses(variants.only(tried), self._pool.order, stuck.loss).by_tree
            harmless = tried[losses <= stuck.loss]
            if len(harmless):
                with suppress(InputError):
                    both = self._checked(merged(stuck.tree, tree, moves[index].choice(harmless[0])))
                    if self.scored(both).loss <= stuck.loss:
                        tree = both
        return self.descend(tree, REGULAR)

    def simplest(self, now: Scored) -> Scored:
        while (plainer := self.sweep(now, simpler)) is not now:
            now = plainer
        return now._replace(tree=in_order(now.tree))

    def sweep(self, start: Scored, tier: Tier, sample: int = _QUICK_SAMPLE) -> Scored:
        """Find the best tree of each move, then make as many of those changes as still help."""
        wrong = self._random.permutation(np.flatnonzero(start.losses))
        winners: list[_Promise] = []
        for move in tier(Anatomy(start.tree, self._pool.signature, self._random)):
            self._pool.work += _WORK_PER_MOVE
            if tier is simpler:
                if promise := self._if_simpler(start, move):
                    winners.append(promise)
            elif promise := self._if_better(start, move, wrong, sample):
                winners.append(promise)
                if promise.rank < _DECISIVE * start.priced_loss:
                    break

        now = start
        for promise in sorted(winners, key=lambda promise: promise.rank)[:_MOST_WINNERS]:
            with suppress(InputError):
                both = self._checked(merged(start.tree, now.tree, promise.tree))
                if now.loss or complexity(both) < now.complexity:
                    now = better(now, self.scored(both))
        return now

    def _checked(self, tree: Datapath) -> Datapath:
        check(tree, self._formats)
        return tree

    def _if_simpler(self, now: Scored, move: Move) -> _Promise | None:
        """The move's tree, if the complexity that it saves is worth the loss that it adds."""
        saved = now.complexity - complexity(move.tree)
        if saved < 1e-9:  # Equal complexities may differ by a rounding error.
            return None
        worth = _markup(saved)
        limit = int(now.loss * worth)
        loss = self._pool.losses(move.variants(), self._pool.order, limit, self._weights).by_tree[0]
        # Among trees without any loss, the one that saves most comes first.
        return _Promise(loss / worth - saved, move.tree) if loss <= limit else None

    def _if_better(self, now: Scored, move: Move, wrong: Array, sample: int) -> _Promise | None:
        """The best tree of the move's grid, if it promises to mend more than it harms."""
        allowed = move.without(self._banned)
        if not now.loss or self.spent or not allowed:
            return None
        winner = Race(self._pool, allowed.variants(), now.losses, self._weights, wrong).run(sample)
        if winner is None:
            return None
        try:
            tree = allowed.choice(winner.choice)
        except InputError:
            return None
        expected_loss = max(now.loss - winner.gain, 1)
        return _Promise(expected_loss * _markup(complexity(tree)), tree)
