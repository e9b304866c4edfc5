import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from foretune.autotune.benchmarks.results import Row
from foretune.autotune.benchmarks.suites import suite_names
from foretune.autotune.processes.jobs import Ended
from foretune.autotune.qualify import run
from foretune.autotune.qualify.stages import bench_jobs, by_importance, compiling_jobs, tuning_jobs, tuning_steps
from foretune.autotune.selftest import run as selftest_run
from foretune.autotune.selftest.checks import Outcome
from foretune.kernels.backends import backend_named
from foretune.kernels.configs.config_file import read_config_file
from foretune.kernels.ops import all_ops
from foretune.kernels.ops.activations import ACTIVATIONS

SCRIPT = Path(__file__).parents[3] / "scripts" / "qualify_device.py"
PASSED = Outcome("relu", "float16", "", "ragged", "passed")
ROW = Row({"op": "relu", "dtype": "float16", "shape": "1024x4096"}, {"time_us": 5.0, "vs_torch": 2.0})


@pytest.fixture
def qualify(tmp_path, monkeypatch):
    """Run in this process. `answers(stage, job)` stands in for what the child processes find."""

    def call(answers, *options):
        deadlines = []

        def run_jobs(jobs, imports, processes=1, deadline=None):
            deadlines.append(deadline)
            stage = ("selftest", "tune", "bench")[len(deadlines) - 1]
            return ((job, finding) for job in jobs for finding in answers(stage, job))

        monkeypatch.setattr(run, "run_jobs", run_jobs)
        monkeypatch.setattr(selftest_run, "run_jobs", run_jobs)
        with mock.patch.dict(os.environ), mock.patch("signal.signal"):
            status = run.main(["--out", str(tmp_path), "--device", "cpu", "--op", "relu", *options])
        report = json.loads((tmp_path / "report.json").read_text())
        assert read_config_file(tmp_path / report["config_file"]).device.backend == "cpu"
        return status, report, deadlines

    return call


def all_well(stage, job):
    return [*{"selftest": [PASSED], "tune": [], "bench": [ROW]}[stage], Ended("done")]


def test_run_passes_when_everything_ran(qualify, tmp_path):
    status, report, _ = qualify(all_well)
    assert (status, report["verdict"]) == (0, "passed")
    assert "2.00x" in (tmp_path / "report.md").read_text()


def test_stages_end_in_turn_inside_the_budget(qualify, monkeypatch):
    monkeypatch.setattr(run, "time", mock.Mock(monotonic=lambda: 1000.0))
    _, _, deadlines = qualify(all_well, "--budget", "105")
    assert deadlines == pytest.approx([1030, 1085, 1100])


def test_rows_from_before_time_ran_out_are_reported_as_incomplete(qualify):
    status, report, _ = qualify(lambda s, job: [ROW, Ended("out of time")] if s == "bench" else all_well(s, job))
    assert (status, report["verdict"]) == (0, "incomplete")
    assert report["benchmarks"]["activations"]["summary"][0]["value"] == pytest.approx(2)


@pytest.mark.parametrize("broken", ["selftest", "tune", "bench"])
def test_crash_in_one_stage_fails_the_run_and_stops_no_other(qualify, tmp_path, broken):
    status, report, deadlines = qualify(
        lambda stage, job: [Ended("failed", "it died")] if stage == broken else all_well(stage, job)
    )
    assert (status, report["verdict"], len(deadlines)) == (1, "failed", 3)
    assert "it died" in (tmp_path / "report.md").read_text()


def test_interrupted_run_leaves_what_it_had(qualify):
    def answers(stage, job):
        if stage == "tune":
            raise KeyboardInterrupt
        return all_well(stage, job)

    status, report, _ = qualify(answers)
    assert (status, report["verdict"], report["selftest"]["passed"]) == (130, "incomplete", {"relu": 3})


def test_each_family_gets_a_verdict_of_its_own(qualify, tmp_path):
    def answers(stage, job):
        if stage != "selftest":
            return []
        op = job.name.split()[0]
        outcome = PASSED._replace(op=op, status="failed" if op == "amax" else "passed")
        return [outcome, Ended("out of time" if op in ("linear", "gelu") else "done")]

    _, report, _ = qualify(answers, "--op", "gelu,sum,amax,linear")
    verdicts = [tuple(family.values()) for family in report["families"]]
    assert verdicts == [("elementwise", "passed", 1, 2), ("reduction", "failed", 1, 2), ("matmul", "incomplete", 0, 1)]
    assert "matmul" in (tmp_path / "report.md").read_text()


@pytest.mark.parametrize("kind", ["cpu", "cuda"])
def test_every_problem_and_suite_has_a_job_and_every_family_is_checked_first(kind):
    pytest.importorskip("triton" if kind == "cuda" else "llvmlite")
    ops, device, backend = by_importance(all_ops()), torch.device(kind), backend_named(kind)
    assert {op.family for op in ops[:4]} == {op.family for op in all_ops()}
    tuned = [(op.name, shape) for group, shape in tuning_steps(ops, backend) for op in group]
    wanted = [(op.name, shape) for op in ops for shape in (*op.default_shapes, *backend.filling_shapes(op))]
    assert sorted(tuned) == sorted(wanted)
    names = [job.name for job in tuning_jobs(ops, [torch.float16], device, [])]
    assert len(set(names)) == len(names)
    assert {job.name for job in bench_jobs([], [], device, [])} >= set(suite_names())


def test_on_a_gpu_every_activation_is_compiled_tuned_and_measured_first_at_a_size_that_fills_it():
    pytest.importorskip("triton")
    ops, device = by_importance(all_ops()), torch.device("cuda")
    compiled = [job.name.split()[0] for job in compiling_jobs(ops, [torch.float16], device)]
    group, shape = tuning_steps(ops, backend_named("cuda"))[0]
    assert set(compiled[: len(ACTIVATIONS)]) == {op.name for op in group} == set(ACTIVATIONS)
    assert bench_jobs([], [], device, [])[0].run.keywords["shapes"] == (shape,) == ((2**26,),)


def test_on_a_gpu_the_common_row_ops_and_their_gradients_are_tuned_next_and_products_last():
    pytest.importorskip("triton")
    ops = by_importance(all_ops())
    steps = [{op.name for op in group} for group, _ in tuning_steps(ops, backend_named("cuda"))]
    names = ("softmax", "rms_norm", "layer_norm", "cross_entropy")
    wanted = {*names, *(f"{name}_backward" for name in names)}
    compiled = {job.name.split()[0] for job in compiling_jobs(ops, [torch.float16], torch.device("cuda"))}
    assert wanted <= set().union(*steps[:4]) & compiled
    assert "linear" in steps[-1] - compiled


def test_script_with_no_time_at_all_leaves_its_files_and_claims_nothing(tmp_path):
    # Without site's hooks an editable install is invisible, so only the script can have found the package.
    others = os.pathsep.join(path for path in sys.path if "-packages" in path)
    command = [sys.executable, "-S", SCRIPT, "--out", "new", "--device", "cpu", "--budget", "1"]
    child = subprocess.run(command, cwd=tmp_path, env={**os.environ, "PYTHONPATH": others}, capture_output=True)
    assert child.returncode == 1, child.stderr
    report = json.loads((tmp_path / "new" / "report.json").read_text())
    assert (report["verdict"], report["entries"]) == ("incomplete", 0)
    assert {path.name for path in (tmp_path / "new").iterdir()} >= {report["config_file"], "report.md"}


def test_gpu_run_imports_no_llvmlite():
    modules = "foretune.autotune.qualify.run, foretune.autotune.cli.tune, foretune.kernels.backends.gpu.backend"
    code = f"""import sys; sys.modules["llvmlite"] = None; import {modules}
from foretune.autotune.benchmarks.suites import get_suite, suite_names
list(map(get_suite, suite_names()))"""
    pytest.importorskip("triton")
    child = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
