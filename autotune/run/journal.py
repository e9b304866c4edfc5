"""What an unfinished run keeps in the cache, so that it can be resumed."""

import contextlib
import errno
import json
import warnings
from pathlib import Path
from typing import Any

from optuna.storages import JournalStorage
from optuna.storages.journal import BaseJournalBackend

from foretune.autotune.run.run_folder import claim, digest, is_this_users, remove, remove_abandoned
from foretune.autotune.sampler.space import Space
from foretune.autotune.sampler.study import Study
from foretune.kernels.errors import ForetuneWarning
from foretune.kernels.folders import cache_folder, make_folder, open_in_cache


def stored_study(run: str, key: object, space: Space) -> Study:
    """The run's study for `key`, with any trials that it has from before."""
    # Optuna doesn't let a knob's values change within a study.
    key = key, [(knob.name, knob.labels) for knob in space.knobs]
    try:
        study = Study(space, JournalStorage(Journal(run, key)))
        study.results()
    except Exception:  # Whatever the damage, it only costs measuring again.
        return Study(space, JournalStorage(Journal(run, key, resume=False)))
    return study


def forget_run(run: str) -> None:
    """Remove a finished run's journals, so that the same command measures afresh. Anything else there stays."""
    if is_this_users(folder := _folder() / run):
        remove(folder)


def forget_old_runs() -> None:
    """Remove the journals of runs that nobody came back to."""
    remove_abandoned(_folder())


def folder_of(run: str) -> Path:
    """The run's folder, which is made if it can be."""
    folder = _folder() / run
    with contextlib.suppress(OSError, ValueError):
        make_folder(folder)
        if is_this_users(folder):
            claim(folder).close()
    return folder


def _folder() -> Path:
    return cache_folder() / "journals"


class Journal(BaseJournalBackend):
    """A file of JSON lines with one writer, which is the format of Optuna's `JournalFileBackend` too.

    That backend would wait out a lock that a killed tuner left, and stop the run on a full disk.
    """

    def __init__(self, run: str, key: object, resume: bool = True) -> None:
        path = folder_of(run) / f"{digest(key)}.log"
        self._path: Path | None = path
        self._logs: list[dict[str, Any]] = []
        self._bytes_kept = 0
        with contextlib.suppress(OSError, ValueError):
            whole_lines = path.read_bytes().rpartition(b"\n")[0] if resume else b""
            self._logs = [json.loads(line) for line in whole_lines.splitlines()]
            self._bytes_kept = len(whole_lines) + bool(whole_lines)

    def read_logs(self, log_number_from: int) -> list[dict[str, Any]]:
        return self._logs[log_number_from:]

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        lines = [json.dumps(log) for log in logs]
        self._logs += map(json.loads, lines)
        if self._path is None:
            return
        try:
            if not is_this_users(self._path.parent) and self._path.parent.exists():
                raise OSError(errno.EPERM, "the run's folder is somebody else's")
            with open_in_cache(self._path, "ab") as file:
                file.truncate(self._bytes_kept)  # Drops a line that a kill cut short.
                self._bytes_kept += file.write("".join(f"{line}\n" for line in lines).encode())
        except OSError as error:
            self._path = None
            message = f"{_folder()}: {error.strerror}; tuning goes on, but can't resume if it is interrupted"
            warnings.warn(message, ForetuneWarning, stacklevel=1)
