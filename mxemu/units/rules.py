"""The rules' numbers as frozen records. docs/arithmetic.md says what each rule computes.

Every field carries the values it may take. They are the values that the kernels compute exactly,
and the space that `refine` searches.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import MISSING, dataclass, field, fields
from numbers import Integral
from typing import Any, ClassVar

import numpy as np

from mxemu.errors import InputError, InputTypeError

ROUNDINGS = ("rne", "rna", "rz", "ru", "rd")
CAST_ROUNDINGS = (*ROUNDINGS, "odd", "stochastic")
FLUSH_SITES = ("a", "b", "c", "products", "sums")
MAX_STEP = 64

# A step's 65 terms of 48 fraction bits, with their carries, fit an int64.
_WIDTHS = range(1, 49)
_FLOORS = range(-1024, 1)
_SWITCH = (False, True)
_FLUSHES = tuple(
    sites for count in range(len(FLUSH_SITES) + 1) for sites in itertools.combinations(FLUSH_SITES, count)
)


def _among(allowed: Sequence[Any], default: Any = MISSING) -> Any:
    return field(default=default, metadata={"allowed": allowed})


@dataclass(frozen=True, kw_only=True)
class Rule:
    """What every family has."""

    family: ClassVar[str]

    step: int = _among(range(1, MAX_STEP + 1))
    """L: how many consecutive k make one step."""
    rounding: str = _among(ROUNDINGS, "rne")
    """How a step's result is rounded."""
    flush: tuple[str, ...] = _among(_FLUSHES, ())
    """Where subnormals become zero. A flushed a, b or c is +0, as is their -0; the others keep their sign."""
    overflow: str = _among(("inf", "saturate"), "inf")
    """What a result beyond the largest finite value becomes, whatever the rounding."""
    signed_zeros: bool = _among(_SWITCH, False)
    """Whether a result can be -0."""
    nan: int
    """The word of every NaN result. The unit checks it against the result's format."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "flush", _flush_sites(self.flush))
        for name, value in self.parameters().items():
            object.__setattr__(self, name, self._checked(name, value))

    def parameters(self) -> dict[str, Any]:
        return {entry.name: getattr(self, entry.name) for entry in fields(self)}

    @classmethod
    def allowed(cls, name: str) -> Sequence[Any]:
        """The values of a field. For `nan` and `result_bits`, the result's format narrows them further."""
        values: Sequence[Any] = cls.__dataclass_fields__[name].metadata.get("allowed", range(1 << 64))
        return values

    def _checked(self, name: str, value: Any) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        allowed = self.allowed(name)
        # Types are compared too, or True would pass for 1 and 16.0 for 16.
        if type(value) in (type(allowed[0]), type(allowed[-1])) and value in allowed:
            return value
        raise InputError(f"{name} of the {self.family} rule must be {_describe(allowed)}, not {value!r}")


@dataclass(frozen=True, kw_only=True)
class FusedRule(Rule):
    """NVIDIA tensor cores: the products and c are aligned to their largest exponent, cut, and summed."""

    family: ClassVar[str] = "fused"

    align_bits: int = _among(_WIDTHS)
    """F: the fraction bits that a term keeps below the largest exponent."""
    align_rounding: str = _among(ROUNDINGS, "rz")
    """How a term is cut to those bits."""
    result_bits: int = _among(range(1, 24), 23)
    """P: the fraction bits of a step's result."""
    exponent_floor: int = _among(_FLOORS)
    """The lowest exponent that terms are aligned to."""
    rounding: str = _among(ROUNDINGS, "rz")
    normalise_products: bool = _among(_SWITCH, False)
    """Whether a product's exponent is floor(log2 |p|) rather than e(a) + e(b)."""
    carry_bits: int | None = _among((None, *range(1, 7)), None)
    """If set, the sum's magnitude wraps at 2^(E + 2 + carry_bits). No known chip wraps."""
    product_overflow: bool = _among(_SWITCH, False)
    """Whether a product beyond the result format's top binade counts as an infinity."""


@dataclass(frozen=True, kw_only=True)
class LoweredRule(FusedRule):
    """8-bit inputs widened to fp16: a fused pass per group from +0, then one IEEE addition of c."""

    family: ClassVar[str] = "lowered"

    groups: int = _among(range(1, 5), 2)
    """The number of passes."""
    group_run: int = _among(range(1, 33), 2)
    """Product k belongs to group (k // group_run) % groups."""
    add_rounding: str = _among(ROUNDINGS, "rne")
    """How the addition of c is rounded."""


@dataclass(frozen=True, kw_only=True)
class GroupedRule(FusedRule):
    """Scaled 4-bit inputs: the fused rule over exact group sums that take their scales' exponent."""

    family: ClassVar[str] = "grouped"

    groups: int = _among(range(1, MAX_STEP + 1), 4)
    """How many runs of consecutive products a step has."""
    # A group's significand reaches 2^14, where a product's reaches 4.
    align_bits: int = _among(range(1, 45))
    normalise_products: bool = _among((False,), False)


@dataclass(frozen=True, kw_only=True)
class LateAddRule(Rule):
    """CDNA3 and CDNA4: the products are summed first, and c joins in a second alignment."""

    family: ClassVar[str] = "late-add"

    groups: int = _among(range(1, 5), 1)
    """How many groups are aligned and summed on their own."""
    group_run: int = _among(range(1, 33), 1)
    """Product k belongs to group (k // group_run) % groups."""
    align_bits: int = _among(_WIDTHS, 24)
    """F: the fraction bits that a product keeps below its group's largest exponent."""
    align_rounding: str = _among(ROUNDINGS, "rz")
    """How a product is cut to those bits."""
    normalise_products: bool = _among(_SWITCH, False)
    """Whether a product's exponent is floor(log2 |p|) rather than e(a) + e(b)."""
    group_bits: int = _among(_WIDTHS, 24)
    """The fraction bits that a group's sum keeps below the largest product exponent."""
    sum_bits: int = _among(_WIDTHS, 32)
    """The fraction bits that the products' sum keeps below E, when c joins."""
    c_bits: int = _among(_WIDTHS, 24)
    """The fraction bits that c keeps below E."""
    c_cutoff: int | None = _among((None, *_WIDTHS), None)
    """If set, c is dropped when its exponent is more than this below E."""
    normalised_bits: int = _among(range(23, 49), 31)
    """The fraction bits that the normalised sum keeps before the final rounding."""
    merge_rounding: str = _among(ROUNDINGS, "rd")
    """How the four cuts above are made."""
    exponent_floor: int = _among(_FLOORS, -126)
    """The lowest E: the exponent of a zero c."""
    product_overflow: bool = _among(_SWITCH, True)
    """Whether a product beyond the result format's top binade counts as an infinity."""


@dataclass(frozen=True, kw_only=True)
class ExactRule(Rule):
    """CDNA1: a step's products and c are summed exactly and rounded once. An exact zero is +0."""

    family: ClassVar[str] = "exact"

    signed_zeros: bool = _among(_SWITCH, True)
    product_overflow: bool = _among(_SWITCH, False)
    """Whether a product beyond the result format's top binade counts as an infinity."""


@dataclass(frozen=True, kw_only=True)
class PairwiseRule(Rule):
    """CDNA2: every product and every sum is one IEEE operation, and c is added last."""

    family: ClassVar[str] = "pairwise"

    flush: tuple[str, ...] = _among(_FLUSHES, FLUSH_SITES)
    signed_zeros: bool = _among(_SWITCH, True)
    order: str = _among(("tree", "serial"), "tree")
    """Whether neighbours are added level by level, or the products from left to right."""


@dataclass(frozen=True, kw_only=True)
class FmaRule(Rule):
    """One IEEE fused multiply-add per k."""

    family: ClassVar[str] = "fma"

    step: int = _among((1,), 1)
    signed_zeros: bool = _among(_SWITCH, True)


FAMILIES: dict[str, type[Rule]] = {
    rule.family: rule
    for rule in (FusedRule, LoweredRule, GroupedRule, LateAddRule, ExactRule, PairwiseRule, FmaRule)
}


def group_members(rule: LateAddRule | LoweredRule) -> list[list[int]]:
    """The k of each group, counted from the start of a step."""
    return [
        [k for k in range(rule.step) if k // rule.group_run % rule.groups == group]
        for group in range(rule.groups)
    ]


def _flush_sites(flush: object) -> tuple[str, ...]:
    """Accept True, False, one site or several, and return the sites in their standard order."""
    if isinstance(flush, bool | np.bool_):
        return FLUSH_SITES if flush else ()
    if not isinstance(flush, Iterable):
        raise InputTypeError(f"flush is True, False or some of {', '.join(FLUSH_SITES)}, not {flush!r}")
    named = [flush] if isinstance(flush, str) else list(flush)
    for site in named:
        if site not in FLUSH_SITES:
            raise InputError(f"flush is True, False or some of {', '.join(FLUSH_SITES)}, not {site!r}")
    return tuple(site for site in FLUSH_SITES if site in named)


def _describe(allowed: Sequence[Any]) -> str:
    last = allowed[-1]
    if isinstance(allowed, range):
        return f"an integer from {allowed[0]} to {last}"
    if allowed[0] is None and isinstance(last, Integral):
        return f"None or an integer from {allowed[1]} to {last}"
    return " or ".join(map(repr, allowed))
