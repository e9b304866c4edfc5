"""Tuning one problem inside the program, by the same search, check and finals as in a worker process."""

import contextlib
import functools
import gc
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Concatenate

import filelock
import torch

from foretune.autotune.failures import CandidateError, failure_of
from foretune.autotune.measure.measurer import Measurer
from foretune.autotune.processes.supervisor import SETUP_LIMIT_S, RequestError, Stopped
from foretune.autotune.program.call import ProgramCall
from foretune.autotune.program.own_thread import TuningThread
from foretune.autotune.program.records import Record, identity, parse_record, record_fields
from foretune.autotune.program.session import Session
from foretune.autotune.run import budget
from foretune.autotune.run.device_tuner import LocalTuner, waiting_for
from foretune.autotune.run.output_file import OutputFile, TuningRequest, rejections_after
from foretune.autotune.run.run_folder import digest
from foretune.autotune.run.summary import say
from foretune.autotune.run.task import TuningOutcome
from foretune.autotune.run.worker import Args, ProblemError, Result
from foretune.autotune.selection import Selection
from foretune.autotune.targets.base import OPEN, SCREEN, DeviceProblem
from foretune.kernels import torch_internals, torch_overrides
from foretune.kernels.config import DeviceModel
from foretune.kernels.configs.in_force import Group, in_force

# Nobody knows how many problems are still to come.
_SHARE_OF_TIME_LEFT = 0.25
_files: dict[tuple[str, DeviceModel], tuple[OutputFile, set[str]]] = {}


def tune_here(call: ProgramCall, thread: TuningThread) -> None:
    """Tune the call's problem and record the winner, unless another rank or an earlier start of the command has."""
    session, worker = call.session, ProgramWorker(call.session, thread)
    try:
        subject = call.subject(worker.mark)
        key = digest((call.model, subject.problem, subject.kernel_hash(), subject.compiler()))
        # A rank that comes second waits here, and then finds the first one's entry.
        with waiting_for(filelock.FileLock(session.lock_path(key)), thread.should_stop), worker.on(key, subject):
            started, (file, saved) = time.monotonic(), _file_of(session, call.model)
            name, faced = key, identity(file.entry_for(subject.problem))
            while name in saved:  # An outcome never changes, so tuning again needs a new name.
                name = digest(name)
            if earlier := session.outcome(name):
                _put_in_force(file, parse_record(earlier).outcome)
            elif outcome := _tune_unless_done(call, subject, file, worker, was_tuned=key in saved):
                outcome = _put_in_force(file, outcome)
                fields = record_fields(Record(call.model, outcome, time.monotonic() - started, faced))
                if outcome.entry:
                    session.record_outcome(name, fields)
                else:  # The cause may be this rank's or this node's alone.
                    session.record_note((call.model, call.problem), fields)
    except Exception as error:  # A full disk must not end the program.
        call.give_up(error)


def _file_of(session: Session, model: DeviceModel) -> tuple[OutputFile, set[str]]:
    """The file, and the outcomes that had been saved in it.

    It is read once, and written by `foretune tune`, so that a problem costs the same whatever the file holds.
    """
    if (session.steps, model) not in _files:
        saved = session.saved_keys()
        request = TuningRequest(Path(session.out), Selection(), None, session.missing, name=session.run)
        file = OutputFile(replace(request, trials=session.trials, seed=session.seed), model, writes=False)
        for record in map(parse_record, session.outcomes(but=saved).values()):
            if record.model == model:
                _put_in_force(file, record.outcome)
        _files[session.steps, model] = file, saved
    return _files[session.steps, model]


def _put_in_force(file: OutputFile, outcome: TuningOutcome) -> TuningOutcome:
    outcome, known, op = file.write(outcome), in_force(file.model), outcome.problem.op
    known.rejections[op] = list(rejections_after(tuple(known.rejections.get(op, ())), outcome))
    if outcome.entry:
        known.groups.setdefault(outcome.problem.kind, Group()).add(outcome.entry, file.path)
    return outcome


def _tune_unless_done(
    call: ProgramCall, subject: DeviceProblem, file: OutputFile, worker: "ProgramWorker", was_tuned: bool
) -> TuningOutcome | None:
    session, entry = call.session, file.entry_for(subject.problem)
    may_stay = entry and (was_tuned or (session.missing and not entry.is_coarse))
    if entry and may_stay and not file.is_barred(entry) and subject.is_current(entry):
        return None
    if call.obstacle:
        return TuningOutcome(subject.problem, "failed", cause=call.obstacle)
    tuner = LocalTuner(subject.device, say=_say_once, worker=worker)
    with tuner.device_to_ourselves(worker.thread.should_stop):
        task = replace(file.task(subject.problem), limit_s=(session.deadline - budget.now()) * _SHARE_OF_TIME_LEFT)
        return tuner.tune(task, subject)


_say_once = functools.cache(say)


class ProgramWorker:
    """A `Worker` that is the program itself. It writes each step down, so that `foretune tune` can blame a death."""

    def __init__(self, session: Session, thread: TuningThread) -> None:
        self._session, self.thread, self._step = session, thread, ""

    @contextlib.contextmanager
    def on(self, key: str, subject: DeviceProblem) -> Iterator[None]:
        self._key, self._subject, self._deaths = key, subject, self._session.deaths(key)
        self._measurer: Measurer | None = None
        self._ran_out_of_memory = False
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch_internals.without_modes())
            stack.enter_context(torch.no_grad())
            if subject.device.type == "cuda":
                stack.enter_context(torch.cuda.device(subject.device))
            if subject.may_draw_random:
                stack.enter_context(torch_overrides.own_random_stream())
            stack.callback(self._free_copies)
            yield

    def _free_copies(self) -> None:
        """The program may need the memory at once, and may have turned the garbage collector off."""
        subject, measurer = self._subject, self._measurer
        del self._subject, self._measurer
        if measurer is None:
            return
        is_gpu = subject.device.type == "cuda"
        for holder in (measurer, subject):  # Each is in a cycle of references.
            vars(holder).clear()
        if self._ran_out_of_memory:
            gc.collect()
        if is_gpu:
            torch.cuda.empty_cache()

    def mark(self, name: str) -> None:
        if self.thread.should_stop():
            raise Stopped
        self._step = name
        if name in self._deaths:
            raise _DiedBeforeError(self._deaths[name])
        limit_s = SETUP_LIMIT_S if name in (OPEN, SCREEN) else self._subject.time_limit_s
        self.thread.steps.write(self._key, str(self._subject.problem), name, limit_s)

    def call(
        self,
        subject: DeviceProblem,
        method: Callable[Concatenate[Measurer, Args], Result],
        *args: Args.args,
        **kwargs: Args.kwargs,
    ) -> Result:
        self._step, is_open = "", self._measurer is not None
        try:
            if self._measurer is None:
                self.mark(OPEN)
                self._measurer = Measurer(self.mark)
                self._measurer.hold(subject)
                is_open = True
            if method.__name__ == Measurer.screen.__name__:
                self.mark(SCREEN)
            return method(self._measurer, *args, **kwargs)
        except Exception as error:
            failure = failure_of(error)
            self._ran_out_of_memory |= failure.kind == "out of memory"
            if failure.spoils_process and not (self._ran_out_of_memory or isinstance(error, _DiedBeforeError)):
                self.thread.steps.end_process(failure)
        finally:
            self.thread.steps.clear()
        if self.thread.should_stop():  # The program may have gone on, and changed what the config was compared with.
            raise Stopped
        if failure.kind == "out of memory":
            raise ProblemError(f"its copies don't fit beside the program's tensors ({failure})")
        raise RequestError(failure, self._step) if is_open else ProblemError(failure.cause)

    def close(self) -> None:
        pass


class _DiedBeforeError(CandidateError):
    """This step ended an earlier start of the program."""
