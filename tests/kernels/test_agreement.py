"""The reference, the general kernel and the SIMD path give the same words."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mxemu
from mxemu.formats import FP32
from mxemu.kernels.engine import multiply
from mxemu.kernels.operands import Operands, Scales
from mxemu.kernels.simd import guard
from mxemu.kernels.simd.program import has_simd_path
from mxemu.units.architectures import all_units
from tests.kernels.operands import (
    ACCUMULATOR_EDGES,
    AIMS,
    OPERAND_EDGES,
    aimed_operands,
    made_up_unit,
    reference_word,
)


def distinct(units):
    """One unit of those that differ only in their names and in M and N, which no kernel reads."""
    return list({(u.rule, u.formats_label, u.scaling, u.shape.k): u for u in reversed(list(units))}.values())[
        ::-1
    ]


def assert_agreement(unit, operands, c, *, sampled, note=""):
    general = multiply(unit, operands, c, path="general")
    if has_simd_path(unit):
        simd = multiply(unit, operands, c, path="simd")
        assert np.array_equal(simd, general), f"{note}: SIMD differs at {np.argwhere(simd != general)[:3]}"
    for flat in np.linspace(0, general.size - 1, sampled).astype(int):
        place = np.unravel_index(flat, general.shape)
        assert general[place] == reference_word(unit, operands, c, *place), f"{note}: at {place}"


@pytest.mark.parametrize("unit", distinct(all_units()), ids=str)
@settings(max_examples=2)
@given(seed=st.integers(0, 2**32), instructions=st.integers(1, 3), short=st.integers(0, 3))
def test_every_catalogued_unit(unit, seed, instructions, short):
    assert has_simd_path(unit)
    k = max(instructions * unit.shape.k - short, 1)
    seed += sum(str(unit).encode())
    for aim in AIMS:
        # Small blocks, so that many stay within the guard; several, so that some do not.
        assert_agreement(unit, *aimed_operands(unit, aim, seed, 6, 3, 5, k), sampled=2, note=aim)
        # Whole blocks over several chunks of k: only without idle lanes can a block be skipped.
        assert_agreement(unit, *aimed_operands(unit, aim, seed, 2, 1, 32, 128 + k), sampled=0, note=aim)


@pytest.mark.parametrize("seed", range(70))
def test_made_up_units(seed):
    unit = made_up_unit(seed)
    for aim in AIMS:
        operands, c = aimed_operands(unit, aim, seed, 8, 3, 5, 2 * unit.shape.k - seed % 2)
        assert_agreement(unit, operands, c, sampled=3, note=f"{unit.rule}, {aim}")
        operands, c = aimed_operands(unit, aim, seed, 2, 1, 32, 200)
        assert_agreement(unit, operands, c, sampled=0, note=f"{unit.rule}, {aim}")


LAYOUT_UNITS = [
    mxemu.unit("h100", "bf16"),
    mxemu.unit("v100", "fp16", acc=("fp16", "fp32")),
    mxemu.unit("a100", "fp16", acc="fp16"),
    mxemu.unit("b200", "e2m1", scale="ue4m3"),
    mxemu.unit("mi300x", "fp8"),
    mxemu.unit("mi250x", "fp64"),
]


@pytest.mark.parametrize("unit", LAYOUT_UNITS, ids=str)
@pytest.mark.parametrize(
    ("batch", "m", "n", "k"),
    [(70, 1, 1, 70), (1, 67, 2, 300), (1, 1, 67, 300), (2, 33, 35, 129), (1, 259, 515, 3), (1, 2, 3, 5000)],
)
def test_every_way_through_the_driver(unit, batch, m, n, k):
    for aim in ("narrow", "subnormal", "specials"):
        assert_agreement(unit, *aimed_operands(unit, aim, k, batch, m, n, k), sampled=1, note=aim)


@pytest.mark.parametrize("unit", [*LAYOUT_UNITS[2:5], mxemu.unit("h100", "e4m3")], ids=str)
@pytest.mark.parametrize(("batch", "m", "n"), [(40, 1, 1), (2, 35, 3), (2, 3, 35)])
def test_promoted_chains(unit, batch, m, n):
    operands, _ = aimed_operands(unit, "narrow", 0, batch, m, n, 300)
    random = np.random.default_rng(0)
    a, b, c = (random.standard_normal((batch, *shape), np.float32) for shape in ((m, 3), (3, n), (m, n)))
    assert_agreement(unit, operands._replace(promotion=Scales(a, b, 128)), c.view(np.uint32), sampled=0)


@pytest.mark.parametrize("sign", [1, -1])
def test_sixteen_largest_products_do_not_wrap(sign):
    unit, largest = mxemu.unit("h100", "fp16"), np.float16(2 - 2**-10)
    a, b = np.full((1, 2, 16), sign * largest), np.full((1, 16, 2), largest)
    c = np.full((1, 2, 2), sign * 1.5, np.float32)
    operands = Operands(a.view(np.uint16), b.view(np.uint16))
    assert_agreement(unit, operands, c.view(np.uint32), sampled=1)
    # This sum is a multiple of 2^-17 below 2^7, so the one step has nothing to round.
    exact = np.float32(sign * (16 * float(largest) ** 2 + 1.5))
    assert (multiply(unit, operands, c.view(np.uint32), path="simd") == exact.view(np.uint32)).all()


def test_the_aims_lie_on_the_guards_edges():
    rules = [unit.rule for unit in (*all_units(), mxemu.unit("h100", "bf16").replace(align_rounding="ru"))]
    assert {guard.operand_window(rule) for rule in rules} == {abs(edge) for edge in OPERAND_EDGES}
    edges = {np.log2(edge) for rule in rules for edge in guard.accumulator_window(rule)}
    assert edges | {guard.LOWEST_BIT} == set(ACCUMULATOR_EDGES)


@pytest.mark.parametrize("unit", [mxemu.unit(arch, "bf16") for arch in ("h100", "mi100", "mi300x")], ids=str)
def test_a_chain_that_leaves_the_guard_and_returns(unit):
    operands, c = aimed_operands(unit, "narrow", 0, 1, 4, 4, 512)
    huge = mxemu.to_bits(mxemu.cast(2.0**60, "bf16"))
    operands.a[..., 100], operands.b[:, 100] = huge, huge
    operands.a[..., 300], operands.b[:, 300] = huge | unit.a_format.sign_mask, huge
    assert_agreement(unit, operands, c, sampled=2)
    assert not FP32.is_nan(multiply(unit, operands, c)).any()
