"""Time each study at its default size, as a user runs it, and report its peak memory.

python tools/bench_studies.py [NAME ...] [--figures docs/figures]
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

STUDIES = ("accumulation", "multiword", "solver", "stencil", "llm")


def run(name: str, folder: Path) -> str:
    start = time.perf_counter()
    command = [sys.executable, "-m", "mxemu", "study", name, "-o", str(folder)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"the {name} study failed")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    cpu = usage.ru_utime + usage.ru_stime
    return f"{name:<14}{time.perf_counter() - start:8.0f}{cpu:8.0f}{peak / 1e6:9.0f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", default=STUDIES, metavar="NAME")
    parser.add_argument("--figures", type=Path, metavar="DIR", help="copy each figure to DIR/NAME.png")
    arguments = parser.parse_args()
    print(f"{'study':<14}{'wall s':>8}{'CPU s':>8}{'peak MB':>9}")
    for name in arguments.names:
        with tempfile.TemporaryDirectory() as folder:
            print(run(name, Path(folder)), flush=True)
            if arguments.figures:
                shutil.copy(Path(folder, "figure.png"), arguments.figures / f"{name}.png")
