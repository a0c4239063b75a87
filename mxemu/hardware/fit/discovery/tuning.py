"""The moves that change a tree's fields and keep its shape."""

from collections.abc import Iterator, Sequence
from typing import Any

from mxemu.hardware.fit.discovery.moves import (
    ALIGNMENTS,
    WIDTHS,
    Anatomy,
    Edit,
    Move,
    Places,
    grouped,
    inner_round,
)
from mxemu.hardware.fit.discovery.trees import with_field
from mxemu.model.rules.datapath import Align, Datapath, Round

_OFFSETS = sorted(range(-16, 17), key=abs)
# A new alignment starts so wide that it changes little.
_WIDE = Align(48)
# A large tree has too many sums and terms to try each alone, so each sweep takes a sample.
_MOST_SINGLE_SUMS = 24
_MOST_SINGLE_TERMS = 40
# A sum's width may follow its term's offset by so many bits. Known offsets are no larger.
_WIDTH_SHIFTS = (0, -1, 1, -2, 2, -3, 3)
_SETTINGS_THAT_GO_TOGETHER = (
    ("flush_a", "flush_b", "flush_c"),
    ("product_exponent", "exponent_format"),
    ("product_underflow", "product_overflow"),
)


def first_fit(anatomy: Anatomy) -> Iterator[Move]:
    """The widths of all sums, of the inner ones and of the last."""
    for scope in anatomy.shared[:3]:
        yield from _widths(anatomy, scope)


def shared_fields(anatomy: Anatomy) -> Iterator[Move]:
    """The settings, and every field of each set of like sums."""
    values = anatomy.settings()
    for names in _SETTINGS_THAT_GO_TOGETHER:
        yield Move.over(anatomy.tree, (anatomy.root,), {name: values[name] for name in names})
    for scope in anatomy.shared:
        yield from _details(anatomy, scope)
    for scope in anatomy.shared:
        yield from _widths(anatomy, scope)


def single_fields(anatomy: Anatomy) -> Iterator[Move]:
    """The fields of one sum or one term."""
    for scope in anatomy.sample(anatomy.singles, _MOST_SINGLE_SUMS):
        yield from _widths(anatomy, scope)
        yield from _details(anatomy, scope)
    for term in anatomy.sample(anatomy.terms_of(anatomy.having("align", anatomy.sums)), _MOST_SINGLE_TERMS):
        yield from _entering(anatomy, (term,))


def _widths(anatomy: Anatomy, scope: Places) -> Iterator[Move]:
    """How some sums round, and how they align; or the one instead of the other."""
    inner = tuple(place for place in scope if place != anatomy.root)
    roundings = anatomy.roundings(last=inner != scope)
    rounding = _all_with(anatomy, scope, "round", inner_round(anatomy.signature))
    yield Move.over(rounding, scope, roundings)
    if anatomy.having("align", scope):
        unaligned = with_field(rounding, scope, "align", None)
        # Exact groups in an unaligned sum are spliced into it, and places shift.
        if len(unaligned.sums) == len(anatomy.sums):
            yield Move.over(unaligned, scope, roundings)
    if not anatomy.can_align:
        return
    aligning = _all_with(anatomy, scope, "align", _WIDE)
    yield Move.over(aligning, scope, ALIGNMENTS)
    if anatomy.having("round", inner):
        yield Move.over(with_field(aligning, inner, "round", None), scope, ALIGNMENTS)
    if anatomy.having("align", scope) == anatomy.having("round", scope) == scope:
        yield Move.over(
            anatomy.tree, scope, {"align.cut": Align.allowed("cut"), "round.mode": Round.allowed("mode")}
        )


def _details(anatomy: Anatomy, scope: Places) -> Iterator[Move]:
    """What some sums do at the ends of their range, and how their terms enter them."""
    rounding, aligning = anatomy.having("round", scope), anatomy.having("align", scope)
    if rounding:
        yield from _rounding_details(anatomy, rounding)
    if aligning:
        yield from _alignment_details(anatomy, aligning, they_round=aligning == rounding)
    if aligning != scope and anatomy.can_align:
        # An alignment that is too wide to show can still have a floor, if that is high enough.
        emin = anatomy.signature.d_format.emin
        floors = {"align.floor": range(emin + 8, emin + 64), "align.cut": ALIGNMENTS["align.cut"]}
        yield Move.over(_all_with(anatomy, scope, "align", _WIDE), scope, floors)


def _rounding_details(anatomy: Anatomy, sums: Places) -> Iterator[Move]:
    has_last = anatomy.root in sums
    ends = {"round.under": Round.allowed("under"), "round.over": anatomy.overflows(last=has_last)}
    yield Move.over(anatomy.tree, sums, {**ends, "round.zero": Round.allowed("zero")})
    how = anatomy.sums[sums[0]].round
    if how and not has_last:
        # Another format's range, with that format's width or with the present one.
        widths = (None, how.bits_in(anatomy.signature.d_format))
        formats = {"round.format": Round.allowed("format"), "round.bits": widths}
        yield Move.over(anatomy.tree, sums, {**formats, **ends})


def _alignment_details(anatomy: Anatomy, sums: Places, *, they_round: bool) -> Iterator[Move]:
    floors: dict[str, Sequence[Any]] = {"align.floor": anatomy.floors()}
    if they_round:
        # A floor and a flush both lose tiny terms, so where a sum can have either they are tried together.
        floors["round.under"] = Round.allowed("under")
    yield Move.over(anatomy.tree, sums, floors)
    yield Move.over(anatomy.tree, sums, {"align.wrap": Align.allowed("wrap")})
    # Another exponent for the products moves the last bit.
    exponents = Edit((anatomy.root,), "product_exponent", anatomy.settings()["product_exponent"])
    yield Move(anatomy.tree, (exponents, Edit(sums, "align.bits", WIDTHS)))

    def kind(term: int) -> tuple[bool, bool]:
        return anatomy.has_c(term), term in anatomy.sums

    for terms in grouped(anatomy.terms_of(sums), kind):
        yield from _entering(anatomy, terms, sums)


def _entering(anatomy: Anatomy, terms: Places, sums: Places = ()) -> Iterator[Move]:
    """An offset also moves the last bit of the other terms, unless their sum's width follows it."""
    yield Move.over(anatomy.tree, terms, {"bits": (None, *WIDTHS)})
    yield Move.over(anatomy.tree, terms, {"drop": (None, *WIDTHS, 0)})
    if sums and (align := anatomy.sums[sums[0]].align):
        widths = [align.bits + shift for shift in _WIDTH_SHIFTS if align.bits + shift >= 0]
        yield Move(anatomy.tree, (Edit(terms, "offset", _OFFSETS), Edit(sums, "align.bits", widths)))
    else:
        yield Move.over(anatomy.tree, terms, {"offset": _OFFSETS})


def _all_with(anatomy: Anatomy, scope: Places, part: str, new: Any) -> Datapath:
    """The tree in which all of a scope align, or round."""
    return with_field(anatomy.tree, set(scope) - set(anatomy.having(part, scope)), part, new)
