"""The shape of a tree, from two experiments that assume no width and no rounding.

Cancellation shows which terms meet before a sum is rounded or cut. Exchange shows the groups that it
misses: two products can swap places unnoticed only if they enter one sum in the same way.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import combinations
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.random import Generator

from mxemu.hardware.answers.sets import Answers
from mxemu.hardware.cases.dot_products import Cases, Signature, keys
from mxemu.hardware.cases.drawing import values_of
from mxemu.hardware.cases.hard import term_cases
from mxemu.hardware.cases.vectors.triples import (
    ADDEND,
    Triple,
    fixed_triples,
    gaps,
    tiny_exponent,
    triple_cases,
)
from mxemu.model.formats import Array
from mxemu.model.rules.datapath import MAX_STEP

Nesting: TypeAlias = "int | tuple[Nesting, ...]"
"""A product's k, ADDEND, or the terms of a sum."""

Ask = Callable[[Cases], Answers]
Classes = Sequence[Sequence[int]]
"""Sets of products whose places make no difference."""

# Chains and balanced trees longer than this are slow to fit, so they are tried only if the answers show them.
_LONGEST_GUESSED_CHAIN = 16
# So few cases tell most products apart, which spares asking the rest about those.
_FIRST_EXCHANGES = 64


class _Meeting(NamedTuple):
    """Of three leaves, the two that are added first."""

    margin: int
    """How many more answers speak for this pair than for the next likeliest."""
    one: int
    other: int


_Meetings = dict[Triple, _Meeting]


def asked_shape(signature: Signature, random: Generator, ask: Ask) -> tuple[Nesting, list[list[int]]]:
    """How c and the first products meet on a live device, and the sets of products that can be exchanged."""
    meetings: _Meetings = {}

    def survey(leaves: Sequence[int]) -> None:
        # The triples that hold one chosen leaf are enough to split the leaves among the terms of their sum.
        triples = [(leaves[0], *pair) for pair in combinations(leaves[1:], 2)]
        triples = [triple for triple in triples if triple not in meetings]
        if triples and gaps(signature):
            returns = sum(_tiny_term_returns(signature, triples, gap, ask) for gap in gaps(signature))
            meetings.update(_meetings(triples, np.asarray(returns)))

    shape = _built(_leaves(signature), meetings, survey)
    cases = Cases.joined([term_cases(signature, random, 256, terms) for terms in (3, 4, 6, 12)])
    cases = cases.select(random.permutation(cases.size))
    classes: list[list[int]] = []
    for node in _sums(shape):
        products = [term for term in node if isinstance(term, int) and term != ADDEND]
        classes += _exchangeable(signature, cases, products, ask)
    return shape, classes


def recorded_shape(signature: Signature, answers: Answers) -> Nesting:
    """The same from the structural questions, as far as a capture holds them."""
    meetings: _Meetings = {}
    triples = fixed_triples(signature.k)
    if triples and gaps(signature) and answers.size >= 3 * len(triples):
        gap = gaps(signature)[0]
        recorded = dict(zip(keys(answers.cases), answers.d, strict=True))
        words = [recorded.get(key) for key in keys(triple_cases(signature, triples, gap))]
        if None not in words:
            d = values_of(np.array(words, answers.d.dtype), signature.d_format)
            meetings = _meetings(triples, (d == 2.0 ** tiny_exponent(signature, gap)).astype(np.int64))
    return _built(_leaves(signature), meetings, lambda leaves: None)


def witnesses(signature: Signature, shape: Nesting) -> list[Cases]:
    """For each inner sum, the questions that show it, so that no search drops it for want of a case."""
    triples = []
    for node in _sums(shape):
        for index, term in enumerate(node):
            if not isinstance(term, int):
                # Two leaves that meet in the inner sum, and one from the term beside it.
                triples.append(
                    (_leaves_of(term[0])[0], _leaves_of(term[1])[0], _leaves_of(node[index - 1])[0])
                )
    return [triple_cases(signature, triples, gap) for gap in gaps(signature)[::2] if triples]


def first_step(shape: Nesting, step: int, classes: Classes) -> Nesting:
    """A shape without the products from k = step on, and with each class that is part of a sum as a group."""
    if isinstance(shape, int):
        return shape if shape < step else ()
    terms = [x for x in (first_step(term, step, classes) for term in shape) if x != ()]
    products = [x for x in terms if isinstance(x, int) and x != ADDEND]
    for members in classes:
        group = tuple(k for k in members if k in products)
        if 1 < len(group) < len(products):
            terms = [group if x == group[0] else x for x in terms if x not in group[1:]]
    return terms[0] if len(terms) == 1 else tuple(terms)


def seen_steps(shape: Nesting) -> list[int]:
    """The lengths after which a step may have ended: c and that many products make up a sum."""
    found = (sorted(_leaves_of(node)) for node in _sums(shape))
    return [leaves[-1] + 1 for leaves in found if leaves == list(range(ADDEND, leaves[-1] + 1))]


def likely_shapes(signature: Signature, shape: Nesting, classes: Classes) -> list[Nesting]:
    """Shapes of one step. The answers show how a whole case is added, but not always where a step ends."""
    k = min(signature.k, MAX_STEP)
    if shape != _one_sum(k):
        seen = seen_steps(shape)
        steps = sorted({*seen[:2], *(step for step in seen if k % step == 0)})
    elif first_step(shape, k, classes) != shape:
        # Only the exchanges showed anything, and they may have shown groups or steps.
        steps = _plausible_steps(k, classes)
    else:
        steps = []
    shapes = [first_step(shape, step, classes) for step in steps]
    if signature.scaling and shape == _one_sum(k) and signature.scaling.block < k:
        # Products under one scale lie too close for cancellation to show that they meet first.
        block = signature.scaling.block
        shapes.append(first_step(shape, k, [range(start, start + block) for start in range(0, k, block)]))
    return list(dict.fromkeys(shapes))


def other_shapes(signature: Signature, shape: Nesting, classes: Classes) -> list[Nesting]:
    """For every plausible step: the shape with and without its groups, and the shapes that chips have."""
    steps = _plausible_steps(min(signature.k, MAX_STEP), classes)
    shapes = []
    for step in (*steps, *seen_steps(shape)):
        shapes += [first_step(shape, step, classes), first_step(shape, step, ())]
    for step in steps:
        shapes += _usual_shapes(step) if step <= _LONGEST_GUESSED_CHAIN else [_one_sum(step)]
    return list(dict.fromkeys(shapes))


def _plausible_steps(k: int, classes: Classes) -> list[int]:
    """A step divides k, or ends with the first group."""
    divisors = [step for step in range(1, k + 1) if k % step == 0]
    group_ends = [max(members) + 1 for members in classes if len(members) > 1]
    return divisors + group_ends[:1]


def _one_sum(step: int) -> Nesting:
    return (*range(step), ADDEND)


def _usual_shapes(step: int) -> list[Nesting]:
    """One sum; a chain from c with the last k first; a chain and a balanced tree that add c last."""
    backwards: Nesting = ADDEND
    for k in reversed(range(step)):
        backwards = k, backwards
    forwards: Nesting = 0
    for k in range(1, step):
        forwards = forwards, k
    level: list[Nesting] = list(range(step))
    while len(level) > 1:
        pairs: list[Nesting] = list(zip(level[::2], level[1::2], strict=False))
        level = pairs + level[2 * len(pairs) :]
    return [_one_sum(step), backwards, (forwards, ADDEND), (level[0], ADDEND)]


def _leaves(signature: Signature) -> list[int]:
    return list(range(ADDEND, min(signature.k, MAX_STEP)))


def _sums(shape: Nesting) -> Iterator[tuple[Nesting, ...]]:
    if not isinstance(shape, int):
        for term in shape:
            yield from _sums(term)
        yield shape


def _leaves_of(shape: Nesting) -> list[int]:
    return [shape] if isinstance(shape, int) else [leaf for term in shape for leaf in _leaves_of(term)]


def _tiny_term_returns(signature: Signature, triples: Sequence[Triple], gap: int, ask: Ask) -> Array:
    """Whether each tiny term comes back. Where X - X leaves a rest, doubling the term must show in d."""
    parts = [triple_cases(signature, triples, gap, doubled=doubled) for doubled in (False, True)]
    once, twice = values_of(ask(Cases.joined(parts)).d, signature.d_format).reshape(2, -1)
    with np.errstate(invalid="ignore"):
        back: Array = twice - once == 2.0 ** tiny_exponent(signature, gap)
    return back.astype(np.int64)


def _meetings(triples: Sequence[Triple], returns: Array) -> _Meetings:
    """The term that comes back more often than both others is the one that joins last."""
    meetings = {}
    for triple, counts in zip(triples, returns.reshape(-1, 3).tolist(), strict=True):
        last = counts.index(max(counts))
        margin = counts[last] - sorted(counts)[1]
        meetings[triple] = _Meeting(margin, triple[last - 1], triple[last - 2])
    return meetings


def _built(leaves: list[int], meetings: _Meetings, survey: Callable[[Sequence[int]], None]) -> Nesting:
    """Aho's BUILD: leaves that meet before some third one belong to one term of their sum.

    Where the answers contradict each other, the least supported give way.
    """
    if len(leaves) == 1:
        return leaves[0]
    survey(leaves)
    inside = set(leaves)
    links = [link for triple, link in meetings.items() if link.margin and inside.issuperset(triple)]
    term_of = {leaf: frozenset([leaf]) for leaf in leaves}
    for link in sorted(links, reverse=True):
        joined = term_of[link.one] | term_of[link.other]
        # A link that would put all the leaves into one term contradicts the stronger ones before it.
        if len(joined) < len(leaves):
            term_of |= dict.fromkeys(joined, joined)
    terms = sorted(sorted(term) for term in set(term_of.values()))
    if leaves[0] == ADDEND:
        # c's term stands last, as in every known unit.
        terms.append(terms.pop(0))
    return tuple(_built(term, meetings, survey) for term in terms)


def _exchangeable(signature: Signature, cases: Cases, ks: list[int], ask: Ask) -> Iterator[list[int]]:
    """Split the products of a sum into those whose places make no difference."""
    if cases.scale_a is not None and cases.scale_b is not None:
        # A product must keep its value wherever it goes.
        cases.scale_a[:], cases.scale_b[:] = cases.scale_a[:, -1:], cases.scale_b[:, -1:]
    while len(ks) > 1:
        first, *alike = ks
        # Each case is rotated until it has a product at `first`, or the exchange could show nothing.
        shifts = (cases.a != 0).argmax(axis=1) - first
        columns = (np.arange(signature.k) + shifts[:, None]) % signature.k
        a, b = np.take_along_axis(cases.a, columns, axis=1), np.take_along_axis(cases.b, columns, axis=1)
        moved = cases._replace(a=a, b=b)
        for rows in (slice(_FIRST_EXCHANGES), slice(_FIRST_EXCHANGES, None)):
            variants = [_swapped(moved.select(rows), first, k) for k in (first, *alike)]
            d = ask(Cases.joined(variants)).d.reshape(len(variants), -1)
            same = ((d[1:] == d[0]) | signature.d_format.is_nan(d[0])).all(axis=1)
            alike = [k for k, kept in zip(alike, same, strict=True) if kept]
        yield [first, *alike]
        ks = [k for k in ks[1:] if k not in alike]


def _swapped(cases: Cases, i: int, j: int) -> Cases:
    order = np.arange(cases.a.shape[1])
    order[[i, j]] = j, i
    return cases._replace(a=cases.a[:, order], b=cases.b[:, order])
