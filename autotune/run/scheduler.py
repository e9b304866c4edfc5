"""Spreading a run over devices. Every device model tunes every problem, on whichever device is free."""

import contextlib
import queue
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from foretune.autotune.processes.supervisor import Stopped
from foretune.autotune.run.device_tuner import DeviceLostError, DeviceTuner
from foretune.autotune.run.journal import forget_run
from foretune.autotune.run.output_file import OutputFile, TuningRequest
from foretune.autotune.run.problem import TuningOutcome
from foretune.kernels.config import DeviceModel, Problem
from foretune.kernels.errors import ForetuneWarning

_POLL_S = 0.5
_WIND_DOWN_S = 10.0


class _Backlog:
    """One model's problems. A device with nothing to do waits, as a lost one's problem may come back."""

    def __init__(self, problems: Sequence[Problem], tuners: int) -> None:
        self._waiting, self._held, self._tuners = deque(problems), 0, tuners
        self._changed = threading.Condition()

    def __iter__(self) -> Iterator[Problem]:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._held <= 0)
                if not self._waiting:
                    return
                self._held += 1
                problem = self._waiting.popleft()
            yield problem

    def done(self) -> None:
        with self._changed:
            self._held -= 1
            self._changed.notify_all()

    def abandon(self, problem: Problem) -> list[Problem]:
        """Take back a lost device's problem. Returns those that no device is left to tune."""
        with self._changed:
            self._waiting.appendleft(problem)
            self._tuners -= 1
            self.done()
            return [] if self._tuners else list(self._waiting)

    def cancel(self) -> None:
        with self._changed:
            self._waiting.clear()
            self._held = 0
            self._changed.notify_all()


class TuningRun:
    """A request on some devices. Making one checks that the files can be saved, and plans the work."""

    def __init__(self, request: TuningRequest, tuners: Sequence[DeviceTuner]) -> None:
        self._name, self._tuners = request.run, tuners
        self.files: dict[DeviceModel, OutputFile] = {}
        self.outcomes: dict[DeviceModel, list[TuningOutcome]] = {}
        self._backlogs: dict[DeviceModel, _Backlog] = {}
        self.total = 0
        for model, tuner in {tuner.model: tuner for tuner in tuners}.items():
            self.files[model] = OutputFile(request, model)
            todo, self.outcomes[model] = self.files[model].plan(tuner)
            self._backlogs[model] = _Backlog(todo, sum(other.model == model for other in tuners))
            self.total += len(todo)
        self._arrivals: queue.SimpleQueue[tuple[DeviceModel, TuningOutcome] | BaseException] = queue.SimpleQueue()

    def execute(self, on_outcome: Callable[[TuningOutcome], None]) -> None:
        """Tune everything, saving each winner as it arrives, and close the tuners."""
        threads = [threading.Thread(target=self._tune_backlog, args=[tuner], daemon=True) for tuner in self._tuners]
        try:
            for thread in threads:
                thread.start()
            for _ in range(self.total):
                model, outcome = self._next_arrival()
                self.outcomes[model].append(outcome)
                on_outcome(outcome)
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

    def _next_arrival(self) -> tuple[DeviceModel, TuningOutcome]:
        while True:
            # Ctrl-C doesn't end an endless wait on every platform.
            with contextlib.suppress(queue.Empty):
                arrival = self._arrivals.get(timeout=_POLL_S)
                if isinstance(arrival, BaseException):
                    raise arrival
                return arrival

    def _tune_backlog(self, tuner: DeviceTuner) -> None:
        file, backlog = self.files[tuner.model], self._backlogs[tuner.model]
        try:
            for problem in backlog:
                try:
                    outcome = tuner.tune(file.task(problem))
                except DeviceLostError as error:
                    warnings.warn(str(error), ForetuneWarning, stacklevel=1)
                    for orphan in backlog.abandon(problem):
                        cause = "every device of this model was lost"
                        self._arrivals.put((tuner.model, TuningOutcome(orphan, "failed", cause=cause)))
                    return
                self._arrivals.put((tuner.model, file.save(outcome)))
                backlog.done()
        except Stopped:
            return
        except BaseException as error:
            self._arrivals.put(error)
