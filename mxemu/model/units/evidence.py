"""What stands behind each unit. tools/derive_evidence.py counts it from the data into evidence.json."""

import json
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import NamedTuple, Self

from mxemu.model.units.evidence_questions import GUESS, Catalogued, open_questions

KINDS = {
    "raw": "bits captured from a chip",
    "stated": "values that their source attributes to a GPU",
    "paper": "vectors rebuilt from a paper's description",
    "inferred": "no result for this very unit",
    "defined": "a definition, and no chip",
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
        for kind, count in (("raw", self.raw), ("stated", self.stated), ("paper", self.paper)):
            if count:
                return kind
        return "inferred"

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

    @property
    def is_guess(self) -> bool:
        """Whether nothing but the likeness to another instruction speaks for the unit's rule."""
        return any(question.startswith(GUESS) for question in self.open_questions)

    def __bool__(self) -> bool:
        return self.kind is not None

    def __str__(self) -> str:
        if self.kind is None:
            return "none: a custom unit"
        own = f"{super().__str__()} ({', '.join(self.devices)})" if self.total else KINDS[self.kind]
        lines = [f"{self.kind}: {own}"]
        if self.other_instructions:
            lines.append(f"same rule, other instructions: {self.other_instructions}")
        if self.other_formats:
            lines.append(f"same rule, other formats: {self.other_formats}")
        return "\n".join([*lines, *(f"open: {question}" for question in self.open_questions)])


class _Measured(NamedTuple):
    arch: str
    formats: str
    rule: str
    counts: Counts


def likeness(unit: Catalogued) -> dict[str, str]:
    """What evidence.json keeps of a unit, so that its relatives are found without the vendors' tables."""
    rule = repr((unit.rule.family, sorted(unit.rule.parameters().items())))
    formats = unit.formats_label + (f", {unit.scaling}" if unit.scaling else "")
    return {"arch": unit.arch, "formats": formats, "rule": f"{zlib.crc32(rule.encode()):08x}"}


@cache
def _measured() -> dict[str, _Measured]:
    stored = json.loads(files("mxemu.model.units").joinpath("evidence.json").read_bytes())
    return {
        name: _Measured(
            entry.pop("arch"),
            entry.pop("formats"),
            entry.pop("rule"),
            Counts(**entry | {"devices": tuple(entry["devices"]), "sources": tuple(entry["sources"])}),
        )
        for name, entry in stored.items()
    }


def counts_of(units: Iterable[Catalogued]) -> Counts:
    return Counts.summed(_measured()[name].counts for name in map(str, units) if name in _measured())


def evidence_of(unit: Catalogued) -> Evidence:
    arch, formats, rule = likeness(unit).values()
    own = _measured().get(str(unit))
    if unit.custom or (own and own.rule != rule):
        return Evidence()
    if arch == "ieee":
        return Evidence(kind="defined")
    counts = own.counts if own else Counts()
    same_rule = [x for x in _measured().values() if (x.arch, x.rule) == (arch, rule) and x is not own]
    return Evidence(
        **vars(counts),
        kind=counts.best_kind,
        other_instructions=Counts.summed(x.counts for x in same_rule if x.formats == formats),
        other_formats=Counts.summed(x.counts for x in same_rule if x.formats != formats),
        open_questions=open_questions(unit),
    )
