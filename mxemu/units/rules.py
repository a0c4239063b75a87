"""The named rules, under the module name that release 0.1 gave them."""

from mxemu.rules.datapath import CAST_ROUNDINGS, MAX_STEP, ROUNDINGS
from mxemu.rules.named import (
    ExactRule,
    FmaRule,
    FusedRule,
    GroupedRule,
    LateAddRule,
    LoweredRule,
    PairwiseRule,
)
from mxemu.rules.record import FLUSH_SITES, Rule

__all__ = [
    "CAST_ROUNDINGS",
    "FAMILIES",
    "FLUSH_SITES",
    "MAX_STEP",
    "ROUNDINGS",
    "ExactRule",
    "FmaRule",
    "FusedRule",
    "GroupedRule",
    "LateAddRule",
    "LoweredRule",
    "PairwiseRule",
    "Rule",
]

FAMILIES: dict[str, type[Rule]] = {
    rule.family: rule
    for rule in (FusedRule, LoweredRule, GroupedRule, LateAddRule, ExactRule, PairwiseRule, FmaRule)
}


def group_members(rule: LateAddRule | LoweredRule) -> list[list[int]]:
    return [
        [k for k in range(rule.step) if k // rule.group_run % rule.groups == group]
        for group in range(rule.groups)
    ]
