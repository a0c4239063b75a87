"""Assertions for kernel authors' test suites. They compare bit patterns, never with a tolerance."""

import math
from typing import Any

import numpy as np

from mxemu.analysis.exact import as_float64, ulp_distance
from mxemu.errors import InputError, InputTypeError
from mxemu.formats import Array, Format, format_of_dtype
from mxemu.kernels.operands import spans
from mxemu.ops.arrays import as_array, checked_threads
from mxemu.ops.gemm import solve_at
from mxemu.ops.gemm.problem import problem_of, sample_places
from mxemu.ops.shapes import Dimensions
from mxemu.units.lookup import ArchLike, unit
from mxemu.units.plan import Plan, checked_plan

__all__ = ["assert_bitwise", "assert_gemm_sample"]

_PLACES_SHOWN = 5
_CHUNK = 1 << 20


def assert_bitwise(actual: Any, expected: Any, *, any_nan: bool = False) -> None:
    """Raise AssertionError unless two arrays or tensors have the same shape, dtype and bits.

    So -0 differs from +0, and a NaN equals only the same NaN, or with `any_nan` any other.
    """
    __tracebackhide__ = True
    left, right = as_array(actual, "actual"), as_array(expected, "expected")
    _require_alike(left, right.shape, right.dtype)
    if report := _differences(left.reshape(-1), right.reshape(-1), None, left.shape, any_nan):
        raise AssertionError(report)


def assert_gemm_sample(
    actual: Any,
    a: Any,
    b: Any,
    fmt: object,
    arch: ArchLike,
    *,
    samples: int = 1024,
    seed: Any = 0,
    any_nan: bool = False,
    plan: Plan | None = None,
    acc: object = None,
    instruction: str | None = None,
    strict: bool = False,
    threads: int | None = None,
    **keywords: Any,
) -> None:
    """`assert_bitwise` against `mxemu.gemm` at a seeded sample of the outputs. The rest are not computed.

    It takes all of `gemm`'s keywords. `out` defaults to the format of `actual`.
    """
    __tracebackhide__ = True
    if not isinstance(samples, int | np.integer) or isinstance(samples, bool) or samples < 1:
        raise InputError(f"samples must be a positive integer, not {samples!r}")
    result = as_array(actual, "actual")
    if keywords.get("out") is None:
        keywords["out"] = format_of_dtype(result.dtype)
    problem = problem_of(a, b, **keywords)
    chosen = unit(arch, fmt, acc=acc, instruction=instruction)
    _require_alike(result, problem.shape.result, problem.output(chosen).format.dtype)

    places = np.sort(sample_places(result.shape, int(samples), seed))
    threads = checked_threads(threads)
    expected = solve_at(problem, places, chosen, checked_plan(plan), strict=strict, threads=threads)
    if report := _differences(result.flat[places], expected, places, result.shape, any_nan):
        raise AssertionError(f"in a sample (seed {seed}) of {result.size:,} outputs, {report}")


def _require_alike(actual: Array, shape: Dimensions, dtype: np.dtype[Any]) -> None:
    __tracebackhide__ = True
    if actual.shape != shape:
        raise AssertionError(f"the shape is {actual.shape}, and {shape} was expected")
    if actual.dtype != dtype:
        raise AssertionError(f"the dtype is {actual.dtype}, and {dtype} was expected")
    if dtype.itemsize > 8:
        raise InputTypeError(f"{dtype} has padding bits, and is no GPU's format")


def _differences(
    actual: Array, expected: Array, places: Array | None, shape: Dimensions, any_nan: bool
) -> str | None:
    """A report on two flat arrays. If they are a sample, `places` are their flat indices in `shape`."""
    fmt = format_of_dtype(actual.dtype)
    left, right = actual.view(f"u{actual.itemsize}"), expected.view(f"u{actual.itemsize}")
    count, worst, worst_at = 0, -1.0, 0
    firsts: list[int] = []
    for span in spans(left.size, _CHUNK):
        wrong = np.flatnonzero(left[span] != right[span]) + span.start
        if any_nan and fmt:
            wrong = wrong[~(fmt.is_nan(left[wrong]) & fmt.is_nan(right[wrong]))]
        count += wrong.size
        firsts += wrong[: _PLACES_SHOWN - len(firsts)].tolist()
        if fmt and wrong.size:
            ulps = ulp_distance(left[wrong], right[wrong], fmt)
            if ulps.max() > worst:
                worst, worst_at = float(ulps.max()), int(wrong[ulps.argmax()])
    if not count:
        return None

    def index(i: int) -> list[int]:
        return list(map(int, np.unravel_index(i if places is None else places[i], shape)))

    lines = [f"{count:,} of {left.size:,} values differ ({100 * count / left.size:.3g}%)"]
    if fmt:
        lines[0] += f"; the largest difference, at {index(worst_at)}, is {_ulps(worst, fmt)}"
    for i in firsts:
        line = f"  {index(i)}: {_shown(actual[i : i + 1])}, expected {_shown(expected[i : i + 1])}"
        lines.append(
            f"{line}, {_ulps(ulp_distance(left[[i]], right[[i]], fmt).item(), fmt)}" if fmt else line
        )
    return "\n".join(lines + ["  ..."] * (count > len(firsts)))


def _ulps(distance: float, fmt: Format) -> str:
    if math.isinf(distance):
        return "a NaN against a number"
    if not distance:
        return "0 ulps (the sign of a zero, or a NaN's bits)"
    return f"{distance:,.0f} ulp{'s' * (distance > 1)} of {fmt}"


def _shown(x: Array) -> str:
    value = x.item() if x.dtype.kind in "iub" else as_float64(x).item()
    return f"{value!r} (0x{x.view(f'u{x.itemsize}').item():0{2 * x.itemsize}x})"
