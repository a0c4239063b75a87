"""Files that hold several named arrays: .npz, .mat and .safetensors."""

import json
import math
import subprocess
import sys
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from mxemu.errors import InputError, MxemuError, import_extra, unknown_name
from mxemu.formats import BF16, E4M3, E4M3FNUZ, E5M2, E5M2FNUZ, UE8M0, Array
from mxemu.matrices.npy import Archive, check_size
from mxemu.matrices.text import first_bytes, quoted

_LISTED = 12
_MAT_NUMBERS = (
    "double",
    "single",
    "logical",
    "sparse",
    *(f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64)),
)
_TENSOR_DTYPES = {
    **{f"{kind}{bits}": np.dtype(f"<{kind.lower()}{bits // 8}") for kind in "FIU" for bits in (16, 32, 64)},
    "I8": np.dtype("i1"),
    "U8": np.dtype("u1"),
    "BOOL": np.dtype(bool),
    "BF16": BF16.dtype,
    **{f"F8_{fmt.name.upper()}": fmt.dtype for fmt in (E4M3, E5M2, E4M3FNUZ, E5M2FNUZ)},
    "F8_E8M0": UE8M0.dtype,
}


class MissingArrayError(InputError):
    """A file has no array of the name asked for."""


def _chosen(names: Collection[str], name: str | None) -> str:
    """The array that a name means, in any case if that is not ambiguous."""
    matches = [name] if name in names else [n for n in names if name is None or n.lower() == name.lower()]
    if len(matches) == 1:
        return str(matches[0])
    if not names:
        raise InputError("it holds no arrays that mxemu can read; for a spreadsheet, save it as .csv")
    listed = ", ".join(map(quoted, list(names)[:_LISTED])) + ", ..." * (len(names) > _LISTED)
    if matches:
        raise InputError(f"it holds {len(names)} arrays ({listed}); choose one as FILE:NAME")
    raise MissingArrayError(str(unknown_name("array", name, names, f"it holds {listed}")))


@contextmanager
def _library_errors(kind: str) -> Iterator[None]:
    """These libraries raise many types for a damaged file, and warn where they skip a part."""
    try:
        with warnings.catch_warnings(action="error", category=UserWarning):
            yield
    except (MxemuError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"not a readable {kind} file ({str(error)[:200]})") from error


def read_npz(path: Path, name: str | None) -> Array:
    with Archive(path) as archive:
        return archive.read(_chosen(archive.names, name))


def read_mat(path: Path, name: str | None) -> Array:
    if first_bytes(path).startswith(b"MATLAB 7.3"):
        raise InputError("a version 7.3 (HDF5) .mat file; save it again with save(..., '-v7')")
    scipy_io = import_extra("scipy.io", "files")
    with _library_errors(".mat"):
        variables = {entry[0]: entry[1:] for entry in scipy_io.whosmat(path, appendmat=False)}
        shape, kind = variables[name := _chosen(variables, name)]
        if kind not in _MAT_NUMBERS:
            raise InputError(f"{name} is a {kind}, not a matrix of numbers")
        check_size(tuple(shape), 8, name)
        _try_apart(path, name)
        value = scipy_io.loadmat(path, appendmat=False, variable_names=[name])[name]
        if not isinstance(value, np.ndarray):
            value = value.tocsc()
            value.check_format()
            value = value.toarray()
    # MATLAB stores whole doubles as narrower integers, which must not pass for bit patterns.
    array: Array = value.astype(float) if "int" not in kind and value.dtype.kind in "iu" else value
    return array


def _try_apart(path: Path, name: str) -> None:
    """SciPy's reader crashes the interpreter on a damaged type tag, so another process goes first."""
    trial = (
        "import sys, scipy.io; scipy.io.loadmat(sys.argv[1], appendmat=False, variable_names=sys.argv[2:])"
    )
    done = subprocess.run([sys.executable, "-P", "-c", trial, path, name], capture_output=True)
    if done.returncode not in (0, 1):
        raise InputError(f"the file is damaged, or too large: SciPy's reader crashed on {name}")


def read_safetensors(path: Path, name: str | None) -> Array:
    safetensors = import_extra("safetensors", "files")
    with _library_errors(".safetensors"), safetensors.safe_open(path, framework="numpy") as tensors:
        name = _chosen(tensors.keys(), name)
    # The library has checked the layout, but has no NumPy types for most of the narrow formats.
    with path.open("rb") as stream:
        tensor = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))[name]
        if (dtype := _TENSOR_DTYPES.get(tensor["dtype"])) is None:
            raise InputError(f"{name} is stored as {tensor['dtype']}, which mxemu does not read")
        shape = tuple(tensor["shape"])
        check_size(shape, dtype.itemsize, name)
        data = np.fromfile(
            stream, np.uint8, math.prod(shape) * dtype.itemsize, offset=tensor["data_offsets"][0]
        )
    return data.view(dtype).reshape(shape)
