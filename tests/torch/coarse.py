"""What the tests of the PyTorch mode share. Importing this skips them where PyTorch is absent."""

import pytest

import mxemu
from mxemu import gemm

torch = pytest.importorskip("torch", reason="needs the torch extra")
F, nn = torch.nn.functional, torch.nn
emulate, NotEmulatedWarning = mxemu.torch.emulate, mxemu.torch.NotEmulatedWarning

nothing_passes_silently = pytest.mark.filterwarnings("error::mxemu.torch.NotEmulatedWarning")

# Its sums keep so few bits that a product which escaped the emulation could not pass for one that did not.
COARSE = mxemu.unit("h100", "bf16").replace(align_bits=7)


def normal(*shape, dtype=torch.bfloat16, grad=False):
    return torch.randn(shape).to(dtype).requires_grad_(grad)


@torch.no_grad()
def coarse(a, b, **keywords):
    return gemm(a, b, None, COARSE, out="bf16", **keywords)


def one_by_one(a, b, start=0.0):
    """An fp32 sum over the last axis, in order. Products of 16-bit numbers are exact, so it needs no FMA."""
    return sum((a.float() * b.float()).unbind(-1), start)
