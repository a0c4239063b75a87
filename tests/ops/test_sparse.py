"""Sparse instructions through `mfma` and `dot`."""

import dataclasses

import numpy as np
import pytest
import torch

import mxemu


def sparse(arch, fmt, **options):
    return mxemu.unit(arch, fmt, instruction="sparse", **options)


def random_kept(random, pattern, rows, k):
    keeps, of, run = pattern
    groups = -(-k // (of * run))
    runs = (
        np.sort(random.random((*rows, groups, of)).argsort()[..., :keeps]) + of * np.arange(groups)[:, None]
    )
    return (runs[..., None] * run + np.arange(run)).reshape(*rows, -1)


@pytest.mark.parametrize(
    "unit",
    [
        sparse("a100", "fp16", acc="fp16"),
        sparse("a100", "tf32"),
        sparse("mi300x", "fp8"),
        sparse("b200", "e4m3", scale="ue8m0"),
        sparse("b200", "e2m1", scale="ue4m3"),
        sparse("rdna4", "int4"),
    ],
    ids=str,
)
@pytest.mark.parametrize("k", [256, 139])
def test_a_sparse_product_is_the_dense_rule_over_the_stored_entries(unit, k):
    random = np.random.default_rng(k)
    kept = random_kept(random, unit.sparsity, (2, 3), k)
    whole = 2 * kept.shape[-1]
    stored = mxemu.cast(2 * random.normal(size=kept.shape) * (kept < k), unit.a_format, saturate=True)
    b = mxemu.cast(random.normal(size=(whole, 5)) * (np.arange(whole) < k)[:, None], unit.b_format)
    a = np.zeros((2, 3, whole), stored.dtype)
    np.put_along_axis(a, kept, stored, -1)
    scales = by_column = {}
    if unit.scaling:
        x, y = mxemu.cast(random.uniform(0.2, 9, (2, 5, -(-k // unit.scaling.block))), unit.scaling.format)
        scales, by_column = {"scale_a": x[:3], "scale_b": y.T}, {"scale_a": x[:3, None], "scale_b": y}
    dense = dataclasses.replace(
        unit,
        sparsity=None,
        custom=True,
        shape=unit.shape._replace(k=unit.shape.k // 2),
        scaling=unit.scaling and unit.scaling._replace(block=unit.scaling.block // 2),
    )
    expected = mxemu.dot(stored[:, :, None], b[kept].mT, 1, None, dense, **by_column)
    formats, options = (unit.a_format, unit.b_format), {"instruction": "sparse", "acc": unit.d_format}
    d = mxemu.mfma(a[..., :k], b[:k], 1, formats, unit.arch, kept=kept, **options, **scales)
    assert d.tobytes() == expected.tobytes()
    d = mxemu.dot(a[:, :, None, :k], b[:k].T, 1, None, unit, kept=kept[:, :, None], **by_column)
    assert d.tobytes() == expected.tobytes()


A100, MI300X = sparse("a100", "fp16"), sparse("mi300x", "fp16")


def test_the_selection_decides_which_infinities_count():
    a, b = [0, 0, 0, 2], [1, np.inf, 1, 3]
    assert mxemu.dot(a, b, None, None, A100) == 6
    assert mxemu.dot(a, b, None, None, A100, kept=[2, 3]) == 6
    assert np.isnan(mxemu.dot(a, b, None, None, A100, kept=[1, 3]))
    assert np.isnan(mxemu.dot(a, [np.inf, 1, 1, 3], None, None, A100))


def test_amd_uses_a_descending_pair_as_given():
    # Neighbouring stored products lie in different groups, and each group is cut to its own largest.
    unit, a, b = sparse("mi300x", "bf8"), [2**15, 32, 0, 0, -(2**15), 32, 0, 0], [2**15, 1, 0, 0] * 2
    assert mxemu.dot(a, b, 0, None, unit, kept=[0, 1, 4, 5]) == 64
    assert mxemu.dot(a, b, 0, None, unit, kept=[1, 0, 4, 5]) == 0


def test_one_kept_serves_every_row_and_tensors_give_tensors():
    a, b = torch.tensor([[0.0, 1, 0, 2], [0, 3, 0, 0]]), torch.arange(8.0).reshape(4, 2)
    assert torch.equal(mxemu.mfma(a, b, None, None, A100, kept=torch.tensor([1, 3])), a @ b)
    assert mxemu.mfma(a[:0], b, None, None, A100).shape == (0, 2)
    assert mxemu.mfma(a[:, :0], b[:0], 7, None, A100, kept=[]).tolist() == [[7, 7], [7, 7]]


@pytest.mark.parametrize(
    ("unit", "a", "kept", "message"),
    [
        (A100, [1, 1, 1, 0], None, "too many for a 2:4 sparse"),
        (A100, [1, 0, np.nan, 0], [0, 1], "k = 2, which kept does not list"),
        (A100, [1, 0, 0, 0], [0], r"kept has shape \(1,\).*stores 2 of its 4"),
        (A100, [1, 0, 0, 0], [[0, 1], [0, 1]], "kept has shape"),
        (A100, [1, 0, 0, 0], [0.0, 1.0], "as an integer"),
        (A100, [1, 0, 0, 0], [0, 4], r"kept\[1\] is 4"),
        (A100, [1, 0, 0, 0], [-1, 0], "from 0 to 3"),
        (A100, [1, 0, 0, 0], [1, 0], "must ascend"),
        (MI300X, [1, 0, 0, 0], [0, 0], "must differ"),
        (sparse("a100", "tf32"), [1, 1, 0, 0], None, "1:2 sparse"),
        (sparse("a100", "int4"), [0] * 8, [1, 2, 4, 5], "aligned pairs"),
        (mxemu.unit("a100", "fp16"), [1, 0, 0, 0], [0, 1], "is dense; ampere has instruction='mma.sp"),
    ],
)
def test_bad_selections_get_one_clear_error(unit, a, kept, message):
    with pytest.raises(mxemu.MxemuError, match=message):
        mxemu.mfma(a, np.ones(len(a)), None, None, unit, kept=kept)
