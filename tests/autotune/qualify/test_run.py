"""The qualifying run, with scripted jobs on a scripted clock."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from recording import read_recording

from foretune.autotune.benchmarks.harness import Bench, Case
from foretune.autotune.processes.jobs import Ended
from foretune.autotune.qualify import run, work
from foretune.autotune.qualify.progress import item_of
from foretune.autotune.qualify.report import ITEMS
from foretune.autotune.selftest.checks import Outcome
from foretune.kernels.configs.config_file import read_config_file
from foretune.kernels.ops import all_ops, get_op
from foretune.kernels.ops.activations import ACTIVATIONS

SCRIPT = Path(__file__).parents[3] / "scripts" / "qualify_device.py"
SMALL = ("--op", "relu", "--dtype", "bfloat16")
DONE = Ended("done")
SIDE = {"configs_chosen_by": "Foretune", "first_step_s": 2.0, "configs_timed": 0}


def bandwidth(job, of_copy=0.97):
    labels = dict(zip(("op", "dtype", "shape"), job.name.split()[1:], strict=False))
    figures = {"time_us": 90.0, "of_copy": of_copy} | ({"vs_compiled": 1.25} if "compile" in job.name else {})
    return {"row": labels | figures | {"source": "exact", "config": {"threads": 256}}}


def program(vs_triton=1.02):
    return {"rows": [SIDE, SIDE], "vs_triton": vs_triton, "noise": 0.01, "is_slower": vs_triton < 0.99}


def all_well(job):
    match item_of(job.name):
        case "selftest":
            return [{"passed": {job.name.split()[1]: 1}}, DONE]
        case "bandwidth":
            return [bandwidth(job), DONE]
        case "space":
            return [{"problem": "it", "config": job.run.args[1].as_dict()}, {"time_ms": 2.0, "stdev_ms": 0.1}, DONE]
        case "program":
            return [program(), DONE]
    return [DONE]


def but(item, answers):
    return lambda job: answers(job) if item_of(job.name) == item else all_well(job)


@pytest.fixture
def qualify(tmp_path, monkeypatch):
    """`answers(job)` stands in for what a child process finds, and `seconds(job)` for how long that takes."""
    pytest.importorskip("triton")
    from support.recording_driver import interpreting

    def call(answers, *options, seconds=lambda job: 0, device="cuda:0"):
        clock, steps = [0.0], []

        def run_jobs(jobs, imports, processes, deadline):
            steps.append((processes, ran := []))
            for job in jobs:
                clock[0] += seconds(job) / processes
                if clock[0] > deadline:
                    clock[0] = deadline
                    yield job, Ended("out of time")
                    return
                ran.append(job.name)
                yield from ((job, finding) for finding in answers(job))

        monkeypatch.setattr(run, "run_jobs", run_jobs)
        monkeypatch.setattr(run, "time", SimpleNamespace(monotonic=lambda: clock[0]))
        monkeypatch.setattr(run, "_SAVING_SECONDS", 1000)
        monkeypatch.setattr(run, "processes_for", lambda device: 12)
        monkeypatch.setattr(run, "parse_device", lambda text: torch.device(device))
        with mock.patch.dict(os.environ), mock.patch("signal.signal"), interpreting():
            status = run.main(SCRIPT, 0.0, ["--out", str(tmp_path), *options])
        report = json.loads((tmp_path / "report.json").read_text())
        assert read_config_file(tmp_path / report["config_file"]).device.backend == "cuda"
        ran = [name for _, names in steps for name in names]
        page = (tmp_path / "report.md").read_text()
        report["items"] = {row["item"]: row["status"] for row in report["items"]}
        return SimpleNamespace(status=status, report=report, page=page, ran=ran, steps=steps, seconds=clock[0])

    return call


def test_run_passes_when_everything_ran_and_states_each_goal_beside_its_figure(qualify):
    result = qualify(all_well, *SMALL)
    assert (result.status, result.report["verdict"]) == (0, "passed")
    assert [goal["verdict"] for goal in result.report["goals"]] == ["met", "met"]
    lines = result.page.splitlines()
    assert any("95% of a copy" in line and "97.0%" in line for line in lines)
    assert any("no slower" in line and "1.020x" in line for line in lines)
    assert "1.25x" in result.page


@pytest.mark.parametrize(
    ("answers", "verdicts"),
    [
        (but("bandwidth", lambda job: [bandwidth(job, 0.94 if "gelu" in job.name else 0.99), DONE]), ["missed", "met"]),
        (but("bandwidth", lambda job: [bandwidth(job, 0.5 if "sum" in job.name else 0.99), DONE]), ["met", "met"]),
        (but("program", lambda job: [program(0.9), DONE]), ["met", "missed"]),
        (but("program", lambda job: [{"rows": [SIDE]}, Ended("out of time")]), ["met", "not measured"]),
    ],
)
def test_goal_is_met_only_if_every_figure_that_it_covers_is(qualify, answers, verdicts):
    result = qualify(answers, *SMALL, "--op", "gelu,sum")
    assert [goal["verdict"] for goal in result.report["goals"]] == verdicts


def test_default_budget_has_room_for_every_item_and_family_and_nothing_runs_beside_a_timing(qualify):
    costs = {"selftest": 20, "compiling": 25, "tuning": 80, "bandwidth": 4, "space": 0.3, "program": 100}
    result = qualify(all_well, seconds=lambda job: costs[item_of(job.name)])
    assert result.seconds <= 540
    assert result.report["items"] == dict.fromkeys(ITEMS, "done")
    families = {op.family for op in all_ops()} - {"attention"}  # That has no GPU template.
    assert {each["family"]: each["verdict"] for each in result.report["families"]} == dict.fromkeys(families, "passed")
    measured = {name.split()[1] for name in result.ran if name.endswith("torch.compile")}
    assert {op.family for op in all_ops() if op.name in measured} == families
    assert {f"bandwidth {name} bfloat16 {2**26}" for name in ACTIVATIONS} <= set(result.ran)
    assert "space linear bfloat16 16384x4096x4096" in next(name for name in result.ran if item_of(name) == "space")
    together = {item_of(name) for processes, names in result.steps if processes > 1 for name in names}
    assert together == {"selftest", "compiling"}


def test_short_run_has_some_of_each_item(qualify):
    result = qualify(all_well, "--budget", "100", seconds=lambda job: 8)
    assert {item_of(name) for name in result.ran} >= set(ITEMS)
    assert (result.status, result.report["verdict"], result.seconds <= 100) == (0, "incomplete", True)


@pytest.mark.parametrize("item", ITEMS)
def test_crash_in_one_item_fails_the_run_and_no_other_item(qualify, item):
    result = qualify(but(item, lambda job: [Ended("failed", "it died")]), *SMALL)
    assert (result.status, result.report["verdict"]) == (1, "failed")
    assert result.report["items"] == dict.fromkeys(ITEMS, "done") | {item: "failed"}
    assert "it died" in result.page


@pytest.mark.parametrize("item", ITEMS)
def test_hang_in_one_item_leaves_time_for_the_others(qualify, item):
    result = qualify(all_well, *SMALL, seconds=lambda job: 10_000 if item_of(job.name) == item else 0.1)
    assert result.report["items"] == dict.fromkeys(ITEMS, "done") | {item: "incomplete"}


def test_interrupted_sweep_leaves_no_file_and_the_next_run_times_only_the_rest(qualify, tmp_path):
    def interrupted(job):
        if "register_copy" in job.name:
            yield all_well(job)[0]
            raise KeyboardInterrupt
        yield from all_well(job)

    first = qualify(but("space", interrupted), *SMALL)
    assert (first.status, first.report["items"]["space"], list(tmp_path.glob("*.csv"))) == (130, "incomplete", [])
    second = qualify(all_well, *SMALL)
    assert set(first.ran) & set(second.ran) - {n for n in first.ran if item_of(n) == "compiling"} == {first.ran[-1]}
    timings = read_recording(tmp_path / second.report["space_file"]).timings
    assert len(timings) == len({name for name in first.ran + second.ran if item_of(name) == "space"}) == 60
    assert set(timings.values()) == {(2.0, 0.1)}
    assert qualify(all_well, *SMALL).ran == []


def test_config_that_crashes_has_a_row_with_no_time(qualify, tmp_path):
    def crashing(job):
        return [all_well(job)[0], Ended("failed", "it died")] if "direct" in job.name else all_well(job)

    result = qualify(but("space", crashing), *SMALL)
    timings = read_recording(tmp_path / result.report["space_file"]).timings
    assert {(key[0] == "direct", time) for key, (time, _) in timings.items()} == {(True, float("inf")), (False, 2.0)}
    assert (result.status, "it died" in result.page) == (0, True)


def test_space_in_which_no_config_ran_is_a_failure(qualify, tmp_path):
    result = qualify(but("space", lambda job: [all_well(job)[0], {"cause": "wrong: so"}, DONE]), *SMALL)
    assert (result.status, result.report["space_file"], "wrong: so" in result.page) == (1, None, True)


def test_second_run_retries_what_failed_and_measures_again_what_it_has_tuned(qualify):
    qualify(but("tuning", lambda job: [Ended("failed", "it died")]), *SMALL)
    second = qualify(all_well, *SMALL)
    assert {item_of(name) for name in second.ran} == {"compiling", "tuning", "bandwidth"}
    assert second.report["verdict"] == "passed"


def test_failure_stays_on_the_report_until_its_job_has_run_again(qualify):
    qualify(but("program", lambda job: [Ended("failed", "it died")]), *SMALL)
    second = qualify(but("program", lambda job: [Ended("out of time")]), *SMALL)
    assert (second.status, "it died" in second.page) == (1, True)


@pytest.mark.parametrize("ops", ["gelu", "relu,gelu"])
def test_run_with_other_ops_tunes_them(qualify, ops):
    first, second = (qualify(all_well, "--op", each, "--dtype", "bfloat16").ran for each in ("relu", ops))
    assert list(map(item_of, second)).count("tuning") == list(map(item_of, first)).count("tuning") == 2


def test_program_runs_again_only_once_it_is_edited(qualify, tmp_path):
    file, ran = tmp_path / "mine.py", []
    for text in ("size = 1", "size = 1", "size = 2"):
        file.write_text(text)
        ran.append(set(map(item_of, qualify(all_well, *SMALL, "--program", str(file)).ran)))
    assert ran[1:] == [set(), {"program"}]


def test_checks_run_again_once_an_imported_module_is_edited(qualify, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    for text in ("size = 1", "size = 2"):
        (tmp_path / "edited_ops.py").write_text(text)
        assert "selftest" in map(item_of, qualify(all_well, *SMALL, "--import", "edited_ops").ran)


def test_run_with_other_options_keeps_what_the_first_found(qualify, tmp_path):
    first = qualify(all_well, *SMALL).report
    space = (tmp_path / first["space_file"]).read_bytes()
    second = qualify(but("space", lambda job: [Ended("out of time")]), "--op", "gelu", "--dtype", "bfloat16").report
    assert {name: second["jobs"].get(name) for name in first["jobs"]} == first["jobs"]
    assert (tmp_path / first["space_file"]).read_bytes() == space
    again = qualify(all_well, *SMALL)
    assert (again.ran, again.report["verdict"], again.report["space_file"]) == ([], "passed", first["space_file"])


def test_run_under_other_conditions_keeps_the_earlier_report_and_space(qualify, tmp_path, monkeypatch):
    first = qualify(all_well, *SMALL)
    monkeypatch.setattr(torch, "__version__", "9.0")
    slower = but("space", lambda job: [all_well(job)[0], {"time_ms": 3.0, "stdev_ms": 0.1}, DONE])
    second = qualify(slower, *SMALL)
    assert json.loads((tmp_path / "report-1.json").read_text())["jobs"] == first.report["jobs"]
    assert (tmp_path / "report-1.md").read_text() == first.page
    spaces = [read_recording(tmp_path / each.report["space_file"]) for each in (first, second)]
    assert [set(space.timings.values()) for space in spaces] == [{(2.0, 0.1)}, {(3.0, 0.1)}]


@pytest.mark.parametrize("name", ["report.json", "report.md"])
def test_somebody_elses_report_stops_the_run_before_it_writes_anything(tmp_path, capsys, name):
    (tmp_path / name).write_text("{}")
    with mock.patch.dict(os.environ), mock.patch("signal.signal"):
        assert run.main(SCRIPT, 0.0, ["--out", str(tmp_path), "--device", "cpu", "--budget", "1", *SMALL]) == 2
    assert f"{name} is not a report of this script" in capsys.readouterr().err
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: "{}"}


def test_tuning_that_its_budget_cut_short_is_not_done(qualify):
    result = qualify(but("tuning", lambda job: [{"status": "out of time"}, DONE]), *SMALL)
    assert result.report["items"]["tuning"] == "incomplete"


def test_rehearsal_claims_no_goal_and_a_real_run_takes_nothing_from_it(qualify, tmp_path):
    rehearsal = qualify(all_well, *SMALL, device="cpu")
    assert [goal["verdict"] for goal in rehearsal.report["goals"]] == ["not measured"] * 2
    headings = [line for line in rehearsal.page.splitlines() if line.startswith("#")]
    assert {line.endswith("(rehearsed, not measured)") for line in headings} == {True}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["rehearsal", "report.json", "report.md"]
    assert {item_of(name) for name in qualify(all_well, *SMALL).ran} >= set(ITEMS)


def test_each_family_gets_a_verdict_of_its_own(qualify):
    def checks(job):
        op = job.name.split()[1]
        outcome = Outcome(op, "bfloat16", "", "ragged", "failed" if op == "amax" else "passed", "too large")
        return [*work.check(lambda: [outcome]), Ended("out of time" if op in ("linear", "gelu") else "done")]

    result = qualify(but("selftest", checks), *SMALL, "--op", "gelu,sum,amax,linear")
    verdicts = [tuple(family.values()) for family in result.report["families"]]
    assert verdicts == [("elementwise", "passed", 1, 2), ("matmul", "incomplete", 0, 1), ("reduction", "failed", 1, 2)]
    assert (result.status, "too large" in result.page) == (1, True)


def test_config_with_wrong_results_gets_no_time(monkeypatch):
    monkeypatch.setattr(Bench, "kernel", lambda *_: SimpleNamespace(call=lambda *arguments: None))
    *_, last = work.time_config(Case(get_op("relu"), torch.float32, (64,)), mock.Mock(), torch.device("cpu"))
    assert list(last) == ["cause"]
    assert last["cause"].startswith("wrong")


def test_script_with_no_time_at_all_leaves_its_files_and_claims_nothing(tmp_path):
    # Without site's hooks an editable install is invisible, so only the script can have found the package.
    others = os.pathsep.join(path for path in sys.path if "-packages" in path)
    command = [sys.executable, "-S", SCRIPT, "--out", "new", "--device", "cpu", "--budget", "1"]
    child = subprocess.run(command, cwd=tmp_path, env={**os.environ, "PYTHONPATH": others}, capture_output=True)
    assert child.returncode == 1, child.stderr
    report = json.loads((tmp_path / "new" / "report.json").read_text())
    assert (report["verdict"], report["checks_passed"]) == ("incomplete", 0)
    assert {report["items"][-1]["status"], *(goal["verdict"] for goal in report["goals"])} == {"not applicable"}
    assert {path.name for path in (tmp_path / "new").iterdir()} == {report["config_file"], "report.md", "report.json"}
