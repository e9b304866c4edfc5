"""Changing a file so that other writers take turns, and readers and crashes see all of it or none.

The lock and the new text live in a hidden folder beside the file, where writers on other machines and in
other containers find them too. The folder is removed after each save. One that a killed process leaves is
invisible to git, holds no lock, and goes with the next save.
"""

import errno
import os
import shutil
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from foretune.kernels.configs.text import located
from foretune.kernels.errors import FileError

LOCK_TIMEOUT_S = 120.0
_POLL_S = 0.005

_Action = Callable[[], object]


def update_file(
    path: Path, new_content: Callable[[], bytes | None], saved: _Action = lambda: None, wait_s: float = LOCK_TIMEOUT_S
) -> None:
    """Call `new_content` with the file locked, and replace the file with the result unless that is None.

    `saved` is called, perhaps twice, if and only if the file was replaced, even where Ctrl-C ends the update.
    """
    try:
        # Renaming over a symlink would replace the link, not the file that it points to.
        target = Path(os.path.realpath(path))
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.exists() and not target.is_file():
            raise OSError(errno.EINVAL, "it is not a regular file")
        # A rename needs no permission on the file, but whoever made it read-only meant it.
        if target.exists() and not os.access(target, os.W_OK):
            raise OSError(errno.EACCES, "it is read-only")
        scratch = target.with_name(f".{target.name}.saving")
        _check_is_ours(scratch)

        def update() -> None:
            draft = scratch / "draft"
            draft.unlink(missing_ok=True)
            content = new_content()
            if content is not None:
                _replace(target, draft, content, saved)

        _run_locked(scratch, update, wait_s)
    except OSError as error:
        cause = "a file is in the place of its folder" if error.errno == errno.EEXIST else error.strerror
        raise FileError(located(path, 0, f"can't be saved: {cause or error}; nothing was changed")) from error


def _check_is_ours(scratch: Path) -> None:
    """A save overwrites and removes files in `scratch`, so it must be missing, or as another save left it."""
    with suppress(FileNotFoundError):
        if scratch.is_symlink() or (scratch / ".gitignore").read_bytes().strip() not in (b"", b"*"):
            raise OSError(errno.EPERM, f"{scratch.name} is in the way, and is not ours; move it")


def _replace(target: Path, draft: Path, content: bytes, saved: _Action) -> None:
    try:
        with draft.open("xb") as file:
            # Not every file system has modes, and only root may give a file away.
            with suppress(OSError):
                shutil.copymode(target, draft)
                if sys.platform != "win32":
                    os.chown(draft, -1, target.stat().st_gid)
                    os.chown(draft, target.stat().st_uid, -1)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        try:
            os.replace(draft, target)
            saved()
        except BaseException:
            # An interrupt may come on either side of the rename, and only the draft tells which.
            if not draft.exists():
                saved()
            raise
    finally:
        draft.unlink(missing_ok=True)
    # This makes the rename itself outlast a power cut, where the platform can sync a folder.
    with suppress(OSError):
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _timed_out(wait_s: float) -> OSError:
    return OSError(errno.ETIMEDOUT, f"another process has held its lock for {wait_s:.0f} s")


if sys.platform == "win32":

    def _run_locked(scratch: Path, action: _Action, wait_s: float) -> None:
        import filelock

        # Windows can't remove a folder race-free while others wait in it, so there it stays.
        scratch.mkdir(exist_ok=True)
        try:
            with filelock.FileLock(scratch / "lock", timeout=wait_s):
                (scratch / ".gitignore").write_text("*\n")
                action()
        except filelock.Timeout:
            raise _timed_out(wait_s) from None

else:
    import fcntl

    # Not filelock: its lock files can't be removed safely in every version that we support. Not a context manager:
    # Ctrl-C on the way into one would leave the lock held, and the save that follows it would wait in vain.
    def _run_locked(scratch: Path, action: _Action, wait_s: float) -> None:
        deadline = time.monotonic() + wait_s
        # The lock is taken on the very file that hides the folder from git.
        while not _try_locked(scratch / ".gitignore", action):
            if time.monotonic() > deadline:
                raise _timed_out(wait_s)
            time.sleep(_POLL_S)

    def _try_locked(lock: Path, action: _Action) -> bool:
        scratch = lock.parent
        shared_mode = scratch.parent.stat().st_mode
        with suppress(FileExistsError):
            scratch.mkdir()
            # Whoever may write to the file's folder must be able to take over from a killed writer.
            with suppress(OSError):
                scratch.chmod(shared_mode & 0o7777)
        try:
            descriptor = os.open(lock, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        except FileNotFoundError:
            return False
        with open(descriptor, "wb", buffering=0) as file:
            with suppress(OSError):
                os.fchmod(descriptor, shared_mode & 0o666)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                # The last holder may have removed this file since we opened it.
                if not os.path.samestat(os.fstat(descriptor), lock.stat()):
                    return False
            except (BlockingIOError, FileNotFoundError):
                return False
            try:
                os.write(descriptor, b"*\n")
                action()
            finally:
                with suppress(OSError):
                    lock.unlink()
                file.close()
                with suppress(OSError):
                    scratch.rmdir()
        return True
