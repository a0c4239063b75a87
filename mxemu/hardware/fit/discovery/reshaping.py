"""The moves that change a tree's shape. A new sum comes with a grid of its own."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from enum import Enum, auto
from functools import partial
from itertools import combinations, product
from statistics import mode
from typing import NamedTuple

from mxemu.hardware.fit.discovery.moves import (
    ALIGNMENTS,
    Anatomy,
    Move,
    Places,
    grouped,
    if_valid,
    inner_round,
)
from mxemu.hardware.fit.discovery.trees import Change, nodes_of, plain, rebuilt, sum_in_place_of, unrolled
from mxemu.model.rules.datapath import MAX_STEP, Align, Datapath, Round, Sum, Term

# A large tree has too many irregular changes to try, so each sweep takes a sample of each kind.
_MOST_TRANSPLANTS = 250
_MOST_LONE_STAGES = 12
_MOST_SMALL_GROUPS = 40
# A new part is found again in the changed tree by its identity, and a grid then sets its values.
_NEW_ALIGN = Align(24)

_Group = tuple[int, ...]
"""Some terms of a sum, by their indices in it."""


class _Aligns(Enum):
    """The alignment that a sum gets when another is split."""

    NOT = auto()
    AS_BEFORE = auto()
    ANEW = auto()

    def given(self, before: Align | None) -> Align | None:
        return {_Aligns.NOT: None, _Aligns.AS_BEFORE: before, _Aligns.ANEW: _NEW_ALIGN}[self]


class _Split(NamedTuple):
    """How a sum's work is shared out between new sums of some of its terms, and what is left of it."""

    groups: _Aligns
    parent: _Aligns
    group_round: Round | None = None

    @property
    def new_part(self) -> Align | Round | None:
        """The part whose fields are still to be chosen."""
        if _Aligns.ANEW in (self.groups, self.parent):
            return _NEW_ALIGN
        return self.group_round


def regular_shapes(anatomy: Anatomy) -> Iterator[Move]:
    """The changes that treat like sums alike, as a chip's design does."""
    yield from _chains_from_zero(anatomy)
    for scope in anatomy.shared:
        yield from _second_stages(anatomy, scope)
    for scope in anatomy.shared:
        yield from _groupings(anatomy, scope)
    yield from _longer_steps(anatomy)


def irregular_shapes(anatomy: Anatomy) -> Iterator[Move]:
    """The changes to one sum, or to one or two terms."""
    yield from _transplants(anatomy)
    for scope in anatomy.sample(anatomy.singles, _MOST_LONE_STAGES):
        yield from _second_stages(anatomy, scope)
    groups = [
        (place, members)
        for (place, node), size in product(anatomy.sums.items(), (1, 2))
        for members in combinations(range(len(node.terms)), size)
    ]
    for place, members in anatomy.sample(groups, _MOST_SMALL_GROUPS):
        yield from _regrouped(anatomy, {place: [members]}, thorough=False)


def _chains_from_zero(anatomy: Anatomy) -> Iterator[Move]:
    """A chain whose total starts at +0 rounds its first product alone, as it does the rest."""
    usual = mode(node.round for node in anatomy.tree.sums if node.round)
    new = replace(usual)

    def with_first_alone(first: int, node: Sum) -> Sum:
        alone = Sum((plain(node.terms[first]),), node.align, new)
        return replace(node, terms=(alone, node.terms[1 - first]), round=usual)

    # A chain starts with a sum of two products.
    pairs = [place for place, node in enumerate(anatomy.nodes) if len(node.children) == len(node.leaves) == 2]
    starts = [place for place in anatomy.having("round", pairs) if not anatomy.has_c(place)]
    if not starts:
        return
    grid = {"round.under": Round.allowed("under"), "round.zero": Round.allowed("zero")}
    for first in (0, 1):
        for tree in if_valid(rebuilt, anatomy.tree, dict.fromkeys(starts, partial(with_first_alone, first))):
            yield Move.over(tree, _holders(tree, new), grid)


def _longer_steps(anatomy: Anatomy) -> Iterator[Move]:
    """What looks like a step may be part of one: it may end in a wider rounding, or without a flush of c."""
    steps = anatomy.signature.k // anatomy.tree.step
    for times in range(2, min(steps, MAX_STEP // anatomy.tree.step) + 1):
        if times > 2 and steps % times:
            continue
        for tree in if_valid(unrolled, anatomy.tree, times):
            terms = [node.term for node in nodes_of(tree)]
            *inner, last = (place for place, term in enumerate(terms) if isinstance(term, Sum) and term.round)
            yield Move.over(tree, (last,), {"flush_c": Datapath.allowed("flush_c")})
            yield Move.over(tree, tuple(inner), anatomy.roundings(last=False))


def _second_stages(anatomy: Anatomy, scope: Places) -> Iterator[Move]:
    """Give each sum a second rounding, before or after its own, or a second alignment."""
    new = inner_round(anatomy.signature)

    def rounded_before(node: Sum) -> Sum:
        return sum_in_place_of(node, [Sum(node.terms, node.align, new)], None, node.round)

    def rounded_twice(first: Round, second: Round, node: Sum) -> Sum:
        return sum_in_place_of(node, [Sum(node.terms, node.align, first)], None, second)

    def aligned_again(node: Sum) -> Sum:
        return sum_in_place_of(node, [Sum(node.terms, node.align)], _NEW_ALIGN, node.round)

    if rounding := anatomy.having("round", scope):
        yield from _moves_after(anatomy, dict.fromkeys(rounding, rounded_before), new)
    if scope == (anatomy.root,) and (last := anatomy.tree.root.round):
        second = replace(last)
        for first in dict.fromkeys((last, replace(new, mode=last.mode))):
            yield from _moves_after(anatomy, {anatomy.root: partial(rounded_twice, first, second)}, second)
    if aligning := anatomy.having("align", scope):
        yield from _moves_after(anatomy, dict.fromkeys(aligning, aligned_again), _NEW_ALIGN)


def _groupings(anatomy: Anatomy, scope: Places) -> Iterator[Move]:
    """Put the terms of each sum, but the one that holds c, into groups: all the sums in the same way."""
    movable: dict[int, list[int]] = {}
    lone_products: dict[int, list[_Group]] = {}
    for place in scope:
        for index, term in enumerate(anatomy.nodes[place].children):
            if not anatomy.has_c(term):
                movable.setdefault(place, []).append(index)
                if term not in anatomy.sums:
                    lone_products.setdefault(place, []).append((index,))
    if len(scope) > 1:
        yield from _regrouped(anatomy, lone_products)

    counts = {len(movable.get(place, ())) for place in scope}
    if len(counts) > 1 or not movable:
        return
    for pattern in _regular_groups(counts.pop()):
        groups = {}
        for place, indices in movable.items():
            groups[place] = [tuple(indices[i] for i in group) for group in pattern]
        yield from _regrouped(anatomy, groups)


def _regular_groups(count: int) -> list[list[_Group]]:
    """The ways of dealing so many terms to groups, in runs: neighbours together, or taking turns."""
    sizes = [size for size in range(1, count + 1) if count % size == 0 or size.bit_count() == 1]
    deals = set()
    for run, groups in product(sizes, (*sizes, count)):
        deals.add(tuple(term // run % groups for term in range(count)))
    return [grouped(range(count), group_of.__getitem__) for group_of in sorted(deals)]


def _regrouped(
    anatomy: Anatomy, groups: Mapping[int, Sequence[_Group]], *, thorough: bool = True
) -> Iterator[Move]:
    """Make sums of some terms at each place. They get an alignment or a rounding, or take their parent's."""
    if not groups:
        return
    rounding = inner_round(anatomy.signature)
    splits = [_Split(groups=_Aligns.NOT, parent=_Aligns.AS_BEFORE, group_round=rounding)]
    if anatomy.can_align:
        splits.append(_Split(groups=_Aligns.ANEW, parent=_Aligns.AS_BEFORE))
    if anatomy.having("align", groups):
        splits += [
            _Split(groups=_Aligns.NOT, parent=_Aligns.AS_BEFORE),
            _Split(groups=_Aligns.AS_BEFORE, parent=_Aligns.NOT),
        ]
        if thorough:
            splits += [
                _Split(groups=_Aligns.AS_BEFORE, parent=_Aligns.ANEW),
                _Split(groups=_Aligns.NOT, parent=_Aligns.ANEW),
                _Split(groups=_Aligns.AS_BEFORE, parent=_Aligns.NOT, group_round=rounding),
            ]
    for split in splits:
        changes = {place: partial(_with_groups, members, split) for place, members in groups.items()}
        yield from _moves_after(anatomy, changes, split.new_part)


def _with_groups(groups: Sequence[_Group], split: _Split, node: Sum) -> Sum:
    """Each group's sum stands where its first term stood."""
    terms = dict(enumerate(node.terms))
    if split.parent is _Aligns.ANEW and node.align and len(groups) == 1:
        # The terms that stay outside keep their width, whatever the group's turns out to be.
        for index in terms.keys() - groups[0]:
            terms[index] = replace(terms[index], bits=node.bits_of(terms[index]))
    align = split.groups.given(node.align)
    for group in groups:
        members = [terms.pop(index) for index in group]
        terms[group[0]] = Sum(tuple(members if align else map(plain, members)), align, split.group_round)
    in_order = [terms[index] for index in sorted(terms)]
    return sum_in_place_of(node, in_order, split.parent.given(node.align), node.round)


def _transplants(anatomy: Anatomy) -> Iterator[Move]:
    """Move a term to the end of a sum, which may be its own; or pair it with another term."""
    nodes, root = anatomy.nodes, anatomy.root
    parent_of = {term: node for place, node in anatomy.sums.items() for term in nodes[place].children}
    # A term cannot move to a place within itself.
    journeys = [
        (source, target)
        for source, target in product(range(root), range(root + 1))
        if not nodes[target].leaves <= nodes[source].leaves
    ]

    def removed(term: Term) -> Sequence[Term]:
        return ()

    def joined(term: Term, node: Sum) -> Sum:
        return sum_in_place_of(node, [*node.terms, term], node.align, node.round)

    def paired(term: Term, like: Sum, other: Term) -> Sum:
        return Sum((plain(other), plain(term)), like.align, like.round)

    into_sums = [(source, target) for source, target in journeys if target in anatomy.sums]
    for source, target in anatomy.sample(into_sums, _MOST_TRANSPLANTS):
        yield from _moves_after(anatomy, {source: removed, target: partial(joined, nodes[source].term)})
    beside_terms = [(source, target) for source, target in journeys if target != root]
    for source, target in anatomy.sample(beside_terms, _MOST_TRANSPLANTS // 2):
        pairing = partial(paired, nodes[source].term, parent_of[source])
        yield from _moves_after(anatomy, {source: removed, target: pairing})


def _moves_after(
    anatomy: Anatomy, changes: Mapping[int, Change], new: Align | Round | None = None
) -> Iterator[Move]:
    """The changed tree, with a grid on the sums that hold the very record `new`."""
    for tree in if_valid(rebuilt, anatomy.tree, changes):
        if isinstance(new, Round):
            yield Move.over(tree, _holders(tree, new), anatomy.roundings(last=tree.root.round is new))
        elif isinstance(new, Align):
            yield Move.over(tree, _holders(tree, new), ALIGNMENTS)
        else:
            yield Move(tree)


def _holders(tree: Datapath, record: Align | Round) -> Places:
    part = type(record).__name__.lower()
    return tuple(
        place for place, node in enumerate(nodes_of(tree)) if getattr(node.term, part, None) is record
    )
