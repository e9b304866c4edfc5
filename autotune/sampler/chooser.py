"""Which config to measure next."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from foretune.autotune.sampler.features import Features, Floats
from foretune.autotune.sampler.model import Model, merit_of_gain, merits
from foretune.autotune.sampler.pool import Points, Pool
from foretune.autotune.sampler.space import Point, Space

_LONGEST_OPENING = 6
_LEARN_EVERY = 3
_LEARNING_STEPS = 4
_LEADERS = 5
# Before any trial, a size that is a power of two is expected to add this much merit. The model learns the difference.
_MERIT_OF_POWER = 1.0
# Sizes that are all small starve a device, and sizes that are all large overflow it, so the opening avoids both.
_FEAR_OF_EXTREMES = 0.3
# A candidate's promise grows by e to this power for each knob that it has in common with a start config.
_PULL_OF_STARTS = 0.5
# A gain below this share of the time would not decide the finals.
_MARGIN = 0.01
_LONGEST_PATIENCE = 60

# These bound the cost of a trial, whatever the size of the space and the number of trials.
_MOST_MODELLED = 160
_SINGLE_MOVES = 500
_DOUBLE_MOVES = 300
_RANDOM_DRAWS = 600
_RUNNERS_UP = 100


class PointChooser:
    """Opens with random draws, then takes the candidate with the greatest expected improvement.

    The caller's `starts` come before both. A config that won elsewhere is often slow here because of
    a knob or two, so its values are favoured one by one, even where its time would not lead the model there.
    """

    def __init__(
        self, space: Space, pool: Pool, rng: np.random.Generator, trials: int, starts: Sequence[Point]
    ) -> None:
        self._pool, self._rng, self._starts = pool, rng, starts
        self._features = Features(space)
        self._model = Model(self._features)
        # However many start configs there are, half the opening stays: a model that saw only them would
        # stay near them.
        self._opening_ends = len(starts) + min(trials // 5, _LONGEST_OPENING) // (2 if starts else 1)
        # Long enough to have changed each knob of a leader to each other value, twice.
        self._patience = min(2 * sum(size - 1 for size in space.shape), _LONGEST_PATIENCE)
        self._modelled_choices = 0
        self._runners_up: NDArray[np.intp] = np.empty(0, np.intp)

    def choose(self, measured: Mapping[Point, float]) -> Point:
        """Pick an untried point, given the times so far. A failure's time is infinite."""
        for point in self._starts:
            if point not in measured:
                return point
        points, times = list(measured), np.array(list(measured.values()))
        if len(points) < self._opening_ends or len(set(times)) < 2:
            untried = self._pool.points[self._pool.untried()]
            row = self._draw(untried, 1, _FEAR_OF_EXTREMES * self._features.extremeness(untried))[0]
            return tuple(untried[row].tolist())

        merit = merits(times)
        ranking = np.argsort(-merit, kind="stable")
        candidate_rows = self._candidates([points[index] for index in ranking[:_LEADERS]])
        candidates = self._pool.points[candidate_rows]
        bar = merit.max() + merit_of_gain(times[ranking], merit[ranking])
        rows = _thinned(ranking)
        modelled = np.array(points)[rows]
        known, surprise = self._features.encode(modelled), merit[rows] - self._expected(modelled)
        if self._modelled_choices % _LEARN_EVERY == 0:
            self._model.learn(known, surprise, _LEARNING_STEPS * (1 if self._modelled_choices else 3))
        self._modelled_choices += 1

        promise = self._model.expected_improvement(
            known, surprise, self._features.encode(candidates), bar - self._expected(candidates)
        )
        hints = [point for point in self._starts if math.isfinite(measured[point])]
        if hints:
            likeness = self._features.likeness(candidates, np.array(hints))
            promise = promise * np.exp(_PULL_OF_STARTS * (likeness - likeness.max()))
        # Candidates that the model can't tell apart are left to the seed, not to rounding errors.
        promise = promise * (1 + 1e-3 * self._rng.random(len(promise)))
        best = candidate_rows[np.argsort(-promise, kind="stable")[: _RUNNERS_UP + 1]]
        self._runners_up = best[1:]
        return tuple(self._pool.points[best[0]].tolist())

    def is_settled(self, measured: Mapping[Point, float]) -> bool:
        """Whether the starts are measured, and the last trials gained too little for more to be likely to pay.

        The model is not asked: on a plateau it expects nothing, whether or not there is a peak elsewhere.
        """
        times = list(measured.values())
        if len(times) < self._opening_ends + self._patience or any(point not in measured for point in self._starts):
            return False
        return min(times[: len(times) - self._patience]) < min(times) * (1 + _MARGIN)

    def _expected(self, points: Points) -> Floats:
        return _MERIT_OF_POWER * self._features.powers_of_two(points)

    def _candidates(self, leaders: Sequence[Point]) -> NDArray[np.intp]:
        """As rows of the pool: the leaders' neighbours, fresh draws from the whole space, and the last runners-up."""
        for leader in leaders:
            self._pool.explore(leader)
        if len(rows := self._pool.untried()) <= _SINGLE_MOVES + _RANDOM_DRAWS:
            return rows
        untried = self._pool.points[rows]
        by_knob = np.ascontiguousarray(untried.T)
        moves = [(by_knob != np.array(leader)[:, None]).sum(axis=0, dtype=np.int16) for leader in leaders]
        singles = self._rng.permutation(rows[np.min(moves, axis=0) == 1])[:_SINGLE_MOVES]
        doubles = self._rng.permutation(rows[moves[0] == 2])[:_DOUBLE_MOVES]
        drawn = rows[self._draw(untried, _RANDOM_DRAWS)]
        return rows[np.isin(rows, np.concatenate([singles, doubles, drawn, self._runners_up]))]

    def _draw(self, points: Points, count: int, penalty: Floats | float = 0) -> NDArray[np.intp]:
        """Draw rows at random, with repeats, favouring powers of two."""
        log_odds = self._features.log_odds(points) - penalty
        odds = np.exp(log_odds - log_odds.max())
        return self._rng.choice(len(points), count, p=odds / odds.sum())


def _thinned(ranking: NDArray[np.intp]) -> NDArray[np.intp]:
    """Of a long run, keep the best trials and an even spread of the rest."""
    if len(ranking) <= _MOST_MODELLED:
        return ranking
    half = _MOST_MODELLED // 2
    return np.append(ranking[:half], ranking[np.linspace(half, len(ranking) - 1, half).astype(np.intp)])
