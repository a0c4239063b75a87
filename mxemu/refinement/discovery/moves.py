"""The changes that the search can make to a tree.

A move is a tree and a grid of values for a few of its fields. Fields that only help together, such as a width
and its cut, share a grid, and sums that are alike change together before any changes alone.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from itertools import combinations, product
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

from mxemu.errors import InputError
from mxemu.formats import FP32, FP64, Array
from mxemu.kernels.general.table import encode
from mxemu.probes.cases import Signature
from mxemu.probes.vectors.triples import ADDEND
from mxemu.refinement.discovery.trees import (
    PLAIN,
    SETTINGS,
    Change,
    default_of,
    nodes_of,
    plain,
    rebuilt,
    summing,
    unrolled,
    unusual,
    with_field,
)
from mxemu.refinement.trial import Variants, cells_of, code_of
from mxemu.rules.datapath import Addend, Align, Datapath, Round, Sum, Term

Places = tuple[int, ...]
Fields = Mapping[str, Sequence[Any]]

WIDTHS = range(52, 0, -1)
"""Widest first: of the values that fit equally, the search takes the first."""
_MOST_IRREGULAR = 250
_AS_IT_WAS = object()


class Move(NamedTuple):
    tree: Datapath
    edits: tuple[tuple[Places, str, Sequence[Any]], ...] = ()
    """Where, which field, and its values. The grid is every combination of them."""

    def variants(self) -> Variants:
        table = encode(self.tree)
        codes = _grid(tuple((name, tuple(values)) for _, name, values in self.edits))
        cells = [cells_of(places, name) for places, name, _ in self.edits]
        columns = np.repeat(np.arange(len(cells)), [len(some) for some in cells])
        return Variants(table, np.concatenate([np.zeros(0, np.int64), *cells]), codes[:, columns])

    def without(self, banned: str) -> "Move | None":
        """The move that leaves a field alone; None if it is all about that field, or about its part."""
        edits = tuple(edit for edit in self.edits if edit[1] != banned)
        if self.edits and (not edits or any(name.startswith(f"{banned}.") for _, name, _ in edits)):
            return None
        return self._replace(edits=edits)

    def choice(self, index: int) -> Datapath:
        """One tree of the grid. Raises InputError if it is no datapath."""
        tree = self.tree
        for places, name, values in reversed(self.edits):
            index, position = divmod(index, len(values))
            tree = with_field(tree, places, name, values[position])
        return tree


@lru_cache(maxsize=512)
def _grid(axes: tuple[tuple[str, tuple[Any, ...]], ...]) -> Array:
    return np.array([*product(*([code_of(name, x) for x in values] for name, values in axes))], np.int64)


class Moves:
    """The moves from one tree, in tiers from the likeliest and cheapest on."""

    def __init__(self, tree: Datapath, signature: Signature, random: Generator) -> None:
        self.tree, self.signature, self._random = tree, signature, random
        self.nodes = nodes_of(tree)
        self.root = len(self.nodes) - 1
        self.sums = {place: node.term for place, node in enumerate(self.nodes) if isinstance(node.term, Sum)}
        self._aligns = FP64 not in signature[:2]
        self._inner = Round(format=FP32 if signature.d_format.bits < 32 else None)

    def shared_fields(self) -> Iterator[Move]:
        yield from self._settings()
        for scope in self.shared:
            yield from self._details(scope)
        for scope in self.shared:
            yield from self.widths(scope)

    def regular_shapes(self) -> Iterator[Move]:
        for scope in self.shared:
            yield from self._second_stages(scope)
        for scope in self.shared:
            yield from self._groupings(scope)
        if 2 * self.tree.step <= self.signature.k:
            for tree in _valid(partial(unrolled, self.tree, 2)):
                inner = tuple(p for p, node in enumerate(nodes_of(tree)[:-1]) if _rounds(node.term))
                yield _move(tree, inner, self._roundings(inner=True))

    def single_sums(self) -> Iterator[Move]:
        for place in self._some([place for place in self.sums if (place,) not in self.shared], 24):
            yield from self.widths((place,))
            yield from self._details((place,))

    def irregular_shapes(self) -> Iterator[Move]:
        yield from self._transplants()
        for place in self._some([place for place in self.sums if (place,) not in self.shared], 12):
            yield from self._second_stages((place,))
        pairs = [(p, pair) for p in self.sums for pair in combinations(range(len(self.nodes[p].children)), 2)]
        lone = [(p, (index,)) for p in self.sums for index in range(len(self.nodes[p].children))]
        for place, members in self._some(pairs + lone, 40):
            yield from self._grouped({place: [members]}, quick=True)
        aligned = [x for p, node in self.sums.items() if node.align for x in self.nodes[p].children]
        for place in self._some(aligned, 40):
            yield from self._entering((place,))

    def simpler(self) -> Iterator[Move]:
        """Trees with less to them, the boldest cuts first."""
        changes: list[Callable[[], Datapath]] = []
        for node in self.nodes[:-1]:
            if (
                ADDEND in node.leaves
                and _rounds(node.term)
                and node.leaves == {*range(ADDEND, max(node.leaves) + 1)}
            ):
                assert isinstance(node.term, Sum)
                for how in {node.term.round, self.tree.root.round}:
                    changes.append(partial(replace, self.tree, root=replace(node.term, round=how, **PLAIN)))
        for scope in [*self.shared, *((place,) for place in self.sums if (place,) not in self.shared)]:
            changes += self._simplifications(scope)
        changes += [
            partial(with_field, self.tree, (), name, default_of(name))
            for name in SETTINGS
            if name in unusual(self.tree)
        ]
        return (Move(tree) for change in changes for tree in _valid(change))

    @cached_property
    def shared(self) -> list[Places]:
        """The sets of sums that may well be alike. In a small tree, also each sum alone."""

        def role(place: int) -> Hashable:
            node = self.nodes[place]
            return place == self.root, -min(len(node.children), 2) if ADDEND in node.leaves else node.height

        kinds: list[Callable[[int], Hashable]] = [
            lambda place: None,
            lambda place: place == self.root,
            lambda place: ADDEND in self.nodes[place].leaves,
            lambda place: len(self.nodes[place].children) > 1,
            role,
            lambda place: (self.sums[place].align, self.sums[place].round),
            lambda place: place if len(self.sums) <= 4 else None,
        ]
        scopes = dict.fromkeys(scope for kind in kinds for scope in grouped(self.sums, kind))
        # The sums of a long chain differ in height, yet are no likelier to be apart than any others.
        return [scope for scope in scopes if len(scope) > 1 or len(scopes) < 14 or scope == (self.root,)]

    def floors(self) -> tuple[int | None, ...]:
        a, b, _, _, d, scaling = self.signature
        lowest = (
            d.emin - 64 if scaling else max(a.emin + b.emin - a.fraction_bits - b.fraction_bits, d.emin - 64)
        )
        return None, *range(min(lowest, d.emin - 24), min(d.emin + 32, 4)), *range(max(d.emin + 32, -52), 4)

    def overflows(self, *, last: bool) -> list[str]:
        return [x for x in Round.allowed("over") if x != "wrap" and not (last and x == "none")]

    def settings(self) -> dict[str, Sequence[Any]]:
        exponents = Datapath.allowed("product_exponent")[: 3 if self.signature.scaling else 2]
        return {name: Datapath.allowed(name) for name in SETTINGS} | {"product_exponent": exponents}

    def _settings(self) -> Iterator[Move]:
        values = self.settings()
        for names in (SETTINGS[:3], SETTINGS[3:5], SETTINGS[5:]):
            yield _move(self.tree, (self.root,), {name: values[name] for name in names})

    def _alignments(self) -> Fields:
        return {"align.bits": WIDTHS, "align.cut": ("rz", *(x for x in Align.allowed("cut") if x != "rz"))}

    def _roundings(self, *, inner: bool) -> Fields:
        widths = WIDTHS if inner else range(self.signature.d_format.fraction_bits - 1, 0, -1)
        return {"round.bits": (None, *widths), "round.mode": Round.allowed("mode")}

    def _having(self, part: str, scope: Places, tree: Datapath | None = None) -> Datapath:
        """The tree in which all of a scope align, or round."""
        lacking = [place for place in scope if not getattr(self.sums[place], part)]
        new = Align(24) if part == "align" else self._inner
        return with_field(tree or self.tree, lacking, part, new) if lacking else tree or self.tree

    def widths(self, scope: Places) -> Iterator[Move]:
        inner = tuple(place for place in scope if place != self.root)
        roundings = self._roundings(inner=inner == scope)
        yield _move(rounding := self._having("round", scope), scope, roundings)
        if any(self.sums[place].align for place in scope):
            unaligned = with_field(rounding, scope, "align", None)
            # Exact groups in an unaligned sum are spliced into it, and places shift.
            if len(unaligned.sums) == len(self.sums):
                yield _move(unaligned, scope, roundings)
        if not self._aligns:
            return
        yield _move(aligning := self._having("align", scope), scope, self._alignments())
        if any(self.sums[place].round for place in inner):
            yield _move(with_field(aligning, inner, "round", None), scope, self._alignments())
        if all(self.sums[place].align and self.sums[place].round for place in scope):
            yield _move(
                self.tree, scope, {"align.cut": Align.allowed("cut"), "round.mode": Round.allowed("mode")}
            )

    def _details(self, scope: Places) -> Iterator[Move]:
        if rounding := tuple(place for place in scope if self.sums[place].round):
            last = self.root in rounding
            overs = self.overflows(last=last)
            unders = {"round.under": Round.allowed("under")}
            yield _move(
                self.tree, rounding, {**unders, "round.over": overs, "round.zero": Round.allowed("zero")}
            )
            if not last and (how := self.sums[rounding[0]].round):
                widths = None, how.bits_in(self.signature.d_format)
                formats = {"round.format": Round.allowed("format"), "round.bits": widths}
                yield _move(self.tree, rounding, {**formats, **unders, "round.over": overs})
        aligning = tuple(place for place in scope if self.sums[place].align)
        if aligning:
            floors: dict[str, Sequence[Any]] = {"align.floor": self.floors()}
            if aligning == rounding:
                floors["round.under"] = Round.allowed("under")
            yield _move(self.tree, aligning, floors)
            yield _move(self.tree, aligning, {"align.wrap": Align.allowed("wrap")})
            # Another exponent for the products moves the last bit.
            exponents = (self.root,), "product_exponent", self.settings()["product_exponent"]
            yield Move(self.tree, (exponents, (aligning, "align.bits", WIDTHS)))
            children = [x for place in aligning for x in self.nodes[place].children]
            roles = grouped(children, lambda x: (ADDEND in self.nodes[x].leaves, x in self.sums))
            for terms in roles:
                yield from self._entering(terms, aligning)
        if len(aligning) < len(scope) and self._aligns:
            # An alignment that is too wide to show can still have a floor.
            wide = with_field(
                self.tree, [place for place in scope if place not in aligning], "align", Align(48)
            )
            near = [
                floor
                for floor in self.floors()
                if floor and abs(floor - 48 - self.signature.d_format.emin) < 40
            ]
            yield _move(wide, scope, {"align.floor": near or [None], "align.cut": Align.allowed("cut")})

    def _entering(self, terms: Places, parents: Places = ()) -> Iterator[Move]:
        """How some terms enter their sums. An offset also moves the last bit, unless the width follows."""
        offsets = tuple(sorted(range(-8, 9), key=abs))
        yield _move(self.tree, terms, {"bits": (None, *WIDTHS)})
        yield _move(self.tree, terms, {"drop": (None, *WIDTHS, 0)})
        edits: list[tuple[Places, str, Sequence[Any]]] = [(terms, "offset", offsets)]
        if parents and (align := self.sums[parents[0]].align):
            edits.append(
                (
                    parents,
                    "align.bits",
                    [align.bits + x for x in offsets[:7] if align.bits + x in WIDTHS] or [align.bits],
                )
            )
        yield Move(self.tree, tuple(edits))

    def _second_stages(self, scope: Places) -> Iterator[Move]:
        """Give each sum a second rounding, before or after its own, or a second alignment."""

        def above(node: Term, align: Align | None, first: Round | None, second: Round | None) -> Sum:
            assert isinstance(node, Sum)
            return summing(node, [Sum(node.terms, node.align, first)], align, second)

        new_round, new_align = replace(self._inner), Align(24)
        rounding = [place for place in scope if self.sums[place].round]
        if rounding:
            stage = dict.fromkeys(rounding, lambda node: above(node, None, new_round, node.round))
            yield from self._fresh(stage, new_round)
        if self.root in scope and (last := self.tree.root.round):
            new_last = replace(last)
            for first in {last, replace(self._inner, mode=last.mode)}:
                yield from self._fresh(
                    {self.root: lambda node, x=first: above(node, None, x, new_last)}, new_last
                )  # type: ignore[misc]
        if self._aligns and (aligning := [place for place in scope if self.sums[place].align]):
            stage = dict.fromkeys(aligning, lambda node: above(node, new_align, None, node.round))
            yield from self._fresh(stage, new_align)

    def _groupings(self, scope: Places) -> Iterator[Move]:
        """Put the terms of each sum, but c's, into groups: of neighbours, or taking turns in runs."""
        free = {
            p: [i for i, x in enumerate(self.nodes[p].children) if ADDEND not in self.nodes[x].leaves]
            for p in scope
        }
        if len({len(members) for members in free.values()}) > 1 and len(scope) > 1:
            leaves = {p: [i for i in free[p] if self.nodes[p].children[i] not in self.sums] for p in scope}
            yield from self._grouped({p: [(i,) for i in leaves[p]] for p in scope if leaves[p]})
            return
        count = len(free[scope[0]])
        sizes = [size for size in range(1, count + 1) if count % size == 0 or size & (size - 1) == 0]
        patterns = {tuple(i // size for i in range(count)) for size in sizes}
        patterns |= {
            tuple(i // run % turns for i in range(count))
            for run in sizes
            for turns in sizes
            if run * turns < count
        }
        for pattern in sorted(patterns):
            groups = grouped(range(count), pattern.__getitem__)
            yield from self._grouped(
                {p: [tuple(free[p][i] for i in group) for group in groups] for p in scope}
            )

    def _grouped(self, groups: Mapping[int, Sequence[Places]], *, quick: bool = False) -> Iterator[Move]:
        """Make sums of some terms of each place. They get an alignment or a rounding, or take their parent's."""
        new_round, new_align = replace(self._inner), Align(24)

        def regrouped(
            node: Term, members: Sequence[Places], inner: Any, how: Round | None, outer: Any
        ) -> Sum:
            assert isinstance(node, Sum)
            terms: list[Term] = list(node.terms)
            if outer is new_align and node.align and len(members) == 1:
                # The terms that stay outside keep their width, whatever the group's turns out to be.
                terms = [
                    x if i in members[0] else replace(x, bits=node.bits_of(x)) for i, x in enumerate(terms)
                ]
            inner, outer = (node.align if align is _AS_IT_WAS else align for align in (inner, outer))
            made = {group[0]: summing(Addend(), [terms[i] for i in group], inner, how) for group in members}
            gone = {i for group in members for i in group[1:]}
            return summing(
                node, [made.get(i, x) for i, x in enumerate(terms) if i not in gone], outer, node.round
            )

        ways: list[tuple[Any, Round | None, Any]] = [(None, new_round, _AS_IT_WAS)]
        ways += [(new_align, None, _AS_IT_WAS)] * self._aligns
        if any(self.sums[place].align for place in groups):
            ways += [(None, None, _AS_IT_WAS), (_AS_IT_WAS, None, None)]
            if not quick:
                ways += [
                    (_AS_IT_WAS, None, new_align),
                    (None, None, new_align),
                    (_AS_IT_WAS, new_round, None),
                ]
        for inner, how, outer in ways:
            change = partial(regrouped, inner=inner, how=how, outer=outer)
            changes = {place: partial(change, members=members) for place, members in groups.items()}
            yield from self._fresh(changes, how or (new_align if new_align in (inner, outer) else None))

    def _transplants(self) -> Iterator[Move]:
        """Move a term to the end of a sum, which may be its own; or pair it with another term."""
        nodes = self.nodes
        apart = [
            (x, y)
            for x in range(self.root)
            for y in range(self.root + 1)
            if not nodes[y].leaves <= nodes[x].leaves
        ]
        parents = {child: self.sums[place] for place in self.sums for child in nodes[place].children}

        def joined(node: Term, term: Term) -> Sum:
            assert isinstance(node, Sum)
            return summing(node, [*node.terms, term], node.align, node.round)

        def paired(node: Term, term: Term, model: Sum) -> Sum:
            return Sum((plain(node), plain(term)), model.align, model.round)

        for x, y in self._some([(x, y) for x, y in apart if y in self.sums], _MOST_IRREGULAR):
            yield from self._fresh({x: lambda node: (), y: partial(joined, term=nodes[x].term)})
        for x, y in self._some([(x, y) for x, y in apart if y != self.root], _MOST_IRREGULAR // 2):
            yield from self._fresh(
                {x: lambda node: (), y: partial(paired, term=nodes[x].term, model=parents[x])}
            )

    def _simplifications(self, scope: Places) -> Iterator[Callable[[], Datapath]]:
        def spliced(node: Term) -> Sequence[Term]:
            assert isinstance(node, Sum)
            return [
                summing(node, x.terms, x.align, x.round) if isinstance(x, Sum) and len(node.terms) == 1 else x
                for x in node.terms
            ]

        def absorbing(node: Term) -> Term:
            """A sum takes over the terms and the alignment of the sums in it."""
            assert isinstance(node, Sum)
            inner = [x for x in node.terms if isinstance(x, Sum)]
            terms = [y for x in node.terms for y in (x.terms if isinstance(x, Sum) else (x,))]
            return summing(node, terms, inner[0].align, node.round) if inner else node

        for change in (spliced, absorbing):
            yield partial(rebuilt, self.tree, dict.fromkeys(scope, change))
        for part in ("align", "round"):
            having = [place for place in scope if getattr(self.sums[place], part)]
            records = list(dict.fromkeys(getattr(self.sums[place], part) for place in having))
            others = [*dict.fromkeys(getattr(node, part) for node in self.sums.values())][:4]
            for record in dict.fromkeys([None, *others]) if having else ():
                if [record] != records:
                    yield partial(with_field, self.tree, having, part, record)
            for name in dict.fromkeys(name for record in records for name in unusual(record)):
                yield partial(with_field, self.tree, having, f"{part}.{name}", default_of(f"{part}.{name}"))
        children = [x for place in scope for x in self.nodes[place].children]
        for name, default in PLAIN.items():
            for terms in grouped(children, lambda x, name=name: getattr(self.nodes[x].term, name)):  # type: ignore[misc]
                if (value := getattr(self.nodes[terms[0]].term, name)) != default:
                    yield partial(with_field, self.tree, terms, name, default)
                    if name == "bits" and all(self.sums[place].align for place in scope):
                        lifted = with_field(self.tree, terms, name, None)
                        yield partial(with_field, lifted, scope, "align.bits", value)

    def _fresh(self, changes: Mapping[int, Change], new: Align | Round | None = None) -> Iterator[Move]:
        """A tree of another shape, with a grid on the sums that have the very record `new`."""
        for tree in _valid(partial(rebuilt, self.tree, changes)):
            if new is None:
                yield Move(tree)
                continue
            part, nodes = type(new).__name__.lower(), nodes_of(tree)
            places = tuple(p for p, node in enumerate(nodes) if getattr(node.term, part, None) is new)
            inner = len(nodes) - 1 not in places
            yield _move(tree, places, self._alignments() if part == "align" else self._roundings(inner=inner))

    def _some(self, choices: Sequence[Any], most: int) -> list[Any]:
        return [choices[index] for index in self._random.permutation(len(choices))[:most]]


def grouped(places: Iterable[int], kind: Callable[[int], Hashable]) -> list[Places]:
    groups = defaultdict(list)
    for place in places:
        groups[kind(place)].append(place)
    return [tuple(group) for group in groups.values()]


def _move(tree: Datapath, places: Places, fields: Fields) -> Move:
    return Move(tree, tuple((places, name, values) for name, values in fields.items()))


def _valid(change: Callable[[], Datapath]) -> list[Datapath]:
    try:
        return [change()]
    except InputError:
        return []


def _rounds(term: Term) -> bool:
    return isinstance(term, Sum) and term.round is not None
