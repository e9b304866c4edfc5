"""What `run --report` and `tune -- COMMAND` say of a program's calls. The programs are forks of this process."""

import json
import multiprocessing
import os
import re
import signal

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import foretune
from foretune.autotune.cli import main
from foretune.autotune.drivers.program import command, reporting, tuner, tuning
from foretune.kernels.backends.cpu.host import host_model
from foretune.kernels.configs import in_force
from foretune.kernels.configs.config_file import save_entries
from foretune.kernels.configs.entry import Entry
from foretune.kernels.configs.workload import read_workload
from foretune.kernels.observe import account, hook, recording
from foretune.kernels.problem import Problem
from support.forking import fork_foretune, forking

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
X = torch.ones(32)


@pytest.fixture
def under_report(monkeypatch):
    """Makes `program` the command."""
    monkeypatch.setattr(in_force, "_in_force", {})

    def set_program(program):
        monkeypatch.setattr(reporting, "subprocess", forking(lambda _: (account.follow_environment(), program())))
        return "run", "--report", "--", "true"

    return set_program


def rows_in(text):
    """Calls, milliseconds and compile milliseconds, by op and runner."""
    cells = [re.split(r"\s\s+", re.sub(r"(?<=\d),", "", line)) for line in text.splitlines() if "%" in line]
    return {(op, by): (int(calls), float(ms), float(first)) for op, by, calls, _, ms, _, first in cells}


def test_report_says_what_ran_each_call_and_why_torch_and_which_file(under_report, capfd, config_dir):
    config = foretune.Config("direct", 1).as_dict()
    entries = [Entry(Problem("relu", "float32", (n,)), config, use) for n, use in ((32, "kernel"), (4096, "torch"))]
    path = save_entries(config_dir, host_model(), entries)

    def program():
        for x in (X, X, torch.ones(33), torch.ones(1), torch.ones(4096), X.double(), X.to_sparse(), X[:0]):
            foretune.relu(x)
        foretune.relu(X.clone().requires_grad_())
        foretune.linear(X[None], X[None])
        with FlopCounterMode(display=False):
            foretune.relu(X)
        with torch.autocast("cpu"):
            foretune.linear(X[None], X[None])
        with foretune.mode("torch"):
            foretune.relu(X)
        with torch._subclasses.FakeTensorMode():  # No call is made.
            foretune.relu(torch.ones(32))
        os._exit(7)

    assert main(under_report(program)) == 7
    out, err = capfd.readouterr()
    reasons = ["tuning found it faster", "dtype not covered", "tensor type not covered", "shape or layout not covered"]
    reasons += ["needs a gradient", "under a transform, tracer or dispatch mode", "the mode is torch"]
    assert {key: row[0] for key, row in rows_in(err).items()} == {
        ("relu", "an exact entry"): 2,
        ("relu", "a near entry"): 1,
        ("relu", "the default"): 1,
        **{("relu", f"torch: {why}"): 1 for why in reasons},
        ("linear", "torch: untuned, and our default isn't trusted here"): 1,
        ("linear", "torch: under autocast"): 1,
    }
    assert (out, "13 calls, of which 9 went to torch" in err, f"configs from {path}\n" in err) == ("", True, True)


def test_times_leave_out_compiling_and_inner_calls_and_the_rest_is_outside(under_report, capfd, monkeypatch):
    clock = [1]
    monkeypatch.setattr(hook, "now", lambda: clock[0])

    def spend(ms):
        clock[0] += ms * 10**6

    def call(op, source, run, **details):
        hook.report(None, source, [X], hook.start(), run, op, **details)

    def program():
        started = hook.start()
        with hook.compiling():
            spend(100)
        hook.report(None, "exact", [X], started, lambda: spend(1), "inner")
        spend(20)
        call("outer", "exact", lambda: (spend(4), call("inner", "exact", lambda: spend(2))))
        call("inner", "torch", lambda: call("inner", "exact", lambda: spend(8)))  # It came back from below autograd.
        call("jit", "default", lambda: spend(300), may_compile=True)

    assert main(under_report(program)) == 0
    err = capfd.readouterr().err
    assert rows_in(err) == {
        ("inner", "an exact entry"): (3, 11, 100),
        ("outer", "an exact entry"): (1, 4, 0),
        ("jit", "the default"): (1, 0, 300),
    }
    assert "15.0 ms in these calls, 400.0 ms compiling, 20.0 ms outside them" in err


def test_killed_server_and_its_workers_lose_no_call_and_its_signal_stays_its_own(under_report, monkeypatch):
    monkeypatch.setattr(account, "_ROWS", 2)  # So a process fills one file and begins another.

    def layer(x, *, step=1):
        return foretune.relu(x)

    def serve():
        foretune.tunable(key=["x"], space={"step": [1, 2]})(layer)(X)
        worker = multiprocessing.get_context("fork").Process(target=lambda: [foretune.relu(X) for _ in range(5)])
        worker.start()
        worker.join()
        os.kill(os.getppid(), signal.SIGTERM)
        signal.pause()

    process = fork_foretune(*under_report(lambda: (signal.signal(signal.SIGTERM, signal.SIG_DFL), serve())))
    err = process.communicate()[1]
    assert process.returncode == -signal.SIGTERM, err
    assert {op.rpartition(".")[2]: row[0] for (op, _), row in rows_in(err).items()} == {"relu": 6, "layer": 1}
    assert f"no config file for {host_model()}" in err


def test_command_with_no_call_is_pointed_to_patch(capfd):
    assert main(["run", "--report", "--", "true"]) == 0
    assert "with --patch" in capfd.readouterr().err


@pytest.fixture
def tune(monkeypatch, capfd):
    monkeypatch.setattr(tuning, "learn_rules", lambda *arguments: None)

    def tune(program, *options):
        def start(_):
            recording._follow_environment()
            tuner.start()
            program()
            recording._save_all()

        monkeypatch.setattr(command, "subprocess", forking(start))
        return main(["tune", "--trials", "1", *options, "--", "true"]), *capfd.readouterr()

    return tune


def test_program_that_ran_only_torch_fails_and_is_pointed_to_patch(tune):
    status, _, err = tune(lambda: torch.relu(X), "--missing")
    assert (status, "add --patch" in err, "nothing is missing" in err) == (1, True, False)
    status, _, err = tune(lambda: None, "--patch")
    assert (status, "launched nothing to tune" in err, "add --patch" in err) == (1, True, False)


def test_gain_is_for_the_programs_own_calls_also_once_nothing_is_missing(tune, tmp_path, monkeypatch):
    def program():
        for _ in range(3):
            foretune.relu(X)

    monkeypatch.setenv("FORETUNE_RECORD", str(path := tmp_path / "users.json"))
    status, out, err = tune(program)
    assert (status, "of 3 calls will run our kernels" in out, "x over our default config" in out) == (0, True, True), (
        err
    )
    status, out, _ = tune(program, "--missing", "--json")
    [file] = json.loads(out)["files"]
    assert (status, file["results"], [group["calls"] for group in file["workload"]["groups"]]) == (0, [], [3])
    assert read_workload(path) == {Problem("relu", "float32", (32,)): 6}
