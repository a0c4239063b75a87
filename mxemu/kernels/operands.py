"""The operands of a batched product, as words, and how they are cut into tiles."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from mxemu.formats import FP32, FP64, Array, Format
from mxemu.units.record import Unit


def carrier_of(unit: Unit) -> Format:
    """The format that holds accumulators between kernel calls. fp32 holds fp16 values exactly."""
    return FP64 if unit.d_format is FP64 else FP32


def carrier_nan(unit: Unit) -> int:
    """The unit's NaN word, or for an fp16 result some NaN, which is replaced at the end."""
    return unit.rule.nan if unit.d_format is carrier_of(unit) else 0x7FFFFFFF


class Scales(NamedTuple):
    """One scale per row of a, and one per column of b, for every `block` consecutive k."""

    a: Array  # [..., M, ceil(K / block)]
    b: Array  # [..., ceil(K / block), N]
    block: int

    def select(self, batch: slice, rows: slice, columns: slice, ks: slice) -> "Scales":
        blocks = slice(ks.start // self.block, -(-ks.stop // self.block))
        return Scales(self.a[batch, rows, blocks], self.b[batch, blocks, columns], self.block)


class Operands(NamedTuple):
    """Words of a[..., M, K] and b[..., K, N] in native byte order, with any strides and one batch shape."""

    a: Array
    b: Array
    scales: Scales | None = None
    """The words of the unit's block scales."""
    promotion: Scales | None = None
    """float32 factors. If given, the chain restarts from +0 at every block, and each piece joins an fp32
    total that starts at c: total = fma(piece, a * b, total). The block is a multiple of the unit's K
    and of its scale block."""

    def select(self, batch: slice, rows: slice, columns: slice, ks: slice) -> "Operands":
        """A tile of operands with one batch axis. `ks` starts at a multiple of `period`."""
        return Operands(
            self.a[batch, rows, ks],
            self.b[batch, ks, columns],
            self.scales and self.scales.select(batch, rows, columns, ks),
            self.promotion and self.promotion.select(batch, rows, columns, ks),
        )

    def period(self, unit: Unit) -> int:
        """A chain can be paused at any multiple of this k."""
        return math.lcm(unit.shape.k, *(scales.block for scales in (self.scales, self.promotion) if scales))

    def arrays(self) -> list[Array]:
        return [
            self.a,
            self.b,
            *(x for scales in (self.scales, self.promotion) if scales for x in scales[:2]),
        ]

    def with_arrays(self, arrays: list[Array]) -> "Operands":
        """The inverse of `arrays`."""
        return Operands(
            arrays[0],
            arrays[1],
            self.scales and Scales(arrays[2], arrays[3], self.scales.block),
            self.promotion and Scales(arrays[-2], arrays[-1], self.promotion.block),
        )


def spans(size: int, length: int) -> Iterator[slice]:
    """range(size) in runs of `length`."""
    return (slice(start, min(start + length, size)) for start in range(0, size, length))
