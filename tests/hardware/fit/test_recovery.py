"""A quick subset of tools/refine_campaign.py: refine sees only a function."""

import dataclasses

import numpy as np
import pytest

import mxemu
from mxemu.hardware.cases import suites
from mxemu.model.rules.named import FAMILIES, LateAddRule
from mxemu.model.units.unit import Shape
from tests.hardware.fit.devices import FMA, VOLTA, Counting, fma, words
from tools import refine_campaign as campaign
from tools.refine_campaign import MADE_UP_FAMILIES

CATALOGUED = {
    "fma": mxemu.unit("a100", "fp64"),
    "exact": mxemu.unit("mi100", "bf16"),
    "pairwise": mxemu.unit("mi250x", "fp16"),
    "fused": mxemu.unit("a100", "tf32"),
    "lowered": mxemu.unit("h100", "e5m2", acc="fp16", instruction="mma.sync.m16n8k16"),
    "late-add": mxemu.unit("mi300x", "bf16"),
}


@pytest.mark.slow
@pytest.mark.parametrize("family", MADE_UP_FAMILIES)
def test_a_catalogued_rule_is_recovered(family):
    hidden = CATALOGUED[family]
    assert hidden.rule.family == family
    outcome = campaign.recovery(hidden, hidden.shape.k, cases=5000, fresh=2000)
    assert (outcome.found, outcome.faults) == (family, [])


@pytest.mark.slow
@pytest.mark.parametrize("seed", [2, 3, 5, 6, 7, 10])
def test_a_made_up_unit_is_recovered(seed):
    assert campaign.recovery(*campaign.made_up(seed), cases=5000, fresh=2000).faults == []


@pytest.mark.slow
def test_a_cut_that_rounds_is_not_taken_for_a_truncation_when_a_step_has_no_room_for_twins():
    rule = LateAddRule(
        step=3,
        rounding="rz",
        flush=("a", "sums"),
        overflow="saturate",
        signed_zeros=True,
        nan=0x7C63,
        groups=3,
        align_bits=48,
        align_rounding="rd",
        normalise_products=True,
        group_bits=42,
        sum_bits=24,
        c_bits=46,
        c_cutoff=37,
        normalised_bits=47,
        merge_rounding="rne",
        exponent_floor=-13,
        product_overflow=False,
    )
    hidden = mxemu.unit("h100", "fp16", acc="fp16").with_rule(rule)
    hidden = dataclasses.replace(hidden, shape=Shape(1, 1, 9))
    assert campaign.recovery(hidden, 9, cases=50_000, fresh=10_000).faults == []


@pytest.mark.parametrize("family", MADE_UP_FAMILIES)
def test_made_up_units_come_from_the_whole_range_of_every_field(family):
    first = MADE_UP_FAMILIES.index(family)
    rules = [campaign.made_up(seed)[0].rule for seed in range(first, 1200, len(MADE_UP_FAMILIES))]
    assert {rule.family for rule in rules} == {family}
    for field in dataclasses.fields(FAMILIES[family]):
        if field.name != "nan":
            allowed = FAMILIES[family].allowed(field.name)
            quarters = {4 * allowed.index(getattr(rule, field.name)) // len(allowed) for rule in rules}
            assert len(quarters) == min(len(allowed), 4), field.name


@pytest.mark.parametrize(("arch", "fmt"), [("rdna3", "fp16"), ("avx512-bf16", "bf16")])
def test_a_catalogued_rule_of_another_family_is_recognised(arch, fmt):
    hidden = mxemu.unit(arch, fmt)
    assert hidden.rule.family not in MADE_UP_FAMILIES
    assert campaign.refine_blind(hidden, 2, cases=100).unit.rule == hidden.rule


@pytest.fixture(scope="module")
def volta_fit():
    return campaign.refine_blind(VOLTA, 4, cases=5000)


def test_what_no_case_can_show_is_reported_as_a_range(volta_fit):
    undetermined = volta_fit.undetermined
    assert (volta_fit.unit.step, volta_fit.unit.align_bits) == (4, 23)
    assert not {"align_bits", "rounding", "nan"} & undetermined.keys()
    # No fp16 product is small enough to meet a low floor, and no step is seen to end after the last k.
    assert {-1024, VOLTA.exponent_floor} <= set(undetermined["exponent_floor"])
    assert undetermined["step"] == range(4, 65)


@pytest.mark.parametrize(
    "change", [{"align_bits": 24}, {"step": 2}, {"flush": "a"}, {"nan": 0x7FC00000}], ids=str
)
def test_the_campaign_s_judges_notice_a_wrong_parameter(volta_fit, change):
    other = VOLTA.replace(**change)
    (fault,) = campaign.missed_parameters(other, volta_fit)
    assert fault.startswith(*change)
    assert campaign.fresh_mismatches(other, volta_fit, 500)


def test_the_unit_goes_wherever_an_arch_does(volta_fit, tmp_path):
    volta_fit.unit.save(tmp_path / "unit.json")
    found = mxemu.load_unit(tmp_path / "unit.json")
    assert not found.evidence
    a, b = np.random.default_rng(0).standard_normal((2, 24, 24))
    for multiply in (
        lambda arch: mxemu.mfma(a, b, 1, "fp16", arch),
        lambda arch: mxemu.gemm(a, b, "fp16", arch),
    ):
        assert (words(multiply(found)) == words(multiply(VOLTA))).all()


def test_the_requested_count_is_passed_on_suite_cases():
    device = Counting()
    fit = mxemu.refine(device, "fp32", k=4, cases=60_000, seed=7)
    assert (fit.status, fit.cases, fit.mismatches, fit.counterexamples) == ("fit", 60_000, 0, ())
    assert fit.unit.rule == FMA.rule
    assert (fit.rounds[0].source, fit.rounds[-1].source) == ("probes", "suite")
    asked = np.concatenate(device.batches[-3:-1])
    assert (words(asked) == suites.suite_cases(fit.signature, 7, 0, 60_000).c).all()


def test_a_function_that_writes_to_its_arguments_does_no_harm():
    def in_place(a, b, c):
        c[:] = fma(a, b, c)
        a[:] = b[:] = 0
        return c

    assert mxemu.refine(in_place, "fp32", k=4, cases=100).unit.rule == FMA.rule
