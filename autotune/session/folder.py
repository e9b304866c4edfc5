"""The folder that an unfinished run keeps, in the cache or beside its output, so that the same command can resume."""

import contextlib
import errno
import hashlib
import json
import os
import re
import sys
import time
import uuid
from collections.abc import Container
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from foretune.autotune.session.task import TuningOutcome, parse_outcome, stored_fields
from foretune.kernels.config import DeviceModel
from foretune.kernels.folders import cache_folder, make_folder, write_whole

_MARK_FILE, _MARK = ".gitignore", "*\n# An unfinished run of foretune tune: "
_OUR_NAME = re.compile(r"[0-9a-f]{20,}[.-].+")
# After this long, what a run found says little about the machine as it is now.
_KEPT_FOR_S = 7 * 24 * 3600


def digest(key: object) -> str:
    """A file name for `key`. Every name in a run's folder starts with one."""
    return hashlib.sha256(ascii(key).encode()).hexdigest()[:20]


class Record(NamedTuple):
    """An outcome, and when it came. `faced` identifies the entry that the file then had for its problem."""

    model: DeviceModel
    outcome: TuningOutcome
    faced: str
    at: float


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def read(self, name: str) -> Any:
        """What was written under `name`, or None. Damage only costs tuning again."""
        with contextlib.suppress(OSError, ValueError):
            return json.loads((self.path / name).read_bytes())
        return None

    def write(self, name: str, value: object) -> None:
        if self.path.is_dir():  # Or the run has ended, and nobody would remove the folder.
            write_whole(self.path / name, json.dumps(value).encode())

    def keys(self, suffix: str) -> set[str]:
        return {path.stem for path in self.path.glob(f"*{suffix}")}

    def record(self, key: str, model: DeviceModel, outcome: TuningOutcome, faced: str = "") -> None:
        self.write(f"{key}.outcome", [asdict(model), stored_fields(outcome), faced, time.time()])

    def recorded(self, key: str) -> Record | None:
        with contextlib.suppress(KeyError, TypeError, ValueError):
            model, outcome, *rest = self.read(f"{key}.outcome")
            return Record(DeviceModel(**model), parse_outcome(outcome), *rest)
        return None

    def records(self, but: Container[str] = ()) -> dict[str, Record]:
        """By their keys, oldest first."""
        found = {key: record for key in self.keys(".outcome") if key not in but and (record := self.recorded(key))}
        return dict(sorted(found.items(), key=lambda pair: pair[1].at))

    def claim(self) -> TextIO:
        """Mark the folder as a run's, with a line that is new for each folder. It stays while the mark is open."""
        mark = self._open_mark(os.O_CREAT | os.O_APPEND, alone=False)
        if not mark.read():
            print(f"{_MARK}{uuid.uuid4().hex}", file=mark, flush=True)
        mark.seek(0)
        return mark

    def remove(self) -> bool:
        """Remove what the run put there, and the folder if that was all. False if it is no run's, or is in use."""
        try:
            with self._open_mark(0, alone=True) as mark:
                if self.path.is_symlink() or not mark.read().startswith(_MARK):
                    return False
                _empty(self.path, os.fstat(mark.fileno()).st_uid)
        except OSError:
            return False
        with contextlib.suppress(OSError):  # With the mark closed, or NFS would keep it.
            (self.path / _MARK_FILE).unlink()
            self.path.rmdir()
        return True

    def _open_mark(self, flags: int, alone: bool) -> TextIO:
        descriptor = os.open(self.path / _MARK_FILE, os.O_RDWR | getattr(os, "O_NOFOLLOW", 0) | flags, 0o644)
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if alone else fcntl.LOCK_SH)
            except BlockingIOError:
                os.close(descriptor)
                raise
            except OSError:  # The file system has no locks.
                pass
        return open(descriptor, "r+", errors="replace")


def in_cache(run: str) -> RunFolder:
    """The run's folder in the cache, or an `OSError` if it can't be made."""
    folder = RunFolder(cache_folder() / "journals" / run)
    make_folder(folder.path)
    if not _is_this_users(folder.path):
        raise OSError(errno.EPERM, "the run's folder is somebody else's", str(folder.path))
    folder.claim().close()
    return folder


def forget_run(run: str) -> None:
    """Remove a finished run from the cache, so that the same command measures afresh."""
    if _is_this_users(path := cache_folder() / "journals" / run):
        RunFolder(path).remove()


def remove_abandoned(parent: Path | None = None, prefix: str = "") -> None:
    """Remove this user's runs that nobody came back to, from `parent` or else from the cache."""
    for path in (parent or cache_folder() / "journals").glob(f"{prefix}*"):
        with contextlib.suppress(OSError):
            if time.time() - path.stat().st_mtime > _KEPT_FOR_S and _is_this_users(path):
                RunFolder(path).remove()


def _is_this_users(path: Path) -> bool:
    try:
        return not path.is_symlink() and (sys.platform == "win32" or path.stat().st_uid == os.geteuid())
    except OSError:
        return False


def _empty(folder: Path, owner: int) -> None:
    for path in folder.iterdir():
        with contextlib.suppress(OSError):
            if _OUR_NAME.fullmatch(path.name) and not path.is_symlink() and path.stat().st_uid == owner:
                if path.is_dir():
                    _empty(path, owner)
                    path.rmdir()
                else:
                    path.unlink()
