"""Work and vectors that are cut into pieces: their sizes, their order, and their ragged ends."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from foretune.kernels.backends.cpu.ir import Reg, split

Count = TypeVar("Count", int, Reg)

_BYTES = {"i16": 2, "float": 4, "double": 8}


def pieces_in(length: Count, piece: Count | int) -> Count:
    """How many pieces cover `length`."""
    return (length + piece - 1) // piece


def round_up(length: Count, piece: Count | int) -> Count:
    return pieces_in(length, piece) * piece


def halves(values: Reg) -> tuple[Reg, Reg]:
    lanes = values.lanes
    if lanes == 2:
        return values.lane(0), values.lane(1)
    return values.shuffle(range(lanes // 2)), values.shuffle(range(lanes // 2, lanes))


def folded(values: Reg, combine: Callable[[Reg, Reg], Reg], lanes: int = 1) -> Reg:
    """Combine a vector's halves until it has at most `lanes`."""
    while values.lanes > lanes:
        values = combine(*halves(values))
    return values


def joined(parts: Sequence[Reg]) -> Reg:
    """One vector of `parts`, which are alike and number a power of two."""
    if len(parts) == 1:
        return parts[0]
    low, high = joined(parts[: len(parts) // 2]), joined(parts[len(parts) // 2 :])
    return low.shuffle(range(2 * low.lanes), high)


def interleaved(values: Reg) -> Reg:
    """A vector of the even elements and then the odd ones, put back in the order that they have in memory."""
    return values.shuffle([lane // 2 + lane % 2 * (values.lanes // 2) for lane in range(values.lanes)])


def transposed(rows: Sequence[Reg]) -> list[Reg]:
    """The columns of a square of vectors. Each round swaps one bit of the row's number with that of the lane's."""
    rows, lanes = list(rows), len(rows)
    for bit in (1 << power for power in range(lanes.bit_length() - 1)):
        picks = [lanes + lane - bit if lane & bit else lane for lane in range(lanes)]
        for row in (row for row in range(lanes) if not row & bit):
            a, b = rows[row], rows[row + bit]
            rows[row], rows[row + bit] = a.shuffle(picks, b), a.shuffle([pick + bit for pick in picks], b)
    return rows


def lanes_below(count: Reg, lanes: int) -> Reg:
    """A mask of the first `count` lanes."""
    f = count.function
    numbers = f.pack([f.constant("i32", lane) for lane in range(lanes)])
    return numbers < count.min(lanes).cast("trunc", "i32").splat(lanes)


def load_first(pointer: Reg, type: str, count: Reg) -> Reg:
    """A vector whose lanes from `count` on are zero, and aren't read."""
    f, lanes = pointer.function, split(type)[0]
    values = f.variable(f.constant(type, 0))
    # Before AVX-512, a masked load of narrow lanes takes them one by one.
    with f.when(count >= lanes):
        values.set(pointer.load(type))
    with f.when(count < lanes):
        values.set(pointer.load_where(lanes_below(count, lanes), type))
    return values.get()


def store_first(pointer: Reg, values: Reg, count: Reg) -> None:
    """Write the first `count` lanes, or all if there are fewer."""
    f, size = pointer.function, _BYTES[split(values.type)[1]]
    with f.when(count >= values.lanes):
        pointer.store(values)
    if values.lanes > 1:
        with f.when(count < values.lanes):
            spare = f.buffer(values.lanes * size)
            spare.store(values)
            f.copy(pointer, spare, count * size)
