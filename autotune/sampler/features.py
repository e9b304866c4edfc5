"""Coordinates for points, in which configs that tend to run alike lie close together."""

import itertools
import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foretune.autotune.sampler.pool import Points
from foretune.autotune.sampler.space import Space

Floats = NDArray[np.floating[Any]]

# How much each kind of difference is expected to matter. The model starts here and learns the rest.
_SWITCH = 0.35
_IDENTITY = 0.2
_MAGNITUDE = 1.0
_POWER_OF_TWO = 0.15
_PRODUCT = 0.5
# With more knobs than this, each is expected to matter less.
_FEW_KNOBS = 7

# Random draws give a size's powers of two this many times the chance of all its other values together.
_POWER_OF_TWO_ODDS = 4.0
# Warps, cache lines and vectors come in powers of two, and so do the sizes that fit them. A knob that stays this
# small is a count, such as of stages, and 3 is then as good a guess as 4.
_LARGEST_COUNT = 8
# Two values of a knob are not alike at all from this share of its range apart.
_REACH = 0.5
# Bounds on the number of columns, and with it on the cost of a trial.
_MOST_IDENTITIES = 48
_MOST_FACTORS = 14


class Features:
    """Describes a knob by which value it has, how large that is, and whether it is a power of two.

    Sizes multiply into thread counts, registers and shared memory, so each pair's product is a column too.
    Column `i` belongs to `groups[i]`, and a group's columns share the weight in `relevance`.
    """

    def __init__(self, space: Space) -> None:
        self._tables: list[tuple[int, Floats]] = []
        self._sizes: list[tuple[int, Floats]] = []
        self._magnitudes: list[list[Floats]] = [[] for _ in space.shape]
        self._odds: list[tuple[int, Floats]] = []
        self._powers: list[tuple[int, Floats]] = []
        self._expected: list[float] = []
        for axis, values in enumerate(space.values.values()):
            self._describe(axis, values)
        self._sizes = sorted(self._sizes, key=lambda size: -np.ptp(size[1]))[:_MOST_FACTORS]
        self._products = _product_columns([float(np.ptp(logs)) for _, logs in self._sizes])

        pairs = self._products.shape[1]
        widths = [table.shape[1] for _, table in self._tables] + [1] * pairs
        expected = self._expected + [_PRODUCT * len(self._sizes) / max(pairs, 1)] * pairs
        varying = sum(size > 1 for size in space.shape)
        self.groups = np.repeat(np.arange(len(widths)), widths)
        self.relevance: Floats = np.array(expected) * _FEW_KNOBS / max(varying, _FEW_KNOBS)

    def encode(self, points: Points) -> Floats:
        """Give one row of coordinates for each point."""
        columns = [table[points[:, axis]] for axis, table in self._tables]
        if self._products.size:
            columns.append(np.stack([logs[points[:, axis]] for axis, logs in self._sizes], 1) @ self._products)
        return np.concatenate(columns, axis=1, dtype=np.float32)

    def log_odds(self, points: Points) -> Floats:
        """How strongly a random draw favours each point."""
        return _total(self._odds, points)

    def powers_of_two(self, points: Points) -> Floats:
        """Count each point's sizes that are a power of two, of the knobs that have other sizes too."""
        return _total(self._powers, points)

    def extremeness(self, points: Points) -> Floats:
        """How far the product of each point's sizes is from the usual among `points`, in deviations squared."""
        logs = _total(self._sizes, points)
        squares: Floats = np.square(logs - logs.mean()) / (logs.var() + 1e-9)
        return squares

    def likeness(self, points: Points, examples: Points) -> Floats:
        """Count each point's knobs whose value some example has. A value close in size counts in part."""
        total = np.zeros(len(points))
        for axis, magnitudes in enumerate(self._magnitudes):
            own, theirs = points[:, axis, None], np.unique(examples[:, axis])
            gaps = np.mean([abs(m[own] - m[theirs]) for m in magnitudes], axis=0) if magnitudes else _REACH
            total += np.maximum(own == theirs, 1 - gaps / _REACH).max(axis=1)
        return total

    def _describe(self, axis: int, values: Sequence[Any]) -> None:
        if len(values) == 2:
            self._add(axis, np.arange(2.0), _SWITCH)
        elif len(values) > 2:
            identities = np.eye(min(len(values), _MOST_IDENTITIES))
            # Neighbours in a long knob share a column, so the model can see detail that their magnitudes blur.
            columns = np.arange(len(values)) * len(identities) // len(values)
            self._add(axis, identities[columns] * math.sqrt(0.5), _IDENTITY)
            for quantity in _quantities(values):
                self._describe_quantity(axis, quantity)

    def _describe_quantity(self, axis: int, quantity: Floats) -> None:
        known = np.isfinite(quantity)
        levels = np.unique(quantity[known])
        if len(levels) < 2:
            return
        if not known.all():
            self._add(axis, known * 1.0, _SWITCH)
            quantity = np.where(known, quantity, levels[len(levels) // 2])
        if levels[0] <= 0:
            self._add_magnitude(axis, levels.searchsorted(quantity) / (len(levels) - 1))
            return
        logs = np.log2(quantity)
        self._add_magnitude(axis, logs / np.ptp(logs))
        self._sizes.append((axis, logs - logs.mean()))
        powers = known & (np.frexp(quantity)[0] == 0.5)
        others = known & ~powers
        if powers.any() and others.any() and (levels % 1 == 0).all():
            self._add(axis, powers * 1.0, _POWER_OF_TWO)
            if levels[-1] > _LARGEST_COUNT:
                self._powers.append((axis, powers * 1.0))
                self._odds.append((axis, powers * math.log(max(_POWER_OF_TWO_ODDS * others.sum() / powers.sum(), 1))))

    def _add_magnitude(self, axis: int, shares: Floats) -> None:
        self._magnitudes[axis].append(shares)
        self._add(axis, shares, _MAGNITUDE)

    def _add(self, axis: int, table: Floats, relevance: float) -> None:
        table = table.reshape(len(table), -1)
        # Centred, so that distances lose few digits in float32.
        self._tables.append((axis, (table - table.mean(axis=0)).astype(np.float32)))
        self._expected.append(relevance)


def _total(tables: Sequence[tuple[int, Floats]], points: Points) -> Floats:
    """Add up what each table says of a point's value on its axis."""
    return sum((table[points[:, axis]] for axis, table in tables), np.zeros(len(points)))


def _product_columns(spans: Sequence[float]) -> Floats:
    """The matrix that turns the logarithms of sizes into those of their products, scaled alike."""
    pairs = list(itertools.combinations(range(len(spans)), 2))
    matrix = np.zeros((len(spans), len(pairs)))
    for column, (first, second) in enumerate(pairs):
        matrix[[first, second], column] = 2 / (spans[first] + spans[second])
    return matrix


def _quantities(values: Sequence[Any]) -> list[Floats]:
    """The numbers in a knob's values: one array, or one for each place of a tuple. NaN marks a gap."""
    rows = [value if isinstance(value, tuple | list) else (value,) for value in values]
    places = itertools.islice(itertools.zip_longest(*rows), _MOST_FACTORS)
    return [np.array([_number(value) for value in place]) for place in places]


def _number(value: Any) -> float:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    # Rounded, so that numbers that differ have logarithms that differ.
    return float(f"{float(value):.9g}") if is_number and abs(value) < 1e300 else math.nan
