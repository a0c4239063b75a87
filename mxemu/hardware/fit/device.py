"""Asking a live device: through the journal, or again and again to see whether it keeps its word."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mxemu.errors import InputError, InputTypeError
from mxemu.hardware.answers.sets import Answers
from mxemu.hardware.cases.dot_products import Cases, Signature, keys
from mxemu.hardware.cases.suites import columns, suite_chunk
from mxemu.hardware.fit.journal import START_AGAIN, Journal, StoredBatch, digest, suite_batch_name
from mxemu.hardware.fit.result import Counterexample
from mxemu.hardware.fit.shrink import shrunk, sparsest
from mxemu.hardware.runner import EmulatedRunner, Runner
from mxemu.model.formats import Array
from mxemu.ops.arrays import as_array

# The most factors in one question about a flaky case, and the calls over which its repeats are spread.
_FACTORS_PER_CALL = 1 << 20
_CALLS = 3
# A run may go on after a driver's or compiler's update.
_IDENTITY = ("origin", "device", "target", "instruction")


class FlakyError(Exception):
    """The device gave two answers to the same cases. `refine` turns this into its result."""

    def __init__(self, first: Answers, second: Array) -> None:
        self.first, self.second = first, second


class CallableDevice:
    """A function of a[n, k], b[n, k], c[n] and any scales, in the formats' dtypes."""

    labels = None

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def answer(self, signature: Signature, cases: Cases) -> Array:
        arrays = zip((words for words in cases if words is not None), columns(signature), strict=True)
        returned = self._function(*(words.view(fmt.dtype).copy() for words, (fmt, _) in arrays))
        c = cases.c
        d, result = as_array(returned, "the device's answer"), signature.d_format
        if d.dtype.newbyteorder("=") != result.dtype:
            found = d.dtype if d.ndim else type(returned).__name__
            raise InputTypeError(
                f"the device must return an array of {result.dtype} for {result}, not {found}"
            )
        if d.shape != c.shape:
            raise InputError(f"the device must return one value per case, shape {c.shape}, not {d.shape}")
        return d.astype(result.dtype).view(result.word_dtype)


class LiveDevice:
    """It is only ever called from the thread that called `refine`, one batch at a time."""

    def __init__(
        self, source: CallableDevice | Runner | EmulatedRunner, signature: Signature, journal: Journal
    ) -> None:
        self.signature = signature
        self.journal = journal
        self.asked = 0
        """How many cases it has answered in this call of `refine`."""
        self.payloads_waver = False
        """Whether it has given one case two NaN words, as code does that has a vector loop and a tail."""
        self._source = source

    @property
    def origin(self) -> str:
        return self.journal.device["origin"]

    def answer(self, cases: Cases) -> Array:
        self.asked += cases.size
        return self._source.answer(self.signature, cases)

    def ask(self, cases: Cases) -> Answers:
        """The stored answers, or else the device's, which are stored."""
        stored = self.journal.find(_name(cases), cases.size)
        if stored is None:
            stored = StoredBatch(self.answer(cases))
            self.journal.store(_name(cases), stored)
        return Answers(cases, stored.d)

    def ask_first(self, cases: Cases, seed: int) -> Answers:
        """Ask even if answers are stored, so that one folder never mixes two devices."""
        answers = Answers(cases, self.answer(cases))
        if labels := self._source.labels:
            self.journal.device = {name: getattr(labels, name) for name in _IDENTITY}
        self.confirm(answers)
        if stored := self.journal.find(_name(cases), cases.size):
            self._require_same_device(stored.d, answers.d)
            return answers
        # Another release began with other cases, but its suite is the same.
        if first := self.journal.first_suite_batch():
            number, size = first
            stored = self.journal.find(suite_batch_name(number, size), size)
            assert stored
            self._require_same_device(stored.d, self.answer(suite_chunk(self.signature, seed, number, size)))
        self.journal.store(_name(cases), StoredBatch(answers.d))
        return answers

    def _require_same_device(self, stored: Array, fresh: Array) -> None:
        differ = self._conflict(stored, fresh) if self.payloads_waver else stored != fresh
        if differ.any():
            raise InputError(
                f"the device now answers {np.count_nonzero(differ)} of {len(fresh)} cases otherwise than "
                f"{self.journal.folder} records; {START_AGAIN}"
            )

    def confirm(self, answers: Answers) -> None:
        """Ask again in another order, and raise FlakyError unless the answers are the same."""
        moved = answers.select(np.roll(np.arange(answers.size), 1))
        again = self.answer(moved.cases)
        differ = self._conflict(moved.d, again)
        if differ.any():
            raise FlakyError(moved.select(differ), again[differ])
        self.payloads_waver |= bool((moved.d != again).any())

    def flaky_examples(self, error: FlakyError, count: int) -> list[Counterexample]:
        """Minimal cases with several answers. One that wavers too rarely to shrink stays as it was."""
        picks = sparsest(error.first.cases, count)
        cases = error.first.cases.select(picks)
        seen = dict(zip(keys(cases), np.column_stack([error.first.d, error.second])[picks], strict=True))
        answers = self._repeated(cases, 512)
        # How often the least steady case gives another word.
        rate = max((answers != answers[0]).mean(axis=0).clip(max=0.5).max(), 1e-5)

        def wavers(variants: Cases) -> Array:
            answers = self._repeated(variants, int(8 / rate))
            unsteady = np.asarray(self._conflict(answers, answers[0]).any(axis=0))
            for key, words in zip(keys(variants.select(unsteady)), answers.T[unsteady], strict=True):
                seen[key] = np.unique(words)
            return unsteady

        # A rare fault may not depend on the inputs at all, and then the best case to repeat is the empty one.
        empty = Cases._make(None if words is None else np.zeros_like(words) for words in cases.select([0]))
        minimal = empty if wavers(empty)[0] else shrunk(self.signature, cases, wavers)
        return [
            Counterexample.of(self.signature, minimal.select(i), seen[key])
            for i, key in enumerate(keys(minimal))
        ]

    def _conflict(self, first: Array, second: Array) -> Array:
        """Where words differ in more than a NaN's payload."""
        is_nan = self.signature.d_format.is_nan
        differ: Array = (first != second) & ~(is_nan(first) & is_nan(second))
        return differ

    def _repeated(self, cases: Cases, repeats: int) -> Array:
        """answers[repeat, case], from several calls, with the cases in a new order each time."""
        repeats = max(min(repeats, _FACTORS_PER_CALL // cases.a.size), 1)
        random = np.random.default_rng(0)
        answers = np.empty((_CALLS, repeats * cases.size), self.signature.d_format.word_dtype)
        for row in answers:
            order = random.permutation(len(row))
            row[order] = self.answer(cases.select(order % cases.size))
        return answers.reshape(-1, cases.size)


def _name(cases: Cases) -> str:
    return digest(*(words.tobytes() for words in cases if words is not None))
