"""Each vector is run on devices that differ in its feature, and gives the outcomes that it states."""

from collections import defaultdict
from functools import cache

import pytest

from mxemu.probes.vectors import FEATURES, as_cases, feature_table, targeted
from mxemu.probes.vectors.table import answers_by_name, applies, outcome_of
from tests.vectors.witnesses import WITNESSES, ask

cases_of = cache(lambda signature: as_cases(targeted(signature)))


@pytest.mark.parametrize("feature", FEATURES)
def test_devices_that_differ_in_a_feature_give_the_stated_outcomes(feature):
    seen = defaultdict(set)
    stated = {}
    for device, finding in WITNESSES[feature]:
        signature, answers = ask(device, cases_of)
        vectors = targeted(signature)
        table, words = (
            feature_table(signature, vectors, answers),
            answers_by_name(signature, vectors, answers),
        )
        assert finding in table[feature].findings, (device, table[feature].text)
        for vector in vectors:
            if vector.feature == feature and vector.outcomes:
                stated[vector.name] = len(vector.outcomes)
                if applies(vector, table):
                    outcome = outcome_of(vector, words)
                    assert finding in outcome.findings, (device, vector.name)
                    seen[vector.name].add(vector.outcomes.index(outcome))
    assert {name: seen[name] for name, count in stated.items() if len(seen[name]) < count} == {}
