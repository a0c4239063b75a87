"""The HIP kernel for one unit: one matrix or dot instruction on this lane's registers."""

from mxemu.hardware.kits import layouts
from mxemu.hardware.kits.recipes import KitRecipe
from mxemu.hardware.kits.toolchains import Toolchain, gpu_kernel
from mxemu.model.formats import (
    BF16,
    E2M1,
    E2M3,
    E3M2,
    E4M3,
    E4M3FNUZ,
    E5M2,
    E5M2FNUZ,
    FP16,
    FP32,
    FP64,
    INT8,
    INT32,
    TF32,
    Format,
)

_NAMES = {FP64: "f64", FP32: "f32", TF32: "xf32", FP16: "f16", BF16: "bf16", INT32: "i32", INT8: "i8"}
_NAMES |= {E4M3: "fp8", E4M3FNUZ: "fp8", E5M2: "bf8", E5M2FNUZ: "bf8"}
_ELEMENTS = {FP64: "double", FP32: "float", TF32: "float", FP16: "_Float16", BF16: "short", INT32: "int"}
_F8F6F4_CODES = {E4M3: 0, E5M2: 1, E2M3: 2, E3M2: 3, E2M1: 4}
# The builtins keep the names of the first chip with their shape. By format and bits of a in each lane:
_MFMA_SUFFIXES = {
    (FP64, 64): "f64",
    (FP32, 32): "f32",
    (FP16, 64): "f16",
    (BF16, 32): "bf16",
    (BF16, 64): "bf16_1k",
    (INT8, 32): "i8",
}


def _registers(recipe: KitRecipe, matrix: str, element: str | None = None) -> str:
    """This lane's part of a matrix. Words of at most 8 bits are packed into ints."""
    fmt = recipe.format_of(matrix)
    assert fmt
    element = element or _ELEMENTS.get(fmt, "int")
    element_bits = {"int": 32, "long": 64}.get(element, fmt.bits)
    length = recipe.storage(matrix).lane_bits // element_bits
    vector = element if length == 1 else f"Vector<{element}, {length}>"
    return f"*mine<{vector}>(tiles, {matrix.upper()})"


def _call(recipe: KitRecipe, builtin: str, *arguments: str) -> list[str]:
    return [
        f"{_registers(recipe, 'd')} = __builtin_amdgcn_{builtin}(",
        *(f"    {argument}," for argument in arguments[:-1]),
        f"    {arguments[-1]});",
    ]


def _inputs(a: Format, b: Format) -> str:
    return _NAMES[a] if a.bits > 8 or a.is_integer else f"{_NAMES[a]}_{_NAMES[b]}"


def _mfma_operands(recipe: KitRecipe) -> list[str]:
    """a, b and c, in the types that the builtins of their time take."""
    a, held = recipe.signature.a_format, recipe.storage("a").lane_bits
    element = None
    if (a, held) == (BF16, 128):
        element = "__bf16"
    elif (a.bits, held) == (8, 64) and not recipe.sparsity:
        element = "long"
    return [_registers(recipe, "a", element), _registers(recipe, "b", element), _registers(recipe, "c")]


def _mfma(recipe: KitRecipe) -> list[str]:
    (m, n, k), (a, b, _, _, d, _) = recipe.shape, recipe.signature
    suffix = _MFMA_SUFFIXES.get((a, recipe.storage("a").lane_bits), f"_{_inputs(a, b)}")
    # The zeros ask for no broadcast between blocks or lanes.
    return _call(recipe, f"mfma_{_NAMES[d]}_{m}x{n}x{k}{suffix}", *_mfma_operands(recipe), "0, 0, 0")


def _smfmac(recipe: KitRecipe) -> list[str]:
    # The zeros take the selection from the low bits of its register.
    operands = *_mfma_operands(recipe), _registers(recipe, "selection"), "0, 0"
    return _call(recipe, recipe.instruction.removeprefix("v_"), *operands)


def _f8f6f4(recipe: KitRecipe) -> list[str]:
    (m, n, k), (a, b, *_, scaling) = recipe.shape, recipe.signature
    operands = (_registers(recipe, matrix) for matrix in "abc")
    codes = f"{_F8F6F4_CODES[a]}, {_F8F6F4_CODES[b]}"
    # Each scale is byte 0 of its register. Two constant zeros choose the unscaled instruction.
    scales = (f"0, {_registers(recipe, matrix) if scaling else 0}" for matrix in ("scale_a", "scale_b"))
    return _call(recipe, f"mfma_scale_f32_{m}x{n}x{k}_f8f6f4", *operands, codes, *scales)


def _wmma(recipe: KitRecipe) -> list[str]:
    a, b, _, _, d, _ = recipe.signature
    operands = [_registers(recipe, matrix) for matrix in "abc"]
    builtin = recipe.instruction.removeprefix("v_") + "_w32"
    if recipe.sparsity:
        operands.append(_registers(recipe, "selection"))
    elif recipe.layout is layouts.RDNA4:
        builtin += "_gfx12"
    elif d.bits == 16:
        operands.append("false")  # OPSEL: the result is in the low half of its register
    if a.is_integer:
        # Each input follows a flag that says whether it is signed. The last flag would clamp the sums.
        operands = [str(int(a.signed)), operands[0], str(int(b.signed)), *operands[1:], "false"]
    return _call(recipe, builtin, *operands)


def _dot2(recipe: KitRecipe) -> list[str]:
    if recipe.signature.d_format is FP16:
        return _call(recipe, "fdot2_f16_f16", *(_registers(recipe, matrix) for matrix in "abc"))
    # From a builtin, the compiler may choose v_dot2c, which is another instruction. It adds no wait after
    # assembly, and CDNA needs one before the result is stored.
    return [
        f'asm("{recipe.instruction} %0, %1, %2, %3\\n s_nop 7"',
        '    : "=v"(*mine<int>(tiles, D))',
        '    : "v"(*mine<int>(tiles, A)), "v"(*mine<int>(tiles, B)), "v"(*mine<int>(tiles, C)));',
    ]


_BODIES = {
    layouts.MFMA: _mfma,
    layouts.SMFMAC: _smfmac,
    layouts.F8F6F4: _f8f6f4,
    layouts.RDNA3: _wmma,
    layouts.RDNA4: _wmma,
    layouts.DOT2: _dot2,
}

HIP = Toolchain(
    name="ROCm",
    device="GPU",
    compiler="hipcc",
    home="/opt/rocm",
    install="from rocm.docs.amd.com, or on a cluster perhaps `module load rocm`",
    source="kernels.hip",
    headers=("gpu.h",),
    rules="# Otherwise hipcc may call nvcc, if it finds one.\nexport HIP_PLATFORM = amd\n"
    "TARGET_FLAGS = $(TARGETS:%=--offload-arch=%)\nKERNEL_FLAGS = -fno-gpu-flush-denormals-to-zero",
    hint="| use another GPU, or build for another chip | `HIP_VISIBLE_DEVICES=1 make run TARGETS=gfx...` |",
    kernel=lambda recipe, index: gpu_kernel(index, _BODIES[recipe.layout](recipe)),
)
