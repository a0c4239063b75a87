"""Run `mxemu bench` here and in another checkout, in turns, and compare the rows that both have.

python tools/bench_against.py OTHER [TABLE...]
"""

import json
import os
import subprocess
import sys
from pathlib import Path

ROUNDS = 2
SLOWER = 1.1


def rows(checkout, table):
    command = [sys.executable, "-m", "mxemu", "bench", "--json", table]
    report = subprocess.check_output(command, cwd=checkout, env=os.environ | {"PYTHONPATH": str(checkout)})
    for row in json.loads(report)["tables"][table]:
        # `data` names only its worst unit. A speed-up is turned over, so that less is always better.
        name = row["work"] if table == "data" else f"{row['work']}: {row['unit']}"
        yield name, 1 / row["value"] if row["measure"] == "x one thread" else row["value"]


def main(other, *tables):
    checkouts = Path(other).resolve(), Path(__file__).resolve().parents[1]
    for table in tables or ("rules", "data", "shapes", "scaling", "process", "ladder"):
        theirs, ours = best = {}, {}
        for _ in range(ROUNDS):
            for checkout, found in zip(checkouts, best, strict=True):
                for name, value in rows(checkout, table):
                    found[name] = min(value, found.get(name, value))
        for name in (name for name in ours if theirs.get(name)):
            ratio = ours[name] / theirs[name]
            print(f"{theirs[name]:9.3g} {ours[name]:9.3g} {ratio:5.2f}{' !'[ratio > SLOWER]} {name}")


if __name__ == "__main__":
    main(*sys.argv[1:])
