"""What a move is: a tree, and a grid of values for a few of its fields.

Fields that only help together, such as a width and its cut, share a grid. Sums that are alike change together
before any changes alone.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import product
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.random import Generator

from mxemu.errors import InputError
from mxemu.hardware.cases.dot_products import Signature
from mxemu.hardware.cases.vectors.triples import ADDEND
from mxemu.hardware.fit.discovery.trees import SETTINGS, nodes_of, with_field
from mxemu.hardware.fit.pool import Variants, cells_of, code_of
from mxemu.kernels.general.table import encode
from mxemu.model.formats import FP32, FP64, Array
from mxemu.model.rules.datapath import Align, Datapath, Round, Sum

Item = TypeVar("Item")
Places = tuple[int, ...]
"""Terms of a tree, by their places in post-order. A set of sums that change together is a *scope*."""
Grid = Mapping[str, Sequence[Any]]

# Of the values that fit equally, the search takes the first, so the plainest lead.
WIDTHS = range(52, 0, -1)
ALIGNMENTS: Grid = {"align.bits": WIDTHS, "align.cut": sorted(Align.allowed("cut"), key=lambda x: x != "rz")}

# A tree of so few sums can afford a move for each; one with more sets of like sums than that cannot.
_SMALL_TREE = 4
_MOST_SCOPES = 13


class Edit(NamedTuple):
    """A field of the terms at some places, and the values to try in it."""

    places: Places
    name: str
    values: Sequence[Any]


class Move(NamedTuple):
    tree: Datapath
    edits: tuple[Edit, ...] = ()
    """The grid is every combination of their values."""

    @classmethod
    def over(cls, tree: Datapath, places: Places, grid: Grid) -> "Move":
        return cls(tree, tuple(Edit(places, name, values) for name, values in grid.items()))

    def variants(self) -> Variants:
        """The whole grid, as the pool's kernel takes it. An edit's value goes into the cell of each place."""
        if not self.edits:
            return Variants.of(self.tree)
        codes = _codes(tuple((edit.name, tuple(edit.values)) for edit in self.edits))
        cells = np.concatenate([cells_of(edit.places, edit.name) for edit in self.edits])
        code_for_each_cell = np.repeat(codes, [len(edit.places) for edit in self.edits], axis=1)
        return Variants(encode(self.tree), cells, code_for_each_cell)

    def choice(self, index: int) -> Datapath:
        """One tree of the grid. Raises InputError if it is no datapath."""
        tree = self.tree
        for places, name, values in reversed(self.edits):
            index, position = divmod(index, len(values))
            tree = with_field(tree, places, name, values[position])
        return tree

    def without(self, banned: str) -> "Move | None":
        """The move that leaves a field alone; None if it is all about that field, or about its part."""
        edits = tuple(edit for edit in self.edits if edit.name != banned)
        sets_its_part = any(edit.name.startswith(f"{banned}.") for edit in edits)
        if self.edits and (sets_its_part or not edits):
            return None
        return self._replace(edits=edits)


@lru_cache(maxsize=512)
def _codes(axes: tuple[tuple[str, tuple[Any, ...]], ...]) -> Array:
    """A row of the kernel's codes for each combination of values."""
    codes = [[code_of(name, value) for value in values] for name, values in axes]
    return np.array(list(product(*codes)), np.int64)


class Anatomy:
    """A tree as the moves see it: its sums, which of them go together, and what their fields may be."""

    def __init__(self, tree: Datapath, signature: Signature, random: Generator) -> None:
        self.tree, self.signature, self._random = tree, signature, random
        self.nodes = nodes_of(tree)
        self.root = len(self.nodes) - 1
        self.sums = {place: node.term for place, node in enumerate(self.nodes) if isinstance(node.term, Sum)}
        self.can_align = FP64 not in signature[:2]

    @cached_property
    def shared(self) -> list[Places]:
        """The sets of sums that may well be alike, from all of them on; in a small tree, each alone too."""

        def role(place: int) -> Hashable:
            """Sums on c's way to the result either add or only round. The others go by their height."""
            node = self.nodes[place]
            is_last = place == self.root
            if self.has_c(place):
                return is_last, "adds" if len(node.children) > 1 else "rounds"
            return is_last, node.height

        likenesses: list[Callable[[int], Hashable]] = [
            lambda place: place == self.root,
            self.has_c,
            lambda place: len(self.nodes[place].children) > 1,
            role,
            lambda place: (self.sums[place].align, self.sums[place].round),
        ]
        scopes = [tuple(self.sums)]
        for likeness in likenesses:
            scopes += grouped(self.sums, likeness)
        if len(self.sums) <= _SMALL_TREE:
            scopes += [(place,) for place in self.sums]
        scopes = list(dict.fromkeys(scopes))
        # The sums of a long chain differ in height, yet are no likelier to be apart than any others.
        if len(scopes) > _MOST_SCOPES:
            return [scope for scope in scopes if len(scope) > 1 or scope == (self.root,)]
        return scopes

    @property
    def singles(self) -> list[Places]:
        """Each sum that `shared` does not have alone."""
        return [(place,) for place in self.sums if (place,) not in self.shared]

    def has_c(self, place: int) -> bool:
        return ADDEND in self.nodes[place].leaves

    def having(self, part: str, scope: Iterable[int]) -> Places:
        """Those of some sums that "align", or "round"."""
        return tuple(place for place in scope if getattr(self.sums[place], part))

    def terms_of(self, scope: Iterable[int]) -> Places:
        return tuple(term for place in scope for term in self.nodes[place].children)

    def sample(self, choices: Sequence[Item], most: int) -> list[Item]:
        return [choices[index] for index in self._random.permutation(len(choices))[:most]]

    def roundings(self, *, last: bool) -> Grid:
        widths = range(self.signature.d_format.fraction_bits - 1, 0, -1) if last else WIDTHS
        return {"round.bits": (None, *widths), "round.mode": Round.allowed("mode")}

    def overflows(self, *, last: bool) -> list[str]:
        """Only integers wrap, and the last sum's result must fit d's format."""
        impossible = ("wrap", "none") if last else ("wrap",)
        return [over for over in Round.allowed("over") if over not in impossible]

    def floors(self) -> tuple[int | None, ...]:
        """A floor lower than these lies more than any width below d's range, and cannot show."""
        return None, *range(self.signature.d_format.emin - 64, 4)

    def settings(self) -> Grid:
        exponents = [
            x for x in Datapath.allowed("product_exponent") if x != "scales" or self.signature.scaling
        ]
        return {name: Datapath.allowed(name) for name in SETTINGS} | {"product_exponent": exponents}


def inner_round(signature: Signature) -> Round:
    """The likeliest rounding of an inner sum."""
    return Round(format=FP32 if signature.d_format.bits < FP32.bits else None)


def grouped(places: Iterable[int], kind: Callable[[int], Hashable]) -> list[Places]:
    groups = defaultdict(list)
    for place in places:
        groups[kind(place)].append(place)
    return [tuple(group) for group in groups.values()]


def if_valid(make: Callable[..., Datapath], *arguments: Any, **options: Any) -> list[Datapath]:
    """The tree that a function makes, or none if that is no datapath."""
    try:
        return [make(*arguments, **options)]
    except InputError:
        return []
