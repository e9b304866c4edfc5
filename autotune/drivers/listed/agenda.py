"""The order of one device model's work: tune the problems, then compare each kernel's winners across its sizes.

A range gets more sizes where its winner changes. Under a budget all problems are first tuned coarsely.
"""

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from foretune.autotune.drivers.listed.local import DeviceTuner
from foretune.autotune.drivers.listed.plan import TuningRequest, tunable
from foretune.autotune.drivers.listed.ranges import refuse_if_too_slow, sizes_to_add
from foretune.autotune.measure.rematch import TORCH_IN_REACH
from foretune.autotune.selection import Selection, grid
from foretune.autotune.session import budget
from foretune.autotune.session.folder import digest, in_cache
from foretune.autotune.session.output_file import OutputFile, with_outcomes
from foretune.autotune.session.report import Results
from foretune.autotune.session.task import Audit, TuningOutcome, TuningTask
from foretune.autotune.session.workload import group_workload, near_shape
from foretune.kernels.catalog import get_spec
from foretune.kernels.configs.entry import Entry
from foretune.kernels.configs.evidence import Evidence
from foretune.kernels.configs.rejection import DISPUTED
from foretune.kernels.configs.shape_index import index_by_op_and_dtype
from foretune.kernels.configs.size_range import SizeRange
from foretune.kernels.problem import Kind, Problem

# The rest of the time that is left goes to comparing the new winners.
_SEARCH_SHARE = 0.75
# Half, so that the finals of a search that is cut short still fit.
_SHARE_OF_TIME_LEFT = 0.5
_AUDIT_GAP_S = 2.0

Tasks = Iterator[TuningTask | None]
"""None stands for waiting for a task that is running."""


class Agenda:
    """`total` counts the problems that were resumed, and the tasks that are known so far."""

    def __init__(self, request: TuningRequest, tuner: DeviceTuner) -> None:
        for kind, sizes in request.ranges:
            refuse_if_too_slow(kind, sizes, tuner.model)
        self._request, self._ranges, self._file = request, list(request.ranges), OutputFile(request, tuner.model)
        self._asked, self._errors = request.problems_for(self._file), list[str]()
        if request.problems is None and not self._file.path.exists():
            self._errors.append(f"there is no {self._file.path} to renew; check --out, or name a --workload or an --op")
        self._kinds = dict.fromkeys(problem.kind for problem in self._asked)
        self._current = self._find_current(tuner)
        self._outcomes, self._comparisons = self._resumed(), list[TuningOutcome]()
        self._todo = [] if request.rules_only else self._unfinished()
        self.total = len(self._outcomes)
        self._unaudited = {problem: -math.inf for problem, each in self._outcomes.items() if _could_lose(each.entry)}
        self._searched, self._losers = set[Problem](), list[Problem]()
        self._unrefined, self._uncompared = {kind for kind, _ in self._ranges}, Counter[Kind]()
        self._tasks, self._given_back, self._running = self._all_tasks(), list[TuningTask](), 0

    # What is left to do, as the run starts.

    def _find_current(self, tuner: DeviceTuner) -> set[Problem]:
        file = self._file
        entries = [e for p, e in file.entries.items() if p.kind in self._kinds and not file.is_barred(e)]
        current = tuner.current(entries) - file.faulty
        file.learner.note_current(entry for entry in entries if entry.problem in current)
        return current

    def _resumed(self) -> dict[Problem, TuningOutcome]:
        resumed = {}
        with contextlib.suppress(OSError):
            for model, outcome, *_ in in_cache(self._request.run).records().values():
                if model == self._file.model and outcome.problem in self._current:
                    entry = self._file.entries[outcome.problem]
                    resumed[outcome.problem] = replace(outcome, status="resumed", entry=entry)
        return resumed

    def _unfinished(self) -> list[Problem]:
        request, entries = self._request, self._file.entries
        # Under a budget a coarse entry waits for its turn, and otherwise it is as good as missing.
        done = {p for p in self._current if request.missing and (request.has_budget or not entries[p].is_coarse)}
        todo = [problem for problem in self._asked if problem not in done and problem not in self._outcomes]
        if not request.calls:
            return budget.breadth_first(todo) if request.has_budget else todo
        tuned = index_by_op_and_dtype(done)
        return [p for p in todo if p in entries or near_shape(p.shape, tuned[p.kind]) is None]

    # For the scheduler.

    def take(self) -> TuningTask | None:
        """The next task. None if there is none, or none until a running one has ended."""
        task = self._given_back.pop() if self._given_back else next(self._tasks, None)
        self._running += task is not None
        return task

    def give_back(self, task: TuningTask, has_devices: bool) -> None:
        """Its device was lost."""
        self._running -= 1
        self._given_back.append(task)
        for problem in () if has_devices else self._untuned():
            self._outcomes[problem] = TuningOutcome(problem, "failed", cause="every device of this model was lost")

    def record(self, task: TuningTask, outcome: TuningOutcome) -> TuningOutcome:
        self._running -= 1
        if task.audit:
            self._losers += [task.problem] * bool(outcome.losses)
            return outcome
        outcome = self._file.add(outcome)
        if outcome.entry or outcome.rejections:
            self._file.change(partial(with_outcomes, outcomes=[outcome]))
        return self._note_compared(outcome) if task.rivals else self._note_searched(outcome)

    def _note_searched(self, outcome: TuningOutcome) -> TuningOutcome:
        problem, entry, model = outcome.problem, outcome.entry, self._file.model
        if entry:
            self._current.add(problem)
            with contextlib.suppress(OSError):  # The search has warned that the run can't resume.
                if not entry.is_coarse:
                    in_cache(self._request.run).record(digest((model, problem)), model, outcome)
        if outcome.status != "kept" and _could_lose(entry):
            self._unaudited[problem] = budget.now()
        if (earlier := self._outcomes.get(problem)) and earlier.entry:  # This run's own earlier entry.
            outcome = replace(outcome, status=earlier.status) if entry else earlier
        self._outcomes[problem] = outcome
        return outcome

    def _note_compared(self, outcome: TuningOutcome) -> TuningOutcome:
        self._file.learner.note_compared(outcome)
        self._comparisons.append(outcome)
        if cause := next((failure.cause for _, failure in outcome.failures if failure.kind == DISPUTED), None):
            self._errors.append(f"the entry for {outcome.problem} is in doubt, as another winner differs: {cause}")
        self._uncompared[kind := outcome.problem.kind] -= 1
        if not self._uncompared[kind]:
            self._save_rule(kind)
        return outcome

    def save_half_learned_rules(self) -> None:
        """Keep the times of comparisons that the deadline cut short, so that a later run need take only the rest."""
        for kind in (+self._uncompared).keys() & {outcome.problem.kind for outcome in self._comparisons}:
            self._save_rule(kind)

    def results(self) -> Results:
        file, outcomes, rules = self._file, [*self._outcomes.values()], [*self._file.learner.learned.values()]
        results = Results(file.model, file.path, outcomes, rules, self._comparisons, errors=self._errors)
        if self._request.has_budget:
            results.untuned, results.coarse = self._untuned(), [entry.problem for entry in self._coarse_entries()]
            results.unlearned = sorted(self._unrefined.union(self._due(self._kinds)))
        return results

    # The order of the work.

    def _all_tasks(self) -> Tasks:
        yield from self._try_largest_sizes()
        yield from self._tune(self._untuned())
        yield from self._tune_what_no_span_holds()
        yield from self._learn(dict.fromkeys(kind for kind, _ in self._ranges))
        while True:
            yield from self._search_further()
            yield from self._audit()
            yield from self._tune_what_winners_launch()
            yield from self._learn(self._kinds)
            if not self._worth_searching():
                return

    def _each(self, problems: Collection[Problem], options: Callable[[Problem], dict[str, Any]]) -> Tasks:
        """Each task is made only as it is taken, so that it starts from the latest winners. Then all are awaited."""
        self.total += len(problems)
        for problem in problems:
            yield replace(self._file.task(problem, _SHARE_OF_TIME_LEFT), **options(problem))
        while self._running:
            yield None

    def _tune(self, problems: Collection[Problem]) -> Tasks:
        return self._each(problems, lambda problem: {"is_coarse": self._request.has_budget})

    def _tune_more(self, problems: list[Problem]) -> Tasks:
        self._asked += problems
        self._todo += problems
        return self._tune(problems)

    def _untuned(self) -> list[Problem]:
        return [problem for problem in self._todo if problem not in self._outcomes]

    def _try_largest_sizes(self) -> Tasks:
        """If a range doesn't fit the device, that shows at its largest size, before time goes to the others."""
        largest = {kind.at(sizes.highs) for kind, sizes in self._ranges}
        yield from self._tune([problem for problem in self._todo if problem in largest])
        for kind, sizes in list(self._ranges):
            if (outcome := self._outcomes.get(kind.at(sizes.highs))) and not outcome.entry:
                self._errors.append(f"range {sizes} of {kind} was given up, as its largest size failed")
                self._ranges.remove((kind, sizes))
                wanted = {own.at(shape) for own, other in self._ranges for shape in grid(other)}
                self._todo = [p for p in self._todo if p in wanted or p.kind != kind or not sizes.holds(p.shape)]

    def _tune_what_no_span_holds(self) -> Tasks:
        """A recorded size shares a near one's winner, but that of another's kernel only if it was checked there."""
        file = self._file
        for problem in sorted(self._request.calls, reverse=True):
            if get_spec(problem.op).needs_evidence and problem not in self._todo:
                own = Evidence((file.entries[p], file.path) for p in self._current if p.kind == problem.kind)
                if not own.serves(problem, file.rejections):
                    yield from self._tune_more([problem])

    def _tune_what_winners_launch(self) -> Tasks:
        """A function's kernels come after it, and only its winner's, so the two searches add and don't multiply."""
        met = {*self._todo, *self._file.entries}
        while launched := sorted({p for outcome in self._outcomes.values() for p in outcome.launched} - met):
            met.update(launched)
            problems = tunable(launched, "among the kernels that a function launches", Selection())
            self._kinds |= dict.fromkeys(problem.kind for problem in problems)
            yield from self._tune_more(problems)

    def _coarse_entries(self) -> list[Entry]:
        return [e for p in self._asked if p in self._current and (e := self._file.entries[p]).is_coarse]

    def _worth_searching(self) -> list[Problem]:
        request, entries = self._request, [e for e in self._coarse_entries() if e.problem not in self._searched]
        calls = {head: sum(request.calls[p] for p in group) for head, group in group_workload(request.calls).items()}
        return budget.by_possible_gain(entries, calls) if request.has_budget and not request.rules_only else []

    def _search_further(self) -> Tasks:
        until = budget.now() + _SEARCH_SHARE * (self._request.deadline - budget.now())
        for problem in self._worth_searching():
            self._searched.add(problem)
            self.total += 1
            yield self._file.task(problem, _SHARE_OF_TIME_LEFT)
            if budget.now() >= until:
                break
        while self._running:
            yield None

    def _audit(self) -> Tasks:
        """A problem's races may all have met one busy neighbour, so new winners are timed again, and losers retuned."""
        saved_at, self._unaudited, self._losers = self._unaudited, {}, []
        yield from self._each(saved_at, lambda p: {"audit": Audit(max(saved_at[p] + _AUDIT_GAP_S - budget.now(), 0))})
        yield from self._each(self._losers, lambda problem: {"is_coarse": self._file.entries[problem].is_coarse})

    def _learn(self, kinds: Collection[Kind]) -> Tasks:
        """Learn their rules, and go on adding sizes to their ranges for as long as the rules call for that."""
        learner = self._file.learner
        while kinds:
            due = self._due(kinds)
            rivals = {problem: configs for kind in due for problem, configs in learner.comparisons(kind).items()}
            self._uncompared = Counter(problem.kind for problem in rivals)
            for kind in due:
                if kind not in self._uncompared and budget.now() < self._request.deadline:
                    self._save_rule(kind)
            yield from self._each(rivals, lambda problem: {"rivals": rivals[problem]})  # noqa: B023
            added = [problem for kind in kinds for problem in self._sizes_to_add(kind)]
            self._unrefined.difference_update(set(kinds) - {problem.kind for problem in added})
            kinds = dict.fromkeys(problem.kind for problem in added)
            yield from self._tune_more(added)

    def _sizes_to_add(self, kind: Kind) -> list[Problem]:
        losses = self._file.learner.losses(kind)
        shapes = (shape for sizes in self._covered(kind) for shape in sizes_to_add(sizes, losses))
        return [problem for shape in dict.fromkeys(shapes) if (problem := kind.at(shape)) not in self._outcomes]

    def _covered(self, kind: Kind) -> list[SizeRange]:
        """The kind's ranges that have an entry at each size of their grid."""
        ranges = (sizes for own, sizes in self._ranges if own == kind)
        return [sizes for sizes in ranges if all(kind.at(shape) in self._file.entries for shape in grid(sizes))]

    def _due(self, kinds: Iterable[Kind]) -> list[Kind]:
        return [kind for kind in kinds if self._file.learner.is_due(kind, self._covered(kind))]

    def _save_rule(self, kind: Kind) -> None:
        self._file.learner.save(kind, self._covered(kind))


def _could_lose(entry: Entry | None) -> bool:
    """Whether it isn't the default, or torch is near enough that a disturbance could have decided between the two."""
    if entry is None or entry.time_us is None:
        return False
    return entry.time_us != entry.default_us or (entry.torch_us or math.inf) < TORCH_IN_REACH * entry.time_us
