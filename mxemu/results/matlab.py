"""The model_validation folders of Khattak and Mikaitis's MATLAB-tensor-core, as its authors saved them.

A folder has a_GPU_FORMAT.txt, b_GPU_FORMAT.txt, c_GPU_fp32.txt and a d_GPU_FORMAT.txt for each result
format. The files do not name their instruction, nor say what became of c; both are supplied here.
"""

import re
from pathlib import Path

import numpy as np

from mxemu.errors import InputError, blaming
from mxemu.formats import FP16, FP32, Array, format_named
from mxemu.kernels.convert import convert
from mxemu.results.harness import Harness, read_array_files
from mxemu.results.record import Labels, ResultSet
from mxemu.units.architectures import architecture_named

SOURCE = "MATLAB-tensor-core"

_NAME = re.compile(r"([abcd])_(.+)_([a-z0-9]+)\.txt", re.IGNORECASE)
_DEVICES = {"ada": "RTX 1000 Ada"}


def is_matlab_file(path: Path) -> bool:
    return _NAME.fullmatch(path.name) is not None


def read_matlab_folder(folder: Path) -> list[ResultSet]:
    """A set for each d file. Any file of a set that lacks the others is an error."""
    chips: dict[str, dict[str, dict[str, Path]]] = {}
    for path in sorted(folder.iterdir()):
        if match := _NAME.fullmatch(path.name):
            files = chips.setdefault(match[2], {name: {} for name in "abcd"})
            files[match[1].lower()][match[3]] = path
    sets = []
    with blaming(folder):
        for chip, files in chips.items():
            for name, found in files.items():
                if not found or (len(found) > 1 and name != "d"):
                    raise InputError(f"a set needs one {name}_{chip}_*.txt, and there are {len(found)}")
            inputs = {name: next(iter(files[name].items())) for name in "abc"}
            sets += [_read_set(chip, inputs | {"d": result}) for result in files["d"].items()]
    return sets


def _read_set(chip: str, files: dict[str, tuple[str, Path]]) -> ResultSet:
    a, b, saved_c, d = (format_named(files[name][0]) for name in "abcd")
    arch = architecture_named(chip)
    wgmma = a.bits == 8 and d is FP32 and arch.name == "hopper"
    family = "wgmma" if wgmma else "mma.sync" if a.bits == 8 else "wmma"
    labels = Labels(
        device=_DEVICES.get(chip.lower(), chip),
        arch=arch.name,
        instruction="mfma" if arch.vendor == "AMD" else family,
        a_format=a,
        b_format=b,
        c_format=d,
        d_format=d,
        origin="hardware",
        evidence="raw",
        source=SOURCE,
    )
    if saved_c is not d and (saved_c, d) != (FP32, FP16):
        raise InputError(f"c is saved as {saved_c}, which does not go with a d in {d}")
    adjust = np.zeros_like if wgmma else _round_c if saved_c is not d else None
    paths = {name: path.absolute() for name, (_, path) in files.items()}
    return read_array_files(str(files["d"][1]), paths, Harness(labels), saved_c, adjust)


def _round_c(c: Array) -> Array:
    return convert(c.reshape(-1), FP32, FP16, "rne")[0].reshape(c.shape)
