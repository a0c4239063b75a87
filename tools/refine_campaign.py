"""Blind recovery: hide a unit behind a function, or a hardware set behind its words, and judge `refine`.

    python tools/refine_campaign.py catalogue
    python tools/refine_campaign.py made-up --count 300
    python tools/refine_campaign.py hardware ../shared/hardware

Exit status 1 if any recovery is at fault. The tests run a few of each through the same functions.
"""

import argparse
import dataclasses
import json
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import mxemu
from mxemu.dumps import read_sets
from mxemu.formats import FP32, FP64, Array
from mxemu.probes import suites, vectors
from mxemu.probes.cases import Cases, Signature, emulate
from mxemu.probes.protocol import describe
from mxemu.probes.refine import Fit
from mxemu.probes.refine.space import SEARCHED
from mxemu.units.architectures import ARCHITECTURES
from mxemu.units.record import Unit
from mxemu.units.rules import FAMILIES

FRESH_SEED = 20_260_101


class Outcome(NamedTuple):
    name: str
    fit: Fit
    seconds: float
    faults: list[str]


def unscaled_units() -> list[Unit]:
    return [unit for arch in ARCHITECTURES.values() for unit in arch.units if not unit.scaling]


def catalogue() -> list[Unit]:
    """One unit for each distinct rule, formats and K."""
    return list({(unit.rule, Signature.of(unit)): unit for unit in unscaled_units()}.values())


def made_up(seed: int) -> tuple[Unit, int]:
    """A unit and its device's k. The families take turns, and each field takes any value that it may.

    A uniform draw mostly gives a step longer than k and a floor that nothing reaches, which hide the other
    fields. So for odd turns the step, the group run and the floor come from where they show.
    """
    draw = random.Random(seed)
    turn, index = divmod(seed, len(SEARCHED))
    rule_type = FAMILIES[SEARCHED[index]]
    hosts = [unit for unit in unscaled_units() if _accepts(unit, rule_type.family)]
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


def hide(unit: Unit) -> Callable[[Array, Array, Array], Array]:
    def device(a: Array, b: Array, c: Array) -> Array:
        words = (x.view(f"u{x.itemsize}") for x in (a, b, c))
        return emulate(unit, Cases(*words), path="general", threads=1).view(unit.d_format.dtype)

    return device


def refine_blind(hidden: Unit, k: int, **options: Any) -> Fit:
    fmt, acc = (hidden.a_format.name, hidden.b_format.name), (hidden.c_format.name, hidden.d_format.name)
    return mxemu.refine(hide(hidden), fmt, k=k, acc=acc, **options)


def missed_parameters(hidden: Unit, fit: Fit) -> list[str]:
    """The hidden values that are neither recovered nor within a reported range."""
    if fit.unit is None:
        return [fit.status]
    family = hidden.rule.family
    if family not in fit.survivors:
        return [f"family {family} is not among {list(fit.survivors)}"]
    recovered = {**fit.unit.rule.parameters(), "family": fit.unit.rule.family}
    return [
        f"{name} {value!r} is not in {fit.survivors[family].get(name)}"
        for name, value in {**hidden.rule.parameters(), "family": family}.items()
        if value not in fit.undetermined.get(name, [recovered.get(name)])
        or value not in fit.survivors[family].get(name, [value])
    ]


def fresh_mismatches(hidden: Unit, fit: Fit, per_family: int) -> list[str]:
    """Where the two units differ, on the targeted vectors and on new cases of each suite family."""
    if fit.unit is None:
        return []
    signature = fit.signature
    trials = {
        name: suites.family_cases(signature, name, FRESH_SEED, 0, per_family) for name in suites.FAMILIES
    }
    trials["targeted"] = vectors.as_cases(vectors.targeted(signature))
    counts = {
        name: np.count_nonzero(
            emulate(hidden, cases, path="general") != emulate(fit.unit, cases, path="general")
        )
        for name, cases in trials.items()
    }
    return [f"{count} mismatches on {name} cases" for name, count in counts.items() if count]


def hardware_sets(folder: Path) -> list[Path]:
    """The files of unscaled results."""
    entries = json.loads((folder / "index.json").read_text())
    return [folder / entry["file"] for entry in entries if not entry.get("scale_fmt")]


def table_unit(path: Path) -> Unit:
    """The catalogue's unit for a set's labels, which `Captures` does not pass on."""
    (results,) = read_sets(path)
    return results.labels.unit()


def _recoveries(
    hidden_units: Iterable[tuple[str, Unit, int]], options: argparse.Namespace
) -> Iterator[Outcome]:
    for name, hidden, k in hidden_units:
        start = time.process_time()
        fit = refine_blind(hidden, k, cases=options.cases, workers=1)
        seconds = time.process_time() - start
        faults = missed_parameters(hidden, fit) + fresh_mismatches(hidden, fit, options.fresh)
        yield Outcome(f"{name} {hidden.rule.family} {describe(fit.signature)}", fit, seconds, faults)


def _hardware(options: argparse.Namespace) -> Iterator[Outcome]:
    for path in hardware_sets(options.folder)[options.first :][: options.count]:
        start = time.process_time()
        fit = mxemu.refine(mxemu.Captures(path))
        seconds = time.process_time() - start
        shown = {
            name: fit.undetermined.get(name) or getattr(fit.unit, name, None)
            for name in ("step", "align_bits")
        }
        yield Outcome(f"{path.stem} {shown}", fit, seconds, missed_parameters(table_unit(path), fit))


def _outcomes(options: argparse.Namespace) -> Iterator[Outcome]:
    if options.campaign == "hardware":
        return _hardware(options)
    if options.campaign == "catalogue":
        units = catalogue()[options.first :][: options.count]
        return _recoveries(((unit.arch, unit, unit.shape.k) for unit in units), options)
    seeds = range(options.first, options.first + (options.count or 120))
    return _recoveries(((f"seed {seed}", *made_up(seed)) for seed in seeds), options)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("campaign", choices=("catalogue", "made-up", "hardware"))
    parser.add_argument("folder", nargs="?", type=Path, default=Path("../shared/hardware"))
    parser.add_argument("--first", type=int, default=0, help="the first unit, seed or set")
    parser.add_argument("--count", type=int, help="how many (default: all, or 120 made-up units)")
    parser.add_argument("--cases", type=int, default=20_000, help="cases that refine itself must pass")
    parser.add_argument("--fresh", type=int, default=10_000, help="cases per suite family that judge a fit")
    seconds, faulty = [], 0
    for name, fit, spent, faults in _outcomes(parser.parse_args()):
        verdict = "FAULT: " + "; ".join(faults) if faults else "ok"
        print(f"{name}: {spent:.1f} s, fits {', '.join(fit.survivors) or 'nothing'}: {verdict}", flush=True)
        seconds.append(spent)
        faulty += bool(faults)
    print(
        f"{len(seconds) - faulty} of {len(seconds)} recovered; CPU-seconds each: "
        f"median {statistics.median(seconds):.1f}, most {max(seconds):.1f}"
    )
    return 1 if faulty else 0


if __name__ == "__main__":
    sys.exit(main())
