"""What tuning a workload came to: how its problems were grouped, and what all of its calls should gain."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from foretune.autotune.review.figures import format_time, problem_columns, time_in_force
from foretune.autotune.run.plan import NEAR, group_workload, near_shape
from foretune.autotune.tables import print_line, print_table
from foretune.kernels.catalog import get_spec
from foretune.kernels.configs.config_file import read_config_file
from foretune.kernels.configs.fields import parse_problem, problem_fields
from foretune.kernels.configs.shape_index import index_by_op_and_dtype
from foretune.kernels.errors import FileError
from foretune.kernels.ops import find_op
from foretune.kernels.problem import Problem

_HEADERS = ("op", "dtype", "shape", "sizes", "calls", "total us", "share", "GFLOP/s", "vs torch")


def workload_fields(calls: Mapping[Problem, int], path: Path) -> dict[str, Any]:
    """By the entries in the file at `path`. A size near an entry's is taken to cost in proportion."""
    try:
        entries = read_config_file(path).entries
    except FileError:  # Nothing could be saved, and the run has said why.
        entries = {}
    tuned, groups = index_by_op_and_dtype(entries), []
    for head, members in group_workload(calls).items():
        group = {
            **problem_fields(head),
            "shapes": [each.shape for each in members],
            "calls": sum(map(calls.__getitem__, members)),
        }
        groups.append(group)
        shape = near_shape(head.shape, tuned[head.kind])
        entry = None if shape is None else entries[head.at(shape)]
        if not (entry and entry.torch_us and (time_us := time_in_force(entry))):
            continue
        cost = get_spec(head.op).cost
        scale = sum(calls[each] * cost(each) for each in members) / cost(entry.problem)
        group |= {"time_us": time_us * scale, "torch_us": entry.torch_us * scale}
        if (op := find_op(head.op)) and op.weight is not None:
            group["gflop_per_s"] = op.flops(entry.problem.shape) / time_us / 1e3
    totals = {name: sum(group.get(name, 0) for group in groups) for name in ("time_us", "torch_us")}
    return {"groups": groups, **totals}


def print_workload(fields: Mapping[str, Any]) -> None:
    groups, total_us = fields["groups"], fields["time_us"]
    problems = sum(len(group["shapes"]) for group in groups)
    title = f"{_count(problems, 'recorded problem')} in {_count(len(groups), 'group')}"
    rows = [_cells(group, total_us) for group in sorted(groups, key=lambda group: -group.get("time_us", 0))]
    print_line("")
    print_table(_HEADERS, rows, title=f"{title}; sizes within {NEAR}x share the entry of the costliest")
    if total_us:
        untimed = sum("time_us" not in group for group in groups)
        print_line(
            f"expected gain on the recorded calls: {fields['torch_us'] / total_us:.2f}x "
            f"({total_us / 1e3:,.1f} ms, and {fields['torch_us'] / 1e3:,.1f} ms in eager torch)"
            + f", leaving out {_count(untimed, 'group')} with no time for torch" * bool(untimed)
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


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
