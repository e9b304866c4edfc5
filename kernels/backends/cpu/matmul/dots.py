"""A product as dot products, read straight from the tensors: both x and the weight are dense along k.

Each weight is widened again for every tile of rows, so this suits few rows, where memory is the limit. A core
reads faster from several distant places than from one, so a tile's columns are spread evenly over the block: each
walks through its own stretch of the weight.
"""

import functools
import math
from dataclasses import dataclass

import torch

from foretune.kernels.backends.cpu.compiler import Source
from foretune.kernels.backends.cpu.host import lanes_of
from foretune.kernels.backends.cpu.ir import Module, Reg, Variable, vector
from foretune.kernels.backends.cpu.matmul.blocks import ProductTask, Tile, registers_of
from foretune.kernels.backends.cpu.pieces import halves, lanes_below, pieces_in
from foretune.kernels.backends.cpu.runtime import Task
from foretune.kernels.backends.cpu.storage import Storage, add_pair_products, widen_pairs

MAX_ROWS = 4
# Products that one lane adds up before its sum joins the total, so that error grows slowly with k.
_RUN = 128
_MOST_COLUMNS = 6
_PREFETCH_BYTES = 512

Sums = dict[tuple[int, int], Variable]


@dataclass(frozen=True)
class Dots:
    """All that decides the code."""

    storage: Storage
    step: int
    """Elements of k in one pass of the inner loop. k is no less. With 1, the loop is left to LLVM."""
    rows: int
    paired: bool = False
    """Whether it uses bfloat16 dot products, where a lane takes two elements at once."""

    @property
    def per_lane(self) -> int:
        return 2 if self.paired else 1

    @property
    def lanes(self) -> int:
        return math.gcd(self.step // self.per_lane, lanes_of(self.storage.arch))

    @property
    def tile(self) -> Tile:
        if self.step == 1:
            return Tile(1, 1)
        # A row takes a sum for each column, and its values of x. Two are left for a weight and for widening it.
        return Tile(self.rows, min((registers_of(self.storage.arch) - 2) // self.rows - 1, _MOST_COLUMNS))


@functools.lru_cache(maxsize=256)
def dots_source(dots: Dots) -> Source:
    module = Module()
    _DotsTask(Task(module), dots).write()
    return Source(str(module), optimise=dots.step == 1)


class _DotsTask(ProductTask):
    def __init__(self, task: Task, dots: Dots) -> None:
        super().__init__(task, 0)
        self.dots, self.storage, self.element = dots, dots.storage, dots.storage.element

    def write(self) -> None:
        f, tile = self.f, self.dots.tile
        with self.blocks() as block:
            apart, end = pieces_in(block.columns, tile.columns), block.left + block.columns
            with (
                f.loop(block.left, block.left + apart) as left,
                f.loop(block.top, block.top + block.rows, tile.rows) as top,
            ):
                columns = [left + apart * j for j in range(tile.columns)]
                xs = [self.row(self.x, top + i, self.m, self.element) for i in range(tile.rows)]
                weights = [self.row(self.weight, column, end, self.element) for column in columns]
                self._output(top, columns, end, self._totals(xs, weights))

    def _zeros(self) -> Sums:
        zero = self.f.constant(vector(self.dots.lanes, "float"), 0)
        rows, columns = self.dots.tile
        return {(i, j): self.f.variable(zero) for i in range(rows) for j in range(columns)}

    def _totals(self, xs: list[Reg], weights: list[Reg]) -> Sums:
        f, step, totals = self.f, self.dots.step, self._zeros()
        whole, run = self.k // step * step, _RUN * self.dots.lanes // step * step
        if step > 1:
            with f.when(whole < self.k):
                # The last step is moved back to end with the row, and skips what the other steps cover.
                start = self.k - step
                self._step(totals, xs, weights, start, skipped=whole - start)
        with f.loop(0, whole, run) as begin:
            sums = self._zeros()
            with f.loop(begin, (begin + run).intrinsic("smin", whole), step) as start:
                self._step(sums, xs, weights, start)
                if step > 1:
                    for weight in weights:
                        for line in range(0, step * self.storage.dtype.itemsize, 64):
                            weight.at(start, self.element).at(_PREFETCH_BYTES + line).prefetch()
            for place, total in totals.items():
                total.set(total.get() + sums[place].get())
        return totals

    def _step(self, sums: Sums, xs: list[Reg], weights: list[Reg], start: Reg, skipped: Reg | None = None) -> None:
        for part in range(self.dots.step // (self.dots.lanes * self.dots.per_lane)):
            rows = [self._load(x, start, part, skipped) for x in xs]
            for j, weight in enumerate(weights):
                column = self._load(weight, start, part, skipped)
                for i, row in enumerate(rows):
                    sums[i, j].set(self._add_product(sums[i, j].get(), row, column))

    def _add_product(self, so_far: Reg, a: Reg, b: Reg) -> Reg:
        if self.dots.step == 1:
            return so_far.binary("fadd reassoc contract", a.binary("fmul contract", b))
        return add_pair_products(so_far, a, b) if self.dots.paired else a.intrinsic("fmuladd", b, so_far)

    def _load(self, row: Reg, start: Reg, part: int, skipped: Reg | None) -> Reg:
        """One register of a step. A dot product doesn't mind the order of its terms, so evens may precede odds."""
        lanes, first = self.dots.lanes * self.dots.per_lane, row.at(start, self.element)
        if self.dots.paired:
            values = first.at(part * lanes, self.element).load(vector(lanes, self.element))
        elif skipped is None and self.storage.dtype == torch.bfloat16 and self.dots.step % (2 * lanes) == 0:
            return widen_pairs(first.at(part // 2 * lanes, "i32").load(vector(lanes, "i32")))[part % 2]
        else:
            values = self.storage.load(first.at(part * lanes, self.element), lanes)
        # Both factors are cleared, since zero times an infinity is NaN.
        return values if skipped is None else (~lanes_below(skipped - part * lanes, lanes)).select(values, 0)

    def _output(self, top: Reg, columns: list[Reg], end: Reg, totals: Sums) -> None:
        f = self.f
        for (i, j), total in totals.items():
            row, column, values = top + i, columns[j], total.get()
            while values.lanes > 1:
                low, high = halves(values)
                values = low + high
            with f.when((row < self.m) & (column < end)):
                self.deliver(self.storage, row, column, values)
