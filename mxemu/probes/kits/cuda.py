"""The body of the CUDA kernel for one unit: load registers, run the instruction, store registers."""

from itertools import count

from mxemu.formats import BF16, E4M3, E5M2, FP16, FP32, FP64, TF32, UE8M0, Format
from mxemu.probes.kits.table import bits_per_lane, layout, safe_name
from mxemu.units.record import Scaling, Unit

_PTX_TYPES = {FP16: "f16", FP32: "f32", FP64: "f64"}
# A register's C type, its constraint in an asm statement, and its bits. Other formats are packed.
_REGISTERS = {FP32: ("float", "f", 32), FP64: ("double", "d", 64)}
_PACKED = ("unsigned", "r", 32)
_WMMA_TYPES = {FP16: "__half", BF16: "__nv_bfloat16", TF32: "float", FP32: "float"}


def oldest_toolkit(unit: Unit) -> tuple[int, int] | None:
    """The first CUDA release with this instruction, where that came after the first with its chip."""
    if unit.scaling == Scaling(UE8M0, 16):
        return 13, 1
    if layout(unit) == "MMA" and unit.a_format.bits <= 8:
        return (12, 4) if (unit.shape.k, unit.d_format) == (32, FP32) else (12, 8)
    return None


def body(unit: Unit) -> list[str]:
    return {"WMMA": _wmma, "WGMMA": _wgmma}.get(layout(unit), _mma)(unit)


def _ptx(fmt: Format) -> str:
    return safe_name(_PTX_TYPES.get(fmt, fmt.name))


class _Statement:
    """One asm statement, and the pointers to this lane's registers that it needs."""

    def __init__(self, unit: Unit) -> None:
        self.unit = unit
        self.numbers = count()
        self.declarations: list[str] = []
        self.outputs: list[str] = []
        self.inputs: list[str] = []

    def pointer(self, matrix: str) -> tuple[str, int]:
        """Declare a matrix's registers, and return their constraint and their number."""
        kind, constraint, bits = _REGISTERS.get(getattr(self.unit, f"{matrix}_format"), _PACKED)
        length = bits_per_lane(self.unit, matrix) // bits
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

    def lines(self, *pieces: str) -> list[str]:
        return [
            *self.declarations,
            "asm volatile(",
            *(f'    "{piece} "' for piece in pieces),
            f"    : {', '.join(self.outputs)}",
            f"    : {', '.join(self.inputs)}",
            '    : "memory");',
        ]


def _mma(unit: Unit) -> list[str]:
    m, n, k = unit.shape
    types = ".".join(map(_ptx, (unit.d_format, unit.a_format, unit.b_format, unit.c_format)))
    statement = _Statement(unit)
    operands = [statement.vector("d", "="), *map(statement.vector, "abc")]
    if unit.scaling:
        kind = "mxf8f6f4" if k == 32 else "mxf4" if unit.scaling.block == 32 else "mxf4nvf4"
        scales = f"block_scale.scale_vec::{k // unit.scaling.block}X"
        types = f"kind::{kind}.{scales}.{types}.{_ptx(unit.scaling.format)}"
        # {0, 0}: from byte 0 of the register, in the first lanes of each quad.
        for matrix in ("SCALE_A", "SCALE_B"):
            operands += [statement.scalar("r", f"*mine<unsigned>(tiles, {matrix})"), "{0, 0}"]
    elif unit.a_format.bits <= 8 and not {unit.a_format, unit.b_format} <= {E4M3, E5M2}:
        types = f"kind::f8f6f4.{types}"
    return statement.lines(f"mma.sync.aligned.m{m}n{n}k{k}.row.col.{types}", ", ".join(operands) + ";")


def _wgmma(unit: Unit) -> list[str]:
    m, n, k = unit.shape
    types = ".".join(map(_ptx, (unit.d_format, unit.a_format, unit.b_format)))
    statement = _Statement(unit)
    operands = [statement.vector("d", "+"), statement.vector("a"), statement.scalar("l", "b")]
    _, length = statement.pointer("c")
    statement.declarations += [
        "unsigned long long b = shared_b(tiles);",
        f"for (int i = 0; i < {length}; i++) d[i] = c[i];",
    ]
    # Add to d; negate neither a nor b; and where b can be transposed, leave it.
    switches = "1, 1, 1, 0" if unit.a_format.bits == 16 else "1, 1, 1"
    return statement.lines(
        "wgmma.fence.sync.aligned;",
        f"wgmma.mma_async.sync.aligned.m{m}n{n}k{k}.{types}",
        f"{', '.join(operands)}, {switches};",
        "wgmma.commit_group.sync.aligned;",
        "wgmma.wait_group.sync.aligned 0;",
    )


def _wmma(unit: Unit) -> list[str]:
    m, n, k = unit.shape
    stored, result = _WMMA_TYPES[unit.a_format], _WMMA_TYPES[unit.d_format]
    element = "precision::tf32" if unit.a_format == TF32 else stored
    return [
        "using namespace nvcuda::wmma;",
        f"fragment<matrix_a, {m}, {n}, {k}, {element}, row_major> a;",
        f"fragment<matrix_b, {m}, {n}, {k}, {element}, col_major> b;",
        f"fragment<accumulator, {m}, {n}, {k}, {result}> c, d;",
        f"load_matrix_sync(a, ours<{stored}>(tiles, A, {m * k}), {k});",
        f"load_matrix_sync(b, ours<{stored}>(tiles, B, {n * k}), {k});",
        f"load_matrix_sync(c, ours<{result}>(tiles, C, {m * n}), {n}, mem_row_major);",
        "mma_sync(d, a, b, c);",
        f"store_matrix_sync(ours<{result}>(tiles, D, {m * n}), d, {n}, mem_row_major);",
    ]
