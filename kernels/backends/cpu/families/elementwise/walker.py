"""The task behind every elementwise kernel: it shares the output among threads and feeds runs of it to `tiles`."""

import functools
import math

from foretune.kernels.backends.cpu.ir import CACHE_LINE, Reg
from foretune.kernels.backends.cpu.runtime import Task
from foretune.kernels.config import Config
from foretune.kernels.ops.base import MAX_TENSORS
from foretune.kernels.ops.geometry import Operand, Walk

MAX_TILE = 256
"""Elements. Every share of the work is a multiple of it, so only the last is ragged."""

_DEALT_BLOCK = 16384
_STRETCH = 32768
"""Elements that are walked forwards: enough for the prefetchers, and a small part of a core's cache."""
_NARROW_ROW = 512
_HEADER, _PER_OPERAND = 10, 6


def walker_parameters(tiles: int, size: int, config: Config, walk: Walk) -> list[int]:
    """The parameters with which the walker runs the tile loop at address `tiles`, on elements of `size` bytes."""
    elements, rows, columns, is_narrow = walk.elements, walk.rows, walk.columns, _has_narrow_bias(walk)
    if is_narrow:
        # Many short rows are walked as few long ones. Each thread repeats the bias to that length on its stack.
        whole_tiles = math.lcm(columns, config.elements_per_thread)
        unit = whole_tiles if whole_tiles <= 4 * _NARROW_ROW else columns
        columns = unit * min(-(-2 * _NARROW_ROW // unit), -(-elements // unit))
        rows = -(-elements // columns)
    alignment = CACHE_LINE - 1 if config.knobs.get("streaming") else 0
    block = _DEALT_BLOCK if config.strategy == "explicit_parallel" else 0
    streams = _streams(walk.operands, walk.results, size, (walk.columns, columns) if is_narrow else None)
    return [tiles, size, config.elements_per_thread, alignment, block, elements, rows, columns, *streams]


@functools.lru_cache(maxsize=1024)
def _streams(
    inputs: tuple[Operand, ...], results: tuple[Operand, ...], size: int, widened: tuple[int, int] | None
) -> tuple[int, ...]:
    """The parameters that say where each operand lies. `widened` has the length of a short row and of a long one."""
    parameters = [len(results) + len(inputs), len(results)]
    for index, (source, offset, (per_plane, per_row, per_column)) in enumerate(results + inputs):
        if index < len(results):
            # The first output is the task's tensor -1, and any others follow the inputs.
            source = max(inputs).source + source if source else -1
        period = widened[0] if widened and (per_row, per_column) == (0, 1) else 0
        per_row = widened[1] if widened and per_row else per_row
        parameters += (source, offset * size, per_plane * size, per_row * size, per_column * size, period * size)
    return tuple(parameters)


def _has_narrow_bias(walk: Walk) -> bool:
    if walk.planes > 1 or walk.rows == 1 or walk.columns > _NARROW_ROW:
        return False
    dense, bias, constant = (walk.columns, 1), (0, 1), (0, 0)
    return all(operand.strides[1:] in (dense, bias, constant) for operand in (*walk.results, *walk.operands))


class Walker(Task):
    def __init__(self, forwards: bool) -> None:
        """With `forwards`, a share is one unbroken stream for the processor's own prefetcher."""
        super().__init__()
        f, self.tiles = self.f, self.parameter(0, "ptr")
        self.size, self.tile, self.misalignment, block = map(self.parameter, range(1, 5))
        elements, self.rows, self.columns, self.operands, self.results = map(self.parameter, range(5, _HEADER))
        self.starts, self.pointers, self.spare_pointers = (f.buffer(8 * MAX_TENSORS) for _ in range(3))
        self.spare_tiles = f.buffer(self.operands * self.tile * self.size)
        with f.loop(0, self.operands) as index:
            self.starts.at(index, "ptr").store(self._start_of(index))
        # Either one even share each, or small blocks that go to whichever thread is free.
        dealt = (block > 0) & (self.workers > 1)
        even_share = (elements // self.workers + MAX_TILE) & -MAX_TILE
        share = dealt.select(block, even_share)
        position = f.variable(self.worker * share)
        with f.until(position, elements) as begin:
            cover = self._cover if forwards else self._cover_from_the_end
            cover(begin, (begin + share).min(elements))
            position.set(elements)
            with f.when(dealt):
                position.set((self.count() + self.workers) * share)
        with f.when(self.misalignment > 0):
            f.line("fence seq_cst")  # Streaming stores are not ordered by the barrier that follows.

    def _operand(self, index: Reg) -> list[Reg]:
        """Source, then in bytes: offset, the strides of planes, rows and columns, and period."""
        first = index * _PER_OPERAND + _HEADER
        return [self.parameter(first + field) for field in range(_PER_OPERAND)]

    def _start_of(self, index: Reg) -> Reg:
        f = self.f
        source, offset, *_, period = self._operand(index)
        start = f.variable(self.tensor(source).at(offset))
        with f.when(period > 0):
            length = self.columns * self.size
            pattern = f.buffer(length)
            f.copy(pattern, start.get(), period)
            filled = f.variable(period)
            with f.until(filled, length) as done:
                f.copy(pattern.at(done), pattern, done.min(length - done))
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
            self._cover(start, (start + _STRETCH).min(end))

    def _cover(self, begin: Reg, end: Reg) -> None:
        f, line = self.f, begin // self.columns
        plane, row = f.variable(line // self.rows), f.variable(line % self.rows)
        column = f.variable(begin % self.columns)
        position = f.variable(begin)
        with f.until(position, end) as done:
            with f.loop(0, self.operands) as index:
                _, _, per_plane, per_row, per_column, _ = self._operand(index)
                offset = plane.get() * per_plane + row.get() * per_row + column.get() * per_column
                self.pointers.at(index, "ptr").store(self.starts.at(index, "ptr").load("ptr").at(offset))
            room = (self.columns - column.get()).min(end - done)
            count = self._run(room)
            position.set(done + count)
            column.set(column.get() + count)
            for inner, length, outer in ((column, self.columns, row), (row, self.rows, plane)):
                with f.when(inner.get() >= length):
                    inner.set(0)
                    outer.set(outer.get() + 1)

    def _run(self, room: Reg) -> Reg:
        """Compute some of the next `room` elements, at least one, and give how many."""
        f, zero = self.f, self.f.integer(0)
        gap = (zero - self.pointers.load("i64")) & self.misalignment
        whole = (gap <= 0) & (room >= self.tile)
        count = f.variable(room & (zero - self.tile))
        with f.when(whole):
            self._call_tiles(self.pointers, count.get())
        with f.when(~whole):
            # Less than a tile goes through spare ones, so that nothing outside the tensors is touched.
            count.set((gap > 0).select((gap // self.size).intrinsic("smax", 1).min(room), room))
            length, tile_length = count.get() * self.size, self.tile * self.size
            f.clear(self.spare_tiles, self.operands * tile_length)
            with f.loop(0, self.operands) as index:
                spare = self.spare_tiles.at(index * tile_length)
                self.spare_pointers.at(index, "ptr").store(spare)
                with f.when(index >= self.results):
                    source = self.pointers.at(index, "ptr").load("ptr")
                    f.copy(spare, source, (self._operand(index)[4] > 0).select(length, self.size))
            self._call_tiles(self.spare_pointers, self.tile)
            with f.loop(0, self.results) as index:
                f.copy(self.pointers.at(index, "ptr").load("ptr"), self.spare_tiles.at(index * tile_length), length)
        return count.get()

    def _call_tiles(self, pointers: Reg, count: Reg) -> None:
        self.f.call("void", self.tiles, pointers, pointers.at(self.results, "ptr"), self.scalars, count)
