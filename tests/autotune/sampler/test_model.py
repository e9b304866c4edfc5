import math

import numpy as np

from foretune.autotune.sampler.features import Features
from foretune.autotune.sampler.model import Model, merit_of_gain, merits
from foretune.autotune.sampler.space import Space


def test_merit_depends_only_on_rank_and_puts_failures_last():
    merit = merits(np.array([3, 1, math.inf, 3, 1e9]))
    assert merit[1] > merit[0] == merit[3] > merit[4] > merit[2]
    assert (merit == merits(np.array([2, 1, 4, 2, 3]))).all()


def test_plateau_asks_for_more_merit_than_a_slope_with_the_same_ranks():
    slope, plateau = np.array([1, 1.5, 2, 3, 9]), np.array([1, 1.001, 1.002, 1.003, 9])
    assert merit_of_gain(slope, merits(slope)) < 0.1 < 1 < merit_of_gain(plateau, merits(plateau)) < math.inf


def test_learning_finds_the_one_knob_that_matters():
    features = Features(Space({f"knob{k}": ["a", "b", "c", "d"] for k in range(8)}))
    rng = np.random.default_rng(0)
    points = rng.integers(4, size=(240, 8))
    known, candidates = features.encode(points[:40]), features.encode(points[40:])
    merit = merits(points[:40, 0] + 0.0)
    model = Model(features)

    def spread_among_equals():
        promise = model.expected_improvement(known, merit, candidates, merit.max())[points[40:, 0] == 0]
        return promise.std() / promise.mean()

    before = spread_among_equals()
    model.learn(known, merit, steps=30)
    assert spread_among_equals() < before / 2
