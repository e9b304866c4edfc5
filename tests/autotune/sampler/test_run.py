import io
import json
import logging
import math
import os
import pickle
import random
import subprocess
import sys

import numpy as np
import optuna
import pytest

from foretune.autotune import search
from foretune.autotune.sampler import pool
from foretune.autotune.sampler.space import Space
from foretune.autotune.sampler.study import Study
from foretune.kernels.errors import ForetuneError, UsageError

SMALL = {"threads": [1, 2, 4], "width": [8, 16, 32, 64]}
WIDE = {name: list(range(1, 11)) for name in "abcdef"}


def total(config):
    return sum(config.values())


def configs(result):
    return [trial.config for trial in result.trials]


def test_small_space_is_measured_once_and_the_search_stops():
    seen = []
    result = search(lambda config: seen.append(config) or total(config), SMALL, trials=50)
    assert len(seen) == len({tuple(config.values()) for config in seen}) == 12
    assert configs(result) == seen
    assert (result.best, result.time) == ({"threads": 1, "width": 8}, 9)


@pytest.mark.parametrize("space", [{}, {"only": [1]}, {"only": [1, 1]}])
def test_space_of_one_config_takes_one_trial(space):
    assert len(search(lambda config: 1, space).trials) == 1


@pytest.mark.parametrize("seed", range(25))
def test_any_space_gets_distinct_valid_trials_and_the_best_of_them(seed):
    rng = random.Random(seed)
    kinds = [
        [1, 2, 3, 4, 8],
        [-1, 0, 0.5, math.inf, 10**400],
        [False, True],
        [1, 1.0, True],
        ["a", "b", "c"],
        [None, 16, 32, 48],
        [(16, 16), (16, 32), (8,), None, ("x", 2)],
        [[1], [2], {"a": 1}],
        [2**60, 2**60 + 1, 2**60 + 2],
        [1e-300, 1e299, math.nan],
        [None],
    ]
    space = {f"knob{i}": values for i, values in enumerate(rng.sample(kinds, rng.randint(2, 4)))}
    allowed = set()

    def luck(config):
        return random.Random(repr((seed, config))).random()

    def valid(config):
        return luck(config) > 0.2 and not allowed.add(repr(config))

    def measure(config):
        return math.nan if luck(config) > 0.9 else luck(config)

    result = search(measure, space, trials=14, seed=seed, valid=valid)
    tried = {repr(config) for config in configs(result)}
    assert tried <= allowed
    assert len(tried) == len(result.trials) == min(14, len(allowed))
    assert result.time == luck(result.best) == min(map(luck, configs(result)))


def test_numpy_values_and_arguments_are_accepted():
    space = {"block": 2 ** np.arange(6)}
    result = search(lambda c: np.float32(c["block"]), space, np.int64(6), np.int64(1), start=[{"block": 8}])
    assert (configs(result)[0], result.best) == ({"block": 8}, {"block": 1})


@pytest.mark.parametrize(("values", "given"), [(np.arange(500), 8.0), (range(500), np.float32(8))])
def test_start_matches_an_equal_number_of_a_numpy_type(values, given):
    assert search(total, {"block": values}, 1, start=[{"block": given}]).best == {"block": 8}


def test_measure_and_valid_may_empty_the_config():
    result = search(lambda config: config.pop("width"), SMALL, valid=lambda c: c.pop("threads") == 2)
    assert result.best == {"threads": 2, "width": 8}


def test_few_valid_configs_of_a_large_product_are_all_found():
    space = {name: range(8) for name in "abcdef"}
    result = search(total, space, valid=lambda config: len(set(config.values())) == 1)
    assert sorted(config["a"] for config in configs(result)) == list(range(8))


def test_listed_configs_are_all_found_in_a_product_too_large_to_scan():
    listed = [{f"knob{k}": i + k for k in range(17) if (i + k) % 5} for i in range(20)]
    study = Study(space := Space.of(listed))
    study.extend(lambda point: space.config(point)["knob1"] or 99, 100, 0, None, [listed[7]])
    tried = [{name: value for name, value in space.config(p).items() if value is not None} for p in study.results()]
    assert tried[0] == listed[7]
    assert sorted(tried, key=listed.index) == listed


def test_start_config_leads_to_valid_configs_that_no_draw_would_hit(monkeypatch):
    monkeypatch.setattr(pool, "SCAN_LIMIT", 4096)
    space = {f"knob{k}": range(10) for k in range(20)}

    def valid(config):
        return total(config) == config["knob0"] + config["knob1"]

    with pytest.raises(UsageError, match="give a valid config in start"):
        search(total, space, valid=valid)
    assert len(search(total, space, 30, valid=valid, start=[dict.fromkeys(space, 0)]).trials) == 30


@pytest.mark.parametrize("answer", [math.nan, math.inf, -math.inf, None, "1", True, [1]])
def test_answer_that_is_no_time_fails_only_its_config(answer):
    result = search(lambda config: answer if config["n"] == 1 else config["n"], {"n": [1, 2, 3]})
    (failure,) = [trial for trial in result.trials if trial.time is None]
    assert failure.cause == f"measure returned {answer!r}, which is not a time"
    assert result.best == {"n": 2}


def test_error_carries_the_causes_when_every_config_fails():
    with pytest.raises(ForetuneError, match='12 x "ZeroDivisionError: division by zero"') as raised:
        search(lambda config: 1 / 0, SMALL)
    assert len(raised.value.trials) == 12
    assert pickle.loads(pickle.dumps(raised.value)).trials == raised.value.trials


def test_interrupted_search_resumes_on_the_same_path():
    journal = {}

    def measure(config):
        key = json.dumps(config)
        if key not in journal and len(journal) == 12:
            raise KeyboardInterrupt
        return journal.setdefault(key, total(config))

    with pytest.raises(KeyboardInterrupt):
        search(measure, WIDE, trials=20)
    resumed = search(total, WIDE, trials=20)
    assert [json.dumps(config) for config in configs(resumed)[:12]] == list(journal)
    assert configs(search(total, WIDE, trials=20, seed=1)) != configs(resumed)


def test_new_process_agrees_stays_quiet_and_imports_optuna_late():
    space = """{"kind": {"a", "bb", "ccc", "dddd", "eeeee", "ffffff"}, "x": range(1, 30), "y": range(1, 30)}"""
    call = f"""search(lambda c: len(c["kind"]) / (c["x"] % 7) + c["y"], {space}, trials=25, seed=3).trials"""
    program = f"import sys; from foretune.autotune import search; assert 'optuna' not in sys.modules; print({call})"
    threads = "2" if os.environ.get("OPENBLAS_NUM_THREADS") == "1" else "1"
    unlike_ours = os.environ | {"PYTHONHASHSEED": "12345", "OPENBLAS_NUM_THREADS": threads}
    ran = subprocess.run([sys.executable, "-c", program], env=unlike_ours, capture_output=True, text=True, check=True)
    assert (ran.stdout, ran.stderr) == (f"{eval(call)}\n", "")
    assert ran.stdout.count("Trial(") == 25


def test_users_own_optuna_study_still_logs(monkeypatch):
    logged = io.StringIO()
    monkeypatch.setattr(logging.getLogger("optuna"), "handlers", [logging.StreamHandler(logged)])
    optuna.logging.set_verbosity(logging.INFO)
    search(total, SMALL)
    assert not logged.getvalue()
    optuna.create_study()
    assert "A new study" in logged.getvalue()


def test_start_configs_come_first_once_each_and_unusable_ones_are_skipped():
    start = [
        {"threads": 3, "width": 8},
        {"threads": 4, "width": 64},
        {"threads": 2.0, "width": 32, "retired": 1},
        {"threads": 2, "width": 32},
        {},
        {"threads": 4},
    ]
    result = search(total, SMALL, 2, valid=lambda c: c["threads"] * c["width"] <= 64, start=iter(start))
    assert configs(result)[0] == {"threads": 2, "width": 32}
    assert configs(result)[1] in [{"threads": 4, "width": 8}, {"threads": 4, "width": 16}]


def test_partial_start_is_completed_in_a_large_space():
    given = dict.fromkeys("abcde", 7)
    result = search(total, WIDE, 1, valid=lambda config: config["f"] == 3, start=[given])
    assert result.best == {**given, "f": 3}


def test_start_from_json_matches_a_tuple():
    space = {"tile": [(m, n) for m in range(9) for n in range(9)]}
    assert search(lambda config: 1, space, 1, start=[{"tile": [4, 2]}]).best == {"tile": (4, 2)}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"measure": 3}, "measure is"),
        ({"space": [{"a": 1}]}, "space is a list"),
        ({"space": {"a": []}}, '"a" has no values'),
        ({"space": {"a": "xyz"}}, "give a list"),
        ({"space": {"a": 4}}, "give a list"),
        ({"space": {1: [1]}}, "must be a string"),
        ({"trials": 0}, "trials is"),
        ({"trials": 2.5}, "trials is"),
        ({"trials": True}, "trials is"),
        ({"seed": -1}, "seed is"),
        ({"seed": None}, "seed is"),
        ({"valid": True}, "valid is"),
        ({"valid": lambda config: False}, "allows no config"),
        ({"valid": lambda config: config["typo"]}, "valid raised .*KeyError"),
        ({"start": {"threads": 1}}, "list of configs"),
        ({"start": [1]}, "list of configs"),
    ],
)
def test_bad_argument_gets_a_usage_error(arguments, message):
    with pytest.raises(UsageError, match=message):
        search(**{"measure": total, "space": SMALL, **arguments})
