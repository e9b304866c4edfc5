"""Spreading a run over stations. Every device model tunes every problem, on whichever station is free."""

import contextlib
import queue
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from foretune.autotune.run.journal import forget_run
from foretune.autotune.run.ledger import Ledger, Request
from foretune.autotune.run.problem import Outcome
from foretune.autotune.run.station import Station, StationLostError
from foretune.autotune.run.worker import Stopped
from foretune.kernels.config import DeviceModel, Problem
from foretune.kernels.errors import ForetuneWarning

_POLL_S = 0.5
_WIND_DOWN_S = 10.0


class _Backlog:
    """One model's problems. A station with nothing to do waits, as a lost one's problem may come back."""

    def __init__(self, problems: Sequence[Problem], stations: int) -> None:
        self._waiting, self._held, self._stations = deque(problems), 0, stations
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
        """Take back a lost station's problem. Returns those that no station is left to tune."""
        with self._changed:
            self._waiting.appendleft(problem)
            self._stations -= 1
            self.done()
            return [] if self._stations else list(self._waiting)

    def cancel(self) -> None:
        with self._changed:
            self._waiting.clear()
            self._held = 0
            self._changed.notify_all()


class Run:
    """A request on some stations. Making one checks that the files can be saved, and plans the work."""

    def __init__(self, request: Request, stations: Sequence[Station]) -> None:
        self._name, self._stations = request.run, stations
        self.ledgers: dict[DeviceModel, Ledger] = {}
        self.outcomes: dict[DeviceModel, list[Outcome]] = {}
        self._backlogs: dict[DeviceModel, _Backlog] = {}
        self.total = 0
        for model, station in {station.model: station for station in stations}.items():
            self.ledgers[model] = Ledger(request, model)
            todo, self.outcomes[model] = self.ledgers[model].plan(station)
            self._backlogs[model] = _Backlog(todo, sum(other.model == model for other in stations))
            self.total += len(todo)
        self._arrivals: queue.SimpleQueue[tuple[DeviceModel, Outcome] | BaseException] = queue.SimpleQueue()

    def execute(self, on_outcome: Callable[[Outcome], None]) -> None:
        """Tune everything, saving each winner as it arrives, and close the stations."""
        threads = [threading.Thread(target=self._staff, args=[s], daemon=True) for s in self._stations]
        try:
            for thread in threads:
                thread.start()
            for _ in range(self.total):
                model, outcome = self._next_arrival()
                self.outcomes[model].append(outcome)
                on_outcome(outcome)
            forget_run(self._name)
            for station in self._stations:
                station.finish(self._name)
        finally:
            for backlog in self._backlogs.values():
                backlog.cancel()
            for station in self._stations:
                station.close()
            for thread in filter(threading.Thread.is_alive, threads):
                thread.join(_WIND_DOWN_S)

    def _next_arrival(self) -> tuple[DeviceModel, Outcome]:
        while True:
            # Ctrl-C doesn't end an endless wait on every platform.
            with contextlib.suppress(queue.Empty):
                arrival = self._arrivals.get(timeout=_POLL_S)
                if isinstance(arrival, BaseException):
                    raise arrival
                return arrival

    def _staff(self, station: Station) -> None:
        ledger, backlog = self.ledgers[station.model], self._backlogs[station.model]
        try:
            for problem in backlog:
                try:
                    outcome = station.tune(ledger.task(problem))
                except StationLostError as error:
                    warnings.warn(str(error), ForetuneWarning, stacklevel=1)
                    for orphan in backlog.abandon(problem):
                        cause = "every device of this model was lost"
                        self._arrivals.put((station.model, Outcome(orphan, "failed", cause=cause)))
                    return
                self._arrivals.put((station.model, ledger.settle(outcome)))
                backlog.done()
        except Stopped:
            return
        except BaseException as error:
            self._arrivals.put(error)
