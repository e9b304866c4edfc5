"""The tuning loop, on a kernel whose times and faults are scripted."""

import pytest

from foretune.kernels.configs.config_file import read_config_file
from support.tuning import saved

pytestmark = pytest.mark.usefixtures("in_process")


def test_entry_has_the_winner_and_its_rivals_times(script, tune, config_dir):
    script.write({1: 20, 2: 10, 3: 15, "torch": 40})
    assert tune().status == 0
    (entry,) = saved(config_dir)
    assert (entry.config, entry.use, entry.kernel_hash) == ({"block": 2}, "kernel", "first")
    assert (entry.time_us, entry.default_us, entry.torch_us) == (10, 20, 40)


@pytest.mark.parametrize("reading", range(8))
def test_one_lucky_reading_does_not_win(script, tune, reading):
    script.write({1: 30, 2: [12] * reading + [5, 12], 3: 10})
    assert tune().result["config"] == {"block": 3}


def test_candidate_first_seen_on_a_busy_machine_still_wins(script, tune):
    script.write({1: [10, 10, 10, 30, 30, 10], 2: [24, 24, 8]})
    assert tune().result["config"] == {"block": 2}


def test_each_config_of_a_small_space_is_measured_once(script, tune):
    script.write({block: 10 + block for block in range(1, 13)})
    assert tune("--trials", 50).result["trials"] == 12
    assert sorted(map(int, script.blocks("verify"))) == list(range(1, 13))


def test_trials_and_the_validity_rule_bound_the_search(script, tune):
    script.write({block: 10 + abs(block - 20) for block in range(1, 60)}, as_space=True)
    tune("--trials", 9)
    measured = set(map(int, script.blocks("verify")))
    assert len(measured) == 9
    assert all(block % 3 for block in measured)


def test_clearly_slow_candidate_is_abandoned_after_two_samples(script, tune):
    script.write({1: 10, 2: 100})
    tune()
    assert (script.blocks("sample") + script.blocks("race")).count("2") == 2


def test_dropped_candidate_is_never_run_and_costs_no_trial(script, tune):
    script.write({1: 10, 2: 1, 3: 5}, spills=[2])
    ran = tune("--trials", 2)
    assert script.blocks("verify") == ["1", "3"]
    assert ran.result["failures"] == [{"config": {"block": 2}, "kind": "dropped", "cause": "it spills"}]


def test_wrong_candidate_is_never_timed(script, tune):
    script.write({1: 10, 2: 1}, faults={"verify 2": "wrong"})
    ran = tune()
    assert ran.result["config"] == {"block": 1}
    assert "2" not in script.blocks("sample")
    assert "1 config rejected (wrong)" in ran.err


@pytest.mark.parametrize("step", ["race", "confirm"])
def test_finalist_that_fails_late_gives_way_to_the_next(script, tune, step):
    script.write({1: 20, 2: 1, 3: 10}, faults={f"{step} 2": "wrong"})
    assert tune().result["config"] == {"block": 3}


def test_broken_default_leaves_an_entry_without_its_time(script, tune):
    script.write({1: 1, 2: 10}, faults={"verify 1": "error"})
    result = tune().result
    assert result["config"] == {"block": 2}
    assert "default_us" not in result


def test_when_every_candidate_fails_the_causes_are_given_and_no_entry_is_written(script, tune, config_dir):
    script.write({1: 1, 2: 1, 3: 1}, faults={"verify 1": "wrong", "verify 2": "wrong", "verify 3": "error"})
    ran = tune()
    assert ran.status == 1
    assert "2 x wrong: element 7 is 1, not 2; 1 x error: ValueError: no such tile" in ran.err
    assert saved(config_dir) == []


@pytest.mark.parametrize("fault", ["7 open 0", "7 race torch"])
def test_failed_problem_does_not_stop_the_others(script, tune, config_dir, fault):
    script.write({1: 1, "torch": 2}, faults={fault: "error"})
    assert tune("--shape", 7, "--shape", 8).status == 1
    assert [entry.problem.shape for entry in saved(config_dir)] == [(8,)]


@pytest.mark.parametrize(
    ("torch_us", "host", "use"),
    [
        (8, None, "torch"),
        (9.95, None, "kernel"),
        (12, {1: 20, "torch": 5}, "torch"),
        (12, {1: 9, "torch": 5}, "kernel"),
        (8, {1: 11, "torch": 15}, "kernel"),
    ],
)
def test_calls_go_to_torch_only_if_it_is_faster_with_host_cost_counted(script, tune, torch_us, host, use):
    script.write({1: 10, "torch": torch_us}, **({"host": host} if host else {}))
    result = tune().result
    assert (result["use"], result["config"], result["time_us"]) == (use, {"block": 1}, 10)


def test_calls_stay_with_our_kernel_where_the_way_to_torch_costs_more_than_it_saves(script, tune):
    script.write({1: 3, "torch": 2.4, "fallback": 4})
    result = tune().result
    assert (result["use"], result["torch_us"]) == ("kernel", 2.4)


@pytest.mark.parametrize("again", [{1: 20, 2: 11, 3: 10.8, "torch": 40}, {1: 20, 2: 10, 3: 15, "torch": 9.9}])
def test_entry_that_holds_its_own_is_left_untouched(script, tune, config_dir, again):
    script.write({1: 20, 2: 10, 3: 15, "torch": 40})
    tune()
    (path,) = config_dir.iterdir()
    before = path.read_bytes()
    script.write(again)
    assert tune().result["status"] == "kept"
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("times", "fields", "expected"),
    [
        ({1: 20, 2: 10, 3: 8}, {}, {"config": {"block": 3}}),
        ({1: 20, 2: 10, 3: 9.9}, {"hash": "second"}, {"config": {"block": 2}, "kernel_hash": "second"}),
        ({1: 20, 3: 15}, {}, {"config": {"block": 3}}),
        ({1: 20, 2: 10}, {"faults": {"verify 2": "wrong"}}, {"config": {"block": 1}}),
        ({1: 20, 2: 10, "torch": 5}, {}, {"use": "torch"}),
    ],
)
def test_entry_that_is_beaten_stale_or_broken_is_replaced(script, tune, config_dir, times, fields, expected):
    script.write({1: 20, 2: 10, 3: 15})
    tune()
    script.write(times, **fields)
    assert tune().result["status"] == "changed"
    assert vars(saved(config_dir)[0]).items() >= expected.items()


@pytest.mark.parametrize(("noise", "is_warned"), [(0.01, False), (0.9, True)])
def test_noisy_device_is_warned_of(script, tune, noise, is_warned):
    script.write(dict.fromkeys(range(1, 9), 10_000), noise=noise)
    assert ("too noisy" in tune().err) == is_warned


def test_remark_reaches_the_user(script, tune):
    script.write({1: 1}, remark="checked against the default config")
    assert "note: scripted: checked against the default config" in tune().err


def test_config_that_ends_the_worker_is_on_record_though_the_search_never_returns_to_it(script, tune, config_dir):
    faults = {f"verify {block}": "illegal" for block in range(2, 1000, 2)}
    script.write({block: 10 + abs(block - 700) for block in range(1, 1000)}, faults=faults)
    failures = tune("--trials", 20).result["failures"]
    crashers = {int(block) for block in script.blocks("verify") if f"verify {block}" in faults}
    assert len(crashers) > 1
    assert {each["config"]["block"] for each in failures} == crashers
    (path,) = config_dir.glob("*.json")
    assert {each.config["block"] for each in read_config_file(path).rejections} == crashers
