"""In which order and groups the terms of a step meet."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from mxemu.hardware.cases.vectors.feature import AnswerKind, Claim, Draft, Needs, feature, first_left
from mxemu.hardware.cases.vectors.roundings import beside_c
from mxemu.hardware.cases.vectors.space import Space
from mxemu.hardware.cases.vectors.widths import ADDED_LAST, LIKELY_WIDTHS, at_least, step_beyond
from mxemu.hardware.cases.vectors.words import ZERO, two
from mxemu.model.rules.named import LateAddRule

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
    return "none seen" if groups == 1 else f"{groups} in runs of {run}"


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
    if space.gap < _LOST or space.k < 4:
        return
    x = space.above_product(space.gap)
    terms = {"X": x, "x": -x, "y": x * two(-space.gap)}
    for name, keepers in _ARRANGEMENTS.items():
        claims = [
            Claim(terms["y"], keepers),
            Claim(AnswerKind.ELSE, set(ORDERS) - keepers, "any other order"),
        ]
        yield Draft(
            name, {k: terms[t] for k, t in enumerate(name) if t in terms}, ZERO, claims, step_beyond(3)
        )


@feature(
    "groups",
    "Groups within a step",
    tuple(_GROUPINGS),
    why="""Is the product at k = j in one group with X, at k = 0? Where products are aligned together, c
    cancels X and the product is tiny and negative: in X's group it is truncated to zero, while in another it
    survives until the groups are merged, and rounding down there leaves a trace. Where c is added last, -X
    at k = 1 cancels X, and a tiny product comes back only from a later pass. Groups take turns in runs of
    consecutive k; the simplest grouping that fits is reported. Groups that are merged
    without rounding down leave no trace.""",
    impossible=f"there is only one product, or {_TOO_CLOSE}",
    settle=first_left,
)
def groups(space: Space) -> Iterator[Draft]:
    x = space.above_product(space.gap)
    tiny = x * two(-space.gap)
    for j in range(1, min(space.k, 33) if space.gap >= _LOST and not space.fp4_form else 0):
        together = {name for name, (count, run) in _GROUPINGS.items() if j // run % count == 0}
        apart = _GROUPINGS.keys() - together
        needs: Needs = {"order": ORDERS[:1], "c-bits": range(ADDED_LAST), "product-rounding": ("rz",)}
        claims = [Claim(AnswerKind.ZERO, together, "together"), Claim(AnswerKind.ELSE, apart, "apart")]
        yield Draft(j, {0: x, j: -tiny}, -x, claims, {**needs, **step_beyond(j)})
        if space.eight_bit and not space.scaling and j >= 2:
            claims = [Claim(tiny, apart, "apart"), Claim(AnswerKind.ELSE, together, "together")]
            needs = {
                "order": ("aligned together", "in passes"),
                "c-bits": at_least(ADDED_LAST),
                **step_beyond(j),
            }
            yield Draft(f"pass-{j}", {0: x, 1: -x, j: tiny}, ZERO, claims, needs)


JOININGS = ("with the products (no late join seen)", "after the products")


@feature(
    "c-joins",
    "When c joins",
    JOININGS,
    why="""Each vector has the same terms as its control, but c has changed places with a product. If c is one
    term among the others, the answers are equal. In "small" and "smaller", a tiny term is c in one and a
    product in the other. In "tie" and "sticky", small products are summed without loss beside a large c, but
    are cut beside a large product; the loss decides a tie or a directed rounding. Where products cannot lie
    that far apart, the last product that counts in sum-bits is given as two halves: they still count if they
    are added to each other before they meet c.""",
    impossible="there is only one product, or c cannot lie far enough above one",
    settle=first_left,
)
def c_joins(space: Space) -> Iterator[Draft]:
    claims = [Claim(AnswerKind.SAME, JOININGS, "no difference"), Claim(AnswerKind.ELSE, JOININGS[1:])]
    first, second = space.apart(1), space.apart(2)
    if space.gap >= _LOST:
        # "smaller" shows wider accumulators, but may need a subnormal operand.
        for gap, name in {space.gap: "smaller", _LOST: "small"}.items():
            x = space.above_product(gap)
            tiny = -x * two(-gap)
            control = Draft(f"{name}-control", {0: x, 1: -x}, tiny)
            yield Draft(name, {0: x, first: tiny}, -x, claims, step_beyond(first), control)
    else:
        for n, draft in beside_c(space, LIKELY_WIDTHS[:-1], 2, lambda _: (JOININGS[:1], JOININGS[1:])):
            yield replace(draft, needs={**draft.needs, "sum-bits": (n,)})
    gap = max(_LOST + 1, space.precision + 5)
    x = space.above_product(gap)
    tie = {first: x * space.ulp / 2, second: x * two(-gap)}
    for name, small in (("tie", tie), ("sticky", {first: -x * two(-gap)})):
        control = Draft(f"{name}-control", small, x)
        yield Draft(name, {0: x, **small}, ZERO, claims, step_beyond(max(small)), control)


@feature(
    "step-order",
    "Order of the steps",
    ("ascending", "descending", "one step"),
    why="""c = X is cancelled at k = 0, and the last product is tiny; the control has the two products
    exchanged. Within one step that changes nothing. Across steps the tiny product comes back only if X is
    gone before it is met. Every other derivation takes the steps to ascend.""",
    impossible="there is only one product, or products cannot lie far enough apart",
)
def step_order(space: Space) -> Iterator[Draft]:
    x, last = space.above_product(space.gap), space.k - 1
    tiny = x * two(-space.gap)
    if last and space.gap > space.precision + 1:
        claims = [
            Claim(AnswerKind.SAME, ("one step",)),
            Claim(tiny, ("ascending",)),
            Claim(AnswerKind.ELSE, ("descending",)),
        ]
        yield Draft("last", {0: -x, last: tiny}, x, claims, control=Draft("control", {0: tiny, last: -x}, x))


FEATURES = (order, groups, c_joins, step_order)
