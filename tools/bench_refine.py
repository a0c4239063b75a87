"""Time the whole loop against an emulated device, as a user runs it, and report its peak memory.

python tools/bench_refine.py [--discover] [GPU:FORMAT ...]

Exit status 1 if a run of 10 million cases takes 2 minutes or 1 GB.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from command_cost import HEADINGS, cost_of

DEVICES = ("h100:fp16", "mi300x:bf16", "mi250x:bf16", "rtx4060:e4m3")
DISCOVERED = ("avx512-bf16:bf16", "rdna4:fp16", "mi300x:bf16", "rtx4060:e4m3")
CASES = 10_000_000
MOST_SECONDS, MOST_BYTES = 120, 1e9


def within_limits(device: str, folder: Path, discover: bool) -> bool:
    gpu, fmt = device.split(":")
    arguments = ["refine", "--emulate", gpu, "--fmt", fmt, "-o", str(folder)]
    arguments += ["--no-named-rules"] * discover
    cost = cost_of(arguments, stderr=subprocess.DEVNULL)
    if cost.failed or json.loads((folder / "report.json").read_text())["cases"] != CASES:
        sys.exit(f"no fit on {CASES:,} cases from: mxemu {' '.join(arguments)}")
    stored = sum(path.stat().st_size for path in folder.rglob("*.json"))
    print(f"{device:<18}{cost}{stored / 1e6:11.0f}", flush=True)
    return cost.seconds < MOST_SECONDS and cost.peak_bytes < MOST_BYTES


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("devices", nargs="*", metavar="GPU:FORMAT")
    parser.add_argument("--discover", action="store_true", help="find each tree without the named rules")
    options = parser.parse_args()
    devices = options.devices or (DISCOVERED if options.discover else DEVICES)
    print(f"{'device':<18}{HEADINGS}{'folder MB':>11}")
    with tempfile.TemporaryDirectory() as root:
        verdicts = [
            within_limits(device, Path(root, str(index)), options.discover)
            for index, device in enumerate(devices)
        ]
    sys.exit(0 if all(verdicts) else 1)
