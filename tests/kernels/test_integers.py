"""Integer units against plain integer arithmetic."""

import numpy as np
import pytest

import mxemu
from mxemu.kernels.engine import multiply
from mxemu.kernels.operands import Operands
from mxemu.model.reference.chain import dot
from mxemu.model.units.architectures import all_units
from tests.kernels.operands import dot_operands, raw_words
from tools.oracle import integer_dot

WRAPPING = {(u.rule, u.a_format, u.b_format, u.sparsity): u for u in all_units() if u.d_format.is_integer}
UNITS = [*WRAPPING.values(), *(u.replace(overflow="saturate") for u in WRAPPING.values() if u.can_saturate)]


@pytest.mark.parametrize("unit", UNITS, ids=lambda unit: f"{unit} {unit.overflow}")
def test_sums_near_the_limits(unit):
    random, k = np.random.default_rng(0), 2 * unit.step + 4 - 2 * unit.step % 4
    a, b = raw_words(random, unit.a_format, (1, 3, k)), raw_words(random, unit.b_format, (1, 2 * k, 4))
    operands = Operands(a, b[:, :k])
    if unit.sparsity:
        kept = np.arange(k) // 2 * 4 + random.integers(0, 4, a.shape)
        operands = Operands(a, b, kept=kept.astype(np.uint8))
    reach = int(unit.a_format.largest * unit.b_format.largest)
    c = (2**31 + random.integers(-reach, reach, (1, 3, 4))).astype(np.uint32)
    d = multiply(unit, operands, c)
    for place in np.ndindex(d.shape):
        x, y, _ = dot_operands(operands, *place)
        assert d[place] == integer_dot(unit, x, y, c[place])
    assert d[place] == dot(unit, x, y, c[place])


@pytest.mark.parametrize(("fmt", "value"), [("int8", -128), ("int8", 127), ("uint8", 255)])
def test_a_long_sum_of_the_largest_products_stays_exact(fmt, value):
    k = 200_001
    d = mxemu.mfma(np.full((2, k), value), np.full((k, 2), value), None, fmt, "h100")
    assert (d.view(np.uint32) == k * value * value % 2**32).all()
