"""Reading and editing datapaths.

A term is known by its place in post-order, which is its row in the kernel's table. A field is known by a
name such as "offset", "align.bits" or "flush_a".
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import MISSING, fields, replace
from typing import Any, NamedTuple, TypeVar

from mxemu.hardware.cases.vectors.triples import ADDEND
from mxemu.hardware.fit.discovery.shape import Nesting
from mxemu.model.rules.datapath import MAX_STEP, Addend, Align, Datapath, Product, Round, Sum, Term
from mxemu.model.rules.fields import Checked

Part = TypeVar("Part")
Change = Callable[[Any], Term | Sequence[Term]]

PLAIN: dict[str, Any] = {"offset": 0, "bits": None, "drop": None}
"""A term that enters its sum like any other."""
SETTINGS = tuple(entry.name for entry in fields(Datapath) if entry.name not in ("root", "nans", "nan"))


class Node(NamedTuple):
    term: Term
    children: tuple[int, ...]
    height: int
    leaves: frozenset[int]

    @property
    def could_end_a_step(self) -> bool:
        """Whether it is a rounded sum of c and the first so many products."""
        rounds = isinstance(self.term, Sum) and self.term.round is not None
        return rounds and self.leaves == set(range(ADDEND, max(self.leaves) + 1))


def nodes_of(tree: Datapath) -> list[Node]:
    """Every term, at its place."""
    nodes: list[Node] = []

    def visit(term: Term) -> int:
        if isinstance(term, Sum):
            children = tuple(map(visit, term.terms))
            leaves = frozenset().union(*(nodes[child].leaves for child in children))
            nodes.append(Node(term, children, 1 + max(nodes[child].height for child in children), leaves))
        else:
            nodes.append(Node(term, (), 0, frozenset([term.k if isinstance(term, Product) else ADDEND])))
        return len(nodes) - 1

    visit(tree.root)
    return nodes


def tree_of(shape: Nesting, nan: int, inner: Round) -> Datapath:
    """A tree of this shape in which every sum is exact until it is rounded."""

    def term(shape: Nesting, how: Round) -> Term:
        if isinstance(shape, int):
            return Addend() if shape == ADDEND else Product(shape)
        return Sum(tuple(term(part, inner) for part in shape), round=how)

    root = term(shape, Round())
    assert isinstance(root, Sum)
    return Datapath(root, nan=nan)


def sum_in_place_of(node: Term, terms: Sequence[Term], align: Align | None, how: Round | None) -> Sum:
    """A sum that takes a node's place. Without an alignment its terms are made plain."""
    entering = {name: getattr(node, name) for name in PLAIN}
    return Sum(tuple(terms if align else map(plain, terms)), align, how, **entering)


def plain(term: Term) -> Term:
    return term if term.is_plain else replace(term, **PLAIN)


def rebuilt(tree: Datapath, changes: Mapping[int, Change]) -> Datapath:
    """Replace some terms, each by what a function makes of it: another term, or none or several.

    A sum that loses all its terms goes too. Raises InputError if the result is no datapath.
    """
    place = -1

    def visit(term: Term) -> Sequence[Term]:
        nonlocal place
        if isinstance(term, Sum):
            terms = [new for old in term.terms for new in visit(old)]
            if not terms:
                place += 1
                return ()
            # What is untouched stays the same object, which `merged` relies on to be quick.
            if list(map(id, terms)) != list(map(id, term.terms)):
                term = sum_in_place_of(term, terms, term.align, term.round)
        place += 1
        changed = changes[place](term) if place in changes else term
        return changed if isinstance(changed, Sequence) else (changed,)

    terms = visit(tree.root)
    if len(terms) == 1 and isinstance(terms[0], Sum):
        return replace(tree, root=terms[0])
    return replace(tree, root=Sum(tuple(terms)))


def with_field(tree: Datapath, places: Collection[int], name: str, value: Any) -> Datapath:
    if name in SETTINGS:
        return replace(tree, **{name: value})
    part, _, field = name.rpartition(".")

    def change(term: Term) -> Term:
        if isinstance(term, Sum) and name == "align":
            return sum_in_place_of(term, term.terms, value, term.round)
        if isinstance(term, Sum) and name == "round":
            return sum_in_place_of(term, term.terms, term.align, value)
        if part:
            return replace(term, **{part: replace(getattr(term, part), **{field: value})})
        return replace(term, **{name: value})

    return rebuilt(tree, dict.fromkeys(places, change))


def unrolled(tree: Datapath, times: int) -> Datapath:
    """Several steps as one."""

    def shifted(term: Term, start: int, before: Sum) -> Term:
        if isinstance(term, Sum):
            return replace(term, terms=tuple(shifted(x, start, before) for x in term.terms))
        if isinstance(term, Product):
            return replace(term, k=start + term.k)
        return sum_in_place_of(term, before.terms, before.align, before.round)

    root = tree.root
    for turn in range(1, times):
        root = replace(root, terms=tuple(shifted(x, turn * tree.step, root) for x in tree.root.terms))
    return replace(tree, root=root)


def in_order(tree: Datapath) -> Datapath:
    """The tree with each sum's terms by their first k, and c's last. A complement cut keeps its last term."""

    def ordered(node: Sum) -> Sum:
        if node.align and node.align.cut == "complement":
            return replace(node, terms=(*sorted(node.terms[:-1], key=rank), node.terms[-1]))
        return replace(node, terms=tuple(sorted(node.terms, key=rank)))

    def rank(term: Term) -> tuple[bool, int]:
        """Whether a term holds c, and its first k."""
        if isinstance(term, Product):
            return False, term.k
        if isinstance(term, Addend):
            return True, MAX_STEP
        holds_c, first_k = zip(*map(rank, term.terms), strict=True)
        return any(holds_c), min(first_k)

    return rebuilt(tree, {place: ordered for place, node in enumerate(nodes_of(tree)) if node.children})


def merged(base: Part, one: Part, other: Part) -> Part:
    """Two edits of one record together. Where they clash, `other` wins. May raise InputError."""
    if other is base:
        return one
    if one is base:
        return other
    # Tuples of one length and records of one type are merged part by part.
    versions: Any = base, one, other
    if isinstance(base, tuple) and len({len(version) for version in versions}) == 1:
        return tuple(map(merged, *versions))  # type: ignore[return-value]
    if isinstance(base, Checked) and type(base) is type(one) is type(other):
        parts = {}
        for entry in fields(base):
            parts[entry.name] = merged(*(getattr(version, entry.name) for version in versions))
        return replace(base, **parts)
    return one if other == base else other


def changed_fields(record: Checked) -> list[str]:
    """The fields that have a default, and another value."""
    return [
        entry.name for entry in fields(record) if entry.default not in (MISSING, getattr(record, entry.name))
    ]


def options_of(tree: Datapath) -> dict[str, list[int]]:
    """Each field that a tree could do without, and the places where it uses it."""
    nodes = nodes_of(tree)
    root = len(nodes) - 1
    options = {name: [root] for name in changed_fields(tree) if name in SETTINGS}
    for place, node in enumerate(nodes):
        names = changed_fields(node.term)
        if place == root:
            names.remove("round")  # The last sum must round.
        for part in ("align", "round"):
            if record := getattr(node.term, part, None):
                # Every cut and rounding has some direction, so that is no option.
                names += [f"{part}.{name}" for name in changed_fields(record) if name not in ("cut", "mode")]
        for name in names:
            options.setdefault(name, []).append(place)
    return options


def default_of(name: str) -> Any:
    part, _, field = name.rpartition(".")
    record: Any = Datapath if name in SETTINGS else {"align": Align, "round": Round, "": Sum}[part]
    return record.__dataclass_fields__[field].default


def complexity(tree: Datapath) -> float:
    """About how much there is to say of a tree, where a field that is set costs 1.

    Each distinct alignment, rounding or way of entering a sum is said once. Every use of one costs a little
    more, as does every product and sum, so that of two trees that say the same the smaller wins.
    """
    parts = [part for node in tree.sums for part in (node.align, node.round) if part]
    entries = [(x.offset, x.bits, x.drop) for node in tree.sums for x in node.terms if not x.is_plain]
    cost = 0.1 * (tree.step + len(parts) + len(entries)) + 0.3 * len(tree.sums)
    # An alignment also has a width, for which there is no default.
    cost += sum((2 if isinstance(part, Align) else 1) + len(changed_fields(part)) for part in set(parts))
    # An offset can mimic a width or a drop, and is the rarest of the three in chips.
    cost += sum(
        0.5 + 1.5 * (offset != 0) + (bits is not None) + (drop is not None)
        for offset, bits, drop in set(entries)
    )
    return cost + len(set(changed_fields(tree)) & set(SETTINGS))
