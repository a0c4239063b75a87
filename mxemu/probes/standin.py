"""An emulated unit as a runner command: python -m mxemu.probes.standin UNIT.json REQUEST ANSWER."""

import os
import sys

from mxemu.errors import MxemuError
from mxemu.files import PathLike
from mxemu.probes.protocol import read_request, write_answer
from mxemu.probes.runner import EmulatedRunner
from mxemu.units.loading import load_unit


def command(unit_file: PathLike) -> list[str]:
    """What to give `Runner` so that this unit answers."""
    return [sys.executable, "-m", "mxemu.probes.standin", os.fspath(unit_file)]


def main(arguments: list[str]) -> int:
    if len(arguments) != 3:
        print(__doc__, file=sys.stderr)
        return 2
    unit_file, request, answer = arguments
    try:
        runner = EmulatedRunner(load_unit(unit_file))
        signature, cases = read_request(request)
        write_answer(answer, runner.labels, cases, runner.answer(signature, cases))
    except (MxemuError, OSError) as error:
        print(error, file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
