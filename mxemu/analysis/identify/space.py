"""What `identify` tries: units, input conversions and plans, with one of each set that cannot differ."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import lru_cache
from itertools import product

from mxemu.errors import InputError
from mxemu.formats import BF16, FP16, FP32, TF32, Format
from mxemu.units.architectures import ARCHITECTURES, Architecture
from mxemu.units.lookup import ArchLike, chip_or_unit, format_pair, unit
from mxemu.units.plan import ASSIGNMENTS, MERGES, Chain, Plan, chain_length
from mxemu.units.record import Unit

TILES = (64, 128, 32)
PROMOTIONS = (128, 64, 256, 32, 512)
"""Split plans try only the first."""
ROTATIONS = range(32, 1025, 32)


def candidate_units(
    archs: Sequence[ArchLike] | None, fmt: object, acc: object, instruction: str | None, out: Format
) -> list[Unit]:
    """Every unit of these GPUs, or of all, that a library could have used for these formats."""
    accumulators = [acc] if acc is not None else [None, FP16] if out is FP16 else [None]
    units, refusals = [], []
    for arch in ARCHITECTURES if archs is None else archs:
        chip = chip_or_unit(arch)
        if isinstance(chip, Unit):
            units.append(unit(chip, fmt, acc=acc, instruction=instruction))
            continue
        for inputs, accumulator in product(_input_formats(fmt, chip), accumulators):
            try:
                units.append(unit(chip.name, inputs, acc=accumulator, instruction=instruction))
            except InputError as refusal:
                refusals.append(refusal)
                continue
            if instruction is None:
                units += [other for other in chip.units if _formats(other) == _formats(units[-1])]
    if not units:
        raise InputError(f"no GPU that was searched can run this; for one, {refusals[0]}")
    return list(dict.fromkeys(units))


def alike(units: list[Unit], *, same_k: bool) -> list[list[Unit]]:
    """Units in groups that compute the same. K sets only the padding, which can change only a -0."""
    groups = defaultdict(list)
    for member in units:
        groups[_formats(member), member.rule, (same_k or member.custom) and member.shape.k].append(member)
    return list(groups.values())


@lru_cache(maxsize=8)
def candidate_plans(k: int, max_splits: int, narrow: str | None) -> list[Plan]:
    """Simplest first. `narrow` is a format to which the merge may have rounded."""
    distinct: dict[Hashable, Plan] = {}
    for plan in _plans(max_splits, narrow):
        chains = chains_of(plan, k)
        if plan.splits == 1 or sum(map(bool, chains)) > 1:
            distinct.setdefault(_arithmetic(plan, chains), plan)
    return list(distinct.values())


def chains_of(plan: Plan, k: int) -> list[Chain]:
    return _chains(plan.splits, plan.tile, plan.assign, plan.remainder, plan.rotate, k)


@lru_cache(maxsize=512)
def _chains(splits: int, tile: int, assign: str, remainder: str, rotate: int, k: int) -> list[Chain]:
    return Plan(splits=splits, tile=tile, assign=assign, remainder=remainder, rotate=rotate).chains(k)


def _plans(max_splits: int, narrow: str | None) -> Iterator[Plan]:
    yield from (Plan(promote_every=length) for length in (None, *PROMOTIONS))
    promotions = (None, PROMOTIONS[0])
    for tile, length in product(TILES, promotions):
        yield Plan(tile=tile, remainder="first", promote_every=length)
    roundings = [(None, None), (narrow, None), (None, narrow), (narrow, narrow)] if narrow else [(None, None)]
    for (partials, running_sum), splits in product(roundings, range(2, max_splits + 1)):
        for tile, assign, merge, length in product(TILES, ASSIGNMENTS, MERGES, promotions):
            order = {"splits": splits, "tile": tile, "assign": assign, "merge": merge}
            yield Plan(**order, promote_every=length, partials=partials, running_sum=running_sum)  # type: ignore[arg-type]
    yield from (Plan(tile=ROTATIONS.step, rotate=rotate) for rotate in ROTATIONS)


def _arithmetic(plan: Plan, chains: list[Chain]) -> Hashable:
    """Equal for plans that make the same additions, as adding +0 or swapping two terms changes nothing."""
    slots = [frozenset(chains[split] for split in slot if chains[split]) for slot in plan.merge_order()]
    slots = [slot for slot in slots if slot]
    if not plan.running_sum:
        slots[:2] = sorted(slots[:2], key=min)
    promotes = plan.promote_every and plan.promote_every < max(map(chain_length, chains))
    return tuple(slots), plan.promote_every if promotes else None, plan.partials, plan.running_sum


def _input_formats(fmt: object, chip: Architecture) -> list[tuple[Format, Format]]:
    """Libraries can run float32 as tf32 or bf16, and MI200's backward pass runs fp16 as bf16."""
    named = format_pair(fmt, chip.eight_bit)
    if named == (FP32, FP32):
        return [named, (TF32, TF32), (BF16, BF16)]
    return [named, (BF16, BF16)] if named == (FP16, FP16) and chip.name == "cdna2" else [named]


def _formats(member: Unit) -> Hashable:
    return member.a_format, member.b_format, member.c_format, member.d_format, member.scaling
