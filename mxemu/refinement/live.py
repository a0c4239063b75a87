"""The loop for a device that can be asked."""

import json
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from itertools import count
from typing import NamedTuple

import numpy as np

from mxemu import __version__
from mxemu.formats import Array
from mxemu.probes import suites, vectors
from mxemu.probes.cases import Cases, Signature, emulate
from mxemu.refinement.device import Device, FlakyError
from mxemu.refinement.journal import Entry, digest
from mxemu.refinement.loop import EXAMPLES, Loop, NoModelError, Progress
from mxemu.refinement.result import Fit
from mxemu.refinement.shrink import keys, shrunk, sparsest
from mxemu.refinement.space import Space
from mxemu.refinement.stress import mutated, piled_cases, sparse_cases, vanishing_cases
from mxemu.refinement.trial import Answered
from mxemu.tasks import run_tasks
from mxemu.units.record import Unit

_BATCH = 8192
# Suite cases for fitting come from here on, where no run's own count reaches.
_FITTING_START = suites.MAX_CASES - 2 * _BATCH
MAX_CASES = suites.MAX_CASES // 2


class _Chunk(NamedTuple):
    signature: Signature
    seed: int
    number: int
    size: int
    unit: Unit

    @property
    def name(self) -> str:
        return f"suite-{self.number:06}-{self.size}"


def _predict(chunk: _Chunk) -> Answered:
    """A task: one chunk of the suite, with a model's answers."""
    cases = suites.suite_chunk(chunk.signature, chunk.seed, chunk.number, chunk.size)
    return Answered(cases, emulate(chunk.unit, cases, threads=1))


class LiveLoop(Loop):
    def __init__(
        self,
        spaces: Sequence[Space],
        seed: int,
        progress: Progress,
        device: Device,
        cases: int,
        executor: Executor,
    ) -> None:
        super().__init__(spaces, seed, progress)
        self._device = device
        self.total = cases
        self._executor = executor
        self._batches: list[Answered] = []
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

    def batches(self) -> list[Answered]:
        return self._batches

    def simplest(self, wrong: Answered) -> Answered:
        few = wrong.select(sparsest(wrong.cases, EXAMPLES))
        self._device.confirm(few)
        seen = dict(zip(keys(few.cases), few.d, strict=True))

        def mismatches(cases: Cases) -> Array:
            answered = self._device.ask(cases)
            differ = self.differ(self.predicted(cases), answered.d)
            seen.update(zip(keys(cases.select(differ)), answered.d[differ], strict=True))
            return differ

        minimal = shrunk(self.signature, few.cases, mismatches)
        found = Answered(minimal, np.array([seen[key] for key in keys(minimal)]))
        self._device.confirm(found)
        return found

    def doubt(self) -> None:
        self._device.confirm(self.fitter.pool.answered)

    def _run_while_steady(self) -> Fit:
        self.progress(0, self.total)
        try:
            self.begin("probes", self._device.ask_first(self._probes()))
            self._batches += map(self._device.ask, self._stress())
            while True:
                self.sift("stress")
                if not self._separate() and not self.fitter.broaden() and self._validate():
                    break
            self.doubt()
            return self.fitted("suite")
        except NoModelError:
            wrong = self.wrong(self.fitter.pool.answered)
            return self.unexplained(self.fitter.pool.size, len(wrong.d), wrong)

    def _probes(self) -> Cases:
        """The targeted vectors, and cases so sparse that each depends on only a few parameters."""
        signature, random = self.signature, self.random
        return Cases.joined(
            [
                vectors.as_cases(vectors.targeted(signature)),
                *(sparse_cases(signature, random, 400, terms) for terms in (1, 2, 3)),
                piled_cases(signature, random, 100),
                suites.suite_cases(signature, self.seed, _FITTING_START, 100),
            ]
        )

    def _stress(self) -> Iterator[Cases]:
        signature, random = self.signature, self.random
        yield Cases.joined([sparse_cases(signature, random, _BATCH // 2, terms) for terms in (2, 3)])
        yield suites.suite_cases(signature, self.seed, _FITTING_START + _BATCH, _BATCH)
        yield Cases.joined(
            [sparse_cases(signature, random, _BATCH // 2, 5), piled_cases(signature, random, _BATCH // 2)]
        )
        yield vanishing_cases(signature, random)

    def _separate(self) -> bool:
        """Ask about cases on which the survivors disagree, and say whether any was found."""
        rounds, fruitless = len(self.rounds), 0
        # A draw costs about as much as half a million suite cases, so a longer run can afford more.
        while fruitless < min(2 + self.total // 10**6, 8):
            cases = self._aimed()
            predicted = Answered(cases, self.predicted(cases))
            disputed = self.against_rivals(predicted, self.fitter.rivals)
            if len(disputed):
                self.learn("separation", self._device.ask(cases.select(disputed)), np.arange(len(disputed)))
            fruitless = 0 if len(disputed) else fruitless + 1
        return len(self.rounds) > rounds

    def _aimed(self) -> Cases:
        """Cases near those that refuted rules before, and cases whose terms lie at the rivals' widths."""
        widths = {width for space, rows in self.fitter.rivals for width in space.widths(rows)}
        levels = {level for space, rows in self.fitter.rivals for level in space.levels(rows)}
        parents = self.fitter.pool.sharpest(128).cases
        return Cases.joined(
            [
                mutated(self.signature, self.random, parents, _BATCH // 2),
                sparse_cases(self.signature, self.random, _BATCH // 2, 3, sorted(widths), sorted(levels)),
            ]
        )

    def _validate(self) -> bool:
        """Whether the model passes the requested count of suite cases. It learns from the first that fail."""
        journal, unit = self._device.journal, self.fitter.unit
        stamp = digest(json.dumps([__version__, unit.to_dict(), self.nans_alike]).encode())
        passed = 0

        def unchecked() -> Iterator[_Chunk]:
            nonlocal passed
            for chunk in self._chunks(unit):
                if (entry := journal.find(chunk.name, chunk.size)) and entry.passed == stamp:
                    passed += chunk.size
                    self.progress(passed, self.total)
                else:
                    yield chunk

        for chunk, predicted in run_tasks(_predict, unchecked(), executor=self._executor, ordered=True):
            entry = journal.find(chunk.name, chunk.size)
            d = entry.d if entry else self._device.answer(predicted.cases)
            wrong = np.flatnonzero(self.differ(predicted.d, d))
            journal.store(chunk.name, Entry(d, None if len(wrong) else stamp))
            if len(wrong):
                self._chunks_used_for_fitting.add(chunk.number)
                self._batches.append(Answered(predicted.cases, d))
                self.learn("suite", self._batches[-1], wrong[:EXAMPLES])
                return False
            passed += chunk.size
            self.progress(passed, self.total)
        return True

    def _chunks(self, unit: Unit) -> Iterator[_Chunk]:
        numbers = (number for number in count() if number not in self._chunks_used_for_fitting)
        for start, number in zip(range(0, self.total, suites.CHUNK_CASES), numbers, strict=False):
            yield _Chunk(self.signature, self.seed, number, min(suites.CHUNK_CASES, self.total - start), unit)
