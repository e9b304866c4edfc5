"""Running the tuner in tests: without a worker process, or as a process of its own."""

import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from foretune.autotune.failures import StepError
from foretune.autotune.processes.steps import Step, StepFile
from foretune.kernels.configs.config_file import read_config_file

TUNE_SCRIPTED = ("tune", "--device", "cpu", "--import", "support.scripted", "--op", "scripted")


class EndedProcess(BaseException):
    pass


class StepsInMemory(StepFile):
    def __init__(self):
        self.step = Step()

    def write(self, name="", *rest):
        self.step = Step(name)

    def end_process(self, failure):
        raise EndedProcess(failure, self.step.name)


class _NoWorker:
    def __init__(self, imports, variables):
        self.closed = threading.Event()
        self.close = self.closed.set

    def run(self, request):
        try:
            yield from request(StepsInMemory())
        except EndedProcess as ending:
            raise StepError(*ending.args) from None


def without_workers(monkeypatch):
    """Tune in this process, which saves two seconds and lets patches reach the measurer."""
    monkeypatch.setattr("foretune.autotune.drivers.listed.local.Supervisor", _NoWorker)


def saved(folder):
    """The entries of the one config file in `folder`, in order."""
    paths = list(Path(folder).glob("*.json"))
    assert len(paths) <= 1
    return [entry for path in paths for entry in read_config_file(path).entries.values()]


def spawn(*arguments, before=(), **options):
    """Start `python ARGUMENTS`, able to import `support`."""
    folders = [str(Path(__file__).parent.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(folders)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*before, sys.executable, *map(str, arguments)], env=environment, **pipes | options)


def loopback_only():
    """The words that start a command in a network namespace that has nothing but loopback. Skips without one."""
    words = ("unshare", "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "sh")
    if not shutil.which("unshare") or subprocess.run([*words, "true"], capture_output=True).returncode:
        pytest.skip("needs a network namespace")
    return words


def wait_until(condition, limit_s=120):
    """Poll for something that another process will do, and return it."""
    deadline = time.monotonic() + limit_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def is_running(pid):
    """Whether a process exists and is no zombie."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False
