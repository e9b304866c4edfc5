"""Tuning problems on one device, one at a time."""

import contextlib
import os
import re
import stat
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import filelock
import torch

from foretune.autotune.failures import first_line
from foretune.autotune.processes.supervisor import Stopped
from foretune.autotune.run.journal import forget_old_runs, forget_run
from foretune.autotune.run.problem import tune_problem
from foretune.autotune.run.task import TuningOutcome, TuningTask
from foretune.autotune.run.worker import ChildWorker, Worker
from foretune.autotune.targets.base import DeviceProblem
from foretune.autotune.targets.registry import on_device
from foretune.kernels.backends import require_backend
from foretune.kernels.backends.cpu.host import physical_cores
from foretune.kernels.config import DeviceModel
from foretune.kernels.configs.entry import Entry
from foretune.kernels.errors import ForetuneError, ForetuneWarning
from foretune.kernels.problem import Problem

_THREAD_LIMITS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OMP_THREAD_LIMIT")
_LOCK_POLL_S = 0.2
# Not TMPDIR, which schedulers such as Slurm set anew for each job.
_LOCK_FOLDER = tempfile.gettempdir() if sys.platform == "win32" else "/tmp"


class DeviceLostError(ForetuneError):
    """The device is gone for good, and the problem that it held should go to another."""


class DeviceTuner(Protocol):
    model: DeviceModel

    def current(self, entries: Sequence[Entry]) -> set[Problem]:
        """The problems whose entries were tuned with the kernels and compiler that this device has."""

    def tune(self, task: TuningTask) -> TuningOutcome:
        """Tune a problem, or raise `DeviceLostError`."""

    def finish(self, run: str) -> None:
        """Forget a run, all of whose results are saved."""

    def close(self) -> None:
        """Stop whatever is in progress. Any thread may call this."""


class LocalTuner:
    """A device of this machine. `say` tells the user what is going on, if they are here to be told."""

    def __init__(
        self,
        device: torch.device,
        imports: Sequence[str] = (),
        say: Callable[[str], None] | None = None,
        worker: Worker | None = None,
    ) -> None:
        self.model = require_backend(device).identify(device)
        self._device, self._say = device, say
        self._worker = worker or ChildWorker(imports)
        self._closed = threading.Event()
        self._lock = filelock.FileLock(lock_path(device), mode=0o666)
        self._handicap = _missing_threads(self.model) if self.model.backend == "cpu" else ""
        forget_old_runs()

    def _subject(self, problem: Problem) -> DeviceProblem:
        return on_device(problem, self.model, self._device)

    def current(self, entries: Sequence[Entry]) -> set[Problem]:
        found = set()
        for entry in entries:
            with contextlib.suppress(Exception):  # Tuning it will meet the same error, and report it.
                if (subject := self._subject(entry.problem)).is_current(entry) and not subject.lacks_span(entry):
                    found.add(entry.problem)
        return found

    def tune(self, task: TuningTask, subject: DeviceProblem | None = None) -> TuningOutcome:
        """`subject` is the task's problem, if it can't be built from its name."""
        if self._handicap and self._say:
            self._say(f"warning: {self._handicap}")
            self._handicap = ""
        outcome = self._tune(task, subject)
        # From another machine, only a remark reaches the user.
        return replace(outcome, remark=outcome.remark or self._handicap)

    def _tune(self, task: TuningTask, subject: DeviceProblem | None) -> TuningOutcome:
        with self.device_to_ourselves(self._closed.is_set):
            try:
                return tune_problem(task, subject or self._subject(task.problem), self._worker)
            except Exception as error:  # A user's rule that raises must not cost the other problems.
                return TuningOutcome(task.problem, "failed", cause=first_line(error))

    def finish(self, run: str) -> None:
        forget_run(run)

    def close(self) -> None:
        self._closed.set()
        self._worker.close()

    @contextlib.contextmanager
    def device_to_ourselves(self, should_stop: Callable[[], bool]) -> Iterator[None]:
        """Hold a lock that every tuner on this machine shares, and that the system frees if we die. Blocks may nest."""
        with contextlib.ExitStack() as stack:
            try:
                try:
                    stack.enter_context(self._lock.acquire(blocking=False))
                except filelock.Timeout:
                    if self._say:
                        self._say(f"waiting for another tuner that is using {self._device}")
                    stack.enter_context(waiting_for(self._lock, should_stop))
            except (OSError, NotImplementedError) as error:
                message = f"can't lock {self._device} ({first_line(error)}); run no other tuner on it meanwhile"
                warnings.warn(message, ForetuneWarning, stacklevel=1)
            yield


def waiting_for(lock: filelock.BaseFileLock, should_stop: Callable[[], bool]) -> AbstractContextManager[object]:
    """Take `lock` for a `with` block, or raise `Stopped` once there is no more reason to wait."""
    try:
        return lock.acquire(poll_interval=_LOCK_POLL_S, cancel_check=should_stop)
    except filelock.Timeout:
        raise Stopped from None


def _missing_threads(model: DeviceModel) -> str:
    """A warning, if timings here would have fewer threads than calls on this CPU usually have."""
    # Here, since tuning a GPU must not load the CPU's compiler.
    from foretune.kernels.backends.cpu.runtime import threads_available

    threads = threads_available()
    limits = [f"{name}={os.environ[name]}" for name in _THREAD_LIMITS if os.environ.get(name)]
    # Left alone, torch starts a thread for each physical core, which is no handicap.
    if threads >= (model.units if limits else physical_cores()):
        return ""
    return (
        f"the timings have only {threads} thread{'s' * (threads > 1)} ({', '.join(limits) or 'all that torch has'}), "
        f"but the file is for {model.units} cores; unless programs run under the same limit, tune again without it"
    )


def lock_path(device: torch.device) -> Path:
    """The device's lock. A GPU goes by its UUID, as its index depends on which GPUs a process may see."""
    name = device.type
    if device.type == "cuda":
        name = f"gpu-{getattr(torch.cuda.get_device_properties(device), 'uuid', device.index)}"
    path = Path(_LOCK_FOLDER, f"foretune-{re.sub(r'[^A-Za-z0-9-]', '', name)}.lock")
    # Locking changes a file's mode, and may empty it. Every tuner passes over the same things that are no lock.
    with contextlib.suppress(OSError):
        while not stat.S_ISREG((found := path.lstat()).st_mode) or found.st_size or found.st_nlink > 1:
            path = path.with_stem(f"{path.stem}_")
    return path
