"""How many samples a candidate deserves, and who has won."""

import random
import statistics
from collections.abc import Collection, Mapping
from typing import NamedTuple

from foretune.autotune.measure.timing import Name, Timing, take_sample
from foretune.kernels.backends.base import Sampler

TORCH = "torch"
"""Torch's name among the contenders. The others are named by `knobs_key`."""

CLEARLY_SLOWER = 1.3
"""A candidate that takes this many times the leader's time can't be the best, whatever the noise."""

_MOST_FINALISTS = 10
_FEWEST_ROUNDS, _FULL_ROUNDS, _MOST_ROUNDS = 3, 7, 41
_RACE_BUDGET_US, _COARSE_BUDGET_US = 450_000, 30_000
# A timer repeats a short call for about this long to make one sample.
_SHORTEST_SAMPLE_US = 500
# Differences below these shares come and go between runs. Following them would only churn the file.
MARGIN, MARGIN_TO_UNSEAT = 0.01, 0.03


class Leader(NamedTuple):
    """The fastest candidate so far."""

    sampler: Sampler
    time: float


def first_look(sampler: Sampler, leader: Leader | None) -> float:
    """A candidate's time, from the few samples that it takes to tell whether it belongs in the finals."""
    samples = [take_sample(sampler), take_sample(sampler)]
    if leader is None or min(samples) < leader.time * CLEARLY_SLOWER:
        samples.append(take_sample(sampler))
    # Noise only adds time, as a rule. But one lucky sample must not make a leader that nobody can follow.
    time = max(min(samples), min(statistics.median(samples), leader.time if leader else float("inf")))
    if leader is None or time < leader.time * 1.1:
        return time
    # If the leader is slow just now as well, the machine is busy, and the candidate gets the benefit.
    slowdown = take_sample(leader.sampler) / leader.time
    if slowdown > 1.1:
        slowdown = min(slowdown, take_sample(leader.sampler) / leader.time)
    return max(time / max(slowdown, 1), leader.time)


def pick_finalists(times: Mapping[Name, float], incumbents: Collection[Name]) -> list[Name]:
    """The fastest candidates at first look, as far as they could be the best, and the `incumbents` that have a time."""
    order = sorted(times, key=times.__getitem__)
    close = [name for name in order[:_MOST_FINALISTS] if times[name] <= times[order[0]] * CLEARLY_SLOWER]
    return close + [name for name in incumbents if name in times and name not in close]


def race(
    samplers: Mapping[str, Sampler],
    incumbents: Collection[str],
    seed: int,
    is_coarse: bool = False,
    is_rematch: bool = False,
) -> dict[str, Timing]:
    """Time the contenders in interleaved rounds. Each drops out once the result no longer depends on it.

    `incumbents`, the entry on file and the default, win a tie, so they stay until they are beaten. In a rematch
    they stay to the end, so that a disturbance would have to last as long. Those that last have the most samples.
    """
    samples: dict[str, list[float]] = {name: [] for name in samplers}
    running, shuffler, spent = list(samplers), random.Random(seed), 0.0
    for rounds in range(1, _MOST_ROUNDS + 1):
        for name in shuffler.sample(running, len(running)):
            samples[name].append(take_sample(samplers[name]))
            # Torch may be many times slower, and must not use up the time that the others need.
            spent += 0 if name == TORCH else max(samples[name][-1], _SHORTEST_SAMPLE_US)
        if rounds >= _FEWEST_ROUNDS and rounds % 2:
            timings = {name: Timing(tuple(samples[name])) for name in running}
            running = _still_running(timings, incumbents, rounds)
            running += [name for name in timings if is_rematch and name in incumbents and name not in running]
            # The fastest of many is partly just lucky, so it takes longer to unseat an incumbent that is close.
            enough = 2 * _FULL_ROUNDS if any(name in incumbents for name in running[1:]) else _FULL_ROUNDS
            if is_coarse and (rounds >= _FULL_ROUNDS or spent > _COARSE_BUDGET_US):
                break
            if rounds >= _FULL_ROUNDS and spent > _RACE_BUDGET_US:
                break
            if rounds >= enough and _is_settled(timings, running):
                break
    return {name: Timing(tuple(values)) for name, values in samples.items()}


def ranked(timings: Mapping[str, Timing]) -> list[str]:
    """Our kernels that ran every round, fastest first, each sample taken relative to its round."""
    ours = {name: timing for name, timing in timings.items() if name != TORCH}
    rounds = max(len(timing.samples) for timing in ours.values())
    ours = {name: timing for name, timing in ours.items() if len(timing.samples) == rounds}
    pace = Timing(tuple(map(statistics.median, zip(*(t.samples for t in ours.values()), strict=True))))
    return sorted(ours, key=lambda name: ours[name].over(pace).median)


def _still_running(timings: Mapping[str, Timing], incumbents: Collection[str], rounds: int) -> list[str]:
    order = ranked(timings)
    best = timings[order[0]]
    # With few rounds the noise is itself a guess.
    margin, wide_margin = (0.12, 0.5) if rounds < _FULL_ROUNDS else (MARGIN_TO_UNSEAT, 0.1)
    close = [n for n in order if not best.beats(timings[n], wide_margin if n in incumbents else margin)]
    places = max(3, 12 - rounds)
    running = [name for place, name in enumerate(close) if place < places or name in incumbents]
    if TORCH in timings and not best.beats(timings[TORCH], CLEARLY_SLOWER - 1):
        running.append(TORCH)
    return running


def _is_settled(timings: Mapping[str, Timing], running: list[str]) -> bool:
    """Whether more rounds would change nothing: every rival is beaten, beats us, or is as good."""
    best, *rivals = (timings[name] for name in running)
    return all(best.beats(rival) or rival.beats(best) or rival.over(best).noise < MARGIN for rival in rivals)


def torch_wins(ours: Timing, torchs: Timing, use_on_file: str | None) -> bool:
    """Whether calls should go to torch. What is on file stands unless it is beaten."""
    if use_on_file == "torch":
        return not ours.beats(torchs, MARGIN_TO_UNSEAT)
    return torchs.beats(ours, MARGIN if use_on_file is None else MARGIN_TO_UNSEAT)


def doubt(timings: Mapping[str, Timing], winner: str) -> float:
    """The largest share by which a rival that lasted could, within the noise, be faster than the winner."""
    rounds = len(timings[winner].samples)
    # With this much, even the choice of finalists was luck.
    if timings[winner].noise > CLEARLY_SLOWER - 1:
        return timings[winner].noise
    ratios = [timings[winner].over(rival) for name, rival in timings.items() if name != TORCH]
    return max(ratio.median * (1 + ratio.noise) - 1 for ratio in ratios if len(ratio.samples) == rounds)
