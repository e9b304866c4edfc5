"""A device of this machine. Its tasks run in a worker process, so that a candidate can take nothing else down."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol

import torch

from foretune.autotune.failures import StepError
from foretune.autotune.processes.steps import StepFile
from foretune.autotune.processes.supervisor import Supervisor
from foretune.autotune.session import budget
from foretune.autotune.session.device import device_to_ourselves
from foretune.autotune.session.folder import forget_run, remove_abandoned
from foretune.autotune.session.search import tune_problem
from foretune.autotune.session.task import TuningOutcome, TuningTask
from foretune.autotune.targets.registry import on_device
from foretune.kernels.backends import require_backend
from foretune.kernels.config import DeviceModel
from foretune.kernels.configs.entry import Entry
from foretune.kernels.errors import ForetuneError
from foretune.kernels.problem import Problem

# After the sampler's arithmetic, numpy's threads would spin on into the next timing.
_WORKERS_VARIABLES = {"OPENBLAS_THREAD_TIMEOUT": "4"}


class DeviceLostError(ForetuneError):
    """The device is gone for good, and the task that it held should go to another."""


class DeviceTuner(Protocol):
    model: DeviceModel

    def current(self, entries: Sequence[Entry]) -> set[Problem]:
        """The problems whose entries were tuned with the kernels and compiler that this device has."""

    def tune(self, task: TuningTask) -> TuningOutcome:
        """Do a task, or raise `DeviceLostError`."""

    def finish(self, run: str) -> None:
        """Forget a run, all of whose results are saved."""

    def close(self) -> None:
        """Stop whatever is in progress. Any thread may call this."""


class LocalTuner:
    """The worker lasts from one task to the next, until a failure ends it."""

    def __init__(self, device: torch.device, imports: Sequence[str] = ()) -> None:
        self._device, self.model = device, require_backend(device).identify(device)
        self._worker = Supervisor(imports, _WORKERS_VARIABLES)
        remove_abandoned()

    def current(self, entries: Sequence[Entry]) -> set[Problem]:
        found = set()
        for entry in entries:
            with contextlib.suppress(Exception):  # Tuning it will meet the same error, and report it.
                subject = on_device(entry.problem, self.model, self._device)
                if subject.is_current(entry) and not subject.lacks_span(entry):
                    found.add(entry.problem)
        return found

    def tune(self, task: TuningTask) -> TuningOutcome:
        """After a death a new worker goes on from the stored trials, without the step that caused it."""
        with device_to_ourselves(self._device, self._worker.closed.is_set):
            until = budget.now() + task.limit_s
            while True:
                try:
                    [outcome] = self._worker.run(partial(_tune_in_worker, task, self.model, self._device))
                    return outcome
                except StepError as death:
                    if death.step in ("", *task.deaths):
                        return TuningOutcome(task.problem, "failed", cause=str(death))
                    task = replace(
                        task, deaths={**task.deaths, death.step: death.failure}, limit_s=until - budget.now()
                    )

    def finish(self, run: str) -> None:
        forget_run(run)

    def close(self) -> None:
        self._worker.close()


def _tune_in_worker(
    task: TuningTask, model: DeviceModel, device: torch.device, steps: StepFile
) -> Iterator[TuningOutcome]:
    yield tune_problem(task, lambda mark: on_device(task.problem, model, device), steps)
