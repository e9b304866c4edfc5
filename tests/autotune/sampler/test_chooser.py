import math
import random
import statistics

import numpy as np
import optuna
import pytest

from foretune.autotune import search
from foretune.autotune.failures import Failure
from foretune.autotune.sampler import chooser
from foretune.autotune.sampler.features import Features
from foretune.autotune.sampler.space import Space
from foretune.autotune.sampler.study import Study

SIZES = [16, 32, 48, 64, 96, 128, 192, 256]
MATMUL = {
    "m": SIZES,
    "n": SIZES,
    "k": SIZES,
    "warps": [1, 2, 4, 8, 16],
    "stages": [1, 2, 3, 4, 5],
    "group": [None, 2, 4, 8, 16],
    "order": ["rows", "columns", "swizzled", "split"],
    "prefetch": [False, True],
    "pad": [False, True],
}


def overflows(config):
    return (config["m"] + config["n"]) * config["k"] * config["stages"] > 40_000


def matmul_time(config):
    """A million configs, of which a few take the least time, 1."""
    m, n, k = config["m"], config["n"], config["k"]
    if overflows(config):
        raise MemoryError("out of shared memory")
    misfits = [m * n / config["warps"] / 2048, m / 128, n / 64, k / 32, config["stages"] / 3]
    penalty = sum(abs(math.log2(misfit)) for misfit in misfits) / 4
    penalty += 0.3 * (config["order"] != "swizzled") + 0.2 * (config["group"] in (None, 2))
    return math.exp(penalty + 0.1 * config["pad"] + 0.1 * (not config["prefetch"]))


def test_search_of_a_million_configs_usually_finds_the_optimum_and_avoids_failures():
    results = [search(matmul_time, MATMUL, trials=100, seed=seed) for seed in range(5)]
    assert statistics.median(result.time for result in results) == 1

    rng = random.Random(0)
    draws = [{name: rng.choice(values) for name, values in MATMUL.items()} for _ in range(500)]
    failures = sum(trial.time is None for result in results for trial in result.trials)
    assert failures < sum(map(overflows, draws)) / 2


def test_many_start_configs_do_not_use_up_the_random_opening():
    space = {"x": range(1000), "y": range(1000)}
    start = [{"x": x, "y": 0} for x in range(12)]

    def opening(measure):
        return [trial.config for trial in search(measure, space, trials=40, start=start).trials[12:15]]

    assert opening(lambda config: config["x"]) == opening(lambda config: -config["x"])


def test_good_start_is_refined_within_a_short_run():
    start = dict(zip(MATMUL, [128, 64, 32, 4, 3, 8, "swizzled", True, True], strict=True))
    assert search(matmul_time, MATMUL, trials=30, start=[start]).time == 1


def shares_with_start(start_time):
    """How often later trials have the start's value of a knob, where the times give the model no lead."""
    space = {f"knob{k}": list("abcd") for k in range(6)}
    start = dict.fromkeys(space, "a")

    def measure(config):
        return start_time if config == start else random.Random(repr(config)).random()

    runs = [search(measure, space, 30, seed, start=[start]).trials[10:] for seed in range(4)]
    return statistics.fmean(value == "a" for run in runs for trial in run for value in trial.config.values())


def test_values_of_a_start_are_favoured_even_if_it_is_slow_but_not_if_it_fails():
    assert shares_with_start(math.inf) < 1 / 4 < shares_with_start(0.7)


def test_likeness_counts_shared_values_and_close_sizes_in_part():
    features = Features(Space({"size": [1, 2, 4, 8, 16], "order": ["a", "b", "c"], "pad": [False, True]}))
    points = np.array([[0, 0, 0], [1, 1, 0], [2, 2, 1], [4, 2, 1]])
    assert features.likeness(points, np.array([[0, 0, 0]])).tolist() == [3, 1.5, 0, 0]
    assert features.likeness(points, np.array([[0, 0, 0], [4, 1, 0]])).tolist() == [3, 2.5, 0, 1]


def test_run_longer_than_the_model_holds_still_converges(monkeypatch):
    monkeypatch.setattr(chooser, "_MOST_MODELLED", 16)
    result = search(lambda config: abs(config["n"] - 700), {"n": range(1, 3001)}, trials=60)
    assert result.time <= 10


def test_short_search_mostly_tries_sizes_that_are_powers_of_two_but_any_small_count():
    space = {"block": range(16, 257, 16), "stages": [2, 3, 4], "order": list("abcdefgh")}
    runs = [search(lambda config: random.Random(repr(config)).random(), space, 20, seed).trials for seed in range(4)]
    tried = [trial.config for run in runs for trial in run]
    assert statistics.fmean(config["block"].bit_count() == 1 for config in tried) > 0.8
    assert statistics.fmean(config["stages"] == 3 for config in tried) > 0.2


def test_search_finds_a_best_size_that_is_no_power_of_two():
    def measure(config):
        return 1 + abs(math.log2(config["m"] / 96)) + abs(math.log2(config["n"] / 192))

    space = dict.fromkeys("mn", range(16, 257, 16))
    assert [search(measure, space, 40, seed).time for seed in range(3)] == [1, 1, 1]


@pytest.mark.parametrize("seed", [0, 2])
def test_long_range_is_searched_down_to_its_best_value(seed):
    assert search(lambda config: abs(config["n"] - 700), {"n": range(1, 3001)}, 60, seed).time == 0


class TestStoppingEarly:
    SPACE = Space(dict.fromkeys("abc", (1, 2, 4, 8)))

    def extend(self, measure, trials=50, start=(), storage=None, **options):
        study = Study(self.SPACE, storage)
        is_complete = study.extend(measure, trials, 0, None, start, stops_early=True, **options)
        return is_complete, study.results()

    def test_search_ends_complete_with_the_optimum_and_its_stored_study_gets_no_more_trials(self):
        storage = optuna.storages.InMemoryStorage()
        is_complete, results = self.extend(lambda point: 1 + sum(point), storage=storage)
        assert (is_complete, min(results.values())) == (True, 1)
        assert len(results) < 40
        assert self.extend(pytest.fail, storage=storage, is_late=lambda: True) == (True, results)

    @pytest.mark.parametrize(("gain", "goes_on"), [(0.002, True), (0.0002, False)])
    def test_small_gains_keep_it_going_only_if_they_add_up(self, gain, goes_on):
        times = (1 - gain * count for count in range(50))
        assert (len(self.extend(lambda point: next(times))[1]) == 50) == goes_on

    def test_large_space_waits_for_a_gain_that_comes_after_a_long_plateau(self):
        times = iter([2] * 62 + [1] * 3)
        study = Study(Space(dict.fromkeys("ab", range(20))))
        study.extend(lambda point: next(times), 65, 0, None, (), stops_early=True)
        assert min(study.results().values()) == 1

    def test_it_goes_on_while_every_config_fails(self):
        assert len(self.extend(lambda point: Failure("error", "no"))[1]) == 50

    def test_space_that_fits_in_the_trials_is_measured_whole(self):
        assert len(self.extend(lambda point: 1, trials=64)[1]) == 64

    def test_new_start_is_measured_though_the_stored_search_had_stopped(self):
        storage = optuna.storages.InMemoryStorage()
        known = self.extend(lambda point: 1, storage=storage)[1]
        new = next(point for point in np.ndindex(self.SPACE.shape) if point not in known)
        assert [*self.extend(lambda point: 1, start=[self.SPACE.config(new)], storage=storage)[1]] == [*known, new]
