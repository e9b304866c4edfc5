"""The file of problems that a program met, and how often."""

import contextlib
import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from foretune.kernels.config import DeviceModel
from foretune.kernels.configs.atomic import update_file
from foretune.kernels.configs.config_file import device_of
from foretune.kernels.configs.document import read_document, render_document
from foretune.kernels.configs.entry import Fault, fault_in, sorted_lines
from foretune.kernels.configs.fields import is_count, parse_problem, problem_fields, take
from foretune.kernels.configs.migrate import as_called_now, migrated
from foretune.kernels.errors import ForetuneWarning, UsageError
from foretune.kernels.problem import Problem

_MAX_CALLS = 2**63 - 1

BackwardPass = tuple[Problem, ...] | Literal["torch"]
"""The problems that our autograd node would solve for a call, or "torch" if no entry could give it that node."""
Gradients = Counter[tuple[Problem, BackwardPass]]
"""How many of a problem's calls needed a gradient, by their backward pass."""


@dataclass(frozen=True)
class WorkloadFile:
    """What a workload file holds. Each value of `problems` is a JSON object, unknown fields and all."""

    problems: dict[Problem, dict[str, Any]] = field(default_factory=dict)
    faults: list[Fault] = field(default_factory=list)
    extra: dict[str, Any] = field(default_factory=dict)
    gradients: Gradients = field(default_factory=Counter)

    @property
    def devices(self) -> list[DeviceModel]:
        """Those that it was recorded on. Older files don't say."""
        with contextlib.suppress(UsageError, TypeError, AttributeError):
            return [*map(device_of, self.extra.get("recorded_on", ()))]
        return []

    def add(self, fields: Any) -> None:
        problem, gradients = parse_problem(fields), Gradients()
        calls = _count(fields)
        for part in take(fields, "with_gradients", "a list of objects", _is_list_of_objects, ()):
            backward = take(part, "backward", 'a list of problems, or "torch"', _is_backward_pass)
            gradients[problem, "torch" if backward == "torch" else tuple(map(parse_problem, backward))] += _count(part)
        self.gradients.update(gradients)
        known = self.problems.get(problem, {"calls": 0})
        leading = {**problem_fields(problem), "calls": min(known["calls"] + calls, _MAX_CALLS)}
        self.problems[problem] = leading | dict(sorted((fields | known).items())) | leading


def _count(fields: Any) -> int:
    return int(take(fields, "calls", "a whole number of 0 or more", is_count, 1))


def _is_list_of_objects(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(each, dict) for each in value)


def _is_backward_pass(value: object) -> bool:
    return value == "torch" or _is_list_of_objects(value)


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
    return calls_in(read_workload_file(Path(path)))


def calls_in(workload: WorkloadFile) -> dict[Problem, int]:
    """As `read_workload`, for a file that has been read."""
    if faults := workload.faults:
        skipped = "this entry is" if len(faults) == 1 else f"this entry and {len(faults) - 1} more are"
        warnings.warn(f"{faults[0]}; {skipped} skipped", ForetuneWarning, stacklevel=2)
    return as_called_now({problem: fields["calls"] for problem, fields in workload.problems.items()})


def add_to_workload(
    path: str | os.PathLike[str],
    counts: Mapping[Problem, int],
    saved: Callable[[], object] = lambda: None,
    gradients: Gradients | None = None,
    devices: Iterable[DeviceModel] = (),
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
        workload.gradients.update(gradients)
        lines, header = dict(workload.problems), workload.extra
        parts: dict[Problem, list[dict[str, Any]]] = {}
        for (problem, backward), calls in sorted(workload.gradients.items(), key=str):
            listed = backward if isinstance(backward, str) else [*map(problem_fields, backward)]
            parts.setdefault(problem, []).append({"calls": min(calls, _MAX_CALLS), "backward": listed})
        lines |= {problem: lines[problem] | {"with_gradients": parts[problem]} for problem in parts.keys() & lines}
        if models := {*workload.devices, *devices}:
            header = header | {"recorded_on": [*map(asdict, sorted(models, key=str))]}
        return render_document(file, header, {"problems": sorted_lines(lines, workload.faults)})

    update_file(file, new_content, saved)
