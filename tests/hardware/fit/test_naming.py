"""A tree that equals a named rule gets that rule's fields, however it is written."""

import numpy as np
import pytest

import mxemu
from mxemu.hardware.answers.sets import Answers
from mxemu.hardware.cases.dot_products import Cases, Signature, emulate
from mxemu.hardware.cases.drawing import nearest_words
from mxemu.hardware.cases.hard import piled_cases, term_cases
from mxemu.hardware.fit.naming import named_rules_like, nearest_named_tree
from mxemu.hardware.fit.pool import Pool
from tools.refine_campaign import made_up


def pool_of(unit, k):
    signature, random = Signature.of(unit)._replace(k=k), np.random.default_rng(0)
    parts = [term_cases(signature, random, 300, 3, edges=edges) for edges in (False, True)]
    cases = Cases.joined([*parts, piled_cases(signature, random, 200)])
    return Pool(signature, Answers(cases, emulate(unit, cases, path="general")))


@pytest.mark.parametrize(
    "hidden",
    [
        mxemu.unit("v100", "fp16").replace(align_bits=19, rounding="ru", flush=("a", "sums")),
        mxemu.unit("mi300x", "bf16").replace(groups=2, align_bits=17, c_bits=20, c_cutoff=18),
        mxemu.unit("mi250x", "bf16").replace(order="serial"),
    ],
    ids=lambda unit: unit.rule.family,
)
def test_a_rule_s_own_tree_gives_back_its_fields(hidden):
    assert next(named_rules_like(hidden.datapath, pool_of(hidden, hidden.shape.k))) == hidden.rule


def test_a_width_that_the_tree_writes_as_an_offset_is_read():
    hidden, k = made_up(17)
    lines = [
        "s0 = p0..p15  align(16, ru)",
        "d = s0 + c(offset=-12, drop=40)  align(21, ru)  round(rz, under=flush-before, zero=exact-plus)",
        *("flush_a = plus", "flush_b = signed", "product_exponent = normalised"),
    ]
    tree, pool = hidden.with_datapath("\n".join(lines)).datapath, pool_of(hidden, k)
    assert pool.explained_by(tree)
    rule = next(named_rules_like(tree, pool))
    assert (rule.family, rule.align_bits, rule.merge_rounding) == ("late-add", 16, "ru")


def test_an_exact_sum_is_read_as_a_group_that_cuts_nothing():
    hidden, k = made_up(59)
    lines = [
        "s0 = p0..p58",
        "s1 = s0  align(11, rna)",
        "d = s1 + c(drop=21)  align(38, rna, floor=-15)  round(rne, zero=exact-plus)",
        *("flush_a = signed", "product_exponent = normalised"),
    ]
    rule = next(named_rules_like(hidden.with_datapath("\n".join(lines)).datapath, pool_of(hidden, k)))
    assert (rule.family, rule.group_bits, rule.sum_bits) == ("late-add", 11, 38)


def test_a_width_that_the_tree_truncates_one_bit_lower_is_read():
    hidden, k = made_up(77)
    lines = [
        "s0 = p0..p15  align(10, rd)",
        "s1 = p16..p25  align(10, rd)",
        "s2 = s0 + s1  align(19, rz)",
        "d = s2 + c(bits=52, drop=11)  align(2, rna)  round(rna, under=flush-before, zero=exact-plus)",
        "flush_b = signed",
    ]
    # Two groups that tie in the last sum, unless the smaller is lost at the merge.
    a, b = np.zeros((2, 24, k))
    a[:, 0], b[:, 0], a[:, 16], b[:, 16] = (
        288,
        16,
        -(2.0 ** -(np.arange(24) // 3)),
        2.0 ** -(np.arange(24) % 3),
    )
    pool = pool_of(hidden, k)
    ties = Cases(
        nearest_words(a, hidden.a_format), nearest_words(b, hidden.b_format), np.zeros(24, np.uint16)
    )
    pool.add(Answers(ties, emulate(hidden, ties, path="general")))
    rule = next(named_rules_like(hidden.with_datapath("\n".join(lines)).datapath, pool))
    assert (rule.family, rule.group_bits, rule.merge_rounding) == ("late-add", 18, "rna")


def test_a_cut_of_products_is_tried_as_the_cut_of_any_groups():
    hidden = mxemu.unit("mi300x", "fp16").replace(groups=4, align_bits=48, group_bits=10, merge_rounding="rz")
    ungrouped = hidden.replace(groups=1, align_bits=10, group_bits=48)
    pool = pool_of(hidden, hidden.shape.k)
    assert not pool.explained_by(ungrouped.datapath)
    assert pool.explained_by(nearest_named_tree(ungrouped.datapath, pool))


def test_a_pass_without_products_is_found_in_the_rounding_before_it():
    lowered = mxemu.unit("h100", "e4m3", acc="fp16", instruction="mma.sync.m16n8k32")
    hidden = lowered.replace(groups=3, group_run=22, align_bits=1, align_rounding="ru", result_bits=5)
    lines = [
        "s0 = p0..p21  align(1, ru)  round(rne, bits=5)",
        "s1 = s0 + p22..p31  align(1, ru)  round(ru, bits=1)",
        "d = s1 + c  round(rne)",
    ]
    rule = next(named_rules_like(hidden.with_datapath("\n".join(lines)).datapath, pool_of(hidden, 32)))
    assert (rule.family, rule.groups, rule.group_run, rule.result_bits) == ("lowered", 3, 22, 5)


def test_a_tree_that_equals_no_rule_gets_no_name():
    lines = ["s0 = p1 + p2  round(rz)", "s1 = p0 + c  round(ru)", "d = s0 + s1 + p3  round(rne)"]
    hidden = mxemu.unit("v100", "fp16").with_datapath("\n".join(lines))
    assert not list(named_rules_like(hidden.datapath, pool_of(hidden, 4)))
