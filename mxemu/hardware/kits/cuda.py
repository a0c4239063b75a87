"""The CUDA kernel for one unit: load registers, run the instruction, store registers."""

import re
from itertools import count

from mxemu.hardware.kits import layouts
from mxemu.hardware.kits.recipes import KitRecipe, safe_name
from mxemu.hardware.kits.toolchains import Toolchain, gpu_kernel
from mxemu.model.formats import (
    BF16,
    E2M1,
    E2M3,
    E3M2,
    E4M3,
    E5M2,
    FP16,
    FP32,
    FP64,
    INT4,
    INT8,
    INT32,
    TF32,
    UE8M0,
    UINT4,
    UINT8,
    Format,
)
from mxemu.model.units.unit import Scaling

_PTX_TYPES = {FP16: "f16", FP32: "f32", FP64: "f64"}
_PTX_TYPES |= {INT32: "s32", INT8: "s8", UINT8: "u8", INT4: "s4", UINT4: "u4"}
# A register's C type, its constraint in an asm statement, and its bits. Other formats are packed.
_REGISTERS = {FP32: ("float", "f", 32), FP64: ("double", "d", 64)}
_PACKED = ("unsigned", "r", 32)
# wmma's types in memory, and those of its fragments where they differ.
_WMMA_TYPES = {FP16: "__half", BF16: "__nv_bfloat16", TF32: "float", FP32: "float", INT32: "int"}
_WMMA_TYPES |= {INT8: "signed char", UINT8: "unsigned char", INT4: "char", UINT4: "char"}
_WMMA_ELEMENTS = {
    TF32: "precision::tf32",
    INT4: "experimental::precision::s4",
    UINT4: "experimental::precision::u4",
}
# tcgen05's instruction descriptor names a format by one of these codes, within its kind.
_DESCRIPTOR_CODES = {FP16: 0, BF16: 1, TF32: 2, E4M3: 0, E5M2: 1, E2M3: 3, E3M2: 4, E2M1: 5}
_DESCRIPTOR_CODES |= {UINT8: 0, INT8: 1}
_RESULT_CODES = {FP16: 0, FP32: 1, INT32: 2}

# These chips have no fp8 mma.sync. The compiler expands it into fp16 steps, and changed how in 12.8.
_WITHOUT_FP8_MMA = r"hopper|blackwell(-ultra)?|thor|sm_(9|10|11)\d[af]?"
SAME_EXPANSION_SINCE = (12, 8)
OTHER_EXPANSION = (
    "before 12.8, CUDA expands fp8 mma.sync on this chip into other additions, so that about 4% of "
    "results differ from the model's; your own kernels differ in the same way if it compiles them"
)


def is_expanded(recipe: KitRecipe) -> bool:
    """Whether the instruction's arithmetic is the compiler's choice."""
    return _is_narrow_mma(recipe) and bool(re.fullmatch(_WITHOUT_FP8_MMA, recipe.arch))


def _is_narrow_mma(recipe: KitRecipe) -> bool:
    """Whether it is an mma.sync or mma.sp on floats of at most 8 bits."""
    a = recipe.signature.a_format
    return recipe.layout is layouts.MMA and a.bits <= 8 and not a.is_integer


def _oldest_toolkit(recipe: KitRecipe) -> tuple[int, int] | None:
    """The first CUDA release with this instruction, where that came after the first with its chip."""
    a, b, k, _, d, scaling = recipe.signature
    if is_expanded(recipe):
        return SAME_EXPANSION_SINCE
    if recipe.layout is layouts.WGMMA and a.is_integer and a != b:
        return 12, 4
    if recipe.layout is layouts.WGMMA and recipe.sparsity:
        return 12, 2
    if not _is_narrow_mma(recipe):
        return None
    if scaling == Scaling(UE8M0, 16):
        return 13, 1
    return (12, 4) if (k, d) == (32, FP32) else (12, 8)


def _kernel(recipe: KitRecipe, index: int) -> list[str]:
    body = {layouts.WMMA: _wmma, layouts.WGMMA: _wgmma, layouts.TCGEN05: _tcgen05}.get(recipe.layout, _mma)
    header = {layouts.WMMA: "<mma.h>", layouts.TCGEN05: '"tcgen05.h"'}.get(recipe.layout)
    lines = gpu_kernel(index, body(recipe))
    if header:
        lines.insert(0, f"#include {header}")
    if not (oldest := _oldest_toolkit(recipe)):
        return lines
    # An older compiler still builds the kit's other units.
    major, minor = oldest
    reason = f"it needs CUDA {major}.{minor} or later"
    if is_expanded(recipe):
        reason += f": {OTHER_EXPANSION}"
    absent = f'static Kernel entry_{index} = {{nullptr, "{reason}"}};'
    return [f"#if CUDA_AT_LEAST({major}, {minor})", *lines, "#else", absent, "#endif"]


def _ptx(fmt: Format) -> str:
    return safe_name(_PTX_TYPES.get(fmt, fmt.name))


class _Statement:
    """One asm statement, and the pointers to this lane's registers that it needs."""

    def __init__(self, recipe: KitRecipe) -> None:
        self.recipe = recipe
        self.numbers = count()
        self.declarations: list[str] = []
        self.outputs: list[str] = []
        self.inputs: list[str] = []

    def pointer(self, matrix: str) -> tuple[str, int]:
        """Declare a matrix's registers, and return their constraint and their number."""
        kind, constraint, bits = _REGISTERS.get(getattr(self.recipe.signature, f"{matrix}_format"), _PACKED)
        length = self.recipe.storage(matrix).lane_bits // bits
        self.declarations.append(f"{kind} *{matrix} = mine<{kind}>(tiles, {matrix.upper()}, {length});")
        return constraint, length

    def vector(self, matrix: str, output: str = "") -> str:
        """A matrix's registers as an operand. Outputs must be asked for first."""
        constraint, length = self.pointer(matrix)
        slots = [self.scalar(output + constraint, f"{matrix}[{item}]") for item in range(length)]
        return "{" + ", ".join(slots) + "}"

    def scalar(self, constraint: str, value: str) -> str:
        (self.outputs if constraint[0] in "=+" else self.inputs).append(f'"{constraint}"({value})')
        return f"%{next(self.numbers)}"

    def selection(self) -> list[str]:
        """A sparse instruction's further operands. A selector of 0 takes the first lanes of each quad."""
        if not self.recipe.sparsity:
            return []
        return [self.scalar("r", "*mine<unsigned>(tiles, SELECTION)"), "0"]

    def lines(self, *pieces: str) -> list[str]:
        return [
            *self.declarations,
            "asm volatile(",
            *(f'    "{piece} "' for piece in pieces),
            f"    : {', '.join(self.outputs)}",
            f"    : {', '.join(self.inputs)}",
            '    : "memory");',
        ]


def _scaled_kind(k: int, scaling: Scaling) -> str:
    if k == 32:
        return "mxf8f6f4"
    return "mxf4" if scaling.block == 32 else "mxf4nvf4"


def _mma(recipe: KitRecipe) -> list[str]:
    (m, n, k), (a, b, _, c, d, scaling) = recipe.shape, recipe.signature
    types = ".".join(map(_ptx, (d, a, b, c)))
    statement = _Statement(recipe)
    operands = [statement.vector("d", "="), *map(statement.vector, "abc"), *statement.selection()]
    if scaling:
        scales = f"block_scale.scale_vec::{k // scaling.block}X"
        types = f"kind::{_scaled_kind(k, scaling)}.{scales}.{types}.{_ptx(scaling.format)}"
        # {0, 0}: from byte 0 of the register, in the first lanes of each quad.
        for matrix in ("SCALE_A", "SCALE_B"):
            operands += [statement.scalar("r", f"*mine<unsigned>(tiles, {matrix})"), "{0, 0}"]
    elif _is_narrow_mma(recipe) and not {a, b} <= {E4M3, E5M2}:
        types = f"kind::f8f6f4.{types}"
    opcode = '" MMA_SP "' if recipe.sparsity else "mma"
    return statement.lines(
        f"{opcode}.sync.aligned.m{m}n{n}k{recipe.full_k}.row.col.{types}", ", ".join(operands) + ";"
    )


def _wgmma(recipe: KitRecipe) -> list[str]:
    (m, n, _), (a, b, _, _, d, _) = recipe.shape, recipe.signature
    types = ".".join(map(_ptx, (d, a, b)))
    statement = _Statement(recipe)
    operands = [statement.vector("d", "+"), statement.vector("a"), statement.scalar("l", "b")]
    operands += statement.selection()
    _, length = statement.pointer("c")
    part_of_b = "unsigned" if recipe.sparsity else "unsigned short"
    statement.declarations += [
        f"unsigned long long b = shared_b<{part_of_b}>(tiles);",
        f"for (int i = 0; i < {length}; i++) d[i] = c[i];",
    ]
    operands.append("1")  # add to d
    if not a.is_integer:
        operands += ["1", "1"]  # negate neither a nor b
    if a.bits == 16:
        operands.append("0")  # do not transpose b
    opcode = "wgmma.mma_async.sp" if recipe.sparsity else "wgmma.mma_async"
    return statement.lines(
        "wgmma.fence.sync.aligned;",
        f"{opcode}.sync.aligned.m{m}n{n}k{recipe.full_k}.{types}",
        ", ".join(operands) + ";",
        "wgmma.commit_group.sync.aligned;",
        "wgmma.wait_group.sync.aligned 0;",
    )


def _tcgen05(recipe: KitRecipe) -> list[str]:
    (m, n, _), scaling = recipe.shape, recipe.signature.scaling
    opcode, selection = ("tcgen05.mma.sp", "[%6], ") if recipe.sparsity else ("tcgen05.mma", "")
    scales = "[%4], [%5], " if scaling else ""
    switches = ", ".join("true" if given else "false" for given in (scaling, recipe.sparsity))
    return [
        f"Staged in = stage(tiles, {m}, {n}, {switches});",
        "if (threadIdx.x == 0)",
        '  asm volatile("{ .reg .pred add; setp.eq.u32 add, 0, 0; "',
        f'      "{opcode}.cta_group::1.kind::{_tcgen05_kind(recipe)} "',
        f'      "[%0], %1, %2, {selection}%3, {scales}add; }}"',
        f'      :: "r"(in.d), "l"(in.a), "l"(in.b), "r"({_tcgen05_descriptor(recipe):#x}u),',
        '         "r"(in.scale_a), "r"(in.scale_b), "r"(in.selection)',
        '      : "memory");',
        f"collect(tiles, in, {n});",
    ]


def _tcgen05_kind(recipe: KitRecipe) -> str:
    a, _, k, _, _, scaling = recipe.signature
    if scaling:
        blocks = f'" BLOCK_{scaling.block} "' if k == 64 else ""
        return f"{_scaled_kind(k, scaling)}.block_scale{blocks}"
    return "i8" if a.is_integer else {32: "tf32", 16: "f16"}.get(a.bits, "f8f6f4")


def _tcgen05_descriptor(recipe: KitRecipe) -> int:
    """The fields left at 0 mean k-major, wrapping and not negated, with the scales from byte 0 on."""
    (m, n, k), (a, b, _, _, d, scaling) = recipe.shape, recipe.signature
    # The kinds with 64 products take e2m1 alone, and number it 1.
    code_a, code_b = (1, 1) if k == 64 else (_DESCRIPTOR_CODES[a], _DESCRIPTOR_CODES[b])
    descriptor = (code_a << 7) | (code_b << 10) | ((n // 8) << 17) | ((m // 16) << 24)
    if recipe.sparsity:
        descriptor |= 1 << 2
    if scaling is None:
        descriptor |= _RESULT_CODES[d] << 4
    elif scaling.format == UE8M0:
        descriptor |= 1 << 23
    return descriptor


def _wmma(recipe: KitRecipe) -> list[str]:
    (m, n, k), (a, _, _, _, d, _) = recipe.shape, recipe.signature
    stored, result = _WMMA_TYPES[a], _WMMA_TYPES[d]
    element = _WMMA_ELEMENTS.get(a, stored)
    row_length = k // 2 if a.bits == 4 else k
    return [
        "using namespace nvcuda::wmma;",
        f"fragment<matrix_a, {m}, {n}, {k}, {element}, row_major> a;",
        f"fragment<matrix_b, {m}, {n}, {k}, {element}, col_major> b;",
        f"fragment<accumulator, {m}, {n}, {k}, {result}> c, d;",
        f"load_matrix_sync(a, ours<{stored}>(tiles, A, {m * row_length}), {k});",
        f"load_matrix_sync(b, ours<{stored}>(tiles, B, {n * row_length}), {k});",
        f"load_matrix_sync(c, ours<{result}>(tiles, C, {m * n}), {n}, mem_row_major);",
        "mma_sync(d, a, b, c);",
        f"store_matrix_sync(ours<{result}>(tiles, D, {m * n}), d, {n}, mem_row_major);",
    ]


CUDA = Toolchain(
    name="CUDA",
    device="GPU",
    compiler="nvcc",
    home="/usr/local/cuda",
    install="from developer.nvidia.com/cuda-downloads, or on a cluster perhaps `module load cuda`",
    source="kernels.cu",
    headers=("gpu.h", "tcgen05.h"),
    rules='# From sm_90 on, only a chip\'s "a" target has all of its instructions.\n'
    "whole = $(if $(filter sm_9% sm_1% sm_2%,$(filter-out %a %f,$1)),$1a,$1)\n"
    "gencode = -gencode=arch=$(1:sm_%=compute_%),code=$1\n"
    "TARGET_FLAGS = $(foreach t,$(TARGETS),$(call gencode,$(call whole,$t)))\nKERNEL_FLAGS = --ftz=false",
    hint="| use another GPU, or build for another chip | `CUDA_VISIBLE_DEVICES=1 make run TARGETS=sm_...` |",
    kernel=_kernel,
)
