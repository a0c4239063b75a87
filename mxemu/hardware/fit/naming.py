"""Giving a tree a name: read a rule's fields off it, and compare the bits.

Many trees give the same bits, so comparing trees would miss most names. For the same reason a field may be
read wrongly, and so each is then tried at the other values that the tree suggests.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from mxemu.errors import InputError
from mxemu.hardware.fit.discovery.trees import PLAIN, nodes_of
from mxemu.hardware.fit.pool import Pool, Variants, unit_of
from mxemu.model.formats import Array, Format
from mxemu.model.rules.datapath import Addend, Align, Datapath, Product, Sum
from mxemu.model.rules.named import FAMILIES, LateAddRule
from mxemu.model.rules.rule import FLUSH_SITES, FloatRule, Rule

# Where several families give the bits, the simplest is the name.
_SIMPLEST_FIRST = ("fma", "exact", "pairwise", "fused", "lowered", "late-add")
# A rule cannot say that it has no cut or no floor, so its widest and its lowest stand for those.
_NO_CUT = 48
_NO_FLOOR = -1024
# In a long chain nearly every sum could end a step, and the shortest are the likeliest.
_MOST_STEPS_READ = 3
# A reading that misses this share of the pool is of the wrong family.
_HOPELESS = 0.6
# A field is mended if it does better on this many of the wrong cases, and then on the whole pool.
_WRONG_CASES_TRIED = 48

_Fields = dict[str, Any]


class NamedRule(NamedTuple):
    rule: Rule
    loss: int


def named_rules_like(tree: Datapath, pool: Pool) -> Iterator[Rule]:
    """The named rules, read off a tree, that give the pool's answers. The caller checks their NaN words."""
    nan_words = dict.fromkeys([tree.nan, *(case.word for case in tree.nans if case.word)])
    for rule, loss in _nearest_of_each_family(tree, pool):
        if loss:
            continue
        nan_fields = [field for field in rule.parameters() if field.endswith("nan")]
        for words in product(nan_words, repeat=len(nan_fields)):
            yield replace(rule, **dict(zip(nan_fields, words, strict=True)))


def nearest_named_tree(tree: Datapath, pool: Pool) -> Datapath | None:
    """For a tree that does not fit: that of the named rule, read off it, which comes nearest to the answers.

    Real chips are built like named rules, and one field of a rule can change many sums of its tree at once.
    """
    nearest = None
    for found in _nearest_of_each_family(tree, pool):
        if nearest is None or found.loss < nearest.loss:
            nearest = found
        if not nearest.loss:
            break
    if nearest is None:
        return None
    return replace(nearest.rule.datapath(pool.signature.d_format), nans=())


def _nearest_of_each_family(tree: Datapath, pool: Pool) -> Iterator[NamedRule]:
    for name in dict.fromkeys([*_SIMPLEST_FIRST, *FAMILIES]):
        family = FAMILIES[name]
        if not issubclass(family, FloatRule):
            continue
        readings = []
        for step in _possible_steps(tree):
            with suppress(InputError):
                rule = _reading(step, family, pool.signature.d_format)
                readings.append((rule, pool.losses(_variants(rule, pool)).by_case))
        if readings:
            rule, losses = min(readings, key=lambda reading: reading[1].sum())
            if np.count_nonzero(losses) < _HOPELESS * pool.size:
                yield _mended(rule, losses, tree, pool)


def _possible_steps(tree: Datapath) -> list[Datapath]:
    """A tree may hold several steps as one. So its first inner sums of c and a run of products count too."""
    steps = [tree]
    for node in nodes_of(tree)[:-1]:
        if isinstance(node.term, Sum) and node.could_end_a_step:
            with suppress(InputError):
                steps.append(replace(tree, root=replace(node.term, **PLAIN), nans=()))
    return steps[:_MOST_STEPS_READ]


def _reading(tree: Datapath, family: type[FloatRule], result: Format) -> Rule:
    """The family's rule as a tree suggests it."""
    values = _shared_fields(tree, result) | _grouping(tree)
    if family.family == "late-add":
        values |= _late_add_fields(tree, result)
    elif family.family == "lowered":
        # The first pass has the rule's own rounding. The last may hold that of an empty pass after it.
        first = next(node.round for node in tree.sums if node.round)
        values["add_rounding"] = values["rounding"]
        values |= {"rounding": first.mode, "result_bits": min(first.bits_in(result), result.fraction_bits)}
    names = [field.name for field in fields(family) if field.name in values]
    return family(**{name: _nearest_allowed(family, name, values[name]) for name in names})


def _shared_fields(tree: Datapath, result: Format) -> _Fields:
    aligns = [node.align for node in tree.sums if node.align]
    roundings = [node.round for node in tree.sums if node.round]
    last = roundings[-1]
    flushes = {
        "a": tree.flush_a != "none",
        "b": tree.flush_b != "none",
        "c": tree.flush_c != "none",
        "products": tree.product_underflow,
        "sums": last.under != "gradual",
    }
    return {
        "step": tree.step,
        "rounding": last.mode,
        "flush": tuple(site for site in FLUSH_SITES if flushes[site]),
        "overflow": "saturate" if last.over in ("saturate", "clamp") else "inf",
        "signed_zeros": last.zero != "plus",
        "nan": tree.nan,
        "operand_nan": tree.nan,
        "align_bits": aligns[0].bits if aligns else _NO_CUT,
        "align_rounding": aligns[0].cut if aligns else "rz",
        "result_bits": min(result.fraction_bits, *(how.bits_in(result) for how in roundings)),
        "exponent_floor": max(
            (align.floor for align in aligns if align.floor is not None), default=_NO_FLOOR
        ),
        "carry_bits": next((align.wrap - 2 for align in aligns if align.wrap), None),
        "c_offset": _addend(tree)[0].offset,
        "normalise_products": tree.product_exponent == "normalised",
        "product_overflow": tree.product_overflow,
    }


def _grouping(tree: Datapath) -> _Fields:
    """The products that enter one sum are a group. A run is as long as the first group's first."""
    groups = [[term.k for term in node.terms if isinstance(term, Product)] for node in tree.sums]
    groups = [ks for ks in groups if ks]
    first = next(ks for ks in groups if 0 in ks)
    run = next(k for k in range(tree.step + 1) if k not in first)
    # In a chain, no sum adds two sums that each hold several products.
    nodes = nodes_of(tree)
    is_chain = all(sum(len(nodes[term].leaves) > 1 for term in node.children) < 2 for node in nodes)
    return {
        "groups": len(groups),
        "group_run": run if len(groups) > 1 else 1,
        "order": "serial" if is_chain and tree.step > 3 else "tree",
    }


def _late_add_fields(tree: Datapath, result: Format) -> _Fields:
    """From the outside in: the sum that c joins, the one that merges the groups, and the groups."""
    c, joining = _addend(tree)
    # Where no product is ever cut, a tree has an exact sum in the place of a group's alignment.
    inner = [
        node.align or Align(_NO_CUT)
        for node in tree.sums
        if node is not joining and (node.align or node.is_exact)
    ]
    values = {
        "align_bits": inner[0].bits if inner else _NO_CUT,
        "align_rounding": inner[0].cut if inner else "rz",
        "group_bits": inner[-1].bits if inner and inner[-1] != inner[0] else _NO_CUT,
        "sum_bits": _NO_CUT,
        "c_bits": _NO_CUT,
        "c_cutoff": c.drop,
        "normalised_bits": _NO_CUT,
    }
    if joining.align:
        other = next((term for term in joining.terms if term is not c), c)
        values["sum_bits"], values["c_bits"] = joining.bits_of(other), joining.bits_of(c)
        values["merge_rounding"] = joining.align.cut
    if joining.round and joining is not tree.root:
        values["normalised_bits"] = joining.round.bits_in(result)
    return values


def _addend(tree: Datapath) -> tuple[Addend, Sum]:
    """c, and the sum that it enters."""
    return next((term, node) for node in tree.sums for term in node.terms if isinstance(term, Addend))


def _nearest_allowed(family: type[Rule], name: str, value: Any) -> Any:
    allowed = family.allowed(name)
    if value in allowed:
        return value
    if type(value) is not int:
        return allowed[0]
    return min((x for x in allowed if x is not None), key=lambda x: abs(x - value))


def _mended(rule: Rule, losses: Array, tree: Datapath, pool: Pool) -> NamedRule:
    """Make the one change that helps most, for as long as any helps."""
    while losses.any():
        found = _best_of(_single_changes(rule, tree, pool.signature.k), rule, losses, pool)
        found = found or _best_of(_regroupings(rule), rule, losses, pool)
        if found is None:
            break
        rule, losses = found
    return NamedRule(rule, int(losses.sum()))


def _best_of(changes: Iterable[_Fields], rule: Rule, losses: Array, pool: Pool) -> tuple[Rule, Array] | None:
    """The changed rule with the least loss, and its losses; None if no change helps."""
    wrong = np.flatnonzero(losses)
    sample = wrong[:: math.ceil(len(wrong) / _WRONG_CASES_TRIED)]
    best, least = None, int(losses.sum())
    for change in changes:
        try:
            changed = replace(rule, **change)
            variants = _variants(changed, pool)
        except InputError:
            continue
        if pool.losses(variants, sample).by_tree[0] < losses[sample].sum():
            found = pool.losses(variants, limit=least)
            if found.by_tree[0] < least:
                best, least = (changed, found.by_case), int(found.by_tree[0])
    return best


def _single_changes(rule: Rule, tree: Datapath, k: int) -> Iterator[_Fields]:
    for name in rule.parameters():
        for value in _other_values(rule, name, tree, k):
            yield {name: value}


def _regroupings(rule: Rule) -> Iterator[_Fields]:
    """A cut that seems to be the products' may be that of their groups' sums, if the groups are others.

    No one of these fields helps alone.
    """
    if not isinstance(rule, LateAddRule):
        return
    cut_at_the_merge = {
        "align_bits": _NO_CUT,
        "group_bits": min(rule.align_bits, rule.group_bits),
        "merge_rounding": rule.align_rounding if rule.align_bits <= rule.group_bits else rule.merge_rounding,
    }
    for groups, run in product(rule.allowed("groups"), rule.allowed("group_run")):
        # Where the last group would be empty, fewer groups are the same.
        if (groups - 1) * run < rule.step and (groups > 1 or run == 1):
            yield {"groups": groups, "group_run": run, **cut_at_the_merge}


def _other_values(rule: Rule, name: str, tree: Datapath, k: int) -> list[Any]:
    """What else a field could be: any of a few choices, or any such number that the tree holds."""
    allowed, now = rule.allowed(name), getattr(rule, name)
    values: Sequence[Any]
    if name.endswith("nan"):
        values = ()
    elif name == "flush":
        values = [_with_site_toggled(now, site) for site in FLUSH_SITES]
    elif name == "step":
        # No case can tell a step of k + 1 from a longer one.
        values = range(1, k + 2)
    elif name == "group_run":
        values = range(1, k + 1)
    elif name == "exponent_floor":
        values = [_NO_FLOOR, *(node.align.floor for node in tree.sums if node.align)]
    elif name.endswith(("_bits", "_cutoff")) and name != "carry_bits":
        values = [None, _NO_CUT, *_widths(tree)]
    else:
        values = allowed
    return [value for value in dict.fromkeys(values) if value != now and value in allowed]


def _with_site_toggled(flush: Sequence[str], toggled: str) -> tuple[str, ...]:
    sites = set(flush) ^ {toggled}
    return tuple(site for site in FLUSH_SITES if site in sites)


def _widths(tree: Datapath) -> list[int]:
    """The widths that a tree holds, and their neighbours.

    Where a cut only shows as the loss of a tiny term, truncating to n + 1 bits equals rounding to n.
    """
    held: list[int | None] = []
    for node in tree.sums:
        if node.align:
            for term, largest in product(node.terms, {term.offset for term in node.terms}):
                # Where a term with an offset is the largest, the others keep that many bits fewer.
                held += [node.bits_of(term) - largest, term.drop]
        if node.round:
            held.append(node.round.bits)
    return [width + shift for shift in (0, -1, 1) for width in held if width is not None]


def _variants(rule: Rule, pool: Pool) -> Variants:
    return Variants.of(unit_of(pool.signature, rule).datapath)
