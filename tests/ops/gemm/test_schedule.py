"""Every field of a plan, against the slow model and against cuBLASLt."""

import numpy as np
import pytest

import mxemu
from mxemu import Plan, gemm
from mxemu.testing import assert_bitwise
from tests.ops.gemm.data import factors, operands
from tests.ops.gemm.recorded import recorded_calls
from tests.ops.gemm.slow import slow_gemm

HOPPER = mxemu.unit("h100", "bf16")
UNITS = [
    HOPPER,
    mxemu.unit("rtx4060", "e4m3"),
    mxemu.unit("h100", "e4m3", instruction="mma.sync"),
    mxemu.unit("a100", "fp16", acc="fp16"),
    mxemu.unit("v100", "fp16", acc=("fp16", "fp32")),
    mxemu.unit("h100", "tf32"),
    mxemu.unit("mi300x", "tf32"),
    mxemu.unit("mi300x", "fp8"),
    mxemu.unit("mi250x", "fp16"),
    mxemu.unit("mi100", "bf16"),
    mxemu.unit("mi300x", "fp32"),
]


def test_every_recorded_cublaslt_call_replays(hardware):
    calls = recorded_calls(hardware)
    for call in calls:
        assert_bitwise(gemm(call.a, call.b, call.fmt, "rtx4060", plan=call.plan, **call.keywords), call.d)
    assert (len(calls), sum(call.d.size for call in calls)) == (2080, 1_550_740)


SPLIT = Plan(splits=5, tile=32)
CHANGES = [
    (Plan(), {"splits": 2}),
    (Plan(), {"promote_every": 48}),
    (Plan(), {"remainder": "first"}),
    (Plan(), {"rotate": 128}),
    (SPLIT, {"splits": 4}),
    (SPLIT, {"tile": 48}),
    (SPLIT, {"assign": "interleaved"}),
    (SPLIT, {"merge": "pairwise"}),
    (SPLIT, {"partials": "bf16"}),
    (SPLIT, {"partials": "fp16"}),
    (SPLIT, {"running_sum": "bf16"}),
    (SPLIT, {"promote_every": 16}),
    (SPLIT, {"remainder": "first"}),
    (SPLIT, {"rotate": 32}),
]


@pytest.mark.parametrize(("base", "change"), CHANGES, ids=str)
def test_a_field_changes_the_bits_as_the_slow_model_says(base, change):
    a, b = operands("bf16", 3, 300, 4)
    plan = base.replace(**change)
    result = gemm(a, b, "bf16", "h100", plan=plan)
    assert_bitwise(result, slow_gemm(a, b, HOPPER, plan))
    assert (result != gemm(a, b, "bf16", "h100", plan=base)).any()


def random_plan(random):
    def one_of(*choices):
        return choices[random.integers(len(choices))]

    tile = one_of(32, 64, 96)
    return Plan(
        splits=one_of(1, 2, 3, 4, 5, 6, 7, 12),
        tile=tile,
        assign=one_of("contiguous", "interleaved"),
        merge=one_of("serial", "pairwise"),
        partials=one_of(None, None, None, "fp16", "bf16"),
        running_sum=one_of(None, None, None, "fp16", "bf16"),
        promote_every=one_of(None, None, 32, 64, 128),
        remainder=one_of("last", "first"),
        rotate=tile * one_of(0, 0, 1, 2, 7),
        input_rounding=one_of(None, "rz", "rna", "rne"),
    )


@pytest.mark.parametrize("unit", UNITS, ids=str)
def test_random_plans_equal_the_slow_model(unit):
    random = np.random.default_rng(UNITS.index(unit))
    for seed, k in enumerate([0, 1, 31, 64, 65, *random.integers(66, 400, 9)]):
        a, b = operands(unit.a_format, 2, k, 2, seed)
        plan = random_plan(random)
        assert_bitwise(gemm(a, b, None, unit, plan=plan), slow_gemm(a, b, unit, plan))


def test_fp64_is_merged_and_scaled_in_fp64():
    a, b = operands("fp64", 2, 150, 3)
    plan, terms = Plan(splits=3, merge="pairwise"), {"alpha": 0.1, "beta": 1 / 3, "c": a[:, :3], "bias": b[0]}
    expected = slow_gemm(a, b, mxemu.unit("h100", "fp64"), plan, **terms)
    assert_bitwise(gemm(a, b, "fp64", "h100", plan=plan, **terms), expected)


@pytest.mark.parametrize("plan", [Plan(promote_every=32), Plan(splits=3, tile=32, partials="fp16")], ids=str)
def test_infinities_nans_and_subnormals_pass_through_a_plan(plan):
    a, b = operands("bf16", 5, 96, 3)
    a[0, 5], a[1, 5], a[1, 70], a[2, 40] = np.inf, np.inf, -np.inf, np.nan
    a[3] *= a.dtype.type(2.0**-130)
    a[4] *= a.dtype.type(2.0**118)
    assert_bitwise(gemm(a, b, "bf16", "h100", plan=plan), slow_gemm(a, b, HOPPER, plan))


def test_input_rounding_settles_ties_as_its_name_says():
    a = np.float32([[1 + 2**-11], [1 + 3 * 2**-11], [-1 - 2**-11], [1 + 2**-11 + 2**-23]])

    def ulps(rounding):
        d = gemm(a, [[1]], "tf32", "h100", plan=Plan(input_rounding=rounding))
        return ((abs(d[:, 0]) - 1) * 2**10).tolist()

    assert ulps(None) == ulps("rz") == [0, 1, 0, 0]
    assert ulps("rna") == [1, 2, 1, 1]
    assert ulps("rne") == [0, 2, 0, 1]


def test_the_plain_plan_is_one_chain_of_mfma():
    a, b = operands("bf16", 40, 333, 50)
    assert_bitwise(gemm(a, b, "bf16", "mi300x"), mxemu.mfma(a, b, None, "bf16", "mi300x"))


@pytest.mark.parametrize("threads", [1, 3])
def test_a_product_of_many_tiles_equals_the_slow_model_at_its_corners(threads):
    unit, plan = UNITS[1], Plan(splits=3, assign="interleaved", merge="pairwise", promote_every=128)
    a, b = operands("e4m3", 300, 900, 530)
    terms = {"scale_a": factors(300, 1), "scale_b": factors(1, 530), "c": factors(300, 530)}
    result = gemm(a, b, None, unit, plan=plan, threads=threads, **terms)
    rows, columns = [0, 256, 299], [0, 511, 529]
    corners = {name: np.broadcast_to(x, result.shape)[rows][:, columns] for name, x in terms.items()}
    assert_bitwise(result[rows][:, columns], slow_gemm(a[rows], b[:, columns], unit, plan, **corners))


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [((2, 1, 3, 200), (4, 200, 5)), ((200,), (2, 200, 5)), ((2, 3, 200), (200,)), ((200,), (200,))],
)
def test_batches_and_vectors_follow_matmul(a_shape, b_shape):
    random, plan = np.random.default_rng(0), Plan(splits=3, promote_every=32)
    a, b = (mxemu.cast(random.standard_normal(shape), "bf16") for shape in (a_shape, b_shape))
    c = factors(*(np.ones(a_shape) @ np.ones(b_shape)).shape)

    def one_output(row, column):
        return gemm(row[None], column[:, None], "bf16", "h100", plan=plan)[0, 0]

    rows, columns = np.atleast_2d(a)[..., :, None, :], (b[:, None] if b.ndim == 1 else b).mT[..., None, :, :]
    expected = np.vectorize(one_output, signature="(k),(k)->()")(rows, columns).reshape(c.shape) + c
    assert_bitwise(gemm(a, b, "bf16", "h100", plan=plan, c=c), expected)


@pytest.mark.parametrize(("m", "n"), [(0, 3), (3, 0)])
def test_an_empty_result_has_its_shape_and_format(m, n):
    result = gemm(*operands("bf16", m, 200, n), "bf16", "h100", plan=SPLIT, alpha=2, out="bf16")
    assert (result.shape, result.dtype.name) == ((m, n), "bfloat16")
