"""Where, along one axis, the config of a kernel that needs evidence changes."""

import itertools
from collections.abc import Callable, Iterable
from typing import TypeVar

from foretune.kernels.config import DeviceModel
from foretune.kernels.configs.group import Group
from foretune.kernels.configs.in_force import in_force
from foretune.kernels.problem import Problem

Answer = TypeVar("Answer")
LARGEST = 2**63 - 1


def stretches(
    problem: Problem, axis: int, model: DeviceModel, ask: Callable[[Problem], Answer], sizes: Iterable[int] = ()
) -> list[tuple[int, int, Answer]]:
    """The first and last size of each stretch over which `ask` gives one answer, and that answer.

    It asks at `sizes`, on both sides of every size that the files name, and wherever two neighbours then differ.
    """
    files = in_force(model)
    group = files.groups.get(problem.kind, Group())
    entries = [entry for entry, _ in (*group.by_shape.values(), *group.for_other_code)]
    named = [*group.bad, *(each.problem.shape for each in (*entries, *files.rejections.get(problem.op, ())))]
    named += (end for entry in entries for end in entry.checked or ())
    named += (end for row in (group.rule.rule.table if group.rule else ()) for end in row.sizes)
    near = (shape[axis] + step for shape in named if len(shape) == len(problem.shape) for step in (-1, 0, 1))
    pending, answers = {size for size in (1, LARGEST, *sizes, *near) if 1 <= size <= LARGEST}, dict[int, Answer]()
    while pending:
        answers |= {n: ask(problem.at((*problem.shape[:axis], n, *problem.shape[axis + 1 :]))) for n in pending}
        pairs = itertools.pairwise(sorted(answers))
        pending = {(a + b) // 2 for a, b in pairs if b > a + 1 and answers[a] != answers[b]}
    runs = (list(run) for _, run in itertools.groupby(sorted(answers), answers.__getitem__))
    return [(run[0], run[-1], answers[run[0]]) for run in runs]
