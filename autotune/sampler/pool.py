"""The valid points that the search knows of: all of a small space, a growing part of a large one."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foretune.autotune.sampler.space import Point, Space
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
# A move along a long knob goes to one of the nearest positions, or to one of a few far ones.
_NEAR, _FAR = 8, 24


class Pool:
    """Finds valid `points`, and keeps track of those not yet measured."""

    def __init__(
        self, space: Space, valid: Callable[[dict[str, Any]], object] | None, rng: np.random.Generator
    ) -> None:
        self.points: Points = np.empty((0, len(space.shape)), np.intp)
        self._space, self._valid, self._rng = space, valid, rng
        self._rows: dict[Point, int] = {}
        self._taken: list[int] = []
        self._explored: set[Point] = set()
        self._scan = self._random_batches()
        self._is_whole = space.listed is not None or space.size <= _LIST_WHOLE
        if self._is_whole:
            self._add(filter(self._allows, space.listed or itertools.product(*map(range, space.shape))))
        for _ in range(0 if self._is_whole else _SAMPLE_PATIENCE // _BATCH):
            if len(self._rows) < _SAMPLE_SIZE:
                self._offer(next(self._scan, ()))

    def untried(self) -> NDArray[np.intp]:
        """The rows of `points` that have not been taken."""
        return np.delete(np.arange(len(self.points)), self._taken)

    def take(self, points: Collection[Point]) -> None:
        """Never offer these points, none of which was taken before."""
        self._add(points)
        self._taken += map(self._rows.__getitem__, points)

    def replenish(self) -> bool:
        """Make sure that there is an untried point, and say whether that worked."""
        if len(self._rows) == len(self._taken) and not self._is_whole:
            # Valid configs lie close together, so the neighbours of those at hand are the best bet.
            for point in list(self._rows):
                self.explore(point)
            while len(self._rows) == len(self._taken) and (batch := next(self._scan, None)):
                self._offer(batch)
        return len(self._rows) > len(self._taken)

    def explore(self, centre: Point) -> None:
        """Add the points that differ from `centre` in one knob, and some that differ in two."""
        if self._is_whole or centre in self._explored:
            return
        self._explored.add(centre)
        moves: list[tuple[int, int]] = []
        for axis, (own, size) in enumerate(zip(centre, self._space.shape, strict=True)):
            if size <= 2 * _NEAR + _FAR:
                moves += ((axis, position) for position in range(size) if position != own)
            else:
                near = range(max(own - _NEAR, 0), min(own + _NEAR + 1, size))
                moves += ((axis, int(position)) for position in (*near, *self._rng.integers(size, size=_FAR)))
        singles = [_moved(centre, *move) for move in moves]
        pairs = self._rng.integers(len(moves), size=(_DOUBLE_MOVES, 2)).tolist()
        self._offer(singles + [_moved(singles[first], *moves[second]) for first, second in pairs])

    def complete(self, config: Mapping[str, Any]) -> Point | None:
        """Find a valid point that agrees with `config` on the knobs that it sets."""
        point, names = self._space.point(config), list(self._space.values)
        self._offer([] if point is None else [point])
        if point in self._rows:
            return point
        axes = [axis for axis, name in enumerate(names) if name in config]
        positions = [self._space.position(names[axis], config[names[axis]]) for axis in axes]
        if -1 in positions or len(axes) in (0, len(names)):
            return None
        if not self._is_whole:
            guesses = self._random_points(_BATCH // 8)
            guesses[:, axes] = positions
            self._offer(map(tuple, guesses.tolist()))
        matches = self.points[(self.points[:, axes] == positions).all(axis=1)]
        return tuple(self._rng.choice(matches).tolist()) if len(matches) else None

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
        if not self._is_whole:
            self._add([point for point in points if point not in self._rows and self._allows(point)])

    def _add(self, points: Iterable[Point]) -> None:
        if new := [point for point in dict.fromkeys(points) if point not in self._rows]:
            self._rows.update(zip(new, itertools.count(len(self._rows))))
            self.points = np.concatenate([self.points, np.array(new, np.intp)])

    def _allows(self, point: Point) -> bool:
        try:
            return self._valid is None or bool(self._valid(self._space.config(point)))
        except Exception as error:
            raise UsageError(
                f"valid raised {quote(repr(error))} for {self._space.config(point)}; "
                "it must return True or False for every combination of the knobs' values"
            ) from error


def _moved(point: Point, axis: int, position: int) -> Point:
    return (*point[:axis], position, *point[axis + 1 :])
