"""`explain`: where each bit of one output went, from the reference's own trace."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from mxemu.analysis.explain.account import chain_account, gemm_account
from mxemu.analysis.explain.report import Explanation
from mxemu.errors import InputError
from mxemu.formats import UE4M3, UE8M0, Array
from mxemu.kernels.float_mode import ieee_mode
from mxemu.ops.arrays import as_array, checked_threads
from mxemu.ops.gemm.problem import Problem, problem_of
from mxemu.ops.scales import choose_unit
from mxemu.ops.shapes import product_shape
from mxemu.units.lookup import ArchLike, unit
from mxemu.units.plan import Plan, checked_plan
from mxemu.units.record import Unit

_SCALES = {"scale_a", "scale_b"}


def explain(
    a: Any,
    b: Any,
    c: Any,
    fmt: object,
    arch: ArchLike | Sequence[ArchLike],
    *,
    at: int | Sequence[int] | None = None,
    plan: Plan | Sequence[Plan] | None = None,
    acc: object = None,
    instruction: str | None = None,
    strict: bool = False,
    threads: int | None = None,
    **keywords: Any,
) -> Explanation:
    """Trace one output of a @ b + c on one unit or several, and split its error exactly by cause.

    a and b are a row and a column, or whole matrices with `at` the output's index. As in `mfma`, c starts
    the chain, and scales in a scale format's dtype are the instruction's. Given a `plan` or any other of
    `gemm`'s keywords, the call explained is `gemm`'s, where c joins in the epilogue. A list of plans
    gives each GPU its own, or compares them on one GPU.
    """
    archs, plans = _paired(arch, plan)
    checked_threads(threads)
    scales = _block_scales(keywords)
    as_gemm = plan is not None or any(value is not None for value in keywords.values())
    with ieee_mode():
        if scales and plan is None and {k for k, v in keywords.items() if v is not None} == _SCALES:
            k = product_shape(as_array(a, "a").shape, as_array(b, "b").shape).k
            units = [choose_unit(name, fmt, acc, instruction, scales, k) for name in archs]
            accounts = [
                chain_account(_scaled_output(a, b, c, scales, u, at), u, strict=strict) for u in units
            ]
        elif as_gemm:
            problem = _one_output(problem_of(a, b, c, **keywords), at)
            units = [unit(name, fmt, acc=acc, instruction=instruction) for name in archs]
            accounts = [gemm_account(problem, u, p, strict=strict) for u, p in zip(units, plans, strict=True)]
        else:
            problem = _one_output(problem_of(a, b, c, **keywords), at)
            units = [choose_unit(name, fmt, acc, instruction, None, problem.shape.k) for name in archs]
            accounts = [chain_account(problem, u, strict=strict) for u in units]
    return Explanation(accounts, _names(archs, units))


def _paired(arch: Any, plan: Any) -> tuple[list[Any], list[Plan]]:
    """Equally many GPUs and plans. A single one of either goes with all of the other."""
    archs, plans = (list(x) if isinstance(x, list | tuple) else [x] for x in (arch, plan))
    if not archs:
        raise InputError("name at least one GPU to explain the output on")
    count = max(len(archs), len(plans))
    if not {len(archs), len(plans)} <= {1, count}:
        raise InputError(f"give one plan, or one for each of the {len(archs)} GPUs, not {len(plans)}")
    return archs * (count // len(archs)), [checked_plan(each) for each in plans] * (count // len(plans))


def _block_scales(keywords: dict[str, Any]) -> tuple[Array, Array] | None:
    """The two scales as matrices, if their dtype makes them an instruction's."""
    if any(keywords.get(name) is None for name in _SCALES):
        return None
    left, right = as_array(keywords["scale_a"], "scale_a"), as_array(keywords["scale_b"], "scale_b")
    if left.dtype != right.dtype or left.dtype not in (UE8M0.dtype, UE4M3.dtype):
        return None
    return np.atleast_2d(left), right.reshape(-1, 1) if right.ndim < 2 else right


def _scaled_output(a: Any, b: Any, c: Any, scales: tuple[Array, Array], chosen: Unit, at: Any) -> Problem:
    assert chosen.scaling is not None
    block = (1, 1, chosen.scaling.block)
    return _one_output(problem_of(a, b, c, scale_a=scales[0], scale_b=scales[1], scale_block=block), at)


def _one_output(problem: Problem, at: Any) -> Problem:
    shape = problem.shape.result
    if at is None:
        if math.prod(shape) != 1:
            raise InputError(
                f"a @ b has shape {shape}, and one output is explained at a time: "
                "give a row and a column, or the output's index as at=(i, j) (--at I,J)"
            )
        return problem.at(np.zeros(1, int))
    index = tuple(at) if isinstance(at, list | tuple | np.ndarray) else (at,)
    if len(index) != len(shape) or not all(
        isinstance(i, int | np.integer) and -size <= i < size for i, size in zip(index, shape, strict=True)
    ):
        raise InputError(f"at={at!r} is not the index of one output of a @ b, which has shape {shape}")
    return problem.at(np.array([np.ravel_multi_index(index, shape, mode="wrap") if shape else 0]))


def _names(archs: list[Any], units: list[Unit]) -> list[str]:
    """The user's own words for the GPUs where there are any, numbered where two are alike."""
    names = [
        " ".join(name.split())
        if isinstance(name, str) and not chosen.custom
        else "custom " * chosen.custom + chosen.arch
        for name, chosen in zip(archs, units, strict=True)
    ]
    counts = Counter(names)
    return [f"{name} #{i + 1}" if counts[name] > 1 else name for i, name in enumerate(names)]
