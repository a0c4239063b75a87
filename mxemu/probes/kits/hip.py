"""The body of the HIP kernel for one unit: one MFMA builtin on this lane's registers."""

from mxemu.formats import BF16, FP16, FP32, FP64, TF32, Format
from mxemu.probes.kits.table import bits_per_lane, safe_name
from mxemu.units.record import Unit

_ELEMENTS = {FP64: "double", FP32: "float", TF32: "float", FP16: "_Float16", BF16: "short"}


def body(unit: Unit) -> list[str]:
    # Later chips' builtins keep CDNA2's names; only shapes that came later have new ones.
    m, n, k = unit.shape
    suffix = unit.instruction.partition(f"_{m}x{n}x{k}")[2].removeprefix(f"_{unit.blocks}b")
    if unit.a_format.bits > 8 and unit.a_format != TF32 and not _is_long(unit):
        wide_bf16 = unit.a_format == BF16 and bits_per_lane(unit, "a") == 64
        suffix = "bf16_1k" if wide_bf16 else suffix.lstrip("_")
    builtin = safe_name(f"mfma_f{unit.d_format.bits}_{m}x{n}x{k}{suffix}")
    return [
        f"using In = {_type(unit, 'a', unit.a_format)};",
        f"using Out = {_type(unit, 'd', unit.d_format)};",
        f"*mine<Out>(tiles, D) = __builtin_amdgcn_{builtin}(",
        "    *mine<In>(tiles, A), *mine<In>(tiles, B), *mine<Out>(tiles, C), 0, 0, 0);",
    ]


def _is_long(unit: Unit) -> bool:
    """CDNA4's 16-bit shapes, with eight values in each lane."""
    return bits_per_lane(unit, "a") == 128


def _type(unit: Unit, matrix: str, fmt: Format) -> str:
    if fmt.bits == 8:
        return "long"
    element = "__bf16" if fmt == BF16 and _is_long(unit) else _ELEMENTS[fmt]
    length = bits_per_lane(unit, matrix) // fmt.bits
    return element if length == 1 else f"Vector<{element}, {length}>"
