"""What no public GPU result settles, each with the vectors that would, or the reason that none can."""

from typing import Any, NamedTuple

import mxemu
from mxemu.hardware.cases.dot_products import Signature, emulate
from mxemu.hardware.cases.vectors import TargetedVector, as_cases, targeted
from mxemu.model.rules.named import ExactRule, FusedRule, PairwiseRule
from mxemu.model.rules.rule import Rule
from mxemu.model.units.unit import Unit
from tools.oracle import Oracle, Term, regular
from tools.worked_rules import answer


class Worked(NamedTuple):
    """Arithmetic that no unit can have, so that the oracle must work it out."""

    rule: Rule | None = None
    """None means the unit's own."""
    oracle: type[Oracle] = Oracle


class Question(NamedTuple):
    text: str
    unit: Unit
    vector: str
    rival: dict[str, Any] | Rule | Worked
    """What would answer differently: other fields, another rule, or a chip that no unit describes."""

    def find(self) -> TargetedVector:
        return next(vector for vector in targeted(Signature.of(self.unit)) if vector.name == self.vector)

    def prediction(self) -> int:
        return self._answer(self.unit)

    def rival_answer(self) -> int:
        if isinstance(self.rival, Worked):
            return answer(self.unit, self.rival.rule or self.unit.rule, self.find(), self.rival.oracle)
        if isinstance(self.rival, Rule):
            return self._answer(self.unit.with_rule(self.rival))
        return self._answer(self.unit.replace(**self.rival))

    def _answer(self, unit: Unit) -> int:
        return int(emulate(unit, as_cases([self.find()]), path="general")[0])


class _Descending(Oracle):
    def dot(self, a, b, *others):
        return super().dot(a[::-1], b[::-1], *others)


class _ZerosCount(Oracle):
    """A zero product has its scales' exponent too."""

    def product(self, x, y):
        return super().product(x, y)._replace(exponent=x.exponent + y.exponent)


class _CancelledIsZero(Oracle):
    def group_sum(self, products):
        group = super().group_sum(products)
        return group if regular(group.value) else Term(0.0, None)


def _unit(arch: str, fmt: str, instruction: str | None = None, **options: str) -> Unit:
    return mxemu.unit(arch, fmt, instruction=instruction, **options)


def _floor(unit: Unit, mode: str) -> list[Question]:
    """The last depth that the floor lets through, and the first that it stops."""
    floor, depth = unit.exponent_floor, unit.align_bits - unit.exponent_floor
    return [
        Question(
            f"The floor is at most {floor}",
            unit,
            f"underflow-depth/{mode}-{depth}",
            {"exponent_floor": floor + 1},
        ),
        Question(
            f"The floor is at least {floor}",
            unit,
            f"underflow-depth/{mode}-{depth + 1}",
            {"exponent_floor": floor - 1},
        ),
    ]


def _without(site: str) -> dict[str, Any]:
    return {"flush": [other for other in ("a", "b", "c", "products", "sums") if other != site]}


_OTHER_NAN = {"nan": 0x7FC00000}
_CDNA1, _CDNA2, _CDNA4 = (_unit(arch, "bf16") for arch in ("cdna1", "cdna2", "cdna4"))
_CDNA4_FP8, _FP64 = _unit("cdna4", "e4m3"), _unit("cdna3", "fp64")
_RDNA3 = _unit("rdna3", "bf16")
_B200_FP4 = _unit("blackwell", "e2m1", scale="ue8m0")
_HOPPER, _HOPPER_TF32, _HOPPER_FP8 = (_unit("hopper", fmt) for fmt in ("bf16", "tf32", "e4m3"))
_HOPPER_FP8_HALF = _unit("hopper", "e4m3", acc="fp16")
_LOWERED = _unit("hopper", "e4m3", "mma.sync.m16n8k16")
_FP64_IN_FOURS = Worked(ExactRule(step=4, nan=_FP64.nan))
_FP64_UNFUSED = Worked(PairwiseRule(step=1, nan=_FP64.nan))
_UNGROUPED = FusedRule(step=64, align_bits=35, exponent_floor=-139, nan=0x7FFFFFFF)

_QUESTIONS = {
    "CDNA1 and CDNA2": [
        ("NaN payload", _CDNA1, "nan/+c", _OTHER_NAN),
        ("NaN payload", _CDNA2, "nan/+c", _OTHER_NAN),
        (
            "Sign of a sum of negative zeros",
            _CDNA1,
            "zero-sum/all",
            PairwiseRule(step=2, flush=(), nan=0xFFC00000),
        ),
        ("Sign of a sum that underflows", _CDNA1, "zero-underflow/last", {"signed_zeros": False}),
        ("Sign of a sum of negative zeros", _CDNA2, "zero-sum/all", {"flush": ()}),
        ("Sign of a cancelled sum", _CDNA2, "zero-cancellation/last", {"rounding": "rd"}),
        ("Sign of a flushed result", _CDNA2, "zero-flush/last", {"signed_zeros": False}),
        ("Flush of a", _CDNA2, "subnormal-a/half", _without("a")),
        ("Flush of b", _CDNA2, "subnormal-b/half", _without("b")),
        ("Flush of c", _CDNA2, "subnormal-c/joined", _without("c")),
        ("Flush of products", _CDNA2, "subnormal-product/joined", _without("products")),
        ("Flush of partial sums", _CDNA2, "subnormal-partial-sum/pair", _without("sums")),
        ("Flush of results", _CDNA2, "subnormal-result/difference", _without("sums")),
    ],
    "CDNA3 and CDNA4": [
        (
            "-2^-150 - 2^-175: the AMD paper reports -2^-149",
            _unit("cdna3", "bf16"),
            "underflow-sticky/pair",
            {"align_rounding": "rd"},
        ),
        ("16-bit: a step ends at 8", _CDNA4, "step/8b", {"step": 16}),
        ("16-bit: products keep 24 bits", _CDNA4, "product-bits/24", {"align_bits": 23}),
        ("16-bit: c is rounded down", _CDNA4, "c-rounding/-24", {"merge_rounding": "rz"}),
        ("16-bit: products are summed before c joins", _CDNA4, "sum-bits/rne-31", {"sum_bits": 24}),
        ("8-bit: a step ends at 16", _CDNA4_FP8, "step/16b", {"step": 32}),
        ("8-bit: products keep only 13 bits", _CDNA4_FP8, "product-bits/14", {"align_bits": 24}),
        ("8-bit: the second group starts at 8", _CDNA4_FP8, "groups/8", {"group_run": 1}),
        ("8-bit: a small c is dropped", _CDNA4_FP8, "c-cutoff/26", {"c_cutoff": None}),
    ],
    "CDNA4's f8f6f4, where neither input has 8 bits": [
        ("Products keep only 13 bits", _unit("cdna4", "e3m2"), "product-bits/14", {"align_bits": 24}),
        ("A small c is dropped", _unit("cdna4", "e3m2"), "c-cutoff/26", {"c_cutoff": None}),
        ("e2m1: a step goes beyond 16", _unit("cdna4", "e2m1"), "step/16b", {"step": 16, "groups": 2}),
    ],
    "RDNA": [
        (
            "A zero fp16 c has the exponent -14",
            _unit("rdna3", "fp16", acc="fp16"),
            "underflow-depth/rne-41",
            {"exponent_floor": -1024},
        ),
        (
            "A zero c has the exponent -126",
            _unit("rdna4", "bf16"),
            "underflow-depth/rne-153",
            {"exponent_floor": -1024},
        ),
        ("Flush of a", _RDNA3, "subnormal-a/half", {"flush": ("b", "c", "sums")}),
        ("Flush of b", _RDNA3, "subnormal-b/half", {"flush": ("a", "c", "sums")}),
        ("Flush of c", _RDNA3, "subnormal-c/joined", {"flush": ("a", "b", "sums")}),
        ("Flush of the result", _RDNA3, "subnormal-result/difference", {"flush": ("a", "b", "c")}),
    ],
    "m8n8k4 from Ampere on": [
        (
            "A sum of negative zeros is -0",
            _unit("ampere", "fp16", "mma.sync.m8n8k4", acc="fp16"),
            "zero-sum/all",
            {"signed_zeros": False},
        ),
    ],
    "The FMA rule, and AMD's MODE register": [
        ("fp32 NaN payload", _unit("cdna3", "fp32"), "nan/+c", _OTHER_NAN),
        ("fp64 NaN payload", _FP64, "nan/+c", {"nan": 0x7FF8000000000000}),
        ("fp64: one rounding per k", _FP64, "step/1c", _FP64_IN_FOURS),
        ("fp64: the product is not rounded", _FP64, "exact-products/last-bit", _FP64_UNFUSED),
        ("fp64: k ascends", _FP64, "step-order/last", Worked(oracle=_Descending)),
        ("fp64: ties go to even", _FP64, "rounding/+tie-odd", {"rounding": "rz"}),
        ("fp64: subnormals are kept", _FP64, "subnormal-result/difference", {"flush": "sums"}),
        ("fp64 on NVIDIA: one rounding per k", _unit("ampere", "fp64"), "step/1c", _FP64_IN_FOURS),
        ("fp64 on NVIDIA: NaN payload", _unit("ampere", "fp64"), "nan/+c", {"nan": 0x7FF8000000000000}),
        ("Run under each MODE: rounding", _unit("cdna3", "fp32"), "rounding/+tie-even", {"rounding": "ru"}),
        ("Run under each MODE: subnormals", _unit("cdna3", "fp32"), "subnormal-a/half", {"flush": "a"}),
    ],
    "Scaled e2m1 on B200": [
        ("The accumulator keeps 35 bits", _B200_FP4, "c-bits/35", {"align_bits": 25}),
        ("16 products are summed exactly", _B200_FP4, "group-size/15", {"groups": 8}),
        ("No more than 16 are", _B200_FP4, "group-size/16", {"groups": 2}),
        ("The scales alone give a group's exponent", _B200_FP4, "group-exponent/32", _UNGROUPED),
        (
            "A group of zero products has no exponent",
            _B200_FP4,
            "zero-group/products",
            Worked(oracle=_ZerosCount),
        ),
        (
            "Nor has one with a zero scale",
            _unit("blackwell", "e2m1", scale="ue4m3"),
            "zero-group/scale",
            Worked(oracle=_ZerosCount),
        ),
        ("A group that cancels keeps its exponent", _B200_FP4, "c-bits/36", Worked(oracle=_CancelledIsZero)),
    ],
    "Exponent floors and underflow": [
        *_floor(_unit("ampere", "bf16"), "rz"),
        *_floor(_unit("ampere", "tf32"), "rz"),
        *_floor(_unit("blackwell", "bf16"), "rz"),
        *_floor(_unit("rtx-blackwell", "bf16"), "rz"),
        *_floor(_unit("blackwell", "e4m3", scale="ue8m0"), "rz"),
        *_floor(_B200_FP4, "rz"),
        *(
            row
            for arch in ("volta", "ampere", "hopper")
            for row in _floor(_unit(arch, "fp16", acc="fp16"), "rne")
        ),
        *(
            ("A negative sum underflows to +0", unit, "zero-underflow/last", {"signed_zeros": True})
            for unit in (_HOPPER, _unit("hopper", "fp16", acc="fp16"), _unit("cdna3", "bf16"))
        ),
        (
            "A subnormal bf16 has the exponent -126",
            _HOPPER,
            "subnormal-exponent/24",
            {"normalise_products": True},
        ),
        (
            "A subnormal bf16 has the exponent -126",
            _unit("cdna3", "bf16"),
            "subnormal-exponent/24",
            {"normalise_products": True},
        ),
        ("So has a subnormal tf32", _HOPPER_TF32, "subnormal-exponent/20", {"normalise_products": True}),
    ],
    "Step lengths": [
        ("tf32 through wmma: 4", _unit("hopper", "tf32", "wmma"), "step/4b", {"step": 8}),
        ("Ada, 16-bit: at most 8", _unit("ada", "bf16"), "step/8b", {"step": 16}),
        ("Ada, tf32: at most 4", _unit("ada", "tf32"), "step/4b", {"step": 8}),
        ("tcgen05.mma, tf32: 8", _unit("blackwell", "tf32"), "step/7b", {"step": 4}),
        *(
            (f"tcgen05.mma, {bits}-bit: 32", _unit("blackwell", fmt), "step/31b", {"step": 16})
            for bits, fmt in ((8, "e4m3"), (6, "e3m2"), (4, "e2m1"))
        ),
    ],
    "Hopper": [
        ("NaN bits", _HOPPER, "nan/+c", _OTHER_NAN),
        ("Overflow gives Inf", _HOPPER, "overflow/+", {"overflow": "saturate"}),
        ("tf32 outside wmma: a step of 8", _HOPPER_TF32, "step/7b", {"step": 4}),
        ("tf32 outside wmma: 25 bits", _HOPPER_TF32, "c-bits/25", {"align_bits": 24}),
        ("wgmma fp8: c keeps only 13 bits", _HOPPER_FP8, "c-bits/14", {"align_bits": 25}),
        ("wgmma fp8, fp16 result: only 13 bits", _HOPPER_FP8_HALF, "product-bits/14", {"align_bits": 25}),
        (
            "wgmma fp8, fp16 result: ties go to even",
            _HOPPER_FP8_HALF,
            "rounding/+tie-odd",
            {"rounding": "rz"},
        ),
        ("Lowered fp8, K = 16: k = 2 is in the second pass", _LOWERED, "groups/pass-2", {"group_run": 8}),
        ("Lowered fp8, K = 16: k = 4 is in the first", _LOWERED, "groups/pass-4", {"groups": 4}),
        (
            "Lowered fp8, K = 16: c is added last",
            _LOWERED,
            "c-bits/49",
            FusedRule(step=16, align_bits=25, exponent_floor=-133, nan=0x7FFFFFFF),
        ),
    ],
}
QUESTIONS = {topic: [Question(*row) for row in rows] for topic, rows in _QUESTIONS.items()}

PROOFS = {
    "The fp32 floors of Volta, Turing, and every other unscaled row with fp16 or narrower inputs": (
        "a product's exponent is at least -28 and a nonzero c's at least -126, so E never reaches the floor."
    ),
    "The floor of e2m1 with ue4m3 scales": "a group's exponent is at least -12.",
    "The fp16 floors of 8-, 6- and 4-bit inputs": (
        "every term is a multiple of 2^-32, which 13 bits below a floor of -19 or less still hold."
    ),
    "The sign of an underflowing sum of fp16 or narrower products in fp32": (
        "once aligned, such a sum is zero or at least the smallest result, so it never underflows."
    ),
    "The sign of the zero that CDNA2 makes of a subnormal a or b": (
        "it only signs a zero product; added to a nonzero c, or to a zero one read as +0, that sign is lost."
    ),
    "Whether CDNA2 flushes before or after rounding": (
        "a product or sum just below 2^-126 is a multiple of 2^-149, so rounding leaves it there."
    ),
    "The CDNA2 GEMM of the FTTN paper, reported to differ from the rule": (
        "its inputs are not public, and a library's schedule is no part of one instruction, so no vector can "
        "repeat it; the order, step and subnormal vectors settle the rule that it is said to contradict."
    ),
}


def _row(question: Question) -> str:
    model, rival = map(question.unit.d_format.hex, (question.prediction(), question.rival_answer()))
    return f"| {question.text} | {question.unit} | `{question.vector}` | `{model}` | `{rival}` |"


def page() -> str:
    lines = [
        "# Open questions",
        "",
        "No public GPU result settles these. Each row names a vector that `mxemu probe` generates",
        "for the unit, and our model's answer: a prediction, not a measurement. Another answer from a chip",
        "refutes the clause; the last column gives the answer of one unit for which it is false.",
        "The other files of this folder explain each vector.",
    ]
    for topic, questions in QUESTIONS.items():
        lines += [
            "",
            f"## {topic}",
            "",
            "| Clause | Unit | Vector | Model | A rival |",
            "|---|---|---|---|---|",
        ]
        lines += map(_row, questions)
    lines += ["", "## Where no vector exists", ""]
    lines += [f"- {clause}: {proof}" for clause, proof in PROOFS.items()]
    return "\n".join(lines) + "\n"
