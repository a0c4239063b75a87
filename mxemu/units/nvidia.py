"""NVIDIA's tensor cores: which instructions each generation has, and their rules."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from mxemu.formats import BF16, E2M1, E2M3, E3M2, E4M3, E5M2, FP16, FP32, FP64, TF32, UE4M3, UE8M0, Format
from mxemu.units.record import Scaling, Shape, Unit
from mxemu.units.rules import FmaRule, FusedRule, GroupedRule, LoweredRule, Rule

_NAN = 0x7FFFFFFF

_FIRST = FusedRule(step=4, align_bits=23, exponent_floor=-131, nan=_NAN)
_SECOND = FusedRule(step=8, align_bits=24, exponent_floor=-132, nan=_NAN)
_THIRD = FusedRule(step=16, align_bits=25, exponent_floor=-133, nan=_NAN)
_ADA_FP8 = replace(_SECOND, step=16, align_bits=13, result_bits=13)
_HOPPER_FP8 = replace(_THIRD, step=32, align_bits=13, result_bits=13)
_NARROW = replace(_THIRD, step=32)
_LOWERED = LoweredRule(step=32, align_bits=25, exponent_floor=-133, nan=_NAN)
_GROUPED = GroupedRule(step=64, align_bits=35, exponent_floor=-139, nan=_NAN)
_FMA = FmaRule(nan=0xFFF8000000000000)

_Pairs = tuple[tuple[Format, Format], ...]
_FP16: _Pairs = ((FP16, FP16),)
_BF16: _Pairs = ((BF16, BF16),)
_TF32: _Pairs = ((TF32, TF32),)
_FP64: _Pairs = ((FP64, FP64),)
_FP4: _Pairs = ((E2M1, E2M1),)
_FP8: _Pairs = tuple(product((E4M3, E5M2), (E4M3, E5M2)))
_UP_TO_8_BITS: _Pairs = tuple(product((E4M3, E5M2, E3M2, E2M3, E2M1), (E4M3, E5M2, E3M2, E2M3, E2M1)))

_SINGLE: _Pairs = ((FP32, FP32),)
_SINGLE_OR_HALF: _Pairs = (*_SINGLE, (FP16, FP16))

_MX = (Scaling(UE8M0, 32),)
_FP4_SCALES = (*_MX, Scaling(UE8M0, 16), Scaling(UE4M3, 16))


class _Row(NamedTuple):
    instruction: str
    shape: Shape
    inputs: _Pairs
    rule: Rule
    accumulators: _Pairs = _SINGLE
    scalings: tuple[Scaling | None, ...] = (None,)
    blocks: int = 1


def _mma(k: int, inputs: _Pairs, rule: Rule, accumulators: _Pairs = _SINGLE, m: int = 16) -> _Row:
    return _Row(f"mma.sync.m{m}n8k{k}", Shape(m, 8, k), inputs, rule, accumulators)


def _wmma_fp16(rule: Rule) -> _Row:
    return _Row("wmma", Shape(16, 16, 16), _FP16, rule, _SINGLE_OR_HALF)


def _since_ampere(rule: FusedRule) -> list[_Row]:
    tf32 = replace(rule, step=rule.step // 2)
    return [
        *(_mma(k, _FP16, rule, _SINGLE_OR_HALF) for k in (16, 8)),
        *(_mma(k, _BF16, rule) for k in (16, 8)),
        *(_mma(k, _TF32, tf32) for k in (8, 4)),
        _wmma_fp16(rule),
        _Row("wmma", Shape(16, 16, 16), _BF16, rule),
        _Row("wmma", Shape(16, 16, 8), _TF32, replace(rule, step=4)),
        _mma(4, _FP64, _FMA, _FP64, m=8),
    ]


def _warpgroup(name: str, narrow_inputs: _Pairs, narrow_rule: Rule) -> list[_Row]:
    """wgmma and tcgen05.mma. They come in many M and N, which never change bits; we list the smallest."""
    return [
        _Row(name, Shape(64, 8, 16), _FP16, _THIRD, _SINGLE_OR_HALF),
        _Row(name, Shape(64, 8, 16), _BF16, _THIRD),
        _Row(name, Shape(64, 8, 8), _TF32, _THIRD),
        _Row(name, Shape(64, 8, 32), narrow_inputs, narrow_rule, _SINGLE_OR_HALF),
    ]


def _mma_fp8(rule: Rule) -> list[_Row]:
    return [_mma(k, _FP8, rule, _SINGLE_OR_HALF) for k in (32, 16)]


_M8N8K4 = _mma(4, _FP16, _FIRST, _SINGLE_OR_HALF, m=8)._replace(blocks=4)
_SINCE_HOPPER = [*(_mma(k, _FP64, _FMA, _FP64) for k in (16, 8, 4)), *_since_ampere(_THIRD)]

_TABLE = {
    "volta": [_M8N8K4._replace(accumulators=(*_SINGLE_OR_HALF, (FP16, FP32))), _wmma_fp16(_FIRST)],
    "turing": [_mma(8, _FP16, _SECOND, _SINGLE_OR_HALF), _M8N8K4, _wmma_fp16(_SECOND)],
    "ampere": _since_ampere(_SECOND),
    "ada": [*_since_ampere(_SECOND), *_mma_fp8(_ADA_FP8)],
    "hopper": [*_warpgroup("wgmma", _FP8, _HOPPER_FP8), *_SINCE_HOPPER, *_mma_fp8(_LOWERED)],
    "blackwell": [
        *_warpgroup("tcgen05.mma", _UP_TO_8_BITS, _NARROW),
        _Row("tcgen05.mma", Shape(128, 8, 64), _FP4, _GROUPED, scalings=_FP4_SCALES),
        _Row("tcgen05.mma", Shape(128, 8, 32), _UP_TO_8_BITS[:-1], _NARROW, scalings=_MX),
        _Row("tcgen05.mma.k32", Shape(128, 8, 32), _FP4, _NARROW, scalings=_MX),
        *_SINCE_HOPPER,
        *_mma_fp8(_LOWERED),
    ],
    "rtx-blackwell": [
        *_SINCE_HOPPER,
        _mma(32, _UP_TO_8_BITS, _NARROW, _SINGLE_OR_HALF),
        _mma(16, _FP8, _NARROW, _SINGLE_OR_HALF),
        _mma(64, _FP4, _GROUPED)._replace(scalings=_FP4_SCALES),
        _mma(32, _UP_TO_8_BITS, _NARROW)._replace(scalings=_MX),
    ],
}


def _for_result(rule: Rule, result: Format) -> Rule:
    """An fp16 result is rounded to nearest, and its floor lies as far below emin as fp32's does."""
    if result != FP16 or not isinstance(rule, FusedRule):
        return rule
    floor = rule.exponent_floor - FP32.emin + FP16.emin
    return replace(rule, rounding="rne", result_bits=FP16.fraction_bits, exponent_floor=floor, nan=0x7FFF)


def units(arch: str) -> Iterator[Unit]:
    """Every unit of an architecture. For given formats, the default comes first."""
    for row in _TABLE[arch]:
        for c, d in row.accumulators:
            rule = _for_result(replace(row.rule, step=min(row.rule.step, row.shape.k)), d)
            for (a, b), scaling in product(row.inputs, row.scalings):
                yield Unit(
                    arch=arch,
                    instruction=row.instruction,
                    a_format=a,
                    b_format=b,
                    c_format=c,
                    d_format=d,
                    shape=row.shape,
                    blocks=row.blocks,
                    scaling=scaling,
                    rule=rule,
                    custom=False,
                )
