"""The entries in force on a device: its files, merged by problem and read again only when they change."""

import functools
import math
import os
import time
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from foretune.kernels.config import DeviceModel, Shape
from foretune.kernels.configs.config_file import read_config_file
from foretune.kernels.configs.entry import Entry
from foretune.kernels.configs.evidence import Evidence
from foretune.kernels.configs.misses import MissExplainer, pinned_model
from foretune.kernels.configs.rejection import Rejection
from foretune.kernels.configs.rule_in_force import RuleInForce, rules_in_force
from foretune.kernels.configs.shape_index import NEAR_RATIO, ShapeIndex, distance
from foretune.kernels.configs.text import located
from foretune.kernels.errors import FileError, UsageError, quote, warn, warn_once
from foretune.kernels.folders import config_folders, warn_of_lost_folders
from foretune.kernels.problem import Kind, Problem

_Stamp = tuple[int, ...] | None
_FREE_CHECKS, _LAG_S = 200, 1e-3


class Filed(NamedTuple):
    """A problem's first entry, and its file. None stands for a bad entry, which hides those in later folders."""

    entry: Entry | None
    path: Path


@dataclass
class Group:
    """The entries of one op and dtype. `choices` is for lookup to keep what it has made of them.

    `after_rule` are the files that come later in lookup than the rule's. `for_other_code` are entries that one in an
    earlier file hides, though it has another hash and so may serve nothing.
    """

    by_shape: dict[Shape, Filed] = field(default_factory=dict)
    choices: dict[Hashable, Any] = field(default_factory=dict)
    rule: RuleInForce | None = None
    after_rule: set[Path] = field(default_factory=set)
    for_other_code: list[tuple[Entry, Path]] = field(default_factory=list)

    def best(self, shape: Shape, elements: Callable[[Shape], int] = math.prod) -> Shape | None:
        """The shape of the entry that applies to `shape`, if one does."""
        if filed := self.by_shape.get(shape):
            return shape if filed.entry else None
        return self._index.stand_in(shape, elements) if self.by_shape else None

    def ranked(self, shape: Shape, elements: Callable[[Shape], int]) -> Iterator[tuple[Entry, Path]]:
        """What applies to `shape`, if it counts as tuned. The caller may drop entries.

        First comes its own entry, or the nearest if the rule wasn't learned with that, though within a tuned range a
        later file's doesn't count. Then come the rule's configs, and the best entry of each other config.
        """
        first, rule = None, self.rule
        while (best := self.best(shape, elements)) not in (None, first):
            entry, path = self.by_shape[best or ()]
            if (
                entry
                and best != shape
                and rule
                and (rule.knows(entry) or (path in self.after_rule and rule.range_of(shape)))
            ):
                break
            first = best
            if entry:  # Unless another thread has just dropped it.
                yield entry, path
        if rule and (best is not None or rule.range_of(shape)):
            yield from self._by_rule(shape, None if best == shape else best, False)
        for other in self._best_of_each_config(shape) if best is not None else ():
            entry, path = self.by_shape[other]
            if entry and other != first:
                yield entry, path

    def beyond(self, shape: Shape, elements: Callable[[Shape], int]) -> Iterator[tuple[Entry, Path]]:
        """The rule's configs, if `shape` doesn't count as tuned."""
        if (rule := self.rule) and not rule.range_of(shape) and self.best(shape, elements) is None:
            yield from self._by_rule(shape, None, rule.is_far(shape))

    def _by_rule(self, shape: Shape, nearest: Shape | None, is_far: bool) -> Iterator[tuple[Entry, Path]]:
        assert self.rule is not None
        if (filed := self.by_shape.get(shape)) and filed.entry is None:  # So that `strict` notices a bad entry.
            return
        if nearest is None:
            nearest = next((other for _, other in self._index.closest(shape, 1 + bool(filed)) if other != shape), None)
        for entry in () if nearest is None else self.rule.entries(shape, nearest, is_far):
            yield entry, self.rule.path

    def _best_of_each_config(self, shape: Shape) -> list[Shape]:
        """For each config, the shape of its entry that applies best to `shape`. The best of them comes first."""
        found = [best for index in self._index_by_config if (best := index.stand_in(shape)) is not None]
        found.sort(key=lambda other: (math.prod(other), other), reverse=True)
        near = sorted((gap, other) for other in found if (gap := distance(shape, other, NEAR_RATIO)) < math.inf)
        return list(dict.fromkeys([*(other for _, other in near), *found]))

    def checked_for(self, problem: Problem, knows_alignment: bool = True) -> list[tuple[Entry, Path]]:
        """For another's kernel, the entries that were checked for `problem`: its own, and then by the rule."""
        found, shape = self._evidence.covering(problem), problem.shape
        if (filed := self.by_shape.get(shape)) and filed.entry is None:  # So that `strict` notices a bad entry.
            return []
        if (rule := self.rule) and found[1:] and rule.fits(shape):
            kept = rule.rule.configs
            order = [kept[column] for column in rule.predictor.order(shape, knows_alignment) if column < len(kept)]
            nearest = found[0][0]
            leads = nearest if nearest.problem == problem or not rule.knows(nearest) else None
            found.sort(key=lambda pair: (pair[0] is not leads, [*order, pair[0].config].index(pair[0].config)))
        return found

    @functools.cached_property
    def _evidence(self) -> Evidence:
        first = [(entry, path) for entry, path in self.by_shape.values() if entry]
        return Evidence([*reversed(self.for_other_code), *first])

    def add(self, entry: Entry, path: Path) -> None:
        """Put an entry in force that `path` is yet to hold."""
        if self.by_shape.get(entry.problem.shape, Filed(None, path)).entry is None:
            self._index.add(entry.problem.shape)
        self.by_shape[entry.problem.shape] = Filed(entry, path)
        self._evidence.add(entry, path)
        self.choices.clear()
        vars(self).pop("_index_by_config", None)

    def drop_bad(self, first: Shape, validate: Callable[[Entry], object]) -> None:
        """Drop every entry for which `validate` raises a `UsageError`, and warn of them, starting with `first`."""
        faults = []
        for shape in (first, *self.by_shape):
            entry, path = self.by_shape[shape]
            if entry:
                try:
                    validate(entry)
                except UsageError as error:
                    self.by_shape[shape] = Filed(None, path)
                    faults.append(f"{located(path, entry.line, str(error))}; the entry is ignored")
        for cached in ("_index", "_index_by_config"):
            vars(self).pop(cached, None)
        _warn_of(faults)

    @functools.cached_property
    def _index(self) -> ShapeIndex:
        return ShapeIndex(shape for shape, filed in self.by_shape.items() if filed.entry)

    @functools.cached_property
    def _index_by_config(self) -> list[ShapeIndex]:
        shapes: dict[Hashable, list[Shape]] = {}
        for shape, (entry, _) in self.by_shape.items():
            if entry:
                # By its text, since 1 and True are equal and compile differently. Namesakes differ in their hash.
                shapes.setdefault((repr(sorted(entry.config.items())), entry.kernel_hash), []).append(shape)
        return list(map(ShapeIndex, shapes.values()))


class _File(NamedTuple):
    stamp: _Stamp
    entries: dict[Problem, Entry | None] | None
    """None if the file can't be read."""
    rules: dict[Kind, RuleInForce]
    rejections: tuple[Rejection, ...] = ()


class InForce:
    """A model's entries, as its files stood at one moment."""

    def __init__(self, model: DeviceModel, folders: list[Path]) -> None:
        self._folders, self._checks, self._checked_at = folders, 0, 0.0
        self.groups: dict[Kind, Group] = {}
        self.rejections: dict[str, list[Rejection]] = {}
        self.stamps: list[tuple[str, _Stamp]] = []
        faults: list[list[str]] = []
        models = [model, *filter(None, [pinned_model(model)])]
        for owner, path in ((each, path) for each in models for folder in folders for path in each.paths_in(folder)):
            stamp = _stamp(str(path))
            self.stamps.append((str(path), stamp))
            if stamp is None:
                continue
            file = _files.get((path, owner))
            if file is None or file.stamp != stamp:
                file, found = _read(path, stamp, owner)
                _files[path, owner] = file
                faults.append(found)
            # What an unreadable file was meant to override is no safe guess, and `strict` should notice.
            if file.entries is None:
                break
            for group in self.groups.values():
                group.after_rule.update([path] if group.rule else ())
            for problem, entry in file.entries.items():
                if problem.kind not in self.groups:
                    self.groups[problem.kind] = Group()
                group = self.groups[problem.kind]
                first = group.by_shape.setdefault(problem.shape, Filed(entry, path)).entry
                if entry and first and entry.kernel_hash != first.kernel_hash:
                    group.for_other_code.append((entry, path))
            for rejection in file.rejections:
                self.rejections.setdefault(rejection.problem.op, []).append(rejection)
            for key in file.rules.keys() & self.groups.keys():
                self.groups[key].rule = self.groups[key].rule or file.rules[key]
        self.faults = faults
        self.misses = MissExplainer(model, self.entries(), {Path(path).name for path, _ in self.stamps})

    def entries(self) -> Iterator[tuple[Entry, Path]]:
        for group in self.groups.values():
            yield from ((entry, path) for entry, path in group.by_shape.values() if entry)

    def knows(self, op: str) -> bool:
        """Whether tuning has left anything of this kernel."""
        return op in self.rejections or self.has_entries_of(op)

    def has_entries_of(self, op: str) -> bool:
        return any(kind.op == op for kind in self.groups)

    def is_current(self, folders: list[Path]) -> bool:
        for path, stamp in self.stamps:
            # Asking whether a file is there costs less than the exception from `stat` when it isn't.
            if (stamp or os.access(path, os.F_OK)) and _stamp(path) != stamp:
                return False
        self._checks, self._checked_at = self._checks + 1, time.perf_counter()
        return folders == self._folders

    def is_trusted(self) -> bool:
        """Whether the files were looked at just now, in a program that looks up so often that the looking counts."""
        return self._checks > _FREE_CHECKS and time.perf_counter() - self._checked_at < _LAG_S


_files: dict[tuple[Path, DeviceModel], _File] = {}
_in_force: dict[DeviceModel, InForce] = {}


def in_force(model: DeviceModel, may_lag: bool = False) -> InForce:
    """The model's entries as they are now, or with `may_lag` perhaps as they were a millisecond ago."""
    known = _in_force.get(model)
    if may_lag and known and known.is_trusted():
        return known
    folders = config_folders()
    if known is None or not known.is_current(folders):
        known = _in_force[model] = InForce(model, folders)
        # Only now, since a program may have turned warnings into exceptions.
        warn_of_lost_folders()
        for faults in known.faults:
            _warn_of(faults)
        for path, stamp in known.stamps:
            if stamp is None and os.path.islink(path):
                warn_once(f"{path}: it is a link to nothing, so it gives no entries")
    return known


def _stamp(path: str) -> _Stamp:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _read(path: Path, stamp: _Stamp, model: DeviceModel) -> tuple[_File, list[str]]:
    try:
        content = read_config_file(path)
        if content.device != model:
            raise FileError(f"{path}: it is for {quote(str(content.device))}, and this device is {model}")
    except FileError as error:
        return _File(stamp, None, {}), [f"{error}; defaults are used"]
    bad = {fault.problem: None for fault in content.faults if fault.problem}
    faults = [f"{fault}; the entry is ignored" for fault in content.faults]
    faults += [f"{fault}; the rule is ignored" for fault in content.rule_faults]
    return _File(stamp, {**bad, **content.entries}, rules_in_force(content), content.rejections), faults


def _warn_of(faults: list[str]) -> None:
    if faults:
        warn(faults[0] + (f" (and {len(faults) - 1} more; run `foretune check`)" if faults[1:] else ""))
