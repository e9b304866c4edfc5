"""A product as a sum of outer products, from float32 copies that stay in the caches.

For each stretch of k, a block's rows of x are widened into the second-level cache. Then, a tile's width at a time,
weights are laid out as a panel in the first-level cache, and every tile of rows is multiplied by that panel.
The call's first tensor is scratch, in which each thread has its own copies and its block's float32 totals.

The copies are made of 32-bit words. For the processor's dot products, a word is not a float32 but a pair of bfloat16
values that are neighbours along k.
"""

import functools
import math
from dataclasses import dataclass

import torch

from foretune.kernels.backends.cpu.compiler import Source
from foretune.kernels.backends.cpu.host import lanes_of
from foretune.kernels.backends.cpu.ir import Module, Reg, vector
from foretune.kernels.backends.cpu.matmul.blocks import Block, Blocking, ProductTask, Tile, registers_of
from foretune.kernels.backends.cpu.pieces import (
    Count,
    halves,
    joined,
    pieces_in,
    round_up,
    store_first,
)
from foretune.kernels.backends.cpu.runtime import Task
from foretune.kernels.backends.cpu.storage import Storage, add_pair_products, widen_pairs

MAX_BLOCK_K = 512

# Floats in a cache line. Rows of copies are padded by one, so that they fall in different sets of the cache.
_LINE = 16
# A constant, so that one register addresses all the rows of a tile.
_ROW_STRIDE = MAX_BLOCK_K + _LINE
_UNROLL = 4
_MAX_ROWS = 12


@dataclass(frozen=True)
class Packed:
    """All that decides the code."""

    storage: Storage
    columns: int
    """A multiple of 4."""
    transposed: bool
    paired: bool = False
    """Whether it uses bfloat16 dot products."""

    @property
    def lanes(self) -> int:
        return math.gcd(self.columns, lanes_of(self.storage.arch))

    @property
    def tile(self) -> Tile:
        # Beside the sums, registers hold one row of the panel and one value of x.
        vectors = self.columns // self.lanes
        rows = (registers_of(self.storage.arch) - vectors - 1) // vectors
        return Tile(min(max(rows, 1), _MAX_ROWS), self.columns)


@functools.lru_cache(maxsize=256)
def packed_source(packed: Packed) -> Source:
    module = Module()
    _PackedTask(Task(module), packed).write()
    return Source(str(module))


def scratch_size(packed: Packed, blocking: Blocking, threads: int) -> int:
    """In bytes."""
    return 4 * threads * _floats_per_thread(packed, blocking.block_m, blocking.block_n)


def _floats_per_thread(packed: Packed, block_m: Count, block_n: Count) -> Count:
    return round_up(block_m * (block_n + _LINE + _ROW_STRIDE) + MAX_BLOCK_K * packed.columns, _LINE)


class _PackedTask(ProductTask):
    def __init__(self, task: Task, packed: Packed) -> None:
        super().__init__(task, 1)
        self.storage, self.element = packed.storage, packed.storage.element
        self.lanes, self.tile = packed.lanes, packed.tile
        self.transposed, self.paired = packed.transposed, packed.paired
        self.floats = vector(self.lanes, "float")
        own = task.worker * _floats_per_thread(packed, self.block_m, self.block_n)
        self.panel = task.tensor(0).at(own, "float")
        self.copies = self.panel.at(MAX_BLOCK_K * packed.columns, "float")
        self.totals = self.copies.at(self.block_m * _ROW_STRIDE, "float")
        self.totals_stride = self.block_n + _LINE
        self.line_count = self._lines_in_panel(self.block_k)
        self.lines = self.f.buffer(8 * (self._lines_in_panel(MAX_BLOCK_K) + MAX_BLOCK_K // _UNROLL))

    def write(self) -> None:
        f, width = self.f, self.tile.columns
        self._list_lines()
        with self.blocks() as block:
            with f.loop(0, self.k, self.block_k) as start:
                depth = (self.k - start).intrinsic("smin", self.block_k)
                self._copy_rows(block, start, depth)
                with f.loop(0, block.columns, width) as column:
                    copy_panel = self._pair_up_panel if self.paired else self._copy_panel
                    fill = copy_panel if self.transposed else self._transpose_panel
                    fill(block.left + column, start, depth)
                    is_last = column + width >= block.columns
                    next_left = is_last.select(block.left, block.left + column + width)
                    next_start = is_last.select(start + depth, start)
                    adds, upcoming = start > 0, self._weight_at(next_left, next_start)
                    self._sweep(block.rows, column, self._words(depth), adds, upcoming)
            self._output(block)

    def _words(self, depth: Reg) -> Reg:
        """How many words hold `depth` steps of k."""
        return pieces_in(depth, 2) if self.paired else depth

    def _weight_at(self, column: Reg, index: Reg) -> Reg:
        return self.weight.at(index * self.n + column if self.transposed else column * self.k + index, self.element)

    def _copy_rows(self, block: Block, start: Reg, depth: Reg) -> None:
        f, step = self.f, 2 * self.lanes
        whole = depth & -step
        with f.loop(0, round_up(block.rows, self.tile.rows)) as row:
            source = self.row(self.x, block.top + row, self.m, self.element).at(start, self.element)
            copy = self.copies.at(row * _ROW_STRIDE, "float")
            with f.loop(0, whole, step) as index:
                if self.paired:
                    copy.at(index, self.element).store(source.at(index, self.element).load(self.floats))
                else:
                    copy.at(index, "float").store(self.storage.load(source.at(index, self.element), step))
            with f.loop(self._words(whole), round_up(self._words(depth), _UNROLL)) as index:
                copy.at(index, "float").store(self._padded([source], index, depth))

    def _copy_panel(self, left: Reg, start: Reg, depth: Reg) -> None:
        f, width = self.f, self.tile.columns
        whole = (left + width <= self.n).select(depth, 0)
        with f.loop(0, whole) as index:
            source, target = self._weight_at(left, start + index), self.panel.at(index * width, "float")
            for offset in range(0, width, self.lanes):
                target.at(offset, "float").store(self.storage.load(source.at(offset, self.element), self.lanes))
        with f.loop(whole, round_up(depth, _UNROLL)) as index:
            target = self.panel.at(index * width, "float")
            f.clear(target, 4 * width)
            with f.loop(0, (index < depth).select((self.n - left).intrinsic("smin", width), 0)) as column:
                target.at(column, "float").store(self.storage.load(self._weight_at(left + column, start + index), 1))

    def _pair_up_panel(self, left: Reg, start: Reg, depth: Reg) -> None:
        f, width, bits = self.f, self.tile.columns, vector(self.lanes, self.element)
        whole = (left + width <= self.n).select(depth // 2, 0)
        with f.loop(0, whole) as word:
            even, target = self._weight_at(left, start + word * 2), self.panel.at(word * width, "float")
            rows = even, even.at(self.n, self.element)
            for offset in range(0, width, self.lanes):
                target.at(offset, "float").store(_paired(*(row.at(offset, self.element).load(bits) for row in rows)))
        rest = round_up(self._words(depth), _UNROLL) - whole
        f.clear(self.panel.at(whole * width, "float"), rest * (4 * width))
        with f.loop(whole * 2, depth) as index, f.loop(0, (self.n - left).intrinsic("smin", width)) as column:
            half = self.panel.at(index // 2 * width + column, "float").at(index % 2, self.element)
            half.store(self._weight_at(left + column, start + index).load(self.element))

    def _transpose_panel(self, left: Reg, start: Reg, depth: Reg) -> None:
        f, width, step = self.f, self.tile.columns, 16 // self.storage.dtype.itemsize
        whole = depth & -step
        with f.loop(0, width, self.lanes) as column:
            rows = [
                self.row(self.weight, left + column + lane, self.n, self.element).at(start, self.element)
                for lane in range(self.lanes)
            ]
            strip = self.panel.at(column, "float")
            with f.loop(0, whole, step) as index:
                words = _transposed([row.at(index, self.element).load("<4 x float>") for row in rows])
                target = strip.at((index // 2 if self.paired else index) * width, "float")
                for offset, values in enumerate(values for word in words for values in self._widened(word)):
                    target.at(offset * width, "float").store(values)
            with f.loop(self._words(whole), round_up(self._words(depth), _UNROLL)) as index:
                strip.at(index * width, "float").store(self._padded(rows, index, depth))

    def _padded(self, rows: list[Reg], index: Reg, depth: Reg) -> Reg:
        """Word `index` of each row, with zeros for the elements from `depth` on."""

        def bits_at(element: Reg) -> Reg:
            within = element.intrinsic("smin", depth - 1)
            return self.f.pack([row.at(within, self.element).load(self.element) for row in rows])

        if self.paired:
            return _paired(*((element < depth).select(bits_at(element), 0) for element in (index * 2, index * 2 + 1)))
        bits = bits_at(index)
        return (index < depth).select(self.storage.widen(bits), 0)

    def _widened(self, words: Reg) -> tuple[Reg, ...]:
        """The one or two rows of a panel that a vector of 32-bit words makes."""
        if self.storage.dtype == torch.float32 or self.paired:
            return (words,)
        if self.storage.dtype == torch.bfloat16:
            return widen_pairs(words.cast("bitcast", "i32"))
        count = 2 * self.lanes
        bits = self.f.emit(vector(count, "i16"), f"bitcast {words} to {vector(count, 'i16')}")
        return halves(self.storage.widen(bits.shuffle([*range(0, count, 2), *range(1, count, 2)])))

    def _sweep(self, rows: Reg, column: Reg, depth: Reg, adds: Reg, upcoming: Reg) -> None:
        """Multiply `depth` words of the copied rows by the panel, and meanwhile fetch the `upcoming` weights."""
        f, tall = self.f, self.tile.rows
        position, fetched = f.variable(0), f.variable(0)
        # The last rows go to the lowest tile that holds them.
        heights = sorted({tall, -(-2 * tall // 3), -(-tall // 3)}, reverse=True)
        for height, lower in zip(heights, [*heights[1:], 0], strict=True):
            with f.until(position, rows - lower) as top:
                copies = self.copies.at(top * _ROW_STRIDE, "float")
                offsets = range(0, self.tile.columns, self.lanes)
                sums = {(i, j): f.variable(f.constant(self.floats, 0)) for i in range(height) for j in offsets}
                line = f.variable(self.lines.at(fetched.get(), "i64"))
                fetched.set((fetched.get() + depth // _UNROLL).intrinsic("smin", self.line_count))
                with f.loop(0, depth, _UNROLL) as index:
                    upcoming.at(line.get().load("i64")).prefetch()
                    line.set(line.get().at(1, "i64"))
                    xs, panel = copies.at(index, "float"), self.panel.at(index * self.tile.columns, "float")
                    for step in range(_UNROLL):
                        weights = {j: panel.at(step * offsets.stop + j, "float").load(self.floats) for j in offsets}
                        for i in range(height):
                            x = xs.at(i * _ROW_STRIDE + step, "float").load("float").splat(self.lanes)
                            for j, weight in weights.items():
                                sums[i, j].set(self._add_products(sums[i, j].get(), x, weight))
                self._keep({place: sum.get() for place, sum in sums.items()}, top, column, adds)
                position.set(top + height)

    def _add_products(self, sums: Reg, x: Reg, weights: Reg) -> Reg:
        return add_pair_products(sums, weights, x) if self.paired else x.intrinsic("fmuladd", weights, sums)

    def _lines_in_panel(self, depth: Count) -> Count:
        """How many cache lines to fetch for a panel. A transposed row's first was read for the panel before."""
        size, width = self.storage.dtype.itemsize, self.tile.columns
        return depth * pieces_in(width * size, 64) if self.transposed else (pieces_in(depth * size, 64) + 1) * width

    def _list_lines(self) -> None:
        """List where those lines lie, in bytes from the panel's corner, so that the inner loop needn't work it out."""
        f, size, width = self.f, self.storage.dtype.itemsize, self.tile.columns
        with f.loop(0, self.line_count) as number:
            if self.transposed:
                each = pieces_in(width * size, 64)
                offset = (number // each * self.n + (width - 1)) * size - number % each * 64
            else:
                offset = number % width * self.k * size + number // width * 64
            self.lines.at(number, "i64").store(offset)
        # A tile that starts near the end of the list reads on past it.
        f.clear(self.lines.at(self.line_count, "i64"), self.block_k // _UNROLL * 8)

    def _keep(self, sums: dict[tuple[int, int], Reg], top: Reg, column: Reg, adds: Reg) -> None:
        corner = self.totals.at(top * self.totals_stride + column, "float")
        for adding in (True, False):
            with self.f.when(adds if adding else ~adds):
                for (i, j), values in sums.items():
                    place = corner.at(self.totals_stride * i, "float").at(j, "float")
                    place.store(values + place.load(self.floats) if adding else values)

    def _output(self, block: Block) -> None:
        f, lanes = self.f, self.lanes
        # The panel is free by now, and longer than a block is wide.
        biases = self.panel
        f.clear(biases, self.block_n * 4)
        with f.loop(0, self.has_bias.select(block.columns, 0)) as column:
            biases.at(column, "float").store(self.storage.load(self.bias.at(block.left + column, self.element), 1))
        with f.loop(0, block.rows) as row:
            totals = self.totals.at(row * self.totals_stride, "float")
            out = self.task.out.at((block.top + row) * self.n + block.left, self.element)
            with f.loop(0, block.columns, lanes) as column:
                values = totals.at(column, "float").load(self.floats) + biases.at(column, "float").load(self.floats)
                store_first(out.at(column, self.element), self.storage.narrow(values), block.columns - column)


def _paired(even: Reg, odd: Reg) -> Reg:
    return (even.cast("zext", "i32") | (odd.cast("zext", "i32") << 16)).cast("bitcast", "float")


def _transposed(rows: list[Reg]) -> list[Reg]:
    """The four columns of rows of four words. No shuffle crosses 128 bits, which is dear on most processors."""
    lanes = len(rows)
    a, b, c, d = (joined(rows[first::4]) for first in range(4))

    def mix(left: Reg, right: Reg, picks: tuple[int, ...]) -> Reg:
        return left.shuffle(
            [base + pick % 4 + pick // 4 * lanes for base in range(0, lanes, 4) for pick in picks], right
        )

    pairs = [(mix(a, b, picks), mix(c, d, picks)) for picks in ((0, 4, 1, 5), (2, 6, 3, 7))]
    return [mix(*pair, picks) for pair in pairs for picks in ((0, 1, 4, 5), (2, 3, 6, 7))]
