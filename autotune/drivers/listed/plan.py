"""Which problems a command asks for."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from foretune.autotune.selection import Selection
from foretune.autotune.session.output_file import OutputFile
from foretune.autotune.session.task import Settings
from foretune.autotune.session.workload import group_workload
from foretune.kernels.catalog import find_spec, get_spec
from foretune.kernels.config import DeviceModel
from foretune.kernels.configs.size_range import SizeRange
from foretune.kernels.configs.validity import typo_in, why_undefined
from foretune.kernels.configs.workload import Gradients, calls_in, read_workload_file
from foretune.kernels.errors import UsageError, quote, warn
from foretune.kernels.problem import Kind, Problem

_MOST_TYPOS_TOLD = 5


@dataclass(frozen=True, kw_only=True)
class TuningRequest(Settings):
    """What one `tune` command asks for. With no `problems`, it is for whichever are on file already.

    `calls` and `gradients` are those of a workload. With `rules_only` nothing is searched, and the problems' kernels
    get their rules.
    """

    selection: Selection = field(default_factory=Selection)
    problems: Sequence[Problem] | None = None
    ranges: Sequence[tuple[Kind, SizeRange]] = ()
    calls: Mapping[Problem, int] = field(default_factory=dict, repr=False)
    gradients: Gradients = field(default_factory=Counter, repr=False)
    rules_only: bool = False

    def problems_for(self, file: OutputFile) -> list[Problem]:
        if self.problems is None:
            return tunable(sorted(file.entries.keys() | file.faulty), file.path, self.selection)
        unfit = {op for op in {problem.op for problem in self.problems} if self._is_left_out(op, file.model)}
        asked = [problem for problem in self.problems if problem.op not in unfit]
        if self.selection.ops and not (self.selection.shapes or self.calls):
            asked += [larger for each in asked for larger in get_spec(each.op).filling_problems(each, file.model)]
        # The sizes that an earlier run added to a range are part of it.
        asked += (p for kind, sizes in self.ranges for p in file.entries if p.kind == kind and sizes.holds(p.shape))
        return list(dict.fromkeys(asked))

    def _is_left_out(self, op: str, model: DeviceModel) -> bool:
        """`--op all` means those that can be tuned for the device."""
        try:
            if "all" in self.selection.ops and op not in self.selection.ops:
                get_spec(op).check_device(model)
        except UsageError as error:
            warn(f"{op} is left out: {error}")
            return True
        return False


def plan(settings: Settings, selection: Selection, workloads: Sequence[Path]) -> TuningRequest:
    calls, gradients = Counter[Problem](), Gradients()
    for path in workloads:
        recorded = calls_in(workload := read_workload_file(path))
        gradients += workload.gradients
        calls.update({problem: recorded[problem] for problem in tunable(recorded, path, selection)})
    problems = list(group_workload(calls)) if workloads else selection.problems() if selection.ops else None
    if problems is None and not settings.missing:
        raise UsageError(
            "say what to tune: --op relu, --op all, --workload FILE, -- COMMAND, or --missing for stale entries"
        )
    if problems == []:
        raise UsageError("there is nothing to tune: no problem that can be tuned matches the options")
    ranges = () if workloads else selection.stored_ranges()
    return TuningRequest(
        **vars(settings), selection=selection, problems=problems, ranges=ranges, calls=calls, gradients=gradients
    )


def tunable(problems: Iterable[Problem], source: object, selection: Selection) -> list[Problem]:
    """Those of a file's problems that are selected and can be tuned here. The rest get one warning."""
    kept: list[Problem] = []
    typos: list[tuple[Problem, str]] = []
    others: list[tuple[Problem, str]] = []
    for problem in problems:
        if typo := typo_in(problem):
            # Only the op can filter it, since the typo may be in what the other options look at.
            if not selection.ops or {"all", typo.op}.intersection(selection.ops):
                typos.append((problem, typo.cause))
        elif selection.admits(problem):
            if cause := _why_untunable(problem):
                others.append((problem, cause))
            else:
                kept.append(problem)
    if skipped := typos + others:
        # Each typo has its own mend, so none may hide behind another.
        told = list({cause: problem for problem, cause in typos or others[:1]}.items())[:_MOST_TYPOS_TOLD]
        causes = "; ".join(f"{quote(str(problem))} is skipped: {cause}" for cause, problem in told)
        warn(f"{source}: {causes}" + (f" (and {len(skipped) - len(told)} more)" if skipped[len(told) :] else ""))
    return kept


def _why_untunable(problem: Problem) -> str | None:
    if problem.unkeyed:
        return "only a program that launches it can tune it: foretune tune --missing -- COMMAND"
    spec = find_spec(problem.op)
    if spec is None:
        return why_undefined(problem.op)
    try:
        spellings = spec.problems([problem.typed], [problem.shape])
    except UsageError as error:
        return str(error)
    if problem in spellings:
        return None
    return f"no call has this problem; did you mean {quote(str(spellings[0]))}?"
