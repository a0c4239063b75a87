"""What the stock interpreter computes otherwise than a GPU does, or not at all."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.language import load as imported_load
from triton.language.extra import libdevice

import mxemu
from mxemu.triton import emulate
from tests.triton.kernels import same_bits

SIZE = 4096


@triton.jit
def map_kernel(X, Y, Out, factor, FUNCTION: tl.constexpr, SIZE: tl.constexpr):
    places = tl.arange(0, SIZE)
    tl.store(Out + places, FUNCTION(imported_load(X + places), tl.load(Y + places), factor))


def mapped(function, x, y=None, *, out=None, gpu="h100", **options):
    result = torch.empty(SIZE, dtype=out or x.dtype)
    with emulate(gpu) as record:
        map_kernel[(1,)](x, x if y is None else y, result, 0.1, function, SIZE, **options)
    return result, record.approximate


def numbers(dtype=torch.float32, seed=0, spread=12):
    """Half of them have few bits, so that casts meet ties."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(SIZE, generator=generator) * 2.0 ** torch.randint(
        -spread, spread, (SIZE,), generator=generator
    )
    x.view(torch.int32)[::4] &= -1 << 15
    x.view(torch.int32)[1::4] &= -1 << 19
    return x.to(dtype)


@triton.jit
def same(x, y, factor):
    return x


@triton.jit
def truncated(x, y, factor):
    return x.to(tl.bfloat16, fp_downcast_rounding="rtz")


@pytest.mark.parametrize(
    ("gpu", "fmt"), [("h100", "bf16"), ("h100", "e4m3"), ("h100", "e5m2"), ("mi300x", "e4m3fnuz")]
)
def test_casts_round_to_nearest_even_and_fp8_saturates(gpu, fmt):
    x = numbers(spread=20)
    wanted = mxemu.cast(x, fmt, saturate=fmt != "bf16")
    assert same_bits(mapped(same, x, out=wanted.dtype, gpu=gpu)[0], wanted)
    assert same_bits(mapped(same, wanted, out=torch.float32, gpu=gpu)[0], wanted.float())


def test_other_casts():
    x = numbers()
    assert same_bits(mapped(truncated, x, out=torch.bfloat16)[0], mxemu.cast(x, "bf16", rounding="rz"))
    integers = torch.arange(SIZE, dtype=torch.int32) * 77
    assert same_bits(mapped(same, integers, out=torch.bfloat16)[0], integers.bfloat16())
    assert torch.equal(mapped(same, x.bfloat16(), out=torch.int32)[0], x.bfloat16().int())
    assert same_bits(mapped(same, x.double() * 1e3, out=torch.half)[0], (x.double() * 1e3).float().half())


def test_a_cast_that_the_gpu_does_in_software_is_reported():
    assert mapped(same, numbers(), out=torch.float8_e5m2, gpu="a100")[1]
    assert not mapped(same, numbers(), out=torch.float8_e5m2, gpu="h100")[1]


@triton.jit
def arithmetic(x, y, factor):
    return tl.where(x < y, x * y - y, -x + 1.5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.half])
def test_16_bit_arithmetic(dtype):
    x, y = numbers(dtype, spread=4), numbers(dtype, 1, spread=4)
    result, approximate = mapped(arithmetic, x, y, enable_fp_fusion=False)
    assert same_bits(result, torch.where(x < y, x * y - y, -x + 1.5))
    assert not approximate


@triton.jit
def times(x, y, factor):
    return x * (factor * 3.3)


def test_a_float_argument_is_fp32():
    x = numbers(torch.half, spread=4)
    assert same_bits(mapped(times, x, out=torch.float32)[0], x.float() * (torch.tensor(0.1) * 3.3))


@triton.jit
def logic(x, y, factor):
    chosen = x > 0 and (y > 0 or x > 1)
    return tl.where(chosen, x, min(x, y))


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_pythons_operators_work_on_whole_blocks():
    x, y = numbers(), numbers(seed=1)
    assert same_bits(mapped(logic, x, y)[0], torch.where((x > 0) & ((y > 0) | (x > 1)), x, x.minimum(y)))


@triton.jit
def add(x, y):
    return x + y


@triton.jit
def reductions(x, y, factor):
    rows = x.reshape(512, 8)
    totals = tl.sum(rows, 1) + tl.reduce(rows, 1, add) + tl.max(rows, 1)
    return (totals[:, None] + tl.cumsum(rows, 1)).reshape(4096)


def test_reductions_of_bf16():
    x = torch.randint(-9, 9, (512, 8), generator=torch.Generator().manual_seed(0)).bfloat16()
    result, approximate = mapped(reductions, x.ravel())
    assert torch.equal(result.view(512, 8), (2 * x.sum(1) + x.amax(1))[:, None] + x.cumsum(1))
    assert len(approximate) == 1


@triton.jit
def tanh(x, y, factor):
    return libdevice.tanh(x)


def test_libdevice_runs_and_is_reported():
    x = numbers()
    result, approximate = mapped(tanh, x, gpu="mi300x")
    assert same_bits(result, torch.from_numpy(np.tanh(x.numpy())))
    assert approximate == {"libdevice.tanh"}


def test_atomics_on_one_address_and_a_kernel_in_a_closure():
    bins = tl.constexpr(3)

    @triton.jit
    def count(Out, Before):
        places = tl.arange(0, 16)
        tl.store(Before + places, tl.atomic_add(Out + places % bins, 1.0, places < 10))

    out, before = torch.zeros(3, dtype=torch.bfloat16), torch.zeros(16)
    with emulate("h100"):
        count[(2,)](out, before)
    assert out.tolist() == [8, 6, 6]
    assert before[:10:3].tolist() == [4, 5, 6, 7]
