"""A table that says, for boxes of sizes, in which order to try a few configs."""

import bisect
import math
import operator
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from foretune.kernels.config import Shape
from foretune.kernels.configs.shape_index import NEAR_RATIO, ShapeIndex
from foretune.kernels.configs.size_range import SizeRange

Times = Sequence[float | None]
"""Each config's time at one size, in any unit. It is infinite if the config can't run there, and None if unknown."""

Order = tuple[int, ...]
"""Configs by their numbers, fastest first."""

# From each of these on, a size is nearer by ratio to the next power of two.
_ROUNDS_UP_FROM = [math.ceil(2 ** (power + 0.5)) for power in range(63)]


class Row(NamedTuple):
    """The order for the shapes in `sizes`, or with `multiple_of` only for those whose axes are multiples of it."""

    sizes: SizeRange
    order: Order
    multiple_of: Shape = ()


class Reading(NamedTuple):
    """What a table says of a shape. `order` is empty if no row fits."""

    order: Order = ()
    is_far: bool = False
    """Whether, along some axis, it is more than 4x beyond every tuned size."""
    tuned_range: SizeRange | None = None
    like: Shape = ()
    """A tuned size that is about the nearest."""
    is_short: bool = False
    """Whether some axis is under a quarter of every tuned one, so that not even a large size can stand in."""


class SizeTable:
    """The first row that fits a shape counts. A shape outside the span of the `tuned` sizes is read at its edge."""

    def __init__(self, rows: Sequence[Row], tuned: Collection[Shape], ranges: Sequence[SizeRange] = ()) -> None:
        self._rows, self._ranges, self._span, self.index = rows, ranges, SizeRange.around(tuned), ShapeIndex(tuned)
        lows, highs = self._span
        self._reach = SizeRange(tuple(-(-n // NEAR_RATIO) for n in lows), tuple(n * NEAR_RATIO for n in highs))
        boxes = [self._reach, *ranges, *(row.sizes for row in rows)]
        # These cut all shapes into cells. Each lies wholly inside or outside any box, and rounds to one shape.
        self._edges = [
            sorted({*_ROUNDS_UP_FROM, *(edge for box in boxes for edge in (box.lows[axis], box.highs[axis] + 1))})
            for axis in range(len(lows))
        ]
        self._cells: dict[Shape, list[tuple[Shape, Reading]]] = {}

    def read(self, shape: Shape, knows_alignment: bool = True) -> Reading:
        cell = tuple(map(bisect.bisect, self._edges, shape))
        for steps, reading in self._cells.get(cell) or self._cells.setdefault(cell, self._readings(shape)):
            if not steps or (knows_alignment and not any(map(operator.mod, shape, steps))):
                return reading
        raise AssertionError("the last reading has no condition")

    def _readings(self, shape: Shape) -> list[tuple[Shape, Reading]]:
        inside = tuple(map(min, map(max, shape, self._span.lows), self._span.highs))
        rows = [*(row for row in self._rows if row.sizes.holds(inside)), Row(self._span, ())]
        sizes = next((sizes for sizes in self._ranges if sizes.holds(shape)), None)
        rounded = tuple(2 ** bisect.bisect(_ROUNDS_UP_FROM, size) for size in shape)
        like = next((other for _, other in self.index.closest(rounded)), self._span.lows)
        is_far = not (sizes or self._reach.holds(shape))
        is_short = any(map(operator.lt, shape, self._reach.lows))
        return [(row.multiple_of, Reading(row.order, is_far, sizes, like, is_short)) for row in rows]


def slowdowns(times: Times) -> list[float | None]:
    """Each time over the best."""
    best = min((time for time in times if time is not None), default=math.inf)
    return [time if time is None or time == math.inf else time / best for time in times]


def all_round_order(times: Mapping[Shape, Times]) -> Order:
    """The configs by the number of sizes at which they have no time, and then by their geometric mean."""
    rows = list(map(slowdowns, times.values()))

    def merit(column: int) -> tuple[int, float]:
        logs = [math.log(slowdown) for row in rows if (slowdown := row[column] or math.inf) < math.inf]
        # Rounded, so that a tie is one whatever the last bits of this platform's `log` are.
        return -len(logs), round(math.fsum(logs), 6)

    return tuple(sorted(range(len(rows[0])), key=merit))
