"""Products that read the weight where it lies.

Each weight is widened again for every tile of rows, so these suit few rows, where memory is the limit. A pass of the
inner loop takes `step` elements of the weight's dense axis, which is no shorter. With 1, the loop is left to LLVM.
"""

import itertools
import math

import torch

from foretune.kernels.backends.cpu.families.matmul.blocks import Block, ProductTask, registers_of
from foretune.kernels.backends.cpu.host import lanes_of
from foretune.kernels.backends.cpu.ir import Reg, Variable, vector
from foretune.kernels.backends.cpu.pieces import folded, interleaved, joined, lanes_below, pieces_in, round_up
from foretune.kernels.backends.cpu.storage import Storage, add_pair_products, widen_pairs

MAX_ROWS = 4
TRANSPOSED_BLOCK_N = 2048
"""Long, since the weight is read in runs of this length, and short enough for its sums to lie on the stack."""

# Products that one lane adds up before its sum joins the total, so that error grows slowly with k.
_DOTS_RUN, _ROWS_RUN = 128, 256
_MOST_COLUMNS = 6
# By the level of the cache that is filled.
_PREFETCH_BYTES = {1: 512, 2: 1024}
# Rows of a transposed weight that are read side by side.
_DEPTH = 8

Sums = dict[tuple[int, int], Variable]


class Dots(ProductTask):
    """Dot products, where both x and the weight are dense along k.

    A core reads faster from several distant places than from one, so a tile's columns are spread evenly over the
    block: each walks through its own stretch of the weight.
    """

    def __init__(self, storage: Storage, step: int, height: int, paired: bool) -> None:
        # A row takes a sum for each column, and its values of x. Two registers are left for widening a weight.
        width = 1 if step == 1 else min((registers_of(storage.arch) - 2) // height - 1, _MOST_COLUMNS)
        super().__init__(storage, height, width)
        f, self.step, self.paired, self.is_left_to_llvm = self.f, step, paired, step == 1
        self.lanes = math.gcd(step // (1 + paired), lanes_of(storage.arch))
        with self.blocks() as block:
            apart, end = pieces_in(block.columns, width), block.left + block.columns
            with (
                f.loop(block.left, block.left + apart) as left,
                f.loop(block.top, block.top + block.rows, height) as top,
            ):
                columns = [left + apart * j for j in range(width)]
                xs = [self.row(self.x, top + i, self.m) for i in range(height)]
                weights = [self.row(self.weight, column, end) for column in columns]
                for (i, j), total in self._totals(xs, weights).items():
                    row, value = top + i, folded(total.get(), Reg.__add__)
                    with f.when((row < self.m) & (columns[j] < end)):
                        self.deliver(row, columns[j], value)

    def _zeros(self) -> Sums:
        zero = self.f.constant(vector(self.lanes, "float"), 0)
        return {(i, j): self.f.variable(zero) for i in range(self.height) for j in range(self.width)}

    def _totals(self, xs: list[Reg], weights: list[Reg]) -> Sums:
        f, step, totals = self.f, self.step, self._zeros()
        whole, run = self.k // step * step, _DOTS_RUN * self.lanes // step * step
        ahead = _PREFETCH_BYTES[self.fetch_level]
        if step > 1:
            with f.when(whole < self.k):
                # The last step is moved back to end with the row, and skips what the other steps cover.
                start = self.k - step
                self._step(totals, xs, weights, start, skipped=whole - start)
        with f.loop(0, whole, run) as begin:
            sums = self._zeros()
            with f.loop(begin, (begin + run).min(whole), step) as start:
                self._step(sums, xs, weights, start)
                if step > 1:
                    for weight in weights:
                        for line in range(0, step * self.storage.dtype.itemsize, 64):
                            weight.at(start, self.element).at(ahead + line).prefetch(self.fetch_level)
            for place, total in totals.items():
                total.set(total.get() + sums[place].get())
        return totals

    def _step(self, sums: Sums, xs: list[Reg], weights: list[Reg], start: Reg, skipped: Reg | None = None) -> None:
        for part in range(self.step // (self.lanes * (1 + self.paired))):
            rows = [self._load(x, start, part, skipped) for x in xs]
            for j, weight in enumerate(weights):
                column = self._load(weight, start, part, skipped)
                for i, row in enumerate(rows):
                    sums[i, j].set(self._add_product(sums[i, j].get(), row, column))

    def _add_product(self, so_far: Reg, a: Reg, b: Reg) -> Reg:
        if self.step == 1:
            return so_far.binary("fadd reassoc contract", a.binary("fmul contract", b))
        return add_pair_products(so_far, a, b) if self.paired else a.intrinsic("fmuladd", b, so_far)

    def _load(self, row: Reg, start: Reg, part: int, skipped: Reg | None) -> Reg:
        """One register of a step. A dot product doesn't mind the order of its terms, so evens may precede odds."""
        lanes, first = self.lanes * (1 + self.paired), row.at(start, self.element)
        if self.paired:
            values = first.at(part * lanes, self.element).load(vector(lanes, self.element))
        elif skipped is None and self.storage.dtype == torch.bfloat16 and self.step % (2 * lanes) == 0:
            return widen_pairs(first.at(part // 2 * lanes, "i32").load(vector(lanes, "i32")))[part % 2]
        else:
            values = self.storage.load(first.at(part * lanes, self.element), lanes)
        # Both factors are cleared, since zero times an infinity is NaN.
        return values if skipped is None else (~lanes_below(skipped - part * lanes, lanes)).select(values, 0)


class ScaledRows(ProductTask):
    """For a weight that is dense along n: each output row is a sum of its rows, scaled by values of x."""

    def __init__(self, storage: Storage, step: int, height: int) -> None:
        super().__init__(storage, height, step)
        self.lanes, self.is_left_to_llvm = math.gcd(step, lanes_of(storage.arch)), step == 1
        self.floats, self.parts = vector(self.lanes, "float"), step // self.lanes
        self.in_pairs = storage.dtype == torch.bfloat16 and self.parts % 2 == 0
        # Both hold one tile after another, each as it lies in registers.
        self.sums, self.totals = (self.f.buffer(4 * height * (TRANSPOSED_BLOCK_N + step)) for _ in range(2))
        f, scales = self.f, self.f.buffer(4 * height * _ROWS_RUN)
        with self.blocks() as block, f.loop(block.top, block.top + block.rows, self.height) as top:
            xs = [self.row(self.x, top + i, self.m) for i in range(self.height)]
            length = round_up(block.columns, self.width) * self.height
            f.clear(self.totals, length * 4)
            with f.loop(0, self.k, _ROWS_RUN) as begin:
                f.clear(self.sums, length * 4)
                position, end = f.variable(begin), (begin + _ROWS_RUN).min(self.k)
                with f.loop(begin, end) as index:
                    for i, x in enumerate(xs):
                        scale = self.storage.load(x.at(index, self.element), 1)
                        scales.at(index - begin + i * _ROWS_RUN, "float").store(scale)
                for depth in (_DEPTH, 1):
                    with f.until(position, end - (depth - 1)) as start:
                        self._add_rows(block, scales.at(start - begin, "float"), start, depth)
                        position.set(start + depth)
                with f.loop(0, length, self.lanes) as index:
                    total, run = self.totals.at(index, "float"), self.sums.at(index, "float")
                    total.store(total.load(self.floats) + run.load(self.floats))
            self._output(block, top)

    def _left(self, block: Block, column: Reg) -> Reg:
        """The last tile is moved back to end with the row. Where it overlaps another, both get the same bits."""
        return (block.left + column).min(self.n - self.width)

    def _place(self, tiles: Reg, column: Reg, i: int, part: int) -> Reg:
        return tiles.at(column * self.height, "float").at(i * self.width + part * self.lanes, "float")

    def _add_rows(self, block: Block, scales: Reg, start: Reg, depth: int) -> None:
        with self.f.loop(0, block.columns, self.width) as column:
            corner = self.weight.at(start * self.n + self._left(block, column), self.element)
            tile = itertools.product(range(self.height), range(self.parts))
            places = {place: self._place(self.sums, column, *place) for place in tile}
            sums = {place: pointer.load(self.floats) for place, pointer in places.items()}
            for row in range(depth):
                first = corner.at(self.n * row, self.element)
                if self.width > 1:
                    ahead = first.at(self.n * depth, self.element)
                    for line in range(0, self.width * self.storage.dtype.itemsize, 64):
                        (ahead.at(line) if line else ahead).prefetch(self.fetch_level)
                weights = self._load(first)
                for i in range(self.height):
                    scale = scales.at(i * _ROWS_RUN + row, "float").load("float").splat(self.lanes)
                    for part, weight in enumerate(weights):
                        sums[i, part] = scale.intrinsic("fmuladd", weight, sums[i, part])
            for place, pointer in places.items():
                pointer.store(sums[place])

    def _load(self, first: Reg) -> list[Reg]:
        starts = range(0, self.width, self.lanes)
        if not self.in_pairs:
            return [self.storage.load(first.at(start, self.element), self.lanes) for start in starts]
        pairs = [first.at(start, self.element).load(vector(self.lanes, "i32")) for start in starts[::2]]
        return [values for pair in pairs for values in widen_pairs(pair)]

    def _output(self, block: Block, top: Reg) -> None:
        f = self.f
        for i in range(self.height):
            with f.when(top + i < self.m), f.loop(0, block.columns, self.width) as column:
                parts = [self._place(self.totals, column, i, part).load(self.floats) for part in range(self.parts)]
                if self.in_pairs:
                    parts = [interleaved(joined(parts[part : part + 2])) for part in range(0, self.parts, 2)]
                for number, values in enumerate(parts):
                    left = self._left(block, column) + number * values.lanes
                    self.deliver(top + i, left, values)
