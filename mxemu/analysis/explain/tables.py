"""An explanation as tables of text, which a terminal and a notebook then lay out alike."""

import math
import re
from collections.abc import Collection, Iterator
from fractions import Fraction
from html import escape
from typing import NamedTuple

import gmpy2
import numpy as np

from mxemu.analysis.exact import ulp_size
from mxemu.analysis.explain.account import CAUSES, Account, Piece
from mxemu.analysis.explain.parting import Parting, k_ranges
from mxemu.reference.numbers import Number, exactly, log2_floor, scaled
from mxemu.reference.trace import Step

LEGEND = (
    "pK is the product a[K] * b[K]. Bits to the right of | are dropped or rounded; zero terms are left out."
)

# How far below the result's last bit the pictures go.
_EXTRA_BITS = 16
_CONVERSIONS_SHOWN = 8
_TERM = re.compile(r"c|p\d+")


class Table(NamedTuple):
    title: str
    rows: list[tuple[str, ...]]
    """The first is the header. A table without rows is a sentence."""

    def text(self) -> str:
        widths = [max(map(len, column)) for column in zip(*self.rows, strict=True)]
        lines = ("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in self.rows)
        return "\n".join([self.title, *lines])

    def html(self) -> str:
        style = "text-align:left;font-family:monospace;white-space:pre;padding:0 0.6em"
        rows = (
            "".join(f'<{tag} style="{style}">{escape(cell)}</{tag}>' for cell in row)
            for row, tag in zip(self.rows, ["th", *["td"] * len(self.rows)], strict=False)
        )
        body = "".join(f"<tr>{row}</tr>" for row in rows)
        return f"<p>{escape(self.title)}</p>" + (f"<table>{body}</table>" if body else "")


def heading(account: Account) -> str:
    plan = "" if account.plan is None else f", {account.plan}"
    return f"{account.unit}, {account.unit.rule.family} rule{plan}"


def account_tables(account: Account, shown: Collection[int], *, complete: bool) -> Iterator[Table]:
    """The conversions, the steps whose numbers are in `shown`, and what follows the unit."""
    yield from _conversions(account, None if complete else _CONVERSIONS_SHOWN)
    numbered = enumerate((piece, step) for piece in account.pieces for step in piece.steps)
    with exactly():
        tables = [_step(account, number, *pair) for number, pair in numbered if number in shown]
    yield from tables
    if account.stages:
        rows = [(stage.name, repr(stage.value)) for stage in account.stages]
        if not complete and len(rows) > 12:
            rows = [*rows[:4], ("...", ""), *rows[-7:]]
        yield Table("outside the unit", [("stage", "value"), *rows])


def summary(accounts: list[Account], names: list[str]) -> Table:
    def row(label: str, amounts: list[Fraction | None]) -> tuple[str, ...]:
        return (label, *map(_error, amounts, accounts))

    rows = [
        ("", *names),
        ("result", *(repr(account.value) for account in accounts)),
        ("bits", *(f"{account.format.hex(account.word)} ({account.format})" for account in accounts)),
        ("exact", *(decimal(account.exact, 17) for account in accounts)),
        row("error", [account.error for account in accounts]),
        *(row(f"  {cause}", [x.errors and x.errors[cause] for x in accounts]) for cause in CAUSES),  # type: ignore[misc]
    ]
    finite = all(account.errors for account in accounts)
    return Table("error by cause" + ("" if finite else " (an Inf or a NaN leaves none to split)"), rows)


def parting_sentence(parting: Parting, accounts: list[Account], names: list[str]) -> str:
    first, second = parting.units
    pair, values = f"{names[first]} and {names[second]}", "{!r} against {!r}".format(*parting.values)
    same = (accounts[first].format, accounts[first].word) == (accounts[second].format, accounts[second].word)
    after = " Their results agree all the same." * same
    if parting.stage == "result":
        return f"{pair} agree at every step, and part only in the result's bits: {values}."
    if parting.stage == "plan":
        where = f"after {k_ranges(parting.ks)}" if parting.ks else "at the start of a chain"
        return f"{pair} agree until their plans part, {where}, and end at {values}."
    if parting.stage == "input conversion":
        return f"{pair} first part in the input conversion, at {k_ranges(parting.ks)}: {values}.{after}"
    left, right = (f"step {s[0]}" if len(s) == 1 else f"steps {s[0]}..{s[-1]}" for s in parting.steps)
    where = left if left == right else f"{left} of {names[first]}, {right} of {names[second]}"
    return f"{pair} first part at {k_ranges(parting.ks)} ({where}): {values}.{after}"


def decimal(x: Fraction | Number | None, digits: int, sign: str = "") -> str:
    """Any exact number in decimal, even beyond float64's range."""
    if x is None:
        return "-"
    if x == 0:
        return "0"
    with gmpy2.context(precision=128):
        return format(gmpy2.mpfr(x), f"{sign}.{digits}g").removesuffix(".0")


def _error(amount: Fraction | None, account: Account) -> str:
    if not amount:
        return decimal(amount, 1)
    ulp = Fraction(ulp_size(account.value, account.format).item())
    return f"{decimal(amount, 4, '+')} ({decimal(amount / ulp, 5, '+')} ulp)"


def _conversions(account: Account, limit: int | None) -> Iterator[Table]:
    rows = [
        (f"{name}[{k}]", repr(float(given[k])), repr(float(read[k])))
        for name, given, read in zip("ab", account.given, account.operands, strict=True)
        for k in np.flatnonzero((given != read) & ~(np.isnan(given) & np.isnan(read)))
    ]
    if rows:
        title = f"input conversion changed {len(rows)} of {2 * account.given[0].size} operands"
        more = [("...", "", "")] if limit is not None and len(rows) > limit else []
        yield Table(title, [("operand", "given", "read as"), *rows[:limit], *more])


class _Entry(NamedTuple):
    label: str
    value: Number
    grid: int | None = None
    cause: str = ""
    lost: str = ""


def _step(account: Account, number: int, piece: Piece, step: Step) -> Table:
    title = _step_title(account, number, piece, step)
    if not any(step.products) and all(x.before == x.after for x in step.changes):
        return Table(f"{title}: nothing is added or lost", [])
    changed = {change.label for change in step.changes}
    terms = [("c", step.c), *((f"p{step.first_k + i}", p) for i, p in enumerate(step.products))]
    entries = [_Entry(label, x) for label, x in terms if x != 0 and label not in changed]
    for cause, label, before, after, grid in step.changes:
        lost = "" if after == before else decimal(after - before, 4, "+")
        # A sum that a rule only passes on, such as its one group, would repeat the row above.
        if lost or not entries or before != entries[-1].value or _TERM.fullmatch(label):
            entries.append(_Entry(label, before, grid, cause if lost else "", lost))
    entries.append(_Entry("result", step.result))

    top = max((log2_floor(x.value) for x in entries if gmpy2.is_regular(x.value)), default=0)
    grids = [entry.grid for entry in entries if entry.grid is not None]
    width = account.unit.d_format.fraction_bits + _EXTRA_BITS
    bottom = max(min(grids, default=top) - _EXTRA_BITS, top - max(width, top - max(grids, default=top) + 8))
    rows = [
        (relabelled(label, piece), _signed(x), _picture(x, top, bottom, grid), cause, lost)
        for label, x, grid, cause, lost in entries
    ]
    header = ("term", "value", f"bits from 2^{top} down", "cause", "change")
    return Table(title, [header, *rows])


def _step_title(account: Account, number: int, piece: Piece, step: Step) -> str:
    ks = [k for k in piece.ks[step.first_k : step.first_k + len(step.products)] if k >= 0]
    parts = [k_ranges(ks) if ks else "padding"]
    if account.plan and account.plan.splits > 1:
        parts.insert(0, f"split {piece.split}")
    parts += [f"{name} = {exponent}" for name, exponent in step.exponents.items()]
    return f"step {number}: {', '.join(parts)}"


def relabelled(label: str, piece: Piece) -> str:
    """The reference numbers products by their place in the chain; readers want their k."""

    def by_k(match: re.Match[str]) -> str:
        place = int(match[1])
        return f"p{piece.ks[place]}" if place < len(piece.ks) and piece.ks[place] >= 0 else "pad"

    return re.sub(r"\bp(\d+)", by_k, label)


def _signed(x: Number) -> str:
    if gmpy2.is_regular(x):
        return decimal(x, 10, "+")
    return "nan" if math.isnan(x) else f"{float(x):+g}"


def _picture(x: Number, top: int, bottom: int, grid: int | None) -> str:
    """The magnitude's bits from 2^top to 2^bottom, with a bar below 2^grid, and > if more follow."""
    if not gmpy2.is_regular(x):
        return ""
    shifted = scaled(abs(x), -bottom)
    integer = shifted.as_integer_ratio()
    whole, rest = divmod(int(integer[0]), int(integer[1]))
    bits = (f"{whole:b}" if whole else "").rjust(top - bottom + 1, ".")
    if grid is None or grid < bottom:
        return bits + ">" if rest else bits.rstrip("0")
    kept, dropped = bits[: max(top - grid + 1, 0)], bits[max(top - grid + 1, 0) :]
    return f"{kept}|" + (dropped + ">" if rest else dropped.rstrip("0"))
