"""Tuning one problem on one device. Every kind of run, local or not, comes down to `tune_problem`."""

import json
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from foretune.autotune import search
from foretune.autotune.failures import CandidateError, Failure
from foretune.autotune.measure.race import CLEARLY_SLOWER, TORCH, choose_winner, doubt, torch_wins
from foretune.autotune.measure.timing import Timing
from foretune.autotune.run.journal import Journal
from foretune.autotune.run.worker import ProblemFailed, StepFailed, Worker
from foretune.autotune.sampler.result import AllTrialsFailedError
from foretune.autotune.sampler.space import OneOf
from foretune.autotune.targets.base import DeviceProblem, Knobs, knobs_key
from foretune.kernels.config import Problem
from foretune.kernels.configs.entry import Entry

_MOST_FINALISTS = 10
_CAUSES_SHOWN = 3


@dataclass(frozen=True)
class Task:
    """A problem to tune. `run` names the journals, and `starts` are configs to try early."""

    problem: Problem
    run: str
    trials: int | None = None
    seed: int = 0
    incumbent: Entry | None = None
    starts: tuple[Knobs, ...] = ()


@dataclass(frozen=True)
class Outcome:
    """How a problem ended: with an `entry` that holds today's times, or with the `cause` of its failure.

    `kept` means that the entry on file held its own. `resumed` means that an interrupted run had finished it.
    """

    problem: Problem
    status: Literal["new", "changed", "kept", "resumed", "failed"]
    entry: Entry | None = None
    cause: str = ""
    trials: int = 0
    failures: tuple[tuple[Knobs, Failure], ...] = ()
    doubt: float = 0.0
    crowding: float = 0.0
    bytes_moved: int | None = None
    remark: str = ""


def tune_problem(task: Task, subject: DeviceProblem, worker: Worker) -> Outcome:
    """Search, race the finalists, and check the winner in full. Nothing is saved here."""
    tuning = _Tuning(task, subject, worker)
    try:
        tuning.search()
        outcome = tuning.decide()
    except ProblemFailed as error:
        outcome = Outcome(task.problem, "failed", cause=str(error))
    failures = tuple((json.loads(name), failure) for name, failure in tuning.failures().items())
    return replace(
        outcome,
        trials=sum(not isinstance(r, Failure) or r.kind != "dropped" for r in tuning.results.values()),
        failures=failures,
        bytes_moved=subject.bytes_moved(),
        remark=subject.remark(),
    )


class _Tuning:
    def __init__(self, task: Task, subject: DeviceProblem, worker: Worker) -> None:
        self._task, self._subject, self._worker = task, subject, worker
        self._provenance = subject.kernel_hash(), subject.compiler()
        self._journal = Journal(task.run, subject.model, task.problem, self._provenance)
        self.results = self._journal.results
        self._default = knobs_key(subject.default())
        on_file = task.incumbent
        self._incumbent = knobs_key(on_file.config) if on_file and subject.allows(on_file.config) else None
        self._holders = [name for name in dict.fromkeys((self._incumbent, self._default)) if name]

    def failures(self) -> dict[str, Failure]:
        return {name: result for name, result in self.results.items() if isinstance(result, Failure)}

    def _times(self) -> dict[str, float]:
        """The candidates that are still in, fastest first."""
        times = {name: result for name, result in self.results.items() if not isinstance(result, Failure)}
        return dict(sorted(times.items(), key=lambda item: item[1]))

    def _ask(self, method: str, *arguments: Any) -> Any:
        return self._worker.ask(self._subject, method, *arguments)

    def search(self) -> None:
        dropped = self._screen()
        for name in self._holders:
            self._measure(name)
        trials = self._task.trials or self._subject.trials
        starts = [*map(json.loads, self._holders), *self._task.starts]
        candidates = self._subject.candidates()
        listed: dict[str, Knobs] = {}
        if isinstance(candidates, list):
            rule = OneOf(config for config in candidates if knobs_key(config) not in dropped)
            if not rule.configs:
                return
            values, valid = rule.space, rule
            listed = {_without_blanks(config): dict(config) for config in rule.configs}
            if len(listed) <= trials:  # All will be measured, so there is nothing to choose.
                starts += [dict.fromkeys(values) | config for config in listed.values()]
        else:
            values, valid = candidates  # type: ignore[assignment]

        def measure(config: Knobs) -> float:
            # The search gives every config every knob, and the listed one may have fewer.
            result = self._measure(knobs_key(listed.get(_without_blanks(config), config)))
            if isinstance(result, Failure):
                raise CandidateError(result)
            return result

        try:
            search(measure, values, trials, self._task.seed, valid, starts)
        except AllTrialsFailedError:
            return

    def _screen(self) -> set[str]:
        try:
            dropped = {knobs_key(config): reason for config, reason in self._ask("screen")}
        except StepFailed:  # Whichever candidate did it will do it again by itself, and be blamed then.
            return set()
        for name in dropped.keys() - self.results.keys():
            self._journal.record(name, Failure("dropped", dropped[name]))
        return set(dropped)

    def _measure(self, name: str) -> float | Failure:
        while name not in self.results:
            leader = next(iter(self._times().items()), None)
            try:
                time = self._ask("measure", json.loads(name), leader and (json.loads(leader[0]), leader[1]))
                self._journal.record(name, time)
            except StepFailed as error:
                self._journal.record(error.culprit or name, error.failure)
        return self.results[name]

    def decide(self) -> Outcome:
        while times := self._times():
            best = min(times.values())
            close = [name for name, time in times.items() if time <= best * CLEARLY_SLOWER]
            finalists = dict.fromkeys([*close[:_MOST_FINALISTS], *filter(times.__contains__, self._holders)])
            winner = ""
            try:
                timings = self._ask("finals", [*map(json.loads, finalists)], self._holders, self._task.seed)
                winner = choose_winner(timings, self._default, self._incumbent)
                duel = None
                if TORCH in timings:
                    duel = self._ask("per_call", json.loads(winner), timings[winner], timings[TORCH])
                crowding = self._ask("crowding")
                self._ask("confirm", json.loads(winner))
            except StepFailed as error:
                culprit = error.culprit or winner
                if culprit not in finalists:
                    raise ProblemFailed(f"timing {culprit or 'the finalists'} failed: {error}") from None
                self._journal.record(culprit, error.failure)
            else:
                return replace(self._outcome(winner, timings, duel), crowding=crowding)
        causes = Counter(map(str, self.failures().values())).most_common()
        shown = "; ".join(f"{count} x {cause}" for cause, count in causes[:_CAUSES_SHOWN])
        more = f"; and {len(causes) - _CAUSES_SHOWN} more causes" if len(causes) > _CAUSES_SHOWN else ""
        raise ProblemFailed(f"every candidate failed ({shown}{more})")

    def _outcome(self, winner: str, timings: Mapping[str, Timing], duel: tuple[Timing, Timing] | None) -> Outcome:
        ours, on_file = timings[winner], self._task.incumbent
        holds = on_file if on_file and winner == self._incumbent and self._subject.is_current(on_file) else None

        def time_of(name: str) -> float | None:
            # Through the rounds that both ran, since one that dropped out saw only the start of the race.
            return _rounded(ours.median * timings[name].over(ours).median) if name in timings else None

        to_torch = duel is not None and torch_wins(*duel, holds.use if holds else None)
        entry = Entry(
            self._task.problem,
            json.loads(winner),
            "torch" if to_torch else "kernel",
            *map(time_of, (winner, self._default, TORCH)),  # type: ignore[arg-type]
        )
        entry = replace(entry, kernel_hash=self._provenance[0], compiler=self._provenance[1])
        outcome = Outcome(entry.problem, "changed" if on_file else "new", entry, doubt=doubt(timings, winner))
        return replace(outcome, status="kept") if holds and holds.use == entry.use else outcome


def _without_blanks(config: Mapping[str, Any]) -> str:
    return knobs_key({name: value for name, value in config.items() if value is not None})


def _rounded(time: float) -> float:
    return round(time, 3 - math.floor(math.log10(time)))
