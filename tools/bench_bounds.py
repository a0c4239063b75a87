"""What a bound costs, in CPU time against one float64 BLAS product of the same size.

python tools/bench_bounds.py [SIZE]
"""

import sys

import numpy as np
from threadpoolctl import threadpool_limits

import mxemu
from mxemu.bench.timing import Call, best_times


def cpu_seconds(call: Call) -> float:
    return best_times(call, repeats=3, cpu=True)[0]


def main(size: int = 1024) -> None:
    a, b = np.random.default_rng(0).standard_normal((2, size, size)).astype(np.float16)
    wide_a, wide_b = a.astype(np.float64), b.astype(np.float64)
    d, plan = (wide_a @ wide_b).astype(np.float16), mxemu.Plan(splits=4)
    calls = {
        "error_bound": lambda: mxemu.error_bound(a, b, None, "fp16", "h100"),
        "error_bound, 4 splits": lambda: mxemu.error_bound(a, b, None, "fp16", "h100", plan=plan),
        "assert_gemm_close, 2 GPUs": lambda: mxemu.testing.assert_gemm_close(
            d, a, b, "fp16", ["h100", "mi300x"]
        ),
        "exact_matmul": lambda: mxemu.exact_matmul(a, b),
    }
    with threadpool_limits(1):
        blas = cpu_seconds(lambda: wide_a @ wide_b)
        print(f"fp16, {size}^3; one float64 product takes {blas:.3f} s")
        for name, call in calls.items():
            print(f"{name:28}{cpu_seconds(call) / blas:6.1f} products")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
