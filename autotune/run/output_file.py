"""One device model's file during a run: what is left to tune, what to start from, and saving."""

import contextlib
import threading
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from foretune.autotune.run.device_tuner import DeviceTuner
from foretune.autotune.run.journal import Journal, digest
from foretune.autotune.run.learning import Learner
from foretune.autotune.run.plan import Selection, near_shape, tunable, with_filling_shapes
from foretune.autotune.run.problem import TuningOutcome, TuningTask
from foretune.autotune.targets.base import Knobs
from foretune.kernels.config import DeviceModel, Problem
from foretune.kernels.configs.config_file import ConfigFile, check_can_save, read_config_file, save_entries
from foretune.kernels.configs.entry import Entry
from foretune.kernels.configs.rule import RuleKey, SizeRange
from foretune.kernels.configs.shape_index import ShapeIndex, index_by_op_and_dtype
from foretune.kernels.errors import FileError
from foretune.kernels.folders import config_folders

_NEIGHBOURS, _OTHER_DEVICES = 3, 4


@dataclass(frozen=True)
class TuningRequest:
    """What one `tune` command asks for. With no `problems`, it is for whichever are on file already.

    `calls` are a workload's. With `rules_only` nothing is searched, and the problems' kernels get their rules.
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
    ranges: Sequence[tuple[RuleKey, SizeRange]] = ()
    calls: Mapping[Problem, int] = field(default_factory=dict, repr=False)
    rules_only: bool = False

    @property
    def run(self) -> str:
        """The run's name, which is the same when the same command is given again."""
        return self.name or digest(self)


class _Winners:
    """One model's entries for one op."""

    def __init__(self) -> None:
        self.entries: dict[Problem, Entry] = {}
        self._shapes: dict[str, ShapeIndex] | None = None

    def add(self, entry: Entry) -> None:
        if self._shapes is not None and entry.problem not in self.entries:
            self._shapes.setdefault(entry.problem.dtype, ShapeIndex()).add(entry.problem.shape)
        self.entries[entry.problem] = entry

    def nearest(self, problem: Problem, count: int) -> list[tuple[float, Problem, Entry]]:
        """The entries most like `problem`, each after how far off it is. Another dtype counts as twice as far."""
        if self._shapes is None:
            self._shapes = {dtype: index for (_, dtype), index in index_by_op_and_dtype(self.entries).items()}
        found = sorted(
            (gap * (1 + (dtype != problem.dtype)), Problem(problem.op, dtype, shape))
            for dtype, index in self._shapes.items()
            for gap, shape in index.closest(problem.shape, count)
        )
        return [(gap, other, self.entries[other]) for gap, other in found[:count]]


class OutputFile:
    """Shared by the tuners of one model. `error` says why its plan is empty, if that is a failure."""

    error = ""

    def __init__(self, request: TuningRequest, model: DeviceModel) -> None:
        self._request, self._run, self.model = request, request.run, model
        self.path = check_can_save(request.folder, model)
        self._lock = threading.Lock()
        self._journal = Journal(self._run, model)
        self._saved_before: dict[str, Any] = {}
        with contextlib.suppress(KeyError, TypeError):  # Damage only costs tuning again.
            self._saved_before = {line["problem"]: line["outcome"] for line in self._journal.read_logs(0)}
        self._read()
        # Winners by op: this model's, and then those of each other model.
        self._known: dict[DeviceModel, dict[str, _Winners]] = {model: defaultdict(_Winners)}
        for file in _readable_files([request.folder, *config_folders()]):
            if file.device.backend == model.backend or "cpu" not in (file.device.backend, model.backend):
                by_op = self._known.setdefault(file.device, defaultdict(_Winners))
                for problem, entry in file.entries.items():
                    by_op[problem.op].entries.setdefault(problem, entry)

    def _read(self) -> None:
        file = read_config_file(self.path) if self.path.exists() else ConfigFile(self.path, self.model)
        self._on_file, self.learner = dict(file.entries), Learner(file)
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
        in_ranges = (p for key, sizes in request.ranges for p in self._on_file if p[:2] == key and sizes.holds(p.shape))
        self.asked = asked = list(dict.fromkeys([*asked, *in_ranges]))
        keys = {problem[:2] for problem in asked}
        wanted = [entry for problem, entry in self._on_file.items() if problem[:2] in keys]
        self._current = tuner.current(wanted) - self._faulty if wanted else set()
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
            todo = [p for p in todo if p in self._on_file or near_shape(p.shape, tuned[p[:2]]) is None]
        return todo, resumed

    def coarse_entries(self) -> list[Entry]:
        with self._lock:
            return [e for p in self.asked if p in self._current and (e := self._on_file[p]).is_coarse]

    def note_compared(self, outcome: TuningOutcome) -> None:
        with self._lock:
            self.learner.note_compared(outcome)

    def task(self, problem: Problem) -> TuningTask:
        request = self._request
        with self._lock:
            on_file = self._known[self.model][problem.op].entries.get(problem)
            return TuningTask(problem, self._run, request.trials, request.seed, on_file, self._starts(problem))

    def _starts(self, problem: Problem) -> tuple[Knobs, ...]:
        """This model's winners for the nearest problems, stale or not, other models' winners, and the kept configs."""
        own, *others = (by_op[problem.op] for by_op in self._known.values())
        foreign = sorted((best for winners in others for best in winners.nearest(problem, 1)), key=lambda best: best[0])
        winners = (entry.config for *_, entry in own.nearest(problem, _NEIGHBOURS) + foreign[:_OTHER_DEVICES])
        rule = self.learner.rules.get(problem[:2])
        return *winners, *(rule.configs if rule else ())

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
        """Save the winner, unless the file holds it already."""
        problem, entry = outcome.problem, outcome.entry
        if entry is None:
            return outcome
        with self._lock:
            if problem not in self._on_file:  # The entry that it faced, if any, is in another folder.
                outcome = replace(outcome, status="new")
            if outcome.status == "kept":
                entry = self._on_file[problem]
            if outcome.status != "kept" or problem in self._faulty:
                save_entries(self._request.folder, self.model, [entry])
            self._on_file[problem] = entry
            self._known[self.model][problem.op].add(entry)
            self._current.add(problem)
            self.learner.note_tuned(entry, outcome)
        return outcome


def _readable_files(folders: Iterable[Path]) -> list[ConfigFile]:
    files = []
    for folder in dict.fromkeys(folders):
        with contextlib.suppress(OSError):
            for path in sorted(folder.glob("*.json")):
                with contextlib.suppress(FileError):  # They are only hints.
                    files.append(read_config_file(path))
    return files
