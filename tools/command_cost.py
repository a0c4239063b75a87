"""What an mxemu command costs in a process of its own, for the benchmarks beside this file."""

import os
import subprocess
import sys
import time
from typing import NamedTuple

HEADINGS = f"{'wall s':>8}{'CPU s':>8}{'peak MB':>9}"


class Cost(NamedTuple):
    failed: bool
    seconds: float
    cpu_seconds: float
    peak_bytes: int

    def __str__(self) -> str:
        return f"{self.seconds:8.0f}{self.cpu_seconds:8.0f}{self.peak_bytes / 1e6:9.0f}"


def cost_of(arguments: list[str], stderr: int | None = None) -> Cost:
    start = time.perf_counter()
    command = [sys.executable, "-m", "mxemu", *arguments]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=stderr) as process:
        _, status, usage = os.wait4(process.pid, 0)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Cost(status != 0, time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak)
