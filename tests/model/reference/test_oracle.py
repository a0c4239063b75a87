"""The named rules' trees compute what the rules say."""

import pytest

from mxemu.model.reference.chain import dot
from mxemu.model.units.architectures import all_units
from tests.kernels.operands import AIMS, aimed_operands, dot_operands, made_up_unit
from tools.oracle import Oracle

# AMX and Arm have trees and no named rule. They are held to Intel's description and to QEMU instead.
FLOAT_UNITS = [unit for unit in all_units() if unit.rule.family not in ("integer", "tree")]
ONE_OF_EACH = {(u.rule, u.a_format.bits, u.c_format, u.d_format, u.scaling): u for u in FLOAT_UNITS}


def disagreements(unit, seed, count):
    for aim in AIMS:
        operands, c = aimed_operands(unit, aim, seed, count, 1, 1, unit.step + min(unit.step, 3))
        for t in range(count):
            a, b, scales = dot_operands(operands, t, 0, 0)
            ours, theirs = dot(unit, a, b, c[t, 0, 0], **scales), Oracle(unit).dot(a, b, c[t, 0, 0], **scales)
            if ours != theirs:
                yield aim, t, hex(ours), hex(theirs)


@pytest.mark.parametrize("count", [1, pytest.param(8, marks=pytest.mark.slow)])
@pytest.mark.parametrize("unit", ONE_OF_EACH.values(), ids=str)
def test_catalogued_rules(unit, count):
    assert list(disagreements(unit, count, count)) == []


@pytest.mark.parametrize(
    "seed", [*range(44), *(pytest.param(n, marks=pytest.mark.slow) for n in range(44, 440))]
)
def test_rules_with_other_numbers(seed):
    unit = made_up_unit(seed)
    assert list(disagreements(unit, seed, 2)) == [], unit.rule
