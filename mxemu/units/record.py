"""A unit: one instruction of one architecture, with its formats and its rule."""

import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple

from mxemu.errors import InputError, unknown_name
from mxemu.files import PathLike, write_document
from mxemu.formats import E2M1, FP16, FP32, FP64, UE4M3, UE8M0, Format
from mxemu.units.evidence import Evidence, evidence_of
from mxemu.units.rules import FmaRule, FusedRule, GroupedRule, LoweredRule, Rule

FILE_VERSION = 1
MAX_DIMENSION = 4096


class Shape(NamedTuple):
    m: int
    n: int
    k: int


class Scaling(NamedTuple):
    """Block scales: one value of `format` per operand for every `block` consecutive k."""

    format: Format
    block: int

    def __str__(self) -> str:
        return f"{self.format} scales per {self.block}"


@dataclass(frozen=True, kw_only=True)
class Unit:
    """What one matrix instruction computes. The rule's fields can be read from the unit too."""

    arch: str
    instruction: str
    a_format: Format
    b_format: Format
    c_format: Format = FP32
    d_format: Format = FP32
    shape: Shape
    blocks: int = 1
    """How many independent products one instruction computes."""
    scaling: Scaling | None = None
    rule: Rule
    custom: bool = True
    """False only for the catalogue's own units, which alone carry evidence."""

    def __post_init__(self) -> None:
        self._check_shape()
        self._check_formats()
        self._check_rule()
        self._check_scaling()

    def __getattr__(self, name: str) -> Any:
        rule = self.__dict__.get("rule")
        if rule is not None and name in rule.__dataclass_fields__:
            return getattr(rule, name)
        raise AttributeError(f"a unit of the {getattr(rule, 'family', 'unset')} rule has no {name!r}")

    def __str__(self) -> str:
        scales = f", {self.scaling}" if self.scaling else ""
        return f"{'custom ' * self.custom}{self.arch} {self.instruction} ({self.formats_label}{scales})"

    @property
    def formats_label(self) -> str:
        inputs = self.a_format if self.a_format == self.b_format else f"{self.a_format} x {self.b_format}"
        addend = "" if self.c_format == self.d_format else f" + {self.c_format}"
        return f"{inputs}{addend} -> {self.d_format}"

    @property
    def evidence(self) -> Evidence:
        """The results behind this unit, and its open questions. A custom unit's is empty, and false."""
        return evidence_of(self)

    def replace(self, **changes: Any) -> "Unit":
        """A copy with other values in the rule's fields. It carries no evidence.

        A step that does not divide the instruction's K lengthens K to the next multiple.
        """
        parameters = self.rule.parameters()
        for name in changes.keys() - parameters.keys():
            raise unknown_name(f"field of the {self.rule.family} rule", name, parameters)
        return self.with_rule(dataclasses.replace(self.rule, **changes))

    def with_rule(self, rule: Rule) -> "Unit":
        """A copy that follows another rule, of any family. It carries no evidence."""
        shape = self.shape._replace(k=-(-self.shape.k // rule.step) * rule.step)
        return dataclasses.replace(self, rule=rule, shape=shape, custom=True)

    def to_dict(self) -> dict[str, Any]:
        """The body of a unit file. `mxemu.units.loading.unit_from_dict` is the inverse."""
        rule = {**self.rule.parameters(), "flush": list(self.rule.flush), "nan": hex(self.rule.nan)}
        return {
            "arch": self.arch,
            "instruction": self.instruction,
            "formats": {name: getattr(self, f"{name}_format").name for name in "abcd"},
            "shape": list(self.shape),
            "blocks": self.blocks,
            "scaling": self.scaling and {"format": self.scaling.format.name, "block": self.scaling.block},
            "custom": self.custom,
            "rule": {"family": self.rule.family, **rule},
        }

    def save(self, path: PathLike) -> None:
        """Write the unit as JSON, replacing `path` atomically."""
        write_document(path, "unit", FILE_VERSION, self.to_dict())

    def _check_shape(self) -> None:
        if not all(type(size) is int and 1 <= size <= MAX_DIMENSION for size in (*self.shape, self.blocks)):
            raise InputError(
                f"a unit's shape and blocks are integers from 1 to {MAX_DIMENSION}, "
                f"not {tuple(self.shape)} and {self.blocks!r}"
            )
        if self.shape.k % self.rule.step:
            raise InputError(f"a step of {self.rule.step} does not divide the shape's K = {self.shape.k}")

    def _check_formats(self) -> None:
        inputs = (self.a_format, self.b_format)
        accumulators = (self.c_format, self.d_format)
        if any(fmt in (UE8M0, UE4M3) for fmt in inputs):
            raise InputError("ue8m0 and ue4m3 are formats of scales, not of operands")
        if FP64 in (*inputs, *accumulators):
            if {*inputs, *accumulators} != {FP64}:
                raise InputError("fp64 goes only with fp64 operands and an fp64 accumulator")
        elif accumulators not in ((FP32, FP32), (FP16, FP16), (FP16, FP32)):
            raise InputError(f"the accumulator (c, d) is fp32, fp16 or (fp16, fp32), not {accumulators}")
        if not isinstance(self.rule, FmaRule) and any(fmt in (FP32, FP64) for fmt in inputs):
            raise InputError(f"fp32 and fp64 operands follow the fma rule, not the {self.rule.family} rule")

    def _check_rule(self) -> None:
        rule, result = self.rule, self.d_format
        if rule.nan >> result.bits or not result.is_nan(rule.nan):
            raise InputError(f"nan must be the word of a NaN in {result}, not {rule.nan:#x}")
        if isinstance(rule, FusedRule) and rule.result_bits > result.fraction_bits:
            raise InputError(
                f"result_bits is at most {result.fraction_bits} for an {result} result, "
                f"not {rule.result_bits}"
            )
        if isinstance(rule, LoweredRule) and max(self.a_format.bits, self.b_format.bits) > 8:
            raise InputError("the lowered rule takes operands of at most 8 bits")

    def _check_scaling(self) -> None:
        rule, scaling = self.rule, self.scaling
        if scaling and (scaling.format not in (UE8M0, UE4M3) or repr(scaling.block) not in ("16", "32")):
            raise InputError(f"scales are ue8m0 or ue4m3, per 16 or 32 k, not {scaling}")
        if isinstance(rule, GroupedRule):
            if not scaling or (self.a_format, self.b_format) != (E2M1, E2M1):
                raise InputError("the grouped rule takes scaled e2m1 operands")
            if rule.step % rule.groups or scaling.block % (rule.step // rule.groups):
                raise InputError(
                    f"a step of {rule.step} in {rule.groups} groups does not give equal groups "
                    f"that lie within one scale block of {scaling.block}"
                )
        elif scaling and (type(rule) is not FusedRule or scaling.format != UE8M0):
            raise InputError(f"the {rule.family} rule does not take {scaling}")
