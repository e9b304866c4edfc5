import random
import statistics

from foretune.autotune.measure.race import TORCH, race, ranked
from foretune.autotune.measure.rematch import PAUSES_S, Race, Series


def noisy(times, seed, noise):
    """Samplers on a machine that drifts, and is now and then interrupted."""
    rng, pace = random.Random(seed), [1.0]

    def sampler(time):
        def sample():
            if rng.random() < 0.03:
                pace[0] = rng.choice([1, 1, 1.5])
            return time * pace[0] * rng.lognormvariate(0, noise) * (3 if rng.random() < 0.05 else 1)

        return sample

    return {name: sampler(time) for name, time in times.items()}


def winner_of(times, seed, noise, default, on_file=None):
    samplers, series = noisy(times, seed, noise), Series(times, default, on_file, is_stale=False)
    for _ in (0, *PAUSES_S):
        timings = race(samplers, [default, on_file], seed)
        series.races.append(Race(timings, ranked(timings)[0], False))
        if series.is_settled():
            break
    return series.winner()


def test_winners_are_near_the_best_under_drift_and_spikes():
    times = {f"config {index}": 1000 * 1.03**index for index in range(10)}
    winners = [winner_of(times, seed, 0.08, "config 5") for seed in range(100)]
    assert statistics.mean(1000 / times[winner] for winner in winners) > 0.97


def test_noise_alone_seldom_unseats_the_entry_on_file():
    times = dict.fromkeys("abcdef", 1000)
    winners = [winner_of(times, seed, 0.04, "b", "a") for seed in range(100)]
    assert winners.count("a") >= 90


def test_far_slower_contenders_drop_out_after_three_rounds():
    timings = race({"best": lambda: 10, "slow": lambda: 20, TORCH: lambda: 90}, ["slow"], seed=0)
    assert {name: len(timing.samples) for name, timing in timings.items()} == {"best": 7, "slow": 3, TORCH: 3}
