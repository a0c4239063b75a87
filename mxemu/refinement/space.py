"""The rules of one family as rows of integers, so that thousands can be made and tried at once.

A row is the general kernel's record of a rule, followed by the two columns in `EXTRA_COLUMNS`.
"""

from functools import cached_property
from itertools import permutations, product
from typing import Any, NamedTuple

import numpy as np

from mxemu.errors import InputError
from mxemu.formats import Array
from mxemu.kernels.old_parameters import parameters
from mxemu.probes.cases import Signature
from mxemu.units.record import Shape, Unit
from mxemu.units.rules import CAST_ROUNDINGS, FAMILIES, FLUSH_SITES, MAX_STEP, Rule

SEARCHED = ("fma", "exact", "pairwise", "fused", "lowered", "late-add")
"""The unscaled families, simplest first. Where several fit, the first is chosen."""

EXTRA_COLUMNS = ("group_run", "padded")
"""`padded` is 1 for an instruction longer than the cases, which runs one more step on zeros."""

_CUTS = ("align_bits", "group_bits", "sum_bits", "c_bits", "normalised_bits", "result_bits", "c_cutoff")
_ORDERED = (*_CUTS, "carry_bits", "exponent_floor")
_COLUMN_OF = {"overflow": "saturate", "order": "serial"}


class Axis(NamedTuple):
    """One parameter. Along an ordered axis, the values that fit some data are taken to be an interval."""

    name: str
    column: int
    values: tuple[Any, ...]
    codes: Array
    ordered: bool
    code_of: dict[Any, int]


class Space:
    """Every rule of a family that a device with this signature could follow, apart from its NaN word.

    Values that no case can tell apart appear once: k + 1 stands for every step above k, and the lowest
    floor for every floor below it.
    """

    def __init__(self, family: str, signature: Signature) -> None:
        self.family = family
        self.signature = signature
        self.rule_type = FAMILIES[family]
        plain = self._plain_rule()
        self.kernel = parameters(_unit(signature, plain))
        self.columns = (*self.kernel.rule.dtype.names, *EXTRA_COLUMNS)
        self.axes = {axis.name: axis for axis in self._axes(plain)}
        self._axis_columns = np.array([axis.column for axis in self.axes.values()])
        # A floor's code is negative, and counts from the end of its line.
        longest = max(np.abs(axis.codes).max() for axis in self.axes.values()) + 1
        self._position_of = np.zeros((len(self.axes), longest), np.int64)
        for line, axis in zip(self._position_of, self.axes.values(), strict=True):
            line[axis.codes] = np.arange(len(axis.codes))
        self._blank = np.array([*self.kernel.rule.item(), 1, 0], np.int64)
        # The kernel may skip its checks of each product only for a rule known to need none.
        self._blank[self.columns.index("checks_products")] = family != "pairwise"
        self.plain = self._with(self._blank, {**_spread(plain), "padded": False})
        """The family's rule that loses the fewest bits."""

    @classmethod
    def all_for(cls, signature: Signature) -> list["Space"]:
        """The families that take these formats. Where none does, the error says why."""
        spaces = [cls(SEARCHED[0], signature)]
        for family in SEARCHED[1:]:
            try:
                spaces.append(cls(family, signature))
            except InputError:
                continue
        return spaces

    def positions(self, rows: Array) -> Array:
        """[..., axis]: the index of each row's value along each axis."""
        found: Array = self._position_of[np.arange(len(self.axes)), rows[..., self._axis_columns]]
        return found

    def values_of(self, row: Array) -> dict[str, Any]:
        positions = zip(self.axes.values(), self.positions(row).tolist(), strict=True)
        return {axis.name: axis.values[position] for axis, position in positions}

    def unit(self, row: Array, nan: int) -> Unit:
        values = self.values_of(row)
        flush = tuple(site for site in FLUSH_SITES if values.pop(f"flush_{site}"))
        padded = values.pop("padded")
        return _unit(self.signature, self.rule_type(**values, flush=flush, nan=nan), padded)

    def row_like(self, rule: Rule) -> Array:
        return self.row_with({**_spread(rule), "step": min(rule.step, self.signature.k)})

    def row_with(self, values: dict[str, Any]) -> Array:
        """The plain rule with those of these values that the family has."""
        return self._with(self.plain, values)

    def widths(self, rows: Array) -> set[int]:
        """The bit counts at which these rules cut."""
        columns = [axis.column for name, axis in self.axes.items() if name in _CUTS]
        return set(rows[:, columns].ravel().tolist())

    def levels(self, rows: Array) -> set[int]:
        """The exponents at which these rules lose a lone product: a floor, or a width below one."""
        emin = self.signature.d_format.emin
        return {
            floor - width
            for row in rows
            for floor in (emin, self.values_of(row).get("exponent_floor", emin))
            for width in (0, *self.widths(row[None]))
        }

    def neighbours(self, row: Array) -> Array:
        """Every change of one parameter, and the changes of several that belong together."""
        columns, codes = self._single_moves
        singles = np.tile(row, (len(codes), 1))
        singles[np.arange(len(codes)), columns] = codes
        rows = np.concatenate([singles, self._regroupings(row), self._joint_moves(row)])
        changed: Array = rows[(rows != row).any(axis=1)]
        return changed

    def disguises(self, row: Array) -> Array:
        """Each regrouping with each joint move: a cut of every product is also a cut of groups of one."""
        groupings = self._regroupings(row)
        rows = np.tile(self._joint_moves(row), (len(groupings), 1, 1))
        columns = [self.columns.index(name) for name in ("groups", "group_run")]
        rows[:, :, columns] = groupings[:, None, columns]
        return rows.reshape(-1, len(row))

    @cached_property
    def _single_moves(self) -> tuple[Array, Array]:
        axes = self.axes.values()
        columns = np.concatenate([np.full(len(axis.codes), axis.column) for axis in axes])
        return columns, np.concatenate([axis.codes for axis in axes])

    def _regroupings(self, row: Array) -> Array:
        if "groups" not in self.axes:
            return np.empty((0, len(row)), np.int64)
        groups, run = self.axes["groups"], self.axes["group_run"]
        pairs = np.array(list(product(groups.codes, run.codes[: row[self.axes["step"].column]])))
        rows = np.tile(row, (len(pairs), 1))
        rows[:, [groups.column, run.column]] = pairs
        return rows

    def _joint_moves(self, row: Array) -> Array:
        """One cut can pass for another, and a floor or a rounding for a width."""
        now = self.values_of(row)
        cuts = [name for name in _CUTS if now.get(name) is not None]
        roundings = [name for name in now if name.endswith("rounding")]
        moves = [{x: now[y], y: now[x]} for x, y in permutations(roundings, 2)]
        moves += [dict.fromkeys(roundings, mode) for mode in self.axes["rounding"].values]
        if "merge_rounding" in now:
            shared = [{"align_rounding": now[name], "merge_rounding": now[name]} for name in roundings[1:]]
            moves += [
                {**modes, "align_bits": now["group_bits"], "group_bits": now["align_bits"]}
                for modes in shared
            ]
        for x, y in permutations([name for name in _CUTS if name in now], 2):
            if x in cuts:
                moves += [{y: now[x], x: now[y]}, {y: now[x], x: self.axes[x].values[-1]}]
        for shift in (-2, -1, 1, 2) if cuts else ():
            shifted = {name: now[name] + shift for name in cuts}
            floor = {"exponent_floor": now["exponent_floor"] + shift}
            moves += [shifted, *({name: width, **floor} for name, width in shifted.items())]
        return np.array([self._with(row, move) for move in moves])

    def _with(self, row: Array, changes: dict[str, Any]) -> Array:
        """A copy with the changes that apply here. A number beyond an axis becomes its nearest value."""
        changed = row.copy()
        for name, value in changes.items():
            if axis := self.axes.get(name):
                if value not in axis.code_of:
                    numbers = [known for known in axis.values if known is not None]
                    value = numbers[0] if value is not None and value < numbers[0] else numbers[-1]
                changed[axis.column] = axis.code_of[value]
        return changed

    def _plain_rule(self) -> Rule:
        names = self.rule_type.__dataclass_fields__
        plain = {
            **{name: self._values(name)[-1] for name in _ORDERED if name in names},
            "exponent_floor": self._lowest_exponent(),
            "groups": 1,
            "product_overflow": False,
            "step": min(self.signature.k, self._values("step")[-1]),
            "flush": (),
            "nan": self.signature.d_format.nan_word,
        }
        return self.rule_type(**{name: value for name, value in plain.items() if name in names})

    def _axes(self, plain: Rule) -> list[Axis]:
        axes = []
        for name in [*_spread(plain), "padded"]:
            values = self._values(name)
            code_of = {value: _code(value) for value in values}
            column = self.columns.index(_COLUMN_OF.get(name, name))
            axes.append(Axis(name, column, values, np.array([*code_of.values()]), name in _ORDERED, code_of))
        return axes

    def _values(self, name: str) -> tuple[Any, ...]:
        if name == "padded" or name.startswith("flush_"):
            return False, True
        allowed = self.rule_type.allowed(name)
        if name == "step":
            return tuple(allowed[: min(self.signature.k + 1, MAX_STEP)])
        if name == "result_bits":
            return tuple(allowed[: self.signature.d_format.fraction_bits])
        if name == "exponent_floor":
            return tuple(floor for floor in allowed if floor >= self._lowest_exponent())
        # No limit is the widest limit.
        return (*allowed[1:], None) if allowed[0] is None else tuple(allowed)

    def _lowest_exponent(self) -> int:
        a, b, _, _, d, _ = self.signature
        return min(a.emin - a.fraction_bits + b.emin - b.fraction_bits, d.emin)


def _spread(rule: Rule) -> dict[str, Any]:
    """A rule's searched parameters, with one switch for each site of a flush."""
    values = {name: value for name, value in rule.parameters().items() if name not in ("flush", "nan")}
    return {**values, **{f"flush_{site}": site in rule.flush for site in FLUSH_SITES}}


def _code(value: Any) -> int:
    if isinstance(value, str):
        return (
            CAST_ROUNDINGS.index(value) if value in CAST_ROUNDINGS else int(value in ("saturate", "serial"))
        )
    return int(value or 0)


def _unit(signature: Signature, rule: Rule, padded: bool = False) -> Unit:
    steps = -(-signature.k // rule.step) + padded
    return Unit(
        arch="refined",
        instruction="dot",
        a_format=signature.a_format,
        b_format=signature.b_format,
        c_format=signature.c_format,
        d_format=signature.d_format,
        shape=Shape(1, 1, steps * rule.step),
        rule=rule,
    )
