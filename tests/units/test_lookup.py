"""From users' names to units."""

import ml_dtypes
import numpy as np
import pytest

import mxemu
from mxemu.units.architectures import all_units, architecture_named

NAMES = {
    "cdna1": ["CDNA 1", "gfx908", "MI100"],
    "cdna2": ["gfx90a:sramecc+:xnack-", "mi210", "AMD Instinct MI250X/MI250"],
    "cdna3": ["cdna3", "gfx940", "gfx942", "AMD Instinct MI300X", "mi 300 a", "MI325X", "MI300X VF"],
    "cdna4": ["gfx950", "MI350X", "MI355X"],
    "volta": ["sm_70", "Tesla V100-SXM2-16GB"],
    "turing": ["sm75", "Tesla T4", "NVIDIA GeForce RTX 2080 Ti"],
    "ampere": ["sm_86", "NVIDIA A100-SXM4-80GB", "A2", "A10G", "RTX 3060", "RTX A6000", "Jetson AGX Orin"],
    "ada": ["sm_89", "L4", "L40S", "rtx4060", "NVIDIA RTX 1000 Ada Generation Laptop GPU"],
    "hopper": ["sm_90a", "NVIDIA H100 80GB HBM3", "H100 PCIe", "H200 NVL", "GH200 480GB"],
    "blackwell": ["sm_100a", "B200", "GB200"],
    "rtx-blackwell": ["sm_120", "RTX Blackwell", "RTX 5070 Ti", "RTX PRO 6000"],
}


@pytest.mark.parametrize(("arch", "name"), [(arch, name) for arch in NAMES for name in NAMES[arch]])
def test_a_chip_is_found_by_any_of_its_names(arch, name):
    assert mxemu.unit(name, "fp16").arch == arch


@pytest.mark.parametrize(
    "name",
    [
        "B300",
        "sm_103",
        "GB10",
        "sm_121",
        "gfx1100",
        "RTX 5000",
        "RTX 4000",
        "A1000",
        "MI400",
        "",
        "H100/A100",
    ],
)
def test_an_unknown_chip_never_becomes_a_neighbour(name):
    with pytest.raises(ValueError, match="unknown GPU"):
        architecture_named(name)


@pytest.mark.parametrize(
    ("spellings", "arch", "fmt"),
    [
        (["half", "binary16", "FP16", np.float16, np.dtype(">f2"), "torch.float16"], "h100", "fp16"),
        (["bfloat16", ml_dtypes.bfloat16], "h100", "bf16"),
        (["xf32", "TF32"], "mi300x", "tf32"),
        (["fp8", "float8_e4m3fn", ["e4m3", "fp8"]], "h100", "e4m3"),
        (["fp8", ml_dtypes.float8_e4m3fnuz], "mi300x", "e4m3fnuz"),
        (["bf8"], "mi300x", "e5m2fnuz"),
        (["bf8"], "mi350x", "e5m2"),
    ],
)
def test_the_usual_spellings_of_formats(spellings, arch, fmt):
    assert {mxemu.unit(arch, spelling).a_format.name for spelling in spellings} == {fmt}


@pytest.mark.parametrize(
    ("arch", "fmt", "options", "instruction", "step"),
    [
        ("h100", "e4m3", {}, "wgmma", 32),
        ("h100", "e4m3", {"instruction": "mma.sync"}, "mma.sync.m16n8k32", 32),
        ("h100", "fp16", {"instruction": "mma.sync.m16n8k8"}, "mma.sync.m16n8k8", 8),
        ("h100", "tf32", {"instruction": "wmma"}, "wmma", 4),
        ("h100", "fp64", {}, "mma.sync.m16n8k16", 1),
        ("b200", "bf16", {}, "tcgen05.mma", 16),
        ("b200", "e2m1", {"scale": "ue8m0"}, "tcgen05.mma", 64),
        ("rtx5090", "e2m1", {"scale": "ue8m0", "instruction": "mma.sync.m16n8k32"}, "mma.sync.m16n8k32", 32),
        ("t4", "fp16", {}, "mma.sync.m16n8k8", 8),
        ("t4", "fp16", {"instruction": "mma.sync.m8n8k4"}, "mma.sync.m8n8k4", 4),
        ("mi250x", "bf16", {}, "v_mfma_f32_16x16x16bf16_1k", 4),
        ("mi250x", "bf16", {"instruction": "v_mfma_f32_32x32x4bf16"}, "v_mfma_f32_32x32x4bf16", 2),
        ("mi300x", "fp16", {"instruction": "v_mfma_f32_4x4x4_16b_f16"}, "v_mfma_f32_4x4x4_16b_f16", 4),
        ("mi300x", ("bf8", "fp8"), {}, "v_mfma_f32_16x16x32_bf8_fp8", 16),
        ("mi350x", "fp16", {}, "v_mfma_f32_16x16x32_f16", 8),
    ],
)
def test_defaults_and_named_instructions(arch, fmt, options, instruction, step):
    unit = mxemu.unit(arch, fmt, **options)
    assert (unit.instruction, unit.step) == (instruction, step)


def test_every_unit_can_be_named():
    for unit in all_units():
        scales = dict(zip(("scale", "scale_block"), unit.scaling or (), strict=False))
        formats, acc = (unit.a_format, unit.b_format), (unit.c_format, unit.d_format)
        assert mxemu.unit(unit.arch, formats, acc=acc, instruction=unit.instruction, **scales) is unit


H100 = mxemu.unit("h100", "bf16")


@pytest.mark.parametrize(
    ("arch", "fmt", "options", "message"),
    [
        ("v100", "bf16", {}, "no instruction for bf16; it takes fp16"),
        ("h100", "fp32", {}, "'tf32'"),
        ("mi100", "fp64", {}, "no instruction for fp64"),
        ("mi350x", "tf32", {}, "no instruction for tf32"),
        ("h100", ("fp16", "bf16"), {}, "mixes only"),
        ("h100", ("fp16",) * 3, {}, "one format or a pair"),
        ("h100", None, {}, "give a format"),
        ("h100", "bf16", {"acc": "fp16"}, "no fp16 accumulator"),
        ("a100", "fp16", {"instruction": "wgmma"}, "it has mma.sync"),
        ("a100", "fp16", {"instruction": "mma.sync.m8n8k4"}, "no instruction"),
        ("b200", "e4m3", {"scale": "ue4m3"}, "does not take ue4m3"),
        (H100, "fp16", {}, "contradicts"),
        (H100, None, {"acc": "fp16"}, "contradicts"),
        (H100, None, {"instruction": "wmma"}, "contradicts"),
    ],
)
def test_unsupported_combinations_say_what_would_work(arch, fmt, options, message):
    with pytest.raises(ValueError, match=message):
        mxemu.unit(arch, fmt, **options)


@pytest.mark.parametrize("arguments", [(100, "fp16"), ("h100", 16)])
def test_names_of_the_wrong_type(arguments):
    with pytest.raises(TypeError, match="such as"):
        mxemu.unit(*arguments)
