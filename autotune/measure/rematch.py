"""Deciding from several races, since a neighbour who is busy for the whole of one decides that one."""

import math
import statistics
from collections.abc import Mapping
from typing import NamedTuple

from foretune.autotune.measure.race import MARGIN, MARGIN_TO_UNSEAT, TORCH, doubt, ranked
from foretune.autotune.measure.timing import Timing

PAUSES_S = (0.25, 0.5, 1.0, 2.0)
"""Before each race after the first. Two races are enough, unless they contradict each other or the first looks."""
TORCH_IN_REACH = 3
"""Torch stays in a rematch unless it takes this many times as long, which no disturbance would explain."""
# The fewest rounds whose median tells a quiet moment from a lucky sample.
_STRETCH = 5
_CLEAR_WIN = 0.1


class Race(NamedTuple):
    """One stretch of timing, its fastest config, and whether torch beat that."""

    timings: Mapping[str, Timing]
    winner: str
    to_torch: bool


class Series:
    """The races of one problem. `looks` are the finalists' times from the search, which was earlier still."""

    def __init__(self, looks: Mapping[str, float], default: str, on_file: str | None, is_stale: bool) -> None:
        self.races: list[Race] = []
        self.looks, self._default, self._on_file, self._is_stale = looks, default, on_file, is_stale

    def incumbents(self) -> list[str]:
        return [name for name in (self._on_file, self._default) if name]

    def is_settled(self) -> bool:
        if len(self.races) < 2:
            return len(self.races[0].timings) == 1
        if len(self.races) == 2 and self._last_two_differ():
            return False
        winner, last = self.winner(), self.races[-1]
        if last.to_torch and not self.to_torch() and last.timings[TORCH].beats(last.timings[last.winner], _CLEAR_WIN):
            return False
        return winner == self.leader() and not (self._was_slowed(winner, TORCH) or self._was_slowed(TORCH, winner))

    def winner(self) -> str:
        """The leader, unless an incumbent was once quicker than it has ever been, and so is only being slowed."""
        leader = self.leader()
        quicker = [name for name in self.incumbents() if self._was_quicker(name, leader)]
        return min(quicker, key=self._quickest, default=leader)

    def to_torch(self) -> bool:
        verdicts = [race.to_torch for race in self.races[-3:]]
        return 2 * sum(verdicts) > len(verdicts) and not self._was_slowed(self.winner(), TORCH)

    def doubt(self) -> float:
        """The share by which another config could be faster than the winner, for all that the races can tell."""
        times, winner = self.times(), self.winner()
        lead = times[winner] / times.get(self.leader(), times[winner]) - 1
        return max(min(doubt(race.timings, race.winner) for race in self.races), lead)

    def times(self) -> dict[str, float]:
        """From the race in which the winner was quickest, of those that it didn't lose to the default."""
        winner = self.winner()

        def merit(race: Race) -> tuple[bool, float]:
            own = race.timings[winner]
            return race.timings.get(self._default, own).beats(own), own.median

        timings = min((race for race in self.races if winner in race.timings), key=merit).timings
        # Through the rounds that both ran, since one that dropped out saw only the start of the race.
        return {name: timings[winner].median * timing.over(timings[winner]).median for name, timing in timings.items()}

    def leader(self) -> str:
        """Whichever has beaten the default and the entry on file twice, and else one of those."""
        contenders, default, on_file = self._by_speed(), self._default, self._on_file
        holder = default if default in contenders else None
        if on_file in contenders:
            # A stale entry earned its place with other code, so it must beat the default again.
            is_out = holder and (
                not self._wins_twice(on_file, default, MARGIN)
                if self._is_stale
                else self._wins_twice(default, on_file, MARGIN_TO_UNSEAT)
            )
            holder = holder if is_out else on_file
        margin = MARGIN_TO_UNSEAT if holder == on_file else MARGIN
        for name in contenders:
            beats_default = default not in contenders or self._wins_twice(name, default, MARGIN)
            if holder in (None, name) or (holder and beats_default and self._wins_twice(name, holder, margin)):
                return name
        raise AssertionError("the holder is a contender")

    def _by_speed(self) -> list[str]:
        """Those that ran in the last race, by their time over each race's fastest, less their worst of three races."""

        def slowdown(name: str) -> float:
            races = [race.timings for race in self.races if name in race.timings]
            ratios = sorted(timings[name].over(timings[ranked(timings)[0]]).median for timings in races)[:2]
            return sum(ratios) / len(ratios)

        return sorted((name for name in self.races[-1].timings if name != TORCH), key=slowdown)

    def _wins_twice(self, name: str, other: str, margin: float) -> bool:
        """Whether `name` was ahead by `margin` in the last race and an earlier one, and by more than their noise."""
        races = [race.timings for race in self.races[-3:] if name in race.timings and other in race.timings]
        gains = [timings[other].over(timings[name]) for timings in races]
        wins = [gain for gain in gains if gain.median > 1 + margin]
        pooled = Timing(tuple(sample for gain in wins for sample in gain.samples))
        return len(wins) >= 2 and wins[-1] is gains[-1] and pooled.median > 1 + pooled.noise

    def _last_two_differ(self) -> bool:
        a, b = self.races[-2:]
        return a.to_torch != b.to_torch or any(
            other.winner not in race.timings
            or race.timings[race.winner].beats(race.timings[other.winner], MARGIN_TO_UNSEAT)
            for race, other in ((a, b), (b, a))
        )

    def _was_slowed(self, name: str, rival: str) -> bool:
        """Whether `name` lost the last race to `rival`, though it was once quicker than that has ever been."""
        last = self.races[-1].timings
        return self._was_quicker(name, rival) and last[rival].beats(last[name])

    def _was_quicker(self, name: str, rival: str) -> bool:
        last = self.races[-1].timings
        if name not in last or rival not in last:
            return False
        # A look that is no quicker than the other's may be a guess, made to allow for a busy machine.
        trusts_look = self.looks.get(rival, math.inf) < self.looks.get(name, math.inf)
        # The disturbance itself may have widened one of the spreads.
        margin = max(MARGIN_TO_UNSEAT, 2 * min(last[name].spread, last[rival].spread))
        return self._quickest(rival, trusts_look) > self._quickest(name) * (1 + margin)

    def _quickest(self, name: str, trusts_look: bool = True) -> float:
        runs = [race.timings[name].samples for race in self.races if name in race.timings]
        stretches = (run[start : start + _STRETCH] for run in runs for start in range(max(len(run) - _STRETCH, 0) + 1))
        look = self.looks.get(name, math.inf) if trusts_look else math.inf
        return min(look, *map(statistics.median, stretches))
