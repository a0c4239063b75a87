"""Time `quantize` on a 4096 x 4096 matrix against NumPy's abs().max() and a division, in CPU seconds.

python tools/bench_quantize.py
"""

from functools import partial

import numpy as np

import mxemu
from mxemu.bench.timing import Call, best_times
from mxemu.ops.quantize import SCHEMES

CASES = [
    *((name, {}) for name in SCHEMES),
    ("mxfp4", {"axis": 0}),
    *(("e4m3", {"block": block}) for block in ("tensor", "row", (128, 128))),
    ("int8", {"block": "row"}),
]


def seconds(call: Call) -> float:
    return best_times(call, repeats=3, cpu=True)[0]


if __name__ == "__main__":
    x = np.random.default_rng(0).standard_normal((4096, 4096), np.float32)
    baseline = seconds(lambda: x / np.abs(x).max())
    print(f"{'NumPy':<32}{baseline * 1e3:6.0f} ms")
    for scheme, options in CASES:
        taken = seconds(partial(mxemu.quantize, x, scheme, **options))
        label = " ".join([scheme, *(f"{name}={value}" for name, value in options.items())])
        print(f"{label:<32}{taken * 1e3:6.0f} ms{taken / baseline:6.1f} x")
