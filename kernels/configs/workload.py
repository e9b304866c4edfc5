"""The file of problems that a program met, and how often."""

import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from foretune.kernels.config import Problem
from foretune.kernels.configs.atomic import update_file
from foretune.kernels.configs.document import read_document, render_document
from foretune.kernels.configs.entry import Fault, fault_in, is_count, parse_problem, sorted_lines, take
from foretune.kernels.errors import ForetuneWarning, UsageError
from foretune.kernels.ops import find_op

_MAX_CALLS = 2**63 - 1


@dataclass(frozen=True)
class WorkloadFile:
    """What a workload file holds. Each value of `problems` is a JSON object, unknown fields and all."""

    problems: dict[Problem, dict[str, Any]] = field(default_factory=dict)
    faults: list[Fault] = field(default_factory=list)
    extra: dict[str, Any] = field(default_factory=dict)

    def add(self, fields: Any) -> None:
        problem = parse_problem(fields)
        calls = take(fields, "calls", "a whole number of 0 or more", is_count, 1)
        known = self.problems.get(problem, {"calls": 0})
        leading = {**problem._asdict(), "calls": min(known["calls"] + calls, _MAX_CALLS)}
        self.problems[problem] = leading | dict(sorted((fields | known).items())) | leading


def read_workload_file(path: Path) -> WorkloadFile:
    """Read a file, or raise a `FileError`. A problem that is listed twice has the sum of its calls."""
    document = read_document(path, "workload file", "problems")
    workload = WorkloadFile(extra={name: item.value for name, item in document.header.items()})
    for item in document.items:
        try:
            if item.flaw:
                raise UsageError(item.flaw)
            workload.add(item.value)
        except UsageError as error:
            workload.faults.append(fault_in(path, item, error))
    return workload


def read_workload(path: str | os.PathLike[str]) -> dict[Problem, int]:
    """The number of calls of each problem, or a `FileError`. Bad entries are skipped, with one warning."""
    workload = read_workload_file(Path(path))
    if faults := workload.faults:
        skipped = "this entry is" if len(faults) == 1 else f"this entry and {len(faults) - 1} more are"
        warnings.warn(f"{faults[0]}; {skipped} skipped", ForetuneWarning, stacklevel=2)
    return {problem: fields["calls"] for problem, fields in workload.problems.items()}


def as_called_now(calls: Mapping[Problem, int]) -> dict[Problem, int]:
    """Version 0.1.0 recorded a gated op's backward pass as two problems. One runs in their place, and gets the calls.

    They were flat, so its shape comes from the forward call's. They stay, since a program may name them.
    """
    now = dict(calls)
    for forward, count in calls.items():
        op = find_op(forward.op)
        backward = op.rule.ops if op and op.rule else ()
        for fused in backward:
            if (part := fused.stand_in(forward.shape)) is None:
                continue
            parts = [Problem(each.name, forward.dtype, part[1]) for each in backward if each is not fused]
            if recorded := [each for each in parts if each in calls]:
                problem = forward._replace(op=fused.name)
                now[problem] = calls.get(problem, 0) + min(count, calls[recorded[0]])
                now |= dict.fromkeys(recorded, 0)
    return now


def add_to_workload(
    path: str | os.PathLike[str], counts: Mapping[Problem, int], saved: Callable[[], object] = lambda: None
) -> None:
    """Add `counts` to those in the file, which is made if need be. Several processes may do so at once.

    `saved` is called once they are in the file, as in `update_file`.
    """
    file = Path(path)

    def new_content() -> bytes | None:
        # A file of no bytes, as `mktemp` makes it, has nothing to lose.
        started = file.exists() and file.stat().st_size > 0
        workload = read_workload_file(file) if started else WorkloadFile()
        if started and not counts:
            return None
        for problem, calls in counts.items():
            workload.add({**problem._asdict(), "calls": calls})
        return render_document(file, workload.extra, {"problems": sorted_lines(workload.problems, workload.faults)})

    update_file(file, new_content, saved)
