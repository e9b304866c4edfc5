"""Faults that need real processes."""

import signal
import sys

import pytest

from foretune.autotune.processes import supervisor
from support.forking import fork_foretune, fork_workers
from support.tuning import TUNE_SCRIPTED, is_running, saved, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture(autouse=True)
def _forked(monkeypatch):
    fork_workers(monkeypatch)
    monkeypatch.setattr(supervisor, "_POLL_S", 0.05)


@pytest.fixture
def start():
    tuners = []
    yield lambda *arguments: tuners.append(fork_foretune(*TUNE_SCRIPTED, *arguments)) or tuners[-1]
    for tuner in tuners:
        tuner.kill()
        tuner.communicate()


def worker_at(script, shape, block):
    return wait_until(lambda: [pid for *step, pid in script.steps("verify") if step == [shape, block]])[-1]


def test_every_kind_of_death_is_recorded_and_the_search_finishes(script, tune):
    faults = {"verify 2": "segfault", "sample 3": "hang", "verify 4": "illegal", "verify 5": "memory"}
    faults |= {"verify 6": "error", "race 7": "segfault"}
    script.write({1: 20, **dict.fromkeys(range(2, 8), 9), 8: 10}, faults=faults, time_limit_s=2)
    ran = tune()
    assert (ran.status, ran.result["config"]) == (0, {"block": 8})
    kinds = {failure["config"]["block"]: failure["kind"] for failure in ran.result["failures"]}
    assert kinds == {2: "crash", 3: "hang", 4: "illegal access", 5: "out of memory", 6: "error", 7: "crash"}
    workers = [pid for *_, pid in script.steps("open")]
    assert len(set(workers)) == 6, "a plain error needs no new worker, and each of the others does"
    assert not any(map(is_running, workers))


def test_worker_that_dies_as_the_inputs_are_made_costs_only_that_problem(script, tune):
    script.write({1: 10}, faults={"1 open 0": "segfault"})
    failed, tuned = tune("--shape", 1, "--shape", 2).results
    assert (failed["status"], "died of signal 11" in failed["cause"], tuned["status"]) == ("failed", True, "new")


def test_crash_costs_only_its_config_though_no_trial_can_be_stored(script, tune, monkeypatch):
    monkeypatch.setenv("FORETUNE_CACHE_DIR", str(script.path))
    script.write({1: 10, 2: 1, 3: 5}, faults={"verify 2": "segfault"})
    assert (tune().result["config"], script.blocks("verify").count("2")) == ({"block": 3}, 1)


def test_killed_tuner_takes_its_worker_along_and_resumes_without_the_crasher(script, tune, start, config_dir):
    shapes, times = ("--shape", 1, "--shape", 2), {1: 20, 2: 5, 3: 10}
    script.write(times, faults={"2 verify 2": "segfault", "2 verify 3": "hang"})
    tuner = start(*shapes)
    worker = worker_at(script, 2, "3")
    tuner.kill()
    wait_until(lambda: not is_running(worker))
    script.log.unlink()
    script.write(times)
    assert tune(*shapes).status == 0
    # One trial is left, and then the winners are compared, but not the crasher where it crashed.
    assert [step[:2] for step in script.steps("verify")] == [(2, "3"), (1, "2"), (1, "3")]
    assert [entry.config["block"] for entry in saved(config_dir)] == [2, 3]


def test_second_tuner_waits_for_the_device_until_ctrl_c_ends_the_first(script, start, config_dir):
    script.write({1: 10}, faults={"1 verify 1": "hang"})
    first = start("--shape", 1)
    worker = worker_at(script, 1, "1")
    second = start("--shape", 2)
    assert "waiting for another tuner" in second.stderr.readline()
    assert [shape for shape, *_ in script.steps("open")] == [1]
    first.send_signal(signal.SIGINT)
    assert (first.communicate()[1], first.returncode) == ("interrupted\n", 130)
    assert not is_running(worker)
    assert second.wait() == 0
    assert [entry.problem.shape for entry in saved(config_dir)] == [(2,)]
