"""Write testvectors/: `python -m tools.make_testvectors`. A test checks that the folder is current."""

from pathlib import Path
from typing import NamedTuple

from mxemu.hardware.cases.dot_products import Signature
from mxemu.hardware.cases.vectors import findings_from, render, targeted
from mxemu.hardware.cases.vectors.findings import applies
from mxemu.io.files import write_atomically
from mxemu.model.formats import (
    BF16,
    E2M1,
    E4M3,
    E4M3FNUZ,
    E5M2,
    E5M2FNUZ,
    FP16,
    FP32,
    FP64,
    TF32,
    UE4M3,
    UE8M0,
)
from mxemu.model.rules.rule import Rule
from mxemu.model.units.architectures import all_units
from mxemu.model.units.unit import Scaling, Unit
from tools import open_questions
from tools.worked_rules import answer, is_worked, worked_rule

FOLDER = Path(__file__).resolve().parents[1] / "testvectors"


class Sheet(NamedTuple):
    """One file: the catalogued units that take some formats, in a column for each worked rule."""

    signature: Signature
    columns: dict[Rule, list[Unit]]


def _sheet(*fields, **named) -> Sheet:
    signature = Signature(*fields, **named)
    columns = {}
    for unit in filter(is_worked, all_units()):
        if Signature.of(unit)._replace(k=signature.k) == signature:
            columns.setdefault(worked_rule(unit), []).append(unit)
    return Sheet(signature, columns)


# Where a step is as long as the instruction, k is twice that, so that the end of the step shows.
SHEETS = {
    "fp16": _sheet(FP16, FP16, 32),
    "fp16-to-fp16": _sheet(FP16, FP16, 32, FP16, FP16),
    "fp16-with-fp16-c": _sheet(FP16, FP16, 8, FP16, FP32),
    "bf16": _sheet(BF16, BF16, 16),
    "tf32": _sheet(TF32, TF32, 8),
    "fp32": _sheet(FP32, FP32, 4),
    "fp64": _sheet(FP64, FP64, 4, FP64, FP64),
    "e5m2": _sheet(E5M2, E5M2, 64),
    "e5m2-to-fp16": _sheet(E5M2, E5M2, 64, FP16, FP16),
    "e4m3fnuz-by-e5m2fnuz": _sheet(E4M3FNUZ, E5M2FNUZ, 32),
    "e4m3-with-ue8m0": _sheet(E4M3, E4M3, 32, scaling=Scaling(UE8M0, 32)),
    "e2m1-with-ue8m0": _sheet(E2M1, E2M1, 64, scaling=Scaling(UE8M0, 32)),
    "e2m1-with-ue4m3": _sheet(E2M1, E2M1, 64, scaling=Scaling(UE4M3, 16)),
}


def sheet_text(sheet: Sheet) -> str:
    """The vectors whose assumptions hold for at least one of the sheet's units, with their controls."""
    signature, vectors = sheet.signature, targeted(sheet.signature)
    answers = {}
    for rule, (unit, *_) in sheet.columns.items():
        answers[unit] = {vector.name: answer(unit, rule, vector) for vector in vectors}
    tables = [findings_from(signature, vectors, words.values()) for words in answers.values()]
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
