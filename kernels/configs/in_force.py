"""The entries in force on a device: its files, merged by problem and read again only when they change."""

import math
import os
import time
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from pathlib import Path
from typing import Any

from foretune.kernels.catalog import find_spec
from foretune.kernels.config import OP_KNOBS, DeviceModel, Shape
from foretune.kernels.configs.config_file import ConfigFile, read_config_file
from foretune.kernels.configs.entry import Entry
from foretune.kernels.configs.group import Filed, Group
from foretune.kernels.configs.misses import MissExplainer
from foretune.kernels.configs.rejection import Rejection
from foretune.kernels.configs.rule_in_force import RuleInForce
from foretune.kernels.errors import FileError, quote, warn, warn_once
from foretune.kernels.folders import config_folders, warn_of_lost_folders
from foretune.kernels.problem import Kind, Problem

_Stamp = tuple[int, ...] | None
_FREE_CHECKS, _LAG_S = 200, 1e-3


class InForce:
    """What one model's `files` say together. The first entry for a problem counts, and the first rule for a kind."""

    def __init__(self, files: Iterable[ConfigFile]) -> None:
        self.groups: dict[Kind, Group] = {}
        self.rejections: dict[str, list[Rejection]] = {}
        self.choices: dict[Hashable, Any] = {}
        """For lookup to keep what it has made of them."""
        for file in files:
            self._add_file(file)

    def _add_file(self, file: ConfigFile) -> None:
        for kind, entries in entries_by_kind(file).items():
            group = self.groups.setdefault(kind, Group())
            group.after_rule.update([file.path] if group.rule else ())
            for shape, entry in entries.items():
                first = entry if shape in group.bad else group.by_shape.setdefault(shape, (entry, file.path))[0]
                if first.kernel_hash != entry.kernel_hash:
                    group.for_other_code.append((entry, file.path))
            if not group.rule and kind in file.rules:
                rule = RuleInForce(file.rules[kind], file.path, entries)
                group.rule = rule if len(rule.sizes) > 1 else None
        for problem in filter(None, (fault.problem for fault in file.faults)):
            if problem.shape not in (group := self.groups.setdefault(problem.kind, Group())).by_shape:
                group.bad.setdefault(problem.shape, file.path)
        for rejection in file.rejections:
            self.rejections.setdefault(rejection.problem.op, []).append(rejection)

    def add(self, op: str, rejections: Iterable[Rejection], entry: Entry | None, path: Path) -> None:
        """Put in force all of a kernel's `rejections`, and an entry of it, though `path` is yet to hold them."""
        self.rejections[op] = list(rejections)
        if entry:
            self.groups.setdefault(entry.problem.kind, Group()).add(entry, path)
        self.choices.clear()

    def entries(self) -> Iterator[Filed]:
        for group in self.groups.values():
            yield from (filed for shape, filed in group.by_shape.items() if shape not in group.bad)

    def entry_for(self, problem: Problem) -> Entry | None:
        """The problem's own entry."""
        group = self.groups.get(problem.kind)
        return group.by_shape[problem.shape][0] if group and problem.shape in group.by_shape else None

    def knows(self, op: str) -> bool:
        """Whether tuning has left anything of this kernel."""
        return op in self.rejections or self.has_entries_of(op)

    def has_entries_of(self, op: str) -> bool:
        return any(kind.op == op for kind in self.groups)

    def covers(self, problem: Problem) -> bool:
        """Whether `problem` counts as tuned, if the entries are for the kernel's current code."""
        spec, group = find_spec(problem.op), self.groups.get(problem.kind)
        if not (group and group.by_shape) or problem.shape in group.bad:
            return False
        # A file doesn't say what kind of kernel an entry is for. If none of that name is imported, its knobs must tell.
        entry, _ = next(iter(group.by_shape.values()))
        if spec.needs_evidence if spec else not entry.config.keys() >= set(OP_KNOBS):
            return group.evidence.serves(problem, self.rejections.get(problem.op, ()))
        return group.place(problem.shape, spec.elements if spec else math.prod).is_tuned


def entries_by_kind(file: ConfigFile) -> defaultdict[Kind, dict[Shape, Entry]]:
    entries: defaultdict[Kind, dict[Shape, Entry]] = defaultdict(dict)
    for problem, entry in file.entries.items():
        entries[problem.kind][problem.shape] = entry
    return entries


class OnDisk(InForce):
    """A model's files in the `folders`, as they stood at one moment. `faults` are those of each file that was new."""

    def __init__(self, model: DeviceModel, folders: list[Path]) -> None:
        super().__init__(())
        self._folders, self._checks, self._checked_at = folders, 0, 0.0
        self.stamps: dict[str, _Stamp] = {}
        self.faults: list[list[str]] = []
        self._model, self._read = model, list[str]()
        for path in (path for folder in folders for path in model.paths_in(folder)):
            self.stamps[str(path)] = stamp = _stamp(str(path))
            if stamp is None:
                continue
            known_stamp, file = _files.get((path, model), (None, None))
            if known_stamp != stamp:
                file, faults = _read(path, model)
                _files[path, model] = stamp, file
                self.faults.append(faults)
            # What an unreadable file was meant to override is no safe guess, and `strict` should notice.
            if file is None:
                break
            self._add_file(file)
            self._read.append(str(path))
        self.misses = MissExplainer(model, self.entries(), {Path(path).name for path in self.stamps})

    def __str__(self) -> str:
        if self._read:
            return f"configs from {', then '.join(self._read)}"
        return (
            f"no config file for {self._model}, so no call has an entry; `foretune tune` makes {self._model.file_name}"
        )

    def is_current(self, folders: list[Path]) -> bool:
        for path, stamp in self.stamps.items():
            # Asking whether a file is there costs less than the exception from `stat` when it isn't.
            if (stamp or os.access(path, os.F_OK)) and _stamp(path) != stamp:
                return False
        self._checks, self._checked_at = self._checks + 1, time.perf_counter()
        return folders == self._folders

    def is_trusted(self) -> bool:
        """Whether the files were looked at just now, in a program that looks up so often that the looking counts."""
        return self._checks > _FREE_CHECKS and time.perf_counter() - self._checked_at < _LAG_S


_files: dict[tuple[Path, DeviceModel], tuple[_Stamp, ConfigFile | None]] = {}
_in_force: dict[DeviceModel, OnDisk] = {}


def in_force(model: DeviceModel, may_lag: bool = False) -> OnDisk:
    """The model's entries as they are now, or with `may_lag` perhaps as they were a millisecond ago."""
    known = _in_force.get(model)
    if may_lag and known and known.is_trusted():
        return known
    folders = config_folders()
    if known is None or not known.is_current(folders):
        known = _in_force[model] = OnDisk(model, folders)
        # Only now, since a program may have turned warnings into exceptions.
        warn_of_lost_folders()
        for faults in known.faults:
            warn_of(faults)
        for path, stamp in known.stamps.items():
            if stamp is None and os.path.islink(path):
                warn_once(f"{path}: it is a link to nothing, so it gives no entries")
    return known


def files_read() -> list[str]:
    """A line for each device model that this process has looked anything up for."""
    return [*map(str, list(_in_force.values()))]


def warn_of(faults: list[str]) -> None:
    """One warning for all the faults."""
    if faults:
        warn(faults[0] + (f" (and {len(faults) - 1} more; run `foretune check`)" if faults[1:] else ""))


def _stamp(path: str) -> _Stamp:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _read(path: Path, model: DeviceModel) -> tuple[ConfigFile | None, list[str]]:
    try:
        file = read_config_file(path)
        if file.device != model:
            raise FileError(f"{path}: it is for {quote(str(file.device))}, and this device is {model}")
    except FileError as error:
        return None, [f"{error}; defaults are used"]
    faults = [f"{fault}; the entry is ignored" for fault in file.faults]
    return file, faults + [f"{fault}; the rule is ignored" for fault in file.rule_faults]
