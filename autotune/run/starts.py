"""The configs that a search tries first: the winners of like problems, in every file at hand."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from foretune.kernels.config import DeviceModel
from foretune.kernels.configs.config_file import ConfigFile, read_config_file
from foretune.kernels.configs.entry import Entry
from foretune.kernels.configs.shape_index import ShapeIndex
from foretune.kernels.errors import FileError
from foretune.kernels.problem import Kind, Problem
from foretune.kernels.spec import Knobs, knobs_key

_NEIGHBOURS, _MOST_STARTS = 3, 11


class Winners:
    """One file's entries, by op."""

    def __init__(self, entries: Iterable[Entry] = ()) -> None:
        self.entries = {entry.problem: entry for entry in entries}
        self._indexes: dict[str, dict[tuple[Kind, int], ShapeIndex]] = defaultdict(lambda: defaultdict(ShapeIndex))
        for problem in self.entries:
            self._indexes[problem.op][problem.kind, len(problem.shape)].add(problem.shape)

    def add(self, entry: Entry) -> None:
        if (problem := entry.problem) not in self.entries:
            self._indexes[problem.op][problem.kind, len(problem.shape)].add(problem.shape)
        self.entries[problem] = entry

    def nearest(self, problem: Problem, count: int) -> list[tuple[float, Problem]]:
        """The problems most like `problem`, each after how far off it is. Another dtype counts as twice as far.

        A kernel's entries from a program have more axes than those from its `inputs`, and the key's come first in both.
        """
        found = []
        for (kind, rank), index in self._indexes[problem.op].items():
            for gap, shape in index.closest((*problem.shape, *[1] * rank)[:rank], count):
                found.append((gap * (1 + (kind.types != problem.types)), kind.at(shape)))
        return sorted(found)[:count]


class Starts:
    """`own` are the winners in the file that is being written."""

    def __init__(self, own: ConfigFile, folders: Iterable[Path]) -> None:
        self.own, self._model = Winners(own.entries.values()), own.device
        files = [file for file in _readable_files(folders, own.path) if _is_comparable(file.device, own.device)]
        self._others = [(file.device, Winners(file.entries.values())) for file in files]

    def incumbent(self, problem: Problem) -> Entry | None:
        """This device's entry, from whichever folder has it first."""
        files = [self.own, *(winners for model, winners in self._others if model == self._model)]
        return next((winners.entries[problem] for winners in files if problem in winners.entries), None)

    def configs(self, problem: Problem) -> list[Knobs]:
        """Nearest first, so that a short search gets the likeliest. Another device's count as twice as far."""
        found = []
        for order, (model, winners) in enumerate([(self._model, self.own), *self._others]):
            is_other = model != self._model
            for gap, other in winners.nearest(problem, 1 if is_other else _NEIGHBOURS):
                found.append((gap * (1 + is_other), is_other, order, winners.entries[other].config))
        found.sort(key=lambda each: each[:3])
        return list({knobs_key(config): config for *_, config in found}.values())[:_MOST_STARTS]


def _is_comparable(a: DeviceModel, b: DeviceModel) -> bool:
    return (a.backend == "cpu") == (b.backend == "cpu")


def _readable_files(folders: Iterable[Path], skipped: Path) -> list[ConfigFile]:
    files = []
    for folder in dict.fromkeys(folders):
        with contextlib.suppress(OSError):
            for path in sorted(set(folder.glob("*.json")) - {skipped}):
                with contextlib.suppress(FileError):  # They are only hints.
                    files.append(read_config_file(path))
    return files
