"""The loop for a device that can be asked."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from itertools import count
from typing import NamedTuple

import numpy as np

from mxemu import __version__
from mxemu.hardware.answers.sets import Answers
from mxemu.hardware.cases import suites, vectors
from mxemu.hardware.cases.dot_products import Cases, Signature, emulate, keys
from mxemu.hardware.cases.hard import (
    Aim,
    boundary_cases,
    mirrored,
    mutated,
    nan_cases,
    piled_cases,
    remainder_cases,
    term_cases,
    twinned,
)
from mxemu.hardware.fit.device import FlakyError, LiveDevice
from mxemu.hardware.fit.discovery.search import Clues
from mxemu.hardware.fit.discovery.shape import asked_shape, witnesses
from mxemu.hardware.fit.journal import StoredBatch, digest, suite_batch_name
from mxemu.hardware.fit.loop import EXAMPLES, Loop, NoModelError
from mxemu.hardware.fit.result import Fit
from mxemu.hardware.fit.shrink import shrunk, sparsest
from mxemu.model.formats import Array
from mxemu.model.units.unit import Unit
from mxemu.tasks import Progress, run_tasks

MAX_CASES = suites.MAX_CASES // 2

# Enough cases to show a fault that is rare, and few enough to run again after every change of the model.
_BATCH = 8192
# Suite cases for fitting come from here on, where no run's own count reaches.
_FITTING_START = suites.MAX_CASES - 2 * _BATCH
# A model meets this many draws of aimed cases before it is reviewed. Afterwards it meets one more for so
# many suite cases, up to a limit, so that a longer run is a surer one in both ways.
_FIRST_DRAWS = 2
_SUITE_CASES_PER_DRAW = 100_000
_MOST_DRAWS = 24
# Each draw also varies so many of the cases that last ruled a model out.
_SHARPEST = 256


class _SuiteTask(NamedTuple):
    signature: Signature
    seed: int
    number: int
    size: int
    unit: Unit

    @property
    def name(self) -> str:
        return suite_batch_name(self.number, self.size)


def _predict(task: _SuiteTask) -> tuple[Cases, Array]:
    """One chunk of the suite, and a model's words for it."""
    cases = suites.suite_chunk(task.signature, task.seed, task.number, task.size)
    return cases, emulate(task.unit, cases, threads=1)


def aim_at(units: Sequence[Unit]) -> Aim:
    """Where these units cut and round, and where their ranges end. The step is the first one's."""
    widths, levels = set(), set()
    for unit in units:
        for node in unit.datapath.sums:
            if node.round:
                fmt, bits = node.round.format_in(unit.d_format), node.round.bits_in(unit.d_format)
                widths.add(bits)
                levels |= {fmt.emin - bits, fmt.emin, fmt.emax}
            if node.align:
                cuts = {node.bits_of(term) - term.offset for term in node.terms}
                widths |= cuts | {term.drop for term in node.terms if term.drop is not None}
                # Without a floor, the one to suspect is where d's range ends.
                floor = unit.d_format.emin if node.align.floor is None else node.align.floor
                levels |= {floor, *(floor - cut for cut in cuts)}
    a, b = units[0].a_format, units[0].b_format
    lowest = min(a.emin - a.fraction_bits + b.emin - b.fraction_bits, units[0].d_format.emin - 53)
    return Aim(sorted(widths), sorted(level for level in levels if level >= lowest), units[0].step)


class LiveLoop(Loop):
    def __init__(
        self,
        device: LiveDevice,
        seed: int,
        progress: Progress,
        named_rules: bool,
        cases: int,
        executor: Executor,
    ) -> None:
        super().__init__(device.signature, seed, progress, named_rules)
        self.total = cases
        self._device = device
        self._executor = executor
        self._batches: list[Answers] = []
        self._draws_passed: Counter[Unit] = Counter()
        self._chunks_used_for_fitting: set[int] = set()

    @property
    def origin(self) -> str:
        return self._device.origin

    def run(self) -> Fit:
        try:
            return self._run_while_steady()
        except FlakyError as error:
            asked = self._device.asked
            examples = tuple(self._device.flaky_examples(error, EXAMPLES // 2))
            return self.result(
                status="flaky", cases=asked, mismatches=len(error.second), counterexamples=examples
            )

    def _run_while_steady(self) -> Fit:
        self.progress(0, self.total)
        draws = min(2 * _FIRST_DRAWS + self.total // _SUITE_CASES_PER_DRAW, _MOST_DRAWS)
        try:
            self.begin("probes", self._device.ask_first(self._probes(), self.seed))
            self._batches += map(self._device.ask, self._stress())
            # Whichever step finds something new sends the loop back to the start.
            while True:
                self.refit_until_consistent("stress")
                if self._challenge(_FIRST_DRAWS) or self.fitter.review() or self._challenge(draws):
                    continue
                if not self._passes_suite():
                    continue
                self.recheck_device()
                if not (self._device.payloads_waver and self.fitter.unit.nan_payloads):
                    return self.fitted("suite")
                self.refit("stress", self.fitter.pool.size, 0, 0)
        except NoModelError:
            wrong = self.mismatches_in(self.fitter.pool.answers)
            return self.unexplained(self.fitter.pool.size, wrong.size, wrong)

    def refit(self, source: str, cases: int, mismatches: int, learned: int) -> None:
        self.fitter.payloads_waver = self._device.payloads_waver
        super().refit(source, cases, mismatches, learned)

    def batches(self) -> list[Answers]:
        return self._batches

    def recheck_device(self) -> None:
        self._device.confirm(self.fitter.pool.answers)

    def simplest(self, wrong: Answers) -> Answers:
        few = wrong.select(sparsest(wrong.cases, EXAMPLES))
        self._device.confirm(few)
        seen = dict(zip(keys(few.cases), few.d, strict=True))

        def still_wrong(cases: Cases) -> Array:
            answers = self._device.ask(cases)
            is_wrong = self.is_wrong(answers)
            seen.update(zip(keys(cases.select(is_wrong)), answers.d[is_wrong], strict=True))
            return is_wrong

        minimal = shrunk(self.signature, few.cases, still_wrong)
        found = Answers(minimal, np.array([seen[key] for key in keys(minimal)]))
        self._device.confirm(found)
        return found

    def training_cases(self, wrong: Answers) -> Answers:
        """One case may need two changes of a tree at once. Among its neighbours, some need only one."""
        simplest = self.simplest(wrong)
        parents = Cases.joined([simplest.cases, wrong.cases.select(slice(EXAMPLES))])
        near = self._device.ask(mutated(self.signature, self.random, parents, _BATCH // 8))
        is_wrong = self.is_wrong(near)
        kept = [*np.flatnonzero(is_wrong)[: 4 * EXAMPLES], *np.flatnonzero(~is_wrong)[: 4 * EXAMPLES]]
        return Answers.joined([simplest, near.select(kept)])

    def clues(self, probes: Answers) -> Clues:
        signature, ask = self.signature, self._device.ask
        shape, classes = asked_shape(signature, self.random, ask)
        easy = ask(self._term_cases({1: 50, 2: 450, 3: 550, 4: 350, 6: 150, signature.k + 1: 50}))
        easy = Answers.joined([easy, *map(ask, witnesses(signature, shape))])
        # Batches are learned from in order, so that the search meets one difficulty at a time.
        counts = dict.fromkeys((2, 3, 4, 6), _BATCH // 4)
        ordinary = ask(self._term_cases(counts))
        at_edges = ask(self._term_cases({1: _BATCH // 4, **counts}, edges=True))
        self._batches[:0] = ordinary, at_edges, probes

        def ask_about_nans(step: int) -> Answers:
            return ask(nan_cases(signature, self.random, _BATCH // 2, step))

        return Clues(easy, shape, classes, ask_about_nans)

    def _term_cases(self, counts: Mapping[int, int], *, edges: bool = False, aim: Aim | None = None) -> Cases:
        """For each number of terms, so many cases."""
        parts = [
            term_cases(self.signature, self.random, size, terms, edges=edges, aim=aim or Aim())
            for terms, size in counts.items()
        ]
        return Cases.joined(parts)

    def _probes(self) -> Cases:
        """The targeted vectors, and a little of every other kind of case."""
        return Cases.joined(
            [
                vectors.as_cases(vectors.targeted(self.signature)),
                self._term_cases({2: 200, 3: 200}),
                self._term_cases({1: 200, 2: 300, 3: 300}, edges=True),
                piled_cases(self.signature, self.random, 100),
                suites.suite_cases(self.signature, self.seed, _FITTING_START, 100),
            ]
        )

    def _stress(self) -> list[Cases]:
        """The cases that are the same whatever the model."""
        return [
            self._term_cases({1: _BATCH // 2, 2: _BATCH // 2, 3: _BATCH // 2}, edges=True),
            suites.suite_cases(self.signature, self.seed, _FITTING_START + _BATCH, _BATCH),
            piled_cases(self.signature, self.random, _BATCH // 2),
        ]

    def _aimed(self) -> Cases:
        """Cases at the model's and its rivals' widths, limits and boundaries, and near those that refuted."""
        aim = aim_at([self.fitter.unit, *self.fitter.freedom.rivals])
        counts = dict.fromkeys((2, 3, 4, 7), _BATCH // 4)
        parents = self._term_cases(dict.fromkeys((2, 3), _BATCH // 16), aim=aim)
        parents = parents.select(self.random.permutation(parents.size))
        sharpest = self.fitter.pool.sharpest(_SHARPEST).cases
        near_sharpest = mutated(self.signature, self.random, sharpest, _BATCH // 4)
        return Cases.joined(
            [
                boundary_cases(self.signature, self.random, parents, self.predicted),
                boundary_cases(self.signature, self.random, near_sharpest, self.predicted),
                self._term_cases(counts, aim=aim),
                self._term_cases({1: _BATCH // 8, **counts}, edges=True, aim=aim),
                piled_cases(self.signature, self.random, _BATCH // 8, aim),
                remainder_cases(self.signature, self.random, _BATCH // 32, self.predicted),
                mutated(self.signature, self.random, sharpest, _BATCH // 2),
                mirrored(self.signature, sharpest),
                twinned(self.signature, sharpest),
            ]
        )

    def _challenge(self, draws: int) -> bool:
        """Ask aimed cases until the model has passed so many draws. Says whether the fitter learned any."""
        unit = self.fitter.unit
        while self._draws_passed[unit] < draws:
            batch = self._device.ask(self._aimed())
            wrong = np.flatnonzero(self.is_wrong(batch))
            if len(wrong):
                some_others = self.random.integers(batch.size, size=_BATCH)
                self._batches.append(batch.select(np.union1d(wrong, some_others)))
                self.learn("separation", batch, wrong[:EXAMPLES])
                return True
            if not self._draws_passed:
                self._batches.append(batch)  # One whole draw is kept, to test later models and rivals on.
            self._draws_passed[unit] += 1
            refuting = self.refuting_rivals(batch, self.fitter.freedom.rivals)
            if len(refuting):
                self.learn("separation", batch, refuting)
                return True
        return False

    def _passes_suite(self) -> bool:
        """Whether the model passes the requested count of suite cases. It learns from the first that fail."""
        journal, unit = self._device.journal, self.fitter.unit
        stamp = digest(json.dumps([__version__, unit.to_dict()]).encode())
        passed = 0

        def unchecked() -> Iterator[_SuiteTask]:
            nonlocal passed
            for task in self._suite_tasks(unit):
                stored = journal.find(task.name, task.size)
                if stored and stored.passed == stamp:
                    passed += task.size
                    self.progress(passed, self.total)
                else:
                    yield task

        for task, (cases, words) in run_tasks(_predict, unchecked(), executor=self._executor, ordered=True):
            stored = journal.find(task.name, task.size)
            answers = Answers(cases, stored.d if stored else self._device.answer(cases))
            wrong = np.flatnonzero(answers.mismatches(words, unit))
            journal.store(task.name, StoredBatch(answers.d, None if len(wrong) else stamp))
            if len(wrong):
                self._chunks_used_for_fitting.add(task.number)
                self._batches.append(answers)
                self.learn("suite", answers, wrong[:EXAMPLES])
                return False
            passed += task.size
            self.progress(passed, self.total)
        return True

    def _suite_tasks(self, unit: Unit) -> Iterator[_SuiteTask]:
        fresh = (number for number in count() if number not in self._chunks_used_for_fitting)
        for size, number in zip(suites.chunk_sizes(self.total), fresh, strict=False):
            yield _SuiteTask(self.signature, self.seed, number, size, unit)
