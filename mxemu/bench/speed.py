"""Time against float32 BLAS: for each rule, each kind of data and each shape."""

from collections.abc import Iterator
from functools import partial

import numpy as np

import mxemu
from mxemu.bench.data import HALF_ZEROS, NORMAL, RAW, SPECIALS, SPREAD, blas, emulated, operand
from mxemu.bench.timing import BLAS, Measurement, Settings, best_times, time_ratio
from mxemu.formats import BF16, FP32
from mxemu.units.record import Unit
from mxemu.units.rules import FusedRule, LateAddRule

_DOTS = 10**6, 16
_SMALL_CALLS = 1000


def rows() -> Iterator[tuple[str, float, Unit]]:
    unit = mxemu.unit
    for work, target, units in (
        (
            "fused, step 16 or 32",
            6,
            [
                unit("h100", "bf16"),
                unit("h100", "fp16"),
                unit("h100", "e4m3"),
                unit("b200", "e4m3"),
                unit("ada", "e4m3"),
            ],
        ),
        ("fused, step 8", 10, [unit("a100", "bf16"), unit("h100", "tf32")]),
        ("fp16 accumulator", 10, [unit(arch, "fp16", acc="fp16") for arch in ("h100", "a100", "v100")]),
        ("lowered fp8", 10, [unit("h100", "e4m3", instruction="mma.sync")]),
        ("block scales", 10, [unit("b200", "e4m3", scale="ue8m0"), unit("b200", "e2m1", scale="ue4m3")]),
        ("fused, step 4", 14, [unit("v100", "fp16"), unit("a100", "tf32")]),
        ("pairwise", 5, [unit("mi250x", "fp16"), unit("mi250x", "bf16")]),
        ("fp32 FMA", 5, [unit("mi300x", "fp32")]),
        ("exact", 14, [unit("mi100", "fp16"), unit("mi100", "bf16")]),
        (
            "late-add",
            14,
            [unit("mi300x", "bf16"), unit("mi300x", "fp8"), unit("mi350x", "fp16"), unit("mi350x", "fp8")],
        ),
        ("late-add, tf32", 24, [unit("mi300x", "tf32")]),
    ):
        for chosen in units:
            yield work, target, chosen


def rules(settings: Settings) -> Iterator[Measurement]:
    cube = (settings.size,) * 3
    baseline = blas(*cube)
    for work, target, unit in rows():
        ratio = time_ratio(emulated(unit, *cube), baseline, repeats=settings.repeats)
        yield Measurement(work, str(unit), ratio, BLAS, target)


def data(settings: Settings) -> Iterator[Measurement]:
    """Every unit of `rules` on each kind of data. Only the worst unit is reported."""
    cube = (settings.size,) * 3
    baseline = blas(*cube)
    worst: dict[str, Measurement] = {}
    for _, _, unit in rows():
        calls = {kind: emulated(unit, *cube, kind) for kind in (NORMAL, HALF_ZEROS, SPECIALS, SPREAD, RAW)}
        if isinstance(unit.rule, FusedRule | LateAddRule):
            calls["a user's unit"] = emulated(unit.replace(align_bits=min(unit.align_bits - 1, 25)), *cube)
        base, own, *others = best_times(baseline, *calls.values(), repeats=settings.repeats + 1)
        for kind, seconds in zip(list(calls)[1:], others, strict=True):
            against = (seconds / base, BLAS, 200) if kind == RAW else (seconds / own, "x its own row", 1.5)
            measurement = Measurement(kind, str(unit), *against)
            worst[kind] = max(worst.get(kind, measurement), measurement, key=lambda found: found.value)
    yield from worst.values()


def shapes(settings: Settings) -> Iterator[Measurement]:
    edge, shrink = 4 * settings.size, (settings.size / 1024) ** 2
    for arch in ("h100", "mi300x"):
        unit = mxemu.unit(arch, "bf16")
        for shape in ((1, edge, edge), (edge, edge, 1), (10, max(int(10**6 * shrink), 1), 10)):
            ratio = time_ratio(emulated(unit, *shape), blas(*shape), repeats=settings.repeats)
            yield Measurement(" x ".join(map(str, shape)), str(unit), ratio, BLAS, 20)

        vectors = max(int(_DOTS[0] * shrink), 1), _DOTS[1]
        narrow, single = ([operand(fmt, vectors, NORMAL, seed) for seed in (0, 1)] for fmt in (BF16, FP32))
        dots = partial(mxemu.dot, narrow[0], narrow[1], None, "bf16", arch, threads=1)
        ratio = time_ratio(dots, partial(np.einsum, "ij,ij->i", *single), repeats=settings.repeats)
        yield Measurement(f"{vectors[0]} dots of {vectors[1]}", str(unit), ratio, "x numpy.einsum", 10)
        yield Measurement("16 x 16 x 16", str(unit), _small_call_ratio(arch, settings), BLAS, 30)


def _small_call_ratio(arch: str, settings: Settings) -> float:
    a, b, x, y = (operand(fmt, (16, 16), NORMAL, seed) for fmt in (BF16, FP32) for seed in (0, 1))
    mfma = mxemu.mfma
    return time_ratio(
        lambda: [mfma(a, b, None, "bf16", arch) for _ in range(_SMALL_CALLS)],
        lambda: [x @ y for _ in range(_SMALL_CALLS)],
        repeats=settings.repeats,
    )
