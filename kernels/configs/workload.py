"""The file of problems that a program met, and how often."""

import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from foretune.kernels.configs.atomic import update_file
from foretune.kernels.configs.document import read_document, render_document
from foretune.kernels.configs.entry import Fault, fault_in, sorted_lines
from foretune.kernels.configs.fields import is_count, parse_problem, problem_fields, take
from foretune.kernels.configs.migrate import as_called_now, migrated
from foretune.kernels.errors import ForetuneWarning, UsageError
from foretune.kernels.problem import Problem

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
        leading = {**problem_fields(problem), "calls": min(known["calls"] + calls, _MAX_CALLS)}
        self.problems[problem] = leading | dict(sorted((fields | known).items())) | leading


def read_workload_file(path: Path) -> WorkloadFile:
    """Read a file, or raise a `FileError`. A problem that is listed twice has the sum of its calls."""
    document = migrated(read_document(path, "workload file", "problems"))
    workload = WorkloadFile(extra={name: item.value for name, item in document.header.items()})
    for item in document.lists["problems"]:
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
    return as_called_now({problem: fields["calls"] for problem, fields in workload.problems.items()})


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
            workload.add({**problem_fields(problem), "calls": calls})
        return render_document(file, workload.extra, {"problems": sorted_lines(workload.problems, workload.faults)})

    update_file(file, new_content, saved)
