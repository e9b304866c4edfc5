"""Timings have the threads that their file stands for, or the user is told."""

import os
from dataclasses import replace

import pytest
import torch

from foretune.autotune.session import device
from foretune.kernels.backends.cpu import host, runtime
from support.programs import run_python


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize(
    ("threads", "variable", "warnings"),
    [(1, "OMP_NUM_THREADS", 1), (4, "MKL_NUM_THREADS", 1), (2, None, 1), (4, None, 0), (8, "OMP_NUM_THREADS", 0)],
)
def test_tuning_with_fewer_threads_than_the_device_usually_has_warns_once(
    script, tune, monkeypatch, threads, variable, warnings
):
    """The device has four cores of two hyperthreads, so torch starts four threads unless it is told otherwise."""
    model = replace(host.host_model(), units=8)
    monkeypatch.setattr(host, "host_model", lambda: model)
    monkeypatch.setattr(runtime, "usable_cores", lambda: 8)
    monkeypatch.setattr(device, "physical_cores", lambda: 4)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    if variable:
        monkeypatch.setenv(variable, str(threads))
    script.write({1: 10})
    ran = tune("--shape", 1, "--shape", 2)
    assert (ran.status, ran.err.count(f"warning: the timings have only {threads} thread")) == (0, warnings)


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs thread affinity")
def test_worker_of_a_pinned_tuner_starts_with_all_the_cores():
    code = """
        import os, subprocess
        from foretune.autotune.processes import supervisor

        def note_cores(*args, **kwargs):
            print(sorted(os.sched_getaffinity(0)))
            raise SystemExit

        subprocess.Popen = note_cores
        list(supervisor.Supervisor().run(list))
    """
    assert run_python(code, OMP_PROC_BIND="CLOSE") == str(sorted(os.sched_getaffinity(0)))
