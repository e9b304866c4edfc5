"""What `foretune tune -- COMMAND` and the command's processes tell each other, through files.

A session's folder is hidden in the output folder, which is the one that all nodes of a cluster must share. It lasts
until the command has succeeded, so the same command resumes. It holds the outcomes, and the steps that ended a process.
A step is a config's name, or `OPEN` or `SCREEN`.
"""

import contextlib
import functools
import hashlib
import json
import math
import os
import socket
import time
import uuid
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from foretune.autotune.failures import Failure
from foretune.kernels.folders import write_to_cache

VARIABLE = "FORETUNE_SESSION"
NOTE = "note-"


class TuningStep(NamedTuple):
    """What a process is doing. `key` names the problem in the session, and `number` changes with every step."""

    key: str
    problem: str
    name: str
    limit_s: float
    number: int
    failure: Sequence[str] = ()
    """Why the process is ending itself, if it is."""


class Process(NamedTuple):
    """One of the command's processes. The first line at `step_path` is its `TuningStep`, or null.

    It has that file locked while it lives.
    """

    step_path: Path

    @classmethod
    def new(cls, folder: str, pid: int) -> "Process":
        return cls(Path(folder, f"{_this_host()}-{pid}-{uuid.uuid4().hex}.step"))

    @property
    def ending_path(self) -> Path:
        """Not empty if it was ending by itself, or was told to, as ranks are when one of them has failed."""
        return self.step_path.with_suffix(".ending")

    @property
    def pid(self) -> int | None:
        """None if it is on another machine or in another container, where the number means another process."""
        host, pid, _ = self.step_path.stem.split("-")
        return int(pid) if host == _this_host() else None

    def step(self) -> TuningStep | None:
        with contextlib.suppress(OSError, ValueError, TypeError):
            return TuningStep(*json.loads(self.step_path.read_bytes().partition(b"\n")[0]))
        return None


@dataclass(frozen=True)
class Session:
    """`steps` is a folder for this start of the command alone, with a file for each process."""

    run: str
    folder: str
    steps: str
    out: str
    ops: Sequence[str] = ()
    exempt: Sequence[str] = ()
    missing: bool = False
    trials: int | None = None
    seed: int = 0
    # Not in the repr, which names the run. It is on this machine's monotonic clock.
    deadline: float = field(default=math.inf, repr=False)

    def as_variable(self) -> dict[str, str]:
        """The deadline travels as a time of day, which is all that machines have in common."""
        return {VARIABLE: json.dumps(asdict(self) | {"deadline": self.deadline - time.monotonic() + time.time()})}

    @classmethod
    def from_variable(cls) -> "Session":
        fields = json.loads(os.environ[VARIABLE])
        return cls(**fields | {"deadline": fields["deadline"] - time.time() + time.monotonic()})

    def lock_path(self, key: str) -> Path:
        return Path(self.folder, f"{key}.lock")

    def outcome(self, key: str) -> dict[str, Any] | None:
        return _read(Path(self.folder, f"{key}.outcome"))

    def outcome_keys(self) -> list[str]:
        return sorted(path.stem for path in Path(self.folder).glob("*.outcome"))

    def record_outcome(self, key: str, fields: dict[str, Any]) -> None:
        write_to_cache(Path(self.folder, f"{key}.outcome"), json.dumps(fields).encode())

    def record_note(self, about: object, fields: dict[str, Any]) -> None:
        """An outcome for the report alone. No process looks for it, so it keeps none from tuning the problem."""
        if os.path.isdir(self.folder):  # Or `foretune tune` has ended, and nobody would remove it.
            self.record_outcome(f"{NOTE}{short_digest(about)}", fields)

    def forget_outcome(self, key: str) -> None:
        Path(self.folder, f"{key}.outcome").unlink(missing_ok=True)

    def deaths(self, key: str) -> dict[str, Failure]:
        """The problem's steps that have ended a process."""
        return {step: Failure(*failure) for step, failure in (_read(Path(self.folder, f"{key}.deaths")) or {}).items()}

    def record_death(self, step: TuningStep, failure: Failure) -> None:
        deaths = self.deaths(step.key) | {step.name: failure}
        write_to_cache(Path(self.folder, f"{step.key}.deaths"), json.dumps(deaths).encode())

    def processes(self) -> list[Process]:
        return [*map(Process, Path(self.steps).glob("*.step"))]


@functools.cache
def _this_host() -> str:
    facts = [socket.gethostname()]
    with contextlib.suppress(OSError):
        facts += [Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/pid")]
    return short_digest(facts)


def short_digest(key: object) -> str:
    """A file name for `key`. Unlike the journal's, it needs no import of Optuna."""
    return hashlib.sha256(ascii(key).encode()).hexdigest()[:16]


def _read(path: Path) -> dict[str, Any] | None:
    try:
        fields = json.loads(path.read_bytes())
    except (OSError, ValueError):  # Damage only costs tuning again.
        return None
    return fields if isinstance(fields, dict) else None
