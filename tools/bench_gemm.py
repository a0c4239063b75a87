"""Time plans against plain mfma, `identify`, and a language model. Exits 1 if a target is missed.

python tools/bench_gemm.py [plans] [identify] [model] [--size 1024]
"""

import argparse
import sys
import time
from collections.abc import Iterator
from functools import partial

import numpy as np

import mxemu
from mxemu import Plan, Stagger, StreamK
from mxemu.analysis.identify.space import choices_of
from mxemu.bench.data import NORMAL, operand
from mxemu.bench.timing import best_times
from mxemu.tasks import available_cpus
from mxemu.testing import assert_bitwise

MOST_RATIO, MOST_SECONDS, MOST_SEARCH_SECONDS = 1.5, 10, 60
REPEATS = 16
MODEL, TOKENS = "distilbert/distilgpt2", 128

DENSE = [("rtx4060", "e4m3"), ("h100", "e4m3"), ("h100", "bf16"), ("mi300x", "fp8"), ("mi250x", "fp16")]
UNITS = {f"{arch} {fmt}": mxemu.unit(arch, fmt) for arch, fmt in DENSE}
UNITS["a100 sparse"] = mxemu.unit("a100", "fp16", instruction="sparse")
ADA_SPLIT = partial(Plan.preset, "ada-fp8-split", merge="pairwise", promote_every=128)


def cases(size: int, unit: mxemu.Unit) -> dict[str, dict[str, object] | None]:
    """gemm's keywords, or None where the unit has no such plan."""
    lanes = None if unit.instruction == "wgmma" or unit.sparsity else 128 // unit.a_format.bits
    rows, columns = (Stagger(axis=axis, block=64, step=64, count=32) for axis in ("rows", "columns"))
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
        "lanes": lanes and {"plan": Plan(lane_width=lanes)},
        "2 slices, lanes": lanes and {"plan": Plan(slices=2, tile=128, lane_width=lanes)},
        "2 slices in 3 balanced splits": {"plan": Plan(slices=2, splits=3, assign="balanced")},
        "3 CUTLASS splits, summed in bf16": {
            "plan": Plan.preset("cutlass-split", splits=3, tile=64, running_sum="bf16"),
            "out": "bf16",
        },
        "staggered by 64 rows": {"plan": Plan(stagger=rows)},
        "staggered by 64 columns": {"plan": Plan(stagger=columns)},
        "staggered by 64 rows, lanes": lanes and {"plan": Plan(stagger=rows, lane_width=lanes)},
        "staggered by 64 columns, lanes": lanes and {"plan": Plan(stagger=columns, lane_width=lanes)},
        "stream-K, 128 x 128 on 48": {"plan": Plan(stream_k=StreamK(workgroups=48, rows=128, columns=128))},
        "stream-K, 128 x 128 on 304": {"plan": Plan(stream_k=StreamK(workgroups=304, rows=128, columns=128))},
        "truncated, then a bias": {
            "plan": Plan(out_rounding="rz", after_cast="bias"),
            "bias": random.random(size, np.float32),
            "out": "bf16",
        },
        "plain FMAs": None if unit.sparsity else {"plan": Plan(instruction="fma")},
    }


def plans(size: int) -> Iterator[bool]:
    for threads in sorted({1, available_cpus()}):
        yield from plans_on(size, threads)


def plans_on(size: int, threads: int) -> Iterator[bool]:
    columns = []
    for unit in UNITS.values():
        a, b = (operand(unit.a_format, (size, size), NORMAL, seed) for seed in (0, 1))
        if unit.sparsity:
            a[:, ::2] = 0
        options = {name: each for name, each in cases(size, unit).items() if each is not None}
        calls = [partial(mxemu.gemm, a, b, None, unit, threads=threads, **each) for each in options.values()]
        mfma = partial(mxemu.mfma, a, b, None, None, unit, threads=threads)
        plain, *times = best_times(mfma, *calls, repeats=REPEATS)
        columns.append({name: seconds / plain for name, seconds in zip(options, times, strict=True)})
    print(f"Time of gemm over mfma, {size}^3, threads={threads}; the target is at most {MOST_RATIO}")
    print(" " * 32 + "".join(f"{name:>14}" for name in UNITS))
    for name in columns[0]:
        print(f"{name:<32}" + "".join(f"{x[name]:14.2f}" if name in x else f"{'-':>14}" for x in columns))
        yield max(column.get(name, 0) for column in columns) <= MOST_RATIO


def identify() -> Iterator[bool]:
    """On the operands of an MI300X's published figure, not told the chip.

    Where a plan matches it is not told of tf32 either. A verdict is on the format that is claimed.
    """
    import torch

    generator = torch.Generator().manual_seed(8888)
    a, b = (torch.randn(1024, 1024, generator=generator).numpy() for _ in "ab")
    plan, random = Plan.preset("hipblaslt-tf32-1024"), np.random.default_rng(0)
    run = partial(mxemu.gemm, fmt="tf32", arch="mi300x")
    in_turn = Stagger(axis="rows", block=64, step=64, count=16)
    at_random = Stagger(axis="rows", block=64, starts=64 * random.permutation(16))
    order = random.permutation(1024)
    outputs = {
        "hipBLASLt's schedule": (run(a, b, plan=plan), True),
        "each 64 rows start 64 k later": (run(a, b, plan=plan.replace(stagger=in_turn)), True),
        "each 64 rows start at random": (run(a, b, plan=plan.replace(stagger=at_random)), True),
        "k in random order": (run(a[:, order], b[order]), False),
        "the last k dropped": (run(a[:, :-1], b[:-1]), False),
    }
    print(f"identify, 1024^3 in tf32, one thread; the target is under {MOST_SEARCH_SECONDS} s")
    for name, (d, has_match) in outputs.items():
        choices_of.cache_clear()
        start = time.process_time()
        found = mxemu.identify(a, b, None, d, "fp32" if has_match else "tf32", threads=1)
        seconds = time.process_time() - start
        outcome = "matched" if found.matches else found.diagnosis.verdict
        print(f"{name:<32}{seconds:5.1f} s of CPU, {found.tried:>7,} candidates: {outcome}")
        yield seconds < MOST_SEARCH_SECONDS and bool(found.matches) == has_match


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
        weight, bias = layer.weight.detach(), layer.bias.detach()
        assert_bitwise(seen["y"], mxemu.gemm(seen["x"], weight, "bf16", arch, bias=bias, out="bf16"))
        print(
            f"{arch:<8}{seconds:5.1f} s ({cpu:.1f} s of CPU), {run.emulated.total()} operators emulated, "
            f"{run.skipped.total()} not; a layer equals gemm"
        )
        yield seconds < MOST_SECONDS


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "parts", nargs="*", default=["model", "plans", "identify"], metavar="plans|identify|model"
    )
    parser.add_argument("--size", type=int, default=1024)
    arguments = parser.parse_args()
    parts = {"plans": partial(plans, arguments.size), "identify": identify, "model": model}
    if unknown := set(arguments.parts) - parts.keys():
        parser.error(f"choose from plans, identify and model, not {unknown.pop()}")
    met = [each for part in arguments.parts for each in parts[part]()]
    sys.exit(not all(met))
