"""A plan: the order in which a library's GEMM takes k through a unit, and how it adds up the parts."""

import dataclasses
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from mxemu.errors import InputError, InputTypeError, blaming, checked_count, unknown_name
from mxemu.files import PathLike, read_document, write_document
from mxemu.formats import BF16, FORMATS, FP16, FP32, FP64, format_named
from mxemu.units.plan.blocks import (
    MAX_LENGTH,
    Place,
    Stagger,
    StreamK,
    brief,
    check_choice,
    checked_counts,
    store,
)
from mxemu.units.plan.dealing import Share, Tiling, merge_slots, merged
from mxemu.units.plan.instructions import lane_runs, sibling
from mxemu.units.plan.presets import PRESETS, Preset
from mxemu.units.plan.schedule import Chain, Lanes, Schedule, chains_in, sum_of
from mxemu.units.record import Unit

FILE_VERSION = 2
MAX_SPLITS = 4096

ROUNDINGS = ("rz", "rna", "rne")
_CHOICES = {
    "assign": ("contiguous", "interleaved", "balanced"),
    "merge": ("serial", "pairwise", "butterfly"),
    "remainder": ("last", "first", "padded"),
    "input_rounding": ROUNDINGS,
    "out_rounding": ROUNDINGS,
    "after_cast": ("bias", "c"),
}
# Version 1 of the file has the first ten fields, and the first two choices of three of them.
_FIRST_FIELDS, _LATER_CHOICES = 10, ("balanced", "butterfly", "padded")

_Record = TypeVar("_Record", Stagger, StreamK)


class Run(NamedTuple):
    """The k from `start` up to `stop`, then `padding` zeros."""

    start: int
    stop: int
    padding: int = 0


class Variant(NamedTuple):
    """All that a schedule takes from an output's place."""

    stagger: int = 0
    pieces: tuple[range, ...] = ()
    """The tiles of each workgroup, if stream-K cuts this output."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Plan:
    """A GEMM's schedule. The default is one chain over ascending k. Lengths are counted in k."""

    splits: int = 1
    """How many chains share k, each from +0."""
    tile: int = 64
    """k is cut into tiles of this length, which are dealt to the splits."""
    assign: str = "contiguous"
    """A split owns ceil(tiles / splits) tiles in a row; or "interleaved", those with t % splits == s; or
    "balanced", tiles in a row whose numbers differ by at most one."""
    merge: str = "serial"
    """The order in which the splits' partial results are added: see `merge_order`."""
    partials: str | None = None
    """The format to which each split's result is rounded before the merge."""
    running_sum: str | None = None
    """The format to which the merged sum is rounded as each split joins it."""
    promote_every: int | None = None
    """A chain restarts from +0 after this many of its own k, and adds the piece to an fp32 total."""
    remainder: str = "last"
    """Where the short tile goes: "last", in plain order; or filled with zeros, "first" or last ("padded")."""
    rotate: int = 0
    """Each split starts this far into its own whole tiles, and wraps round."""
    input_rounding: str | None = None
    """How fp32 becomes tf32: "rz", "rna" or "rne". None leaves it to the unit, which truncates."""
    grain: int | tuple[int, ...] | None = None
    """Splits are ceil(K / splits) long, rounded up to this, and each has its own tiles and remainder.
    Of several grains, the first that divides K is taken, or else the last."""
    slices: int = 1
    """A split has this many chains, each with its part of every tile. They are added in order, in fp32."""
    lane_width: int | None = None
    """How many neighbouring k a lane reads. More than one instruction takes from it permutes each tile."""
    stagger: Stagger | None = None
    """A further rotation, by the output's row or column."""
    stream_k: StreamK | None = None
    """In place of `splits`: cuts that differ from one block of outputs to the next."""
    instruction: str | None = None
    """The kernel's instruction, in place of the call's: a name, a size such as "32x32", or "fma" for none."""
    out_rounding: str = "rne"
    """How the result is cast to `out`: "rne", "rna" or "rz"."""
    after_cast: str | None = None
    """"bias", or "c" and then the bias, are added to the cast result, which is rounded to nearest again."""

    def __post_init__(self) -> None:
        optional = {name: getattr(self, name) for name in ("promote_every", "lane_width")}
        store(
            self,
            splits=checked_count("splits", self.splits, 1, MAX_SPLITS),
            slices=checked_count("slices", self.slices, 1, MAX_SPLITS),
            tile=checked_count("tile", self.tile, 1, MAX_LENGTH),
            rotate=checked_count("rotate", self.rotate, 0, MAX_LENGTH),
            partials=_merge_format("partials", self.partials),
            running_sum=_merge_format("running_sum", self.running_sum),
            grain=_checked_grain(self.grain),
            stagger=_record(Stagger, "stagger", self.stagger),
            stream_k=_record(StreamK, "stream_k", self.stream_k),
            **{name: checked_count(name, x, 1, MAX_LENGTH) for name, x in optional.items() if x is not None},
        )
        # Records of unsplit calls say that their merge is "none".
        if self.splits == 1 and isinstance(self.merge, str) and self.merge == "none":
            store(self, merge="serial")
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) is not getattr(Plan, name):
                check_choice(name, value, choices)
        if not isinstance(self.instruction, str | None):
            raise InputTypeError(f"instruction is a name such as 'mma.sync', not {self.instruction!r}")

        staggers = (self.stagger.step, *self.stagger.starts) if self.stagger else ()
        for name, start in (("rotate", self.rotate), *(("the stagger's start", x) for x in staggers)):
            if start % self.tile:
                raise InputError(f"{name}={start} must be a multiple of tile={self.tile}")
        if self.tile % self.slices:
            raise InputError(f"slices={self.slices} must divide tile={self.tile}")
        if self.grain and self.assign != "contiguous":
            raise InputError(f"grain sets the length of contiguous splits, and these are {self.assign}")
        if self.stream_k and (self.splits > 1 or self.remainder == "first"):
            raise InputError("stream_k makes its own cuts, so it takes neither splits nor remainder='first'")

    def __repr__(self) -> str:
        """The fields that differ from the default, and those without which they mean little."""
        return brief(self, frozenset(["tile"] * self._uses_tiles + ["assign", "merge"] * (self.splits > 1)))

    def replace(self, /, **changes: Any) -> "Plan":
        """A copy with other values in some fields."""
        for name in changes.keys() - vars(self).keys():
            raise unknown_name("field of a plan", name, vars(self))
        return Plan(**vars(self) | changes)

    def to_dict(self) -> dict[str, Any]:
        """The fields, as JSON can hold them. `Plan(**fields)` is the inverse."""
        return dataclasses.asdict(self)

    def save(self, path: PathLike) -> None:
        """Write the plan as JSON, in the oldest version that holds it, replacing `path` atomically."""
        fields = self.to_dict()
        first = dict(list(fields.items())[:_FIRST_FIELDS])
        old = self == Plan(**first) and not any(value in _LATER_CHOICES for value in first.values())
        write_document(path, "plan", *((1, first) if old else (FILE_VERSION, fields)))

    @staticmethod
    def presets() -> Mapping[str, Preset]:
        """The schedules that libraries are known to use, by name, each with its evidence."""
        return PRESETS

    @staticmethod
    def preset(name: str, /, **fields: Any) -> "Plan":
        """A known schedule. What its library chooses call by call, such as `splits`, must be given."""
        if not isinstance(name, str) or name not in PRESETS:
            raise unknown_name("preset", name, PRESETS)
        preset = PRESETS[name]
        if missing := [field for field in preset.needs if field not in fields]:
            raise InputError(
                f"the preset {name!r} needs {', '.join(missing)}, which the library chooses by shape, "
                "chip and version; mxemu.identify can find that from a GPU's output"
            )
        return _PLAIN.replace(**{**preset.fields, **fields})

    @staticmethod
    def parse(text: str) -> "Plan":
        """A plan from a file's path, or from a preset and fields, as in "promoted,splits=3"."""
        if os.path.exists(text) or text.lower().endswith(".json"):
            return load_plan(text)
        parts = [part.strip() for part in text.split(",")]
        preset = "plain" if "=" in parts[0] else parts.pop(0)
        fields: dict[str, Any] = {}
        for name, _, value in (part.partition("=") for part in parts):
            number = re.fullmatch(r"\s*-?\d{1,18}", value)
            fields[name.strip().replace("-", "_")] = int(value) if number else value.strip()
        return Plan.preset(preset, **fields)

    def check_for(self, unit: Unit) -> None:
        """Refuse, with an `InputError`, a plan that the unit cannot run."""
        unit_for(self, unit)

    def schedule(self, unit: Unit, k: int, place: tuple[int, int, int, int] = (0, 0, 1, 1)) -> Schedule:
        """The tree of sums and chains for K = `k`, at `place`: an output's row and column, then M and N."""
        return schedule_of(self, lanes_for(self, unit_for(self, unit)), k, variant_at(self, k, Place(*place)))

    def chains(self, k: int) -> list[tuple[Run, ...]]:
        """For each split, or each slice of it, the k that it takes at the first output, before any lanes."""
        partials = _partials(self, None, k, variant_at(self, k, Place()))
        return [_runs(chain) for partial in partials for chain in chains_in(partial)]

    def merge_order(self) -> list[tuple[int, ...]]:
        """Slots of splits. Each is summed, then they are added in order. A butterfly halves its slots too."""
        return merge_slots(self.splits, self.merge)

    @property
    def _uses_tiles(self) -> bool:
        uneven = self.rotate or self.lane_width or self.stagger or self.stream_k
        return self.splits * self.slices > 1 or self.remainder != "last" or bool(uneven)


def load_plan(path: PathLike) -> Plan:
    """Read a file written by `Plan.save`. A field that it leaves out keeps its default."""
    body = read_document(path, "plan", FILE_VERSION)
    with blaming(path):
        return _PLAIN.replace(**body)


def checked_plan(plan: object) -> Plan:
    if plan is not None and not isinstance(plan, Plan):
        raise InputTypeError(f"plan must be an mxemu.Plan, such as Plan.preset('promoted'), not {plan!r}")
    return plan or _PLAIN


def unit_for(plan: Plan, unit: Unit) -> Unit:
    """The unit that runs the plan in a call on `unit`, once the plan is known to fit it."""
    unit = unit if plan.instruction is None else sibling(unit, plan.instruction)
    part = plan.tile // plan.slices
    label = f"tile={plan.tile}" + f" in {plan.slices} slices" * (plan.slices > 1)
    for name, length in (
        (label, part if plan._uses_tiles else None),
        (f"promote_every={plan.promote_every}", plan.promote_every),
    ):
        if length and length % unit.shape.k:
            raise InputError(
                f"{name} would cut an instruction in two: "
                f"it must be a multiple of K = {unit.shape.k} for {unit}"
            )
    if (lanes := lanes_for(plan, unit)) and part % (lanes.count * lanes.width):
        raise InputError(
            f"{lanes.count} lanes of {unit} read {lanes.count * lanes.width} k at a time with "
            f"lane_width={lanes.width}, which does not divide {label}"
        )
    exact_merge = unit.d_format is FP64 or unit.d_format.is_integer
    if exact_merge and (plan.promote_every or plan.partials or plan.running_sum):
        raise InputError(
            f"{unit} accumulates in {unit.d_format}, so promote_every, partials and running_sum do not apply"
        )
    return unit


def lanes_for(plan: Plan, unit: Unit) -> Lanes | None:
    """The permutation that the plan's `lane_width` makes on this unit, if any."""
    if plan.lane_width is None:
        return None
    if (layout := lane_runs(unit)) is None:
        raise InputError(f"lane_width does not apply to {unit}: mxemu knows of no lanes that feed it")
    count, run = layout
    if plan.lane_width > run and plan.lane_width % run:
        raise InputError(
            f"lane_width={plan.lane_width} must be a multiple of the {run} k in a lane of {unit}"
        )
    return Lanes(count, run, plan.lane_width) if count > 1 and plan.lane_width > run else None


def variant_at(plan: Plan, k: int, place: Place) -> Variant:
    if plan.stream_k and len(pieces := plan.stream_k.pieces(place, -(-k // plan.tile))) > 1:
        return Variant(pieces=pieces)
    return Variant(plan.stagger.index(place) if plan.stagger else 0)


def schedule_of(plan: Plan, lanes: Lanes | None, k: int, variant: Variant) -> Schedule:
    partials = _partials(plan, lanes, k, variant)
    if len(partials) == 1:
        return partials[0]
    if plan.partials:
        partials = [sum_of([partial], FORMATS[plan.partials]) for partial in partials]
    return merged(partials, plan.merge, FORMATS[plan.running_sum] if plan.running_sum else None)


def _partials(plan: Plan, lanes: Lanes | None, k: int, variant: Variant) -> list[Schedule]:
    """What each split computes."""
    tile, remainder = plan.tile, plan.remainder
    if remainder == "first" and k < tile and not lanes:
        remainder = "last"  # no tile follows, so there is none to align
    tiling = Tiling(tile, remainder, plan.slices, lanes, plan.promote_every)
    if variant.pieces:
        # Tensile rotates only the blocks that one workgroup computes.
        return [
            tiling.run(tiling.share(own.start * tile, min(own.stop * tile, k)), 0) for own in variant.pieces
        ]
    if plan.grain:
        grains = (plan.grain,) if isinstance(plan.grain, int) else plan.grain
        grain = next((each for each in grains if not k % each), grains[-1])
        length = -(-k // (plan.splits * grain)) * grain
        shares = [tiling.share(min(i * length, k), min((i + 1) * length, k)) for i in range(plan.splits)]
    else:
        shares = tiling.dealt(k, plan.splits, plan.assign)

    def rotation(share: Share) -> int:
        return plan.rotate + (
            plan.stagger.start(variant.stagger, len(share.whole) * tile) if plan.stagger else 0
        )

    return [tiling.run(share, rotation(share)) for share in shares]


def _runs(chain: Chain) -> tuple[Run, ...]:
    ks = chain.ks
    breaks = np.flatnonzero((ks[1:] >= 0) & ((ks[1:] != ks[:-1] + 1) | (ks[:-1] < 0))) + 1
    parts = [(part[part >= 0], part.size) for part in np.split(ks, breaks)]
    return tuple(Run(int(own[0]), int(own[-1]) + 1, size - own.size) for own, size in parts if own.size)


def _merge_format(name: str, value: str | None) -> str | None:
    fmt = FP32 if value is None else format_named(value)
    if fmt not in (FP32, FP16, BF16):
        raise InputError(f"{name} must be fp32, fp16 or bf16, not {fmt}")
    return None if fmt is FP32 else fmt.name


def _checked_grain(grain: object) -> int | tuple[int, ...] | None:
    if isinstance(grain, tuple | list) and grain:
        return checked_counts("grain", grain, 1)
    return None if grain is None else checked_count("grain", grain, 1, MAX_LENGTH)


def _record(kind: type[_Record], name: str, value: object) -> _Record | None:
    """A record, or one made from the mapping that a file holds."""
    if value is None or isinstance(value, kind):
        return value
    if not isinstance(value, Mapping):
        raise InputTypeError(f"{name} must be an mxemu.{kind.__name__}, not {value!r}")
    known = {entry.name: entry.default for entry in dataclasses.fields(kind)}
    for field in value.keys() - known.keys():
        raise unknown_name(f"field of {name}", field, known)
    if missing := [
        field for field, default in known.items() if default is dataclasses.MISSING and field not in value
    ]:
        raise InputError(f"{name} needs {', '.join(missing)}")
    return kind(**value)


_PLAIN = Plan()
