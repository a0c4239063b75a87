"""The cases that models are fitted on."""

import numpy as np

from mxemu.formats import Array
from mxemu.probes.cases import Signature
from mxemu.refinement.space import Space
from mxemu.refinement.trial import Answered, Trial

_SCREEN = 48


class Pool:
    """Answered cases, ordered so that those which last ruled a model out are tried first."""

    def __init__(self, signature: Signature, answered: Answered) -> None:
        self.signature = signature
        self.trial = Trial(signature, answered)
        self._order = self.trial.everything
        self._passed: dict[bytes, int] = {}
        """For each row that has fitted, how many cases there were."""

    @property
    def answered(self) -> Answered:
        return self.trial.answered

    @property
    def size(self) -> int:
        return len(self._order)

    @property
    def nan_words(self) -> list[int]:
        """The NaN words among the answers, commonest first. A rule has only one."""
        d = self.answered.d
        words, counts = np.unique(d[self.signature.d_format.is_nan(d)], return_counts=True)
        return [int(word) for word in words[np.argsort(-counts, kind="stable")]]

    def add(self, answered: Answered) -> None:
        old = self.size
        self.trial = Trial(self.signature, Answered.joined([self.answered, answered]))
        self._order = np.concatenate([self.trial.everything[old:], self._order])

    def sharpest(self, count: int) -> Answered:
        return self.answered.select(self._order[:count])

    def screen(self, space: Space, rows: Array, count: int = _SCREEN) -> Array:
        """The rows that explain the sharpest cases. Any other row cannot fit."""
        return rows[self._explains(space, rows, self._order[:count])]

    def fitting(self, space: Space, rows: Array) -> Array:
        """The rows that explain every case."""
        checked = min((self._passed.get(row.tobytes(), 0) for row in rows), default=self.size)
        rows = rows[self._explains(space, rows, self._order[self._order >= checked])]
        self._passed.update((row.tobytes(), self.size) for row in rows)
        return rows

    def _explains(self, space: Space, rows: Array, picks: Array) -> Array:
        by_model, by_case = self.trial.losses(space, rows, picks, limit=0)
        if by_case.any():
            decisive = np.zeros(self.size, bool)
            decisive[picks] = by_case > 0
            self._order = self._order[np.argsort(~decisive[self._order], kind="stable")]
        explains: Array = by_model == 0
        return explains
