"""Tuned shapes in order of size, so that finding the one for a new shape doesn't mean looking at them all."""

import bisect
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from foretune.kernels.config import Shape
from foretune.kernels.problem import Kind, Problem

NEAR_RATIO = 4
LARGE_ELEMENTS = 4 * 2**20
"""From here on a kernel is limited by memory, and one config serves every larger size."""

_ROUNDING = 1 + 1e-9


def distance(shape: Shape, other: Shape, ratio: float = math.inf) -> float:
    """The product of the ratios along each axis, which is 1 for equal shapes. It is infinite if one is over `ratio`."""
    product = 1.0
    for axis, a in enumerate(shape):
        b = other[axis]
        gap = a / b if a > b else b / a
        if gap > ratio:
            return math.inf
        product *= gap
    return product


class ShapeIndex:
    """Distinct shapes. Those with no elements are left out, and shapes of different ranks are never compared."""

    def __init__(self, shapes: Iterable[Shape] = ()) -> None:
        self._by_rank: dict[int, list[tuple[int, Shape]]] = defaultdict(list)
        for shape in sorted(shapes, key=math.prod):
            self.add(shape)

    def add(self, shape: Shape) -> None:
        """Add a shape that isn't here yet."""
        if 0 not in shape:
            bisect.insort(self._by_rank[len(shape)], (math.prod(shape), shape))

    def closest(self, shape: Shape, count: int = 1, ratio: float = math.inf) -> list[tuple[float, Shape]]:
        """Up to `count` shapes within `ratio` of `shape`, in all and along each axis, each after its distance.

        A tie goes to the smaller.
        """
        found: list[tuple[float, Shape]] = []
        size, worst = math.prod(shape), sys.float_info.max
        known = self._by_rank[len(shape)] if size else []
        place, first = bisect.bisect(known, (size,)), shape[0] if shape else 1
        # Neither the ratio of two sizes nor that along one axis exceeds the distance, so each rules shapes out.
        least, most, shortest, longest = size / ratio, size * ratio, first / ratio, first * ratio
        for side in (range(place, len(known)), range(place - 1, -1, -1)):
            for index in side:
                other_size, other = known[index]
                if not least <= other_size <= most:
                    break
                if (not other or shortest <= other[0] <= longest) and (gap := distance(shape, other, ratio)) <= worst:
                    bisect.insort(found, (gap, other))
                    if len(found) >= count:
                        del found[count:]
                        worst = found[-1][0]
                        limit = min(worst * _ROUNDING, ratio)
                        least, most, shortest, longest = size / limit, size * limit, first / limit, first * limit
        return found

    def stand_in(self, shape: Shape, elements: Callable[[Shape], int] = math.prod) -> Shape | None:
        """Which of the shapes serves a problem of `shape`, if any does.

        It must be within 4x, in all and along each axis. Failing that, a problem that fits in none takes the largest
        shape, if that has 4M `elements` or more and no axis over 4x too long.
        """
        if near := self.closest(shape, 1, NEAR_RATIO):
            return near[0][1]
        if math.prod(shape) * NEAR_RATIO ** len(shape) < LARGE_ELEMENTS:
            return None
        large = self._between([1] * len(shape), [NEAR_RATIO * length for length in shape], LARGE_ELEMENTS)
        if not large or elements(large[-1]) < LARGE_ELEMENTS:
            return None
        return None if self._between(shape, [math.inf] * len(shape), math.prod(shape)) else large[-1]

    def _between(self, lows: Sequence[float], highs: Sequence[float], least_size: int) -> list[Shape]:
        known = self._by_rank[len(lows)]
        found = [shape for _, shape in known[bisect.bisect(known, (least_size,)) :]]
        for axis, (low, high) in enumerate(zip(lows, highs, strict=True)):
            found = [shape for shape in found if low <= shape[axis] <= high]
        return found


def index_by_op_and_dtype(problems: Iterable[Problem]) -> defaultdict[Kind, ShapeIndex]:
    """The shapes of distinct `problems`. Any other kind has an empty index."""
    indexes: defaultdict[Kind, ShapeIndex] = defaultdict(ShapeIndex)
    for problem in problems:
        indexes[problem.kind].add(problem.shape)
    return indexes
