"""What a device is asked to do with one problem, and how that ended."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from foretune.autotune.failures import Failure
from foretune.kernels.configs.entry import Entry, entry_fields, parse_entry
from foretune.kernels.configs.fields import parse_problem, problem_fields
from foretune.kernels.configs.rejection import Rejection, parse_rejection
from foretune.kernels.problem import Problem
from foretune.kernels.spec import Knobs

Status = Literal["new", "changed", "kept", "resumed", "compared", "measured", "left", "failed"]
"""`kept` means that the entry on file held its own, `resumed` that an interrupted run had finished the problem, and
`left` that the budget had run out."""

_DETAILS = ("cause", "trials", "seconds", "doubt", "crowding", "remark", "warning", "ratios")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The options of `tune` that hold under either driver. `run` names the studies, and `out` is the folder to save in.

    The same command must have the same repr, so that leaves out the `deadline`, which is by `budget.now`.
    """

    out: str
    run: str = ""
    missing: bool = False
    trials: int | None = None
    seed: int = 0
    deadline: float = field(default=math.inf, repr=False)

    @property
    def has_budget(self) -> bool:
        return self.deadline < math.inf


class Audit(NamedTuple):
    """Timing the entry on file beside the default and torch, after a wait."""

    after_s: float
    checks_results: bool = False


@dataclass(frozen=True)
class TuningTask:
    """A problem to tune. `starts` are configs to try early, and `rejections` are those of its kernel.

    Tasks with the same `run` and problem share a study, so a later one adds to it. A search that `is_coarse`, or that
    is ended by `limit_s`, gives a coarse entry. One that `renews` is short if the entry on file needs only checking.
    There is no search for an `audit`, or with `rivals`, which are timed beside the entry on file.

    `deaths` are the steps that have ended a process before. They fail again without being run.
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
    deaths: Mapping[str, Failure] = field(default_factory=dict)


@dataclass(frozen=True)
class TuningOutcome:
    """How a task ended: with an `entry` that holds today's times, or with the `cause` of its failure.

    `ratios` are configs' times over the winner's, by their `knobs_key`. `losses` are an audited entry's time over that
    of each rival that beat it. `rejections` belong in the file. A `remark` is about the kernel, and a `warning` about
    the device.
    """

    problem: Problem
    status: Status
    entry: Entry | None = None
    cause: str = ""
    trials: int = 0
    seconds: float = 0.0
    failures: tuple[tuple[Knobs, Failure], ...] = ()
    doubt: float = 0.0
    crowding: float = 0.0
    remark: str = ""
    warning: str = ""
    ratios: dict[str, float] = field(default_factory=dict)
    rejections: tuple[Rejection, ...] = ()
    losses: dict[str, float] = field(default_factory=dict)
    launched: tuple[Problem, ...] = ()
    """Those of the kernels that the winner launches."""


def outcome_fields(outcome: TuningOutcome) -> dict[str, Any]:
    """What `--json` says of a problem."""
    found = entry_fields(outcome.entry) if outcome.entry else problem_fields(outcome.problem) | {"cause": outcome.cause}
    failures = [{"config": config, **failure._asdict()} for config, failure in outcome.failures]
    return found | {name: getattr(outcome, name) for name in ("status", "trials", "seconds")} | {"failures": failures}


def stored_fields(outcome: TuningOutcome) -> dict[str, Any]:
    """The inverse of `parse_outcome`."""
    rejections = [json.loads(rejection.text) for rejection in outcome.rejections]
    return outcome_fields(outcome) | {name: getattr(outcome, name) for name in _DETAILS} | {"rejections": rejections}


def parse_outcome(fields: dict[str, Any]) -> TuningOutcome:
    return TuningOutcome(
        parse_problem(fields),
        fields["status"],
        replace(parse_entry(fields), extra={}) if "config" in fields else None,
        failures=tuple((each["config"], Failure(each["kind"], each["cause"])) for each in fields["failures"]),
        rejections=tuple(map(parse_rejection, fields["rejections"])),
        **{name: fields[name] for name in _DETAILS},
    )
