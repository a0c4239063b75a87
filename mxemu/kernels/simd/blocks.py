"""A block is the accumulators of one panel of a by one panel of b, laid out [row][lane]."""

import math
from typing import NamedTuple

from mxemu.formats import FP64, Format
from mxemu.kernels.simd.guard import accumulator_window, has_guarded_form
from mxemu.kernels.simd.ir import (
    F32,
    F64,
    I16,
    I32,
    I64,
    Function,
    Type,
    Value,
    Variable,
    maximum,
    minimum,
    where,
)
from mxemu.kernels.simd.panels import EXPONENTS, SCALES, TWIN_EXPONENTS, VALUES, WILD
from mxemu.kernels.simd.steps import Factors, Step, factor_type, go_on
from mxemu.units.rules import LoweredRule, Rule


class Chain(NamedTuple):
    """All that a block's code depends on. Units that differ only in their operands' formats share it."""

    rule: Rule
    c_format: Format
    d_format: Format
    scale_block: int
    """0 without scales."""
    stride: int
    """How many k a row takes between loading and storing its accumulators: a whole number of steps."""
    lanes: int
    converts_half: bool
    """Whether the processor has instructions between float32 and fp16."""
    paired: bool
    """Whether each lane has its own row of a, as in independent dot products."""

    @property
    def carrier(self) -> Type:
        return F64 if self.d_format is FP64 else F32


def block_source(chain: Chain) -> str:
    """A function (block, rows, a's panel, b's panel, depth, whether k starts at 0) that advances a block."""
    code = BlockCode(chain)
    least, tame = code.inspect()
    infinity = least.function.constant(math.inf, chain.carrier).bits()
    # Nothing changes a NaN. Within the guard nothing changes an Inf either, except a lowered sum,
    # which can overflow before c joins it.
    alive = (~(least > infinity)).any()
    changing = alive if isinstance(chain.rule, LoweredRule) else (least < infinity).any()
    if has_guarded_form(chain.rule, chain.d_format):
        with code.function.when(changing & tame):
            code.advance(guarded=True)
        alive = alive & ~tame
    with code.function.when(alive):
        code.advance(guarded=False)
    return code.function.source()


class BlockCode:
    def __init__(self, chain: Chain) -> None:
        self.chain, self.function = chain, Function(6)
        self.block, self.rows, self.a, self.b, self.depth, self.opens_chain = self.function.arguments

    def _row(self, row: Value) -> Value:
        return self.block + row * (self.chain.lanes * self.chain.carrier.size)

    def inspect(self) -> tuple[Value, Value]:
        """The word of each lane's least magnitude, and whether the guard holds."""
        chain, function = self.chain, self.function
        zero = function.constant(0, chain.carrier, chain.lanes)
        low, high = accumulator_window(chain.rule)
        # Magnitudes order as their words do. Two offsets wrap the exempt ones out of each comparison.
        top = (1 << chain.carrier.bits - 1) - 1

        def zero_last(x: Value) -> Value:
            return abs(x).bits() + top

        def specials_first(x: Value) -> Value:
            return abs(x).bits() + (1 << chain.carrier.fraction_bits)

        least = Variable(zero.bits() + top)
        smallest, largest = Variable(zero_last(zero)), Variable(specials_first(zero))
        for row in function.range(self.rows):
            c = self._row(row).load(chain.carrier, chain.lanes)
            least.set(minimum(least.get(), abs(c).bits()))
            smallest.set(minimum(smallest.get(), zero_last(c)))
            largest.set(maximum(largest.get(), specials_first(c)))
        too_small = smallest.get() < zero_last(zero.like(low))
        too_large = largest.get() > specials_first(zero.like(high))
        tame = ~(too_small | too_large).any()
        for offset in (WILD, SCALES + WILD) if chain.scale_block else (WILD,):
            tame = tame & ((self.a + offset).load(I64) | (self.b + offset).load(I64)).equals(0)
        return least.get(), tame

    def advance(self, *, guarded: bool) -> None:
        chain, function = self.chain, self.function
        real, step = factor_type(chain.rule, chain.d_format, guarded), chain.rule.step
        # Rows are the inner loop, because a row's steps wait for each other and its neighbours' do not.
        for start in function.range(self.depth, chain.stride):
            ks = [start + offset for offset in range(0, chain.stride, step)]
            emins = [self._c_emin(k) for k in ks]
            columns = [self._factors(self.b, k, None, real) for k in ks]
            if real != chain.carrier or chain.scale_block:
                columns = [_read_now(factors, step) for factors in columns]
            rows = _Passes(self.rows, chain.lanes)
            pause = go_on if chain.paired else rows.pause
            c = self._row(rows.row).load(chain.carrier, chain.lanes)
            for k, c_emin, b in zip(ks, emins, columns, strict=True):
                a = self._factors(self.a, k, None if chain.paired else rows, real)
                code = Step(chain.rule, chain.d_format, guarded, chain.converts_half, a, b, pause)
                c = code.result(c, c_emin)
            self._row(rows.row).store(c)
            rows.close()

    def _c_emin(self, k: Value) -> Value | int:
        given, later = self.chain.c_format.emin, self.chain.d_format.emin
        if given == later:
            return given
        return where(k < self.opens_chain, self.function.constant(given, I32), later)

    def _factors(self, panel: Value, start: Value, rows: "_Passes | None", real: Type) -> Factors:
        """All of a panel's lanes from k = start on, or the current row's scalars."""
        chain = self.chain

        def read(part: int, element: Type, first: Value, k: int = 0) -> Value:
            index = first * chain.lanes if rows is None else first * chain.lanes + rows.row
            address = panel + index * element.size + (part + k * chain.lanes * element.size)
            return address.load(element, chain.lanes if rows is None else 1)

        # Every k of a run lies in one scale block.
        run = math.gcd(chain.rule.step, chain.scale_block)

        def scale(part: int, element: Type, run_index: int) -> Value:
            return read(SCALES + part, element, (start + run_index * run) // chain.scale_block)

        def value(k: int) -> Value:
            own = read(VALUES, chain.carrier, start, k).to(real)
            return own * scale(VALUES, F32, k // run).to(real) if chain.scale_block else own

        def exponent(k: int) -> Value:
            if chain.scale_block:
                return read(EXPONENTS, I16, start, k) + scale(EXPONENTS, I16, k // run)
            if rows is None:
                return read(EXPONENTS, I16, start, k)
            return read(TWIN_EXPONENTS, I32, start, k).spread(chain.lanes // 2).split(I16)

        return Factors(value, exponent)


class _Passes:
    """A loop over a block's rows, which a long step cuts into several.

    A processor overlaps only so many instructions, and a whole step is one chain of them. It can run
    several rows' short passes at once.
    """

    def __init__(self, rows: Value, most_rows: int) -> None:
        self._rows, self._most_rows = rows, most_rows
        self._open()

    def _open(self) -> None:
        self._loop = self._rows.function.range(self._rows)
        self.row = next(self._loop)

    def close(self) -> None:
        next(self._loop, None)

    def pause(self, *values: Value) -> list[Value]:
        sizes = [value.lanes * value.type.size for value in values]
        arrays = [self._rows.function.stack_memory(self._most_rows * size) for size in sizes]
        for value, size, array in zip(values, sizes, arrays, strict=True):
            (array + self.row * size).store(value)
        self.close()
        self._open()
        return [
            (array + self.row * size).load(value.type, value.lanes)
            for value, size, array in zip(values, sizes, arrays, strict=True)
        ]


def _read_now(factors: Factors, count: int) -> Factors:
    """Convert and scale once, for all the rows to come."""
    values, exponents = ([read(k) for k in range(count)] for read in factors)
    return Factors(values.__getitem__, exponents.__getitem__)
