"""How time follows threads and size; and what a new process needs in time and memory."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import mxemu
from mxemu.bench.data import emulated
from mxemu.bench.timing import Call, Measurement, Settings, best_times
from mxemu.errors import MxemuError
from mxemu.tasks import available_cpus, run_all

_ARCHS = ("h100", "mi300x")
# The large product has this many times the usual edge.
_GROWTH = 4
# Only Linux says how much memory a process has held, apart from what its parent did.
_SHOWS_MEMORY = sys.platform == "linux"

_FIRST_MFMA = "import mxemu; mxemu.mfma([[0.125, 0.25]], [[3], [4]], 0.5, 'bf16', 'h100', strict={})"
_FIRST_GEMM = "import mxemu; mxemu.gemm([[0.125, 0.25]], [[3], [4]], 'bf16', 'h100', c=0.5, alpha=0.3)"

_BYTES_OF = """
import re, sys

def bytes_of(name):
    return 1024 * int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
"""
# Loading and compiling the kernels counts as extra memory, and so does the result.
_PRODUCT_MEMORY = f"""{_BYTES_OF}
import ml_dtypes, numpy, mxemu
size = int(sys.argv[1])
a, b = (numpy.full((size, size), 1.1, ml_dtypes.bfloat16) for _ in range(2))
before = bytes_of("VmRSS")
mxemu.mfma(a, b, None, "bf16", sys.argv[2])
print(bytes_of("VmHWM") - before)
"""
_COMMAND_MEMORY = f"""{_BYTES_OF}
from mxemu.cli import main
try:
    main(sys.argv[1:])
finally:
    print(bytes_of("VmHWM") if {_SHOWS_MEMORY} else 0)
"""

# The devices that `refine` is timed on, each with whether it may try the named rules first.
_REFINED = (
    ("h100", "fp16", True),
    ("rtx4060", "e4m3", True),
    ("mi300x", "bf16", False),
    ("rdna4", "fp16", False),
)


def scaling(settings: Settings) -> Iterator[Measurement]:
    cube, larger = (settings.size,) * 3, (_GROWTH * settings.size,) * 3
    for arch in _ARCHS:
        unit = mxemu.unit(arch, "bf16")
        single = emulated(unit, *cube)
        if available_cpus() > 1:
            calls = single, emulated(unit, *cube, threads=2), partial(_twice_at_once, single)
            one, two, apart = best_times(*calls, repeats=10 * settings.repeats)
            yield Measurement("speed on two threads", str(unit), one / two, "x one thread", at_least=1.7)
            # This shows how much the machine gives: its CPUs may share a core.
            yield Measurement("speed of two separate calls", str(unit), 2 * one / apart, "x one thread")
        (small,) = best_times(single, repeats=settings.repeats + 1)
        (large,) = best_times(emulated(unit, *larger), repeats=1)
        work = f"time per multiply-add at {larger[0]}^3"
        yield Measurement(work, str(unit), large / _GROWTH**3 / small, f"x that at {cube[0]}^3", 1.3)


def _twice_at_once(call: Call) -> None:
    run_all(lambda task: task(), [call, call], 2)


def process(settings: Settings) -> Iterator[Measurement]:
    unit = str(mxemu.unit("h100", "bf16"))
    first_calls = partial(_python, _FIRST_MFMA.format(False)), partial(_python, _FIRST_GEMM)
    mfma, gemm = best_times(*first_calls, repeats=settings.repeats)
    yield Measurement("first result", unit, mfma, "s", 2)
    yield Measurement("first gemm", unit, gemm / mfma, "x the first mfma", 1.1)
    # A strict conversion runs in a kernel that Numba compiles and caches. An ordinary call has no cache.
    with tempfile.TemporaryDirectory() as cache:
        for state, limit in (("cold", 8), ("warm", 2)):
            seconds = _seconds(_FIRST_MFMA.format(True), NUMBA_CACHE_DIR=cache)
            yield Measurement(f"first result through Numba, {state} cache", unit, seconds, "s", limit)
    yield Measurement("import ml_dtypes alone", "", _seconds("import ml_dtypes"), "s")
    if _SHOWS_MEMORY:
        for arch, size in zip(_ARCHS, (_GROWTH * settings.size, settings.size), strict=True):
            # The limit is four times the three matrices in float32, and 300 MB for the libraries.
            limit_bytes = 4 * (3 * size**2 * 4) + 300e6
            share = int(_python(_PRODUCT_MEMORY, str(size), arch)) / limit_bytes
            unit = str(mxemu.unit(arch, "bf16"))
            yield Measurement(f"extra memory at {size}^3", unit, share, f"x {limit_bytes / 1e6:.0f} MB", 1)


def hardware(settings: Settings) -> Iterator[Measurement]:
    """The commands that take a device's answers, as a user runs them. Ten million cases at the usual size."""
    cases = round(10**7 * (settings.size / 1024) ** 2)
    for arch, fmt, tries_named_rules in _REFINED:
        yield from _refinement(arch, fmt, tries_named_rules, cases)
    yield from _verification(cases // 25)


def _refinement(arch: str, fmt: str, tries_named_rules: bool, cases: int) -> Iterator[Measurement]:
    flags = [] if tries_named_rules else ["--no-named-rules"]
    with tempfile.TemporaryDirectory() as folder:
        cost = _command(
            "refine", "--emulate", arch, "--fmt", fmt, "--cases", str(cases), "-o", folder, *flags
        )
        checked = json.loads(Path(folder, "report.json").read_text())["cases"]
    work = " ".join(["refine", *flags, f"on {checked:,} cases"])
    yield Measurement(work, f"{arch} {fmt}", cost.seconds, "s", 120)
    if _SHOWS_MEMORY:
        yield Measurement(work, f"{arch} {fmt}", cost.peak_bytes / 1e6, "MB", 1000)


def _verification(cases: int) -> Iterator[Measurement]:
    """Whether `verify` streams: a dump that is ten times as long should need no more memory."""
    unit, random, costs = mxemu.unit("h100", "fp16"), np.random.default_rng(0), []
    with tempfile.TemporaryDirectory() as folder:
        for count in (cases, 10 * cases):
            a, b = random.standard_normal((2, count, unit.shape.k), np.float32).astype(np.float16)
            path = Path(folder, f"{count}.dump")
            mxemu.save_dump(path, a, b, None, mxemu.dot(a, b, None, None, unit), unit, origin="model")
            costs.append(_command("verify", str(path)))
    short, long = costs
    work = f"verify on {10 * cases:,} cases"
    yield Measurement(work, str(unit), long.seconds, "s")
    if _SHOWS_MEMORY:
        yield Measurement(
            work, str(unit), long.peak_bytes / short.peak_bytes, "x the memory for a tenth", 1.2
        )


class _CommandCost(NamedTuple):
    seconds: float
    peak_bytes: int


def _command(*arguments: str) -> _CommandCost:
    start = time.perf_counter()
    *_, last_line = _python(_COMMAND_MEMORY, *arguments).splitlines()
    return _CommandCost(time.perf_counter() - start, int(last_line))


def _seconds(program: str, **environment: str) -> float:
    return best_times(partial(_python, program, **environment), repeats=1)[0]


def _python(program: str, *arguments: str, **environment: str) -> str:
    """What a program prints, in a new process."""
    command = [sys.executable, "-c", program, *arguments]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    if done.returncode:
        raise MxemuError(f"a process that the benchmark started has failed:\n{done.stdout}{done.stderr}")
    return done.stdout
