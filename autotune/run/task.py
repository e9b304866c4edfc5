"""What a device is asked to do with one problem, and how that ended."""

import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from foretune.autotune.failures import Failure
from foretune.kernels.configs.entry import Entry
from foretune.kernels.configs.rejection import Rejection
from foretune.kernels.problem import Problem
from foretune.kernels.spec import Knobs

Status = Literal["new", "changed", "kept", "resumed", "compared", "measured", "left", "failed"]


class Audit(NamedTuple):
    """Timing the entry on file beside the default and torch, after a wait. A run has just checked their results."""

    after_s: float
    checks_results: bool = False


@dataclass(frozen=True)
class TuningTask:
    """A problem to tune. `starts` are configs to try early.

    Tasks with the same `run` and problem share a study, so a later one with more `trials` adds to it. A search
    that `is_coarse`, or that is ended by `limit_s`, gives a coarse entry. With `rivals` there is no search: they are
    timed beside the entry on file. Nor is there for an `audit`.

    If it `renews`, an entry on file that needs only checking gets a short search. `rejections` are its kernel's.
    """

    problem: Problem
    run: str
    trials: int | None = None
    seed: int = 0
    on_file: Entry | None = None
    starts: tuple[Knobs, ...] = ()
    is_coarse: bool = False
    limit_s: float = math.inf
    rivals: tuple[Knobs, ...] = ()
    audit: Audit | None = None
    renews: bool = False
    rejections: tuple[Rejection, ...] = ()


@dataclass(frozen=True)
class TuningOutcome:
    """How a problem ended: with an `entry` that holds today's times, or with the `cause` of its failure.

    `kept` means that the entry on file held its own. `resumed` means that an interrupted run had finished it.
    `left` means that the budget had run out. `ratios` are configs' times over the winner's, by their `knobs_key`.
    `losses` are an audited entry's time over that of each rival that beat it. `rejections` belong in the file.
    """

    problem: Problem
    status: Status
    entry: Entry | None = None
    cause: str = ""
    trials: int = 0
    failures: tuple[tuple[Knobs, Failure], ...] = ()
    doubt: float = 0.0
    crowding: float = 0.0
    bytes_moved: int | None = None
    remark: str = ""
    ratios: dict[str, float] = field(default_factory=dict)
    rejections: tuple[Rejection, ...] = ()
    losses: dict[str, float] = field(default_factory=dict)
