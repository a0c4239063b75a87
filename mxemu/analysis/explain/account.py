"""One output on one unit: the reference's trace of it, and its error split by cause."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from mxemu.analysis.exact import as_float64
from mxemu.formats import FP32, Array, Format
from mxemu.kernels.float_mode import ieee_mode
from mxemu.kernels.operands import Scales, spans
from mxemu.ops.arrays import operand_words
from mxemu.ops.gemm.chains import Words, add_up, scale_blocks
from mxemu.ops.gemm.epilogue import Terms
from mxemu.ops.gemm.fma import fma
from mxemu.ops.gemm.job import Job
from mxemu.ops.gemm.problem import Problem, working_format
from mxemu.reference.chain import dot
from mxemu.reference.numbers import decode, exactly
from mxemu.reference.trace import Step
from mxemu.units.plan import Plan
from mxemu.units.plan.schedule import Chain, chains_in
from mxemu.units.record import Unit

CAUSES = ("input conversion", "flushing", "alignment", "accumulator rounding", "merging", "output cast")
_CAUSE_OF_CHANGE = {"flushing": "flushing", "alignment": "alignment", "rounding": "accumulator rounding"}


class Piece(NamedTuple):
    """A run of steps that the unit chains without a break."""

    split: int
    ks: list[int]
    """The k at each place, and -1 for padding."""
    steps: list[Step]


class Stage(NamedTuple):
    """A value outside the unit."""

    name: str
    value: float


@dataclass(frozen=True, repr=False)
class Account:
    """Where the bits of one output went on one unit."""

    unit: Unit
    plan: Plan | None
    """None for a plain chain of instructions that starts from c."""
    format: Format
    word: int
    exact: Fraction | None
    """What the given numbers yield without any rounding; None if one of them is not finite."""
    errors: dict[str, Fraction] | None
    """What each of `CAUSES` adds to the result; they sum to `error`. None if an Inf or a NaN takes part."""
    given: tuple[Array, Array]
    operands: tuple[Array, Array]
    """a and b as the unit reads them, in float64."""
    pieces: list[Piece]
    stages: list[Stage]

    def __repr__(self) -> str:
        return f"<account of {self.value!r} on {self.unit}>"

    @property
    def value(self) -> float:
        return float(_values(np.array(self.word, self.format.word_dtype), self.format))

    @property
    def error(self) -> Fraction | None:
        """The result less the exact value."""
        return None if self.errors is None or self.exact is None else Fraction(self.value) - self.exact

    @property
    def steps(self) -> list[Step]:
        return [step for piece in self.pieces for step in piece.steps]


class _NotFinite(Exception):
    """An Inf or a NaN has no error to split."""


def fraction_of(x: Any) -> Fraction:
    """The exact value of a finite NumPy scalar, float or MPFR number."""
    if isinstance(x, np.ndarray | np.generic):
        x = np.reshape(x, ())[()]
        if x.dtype.kind in "iub":
            return Fraction(int(x))
        x = x if x.dtype.itemsize > 8 else float(as_float64(x))
    try:
        return Fraction(*map(int, x.as_integer_ratio()))
    except (OverflowError, ValueError):
        raise _NotFinite from None


def chain_account(problem: Problem, unit: Unit, *, strict: bool) -> Account:
    """The account of `mxemu.dot`, for a 1 x 1 problem. Its block scales are the instruction's own."""
    words = Words.of(problem._replace(block_scales=None), unit, None, strict=strict)
    given_c = np.zeros(1) if problem.terms.c is None else problem.terms.c.reshape(1)
    c = operand_words(given_c, unit.c_format, "c", strict=strict)
    steps: list[Step] = []
    scales, scale_words = None, {}
    if problem.block_scales and unit.scaling:
        left, right = (x.view(np.uint8).reshape(-1) for x in problem.block_scales[:2])
        scale_words = {"scale_a": left, "scale_b": right}
        fmt, block = unit.scaling
        scales = Scales(_values(left, fmt), _values(right, fmt), block)
    word = dot(unit, words.a.flat, words.b.flat, c[0], trace=steps, **scale_words)

    pieces = [Piece(0, list(range(problem.shape.k)), steps)]
    operands = _operands(words, unit)
    exact = errors = None
    try:
        exact = _exact(problem.a, problem.b, scales, Terms(c=given_c))
        errors = _errors_within(pieces, [Fraction(1)])
        errors["input conversion"] = _exact(*operands, scales, Terms(c=_values(c, unit.c_format))) - exact
    except _NotFinite:
        errors = None
    return Account(unit, None, unit.d_format, word, exact, errors, _given(problem), operands, pieces, [])


def gemm_account(problem: Problem, unit: Unit, plan: Plan, *, strict: bool) -> Account:
    """The account of `mxemu.gemm`, for a 1 x 1 problem. Only the merge and the epilogue are `gemm`'s code."""
    unit, words, (region,), epilogue = Job.of(problem, unit, plan, strict=strict)
    working, output = working_format(unit), problem.output(unit)
    terms = problem.terms_for(unit).rounded(working, strict=strict)

    chains = list(chains_in(region.schedule))
    partials = [np.zeros((1, 1, 1), working.dtype) for _ in chains]
    pieces, values, factors, stages = [], [], [], []
    for piece, value, (left, right) in _run_pieces(unit, words, chains):
        pieces.append(piece)
        values.append(value)
        factors.append((left, right))
        if plan.promote_every or words.scales:
            with np.errstate(all="ignore"):
                value = fma(value, np.asarray(left * right), partials[piece.split])
            stages.append(Stage(f"promoted total after piece {len(pieces)}", value.item()))
        partials[piece.split] = value
    merged = add_up(region.schedule, dict(zip(chains, partials, strict=True)).__getitem__)
    if plan.splits > 1:
        stages += [Stage(f"split {split}", partial.item()) for split, partial in enumerate(partials)]
        stages.append(Stage(f"{plan.merge} merge", merged.item()))
    result = epilogue.finish(merged)
    stages.append(Stage(f"epilogue in {working}", epilogue.run(merged, epilogue.steps[:-1]).item()))
    stages.append(Stage(f"cast to {output.format}", as_float64(result).item()))

    operands = _operands(words, unit)
    exact = errors = None
    try:
        exact = _exact(problem.a, problem.b, problem.block_scales, problem.terms_for(unit))
        gain, offset = _affine(terms)
        weights = [gain * fraction_of(left) * fraction_of(right) for left, right in factors]
        errors = _errors_within(pieces, weights)
        errors["input conversion"] = _exact(*operands, words.scales, terms) - exact
        errors["merging"] = gain * fraction_of(merged) - _weighted(weights, values)
        errors["output cast"] = fraction_of(result) - (gain * fraction_of(merged) + offset)
    except _NotFinite:
        errors = None
    word = result.view(output.format.word_dtype).item()
    return Account(unit, plan, output.format, word, exact, errors, _given(problem), operands, pieces, stages)


def _run_pieces(
    unit: Unit, words: Words, chains: list[Chain]
) -> Iterator[tuple[Piece, Array, tuple[Any, Any]]]:
    """Each piece, with its result in the working format and its two block-wise scales."""
    # The appended zero is what padding's k of -1 selects.
    a, b = ([*x.reshape(-1).tolist(), 0] for x in (words.a, words.b))
    for split, chain in enumerate(chains):
        ks = chain.ks.tolist()
        length = chain.promote_every or max(len(ks), 1)
        blocks = scale_blocks(chain, length, words.scales.block) if words.scales else np.empty(0)
        for index, span in enumerate(spans(len(ks), length)):
            piece = Piece(split, ks[span], [])
            word = dot(unit, [a[k] for k in piece.ks], [b[k] for k in piece.ks], 0, trace=piece.steps)
            value = np.full((1, 1, 1), word, unit.d_format.word_dtype).view(unit.d_format.dtype)
            left = right = np.ones((), FP32.dtype)[()]
            if words.scales:
                left, right = words.scales.a.flat[blocks[index]], words.scales.b.flat[blocks[index]]
            yield piece, value.astype(working_format(unit).dtype), (left, right)


def _errors_within(pieces: list[Piece], weights: list[Fraction]) -> dict[str, Fraction]:
    """What the unit itself lost, each piece weighted by its share in the output."""
    errors = dict.fromkeys(CAUSES, Fraction(0))
    for piece, weight in zip(pieces, weights, strict=True):
        for change in (change for step in piece.steps for change in step.changes):
            if change.after != change.before:
                lost = fraction_of(change.after) - fraction_of(change.before)
                errors[_CAUSE_OF_CHANGE[change.cause]] += weight * lost
    return errors


def _exact(a: Array, b: Array, scales: Scales | None, terms: Terms) -> Fraction:
    products = [fraction_of(x) * fraction_of(y) for x, y in zip(a.flat, b.flat, strict=True)]
    if scales:
        factors = [fraction_of(x) * fraction_of(y) for x, y in zip(scales.a.flat, scales.b.flat, strict=True)]
        products = [product * factors[k // scales.block] for k, product in enumerate(products)]
    gain, offset = _affine(terms)
    return gain * sum(products) + offset


def _affine(terms: Terms) -> tuple[Fraction, Fraction]:
    """The epilogue without its roundings is gain * accumulator + offset."""

    def exact(x: Array | None, default: int) -> Fraction:
        return Fraction(default) if x is None else fraction_of(x)

    last = exact(terms.scale_out, 1)
    beta = 0 if terms.c is None else exact(terms.beta, 1)
    gain = exact(terms.alpha, 1) * exact(terms.scale_a, 1) * exact(terms.scale_b, 1)
    return last * gain, last * ((beta and beta * exact(terms.c, 0)) + exact(terms.bias, 0))


def _weighted(weights: Iterable[Fraction], values: Iterable[Array]) -> Fraction:
    return sum((w * fraction_of(x) for w, x in zip(weights, values, strict=True)), Fraction(0))


def _given(problem: Problem) -> tuple[Array, Array]:
    return as_float64(problem.a).reshape(-1), as_float64(problem.b).reshape(-1)


def _operands(words: Words, unit: Unit) -> tuple[Array, Array]:
    return _values(words.a.reshape(-1), unit.a_format), _values(words.b.reshape(-1), unit.b_format)


def _values(words: Array, fmt: Format) -> Array:
    """Words as the reference reads them: tf32 truncated, ue4m3 without its sign."""
    with exactly(), ieee_mode():
        return np.array([float(decode(word, fmt)) for word in words.reshape(-1).tolist()]).reshape(
            words.shape
        )
