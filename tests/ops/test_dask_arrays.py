import dask.array as da
import numpy as np
import pytest
from distributed import Client

import mxemu


def values(seed, shape, fmt="fp32"):
    return mxemu.cast(np.random.default_rng(seed).standard_normal(shape), fmt)


def assert_same(lazy, expected, **how):
    assert isinstance(lazy, da.Array)
    assert (lazy.shape, lazy.dtype) == (expected.shape, expected.dtype)
    assert np.asarray(lazy.compute(**how)).tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    "shapes",
    [
        ((7, 40), (40, 5), (7, 5)),
        ((4, 7, 40), (40, 5), (5,)),
        ((4, 1, 7, 40), (5, 40, 5), (5, 7, 1)),
        ((40,), (4, 40, 5), (4, 1)),
        ((4, 7, 40), (40,), (7,)),
        ((40,), (40,), ()),
        ((7, 0), (0, 5), (1, 5)),
        ((0, 40), (40, 5), ()),
    ],
)
@pytest.mark.parametrize("lazy", ["abc", "a", "b", "c"])
def test_chunks_never_change_a_bit(shapes, lazy):
    arrays = [values(seed, shape) for seed, shape in enumerate(shapes)]
    chunked = [
        da.from_array(x, chunks=size) if name in lazy else x
        for name, x, size in zip("abc", arrays, (3, 2, 4), strict=True)
    ]
    assert_same(mxemu.mfma(*chunked, "bf16", "h100"), mxemu.mfma(*arrays, "bf16", "h100"))


def test_chunks_stay_along_batch_m_and_n():
    d = mxemu.mfma(
        da.ones((4, 6, 50), chunks=(1, 3, 7)), da.ones((50, 8), chunks=(9, 4)), None, "fp16", "a100"
    )
    assert d.chunks == ((1, 1, 1, 1), (3, 3), (4, 4))


def test_nothing_is_computed_early():
    a = da.ones((4, 4)).map_blocks(lambda block: 1 / 0, meta=np.empty((0, 0)))
    d = mxemu.mfma(a, a, 1.5, "fp16", "a100")
    with pytest.raises(ZeroDivisionError):
        d.compute()


def test_products_on_two_units_stay_apart_in_one_graph():
    a, b = values(0, (6, 300)), values(1, (300, 6))
    archs = ("h100", "mi300x", mxemu.unit("h100", "fp16").replace(align_bits=16))
    lazy = da.stack([mxemu.mfma(da.from_array(a, chunks=3), b, None, "fp16", arch) for arch in archs])
    assert_same(lazy, np.stack([mxemu.mfma(a, b, None, "fp16", arch) for arch in archs]))


def test_block_scales_follow_their_rows_and_columns():
    a, b = values(0, (6, 70), "e4m3"), values(1, (70, 5), "e4m3")
    scale_a, scale_b = (mxemu.cast(np.exp(values(2, shape)), "ue8m0") for shape in ((6, 3), (3, 5)))
    expected = mxemu.mfma(a, b, None, "e4m3", "b200", scale_a=scale_a, scale_b=scale_b)
    a, b, scale_b = (da.from_array(x, chunks=2) for x in (a, b, scale_b))
    assert_same(mxemu.mfma(a, b, None, "e4m3", "b200", scale_a=scale_a, scale_b=scale_b), expected)


def test_a_unit_file_is_read_at_once(tmp_path):
    unit, a = mxemu.unit("h100", "fp16").replace(align_bits=12), values(0, (8, 8))
    unit.save(tmp_path / "unit.json")
    lazy = mxemu.mfma(da.from_array(a, chunks=4), a, None, None, tmp_path / "unit.json")
    (tmp_path / "unit.json").unlink()
    assert_same(lazy, mxemu.mfma(a, a, None, None, unit))


@pytest.mark.parametrize(
    ("fmt", "arch", "acc"),
    [
        ("bf16", "mi250x", None),
        ("e4m3fnuz", "mi300x", None),
        ("tf32", "a100", None),
        ("fp16", "h100", "fp16"),
    ],
)
@pytest.mark.slow
def test_worker_processes_give_the_same_bits(cluster, fmt, arch, acc):
    a, b, unit = values(0, (2, 9, 50), fmt), values(1, (50, 7), "fp64"), mxemu.unit(arch, fmt, acc=acc)
    lazy = mxemu.mfma(da.from_array(a, chunks=(1, 4, 20)), da.from_array(b, chunks=4), 0.25, None, unit)
    with Client(cluster, set_as_default=False) as client:
        assert_same(lazy, mxemu.mfma(a, b, 0.25, None, unit), scheduler=client)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"b": np.ones((5, 4))}, "must agree on K"),
        ({"b": None}, "real numbers, not None"),
        ({"c": np.ones(3)}, "does not broadcast"),
        ({"a": da.ones((4, 4), dtype=complex)}, "real numbers"),
        ({"a": da.ones((4, 4))[da.ones(4) > 0]}, "compute_chunk_sizes"),
        ({"arch": "v100"}, "no instruction for bf16"),
        ({"scale_a": np.ones((4, 1))}, "both scale_a and scale_b"),
        ({"threads": 0}, "positive integer"),
    ],
)
def test_bad_input_fails_at_the_call(changes, message):
    arguments = {"a": da.ones((4, 4)), "b": np.ones((4, 4)), "c": None, "fmt": "bf16", "arch": "h100"}
    with pytest.raises(mxemu.MxemuError, match=message):
        mxemu.mfma(**arguments | changes)
