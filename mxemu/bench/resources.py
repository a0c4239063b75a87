"""How time follows threads and size; and what a new process needs in time and memory."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial

import mxemu
from mxemu.bench.data import emulated
from mxemu.bench.timing import Call, Measurement, Settings, best_times
from mxemu.kernels.parallel import run_all
from mxemu.tasks import available_cpus

_ARCHS = ("h100", "mi300x")
_GROWTH = 4
_ALLOWANCE = 300e6

_FIRST_RESULT = "import mxemu; mxemu.mfma([[0.125, 0.25]], [[3], [4]], 0.5, 'bf16', 'h100', strict={})"
# A strict conversion runs in a kernel that Numba compiles and caches. An ordinary call has no cache.
_FIRST_CALLS = (
    ("first result", False, 2),
    ("first result through Numba, cold cache", True, 8),
    ("first result through Numba, warm cache", True, 2),
)

# Loading and compiling the kernels counts as extra memory, and so does the result.
_EXTRA_MEMORY = """
import re, sys, ml_dtypes, numpy, mxemu

def kilobytes(name):
    return int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1])

size = int(sys.argv[1])
a, b = (numpy.full((size, size), 1.1, ml_dtypes.bfloat16) for _ in range(2))
before = kilobytes("VmRSS")
mxemu.mfma(a, b, None, "bf16", sys.argv[2])
print(1024 * (kilobytes("VmHWM") - before))
"""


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


def process(settings: Settings) -> Iterator[Measurement]:
    with tempfile.TemporaryDirectory() as cache:
        for work, strict, limit in _FIRST_CALLS:
            seconds = _seconds(_FIRST_RESULT.format(strict), NUMBA_CACHE_DIR=cache)
            yield Measurement(work, str(mxemu.unit("h100", "bf16")), seconds, "s", limit)
    yield Measurement("import ml_dtypes alone", "", _seconds("import ml_dtypes"), "s")
    if sys.platform == "linux":
        for arch, size in zip(_ARCHS, (_GROWTH * settings.size, settings.size), strict=True):
            bound = 4 * 3 * 4 * size**2 + _ALLOWANCE
            share = int(_python(_EXTRA_MEMORY, str(size), arch)) / bound
            unit = str(mxemu.unit(arch, "bf16"))
            yield Measurement(f"extra memory at {size}^3", unit, share, f"x {bound / 1e6:.0f} MB", 1)


def _seconds(program: str, **environment: str) -> float:
    return best_times(partial(_python, program, **environment), repeats=1)[0]


def _twice_at_once(call: Call) -> None:
    run_all(lambda task: task(), [call, call], 2)


def _python(program: str, *arguments: str, **environment: str) -> bytes:
    return subprocess.check_output([sys.executable, "-c", program, *arguments], env=os.environ | environment)
