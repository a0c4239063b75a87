"""Runs a batched product of words: cuts it into tiles, and gives each to a kernel and a thread."""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import Literal, NamedTuple

import numpy as np

from mxemu.errors import InputError
from mxemu.formats import FP16, Array
from mxemu.kernels.float_mode import ieee_mode
from mxemu.kernels.operands import Operands, carrier_of, spans
from mxemu.kernels.parallel import Checkpoint, run_all
from mxemu.kernels.simd import program as simd
from mxemu.kernels.simd.driver import TILE_COLUMNS, TILE_ROWS
from mxemu.kernels.simd.guard import has_simd_path
from mxemu.tasks import available_cpus, stop_if_abandoned
from mxemu.units.record import Unit

Path = Literal["auto", "general", "simd"]

# Multiply-adds: below the first a thread costs more than it saves; the second is a tile's share.
_WORTH_A_THREAD = 1 << 22
_TILE_WORK = 1 << 27

# A custom unit's SIMD path is compiled once the general kernel has used about as much time on it.
_WORTH_COMPILING = 1 << 23
_CALL_OVERHEAD = 1 << 14
_FIRST_UNITS = 4


class _Tile(NamedTuple):
    operands: Operands
    c: Array
    d: Array


def multiply(
    unit: Unit, operands: Operands, c: Array, *, threads: int | None = None, path: Path = "auto"
) -> Array:
    """The words of a @ b + c, from words that `ops` has checked. c[..., M, N] may be a broadcast view.

    With promotion, c and the result are fp32 whatever the unit's accumulator.
    """
    depth = operands.a.shape[-1]
    half_result = unit.d_format is FP16 and not operands.promotion
    if unit.c_format is FP16 and not operands.promotion:
        if depth == 0 and half_result:
            return c.copy()
        c = c.view(np.float16).astype(np.float32).view(np.uint32)
    if depth == 0 or c.size == 0:
        return c.copy()

    d = np.empty(c.shape, carrier_of(unit).word_dtype)
    work = d.size * depth
    vectorised = _takes_simd_path(unit, work, path)
    if vectorised and work < _WORTH_A_THREAD and d.ndim <= 3:
        with ieee_mode():
            simd.run(unit, operands, c, d, stop_if_abandoned)
    else:
        _run_tiles(unit, _Tile(operands, c, d), vectorised, threads)
    if not half_result:
        return d
    values = d.view(np.float32)
    return np.where(np.isnan(values), np.uint16(unit.rule.nan), values.astype(np.float16).view(np.uint16))


def _takes_simd_path(unit: Unit, work: int, path: Path) -> bool:
    if path == "auto" and unit.custom:
        spent = _work_spent(unit)
        spent[0] += work + _CALL_OVERHEAD
        return spent[0] >= _WORTH_COMPILING and has_simd_path(unit)
    if path == "simd" and not has_simd_path(unit):
        raise InputError(f"{unit} has no SIMD path")
    return path != "general"


@lru_cache(maxsize=256)
def _work_spent(unit: Unit) -> list[int]:
    # The general kernel may have to be compiled too, which takes far longer than a few units do.
    return [_WORTH_COMPILING if _work_spent.cache_info().misses <= _FIRST_UNITS else 0]


def _run_tiles(unit: Unit, whole: _Tile, vectorised: bool, threads: int | None) -> None:
    if vectorised:
        run = simd.run
    else:
        # This imports Numba, which the SIMD path does without.
        from mxemu.kernels.general import run
    shares = whole.d.size * whole.operands.a.shape[-1] // (_WORTH_A_THREAD >> (0 if vectorised else 6))
    threads = min(threads or available_cpus(), 2 * shares) or 1

    def compute(tile: _Tile, checkpoint: Checkpoint) -> None:
        with ieee_mode():
            run(unit, *tile, checkpoint)

    run_all(compute, _tiles(whole, threads), threads)


def _tiles(whole: _Tile, threads: int) -> Iterator[_Tile]:
    """Tiles with one batch axis. K is never split: its order decides the bits."""
    *_, rows, depth = whole.operands.a.shape
    columns = whole.d.shape[-1]
    tile_rows, tile_columns = min(rows, TILE_ROWS), min(columns, TILE_COLUMNS)
    budget = min(_TILE_WORK, -(-whole.d.size * depth // threads))
    if tile_rows * tile_columns * depth > budget and math.prod(whole.d.shape[:-2]) < threads:
        tile_rows = min(tile_rows, -(-rows // threads))
    batch = max(budget // (tile_rows * tile_columns * depth), 1)
    for stack in _stacks(whole):
        for tile in product(spans(len(stack.d), batch), spans(rows, tile_rows), spans(columns, tile_columns)):
            yield _Tile(stack.operands.select(*tile, slice(0, depth)), stack.c[tile], stack.d[tile])


def _stacks(whole: _Tile) -> Iterator[_Tile]:
    """Views with one batch axis, as long as the strides allow. Broadcast operands are never copied."""
    arrays = [*whole.operands.arrays(), whole.c, whole.d]
    shape = whole.d.shape[:-2]
    merged = [1]
    outer = None
    for axis in (axis for axis, size in enumerate(shape) if size > 1):
        if outer is None or all(x.strides[outer] == x.strides[axis] * shape[axis] for x in arrays):
            merged[-1] *= shape[axis]
        else:
            merged.append(shape[axis])
        outer = axis
    longest = merged.index(max(merged))
    arrays = [x.reshape(*merged, *x.shape[-2:]) for x in arrays]
    if len(merged) > 1:
        arrays = [np.moveaxis(x, longest, -3) for x in arrays]
    for index in product(*map(range, arrays[0].shape[:-3])):
        *operands, c, d = (x[index] for x in arrays)
        yield _Tile(whole.operands.with_arrays(operands), c, d)
