"""Tuning one problem inside the program, by the same search, check and finals as in a worker process."""

import contextlib
import faulthandler
import fcntl
import functools
import itertools
import json
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Concatenate, NoReturn

import filelock
import torch

from foretune.autotune.failures import CandidateError, Failure, failure_of, first_line
from foretune.autotune.measure.measurer import Measurer
from foretune.autotune.processes.supervisor import SETUP_LIMIT_S, RequestError
from foretune.autotune.program.exemptions import exempt_in
from foretune.autotune.program.session import Session, TuningStep
from foretune.autotune.run import budget
from foretune.autotune.run.device_tuner import LocalTuner
from foretune.autotune.run.journal import digest
from foretune.autotune.run.output_file import OutputFile, TuningRequest
from foretune.autotune.run.plan import Selection
from foretune.autotune.run.problem import TuningOutcome
from foretune.autotune.run.summary import outcome_fields, say
from foretune.autotune.run.worker import Args, ProblemError, Result
from foretune.autotune.targets.base import OPEN, SCREEN, DeviceProblem
from foretune.autotune.targets.op import OpProblem
from foretune.autotune.targets.triton_launch import LaunchProblem
from foretune.kernels import torch_internals
from foretune.kernels.backends import require_backend
from foretune.kernels.config import DeviceModel
from foretune.kernels.configs.lookup import ConfigChooser, OpChooser
from foretune.kernels.triton_kernels.choosing import LaunchChooser
from foretune.kernels.triton_kernels.keys import device_of

_SPOILT_STATUS = 70
# Nobody knows how many problems are still to come.
_SHARE_OF_TIME_LEFT = 0.25
_step_numbers = itertools.count()


def tune_here(session: Session, chooser: ConfigChooser[Any], model: DeviceModel) -> None:
    """Tune the chooser's problem and save the winner, unless another rank or an earlier start of the command has."""
    worker = ProgramWorker(session)
    subject = _subject(session, chooser, model, worker.mark)
    key = digest((model, subject.problem, subject.kernel_hash(), subject.compiler()))
    request = TuningRequest(
        Path(session.out), Selection(), None, trials=session.trials, seed=session.seed, name=session.run
    )
    try:
        # A rank that comes second waits here, and then finds the first one's entry.
        with filelock.FileLock(session.lock_path(key)), _apart_from_the_program(subject.device) as obstacle:
            file, earlier = OutputFile(request, model), session.outcome(key)
            entry = file.entry_for(subject.problem)
            if (earlier and "cause" in earlier) or (
                entry and (earlier or (session.missing and not entry.is_coarse)) and subject.is_current(entry)
            ):
                return
            started = time.monotonic()
            if (left_s := session.deadline - budget.now()) <= 0:
                outcome = TuningOutcome(subject.problem, "left", cause="the budget was spent")
            elif obstacle:
                outcome = TuningOutcome(subject.problem, "failed", cause=obstacle)
            else:
                with worker.on(key, subject):
                    tuner = LocalTuner(subject.device, say=_say_once, worker=worker)
                    task = replace(file.task(subject.problem), limit_s=left_s * _SHARE_OF_TIME_LEFT)
                    outcome = file.write(tuner.tune(task, subject))
            facts = {"device": asdict(model), "remark": outcome.remark, "seconds": time.monotonic() - started}
            facts["ratios"] = outcome.ratios
            session.record_outcome(
                key, {**outcome_fields(outcome), **facts, "doubt": outcome.doubt, "crowding": outcome.crowding}
            )
    except Exception as error:  # A full disk must not end the program.
        cause = first_line(error)
        say(f"error: {subject.problem} was not tuned: {cause}")
        with contextlib.suppress(OSError):
            failed = TuningOutcome(subject.problem, "failed", cause=cause)
            session.record_outcome(key, {**outcome_fields(failed), "device": asdict(model)})


_say_once = functools.cache(say)


def _subject(
    session: Session, chooser: ConfigChooser[Any], model: DeviceModel, mark: Callable[[str], None]
) -> DeviceProblem:
    if isinstance(chooser, LaunchChooser):
        device = device_of(chooser.arguments.values()) or _device_like(model)
        exempt = exempt_in(session, chooser.tunable.name, chooser.tunable.layout.parameters)
        return LaunchProblem(chooser.sized_problem, model, device, chooser.tunable, chooser.arguments, exempt, mark)
    assert isinstance(chooser, OpChooser)
    return OpProblem(chooser.problem, model, _device_like(model), chooser.op)


def _device_like(model: DeviceModel) -> torch.device:
    """The current GPU if it is of this model, else any that is."""
    if model.backend == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    devices = (torch.device("cuda", i) for i in (torch.cuda.current_device(), *range(torch.cuda.device_count())))
    return next(device for device in devices if require_backend(device).identify(device) == model)


@contextlib.contextmanager
def _apart_from_the_program(device: torch.device) -> Iterator[str]:
    """Set aside this thread's modes, and put back the random state. Gives the reason, if no tuning can be done now."""
    with contextlib.ExitStack() as stack:
        is_gpu = device.type == "cuda"
        if is_gpu:
            stack.enter_context(torch.cuda.device(device))
            if torch.cuda.is_current_stream_capturing():
                yield "it was first launched while a CUDA graph was being captured; launch it once before that"
                return
            # The arguments may still be being written, and an error of the program's must not be blamed on a config.
            torch.cuda.synchronize()
        for context in (
            torch_internals.without_modes(),
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast(device.type, enabled=False),
            torch.random.fork_rng([device.index] if is_gpu else []),
        ):
            stack.enter_context(context)
        yield ""
        if is_gpu:
            torch.cuda.empty_cache()


class ProgramWorker:
    """A `Worker` that is the program itself. It writes each step down, so that `foretune tune` can blame a death."""

    def __init__(self, session: Session) -> None:
        self._session, self._step = session, ""

    @contextlib.contextmanager
    def on(self, key: str, subject: DeviceProblem) -> Iterator[None]:
        self._key, self._subject, self._deaths = key, subject, self._session.deaths(key)
        self._measurer: Measurer | None = None
        self._file = _step_file(self._session.step_path(os.getpid()))
        with self._session.terminated_path(os.getpid()).open("wb") as terminated:
            # Unlike a handler in Python, this works in any thread, and while a kernel holds the process up.
            faulthandler.register(signal.SIGTERM, terminated, all_threads=False, chain=True)
            try:
                yield
            finally:
                faulthandler.unregister(signal.SIGTERM)
                # The subject refers to us, so without this its copies would wait for the garbage collector.
                del self._subject, self._measurer

    def mark(self, name: str) -> None:
        self._step = name
        if name in self._deaths:
            raise _DiedBeforeError(self._deaths[name])
        self._write_step()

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
            if failure.kind == "out of memory":
                raise ProblemError(f"its copies don't fit beside the program's tensors ({failure})") from None
            if failure.spoils_process and not isinstance(error, _DiedBeforeError):
                self._end_process(failure)
            if not is_open:
                raise ProblemError(failure.cause) from None
            raise RequestError(failure, self._step) from None
        finally:
            os.pwrite(self._file, b"\n", 0)

    def close(self) -> None:
        pass

    def _write_step(self, failure: Failure | None = None) -> None:
        limit_s = SETUP_LIMIT_S if self._step in (OPEN, SCREEN) else self._subject.time_limit_s
        step = TuningStep(
            self._key, str(self._subject.problem), self._step, limit_s, next(_step_numbers), failure or ()
        )
        os.pwrite(self._file, f"{json.dumps(step)}\n".encode(), 0)

    def _end_process(self, failure: Failure) -> NoReturn:
        """The device can't be trusted now. An exception would let the program save a checkpoint from it."""
        self._write_step(failure)
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        os._exit(_SPOILT_STATUS)


class _DiedBeforeError(CandidateError):
    """This step ended an earlier start of the program."""


@functools.cache
def _step_file(path: Path) -> int:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT)
    fcntl.lockf(descriptor, fcntl.LOCK_EX)
    return descriptor
