"""One device model's config file during a run: what a search starts from, and what its outcome changes."""

import contextlib
import functools
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from foretune.autotune.session import budget
from foretune.autotune.session.learning import Learner
from foretune.autotune.session.task import Settings, TuningOutcome, TuningTask
from foretune.kernels.config import DeviceModel
from foretune.kernels.configs.atomic import LOCK_TIMEOUT_S
from foretune.kernels.configs.config_file import ConfigFile, read_config_file, update_config_file, with_entries
from foretune.kernels.configs.entry import Entry
from foretune.kernels.configs.evidence import Objections, body_hash
from foretune.kernels.configs.rejection import DISPUTED, Rejection, distinct
from foretune.kernels.configs.shape_index import ShapeIndex
from foretune.kernels.errors import FileError
from foretune.kernels.folders import IMPORTED, config_folders
from foretune.kernels.problem import Kind, Problem
from foretune.kernels.spec import Knobs, knobs_key

_NEIGHBOURS, _MOST_STARTS = 3, 11
_LEAST_LOCK_WAIT_S = 2.0


class OutputFile:
    """The file as it was read, with the outcomes since. Making one checks that it can be saved."""

    def __init__(self, settings: Settings, model: DeviceModel) -> None:
        self._settings, self.model = settings, model
        self.change = functools.partial(change_file, settings, model)
        self.path = self.change(lambda file: file)
        file = read_config_file(self.path) if self.path.exists() else ConfigFile(self.path, model)
        self.learner, self.rejections = Learner(file, self.change), file.rejections
        self.faulty = {fault.problem for fault in file.faults if fault.problem}
        self._winners = [_Winners(each) for each in (file, *self._other_files())]
        self.entries = self._winners[0].entries

    def _other_files(self) -> Iterator[ConfigFile]:
        """Those at hand for any device of this sort. They are only hints, so one that can't be read is passed over."""
        for folder in dict.fromkeys([self.path.parent, *config_folders()]):
            paths = {*folder.glob("*.json"), *folder.glob(f"{IMPORTED}/*.json")} if os.path.isdir(folder) else set()
            for path in sorted(paths - {self.path}):
                with contextlib.suppress(FileError):
                    if ((file := read_config_file(path)).device.backend == "cpu") == (self.model.backend == "cpu"):
                        yield file

    def task(self, problem: Problem, share: float) -> TuningTask:
        """A search that may take this `share` of the time that is left."""
        settings, rule = self._settings, self.learner.rules.get(problem.kind)
        entries = (each.entries.get(problem) for each in self._winners if each.model == self.model)
        return TuningTask(
            problem,
            settings.run,
            settings.trials,
            settings.seed,
            on_file=next(filter(None, entries), None),
            starts=(*self._nearest_winners(problem), *(rule.configs if rule else ())),
            limit_s=(settings.deadline - budget.now()) * share,
            renews=settings.missing,
            rejections=tuple(each for each in self.rejections if each.problem.op == problem.op),
        )

    def _nearest_winners(self, problem: Problem) -> list[Knobs]:
        """Nearest first, so that a short search gets the likeliest. Another device's count as twice as far."""
        found = []
        for winners in self._winners:
            is_other = winners.model != self.model
            for gap, other in winners.nearest(problem, 1 if is_other else _NEIGHBOURS):
                found.append((gap * (1 + is_other), is_other, winners.entries[other].config))
        found.sort(key=lambda each: each[:2])
        return list({knobs_key(config): config for *_, config in found}.values())[:_MOST_STARTS]

    def is_barred(self, entry: Entry) -> bool:
        own = (each for each in self.rejections if each.problem.op == entry.problem.op)
        return Objections(own, entry.kernel_hash).bar(entry, entry.problem) is not None

    def add(self, outcome: TuningOutcome) -> TuningOutcome:
        """Take note of `outcome`, and give it with its status in this file. Saving it is up to the driver."""
        self.rejections = self.learner.rejections = rejections_after(self.rejections, outcome)
        if outcome.entry and outcome.problem not in self.entries:  # The entry that it faced is in another folder.
            outcome = replace(outcome, status="new")
        if entry := self.entries[outcome.problem] if outcome.status == "kept" else outcome.entry:
            self._winners[0].add(entry)
            self.learner.note_tuned(entry)
        return outcome


class _Winners:
    """One file's entries, arranged to find those of like problems."""

    def __init__(self, file: ConfigFile) -> None:
        self.model, self.entries = file.device, dict[Problem, Entry]()
        self._indexes: dict[str, dict[tuple[Kind, int], ShapeIndex]] = defaultdict(lambda: defaultdict(ShapeIndex))
        for entry in file.entries.values():
            self.add(entry)

    def add(self, entry: Entry) -> None:
        if (problem := entry.problem) not in self.entries:
            self._indexes[problem.op][problem.kind, len(problem.shape)].add(problem.shape)
        self.entries[problem] = entry

    def nearest(self, problem: Problem, count: int) -> list[tuple[float, Problem]]:
        """The problems most like `problem`, each after how far off it is. Another dtype counts as twice as far.

        A kernel's entries from a program have more axes than those from its `inputs`, and the key's come first in both.
        Imported ones have fewer, which go by their names.
        """
        found = []
        for (kind, rank), index in self._indexes[problem.op].items():
            sizes = dict(zip(problem.axes, problem.shape, strict=False))
            is_named = kind.axes and sizes.keys() >= set(kind.axes)
            like = tuple(sizes[name] for name in kind.axes) if is_named else (*problem.shape, *[1] * rank)[:rank]
            for gap, shape in index.closest(like, count):
                found.append((gap * (1 + (kind.types != problem.types)), kind.at(shape)))
        return sorted(found)[:count]


def change_file(settings: Settings, model: DeviceModel, change: Callable[[ConfigFile], ConfigFile]) -> Path:
    """Apply `change` to the file on disk. The wait for another writer ends soon after the deadline."""
    wait_s = min(max(settings.deadline - budget.now(), _LEAST_LOCK_WAIT_S), LOCK_TIMEOUT_S)
    return update_config_file(settings.out, model, change, wait_s)


def with_outcomes(file: ConfigFile, outcomes: Sequence[TuningOutcome]) -> ConfigFile:
    """An entry that held its own stays as it is, so that tuning again changes no line for nothing."""
    entries = [file.entries.get(o.problem, o.entry) if o.status == "kept" else o.entry for o in outcomes if o.entry]
    rejections = functools.reduce(rejections_after, outcomes, file.rejections)
    return replace(with_entries(file, entries), rejections=rejections)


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
