"""The text under testvectors/ is current, and its answers are the emulator's."""

from dataclasses import replace

import numpy as np
import pytest

from mxemu.hardware.cases.dot_products import emulate
from mxemu.hardware.cases.vectors import FEATURES, as_cases, targeted
from mxemu.model.reference.chain import dot
from mxemu.model.units.architectures import all_units
from tests.hardware.cases.vectors.committed import MANUAL, read_sheet
from tools.make_testvectors import FOLDER, SHEETS, files
from tools.open_questions import QUESTIONS
from tools.worked_rules import is_worked, worked_rule

EACH_SHEET = pytest.mark.parametrize("sheet", SHEETS)
ALL_QUESTIONS = [question for questions in QUESTIONS.values() for question in questions]


def test_the_folder_is_current_and_small():
    committed = {
        path.name: path.read_text(encoding="utf-8") for path in FOLDER.iterdir() if path.name != "README.md"
    }
    generated = files()
    stale = [name for name in committed | generated if committed.get(name) != generated.get(name)]
    assert not stale, "run: python -m tools.make_testvectors"
    assert sum(map(len, committed.values())) < 1 << 20


@EACH_SHEET
def test_the_text_holds_the_vectors_bit_for_bit(sheet):
    names, cases, _ = read_sheet(sheet)
    by_name = {vector.name: vector for vector in targeted(SHEETS[sheet].signature)}
    for read, made in zip(cases, as_cases([by_name[name] for name in names]), strict=True):
        assert np.array_equal(read, made)


@EACH_SHEET
def test_every_unit_of_these_formats_gives_its_columns_answers(sheet):
    names, cases, answers = read_sheet(sheet)
    signature, columns = SHEETS[sheet]
    for units in columns.values():
        for unit in units:
            # An instruction longer than the vectors would pad them, and padding turns -0 into +0.
            unpadded = replace(unit, shape=unit.shape._replace(k=min(unit.shape.k, signature.k)))
            wrong = np.flatnonzero(emulate(unpadded, cases, path="general") != answers[units[0]])
            assert [names[row] for row in wrong] == [], unit


def test_every_other_unit_has_the_rule_of_one_that_has_a_column():
    rules = {(rule, u.d_format): u.rule for s in SHEETS.values() for rule, (u, *_) in s.columns.items()}
    units = filter(is_worked, all_units())
    assert [unit for unit in units if rules.get((worked_rule(unit), unit.d_format)) != unit.rule] == []


@EACH_SHEET
def test_the_simd_path_and_the_reference_give_the_committed_answers(sheet):
    names, cases, answers = read_sheet(sheet)
    for unit, expected in answers.items():
        assert [names[row] for row in np.flatnonzero(emulate(unit, cases) != expected)] == [], unit
        for row in range(len(names)):
            a, b, c, scale_a, scale_b = (() if x is None else x.tolist() for x in cases.select(row))
            assert dot(unit, a, b, c, scale_a=scale_a, scale_b=scale_b) == expected[row], (names[row], unit)


@pytest.mark.parametrize("question", ALL_QUESTIONS, ids=lambda q: f"{q.unit}: {q.text}")
def test_an_open_questions_vector_separates_the_model_from_its_rival(question):
    assert question.prediction() != question.rival_answer()


def test_the_text_explains_every_open_questions_vector():
    explained = {name for sheet in SHEETS for name in read_sheet(sheet)[0]}
    assert {question.vector for question in ALL_QUESTIONS} <= explained


def test_the_manual_names_every_feature():
    page = MANUAL.read_text(encoding="utf-8")
    assert [name for name in FEATURES if f"`{name}`" not in page] == []
    assert f"{len(SHEETS)} sets of formats" in page
