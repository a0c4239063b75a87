"""The moves that take something away from a tree."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from mxemu.hardware.fit.discovery.moves import Anatomy, Move, Places, grouped, if_valid
from mxemu.hardware.fit.discovery.trees import (
    PLAIN,
    SETTINGS,
    changed_fields,
    default_of,
    rebuilt,
    sum_in_place_of,
    with_field,
)
from mxemu.model.rules.datapath import Datapath, Sum, Term

# A large tree has too many sums to try each alone, and too many parts to try each in every sum's place.
_MOST_SINGLE_SUMS = 24
_MOST_OTHER_PARTS = 4


def simpler(anatomy: Anatomy) -> Iterator[Move]:
    """The changes that are made whenever they do no harm.

    A pool may well lack a case for one of many like sums, so those go together or not at all.
    """
    tree = anatomy.tree
    trees = list(_shorter_steps(anatomy))
    for scope in (*anatomy.shared, *anatomy.singles):
        if _is_whole(anatomy, scope):
            trees += _without_sums(anatomy, scope)
        trees += [*_plainer_parts(anatomy, scope, "align"), *_plainer_parts(anatomy, scope, "round")]
        trees += _plainer_terms(anatomy, scope)
    for name in changed_fields(tree):
        if name in SETTINGS:
            trees.append(with_field(tree, (), name, default_of(name)))
    return map(Move, trees)


def single_removals(anatomy: Anatomy) -> Iterator[Move]:
    """The changes to some of many like sums, which must mend a case."""
    for scope in (*anatomy.shared, *anatomy.sample(anatomy.singles, _MOST_SINGLE_SUMS)):
        if not _is_whole(anatomy, scope):
            yield from map(Move, _without_sums(anatomy, scope))


def _is_whole(anatomy: Anatomy, scope: Places) -> bool:
    """Whether no sum outside a scope is like one inside it."""

    def kind(place: int) -> Hashable:
        node = anatomy.sums[place]
        position = place == anatomy.root, len(node.terms) > 1
        if node.round:
            return position, node.round.mode, node.round.bits_in(anatomy.signature.d_format)
        return position, node.align

    kinds = set(map(kind, scope))
    return all(place in scope or kind(place) not in kinds for place in anatomy.sums)


def _without_sums(anatomy: Anatomy, scope: Places) -> Iterator[Datapath]:
    yield from if_valid(rebuilt, anatomy.tree, dict.fromkeys(scope, _spliced))
    if _is_whole(anatomy, tuple(term for term in anatomy.terms_of(scope) if term in anatomy.sums)):
        yield from if_valid(rebuilt, anatomy.tree, dict.fromkeys(scope, _absorbing))
    yield from if_valid(with_field, anatomy.tree, scope, "round", None)
    yield from if_valid(with_field, anatomy.tree, scope, "align", None)


def _shorter_steps(anatomy: Anatomy) -> Iterator[Datapath]:
    """Each sum of c and the first products, as the whole step."""
    for place, node in anatomy.sums.items():
        if place != anatomy.root and anatomy.nodes[place].could_end_a_step:
            for how in dict.fromkeys((node.round, anatomy.tree.root.round)):
                yield from if_valid(replace, anatomy.tree, root=replace(node, round=how, **PLAIN))


def _spliced(node: Sum) -> Sequence[Term]:
    """A sum's terms in its place."""
    only = node.terms[0]
    if isinstance(only, Sum) and len(node.terms) == 1:
        return [sum_in_place_of(node, only.terms, only.align, only.round)]
    return node.terms


def _absorbing(node: Sum) -> Sum:
    """A sum that takes over the terms and the alignment of the sums in it."""
    inner = [term for term in node.terms if isinstance(term, Sum)]
    if not inner:
        return node
    terms: list[Term] = []
    for term in node.terms:
        terms += term.terms if isinstance(term, Sum) else [term]
    return sum_in_place_of(node, terms, inner[0].align, node.round)


def _plainer_parts(anatomy: Anatomy, scope: Places, part: str) -> Iterator[Datapath]:
    """The alignment (or rounding) of other sums, or one with a field less."""
    places = anatomy.having(part, scope)
    own = list(dict.fromkeys(getattr(anatomy.sums[place], part) for place in places))
    others = list(dict.fromkeys(getattr(node, part) for node in anatomy.sums.values()))[:_MOST_OTHER_PARTS]
    # A sum that rounds is still a sum without its alignment.
    may_go = part == "align" and places == anatomy.having("round", places)
    for record in others:
        if own and own != [record] and (record or may_go):
            yield from if_valid(with_field, anatomy.tree, places, part, record)
    for name in dict.fromkeys(f"{part}.{name}" for record in own for name in changed_fields(record)):
        yield with_field(anatomy.tree, places, name, default_of(name))


def _plainer_terms(anatomy: Anatomy, scope: Places) -> Iterator[Datapath]:
    """Terms without their own offset, width or drop. Their width may become their sum's."""

    def value_of(name: str, place: int) -> int | None:
        value: int | None = getattr(anatomy.nodes[place].term, name)
        return value

    for name, default in PLAIN.items():
        for terms in grouped(anatomy.terms_of(scope), partial(value_of, name)):
            if (value := value_of(name, terms[0])) != default:
                without = with_field(anatomy.tree, terms, name, default)
                yield without
                if name == "bits":
                    yield with_field(without, anatomy.having("align", scope), "align.bits", value)
