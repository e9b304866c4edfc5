"""Many devices: the scheduler on stand-in tuners, and then a real Ray."""

import json
import os
import signal
import tempfile
import threading
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from foretune.autotune.arguments import parse_devices
from foretune.autotune.drivers.listed.local import DeviceLostError
from foretune.autotune.drivers.listed.plan import TuningRequest
from foretune.autotune.drivers.listed.scheduler import tune_listed
from foretune.autotune.session.task import TuningOutcome
from foretune.kernels.config import DeviceModel
from foretune.kernels.configs.config_file import read_config_file
from foretune.kernels.configs.entry import Entry
from foretune.kernels.errors import ForetuneWarning
from foretune.kernels.problem import Problem
from support.tuning import TUNE_SCRIPTED, is_running, loopback_only, saved, spawn, wait_until

PROBLEMS = [Problem("relu", "float16", (size,)) for size in range(1, 7)]
SMALL, LARGE = (DeviceModel("cuda", f"Fictional {name}", "sm_90", 10) for name in ("Small", "Large"))


class StandIn:
    def __init__(self, model, before=lambda: None):
        self.model, self._before, self.tuned, self.is_closed = model, before, [], False

    def current(self, entries):
        return set()

    def tune(self, task):
        self._before()
        self.tuned.append(task.problem)
        entry = Entry(task.problem, {"by": self.model.name}, time_us=1.0, default_us=1.0)
        return TuningOutcome(task.problem, "new", entry)

    def finish(self, run):
        pass

    def close(self):
        self.is_closed = True


def lose():
    raise DeviceLostError("it is gone")


def execute(folder, tuners):
    results = tune_listed(TuningRequest(out=str(folder), run=folder.name, problems=PROBLEMS), tuners)
    assert all(tuner.is_closed for tuner in tuners)
    return {each.model: each.outcomes for each in results}


def test_devices_work_at_once_and_each_model_gets_a_complete_file(config_dir):
    together = threading.Barrier(2, timeout=60).wait
    tuners = [StandIn(SMALL, together), StandIn(SMALL, together), StandIn(LARGE)]
    execute(config_dir, tuners)
    assert [len(tuner.tuned) for tuner in tuners] == [3, 3, 6]
    for model in (SMALL, LARGE):
        entries = read_config_file(config_dir / model.file_name).entries
        assert {problem: entry.config["by"] for problem, entry in entries.items()} == dict.fromkeys(
            PROBLEMS, model.name
        )


def test_lost_devices_problem_goes_to_one_that_had_run_out_of_work(config_dir):
    taken = threading.Event()
    survivor = StandIn(SMALL, lambda: taken.wait(60))
    doomed = StandIn(SMALL, lambda: (taken.set(), wait_until(lambda: len(saved(config_dir)) == 5), lose()))
    with pytest.warns(ForetuneWarning, match="it is gone"):
        execute(config_dir, [doomed, survivor])
    assert sorted(survivor.tuned) == PROBLEMS


def test_model_with_no_device_left_fails_and_the_others_finish(config_dir):
    with pytest.warns(ForetuneWarning):
        outcomes = execute(config_dir, [StandIn(SMALL, lose), StandIn(LARGE)])
    assert [outcome.status for outcome in outcomes[SMALL]] == ["failed"] * 6
    assert len(saved(config_dir)) == 6


def test_device_all_is_every_gpu_or_else_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert parse_devices("all") == [torch.device("cpu")]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    assert parse_devices("all") == [torch.device("cuda", index) for index in range(3)]
    assert parse_devices("cuda:2,0") == [torch.device("cuda", 2), torch.device("cuda", 0)]


@pytest.fixture
def ray_tuner(monkeypatch):
    """Starts a tuner in a network namespace that has nothing but loopback."""
    if not find_spec("ray"):
        pytest.skip("needs ray")
    only_loopback = loopback_only()
    tuners = []

    def start(*arguments, program=("-m", "foretune")):
        tuners.append(spawn(*program, *TUNE_SCRIPTED, *arguments, before=only_loopback))
        return tuners[-1]

    # Ray's sockets need a short path.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        monkeypatch.setenv("RAY_TMPDIR", folder)
        monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        # Ray's workers would run at a priority so low that other tests starve them, and some would never be used.
        monkeypatch.setenv("RAY_worker_niceness", "0")
        monkeypatch.setenv("RAY_enable_worker_prestart", "0")
        yield start
        for tuner in tuners:
            if tuner.poll() is None:
                tuner.send_signal(signal.SIGINT)
                tuner.communicate()


def test_ray_worker_killed_mid_run_has_its_problem_done_again(script, ray_tuner, config_dir):
    script.write({1: 10, 2: 5}, faults={"2 verify 2": "hang"})
    tuner = ray_tuner("--ray", "local", "--shape", 1, "--shape", 2, "--shape", 3, "--json")

    def hung():
        assert tuner.poll() is None, tuner.communicate()
        return [pid for *step, pid in script.steps("verify") if step == [2, "2"]]

    (worker,) = wait_until(hung, limit_s=200)
    assert len(saved(config_dir)) == 1, "results are saved as they arrive"
    script.write({1: 10, 2: 5})
    actor = int(Path(f"/proc/{worker}/stat").read_text().rpartition(")")[2].split()[1])
    assert actor != tuner.pid
    os.kill(actor, signal.SIGKILL)
    out, err = tuner.communicate()
    assert tuner.returncode == 0, err
    assert [result["status"] for result in json.loads(out)["files"][0]["results"]] == ["new"] * 3
    assert [entry.config for entry in saved(config_dir)] == [{"block": 2}] * 3
    wait_until(lambda: not any(is_running(pid) for *_, pid in script.steps("open")))


def test_ray_address_where_nothing_listens_is_one_line(script, ray_tuner):
    script.write({1: 10})
    tuner = ray_tuner("--ray", "127.0.0.1:6379")
    (line,) = tuner.communicate()[1].splitlines()
    assert (tuner.returncode, line.startswith('error: can\'t reach Ray at "127.0.0.1:6379"')) == (1, True)


TWO_NODES_ONE_TAKEN = """
import sys
import ray
from ray.cluster_utils import Cluster
from foretune.autotune.cli import main
from foretune.autotune.drivers.listed import cluster

nodes = Cluster(initialize_head=True, head_node_args={"num_cpus": 1, "include_dashboard": False})
nodes.add_node(num_cpus=1, resources={"taken": 1})
start = cluster.RayTuner.start

def start_unless_taken(tuner):
    if "taken" in tuner.node["Resources"]:
        raise cluster.DeviceLostError("it wasn't free")
    start(tuner)

cluster.RayTuner.start = start_unless_taken
try:
    sys.exit(main([*sys.argv[1:], "--ray", nodes.address]))
finally:
    nodes.shutdown()
"""


def test_ray_node_that_is_left_out_fails_the_run_once_the_others_finish(script, ray_tuner, config_dir):
    script.write({1: 10})
    tuner = ray_tuner(program=("-c", TWO_NODES_ONE_TAKEN))
    err = tuner.communicate()[1]
    assert (tuner.returncode, len(saved(config_dir))) == (1, 1), err
    assert err.count("error: no device of Ray node") == 1


def test_device_lock_is_the_same_under_any_tmpdir(monkeypatch):
    monkeypatch.delenv("TEST_LOCK_FOLDER")
    code = "import torch, foretune.autotune.session.device as s; print(s.lock_path(torch.device('cpu')))"
    assert os.environ["TMPDIR"] != "/tmp"
    assert spawn("-c", code).communicate()[0] == "/tmp/foretune-cpu.lock\n"
