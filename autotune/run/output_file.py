"""One device model's file during a run: what is left to tune, what to start from, and saving."""

import contextlib
import functools
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from foretune.autotune.run.device_tuner import DeviceTuner
from foretune.autotune.run.journal import Journal
from foretune.autotune.run.learning import Learner
from foretune.autotune.run.plan import near_shape, tunable, with_filling_shapes
from foretune.autotune.run.run_folder import digest
from foretune.autotune.run.starts import Starts
from foretune.autotune.run.task import TuningOutcome, TuningTask
from foretune.autotune.selection import Selection
from foretune.kernels.config import DeviceModel
from foretune.kernels.configs.config_file import (
    ConfigFile,
    check_can_save,
    read_config_file,
    update_config_file,
    with_entries,
)
from foretune.kernels.configs.entry import Entry
from foretune.kernels.configs.evidence import Evidence, Objections, body_hash
from foretune.kernels.configs.rejection import DISPUTED, Rejection, distinct
from foretune.kernels.configs.shape_index import index_by_op_and_dtype
from foretune.kernels.configs.size_range import SizeRange
from foretune.kernels.folders import config_folders
from foretune.kernels.problem import Kind, Problem
from foretune.kernels.spec import knobs_key


@dataclass(frozen=True)
class TuningRequest:
    """What one `tune` command asks for. With no `problems`, it is for whichever are on file already.

    `calls` are a workload's, by the problems that stand for all of those `recorded`. With `rules_only` nothing is
    searched, and the problems' kernels get their rules.
    """

    folder: Path
    selection: Selection
    problems: Sequence[Problem] | None
    missing: bool = False
    from_workload: bool = False
    trials: int | None = None
    seed: int = 0
    devices: str = ""
    name: str = ""
    ranges: Sequence[tuple[Kind, SizeRange]] = ()
    calls: Mapping[Problem, int] = field(default_factory=dict, repr=False)
    rules_only: bool = False
    recorded: Sequence[Problem] = field(default=(), repr=False)

    @property
    def run(self) -> str:
        """The run's name, which is the same when the same command is given again."""
        return self.name or digest(self)


class OutputFile:
    """Shared by the tuners of one model. `error` says why its plan is empty, if that is a failure.

    Unless it `writes`, it only remembers the outcomes, and another process saves them.
    """

    error = ""

    def __init__(self, request: TuningRequest, model: DeviceModel, writes: bool = True) -> None:
        self._request, self._run, self.model, self._writes = request, request.run, model, writes
        self.path = check_can_save(request.folder, model)
        self._lock = threading.Lock()
        self._journal = Journal(self._run, model)
        self._saved_before: dict[str, Any] = {}
        with contextlib.suppress(KeyError, TypeError):  # Damage only costs tuning again.
            self._saved_before = {line["problem"]: line["outcome"] for line in self._journal.read_logs(0)}
        file = read_config_file(self.path) if self.path.exists() else ConfigFile(self.path, self.model)
        self._starts, self.learner = Starts(file, [request.folder, *config_folders()]), Learner(file)
        self._on_file, self._rejections = self._starts.own.entries, file.rejections
        self.asked: list[Problem] = []
        self._current: set[Problem] = set()
        self._faulty = {fault.problem for fault in file.faults if fault.problem}

    def plan(self, tuner: DeviceTuner, is_timed: bool = False) -> tuple[list[Problem], list[TuningOutcome]]:
        """The problems to tune, and the outcomes of those that an interrupted run has finished."""
        request = self._request
        asked = request.problems
        if asked is None:
            if not self.path.exists():
                self.error = f"there is no {self.path} to renew; check --out, or name a --workload or an --op"
            on_file = sorted(self._on_file.keys() | self._faulty)
            asked = tunable(on_file, self.path, request.selection)
        elif not (request.selection.shapes or request.from_workload):
            asked = with_filling_shapes(asked, self.model)
        # The sizes that an earlier run added to a range are part of it.
        in_ranges = (
            p for key, sizes in request.ranges for p in self._on_file if p.kind == key and sizes.holds(p.shape)
        )
        self.asked = asked = list(dict.fromkeys([*asked, *in_ranges]))
        keys = {problem.kind for problem in asked}
        wanted = [entry for problem, entry in self._on_file.items() if problem.kind in keys]
        self._current = tuner.current(wanted) - self._faulty if wanted else set()
        self._current -= {entry.problem for entry in wanted if self.is_barred(entry)}
        self.learner.note_current(entry for entry in wanted if entry.problem in self._current)
        if request.rules_only:
            return [], []
        # Under a budget a coarse entry waits for its turn, and otherwise it is as good as missing.
        current = {problem for problem in self._current if is_timed or not self._on_file[problem].is_coarse}
        finished = [problem for problem in asked if problem in current and str(problem) in self._saved_before]
        resumed = [
            TuningOutcome(problem, "resumed", self._on_file[problem], **self._saved_before[str(problem)])
            for problem in finished
        ]
        done = current if request.missing else set(finished)
        todo = [problem for problem in asked if problem not in done]
        if request.missing and request.from_workload:
            tuned = index_by_op_and_dtype(current)
            todo = [p for p in todo if p in self._on_file or near_shape(p.shape, tuned[p.kind]) is None]
        return todo, resumed

    def coarse_entries(self) -> list[Entry]:
        with self._lock:
            return [e for p in self.asked if p in self._current and (e := self._on_file[p]).is_coarse]

    def note_compared(self, outcome: TuningOutcome) -> None:
        with self._lock:
            self._commit(outcome)
            self.learner.note_compared(outcome)

    def task(self, problem: Problem) -> TuningTask:
        request = self._request
        with self._lock:
            rule = self.learner.rules.get(problem.kind)
            starts = (*self._starts.configs(problem), *(rule.configs if rule else ()))
            task = TuningTask(problem, self._run, request.trials, request.seed, self._starts.incumbent(problem), starts)
            rejections = tuple(each for each in self._rejections if each.problem.op == problem.op)
            return replace(task, renews=request.missing, rejections=rejections)

    def is_served(self, problem: Problem) -> bool:
        """Whether a current entry of another's kernel was checked for `problem`."""
        with self._lock:
            own = [self._on_file[other] for other in self._current if other.kind == problem.kind]
        return Evidence((entry, self.path) for entry in own).serves(problem, self._rejections)

    def entry_for(self, problem: Problem) -> Entry | None:
        return self._on_file.get(problem)

    def save(self, outcome: TuningOutcome) -> TuningOutcome:
        """Write the winner, and note for a resumed run that its problem is done."""
        outcome = self.write(outcome)
        if outcome.entry and not outcome.entry.is_coarse:
            detail = {"trials": outcome.trials, "bytes_moved": outcome.bytes_moved, "remark": outcome.remark}
            with self._lock:
                self._journal.append_logs([{"problem": str(outcome.problem), "outcome": detail}])
        return outcome

    def write(self, outcome: TuningOutcome) -> TuningOutcome:
        """Save the winner, unless the file holds it already, and whatever was found against other configs."""
        problem, entry = outcome.problem, outcome.entry
        with self._lock:
            if entry and problem not in self._on_file:  # The entry that it faced, if any, is in another folder.
                outcome = replace(outcome, status="new")
            if outcome.status == "kept":
                entry = self._on_file[problem]
            is_mending = outcome.status == "kept" and problem in self._faulty
            self._commit(replace(outcome, status="changed", entry=entry) if is_mending else outcome)
            if entry:
                self._starts.own.add(entry)
                self._current.add(problem)
                self.learner.note_tuned(entry)
        return outcome

    def _commit(self, outcome: TuningOutcome) -> None:
        def change(file: ConfigFile) -> ConfigFile:
            file = with_outcomes(file, [outcome])
            self._rejections = file.rejections
            return file

        before, self._rejections = self._rejections, rejections_after(self._rejections, outcome)
        if self._writes and (before != self._rejections or (outcome.entry and outcome.status != "kept")):
            update_config_file(self._request.folder, self.model, change)
        self.learner.rejections = self._rejections

    def is_barred(self, entry: Entry) -> bool:
        own = (each for each in self._rejections if each.problem.op == entry.problem.op)
        return Objections(own, entry.kernel_hash).bar(entry, entry.problem) is not None


def with_outcomes(file: ConfigFile, outcomes: Sequence[TuningOutcome]) -> ConfigFile:
    """An entry that held its own stays as it is, so that tuning again changes no line for nothing."""
    news = [o.entry for o in outcomes if o.entry and (o.status != "kept" or o.problem not in file.entries)]
    return replace(with_entries(file, news), rejections=functools.reduce(rejections_after, outcomes, file.rejections))


def rejections_after(before: tuple[Rejection, ...], outcome: TuningOutcome) -> tuple[Rejection, ...]:
    """A problem that has a winner again sheds its dispute, what was said of other code, and the configs that passed."""

    def is_settled(old: Rejection) -> bool:
        if not (entry := outcome.entry) or old.problem != entry.problem:
            return False
        if old.kernel_hash != body_hash(entry.kernel_hash):
            return True
        return old.kind == DISPUTED or knobs_key(old.config) in outcome.ratios

    kept = tuple(old for old in before if not is_settled(old))
    return distinct([*outcome.rejections, *kept]) if outcome.rejections else kept
