"""Tuning across sizes: rules, ranges and budgets, on a kernel whose time is a line in the size for each block."""

import itertools
import json
from dataclasses import replace

import pytest

from foretune.autotune.arguments import duration, parse_range
from foretune.autotune.cli import main
from foretune.autotune.drivers.listed.agenda import Agenda
from foretune.autotune.selection import Selection, grid
from foretune.autotune.session import budget
from foretune.kernels.configs.config_file import read_config_file, render_config_file
from foretune.kernels.configs.entry import Entry
from foretune.kernels.configs.size_range import SizeRange
from foretune.kernels.errors import ForetuneWarning
from foretune.kernels.problem import Kind, Problem
from support.tuning import TUNE_SCRIPTED, saved

pytestmark = pytest.mark.usefixtures("in_process")

KEY = Kind("scripted", "float32")
# Block 1 wins up to a size of 100, and block 2 from there on.
TIMES, SLOPES = {1: 10, 2: 100, 3: 200}, {1: 1.0, 2: 0.1, 3: 1.0}


def shapes(*sizes):
    return [word for size in sizes for word in ("--shape", size)]


def the_file(folder):
    (path,) = folder.glob("*.json")
    return read_config_file(path)


def blocks(rule):
    return {config["block"] for config in rule.configs}


class TestRule:
    def test_each_winner_is_timed_at_the_other_sizes(self, script, tune, config_dir):
        script.write(TIMES, slopes=SLOPES)
        ran = tune(*shapes(10, 1000))
        rule = the_file(config_dir).rules[KEY]
        assert (ran.status, blocks(rule), rule.kernel_hash) == (0, {1, 2}, "first")
        assert {shape: sorted(row) for shape, row in rule.times.items()} == {(10,): [1, 5.05], (1000,): [1, 5.05]}

    def test_progress_counts_every_kernels_comparisons_before_the_first(self, script, tune):
        script.write(TIMES, slopes=SLOPES)
        lines = tune(*shapes(10, 1000), "--dtype", "float32,float16").err.splitlines()
        assert [line.split()[0] for line in lines if line.endswith(": compared")] == [f"[{n}/10]" for n in range(7, 11)]

    def test_one_size_gives_no_rule_and_a_later_one_measures_only_what_is_new(self, script, tune, config_dir):
        script.write(TIMES, slopes=SLOPES)
        tune(*shapes(10))
        assert not the_file(config_dir).rules
        tune(*shapes(1000))
        script.log.unlink()
        tune(*shapes(20))
        assert {shape for shape, *_ in script.steps("open")} == {20}
        assert [*the_file(config_dir).rules[KEY].times] == [(10,), (20,), (1000,)]

    def test_tuning_again_leaves_the_file_alone(self, script, tune, config_dir):
        script.write(TIMES, slopes=SLOPES, noise=0.002)
        tune(*shapes(10, 1000))
        before = the_file(config_dir).path.read_bytes()
        assert [result["status"] for result in tune(*shapes(10, 1000)).results] == ["kept"] * 2
        assert the_file(config_dir).path.read_bytes() == before

    def test_tuning_again_renews_times_that_were_far_off(self, script, tune, config_dir):
        for slope in (1.0, 2.0):
            script.write(TIMES, slopes=SLOPES | {1: slope})
            tune(*shapes(10, 1000))
        assert sorted(the_file(config_dir).rules[KEY].times[1000,]) == [1, 10.05]

    def test_winner_that_is_wrong_at_any_size_is_not_kept(self, script, tune, config_dir):
        script.write(TIMES, slopes=SLOPES, faults={"20 verify 2": "wrong"})
        tune(*shapes(10, 20, 1000))
        assert [entry.config["block"] for entry in saved(config_dir)] == [1, 1, 2]
        assert blocks(the_file(config_dir).rules[KEY]) == {1}

    def test_winner_that_is_first_found_wrong_in_the_comparison_is_not_kept_either(self, script, tune, config_dir):
        script.write(TIMES, slopes=SLOPES)
        tune(*shapes(10))
        script.write(TIMES, slopes=SLOPES, faults={"10 verify 2": "wrong"})
        assert "1 config rejected (wrong)" in tune(*shapes(1000)).err
        assert blocks(the_file(config_dir).rules[KEY]) == {1}

    def test_missing_renews_a_stale_rule_and_keeps_its_range(self, script, tune, config_dir):
        script.write(TIMES, slopes=SLOPES)
        tune("--shape", "10..1000")
        script.write({1: 10, 2: 5, 3: 200}, hash="second")
        tune("--missing", *shapes(10, 1000))
        rule = the_file(config_dir).rules[KEY]
        assert (rule.kernel_hash, blocks(rule), rule.ranges) == ("second", {2}, (SizeRange((10,), (1000,)),))


class TestRange:
    def test_sizes_are_added_where_the_winner_changes(self, script, tune, config_dir):
        script.write(TIMES, slopes=SLOPES)
        assert tune("--shape", "1..4K").status == 0
        sizes = [entry.problem.shape[0] for entry in saved(config_dir)]
        assert sizes == [1, 4, 16, 64, 91, 108, 128, 256, 1024, 4096]
        assert the_file(config_dir).rules[KEY].ranges == (SizeRange((1,), (4096,)),)
        assert tune("--shape", "1..4K", "--missing").results == []

    def test_two_runs_at_once_keep_both_their_ranges(self, script, tune, config_dir, monkeypatch):
        script.write(TIMES, slopes=SLOPES)
        take = Agenda.take

        def after_another_run(agenda):
            monkeypatch.setattr(Agenda, "take", take)
            assert main([*TUNE_SCRIPTED, "--shape", "1K..4K"]) == 0
            return take(agenda)

        monkeypatch.setattr(Agenda, "take", after_another_run)
        assert tune("--shape", "1..16").status == 0
        assert [*map(str, the_file(config_dir).rules[KEY].ranges)] == ["1..16", "1024..4096"]

    @pytest.mark.parametrize(("old", "new"), [('"order": [', '"order": [9, '), ('["1..16"', '["1..16", "1...9"')])
    def test_ranges_of_a_malformed_rule_are_kept_or_named(self, script, tune, cli, config_dir, old, new):
        script.write(TIMES, slopes=SLOPES)
        tune("--shape", "1..16")
        path = the_file(config_dir).path
        path.write_text(path.read_text().replace(old, new))
        ran = cli("tune", "--missing", "--device", "cpu")
        assert [*map(str, the_file(config_dir).rules[KEY].ranges)] == ["1..16"]
        assert ('had the range "1...9"' in ran.err) == ("1...9" in new)

    def test_range_is_given_up_if_its_largest_size_fails(self, script, tune, config_dir):
        script.write(TIMES, faults={"4096 open 0": "memory"})
        ran = tune("--shape", "1..4K")
        assert (ran.status, saved(config_dir)) == (1, [])
        assert "range 1..4096 of scripted float32 was given up" in ran.err

    def test_range_with_a_hole_does_not_count_as_tuned(self, script, tune, config_dir):
        script.write(TIMES, faults={"64 open 0": "memory"})
        assert tune("--shape", "1..4K").status == 1
        assert the_file(config_dir).rules[KEY].ranges == ()

    def test_any_axis_may_be_a_range_and_is_stored_as_the_ops_shapes_are(self):
        assert parse_range("(1 .. 2K, 8, 3..4)") == SizeRange((1, 8, 3), (2048, 8, 4))
        assert grid(parse_range("1..20x3..4")) == [(m, n) for m in (1, 4, 20) for n in (3, 4)]
        selection = Selection.parse(["relu"], ["bf16"], ["1..512x576", "5..5"])
        assert selection.stored_ranges() == [(Kind("relu", "bfloat16"), SizeRange((576,), (294912,)))]
        assert [selection.admits(Problem("relu", "bfloat16", (n,))) for n in (5, 6, 1000)] == [True, False, True]

    def test_end_that_looks_like_one_number_in_groups_gets_a_warning(self):
        with pytest.warns(ForetuneWarning, match="did you mean 2500"):
            Selection.parse(["relu"], None, ["1..2,500"])

    @pytest.mark.parametrize(
        ("shape", "message"),
        [
            ("512..1x8x8", "reversed, and so holds no size; did you mean 1..512?"),
            ("..512x8x8", "lacks an end"),
            ("1..x8x8", "lacks an end"),
            ("0..4x8x8", "no elements"),
            ("1..2..3x8x8", "malformed"),
            ("1-512x8x8", "as in 1..512"),
            ("1:512x8x8", "as in 1..512"),
            ("1...512x8x8", "as in 1..512"),
            ("1..1,024x8", "write 1024"),
            ("1..512", "m x k x n|[m, k, n]|axes"),
            ("1..4Kx1..4Kx1..4K", "takes 343 sizes"),
            ("1..1Gx4096x4096", "too large for this CPU"),
        ],
    )
    def test_bad_range_is_refused_before_any_tuning(self, cli, config_dir, shape, message):
        ran = cli("tune", "--device", "cpu", "--op", "linear", f"--shape={shape}")
        assert (ran.status, saved(config_dir)) == (2, [])
        assert any(part in ran.err for part in message.split("|"))


class TestBudget:
    @pytest.fixture(autouse=True)
    def _clock(self, script, monkeypatch):
        """Checking a candidate takes a second, and nothing else takes any time."""
        script.write({block: 100 - 3 * block for block in range(1, 21)})
        monkeypatch.setattr(budget, "now", lambda: len(script.steps("verify")))

    def test_all_problems_are_covered_before_any_is_searched_in_full(self, script, tune, config_dir):
        ran = tune(*shapes(1, 2, 3), "--budget", "1h")
        assert [shape for shape, *_ in script.steps("verify")][:15] == [2] * 5 + [3] * 5 + [1] * 5
        assert len(set(script.steps("verify"))) == len(script.steps("verify")) == 60
        assert [(entry.config["block"], entry.is_coarse) for entry in saved(config_dir)] == [(20, False)] * 3
        assert [result["status"] for result in ran.results] == ["new"] * 3
        assert "s left)" in ran.err
        assert "budget is spent" not in ran.err

    def test_run_ends_on_time_and_says_what_is_left_and_later_ones_go_on(self, script, tune, config_dir):
        ran = tune(*shapes(1, 2, 3, 4), "--budget", "6s")
        left = json.loads(ran.out)["files"][0]["left"]
        assert ran.status == 0
        assert budget.now() <= 3
        assert len(left["untuned"]) + len(saved(config_dir)) == 4
        assert f"not tuned ({len(left['untuned'])}): scripted" in ran.err
        assert len(left["coarse"]) == len(saved(config_dir)) > 0
        assert "budget is spent" not in tune(*shapes(1, 2, 3, 4), "--budget", "1h").err
        assert len(set(script.steps("verify"))) == len(script.steps("verify")) == 80
        assert tune(*shapes(1, 2, 3, 4), "--budget", "1h").results == []

    def test_budget_leaves_time_to_start_and_end(self):
        assert [budget.deadline_of(seconds) for seconds in (4, 20, 600)] == [2, 15, 595]

    def test_budget_too_small_for_anything_says_so(self, tune, monkeypatch):
        monkeypatch.setattr(budget, "now", itertools.count().__next__)
        assert "nothing was finished" in tune("--budget", "1s").err

    def test_rule_too_long_for_one_budget_is_learned_over_several(self, script, tune, config_dir, monkeypatch):
        script.write(TIMES, slopes=SLOPES)
        sizes = shapes(10, 20, 40, 400, 1000, 2000)
        tune(*sizes)
        file = the_file(config_dir)
        file.path.write_bytes(render_config_file(replace(file, rules={})))
        monkeypatch.setattr(budget, "now", lambda: 3 * len(script.steps("open")))
        ended = ["rules not learned" not in tune(*sizes, "--budget", "13s").err for _ in range(3)]
        assert (ended[0], ended[-1]) == (False, True)
        assert the_file(config_dir).rules[KEY].times == file.rules[KEY].times

    def test_rules_that_need_no_timing_are_not_fitted_past_the_deadline(self, script, tune, config_dir, monkeypatch):
        script.write({1: 10})
        problems = (*shapes(1, 2), "--dtype", "all")
        tune(*problems)
        file = the_file(config_dir)
        file.path.write_bytes(render_config_file(replace(file, rules={})))
        monkeypatch.setattr(budget, "now", lambda: 100 * len(the_file(config_dir).rules))
        assert "rules not learned (2)" in tune(*problems, "--budget", "1m").err
        assert len(the_file(config_dir).rules) == 1

    def test_missing_finishes_a_coarse_entry(self, tune, config_dir):
        tune("--budget", "11s")
        assert saved(config_dir)[0].is_coarse
        tune("--missing")
        assert [(entry.config["block"], entry.is_coarse) for entry in saved(config_dir)] == [(20, False)]

    def test_rest_goes_to_the_problem_that_is_called_most(self, script, tune, tmp_path):
        problems = [
            {"op": "scripted", "dtype": "float32", "shape": [size], "calls": calls}
            for size, calls in ((10, 5), (100, 50), (10**7, 1))
        ]
        (workload := tmp_path / "workload.json").write_text(json.dumps({"format": 1, "problems": problems}))
        tune("--workload", workload, "--budget", "1h")
        assert list(dict.fromkeys(shape for shape, *_ in script.steps("verify")[15:])) == [100, 10, 10**7]

    def test_problem_where_torch_is_out_of_reach_comes_last(self):
        lost, close, won = (
            Entry(Problem("relu", "float32", (n,)), {}, use, time_us, 100.0, 50.0)
            for n, use, time_us in ((1, "torch", 100.0), (2, "torch", 52.0), (3, "kernel", 48.0))
        )
        assert budget.by_possible_gain([lost, close, won], {}) == [close.problem, won.problem, lost.problem]

    def test_every_op_gets_a_problem_before_any_gets_two(self):
        problems = Selection.parse(["all"], None, None).problems()
        ordered, ops = budget.breadth_first(problems), {problem.op for problem in problems}
        assert {problem.op for problem in ordered[: len(ops)]} == ops
        assert {problem.kind for problem in ordered[: 3 * len(ops)]} == {problem.kind for problem in problems}

    def test_budget_needs_a_unit(self, cli):
        assert [duration(text) for text in ("90s", "10m", "1h30min", "1.5 m")] == [90, 600, 5400, 90]
        assert [duration(text) for text in ("30sec", "2 minutes", "1hr 5mins", ".5h")] == [30, 120, 3900, 1800]
        for text in ("10", "0s", "-1m", "1d", "10ms", ""):
            ran = cli("tune", "--op", "relu", f"--budget={text}")
            assert (ran.status, "give a time with its unit" in ran.err) == (2, True)


def test_stale_entry_does_not_win_a_tie_against_the_default(script, tune, config_dir):
    script.write({1: 100, 2: 50})
    tune()
    script.write({1: 100, 2: 102})
    assert tune().result["config"] == {"block": 2}
    script.write({1: 100, 2: 102}, hash="second")
    assert tune().result["config"] == {"block": 1}
