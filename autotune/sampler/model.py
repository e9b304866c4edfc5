"""A Gaussian process that predicts how a config will rank."""

import math
from statistics import NormalDist

import numpy as np

from foretune.autotune.sampler.features import Features, Floats

# The prior on each hyperparameter's logarithm is normal, with this deviation.
_PRIOR_SPREAD = 0.8
_EXPECTED_NOISE = 0.015
_LEAST_NOISE = 1e-4
_STEP_SIZE = 0.16
_LONGEST_STEP = 0.4
# The search aims at a gain of this share of the best time, but never at more merit than the highest bar.
_WORTH_HAVING = 0.05
_HIGHEST_BAR = 2.0
_FASTEST_FEW = 4

_erfc = np.vectorize(math.erfc, otypes=[float])


def merits(times: Floats) -> Floats:
    """Turn times, not all equal, into normal scores of their ranks: the faster, the higher.

    Kernel times span orders of magnitude, and on any scale but rank the slow ones would absorb the
    model. Ranks also give a failure, whose time is infinite, a place: last.
    """
    ordered = np.sort(times)
    ranks = (ordered.searchsorted(times, "left") + ordered.searchsorted(times, "right")) / (2 * len(times))
    scores = -np.array(list(map(NormalDist().inv_cdf, ranks)))
    standard: Floats = (scores - scores.mean()) / scores.std()
    return standard


def merit_of_gain(times: Floats, merit: Floats) -> float:
    """How much merit a gain worth having would add, going by the gaps between the fastest few, which come first.

    Ranks make a plateau look like a slope, and a search that asked for any gain at all would never leave it.
    """
    last = min(_FASTEST_FEW, len(times)) - 1
    gain, gap = _WORTH_HAVING * abs(float(times[0])), float(times[last]) - float(times[0])
    return min(float(merit[0] - merit[last]) * gain / gap, _HIGHEST_BAR) if gap else _HIGHEST_BAR


class Model:
    """Has a Matern 3/2 kernel, and learns the relevance of each group of features as trials come in."""

    def __init__(self, features: Features) -> None:
        self._groups = features.groups
        # The logarithms of each group's relevance, the signal's variance and the noise's variance.
        self._prior = np.log(np.append(features.relevance, [1, _EXPECTED_NOISE]))
        self._logs = self._prior.copy()

    def learn(self, known: Floats, merit: Floats, steps: int) -> None:
        """Climb the hyperparameters' posterior, from where the last call stopped."""
        # The two variances bear on every trial, so their gradients grow with the count.
        damping = np.append(np.ones(len(self._logs) - 2), [1 + len(merit) / 12, 1 + len(merit) / 50])
        for _ in range(steps):
            gradient = self._gradient(known, merit) - (self._logs - self._prior) / _PRIOR_SPREAD**2
            self._logs += np.clip(_STEP_SIZE * gradient / damping, -_LONGEST_STEP, _LONGEST_STEP)

    def expected_improvement(self, known: Floats, merit: Floats, candidates: Floats, bar: Floats | float) -> Floats:
        """By how much each candidate's merit is expected to exceed its `bar`."""
        scale, signal, noise = self._hyperparameters()
        scaled = known * scale
        whitener, level, weights = _solve(signal * _matern(_distances(scaled, scaled)), noise, merit)
        # The candidates' share is most of the work, and float32 halves it.
        distances = _distances(candidates * scale.astype(np.float32), scaled.astype(np.float32))
        covariance = signal * _matern(distances)
        mean = level + covariance @ weights.astype(np.float32)
        explained = np.square(covariance @ whitener.T.astype(np.float32)).sum(axis=1, dtype=float)
        # What the model calls noise is mostly a config's own quirk, which can make it the winner.
        deviation = np.sqrt(np.maximum(signal - explained, 0) + noise)
        lead = (mean - bar) / deviation
        density = np.exp(-lead * lead / 2) / math.sqrt(2 * math.pi)
        improvement: Floats = deviation * (lead * _erfc(-lead / math.sqrt(2)) / 2 + density)
        return improvement

    def _hyperparameters(self) -> tuple[Floats, float, float]:
        values = np.exp(self._logs)
        return np.sqrt(values[self._groups]), float(values[-2]), float(values[-1]) + _LEAST_NOISE

    def _gradient(self, known: Floats, merit: Floats) -> Floats:
        """The gradient of the log marginal likelihood."""
        scale, signal, noise = self._hyperparameters()
        scaled = known * scale
        distances = _distances(scaled, scaled)
        covariance = signal * _matern(distances)
        whitener, _, weights = _solve(covariance, noise, merit)
        by_covariance = (np.outer(weights, weights) - whitener.T @ whitener) / 2
        by_squared_distance = by_covariance * -1.5 * signal * np.exp(-distances)
        # The sum over all pairs of a column's squared difference, expanded so that no pair is formed.
        by_column = 2 * (
            by_squared_distance.sum(axis=1) @ np.square(scaled) - (scaled * (by_squared_distance @ scaled)).sum(axis=0)
        )
        by_variance = [(by_covariance * covariance).sum(), np.trace(by_covariance) * noise]
        return np.append(np.bincount(self._groups, by_column), by_variance)


def _solve(covariance: Floats, noise: float, merit: Floats) -> tuple[Floats, float, Floats]:
    """Give the inverse Cholesky factor, the likeliest constant mean, and each trial's weight."""
    whitener = np.linalg.inv(np.linalg.cholesky(covariance + noise * np.eye(len(merit))))
    ones, whitened = whitener.sum(axis=1), whitener @ merit
    # Unlike the plain average, this counts a cluster of trials around the leader about once.
    level = float(ones @ whitened / (ones @ ones))
    return whitener, level, whitener.T @ (whitened - level * ones)


def _distances(rows: Floats, columns: Floats) -> Floats:
    """Euclidean distances, times the root of 3 that the kernel calls for."""
    squared = np.square(rows).sum(axis=1)[:, None] + np.square(columns).sum(axis=1) - 2 * rows @ columns.T
    distances: Floats = np.sqrt(3 * np.maximum(squared, 0))
    return distances


def _matern(distances: Floats) -> Floats:
    return (1 + distances) * np.exp(-distances)
