"""A plan: the order in which a library's GEMM takes k through a unit, and how it adds up the parts."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

from mxemu.errors import FileFormatError, InputError, InputTypeError, MxemuError, checked_count, unknown_name
from mxemu.files import PathLike, read_document, write_document
from mxemu.formats import BF16, FP16, FP32, FP64, format_named
from mxemu.units.record import Unit

FILE_VERSION = 1
MAX_SPLITS = 4096
MAX_LENGTH = 1 << 30

ASSIGNMENTS = ("contiguous", "interleaved")
MERGES = ("serial", "pairwise")
REMAINDERS = ("last", "first")
INPUT_ROUNDINGS = ("rz", "rna", "rne")


class Run(NamedTuple):
    """The k from `start` up to `stop`, then `padding` zeros."""

    start: int
    stop: int
    padding: int = 0


Chain = tuple[Run, ...]


@dataclass(frozen=True, kw_only=True, repr=False)
class Plan:
    """A GEMM's schedule. The default is one chain over ascending k. Lengths are counted in k."""

    splits: int = 1
    """How many chains share k, each from +0."""
    tile: int = 64
    """k is cut into tiles of this length, which are dealt to the splits."""
    assign: str = "contiguous"
    """A split owns ceil(tiles / splits) tiles in a row, or "interleaved", those with t % splits == s."""
    merge: str = "serial"
    """The order in which the splits' partial results are added: see `merge_order`."""
    partials: str | None = None
    """The format to which each split's result is rounded before the merge."""
    running_sum: str | None = None
    """The format to which the merged sum is rounded as each split joins it."""
    promote_every: int | None = None
    """A split restarts from +0 after this many of its own k, and adds the piece to an fp32 total."""
    remainder: str = "last"
    """Where the short tile goes, when K is no multiple of `tile`. If "first", zeros fill it up."""
    rotate: int = 0
    """Each split starts this far into its own whole tiles, and wraps round."""
    input_rounding: str | None = None
    """How fp32 becomes tf32: "rz", "rna" or "rne". None leaves it to the unit, which truncates."""

    def __post_init__(self) -> None:
        checked = {
            "splits": checked_count("splits", self.splits, 1, MAX_SPLITS),
            "tile": checked_count("tile", self.tile, 1, MAX_LENGTH),
            "rotate": checked_count("rotate", self.rotate, 0, MAX_LENGTH),
            "partials": _merge_format("partials", self.partials),
            "running_sum": _merge_format("running_sum", self.running_sum),
        }
        if self.promote_every is not None:
            checked["promote_every"] = checked_count("promote_every", self.promote_every, 1, MAX_LENGTH)
        # Records of unsplit calls say that their merge is "none".
        if checked["splits"] == 1 and isinstance(self.merge, str) and self.merge == "none":
            checked["merge"] = "serial"
        for name, value in checked.items():
            object.__setattr__(self, name, value)

        _check_choice("assign", self.assign, ASSIGNMENTS)
        _check_choice("merge", self.merge, MERGES)
        _check_choice("remainder", self.remainder, REMAINDERS)
        if self.input_rounding is not None:
            _check_choice("input_rounding", self.input_rounding, INPUT_ROUNDINGS)
        if self.rotate % self.tile:
            raise InputError(f"rotate={self.rotate} must be a multiple of tile={self.tile}")

    def __repr__(self) -> str:
        """The fields that differ from the default, and those without which they mean little."""
        shown = {"tile"} if self._uses_tiles else set()
        shown |= {"assign", "merge"} if self.splits > 1 else set()
        values = [(entry, getattr(self, entry.name)) for entry in dataclasses.fields(self)]
        listed = (f"{e.name}={value!r}" for e, value in values if value != e.default or e.name in shown)
        return f"Plan({', '.join(listed)})"

    def replace(self, /, **changes: Any) -> "Plan":
        """A copy with other values in some fields."""
        known = self.to_dict()
        for name in changes.keys() - known.keys():
            raise unknown_name("field of a plan", name, known)
        return dataclasses.replace(self, **changes)

    def to_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def save(self, path: PathLike) -> None:
        """Write the plan as JSON, replacing `path` atomically."""
        write_document(path, "plan", FILE_VERSION, self.to_dict())

    @staticmethod
    def presets() -> Mapping[str, "Preset"]:
        """The schedules that libraries are known to use, by name, each with its evidence."""
        return MappingProxyType(_PRESETS)

    @staticmethod
    def preset(name: str, /, **fields: Any) -> "Plan":
        """A known schedule. What its library chooses call by call, such as `splits`, must be given."""
        if not isinstance(name, str) or name not in _PRESETS:
            raise unknown_name("preset", name, _PRESETS)
        preset = _PRESETS[name]
        if missing := [field for field in preset.needs if field not in fields]:
            raise InputError(
                f"the preset {name!r} needs {', '.join(missing)}, which the library chooses by shape, "
                "chip and version; mxemu.identify can find that from a GPU's output"
            )
        return Plan().replace(**{**preset.fields, **fields})

    def check_for(self, unit: Unit) -> None:
        """Refuse a plan that the unit cannot run."""
        lengths = {"tile": self.tile if self._uses_tiles else None, "promote_every": self.promote_every}
        for name, length in lengths.items():
            if length and length % unit.shape.k:
                raise InputError(
                    f"{name}={length} would cut an instruction in two: "
                    f"it must be a multiple of K = {unit.shape.k} for {unit}"
                )
        if unit.d_format is FP64 and (self.promote_every or self.partials or self.running_sum):
            raise InputError(
                f"{unit} accumulates in fp64, so promote_every, partials and running_sum do not apply"
            )

    def chains(self, k: int) -> list[Chain]:
        """For each split, the k that it takes, in order."""
        whole, short = divmod(k, self.tile)
        if not self._uses_tiles or k <= self.tile:
            return [(Run(0, k),) if k and not split else () for split in range(self.splits)]
        offset = short if self.remainder == "first" else 0
        tiles = [Run(start, start + self.tile) for start in range(offset, whole * self.tile, self.tile)]
        if offset:
            tiles.insert(0, Run(0, short, self.tile - short))
        elif short:
            tiles.append(Run(k - short, k))
        if self.assign == "interleaved":
            owned = [tiles[split :: self.splits] for split in range(self.splits)]
        else:
            share = -(-len(tiles) // self.splits)
            owned = [tiles[split * share : (split + 1) * share] for split in range(self.splits)]
        return [_joined(self._rotated(own)) for own in owned]

    def merge_order(self) -> list[tuple[int, ...]]:
        """Slots of one or two splits. Each slot is summed, then the slots are added from left to right."""
        last, half = self.splits - 1, -(-self.splits // 2)
        if self.merge == "serial" or not last:
            return [(split,) for split in range(self.splits)]
        return [(last,), *((i, i + half) if i + half < last else (i,) for i in range(half))]

    @property
    def _uses_tiles(self) -> bool:
        return self.splits > 1 or self.remainder == "first" or self.rotate > 0

    def _rotated(self, tiles: list[Run]) -> list[Run]:
        if not self.rotate:
            return tiles
        whole = [run for run in tiles if run.stop - run.start == self.tile]
        short = [run for run in tiles if run.stop - run.start < self.tile]
        first = self.rotate // self.tile % max(len(whole), 1)
        whole = whole[first:] + whole[:first]
        return short + whole if self.remainder == "first" else whole + short


class Preset(NamedTuple):
    fields: Mapping[str, Any]
    needs: tuple[str, ...]
    """The fields that the library chooses call by call."""
    used_by: str
    evidence: str
    """Starts with "measured" or "reported"."""


_REPLAYED = "measured: cuBLASLt 12.8.3 fp8 calls on an RTX 4060, recorded by mmaemu 0.1.0, replay exactly"
_REPORTED = "reported by others; checked against no results from hardware"

_PRESETS = {
    "plain": Preset(
        {}, (), "cuBLASLt when it does not split; rocBLAS and hipBLASLt on small cases", _REPLAYED
    ),
    "promoted": Preset(
        {"promote_every": 128}, (), "cuBLASLt fp8 without fast accumulation, DeepGEMM, CUTLASS", _REPLAYED
    ),
    "ada-fp8-split": Preset(
        {"tile": 64, "assign": "interleaved"}, ("splits", "merge"), "cuBLASLt 12.8 fp8 on Ada", _REPLAYED
    ),
    "hopper-fp8-split": Preset({"tile": 128}, ("splits",), "fp8 split-K on Hopper", _REPORTED),
    "hopper-16bit-split": Preset({"tile": 64}, ("splits",), "fp16 and bf16 split-K on Hopper", _REPORTED),
    "remainder-first": Preset({"remainder": "first"}, ("tile",), "CUTLASS on unaligned shapes", _REPORTED),
    "hipblaslt-tf32": Preset(
        {"input_rounding": "rz"},
        (),
        "hipBLASLt on MI300X",
        "measured: two error figures from an MI300X (github.com/jeffdaily/tf32_analysis) are reproduced",
    ),
    "nvidia-tf32": Preset({"input_rounding": "rna"}, (), "NVIDIA's libraries", _REPORTED),
}


def load_plan(path: PathLike) -> Plan:
    """Read a file written by `Plan.save`. A field that it leaves out keeps its default."""
    body = read_document(path, "plan", FILE_VERSION)
    try:
        for name in body.keys() - Plan().to_dict().keys():
            raise unknown_name("field of a plan", name, Plan().to_dict())
        return Plan(**body)
    except MxemuError as error:
        raise FileFormatError(f"{path}: {error}") from error


def checked_plan(plan: object) -> Plan:
    if plan is not None and not isinstance(plan, Plan):
        raise InputTypeError(f"plan must be an mxemu.Plan, such as Plan.preset('promoted'), not {plan!r}")
    return plan or _PLAIN


def chain_length(chain: Chain) -> int:
    return sum(stop - start + padding for start, stop, padding in chain)


def _joined(tiles: list[Run]) -> Chain:
    runs: list[Run] = []
    for run in tiles:
        if runs and runs[-1].stop == run.start and not runs[-1].padding:
            runs[-1] = Run(runs[-1].start, run.stop, run.padding)
        else:
            runs.append(run)
    return tuple(runs)


def _check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise unknown_name(f"choice of {name}", value, choices)


def _merge_format(name: str, value: object) -> str | None:
    fmt = FP32 if value is None else format_named(value)
    if fmt not in (FP32, FP16, BF16):
        raise InputError(f"{name} must be fp32, fp16 or bf16, not {fmt}")
    return None if fmt is FP32 else fmt.name


_PLAIN = Plan()
