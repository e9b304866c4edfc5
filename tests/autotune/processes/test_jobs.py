import functools
import os
import signal

from foretune.autotune.processes import jobs
from foretune.autotune.processes.jobs import ChildJob, Ended, run_jobs
from support.tuning import is_running, wait_until


def test_deadline_stops_a_job_midway_and_starts_no_other(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(jobs, "monotonic", lambda: clock[0])
    endless, later = (
        ChildJob("endless", functools.partial(iter, os.getpid, 0)),
        ChildJob("later", functools.partial(range, 3)),
    )
    heard = []
    for job, finding in run_jobs([endless, later], deadline=100):
        heard.append((job.name, finding))
        clock[0] += 50
    child = heard[0][1]
    assert heard == [("endless", child), ("endless", child), ("endless", Ended("out of time"))]
    wait_until(lambda: not is_running(child))


def test_silent_job_is_given_up(monkeypatch):
    monkeypatch.setattr(jobs, "_SILENCE_LIMIT_S", 0.25)
    silent = ChildJob("silent", signal.pause)
    assert list(run_jobs([silent])) == [(silent, Ended("failed", "no answer in 0.25 s"))]


def test_exclusive_jobs_take_turns_and_an_error_costs_only_its_job():
    first, second = (ChildJob(name, functools.partial(range, 50), exclusive=True) for name in "ab")
    heard = list(run_jobs([first, second, ChildJob("c", functools.partial(int, "x"))], processes=2))
    assert [job.name for job, _ in heard if job.exclusive] == ["a"] * 51 + ["b"] * 51
    endings = {job.name: finding for job, finding in heard if isinstance(finding, Ended)}
    assert endings["a"] == endings["b"] == Ended("done")
    assert endings["c"].cause.startswith("ValueError")
