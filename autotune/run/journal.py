"""What an unfinished run has found, kept in Optuna's journal storage so that it can be resumed."""

import contextlib
import hashlib
import json
import logging
import shutil
import time
import warnings
from pathlib import Path
from typing import Any

from optuna.storages import JournalStorage
from optuna.storages.journal import BaseJournalBackend
from optuna.study import StudyDirection
from optuna.trial import TrialState, create_trial

from foretune.autotune.failures import Failure
from foretune.kernels.errors import ForetuneWarning
from foretune.kernels.folders import cache_folder

_STUDY = 0
# After this long, times say little about the machine as it is now.
_KEPT_FOR_S = 7 * 24 * 3600

logging.getLogger(JournalStorage.__module__).addFilter(lambda record: record.levelno > logging.INFO)


def digest(*parts: object) -> str:
    """A file name for `parts`."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:20]


class Journal:
    """The results, by name, of one part of the run `run`. A later result for a name replaces an earlier."""

    def __init__(self, run: str, *part: object) -> None:
        path = _folder() / run / f"{digest(*part)}.log"
        try:
            self._load(_Lines(path, resume=True))
        except Exception:  # Whatever the damage, it only costs measuring again.
            self._load(_Lines(path, resume=False))

    def _load(self, lines: "_Lines") -> None:
        self._storage = JournalStorage(lines)
        if not self._storage.get_all_studies():
            self._storage.create_new_study([StudyDirection.MINIMIZE], "trials")
        self.results: dict[str, float | Failure] = {}
        self.details: dict[str, Any] = {}
        for trial in self._storage.get_all_trials(_STUDY, deepcopy=False):
            name, detail = trial.user_attrs["name"], trial.user_attrs["detail"]
            self.results[name] = Failure(*detail) if trial.value is None else trial.value
            self.details[name] = detail

    def record(self, name: str, result: float | Failure, detail: Any = None) -> None:
        """Keep a time, with any JSON `detail`, or a failure."""
        if isinstance(result, Failure):
            trial = create_trial(state=TrialState.FAIL, user_attrs={"name": name, "detail": result})
        else:
            trial = create_trial(value=result, user_attrs={"name": name, "detail": detail})
        self._storage.create_new_trial(_STUDY, trial)
        self.results[name], self.details[name] = result, trial.user_attrs["detail"]


def forget_run(run: str) -> None:
    """Remove a finished run's journals, so that the same command measures afresh."""
    shutil.rmtree(_folder() / run, ignore_errors=True)


def forget_old_runs() -> None:
    """Remove the journals of runs that nobody came back to."""
    with contextlib.suppress(OSError):
        for folder in _folder().iterdir():
            if time.time() - folder.stat().st_mtime > _KEPT_FOR_S:
                forget_run(folder.name)


def _folder() -> Path:
    return cache_folder() / "journals"


class _Lines(BaseJournalBackend):
    """Optuna's own file format, with one writer.

    Its file backend would wait out a lock that a killed tuner left, and stop the run on a full disk.
    """

    def __init__(self, path: Path, resume: bool) -> None:
        self._path: Path | None = path
        self._logs: list[dict[str, Any]] = []
        self._bytes_kept = 0
        with contextlib.suppress(OSError):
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
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("ab") as file:
                file.truncate(self._bytes_kept)  # Drops a line that a kill cut short.
                self._bytes_kept += file.write("".join(f"{line}\n" for line in lines).encode())
        except OSError as error:
            self._path = None
            message = f"{_folder()}: {error.strerror}; tuning goes on, but can't resume if it is interrupted"
            warnings.warn(message, ForetuneWarning, stacklevel=1)
