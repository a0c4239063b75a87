"""The rules of release 0.1, where its programs import them from."""

from mxemu.rules.named import (
    FAMILIES,
    ExactRule,
    FmaRule,
    FusedRule,
    GroupedRule,
    LateAddRule,
    LoweredRule,
    PairwiseRule,
)
from mxemu.rules.record import Rule

__all__ = [
    "FAMILIES",
    "ExactRule",
    "FmaRule",
    "FusedRule",
    "GroupedRule",
    "LateAddRule",
    "LoweredRule",
    "PairwiseRule",
    "Rule",
]
