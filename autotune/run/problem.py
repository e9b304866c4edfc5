"""Tuning one problem on one device. Every kind of run, local or not, comes down to `tune_problem`."""

import json
import math
from dataclasses import replace

from foretune.autotune.failures import Failure
from foretune.autotune.measure.measurer import Measurer, Verdict
from foretune.autotune.measure.race import TORCH, pick_finalists
from foretune.autotune.processes.supervisor import RequestError
from foretune.autotune.run import budget
from foretune.autotune.run.causes import dispute, every_failure
from foretune.autotune.run.journal import stored_study
from foretune.autotune.run.probing import Prober
from foretune.autotune.run.task import Audit, Status, TuningOutcome, TuningTask
from foretune.autotune.run.worker import ProblemError, Worker
from foretune.autotune.sampler.space import OneOf, Point, Space
from foretune.autotune.sampler.study import Result, times_of
from foretune.autotune.targets.base import DeviceProblem
from foretune.kernels.config import Shape
from foretune.kernels.configs.entry import Entry
from foretune.kernels.configs.evidence import Objections, body_hash
from foretune.kernels.configs.rejection import DISPUTED, TOO_LARGE, WRONG, Rejection
from foretune.kernels.configs.size_range import spell
from foretune.kernels.spec import Knobs, KnobSpace, knobs_key

# These say only that a config doesn't suit a size. After any other failure it is trusted only where it was checked.
_HARMLESS = ("dropped", "layout", "compile", "out of memory")
# On a shared machine, the ratio of two kernels' times moves this much from one minute to the next.
_LEAST_LOSS = 0.05
# An entry that is this near the best of a short search needs no full one.
_STILL_GOOD = 1.1


def tune_problem(task: TuningTask, subject: DeviceProblem, worker: Worker) -> TuningOutcome:
    """Search, race the finalists, and check the winner in full and at other sizes. Nothing is saved here."""
    if task.audit and task.on_file:
        return _audit(task.audit, task.on_file, subject, worker)
    tuning = _Tuning(task, subject, worker)
    try:
        if task.rivals:
            return tuning.with_rejections(tuning.compare())
        tuning.search()
        outcome = tuning.conclude()
    except ProblemError as error:
        outcome = TuningOutcome(task.problem, "failed", cause=str(error))
    failures = tuning.failures() | {name: failure for name, (_, failure) in tuning.wrong_elsewhere.items()}
    outcome = replace(
        outcome,
        trials=len(times_of(tuning.study.results())),
        failures=tuple((json.loads(name), failure) for name, failure in failures.items()),
        bytes_moved=subject.bytes_moved(),
        remark=outcome.remark or subject.remark(),
    )
    return tuning.with_rejections(outcome)


def _audit(audit: Audit, entry: Entry, subject: DeviceProblem, worker: Worker) -> TuningOutcome:
    default = subject.default()
    try:
        rival = default if audit.checks_results or entry.default_us else None
        ratios, crowding = worker.call(subject, Measurer.audit, entry, rival, *audit)
    except RequestError as error:
        if entry.config == default or error.step != knobs_key(default) or error.failure.kind == DISPUTED:
            raise ProblemError(str(error)) from None
        # A default that can't run, or is wrong, is no rival.
        ratios, crowding = worker.call(subject, Measurer.audit, entry, None, *audit)
    losses = {name: ratio.median for name, ratio in ratios.items() if ratio.median > 1 + max(ratio.noise, _LEAST_LOSS)}
    return TuningOutcome(entry.problem, "measured", crowding=crowding, losses=losses)


class _Tuning:
    """The study knows a config as a point of its space, and the worker knows it by its `knobs_key`."""

    def __init__(self, task: TuningTask, subject: DeviceProblem, worker: Worker) -> None:
        self._task, self._subject, self._worker = task, subject, worker
        candidates, default = subject.candidates(), subject.default()
        self._listed: list[Knobs] = []
        if isinstance(candidates, list):
            self._listed, rule = candidates, OneOf([*candidates, default])
            candidates = KnobSpace(rule.space, rule)
        self._space, self._valid = Space(candidates.values), candidates.valid
        # A point has every knob, and a listed config may have fewer.
        self._names = {self._space.point(config): knobs_key(config) for config in (*self._listed, default)}
        if (default_point := self._space.point(default)) is None:
            raise ProblemError(f"the default config, {knobs_key(default)}, is outside the space")
        self._default = default_point
        on_file = task.on_file
        self._on_file = self._space.point(on_file.config) if on_file and subject.allows(on_file.config) else None
        self._incumbents = [point for point in dict.fromkeys((self._on_file, self._default)) if point is not None]
        self.wrong_elsewhere: dict[str, tuple[Shape, Failure]] = {}
        self._is_coarse, self._until = task.is_coarse, budget.now() + task.limit_s
        self._hash, self._compiler = subject.kernel_hash(), subject.compiler()
        self.study = stored_study(task.run, (subject.model, task.problem, (self._hash, self._compiler)), self._space)

    def _name(self, point: Point) -> str:
        return self._names.get(point) or knobs_key(self._space.config(point))

    def failures(self) -> dict[str, Failure]:
        return {self._name(point): r for point, r in self.study.results().items() if isinstance(r, Failure)}

    def with_rejections(self, outcome: TuningOutcome) -> TuningOutcome:
        problem, shapes = outcome.problem, {name: shape for name, (shape, _) in self.wrong_elsewhere.items()}
        code = body_hash(self._hash)
        rejections = (
            Rejection(problem.at(shapes.get(knobs_key(config), problem.shape)), config, kind, code)
            for config, (kind, _) in outcome.failures
            if kind not in _HARMLESS
        )
        return replace(outcome, rejections=tuple(rejections))

    def _times(self) -> dict[Point, float]:
        """The candidates that are still in."""
        return {point: r for point, r in self.study.results().items() if not isinstance(r, Failure)}

    def search(self) -> None:
        self._drop_rejected()
        if self._needs_only_checking():
            self._extend(budget.COARSE_TRIALS)
            times = self._times()
            if self._on_file in times and times[self._on_file] <= min(times.values()) * _STILL_GOOD:
                return
        if not self._is_coarse:  # Screening may compile the whole space.
            self._screen()
        self._extend(budget.COARSE_TRIALS if self._is_coarse else self._task.trials or self._subject.trials)

    def _needs_only_checking(self) -> bool:
        """After an edit the entry's config is likely still good. A few others run too, as witnesses and rivals."""
        entry = self._task.on_file
        if not (self._task.renews and self._subject.needs_evidence and entry and self._on_file is not None):
            return False
        return not entry.is_coarse and entry.compiler == self._compiler

    def _drop_rejected(self) -> None:
        """A config that was wrong at this key stays out, since it may be wrong only for some inputs.

        One that merely failed at this very problem gets another try. So do all where even the default was wrong and
        none won, since then it may be the reference or the tolerance that has been mended.
        """
        problem, on_file, known = self._task.problem, self._task.on_file, self.study.results()
        objections = Objections(self._task.rejections, self._hash)
        wrong_here = {
            self._space.point(r.config) for r in objections.rejections if (r.problem, r.kind) == (problem, WRONG)
        }
        is_afresh = self._default in wrong_here and (on_file is None or objections.bar(on_file, problem) is not None)
        for each in objections.rejections:
            is_retried = each.problem == problem and (is_afresh or each.kind not in (WRONG, TOO_LARGE))
            point = None if each.kind == DISPUTED or is_retried else self._space.point(each.config)
            if point is not None and point not in known and each.problem.keyed == problem.keyed:
                self.study.add(point, Failure("dropped", f"tuning found {each}"))

    def _extend(self, trials: int) -> None:
        # However short the search, it can't end a dispute without running the configs that differed.
        disputed = (r.config for r in self._task.rejections if (r.problem, r.kind) == (self._task.problem, DISPUTED))
        for point in (*self._incumbents, *(self._space.point(c) for c in disputed if self._subject.allows(c))):
            if point is not None and point not in self.study.results():
                self.study.add(point, self._measure(point))
        task, trials = self._task, min(trials, self._task.trials or trials)
        starts = [*map(self._space.config, self._incumbents), *task.starts]
        dropped = sum(failure.kind == "dropped" for failure in self.failures().values())
        if len(self._names) - dropped <= trials:  # All will be measured, so there is nothing to choose.
            starts += [dict.fromkeys(knob.name for knob in self._space.knobs) | config for config in self._listed]
        is_late = lambda: budget.now() > self._until  # noqa: E731
        stops_early = task.trials is None
        self._is_coarse |= not self.study.extend(
            self._measure, trials, task.seed, self._valid, starts, is_late, stops_early=stops_early
        )

    def compare(self) -> TuningOutcome:
        task, known = self._task, self.failures()
        assert task.on_file is not None
        rivals = {knobs_key(config): config for config in task.rivals}
        failures = {name: known[name] for name in rivals if name in known}
        unfit = (name for name, config in rivals.items() if not self._subject.can_run(config))
        failures |= dict.fromkeys(unfit, Failure("dropped", "the kernel's rules exclude it at this size"))
        ratios, crowding = {knobs_key(task.on_file.config): 1.0}, 0.0
        while left := [config for name, config in rivals.items() if name not in failures | ratios]:
            try:
                ratios, crowding = self._worker.call(
                    self._subject, Measurer.compare, task.on_file.config, left, task.seed
                )
            except RequestError as error:
                if error.step not in rivals:
                    raise ProblemError(f"timing {error.step or 'the other winners'} failed: {error}") from None
                failures[error.step] = error.failure
                if (point := self._space.point(rivals[error.step])) is not None:
                    self.study.add(point, error.failure)
        failed = tuple((rivals[name], failure) for name, failure in failures.items())
        return TuningOutcome(task.problem, "compared", failures=failed, crowding=crowding, ratios=ratios)

    def _screen(self) -> None:
        try:
            dropped = self._worker.call(self._subject, Measurer.screen)
        except RequestError:  # Whichever candidate did it will do it again by itself, and be blamed then.
            return
        known = self.study.results()
        for config, reason in dropped:
            if (point := self._space.point(config)) is not None and point not in known:
                self.study.add(point, Failure("dropped", reason))

    def _measure(self, point: Point) -> Result:
        config = json.loads(self._name(point))
        while True:
            times = self._times()
            best = min(times, key=times.__getitem__, default=None)
            leader = None if best is None else (json.loads(self._name(best)), times[best])
            try:
                return self._worker.call(self._subject, Measurer.measure, config, leader)
            except RequestError as error:
                if best is None or error.step != self._name(best):
                    return error.failure
                self.study.add(best, error.failure)

    def _decide(self) -> TuningOutcome:
        default, on_file = self._name(self._default), None if self._on_file is None else self._name(self._on_file)
        entry = self._task.on_file
        use_on_file = entry.use if entry and not entry.is_coarse and self._subject.is_current(entry) else None
        while times := self._times():
            self._refuse_a_dispute()
            finalists = {self._name(point): point for point in pick_finalists(times, self._incumbents)}
            try:
                verdict = self._worker.call(
                    self._subject,
                    Measurer.decide,
                    {name: times[point] for name, point in finalists.items()},
                    default,
                    on_file,
                    use_on_file,
                    self._task.seed,
                    self._task.is_coarse,
                )
            except RequestError as error:
                if error.step not in finalists:
                    raise ProblemError(f"timing {error.step or 'the finalists'} failed: {error}") from None
                self.study.add(finalists[error.step], error.failure)
            else:
                return self._outcome(verdict, use_on_file if verdict.winner == on_file else None)
        self._refuse_a_dispute()
        raise ProblemError(every_failure(self.failures()))

    def _refuse_a_dispute(self) -> None:
        if cause := dispute(self._task.problem, [*map(self._name, self._times())], self.failures()):
            raise ProblemError(cause)

    def conclude(self) -> TuningOutcome:
        """Decide on a winner, and give it the span of sizes that it may serve."""
        while True:
            outcome, on_file = self._decide(), self._task.on_file
            entry = outcome.entry
            assert entry is not None
            if not self._subject.free_axes():
                return outcome
            sound = [json.loads(self._name(p)) for p in sorted(self._times(), key=lambda p: p != self._default)]
            prober = Prober(self._subject, self._worker, entry.config, sound)
            span = prober.span()
            self.wrong_elsewhere = prober.failed | self.wrong_elsewhere
            # A config may be made for sizes up to some limit. One that fails at its own size or below is faulty.
            faulty = {name: failure for name, (_, failure) in prober.failed.items() if failure.kind != TOO_LARGE}
            for point in self._times():
                if failure := faulty.get(self._name(point)):
                    self.study.add(point, failure)
            if knobs_key(entry.config) not in faulty:
                self._refuse_a_dispute()
                is_changed = outcome.status == "kept" and not (on_file and on_file.checked == span)
                remark = (
                    prober.limit and f"the entry for {spell(entry.problem.shape)} serves only {span}: {prober.limit}"
                )
                status: Status = "changed" if is_changed else outcome.status
                return replace(outcome, entry=replace(entry, checked=span), status=status, remark=remark)

    def _outcome(self, verdict: Verdict, use_to_keep: str | None) -> TuningOutcome:
        times = {name: _rounded(time) for name, time in verdict.times.items()}
        entry = Entry(
            self._task.problem,
            json.loads(verdict.winner),
            "torch" if verdict.to_torch else "kernel",
            time_us=times[verdict.winner],
            default_us=times.get(self._name(self._default)),
            torch_us=times.get(TORCH),
            kernel_hash=self._hash,
            compiler=self._compiler,
            is_coarse=self._is_coarse or verdict.is_overruled,
        )
        status: Status = "kept" if entry.use == use_to_keep else "changed" if self._task.on_file else "new"
        looks = {self._name(point): time for point, time in self._times().items()}
        ratios = {name: max(time / looks[verdict.winner], 1.0) for name, time in looks.items()}
        ratios |= {name: time / times[verdict.winner] for name, time in times.items() if name != TORCH}
        # A short race leaves doubt by design, and the entry says so.
        doubt = 0.0 if self._task.is_coarse else verdict.doubt
        return TuningOutcome(entry.problem, status, entry, doubt=doubt, crowding=verdict.crowding, ratios=ratios)


def _rounded(time: float) -> float:
    return round(time, 3 - math.floor(math.log10(time)))
