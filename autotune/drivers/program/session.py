"""What `foretune tune -- COMMAND` and the command's processes tell each other, through files.

The run's folder is hidden in the output folder, which is the one that all nodes of a cluster must share. It lasts
until the command has succeeded, so the same command resumes. It holds the outcomes, a mark for each that is in its
config file, and the steps that ended a process.
"""

import contextlib
import functools
import json
import os
import socket
import time
import uuid
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

from foretune.autotune.failures import Failure
from foretune.autotune.session.folder import RunFolder, digest
from foretune.autotune.session.task import Settings

_VARIABLE = "FORETUNE_SESSION"
SAVED = ".saved"
"""The mark of an outcome that has been written to its config file. From then on, that file knows better."""


@dataclass(frozen=True, kw_only=True)
class Session(Settings):
    """`steps` is a folder for this start of the command alone, with the files of each `Process`."""

    ops: Sequence[str] = ()
    exempt: Sequence[Sequence[str]] = ()
    patches: bool = False
    path: str = ""
    steps: str = ""

    @property
    def folder(self) -> RunFolder:
        return RunFolder(Path(self.path))

    @property
    def calls_path(self) -> Path:
        """The workload of this start. Each process that imports torch records to it."""
        return Path(self.steps, "calls.json")

    @property
    def lookup_mark(self) -> Path:
        """It exists once a process has called a kernel that can be tuned."""
        return Path(self.steps, "looked-up")

    def as_variable(self) -> dict[str, str]:
        """The deadline travels as a time of day, which is all that machines have in common."""
        return {_VARIABLE: json.dumps(asdict(self) | {"deadline": self.deadline - time.monotonic() + time.time()})}

    @classmethod
    def from_variable(cls) -> "Session":
        fields = json.loads(os.environ[_VARIABLE])
        return cls(**fields | {"deadline": fields["deadline"] - time.time() + time.monotonic()})

    def deaths(self, key: str) -> dict[str, Failure]:
        """The problem's steps that have ended a process."""
        return {step: Failure(*failure) for step, failure in (self.folder.read(f"{key}.deaths") or {}).items()}


class Process(NamedTuple):
    """One of the command's processes. It writes its steps at `step_path`, and has that file locked while it lives."""

    step_path: Path

    @classmethod
    def new(cls, folder: str, pid: int) -> "Process":
        return cls(Path(folder, f"{_this_host()}-{pid}-{uuid.uuid4().hex}.step"))

    @property
    def ending_path(self) -> Path:
        """Not empty if it was ending by itself, or was told to, as ranks are when one of them has failed.

        After a fault signal it holds Python's report of that.
        """
        return self.step_path.with_suffix(".ending")

    @property
    def pid(self) -> int | None:
        """None if it is on another machine or in another container, where the number means another process."""
        host, pid, _ = self.step_path.stem.split("-")
        return int(pid) if host == _this_host() else None


@functools.cache
def _this_host() -> str:
    facts = [socket.gethostname()]
    with contextlib.suppress(OSError):
        facts += [Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/pid")]
    return digest(facts)
