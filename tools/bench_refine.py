"""Time the whole loop against an emulated device, as a user runs it, and report its peak memory.

python tools/bench_refine.py [GPU:FORMAT ...]

Exit status 1 if a run of 10 million cases takes 2 minutes or 1 GB.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

DEVICES = ("h100:fp16", "mi300x:bf16", "mi250x:bf16", "rtx4060:e4m3")
CASES = 10_000_000
MOST_SECONDS, MOST_BYTES = 120, 1e9


def within_limits(device: str, folder: Path) -> bool:
    gpu, fmt = device.split(":")
    command = [sys.executable, "-m", "mxemu", "refine", "--emulate", gpu, "--fmt", fmt, "-o", str(folder)]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    if status or json.loads((folder / "report.json").read_text())["cases"] != CASES:
        sys.exit(f"no fit on {CASES:,} cases from: {' '.join(command)}")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    stored = sum(path.stat().st_size for path in folder.rglob("*.json"))
    cpu = usage.ru_utime + usage.ru_stime
    print(f"{device:<14}{seconds:8.0f}{cpu:8.0f}{peak / 1e6:9.0f}{stored / 1e6:11.0f}", flush=True)
    return seconds < MOST_SECONDS and peak < MOST_BYTES


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("devices", nargs="*", default=DEVICES, metavar="GPU:FORMAT")
    devices = parser.parse_args().devices
    print(f"{'device':<14}{'wall s':>8}{'CPU s':>8}{'peak MB':>9}{'folder MB':>11}")
    with tempfile.TemporaryDirectory() as root:
        verdicts = [within_limits(device, Path(root, str(index))) for index, device in enumerate(devices)]
    sys.exit(0 if all(verdicts) else 1)
