"""The hidden folder that an unfinished `foretune tune -- COMMAND` keeps in the output folder."""

import contextlib
import fcntl
import shutil
import time
import uuid
from pathlib import Path

from foretune.kernels.errors import FileError

_PREFIX, _MARK = ".foretune-run-", "*\n# An unfinished run of foretune tune: "
# After this long, what a run found says little about the machine as it is now.
_KEPT_FOR_S = 7 * 24 * 3600


class RunFolder:
    """The same command, given on several nodes at once, shares it. Each holds a shared lock on its `.gitignore`.

    `run` names the studies, which are in each node's cache. It is new with each folder, since a run that has finished
    can't remove those on other nodes.
    """

    def __init__(self, out: Path, name: str) -> None:
        self.path = out / f"{_PREFIX}{name}"

    def __enter__(self) -> "RunFolder":
        for folder in self.path.parent.glob(f"{_PREFIX}*"):
            with contextlib.suppress(OSError):
                if time.time() - folder.stat().st_mtime > _KEPT_FOR_S:
                    _remove_unless_in_use(folder)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._file = (self.path / ".gitignore").open("a+")
            fcntl.flock(self._file, fcntl.LOCK_SH)
            if not self._file.tell():
                print(f"{_MARK}{uuid.uuid4().hex}", file=self._file, flush=True)
        except OSError as error:
            raise FileError(f"can't write to {self.path.parent}: {error.strerror}; choose another --out") from error
        self._file.seek(0)
        self.run = "".join(filter(str.isalnum, self._file.read().removeprefix(_MARK)))[:20]
        return self

    def __exit__(self, *error: object) -> None:
        self._file.close()

    def remove(self) -> bool:
        """False if another command is still using it."""
        self._file.close()
        return _remove_unless_in_use(self.path)


def _remove_unless_in_use(folder: Path) -> bool:
    try:
        with (folder / ".gitignore").open("r+") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_ours = file.read().startswith(_MARK)
    except (OSError, ValueError):
        return False
    if is_ours:  # With the file closed, or NFS would keep it.
        shutil.rmtree(folder, ignore_errors=True)
    return is_ours
