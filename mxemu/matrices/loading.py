"""`load_matrix`: one array from a file, with nothing guessed."""

import os
from pathlib import Path

import numpy as np

from mxemu.errors import InputError, blaming
from mxemu.files import PathLike, checked_path
from mxemu.formats import BF16, Array, Format, format_named
from mxemu.matrices.containers import read_mat, read_npz, read_safetensors
from mxemu.matrices.npy import NPY_MAGIC, ZIP_MAGIC, read_npy
from mxemu.matrices.options import Options
from mxemu.matrices.tables import GIVE_FORMAT, SETTLE_BITS, read_text_matrix
from mxemu.matrices.text import first_bytes, is_text
from mxemu.ops.arrays import as_array
from mxemu.ops.casting import from_bits

_BINARY_SUFFIXES = (".npy", ".npz", ".safetensors")
_OTHER_KINDS = "mxemu reads .npy, .npz, .mat, .safetensors, and text such as .csv"


def load_matrix(
    path: PathLike,
    fmt: object = None,
    *,
    name: str | None = None,
    bits: bool | None = None,
    header: bool | None = None,
    decimal: str | None = None,
) -> Array:
    """The values in a .npy, .npz, .mat, .safetensors or text file, unrounded. Text gives two axes.

    `name`, or a path of the form FILE:NAME, picks one of several arrays. `fmt` is the format of any
    bit patterns or raw bytes, which come back in its dtype. The rest settle what a file leaves open,
    which is otherwise an error: whether integers are `bits` or values, whether a first row of numbers
    is a `header`, and whether the `decimal` mark is "." or ",".
    """
    options = Options(None if fmt is None else format_named(fmt), bits, header, None, decimal)
    return read_matrix(path, options, name)[0]


def read_matrix(path: PathLike, options: Options, name: str | None = None) -> tuple[Array, list[str]]:
    file, name = split_name(checked_path(path)) if name is None else (checked_path(path), name)
    with blaming(file):
        stored = _read_binary(file, name)
        array = (
            read_text_matrix(file, options.fmt, options.bits, options.header, options.decimal)
            if stored is None
            else _settled(stored, options.fmt, options.bits)
        )
        return as_array(array, "the array"), []


def split_name(path: PathLike) -> tuple[Path, str | None]:
    """FILE:NAME as its two parts, unless a file has that whole name."""
    text = os.fspath(path)
    for colon in (index for index, char in enumerate(text) if char == ":"):
        if os.path.isfile(text[:colon]) and not os.path.exists(text):
            return Path(text[:colon]), text[colon + 1 :]
    return Path(text), None


def _read_binary(path: Path, name: str | None) -> Array | None:
    """The stored array, or None for text. A file's content says what it is, whatever its name."""
    start, suffix = first_bytes(path), path.suffix.lower()
    if not start:
        raise InputError("the file is empty")
    if start.startswith(ZIP_MAGIC):
        return read_npz(path, name)
    if start[8:9] == b"{" and not start[4:8].strip(b"\0"):
        return read_safetensors(path, name)
    if not is_text(start) and (start.startswith(b"MATLAB") or suffix == ".mat"):
        return read_mat(path, name)
    if name is not None:
        raise InputError(
            f"it holds no array named {name!r}; only .npz, .mat and .safetensors files name theirs"
        )
    if start.startswith(NPY_MAGIC):
        return read_npy(path)
    if start.startswith(b"version https://git-lfs"):
        raise InputError("a Git LFS pointer, not the data; run git lfs pull")
    if suffix in _BINARY_SUFFIXES:
        raise InputError(f"it does not begin as a {suffix} file does, so it is damaged or misnamed")
    if not is_text(start) or start.startswith((b"\x1f\x8b", b"\x80")):
        raise InputError(f"a binary or compressed file of an unknown kind; {_OTHER_KINDS}")
    return None


def _settled(array: Array, fmt: Format | None, bits: bool | None) -> Array:
    """Values, from an array that may hold values, bit patterns or raw bytes."""
    if array.dtype.type is np.void and not array.dtype.fields:
        return _from_raw_bytes(array, fmt)
    if array.dtype.kind not in "iu" or bits is False:
        return array
    if fmt is None and bits:
        raise InputError(f"bit patterns need their format; {GIVE_FORMAT}")
    # PyTorch long had no unsigned types beyond a byte, so its users save 16-bit words as int16.
    if not bits and (array.dtype.kind == "u" or (fmt and array.itemsize == fmt.dtype.itemsize < 8)):
        raise InputError(f"its {array.dtype.name} entries could be values or bit patterns; {SETTLE_BITS}")
    values: Array = from_bits(array, fmt) if bits else array
    return values


def _from_raw_bytes(array: Array, fmt: Format | None) -> Array:
    if fmt is None or array.itemsize != fmt.dtype.itemsize or (array.itemsize > 1 and fmt is not BF16):
        cause = f"it holds raw {array.itemsize}-byte entries, as numpy.save writes ml_dtypes' types"
        advice = {1: GIVE_FORMAT, 2: "if they are bf16, say so with --fmt bf16 (in Python, fmt)"}.get(
            array.itemsize, "save an array of numbers"
        )
        raise InputError(f"{cause}{f', and they cannot be {fmt}' if fmt else ''}; {advice}")
    values: Array = from_bits(array.view(fmt.word_dtype), fmt)
    return values
