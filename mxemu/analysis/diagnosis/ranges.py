"""Ranges of k whose products add up to the errors of a sample of outputs."""

from typing import NamedTuple

import numpy as np

from mxemu.formats import Array

_MOST = 8
# A range has to earn its place among so many outputs, or it may fit by chance.
_OUTPUTS_PER_RANGE = 24
_DESCENTS = 4
_TREND_KEPT = 0.02


class Miscount(NamedTuple):
    ks: range
    sign: int
    """-1 if they were dropped, and 1 if they were added twice."""
    ambiguous: bool = False


def miscounts(products: Array, errors: Array, weights: Array, *, anywhere: bool) -> list[Miscount]:
    """The ranges that best explain errors[output] by products[output, k], taken one after the other.

    Unless `anywhere`, only the tails that tiles of a power of two would leave are tried.
    """
    k, found = products.shape[1], list[Miscount]()
    if not k:
        return found
    weighted = products.T * weights
    trend = np.nan_to_num(weighted.sum(0) / np.linalg.norm(weighted.sum(0)))

    def damped(x: Array) -> Array:
        """Products of one sign look alike. What they share tells a range's length, and hides its place."""
        return np.asarray(x - (1 - _TREND_KEPT) * (x @ trend)[..., None] * trend)

    sums, left = (
        np.concatenate([np.zeros((1, errors.size)), np.cumsum(damped(weighted), 0)]),
        errors * weights,
    )
    for _ in range(min(max(errors.size // _OUTPUTS_PER_RANGE, 1), _MOST)):
        fits = {sign: _Fit(sums, sign * damped(left)) for sign in (-1, 1)}
        ranges = {sign: fit.best() if anywhere else fit.best_tail() for sign, fit in fits.items()}
        sign = min(fits, key=lambda sign: fits[sign].cost(ranges[sign]))
        fit, ks = fits[sign], ranges[sign]
        if not fit.cost(ks) < 0.9 * fit.cost(range(0)):
            break
        # On data such as ones, every range of that length fits. A tail is then the likeliest.
        tail, head = range(k - len(ks), k), range(len(ks))
        equal = [x for x in (tail, head) if fit.cost(x) <= fit.cost(ks) + 1e-9 * fit.cost(range(0))]
        ks = equal[0] if equal else ks
        found.append(Miscount(ks, sign, len(set(equal)) > 1))
        left = left - sign * weighted[ks.start : ks.stop].sum(0)
        if np.median(abs(left)) < 0.5 and fit.cost(ks) < 0.05 * fit.cost(range(0)):
            break
    return sorted(found, key=lambda x: x.ks.start)


class _Fit(NamedTuple):
    sums: Array
    """[k, output]: the sum of the products before k."""
    target: Array

    def cost(self, ks: range) -> float:
        return float(self._costs(self.sums[ks.stop] - self.sums[ks.start]))

    def best_tail(self) -> range:
        k = len(self.sums) - 1
        return min((range((k - 1) >> i << i, k) for i in range(k.bit_length() + 1)), key=self.cost)

    def best(self) -> range:
        """Slide a window of each power of two, then move the best one's ends and slide it again."""
        sums = self.sums
        ks = min((self._slid(1 << i) for i in range((len(sums) - 1).bit_length())), key=self.cost)
        for _ in range(_DESCENTS):
            start = int(np.argmin(self._costs(sums[ks.stop] - sums[: ks.stop])))
            moved = self._slid(1 + int(np.argmin(self._costs(sums[start + 1 :] - sums[start]))))
            if moved == ks:
                break
            ks = moved
        return ks

    def _slid(self, length: int) -> range:
        start = int(np.argmin(self._costs(self.sums[length:] - self.sums[:-length])))
        return range(start, start + length)

    def _costs(self, totals: Array) -> Array:
        left = totals - self.target
        return np.asarray(np.einsum("...i,...i", left, left))
