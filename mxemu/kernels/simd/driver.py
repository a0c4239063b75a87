"""The loops around the blocks: they walk a batched product of any strides, and pack its panels."""

from collections.abc import Iterator
from itertools import count
from typing import Generic, NamedTuple, TypeVar

from mxemu.kernels.simd.guard import MAX_CHUNK
from mxemu.kernels.simd.ir import F32, F64, I8, I16, I64, INTEGERS, Function, Type, Value, intrinsic, where
from mxemu.kernels.simd.panels import KEPT, MAX_LANES, PANEL_BYTES
from mxemu.kernels.simd.routes import ADD, CLEAR, ROOM_PER_OUTPUT

# A tile's accumulators and its panels of a stay in the second-level cache.
TILE_ROWS, TILE_COLUMNS = 256, 512
MIN_LANES = 16

_WORDS = TILE_ROWS * TILE_COLUMNS * ROOM_PER_OUTPUT
_SCALE_WORDS = _WORDS + MAX_CHUNK * MAX_LANES * F64.size
_PANELS = _SCALE_WORDS + MAX_CHUNK * MAX_LANES
SCRATCH_BYTES = _PANELS + (1 + TILE_ROWS // MIN_LANES) * PANEL_BYTES

Number = TypeVar("Number", int, Value)


class View(NamedTuple, Generic[Number]):
    """An address and three strides in bytes. `outer` is along rows or k; `lane` along a panel's lanes."""

    address: Number
    batch: Number
    outer: Number
    lane: Number


class Side(NamedTuple, Generic[Number]):
    """One operand. A view that is not in use holds zeros."""

    decoder: Number
    word_size: Number
    words: View[Number]
    scales: View[Number]
    promotion: View[Number]


class Job(NamedTuple, Generic[Number]):
    """The driver's argument, which it reads as consecutive 64-bit integers."""

    copier: Number
    block_function: Number
    chunk: Number
    instruction_k: Number
    nan: Number
    opens_chain: Number
    batch: Number
    rows: Number
    columns: Number
    depth: Number
    piece: Number
    """The promotion interval."""
    route: Number
    steps: Number
    c: View[Number]
    d: View[Number]
    kept: View[Number]
    a: Side[Number]
    b: Side[Number]


class Walk(NamedTuple):
    """All that the driver's code depends on."""

    carrier: Type
    lanes: int
    paired: bool
    scale_block: int
    promoted: bool
    routed: bool
    gathers: bool
    """Whether b has two k for each of a's, and `kept` chooses."""


def driver_source(walk: Walk) -> str:
    """A function (job, scratch) that computes the job's d."""
    function = Function(2)
    address, scratch = function.arguments
    job = _read_job((address + 8 * index).load(I64) for index in count())
    for t in function.range(job.batch):
        for column, columns in function.spans(job.columns, TILE_COLUMNS):
            for row, rows in function.spans(job.rows, TILE_ROWS):
                _TileCode(walk, job, scratch, t, row, rows, column, columns).compute()
    return function.source()


def _read_job(numbers: Iterator[Value]) -> Job[Value]:
    def some(how_many: int) -> list[Value]:
        return [next(numbers) for _ in range(how_many)]

    def side() -> Side[Value]:
        return Side._make([*some(2), *(View._make(some(4)) for _ in range(3))])

    return Job._make(
        [*some(Job._fields.index("c")), *(View._make(some(4)) for _ in range(3)), side(), side()]
    )


class _TileCode(NamedTuple):
    walk: Walk
    job: Job[Value]
    scratch: Value
    t: Value
    row: Value
    rows: Value
    column: Value
    columns: Value

    def compute(self) -> None:
        job, totals = self.job, self.scratch
        self._load(totals)
        if self.walk.promoted:
            pieces = totals + self._level_bytes
            for start, depth in self._function.spans(job.depth, job.piece):
                pieces.clear(self._tile_bytes)
                self._chain(pieces, start, depth)
                self._promote(totals, pieces, start // job.piece)
        elif self.walk.routed:
            self._follow_route()
        else:
            self._chain(totals, self._function.constant(0), job.depth)
        self._store(totals)

    @property
    def _function(self) -> Function:
        return self.scratch.function

    @property
    def _row_bytes(self) -> int:
        return self.walk.lanes * self.walk.carrier.size

    @property
    def _level_bytes(self) -> int:
        return TILE_ROWS * TILE_COLUMNS * self.walk.carrier.size

    @property
    def _tile_bytes(self) -> Value:
        return _ceiling(self.columns, self.walk.lanes) * self.rows * self._row_bytes

    def _column_panels(self) -> Iterator[tuple[Value, Value]]:
        return self._function.spans(self.columns, self.walk.lanes)

    def _block(self, accumulators: Value, column: Value, row: Value | int = 0) -> Value:
        return accumulators + (column * self.rows + self._function.constant(self.walk.lanes) * row) * (
            self.walk.carrier.size
        )

    def _at(self, view: View[Value], outer: Value, lane: Value) -> Value:
        return view.address + self.t * view.batch + outer * view.outer + lane * view.lane

    def _gather(
        self,
        target: Value,
        view: View[Value],
        origin: Value,
        outers: Value,
        lanes: Value,
        size: Value,
        padded: Value,
    ) -> None:
        """Copy words to target[outer][lane], and fill it with zeros to `padded` whole rows."""
        pitch = size * self.walk.lanes
        with self._function.when((lanes < self.walk.lanes) | (outers < padded)):
            target.clear(padded * pitch)
        self.job.copier.call(target, pitch, size, origin, view.outer, view.lane, outers, lanes, size)

    def _load(self, totals: Value) -> None:
        c, size = self.job.c, self._function.constant(self.walk.carrier.size)
        for column, lanes in self._column_panels():
            origin = self._at(c, self.row, self.column + column)
            self._gather(self._block(totals, column), c, origin, self.rows, lanes, size, self.rows)

    def _store(self, totals: Value) -> None:
        d, carrier = self.job.d, self.walk.carrier
        size, nan = self._function.constant(carrier.size), self.job.nan.to(INTEGERS[carrier.bits])
        for column, lanes in self._column_panels():
            for row in self._function.range(self.rows):
                address = self._block(totals, column, row)
                total = address.load(carrier, self.walk.lanes)
                address.store(where(total.equals(total), total.bits(), nan))
            target = self._at(d, self.row, self.column + column)
            source = self._block(totals, column), size * self.walk.lanes, size
            self.job.copier.call(target, d.outer, d.lane, *source, self.rows, lanes, size)

    def _follow_route(self) -> None:
        function, carrier, lanes = self._function, self.walk.carrier, self.walk.lanes
        for step in function.range(self.job.steps):
            level, k, depth = ((self.job.route + (step * 3 + i) * I64.size).load(I64) for i in range(3))
            sums = self.scratch + level * self._level_bytes
            with function.when(depth > 0):
                self._chain(sums, k, depth)
            with function.when(depth.equals(CLEAR)):
                sums.clear(self._tile_bytes)
            with function.when(depth.equals(ADD)):
                for offset in function.range(self._tile_bytes, self._row_bytes):
                    total = sums + offset - self._level_bytes
                    total.store(total.load(carrier, lanes) + (sums + offset).load(carrier, lanes))

    def _chain(self, accumulators: Value, start: Value, depth: Value) -> None:
        job, walk, function = self.job, self.walk, self._function
        b_panel = self.scratch + _PANELS

        def a_panel(row: Value) -> Value:
            return b_panel + (row // walk.lanes + 1) * PANEL_BYTES

        for offset, padded in function.spans(
            _ceiling(depth, job.instruction_k) * job.instruction_k, job.chunk
        ):
            k, left = start + offset, depth - offset
            given = where(left < 0, 0, where(left < padded, left, padded))
            if not walk.paired:
                for row, rows in function.spans(self.rows, walk.lanes):
                    self._pack(a_panel(row), job.a, self.row + row, rows, k, given, padded)
                    if walk.gathers:
                        self._pack_kept(a_panel(row), self.row + row, rows, k, given, padded)
            for column, lanes in self._column_panels():
                self._pack(b_panel, job.b, self.column + column, lanes, k, given, padded, 1 + walk.gathers)
                if walk.paired:
                    self._pack(a_panel(self.row), job.a, self.column + column, lanes, k, given, padded)
                opens_chain = where(k.equals(0), job.opens_chain, 0)
                for row, rows in function.spans(self.rows, walk.lanes):
                    block = self._block(accumulators, column, row)
                    job.block_function.call(block, rows, a_panel(row), b_panel, padded, opens_chain)

    def _pack(
        self,
        panel: Value,
        side: Side[Value],
        first: Value,
        lanes: Value,
        k: Value,
        given: Value,
        padded: Value,
        spread: int = 1,
    ) -> None:
        """Decode `given` k of some rows or columns, and +0 for the rest of `padded`; `spread` for each k."""
        words, scales = self.scratch + _WORDS, self.scratch + _SCALE_WORDS
        if block := self.walk.scale_block:
            origin, byte = self._at(side.scales, k // block, first), self._function.constant(1)
            self._gather(
                scales, side.scales, origin, _ceiling(given, block), lanes, byte, _ceiling(padded, block)
            )
        origin, given, padded = self._at(side.words, k * spread, first), given * spread, padded * spread
        self._gather(words, side.words, origin, given, lanes, side.word_size, padded)
        side.decoder.call(words, scales, padded, panel)

    def _pack_kept(
        self, panel: Value, first: Value, rows: Value, k: Value, given: Value, padded: Value
    ) -> None:
        words, kept, lanes = self.scratch + _WORDS, self.job.kept, self.walk.lanes
        self._gather(words, kept, self._at(kept, k, first), given, rows, self._function.constant(1), padded)
        for entry in self._function.range(padded):
            # Four stored entries come from eight consecutive k.
            named = ((words + entry * lanes).load(I8, lanes) & 7).to(I16) + (entry // 4 * 8).to(I16)
            (panel + KEPT + entry * (lanes * I16.size)).store(named * lanes)

    def _promote(self, totals: Value, pieces: Value, index: Value) -> None:
        function, width, words = self._function, self.walk.lanes, self.scratch + _WORDS
        a, b, one = self.job.a.promotion, self.job.b.promotion, function.constant(1)

        def per_lane(view: View[Value], column: Value, lanes: Value) -> Value:
            origin = self._at(view, index, self.column + column)
            self._gather(words, view, origin, one, lanes, one * F32.size, one)
            return words.load(F32, width)

        for column, lanes in self._column_panels():
            b_factors = per_lane(b, column, lanes)
            for row in function.range(self.rows):
                if self.walk.paired:
                    a_factors = per_lane(a, column, lanes)
                else:
                    a_factors = self._at(a, index, self.row + row).load(F32)
                piece = self._block(pieces, column, row).load(F32, width)
                total = self._block(totals, column, row)
                total.store(intrinsic("fma", piece, a_factors * b_factors, total.load(F32, width)))


def _ceiling(x: Value, divisor: Value | int) -> Value:
    return (x + divisor - 1) // divisor
