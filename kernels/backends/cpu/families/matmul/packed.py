"""A product as a sum of outer products, from copies that stay in the caches.

For each stretch of k, a block's rows of x are copied into the second-level cache, unless they can be read in place.
Then, a tile's width at a time, weights are laid out as a panel in the first-level cache, and every tile of rows is
multiplied by that panel.
"""

from typing import NamedTuple

from foretune.kernels.backends.cpu.families.matmul.blocks import Block
from foretune.kernels.backends.cpu.families.matmul.copies import MAX_BLOCK_K, ROW_STRIDE, UNROLL, CopyingTask, is_wide
from foretune.kernels.backends.cpu.ir import Reg, Variable
from foretune.kernels.backends.cpu.pieces import Count, lanes_below, pieces_in, store_first
from foretune.kernels.backends.cpu.storage import Storage, add_pair_products

MAX_BLOCK_N = 1024

Sums = dict[tuple[int, int], Variable]
"""A tile's vectors, by row and first column."""


class _Panel(NamedTuple):
    """Where a panel lies: in a block from `column` on, and along k from `start` on."""

    block: Block
    column: Reg
    start: Reg
    depth: Reg
    adds: Reg
    """Whether there are totals from an earlier stretch."""


class Packed(CopyingTask):
    """Wide tiles are written out from their registers. Any others are written when their block is done."""

    def __init__(self, storage: Storage, width: int, transposed: bool, paired: bool, x_in_place: bool) -> None:
        super().__init__(storage, width, transposed, paired)
        f, self.x_in_place, self.is_wide = self.f, x_in_place, is_wide(storage, width)
        # Lines of the next panel that a pass of the inner loop fetches. Tall tiles make few passes for a panel.
        self.fetches = 2 if self.is_wide else 1
        self.line_count = self._lines_in_panel(self.block_k)
        deepest = MAX_BLOCK_K * (1 + paired)
        self.lines = self.f.buffer(8 * (self._lines_in_panel(deepest) + deepest // UNROLL * self.fetches))
        # A block that is written out at its end can use the panel, which is free by then, and long enough.
        self.biases = self.f.buffer(4 * (MAX_BLOCK_N + self.width)) if self.is_wide else self.panel
        self._list_lines()
        with self.blocks(takes_next=not self.is_wide) as block:
            if self.is_wide:
                self._widen_biases(block)
            with f.loop(0, self.k, self.block_k) as start:
                depth = (self.k - start).min(self.block_k)
                if not self.x_in_place:
                    self.copy_rows(block, start, depth)
                with f.loop(0, block.columns, width) as column:
                    self.fill_panel(block.left + column, start, depth)
                    is_last = column + width >= block.columns
                    next_left = is_last.select(block.left, block.left + column + width)
                    next_start = is_last.select(start + depth, start)
                    panel = _Panel(block, column, start, depth, start > 0)
                    upcoming = self.weight_at(next_left, next_start)
                    if self.is_wide:
                        # No block but the first waits for its weights, so blocks can be narrow.
                        place = f.variable(upcoming)
                        with f.when(is_last & self._ends_k(panel)):
                            place.set(self.weight_at(self.take_next(), f.integer(0)))
                        upcoming = place.get()
                    self._sweep(panel, upcoming)
            if not self.is_wide:
                self._widen_biases(block)
                self._output_block(block)

    def _sweep(self, panel: _Panel, upcoming: Reg) -> None:
        """Multiply the block's rows by the panel, and meanwhile fetch the `upcoming` weights."""
        f, tall, words = self.f, self.height, self.words(panel.depth)
        position, fetched = f.variable(0), f.variable(0)
        # The last rows go to the lowest tile that holds them.
        heights = sorted({tall, -(-2 * tall // 3), -(-tall // 3)}, reverse=True)
        for height, lower in zip(heights, [*heights[1:], 0], strict=True):
            with f.until(position, panel.block.rows - lower) as top:
                starts = self._starts_of_x(panel, top, height)
                offsets = range(0, self.width, self.lanes)
                sums = {(i, j): f.variable(f.constant(self.floats, 0)) for i in range(height) for j in offsets}
                line = f.variable(self.lines.at(fetched.get(), "i64"))
                fetched.set((fetched.get() + words // (UNROLL // self.fetches)).min(self.line_count))
                if self.is_wide:
                    self._fetch_output(panel, top, height)
                with f.loop(0, words, UNROLL) as index:
                    for _ in range(self.fetches):
                        upcoming.at(line.get().load("i64")).prefetch()
                        line.set(line.get().at(1, "i64"))
                    xs = [start.at(index, "float") for start in starts]
                    rows = self.panel.at(index * self.width, "float")
                    for step in range(UNROLL):
                        weights = {j: rows.at(step * offsets.stop + j, "float").load(self.floats) for j in offsets}
                        for i in range(height):
                            row, word = (i, step) if self.x_in_place else (0, i * ROW_STRIDE + step)
                            x = xs[row].at(word, "float").load("float").splat(self.lanes)
                            for j, weight in weights.items():
                                sums[i, j].set(self._add_products(sums[i, j].get(), x, weight))
                if self.is_wide:
                    with f.when(self._ends_k(panel)):
                        self._output_tile(sums, panel, top, height)
                    with f.when(~self._ends_k(panel)):
                        self._keep(sums, panel, top)
                else:
                    self._keep(sums, panel, top)
                position.set(top + height)

    def _starts_of_x(self, panel: _Panel, top: Reg, height: int) -> list[Reg]:
        """Where a tile's rows start: each of them in x, or the first among the copies."""
        if not self.x_in_place:
            return [self.copies.at(top * ROW_STRIDE, "float")]
        rows = [self.row(self.x, panel.block.top + top + i, self.m) for i in range(height)]
        return [row.at(panel.start, self.element) for row in rows]

    def _add_products(self, sums: Reg, x: Reg, weights: Reg) -> Reg:
        return add_pair_products(sums, weights, x) if self.paired else x.intrinsic("fmuladd", weights, sums)

    def _lines_in_panel(self, depth: Count) -> Count:
        """How many cache lines to fetch for a panel. A transposed row's first was read for the panel before."""
        size, width = self.storage.dtype.itemsize, self.width
        return depth * pieces_in(width * size, 64) if self.transposed else (pieces_in(depth * size, 64) + 1) * width

    def _list_lines(self) -> None:
        """List where those lines lie, in bytes from the panel's corner, so that the inner loop needn't work it out."""
        f, size, width = self.f, self.storage.dtype.itemsize, self.width
        with f.loop(0, self.line_count) as number:
            if self.transposed:
                each = pieces_in(width * size, 64)
                offset = (number // each * self.n + (width - 1)) * size - number % each * 64
            else:
                offset = number % width * self.k * size + number // width * 64
            self.lines.at(number, "i64").store(offset)
        # A tile that starts near the end of the list reads on past it.
        f.clear(self.lines.at(self.line_count, "i64"), self.block_k // UNROLL * (8 * self.fetches))

    def _keep(self, sums: Sums, panel: _Panel, top: Reg) -> None:
        vectors = {place: sum.get() for place, sum in sums.items()}
        corner = self.totals.at(top * self.totals_stride + panel.column, "float")
        for adding in (True, False):
            with self.f.when(panel.adds if adding else ~panel.adds):
                for (i, j), values in vectors.items():
                    place = corner.at(self.totals_stride * i, "float").at(j, "float")
                    place.store(values + place.load(self.floats) if adding else values)

    def _widen_biases(self, block: Block) -> None:
        self.f.clear(self.biases, self.block_n * 4)
        with self.f.loop(0, self.has_bias.select(block.columns, 0)) as column:
            place = self.biases.at(column, "float")
            place.store(self.storage.load(self.bias.at(block.left + column, self.element), 1))

    def _output_block(self, block: Block) -> None:
        f, lanes = self.f, self.lanes
        with f.loop(0, block.rows) as row:
            totals = self.totals.at(row * self.totals_stride, "float")
            out = self.out.at((block.top + row) * self.n + block.left, self.element)
            with f.loop(0, block.columns, lanes) as column:
                total = totals.at(column, "float").load(self.floats)
                values = total + self.biases.at(column, "float").load(self.floats)
                store_first(out.at(column, self.element), self.storage.narrow(values), block.columns - column)

    def _ends_k(self, panel: _Panel) -> Reg:
        return panel.start + panel.depth >= self.k

    def _output_at(self, panel: _Panel, row: Reg) -> Reg:
        return self.out.at((panel.block.top + row) * self.n + panel.block.left + panel.column, self.element)

    def _fetch_output(self, panel: _Panel, top: Reg, height: int) -> None:
        with self.f.when(self._ends_k(panel)), self.f.loop(top, top + height) as row:
            for offset in range(0, self.width * self.storage.dtype.itemsize, 64):
                self._output_at(panel, row).at(offset).prefetch()

    def _output_tile(self, sums: Sums, panel: _Panel, top: Reg, height: int) -> None:
        """Write from the registers, so that the stores reach memory while the next tile is worked out."""
        f, offsets = self.f, range(0, self.width, self.lanes)
        with f.when(panel.adds):
            for (i, j), sum in sums.items():
                total = self.totals.at((top + i) * self.totals_stride + panel.column + j, "float")
                sum.set(sum.get() + total.load(self.floats))
        masks = {j: lanes_below(panel.block.columns - panel.column - j, self.lanes) for j in offsets}
        biases = {j: self.biases.at(panel.column + j, "float").load(self.floats) for j in offsets}
        for i in range(height):
            with f.when(top + i < panel.block.rows):
                out = self._output_at(panel, top + i)
                for j in offsets:
                    out.at(j, self.element).store_where(masks[j], self.storage.narrow(sums[i, j].get() + biases[j]))
