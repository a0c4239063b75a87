"""What stands behind each unit. tools/derive_evidence.py counts it from the data into evidence.json."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import TYPE_CHECKING, Self

from mxemu.units.evidence_questions import open_questions

if TYPE_CHECKING:
    from mxemu.units.record import Unit

KINDS = {
    "raw": "bits captured from a GPU",
    "stated": "values that their source attributes to a GPU",
    "paper": "vectors rebuilt from a paper's description",
    "inferred": "no result for this very unit",
}


@dataclass(frozen=True, kw_only=True)
class Counts:
    """Public results that the model reproduces, by kind, and where they come from."""

    raw: int = 0
    stated: int = 0
    paper: int = 0
    devices: tuple[str, ...] = ()
    sources: tuple[str, ...] = ()

    @classmethod
    def summed(cls, parts: Iterable["Counts"]) -> Self:
        parts = list(parts)
        return cls(
            raw=sum(part.raw for part in parts),
            stated=sum(part.stated for part in parts),
            paper=sum(part.paper for part in parts),
            devices=tuple(sorted({device for part in parts for device in part.devices})),
            sources=tuple(sorted({source for part in parts for source in part.sources})),
        )

    @property
    def total(self) -> int:
        return self.raw + self.stated + self.paper

    @property
    def best_kind(self) -> str:
        return "raw" if self.raw else "stated" if self.stated else "paper" if self.paper else "inferred"

    def __bool__(self) -> bool:
        return self.total > 0

    def __str__(self) -> str:
        counts = {"raw": self.raw, "stated": self.stated, "paper": self.paper}
        return ", ".join(f"{count:,} {kind}" for kind, count in counts.items() if count) or "none"


@dataclass(frozen=True, kw_only=True)
class Evidence(Counts):
    """The counts are for this architecture, instruction and formats alone."""

    kind: str | None = None
    """The best of KINDS that the unit has. None for a custom unit."""
    other_instructions: Counts = Counts()
    """Results for the same architecture, rule and formats through another instruction."""
    other_formats: Counts = Counts()
    """Results for the same architecture and rule with other formats or scales."""
    open_questions: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return self.kind is not None

    def __str__(self) -> str:
        if not self:
            return "none: a custom unit"
        own = f"{super().__str__()} ({', '.join(self.devices)})" if self.total else KINDS["inferred"]
        lines = [f"{self.kind}: {own}"]
        if self.other_instructions:
            lines.append(f"same rule, other instructions: {self.other_instructions}")
        if self.other_formats:
            lines.append(f"same rule, other formats: {self.other_formats}")
        return "\n".join([*lines, *(f"open: {question}" for question in self.open_questions)])


@cache
def _counts() -> dict[str, Counts]:
    stored = json.loads(files("mxemu.units").joinpath("evidence.json").read_bytes())
    return {
        name: Counts(**entry | {"devices": tuple(entry["devices"]), "sources": tuple(entry["sources"])})
        for name, entry in stored.items()
    }


def counts_of(units: Iterable["Unit"]) -> Counts:
    return Counts.summed(_counts().get(str(unit), Counts()) for unit in units)


def evidence_of(unit: "Unit") -> Evidence:
    # The catalogue is made of units, so it cannot be imported before they are defined.
    from mxemu.units.architectures import ARCHITECTURES

    catalogue = ARCHITECTURES[unit.arch].units if unit.arch in ARCHITECTURES else ()
    if unit not in catalogue:
        return Evidence()
    own = counts_of([unit])
    same_rule = [other for other in catalogue if other.rule == unit.rule and other != unit]
    formats = unit.formats_label, unit.scaling
    return Evidence(
        **vars(own),
        kind=own.best_kind,
        other_instructions=counts_of(u for u in same_rule if (u.formats_label, u.scaling) == formats),
        other_formats=counts_of(u for u in same_rule if (u.formats_label, u.scaling) != formats),
        open_questions=open_questions(unit),
    )
