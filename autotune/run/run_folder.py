"""A folder that an unfinished run keeps, in the cache or beside its output, and that is ours to remove."""

import contextlib
import hashlib
import os
import re
import sys
import time
import uuid
from pathlib import Path
from typing import TextIO

_MARK_FILE, _MARK = ".gitignore", "*\n# An unfinished run of foretune tune: "
_OUR_NAME = re.compile(r"[0-9a-f]{20,}[.-].+")
# After this long, what a run found says little about the machine as it is now.
_KEPT_FOR_S = 7 * 24 * 3600


def digest(key: object) -> str:
    """A file name for `key`. Every name in a run's folder starts with one."""
    return hashlib.sha256(ascii(key).encode()).hexdigest()[:20]


def claim(folder: Path) -> TextIO:
    """Mark the folder as a run's. Nobody removes it while the mark, which this gives, is open."""
    mark = _open_mark(folder, os.O_CREAT | os.O_APPEND, alone=False)
    if not mark.read():
        print(f"{_MARK}{uuid.uuid4().hex}", file=mark, flush=True)
    return mark


def run_of(mark: TextIO) -> str:
    """A name that is new with each folder, and the same for all who share it."""
    mark.seek(0)
    return digest(mark.readlines()[:2])


def remove(folder: Path) -> bool:
    """Remove what the run put there, and the folder if that was all. False if it is no run's, or is still in use."""
    try:
        with _open_mark(folder, 0, alone=True) as mark:
            if folder.is_symlink() or not mark.read().startswith(_MARK):
                return False
            _empty(folder, os.fstat(mark.fileno()).st_uid)
    except (OSError, ValueError):
        return False
    with contextlib.suppress(OSError):  # With the mark closed, or NFS would keep it.
        (folder / _MARK_FILE).unlink()
        folder.rmdir()
    return True


def remove_abandoned(parent: Path, prefix: str = "") -> None:
    """Remove this user's runs that nobody came back to."""
    for folder in parent.glob(f"{prefix}*"):
        with contextlib.suppress(OSError):
            if time.time() - folder.stat().st_mtime > _KEPT_FOR_S and is_this_users(folder):
                remove(folder)


def is_this_users(path: Path) -> bool:
    try:
        return not path.is_symlink() and (sys.platform == "win32" or path.stat().st_uid == os.geteuid())
    except OSError:
        return False


def _open_mark(folder: Path, flags: int, alone: bool) -> TextIO:
    descriptor = os.open(folder / _MARK_FILE, os.O_RDWR | getattr(os, "O_NOFOLLOW", 0) | flags, 0o644)
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if alone else fcntl.LOCK_SH)
        except BlockingIOError:
            os.close(descriptor)
            raise
        except OSError:  # The file system has no locks.
            pass
    return open(descriptor, "r+")


def _empty(folder: Path, owner: int) -> None:
    for path in folder.iterdir():
        with contextlib.suppress(OSError):
            if _OUR_NAME.fullmatch(path.name) and not path.is_symlink() and path.stat().st_uid == owner:
                if path.is_dir():
                    _empty(path, owner)
                    path.rmdir()
                else:
                    path.unlink()
