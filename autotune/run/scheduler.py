"""Spreading a run over devices. Every device model tunes every problem, on whichever device is free."""

import contextlib
import math
import queue
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from foretune.autotune.processes.supervisor import Stopped
from foretune.autotune.run import budget
from foretune.autotune.run.agenda import Agenda, Job, Jobs
from foretune.autotune.run.device_tuner import DeviceLostError, DeviceTuner
from foretune.autotune.run.journal import forget_run
from foretune.autotune.run.output_file import TuningRequest
from foretune.autotune.run.task import TuningOutcome
from foretune.kernels.config import DeviceModel
from foretune.kernels.errors import ForetuneWarning

_POLL_S = 0.5
_WIND_DOWN_S = 10.0


class _Backlog:
    """One model's jobs. A device with nothing to do waits, as the others' results or loss may bring more."""

    def __init__(self, jobs: Jobs, tuners: int) -> None:
        self._jobs, self._returned, self._held, self._tuners = jobs, deque[Job](), 0, tuners
        self._is_paused = self._is_cancelled = False
        self._changed = threading.Condition()

    def __iter__(self) -> Iterator[Job]:
        return iter(self._take, None)

    def _take(self) -> Job | None:
        with self._changed:
            while not self._is_cancelled:
                if self._returned:
                    self._held += 1
                    return self._returned.popleft()
                if self._is_paused and self._held:
                    self._changed.wait()
                    continue
                try:
                    job = next(self._jobs)
                except StopIteration:
                    if not self._held:
                        break
                    job = None
                self._is_paused = job is None
                self._returned += filter(None, [job])
            return None

    def done(self) -> None:
        with self._changed:
            self._held -= 1
            self._changed.notify_all()

    def abandon(self, job: Job) -> bool:
        """Take back a lost device's job, and say whether any device is left to do it."""
        with self._changed:
            self._returned.appendleft(job)
            self._tuners -= 1
            self.done()
            return self._tuners > 0

    def cancel(self) -> None:
        with self._changed:
            self._is_cancelled = True
            self._changed.notify_all()


class TuningRun:
    """A request on some devices. Making one checks that the files can be saved, and plans the work.

    At the `deadline`, by `budget.now`, whatever is in progress is dropped.
    """

    def __init__(self, request: TuningRequest, tuners: Sequence[DeviceTuner], deadline: float = math.inf) -> None:
        self._name, self._tuners, self.deadline = request.run, tuners, deadline
        by_model = {tuner.model: tuner for tuner in tuners}
        self.agendas = {model: Agenda(request, model, tuner, deadline) for model, tuner in by_model.items()}
        self.files = {model: agenda.file for model, agenda in self.agendas.items()}
        self._backlogs = {
            model: _Backlog(agenda.jobs(), sum(tuner.model == model for tuner in tuners))
            for model, agenda in self.agendas.items()
        }
        # None says that a device has finished.
        self._arrivals: queue.SimpleQueue[TuningOutcome | BaseException | None] = queue.SimpleQueue()

    @property
    def outcomes(self) -> dict[DeviceModel, list[TuningOutcome]]:
        return {model: list(agenda.outcomes.values()) for model, agenda in self.agendas.items()}

    @property
    def total(self) -> int:
        """How many jobs there are, as far as is known yet."""
        return sum(agenda.total for agenda in self.agendas.values())

    def execute(self, on_outcome: Callable[[TuningOutcome], None]) -> None:
        """Do everything, saving each winner as it arrives, and close the tuners."""
        threads = [threading.Thread(target=self._work, args=[tuner], daemon=True) for tuner in self._tuners]
        try:
            for thread in threads:
                thread.start()
            if self._follow(on_outcome) and not any(agenda.left() for agenda in self.agendas.values()):
                forget_run(self._name)
                for tuner in self._tuners:
                    tuner.finish(self._name)
        finally:
            for backlog in self._backlogs.values():
                backlog.cancel()
            for tuner in self._tuners:
                tuner.close()
            for thread in filter(threading.Thread.is_alive, threads):
                thread.join(_WIND_DOWN_S)
        for agenda in self.agendas.values():
            agenda.save_half_learned_rule()

    def _follow(self, on_outcome: Callable[[TuningOutcome], None]) -> bool:
        """Whether every device finished before the deadline."""
        working = len(self._tuners)
        while working and (left_s := self.deadline - budget.now()) > 0:
            # Ctrl-C doesn't end an endless wait on every platform.
            with contextlib.suppress(queue.Empty):
                arrival = self._arrivals.get(timeout=min(_POLL_S, left_s))
                if isinstance(arrival, BaseException):
                    raise arrival
                if arrival is None:
                    working -= 1
                else:
                    on_outcome(arrival)
        return not working

    def _work(self, tuner: DeviceTuner) -> None:
        agenda, backlog = self.agendas[tuner.model], self._backlogs[tuner.model]
        try:
            for job in backlog:
                try:
                    outcome = tuner.tune(agenda.task(job))
                except DeviceLostError as error:
                    warnings.warn(str(error), ForetuneWarning, stacklevel=1)
                    for orphan in () if backlog.abandon(job) else agenda.untuned():
                        failed = TuningOutcome(orphan, "failed", cause="every device of this model was lost")
                        self._arrivals.put(agenda.record(Job(orphan), failed))
                    break
                self._arrivals.put(agenda.record(job, outcome))
                backlog.done()
            self._arrivals.put(None)
        except Stopped:
            return
        except BaseException as error:
            self._arrivals.put(error)
