"""Time each study at its default size and report its peak memory. Accumulation also runs RDNA.

python tools/bench_studies.py [NAME ...] [--figures docs/figures]
"""

import argparse
import sys
import tempfile
from pathlib import Path

from command_cost import HEADINGS, cost_of
from PIL import Image

RUNS = {name: name for name in ("accumulation", "multiword", "solver", "stencil", "llm")}
RUNS["perplexity"] = "llm --perplexity"
RUNS["accumulation"] += " --arch cdna1,cdna2,cdna3,cdna4,rdna3,rdna4,volta,ampere,ada,hopper,blackwell"
RUNS["readme"] = "accumulation --arch mi250x,mi300x,a100,h100,b200 --distribution positive"


def run(name: str, folder: Path) -> str:
    cost = cost_of(["study", *RUNS[name].split(), "-o", str(folder)])
    if cost.failed:
        sys.exit(f"the {name} study failed")
    return f"{name:<14}{cost}"


def save_small(figure: Path, target: Path) -> None:
    """With a palette, which takes a third of the bytes."""
    with Image.open(figure) as image:
        image.convert("RGB").quantize(256).save(target, optimize=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", default=list(RUNS), metavar="NAME", help=", ".join(RUNS))
    parser.add_argument("--figures", type=Path, metavar="DIR", help="save each figure as DIR/NAME.png")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in RUNS]:
        parser.error(f"no run is called {unknown[0]}; choose from {', '.join(RUNS)}")
    print(f"{'study':<14}{HEADINGS}")
    for name in arguments.names:
        with tempfile.TemporaryDirectory() as folder:
            print(run(name, Path(folder)), flush=True)
            if arguments.figures:
                save_small(Path(folder, "figure.png"), arguments.figures / f"{name}.png")
