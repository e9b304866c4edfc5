"""The two ways in which a vector's lanes lie on a tensor: along one row, or down neighbouring rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch

from foretune.kernels.backends.cpu.ir import Function, Reg, vector
from foretune.kernels.backends.cpu.pieces import halves
from foretune.kernels.backends.cpu.storage import Storage, narrow_pairs, widen_pairs
from foretune.kernels.expression.program import Type

Combine = Callable[[Reg, Reg], Reg]


def folded(values: Reg, combine: Combine) -> Reg:
    """All lanes combined, in a fixed order."""
    while values.lanes > 1:
        values = combine(*halves(values))
    return values


class Tiling(ABC):
    """Loads and stores. An address is a list of pointers: the start of each row that the lanes are on."""

    rows: int
    columns: int
    """What one vector covers."""

    def __init__(self, function: Function, storage: Storage, lanes: int) -> None:
        self.f, self.storage, self.lanes = function, storage, lanes

    def element(self, kind: Type) -> str:
        return {"data": self.storage.element, "float32": "float", "index": "i64"}[kind]

    def read_each(self, pointers: list[Reg], kind: Type = "data") -> Reg:
        """One value from each pointer."""
        bits = self.f.pack([pointer.load(self.element(kind)) for pointer in pointers])
        return self.storage.widen(bits) if kind == "data" else bits.cast("sitofp", "float") if kind == "index" else bits

    def write_each(self, pointers: list[Reg], values: Reg, kind: Type = "data") -> None:
        bits = self.storage.narrow(values) if kind == "data" else values
        for lane, pointer in enumerate(pointers):
            pointer.store(bits.lane(lane))

    @abstractmethod
    def read(self, address: list[Reg], column: Reg) -> Reg:
        """The tile from `column` on."""

    @abstractmethod
    def write(self, address: list[Reg], column: Reg, values: Reg) -> None: ...

    @abstractmethod
    def columns_from(self, column: Reg) -> Reg:
        """Each lane's column, as a 32-bit integer."""


class AlongRow(Tiling):
    def __init__(self, function: Function, storage: Storage, lanes: int) -> None:
        super().__init__(function, storage, lanes)
        self.rows, self.columns = 1, lanes
        # The lanes then hold the even elements and then the odd ones, which spares bfloat16 every shuffle.
        self._in_pairs = storage.dtype == torch.bfloat16 and lanes >= 16

    def read(self, address: list[Reg], column: Reg) -> Reg:
        pointer = address[0].at(column, self.storage.element)
        if not self._in_pairs:
            return self.storage.load(pointer, self.lanes)
        even, odd = widen_pairs(pointer.load(vector(self.lanes // 2, "i32")))
        return even.shuffle(range(self.lanes), odd)

    def write(self, address: list[Reg], column: Reg, values: Reg) -> None:
        bits = narrow_pairs(*halves(values)) if self._in_pairs else self.storage.narrow(values)
        address[0].at(column, self.storage.element).store(bits)

    def columns_from(self, column: Reg) -> Reg:
        order = [*range(0, self.lanes, 2), *range(1, self.lanes, 2)] if self._in_pairs else range(self.lanes)
        offsets = self.f.pack([self.f.constant("i32", offset) for offset in order])
        return column.cast("trunc", "i32").splat(self.lanes) + offsets


class DownRows(Tiling):
    def __init__(self, function: Function, storage: Storage, lanes: int) -> None:
        super().__init__(function, storage, lanes)
        self.rows, self.columns = lanes, 1

    def read(self, address: list[Reg], column: Reg) -> Reg:
        values = self.read_each([pointer.at(column, self.storage.element) for pointer in address])
        return values.splat(self.lanes) if values.lanes == 1 else values

    def write(self, address: list[Reg], column: Reg, values: Reg) -> None:
        self.write_each([pointer.at(column, self.storage.element) for pointer in address], values)

    def columns_from(self, column: Reg) -> Reg:
        return column.cast("trunc", "i32").splat(self.lanes)
