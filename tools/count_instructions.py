"""Count the vector instructions in each rule's inner loop, which bound its speed.

    python tools/count_instructions.py [--assembly] [PATTERN]

A float32 BLAS needs one instruction per register of multiply-adds. Loads, stores and copies are not counted.
"""

import argparse
import re

from mxemu.bench.speed import rows
from mxemu.kernels import native
from mxemu.kernels.simd.blocks import block_source
from mxemu.kernels.simd.program import chain_of

AVX2 = native.Target("x86_64-unknown-linux-gnu", "znver3", "+f16c")
REGISTER_LANES = 8
ARITHMETIC = re.compile(r"\tv(?!mov|p?broadcast(ss|sd|d|q)\t[^%])")
MULTIPLY = re.compile(r"\tv(mul|fmadd\d+)p")
STORE = re.compile(r"\tvmov\w+\t%ymm\d+, \d*\(%r(?!sp)")


def inner_loop(assembly):
    """The first loop that multiplies and stores accumulators: the guarded form's, where there is one."""
    lines = assembly.splitlines()
    labels = {line[:-1]: index for index, line in enumerate(lines) if line.endswith(":")}
    for end, line in enumerate(lines):
        jump = re.match(r"\tj\w+\t(\S+)", line)
        body = lines[labels[jump[1]] : end] if jump else []
        if any(map(MULTIPLY.match, body)) and any(map(STORE.match, body)):
            return body
    raise ValueError("no loop multiplies")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--assembly", action="store_true")
    options = parser.parse_args()
    for _, _, unit in rows():
        if re.search(options.pattern, str(unit)):
            chain = chain_of(unit, AVX2, paired=False)
            loop = inner_loop(native.assembly(block_source(chain), AVX2))
            count = sum(bool(ARITHMETIC.match(line)) for line in loop)
            print(f"{count * REGISTER_LANES / (chain.lanes * chain.stride):5.1f}  {unit}")
            if options.assembly:
                print("\n".join(loop))


if __name__ == "__main__":
    main()
