"""`device=` on the public calls, through Triton's interpreter, against the same calls on the CPU path."""

import sys

import numpy as np
import pytest
import torch

import mxemu
import mxemu.torch
from mxemu import Plan
from mxemu.errors import InputError, InputTypeError, MissingExtraError
from mxemu.kernels import gpu
from mxemu.kernels.gpu import guarded, product, sources, steps
from mxemu.ops import arrays

DEVICE = "interpreter"


def tensor(fmt, *shape, seed=0):
    x = torch.randn(*shape, generator=torch.Generator().manual_seed(seed + sum(shape)))
    return (x * 40).to(torch.int8) if fmt == "int8" else x if fmt in ("tf32", "fp32") else mxemu.cast(x, fmt)


def assert_same(x, y):
    assert (type(x), x.dtype, x.shape) == (type(y), y.dtype, y.shape)
    assert arrays.as_array(x, "x").tobytes() == arrays.as_array(y, "y").tobytes()


def on_both(call, *args, resident=(), **keywords):
    """Also checks that no tensor of `resident` was read on the host."""
    read, stock = [], arrays.tensor_to_array
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(arrays, "tensor_to_array", lambda x, *rest: read.append(x) or stock(x, *rest))
        given = call(*args, device=DEVICE, **keywords)
    assert not [x for x in read if any(x is own for own in resident)]
    assert_same(given, call(*args, **keywords))


def test_mfma_keeps_tensors_and_broadcasts_them():
    a, b, c = tensor("fp16", 2, 1, 70, 7), tensor("fp16", 40, 7).T, tensor("fp32", 3, 1, 40)
    on_both(mxemu.mfma, a[0], b, c[0], "fp16", "v100", resident=(b,))
    a = a.expand(2, 3, 70, 7)[:, :, :3]
    on_both(mxemu.mfma, a, b, c, "fp16", "v100", resident=(a, b, c))


def test_arrays_vectors_and_values_to_convert():
    a, b = np.random.default_rng(0).normal(size=(2, 5, 5))
    on_both(mxemu.mfma, a, b[0], 0.1, "fp16", "v100")
    on_both(mxemu.mfma, torch.from_numpy(a), b, None, "fp64", "a100")
    on_both(mxemu.dot, a, b, None, "fp16", "v100")
    on_both(mxemu.gemm, a, b, "fp16", "v100", alpha=0.3, out="bf16")


@pytest.mark.parametrize(("m", "k"), [(0, 4), (3, 0)])
def test_empty_products(m, k):
    a, b, c = tensor("fp16", m, k), tensor("fp16", k, 2), tensor("fp16", m, 2)
    on_both(mxemu.mfma, a, b, c, "fp16", "v100", acc=("fp16", "fp32"))
    on_both(mxemu.gemm, a, b, "fp16", "v100", c=c)


@pytest.mark.slow
def test_scales_and_sparse_operands():
    a, b = tensor("e4m3", 3, 40), tensor("e4m3", 40, 2)
    scales = {"scale_a": tensor("fp32", 3, 2).exp(), "scale_b": tensor("fp32", 2, 2).exp()}
    scales = {name: mxemu.cast(x, "ue8m0") for name, x in scales.items()}
    on_both(mxemu.mfma, a, b, None, "e4m3", "b200", resident=(a, b), **scales)
    on_both(mxemu.gemm, a, b, "e4m3", "b200", resident=(a, b), **scales)
    a = tensor("int8", 3, 40) * torch.tensor([1, 0, 0, 1], dtype=torch.int8).repeat(10)
    on_both(mxemu.mfma, a, tensor("int8", 40, 2), 5, "int8", "a100", instruction="sparse")


BLOCKWISE = {"scale_a": tensor("fp32", 3, 2), "scale_b": tensor("fp32", 2, 1), "scale_block": (1, 4, 8)}


@pytest.mark.parametrize(
    ("fmt", "arch", "keywords"),
    [
        ("fp16", "v100", {"alpha": 0.7, "beta": -1.3, "bias": tensor("bf16", 4), "out": "bf16"}),
        ("fp16", "v100", {"scale_a": tensor("fp32", 3, 1), "scale_out": 300, "out": "e4m3"}),
        ("fp16", "v100", {"plan": Plan(splits=2, tile=4, assign="interleaved", running_sum="fp16")}),
        (
            "fp16",
            "v100",
            {"plan": Plan(tile=8, remainder="first", promote_every=8, after_cast="c"), "out": "fp16"},
        ),
        ("fp16", "v100", BLOCKWISE),
        ("tf32", "a100", {"plan": Plan(input_rounding="rna")}),
        ("tf32", "a100", {"plan": Plan(input_rounding="rne")}),
        ("int8", "mi100", {"alpha": 0.01, "out": "e5m2fnuz"}),
    ],
)
@pytest.mark.filterwarnings("ignore::mxemu.ConversionWarning")
def test_gemm_keeps_tensors(fmt, arch, keywords):
    a, b, c = tensor(fmt, 2, 3, 13), tensor(fmt, 13, 4), tensor("bf16", 3, 4)
    c[0, :3] = torch.tensor([torch.nan, -torch.inf, -0.0])
    if fmt == "tf32":
        a.view(torch.int32)[0, :, 0] = torch.tensor([0x7F800001, 0x7F7FFFFF, 0x3F801000], dtype=torch.int32)
    on_both(mxemu.gemm, a, b, fmt, arch, c=c, resident=(a, b, c), **keywords)


def test_gemm_takes_any_other_plan_through_the_host():
    a, b = tensor("fp16", 3, 13), tensor("fp16", 13, 4)
    on_both(mxemu.gemm, a, b, "fp16", "v100", plan=Plan(out_rounding="rz"), out="bf16")


def test_a_model_under_emulate(monkeypatch):
    launches, stock = [], gpu.Device.launch
    monkeypatch.setattr(gpu.Device, "launch", lambda *args, **warps: launches.append(stock(*args, **warps)))
    x, weight, bias = tensor("fp16", 3, 7), tensor("fp16", 4, 7), tensor("fp16", 4)

    def layer(**device):
        with mxemu.torch.emulate("v100", **device):
            return torch.nn.functional.linear(x, weight, bias)

    on_both(layer)
    assert launches


@pytest.fixture
def kernels_written_anew():
    """So that a test that breaks the writer gets no sound kernel from another, and leaves none broken."""
    caches = sources.sources, product._check_once
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


@pytest.mark.usefixtures("kernels_written_anew")
@pytest.mark.parametrize("kernel", ["any data", "guarded"])
def test_a_kernel_that_miscomputes_is_refused_every_time(monkeypatch, kernel):
    if kernel == "guarded":
        monkeypatch.setattr(guarded, "_word_of", lambda value, fmt: value.view("int32") & ~0xFF)
    else:
        monkeypatch.setattr(
            steps, "shifted_down", lambda integer, _, places, mode: integer >> places.at_most(31)
        )
    unit = mxemu.unit("v100", "fp16").replace(align_bits=20 if kernel == "guarded" else 21)
    for _ in range(2):
        with pytest.raises(gpu.DeviceError, match="differs from the CPU path"):
            mxemu.mfma(np.ones((20, 4)), np.ones((4, 20)), None, None, unit, device=DEVICE)


def test_a_kernel_is_checked_once(monkeypatch):
    checks, stock = [], product.check
    monkeypatch.setattr(product, "check", lambda *args, **keywords: checks.append(stock(*args, **keywords)))
    unit = mxemu.unit("v100", "fp16").replace(align_bits=22)
    for k in (3, 4):
        on_both(mxemu.mfma, np.ones((2, k)), np.ones((k, 2)), None, None, unit)
    assert len(checks) == 1


def test_errors_say_what_is_missing(monkeypatch):
    def call(device, unit="v100", fmt="fp16"):
        mxemu.mfma([[1.0]], [[1.0]], None, fmt, unit, device=device)

    with pytest.raises(InputError, match="unknown device 'gpu'"):
        call("gpu")
    with pytest.raises(InputTypeError, match="device"):
        call(0)
    with pytest.raises(InputError, match="fp64"):
        call(DEVICE, mxemu.unit("a100", "fp64").replace(rounding="rz"), None)
    assert gpu.device_named(torch.device("cpu")) is None

    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.version, "hip", None)
    with pytest.raises(gpu.DeviceError, match="built for CUDA or ROCm"):
        call("cuda")
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(gpu.DeviceError, match="finds none"):
        call("cuda")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(gpu.DeviceError, match="no cuda:1"):
        call(torch.device("cuda", 1))
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(MissingExtraError, match="triton"):
        call("cuda")
