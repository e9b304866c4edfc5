"""The valid points that the search knows of: all of a small space, a growing part of a large one."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foretune.autotune.sampler.space import OneOf, Point, Space
from foretune.kernels.errors import UsageError, quote

Points = NDArray[np.intp]
"""One point a row."""

# The limits count calls of the validity rule, not seconds, so that one seed gives one result.
_LIST_WHOLE = 30_000
SCAN_LIMIT = 1 << 22
_SAMPLE_SIZE = 4096
_SAMPLE_PATIENCE = 100_000
_BATCH = 2048
_DOUBLE_MOVES = 256


class Pool:
    """Finds valid points, and keeps track of those not yet measured."""

    def __init__(
        self, space: Space, valid: Callable[[dict[str, Any]], object] | None, rng: np.random.Generator
    ) -> None:
        self._space = space
        self._valid = valid
        self._rng = rng
        self._rows: dict[Point, int] = {}
        self._points: Points = np.empty((0, len(space.shape)), np.intp)
        self._taken: list[int] = []
        self._explored: set[Point] = set()
        self._scan = self._random_batches()
        self._whole = isinstance(valid, OneOf) or space.size <= _LIST_WHOLE
        if isinstance(valid, OneOf):
            self._add(point for point in map(space.point, valid.configs) if point is not None)
        elif self._whole:
            self._offer(itertools.product(*map(range, space.shape)))
        else:
            for batch in itertools.islice(self._scan, _SAMPLE_PATIENCE // _BATCH):
                self._offer(batch)
                if len(self._rows) >= _SAMPLE_SIZE:
                    break

    def untried(self) -> Points:
        """The known valid points that have not been taken."""
        return np.delete(self._points, self._taken, axis=0)

    def untried_rows(self, points: Points) -> NDArray[np.intp]:
        """Where in `untried()` these points lie. Those that were taken are left out."""
        rows = np.array([self._rows[tuple(point)] for point in points.tolist()], np.intp)
        rows = rows[~np.isin(rows, self._taken)]
        return rows - np.sort(self._taken).searchsorted(rows)

    def take(self, points: Collection[Point]) -> None:
        """Never offer these points, none of which was taken before."""
        self._add(points)
        self._taken += map(self._rows.__getitem__, points)

    def replenish(self) -> bool:
        """Make sure that there is an untried point, and say whether that worked."""
        if len(self._rows) == len(self._taken) and not self._whole:
            # Valid configs lie close together, so the neighbours of those at hand are the best bet.
            for point in list(self._rows):
                self.explore(point)
            while len(self._rows) == len(self._taken) and (batch := next(self._scan, None)):
                self._offer(batch)
        return len(self._rows) > len(self._taken)

    def explore(self, centre: Point) -> None:
        """Add the points that differ from `centre` in one knob, and some that differ in two."""
        if self._whole or centre in self._explored:
            return
        self._explored.add(centre)
        shape = self._space.shape
        moves = [
            (axis, int(position))
            for axis, size in enumerate(shape)
            for position in self._some_positions(centre[axis], size)
        ]
        singles = [_moved(centre, *move) for move in moves]
        pairs = self._rng.integers(len(moves), size=(_DOUBLE_MOVES, 2)).tolist()
        self._offer(singles + [_moved(singles[first], *moves[second]) for first, second in pairs])

    def complete(self, config: Mapping[str, Any]) -> Point | None:
        """Find a valid point that agrees with `config` on the knobs that it sets."""
        point = self._space.point(config)
        if point is not None and not self._whole:
            self._offer([point])
        if point in self._rows:
            return point
        located = self._space.locate(config)
        if not located or len(located) == len(self._space.shape):
            return None
        axes, positions = list(located), list(located.values())
        if not self._whole:
            guesses = self._random_points(_BATCH // 8)
            guesses[:, axes] = positions
            self._offer(map(tuple, guesses.tolist()))
        matches = self._points[(self._points[:, axes] == positions).all(axis=1)]
        return tuple(self._rng.choice(matches).tolist()) if len(matches) else None

    def _some_positions(self, own: int, size: int) -> Iterable[int]:
        """Every other position of a short knob; the nearest and a few far ones of a long knob."""
        near, far = 8, 24
        if size <= 2 * near + far:
            return [i for i in range(size) if i != own]
        return [*range(max(own - near, 0), min(own + near + 1, size)), *self._rng.integers(size, size=far)]

    def _random_points(self, count: int) -> Points:
        return self._rng.integers(self._space.shape, size=(count, len(self._space.shape)), dtype=np.intp)

    def _random_batches(self) -> Iterator[list[Point]]:
        """Go through the product in random order: all of it, if it is within the limit."""
        size = self._space.size
        order = self._rng.permutation(size) if size <= SCAN_LIMIT else None
        # Not np.unravel_index, which takes only so many axes.
        strides = list(itertools.accumulate(self._space.shape[:-1], int.__mul__, initial=1))
        for first in range(0, min(size, SCAN_LIMIT), _BATCH):
            if order is None:
                batch = self._random_points(_BATCH)
            else:
                batch = order[first : first + _BATCH, None] // strides % self._space.shape
            yield list(zip(*batch.T.tolist(), strict=True))

    def _offer(self, points: Iterable[Point]) -> None:
        self._add([point for point in points if point not in self._rows and self._allows(point)])

    def _add(self, points: Iterable[Point]) -> None:
        new = [point for point in dict.fromkeys(points) if point not in self._rows]
        if new:
            self._rows.update(zip(new, itertools.count(len(self._rows))))
            self._points = np.concatenate([self._points, np.array(new, np.intp)])

    def _allows(self, point: Point) -> bool:
        if self._valid is None:
            return True
        try:
            return bool(self._valid(self._space.config(point)))
        except Exception as error:
            raise UsageError(
                f"valid raised {quote(repr(error))} for {self._space.config(point)}; "
                "it must return True or False for every combination of the knobs' values"
            ) from error


def _moved(point: Point, axis: int, position: int) -> Point:
    return (*point[:axis], position, *point[axis + 1 :])
