"""Makes failing cases minimal. Variants are tried in batches, since each question may start a process."""

import math
from collections.abc import Callable

import numpy as np

from mxemu.hardware.cases.dot_products import Cases, Signature, as_lines
from mxemu.hardware.cases.suites import columns
from mxemu.model.formats import Array, Format

# A long case loses its products in blocks, so that it has no more variants than a short one.
_MOST_BLOCKS = 64


def shrunk(signature: Signature, cases: Cases, fails: Callable[[Cases], Array]) -> Cases:
    """Distinct cases that still fail, and in which no product, c, sign or fraction bit can be dropped."""
    lines = list(as_lines(cases))
    unfinished = list(range(len(lines)))
    while unfinished:
        variants = [_variants(signature, lines[i]) for i in unfinished]
        failing = _failing(signature, variants, fails)
        # A variant only clears bits, so the changes of several combine by AND.
        combined = [np.bitwise_and.accumulate(found, axis=0)[1:] for found in failing]
        for i, found, more in zip(unfinished, failing, _failing(signature, combined, fails), strict=True):
            if len(found):
                lines[i] = _simplest_first(np.concatenate([found, more]))[0]
        unfinished = [i for i, found in zip(unfinished, failing, strict=True) if len(found)]
    return _as_cases(signature, _simplest_first(np.unique(lines, axis=0)))


def sparsest(cases: Cases, count: int) -> Array:
    """The indices of the cases with the fewest nonzero terms."""
    terms = ((cases.a != 0) & (cases.b != 0)).sum(axis=1) + (cases.c != 0)
    return np.argsort(terms, kind="stable")[:count]


def _variants(signature: Signature, line: Array) -> Array:
    """Simpler forms of a line, which holds a's words, b's, c and any scales. Scales stay."""
    k, variants = signature.k, []
    # Without a block of its products, for blocks that double in size.
    used = np.flatnonzero(line[:k] | line[k : 2 * k])
    size = math.ceil(len(used) / _MOST_BLOCKS)
    while 0 < size <= len(used):
        for start in range(0, len(used), size):
            block = used[start : start + size]
            variants.append(_changed(line, [*block, *(block + k)], 0))
        size *= 2
    # With one word simpler. While there are many products, only c is worth that.
    formats = signature.a_format, signature.b_format, signature.c_format
    first = 0 if len(used) <= _MOST_BLOCKS else 2 * k
    for index in first + np.flatnonzero(line[first : 2 * k + 1]):
        for word in _simpler_words(int(line[index]), formats[index // k]):
            variants.append(_changed(line, [int(index)], word))
    return np.array(variants, line.dtype).reshape(-1, len(line))


def _simpler_words(word: int, fmt: Format) -> set[int]:
    """Zero, and the word without its sign, its whole fraction or one bit of that."""
    low_bits = fmt.fraction_bits + fmt.padding_bits
    simpler = {0, word & ~fmt.sign_mask, (word >> low_bits) << low_bits}
    simpler |= {word & ~(1 << bit) for bit in range(low_bits)}
    return simpler - {word}


def _changed(line: Array, indices: list[int], word: int) -> Array:
    changed = line.copy()
    changed[indices] = word
    return changed


def _failing(signature: Signature, groups: list[Array], fails: Callable[[Cases], Array]) -> list[Array]:
    """The lines of each group that fail, simplest first, from one question."""
    lines = np.concatenate(groups)
    verdicts = fails(_as_cases(signature, lines)) if len(lines) else np.zeros(0, bool)
    parts = np.split(verdicts, np.cumsum([len(group) for group in groups])[:-1])
    return [_simplest_first(group[part]) for group, part in zip(groups, parts, strict=True)]


def _simplest_first(lines: Array) -> Array:
    order = np.lexsort((np.bitwise_count(lines).sum(axis=1), np.count_nonzero(lines, axis=1)))
    ordered: Array = lines[order]
    return ordered


def _as_cases(signature: Signature, lines: Array) -> Cases:
    formats, widths = zip(*columns(signature), strict=True)
    parts = np.split(lines, np.cumsum(widths)[:-1], axis=1)
    a, b, c, *scales = (part.astype(fmt.word_dtype) for part, fmt in zip(parts, formats, strict=True))
    return Cases(a, b, c[:, 0], *scales)
