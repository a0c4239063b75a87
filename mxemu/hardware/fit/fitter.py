"""The fitter: it tries the catalogue's rules, then searches for a tree, and then gives the tree a name."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

from numpy.random import Generator

from mxemu.errors import InputError
from mxemu.hardware.answers.sets import Answers
from mxemu.hardware.cases.dot_products import Signature, emulate, is_probed
from mxemu.hardware.fit.discovery.search import Clues, TreeSearch
from mxemu.hardware.fit.discovery.trees import unrolled
from mxemu.hardware.fit.naming import named_rules_like, nearest_named_tree
from mxemu.hardware.fit.nans import with_nans
from mxemu.hardware.fit.pool import Pool, unit_of
from mxemu.hardware.fit.ranges import Freedom, freedom_of
from mxemu.model.rules.datapath import MAX_STEP, Datapath
from mxemu.model.rules.named import FmaRule
from mxemu.model.rules.rule import Rule, TreeRule
from mxemu.model.units.architectures import ARCHITECTURES
from mxemu.model.units.unit import Unit


class Fitter:
    """Keeps a model that gives every answer in the pool, while the pool grows."""

    def __init__(
        self, signature: Signature, probes: Answers, random: Generator, *, named_rules: bool
    ) -> None:
        self.pool = Pool(signature, probes)
        self.unit = unit_of(signature, FmaRule(nan=signature.d_format.nan_word or 0))
        """The model or, if there is none, what came nearest."""
        self.freedom = Freedom({}, [], [])
        """What the answers left open about the model when it was last reviewed."""
        self.payloads_waver = False
        """Set this once the device is seen to give one case two NaN words."""
        self._signature = signature
        self._random = random
        self._named_rules = named_rules
        self._catalogue = catalogued_units(signature) if named_rules else []
        self._search: TreeSearch | None = None
        self._ask_about_nans: Callable[[int], Answers] | None = None
        self._nan_answers: dict[int, Answers] = {}
        """For each length of a step, cases that show which NaN wins."""
        self._nameless: set[Datapath] = set()
        self._reviewed_at = 0

    @property
    def is_searching(self) -> bool:
        return self._search is not None

    def start_search(self, clues: Clues) -> None:
        """Give up the catalogue. The pool starts again from easy cases, on which a search finds its way."""
        self.pool, self._reviewed_at = Pool(self._signature, clues.easy), 0
        guesses = [unit.datapath for unit in self._catalogue]
        self._search = TreeSearch(self.pool, clues, guesses, self._random, self._nearest_named)
        self._ask_about_nans = clues.ask_about_nans
        self.freedom = Freedom({}, [], [])

    def update(self) -> bool:
        """Account for the pool's new cases, and say whether a model explains them all."""
        rivals = [rival for rival in self.freedom.rivals if self.pool.explained_by(rival.datapath)]
        self.freedom = self.freedom._replace(rivals=rivals)
        if self._search is None:
            found = next(filter(self._gives_every_bit, self._catalogue), None)
            self.unit = found or self.unit
            return found is not None
        if self._search.tree and self.unit.nan_payloads and self._gives_every_bit(self.unit):
            return True
        tree, fits = self._search.refit()
        self.unit = self._unit_for(tree, fits=fits)
        return fits

    def review(self) -> bool:
        """Once the answers in hand refute nothing: simplify the tree, name it, and map what is left open.

        Says whether that gave a new model or new rivals, which must be checked in their turn.
        """
        if self._search and (simpler := self._search.simplified()):
            self.unit = self._unit_for(simpler, fits=True)
            return True
        if self._named_rules and (named := self._named()):
            self.unit, self._reviewed_at = named, 0
            return True
        if self._reviewed_at == self.pool.size:
            return False
        self._reviewed_at = self.pool.size
        self.freedom = freedom_of(self.unit, self.pool, self._random)
        return bool(self.freedom.rivals)

    def alternatives(self) -> Iterator[Unit]:
        """Other units that give the pool's answers, the likeliest first."""
        yield from filter(self._gives_every_bit, self._catalogue)
        yield from self.freedom.neighbours
        yield from self.freedom.rivals

    def _nearest_named(self, tree: Datapath) -> Datapath | None:
        return nearest_named_tree(tree, self.pool) if self._named_rules else None

    def _named(self) -> Unit | None:
        """A named rule that gives the same bits as the model, if that is still a bare tree."""
        tree = self.unit.datapath
        if not isinstance(self.unit.rule, TreeRule) or tree in self._nameless:
            return None
        for rule in named_rules_like(tree, self.pool):
            unit = replace(self.unit, rule=rule, shape=unit_of(self._signature, rule).shape)
            if self._gives_every_bit(unit):
                return unit
        self._nameless.add(tree)
        return None

    def _unit_for(self, tree: Datapath, *, fits: bool) -> Unit:
        """A unit of the tree, with the NaN words that the search has left aside."""
        words = self.pool.nan_words
        if words:
            tree = replace(tree, nan=words[0])
        if not self.payloads_waver:
            if len(words) < 2 or not fits:
                return unit_of(self._signature, TreeRule(tree=tree))
            if listed := self._with_nan_list(tree):
                return unit_of(self._signature, TreeRule(tree=listed))
        # None of the device's words is more right than another, so the plain quiet NaN stands for all.
        plain = replace(tree, nan=self._signature.d_format.nan_word or 0)
        return unit_of(self._signature, TreeRule(tree=plain), nan_payloads=False)

    def _with_nan_list(self, tree: Datapath) -> Datapath | None:
        """A NaN may win across what otherwise looks like several steps, so those are tried as one too."""
        assert self._ask_about_nans
        k = self._signature.k
        for times in range(1, min(k, MAX_STEP) // tree.step + 1):
            step = times * tree.step
            if times > 1 and (k % step or times * len(tree.sums) > MAX_STEP):
                continue
            if step not in self._nan_answers:
                self._nan_answers[step] = self._ask_about_nans(step)
            longer = unrolled(tree, times)
            answers = Answers.joined([self.pool.answers, self._nan_answers[step]])
            if self.pool.explained_by(longer) and (found := with_nans(longer, self._signature, answers)):
                return found
        return None

    def _gives_every_bit(self, unit: Unit) -> bool:
        if self.payloads_waver and unit.nan_payloads:
            return False
        # The pool's own kernel is the quicker way to refute, but is blind to NaN words.
        if not self.pool.explained_by(unit.datapath):
            return False
        answers = self.pool.answers
        return not answers.mismatches(emulate(unit, answers.cases, path="general", threads=1), unit).any()


def catalogued_units(signature: Signature) -> list[Unit]:
    """A unit for each catalogued rule that suits a device. Rules for its operands and its K come first."""
    known = []
    for arch in reversed(ARCHITECTURES.values()):
        for unit in arch.units if arch.is_gpu else arch.units_for(signature[:2]):
            same_result = unit.d_format == signature.d_format
            if is_probed(unit) and same_result and bool(unit.scaling) == bool(signature.scaling):
                known.append(unit)

    def unlikeness(unit: Unit) -> tuple[bool, ...]:
        return (
            (unit.a_format, unit.b_format) != signature[:2],
            unit.shape.k != signature.k,
            # Files may fit several rules, and a device is more likely a matrix unit than IEEE additions.
            unit.arch == "ieee" or unit.rule.family == "scalar",
        )

    units = []
    for rule in dict.fromkeys(unit.rule for unit in sorted(known, key=unlikeness)):
        with suppress(InputError):
            units.append(unit_of(signature, _no_longer_than(rule, signature.k)))
    return list(dict.fromkeys(units))


def _no_longer_than(rule: Rule, k: int) -> Rule:
    """A step cut down to the cases' length. Raises InputError if the rule has no such form."""
    if rule.step <= k:
        return rule
    if isinstance(rule, TreeRule):
        raise InputError("a tree has one length")
    return replace(rule, step=k)
