"""Deciding from several races, since a neighbour who is busy for the whole of one decides that one."""

import statistics
from collections.abc import Mapping
from typing import NamedTuple

from foretune.autotune.measure.race import MARGIN, MARGIN_TO_UNSEAT, TORCH, ranked
from foretune.autotune.measure.timing import Timing

PAUSES_S = (0.25, 0.5, 1.0, 2.0)
"""Before each race after the first. Two races are enough, unless they contradict each other or the first looks."""
# The fewest rounds whose median tells a quiet moment from a lucky sample.
_STRETCH = 5


class Race(NamedTuple):
    """One stretch of timing, its fastest config, and whether torch beat that."""

    timings: Mapping[str, Timing]
    winner: str
    to_torch: bool


class Series:
    """The races of one problem. `looks` are the finalists' times from the search, which was earlier still."""

    def __init__(self, looks: Mapping[str, float], default: str, on_file: str | None, is_stale: bool) -> None:
        self.races: list[Race] = []
        self._looks, self._default, self._on_file, self._is_stale = looks, default, on_file, is_stale

    def is_settled(self) -> bool:
        if len(self.races) < 2:
            return len(self.races[0].timings) == 1
        return not (self._last_two_differ() and len(self.races) == 2) and not self._default_was_quicker(self._leader())

    def winner(self) -> str:
        """Whichever has beaten the default and the entry on file twice, and else one of those."""
        return self._default if self._default_was_quicker(leader := self._leader()) else leader

    def to_torch(self) -> bool:
        verdicts = [race.to_torch for race in self.races[-3:]]
        return 2 * sum(verdicts) > len(verdicts)

    def times(self, winner: str) -> dict[str, float]:
        """From the race in which the winner was quickest, of those that it didn't lose to the default."""

        def merit(race: Race) -> tuple[bool, float]:
            own = race.timings[winner]
            return race.timings.get(self._default, own).beats(own), own.median

        timings = min((race for race in self.races if winner in race.timings), key=merit).timings
        # Through the rounds that both ran, since one that dropped out saw only the start of the race.
        return {name: timings[winner].median * timing.over(timings[winner]).median for name, timing in timings.items()}

    def _leader(self) -> str:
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

    def _default_was_quicker(self, name: str) -> bool:
        """Whether `name` has never been as quick as the default once was. Then it won only on a busy machine."""
        last = self.races[-1].timings
        if self._default not in last:
            return False

        def quickest(name: str) -> float:
            runs = [race.timings[name].samples for race in self.races if name in race.timings]
            stretches = (
                run[start : start + _STRETCH] for run in runs for start in range(max(len(run) - _STRETCH, 0) + 1)
            )
            # A look that is no quicker than the default's may be a guess, made to allow for a busy machine.
            is_measured = name == self._default or self._looks[name] < self._looks[self._default]
            return min([*map(statistics.median, stretches), *[self._looks[name]] * is_measured])

        # The disturbance itself may have widened one of the spreads.
        spread = min(last[name].spread, last[self._default].spread)
        return quickest(name) > quickest(self._default) * (1 + max(MARGIN_TO_UNSEAT, 2 * spread))
