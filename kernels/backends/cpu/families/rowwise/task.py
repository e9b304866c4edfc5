"""The task of a row-wise kernel.

Rows are dealt in chunks, and a sum over the rows is first made for each chunk. So the order of every addition follows
from the config and the shape, and not from how many threads there turn out to be.
"""

import math
import operator
from collections.abc import Callable

import torch

from foretune.kernels.backends.approximations import Precision
from foretune.kernels.backends.cpu.families.rowwise.passes import Pass, passes_of
from foretune.kernels.backends.cpu.ir import CACHE_LINE, PREFETCH_DISTANCE, Reg, Variable, vector
from foretune.kernels.backends.cpu.lowering import PRIMITIVES, decompose
from foretune.kernels.backends.cpu.pieces import folded, lanes_below, pieces_in, round_up
from foretune.kernels.backends.cpu.runtime import Task
from foretune.kernels.backends.cpu.storage import Storage
from foretune.kernels.expression import Step, rows
from foretune.kernels.expression.rows import reduction_kind
from foretune.kernels.expression.value import REDUCTIONS
from foretune.kernels.ops.rowwise import Extent, RowProgram

# A running sum is added to the total after this many tiles, which keeps the error of a long row near a short one's.
_TILES_PER_RUN = 64
# The parameters that come before the inputs' strides.
_HEADER = 8

# How a reduction combines two values, and what it starts from.
_REDUCTIONS: dict[str, tuple[Callable[[Reg, Reg], Reg], float]] = {
    "sum": (operator.add, 0.0),
    "amax": (lambda a, b: ((b > a) | b.compare("ne", b)).select(b, a), -math.inf),
    "shift": (lambda a, b: (b > a).select(b, a), -math.inf),  # One instruction, which drops a NaN.
}


class RowTask(Task):
    """A vector covers `height` rows and `width` columns, and one of those is 1. A row has `width` columns or more.

    An address is a list of pointers: the start of each row that the lanes are on.
    """

    def __init__(
        self, code: RowProgram, precision: Precision, storage: Storage, strategy: str, lanes: int, fetches_row: bool
    ) -> None:
        """With `fetches_row` it fetches a whole row ahead, not just a little, which takes cache for two rows."""
        super().__init__()
        self.code, self.program, self.storage = code, decompose(code.program, precision), storage
        self.lanes, self.floats, self.fetches_row = lanes, vector(lanes, "float"), fetches_row
        self.down_rows, self.shares_rows = strategy == "direct", strategy == "explicit_parallel"
        self.height, self.width = (lanes, 1) if self.down_rows else (1, lanes)
        self.elements = {None: storage.element, torch.float32: "float", torch.int64: "i64"}
        self.varies = rows.varying_steps(self.program, code.per_row)
        self.passes = passes_of(code, self.program, keeps=not self.down_rows)
        self.kept = sorted({position for each in self.passes for position in each.restored})
        self.reductions = {p: _REDUCTIONS[reduction_kind(self.program, p)] for e in self.passes for p in e.reductions}
        self.sums = [index for index, extent in enumerate(code.results) if extent is Extent.COLUMN]
        self.has_scratch = bool(self.sums or self.kept or self.shares_rows)
        # A shared row has `pieces`. In scratch, which counts floats, one value for each column takes a `line`.
        _, _, self.chunks, self.pieces, self.line, self.kept_at, self.partials_at, _ = self.parameters(_HEADER)
        self.rows, self.columns = self.parameters(2)
        self.scratch, self.barriers = self.tensor(0), self.f.variable(0)
        # The values that are the same along a row: as they are computed, and in every lane.
        self.known: dict[int, Reg] = {}
        self.spread: dict[int, Reg] = {}
        self._write()

    def _write(self) -> None:
        f, chunks = self.f, self.chunks
        self._work_out({})
        first = f.integer(0) if self.shares_rows else self.worker * chunks // self.workers
        with f.loop(first, chunks if self.shares_rows else (self.worker + 1) * chunks // self.workers) as chunk:
            begin, end = (self.rows * (chunk + offset) // chunks for offset in (0, 1))
            with f.loop(begin, end, self.height) as row:
                self._row(row, begin, end, chunk)
        if self.sums:
            self._wait_for_the_others()
            self._add_chunks()

    def _row(self, row: Reg, begin: Reg, end: Reg, chunk: Reg) -> None:
        code, program = self.code, self.program
        # Lanes past the last row repeat it, and write the same values again.
        numbers = [row, *((row + lane).min(end - 1) for lane in range(1, self.height))]
        self.inputs, self.outputs = [], []
        for position, extent in enumerate(code.inputs):
            start, stride = self.tensor(self.has_scratch + position), self._stride(position)
            self.inputs.append([start] if extent is Extent.COLUMN else [start.at(n * stride) for n in numbers])
        for index, extent in enumerate(code.results):
            element, length = self.elements[program.result_type(index)], 1 if extent is Extent.ROW else self.columns
            self.outputs.append([self._output(index).at(n * length, element) for n in numbers])
        self.row, self.chunk, self.is_first, self.rows_left = row, chunk, row.compare("eq", begin), end - row
        self._work_out({i: self._read_each(self.inputs[i], program.input_type(i)) for i in code.per_row})
        for each in self.passes:
            self.known |= self._shared_pass(each) if self.shares_rows else self._pass(each, 0, self.columns)
            self._work_out({})
        for index, extent in enumerate(code.results):
            if extent is Extent.ROW:
                self._write_each(self.outputs[index], self.known[program.results[index]], program.result_type(index))

    def _work_out(self, tensors: dict[int, Reg]) -> None:
        """Compute the steps that are the same along a row, as far as their operands are known."""
        for position, (kind, args, number) in enumerate(self.program.steps):
            if position in self.known or self.varies[position]:
                pass
            elif kind == "constant":
                self.known[position] = self.f.constant(vector(self.height, "float"), number)
                self.spread[position] = self.f.constant(self.floats, number)
            elif kind == "scalar":
                self.known[position] = self.scalars.at(int(number), "float").load("float").splat(self.height)
            elif kind == "columns":
                self.known[position] = self.columns.cast("sitofp", "float").splat(self.height)
            elif kind == "tensor" and number in tensors:
                self.known[position] = tensors[int(number)]
            elif args and kind not in REDUCTIONS and all(arg in self.known for arg in args):
                self.known[position] = PRIMITIVES[kind](*(self.known[arg] for arg in args))
            if position in self.known and position not in self.spread:
                self.spread[position] = self.known[position].splat(self.width)

    def _pass(self, each: Pass, begin: Reg | int, end: Reg) -> dict[int, Reg]:
        """Go over these columns, and give the pass's reductions of them."""
        f, width, ways = self.f, self.width, {position: self.reductions[position] for position in each.reductions}
        totals = {position: f.variable(f.constant(self.floats, start)) for position, (_, start) in ways.items()}
        whole = end - ((end - begin) & (width - 1))
        with f.loop(begin, whole, width * _TILES_PER_RUN) as run:
            running = {position: f.variable(f.constant(self.floats, start)) for position, (_, start) in ways.items()}
            with f.loop(run, (run + width * _TILES_PER_RUN).min(whole), width) as column:
                if not self.down_rows:
                    self._prefetch(each, column)
                self._tile(each, column, column, running)
            for position, (combine, _) in ways.items():
                totals[position].set(combine(totals[position].get(), running[position].get()))
        if width > 1:
            with f.when(whole < end):
                # The last tile steps back to end with the row, and its lanes that were done already don't count.
                is_new = self._columns_from(end - width) >= whole.cast("trunc", "i32").splat(width)
                self._tile(each, end - width, whole, totals, is_new)
        return {position: folded(totals[position].get(), ways[position][0], self.height) for position in ways}

    def _tile(self, each: Pass, column: Reg, place: Reg, totals: dict[int, Variable], mask: Reg | None = None) -> None:
        """One vector of a pass. `place` is where its columns are in scratch."""
        values, worker = dict(self.spread), self.f.integer(0) if self.shares_rows else self.worker
        for position in each.steps:
            (kind, args, number), kept = self.program.steps[position], None
            if position in self.kept:
                slot = (worker * len(self.kept) + self.kept.index(position)) * self.line
                kept = self.scratch.at(slot + self.kept_at + place, "float")
            if kept and position in each.restored:
                values[position] = kept.load(self.floats)
                continue
            if kind == "tensor":
                values[position] = self._read(self.inputs[int(number)], column)
            elif kind == "column":
                values[position] = self._columns_from(column).cast("sitofp", "float")
            else:
                values[position] = PRIMITIVES[kind](*(values[arg] for arg in args))
            if kept:
                kept.store(values[position])
        for position, total in totals.items():
            (combine, start), value = self.reductions[position], values[self.program.steps[position].args[0]]
            total.set(combine(total.get(), mask.select(value, start) if mask else value))
        for index in each.results:
            value = values[self.program.results[index]]
            if index in self.sums:
                sums = self._chunk_sums(index, self.chunk, place)
                if self.down_rows:
                    value = folded(lanes_below(self.rows_left, self.lanes).select(value, 0), operator.add)
                sums.store(self.is_first.select(value, sums.load(value.type) + value))
            elif self.down_rows:
                self._write_each([start.at(column, self.storage.element) for start in self.outputs[index]], value)
            else:
                self._write_along(self.outputs[index][0], column, value)

    def _add_chunks(self) -> None:
        """Write each result that is a sum over the rows."""
        f, width, tiles = self.f, self.width, pieces_in(self.columns, self.width)
        # The ragged tile overlaps its neighbour, which gets the same values there.
        with f.loop(tiles * self.worker // self.workers, tiles * (self.worker + 1) // self.workers) as tile:
            place = tile * width
            for index in self.sums:
                total = f.variable(f.constant(vector(width, "float"), 0))
                with f.loop(0, self.chunks) as chunk:
                    total.set(total.get() + self._chunk_sums(index, chunk, place).load(total.type))
                self._write_along(self._output(index), place.min(self.columns - width), total.get())

    def _shared_pass(self, each: Pass) -> dict[int, Reg]:
        f, length = self.f, round_up(pieces_in(self.columns, self.pieces), self.width)

        def partial(position: int, piece: Reg) -> Reg:
            # By the row's parity, since a quick thread may be on the next row while a slow one still reads these.
            slot = (self.row & 1) * len(self.reductions) + list(self.reductions).index(position)
            return self.scratch.at(slot * self.pieces + piece + self.partials_at, "float")

        with f.loop(self.worker, self.pieces, self.workers) as piece:
            begin, end = ((length * (piece + offset)).min(self.columns) for offset in (0, 1))
            for position, value in self._pass(each, begin, end).items():
                partial(position, piece).store(value)
        if each.reductions:
            self._wait_for_the_others()
        found = {}
        for position in each.reductions:
            combine, start = self.reductions[position]
            total = f.variable(f.constant("float", start))
            with f.loop(0, self.pieces) as piece:
                total.set(combine(total.get(), partial(position, piece).load("float")))
            found[position] = total.get()
        return found

    def _wait_for_the_others(self) -> None:
        self.barriers.set(self.barriers.get() + self.workers)
        self.wait_until(self.barriers.get())

    def _prefetch(self, each: Pass, column: Reg) -> None:
        """Ask for memory before the first pass reads it, and before the last writes it."""
        size, starts = self.storage.dtype.itemsize, []
        read = [i for i in self.program.reads if self.code.inputs[i] is Extent.ELEMENT]
        written = [self.outputs[i][0] for i, extent in enumerate(self.code.results) if extent is Extent.ELEMENT]
        if not self.fetches_row:
            earlier = {position for other in self.passes[: self.passes.index(each)] for position in other.steps}
            new = {self.program.steps[position] for position in each.steps if position not in earlier}
            starts = [self.inputs[i][0] for i in read if Step("tensor", (), i) in new]
            starts = [start.at(PREFETCH_DISTANCE) for start in (*starts, *(written if each.results else ()))]
        elif each is max(self.passes, key=lambda other: len(other.steps)):
            # Only the first pass would wait for memory, so the longest asks for the next row while it computes.
            starts = [self.inputs[position][0].at(self._stride(position)) for position in read]
            starts += [start.at(self.columns * size) for start in written] if each.results else written
        for start in starts:
            for line in range(0, self.lanes * size, CACHE_LINE):
                start.at(column * size + line).prefetch()

    def _read(self, address: list[Reg], column: Reg) -> Reg:
        pointers = [start.at(column, self.storage.element) for start in address]
        values = self._read_each(pointers) if self.down_rows else self.storage.load_tile(pointers[0], self.lanes)
        return values.splat(self.lanes) if values.lanes == 1 else values

    def _read_each(self, pointers: list[Reg], type: torch.dtype | None = None) -> Reg:
        bits = self.f.pack([pointer.load(self.elements[type]) for pointer in pointers])
        return bits.cast("sitofp", "float") if type == torch.int64 else bits if type else self.storage.widen(bits)

    def _write_each(self, pointers: list[Reg], values: Reg, type: torch.dtype | None = None) -> None:
        bits = values if type else self.storage.narrow(values)
        for lane, pointer in enumerate(pointers):
            pointer.store(bits.lane(lane))

    def _write_along(self, start: Reg, column: Reg, values: Reg) -> None:
        bits = self.storage.narrow_tile(values)
        start.at(column, self.storage.element).store(bits)

    def _columns_from(self, column: Reg) -> Reg:
        """Each lane's column, as a 32-bit integer."""
        if self.down_rows:
            return column.cast("trunc", "i32").splat(self.lanes)
        order = sorted(range(self.lanes), key=lambda lane: self.storage.in_pairs(self.lanes) and lane % 2)
        offsets = self.f.pack([self.f.constant("i32", offset) for offset in order])
        return column.cast("trunc", "i32").splat(self.lanes) + offsets

    def _stride(self, position: int) -> Reg:
        """In bytes."""
        return self.parameter(_HEADER + position) * (self.program.input_type(position) or self.storage.dtype).itemsize

    def _output(self, index: int) -> Reg:
        return self.tensor(self.has_scratch + len(self.code.inputs) + index - 1) if index else self.out

    def _chunk_sums(self, index: int, chunk: Reg, place: Reg) -> Reg:
        slot = chunk * len(self.sums) + self.sums.index(index)
        return self.scratch.at(slot * self.line, "float").at(place, "float")
