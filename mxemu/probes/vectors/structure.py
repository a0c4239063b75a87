"""In which order and groups the terms of a step meet."""

from collections.abc import Iterator
from itertools import product

from mxemu.probes.vectors.record import Claim, Draft, Match, Needs, either, feature, first_left
from mxemu.probes.vectors.space import Space
from mxemu.probes.vectors.widths import step_beyond
from mxemu.probes.vectors.words import ZERO, two
from mxemu.units.rules import LateAddRule

# A product this many binades below another is lost in every unit that aligns or rounds.
_LOST = 27
_TOO_CLOSE = f"neighbouring products cannot lie {_LOST} binades apart"

ORDERS = ("aligned together", "pairs first", "left to right", "in passes", "exact")
# X, -X, y and 0 at k = 0 to 3, and the orders that give y back.
_ARRANGEMENTS = {
    "Xxy0": {"pairs first", "left to right", "in passes", "exact"},
    "y0Xx": {"pairs first", "exact"},
    "X0xy": {"left to right", "exact"},
    "Xyx0": {"exact"},
}


def grouping(groups: int, run: int) -> str:
    return "one" if groups == 1 else f"{groups} in runs of {run}"


_GROUPINGS = {
    grouping(groups, run): (groups, run)
    for groups, run in product(LateAddRule.allowed("groups"), LateAddRule.allowed("group_run"))
}


@feature(
    "order",
    "Order of the products",
    ORDERS,
    why="""X, -X (written x) and a tiny y take four arrangements. y comes back only if it never meets X, or if
    nothing is cut. Aligned together, it never does. Pairs first, (p0 + p1) + (p2 + p3), it does when X and -X
    are one pair; left to right, when y comes last; in passes over k = 0, 1 and then 2, 3, when the first pass
    cancels.""",
    impossible=f"there are fewer than four products, or {_TOO_CLOSE}",
)
def order(space: Space) -> Iterator[Draft]:
    x = space.above_product(space.gap)
    terms = {"X": x, "x": -x, "y": x * two(-space.gap)}
    for name, keepers in _ARRANGEMENTS.items() if space.gap >= _LOST and space.k >= 4 else ():
        claims = [Claim(terms["y"], keepers), Claim(Match.ELSE, set(ORDERS) - keepers, "any other order")]
        yield Draft(
            name, {k: terms[t] for k, t in enumerate(name) if t in terms}, ZERO, claims, step_beyond(3)
        )


@feature(
    "groups",
    "Groups within a step",
    tuple(_GROUPINGS),
    why="""Is the product at k = j in one group with X, at k = 0? Where products are aligned together, c
    cancels X and the product is tiny and negative: in X's group it is truncated to zero, while in another it
    survives until the groups are merged, and rounding down there leaves a trace. Where there are passes, -X
    at k = 1 cancels X, and a tiny product comes back only from a later pass. Groups take turns in runs of
    consecutive k; the simplest grouping that fits is reported.""",
    impossible=f"there is only one product, or {_TOO_CLOSE}",
    settle=first_left,
)
def groups(space: Space) -> Iterator[Draft]:
    x = space.above_product(space.gap)
    tiny = x * two(-space.gap)
    for j in range(1, min(space.k, 33) if space.gap >= _LOST and not space.fp4_form else 0):
        together = {name for name, (count, run) in _GROUPINGS.items() if j // run % count == 0}
        apart = _GROUPINGS.keys() - together
        needs: Needs = {"order": ("aligned together",), "product-rounding": ("rz",), **step_beyond(j)}
        claims = [Claim(Match.ZERO, together, "together"), Claim(Match.ELSE, apart, "apart")]
        yield Draft(j, {0: x, j: -tiny}, -x, claims, needs)
        if space.eight_bit and not space.scaling and 2 <= j <= 8:
            claims = [Claim(tiny, apart, "apart"), Claim(Match.ELSE, together, "together")]
            needs = {"order": ("in passes",), **step_beyond(j)}
            yield Draft(f"pass-{j}", {0: x, 1: -x, j: tiny}, ZERO, claims, needs)


JOININGS = ("with the products", "after the products")


@feature(
    "c-joins",
    "When c joins",
    JOININGS,
    why="""Each vector has the same terms as its control, but c has changed places with a product. If c is one
    term among the others, the answers are equal. In "small", a tiny term is c in one and a product in the
    other. In "tie" and "sticky", small products are summed without loss beside a large c, but are cut beside
    a large product; the loss decides a tie or a directed rounding.""",
    impossible="products cannot lie far enough apart, or there is only one",
    settle=first_left,
)
def c_joins(space: Space) -> Iterator[Draft]:
    claims = [Claim(Match.SAME, JOININGS, "no difference"), Claim(Match.ELSE, JOININGS[1:])]
    first, second = space.apart(1), space.apart(2)
    if space.gap >= _LOST:
        x = space.above_product(space.gap)
        tiny = -x * two(-space.gap)
        control = Draft("small-control", {0: x, 1: -x}, tiny)
        yield Draft("small", {0: x, first: tiny}, -x, claims, step_beyond(first), control)
    gap = max(_LOST + 1, space.precision + 5)
    x = space.above_product(gap)
    tie = {first: x * space.ulp / 2, second: x * two(-gap)}
    for name, small in (("tie", tie), ("sticky", {first: -x * two(-gap)})):
        control = Draft(f"{name}-control", small, x)
        yield Draft(name, {0: x, **small}, ZERO, claims, step_beyond(max(small)), control)


@feature(
    "step-order",
    "Order of the steps",
    ("ascending", "other"),
    why="""c = X is cancelled at k = 0, and the last product is tiny. It comes back if the steps run in
    ascending k, because X is gone by then; any step that meets it before that rounds it away.""",
    impossible="there is only one product, or products cannot lie far enough apart",
)
def step_order(space: Space) -> Iterator[Draft]:
    x = space.above_product(space.gap)
    tiny = x * two(-space.gap)
    if space.k > 1 and space.gap > space.precision + 1:
        claims = either(tiny, "ascending", Match.ELSE, "other")
        yield Draft("last", {0: -x, space.k - 1: tiny}, x, claims, {"step": range(1, space.k)})


FEATURES = (order, groups, c_joins, step_order)
