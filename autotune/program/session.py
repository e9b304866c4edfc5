"""What `foretune tune -- COMMAND` and the command's processes tell each other, through files.

A session's folder is hidden in the output folder, which is the one that all nodes of a cluster must share. It lasts
until the command has succeeded, so the same command resumes. It holds the outcomes, a mark for each
that is in its config file, and the steps that ended a process. A step is a config's name, or `OPEN` or `SCREEN`.
"""

import contextlib
import functools
import json
import math
import os
import socket
import time
import uuid
from collections.abc import Container, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from foretune.autotune.failures import Failure
from foretune.autotune.run.run_folder import digest
from foretune.kernels.folders import write_whole

VARIABLE = "FORETUNE_SESSION"


class TuningStep(NamedTuple):
    """What a process is doing. `key` names the problem in the session, and `number` changes with every step."""

    key: str
    problem: str
    name: str
    limit_s: float
    number: int
    failure: tuple[str, ...] = ()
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
        """Not empty if it was ending by itself, or was told to, as ranks are when one of them has failed.

        After a fault signal it holds Python's report of that.
        """
        return self.step_path.with_suffix(".ending")

    @property
    def pid(self) -> int | None:
        """None if it is on another machine or in another container, where the number means another process."""
        host, pid, _ = self.step_path.stem.split("-")
        return int(pid) if host == _this_host() else None

    def step(self) -> TuningStep | None:
        with contextlib.suppress(OSError, ValueError, TypeError):
            step = TuningStep(*json.loads(self.step_path.read_bytes().partition(b"\n")[0]))
            return step._replace(failure=tuple(step.failure))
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

    def outcomes(self, but: Container[str]) -> dict[str, dict[str, Any]]:
        """The outcomes by their keys, oldest first."""
        keys = (path.stem for path in Path(self.folder).glob("*.outcome") if path.stem not in but)
        found = [(key, fields) for key in keys if (fields := self.outcome(key))]
        return dict(sorted(found, key=lambda pair: pair[1].get("at", 0)))

    def record_outcome(self, key: str, fields: dict[str, Any]) -> None:
        write_whole(Path(self.folder, f"{key}.outcome"), json.dumps(fields | {"at": time.time()}).encode())

    def record_note(self, about: object, fields: dict[str, Any]) -> None:
        """An outcome for the report alone. No process looks for it, so it keeps none from tuning the problem."""
        if os.path.isdir(self.folder):  # Or `foretune tune` has ended, and nobody would remove it.
            self.record_outcome(digest(about), fields)

    def forget_outcome(self, key: str) -> None:
        for suffix in ("outcome", "saved"):
            Path(self.folder, f"{key}.{suffix}").unlink(missing_ok=True)

    def saved_keys(self) -> set[str]:
        """The outcomes that have been written to their config file. From then on, that file knows better."""
        return {path.stem for path in Path(self.folder).glob("*.saved")}

    def record_saved(self, key: str) -> None:
        with contextlib.suppress(OSError):  # It is then like one that a killed `foretune tune` left.
            Path(self.folder, f"{key}.saved").touch()

    def suspect(self, step: TuningStep) -> bool:
        """Note that a process died at this step for no known reason, and say whether one had before."""
        path = Path(self.folder, f"{digest((step.key, step.name))}.suspect")
        is_repeat = path.exists()
        path.touch()
        return is_repeat

    def deaths(self, key: str) -> dict[str, Failure]:
        """The problem's steps that have ended a process."""
        return {step: Failure(*failure) for step, failure in (_read(Path(self.folder, f"{key}.deaths")) or {}).items()}

    def record_death(self, step: TuningStep, failure: Failure) -> None:
        deaths = self.deaths(step.key) | {step.name: failure}
        write_whole(Path(self.folder, f"{step.key}.deaths"), json.dumps(deaths).encode())

    def processes(self) -> list[Process]:
        return [*map(Process, Path(self.steps).glob("*.step"))]


@functools.cache
def _this_host() -> str:
    facts = [socket.gethostname()]
    with contextlib.suppress(OSError):
        facts += [Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/pid")]
    return digest(facts)


def _read(path: Path) -> dict[str, Any] | None:
    try:
        fields = json.loads(path.read_bytes())
    except (OSError, ValueError):  # Damage only costs tuning again.
        return None
    return fields if isinstance(fields, dict) else None
