"""Telling a program why it has no entry, where the user has tuned one that it all but got.

A kernel that nobody tuned gets no warning, and neither does a file for another processor.
"""

import contextlib
import json
import shlex
from collections.abc import Collection, Iterable
from pathlib import Path

from foretune.kernels.config import DeviceModel
from foretune.kernels.configs.config_file import ConfigFile, read_config_file
from foretune.kernels.configs.entry import Entry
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
        self._unread = {_why_unread(file, model): file for file in _files_of_this_processor(model, read)}
        self._causes = {problem.kind: cause for cause, file in self._unread.items() for problem in file.entries}

    def explain(self, problem: Problem) -> None:
        """Warn if a problem got no entry, though a file that lookup doesn't read has some of its kind."""
        if cause := self._causes.get(problem.kind):
            # One file is enough to name, however many core counts were tuned.
            self._causes = {}
            warn_once(cause)

    def warn_of_unread_files(self) -> None:
        """Warn of every file of this processor that lookup doesn't read, whatever entries it has."""
        for cause in self._unread:
            warn_once(cause)

    def warn_of_typos(self, op: str) -> None:
        """Warn of the entries that were meant for `op`. Not when they are read, as a user's op may be defined later."""
        if op not in self._ops_seen:
            self._ops_seen.add(op)
            for entry, path in self._samples.values():
                if (typo := typo_in(entry.problem)) and typo.op == op:
                    warn_once(located(path, entry.line, f"the entry is ignored: {typo.cause}"))


def _files_of_this_processor(model: DeviceModel, read: Collection[str]) -> list[ConfigFile]:
    """The user's files that lookup doesn't read, though their device has this one's name."""
    files = []
    for folder in own_folders():
        with contextlib.suppress(OSError):
            for path in sorted(folder.glob("[!.]*.json")):
                with contextlib.suppress(OSError, FileError):
                    if path.name not in read and path.is_file() and _mentions(path, model.name):
                        files.append(read_config_file(path))
    return [f for f in files if f.entries and (f.device.backend, f.device.name) == (model.backend, model.name)]


def _mentions(path: Path, name: str) -> bool:
    """A quick look at a file's head, since a fleet's folder holds many large files for other devices."""
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    return json.dumps(name) in head.decode(json.detect_encoding(head), errors="replace")


def _why_unread(file: ConfigFile, model: DeviceModel) -> str:
    if file.device == model:
        merge = shlex.join(["foretune", "merge", str(file.path), "--out", str(file.path.parent)])
        cause = f"it is not used, since this device's entries are read only from {model.file_name}; run `{merge}`"
    else:
        cause = (
            f"it is not used, since it was tuned on {file.device} and this process has {model}; "
            "run `foretune tune` under the limits that this process has"
        )
    return located(file.path, 0, cause)
