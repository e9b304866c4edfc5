"""The tasks of a reduction, one for each layout.

Where the reduced axis is cut into chunks, the call's first tensor is scratch for their totals, and the thread that
finishes last combines them in order. Short runs of tiles are folded in float32, and the runs in `total_type`, so error
doesn't grow with length.
"""

from abc import ABC, abstractmethod
from types import SimpleNamespace
from typing import NamedTuple

from foretune.kernels.backends.cpu.host import lanes_of
from foretune.kernels.backends.cpu.ir import Reg, Variable, vector
from foretune.kernels.backends.cpu.pieces import folded, interleaved, lanes_below, pieces_in, round_up, store_first
from foretune.kernels.backends.cpu.runtime import Task
from foretune.kernels.backends.cpu.storage import Storage
from foretune.kernels.ops.reductions import Reduction

MAX_PANEL = 2048
"""Columns. Their totals lie on the stack, and in the first-level cache."""
RUN = 16
"""Tiles that are added up in float32."""


class Schedule(NamedTuple):
    """A task's parameters. An item is one panel of one chunk of one outer slice, or a tile of short rows."""

    outer: int
    reduced: int
    inner: int
    chunk_bits: int
    """The reduced axis has `2 ** chunk_bits` chunks."""
    chunk: int
    """Rows in a chunk."""
    group: int
    """Narrow rows that are read as one long row."""
    run: int
    panel: int
    panels: int
    items: int
    block: int
    """Items that are dealt to a thread at a time, where the strategy deals them."""


class Reducer(Task, ABC):
    def __init__(self, op: Reduction, storage: Storage, strategy: str, lanes: int) -> None:
        super().__init__()
        self.op, self.storage, self.element, self.lanes = op, storage, storage.element, lanes
        self.one_by_one, self.is_left_to_llvm = strategy != "register_copy", strategy == "direct"
        self.total_type = "double" if op.combine == "add" else "float"
        self.register = min(lanes, lanes_of(storage.arch))
        self.given = SimpleNamespace(**{name: self.parameter(index) for index, name in enumerate(Schedule._fields)})
        self.reduced, self.inner = self.given.reduced, self.given.inner
        self.outputs = self.given.outer * self.inner
        self.chunks = self.f.integer(1) << self.given.chunk_bits
        self.chunked = self.chunks > 1
        self.scratch, self.input = self.tensor(0), self.tensor(self.chunked.cast("zext", "i64"))
        self.end = self.input.at(self.outputs * self.reduced, self.element)
        self._share_items(strategy == "explicit_parallel")

    @abstractmethod
    def _reduce(self, item: Reg) -> None:
        """Do one item."""

    def _share_items(self, dealt: bool) -> None:
        f, items = self.f, self.given.items
        share = self.given.block if dealt else pieces_in(items, self.workers)
        position, finished = f.variable(self.worker * share), f.variable(0)
        with f.until(position, items) as begin:
            with f.loop(begin, (begin + share).min(items)) as item:
                self._reduce(item)
            position.set(items)
            with f.when(f.constant("i1", dealt) | self.chunked):
                finished.set(self.count() + 1)
                position.set((finished.get() + self.workers - 1) * share)
        is_last = self.chunked & (finished.get() * share >= items)
        with f.when(is_last), f.loop(0, self.outputs, self.register) as index:
            total = self._combined(self.scratch.at(index, self.total_type), self.chunks, self.outputs, self.register)
            self._output(index, total, self.outputs - index)

    def _locate(self, piece: Reg) -> tuple[Reg, Reg, Reg, Reg]:
        """A piece's outer slice, its chunk, its first row in the whole input, and its number of rows."""
        outer, chunk = piece >> self.given.chunk_bits, piece & (self.chunks - 1)
        skipped = (chunk * self.given.chunk).min(self.reduced)
        rows = (self.reduced - skipped).min(self.given.chunk)
        return outer, chunk, outer * self.reduced + skipped, rows

    def _combine(self, so_far: Reg, values: Reg) -> Reg:
        if self.op.combine == "add":
            return so_far + values
        # A NaN sets every bit, and that NaN then loses no comparison. `llvm.maximum` is slower on x86.
        larger = (values > so_far).select(values, so_far).cast("bitcast", "i32")
        return (larger | values.compare("uno", values).cast("sext", "i32")).cast("bitcast", "float")

    def _include(self, total: Variable, values: Reg) -> None:
        total.set(self._combine(total.get(), values))

    def _as_total(self, values: Reg) -> Reg:
        return values if self.total_type == "float" else values.cast("fpext", "double")

    def _run(self, first: Reg, length: Reg, stride: Reg | int) -> Reg:
        """Fold the tiles that lie `stride` apart in the `length` elements from `first`. There is at least one."""
        so_far = self.f.variable(self.storage.load_tile(first, self.lanes, self.one_by_one))
        with self.f.loop(stride, length, stride) as offset:
            self._include(so_far, self.storage.load_tile(first.at(offset, self.element), self.lanes, self.one_by_one))
        return so_far.get()

    def _ragged_tile(self, first: Reg, count: Reg) -> Reg:
        """A tile of up to `count` elements, and then the identity. Nothing past the input's end is read."""
        f, size = self.f, self.storage.dtype.itemsize
        source = f.variable(first)
        with f.when(first.at(self.lanes * size).compare("ugt", self.end)):
            spare = f.buffer(self.lanes * size)
            f.clear(spare, self.lanes * size)
            f.copy(spare, first, count * size)
            source.set(spare)
        return lanes_below(count, self.lanes).select(self.storage.load(source.get(), self.lanes), self.op.identity)

    def _combined(self, totals: Reg, count: Reg, stride: Reg, lanes: int) -> Reg:
        """The total of `count` vectors of totals, `stride` apart."""
        total = self.f.variable(totals.load(vector(lanes, self.total_type)))
        with self.f.loop(1, count) as index:
            self._include(total, totals.at(index * stride, self.total_type).load(total.type))
        return total.get()

    def _deliver(self, chunk: Reg, index: Reg, total: Reg, count: Reg) -> None:
        with self.f.when(self.chunked):
            store_first(self.scratch.at(chunk * self.outputs + index, self.total_type), total, count)
        with self.f.when(~self.chunked):
            self._output(index, total, count)

    def _output(self, index: Reg, total: Reg, count: Reg) -> None:
        out = self.out.at(index, self.element)
        if self.op.combine == "add":
            # Zero is added so that a sum of negative zeros is positive, as torch's is.
            result = total.cast("fptrunc", "float") if "double" in total.type else total + 0
        else:
            # Rounding to bfloat16 relies on every NaN being a plain one.
            result = total.compare("eq", total).select(total, float("nan"))
        store_first(out, self.storage.narrow(result), count)


class AlongRows(Reducer):
    """Where `inner` is 1. A tile's lanes are neighbours in one row."""

    def _reduce(self, item: Reg) -> None:
        f, (outer, chunk, start, length) = self.f, self._locate(item)
        row = self.input.at(start, self.element)
        total = f.variable(f.constant(vector(self.register, self.total_type), self.op.identity))
        whole, run = length & -self.lanes, self.given.run * self.lanes
        with f.loop(0, whole, run) as done:
            values = self._run(row.at(done, self.element), (whole - done).min(run), self.lanes)
            self._include(total, self._as_total(folded(values, self._combine, self.register)))
        with f.when(whole < length):
            values = self._ragged_tile(row.at(whole, self.element), length - whole)
            self._include(total, self._as_total(folded(values, self._combine, self.register)))
        self._deliver(chunk, outer, folded(total.get(), self._combine), f.integer(1))


class AlongShortRows(Reducer):
    """Rows of at most one run, as many at a time as a tile has lanes, so that they share the folding of lanes."""

    def _reduce(self, item: Reg) -> None:
        f, lanes, size = self.f, self.lanes, self.storage.dtype.itemsize
        top = item * lanes
        first, count = self.input.at(top * self.reduced, self.element), self.outputs - top
        source = f.variable(first)
        with f.when(first.at((self.reduced + 1) * lanes, self.element).compare("ugt", self.end)):
            spare = f.buffer((RUN * lanes + 1) * lanes * size)
            f.copy(spare, first, count.min(lanes) * self.reduced * size)
            source.set(spare)
        rows = [source.get().at(self.reduced * row, self.element) for row in range(lanes)]
        last = (self.reduced - 1) & -lanes
        within = lanes_below(self.reduced - last, lanes)
        ends = [self.storage.load(row.at(last, self.element), lanes) for row in rows]
        totals = [f.variable(within.select(end, self.op.identity)) for end in ends]
        with f.loop(0, last, lanes) as column:
            for total, row in zip(totals, rows, strict=True):
                self._include(total, self.storage.load(row.at(column, self.element), lanes))
        # Fold each row's tile into one lane of the result.
        tiles = [total.get() for total in totals]
        for distance in (1 << bit for bit in range(lanes.bit_length() - 1)):
            own = [lane + lanes * bool(lane & distance) for lane in range(lanes)]
            partner, pairs = [lane ^ distance for lane in own], zip(tiles[::2], tiles[1::2], strict=True)
            tiles = [self._combine(a.shuffle(own, b), a.shuffle(partner, b)) for a, b in pairs]
        self._output(top, tiles[0], count)


class DownColumns(Reducer):
    """A row's last tile runs on into the next row. Its surplus lanes are folded too, and never delivered."""

    def _reduce(self, item: Reg) -> None:
        f, given, lanes = self.f, self.given, self.lanes
        outer, chunk, start, rows = self._locate(item // given.panels)
        left, width = item % given.panels * given.panel, given.group * self.inner
        span = (width - left).min(given.panel)
        corner, length = self.input.at(start * self.inner + left, self.element), rows * self.inner
        totals = f.buffer(8 * (MAX_PANEL + lanes))
        with f.loop(0, span, lanes) as column:
            totals.at(column, self.total_type).store(f.constant(vector(lanes, self.total_type), self.op.identity))

        def include(column: Reg, values: Reg) -> None:
            place, total = totals.at(column, self.total_type), self._as_total(values)
            place.store(self._combine(place.load(total.type), total))

        # Whole groups whose last tile ends within the input.
        room = self.outputs * self.reduced - start * self.inner - (round_up(width, lanes) - width)
        whole, run = length.min(room).intrinsic("smax", 0) // width * width, given.run * width
        with f.loop(0, whole, run) as done, f.loop(0, span, lanes) as column:
            values = self._run(corner.at(done + column, self.element), (whole - done).min(run), width)
            include(column, interleaved(values) if self.storage.in_pairs(lanes) and not self.one_by_one else values)
        with f.loop(whole, length, width) as done:
            rest = length - done - left
            with f.loop(0, span.min(rest), lanes) as column:
                include(column, self._ragged_tile(corner.at(done + column, self.element), rest - column))

        columns = span.min(self.inner)
        with f.loop(0, columns, lanes) as column:
            total = self._combined(totals.at(column, self.total_type), given.group, self.inner, lanes)
            self._deliver(chunk, outer * self.inner + left + column, total, columns - column)
