"""Which units have a SIMD path, and on which data its guarded form is exact."""

import math

from mxemu.formats import FP16, Format
from mxemu.kernels.simd.panels import MAX_CHUNK
from mxemu.units.record import Unit
from mxemu.units.rules import (
    ExactRule,
    FmaRule,
    FusedRule,
    GroupedRule,
    LateAddRule,
    LoweredRule,
    PairwiseRule,
    Rule,
)

LOWEST_BIT = -100
"""Under the guard every product, and so every sum, is a multiple of 2^LOWEST_BIT."""

_FLOAT64_BITS = 53
_CUTS = {
    "align_bits": "align_rounding",
    "result_bits": "rounding",
    "group_bits": "merge_rounding",
    "sum_bits": "merge_rounding",
    "c_bits": "merge_rounding",
}


def has_simd_path(unit: Unit) -> bool:
    """True for every catalogued unit. A custom one needs sums that fit a float64, or host operations."""
    rule = unit.rule
    old = FusedRule | LateAddRule | ExactRule | PairwiseRule | FmaRule
    if unit.sparsity or not isinstance(rule, old) or unit.c_format.name == "bf16":
        return False
    if (unit.d_format.name == "fp64") != (unit.a_format.name == "fp64") or (
        unit.scaling and not isinstance(rule, FusedRule)
    ):
        return False
    if math.lcm(rule.step, unit.scaling.block if unit.scaling else 1) > MAX_CHUNK:
        return False
    carries = (4 * rule.step + 2).bit_length()
    match rule:
        case LoweredRule() if rule.add_rounding != "rne" or rule.overflow != "inf":
            return False
        case GroupedRule():
            # A product of scaled e2m1 reaches 2^7 times its exponent, where others stay below 2^2.
            return rule.align_bits + carries + 5 <= _FLOAT64_BITS
        case FusedRule():
            return rule.align_bits + carries <= _FLOAT64_BITS
        case LateAddRule():
            return (
                max(rule.align_bits, rule.group_bits, rule.sum_bits, rule.c_bits) + carries <= _FLOAT64_BITS
            )
        case ExactRule():
            return rule.step <= 2 or max(unit.a_format.exponent_bits, unit.b_format.exponent_bits) <= 5
    like_host = rule.rounding == "rne" and rule.overflow == "inf" and unit.d_format is not FP16
    return like_host and (isinstance(rule, PairwiseRule) or "products" not in rule.flush)


def has_guarded_form(rule: Rule, result: Format) -> bool:
    fields = rule.parameters()
    if isinstance(rule, FmaRule):
        return False
    if result is FP16 and (fields.get("product_overflow") or "products" in rule.flush):
        return False
    # Rounding up to very few bits, step after step, could carry c out of the guard's range.
    return all(fields.get(bits, 8) >= 8 or fields[rounding] == "rz" for bits, rounding in _CUTS.items())


def operand_window(rule: Rule) -> int:
    """The guard wants scaled operands from 2^-window to 2^window. They have at most 10 fraction bits."""
    # A directed cut must see even the smallest product as nonzero after it is scaled in float32.
    return 30 if rule.parameters().get("align_rounding") in ("ru", "rd") else -LOWEST_BIT // 2 - 10


def scale_window(rule: Rule, operand: Format) -> int:
    """What the operand's own range leaves of the window."""
    return operand_window(rule) - max(operand.emax + 1, operand.fraction_bits - operand.emin)


def accumulator_window(rule: Rule) -> tuple[float, float]:
    """The guard wants each c between these, or zero, or not finite."""
    if isinstance(rule, ExactRule) and rule.step > 2:
        return 2.0 ** (-48 + 23), 2.0**45
    window = operand_window(rule)
    return 2.0 ** max(LOWEST_BIT + 23, -2 * window), 2.0 ** (2 * window + 12)
