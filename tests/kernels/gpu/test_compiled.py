"""The GPU path's kernels, compiled for real targets with the arguments and options of a launch."""

import re

import pytest
import triton
from triton.backends.compiler import GPUTarget

import mxemu
from mxemu.kernels import gpu
from mxemu.kernels.gpu import launch
from mxemu.kernels.gpu.cases import hard_operands
from mxemu.kernels.gpu.devices import COMPILER_OPTIONS, jit_function
from mxemu.kernels.gpu.sources import tile_for
from mxemu.triton.compiled import Specialisation

TARGETS = [
    *(GPUTarget("cuda", arch, 32) for arch in (80, 90, 120)),
    GPUTarget("hip", "gfx942", 64),
    GPUTarget("hip", "gfx1201", 32),
]
# Between them: promotion, floats and 64-bit integers, a long exact sum, scales, sparsity and NaN payloads.
CASES = [
    (mxemu.unit("h100", "e4m3"), True, 64),
    (mxemu.unit("mi300x", "bf16"), False, 4),
    (mxemu.unit("mi100", "bf16"), False, 16),
    (mxemu.unit("b200", "e2m1", scale="ue4m3", instruction="sparse"), False, 16),
    (mxemu.unit("rdna3", "fp16"), False, 16),
]


def compiled(unit, promoted, size, target, monkeypatch):
    """The source and the compiled code of each launch of a product."""
    kernels = []

    def compile_instead(device, source, programs, *arguments):
        given = Specialisation(jit_function(source), target, arguments, dict(COMPILER_OPTIONS))
        kernels.append((source, triton.compile(given.source, target=target, options=vars(given.options))))

    monkeypatch.setattr(gpu.Device, "launch", compile_instead)
    device = gpu.Device("interpreter")
    operands, c = hard_operands(unit, 1, size, size, promoted=promoted)
    sent = operands.map(lambda x: gpu.on_device(x, device))
    launch.run(unit, sent, gpu.on_device(c, device), tile_for(size, size), device)
    return kernels


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS, ids=lambda target: str(target.arch))
def test_the_code_has_no_matrix_instruction_flush_or_contraction(target, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    for case in CASES:
        *decoders, (_, chain) = kernels = compiled(*case, target, monkeypatch)
        assert len(decoders) == 2
        assert chain.metadata.shared == 0, "a tile should stay in registers"
        for source, kernel in kernels:
            asked, ir = "tl.fma(" in source, kernel.asm["llir"]
            assert not re.search(
                r"= f\w+ (\w+ )*(contract|fast|reassoc|nsz|afn)\b|fmuladd|preserve-?sign", ir
            )
            assert ("llvm.fma" in ir) == asked
            if code := kernel.asm.get("ptx"):
                assert not re.search(r"mma|tcgen05|\.ftz", code)
                # ptxas may contract whatever names no rounding.
                assert not re.search(r"\b(add|sub|mul)\.f(32|64)", code)
                assert ("fma." in code) == asked
                continue
            code = kernel.asm["amdgcn"]
            assert not re.search(r"v_(s?mfma|s?wmma|dot)", code)
            assert set(re.findall(r"amdhsa_float_denorm_mode_\w+ (\d)", code)) == {"3"}
            # The decoders divide 64-bit indices, which AMD does with FMAs.
            if kernel is chain:
                assert bool(re.search(r"v_\w*(fma|mac|mad)\w*_f(32|64)", code)) == asked
