"""A workload's near sizes share one entry. This groups them, and says what all of the calls should gain."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from foretune.autotune.review.figures import format_time, problem_columns, time_in_force
from foretune.autotune.tables import print_line, print_table
from foretune.kernels.catalog import get_spec
from foretune.kernels.config import Shape
from foretune.kernels.configs.config_file import read_config_file
from foretune.kernels.configs.fields import parse_problem, problem_fields
from foretune.kernels.configs.shape_index import ShapeIndex, index_by_op_and_dtype
from foretune.kernels.problem import Kind, Problem

_NEAR = 1.5
_HEADERS = ("op", "dtype", "shape", "sizes", "calls", "total us", "share", "GFLOP/s", "vs torch")


def near_shape(shape: Shape, shapes: ShapeIndex) -> Shape | None:
    """The nearest of `shapes`, if it is near enough to share its winner with `shape`."""
    return next((other for gap, other in shapes.closest(shape, 1, _NEAR) if gap <= _NEAR), None)


def group_workload(calls: Mapping[Problem, int]) -> dict[Problem, list[Problem]]:
    """Groups of near sizes, each by its costliest problem, which is tuned for all. The costliest group is first."""
    costs = {problem: count * get_spec(problem.op).cost(problem) for problem, count in calls.items()}
    heads: dict[Kind, ShapeIndex] = defaultdict(ShapeIndex)
    groups: dict[Problem, list[Problem]] = defaultdict(list)
    for problem in sorted(costs, key=lambda problem: (-costs[problem], problem)):
        shape = near_shape(problem.shape, heads[problem.kind])
        if shape is None:
            heads[problem.kind].add(shape := problem.shape)
        groups[problem.at(shape)].append(problem)
    return dict(sorted(groups.items(), key=lambda group: (-sum(map(costs.__getitem__, group[1])), group[0])))


def workload_fields(calls: Mapping[Problem, int], path: Path) -> dict[str, Any]:
    """By the entries in the file at `path`. A size near an entry's is taken to cost in proportion."""
    entries = read_config_file(path).entries if path.exists() else {}
    tuned, groups = index_by_op_and_dtype(entries), list[dict[str, Any]]()
    for head, members in group_workload(calls).items():
        count = sum(calls[each] for each in members)
        group: dict[str, Any] = problem_fields(head) | {"shapes": [each.shape for each in members], "calls": count}
        groups.append(group)
        spec, shape = get_spec(head.op), near_shape(head.shape, tuned[head.kind])
        entry = None if shape is None else entries[head.at(shape)]
        if entry and entry.torch_us and (time_us := time_in_force(entry)):
            scale = sum(calls[each] * spec.cost(each) for each in members) / spec.cost(entry.problem)
            group |= {"time_us": time_us * scale, "torch_us": entry.torch_us * scale}
            if flops := spec.flops(entry.problem):
                group["gflop_per_s"] = flops / time_us / 1e3
    totals = {name: sum(group.get(name, 0) for group in groups) for name in ("time_us", "torch_us")}
    return {"groups": groups, **totals}


def print_workload(fields: Mapping[str, Any]) -> None:
    groups, total_us = fields["groups"], fields["time_us"]
    problems = sum(len(group["shapes"]) for group in groups)
    title = f"{counted(problems, 'recorded problem')} in {counted(len(groups), 'group')}"
    rows = [_cells(group, total_us) for group in sorted(groups, key=lambda group: -group.get("time_us", 0))]
    print_line("")
    print_table(_HEADERS, rows, title=f"{title}; sizes within {_NEAR}x share the entry of the costliest")
    if total_us:
        untimed = sum("time_us" not in group for group in groups)
        print_line(
            f"expected gain on the recorded calls: {fields['torch_us'] / total_us:.2f}x "
            f"({total_us / 1e3:,.1f} ms, and {fields['torch_us'] / 1e3:,.1f} ms in eager torch)"
            + f", leaving out {counted(untimed, 'group')} with no time for torch" * bool(untimed)
            + "; the rest of the program takes as long as before"
        )


def _cells(group: Mapping[str, Any], total_us: float) -> list[str]:
    problem, time_us = parse_problem(group), group.get("time_us")
    return [
        *problem_columns(problem),
        str(len(group["shapes"])),
        f"{group['calls']:,}",
        format_time(time_us),
        f"{time_us / total_us:.1%}" if time_us else "-",
        f"{group['gflop_per_s']:.1f}" if "gflop_per_s" in group else "-",
        f"{group['torch_us'] / time_us:.2f}x" if time_us else "-",
    ]


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
