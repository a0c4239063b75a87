"""The chips' rules with their numbers written in, and the oracle's answers by them.

These give the answers in testvectors/. They share no arithmetic and no table with the emulator, so the
committed answers check the emulator and do not come from it.
"""

from dataclasses import replace
from functools import cache

from mxemu.hardware.cases.vectors import TargetedVector
from mxemu.model.formats import FP16, FP64
from mxemu.model.rules.named import (
    ExactRule,
    FmaRule,
    FusedRule,
    GroupedRule,
    LateAddRule,
    LoweredRule,
    PairwiseRule,
)
from mxemu.model.rules.rule import Rule
from mxemu.model.units.unit import Unit
from tools.oracle import Oracle

_AMD_NAN = 0xFFC00000
_FP64_NAN = 0xFFF8000000000000
_FP16_FLOORS = {-131: -19, -132: -20, -133: -21}


def answer(unit: Unit, rule: Rule, vector: TargetedVector, oracle: type[Oracle] = Oracle) -> int:
    """The word that a rule gives in a unit's formats."""
    chip = _unpadded(oracle, unit, rule, vector.signature.k)
    return chip.dot(vector.a, vector.b, vector.c, vector.scale_a, vector.scale_b)


@cache
def _unpadded(oracle: type[Oracle], unit: Unit, rule: Rule, k: int) -> Oracle:
    """An instruction longer than the vectors would pad them, and padding turns -0 into +0."""
    return oracle(replace(unit, shape=unit.shape._replace(k=min(unit.shape.k, k))), rule)


def is_worked(unit: Unit) -> bool:
    """Whether a rule here describes the unit: most dense floating-point ones of CDNA and NVIDIA."""
    if unit.a_format.is_integer or unit.sparsity or unit.instruction.endswith("f8f6f4"):
        return False
    if unit.instruction.startswith("v_dot2"):
        return False
    if unit.instruction.endswith("m8n8k4") and unit.a_format == FP16:
        return unit.arch in ("volta", "turing")
    return unit.arch.startswith("cdna") or unit.instruction.startswith(("mma", "wmma", "wgmma", "tcgen05"))


def worked_rule(unit: Unit) -> Rule:
    """A catalogued unit's rule, from its names, formats and K alone. The unit's own rule is never read."""
    fmt, k = unit.a_format.name, unit.shape.k
    if fmt in ("fp32", "fp64"):
        return FmaRule(nan=_FP64_NAN if unit.d_format == FP64 else _AMD_NAN)
    if unit.arch.startswith("cdna"):
        return _amd(unit.arch, unit.instruction, fmt, k)
    rule = _nvidia(unit.arch, unit.instruction, fmt, k)
    if unit.d_format == FP16:
        floor = _FP16_FLOORS[rule.exponent_floor]
        rule = replace(rule, rounding="rne", result_bits=10, exponent_floor=floor, nan=0x7FFF)
    return replace(rule, step=min(rule.step, k))


def _amd(arch: str, instruction: str, fmt: str, k: int) -> Rule:
    if arch in ("cdna1", "cdna2"):
        step = 4 if fmt == "fp16" or instruction.endswith("_1k") else 2
        family = ExactRule if arch == "cdna1" else PairwiseRule
        return family(step=step, nan=_AMD_NAN)
    late_add = LateAddRule(
        step=8,
        align_bits=24,
        align_rounding="rz",
        group_bits=24,
        sum_bits=32,
        c_bits=24,
        normalised_bits=31,
        merge_rounding="rd",
        exponent_floor=-126,
        product_overflow=True,
        nan=_AMD_NAN,
    )
    if fmt in ("fp16", "bf16", "tf32"):
        return replace(late_add, step=min(4 if fmt == "tf32" else 8, k))
    eight_bit = replace(late_add, step=16, groups=2, c_cutoff=25)
    return eight_bit if arch == "cdna3" else replace(eight_bit, align_bits=13, group_run=8)


def _nvidia(arch: str, instruction: str, fmt: str, k: int) -> FusedRule:
    if arch == "volta" or instruction.endswith("m8n8k4"):
        return _fused(step=4, bits=23, floor=-131)
    if arch in ("turing", "ampere", "ada"):
        if fmt in ("e4m3", "e5m2"):
            return _fused(step=16, bits=13, floor=-132)
        return _fused(step=4 if fmt == "tf32" else 8, bits=24, floor=-132)
    if fmt in ("fp16", "bf16"):
        return _fused(step=16, bits=25, floor=-133)
    if fmt == "tf32":
        return _fused(step=4 if instruction == "wmma" else 8, bits=25, floor=-133)
    if instruction == "wgmma":
        return _fused(step=32, bits=13, floor=-133)
    if instruction.startswith("mma.sync") and arch != "rtx-blackwell":
        return _fused(LoweredRule, step=32, bits=25, floor=-133)
    if k == 64:
        return _fused(GroupedRule, step=64, bits=35, floor=-139)
    return _fused(step=32, bits=25, floor=-133)


def _fused(family: type[FusedRule] = FusedRule, *, step: int, bits: int, floor: int) -> FusedRule:
    """With an fp32 result, which is truncated, and keeps no more bits than the terms do."""
    return family(
        step=step,
        align_bits=bits,
        align_rounding="rz",
        result_bits=min(bits, 23),
        rounding="rz",
        exponent_floor=floor,
        nan=0x7FFFFFFF,
    )
