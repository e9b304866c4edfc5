"""One task on one device. Every kind of run comes down to `tune_problem`."""

import contextlib
import json
import math
import time
from collections import Counter
from dataclasses import replace

from foretune.autotune.failures import Failure, ProblemError, StepError, first_line
from foretune.autotune.measure.race import TORCH, pick_finalists
from foretune.autotune.measure.rematch import Series
from foretune.autotune.processes.steps import StepFile
from foretune.autotune.review.figures import format_config
from foretune.autotune.sampler.study import Result
from foretune.autotune.session import budget
from foretune.autotune.session.attempts import Attempts, Build
from foretune.autotune.session.device import missing_threads
from foretune.autotune.session.probing import Prober
from foretune.autotune.session.retiming import audit, compare, rejections_of
from foretune.autotune.session.task import Status, TuningOutcome, TuningTask
from foretune.autotune.session.trials import Trials
from foretune.autotune.targets.base import SCREEN
from foretune.kernels.config import Shape
from foretune.kernels.configs.entry import Entry
from foretune.kernels.configs.evidence import Objections
from foretune.kernels.configs.rejection import DISPUTED, TOO_LARGE, WRONG
from foretune.kernels.configs.validity import torch_version

# An entry that is this near the best of a short search needs no full one.
_STILL_GOOD = 1.1
_CAUSES_SHOWN, _CONFIGS_SHOWN = 3, 4


def tune_problem(task: TuningTask, build: Build, steps: StepFile) -> TuningOutcome:
    """Do `task` in this process, on the current device. Nothing is saved here."""
    started = time.monotonic()
    try:
        with contextlib.closing(Attempts(build, steps, task.deaths)) as device:
            if task.audit or task.rivals:
                outcome = (audit if task.audit else compare)(task, device)
            else:
                outcome = _Search(task, device).run()
            outcome = replace(outcome, warning=outcome.warning or missing_threads(device.subject.model))
    except Exception as error:  # A user's rule that raises must not cost the other problems.
        outcome = TuningOutcome(task.problem, "failed", cause=first_line(error))
    return replace(outcome, seconds=round(time.monotonic() - started, 3))


class _Search:
    """Search, race the finalists, and check the winner in full and at other sizes. Configs go by their `knobs_key`."""

    def __init__(self, task: TuningTask, device: Attempts) -> None:
        self._task, self._device, self._subject = task, device, (subject := device.subject)
        self._trials, entry = Trials(subject, task.run), task.on_file
        self._on_file = self._trials.name_of(entry.config) if entry and subject.allows(entry.config) else None
        self._use_on_file = entry.use if entry and not entry.is_coarse and subject.is_current(entry) else None
        self._incumbents = [name for name in (self._on_file, self._trials.default) if name]
        self._is_coarse, self._until = task.is_coarse, budget.now() + task.limit_s
        self._failed_probes: dict[str, tuple[Shape, Failure]] = {}

    def run(self) -> TuningOutcome:
        problem, subject = self._task.problem, self._subject
        try:
            self._device.open()
            self._search()
            while not (outcome := self._with_span(self._decide())):
                continue
            if outcome.status == "kept" and _findings(outcome.entry) != _findings(self._task.on_file):
                outcome = replace(outcome, status="changed")
        except ProblemError as error:
            outcome = TuningOutcome(problem, "failed", cause=str(error))
        failures = {name: (problem.shape, failure) for name, failure in self._trials.failures().items()}
        failures |= self._failed_probes
        return replace(
            outcome,
            trials=self._trials.count(),
            failures=tuple((json.loads(name), failure) for name, (_, failure) in failures.items()),
            rejections=rejections_of(subject, failures),
            remark=outcome.remark or subject.remark(),
            warning=self._trials.journal.warning,
        )

    def _search(self) -> None:
        # A new process may never choose these again, so they would be missing from the study and from the file.
        for step, failure in self._task.deaths.items():
            if step.startswith("{") and self._trials.name_of(json.loads(step)) and step not in self._trials.failures():
                self._trials.add(step, failure)
        self._drop_rejected()
        if self._needs_only_checking():
            self._extend(budget.COARSE_TRIALS)
            times = self._trials.times()
            if self._on_file in times and times[self._on_file] <= min(times.values()) * _STILL_GOOD:
                return
        if not self._is_coarse:  # Screening may compile the whole space.
            # If a candidate makes it fail, that one will fail again by itself, and be blamed then.
            with contextlib.suppress(StepError):
                for config, reason in self._device.attempt(self._subject.screen, step=SCREEN):
                    self._trials.drop(config, reason)
        self._extend(budget.COARSE_TRIALS if self._is_coarse else self._task.trials or self._subject.trials)

    def _needs_only_checking(self) -> bool:
        """After an edit the entry's config is likely still good. A few others run too, as witnesses and rivals."""
        entry = self._task.on_file
        if not (self._task.renews and self._subject.spec.needs_evidence and entry and self._on_file):
            return False
        return not entry.is_coarse and entry.compiler == self._subject.compiler()

    def _drop_rejected(self) -> None:
        """A config that was wrong at this key stays out, since it may be wrong only for some inputs.

        One that merely failed at this very problem gets another try. So do all where even the default was wrong and
        none won, since then it may be the reference or the tolerance that has been mended.
        """
        problem, on_file, trials = self._task.problem, self._task.on_file, self._trials
        objections = Objections(self._task.rejections, self._subject.kernel_hash())
        wrong = {trials.name_of(r.config) for r in objections.rejections if (r.problem, r.kind) == (problem, WRONG)}
        is_afresh = trials.default in wrong and (on_file is None or objections.bar(on_file, problem) is not None)
        for each in objections.rejections:
            is_retried = each.problem == problem and (is_afresh or each.kind not in (WRONG, TOO_LARGE))
            if each.kind != DISPUTED and not is_retried and each.problem.keyed == problem.keyed:
                trials.drop(each.config, f"tuning found {each}")

    def _extend(self, count: int) -> None:
        task, trials = self._task, self._trials
        # However short the search, it can't end a dispute without running the configs that differed.
        disputed = (r.config for r in task.rejections if (r.problem, r.kind) == (task.problem, DISPUTED))
        for name in (*self._incumbents, *map(trials.name_of, filter(self._subject.allows, disputed))):
            if name and name not in trials.results:
                trials.add(name, self._measure(name))
        self._is_coarse |= not trials.extend(
            self._measure,
            min(count, task.trials or count),
            task.seed,
            [*map(json.loads, self._incumbents), *task.starts],
            is_late=lambda: budget.now() > self._until,
            stops_early=task.trials is None,
        )

    def _measure(self, name: str) -> Result:
        while True:
            times = self._trials.times()
            leader = min(times, key=times.__getitem__, default=None)
            try:
                return self._device.attempt(self._device.measurer.measure, name, leader, times)
            except StepError as error:
                if error.step != leader:
                    return error.failure
                self._trials.add(error.step, error.failure)

    def _decide(self) -> TuningOutcome:
        task, device = self._task, self._device
        while True:
            self._refuse_a_dispute()
            if not (times := self._trials.times()):
                raise ProblemError(self._every_failure())
            looks = {name: times[name] for name in pick_finalists(times, dict.fromkeys(self._incumbents))}
            series = Series(looks, self._trials.default, self._on_file, is_stale=self._use_on_file is None)
            try:
                device.attempt(device.measurer.decide, series, self._use_on_file, task.seed, task.is_coarse)
                return self._outcome(series, times)
            except StepError as error:
                if error.step not in looks:
                    raise ProblemError(f"timing {error.step or 'the finalists'} failed: {error}") from None
                self._trials.add(error.step, error.failure)

    def _outcome(self, series: Series, looks: dict[str, float]) -> TuningOutcome:
        task, subject, winner = self._task, self._subject, series.winner()
        times = {name: round(time, 3 - math.floor(math.log10(time))) for name, time in series.times().items()}
        entry = Entry(
            task.problem,
            json.loads(winner),
            "torch" if series.to_torch() else "kernel",
            time_us=times[winner],
            default_us=times.get(self._trials.default),
            torch_us=times.get(TORCH),
            kernel_hash=subject.kernel_hash(),
            compiler=subject.compiler(),
            torch_version=torch_version() if TORCH in times and subject.spec.has_fallback else "",
            # Another config may have led the races, but only while the machine was slower than it had been.
            is_coarse=self._is_coarse or winner != series.leader(),
            example=self._device.attempt(subject.example, json.loads(winner)),
        )
        holds = (winner, entry.use) == (self._on_file, self._use_on_file)
        status: Status = "kept" if holds else "changed" if task.on_file else "new"
        ratios = {name: max(time / looks[winner], 1.0) for name, time in looks.items()}
        ratios |= {name: time / times[winner] for name, time in times.items() if name != TORCH}
        # A short race leaves doubt by design, and the entry says so.
        doubt, crowding = 0.0 if task.is_coarse else series.doubt(), self._device.measurer.crowding()
        outcome = TuningOutcome(task.problem, status, entry, doubt=doubt, crowding=crowding, ratios=ratios)
        return replace(outcome, launched=self._device.attempt(subject.launched, entry.config))

    def _with_span(self, outcome: TuningOutcome) -> TuningOutcome | None:
        """Give the winner the span of sizes that it may serve. None if the probes find it faulty."""
        entry, times = outcome.entry, self._trials.times()
        if entry is None or not self._subject.free_axes():
            return outcome
        sound = sorted(times, key=lambda name: name != self._trials.default)
        prober = Prober(self._device, entry.config, [*map(json.loads, sound)])
        span = prober.span()
        self._failed_probes = prober.failed | self._failed_probes
        for name, (_, failure) in prober.failed.items():
            # A config may be made for sizes up to some limit. One that fails at its own size or below is faulty.
            if failure.kind != TOO_LARGE:
                self._trials.add(name, failure)
        if self._trials.name_of(entry.config) in self._trials.failures():
            return None
        self._refuse_a_dispute()
        remark = prober.limit and f"the entry for {entry.problem.sizes} serves only {span}: {prober.limit}"
        return replace(outcome, entry=replace(entry, checked=span), remark=remark)

    def _every_failure(self) -> str:
        causes = Counter(map(str, self._trials.failures().values())).most_common()
        shown = _some([f"{count} x {cause}" for cause, count in causes], _CAUSES_SHOWN)
        return f"every candidate failed ({shown})"

    def _refuse_a_dispute(self) -> None:
        """Configs that agree with each other differ from the default in the same words."""
        groups: dict[str, list[str]] = {"": []}
        for name, result in self._trials.results.items():
            if not isinstance(result, Failure) or result.kind == DISPUTED:
                cause = f" ({result.cause})" if isinstance(result, Failure) else ""
                groups.setdefault(cause, []).append(format_config(json.loads(name)))
        if len(groups) > 1:
            parts = (f"[{_some(configs, _CONFIGS_SHOWN)}]{cause}" for cause, configs in groups.items() if configs)
            doubt = "its configs disagree, and no reference says which are right"
            raise ProblemError(f"{doubt}; those in one bracket agree: {', '.join(parts)}")


def _findings(entry: Entry | None) -> object:
    """What must be saved even though the config stays."""
    return entry and (entry.checked, json.dumps(entry.example, sort_keys=True))


def _some(texts: list[str], most: int) -> str:
    return "; ".join(texts[:most]) + f"; and {len(texts) - most} more" * (len(texts) > most)
