"""The text under testvectors/ is current, and its answers are the emulator's."""

import numpy as np
import pytest

from mxemu.probes.cases import emulate
from mxemu.probes.vectors import as_cases, targeted
from mxemu.reference.chain import dot
from tests.vectors.committed import read_sheet
from tools.make_testvectors import FOLDER, SHEETS, files
from tools.open_questions import QUESTIONS

EACH_SHEET = pytest.mark.parametrize("sheet", SHEETS)
ALL_QUESTIONS = [question for questions in QUESTIONS.values() for question in questions]


def test_the_folder_is_current_and_small():
    committed = {path.name: path.read_text() for path in FOLDER.iterdir() if path.name != "README.md"}
    generated = files()
    stale = [name for name in committed | generated if committed.get(name) != generated.get(name)]
    assert not stale, "run: python -m tools.make_testvectors"
    assert sum(map(len, committed.values())) < 600_000


@EACH_SHEET
def test_the_text_holds_the_vectors_bit_for_bit(sheet):
    names, cases, _ = read_sheet(sheet)
    by_name = {vector.name: vector for vector in targeted(SHEETS[sheet].signature)}
    for read, made in zip(cases, as_cases([by_name[name] for name in names]), strict=True):
        assert np.array_equal(read, made)


@EACH_SHEET
def test_the_kernels_give_the_committed_answers(sheet):
    names, cases, answers = read_sheet(sheet)
    for unit, expected in answers.items():
        assert [names[row] for row in np.flatnonzero(emulate(unit, cases) != expected)] == [], unit


@EACH_SHEET
def test_the_reference_gives_the_committed_answers(sheet):
    names, cases, answers = read_sheet(sheet)
    for row, name in enumerate(names):
        a, b, c, scale_a, scale_b = (() if words is None else words.tolist() for words in cases.select(row))
        for unit, expected in answers.items():
            assert dot(unit, a, b, c, scale_a=scale_a, scale_b=scale_b) == expected[row], (name, unit)


@pytest.mark.parametrize(
    "question", [q for q in ALL_QUESTIONS if q.rival], ids=lambda q: f"{q.unit}: {q.text}"
)
def test_an_open_questions_vector_separates_the_model_from_its_rival(question):
    assert question.answer(question.unit) != question.answer(question.rival_unit())
