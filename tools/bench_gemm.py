"""Time plans against plain mfma, and a language model under emulation. Exits 1 if a target is missed.

python tools/bench_gemm.py [plans] [model] [--size 1024]
"""

import argparse
import sys
import time
from collections.abc import Iterator
from functools import partial

import numpy as np

import mxemu
from mxemu import Plan
from mxemu.bench.data import NORMAL, operand
from mxemu.bench.timing import Call
from mxemu.testing import assert_bitwise

MOST_RATIO, MOST_SECONDS = 1.5, 10
REPEATS = 7
MODEL, TOKENS = "distilbert/distilgpt2", 128

UNITS = [("rtx4060", "e4m3"), ("h100", "e4m3"), ("h100", "bf16"), ("mi300x", "fp8"), ("mi250x", "fp16")]
ADA_SPLIT = partial(Plan.preset, "ada-fp8-split", merge="pairwise", promote_every=128)


def cases(size: int) -> dict[str, dict[str, object]]:
    blocks, random = -(-size // 128), np.random.default_rng(0)
    scale_a, scale_b = (random.random((rows, blocks), np.float32) for rows in (size, blocks))
    return {
        "plain": {},
        "promoted": {"plan": Plan.preset("promoted")},
        "4 contiguous splits": {"plan": Plan(splits=4)},
        "3 interleaved splits, promoted": {"plan": ADA_SPLIT(splits=3)},
        "8 interleaved splits, promoted": {"plan": ADA_SPLIT(splits=8)},
        "promoted, two scales, to bf16": {
            "plan": Plan.preset("promoted"),
            "scale_a": 0.3,
            "scale_b": 0.7,
            "out": "bf16",
        },
        "block-wise scales": {"scale_a": scale_a, "scale_b": scale_b, "scale_block": (1, 128, 128)},
    }


def best_cpu_times(calls: list[Call]) -> np.ndarray:
    """The calls take turns, so that a slow spell of the machine hits all alike."""

    def cpu_time(call: Call) -> float:
        start = time.process_time()
        call()
        return time.process_time() - start

    return np.min([list(map(cpu_time, calls)) for _ in range(REPEATS + 1)], axis=0)


def plans(size: int) -> Iterator[bool]:
    options, columns = cases(size), []
    for arch, fmt in UNITS:
        unit = mxemu.unit(arch, fmt)
        a, b = (operand(unit.a_format, (size, size), NORMAL, seed) for seed in (0, 1))
        calls = [partial(mxemu.gemm, a, b, fmt, arch, threads=1, **each) for each in options.values()]
        plain, *times = best_cpu_times([partial(mxemu.mfma, a, b, None, fmt, arch, threads=1), *calls])
        columns.append(times / plain)
    print(f"CPU time of gemm over mfma, {size}^3, one thread; the target is at most {MOST_RATIO}")
    print(" " * 32 + "".join(f"{' '.join(unit):>14}" for unit in UNITS))
    for name, ratios in zip(options, np.transpose(columns), strict=True):
        print(f"{name:<32}" + "".join(f"{ratio:14.2f}" for ratio in ratios))
        yield max(ratios) <= MOST_RATIO


def model() -> Iterator[bool]:
    import torch
    import transformers

    network = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokens = tokenizer(mxemu.gemm.__doc__, return_tensors="pt").input_ids[:, :TOKENS]
    layer, seen = network.transformer.h[3].mlp.c_proj, {}
    layer.register_forward_hook(lambda _, inputs, output: seen.update(x=inputs[0], y=output))
    print(f"{MODEL}, {tokens.shape[1]} tokens in bf16, first pass; the target is under {MOST_SECONDS} s")
    for arch in ("h100", "mi300x"):
        start, cpu_start = time.perf_counter(), time.process_time()
        with torch.no_grad(), mxemu.torch.emulate(arch) as run:
            network(tokens)
        seconds, cpu = time.perf_counter() - start, time.process_time() - cpu_start
        assert_bitwise(
            seen["y"], mxemu.gemm(seen["x"], layer.weight, "bf16", arch, bias=layer.bias, out="bf16")
        )
        print(
            f"{arch:<8}{seconds:5.1f} s ({cpu:.1f} s of CPU), {run.emulated.total()} operators emulated, "
            f"{run.skipped.total()} not; a layer equals gemm"
        )
        yield seconds < MOST_SECONDS


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("parts", nargs="*", default=["model", "plans"], metavar="plans|model")
    parser.add_argument("--size", type=int, default=1024)
    arguments = parser.parse_args()
    parts = {"plans": partial(plans, arguments.size), "model": model}
    if unknown := set(arguments.parts) - parts.keys():
        parser.error(f"choose from plans and model, not {unknown.pop()}")
    met = [each for part in arguments.parts for each in parts[part]()]
    sys.exit(not all(met))
