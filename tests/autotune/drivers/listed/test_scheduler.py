"""Many devices: the scheduler on stand-in tuners, and then a real Ray."""

import json
import os
import runpy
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
from foretune.autotune.session import device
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

    def start(*arguments):
        tuners.append(spawn("-c", TWO_NODES_ONE_TAKEN, *TUNE_SCRIPTED, *arguments, before=only_loopback))
        return tuners[-1]

    # Ray's sockets need a short path.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        monkeypatch.setenv("RAY_TMPDIR", folder)
        monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        monkeypatch.setenv("RAY_worker_niceness", "1")  # At Ray's usual 15, other tests would starve an actor's start.
        monkeypatch.setenv("RAY_enable_worker_prestart", "0")
        yield start
        for tuner in tuners:
            if tuner.poll() is None:
                tuner.send_signal(signal.SIGINT)
                tuner.communicate()


TWO_NODES_ONE_TAKEN = """
import sys
import ray
from ray.cluster_utils import Cluster
from foretune.autotune.cli import main
from foretune.autotune.drivers.listed import cluster

assert main([*sys.argv[1:], "--ray", "127.0.0.1:6379"]) == 1
print("the cluster starts", file=sys.stderr)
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


def test_ray_run_outlasts_a_killed_actor_and_fails_for_a_node_that_it_left_out(script, ray_tuner, config_dir):
    script.write({1: 10, 2: 5}, faults={"2 verify 2": "hang"})
    tuner = ray_tuner("--shape", 1, "--shape", 2, "--shape", 3, "--json")

    def hung():
        assert tuner.poll() is None, tuner.communicate()
        return [pid for *step, pid in script.steps("verify") if step == [2, "2"]]

    (worker,) = wait_until(hung, limit_s=200)
    assert len(saved(config_dir)) == 1, "results are saved as they arrive"
    assert os.getpriority(os.PRIO_PROCESS, worker) == 0, "timings yield to nobody"
    script.write({1: 10, 2: 5})
    actor = int(Path(f"/proc/{worker}/stat").read_text().rpartition(")")[2].split()[1])
    assert actor != tuner.pid
    os.kill(actor, signal.SIGKILL)
    out, err = tuner.communicate()
    [with_no_cluster] = err.partition("the cluster starts")[0].splitlines()
    assert with_no_cluster.startswith('error: can\'t reach Ray at "127.0.0.1:6379"')
    assert (tuner.returncode, err.count("error: no device of Ray node"), err.count("error:")) == (1, 1, 2), err
    assert [result["status"] for result in json.loads(out)["files"][0]["results"]] == ["new"] * 3
    assert [entry.config for entry in saved(config_dir)] == [{"block": 2}] * 3
    wait_until(lambda: not any(is_running(pid) for *_, pid in script.steps("open")))


def test_local_ray_starts_with_no_dashboard_or_statistics_and_at_the_usual_priority(cli, monkeypatch):
    ray, started = pytest.importorskip("ray"), []
    monkeypatch.setattr(os, "environ", {name: value for name, value in os.environ.items() if name[:4] != "RAY_"})
    monkeypatch.setattr(ray, "init", lambda address, **options: started.append((address, options | os.environ)))
    monkeypatch.setattr(ray, "nodes", list)
    assert "no device of the cluster could be used" in cli("tune", "--op", "relu", "--ray", "local").err
    [(address, settings)] = started
    wanted = {"include_dashboard": False, "RAY_USAGE_STATS_ENABLED": "0", "RAY_worker_niceness": "0"}
    assert (address, {name: settings[name] for name in wanted}) == ("local", wanted)


def test_device_lock_is_the_same_under_any_tmpdir():
    assert tempfile.gettempdir() != "/tmp"
    assert runpy.run_path(device.__file__)["lock_path"](torch.device("cpu")) == Path("/tmp/foretune-cpu.lock")
