"""A unit: one instruction of one architecture, with its formats and its rule."""

import dataclasses
import math
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from mxemu.errors import InputError, unknown_name
from mxemu.io.files import PathLike, write_document
from mxemu.model.formats import BF16, FP16, FP32, FP64, INT32, UE4M3, UE8M0, Format
from mxemu.model.rules.datapath import FLOAT_ACCUMULATORS, Datapath
from mxemu.model.rules.limits import Formats, check
from mxemu.model.rules.parsing import parse_datapath
from mxemu.model.rules.rule import Rule, TreeRule
from mxemu.model.units.evidence import Evidence, evidence_of

FILE_VERSION = 3
MAX_DIMENSION = 4096
NOT_MODELLED = "not modelled"
"""What a unit file's entry "nan_payloads" says, if it has one."""

_ACCUMULATORS = (*((fmt, fmt) for fmt in (*FLOAT_ACCUMULATORS, INT32)), (FP16, FP32), (BF16, FP32))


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


class Sparsity(NamedTuple):
    """Of every `of` aligned runs of `run` consecutive k, a stores `keeps`."""

    keeps: int = 2
    of: int = 4
    run: int = 1

    def __str__(self) -> str:
        pattern = f"{self.keeps * self.run}:{self.of * self.run} sparse"
        return f"{pattern} in pairs" if self.run == 2 else pattern


_SPARSITIES = (Sparsity(2, 4), Sparsity(1, 2), Sparsity(2, 4, run=2))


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
    sparsity: Sparsity | None = None
    """If set, the shape's K and the scales' block count all k, while the rule counts stored products."""
    rule: Rule
    nan_payloads: bool = True
    """False if NaN payloads are not modelled: a result is NaN where the device's is, with any word."""
    custom: bool = True
    """False only for the catalogue's own units, which alone carry evidence."""

    def __post_init__(self) -> None:
        self._check_shape()
        self._check_formats()
        _checked_datapath(self.rule, self.formats)

    def __getattr__(self, name: str) -> Any:
        rule = self.__dict__.get("rule")
        if rule is not None and name in rule.__dataclass_fields__:
            return getattr(rule, name)
        raise AttributeError(f"a unit of the {getattr(rule, 'family', 'unset')} rule has no {name!r}")

    def __str__(self) -> str:
        scales = f", {self.scaling}" if self.scaling else ""
        name = f"{self.arch} {self.instruction} ({self.formats_label}{scales})"
        return f"custom {name}" if self.custom else name

    @property
    def formats_label(self) -> str:
        inputs = self.a_format if self.a_format == self.b_format else f"{self.a_format} x {self.b_format}"
        addend = "" if self.c_format == self.d_format else f" + {self.c_format}"
        return f"{inputs}{addend} -> {self.d_format}"

    @property
    def formats(self) -> Formats:
        return Formats(self.a_format, self.b_format, self.d_format, self.scaling and self.scaling.format)

    @property
    def step(self) -> int:
        """L: how many products make one step."""
        return self.rule.step

    @cached_property
    def datapath(self) -> Datapath:
        """The tree of one step. Its `str` is a text that `with_datapath` reads."""
        return _checked_datapath(self.rule, self.formats)

    @property
    def evidence(self) -> Evidence:
        """The results behind this unit, and its open questions. A custom unit's is empty, and false."""
        return evidence_of(self)

    def products_in(self, k: int) -> int:
        """How many products so many k give: half as many in a sparse unit."""
        return k // 2 if self.sparsity else k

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
        span = math.lcm(2 * rule.step, 8) if self.sparsity else rule.step
        shape = self.shape._replace(k=-(-self.shape.k // span) * span)
        return dataclasses.replace(self, rule=rule, shape=shape, custom=True)

    def with_datapath(self, datapath: Datapath | str) -> "Unit":
        """A copy whose step is another tree, given as a `Datapath` or its text. It carries no evidence.

        A tree that names no NaN word keeps this unit's. Raises InputError if the text is malformed, or if
        the tree does not suit the unit's formats or is too wide to compute exactly.
        """
        tree = datapath if isinstance(datapath, Datapath) else parse_datapath(datapath)
        return self.with_rule(TreeRule(tree=dataclasses.replace(tree, nan=tree.nan or self.datapath.nan)))

    def to_dict(self) -> dict[str, Any]:
        """The body of a unit file. `mxemu.model.units.loading.unit_from_dict` is the inverse."""
        rule = {name: _stored(name, value) for name, value in self.rule.parameters().items()}
        return {
            "arch": self.arch,
            "instruction": self.instruction,
            "formats": {name: getattr(self, f"{name}_format").name for name in "abcd"},
            "shape": list(self.shape),
            "blocks": self.blocks,
            "scaling": self.scaling and {"format": self.scaling.format.name, "block": self.scaling.block},
            **({"sparsity": list(self.sparsity)} if self.sparsity else {}),
            **({} if self.nan_payloads else {"nan_payloads": NOT_MODELLED}),
            "custom": self.custom,
            "rule": {"family": self.rule.family, **rule},
        }

    def save(self, path: PathLike) -> None:
        """Write the unit as JSON, replacing `path` atomically."""
        # Version 3 only adds "nan_payloads", so other units stay readable by older releases.
        version = 2 if self.nan_payloads else 3
        write_document(path, "unit", version, self.to_dict())

    def _check_shape(self) -> None:
        if not all(type(size) is int and 1 <= size <= MAX_DIMENSION for size in (*self.shape, self.blocks)):
            raise InputError(
                f"a unit's shape and blocks are integers from 1 to {MAX_DIMENSION}, "
                f"not {tuple(self.shape)} and {self.blocks!r}"
            )
        if self.sparsity and (self.sparsity not in _SPARSITIES or self.shape.k % 8):
            known = ", ".join(str(list(sparsity)) for sparsity in _SPARSITIES)
            raise InputError(f"a sparse unit's K is a multiple of 8, and its sparsity one of {known}")
        if self.products_in(self.shape.k) % self.step:
            raise InputError(f"a step of {self.step} does not divide the shape's K = {self.shape.k}")

    def _check_formats(self) -> None:
        inputs, accumulators = (self.a_format, self.b_format), (self.c_format, self.d_format)
        if any(fmt in (UE8M0, UE4M3, INT32) for fmt in inputs):
            raise InputError("ue8m0, ue4m3 and int32 are formats of scales and sums, not of operands")
        if accumulators not in _ACCUMULATORS:
            raise InputError(
                "the accumulator (c, d) is fp64, fp32, fp16, bf16 or int32 for both, "
                f"or fp16 or bf16 with an fp32 d; not {accumulators}"
            )
        if len({fmt.is_integer for fmt in (*inputs, *accumulators)}) > 1:
            raise InputError("integer operands go with an int32 accumulator, and only they do")
        if not (scaling := self.scaling):
            return
        if scaling.format not in (UE8M0, UE4M3) or repr(scaling.block) not in ("16", "32", "64"):
            raise InputError(f"scales are ue8m0 or ue4m3, per 16, 32 or 64 k, not {scaling}")
        if FP64 in inputs or self.d_format is INT32:
            raise InputError(f"{self.formats_label} takes no block scales")


def role_of(unit: Unit) -> Hashable:
    """Equal for units that take the same operands and give the same format, whatever their arithmetic."""
    return unit.a_format, unit.b_format, unit.c_format, unit.d_format, unit.scaling, unit.sparsity


def saturates(unit: Unit) -> bool:
    """Whether an integer unit clamps its sums, where others wrap."""
    last = unit.datapath.root.round
    return unit.d_format.is_integer and last is not None and last.over == "saturate"


@lru_cache(maxsize=4096)
def _checked_datapath(rule: Rule, formats: Formats) -> Datapath:
    rule.check_formats(formats)
    datapath = rule.datapath(formats.d)
    check(datapath, formats)
    return datapath


def _stored(name: str, value: Any) -> Any:
    """A rule's field as JSON."""
    if isinstance(value, Datapath):
        return str(value).splitlines()
    if isinstance(value, tuple):
        return list(value)
    return hex(value) if name.endswith("nan") else value
