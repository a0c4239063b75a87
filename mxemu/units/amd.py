"""AMD's matrix cores: which MFMA instructions each CDNA generation has, and their rules."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from mxemu.formats import BF16, E4M3, E4M3FNUZ, E5M2, E5M2FNUZ, FP16, FP32, FP64, TF32, Format
from mxemu.units.record import Shape, Unit
from mxemu.units.rules import ExactRule, FmaRule, LateAddRule, PairwiseRule, Rule

_NAN = 0xFFC00000

# M, N, K and the number of independent blocks.
_Shapes = tuple[tuple[int, int, int, int], ...]
_FP64: _Shapes = ((16, 16, 4, 1), (4, 4, 4, 4))
_FP32: _Shapes = ((16, 16, 4, 1), (32, 32, 2, 1), (32, 32, 1, 2), (16, 16, 1, 4), (4, 4, 1, 16))
_TF32: _Shapes = ((16, 16, 8, 1), (32, 32, 4, 1))
_16_BIT: _Shapes = ((16, 16, 16, 1), (32, 32, 8, 1), (32, 32, 4, 2), (16, 16, 4, 4), (4, 4, 4, 16))
_OLD_BF16: _Shapes = ((16, 16, 8, 1), (32, 32, 4, 1), (32, 32, 2, 2), (16, 16, 2, 4), (4, 4, 2, 16))
_LONG: _Shapes = ((16, 16, 32, 1), (32, 32, 16, 1))


class _Row(NamedTuple):
    suffix: str
    a: Format
    b: Format
    shapes: _Shapes
    rule: Rule


def _eight_bit_rows(fp8: Format, bf8: Format, rule: Rule) -> list[_Row]:
    kinds = {"fp8": fp8, "bf8": bf8}
    return [_Row(f"{a}_{b}", kinds[a], kinds[b], _LONG, rule) for a, b in product(kinds, kinds)]


_FP32_ROW = _Row("f32", FP32, FP32, _FP32, FmaRule(nan=_NAN))
_FP64_ROW = _Row("f64", FP64, FP64, _FP64, FmaRule(nan=0xFFF8000000000000))
_LATE_ADD = LateAddRule(step=8, nan=_NAN)
_LATE_ADD_8_BIT = LateAddRule(step=16, groups=2, c_cutoff=25, nan=_NAN)

_TABLE = {
    "cdna1": [
        _Row("f16", FP16, FP16, _16_BIT, ExactRule(step=4, nan=_NAN)),
        _Row("bf16", BF16, BF16, _OLD_BF16, ExactRule(step=2, nan=_NAN)),
        _FP32_ROW,
    ],
    "cdna2": [
        _Row("f16", FP16, FP16, _16_BIT, PairwiseRule(step=4, nan=_NAN)),
        _Row("bf16_1k", BF16, BF16, _16_BIT, PairwiseRule(step=4, nan=_NAN)),
        _Row("bf16", BF16, BF16, _OLD_BF16, PairwiseRule(step=2, nan=_NAN)),
        _FP32_ROW,
        _FP64_ROW,
    ],
    "cdna3": [
        _Row("f16", FP16, FP16, _16_BIT, _LATE_ADD),
        _Row("bf16", BF16, BF16, _16_BIT, _LATE_ADD),
        _Row("xf32", TF32, TF32, _TF32, replace(_LATE_ADD, step=4)),
        *_eight_bit_rows(E4M3FNUZ, E5M2FNUZ, _LATE_ADD_8_BIT),
        _FP32_ROW,
        _FP64_ROW,
    ],
    "cdna4": [
        _Row("f16", FP16, FP16, _LONG + _16_BIT, _LATE_ADD),
        _Row("bf16", BF16, BF16, _LONG + _16_BIT, _LATE_ADD),
        *_eight_bit_rows(E4M3, E5M2, replace(_LATE_ADD_8_BIT, group_run=8, align_bits=13)),
        _FP32_ROW,
        _FP64_ROW,
    ],
}


def units(arch: str) -> Iterator[Unit]:
    """Every unit of an architecture. For given formats, the default comes first."""
    for row in _TABLE[arch]:
        accumulator = FP64 if row.a == FP64 else FP32
        for m, n, k, blocks in row.shapes:
            stem = f"v_mfma_f{accumulator.bits}_{m}x{n}x{k}"
            if arch not in ("cdna1", "cdna2"):
                stem += f"_{blocks}b_" if blocks > 1 else "_"
            yield Unit(
                arch=arch,
                instruction=stem + row.suffix,
                a_format=row.a,
                b_format=row.b,
                c_format=accumulator,
                d_format=accumulator,
                shape=Shape(m, n, k),
                blocks=blocks,
                rule=replace(row.rule, step=min(row.rule.step, k)),
                custom=False,
            )
