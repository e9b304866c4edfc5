"""Telling a program why it has no entry, where the user has tuned one that it all but got.

A problem that nobody tuned gets no warning, and neither does a file for another processor.
"""

import contextlib
import dataclasses
import json
import math
import shlex
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from foretune.kernels.config import DeviceModel, Shape
from foretune.kernels.configs.config_file import ConfigFile, read_config_file
from foretune.kernels.configs.entry import Entry
from foretune.kernels.configs.shape_index import ShapeIndex, index_by_op_and_dtype
from foretune.kernels.configs.text import located
from foretune.kernels.configs.validity import typo_in
from foretune.kernels.errors import FileError, warn_once
from foretune.kernels.folders import own_folders
from foretune.kernels.problem import Kind, Problem

_HEAD_BYTES = 4096


class MissExplainer:
    """`entries` are those in force, which come from files with the names in `read`."""

    def __init__(self, model: DeviceModel, entries: Iterable[tuple[Entry, Path]], read: Collection[str]) -> None:
        # A typo is in the op, the dtype or the number of axes, so one entry speaks for all that share those.
        self._samples: dict[tuple[Kind, int], tuple[Entry, Path]] = {}
        for entry, path in entries:
            self._samples.setdefault((entry.problem.kind, len(entry.problem.shape)), (entry, path))
        self._ops_seen: set[str] = set()
        self._passed_over: dict[Kind, list[tuple[ShapeIndex, str]]] = {}
        for file in _files_of_this_processor(model, read):
            cause = _why_passed_over(file, model)
            for key, index in index_by_op_and_dtype(file.entries).items():
                self._passed_over.setdefault(key, []).append((index, cause))

    def explain(self, problem: Problem, elements: Callable[[Shape], int] = math.prod) -> None:
        """Warn, once for each cause, if a problem that got no entry could have had one."""
        for index, cause in self._passed_over.get(problem.kind, ()):
            if index.stand_in(problem.shape, elements) is not None:
                # One file is enough to name, however many core counts were tuned.
                self._passed_over = {}
                warn_once(cause)
                return

    def warn_of_unread_files(self) -> None:
        """Warn of every file of this processor that lookup doesn't read, whatever problems it has."""
        for alike in self._passed_over.values():
            for _, cause in alike:
                warn_once(cause)

    def warn_of_typos(self, op: str) -> None:
        """Warn of the entries that were meant for `op`. Not when they are read, as a user's op may be defined later."""
        if op not in self._ops_seen:
            self._ops_seen.add(op)
            for entry, path in self._samples.values():
                if (typo := typo_in(entry.problem)) and typo.op == op:
                    warn_once(located(path, entry.line, f"the entry is ignored: {typo.cause}"))


def pinned_model(model: DeviceModel) -> DeviceModel | None:
    """What version 0.1.0 took this CPU for if its threads are pinned: one with only the first thread's cores.

    Files that it tuned so still apply, after the device's own.
    """
    if model.backend != "cpu":
        return None
    from foretune.kernels.backends.cpu import host

    cores = host.cores_of_first_thread()
    return dataclasses.replace(model, units=cores) if cores < model.units and model == host.host_model() else None


def warn_of_pinned_file(path: Path, model: DeviceModel) -> None:
    """Say that an entry from the `pinned_model`'s file leaves cores idle."""
    if model.backend == "cpu" and path.name != model.file_name:
        warn_once(f"{path}: it is used, but was tuned for fewer cores than {model} has; run `foretune tune` again")


def _files_of_this_processor(model: DeviceModel, read: Collection[str]) -> list[ConfigFile]:
    """The user's files that lookup doesn't read, though their device has this one's name."""
    files = []
    for folder in own_folders():
        with contextlib.suppress(OSError):
            for path in sorted(folder.glob("[!.]*.json")):
                with contextlib.suppress(OSError, FileError):
                    if path.name not in read and path.is_file() and _mentions(path, model.name):
                        files.append(read_config_file(path))
    return [file for file in files if (file.device.backend, file.device.name) == (model.backend, model.name)]


def _mentions(path: Path, name: str) -> bool:
    """A quick look at a file's head, since a fleet's folder holds many large files for other devices."""
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    return json.dumps(name) in head.decode(json.detect_encoding(head), errors="replace")


def _why_passed_over(file: ConfigFile, model: DeviceModel) -> str:
    if file.device == model:
        merge = shlex.join(["foretune", "merge", str(file.path), "--out", str(file.path.parent)])
        cause = f"it is not used, since this device's entries are read only from {model.file_name}; run `{merge}`"
    else:
        cause = (
            f"it is not used, since it was tuned on {file.device} and this process has {model}; "
            "run `foretune tune` under the limits that this process has"
        )
    return located(file.path, 0, cause)
