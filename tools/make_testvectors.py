"""Write testvectors/: `python -m tools.make_testvectors`. A test checks that the folder is current."""

from pathlib import Path
from typing import NamedTuple

import mxemu
from mxemu.files import write_atomically
from mxemu.probes.cases import Signature
from mxemu.probes.vectors import feature_table, render, targeted
from mxemu.probes.vectors.table import applies
from mxemu.units.record import Unit
from tools import open_questions
from tools.worked_rules import Chip, Exact, Fma, Fused, Grouped, LateAdd, Lowered, Pairwise

FOLDER = Path(__file__).resolve().parents[1] / "testvectors"


class Sheet(NamedTuple):
    """One file: units that take the same formats, each with its rule from worked_rules."""

    signature: Signature
    chips: dict[Unit, Chip]


def sheet(fmt, k, *rows, **options) -> Sheet:
    chips = {
        mxemu.unit(arch, fmt, instruction=instruction, **options): chip for arch, instruction, chip in rows
    }
    return Sheet(Signature.of(next(iter(chips)))._replace(k=k), chips)


def _eight_bit_rows(ada_floor, floor):
    return (
        ("ada", None, Fused(16, 13, 13, ada_floor)),
        ("hopper", "wgmma", Fused(32, 13, 13, floor)),
        ("hopper", "mma.sync.m16n8k32", Lowered(32, 25, 23, floor)),
        ("hopper", "mma.sync.m16n8k16", Lowered(16, 25, 23, floor)),
        ("blackwell", None, Fused(32, 25, 23, floor)),
    )


_FP4 = ("blackwell", None, Grouped(64, 35, 23, -139))

# Where a step is as long as the instruction, k is twice that, so that the end of the step shows.
SHEETS = {
    "fp16": sheet(
        "fp16",
        32,
        ("cdna1", None, Exact(4)),
        ("cdna2", None, Pairwise(4)),
        ("cdna3", None, LateAdd(8)),
        ("volta", None, Fused(4, 23, 23, -131)),
        ("ampere", None, Fused(8, 24, 23, -132)),
        ("hopper", None, Fused(16, 25, 23, -133)),
    ),
    "fp16-to-fp16": sheet(
        "fp16",
        32,
        ("volta", None, Fused(4, 23, None, -19)),
        ("ampere", None, Fused(8, 24, None, -20)),
        ("hopper", None, Fused(16, 25, None, -21)),
        ("hopper", "mma.sync.m16n8k8", Fused(8, 25, None, -21)),
        acc="fp16",
    ),
    "fp16-with-fp16-c": sheet("fp16", 8, ("volta", None, Fused(4, 23, 23, -131)), acc=("fp16", "fp32")),
    "bf16": sheet(
        "bf16",
        16,
        ("cdna1", None, Exact(2)),
        ("cdna2", None, Pairwise(4)),
        ("cdna2", "v_mfma_f32_16x16x8bf16", Pairwise(2)),
        ("cdna3", None, LateAdd(8)),
        ("ampere", None, Fused(8, 24, 23, -132)),
        ("hopper", None, Fused(16, 25, 23, -133)),
        ("hopper", "mma.sync.m16n8k8", Fused(8, 25, 23, -133)),
    ),
    "tf32": sheet(
        "tf32",
        8,
        ("cdna3", None, LateAdd(4)),
        ("ampere", None, Fused(4, 24, 23, -132)),
        ("hopper", None, Fused(8, 25, 23, -133)),
        ("hopper", "wmma", Fused(4, 25, 23, -133)),
    ),
    "fp32": sheet("fp32", 4, ("cdna3", None, Fma())),
    "fp64": sheet("fp64", 4, ("cdna3", None, Fma())),
    "e5m2": sheet(
        "e5m2",
        64,
        ("cdna4", None, LateAdd(16, 13, (slice(8), slice(8, 16)))),
        *_eight_bit_rows(-132, -133),
    ),
    "e5m2-to-fp16": sheet("e5m2", 64, *_eight_bit_rows(-20, -21), acc="fp16"),
    "e4m3fnuz-by-e5m2fnuz": sheet(
        ("e4m3fnuz", "e5m2fnuz"), 32, ("cdna3", None, LateAdd(16, 24, (slice(0, 16, 2), slice(1, 16, 2))))
    ),
    "e4m3-with-ue8m0": sheet("e4m3", 32, ("blackwell", None, Fused(32, 25, 23, -133)), scale="ue8m0"),
    "e2m1-with-ue8m0": sheet("e2m1", 64, _FP4, scale="ue8m0"),
    "e2m1-with-ue4m3": sheet("e2m1", 64, _FP4, scale="ue4m3"),
}


def sheet_text(sheet: Sheet) -> str:
    """The vectors whose assumptions hold for at least one of the sheet's units, with their controls."""
    signature, vectors = sheet.signature, targeted(sheet.signature)
    answers = {unit: {v.name: chip.answer(v) for v in vectors} for unit, chip in sheet.chips.items()}
    tables = [feature_table(signature, vectors, words.values()) for words in answers.values()]
    useful = [vector for vector in vectors if any(applies(vector, table) for table in tables)]
    names = {vector.name for vector in useful} | {vector.control for vector in useful}
    shown = [vector for vector in vectors if vector.name in names]
    columns = {f"model of {unit}": [words[v.name] for v in shown] for unit, words in answers.items()}
    return render(signature, shown, columns)


def files() -> dict[str, str]:
    texts = {f"{name}.txt": sheet_text(sheet) for name, sheet in SHEETS.items()}
    return {**texts, "open-questions.md": open_questions.page()}


if __name__ == "__main__":
    for name, text in files().items():
        write_atomically(FOLDER / name, text)
