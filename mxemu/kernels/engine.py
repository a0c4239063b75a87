"""Runs a batched product of words: chooses a kernel, cuts the product into tiles, and gives them to threads.

Integer units go through BLAS. A floating-point unit takes the SIMD path, unless it has none or has done too
little work to repay compiling it. Then it takes the general kernel. Every choice gives the same words.
"""

import math
from collections.abc import Iterator
from itertools import product
from typing import Literal, NamedTuple

import numpy as np

from mxemu.errors import InputError
from mxemu.kernels import integers
from mxemu.kernels.float_mode import ieee_mode
from mxemu.kernels.operands import Operands, promoted_nan, spans, widened
from mxemu.kernels.simd import program as simd
from mxemu.kernels.simd.driver import TILE_COLUMNS, TILE_ROWS
from mxemu.model.formats import FP32, Array
from mxemu.model.rules.named import FmaRule
from mxemu.model.units.unit import Shape, Unit
from mxemu.tasks import available_cpus, run_all

Path = Literal["auto", "general", "simd"]

# Work is counted in multiply-adds. Below this much, starting threads costs more than it saves.
_WORTH_THREADS = 1 << 22
# The general kernel is at least so many times as slow, and repays threads that much sooner.
_GENERAL_SLOWDOWN = 64
# A tile has at most about this much work, so that threads finish together and Ctrl-C is seen soon.
_TILE_WORK = 1 << 27
# With more outputs, a product is cut into tiles even on one thread, to keep its temporary arrays small.
_TILE_OUTPUTS = 1 << 20

# The host's float32 multiply-add, with which pieces are promoted.
_PROMOTER = Unit(
    arch="host",
    instruction="fma",
    a_format=FP32,
    b_format=FP32,
    shape=Shape(1, 1, 1),
    rule=FmaRule(nan=0x7FFFFFFF),
    custom=False,
)


class _Batched(NamedTuple):
    """A batched product or a tile of one, with the place for its result."""

    operands: Operands
    c: Array
    d: Array

    @property
    def work(self) -> int:
        return int(self.d.size * self.operands.a.shape[-1])


class _CompileLedger:
    """Decides when a custom unit is worth compiling. A search tries thousands, each on a few cases."""

    # In the time that a SIMD path takes to compile, the general kernel does about this much work.
    WORTH_COMPILING = 1 << 23
    # A call of the general kernel costs as much as this, however little it computes.
    CALL_OVERHEAD = 1 << 14
    # A process's first few units are compiled at once. Loading the general kernel would take longer.
    FIRST_UNITS = 4
    # A unit that is forgotten only has to earn its path again.
    MOST_REMEMBERED = 256

    def __init__(self) -> None:
        self._work: dict[Unit, int] = {}
        self._units_seen = 0

    def is_worth_compiling(self, unit: Unit, work: int) -> bool:
        """Count a call's work, and say whether the unit has now done enough."""
        earlier = self._work.get(unit)
        if earlier is None:
            self._units_seen += 1
            earlier = self.WORTH_COMPILING if self._units_seen <= self.FIRST_UNITS else 0
            if len(self._work) >= self.MOST_REMEMBERED:
                self._work = {}
        total = earlier + work + self.CALL_OVERHEAD
        self._work[unit] = total
        return total >= self.WORTH_COMPILING


_LEDGER = _CompileLedger()


def multiply(
    unit: Unit, operands: Operands, c: Array, *, threads: int | None = None, path: Path = "auto"
) -> Array:
    """The words of a @ b + c, from words that `ops` has checked. c[..., M, N] may be a broadcast view."""
    totals_format = operands.totals_format(unit)
    work = c.size * operands.a.shape[-1]
    if work == 0:
        if totals_format or unit.c_format is unit.d_format:
            return c.copy()
        return widened(c, unit.c_format)

    is_vectorised = operands.route is not None or _takes_simd_path(unit, work, path)
    if operands.promotion and not is_vectorised:
        return _promoted_piece_by_piece(unit, operands, c, threads, path)

    d = np.empty(c.shape, (totals_format or unit.d_format).word_dtype)
    if unit.d_format.is_integer:
        with integers.blas_limited(threads if work >= _WORTH_THREADS else None):
            integers.run(unit, operands, c, d)
    elif is_vectorised and _is_one_tile(d, work, threads):
        _run_simd(unit, operands, c, d)
    else:
        _run_tiles(unit, _Batched(operands, c, d), is_vectorised, threads)
    return d


def _takes_simd_path(unit: Unit, work: int, path: Path) -> bool:
    if path == "general" or unit.d_format.is_integer:
        return False
    if path == "simd" and not simd.has_simd_path(unit):
        raise InputError(f"{unit} has no SIMD path")
    if path == "auto" and unit.custom:
        return _LEDGER.is_worth_compiling(unit, work) and simd.has_simd_path(unit)
    return True


def _is_one_tile(d: Array, work: int, threads: int | None) -> bool:
    if d.ndim > 3:
        return False
    if work < _WORTH_THREADS:
        return True
    return threads == 1 and work <= _TILE_WORK and d.size <= _TILE_OUTPUTS


def _promoted_piece_by_piece(
    unit: Unit, operands: Operands, c: Array, threads: int | None, path: Path
) -> Array:
    """Promotion for the kernels that do not have it built in."""
    assert operands.promotion
    factors_a, factors_b, interval = operands.promotion
    plain, everything = operands._replace(promotion=None), slice(None)
    zeros = np.broadcast_to(np.zeros((), unit.c_format.word_dtype), c.shape)
    totals = c
    for index, ks in enumerate(spans(operands.a.shape[-1], interval)):
        part = plain.select(..., everything, everything, ks)
        words = multiply(unit, part, zeros, threads=threads, path=path)
        with ieee_mode(), np.errstate(all="ignore"):
            piece = words.view(unit.d_format.dtype).astype(np.float32)
            factor = factors_a[..., index, None] * factors_b[..., None, index, :]
        # Each output's multiply-add is a product of its own, of 1 x 1 matrices.
        x, y, z = (array.view(np.uint32)[..., None, None] for array in (piece, factor, totals))
        totals = multiply(_PROMOTER, Operands(x, y), z, threads=threads)[..., 0, 0]
    return np.where(FP32.is_nan(totals), np.uint32(promoted_nan(unit)), totals)


def _run_simd(unit: Unit, operands: Operands, c: Array, d: Array) -> None:
    with ieee_mode():
        simd.run(unit, operands, c, d)
    if not unit.datapath.nans or operands.totals_format(unit):
        return
    # The SIMD path knows where a result is NaN, but not its payload.
    is_nan = unit.d_format.is_nan(d)
    if is_nan.any():
        if d.ndim == 2:
            operands, c, d, is_nan = operands.map(lambda x: x[None]), c[None], d[None], is_nan[None]
        _run_general(unit, operands, c, d, is_nan)


def _run_general(unit: Unit, operands: Operands, c: Array, d: Array, wanted: Array | None = None) -> None:
    # This imports Numba, which the SIMD path does without.
    from mxemu.kernels.general import run

    with ieee_mode():
        run(unit, operands, c, d, np.broadcast_to(True, d.shape) if wanted is None else wanted)


def _run_tiles(unit: Unit, whole: _Batched, is_vectorised: bool, threads: int | None) -> None:
    run = _run_simd if is_vectorised else _run_general
    cost = whole.work if is_vectorised else whole.work * _GENERAL_SLOWDOWN
    threads_repaid = max(2 * (cost // _WORTH_THREADS), 1)
    threads = min(threads or available_cpus(), threads_repaid)
    run_all(lambda tile: run(unit, *tile), _tiles(whole, threads), threads)


def _tiles(whole: _Batched, threads: int) -> Iterator[_Batched]:
    """Tiles with one batch axis. K is never split: its order decides the bits."""
    *batch_shape, rows, columns = whole.d.shape
    depth = whole.operands.a.shape[-1]
    tile_rows, tile_columns = min(rows, TILE_ROWS), min(columns, TILE_COLUMNS)
    share = min(_TILE_WORK, math.ceil(whole.work / threads))
    if tile_rows * tile_columns * depth > share and math.prod(batch_shape) < threads:
        # Otherwise some threads might get no tile.
        tile_rows = min(tile_rows, math.ceil(rows / threads))
    tile_batch = max(share // (tile_rows * tile_columns * depth), 1)
    for stack in _stacks(whole):
        batches = spans(len(stack.d), tile_batch)
        for place in product(batches, spans(rows, tile_rows), spans(columns, tile_columns)):
            yield _Batched(stack.operands.select(*place, slice(0, depth)), stack.c[place], stack.d[place])


def _stacks(whole: _Batched) -> Iterator[_Batched]:
    """Views with one batch axis, as long as the strides allow. Broadcast operands are never copied."""
    arrays = [*whole.operands.arrays(), whole.c, whole.d]
    shape = _merged_batch_shape(arrays)
    arrays = [x.reshape(*shape, *x.shape[-2:]) for x in arrays]
    if len(shape) > 1:
        arrays = [np.moveaxis(x, shape.index(max(shape)), -3) for x in arrays]
    for index in product(*map(range, arrays[0].shape[:-3])):
        *operands, c, d = (x[index] for x in arrays)
        yield _Batched(whole.operands.with_arrays(operands), c, d)


def _merged_batch_shape(arrays: list[Array]) -> list[int]:
    """The batch shape, with neighbouring axes merged wherever every array can merge them without a copy."""
    merged, previous = [1], None
    for axis, size in enumerate(arrays[0].shape[:-2]):
        if size == 1:
            continue
        if previous is None or all(x.strides[previous] == x.strides[axis] * size for x in arrays):
            merged[-1] *= size
        else:
            merged.append(size)
        previous = axis
    return merged
