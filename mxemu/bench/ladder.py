"""Each implementation's time per multiply-add, and that of PyPI's mmasim where it is installed."""

from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np

import mxemu
from mxemu.bench.data import NORMAL, blas, emulated, operand
from mxemu.bench.timing import BLAS, Call, Measurement, Settings, time_ratio
from mxemu.formats import BF16, FP32
from mxemu.kernels.engine import multiply
from mxemu.kernels.operands import Operands
from mxemu.reference.chain import dot
from mxemu.tasks import available_cpus
from mxemu.units.record import Unit

PEER_CHECK = "outputs on which mmasim differs"

_PEER_TILES = 20


def ladder(settings: Settings) -> Iterator[Measurement]:
    """The slower implementations get less work, and their times are scaled up to the whole product."""
    size, cpus = settings.size, available_cpus()
    baseline = blas(size, size, size)
    for unit in (mxemu.unit("h100", "bf16", instruction="mma.sync"), mxemu.unit("mi300x", "bf16")):
        a, b = (operand(BF16, (size, size), NORMAL, seed).view(np.uint16) for seed in (0, 1))
        corner = np.zeros((max(size // 8, 1),) * 2, np.uint32)
        part = Operands(a[: len(corner)], b[:, : len(corner)])
        rungs: dict[str, tuple[Call, int]] = {
            "reference": (partial(dot, unit, a[0], b[:, 0], 0), size),
            "general kernel": (
                partial(multiply, unit, part, corner, threads=1, path="general"),
                corner.size * size,
            ),
            "SIMD": (emulated(unit, size, size, size), size**3),
            f"SIMD, {cpus} threads": (emulated(unit, size, size, size, threads=cpus), size**3),
        }
        peer = find_spec("mmasim") and _Peer(unit)
        if peer:
            rungs["mmasim"] = partial(peer.instruction, *peer.tile(0)), int(np.prod(unit.shape))
        for name, (call, work) in rungs.items():
            ratio = time_ratio(call, baseline, repeats=settings.repeats) * size**3 / work
            yield Measurement(name, str(unit), ratio, BLAS)
        if peer:
            yield peer.check()


class _Peer:
    """The same instruction in mmasim (Xie et al., arXiv:2511.10909), which computes one tile per call."""

    def __init__(self, unit: Unit) -> None:
        from mmasim.amd import MFMA
        from mmasim.nv_ptx import MMA

        self.unit = unit
        if unit.arch == "hopper":
            self.instruction = MMA("Hopper", "m16n8k16.f32.bf16.bf16.f32")
        else:
            self.instruction = MFMA("CDNA3", "f32_16x16x16_bf16")

    def tile(self, seed: int) -> list[Any]:
        import torch

        m, n, k = self.unit.shape
        values = torch.randn(m * k + k * n + m * n, generator=torch.Generator().manual_seed(seed))
        a, b, c = values.split([m * k, k * n, m * n])
        return [
            mxemu.cast(a.view(m, k), BF16),
            mxemu.cast(b.view(k, n), BF16),
            mxemu.cast(c.view(m, n), FP32),
        ]

    def check(self) -> Measurement:
        differing = outputs = 0
        for a, b, c in map(self.tile, range(_PEER_TILES)):
            ours, theirs = mxemu.mfma(a, b, c, None, self.unit), self.instruction(a, b, c)
            differing += int((mxemu.to_bits(ours) != mxemu.to_bits(theirs)).sum())
            outputs += ours.numel()
        return Measurement(PEER_CHECK, str(self.unit), differing, f"of {outputs} outputs", at_most=0)
