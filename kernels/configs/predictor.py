"""Which of a few configs is fastest at a new size, given their times at the tuned sizes.

A Gaussian process interpolates the share of the best speed that each config loses. It is plain Python on one thread,
so that serving needs no library and every process chooses alike.
"""

import bisect
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, repeat
from operator import mul, sub
from typing import NamedTuple

from foretune.kernels.config import Shape

Times = Sequence[float | None]
"""Each config's time at one size, in any unit. It is infinite if the config can't run there, and None if unknown."""

FAR_RATIO = 4
MOST_SIZES = 64
"""One process takes this many sizes. More are split among several, so a choice costs no more."""
NOISE = 0.02

_ALIGNMENT = 16
# In doublings of a feature of weight 1: how far the features reach together, and each by itself.
_JOINT_REACH, _OWN_REACH = 9.0, 5.0
_LEAST_GUESS = 0.25
# Losses closer than this are a tie, whatever the last bits of this platform's `exp` and `sum` are.
_DIGITS = 6


class Weights(NamedTuple):
    """How much each of a shape's `features` matters, and the variance of a time's noise as a share of the signal's."""

    features: tuple[float, ...]
    noise: float = NOISE


def features(shape: Shape, lows: Shape | None = None, highs: Shape | None = None) -> list[float]:
    """The sizes' logarithms, those of their products, and their alignments. Sizes are held within the bounds."""
    logs = [math.log2(size or 0.5) for size in map(min, map(max, shape, lows or shape), highs or shape)]
    total, rank = math.fsum(logs), len(logs)
    # With three axes or more, a tensor usually spans all but one.
    products = [(total - log) / (rank - 1) for log in logs] if rank > 2 else [total / 2] * (rank == 2)
    return [*logs, *products, *(math.log2(math.gcd(size, _ALIGNMENT)) / 2 for size in shape)]


def all_round_order(table: Mapping[Shape, Times]) -> list[int]:
    """The configs by the number of sizes at which they have no time, and then by their geometric mean."""
    rows = list(map(slowdowns, table.values()))

    def merit(column: int) -> tuple[int, float]:
        logs = [math.log(slowdown) for row in rows if (slowdown := row[column] or math.inf) < math.inf]
        return -len(logs), round(math.fsum(logs), _DIGITS)

    return sorted(range(len(rows[0])), key=merit)


def slowdowns(times: Times) -> list[float | None]:
    """Each time over the best."""
    best = min((time for time in times if time is not None), default=math.inf)
    return [time if time is None or time == math.inf else time / best for time in times]


def losses(table: Mapping[Shape, Times]) -> dict[Shape, list[float]]:
    """The share of the best speed that each config loses. An unknown loss is taken to be the config's worst."""
    known = {shape: [s if s is None else 1 - 1 / s for s in slowdowns(times)] for shape, times in table.items()}
    worst = [max((x for x in column if x is not None), default=1.0) for column in zip(*known.values(), strict=True)]
    return {
        shape: [max(most, _LEAST_GUESS) if loss is None else loss for loss, most in zip(row, worst, strict=True)]
        for shape, row in known.items()
    }


class Predictor:
    """Ranks the columns of `table`, whose shapes have one rank. Nothing is solved until a new size is asked for."""

    def __init__(self, table: Mapping[Shape, Times], weights: Weights) -> None:
        self._losses = losses(dict(sorted(table.items())))
        self.all_round = all_round_order(table)
        self._whole = _Region(self._losses, weights)

    def is_far(self, shape: Shape) -> bool:
        """Whether, along some axis, `shape` is more than 4x beyond every tuned size."""
        bounds = zip(shape, self._whole.lows, self._whole.highs, strict=True)
        return any(size * FAR_RATIO < low or size > high * FAR_RATIO for size, low, high in bounds)

    def order(self, shape: Shape, knows_alignment: bool = True) -> list[int]:
        """The columns, fastest first. A tie goes to the better all-round.

        Without the alignment, the order changes only a few times along an axis.
        """
        expected = self._losses.get(shape) or self._whole.around(shape).process.predict(shape, knows_alignment)
        return sorted(self.all_round, key=list(map(round, map(mul, expected, repeat(10.0**_DIGITS)))).__getitem__)


class _Region:
    """A node of a k-d tree. Its halves share the size between them, so that neither has to extrapolate to it."""

    def __init__(self, rows: Mapping[Shape, list[float]], weights: Weights) -> None:
        self._rows, self._weights = rows, weights
        self.lows, self.highs = _bounds(rows)

    def around(self, shape: Shape) -> "_Region":
        if len(self._rows) <= MOST_SIZES:
            return self
        axis, middle, low, high = self._halves
        return (low if (shape[axis], shape) < (middle[axis], middle) else high).around(shape)

    @functools.cached_property
    def _halves(self) -> tuple[int, Shape, "_Region", "_Region"]:
        axis = max(range(len(self.lows)), key=lambda axis: (self.highs[axis] + 1) / (self.lows[axis] + 1))
        shapes, half = sorted(self._rows, key=lambda shape: (shape[axis], shape)), len(self._rows) // 2
        low, high = ({shape: self._rows[shape] for shape in part} for part in (shapes[: half + 1], shapes[half:]))
        return axis, shapes[half], _Region(low, self._weights), _Region(high, self._weights)

    @functools.cached_property
    def process(self) -> "GaussianProcess":
        return GaussianProcess(self._rows, self._weights)


class GaussianProcess:
    """One covariance for every column: half a Matern kernel over all features, half a sum of one kernel for each.

    A feature's own kernel is exp(-|x - y|), which is the lesser of exp(x) and exp(y) over the greater.
    """

    def __init__(self, rows: Mapping[Shape, Sequence[float]], weights: Weights) -> None:
        self._shapes, (self._lows, self._highs) = list(rows), _bounds(rows)
        self._weights = [(index, weight) for index, weight in enumerate(weights.features) if weight]
        total = math.fsum(weight**2 for _, weight in self._weights)
        self._shares = [weight**2 / total / 2 for _, weight in self._weights]
        self._points, exponentials = zip(*map(self._place, rows), strict=True)
        self._exponentials = list(zip(*exponentials, strict=True))
        # What all configs lose at a size says nothing of which is ahead.
        levels = [math.fsum(row) / len(row) for row in rows.values()]
        columns = [list(map(sub, column, levels)) for column in zip(*rows.values(), strict=True)]
        self._means = [math.fsum(column) / len(column) for column in columns]
        self._factor: list[list[float]] = []
        own = [_own_kernels(*feature) for feature in zip(self._shares, self._exponentials, strict=True)]
        for count, (point, *parts) in enumerate(zip(self._points, *own, strict=True)):
            row = _solve(self._factor, map(sum, zip(_matern(point, self._points[:count]), *parts, strict=True)))
            self._factor.append([*row, math.sqrt(1 + weights.noise - _dot(row, row))])
        self._whitened = [
            _solve(self._factor, [loss - mean for loss in column])
            for column, mean in zip(columns, self._means, strict=True)
        ]

    def surprise(self) -> float:
        """The negative log likelihood of one column, up to a constant, with the signal's variance at its best."""
        squares = math.fsum(_dot(column, column) for column in self._whitened)
        volume = math.fsum(math.log(row[-1]) for row in self._factor)
        return len(self._points) / 2 * math.log(squares + 1e-12) + volume

    def predict(self, shape: Shape, knows_alignment: bool = True) -> list[float]:
        point, exponentials = self._place(shape, knows_alignment)
        factors, terms = [1.0], [tuple(self._means)]
        for a, (values, below, above) in zip(exponentials, self._running_sums, strict=True):
            place = bisect.bisect(values, a)
            factors += 1 / a, a
            terms += below[place], above[place]
        covariances = tuple(_matern(point, self._points))
        # Each column's product with the covariances, by the law of cosines: `math.dist` loops in C, and `_dot` can't.
        square = math.hypot(*covariances) ** 2
        gaps = map(math.dist, repeat(covariances), self._coefficients)
        columns = zip(zip(*terms, strict=True), self._squares, gaps, strict=True)
        return [sum(map(mul, factors, own)) + (square + other - gap * gap) / 2 for own, other, gap in columns]

    @functools.cached_property
    def _coefficients(self) -> list[tuple[float, ...]]:
        # The factor's transpose, with rows and columns reversed, is lower triangular too.
        turned = [[row[i] for row in reversed(self._factor[i:])] for i in reversed(range(len(self._factor)))]
        return [tuple(_solve(turned, column[::-1])[::-1]) for column in self._whitened]

    @functools.cached_property
    def _squares(self) -> list[float]:
        return [math.hypot(*column) ** 2 for column in self._coefficients]

    @functools.cached_property
    def _running_sums(self) -> list[tuple[list[float], list[tuple[float, ...]], list[tuple[float, ...]]]]:
        """For each feature: its values in order, and its kernel's terms summed below and above each place."""

        def running(factors: list[float], columns: Iterable[Iterable[float]]) -> list[tuple[float, ...]]:
            return list(zip(*(accumulate(map(mul, factors, column), initial=0.0) for column in columns), strict=True))

        sums = []
        for share, unsorted in zip(self._shares, self._exponentials, strict=True):
            values, *columns = zip(*sorted(zip(unsorted, *self._coefficients, strict=True)), strict=True)
            below = running([share * b for b in values], columns)
            above = running([share / b for b in reversed(values)], map(reversed, columns))
            sums.append((list(values), below, above[::-1]))
        return sums

    @functools.cached_property
    def _usual_alignments(self) -> list[float]:
        columns = list(zip(*map(features, self._shapes), strict=True))[-len(self._lows) :]
        return [math.fsum(column) / len(column) for column in columns]

    def _place(self, shape: Shape, knows_alignment: bool = True) -> tuple[tuple[float, ...], list[float]]:
        values = features(shape, self._lows, self._highs)
        if not knows_alignment:
            values[-len(shape) :] = self._usual_alignments
        point = tuple([values[index] * weight / _JOINT_REACH for index, weight in self._weights])
        return point, [math.exp(values[index] / _OWN_REACH) for index, _ in self._weights]


def _matern(point: Sequence[float], others: Iterable[Sequence[float]]) -> list[float]:
    return [(1 + gap) * math.exp(-gap) / 2 for gap in map(math.dist, repeat(point), others)]


def _own_kernels(share: float, values: Sequence[float]) -> list[list[float]]:
    """Each of a feature's values against those before it."""
    return [[share * (a / b if a < b else b / a) for b in values[:count]] for count, a in enumerate(values)]


def _bounds(rows: Mapping[Shape, object]) -> tuple[Shape, Shape]:
    axes = list(zip(*rows, strict=True))
    return tuple(map(min, axes)), tuple(map(max, axes))


def _dot(a: Sequence[float], b: Sequence[float]) -> float:
    return float(sum(map(mul, a, b)))


def _solve(lower: Sequence[Sequence[float]], values: Iterable[float]) -> list[float]:
    """Forward substitution."""
    solved: list[float] = []
    for row, value in zip(lower, values, strict=True):
        solved.append((value - sum(map(mul, row, solved))) / row[-1])
    return solved
