"""Which config a problem gets: an exact entry, else the nearest, else the backend's default."""

import functools
import math
import operator
import os
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import torch

from foretune.kernels import backends
from foretune.kernels.config import Config, DeviceModel, Problem, Shape
from foretune.kernels.dtypes import dtype_name
from foretune.kernels.errors import FileError, ForetuneWarning, NotTunedError, UsageError, quote
from foretune.kernels.folders import config_folders
from foretune.kernels.ops import Op, find_op
from foretune.kernels.store import Entry, read_config_file
from foretune.kernels.store.text import located
from foretune.kernels.validity import config_of

NEAR_RATIO = 4
LARGE_ELEMENTS = 4 * 2**20
"""From here on a kernel is limited by memory, and one config serves every larger size."""
_TIE = 1.01
"""Torch must be this many times faster to take a call, as in tuning."""

Source = Literal["exact", "nearest", "default", "explicit"]


@dataclass(frozen=True)
class Choice:
    """A config, and where it came from."""

    config: Config
    source: Source
    path: Path | None = None
    uses_torch: bool = False
    entry: Entry | None = None
    reason: str = ""


@dataclass(frozen=True)
class Match:
    """The entry that applies to a problem."""

    entry: Entry
    path: Path
    source: Literal["exact", "nearest"]


@dataclass
class _File:
    path: Path
    stamp: tuple[int, ...]
    is_readable: bool = True
    groups: dict[tuple[str, str], dict[Shape, Entry | None]] = field(default_factory=dict)
    """By op and dtype. None stands for a bad entry, which hides those behind it in later folders."""


_files: dict[tuple[Path, DeviceModel], _File] = {}


def choose(op: Op, dtype: torch.dtype, shape: Shape, model: DeviceModel, mode: str = "tuned") -> Choice:
    """The choice for a problem whose `shape` is in the stored form."""
    problem = Problem(op.name, dtype_name(dtype), shape)
    reason = f"the mode is {mode}"
    if mode in ("tuned", "strict"):
        match = find_entry(
            problem, model, lambda entry: config_of(entry, model), functools.partial(_largest_tensor, op)
        )
        if match:
            entry = match.entry
            reason = (
                "the entry is for this size" if match.source == "exact" else f"the nearest entry is {entry.problem}"
            )
            uses_torch = _goes_to_torch(entry, shape, model)
            return Choice(config_of(entry, model), match.source, match.path, uses_torch, entry, reason)
        reason = _why_unmatched(problem, model)
        if mode == "strict":
            raise not_tuned(problem, model)
    template = backends.backend_named(model.backend).template(op)
    uses_torch = mode == "torch" or not template.trusts_default(op, dtype, shape, model)
    return Choice(template.default(op, dtype, shape, model), "default", uses_torch=uses_torch, reason=reason)


def _goes_to_torch(entry: Entry, shape: Shape, model: DeviceModel) -> bool:
    """The entry's verdict, as it applies to a problem of `shape`.

    On a GPU the host's time per call may have decided it. That time doesn't grow with the size, so a larger problem
    goes by the device's times alone.
    """
    is_larger = math.prod(shape) > math.prod(entry.problem.shape)
    if model.backend != "cpu" and is_larger and entry.time_us and entry.torch_us:
        return entry.time_us > entry.torch_us * _TIE
    return entry.use == "torch"


def _why_unmatched(problem: Problem, model: DeviceModel) -> str:
    for file in _files_in_force(model):
        if problem.shape in file.groups.get(problem[:2], {}):
            return f"the entry for this size in {file.path} is bad"
    return f"no valid entry is within {NEAR_RATIO}x of this size"


def not_tuned(problem: Problem, model: DeviceModel) -> NotTunedError:
    shape = "x".join(map(str, problem.shape))
    command = f"foretune tune --op {problem.op} --dtype {problem.dtype} --shape {shape}"
    return NotTunedError(f"no valid entry for {problem} on {model}, and the mode is strict; run `{command}`")


def find_entry(
    problem: Problem,
    model: DeviceModel,
    validate: Callable[[Entry], object],
    elements: Callable[[Shape], int] = math.prod,
) -> Match | None:
    """The exact or nearest entry. One for which `validate` raises a `UsageError` is warned of, once."""
    found: dict[Shape, tuple[Entry | None, _File]] = {}
    for file in _files_in_force(model):
        group = file.groups.get(problem[:2], {})
        if problem.shape in group:  # No other entry matters then.
            found = {problem.shape: (group[problem.shape], file)}
            break
        for shape, entry in group.items():
            found.setdefault(shape, (entry, file))
    while True:
        exact = problem.shape in found
        best = problem.shape if exact else nearest(problem.shape, [s for s in found if found[s][0]], elements)
        if best is None:
            return None
        entry, file = found[best]
        if entry is None:
            return None
        try:
            validate(entry)
        except UsageError as error:
            file.groups[problem[:2]][entry.problem.shape] = None
            found[entry.problem.shape] = None, file
            _warn(f"{located(file.path, entry.line, str(error))}; the entry is ignored")
        else:
            return Match(entry, file.path, "exact" if exact else "nearest")


def nearest(shape: Shape, shapes: Iterable[Shape], elements: Callable[[Shape], int] = math.prod) -> Shape | None:
    """Which of the tuned `shapes` stands in for `shape`, if any does.

    It must be within 4x, in all and along each axis. Failing that, a larger problem takes the largest entry, if
    that has 4M `elements` or more and no axis over 4x too long.
    """
    size = math.prod(shape)
    others = [other for other in shapes if len(other) == len(shape) and 0 not in other] if size else []

    def ratios(other: Shape) -> list[float]:
        return [max(a, b) / min(a, b) for a, b in zip(shape, other, strict=True)]

    def is_near(other: Shape) -> bool:
        pairs = [(size, math.prod(other)), *zip(shape, other, strict=True)]
        return all(max(pair) <= NEAR_RATIO * min(pair) for pair in pairs)

    if near := list(filter(is_near, others)):
        return min(near, key=lambda other: (math.prod(ratios(other)), other))
    if any(all(map(operator.le, shape, other)) for other in others):
        return None
    fitting = [other for other in others if all(b <= NEAR_RATIO * a for a, b in zip(shape, other, strict=True))]
    largest = max(fitting, key=lambda other: (math.prod(other), other), default=None)
    return largest if largest is not None and elements(largest) >= LARGE_ELEMENTS else None


def is_covered(problem: Problem, shapes: Iterable[Shape]) -> bool:
    """Whether an entry for one of the tuned `shapes` applies to `problem`."""
    op, shapes = find_op(problem.op), list(shapes)
    elements = functools.partial(_largest_tensor, op) if op and len(problem.shape) == len(op.axes) else math.prod
    return problem.shape in shapes or nearest(problem.shape, shapes, elements) is not None


def _largest_tensor(op: Op, shape: Shape) -> int:
    """The elements in a problem's largest input."""
    return max(map(math.prod, op.example(shape).shapes))


def entries_in_force(model: DeviceModel) -> list[tuple[Entry, Path]]:
    """Each problem's first entry, with its file. Configs are not checked."""
    found: dict[tuple[str, str, Shape], tuple[Entry | None, Path]] = {}
    for file in _files_in_force(model):
        for (op, dtype), group in file.groups.items():
            for shape, entry in group.items():
                found.setdefault((op, dtype, shape), (entry, file.path))
    return [(entry, path) for _, (entry, path) in sorted(found.items()) if entry]


def _files_in_force(model: DeviceModel) -> list[_File]:
    """The model's files in order, each read again only if it has changed.

    An unreadable one ends the list: what it was meant to override is no safe guess, and `strict` should notice.
    """
    files, name = [], model.file_name
    for folder in config_folders():
        path = folder / name
        try:
            status = path.stat()
        except OSError:
            if os.path.isfile(folder):
                _warn_of_file_as_folder(folder)
            continue
        stamp = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        file = _files.get((path, model))
        if file is None or file.stamp != stamp:
            file, faults = _read(path, stamp, model)
            _files[path, model] = file
            if faults:
                _warn(faults[0] + (f" (and {len(faults) - 1} more; run `foretune check`)" if faults[1:] else ""))
        if not file.is_readable:
            break
        files.append(file)
    return files


def _read(path: Path, stamp: tuple[int, ...], model: DeviceModel) -> tuple[_File, list[str]]:
    try:
        content = read_config_file(path)
        if content.device != model:
            raise FileError(f"{path}: it is for {quote(str(content.device))}, and this device is {model}")
    except FileError as error:
        return _File(path, stamp, is_readable=False), [f"{error}; defaults are used"]
    file = _File(path, stamp)
    bad = {fault.problem: None for fault in content.faults if fault.problem}
    for problem, entry in {**bad, **content.entries}.items():
        file.groups.setdefault(problem[:2], {})[problem.shape] = entry
    return file, [f"{fault}; the entry is ignored" for fault in content.faults]


@functools.cache
def _warn_of_file_as_folder(path: Path) -> None:
    _warn(f"{path}: it is a file, and is ignored; FORETUNE_CONFIG_DIR names the folders that hold such files")


def _warn(message: str) -> None:
    warnings.warn(message, ForetuneWarning, stacklevel=2)
