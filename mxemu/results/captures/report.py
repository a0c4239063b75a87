"""What a capture shows: the device's features, and how a model fares on every case."""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mxemu.errors import FileFormatError
from mxemu.files import PathLike
from mxemu.formats import Array
from mxemu.probes import protocol
from mxemu.probes.cases import Cases, emulate
from mxemu.probes.vectors import Reading, as_cases, feature_table, targeted
from mxemu.results.captures import compact
from mxemu.results.captures.check import Check, check_part, part_count
from mxemu.results.captures.compact import CaptureTally, CompactCapture
from mxemu.results.captures.full import SUFFIX, FullCapture
from mxemu.results.captures.record import Capture, Progress, header_fields
from mxemu.results.captures.stored import open_capture, without_twins
from mxemu.tasks import run_tasks
from mxemu.units.record import Unit

ANSWER_SUFFIX = ".answer"
_SUFFIXES = (SUFFIX, compact.SUFFIX, ANSWER_SUFFIX)


@dataclass(frozen=True)
class Report:
    capture: Capture
    model: Unit | None
    tally: CaptureTally
    features: dict[str, Reading]
    model_features: dict[str, Reading]

    @property
    def mismatches(self) -> int:
        return sum(self.tally.mismatches.values())

    @property
    def interrupted(self) -> bool:
        return isinstance(self.capture, FullCapture) and self.capture.torn

    def to_dict(self) -> dict[str, Any]:
        capture = self.capture
        features = {
            name: {"title": row.title, "status": row.status, "device": row.text}
            | ({"model": self.model_features[name].text} if self.model else {})
            for name, row in self.features.items()
        }
        return {
            "capture": capture.path,
            **header_fields(capture.signature, capture.labels, capture.seed),
            "vectors": capture.vectors.size,
            "cases": capture.suite_size,
            "interrupted": self.interrupted,
            "model": self.model and str(self.model),
            "mismatches": self.mismatches if self.model else None,
            "vector_mismatches": self.tally.mismatches.get(0),
            "exact_count": self.tally.exact,
            "examples": self.tally.examples,
            "features": features,
        }


def find_captures(paths: Iterable[PathLike]) -> list[Capture]:
    """The captures and answers that are named, or lie directly in the folders that are."""
    found: list[Path] = []
    for path in map(Path, paths):
        inside = sorted(path.iterdir()) if path.is_dir() else None
        files = [path] if inside is None else [child for child in inside if child.name.endswith(_SUFFIXES)]
        if not files:
            patterns = ", ".join(f"*{suffix}" for suffix in _SUFFIXES)
            raise FileFormatError(f"{path} holds no answers ({patterns}); a kit's `make run` writes them")
        found += files
    return without_twins(map(_opened, found))


def stem(capture: Capture) -> str:
    name = Path(capture.path).name
    return next((name.removesuffix(suffix) for suffix in _SUFFIXES if name.endswith(suffix)), name)


def _opened(path: Path) -> Capture:
    if path.suffix != ANSWER_SUFFIX:
        return open_capture(path, allow_torn=True)
    signature, vectors = protocol.read_request(path.with_suffix(".request"))
    labels, words = protocol.read_answer(path, signature, vectors)
    if not vectors.size:
        raise FileFormatError(f"{path}: it answers no cases")
    asked: dict[str, Any] = {"signature": signature, "vectors": vectors, "vector_answers": words}
    return CompactCapture(path=str(path), labels=labels, seed=0, chunks=(), model=None, listed=(), **asked)


def report(
    capture: Capture,
    model: Unit | None,
    *,
    executor: Executor | None = None,
    progress: Progress | None = None,
) -> Report:
    """Read every part of a capture. Without a model, they are still checked for damage."""

    def checks() -> Iterator[Check]:
        parts = range(part_count(capture))
        # A cluster's workers have another working directory.
        read = partial(_read, replace(capture, path=os.path.abspath(capture.path)), model)
        for part, check in run_tasks(read, parts, executor=executor, ordered=True):
            if progress:
                progress(part + 1, len(parts))
            if check is not None:
                yield check

    tally = CaptureTally(capture.signature, checks())
    answers = [capture.vector_answers] + ([emulate(model, capture.vectors)] if model else [])
    features, *model_features = _feature_tables(capture, answers)
    return Report(capture, model, tally, features, model_features[0] if model else {})


def _read(capture: Capture, model: Unit | None, part: int) -> Check | None:
    if model is not None:
        return check_part(capture, model, part, threads=1)
    if part:
        capture.answers(part - 1, capture.inputs(part - 1))
    return None


def _feature_tables(capture: Capture, answers: list[Array]) -> list[dict[str, Reading]]:
    """Vectors are found by their words, since another release may have asked other ones."""
    vectors = targeted(capture.signature)
    captured = {key: row for row, key in enumerate(_keys(capture.vectors))}
    rows = [captured.get(key) for key in _keys(as_cases(vectors))]
    # Some of a feature's vectors could suggest what all of them would rule out.
    incomplete = {vector.feature for vector, row in zip(vectors, rows, strict=True) if row is None}
    kept = [index for index, vector in enumerate(vectors) if vector.feature not in incomplete]
    usable = [vectors[index] for index in kept]
    asked = np.array([rows[index] for index in kept], np.intp)
    tables = [feature_table(capture.signature, usable, words[asked].tolist()) for words in answers]
    return [
        {
            name: row._replace(text="not captured") if name in incomplete else row
            for name, row in table.items()
        }
        for table in tables
    ]


def _keys(cases: Cases) -> list[bytes]:
    return [protocol.encode(*cases.select(slice(row, row + 1))) for row in range(cases.size)]
