"""Tuned shapes, arranged so that finding the one for a new shape doesn't mean looking at them all."""

import bisect
import math
import operator
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable

from foretune.kernels.config import Shape
from foretune.kernels.problem import Kind, Problem

NEAR_RATIO = 4
LARGE_ELEMENTS = 4 * 2**20
"""From here on a kernel is limited by memory, and one config serves every larger size."""

_LEAF_SHAPES = 2


class _Box:
    """A node of a k-d tree: some shapes of one rank, and the bounds of their axes and of their sizes."""

    __slots__ = ("axis", "count", "halves", "highs", "least", "lows", "most", "shapes")

    def __init__(self, shapes: list[Shape]) -> None:
        axes, sizes = list(zip(*shapes, strict=True)), list(map(math.prod, shapes))
        self.lows: Shape = tuple(map(min, axes))
        self.highs: Shape = tuple(map(max, axes))
        self.least, self.most, self.count = min(sizes), max(sizes), len(shapes)
        self.halves: tuple[_Box, _Box] | None = None
        self.shapes: tuple[Shape, ...] = ()
        # Shapes of one axis need no tree, since they can be bisected.
        if len(shapes) <= _LEAF_SHAPES or len(axes) == 1:
            self.shapes = tuple(sorted(shapes))
        else:
            spreads = list(map(operator.truediv, self.highs, self.lows))
            self.axis = spreads.index(max(spreads))
            ordered, middle = sorted(shapes, key=operator.itemgetter(self.axis)), len(shapes) // 2
            self.halves = _Box(ordered[:middle]), _Box(ordered[middle:])

    def all_shapes(self) -> list[Shape]:
        return [shape for half in self.halves for shape in half.all_shapes()] if self.halves else list(self.shapes)

    def around(self, shape: Shape, count: int = 1) -> tuple[Shape, ...]:
        """The shapes of a leaf that can be among the `count` nearest on either side of `shape`."""
        if len(shape) != 1:
            return self.shapes
        place = bisect.bisect_left(self.shapes, shape)
        return self.shapes[place - count if place > count else 0 : place + count]

    def least_distance(self, shape: Shape, size: int, ratio: float) -> float:
        """No shape in the box is nearer than this. It is infinite if none can be within `ratio`."""
        if self.least > ratio * size or size > ratio * self.most:
            return math.inf
        bound = 1.0
        for axis, length in enumerate(shape):
            low, high = self.lows[axis], self.highs[axis]
            if low > ratio * length or length > ratio * high:
                return math.inf
            bound *= low / length if length < low else length / high if length > high else 1.0
        # The ratio of the sizes is a bound too. It is rounded differently from a distance, hence the margin.
        by_size = (self.least / size if size < self.least else size / self.most) * (1 - 1e-9)
        return bound if bound > by_size else by_size


def distance(shape: Shape, other: Shape, ratio: float = math.inf) -> float:
    """The product of the ratios along each axis, which is 1 for equal shapes.

    It is infinite unless they are within `ratio` of each other, along each axis and in all.
    """
    product, size, other_size = 1.0, 1, 1
    for axis, a in enumerate(shape):
        b = other[axis]
        if a > ratio * b or b > ratio * a:
            return math.inf
        product *= a / b if a > b else b / a
        size *= a
        other_size *= b
    return math.inf if size > ratio * other_size or other_size > ratio * size else product


class ShapeIndex:
    """Distinct shapes. Those with no elements are left out, and shapes of different ranks are never compared."""

    def __init__(self, shapes: Iterable[Shape] = ()) -> None:
        by_rank: dict[int, list[Shape]] = {}
        for shape in shapes:
            if 0 not in shape:
                by_rank.setdefault(len(shape), []).append(shape)
        self._trees = {rank: [_Box(alike)] for rank, alike in by_rank.items()}

    def add(self, shape: Shape) -> None:
        """Add a shape that isn't here yet."""
        if 0 not in shape:
            # Trees merge as a binary counter carries, so they stay few and balanced in any order of adding.
            trees, shapes = self._trees.setdefault(len(shape), []), [shape]
            while trees and trees[-1].count <= len(shapes):
                shapes += trees.pop().all_shapes()
            trees.append(_Box(shapes))

    def closest(self, shape: Shape, count: int = 1, ratio: float = math.inf) -> list[tuple[float, Shape]]:
        """Up to `count` shapes within `ratio` of `shape`, each after its distance. A tie goes to the smaller."""
        found: list[tuple[float, Shape]] = []
        size, worst = math.prod(shape), sys.float_info.max
        pending = [(1.0, tree) for tree in self._trees.get(len(shape), ())] if size else []
        while pending:
            bound, box = pending.pop()
            if bound > worst or (box.halves and box.least_distance(shape, size, ratio) > worst):
                continue
            while box.halves:
                (low, high), axis = box.halves, box.axis
                length = shape[axis]
                if length < high.lows[axis]:
                    pending.append((high.lows[axis] / length, high))
                    box = low
                else:
                    pending.append((length / low.highs[axis], low))
                    box = high
            for other in box.around(shape, count):
                if (gap := distance(shape, other, ratio)) <= worst:
                    bisect.insort(found, (gap, other))
                    if len(found) >= count:
                        del found[count:]
                        worst = found[-1][0]
        return found

    def stand_in(self, shape: Shape, elements: Callable[[Shape], int] = math.prod) -> Shape | None:
        """Which of the shapes serves a problem of `shape`, if any does.

        It must be within 4x, in all and along each axis. Failing that, a larger problem takes the largest shape, if
        that has 4M `elements` or more and no axis over 4x too long.
        """
        if near := self.closest(shape, 1, NEAR_RATIO):
            return near[0][1]
        if 0 in shape or self._has_one_that_holds(shape):
            return None
        largest = self._largest_within(tuple(NEAR_RATIO * length for length in shape))
        return largest if largest is not None and elements(largest) >= LARGE_ELEMENTS else None

    def _has_one_that_holds(self, shape: Shape) -> bool:
        pending, size = list(self._trees.get(len(shape), ())), math.prod(shape)
        while pending:
            box = pending.pop()
            if size <= box.most and _fits(shape, box.highs):
                pending += box.halves or ()
                for other in box.around(shape):
                    if _fits(shape, other):
                        return True
        return False

    def _largest_within(self, limits: Shape) -> Shape | None:
        pending = list(self._trees.get(len(limits), ()))
        best: tuple[int, Shape] = (0, ())
        while pending:
            box = pending.pop()
            if box.most >= best[0] and _fits(box.lows, limits) and math.prod(map(min, box.highs, limits)) >= best[0]:
                pending += box.halves or ()
                for other in box.around(limits):
                    if _fits(other, limits):
                        best = max(best, (math.prod(other), other))
        return best[1] if best[0] else None


def index_by_op_and_dtype(problems: Iterable[Problem]) -> defaultdict[Kind, ShapeIndex]:
    """The shapes of distinct `problems`. Any other op and dtype has an empty index."""
    shapes = defaultdict(list)
    for problem in problems:
        shapes[problem.kind].append(problem.shape)
    return defaultdict(ShapeIndex, {key: ShapeIndex(alike) for key, alike in shapes.items()})


def _fits(shape: Shape, limits: Shape) -> bool:
    return all(map(operator.le, shape, limits))
