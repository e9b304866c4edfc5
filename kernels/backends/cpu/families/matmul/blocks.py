"""Cutting a product's output into blocks, and dealing them to the threads. No cut changes a bit of the result."""

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

from foretune.kernels.backends.cpu.ir import Reg
from foretune.kernels.backends.cpu.pieces import pieces_in, round_up
from foretune.kernels.backends.cpu.runtime import Task
from foretune.kernels.backends.cpu.storage import Storage


class Block(NamedTuple):
    top: Reg
    rows: Reg
    left: Reg
    columns: Reg


class ProductTask(Task):
    """It sums a tile of `height` x `width` outputs in registers. Its inputs are x, the weight, and perhaps a bias."""

    paired = False
    """Whether it uses bfloat16 dot products, where a lane takes two elements at once."""

    def __init__(self, storage: Storage, height: int, width: int, has_scratch: bool = False) -> None:
        super().__init__()
        self.storage, self.element, self.height, self.width = storage, storage.element, height, width
        # Requests for the first-level cache hold up its few buffers: a Zen 4 then reads memory at 2/3 of its speed.
        self.fetch_level = 2 if "avx512" in storage.arch else 1
        self.m, self.k, self.n, has_bias, self.block_m, self.block_k, self.block_n = self.parameters(7)
        self.has_bias, first = has_bias > 0, int(has_scratch)
        self.x, self.weight, self.bias = self.tensor(first), self.tensor(first + 1), self.tensor(has_bias * 2 + first)

    def block_shape(self, m: int, k: int, n: int, limits: list[int], threads: int) -> tuple[int, int, int]:
        """Even blocks of whole tiles, about as large as `limits` (m, k, n) allow, that `threads` can share evenly."""
        down, deep, across = map(pieces_in, (m, k, n), limits)
        if n >= m:
            across = round_up(across, threads // math.gcd(down, threads))
        else:
            down = round_up(down, threads // math.gcd(across, threads))
        depth = round_up(pieces_in(k, deep), 32)  # Whole cache lines of any dtype.
        return round_up(pieces_in(m, down), self.height), depth, round_up(pieces_in(n, across), self.width)

    @contextlib.contextmanager
    def blocks(self, takes_next: bool = True) -> Iterator[Block]:
        """Each block that this thread gets. It takes another when it is free, or else the body calls `take_next`."""
        down = self._down = pieces_in(self.m, self.block_m)
        self._number = self.f.variable(self.worker)
        with self.f.until(self._number, down * pieces_in(self.n, self.block_n)) as number:
            # Down first, so that weights come from memory once.
            top, left = number % down * self.block_m, number // down * self.block_n
            rows = (self.m - top).min(self.block_m)
            yield Block(top, rows, left, (self.n - left).min(self.block_n))
            if takes_next:
                self._number.set(self.count() + self.workers)

    def take_next(self) -> Reg:
        """Take this thread's next block early, and give its first column."""
        self._number.set(number := self.count() + self.workers)
        return number // self._down * self.block_n

    def row(self, matrix: Reg, index: Reg, count: Reg) -> Reg:
        """A row of x or of the weight. A tile that sticks out repeats the last row, and drops what it gets."""
        return matrix.at(index.min(count - 1) * self.k, self.element)

    def deliver(self, row: Reg, column: Reg, sums: Reg) -> None:
        """Add the bias to neighbouring outputs, and store them."""
        result = self.f.variable(sums)
        with self.f.when(self.has_bias):
            result.set(sums + self.storage.load(self.bias.at(column, self.element), sums.lanes))
        self.out.at(row * self.n + column, self.element).store(self.storage.narrow(result.get()))


def registers_of(arch: str) -> int:
    """How many vector registers there are."""
    return 32 if "avx512" in arch or arch.startswith("aarch64") else 16
