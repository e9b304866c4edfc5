"""A Gaussian process for the share of the best speed that each config loses, between the sizes at which it is known."""

import math

import numpy as np
from numpy.typing import NDArray

Sizes = NDArray[np.int64]
"""A shape in each row."""
Numbers = NDArray[np.float64]

ALIGNMENT = 16
_TILE = 64
# In doublings of a feature of weight 1: how far the features reach together, and each by itself.
_JOINT_REACH, _OWN_REACH = 9.0, 5.0
_USUAL_NOISE = 0.02
# Configs' losses move together, so the columns hold about this many independent pieces of evidence.
_INDEPENDENT_COLUMNS = 3
_LOG_STEPS = (1.0, 0.7, 0.4)
# The cost is cubic in the number of sizes, so larger sets are thinned.
_MOST_WEIGHED, _MOST_INTERPOLATED = 64, 256


def interpolate(tuned: Sizes, losses: Numbers, wanted: Sizes) -> Numbers:
    """Each config's loss at the `wanted` shapes, up to a constant for each shape."""
    # What all configs lose at a size says nothing of which is ahead.
    known, losses = features(tuned), losses - losses.mean(1, keepdims=True)
    mean = losses.mean(0)
    few, many = (slice(0, None, math.ceil(len(tuned) / most)) for most in (_MOST_WEIGHED, _MOST_INTERPOLATED))
    weights, noise = fit_weights(known[few], losses[few] - mean)
    coefficients = np.linalg.solve(_noisy_covariance(known[many], weights, noise), losses[many] - mean)
    expected: Numbers = mean + _covariance(features(wanted), known[many], weights) @ coefficients
    return expected


def features(shapes: Sizes) -> Numbers:
    """The logarithms of the sizes, of their products in elements and in tiles, and of their alignments."""

    def products(logs: Numbers) -> list[Numbers]:
        # With three axes or more, a tensor usually spans all but one.
        total, rank = logs.sum(1, keepdims=True), logs.shape[1]
        return [(total - logs) / (rank - 1)] if rank > 2 else [total / 2] * (rank == 2)

    elements, tiles = (np.log2(np.maximum(counts, 0.5)) for counts in (shapes, np.ceil(shapes / _TILE)))
    return np.hstack([elements, *products(elements), *products(tiles), np.log2(np.gcd(shapes, ALIGNMENT)) / 2])


def fit_weights(known: Numbers, losses: Numbers) -> tuple[Numbers, float]:
    """The most probable weight of each feature, and noise, under a log-normal prior. A constant feature gets none."""
    varies, evidence = np.ptp(known, axis=0) > 0, min(_INDEPENDENT_COLUMNS, losses.shape[1] - 1)

    def settings(logs: Numbers) -> tuple[Numbers, float]:
        return np.exp(logs[:-1]) * varies, _USUAL_NOISE * math.exp(2 * logs[-1])

    def cost(logs: Numbers) -> float:
        factor = np.linalg.cholesky(_noisy_covariance(known, *settings(logs)))
        squares = (np.linalg.solve(factor, losses) ** 2).sum()
        surprise = len(known) / 2 * math.log(squares + 1e-12) + np.log(factor.diagonal()).sum()
        return float(evidence * surprise + logs @ logs / 2)

    logs = np.zeros(len(varies) + 1)
    for step in _LOG_STEPS if len(known) > 2 else ():
        for change in step * np.eye(len(logs)):
            logs = min((logs, logs + change, logs - change), key=cost)
    return settings(logs)


def _covariance(these: Numbers, those: Numbers, weights: Numbers) -> Numbers:
    """Half a Matern kernel over all features, and half a sum of one kernel for each."""
    squares, own = np.zeros((2, len(these), len(those)))
    for feature in np.flatnonzero(weights):
        gaps = abs(these[:, [feature]] - those[:, feature])
        squares += (weights[feature] * gaps) ** 2
        own += weights[feature] ** 2 / (weights @ weights) * np.exp(-gaps / _OWN_REACH)
    joint = np.sqrt(squares) / _JOINT_REACH
    return np.divide((1 + joint) * np.exp(-joint) + own, 2)


def _noisy_covariance(known: Numbers, weights: Numbers, noise: float) -> Numbers:
    return _covariance(known, known, weights) + noise * np.eye(len(known))
