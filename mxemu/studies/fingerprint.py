"""Telling whether a user's function, or the data that it reads, has changed since an earlier run."""

import ast
import dis
import hashlib
import pickle
import sys
import sysconfig
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import partial
from itertools import chain
from numbers import Number
from pathlib import PurePath
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

import numpy as np

from mxemu.blas.plan import Plan
from mxemu.model.formats import Format
from mxemu.model.units.unit import Unit
from mxemu.numpy.array import EmulatedArray
from mxemu.ops.tensors import is_tensor, tensor_to_array
from mxemu.studies.source import definitions

_KNOWN_BY_REPR = (Number, str, range, PurePath, Enum, np.dtype, Format, Plan, Unit, type)
# A function that calls one of these methods on a container keeps a log or a cache there.
_MUTATORS = {"append", "extend", "insert", "add", "update", "setdefault", "pop", "remove", "clear"}
_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def fingerprint(value: Any) -> str:
    """A digest that changes with the value. A function's covers its code and the variables that it reads.

    A study's folder stores it, so what it is made of is part of that format.
    """
    return hashlib.sha256(repr(_contents(value, {})).encode()).hexdigest()


def _contents(value: Any, seen: dict[int, tuple[int, Any]]) -> Any:
    """What decides a value, as lists and text that hold no address and no line number.

    A function or a container may come up again, even within itself. Then it is known by its number in `seen`,
    which also keeps it alive, so that no other object gets its identity.
    """
    if isinstance(value, _KNOWN_BY_REPR):
        return repr(value)
    if isinstance(value, np.ndarray | EmulatedArray) and not value.dtype.hasobject:
        return [str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).hexdigest()]
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if isinstance(value, CodeType):
        # The code that runs is not the source text's if the file was edited after it was imported.
        return [value.co_code, value.co_names, _contents(value.co_consts, seen)]
    if isinstance(value, FunctionType) or _is_container(value):
        if id(value) in seen:
            return seen[id(value)][0]
        seen[id(value)] = len(seen), value
    parts = _parts(value)
    if parts is not None:
        return [_contents(part, seen) for part in parts]
    # Another object's repr may leave out its contents, as a data frame's does.
    try:
        return hashlib.sha256(pickle.dumps(value)).hexdigest()
    except (pickle.PicklingError, TypeError, AttributeError):
        return repr(value)


def _parts(value: Any) -> list[Any] | None:
    """None for an object of an unknown kind."""
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, Namespace | SimpleNamespace):
        return list(vars(value).items())
    if is_dataclass(value):
        return [(field.name, getattr(value, field.name, None)) for field in fields(value)]
    if is_tensor(value):
        return [tensor_to_array(value.to_dense(), "a tensor that the study uses")]
    if _is_sparse_matrix(value):
        entries = value.tocoo()
        return [entries.shape, entries.row, entries.col, entries.data]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, FunctionType):
        return [value.__code__, value.__defaults__, value.__kwdefaults__, _variables_read(value)]
    return None


def _variables_read(function: FunctionType) -> dict[str, Any]:
    """The data and the functions from outside a function that it reads, without its logs and caches."""
    instructions = list(_instructions(function.__code__))
    variables = {}
    # Of a library's function only the closure counts, where a decorator keeps the user's function.
    if not function.__code__.co_filename.startswith(_LIBRARY_FOLDERS):
        for name in (step.argval for step in instructions if step.opname == "LOAD_GLOBAL"):
            value = function.__globals__.get(name)
            is_imported = isinstance(value, FunctionType) and value.__module__ != function.__module__
            if not is_imported:
                variables[name] = value
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        # A cell is empty until its variable is first assigned.
        with suppress(ValueError):
            variables[name] = cell.cell_contents

    assigned = {step.argval for step in instructions if step.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    filled = _variables_changed_in_place(function)
    read = {}
    for name, value in variables.items():
        is_input = _is_value(value) or (_is_container(value) and name not in filled)
        if is_input and name not in assigned:
            read[name] = value
    return read


def _is_value(value: Any) -> bool:
    """Other objects, such as a logger or a model, may never compare equal in another process."""
    kinds = (*_KNOWN_BY_REPR, tuple, frozenset, np.generic, np.ndarray, EmulatedArray, FunctionType, partial)
    return isinstance(value, kinds) or is_tensor(value) or _is_sparse_matrix(value)


def _is_container(value: Any) -> bool:
    return isinstance(value, list | dict | set | Namespace | SimpleNamespace) or is_dataclass(value)


def _is_sparse_matrix(value: Any) -> bool:
    sparse = sys.modules.get("scipy.sparse")
    return sparse is not None and sparse.issparse(value)


def _variables_changed_in_place(function: FunctionType) -> set[str]:
    """Such as `log` in `log[n].append(x)`, and `cache` in `cache[n] = x`."""
    names = set()
    for node in chain.from_iterable(map(ast.walk, definitions(function))):
        if not isinstance(node, ast.Attribute | ast.Subscript):
            continue
        is_mutator = isinstance(node, ast.Attribute) and node.attr in _MUTATORS
        if is_mutator or not isinstance(node.ctx, ast.Load):
            owner = node.value
            while isinstance(owner, ast.Attribute | ast.Subscript):
                owner = owner.value
            if isinstance(owner, ast.Name):
                names.add(owner.id)
    return names


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Those of a function, and of the functions and comprehensions inside it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
