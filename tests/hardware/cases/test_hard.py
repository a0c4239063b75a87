"""The hard cases show what random ones seldom do."""

import numpy as np
import pytest

import mxemu
from mxemu.hardware.cases import suites
from mxemu.hardware.cases.dot_products import Signature, emulate
from mxemu.hardware.cases.hard import Aim, boundary_cases, mirrored, remainder_cases, term_cases, twinned

# The first sum's cut is rounded away, and what is left of it is cut far more coarsely.
HIDDEN_CUT = """
s0 = p1(offset=-2) + c(bits=13, drop=29)  align({}, rd)  round(rne)
d = p0 + s0(offset=-5)  align(12, rne)  round(rne)
"""


def words(unit):
    return lambda cases: emulate(unit, cases, path="general", threads=1)


def differ(unit, other, cases):
    return words(unit)(cases) != words(other)(cases)


def boundaries(unit, count):
    signature, random = Signature.of(unit), np.random.default_rng(0)
    return boundary_cases(signature, random, term_cases(signature, random, count, 2), words(unit))


def test_a_cut_that_a_coarser_one_hides_shows_at_the_boundaries_of_a_model_without_it():
    device, model = (mxemu.unit("ieee", "fp16").with_datapath(HIDDEN_CUT.format(bits)) for bits in (27, 52))
    assert differ(device, model, boundaries(model, 1000)).sum() > 5
    assert differ(device, model, suites.suite_cases(Signature.of(model), 0, 0, 20_000)).sum() == 0


def test_products_that_are_added_before_a_cut_show_at_the_boundaries_of_a_model_that_cuts_each():
    device = mxemu.unit("rdna4", "fp16", acc="fp16", instruction="v_dot2_f16_f16")
    model = device.with_datapath(
        "d = p0 + p1 + c(offset=-2, drop=24)  align(24, rd, floor=-16)  round(rne, zero=plus)"
    )
    cases = boundaries(model, 2000)
    differs = differ(device, model, cases) & ~device.d_format.is_nan(words(model)(cases))
    by_one_product, by_c, by_a_second_product = np.split(differs, 3)
    assert not by_one_product.any() and not by_c.any()
    assert np.count_nonzero(by_a_second_product) > 5


LATE_ADD = mxemu.unit("mi300x", "bf16").replace(merge_rounding="rne", sum_bits=20, group_bits=48)


@pytest.mark.parametrize(
    ("device", "model"),
    [
        ({"groups": 3, "align_bits": 48, "group_bits": 40}, {"align_bits": 40, "align_rounding": "rne"}),
        ({"align_bits": 40, "align_rounding": "rna"}, {"align_bits": 41, "align_rounding": "rz"}),
    ],
    ids=["groups that cut nothing", "a cut that rounds"],
)
def test_what_takes_two_tiny_products_shows_in_the_twins_of_cases_with_one(device, model):
    device, model = LATE_ADD.replace(**device), LATE_ADD.replace(**model)
    signature, random = Signature.of(model), np.random.default_rng(0)
    aimed = term_cases(signature, random, 100_000, 3, aim=Aim(widths=(20, 40)))
    wider, narrower = (model.replace(align_bits=model.align_bits + shift) for shift in (1, -1))
    show_the_cut = aimed.select(differ(wider, model, aimed) | differ(narrower, model, aimed))
    assert not differ(device, model, aimed).any()
    assert differ(device, model, twinned(signature, show_the_cut)).any()


def test_a_cut_that_rounds_up_shows_in_the_mirror_of_cases_that_it_passes():
    host = mxemu.unit("h100", "bf16")
    device, truncating, wide = (
        host.replace(align_bits=bits, align_rounding=cut)
        for bits, cut in ((36, "ru"), (36, "rz"), (48, "rz"))
    )
    signature, random = Signature.of(host), np.random.default_rng(0)
    cases = term_cases(signature, random, 20_000, 2, aim=Aim(widths=(36,)))
    rule_out_truncation_only = cases.select(differ(truncating, wide, cases) & ~differ(device, wide, cases))
    assert differ(device, wide, mirrored(signature, rule_out_truncation_only)).any()


@pytest.mark.parametrize("flush", [("b", "c"), ("a", "b", "c")])
def test_flushed_sums_of_narrow_operands_show_in_what_c_leaves_of_the_smallest(flush):
    host = mxemu.unit("b200", ("e3m2", "e2m3"), acc="fp16")
    device, model = host.replace(flush=(*flush, "sums")), host.replace(flush=flush)
    signature, random = Signature.of(model), np.random.default_rng(0)
    assert differ(device, model, remainder_cases(signature, random, 1024, words(model))).sum() > 5
    assert differ(device, model, term_cases(signature, random, 20_000, 3, edges=True)).sum() == 0


@pytest.mark.parametrize("fmt", ["e4m3", "tf32", "fp64"])
def test_boundary_cases_are_neighbours_with_different_results(fmt):
    unit = mxemu.unit("h100", fmt)
    cases = boundaries(unit, 200)
    below, above = cases.select(slice(200, 300)), cases.select(slice(300, 400))
    assert (above.c - below.c <= 1).all() and np.array_equal(above.a, below.a)
    assert np.mean(words(unit)(below) != words(unit)(above)) > 0.9
