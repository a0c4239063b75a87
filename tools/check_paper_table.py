"""Compare the multiword study with the errors that Khattak and Mikaitis publish.

mxemu study multiword --paper -o paper
python tools/check_paper_table.py paper/results.csv ../shared/paper-tables/multiword.csv
"""

import csv
import sys
from pathlib import Path

from mxemu.units.architectures import architecture_named

Point = tuple[str, str, int, int]
TOLERANCE = 1e-6


def paired_errors(results: Path, table: Path) -> dict[Point, tuple[float, float]]:
    """Our error and the published one, by format, architecture, words and length."""
    ours = {
        (row["fmt"], row["arch"], int(row["words"]), int(row["k"])): float(row["error"])
        for row in csv.DictReader(results.read_text().splitlines())
    }
    pairs = {}
    for row in csv.DictReader(table.read_text().splitlines()):
        point = (row["format"], architecture_named(row["gpu"]).name, int(row["words"]), int(row["n"]))
        if point in ours:
            pairs[point] = (ours[point], float(row["error"]))
    return pairs


def disagreeing(pairs: dict[Point, tuple[float, float]]) -> list[Point]:
    return [point for point, (ours, theirs) in pairs.items() if not abs(ours / theirs - 1) <= TOLERANCE]


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    found = paired_errors(*map(Path, sys.argv[1:]))
    for point in disagreeing(found):
        print("{} on {}, words {}, K = {}: {:.6e}, published {:.6e}".format(*point, *found[point]))
    print(f"{len(found) - len(disagreeing(found))} of {len(found)} points agree to {TOLERANCE:g}")
