"""`study`: a study of a user's own function."""

import copy
import inspect
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import rich.console
import rich.progress

from mxemu.errors import InputError, InputTypeError
from mxemu.io.files import PathLike
from mxemu.model.formats import FormatsLike
from mxemu.model.units.lookup import ArchLike, is_capability
from mxemu.model.units.unit import Unit
from mxemu.ops.arrays import warn
from mxemu.studies import source
from mxemu.studies.fingerprint import fingerprint
from mxemu.studies.layout import sweep_panels
from mxemu.studies.run import StudyResult, run_study
from mxemu.studies.study import Failure, Panel, Row, Study, in_words
from mxemu.studies.targets import StudyTarget, baseline, choose_targets
from mxemu.tasks import Progress

# A swept value whose text is longer than this is named by its place, as in "matrix[2]".
_LONGEST_LABEL = 40
_WHAT_TO_RETURN = "It must return a real number, or a dict of them such as {'error': 1e-3}"


def study(
    function: Callable[..., Any],
    *,
    arch: ArchLike | Iterable[ArchLike] | None = None,
    fmt: FormatsLike | Iterable[FormatsLike] | None = None,
    over: Mapping[str, Any] | None = None,
    out: PathLike | None = None,
    acc: str | None = None,
    instruction: str | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    force: bool = False,
    progress: Progress | None = None,
) -> StudyResult:
    """Run a function on every GPU, in every format, and with every combination of the swept values.

    It also runs on a baseline of IEEE fp32. A GPU that lacks a format is skipped, with the reason. A point
    at which the function raises, or returns no numbers, is left out with a warning, and the others go on.

    Args:
        function: Called as `function(unit, **values)`. `gemm` and `asarray` take the unit in place of a
            GPU's name. It returns a number, or a dict of numbers, which may hold text too.
        arch: GPUs, units or unit files. By default, three generations of each vendor's.
        fmt: Input formats. By default tf32, bf16 and fp16, or those of the given units.
        over: The values of each of the function's other parameters, by its name. Each call gets a copy.
        out: A folder for the CSV file, the figure and the report. A run that was stopped goes on from the
            points that are there, if the function's source text is known and has not changed.
        acc, instruction: As in `gemm`.
        workers: How many points run at once, as threads. By default one.
        scheduler: The address of a Dask scheduler, whose cluster then runs the points.
        force: Discard the study that is in `out`, and start afresh.
        progress: Called with the points done and the total. By default, a terminal or a notebook shows a bar.

    Returns:
        The `rows` as dicts, the `failures`, the reasons for what was `skipped`, and a `figure()`.

    Raises:
        InputError: No point gives a number, or `out` holds something else.
    """
    if progress is not None and not callable(progress):
        raise InputTypeError(f"progress is a function of (done, total), not {progress!r}")
    archs: list[Any] = [arch] if is_capability(arch) else _listed(arch)
    targets, skipped = choose_targets(FunctionStudy, archs, _listed(fmt), acc=acc, instruction=instruction)
    own = FunctionStudy(targets=tuple(targets), function=function, over=_checked_sweep(over))
    with _progress_bar(progress) as advance:
        result = run_study(
            own, out, skipped=skipped, scheduler=scheduler, workers=workers, force=force, progress=advance
        )
    if result.failures:
        count, first = len(result.failures), in_words(result.failures[0])
        warn(
            f"{count} of {result.points} points failed, as `failures` shows. The first: {first}",
            UserWarning,
        )
    return result


class _SweepPoint(NamedTuple):
    target: StudyTarget
    places: tuple[int, ...]
    """For each swept parameter, which of its values."""


@dataclass(frozen=True, kw_only=True)
class FunctionStudy(Study[_SweepPoint]):
    name = "function"
    method = (
        "The function was called once for each row, with that row's unit and swept values, and returned the "
        "other columns. IEEE fp32 is one fused multiply-add per k."
    )
    # Threads would share the function's global state, such as the seed of numpy.random.
    default_workers = 1

    function: Callable[..., Any]
    over: dict[str, list[Any]]

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise InputTypeError(f"a study needs a function, not {self.function!r}")
        for name in ("arch", "fmt"):
            if name in self.over:
                raise InputError(f"{name} is a column of every study; give the swept value another name")
        try:
            # A built-in function may have no signature.
            with suppress(ValueError):
                inspect.signature(self.function).bind(None, **self.over)
        except TypeError as error:
            call = ", ".join(["unit", *(f"{name}=..." for name in self.over)])
            raise InputError(f"the study calls {self._function_name}({call}), which fails: {error}") from None

    @classmethod
    def objection(cls, unit: Unit) -> None:
        """The function is the judge of what it can run on."""

    @property
    def _function_name(self) -> str:
        function = source.underlying(self.function)
        return str(getattr(function, "__name__", type(function).__name__)).strip("<>")

    @property
    def title(self) -> str:
        return f"A study of {self._function_name}"

    @cached_property
    def listing(self) -> str | None:
        return source.source_text(self.function)

    @property
    def resumable(self) -> bool:
        return self.listing is not None

    @cached_property
    def _labels(self) -> dict[str, list[Any]]:
        return {name: _labels_of(name, values) for name, values in self.over.items()}

    def options(self) -> dict[str, Any]:
        return {"function": self._function_name, "over": self._labels}

    def settings(self) -> dict[str, Any]:
        code = fingerprint([self.listing, self.function]) if self.resumable else None
        return super().settings() | {"code": code, "values": fingerprint(self.over)}

    def points(self) -> list[_SweepPoint]:
        combinations = list(product(*(range(len(values)) for values in self.over.values())))
        return [_SweepPoint(*point) for point in product((*self.targets, baseline()), combinations)]

    def measure(self, point: _SweepPoint) -> list[Row] | Failure:
        places = dict(zip(self.over, point.places, strict=True))
        where = {"arch": point.target.arch, "fmt": point.target.fmt}
        where |= {name: self._labels[name][place] for name, place in places.items()}
        values = {name: _own_copy(self.over[name][place]) for name, place in places.items()}
        try:
            returned = self.function(point.target.unit, **values)
        except CancelledError:
            raise
        except (Exception, SystemExit) as error:
            code = getattr(source.underlying(self.function), "__code__", None)
            return Failure(where, source.described(error, code.co_filename if code else None))
        results = self._results(returned, where)
        if not any(isinstance(value, int | float) for value in results.values()):
            # It may have given up at just this point.
            return Failure(
                where,
                f"{self._function_name} returned no numbers ({reprlib.repr(returned)}). {_WHAT_TO_RETURN}",
            )
        return [where | results]

    def _results(self, returned: Any, where: Row) -> Row:
        """What the function returned, as the rest of a row."""

        def refusal(what: str) -> InputError:
            return InputError(
                f"{self._function_name} returned {what} at {in_words(where)}. {_WHAT_TO_RETURN}"
            )

        if hasattr(returned, "_asdict"):
            returned = returned._asdict()
        elif not isinstance(returned, Mapping):
            returned = {"value": returned}
        results = {}
        for key, value in returned.items():
            name = str(key)
            try:
                results[name] = _cell(value)
            except (TypeError, ValueError, RuntimeError):
                raise refusal(f"{name}={reprlib.repr(value)}") from None
            if name in where and results.pop(name) != where[name]:
                raise refusal(f"another value for the column {name!r}")
        return results

    def panels(self, rows: list[Row]) -> list[list[Panel]]:
        return sweep_panels(rows, self._labels, self.fmts)

    def summary(self, rows: list[Row]) -> tuple[str, list[Row]]:
        evidence = {(target.arch, target.fmt): target.evidence for target in (*self.targets, baseline())}
        # The function's own column of that name is kept, if it has one.
        table = [row | {"evidence": evidence[row["arch"], row["fmt"]]} | row for row in rows]
        return f"What {self._function_name} returned:", table


def _own_copy(value: Any) -> Any:
    """A swept value for one point, so that work in place on it does not reach the next GPU's."""
    try:
        return copy.deepcopy(value)
    except (TypeError, RuntimeError):
        # Such as a module, or a tensor inside a graph.
        return value


def _cell(value: Any) -> int | float | str | None:
    """A Python number, text or None. Raises what `float` does for anything else, or for a complex number."""
    if hasattr(value, "item"):
        value = value.item()
    if value is None or isinstance(value, str):
        return value
    return int(value) if isinstance(value, int) else float(value)


def _listed(given: Any) -> list[Any]:
    """Several values, or just one."""
    if given is None:
        return []
    return [given] if isinstance(given, str) or not np.iterable(given) else list(given)


def _checked_sweep(over: Any) -> dict[str, list[Any]]:
    if over is None:
        return {}
    if not isinstance(over, Mapping):
        raise InputTypeError(f"over is a dict such as {{'n': [64, 256]}}, not {over!r}")
    sweep = {name: _listed(values) for name, values in over.items()}
    for name, values in sweep.items():
        if not values:
            raise InputError(f"over gives no values for {name}")
    return sweep


def _labels_of(name: str, values: list[Any]) -> list[Any]:
    """Swept values as the rows show them: numbers and text as they are, and other objects by a name."""

    def label(place: int, value: Any) -> Any:
        if isinstance(value, np.number | np.bool_):
            value = value.item()
        if value is None or isinstance(value, int | float | str):
            return value
        text = str(getattr(value, "__name__", value))
        # Python puts in angle brackets what has no proper name, such as a lambda.
        is_readable = len(text) <= _LONGEST_LABEL and "\n" not in text and not text.startswith("<")
        return text if is_readable else f"{name}[{place}]"

    return [label(place, value) for place, value in enumerate(values)]


@contextmanager
def _progress_bar(given: Progress | None) -> Iterator[Progress]:
    """The caller's own function, or else a bar where somebody is watching. A pipe or a log gets nothing."""
    console = rich.console.Console(stderr=True)
    if given is not None:
        yield given
    elif console.is_jupyter:
        # Rich's bar would need ipywidgets. IPython's does not.
        notebook_bar = import_module("IPython.display").ProgressBar(100)
        notebook_bar.display()
        yield lambda done, total: setattr(notebook_bar, "progress", round(100 * done / total))
    elif console.is_terminal:
        with rich.progress.Progress(console=console, transient=True, redirect_stdout=False) as bar:
            task = bar.add_task("study")
            yield lambda done, total: bar.update(task, completed=done, total=total)
    else:
        yield lambda done, total: None
