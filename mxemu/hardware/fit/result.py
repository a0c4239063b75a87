"""What `refine` returns, as a record, as JSON and in words."""

import textwrap
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from mxemu.hardware.cases.dot_products import Cases, Signature
from mxemu.hardware.cases.vectors import FeatureRow, unit_features
from mxemu.hardware.protocol import describe
from mxemu.model.formats import Array, Format
from mxemu.model.rules.rule import FLUSH_SITES
from mxemu.model.units.unit import Unit

Status = Literal["fit", "no_model", "flaky"]
Ranges = Mapping[str, Collection[Any]]

_ORIGINS = {
    "hardware": "The answers are labelled as measured on hardware.",
    "model": "The answers are model output or unlabelled, and no evidence about hardware.",
    "unknown": "The answers came from a function, whose origin is unknown.",
}

# The short report fits one screen: its columns, its lines of the tree, and its open fields.
_WIDTH = 78
_MOST_LINES = 14
_MOST_OPEN = 6


class Turn(NamedTuple):
    """One round of the loop: answers were checked, and the search took in the telling ones."""

    source: str
    """probes, discovery, stress, separation, shrinking, suite or captures."""
    cases: int
    mismatches: int
    """How many of the cases the round's first model got wrong."""
    learned: int
    """How many joined the cases that models are fitted on."""
    families: tuple[str, ...]
    """The model's family afterwards, or nothing if it does not fit."""
    model: Unit
    """The model afterwards, or what came nearest."""


@dataclass(frozen=True, eq=False)
class Counterexample:
    """One dot product, in the formats' dtypes: a[k], b[k] and the scalar c."""

    a: Array
    b: Array
    c: Any
    answers: Array
    """What the device returned: one value, or several that differ if it is flaky."""
    expected: Any
    """What the nearest model returns; None for a flaky device."""
    scale_a: Array | None = None
    scale_b: Array | None = None

    @classmethod
    def of(
        cls, signature: Signature, case: Cases, answers: Sequence[int], expected: int | None = None
    ) -> Self:
        """From the words of one case."""
        a, b, _, c, d, scaling = signature
        scales = [_values(words, scaling.format) for words in case[3:]] if scaling else []
        model = None if expected is None else _values(expected, d)
        return cls(
            _values(case.a, a), _values(case.b, b), _values(case.c, c), _values(answers, d), model, *scales
        )

    def to_dict(self, signature: Signature) -> dict[str, Any]:
        scaling = signature.scaling
        scales = {
            name: _hex(getattr(self, name), scaling.format) for name in ("scale_a", "scale_b") if scaling
        }
        return {
            "a": _hex(self.a, signature.a_format),
            "b": _hex(self.b, signature.b_format),
            "c": _hex(self.c, signature.c_format)[0],
            **scales,
            "answers": _hex(self.answers, signature.d_format),
            "expected": None if self.expected is None else _hex(self.expected, signature.d_format)[0],
        }


@dataclass(frozen=True)
class AnyNan(Collection[int]):
    """Every NaN word of a format: the range of `nan` when no answer was a NaN."""

    format: Format

    def __contains__(self, word: object) -> bool:
        return isinstance(word, int) and not word >> self.format.bits and bool(self.format.is_nan(word))

    def __iter__(self) -> Iterator[int]:
        first = self.format.largest_magnitude + 2
        for sign in (0, self.format.sign_mask):
            yield from range(sign | first, sign + self.format.sign_mask)

    def __len__(self) -> int:
        return 2 * ((1 << self.format.fraction_bits) - 1)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Fit:
    """The outcome of `refine`. Its `str` is a short report, and docs/refining.md describes each field."""

    status: Status
    signature: Signature
    origin: str
    """Whose answers these were: "hardware", "model", or "unknown" for a callable."""
    unit: Unit | None = None
    nearest: Unit | None = None
    """Where no model fits, the one that the counterexamples refute."""
    cases: int
    mismatches: int
    rounds: tuple[Turn, ...]
    survivors: Mapping[str, Ranges] = field(default_factory=dict)
    """Under the family of `unit`, the values that fit for each field. A tree lists only its open fields."""
    counterexamples: tuple[Counterexample, ...] = ()

    def __repr__(self) -> str:
        return (
            f"<Fit: {self.status}, {describe(self.signature)}, {self.mismatches:,} of {self.cases:,} missed>"
        )

    def __str__(self) -> str:
        lines = [textwrap.fill(f"{self.status}: {self._verdict()}", _WIDTH, break_on_hyphens=False)]
        if model := self.unit or self.nearest:
            lines += ["", *_tree_lines(model), ""]
        return "\n".join([*lines, *_open_lines(self.undetermined), _ORIGINS[self.origin]])

    def _verdict(self) -> str:
        share, asked = f"{self.mismatches:,} of {self.cases:,} cases", describe(self.signature)
        if self.unit:
            kind = "captured results" if self.rounds[-1].source == "captures" else "fresh cases"
            family = self.unit.rule.family
            model = "this tree" if family == "tree" else f"this {family} rule"
            verdict = f"all {self.cases:,} {kind} of {asked} are consistent with {model}."
            if not self.unit.nan_payloads:
                verdict += (
                    " NaN payloads are not modelled: a NaN result may have another word than the device's."
                )
            return verdict
        if self.status == "flaky":
            return f"the same inputs got different answers, in {share} of {asked}."
        return f"nothing found gives the bits of {asked}. This tree came nearest, and misses {share}."

    @property
    def features(self) -> dict[str, FeatureRow]:
        """The feature table of `unit`, from its datapath; empty without one."""
        return unit_features(self.unit) if self.unit else {}

    @property
    def undetermined(self) -> dict[str, Collection[Any]]:
        """Each field of `unit` that could have another value, with all the values that fit."""
        ranges = self.survivors[self.unit.rule.family] if self.unit else {}
        return {name: values for name, values in ranges.items() if len(values) > 1}

    def to_dict(self) -> dict[str, Any]:
        """The report, ready for JSON."""
        return {
            "status": self.status,
            "origin": self.origin,
            "signature": signature_dict(self.signature),
            "unit": self.unit and self.unit.to_dict(),
            "nearest": self.nearest and self.nearest.to_dict(),
            "cases": self.cases,
            "mismatches": self.mismatches,
            "undetermined": _listed(self.undetermined),
            "survivors": {family: _listed(ranges) for family, ranges in self.survivors.items()},
            "counterexamples": [example.to_dict(self.signature) for example in self.counterexamples],
            "rounds": [
                {**turn._asdict(), "families": list(turn.families), "model": turn.model.to_dict()["rule"]}
                for turn in self.rounds
            ],
        }


def signature_dict(signature: Signature) -> dict[str, Any]:
    formats = {name: getattr(signature, f"{name}_format").name for name in "abcd"}
    if signature.scaling is None:
        return {**formats, "k": signature.k}
    scaling = {"format": signature.scaling.format.name, "block": signature.scaling.block}
    return {**formats, "k": signature.k, "scaling": scaling}


def range_text(name: str, values: Collection[Any]) -> str:
    if name == "nan":
        return ", ".join(map(hex, values)) if isinstance(values, tuple) else "any NaN"
    if name == "flush":
        either = [site for site in FLUSH_SITES if len({site in sites for sites in values}) > 1]
        return f"with or without {', '.join(either)}"
    numbers = sorted(value for value in values if type(value) is int)
    # Along a run of consecutive numbers, each exceeds its position by the same amount.
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda x: x[1] - x[0])]
    spans = [f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return ", ".join([*spans, *(str(value) for value in values if type(value) is not int)])


def _tree_lines(unit: Unit) -> Iterator[str]:
    """A unit's datapath, without the middle of a long one."""
    lines = str(unit.datapath).splitlines()
    if (hidden := len(lines) - _MOST_LINES) > 1:
        # The first sums stand for the rest of many; a few sums are all shown, and the list of NaNs is cut.
        start = 4 if len(unit.datapath.sums) >= hidden + 6 else _MOST_LINES - 1
        lines[start : start + hidden] = [f"... {hidden} more lines; print the unit's datapath for all"]
    return (f"  {line}" for line in lines)


def _open_lines(undetermined: Mapping[str, Collection[Any]]) -> Iterator[str]:
    if undetermined:
        yield "The answers leave open:"
    for name in list(undetermined)[:_MOST_OPEN]:
        yield "  " + textwrap.shorten(f"{name}: {range_text(name, undetermined[name])}", _WIDTH - 2)
    if (more := len(undetermined) - _MOST_OPEN) > 0:
        yield f"  and {more} more"


def _listed(ranges: Ranges) -> dict[str, Any]:
    def as_json(name: str, values: Collection[Any]) -> Any:
        if isinstance(values, range):
            return {"min": values[0], "max": values[-1]}
        if name.endswith("nan"):
            return "any" if isinstance(values, AnyNan) else [hex(word) for word in values]
        if name == "flush":
            return [list(sites) for sites in values]
        return [value.name if isinstance(value, Format) else value for value in values]

    return {name: as_json(name, values) for name, values in ranges.items()}


def _values(words: Any, fmt: Format) -> Any:
    return np.array(words, fmt.word_dtype).view(fmt.dtype)[()]


def _hex(values: Any, fmt: Format) -> list[str]:
    return [fmt.hex(word) for word in np.ravel(values).view(fmt.word_dtype)]
