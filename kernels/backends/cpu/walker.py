"""The task behind every elementwise kernel: it shares the output among threads and feeds runs of it to `tiles`."""

import functools
import math
from dataclasses import replace

from foretune.kernels.backends.cpu.compiler import Source
from foretune.kernels.backends.cpu.ir import Module, Reg
from foretune.kernels.backends.cpu.runtime import Task
from foretune.kernels.backends.cpu.tiles import CACHE_LINE, Tiles
from foretune.kernels.ops.define import MAX_ARGUMENTS
from foretune.kernels.ops.geometry import Walk

MAX_TILE = 256
"""Elements. Every share of the work is a multiple of it, so only the last is ragged."""

_DEALT_BLOCK = 16384
_STRETCH = 32768
"""Elements that are walked forwards: enough for the prefetchers, and a small part of a core's cache."""
_NARROW_ROW = 512
_TO_NEAREST = 1
_HEADER, _PER_OPERAND = 9, 6


def walker_parameters(tiles: Tiles, address: int, walk: Walk) -> list[int]:
    """The parameters with which the walker runs the tile loop at `address` over `walk`."""
    elements, periods = walk.elements, [0] * len(walk.operands)
    if _has_narrow_bias(walk):
        # Many short rows are walked as few long ones. Each thread repeats the bias to that length on its stack.
        whole_tiles = math.lcm(walk.columns, tiles.lanes)
        unit = whole_tiles if whole_tiles <= 4 * _NARROW_ROW else walk.columns
        columns = unit * min(-(-2 * _NARROW_ROW // unit), -(-elements // unit))
        periods = [walk.columns if operand.strides[1:] == (0, 1) else 0 for operand in walk.operands]
        operands = [o._replace(strides=(0, columns if o.strides[1] else 0, o.strides[2])) for o in walk.operands]
        walk = replace(walk, rows=-(-elements // columns), columns=columns, operands=tuple(operands))
    size = tiles.storage.dtype.itemsize
    block = _DEALT_BLOCK if tiles.strategy == "explicit_parallel" else 0
    misalignment = CACHE_LINE - 1 if tiles.streaming else 0
    parameters = [
        address,
        size,
        tiles.lanes,
        misalignment,
        block,
        elements,
        walk.rows,
        walk.columns,
        len(periods),
    ]
    for operand, period in zip(walk.operands, periods, strict=True):
        parameters += [
            operand.source,
            *(count * size for count in (operand.offset, *operand.strides, period)),
        ]
    return parameters


def _has_narrow_bias(walk: Walk) -> bool:
    dense, bias, constant = (walk.columns, 1), (0, 1), (0, 0)
    fits = all(operand.strides[1:] in (dense, bias, constant) for operand in walk.operands)
    return fits and walk.planes == 1 and walk.rows > 1 and walk.columns <= _NARROW_ROW


@functools.cache
def walker_source() -> Source:
    module = Module()
    _Walker(Task(module)).write()
    return Source(str(module))


class _Walker:
    def __init__(self, task: Task) -> None:
        self.task, self.f = task, task.function
        self.tiles = task.parameter(0, "ptr")
        (
            self.size,
            self.tile,
            self.misalignment,
            self.block,
            self.elements,
            self.rows,
            self.columns,
            self.inputs,
        ) = (task.parameter(index) for index in range(1, _HEADER))
        self.starts = self.f.buffer(8 * MAX_ARGUMENTS)
        self.pointers = self.f.buffer(8 * MAX_ARGUMENTS)
        self.spare_tiles = self.f.buffer((self.inputs + 1) * self.tile * self.size)

    def write(self) -> None:
        f, task = self.f, self.task
        # The exponentials find a whole number by adding, which takes rounding to nearest.
        rounding = f.call("i32", "llvm.get.rounding")
        with f.when(rounding.compare("ne", _TO_NEAREST)):
            f.call("void", "llvm.set.rounding", f.constant("i32", _TO_NEAREST))
        with f.loop(0, self.inputs) as index:
            self.starts.at(index, "ptr").store(self._start_of(index))
        # Either one even share each, or small blocks that go to whichever thread is free.
        dealt = (self.block > 0) & (task.workers > 1)
        even_share = (self.elements // task.workers + MAX_TILE) & -MAX_TILE
        share = dealt.select(self.block, even_share)
        position = f.variable(task.worker * share)
        with f.until(position, self.elements) as begin:
            self._cover_from_the_end(begin, (begin + share).intrinsic("smin", self.elements))
            position.set(self.elements)
            with f.when(dealt):
                position.set((task.count() + task.workers) * share)
        with f.when(self.misalignment > 0):
            f.line("fence seq_cst")  # Streaming stores are not ordered by the barrier that follows.
        with f.when(rounding.compare("ne", _TO_NEAREST)):
            f.call("void", "llvm.set.rounding", rounding)

    def _operand(self, index: Reg) -> list[Reg]:
        """Source, then in bytes: offset, the strides of planes, rows and columns, and period."""
        first = index * _PER_OPERAND + _HEADER
        return [self.task.parameter(first + field) for field in range(_PER_OPERAND)]

    def _start_of(self, index: Reg) -> Reg:
        f = self.f
        source, offset, *_, period = self._operand(index)
        start = f.variable(self.task.tensor(source).at(offset))
        with f.when(period > 0):
            length = self.columns * self.size
            pattern = f.buffer(length)
            f.copy(pattern, start.get(), period)
            filled = f.variable(period)
            with f.until(filled, length) as done:
                f.copy(pattern.at(done), pattern, done.intrinsic("smin", length - done))
                filled.set(done + done)
            start.set(pattern)
        return start.get()

    def _cover_from_the_end(self, begin: Reg, end: Reg) -> None:
        """Take a share's stretches last to first.

        Torch gives its threads the same shares, and they go forwards. So the op before left the end of the input in
        this core's cache, and the op after will want the start of the output first.
        """
        stretches = (end - begin + (_STRETCH - 1)) // _STRETCH
        with self.f.loop(0, stretches) as done:
            start = begin + (stretches - 1 - done) * _STRETCH
            self._cover(start, (start + _STRETCH).intrinsic("smin", end))

    def _cover(self, begin: Reg, end: Reg) -> None:
        f, line = self.f, begin // self.columns
        plane, row, column = (
            f.variable(line // self.rows),
            f.variable(line % self.rows),
            f.variable(begin % self.columns),
        )
        position = f.variable(begin)
        with f.until(position, end) as done:
            with f.loop(0, self.inputs) as index:
                _, _, per_plane, per_row, per_column, _ = self._operand(index)
                offset = plane.get() * per_plane + row.get() * per_row + column.get() * per_column
                self.pointers.at(index, "ptr").store(self.starts.at(index, "ptr").load("ptr").at(offset))
            room = (self.columns - column.get()).intrinsic("smin", end - done)
            count = self._run(self.task.out.at(done * self.size), room)
            position.set(done + count)
            column.set(column.get() + count)
            for inner, length, outer in ((column, self.columns, row), (row, self.rows, plane)):
                with f.when(inner.get() >= length):
                    inner.set(0)
                    outer.set(outer.get() + 1)

    def _run(self, out: Reg, room: Reg) -> Reg:
        """Compute some of the next `room` elements, at least one, and give how many."""
        f, zero = self.f, self.f.integer(0)
        gap = (zero - out.cast("ptrtoint", "i64")) & self.misalignment
        whole = (gap <= 0) & (room >= self.tile)
        count = f.variable(room & (zero - self.tile))
        with f.when(whole):
            f.call("void", self.tiles, out, self.pointers, self.task.scalars, count.get())
        with f.when(~whole):
            # Less than a tile goes through spare ones, so that nothing outside the tensors is touched.
            count.set((gap > 0).select((gap // self.size).intrinsic("smax", 1).intrinsic("smin", room), room))
            length, tile_length = count.get() * self.size, self.tile * self.size
            f.clear(self.spare_tiles.at(tile_length), self.inputs * tile_length)
            with f.loop(0, self.inputs) as index:
                slot, spare = self.pointers.at(index, "ptr"), self.spare_tiles.at((index + 1) * tile_length)
                f.copy(spare, slot.load("ptr"), (self._operand(index)[4] > 0).select(length, self.size))
                slot.store(spare)
            f.call("void", self.tiles, self.spare_tiles, self.pointers, self.task.scalars, self.tile)
            f.copy(out, self.spare_tiles, length)
        return count.get()
