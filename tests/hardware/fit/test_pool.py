"""The search's own kernel must agree with the emulator, or it would refute true trees."""

import numpy as np
import pytest

from mxemu.hardware.answers.sets import Answers
from mxemu.hardware.cases import suites
from mxemu.hardware.cases.dot_products import Cases, Signature, emulate
from mxemu.hardware.cases.hard import term_cases
from mxemu.hardware.fit.discovery.moves import Anatomy, if_valid
from mxemu.hardware.fit.discovery.tuning import shared_fields
from mxemu.hardware.fit.pool import Pool, Variants, unit_of
from mxemu.model.rules.rule import TreeRule
from tools.refine_campaign import random_tree


@pytest.mark.parametrize("seed", range(12))
def test_a_tree_of_a_grid_is_wrong_exactly_where_its_unit_is(seed):
    random, hidden = np.random.default_rng(seed), random_tree(seed, extreme=seed % 2)
    signature, is_nan = Signature.of(hidden), hidden.d_format.is_nan
    hard = term_cases(signature, random, 200, 3, edges=True)
    cases = Cases.joined([hard, suites.suite_cases(signature, 0, 0, 45)])
    d = emulate(hidden, cases, path="general")
    pool = Pool(signature, Answers(cases, d))
    assert not pool.losses(Variants.of(hidden.datapath)).by_case.any()

    anatomy, refuted = Anatomy(hidden.datapath, signature, random), 0
    for move in anatomy.sample(list(shared_fields(anatomy)), 8):
        variants = move.variants()
        index = int(random.integers(len(variants.values)))
        for unit in if_valid(lambda: unit_of(signature, TreeRule(tree=move.choice(index)))):  # noqa: B023
            found = emulate(unit, cases, path="general")
            wrong = (found != d) & ~(is_nan(found) & is_nan(d))
            assert ((pool.losses(variants.only([index])).by_case > 0) == wrong).all()
            refuted += wrong.any()
    assert refuted
