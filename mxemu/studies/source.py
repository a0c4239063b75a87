"""A user's function: loading it from a file, and finding its source text."""

import ast
import inspect
import sys
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from mxemu.errors import InputError, unknown_name
from mxemu.io.files import open_binary


def load_function(path: str, name: str) -> Callable[..., Any]:
    """Run a Python file, as a module that can import its neighbours, and take a function from it."""
    with open_binary(path) as stream:
        content = stream.read()
    file = Path(path).absolute()
    module = ModuleType("mxemu_study_file")
    module.__file__ = str(file)
    sys.path.insert(0, str(file.parent))
    # Dataclasses look for their module here. Once it is gone, Dask sends the function's code to the
    # workers, which need not have the file.
    sys.modules[module.__name__] = module
    try:
        exec(compile(content, file, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise InputError(f"{path} cannot be loaded: {described(error, str(file))}") from error
    finally:
        del sys.modules[module.__name__]

    if name not in vars(module):
        own = [key for key, x in vars(module).items() if getattr(x, "__module__", "") == module.__name__]
        raise unknown_name("function", name, own, f"{path} defines {', '.join(own) or 'none'}")
    function: Callable[..., Any] = vars(module)[name]
    return function


def described(error: BaseException, file: str | None) -> str:
    """An exception's type and message, and the last line of the user's file that it passed through."""
    text = f"{type(error).__name__}: {error}".removesuffix(": ")
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    return f"{text} (line {frames[-1].lineno})" if frames else text


def underlying(function: Callable[..., Any]) -> Any:
    """The function inside any partials and decorators."""
    function = inspect.unwrap(function)
    return underlying(function.func) if isinstance(function, partial) else function


def source_text(function: Callable[..., Any]) -> str | None:
    """None where Python has kept no text, and for a method or an object, whose text leaves out its state."""
    function = underlying(function)
    if not isinstance(function, FunctionType):
        return None
    if function.__name__ == "<lambda>":
        # `getsource` would give the whole statement, which changes with the call's other arguments.
        lambdas = [node for node in definitions(function) if isinstance(node, ast.Lambda)]
        return "\n".join(map(ast.unparse, lambdas)) or None
    try:
        return inspect.getsource(function)
    except (OSError, SyntaxError):
        return None


def definitions(function: FunctionType) -> list[ast.FunctionDef | ast.Lambda]:
    """The syntax of all functions that start on this one's line; nothing if Python has kept no text."""
    try:
        module = ast.parse("".join(inspect.findsource(function)[0]))
    except (OSError, SyntaxError):
        return []
    found: list[ast.FunctionDef | ast.Lambda] = []
    for node in ast.walk(module):
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
            if first == function.__code__.co_firstlineno:
                found.append(node)
    return found
