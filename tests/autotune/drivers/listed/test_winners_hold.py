"""Winners that a busy machine can't decide, and `check --measure`, which finds those that lose all the same."""

import json
import shlex
from dataclasses import replace

import pytest

from foretune.autotune.drivers.listed.agenda import Agenda
from foretune.kernels.backends.cpu.host import host_model
from foretune.kernels.configs.config_file import save_entries
from foretune.kernels.configs.entry import Entry
from foretune.kernels.problem import Problem
from support.problems import problem_of
from support.tuning import saved

pytestmark = pytest.mark.usefixtures("in_process")

# A run takes about 12 samples for its first looks, and 20 to 60 for each race.
STRETCHES = [(first, first + length) for first in range(0, 100, 9) for length in (15, 40)]


def winner_after(script, tune, config_dir, times, **fields):
    for path in config_dir.glob("*.json"):
        path.unlink()
    script.write(times, noise=0.01, **fields)
    result = tune().result
    return result["config"]["block"], result["use"]


def test_stretch_that_slows_the_default_anywhere_in_a_run_makes_no_slower_winner(script, tune, config_dir):
    times = {1: 100, 2: 108, 3: 120, 4: 180, "torch": 150}
    for stretch in [*STRETCHES, *((first, 10**6) for first in (3, 12, 30))]:
        assert winner_after(script, tune, config_dir, times, busy=(*stretch, {1: 3})) == (1, "kernel"), stretch


def test_stretch_that_covers_a_whole_problem_is_caught_later_in_the_run(script, tune, config_dir, monkeypatch):
    times, record = {1: 100, 2: 150, 3: 160}, Agenda.record

    def then_quiet(*arguments):
        script.write(times)
        return record(*arguments)

    monkeypatch.setattr(Agenda, "record", then_quiet)
    assert winner_after(script, tune, config_dir, times, busy=(0, 10**6, {1: 3})) == (1, "kernel")
    assert [entry.config for entry in saved(config_dir)] == [{"block": 1}]


def test_winner_that_is_passed_over_for_a_slowdown_leaves_a_coarse_entry_and_a_warning(script, tune):
    script.write({1: 100, 2: 60}, busy=(3, 10**6, {1: 2, 2: 2}))
    ran = tune()
    assert (ran.result["config"], ran.result["coarse"], "too noisy" in ran.err) == ({"block": 1}, True, True)


@pytest.mark.parametrize(
    ("times", "busy"), [({1: 100, 2: 50}, (12, 52, {2: 3})), ({1: 100, "torch": 50}, (0, 30, {"torch": 4}))]
)
def test_good_entry_on_file_outlasts_a_stretch_that_slows_it(script, tune, times, busy):
    script.write(times)
    tune()
    script.write(times, busy=busy)
    assert tune().result["status"] == "kept"


def test_stretch_in_one_race_does_not_cost_the_true_winner_its_place(script, tune, config_dir):
    for first in range(9, 60, 5):
        busy = first, first + 8, {2: 3}
        assert winner_after(script, tune, config_dir, {1: 100, 2: 80, 3: 95}, busy=busy)[0] == 2, first


def test_stretch_that_slows_our_kernels_sends_no_call_to_a_slower_torch(script, tune, config_dir):
    for stretch in ((0, 40), (24, 114), (6, 10**6)):
        times, busy = {1: 100, 2: 115, "torch": 150}, (*stretch, {1: 2, 2: 2})
        assert winner_after(script, tune, config_dir, times, busy=busy) == (1, "kernel"), stretch


def test_entry_on_file_stays_when_its_challenger_wins_only_once(script, tune):
    script.write({1: 200, 2: 100, 3: 115})
    tune()
    script.write({1: 200, 2: 100, 3: 115}, busy=(0, 25, {2: 2}))
    assert tune().result["status"] == "kept"


class TestMeasure:
    @pytest.fixture
    def check(self, cli):
        def run():
            ran = cli("check", "--measure", "--json")
            return ran.status, json.loads(ran.out)

        return run

    @pytest.mark.parametrize(
        ("before", "after", "cause"),
        [
            ({1: 20, 2: 10}, {1: 20, 2: 36}, "1.80x as long as with the default config, block=1"),
            ({1: 20, 2: 10, "torch": 30}, {1: 20, 2: 10, "torch": 8}, "1.25x as long as with torch"),
            ({1: 20, 2: 10, "torch": 5}, {1: 20, 2: 10, "torch": 15}, "1.50x as long as with its own config, block=2"),
        ],
    )
    def test_entry_that_loses_fails_and_the_printed_command_mends_it(
        self, script, tune, cli, check, before, after, cause
    ):
        script.write(before)
        tune()
        status, result = check()
        assert (status, result["entries_measured"]) == (0, 1)
        script.write(after)
        status, result = check()
        (fault,) = result["faults"]
        assert (status, fault["kind"], cause in fault["message"]) == (1, "slower", True)
        assert cli(*shlex.split(fault["mend"])[1:]).status == check()[0] == 0

    @pytest.mark.parametrize("after", [[40] * 17 + [10], 20.4])
    def test_loss_in_one_pass_or_within_the_noise_is_no_fault(self, script, tune, check, monkeypatch, after):
        script.write({1: 20, 2: 10})
        tune()
        script.write({1: 20, 2: after})
        # From the second pass on the machine is quiet.
        monkeypatch.setattr(
            "foretune.autotune.drivers.listed.audit.say", lambda line: after == 20.4 or script.write({1: 20, 2: 10})
        )
        assert check()[0] == 0

    def test_entry_that_gives_a_wrong_result_fails_and_a_broken_default_does_not(self, script, tune, check):
        script.write({1: 20, 2: 10})
        tune()
        script.write({1: 20, 2: 10}, faults={"verify 1": "error"})
        assert check()[0] == 0
        script.write({1: 20, 2: 10}, faults={"verify 2": "wrong"})
        assert [fault["kind"] for fault in check()[1]["faults"]] == ["failed"]

    def test_options_narrow_what_is_measured(self, script, tune, cli):
        script.write({1: 20})
        tune("--shape", 1, "--shape", 2)
        assert "measured: 1," in cli("check", "--measure", "--op", "scripted", "--shape", 2).out
        assert cli("check", "--op", "scripted").status == 2

    def test_folder_with_nothing_for_this_device_does_not_pass(self, script, tune, cli, config_dir):
        script.write({1: 20})
        tune()
        (entry,), (path,) = saved(config_dir), config_dir.glob("*.json")
        path.unlink()
        save_entries(config_dir, replace(host_model(), name="Another"), [entry])
        ran = cli("check", "--measure")
        assert (ran.status, "no entry can be measured on this machine" in ran.err) == (1, True)


def test_search_starts_from_every_file_at_hand_whatever_form_its_key_has(script, tune, config_dir, tmp_path):
    script.write({block: 100 - block for block in range(1, 60)})
    here, problem = host_model(), Problem("scripted", "float32", (100,))
    for block in range(11, 17):
        save_entries(config_dir, replace(here, name=f"Device {block}"), [Entry(problem, {"block": block})])
    in_a_program = problem_of("scripted", "float32:+numel+grid", (100, 128, 1))
    save_entries(tmp_path / "out", here, [Entry(in_a_program, {"block": 17})])
    tune("--trials", 8, "--out", tmp_path / "out")
    assert sorted(map(int, script.blocks("verify"))) == [1, *range(11, 18)]


def test_search_stops_early_unless_the_trials_are_given(script, tune):
    script.write({block: 10 + abs(block - 20) for block in range(1, 400)}, as_space=True)
    result = tune().result
    assert (result["config"], result["trials"] < 80) == ({"block": 20}, True)
    assert tune("--trials", 90).result["trials"] == 90
