"""Which problems a command asks for, and in what order."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from foretune.autotune.selection import Selection
from foretune.kernels.backends import backend_named
from foretune.kernels.catalog import find_spec, get_spec
from foretune.kernels.config import DeviceModel, Shape
from foretune.kernels.configs.shape_index import ShapeIndex
from foretune.kernels.configs.validity import typo_in, why_undefined
from foretune.kernels.errors import UsageError, quote, warn
from foretune.kernels.ops import find_op
from foretune.kernels.problem import Kind, Problem

NEAR = 1.5
"""Shapes within this ratio of each other share a winner, so a workload tunes only the costliest of them."""
_MOST_TYPOS_TOLD = 5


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
    target = find_spec(problem.op)
    if target is None:
        return why_undefined(problem.op)
    try:
        spellings = target.problems([problem.typed], [problem.shape])
    except UsageError as error:
        return str(error)
    if problem in spellings:
        return None
    return f"no call has this problem; did you mean {quote(str(spellings[0]))}?"


def with_filling_shapes(problems: Sequence[Problem], model: DeviceModel) -> list[Problem]:
    """Problems at their ops' default shapes, and then at the larger ones that it takes to keep this device busy."""
    backend = backend_named(model.backend)
    larger = (
        problem.at(op.stored_shape(shape))
        for problem in problems
        if (op := find_op(problem.op))
        for shape in backend.filling_shapes(op)
    )
    return list(dict.fromkeys([*problems, *larger]))


def near_shape(shape: Shape, shapes: ShapeIndex) -> Shape | None:
    """The nearest of `shapes`, if it is near enough to share its winner with `shape`."""
    return next((other for gap, other in shapes.closest(shape, 1, NEAR) if gap <= NEAR), None)


def group_workload(calls: Mapping[Problem, int]) -> dict[Problem, list[Problem]]:
    """Groups of near sizes, each by the problem that is tuned for it. The group that costs the most time is first."""
    costs = {problem: count * get_spec(problem.op).cost(problem) for problem, count in calls.items()}
    heads: dict[Kind, ShapeIndex] = defaultdict(ShapeIndex)
    groups: dict[Problem, list[Problem]] = defaultdict(list)
    for problem in sorted(costs, key=lambda problem: (-costs[problem], problem)):
        shape = near_shape(problem.shape, heads[problem.kind])
        if shape is None:
            heads[problem.kind].add(shape := problem.shape)
        groups[problem.at(shape)].append(problem)
    return dict(sorted(groups.items(), key=lambda group: (-sum(map(costs.__getitem__, group[1])), group[0])))
