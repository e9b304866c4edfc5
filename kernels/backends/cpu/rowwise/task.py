"""The task of a row-wise kernel.

Rows are dealt in chunks, and a sum over the rows is first made for each chunk. So the order of every addition follows
from the config and the shape, and not from how many threads there turn out to be.

The task's tensors are a scratch buffer if it needs one, the inputs, and then all outputs but the first.
"""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from foretune.kernels.backends.approximations import Precision
from foretune.kernels.backends.cpu.compiler import Source
from foretune.kernels.backends.cpu.ir import Module, Reg, Variable, vector
from foretune.kernels.backends.cpu.lowering import PRIMITIVES, decompose
from foretune.kernels.backends.cpu.pieces import lanes_below, pieces_in
from foretune.kernels.backends.cpu.rowwise.passes import Pass, kept_steps, passes_of
from foretune.kernels.backends.cpu.rowwise.tiles import AlongRow, Combine, DownRows, folded
from foretune.kernels.backends.cpu.runtime import Task
from foretune.kernels.backends.cpu.storage import Storage
from foretune.kernels.backends.cpu.tiles import CACHE_LINE, PREFETCH_DISTANCE
from foretune.kernels.expression import Program, Step, rows
from foretune.kernels.expression.value import REDUCTIONS
from foretune.kernels.ops.rowwise import Extent, RowProgram

# A running sum is added to the total after this many tiles, which keeps the error of a long row near a short one's.
_TILES_PER_RUN = 64


@dataclass(frozen=True, eq=False)
class RowKernel:
    """All that decides the code. Sizes and the number of threads don't."""

    code: RowProgram
    precision: Precision
    storage: Storage
    lanes: int
    down_rows: bool
    """Each lane has a row of its own. Otherwise a row must have `lanes` columns or more."""
    shares_rows: bool = False
    """All threads work on one row at a time."""
    prefetches: bool = False
    """Fetch a whole row ahead, and not just a little. That takes room in the cache for two rows."""

    @functools.cached_property
    def program(self) -> Program:
        return decompose(self.code.program, self.precision)

    @functools.cached_property
    def passes(self) -> list[Pass]:
        return passes_of(self.code, self.program, keeps=not self.down_rows)

    @functools.cached_property
    def kept(self) -> list[int]:
        return kept_steps(self.passes)

    @functools.cached_property
    def reductions(self) -> list[int]:
        return [position for each in self.passes for position in each.reductions]

    @functools.cached_property
    def sums_rows(self) -> bool:
        return Extent.COLUMN in self.code.results

    @functools.cached_property
    def has_scratch(self) -> bool:
        return self.sums_rows or bool(self.kept) or self.shares_rows


class RowSchedule(NamedTuple):
    """The task's parameters. The inputs' strides follow them. Places in the scratch buffer count floats."""

    rows: int
    columns: int
    chunks: int
    pieces: int
    """How many parts a shared row has."""
    width: int
    """The floats that one value for each column takes, with room for a whole last tile."""
    kept_at: int
    partials_at: int
    size: int


def schedule_of(kernel: RowKernel, row_count: int, columns: int, threads: int, chunks: int) -> RowSchedule:
    # A cache line more, so that buffers of a round length don't all meet in one set of the cache.
    width = (columns + kernel.lanes + 31) & -16
    kept_at = chunks * width * kernel.code.results.count(Extent.COLUMN)
    partials_at = kept_at + width * len(kernel.kept) * (1 if kernel.shares_rows else threads)
    size = partials_at + 2 * len(kernel.reductions) * threads * kernel.shares_rows + 1
    return RowSchedule(row_count, columns, chunks, threads, width, kept_at, partials_at, size)


@functools.lru_cache(maxsize=1024)
def task_source(kernel: RowKernel) -> Source:
    module = Module()
    _Writer(Task(module), kernel).write()
    return Source(str(module))


def _maximum(a: Reg, b: Reg) -> Reg:
    return ((b > a) | b.compare("ne", b)).select(b, a)


_COMBINE: dict[str, tuple[Combine, float]] = {
    "sum": (operator.add, 0.0),
    "amax": (_maximum, -math.inf),
    # One instruction, which drops a NaN. It serves a shift, since the NaN reaches the results by its own way.
    "shift": (lambda a, b: (b > a).select(b, a), -math.inf),
}


class _Writer:
    def __init__(self, task: Task, kernel: RowKernel) -> None:
        self.task, self.f, self.kernel, self.program = task, task.function, kernel, kernel.program
        self.tiling = (DownRows if kernel.down_rows else AlongRow)(self.f, kernel.storage, kernel.lanes)
        self.at = RowSchedule(*map(task.parameter, range(len(RowSchedule._fields))))  # type: ignore[arg-type]
        self.row_count, self.columns = task.parameter(0), task.parameter(1)
        self.varies, self.kept = rows.varying_steps(self.program, kernel.code.per_row), kernel.kept
        self.scratch, self.floats = task.tensor(0), vector(kernel.lanes, "float")
        self.barriers = self.f.variable(0)
        # The values that are the same along a row: as they are computed, and in every lane.
        self.known: dict[int, Reg] = {}
        self.spread: dict[int, Reg] = {}

    def write(self) -> None:
        f, task, at, shares = self.f, self.task, self.at, self.kernel.shares_rows
        self._work_out({})
        first = f.integer(0) if shares else task.worker * at.chunks // task.workers
        with f.loop(first, at.chunks if shares else (task.worker + 1) * at.chunks // task.workers) as chunk:
            begin, end = (self.row_count * (chunk + offset) // at.chunks for offset in (0, 1))
            with f.loop(begin, end, self.tiling.rows) as row:
                self._row(row, begin, end, chunk)
        if self.kernel.sums_rows:
            self._wait_for_the_others()
            self._add_chunks()

    def _row(self, row: Reg, begin: Reg, end: Reg, chunk: Reg) -> None:
        code, program = self.kernel.code, self.program
        # Lanes past the last row repeat it, and write the same values again.
        numbers = [row, *((row + lane).intrinsic("smin", end - 1) for lane in range(1, self.tiling.rows))]
        self.inputs, self.outputs = [], []
        for position, extent in enumerate(code.inputs):
            start, stride = self.task.tensor(self.kernel.has_scratch + position), self._stride(position)
            self.inputs.append([start] if extent is Extent.COLUMN else [start.at(n * stride) for n in numbers])
        for index, extent in enumerate(code.results):
            element, length = (
                self.tiling.element(program.result_type(index)),
                1 if extent is Extent.ROW else self.columns,
            )
            self.outputs.append([self._output(index).at(n * length, element) for n in numbers])
        self.row, self.chunk, self.is_first, self.rows_left = row, chunk, row.compare("eq", begin), end - row
        self._work_out({i: self.tiling.read_each(self.inputs[i], program.input_type(i)) for i in code.per_row})
        for each in self.kernel.passes:
            self.known |= self._shared_pass(each) if self.kernel.shares_rows else self._pass(each, 0, self.columns)
            self._work_out({})
        for index, extent in enumerate(code.results):
            if extent is Extent.ROW:
                value = self.known[program.results[index]]
                self.tiling.write_each(self.outputs[index], value, program.result_type(index))

    def _work_out(self, tensors: dict[int, Reg]) -> None:
        """Compute the steps that are the same along a row, as far as their operands are known."""
        lanes = self.tiling.rows
        for position, (kind, args, number) in enumerate(self.program.steps):
            if position in self.known or self.varies[position]:
                pass
            elif kind == "constant":
                self.known[position] = self.f.constant(vector(lanes, "float"), number)
                self.spread[position] = self.f.constant(self.floats, number)
            elif kind == "scalar":
                self.known[position] = self.task.scalars.at(int(number), "float").load("float").splat(lanes)
            elif kind == "columns":
                self.known[position] = self.columns.cast("sitofp", "float").splat(lanes)
            elif kind == "tensor" and number in tensors:
                self.known[position] = tensors[int(number)]
            elif args and kind not in REDUCTIONS and all(arg in self.known for arg in args):
                self.known[position] = PRIMITIVES[kind](*(self.known[arg] for arg in args))
            if position in self.known and position not in self.spread:
                self.spread[position] = self.known[position].splat(self.tiling.columns)

    def _pass(self, each: Pass, begin: Reg | int, end: Reg) -> dict[int, Reg]:
        """Go over these columns, and give the pass's reductions of them."""
        f, width = self.f, self.tiling.columns
        ways = {position: self._way(position) for position in each.reductions}
        totals = {position: f.variable(f.constant(self.floats, start)) for position, (_, start) in ways.items()}
        whole = end - ((end - begin) & (width - 1))
        with f.loop(begin, whole, width * _TILES_PER_RUN) as run:
            running = {position: f.variable(f.constant(self.floats, start)) for position, (_, start) in ways.items()}
            with f.loop(run, (run + width * _TILES_PER_RUN).intrinsic("smin", whole), width) as column:
                self._prefetch(each, column)
                self._tile(each, column, column, running)
            for position, (combine, _) in ways.items():
                totals[position].set(combine(totals[position].get(), running[position].get()))
        if width > 1:
            with f.when(whole < end):
                # The last tile steps back to end with the row, and its lanes that were done already don't count.
                is_new = self.tiling.columns_from(end - width) >= whole.cast("trunc", "i32").splat(width)
                self._tile(each, end - width, whole, totals, is_new)
        return {p: folded(totals[p].get(), ways[p][0]) if width > 1 else totals[p].get() for p in ways}

    def _tile(self, each: Pass, column: Reg, place: Reg, totals: dict[int, Variable], mask: Reg | None = None) -> None:
        """One vector of a pass. `place` is where its columns are in the scratch buffer."""
        values, worker = dict(self.spread), self.f.integer(0) if self.kernel.shares_rows else self.task.worker
        for position in each.steps:
            kind, args, number = self.program.steps[position]
            kept = None
            if position in self.kept:
                slot = (worker * len(self.kept) + self.kept.index(position)) * self.at.width
                kept = self.scratch.at(slot + self.at.kept_at + place, "float")
            if kept and position in each.restored:
                values[position] = kept.load(self.floats)
                continue
            if kind == "tensor":
                values[position] = self.tiling.read(self.inputs[int(number)], column)
            elif kind == "column":
                values[position] = self.tiling.columns_from(column).cast("sitofp", "float")
            else:
                values[position] = PRIMITIVES[kind](*(values[arg] for arg in args))
            if kept:
                kept.store(values[position])
        for position, total in totals.items():
            (combine, start), value = self._way(position), values[self.program.steps[position].args[0]]
            total.set(combine(total.get(), mask.select(value, start) if mask else value))
        for index in each.results:
            value = values[self.program.results[index]]
            if self.kernel.code.results[index] is Extent.ELEMENT:
                self.tiling.write(self.outputs[index], column, value)
            else:
                self._add_to_chunk(self._chunk_sums(index, self.chunk).at(place, "float"), value)

    def _add_to_chunk(self, sums: Reg, value: Reg) -> None:
        if self.kernel.down_rows:
            value = folded(lanes_below(self.rows_left, value.lanes).select(value, 0), operator.add)
        sums.store(self.is_first.select(value, sums.load(value.type) + value))

    def _add_chunks(self) -> None:
        """Write each result that is a sum over the rows."""
        f, at, width = self.f, self.at, self.tiling.columns
        tiling = AlongRow(f, self.kernel.storage, width)
        tiles, task = pieces_in(self.columns, width), self.task
        # The ragged tile overlaps its neighbour, which gets the same values there.
        with f.loop(tiles * task.worker // task.workers, tiles * (task.worker + 1) // task.workers) as tile:
            place = tile * width
            for index, extent in enumerate(self.kernel.code.results):
                if extent is Extent.COLUMN:
                    total = f.variable(f.constant(vector(width, "float"), 0))
                    with f.loop(0, at.chunks) as chunk:
                        total.set(total.get() + self._chunk_sums(index, chunk).at(place, "float").load(total.type))
                    tiling.write([self._output(index)], place.intrinsic("smin", self.columns - width), total.get())

    def _shared_pass(self, each: Pass) -> dict[int, Reg]:
        f, at, task = self.f, self.at, self.task
        length = pieces_in(pieces_in(self.columns, at.pieces), self.tiling.columns) * self.tiling.columns
        every = self.kernel.reductions

        def partial(position: int, piece: Reg) -> Reg:
            # By the row's parity, since a quick thread may be on the next row while a slow one still reads these.
            slot = (self.row & 1) * len(every) + every.index(position)
            return self.scratch.at(slot * at.pieces + piece + at.partials_at, "float")

        with f.loop(task.worker, at.pieces, task.workers) as piece:
            begin, end = ((length * (piece + offset)).intrinsic("smin", self.columns) for offset in (0, 1))
            for position, value in self._pass(each, begin, end).items():
                partial(position, piece).store(value)
        if each.reductions:
            self._wait_for_the_others()
        found = {}
        for position in each.reductions:
            combine, start = self._way(position)
            total = f.variable(f.constant("float", start))
            with f.loop(0, at.pieces) as piece:
                total.set(combine(total.get(), partial(position, piece).load("float")))
            found[position] = total.get()
        return found

    def _wait_for_the_others(self) -> None:
        self.barriers.set(self.barriers.get() + self.task.workers)
        self.task.wait_until(self.barriers.get())

    def _prefetch(self, each: Pass, column: Reg) -> None:
        """Ask for memory before the first pass reads it, and before the last writes it."""
        kernel, size = self.kernel, self.kernel.storage.dtype.itemsize
        read = [i for i in self.program.reads if kernel.code.inputs[i] is Extent.ELEMENT]
        written = [self.outputs[i][0] for i, extent in enumerate(kernel.code.results) if extent is Extent.ELEMENT]
        starts: list[Reg] = []
        if kernel.down_rows:
            return
        if not kernel.prefetches:
            starts += [self.inputs[position][0] for position in read if self._is_first_to_read(each, position)]
            starts = [start.at(PREFETCH_DISTANCE) for start in (*starts, *(written if each.results else ()))]
        elif each is max(kernel.passes, key=lambda other: len(other.steps)):
            # Only the first pass would wait for memory, so the longest asks for the next row while it computes.
            starts += [self.inputs[position][0].at(self._stride(position)) for position in read]
            starts += [start.at(self.columns * size) for start in written] if each.results else written
        for start in starts:
            for line in range(0, kernel.lanes * size, CACHE_LINE):
                start.at(column * size + line).prefetch()

    def _is_first_to_read(self, each: Pass, tensor: int) -> bool:
        position = self.program.steps.index(Step("tensor", (), tensor))
        return each is next((other for other in self.kernel.passes if position in other.steps), None)

    def _way(self, position: int) -> tuple[Callable[[Reg, Reg], Reg], float]:
        """How a reduction combines two values, and what it starts from."""
        kind = self.program.steps[position].kind
        users = {step.kind for step in self.program.steps if position in step.args}
        return _COMBINE["shift" if kind == "amax" and users == {"shift"} else kind]

    def _stride(self, position: int) -> Reg:
        """In bytes."""
        size = self.kernel.code.input_dtypes(self.kernel.storage.dtype)[position].itemsize
        return self.task.parameter(len(RowSchedule._fields) + position) * size

    def _output(self, index: int) -> Reg:
        after_inputs = self.kernel.has_scratch + len(self.kernel.code.inputs)
        return self.task.tensor(after_inputs + index - 1) if index else self.task.out

    def _chunk_sums(self, index: int, chunk: Reg) -> Reg:
        results = self.kernel.code.results
        slot = chunk * results.count(Extent.COLUMN) + results[:index].count(Extent.COLUMN)
        return self.scratch.at(slot * self.at.width, "float")
