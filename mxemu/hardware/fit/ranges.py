"""What the answers leave open about a model: the other values that each of its fields could have."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

from mxemu.errors import InputError
from mxemu.hardware.fit.discovery.moves import WIDTHS, Anatomy, Move, Places, grouped
from mxemu.hardware.fit.discovery.trees import with_field
from mxemu.hardware.fit.pool import Pool, unit_of
from mxemu.hardware.fit.result import AnyNan
from mxemu.model.rules.datapath import Align, Round
from mxemu.model.rules.rule import Rule, TreeRule
from mxemu.model.units.unit import Unit

# Of a field with more values than this, only the ends are put to the test.
_FEW_VALUES = 7


class Freedom(NamedTuple):
    ranges: dict[str, Collection[Any]]
    """The values that each field can take alone. A tree lists only its open fields, as in "s0 align.bits"."""
    neighbours: list[Unit]
    """The units that fit too and differ in one field, at the ends of its range."""
    rivals: list[Unit]
    """A few units that fit too, and between them take the ends of every range."""


class _Rival(NamedTuple):
    rule: Rule
    changed_fields: frozenset[str]


class _Field(NamedTuple):
    label: str
    fitting: Sequence[Any]
    changed: Callable[[Any, Any], Rule]
    """Gives a rule with another value in this field."""


def freedom_of(unit: Unit, pool: Pool, random: Generator) -> Freedom:
    rule = unit.rule
    found = _tree_fields(rule, pool, random) if isinstance(rule, TreeRule) else _named_fields(rule, pool)
    ranges: dict[str, Collection[Any]] = {}
    neighbours: list[Rule] = []
    rivals: list[_Rival] = []
    for field in found:
        ranges[field.label] = _compact(field.fitting)
        for value in _values_to_test(field.fitting):
            neighbour = field.changed(rule, value)
            if neighbour != rule and _explains(neighbour, pool):
                neighbours.append(neighbour)
                if not _added_to_a_rival(rivals, field, value, pool):
                    rivals.append(_Rival(neighbour, frozenset([field.label])))

    if not isinstance(rule, TreeRule):
        ranges["step"] = _with_longer_steps(rule, ranges["step"], pool.signature.k)
    if not pool.nan_words:
        ranges["nan"] = AnyNan(pool.signature.d_format)
    as_unit = partial(unit_of, pool.signature, nan_payloads=unit.nan_payloads)
    return Freedom(ranges, list(map(as_unit, neighbours)), [as_unit(rival.rule) for rival in rivals])


def _values_to_test(fitting: Sequence[Any]) -> Sequence[Any]:
    """All of a few, or else the ends. The first may be None, so the second counts as an end too."""
    if len(fitting) <= _FEW_VALUES:
        return fitting
    return fitting[0], fitting[1], fitting[-1]


def _added_to_a_rival(rivals: list[_Rival], field: _Field, value: Any, pool: Pool) -> bool:
    """Each rival is run on all the answers, so one carries as many changes as it can."""
    for index, rival in enumerate(rivals):
        if field.label in rival.changed_fields:
            continue
        with suppress(InputError):
            both = field.changed(rival.rule, value)
            if _explains(both, pool):
                rivals[index] = _Rival(both, rival.changed_fields | {field.label})
                return True
    return False


def _explains(rule: Rule, pool: Pool) -> bool:
    try:
        return pool.explained_by(unit_of(pool.signature, rule).datapath)
    except InputError:
        return False


def _named_fields(rule: Rule, pool: Pool) -> Iterator[_Field]:
    for name, now in rule.parameters().items():
        changed, fits = partial(_with_value, name), partial(_fits_with, rule, name, pool)
        allowed = rule.allowed(name)
        if name.endswith("nan"):
            fitting = [now]
        elif name == "step":
            fitting = list(filter(fits, (step for step in allowed if step <= pool.signature.k + 1)))
        elif name.endswith(("_bits", "_cutoff", "_floor")):
            # None is no limit, and so comes after the widest.
            ordered = [*allowed[1:], None] if allowed[0] is None else allowed
            fitting = _interval(ordered, ordered.index(now), fits)
        else:
            fitting = list(filter(fits, allowed))
        yield _Field(name, fitting, changed)


def _with_value(name: str, rule: Rule, value: Any) -> Rule:
    return replace(rule, **{name: value})


def _fits_with(rule: Rule, name: str, pool: Pool, value: Any) -> bool:
    try:
        return _explains(_with_value(name, rule, value), pool)
    except InputError:
        return False


def _interval(values: Sequence[Any], inside: int, fits: Callable[[Any], bool]) -> list[Any]:
    """The widths or floors that fit are taken to lie side by side, so their ends are found by bisection."""
    start = bisect_left(values, True, hi=inside, key=fits)
    stop = bisect_left(values, True, lo=inside + 1, key=lambda value: not fits(value))
    return list(values[start:stop])


def _with_longer_steps(rule: Rule, steps: Collection[int], k: int) -> Collection[int]:
    """No case can tell a step of k + 1 from a longer one."""
    if k + 1 not in steps:
        return steps
    return _compact([*steps, *(step for step in rule.allowed("step") if step > k + 1)])


def _tree_fields(rule: TreeRule, pool: Pool, random: Generator) -> Iterator[_Field]:
    for label, places, name, values in _tree_choices(Anatomy(rule.tree, pool.signature, random)):
        explains = pool.explained_by_each(Move.over(rule.tree, places, {name: values}).variants())
        fitting = [values[index] for index in np.flatnonzero(explains).tolist()]
        if len(fitting) > 1:
            yield _Field(label, fitting, partial(_with_tree_value, places, name))


def _with_tree_value(places: Places, name: str, rule: TreeRule, value: Any) -> Rule:
    return TreeRule(tree=with_field(rule.tree, places, name, value))


def _tree_choices(anatomy: Anatomy) -> Iterator[tuple[str, Places, str, Sequence[Any]]]:
    """Each field of each set of like sums, and each setting: its label, places, name and values."""
    sums, root = anatomy.sums, anatomy.root
    for places in grouped(sums, lambda place: (place == root, sums[place].align, sums[place].round)):
        first, is_last = sums[places[0]], root in places
        choices: dict[str, Sequence[Any]] = {}
        if first.align:
            choices["align.bits"] = WIDTHS
            choices["align.cut"] = Align.allowed("cut")
            choices["align.floor"] = anatomy.floors()
        if first.round:
            choices["round.bits"] = (
                range(anatomy.signature.d_format.fraction_bits, 0, -1) if is_last else WIDTHS
            )
            choices |= {f"round.{name}": Round.allowed(name) for name in ("mode", "under", "zero")}
            choices["round.over"] = anatomy.overflows(last=is_last)
        names = [anatomy.tree.name_of(sums[place]) for place in places]
        label = ", ".join(names) if len(names) < 3 else f"{names[0]}, ..., {names[-1]}"
        for name, values in choices.items():
            yield f"{label} {name}", places, name, values
    for name, values in anatomy.settings().items():
        # Exponents matter only to an alignment.
        if "exponent" not in name or any(node.align for node in sums.values()):
            yield name, (root,), name, values


def _compact(values: Sequence[Any]) -> Sequence[Any]:
    """Consecutive integers as a range, and anything else as a tuple."""
    if all(type(value) is int for value in values):
        values = sorted(values)
        if len(values) > 1 and values[-1] - values[0] == len(values) - 1:
            return range(values[0], values[-1] + 1)
    return tuple(values)
