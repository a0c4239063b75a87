"""Which word a NaN result has, learned as an ordered list of causes."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from mxemu.hardware.answers.sets import Answers
from mxemu.hardware.cases.dot_products import Cases, Signature, emulate
from mxemu.hardware.fit.pool import unit_of
from mxemu.model.formats import Array
from mxemu.model.rules.datapath import Datapath, NanCase
from mxemu.model.rules.rule import TreeRule

_Cause = tuple[str, int | None]
"""A NaN's source, and the one product that counts, if any."""


def with_nans(tree: Datapath, signature: Signature, answers: Answers) -> Datapath | None:
    """The tree with the shortest list found that gives every NaN answer its word; None if none is found."""
    is_nan = signature.d_format.is_nan
    is_recorded_nan = is_nan(answers.d) & (answers.flags == 0)
    nans = answers.select(is_recorded_nan & is_nan(_words(tree, signature, answers.cases)))

    def fits(tree: Datapath) -> bool:
        return bool((_words(tree, signature, nans.cases) == nans.d).all())

    words = np.unique(nans.d)
    if len(words) < 2:
        return replace(tree, nans=(), nan=int(words[0]) if len(words) else tree.nan)
    if fits(tree):
        return tree
    for evidence in _single_steps(tree.step, signature, nans):
        found = _with_greedy_list(tree, signature, evidence)
        if found and fits(found):
            return _without_needless_causes(found, fits)
    return None


def _without_needless_causes(tree: Datapath, fits: Callable[[Datapath], bool]) -> Datapath:
    for case in reversed(tree.nans):
        shorter = replace(tree, nans=tuple(other for other in tree.nans if other != case))
        if fits(shorter):
            tree = shorter
    return tree


def _words(tree: Datapath, signature: Signature, cases: Cases) -> Array:
    return emulate(unit_of(signature, TreeRule(tree=tree)), cases, path="general", threads=1)


def _single_steps(step: int, signature: Signature, nans: Answers) -> list[Answers]:
    """The cases whose Inf and NaN operands all lie in one step, moved so that this step is the last.

    A moved case counts only if later steps pass a NaN on. So there are two sets to try: with and without.
    """
    cases, k = nans.cases, signature.k
    steps = math.ceil(k / step)
    is_special = np.zeros((cases.size, steps * step), bool)
    for words, fmt in ((cases.a, signature.a_format), (cases.b, signature.b_format)):
        is_special[:, :k] |= fmt.is_nan(words) | (fmt.magnitude(words) > fmt.largest_magnitude)
    has_special = np.asarray(is_special.reshape(cases.size, steps, step).any(axis=2))
    only_in_last = ~has_special[:, :-1].any(axis=1)
    unmoved = nans.select(only_in_last)
    if signature.scaling or k % step:
        return [unmoved]

    rotation = np.where(only_in_last, 0, (has_special.argmax(axis=1) + 1) * step)
    columns = (np.arange(k) + rotation[:, None]) % k
    moved = Cases(np.take_along_axis(cases.a, columns, 1), np.take_along_axis(cases.b, columns, 1), cases.c)
    c_is_finite = signature.c_format.magnitude(cases.c) <= signature.c_format.largest_magnitude
    can_move = (has_special.sum(axis=1) <= 1) & (only_in_last | c_is_finite)
    return [Answers(moved, nans.d).select(can_move), unmoved]


def _with_greedy_list(tree: Datapath, signature: Signature, nans: Answers) -> Datapath | None:
    """Take the cause that accounts for the most cases without exception, and go on with the others."""
    plain_nan = signature.d_format.nan_word or 0
    marker = plain_nan + 1

    def words_with(case: NanCase) -> Array:
        return _words(replace(tree, nan=plain_nan, nans=(case,)), signature, nans.cases)

    # The emulator itself tells where a cause applies: there a tree that lists only it gives the marker.
    applies: dict[_Cause, Array] = {}
    keeps_payload: dict[_Cause, Array] = {}
    for source, k in _causes(tree.step):
        applies[source, k] = words_with(NanCase(source, word=marker, k=k)) == marker
        if source in ("a", "b", "c"):
            keeps_payload[source, k] = words_with(NanCase(source, k=k)) == nans.d

    # Left out are the cases that lost their NaN when they were moved, and those in which an overflow made
    # one before the last step.
    unexplained = signature.d_format.is_nan(words_with(NanCase("c")))
    unexplained &= ~applies["c", None] | signature.c_format.is_nan(nans.cases.c)
    has_no_cause = unexplained & ~np.any([*applies.values()], axis=0)

    listed: list[NanCase] = []
    while len(np.unique(nans.d[unexplained])) > 1:
        explained_by: dict[NanCase, int] = {}
        for (source, k), is_caused in applies.items():
            rows = np.flatnonzero(is_caused & unexplained)
            if not len(rows):
                continue
            if (source, k) in keeps_payload and keeps_payload[source, k][rows].all():
                explained_by[NanCase(source, k=k)] = len(rows)
            elif len(np.unique(nans.d[rows])) == 1:
                explained_by[NanCase(source, word=int(nans.d[rows[0]]), k=k)] = len(rows)
        if not explained_by:
            return None
        best = max(explained_by, key=explained_by.__getitem__)
        listed.append(best)
        unexplained &= ~applies[best.source, best.k]

    other_words = nans.d[has_no_cause if has_no_cause.any() else unexplained]
    return replace(tree, nans=tuple(listed), nan=int(other_words[0]) if len(other_words) else tree.nan)


def _causes(step: int) -> list[_Cause]:
    causes: list[_Cause] = [(source, None) for source in NanCase.allowed("source")]
    if step > 1:
        causes += [(source, k) for k in range(step) for source in ("a", "b", "invalid")]
    return causes
