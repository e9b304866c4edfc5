"""The order of one device model's work: tune the problems, then compare each kernel's winners across its sizes.

A range gets more sizes where its winner changes. Under a budget all problems are first tuned coarsely.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from foretune.autotune.measure.rematch import TORCH_IN_REACH
from foretune.autotune.run import budget
from foretune.autotune.run.device_tuner import DeviceTuner
from foretune.autotune.run.output_file import OutputFile, TuningRequest
from foretune.autotune.run.ranges import refuse_if_too_slow, sizes_to_add
from foretune.autotune.run.task import Audit, TuningOutcome, TuningTask
from foretune.autotune.selection import grid
from foretune.kernels.catalog import get_spec
from foretune.kernels.config import DeviceModel
from foretune.kernels.configs.entry import Entry
from foretune.kernels.configs.rejection import DISPUTED
from foretune.kernels.configs.size_range import SizeRange
from foretune.kernels.problem import Kind, Problem
from foretune.kernels.spec import Knobs

# The rest of the time that is left goes to comparing the new winners.
_SEARCH_SHARE = 0.75
_AUDIT_GAP_S = 2.0


class Job(NamedTuple):
    """A problem to tune, or with `rivals` to time those beside its winner, or to audit."""

    problem: Problem
    is_coarse: bool = False
    rivals: tuple[Knobs, ...] = ()
    audit: Audit | None = None


Jobs = Iterator[Job | None]
"""None stands for waiting until every job so far is done."""


@dataclass(frozen=True)
class Left:
    """What the budget didn't reach."""

    untuned: Sequence[Problem] = ()
    coarse: Sequence[Problem] = ()
    rules: Sequence[Kind] = ()

    def __bool__(self) -> bool:
        return bool(self.untuned or self.coarse or self.rules)


class Agenda:
    """`total` counts the jobs that are known so far, and `errors` say what went wrong beside the outcomes."""

    def __init__(self, request: TuningRequest, model: DeviceModel, tuner: DeviceTuner, deadline: float) -> None:
        self._request, self._deadline, self._is_timed = request, deadline, deadline < math.inf
        for key, sizes in request.ranges:
            refuse_if_too_slow(key, sizes, model)
        self.file = OutputFile(request, model)
        self._todo, resumed = self.file.plan(tuner, self._is_timed)
        self.outcomes = {outcome.problem: outcome for outcome in resumed}
        self.total, self.errors = len(self._todo), list[str]()
        self.comparisons: list[TuningOutcome] = []
        self._ranges, self._searched = list(request.ranges), set[Problem]()
        self._keys = list(dict.fromkeys(problem.kind for problem in self.file.asked))
        self._unrefined = {key for key, _ in request.ranges}
        self._half_compared: Kind | None = None
        self._unaudited, self._losers = {o.problem: -math.inf for o in resumed if _could_lose(o.entry)}, list[Problem]()

    def jobs(self) -> Jobs:
        for job in self._all_jobs():
            if job and budget.now() >= self._deadline:
                return
            yield job

    def task(self, job: Job) -> TuningTask:
        task = replace(self.file.task(job.problem), is_coarse=job.is_coarse, rivals=job.rivals, audit=job.audit)
        # Half, so that the finals of a search that is cut short still fit.
        return replace(task, limit_s=(self._deadline - budget.now()) / 2) if self._is_timed else task

    def record(self, job: Job, outcome: TuningOutcome) -> TuningOutcome:
        if job.audit:
            self._losers += [job.problem] * bool(outcome.losses)
            return outcome
        if job.rivals:
            self.file.note_compared(outcome)
            self.comparisons.append(outcome)
            if cause := next((f.cause for _, f in outcome.failures if f.kind == DISPUTED), None):
                self.errors.append(f"the entry for {job.problem} is in doubt, as another winner differs: {cause}")
            self._half_compared = job.problem.kind
            return outcome
        outcome = self.file.save(outcome)
        if outcome.status != "kept" and _could_lose(outcome.entry):
            self._unaudited[job.problem] = budget.now()
        if (earlier := self.outcomes.get(job.problem)) and earlier.entry:  # This run's own earlier entry.
            outcome = replace(outcome, status=earlier.status) if outcome.entry else earlier
        self.outcomes[job.problem] = outcome
        return outcome

    def save_half_learned_rule(self) -> None:
        """Keep the times of a comparison that the deadline cut short, so that a later run need take only the rest."""
        if key := self._half_compared:
            self.file.learner.save(key, self._covered(key))

    def untuned(self) -> list[Problem]:
        return [problem for problem in self._todo if problem not in self.outcomes]

    def left(self) -> Left:
        if not self._is_timed:
            return Left()
        due = [key for key in self._keys if self._is_due(key)]
        return Left(self.untuned(), [entry.problem for entry in self.file.coarse_entries()], due)

    def _all_jobs(self) -> Jobs:
        yield from self._try_largest_sizes()
        todo = self.untuned()
        is_ordered = self._request.from_workload or not self._is_timed
        yield from self._tune(todo if is_ordered else budget.breadth_first(todo))
        yield from self._tune_what_no_span_holds()
        for key in dict.fromkeys(key for key, _ in self._ranges):
            yield from self._learn(key)
        while True:
            yield from self._search_further()
            yield from self._audit()
            counts = {key: len(self._comparisons(key)) for key in self._keys}
            self.total += sum(counts.values())
            for key in self._keys:
                self.total -= counts[key]  # `_learn` counts its own.
                yield from self._learn(key)
            if not self._worth_searching():
                return

    def _tune(self, problems: Iterable[Problem]) -> Jobs:
        yield from (Job(problem, self._is_timed) for problem in problems)
        yield None

    def _try_largest_sizes(self) -> Jobs:
        """If a range doesn't fit the device, that shows at its largest size, before time goes to the others."""
        largest = {key.at(sizes.highs) for key, sizes in self._ranges}
        yield from self._tune([problem for problem in self._todo if problem in largest])
        for key, sizes in list(self._ranges):
            if (outcome := self.outcomes.get(key.at(sizes.highs))) and not outcome.entry:
                self.errors.append(f"range {sizes} of {key} was given up, as its largest size failed")
                self._ranges.remove((key, sizes))
                given_up = {p for p in self.untuned() if p.kind == key and sizes.holds(p.shape)}
                given_up -= {key.at(shape) for other in self._ranges_of(key) for shape in grid(other)}
                self._todo = [problem for problem in self._todo if problem not in given_up]
                self.total -= len(given_up)

    def _tune_what_no_span_holds(self) -> Jobs:
        """A recorded size shares a near one's winner, but that of another's kernel only if it was checked there."""
        for problem in sorted(self._request.recorded, reverse=True):
            is_ours = not get_spec(problem.op).needs_evidence
            if not (is_ours or problem in self._todo or self.file.is_served(problem)):
                self._todo.append(problem)
                self.file.asked.append(problem)
                self.total += 1
                yield from self._tune([problem])

    def _worth_searching(self) -> list[Problem]:
        entries = [entry for entry in self.file.coarse_entries() if entry.problem not in self._searched]
        is_wanted = self._is_timed and not self._request.rules_only
        return budget.by_possible_gain(entries, self._request.calls) if is_wanted else []

    def _search_further(self) -> Jobs:
        until = budget.now() + _SEARCH_SHARE * (self._deadline - budget.now())
        for problem in self._worth_searching():
            self._searched.add(problem)
            self.total += 1
            yield Job(problem)
            if budget.now() >= until:
                break
        yield None

    def _audit(self) -> Jobs:
        """A problem's races may all have met one busy neighbour, so new winners are timed again, and losers retuned."""
        due, self._unaudited = self._unaudited, {}
        self.total += len(due)
        for problem, saved_at in due.items():
            yield Job(problem, audit=Audit(max(saved_at + _AUDIT_GAP_S - budget.now(), 0.0)))
        yield None
        losers, self._losers = self._losers, []
        self.total += len(losers)
        yield from (Job(problem, bool((e := self.file.entry_for(problem)) and e.is_coarse)) for problem in losers)
        yield None

    def _ranges_of(self, key: Kind) -> list[SizeRange]:
        return [sizes for own, sizes in self._ranges if own == key]

    def _covered(self, key: Kind) -> list[SizeRange]:
        has_entry = self.file.entry_for
        return [sizes for sizes in self._ranges_of(key) if all(has_entry(key.at(s)) for s in grid(sizes))]

    def _is_due(self, key: Kind) -> bool:
        return key in self._unrefined or self.file.learner.is_due(key, self._covered(key))

    def _comparisons(self, key: Kind) -> dict[Problem, tuple[Knobs, ...]]:
        learner = self.file.learner
        return learner.comparisons(key) if learner.is_due(key, self._covered(key)) else {}

    def _learn(self, key: Kind) -> Jobs:
        learner = self.file.learner
        while True:
            if learner.is_due(key, self._covered(key)):
                comparisons = learner.comparisons(key)
                self.total += len(comparisons)
                yield from (Job(problem, rivals=rivals) for problem, rivals in comparisons.items())
                yield None
                learner.save(key, self._covered(key))
                self._half_compared = None
            table = learner.table(key)
            shapes = (shape for sizes in self._covered(key) if table for shape in sizes_to_add(sizes, table))
            added = [p for shape in dict.fromkeys(shapes) if (p := key.at(shape)) not in self.outcomes]
            if not added:
                self._unrefined.discard(key)
                return
            self._todo += added
            self.file.asked += added
            self.total += len(added)
            yield from self._tune(added)


def _could_lose(entry: Entry | None) -> bool:
    """Whether it isn't the default, or torch is near enough that a disturbance could have decided between the two."""
    if entry is None or entry.time_us is None:
        return False
    return entry.time_us != entry.default_us or (entry.torch_us or math.inf) < TORCH_IN_REACH * entry.time_us
