"""Blind recovery: hide a unit behind a function, or a hardware set behind its words, and judge `refine`.

    python tools/refine_campaign.py catalogue       every catalogued rule, which must come back by name
    python tools/refine_campaign.py made-up         seeded units of the named families, which must get a name
    python tools/refine_campaign.py hardware ../shared/hardware
    python tools/refine_campaign.py discovery       every catalogued rule, with the named rules off
    python tools/refine_campaign.py trees           seeded random trees; --extreme for irregular ones

Exit status 1 if any recovery is at fault. The tests run a few of each through the same functions.
"""

import argparse
import dataclasses
import json
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import product, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import mxemu
from mxemu.hardware.answers.finding import read_sets
from mxemu.hardware.cases import suites, vectors
from mxemu.hardware.cases.dot_products import Cases, Signature, emulate, is_probed
from mxemu.hardware.cases.hard import boundary_cases, term_cases
from mxemu.hardware.fit import Fit
from mxemu.hardware.fit.live import aim_at
from mxemu.hardware.protocol import describe
from mxemu.model.formats import FP32, FP64, Array
from mxemu.model.rules.named import FAMILIES
from mxemu.model.rules.random import random_datapath
from mxemu.model.rules.rule import Rule
from mxemu.model.units.architectures import ARCHITECTURES
from mxemu.model.units.unit import Shape, Unit

FRESH_SEED = 20_260_101
MADE_UP_FAMILIES = ("fma", "exact", "pairwise", "fused", "lowered", "late-add")
MADE_UP = 120
TREES = 100
TREE_FORMATS = (
    *[("bf16", "fp32"), ("fp16", "fp32")] * 3,
    *(("tf32", "fp32"), ("e4m3", "fp32"), ("e5m2", "fp32"), ("fp16", "fp16"), ("bf16", "bf16")),
)


class Recovery(NamedTuple):
    hidden: str
    seconds: float
    found: str
    """The family of the fitted unit, or else the status."""
    faults: list[str]
    other_fields: list[str]
    """Where a fit of the hidden family differs from the hidden rule. Two rules can have the same bits."""

    @classmethod
    def of(cls, hidden: Unit, fit: Fit, seconds: float, faults: list[str]) -> "Recovery":
        name = f"{hidden.rule.family} {describe(fit.signature)}"
        found = fit.unit.rule.family if fit.unit else fit.status
        other_fields = missed_parameters(hidden, fit) if found == hidden.rule.family != "tree" else []
        return cls(name, round(seconds, 1), found, faults, other_fields)

    def __str__(self) -> str:
        verdict = "FAULT: " + "; ".join(self.faults) if self.faults else "ok"
        remark = f" ({'; '.join(self.other_fields)})" if self.other_fields else ""
        return f"{self.hidden}; {self.seconds} s; {self.found}; {verdict}{remark}"


@cache
def float_units() -> list[Unit]:
    return [unit for arch in ARCHITECTURES.values() for unit in arch.units if is_probed(unit)]


@cache
def host_units() -> list[Unit]:
    """The GPUs' units whose formats made-up units take."""
    units = (unit for unit in float_units() if ARCHITECTURES[unit.arch].is_gpu)
    return [unit for unit in units if unit.rule.family in MADE_UP_FAMILIES and not unit.scaling]


def catalogue(units: list[Unit]) -> list[Unit]:
    """One unit for each distinct rule, formats and K. Each rule comes once before any comes again."""
    by_rule: dict[Rule, dict[Signature, Unit]] = {}
    for unit in units:
        by_rule.setdefault(unit.rule, {}).setdefault(Signature.of(unit), unit)
    return [
        unit for turn in zip_longest(*(units.values() for units in by_rule.values())) for unit in turn if unit
    ]


def distinct_datapaths() -> list[Unit]:
    """For each datapath and accumulator, with scales and without: the unit whose products range widest."""
    widest_last = sorted(float_units(), key=lambda x: (x.a_format.emax + x.b_format.emax, -x.shape.k))
    return list({(x.datapath, x.d_format, bool(x.scaling)): x for x in widest_last}.values())


def random_tree(seed: int, extreme: bool = False) -> Unit:
    """A unit of one or two steps, in formats that chips use."""
    draw = random.Random(seed)
    fmt, acc = draw.choice(TREE_FORMATS)
    step = draw.choice((1, 2, 3, 4, 4, 6, 8) if extreme else (1, 2, 4, 4, 6, 8, 8, 12, 16, 16, 32))
    host = mxemu.unit("ieee", fmt, acc=acc)
    host = dataclasses.replace(host, shape=Shape(1, 1, step * draw.choice((1, 2))))
    return host.with_datapath(random_datapath(seed, host.formats, step, extreme=extreme))


def made_up(seed: int) -> tuple[Unit, int]:
    """A unit and its device's k. The families take turns, and each field takes any value that it may.

    A uniform draw mostly gives a step longer than k and a floor that nothing reaches, which hide the other
    fields. So for odd turns the step, the group run and the floor come from where they show.
    """
    draw = random.Random(seed)
    turn, index = divmod(seed, len(MADE_UP_FAMILIES))
    rule_type = FAMILIES[MADE_UP_FAMILIES[index]]
    hosts = [unit for unit in host_units() if _accepts(unit, rule_type.family)]
    operand = draw.choice(sorted({unit.a_format.name for unit in hosts}))
    host = draw.choice([unit for unit in hosts if unit.a_format.name == operand])
    result = host.d_format
    choices = {field.name: rule_type.allowed(field.name) for field in dataclasses.fields(rule_type)}
    narrower = {"result_bits": range(1, result.fraction_bits + 1)}
    if turn % 2:
        floors = range(result.emin - result.fraction_bits, 1)
        narrower |= {
            "step": choices["step"][: host.shape.k],
            "group_run": range(1, 5),
            "exponent_floor": floors,
        }
    del choices["nan"]
    values = {name: draw.choice(narrower.get(name, allowed)) for name, allowed in choices.items()}
    nan = (
        draw.choice((0, result.sign_mask))
        | (result.inf_word or 0)
        | draw.randrange(1, 1 << result.fraction_bits)
    )
    hidden = host.with_rule(rule_type(**values, nan=nan))
    return hidden, draw.choice((host.shape.k, hidden.shape.k))


def _accepts(unit: Unit, family: str) -> bool:
    widest = max(unit.a_format.bits, unit.b_format.bits)
    return family == "fma" or (unit.a_format not in (FP32, FP64) and (family != "lowered" or widest <= 8))


def hide(unit: Unit) -> Callable[..., Array]:
    def device(*operands: Array) -> Array:
        words = (x.view(f"u{x.itemsize}") for x in operands)
        return emulate(unit, Cases(*words), path="general", threads=1).view(unit.d_format.dtype)

    return device


def refine_blind(hidden: Unit, k: int, **options: Any) -> Fit:
    fmt, acc = (hidden.a_format.name, hidden.b_format.name), (hidden.c_format.name, hidden.d_format.name)
    if hidden.scaling:
        options |= {"scale": hidden.scaling.format.name, "scale_block": hidden.scaling.block}
    return mxemu.refine(hide(hidden), fmt, k=k, acc=acc, **options)


def missed_parameters(hidden: Unit, fit: Fit) -> list[str]:
    """The hidden values that are neither recovered nor within a reported range."""
    if fit.unit is None:
        return [fit.status]
    if fit.unit.rule.family != hidden.rule.family:
        return [f"family {fit.unit.rule.family}, not {hidden.rule.family}"]
    missed = []
    for name, value in hidden.rule.parameters().items():
        fitting = fit.undetermined.get(name, [getattr(fit.unit, name)])
        if value not in fitting:
            missed.append(f"{name} {value!r} is not in {fitting}")
    return missed


def fresh_mismatches(hidden: Unit, fit: Fit, per_family: int) -> list[str]:
    """Where the two units differ, on the targeted vectors, new cases of each suite family, and hard cases."""
    if fit.unit is None:
        return []
    signature = fit.signature
    trials = {name: suites.cases_of_kind(signature, name, FRESH_SEED, 0, per_family) for name in suites.KINDS}
    trials["targeted"] = vectors.as_cases(vectors.targeted(signature))
    trials["hard"] = _aimed_cases([hidden, fit.unit], signature, per_family)
    counts = {
        name: np.count_nonzero(
            emulate(hidden, cases, path="general") != emulate(fit.unit, cases, path="general")
        )
        for name, cases in trials.items()
    }
    return [f"{count} mismatches on {name} cases" for name, count in counts.items() if count]


def _aimed_cases(units: list[Unit], signature: Signature, count: int) -> Cases:
    """At the widths, limits and boundaries of each unit. Refine itself could not aim at the hidden one's."""
    random, aim = np.random.default_rng(FRESH_SEED), aim_at(units)
    parts = []
    for terms, edges in product((2, 3, 4, 7), (False, True)):
        parts.append(term_cases(signature, random, count // 4, terms, edges=edges, aim=aim))
    for terms, unit in product((2, 3), units):
        parents = term_cases(signature, random, count // 8, terms, aim=aim)
        parts.append(boundary_cases(signature, random, parents, partial(emulate, unit, path="general")))
    return Cases.joined(parts)


def hardware_sets(folder: Path) -> list[Path]:
    """The files of unscaled results."""
    entries = json.loads((folder / "index.json").read_text())
    return [folder / entry["file"] for entry in entries if not entry.get("scale_fmt")]


def table_unit(path: Path) -> Unit:
    """The catalogue's unit for a set's labels, which `Captures` does not pass on."""
    (results,) = read_sets(path)
    return results.labels.unit()


def recovery(hidden: Unit, k: int, *, cases: int, fresh: int, named_rules: bool = True) -> Recovery:
    """Neither trees nor rules are unique, so the bits are judged, and whether a named rule got a name."""
    start = time.process_time()
    fit = refine_blind(hidden, k, cases=cases, workers=1, named_rules=named_rules)
    seconds = time.process_time() - start
    if fit.unit is None:
        return Recovery.of(hidden, fit, seconds, [fit.status])
    faults = [f"a fit, but {fault}" for fault in fresh_mismatches(hidden, fit, fresh)]
    if not fit.unit.nan_payloads:
        faults.append("NaN payloads are not modelled")
    if named_rules and fit.unit.rule.family == "tree" != hidden.rule.family:
        faults.append("no name")
    return Recovery.of(hidden, fit, seconds, faults)


def hardware_recovery(path: Path) -> Recovery:
    start = time.process_time()
    fit = mxemu.refine(mxemu.Captures(path))
    hidden = table_unit(path)
    return Recovery.of(hidden, fit, time.process_time() - start, missed_parameters(hidden, fit))


def _trials(options: argparse.Namespace) -> dict[str, Callable[[], Recovery]]:
    named = partial(recovery, cases=options.cases, fresh=options.fresh)

    def unnamed(hidden: Unit) -> Recovery:
        return named(hidden, hidden.shape.k, named_rules=False)

    if options.campaign == "hardware":
        return {path.stem: partial(hardware_recovery, path) for path in hardware_sets(options.folder)}
    if options.campaign == "catalogue":
        return {str(unit): partial(named, unit, unit.shape.k) for unit in catalogue(float_units())}
    if options.campaign == "discovery":
        return {str(unit): partial(unnamed, unit) for unit in distinct_datapaths()}
    if options.campaign == "trees":
        seeds = range(options.first + (options.count or TREES))
        return {f"seed {n}": lambda n=n: unnamed(random_tree(n, options.extreme)) for n in seeds}
    seeds = range(options.first + (options.count or MADE_UP))
    return {f"seed {n}": lambda n=n: named(*made_up(n)) for n in seeds}


def _recoveries(options: argparse.Namespace) -> Iterator[tuple[str, Recovery]]:
    logged = options.log.read_text().splitlines() if options.log and options.log.exists() else []
    done = {name: Recovery(*fields) for name, fields in map(json.loads, logged)}
    for name, trial in list(_trials(options).items())[options.first :][: options.count]:
        if name not in done:
            done[name] = trial()
            if options.log:
                with options.log.open("a") as log:
                    print(json.dumps([name, done[name]]), file=log)
        yield name, done[name]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("campaign", choices=("catalogue", "made-up", "hardware", "discovery", "trees"))
    parser.add_argument("folder", nargs="?", type=Path, default=Path("../shared/hardware"))
    parser.add_argument("--first", type=int, default=0, help="the first unit, seed or set")
    parser.add_argument("--count", type=int, help=f"how many (default: all, or {MADE_UP} made-up units)")
    parser.add_argument("--cases", type=int, default=200_000, help="cases that refine itself must pass")
    parser.add_argument("--fresh", type=int, default=112_000, help="cases per suite family that judge a fit")
    parser.add_argument("--extreme", action="store_true", help="draw every field of every sum of a tree")
    parser.add_argument("--log", type=Path, help="keep each outcome here, and skip those already kept")
    outcomes = []
    for name, outcome in _recoveries(parser.parse_args()):
        print(f"{name}: {outcome}", flush=True)
        outcomes.append(outcome)
    recovered = sum(not outcome.faults for outcome in outcomes)
    seconds = [outcome.seconds for outcome in outcomes]
    print(
        f"{recovered} of {len(outcomes)} recovered; "
        f"CPU-seconds each: median {statistics.median(seconds):.1f}, most {max(seconds):.1f}"
    )
    return 0 if recovered == len(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
