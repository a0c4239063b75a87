"""A unit's compiled code, and the calls that run it on arrays."""

import ctypes
import math
import struct
import threading
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import numpy as np

from mxemu.formats import FP16, Array, Format
from mxemu.kernels.native import Target, compile_function, host
from mxemu.kernels.operands import Operands, Scales, spans
from mxemu.kernels.parallel import Checkpoint
from mxemu.kernels.simd.blocks import Chain, block_source
from mxemu.kernels.simd.carriers import carrier_nan, narrowed, widened
from mxemu.kernels.simd.driver import MIN_LANES, SCRATCH_BYTES, Job, Walk, copier_source, driver_source
from mxemu.kernels.simd.guard import operand_window, scale_window
from mxemu.kernels.simd.panels import MAX_LANES, Reading, decoder_source
from mxemu.units.record import Unit
from mxemu.units.rules import FmaRule, GroupedRule, LoweredRule, PairwiseRule

_CHUNK = 64
_STRIDE = 8

# Multiply-adds in one call, which Ctrl-C has to wait for.
_CALL_WORK = 1 << 27

_UNUSED_VIEWS = (0,) * 8
_SCALARS = Job._fields.index("c")
_pack_job = struct.Struct(f"{_SCALARS + 2 * 4 + 2 * 15}q").pack
_PROTOTYPE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.c_void_p)


def lanes_of(target: Target) -> int:
    """Two registers of float32 on x86, so that a register of 16-bit exponents covers them."""
    return MAX_LANES if "+avx512bw" in target.features else MIN_LANES


def chain_of(unit: Unit, target: Target, paired: bool) -> Chain:
    stride = unit.rule.step
    if isinstance(unit.rule, FmaRule | PairwiseRule):
        # These steps are so short that loading and storing c would take as long.
        stride *= math.gcd(max(_STRIDE // stride, 1), unit.shape.k // stride)
    block = unit.scaling.block if unit.scaling else 0
    converts_half = "+f16c" in target.features or target.triple.startswith(("aarch64", "arm64"))
    return Chain(
        unit.rule, unit.c_format, unit.d_format, block, stride, lanes_of(target), converts_half, paired
    )


@lru_cache(maxsize=512)
def _compiled(source_of: Callable[..., str], *arguments: Any) -> Any:
    return compile_function(source_of(*arguments), "main", _PROTOTYPE)


class _Program:
    def __init__(self, unit: Unit, paired: bool, promoted: bool) -> None:
        self._functions: list[Any] = []
        chain = chain_of(unit, host(), paired)
        self.lanes = chain.lanes
        self.driver = _compiled(
            driver_source, Walk(chain.carrier, self.lanes, paired, chain.scale_block, promoted)
        )
        period = math.lcm(chain.stride, chain.scale_block or 1)
        self.constants = (
            self._address(copier_source),
            self._address(block_source, chain),
            max(_CHUNK // period, 1) * period,
            unit.shape.k,
            int(np.uint64(carrier_nan(unit)).view(np.int64)),
        )
        self.a, self.b = self._readers(unit, "a", unit.a_format), self._readers(unit, "b", unit.b_format)

    def _address(self, source_of: Callable[..., str], *arguments: Any) -> int:
        # The program keeps its machine code alive, whatever the cache drops.
        self._functions.append(_compiled(source_of, *arguments))
        return ctypes.cast(self._functions[-1], ctypes.c_void_p).value or 0

    def _readers(self, unit: Unit, name: str, fmt: Format) -> tuple[int, int, int]:
        rule, scale_decoder = unit.rule, 0
        emin = (
            None if isinstance(rule, GroupedRule) else (FP16 if isinstance(rule, LoweredRule) else fmt).emin
        )
        reading = Reading(fmt, emin, name in rule.flush, operand_window(rule))
        if scaling := unit.scaling:
            scales = Reading(scaling.format, scaling.format.emin, False, scale_window(rule, fmt))
            scale_decoder = self._address(decoder_source, scales, self.lanes)
        return self._address(decoder_source, reading, self.lanes), scale_decoder, fmt.word_dtype.itemsize


_program = lru_cache(maxsize=256)(_Program)


class _Scratch(threading.local):
    def __init__(self) -> None:
        self._memory = np.empty(SCRATCH_BYTES + 64, np.uint8)
        self.address = -(-self._memory.ctypes.data // 64) * 64


_scratch = cache(_Scratch)


def run(unit: Unit, operands: Operands, c: Array, d: Array, checkpoint: Checkpoint) -> None:
    """Set the words d[t, i, j], with the default word for any NaN. Small products may leave out t."""
    if c.itemsize == 2:
        c = widened(c, unit.c_format)
    if d.itemsize == 2:
        singles = np.empty(d.shape, np.uint32)
        run(unit, operands, c, singles, checkpoint)
        d[...] = narrowed(singles, unit)
        return
    depth = operands.a.shape[-1]
    if d.size * depth <= _CALL_WORK >> 5:
        checkpoint()
        _call(unit, operands, c, d, opens_chain=True)
        return
    # A narrow product leaves most lanes idle, and takes as long as if it filled them.
    lanes, period = max(d.size, len(d) * MAX_LANES), operands.period(unit)
    everything = slice(None)
    for ks in spans(depth, max(_CALL_WORK // lanes // period, 1) * period):
        checkpoint()
        part = operands.select(everything, everything, everything, ks)
        _call(unit, part, d if ks.start else c, d, opens_chain=ks.start == 0)


def _call(unit: Unit, operands: Operands, c: Array, d: Array, *, opens_chain: bool) -> None:
    batch, rows, columns = (1, *d.shape)[-3:]
    promotion = operands.promotion
    paired = rows == columns == 1 and batch > 1
    program = _program(unit, paired, bool(promotion))

    # Each array's axes in the order of a view's strides. None stands for a stride of 0.
    along_a, along_b, along_d = (_A, _B, _B)
    if paired:
        along_a, along_b, along_d = _PAIRED_A, _PAIRED_B, _PAIRED_B
        batch, columns = 1, batch
    a = (*program.a, *_view(operands.a, along_a), *_scale_views(operands, 0, along_a))
    b = (*program.b, *_view(operands.b, along_b), *_scale_views(operands, 1, along_b))
    if columns < min(rows, program.lanes):
        # Every rule treats a and b alike, so the lanes can run along the longer side.
        a, b, rows, columns, along_d = b, a, columns, rows, _A

    sizes = opens_chain, batch, rows, columns, operands.a.shape[-1], promotion.block if promotion else 0
    job = _pack_job(*program.constants, *sizes, *_view(c, along_d), *_view(d, along_d), *a, *b)
    program.driver(job, _scratch().address)


_Axes = tuple[int, int, int]
_A, _B, _PAIRED_A, _PAIRED_B = (-3, -1, -2), (-3, -2, -1), (0, -1, -3), (0, -2, -3)


def _view(x: Array, axes: _Axes) -> tuple[int, int, int, int]:
    strides = (0, *x.strides)
    return x.ctypes.data, strides[axes[0]], strides[axes[1]], strides[axes[2]]


def _scale_views(operands: Operands, side: int, axes: _Axes) -> tuple[int, ...]:
    def view(scales: Scales | None) -> tuple[int, ...]:
        return _view((scales.a, scales.b)[side], axes) if scales else _UNUSED_VIEWS[:4]

    if not (operands.scales or operands.promotion):
        return _UNUSED_VIEWS
    return *view(operands.scales), *view(operands.promotion)
