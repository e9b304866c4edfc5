"""A call of the program's that has a new problem, as the thread that makes it sees it."""

import contextlib
import functools
import sys
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch

from foretune.autotune.failures import first_line
from foretune.autotune.program.exemptions import exempt_in
from foretune.autotune.program.own_thread import TuningThread
from foretune.autotune.program.session import Session
from foretune.autotune.run import budget
from foretune.autotune.tables import plain
from foretune.autotune.targets.base import DeviceProblem
from foretune.autotune.targets.registry import device_like, in_program
from foretune.kernels.config import DeviceModel
from foretune.kernels.configs.fields import problem_fields
from foretune.kernels.configs.in_force import in_force
from foretune.kernels.configs.lookup import ConfigChooser


class ProgramCall:
    """`obstacle` says why it can't be tuned, if it can't."""

    obstacle = ""

    def __init__(self, session: Session, chooser: ConfigChooser[Any], model: DeviceModel) -> None:
        self.session, self.chooser, self.model = session, chooser, model
        self.problem, self.device = chooser.problem, chooser.device or device_like(model)

    def subject(self, mark: Callable[[str], None]) -> DeviceProblem:
        return in_program(self.chooser, self.model, functools.partial(exempt_in, self.session), mark)

    def is_late(self) -> bool:
        return budget.now() >= self.session.deadline

    def finish_queued_work(self) -> None:
        """The arguments may still be being written, and an error of the program's must not be blamed on a config."""
        if self.device.type != "cuda" or self.is_late():
            return
        with torch.cuda.device(self.device):
            if torch.cuda.is_current_stream_capturing():
                self.obstacle = (
                    "it was first launched while a CUDA graph was being captured; launch it once before that"
                )
            else:
                torch.cuda.synchronize()

    def tune(self, work: Callable[["ProgramCall", TuningThread], None]) -> None:
        """Wait while another thread does `work`, or else note why the problem is left."""
        if not self.is_late():
            try:
                thread = TuningThread(self.session, self.is_late)
            except OSError as error:  # `foretune tune` may have ended before this process.
                return self.give_up(error)
            if thread.finish(functools.partial(work, self)):
                return None
        return self._note_if_left()

    def give_up(self, error: Exception) -> None:
        print(f"error: {self.problem} was not tuned: {plain(first_line(error))}", file=sys.stderr, flush=True)
        with contextlib.suppress(OSError):
            self._note("failed", first_line(error))

    def _note_if_left(self) -> None:
        """It waits for no lock and reads no file again, since the program must now run at its usual speed."""
        if not self.is_late():
            return
        with contextlib.suppress(Exception):  # Only a line of the report is lost.
            group = in_force(self.model, may_lag=True).groups.get(self.problem.kind)
            filed = group and group.by_shape.get(self.problem.shape)
            entry, subject = filed.entry if filed else None, self.subject(lambda step: None)
            if not (entry and not entry.is_coarse and subject.is_current(entry)):
                self._note("left", "the budget was spent")

    def _note(self, status: str, cause: str) -> None:
        fields = {**problem_fields(self.problem), "status": status, "cause": cause, "trials": 0, "failures": []}
        self.session.record_note((self.model, self.problem), {**fields, "device": asdict(self.model)})
