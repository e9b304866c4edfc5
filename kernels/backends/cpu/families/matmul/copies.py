"""The copies that a packed product multiplies: rows of x, and a panel of weights that is one tile wide.

They are made of 32-bit words. A word is a float32, or for the processor's dot products a pair of bfloat16 values that
are neighbours along k. Each copy ends in zeros, up to a whole pass of the inner loop.
"""

import math

import torch

from foretune.kernels.backends.cpu.families.matmul.blocks import Block, ProductTask, registers_of
from foretune.kernels.backends.cpu.host import lanes_of
from foretune.kernels.backends.cpu.ir import Reg, vector
from foretune.kernels.backends.cpu.pieces import Count, halves, joined, pieces_in, round_up
from foretune.kernels.backends.cpu.storage import Storage, widen_pairs

MAX_BLOCK_K = 512

# Floats in a cache line. Rows of copies are padded by one, so that they fall in different sets of the cache.
_LINE = 16
# A constant, so that one register addresses all the rows of a tile.
ROW_STRIDE = MAX_BLOCK_K + _LINE
UNROLL = 4
_MAX_ROWS = 12
# Of the first-level cache. Rows that lie a whole number of ways apart compete for one set.
_CACHE_WAY_BYTES = 4096
# A tile this wide has 6 rows, and a set holds 8 lines or more.
_COLUMNS_OF_A_LOW_TILE = 64


def is_wide(storage: Storage, width: int) -> bool:
    """Whether a tile's rows are AVX-512 vectors, which can be stored in part."""
    return width % 16 == 0 and "avx512" in storage.arch


def reads_x_in_place(storage: Storage, width: int, k: int, paired: bool) -> bool:
    """Whether the rows of x are as good as their copies."""
    row_bytes = k * storage.dtype.itemsize
    is_words = (paired or storage.dtype == torch.float32) and row_bytes % (4 * UNROLL) == 0
    crowds_a_set = row_bytes % _CACHE_WAY_BYTES == 0 and width < _COLUMNS_OF_A_LOW_TILE
    return is_words and not crowds_a_set and is_wide(storage, width)


class CopyingTask(ProductTask):
    """In scratch each thread has its own copies, and its block's float32 totals. `width` is a multiple of 4."""

    def __init__(self, storage: Storage, width: int, transposed: bool, paired: bool) -> None:
        self.lanes, self.transposed, self.paired = math.gcd(width, lanes_of(storage.arch)), transposed, paired
        self.floats, vectors = vector(self.lanes, "float"), width // self.lanes
        # Beside the sums, registers hold one row of the panel and one value of x.
        height = min(max((registers_of(storage.arch) - vectors - 1) // vectors, 1), _MAX_ROWS)
        super().__init__(storage, height, width, has_scratch=True)
        own = self.worker * self.floats_per_thread(self.block_m, self.block_n)
        self.panel = self.tensor(0).at(own, "float")
        self.copies = self.panel.at(MAX_BLOCK_K * width, "float")
        self.totals = self.copies.at(self.block_m * ROW_STRIDE, "float")
        self.totals_stride = self.block_n + _LINE

    def floats_per_thread(self, block_m: Count, block_n: Count) -> Count:
        return round_up(block_m * (block_n + _LINE + ROW_STRIDE) + MAX_BLOCK_K * self.width, _LINE)

    def words(self, depth: Reg) -> Reg:
        """How many words hold `depth` steps of k."""
        return pieces_in(depth, 2) if self.paired else depth

    def weight_at(self, column: Reg, index: Reg) -> Reg:
        return self.weight.at(index * self.n + column if self.transposed else column * self.k + index, self.element)

    def copy_rows(self, block: Block, start: Reg, depth: Reg) -> None:
        f, step = self.f, 2 * self.lanes
        whole = depth & -step
        with f.loop(0, round_up(block.rows, self.height)) as row:
            source = self.row(self.x, block.top + row, self.m).at(start, self.element)
            copy = self.copies.at(row * ROW_STRIDE, "float")
            with f.loop(0, whole, step) as index:
                if self.paired:
                    copy.at(index, self.element).store(source.at(index, self.element).load(self.floats))
                else:
                    copy.at(index, "float").store(self.storage.load(source.at(index, self.element), step))
            with f.loop(self.words(whole), round_up(self.words(depth), UNROLL)) as index:
                copy.at(index, "float").store(self._padded([source], index, depth))

    def fill_panel(self, left: Reg, start: Reg, depth: Reg) -> None:
        copy = self._pair_up_panel if self.paired else self._copy_panel
        (copy if self.transposed else self._transpose_panel)(left, start, depth)

    def _copy_panel(self, left: Reg, start: Reg, depth: Reg) -> None:
        f, width = self.f, self.width
        whole = (left + width <= self.n).select(depth, 0)
        with f.loop(0, whole) as index:
            source, target = self.weight_at(left, start + index), self.panel.at(index * width, "float")
            for offset in range(0, width, self.lanes):
                target.at(offset, "float").store(self.storage.load(source.at(offset, self.element), self.lanes))
        with f.loop(whole, round_up(depth, UNROLL)) as index:
            target = self.panel.at(index * width, "float")
            f.clear(target, 4 * width)
            with f.loop(0, (index < depth).select((self.n - left).min(width), 0)) as column:
                target.at(column, "float").store(self.storage.load(self.weight_at(left + column, start + index), 1))

    def _pair_up_panel(self, left: Reg, start: Reg, depth: Reg) -> None:
        f, width, bits = self.f, self.width, vector(self.lanes, self.element)
        whole = (left + width <= self.n).select(depth // 2, 0)
        with f.loop(0, whole) as word:
            even, target = self.weight_at(left, start + word * 2), self.panel.at(word * width, "float")
            rows = even, even.at(self.n, self.element)
            for offset in range(0, width, self.lanes):
                target.at(offset, "float").store(_paired(*(row.at(offset, self.element).load(bits) for row in rows)))
        rest = round_up(self.words(depth), UNROLL) - whole
        f.clear(self.panel.at(whole * width, "float"), rest * (4 * width))
        with f.loop(whole * 2, depth) as index, f.loop(0, (self.n - left).min(width)) as column:
            half = self.panel.at(index // 2 * width + column, "float").at(index % 2, self.element)
            half.store(self.weight_at(left + column, start + index).load(self.element))

    def _transpose_panel(self, left: Reg, start: Reg, depth: Reg) -> None:
        f, width, step = self.f, self.width, 16 // self.storage.dtype.itemsize
        whole = depth & -step
        with f.loop(0, width, self.lanes) as column:
            rows = [self.row(self.weight, left + column + i, self.n).at(start, self.element) for i in range(self.lanes)]
            strip = self.panel.at(column, "float")
            with f.loop(0, whole, step) as index:
                words = _transposed([row.at(index, self.element).load("<4 x float>") for row in rows])
                target = strip.at((index // 2 if self.paired else index) * width, "float")
                for offset, values in enumerate(values for word in words for values in self._widened(word)):
                    target.at(offset * width, "float").store(values)
            with f.loop(self.words(whole), round_up(self.words(depth), UNROLL)) as index:
                strip.at(index * width, "float").store(self._padded(rows, index, depth))

    def _padded(self, rows: list[Reg], index: Reg, depth: Reg) -> Reg:
        """Word `index` of each row, with zeros for the elements from `depth` on."""

        def bits_at(element: Reg) -> Reg:
            within = element.min(depth - 1)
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
        bits = words.cast("bitcast", "i16", count)
        return halves(self.storage.widen(bits.shuffle([*range(0, count, 2), *range(1, count, 2)])))


def _paired(even: Reg, odd: Reg) -> Reg:
    return (even.cast("zext", "i32") | (odd.cast("zext", "i32") << 16)).cast("bitcast", "float")


def _transposed(rows: list[Reg]) -> list[Reg]:
    """The four columns of rows of four words. No shuffle crosses 128 bits, which is dear on most processors."""
    lanes = len(rows)
    a, b, c, d = (joined(rows[first::4]) for first in range(4))

    def mix(left: Reg, right: Reg, picks: tuple[int, ...]) -> Reg:
        order = [base + pick % 4 + pick // 4 * lanes for base in range(0, lanes, 4) for pick in picks]
        return left.shuffle(order, right)

    pairs = [(mix(a, b, picks), mix(c, d, picks)) for picks in ((0, 4, 1, 5), (2, 6, 3, 7))]
    return [mix(*pair, picks) for pair in pairs for picks in ((0, 1, 4, 5), (2, 3, 6, 7))]
