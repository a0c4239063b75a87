"""What no public result settles, and the units that each question concerns."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from mxemu.formats import BF16, FP16, FP32, FP64, TF32
from mxemu.units.rules import FmaRule, FusedRule, GroupedRule, LateAddRule, LoweredRule, PairwiseRule

if TYPE_CHECKING:
    from mxemu.units.record import Unit


def _is_fused(unit: "Unit") -> bool:
    return isinstance(unit.rule, FusedRule)


def _is_narrow(unit: "Unit") -> bool:
    return unit.a_format.bits <= 8


def _reaches_its_floor(unit: "Unit") -> bool:
    """Products of 16 bits or fewer with a 5-bit exponent lie far above an fp32 result's floor."""
    return _is_fused(unit) and (unit.d_format is FP16 or unit.a_format in (BF16, TF32) or bool(unit.scaling))


QUESTIONS: dict[str, Callable[["Unit"], bool]] = {
    "No raw capture of this chip is public; the rule rests on two papers that agree.": (
        lambda u: u.arch in ("cdna1", "cdna2")
    ),
    "Of a NaN only the sign is reported, and the signs of zero results are not.": (
        lambda u: u.arch in ("cdna1", "cdna2")
    ),
    "One whole-library GEMM in the FTTN paper is reported to differ; its inputs are not at hand.": (
        lambda u: isinstance(u.rule, PairwiseRule)
    ),
    "Most of the flushes of subnormals come from the sources' models, not from a result.": (
        lambda u: isinstance(u.rule, PairwiseRule)
    ),
    "For products -2^-150 and -2^-175 with c = 0, the AMD paper reports -2^-149; this rule gives 0.": (
        lambda u: u.arch == "cdna3" and u.a_format is BF16
    ),
    "Only a handful of results from this chip are public.": lambda u: u.arch == "cdna4",
    "The 16-bit rule is CDNA3's; the public results do not pin its numbers on this chip.": (
        lambda u: u.arch == "cdna4" and u.a_format.bits == 16
    ),
    "Only the default settings of the MODE register are covered.": lambda u: u.arch.startswith("cdna"),
    "A NaN's payload is a convention.": lambda u: isinstance(u.rule, FmaRule),
    "No public result tests the FMA rule for fp64.": lambda u: u.a_format is FP64,
    "The exponent floor comes from the sources' models, not from a result.": (
        lambda u: _reaches_its_floor(u) and not (u.arch == "hopper" and u.d_format is FP32)
    ),
    "No result shows that a negative sum that underflows becomes +0.": (
        lambda u: _reaches_its_floor(u) or (isinstance(u.rule, LateAddRule) and u.a_format in (BF16, TF32))
    ),
    "No result pins the exponent that a subnormal operand is aligned by.": (
        lambda u: u.a_format in (BF16, TF32) and isinstance(u.rule, FusedRule | LateAddRule)
    ),
    "The step of 4 was read from compiled code, not measured.": (
        lambda u: u.instruction == "wmma" and u.a_format is TF32
    ),
    "The results are too short to rule out a longer step.": (
        lambda u: u.arch == "ada" and u.a_format in (FP16, BF16, TF32) and u.rule.step < u.shape.k
    ),
    "No result from Hopper has a NaN or an overflow.": lambda u: u.arch == "hopper" and _is_fused(u),
    "On Hopper, tf32 is measured only through wmma.": (
        lambda u: u.arch == "hopper" and u.a_format is TF32 and u.instruction != "wmma"
    ),
    "fp8 through wgmma is measured only with c = 0 and an fp32 result.": (
        lambda u: u.instruction == "wgmma" and _is_narrow(u)
    ),
    "The lowered sequence is measured only for K = 32.": (
        lambda u: isinstance(u.rule, LoweredRule) and u.shape.k == 16
    ),
    "The step comes from the sources' models, not from a result.": (
        lambda u: (
            u.instruction.startswith("tcgen05")
            and (u.a_format is TF32 or _is_narrow(u))
            and not isinstance(u.rule, GroupedRule)
        )
    ),
    "Scaled e2m1 is measured in bulk only on RTX Blackwell, and one source describes B200 differently.": (
        lambda u: u.arch == "blackwell" and isinstance(u.rule, GroupedRule)
    ),
    "No result shows when a group of products counts as zero.": lambda u: isinstance(u.rule, GroupedRule),
}


def open_questions(unit: "Unit") -> tuple[str, ...]:
    return tuple(question for question, concerns in QUESTIONS.items() if concerns(unit))
