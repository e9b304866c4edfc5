"""A table that says, for boxes of sizes, in which order to try a few configs."""

import bisect
import math
import operator
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from foretune.kernels.config import Shape
from foretune.kernels.configs.shape_index import NEAR_RATIO
from foretune.kernels.configs.size_range import SizeRange

Times = Sequence[float | None]
"""Each config's time at one size, in any unit. It is infinite if the config can't run there, and None if unknown."""

Order = tuple[int, ...]
"""Configs by their numbers, fastest first."""


class Row(NamedTuple):
    """The order for the shapes in `sizes`, or with `multiple_of` only for those whose axes are multiples of it."""

    sizes: SizeRange
    order: Order
    multiple_of: Shape = ()


class SizeTable:
    """The first row that fits a shape counts. A shape outside `span`, that of the tuned sizes, is read at its edge."""

    def __init__(self, rows: Sequence[Row], span: SizeRange) -> None:
        self._rows, self._span = rows, span
        lows, highs = span
        self._reach = SizeRange(tuple(-(-n // NEAR_RATIO) for n in lows), tuple(n * NEAR_RATIO for n in highs))
        boxes = [self._reach, *(row.sizes for row in rows)]
        # These cut all shapes into cells, each of which lies wholly inside a box or wholly outside it.
        self._edges = [
            sorted({edge for box in boxes for edge in (box.lows[axis], box.highs[axis] + 1)})
            for axis in range(len(lows))
        ]
        self._cells: dict[Shape, tuple[list[Row], bool]] = {}

    def read(self, shape: Shape, knows_alignment: bool = True) -> tuple[Order, bool]:
        """The order for `shape`, which is empty if no row fits, and whether it is far: over 4x outside the span."""
        cell = tuple(map(bisect.bisect, self._edges, shape))
        if cell not in self._cells:
            inside = tuple(map(min, map(max, shape, self._span.lows), self._span.highs))
            self._cells[cell] = [row for row in self._rows if row.sizes.holds(inside)], not self._reach.holds(shape)
        rows, is_far = self._cells[cell]
        for _, order, steps in rows:
            if not steps or (knows_alignment and not any(map(operator.mod, shape, steps))):
                return order, is_far
        return (), is_far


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
