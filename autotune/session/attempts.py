"""Work on the device, such that a failure costs only the step that caused it."""

import gc
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch

from foretune.autotune.failures import CandidateError, Failure, ProblemError, StepError, failure_of
from foretune.autotune.measure.measurer import Measurer
from foretune.autotune.processes.steps import SETUP_LIMIT_S, StepFile
from foretune.autotune.targets.base import OPEN, SCREEN, DeviceProblem

Result = TypeVar("Result")
Build = Callable[[Callable[[str], None]], DeviceProblem]
"""Makes a problem's subject, given the function that marks a step."""


class Attempts:
    """One problem in this process. Each step is written to `steps`, and those among `deaths` fail without running."""

    measurer: Measurer

    def __init__(self, build: Build, steps: StepFile, deaths: Mapping[str, Failure]) -> None:
        self._steps, self._deaths, self._step = steps, deaths, ""
        self._was_out_of_memory = False
        self.subject = build(self._mark)

    def _mark(self, name: str) -> None:
        self._step = name
        if name in self._deaths:
            raise CandidateError(self._deaths[name])
        self._steps.write(name, SETUP_LIMIT_S if name in (OPEN, SCREEN) else self.subject.time_limit_s)

    def attempt(self, work: Callable[..., Result], *arguments: Any, step: str = "") -> Result:
        """Call `work`, or raise a `StepError`. A failure that spoils the process ends it."""
        try:
            self._mark(step)
            result = work(*arguments)
        except Exception as error:
            failure = failure_of(error)
        else:
            self._steps.write()
            return result
        # Outside the handler, since a traceback would keep the problem's tensors alive.
        self._was_out_of_memory |= failure.kind == "out of memory"
        if failure.spoils_process and self._step not in self._deaths:
            self._steps.end_process(failure)
        self._steps.write()
        raise StepError(failure, self._step)

    def open(self) -> None:
        try:
            self.measurer = self.attempt(Measurer, self.subject, self._mark, step=OPEN)
        except StepError as error:
            raise ProblemError(error.failure.cause if error.failure.kind == "error" else str(error)) from None

    def close(self) -> None:
        """Free the problem's tensors now. A program may need the memory, and may have turned the collector off."""
        is_gpu = self.subject.device.type == "cuda"
        for holder in (self.subject, getattr(self, "measurer", self.subject)):  # Each is in a cycle of references.
            vars(holder).clear()
        if self._was_out_of_memory:
            gc.collect()
        if is_gpu:
            torch.cuda.empty_cache()
