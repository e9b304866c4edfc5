"""What `foretune tune -- COMMAND` and the command's processes tell each other, through files.

A session's folder lasts until the command has succeeded, so the same command resumes. Beside each problem's study it
holds the outcomes, and the steps that ended a process. A step is a config's name, or `OPEN` or `SCREEN`.
"""

import contextlib
import json
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from foretune.autotune.failures import Failure
from foretune.kernels.folders import write_to_cache

VARIABLE = "FORETUNE_SESSION"


class TuningStep(NamedTuple):
    """What a process is doing. `key` names the problem in the session, and `number` changes with every step."""

    key: str
    problem: str
    name: str
    limit_s: float
    number: int
    failure: Sequence[str] = ()
    """Why the process is ending itself, if it is."""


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
    # Not in the repr, which names the run. Every process of a machine has the same monotonic clock.
    deadline: float = field(default=math.inf, repr=False)

    def as_variable(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(asdict(self))}

    @classmethod
    def from_variable(cls) -> "Session":
        return cls(**json.loads(os.environ[VARIABLE]))

    def lock_path(self, key: str) -> Path:
        return Path(self.folder, f"{key}.lock")

    def outcome(self, key: str) -> dict[str, Any] | None:
        return _read(Path(self.folder, f"{key}.outcome"))

    def outcome_keys(self) -> list[str]:
        return sorted(path.stem for path in Path(self.folder).glob("*.outcome"))

    def record_outcome(self, key: str, fields: dict[str, Any]) -> None:
        write_to_cache(Path(self.folder, f"{key}.outcome"), json.dumps(fields).encode())

    def forget_outcome(self, key: str) -> None:
        Path(self.folder, f"{key}.outcome").unlink(missing_ok=True)

    def deaths(self, key: str) -> dict[str, Failure]:
        """The problem's steps that have ended a process."""
        return {step: Failure(*failure) for step, failure in (_read(Path(self.folder, f"{key}.deaths")) or {}).items()}

    def record_death(self, step: TuningStep, failure: Failure) -> None:
        deaths = self.deaths(step.key) | {step.name: failure}
        write_to_cache(Path(self.folder, f"{step.key}.deaths"), json.dumps(deaths).encode())

    def step_path(self, pid: int) -> Path:
        """Its first line is the process's `TuningStep`, or empty. The process has it locked while it lives."""
        return Path(self.steps, f"{pid}.step")

    def terminated_path(self, pid: int) -> Path:
        """Not empty if the process was told to end, as a launcher tells the other ranks when one has failed."""
        return Path(self.steps, f"{pid}.terminated")

    def current_steps(self) -> Iterator[tuple[int, TuningStep | None]]:
        for path in Path(self.steps).glob("*.step"):
            step = None
            with contextlib.suppress(OSError, ValueError, TypeError):
                step = TuningStep(*json.loads(path.read_bytes().partition(b"\n")[0]))
            yield int(path.stem), step


def _read(path: Path) -> dict[str, Any] | None:
    try:
        fields = json.loads(path.read_bytes())
    except (OSError, ValueError):  # Damage only costs tuning again.
        return None
    return fields if isinstance(fields, dict) else None
