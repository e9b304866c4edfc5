"""A call of the program's that has a new problem, which is tuned in place."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import filelock
import torch

from foretune.autotune.drivers.program.exemptions import exempt_in
from foretune.autotune.drivers.program.outcomes import identity
from foretune.autotune.drivers.program.own_thread import TuningThread
from foretune.autotune.drivers.program.session import SAVED, Session
from foretune.autotune.failures import first_line
from foretune.autotune.session import budget
from foretune.autotune.session.device import device_to_ourselves, waiting_for
from foretune.autotune.session.folder import digest
from foretune.autotune.session.output_file import OutputFile, rejections_after
from foretune.autotune.session.search import tune_problem
from foretune.autotune.session.task import Status, TuningOutcome
from foretune.autotune.tables import say
from foretune.autotune.targets.base import DeviceProblem
from foretune.autotune.targets.registry import device_like, in_program
from foretune.kernels import torch_internals, torch_overrides
from foretune.kernels.config import DeviceModel
from foretune.kernels.configs.in_force import in_force
from foretune.kernels.configs.lookup import ConfigChooser

# Nobody knows how many problems are still to come.
_SHARE_OF_TIME_LEFT = 0.25
_files: dict[tuple[str, DeviceModel], tuple[OutputFile, set[str]]] = {}


class ProgramCall:
    def __init__(self, session: Session, chooser: ConfigChooser[Any], model: DeviceModel) -> None:
        self._session, self._model, self._obstacle = session, model, ""
        self._problem, self._device = chooser.problem, chooser.device or device_like(model)
        self._build = functools.partial(in_program, chooser, model, functools.partial(exempt_in, session))

    def _is_late(self) -> bool:
        return budget.now() >= self._session.deadline

    def finish_queued_work(self) -> None:
        """The arguments may still be being written, and an error of the program's must not be blamed on a config."""
        if self._device.type != "cuda" or self._is_late():
            return
        with torch.cuda.device(self._device):
            if torch.cuda.is_current_stream_capturing():
                self._obstacle = "it was first launched while a CUDA graph was being captured; launch it before that"
            else:
                torch.cuda.synchronize()

    def tune(self) -> None:
        """Wait while another thread tunes the problem, or else note that the budget has left it."""
        try:
            thread = None if self._is_late() else TuningThread(self._session, self._is_late)
        except OSError as error:  # `foretune tune` may have ended before this process.
            self._give_up(error)
        else:
            if not (thread and thread.finish(self._tune_once)) and self._is_late():
                self._note_if_left()

    def _tune_once(self, thread: TuningThread) -> None:
        """Tune and record the winner, unless another rank or an earlier start of the command has."""
        try:
            folder, subject = self._session.folder, self._build(lambda step: None)
            name = key = digest((self._model, self._problem, subject.kernel_hash(), subject.compiler()))
            # A rank that comes second waits here, and then finds the first one's entry.
            with waiting_for(filelock.FileLock(folder.path / f"{key}.lock"), thread.should_stop), _apart(subject):
                file, saved = _file_of(self._session, self._model)
                while name in saved:  # An outcome never changes, so tuning again needs a new name.
                    name = digest(name)
                entry = file.entries.get(self._problem)
                may_stay = entry and (key in saved or (self._session.missing and not entry.is_coarse))
                if earlier := folder.recorded(name):
                    _put_in_force(file, earlier.outcome)
                elif not (entry and may_stay and not file.is_barred(entry) and subject.is_current(entry)):
                    outcome = _put_in_force(file, self._search(key, file, thread))
                    # A failure's cause may be this rank's or this node's alone, so the others don't look for it.
                    name = name if outcome.entry else digest((self._model, self._problem))
                    folder.record(name, self._model, outcome, identity(entry))
        except Exception as error:  # A full disk must not end the program.
            self._give_up(error)

    def _search(self, key: str, file: OutputFile, thread: TuningThread) -> TuningOutcome:
        if self._obstacle:
            return TuningOutcome(self._problem, "failed", cause=self._obstacle)
        with device_to_ourselves(self._device, thread.should_stop), thread.steps.about(key, str(self._problem)):
            task = replace(file.task(self._problem, _SHARE_OF_TIME_LEFT), deaths=self._session.deaths(key))
            return tune_problem(task, self._build, thread.steps)

    def _give_up(self, error: Exception) -> None:
        say(f"error: {self._problem} was not tuned: {first_line(error)}")
        with contextlib.suppress(OSError):
            self._note("failed", first_line(error))

    def _note_if_left(self) -> None:
        """It waits for no lock and reads no file again, since the program must now run at its usual speed."""
        with contextlib.suppress(Exception):  # Only a line of the report is lost.
            entry = in_force(self._model, may_lag=True).entry_for(self._problem)
            subject = self._build(lambda step: None)
            if not (entry and not entry.is_coarse and subject.is_current(entry)):
                self._note("left", "the budget was spent")

    def _note(self, status: Status, cause: str) -> None:
        outcome = TuningOutcome(self._problem, status, cause=cause)
        self._session.folder.record(digest((self._model, self._problem)), self._model, outcome)


@contextlib.contextmanager
def _apart(subject: DeviceProblem) -> Iterator[None]:
    """Apart from the program's modes, current device and random streams."""
    streams = torch_overrides.own_random_stream() if subject.may_draw_random else contextlib.nullcontext()
    device = torch.cuda.device(subject.device) if subject.device.type == "cuda" else contextlib.nullcontext()
    with torch_internals.without_modes(), torch.no_grad(), device, streams:
        yield


def _file_of(session: Session, model: DeviceModel) -> tuple[OutputFile, set[str]]:
    """The file, and the outcomes that had been saved in it.

    It is read once, and written by `foretune tune`, so that a problem costs the same whatever the file holds.
    """
    if (session.steps, model) not in _files:
        saved, file = session.folder.keys(SAVED), OutputFile(session, model)
        for record in session.folder.records(but=saved).values():
            if record.model == model:
                _put_in_force(file, record.outcome)
        _files[session.steps, model] = file, saved
    return _files[session.steps, model]


def _put_in_force(file: OutputFile, outcome: TuningOutcome) -> TuningOutcome:
    outcome, known, op = file.add(outcome), in_force(file.model), outcome.problem.op
    known.add(op, rejections_after(tuple(known.rejections.get(op, ())), outcome), outcome.entry, file.path)
    return outcome
