"""A sparse instruction's a: which of its k are stored, and the operands that the kernels take."""

import numpy as np
from numpy.typing import ArrayLike

from mxemu.errors import InputError, InputTypeError
from mxemu.formats import Array, Format, Specials
from mxemu.kernels.operands import Operands
from mxemu.ops.arrays import as_array
from mxemu.units.architectures import ARCHITECTURES
from mxemu.units.record import Sparsity, Unit

# The kernels take K in whole multiples of this, which every pattern's group divides.
_PERIOD = 8


def sparse_operands(
    unit: Unit, dense: Operands, kept: ArrayLike | None = None, *, recorded: bool = False
) -> Operands:
    """The kernels' operands, from the words of a dense a[..., M, K] that is zero outside `kept`.

    `kept[..., M, K / 2]` holds each stored entry's k. Without it the nonzero entries are stored, and then the
    lowest k. A `recorded` result may name one k twice. A dense unit's operands come back as they are.
    """
    if unit.sparsity is None and kept is None:
        return dense
    indices = kept_indices(unit, dense.a, kept, recorded=recorded)
    stored = (*dense.a.shape[:-1], indices.shape[-1])
    a, b = _padded(_distinct(dense.a), -1), _padded(_distinct(dense.b, -2), -2)
    return Operands(
        a=np.broadcast_to(np.take_along_axis(a, indices, -1), stored),
        b=np.broadcast_to(b, (*dense.b.shape[:-2], b.shape[-2], dense.b.shape[-1])),
        scales=dense.scales and dense.scales._replace(block=dense.scales.block // 2),
        promotion=dense.promotion and dense.promotion._replace(block=dense.promotion.block // 2),
        kept=np.broadcast_to(indices.astype(np.uint8), stored),
    )


def kept_indices(unit: Unit, a: Array, kept: ArrayLike | None, *, recorded: bool = False) -> Array:
    """The checked k of a's stored entries, once K is padded. Its other axes broadcast to a's."""
    pattern = unit.sparsity
    if pattern is None:
        raise InputError(f"kept is for sparse instructions, and {unit} is dense{_sparse_sibling(unit)}")
    nonzero = _is_nonzero(_padded(_distinct(a), -1), unit.a_format)
    indices = _default_kept(nonzero, pattern)
    if kept is not None:
        given = _checked_kept(kept, a.shape, pattern)
        _check_order(given, unit, recorded)
        rows = np.broadcast_shapes(nonzero.shape[:-1], given.shape[:-1])
        # The padding holds only zeros, so it takes the lowest k.
        parts = (given, indices[..., given.shape[-1] :])
        indices = np.concatenate([np.broadcast_to(x, (*rows, x.shape[-1])) for x in parts], -1)
        nonzero = np.broadcast_to(nonzero, (*rows, nonzero.shape[-1]))
    _refuse_dropped(nonzero, indices, pattern, given=kept is not None)
    return indices


def stored_count(k: int, pattern: Sparsity) -> int:
    """How many entries a row of k stores. A last group that is cut short stores as many as a whole one."""
    return -(-k // (pattern.of * pattern.run)) * pattern.keeps * pattern.run


def _distinct(x: Array, k_axis: int = -1) -> Array:
    """Without the repetitions that broadcasting made, except along K."""
    whole = k_axis % x.ndim
    return x[
        tuple(slice(None) if stride or axis == whole else slice(1) for axis, stride in enumerate(x.strides))
    ]


def _padded(words: Array, axis: int) -> Array:
    widths = [(0, 0)] * words.ndim
    widths[axis] = (0, -words.shape[axis] % _PERIOD)
    return np.pad(words, widths) if widths[axis][1] else words


def _is_nonzero(words: Array, fmt: Format) -> Array:
    if fmt.is_integer or fmt.specials is Specials.FNUZ:
        return np.asarray(words != 0)
    return np.asarray(fmt.magnitude(words) != 0)


def _default_kept(nonzero: Array, pattern: Sparsity) -> Array:
    keeps, of, run = pattern
    *rows, k = nonzero.shape
    groups = k // (of * run)
    used = nonzero.reshape(*rows, groups, of, run).any(-1)
    runs = np.sort(np.argsort(~used, kind="stable")[..., :keeps]).astype(np.int32)
    runs += of * np.arange(groups, dtype=np.int32)[:, None]
    return np.asarray((runs[..., None] * run + np.arange(run, dtype=np.int32)).reshape(*rows, k // 2))


def _checked_kept(kept: ArrayLike, shape: tuple[int, ...], pattern: Sparsity) -> Array:
    array = as_array(kept, "kept")
    if array.dtype.kind not in "iu" and array.size:
        raise InputTypeError(f"kept holds each stored entry's k as an integer, not as {array.dtype}")
    *rows, k = shape
    count = stored_count(k, pattern)
    fits = array.ndim <= len(shape) and all(
        x in (1, y) for x, y in zip(array.shape[-2::-1], rows[::-1], strict=False)
    )
    if not fits or array.shape[-1:] != (count,):
        raise InputError(
            f"kept has shape {array.shape}; each row of a stores {count} of its {k} entries, "
            f"so kept's last axis has {count} and its others are a's"
        )
    span = pattern.of * pattern.run
    first = np.arange(count) // (pattern.keeps * pattern.run) * span
    if (outside := (array < first) | (array >= first + span)).any():
        place = _first(outside)
        raise InputError(
            f"kept{place} is {array[*place]}; in a {pattern} a, that entry's k is from {first[place[-1]]} to "
            f"{first[place[-1]] + span - 1}"
        )
    return array.astype(np.int32)


def _check_order(kept: Array, unit: Unit, recorded: bool) -> None:
    """AMD's chips use the two indices of a group as they are given. NVIDIA's are measured only in order."""
    assert unit.sparsity
    keeps, _, run = unit.sparsity
    groups = kept.reshape(*kept.shape[:-1], kept.shape[-1] // (keeps * run), keeps, run)
    starts = groups[..., 0]
    chip = ARCHITECTURES.get(unit.arch)
    any_order = chip is None or chip.vendor == "AMD"
    rises = np.diff(starts)
    for wrong, problem in (
        (
            (groups != (starts - starts % run)[..., None] + np.arange(run)).any((-1, -2)),
            "must be aligned pairs",
        ),
        ((rises == 0).any(-1) & (not (recorded and any_order)), "must differ"),
        ((rises < 0).any(-1) & (not any_order), f"must ascend on {unit.arch}"),
    ):
        if wrong.any():
            place = _first(wrong)
            raise InputError(f"kept has {groups[*place].ravel().tolist()} in one group; its k {problem}")


def _refuse_dropped(nonzero: Array, kept: Array, pattern: Sparsity, *, given: bool) -> None:
    dropped = nonzero.copy()
    np.put_along_axis(dropped, kept, False, -1)
    if not dropped.any():
        return
    *row, k = _first(dropped)
    where = f"a is nonzero at k = {k}" + (f" of row {row}" if dropped.size > dropped.shape[-1] else "")
    if given:
        raise InputError(f"{where}, which kept does not list; a must be zero outside kept")
    span = pattern.of * pattern.run
    raise InputError(
        f"{where}, and the entries from k = {k - k % span} to {k - k % span + span - 1} are too many for a "
        f"{pattern} instruction; prune a, or use a dense instruction"
    )


def _first(found: Array) -> list[int]:
    return [int(index) for index in np.unravel_index(np.argmax(found), found.shape)]


def _sparse_sibling(unit: Unit) -> str:
    chip = ARCHITECTURES.get(unit.arch)
    siblings = chip.units_for((unit.a_format, unit.b_format)) if chip else []
    alike = (
        u
        for u in siblings
        if u.sparsity and (u.d_format, bool(u.scaling)) == (unit.d_format, bool(unit.scaling))
    )
    return next((f"; {u.arch} has instruction={u.instruction!r}" for u in alike), "")
