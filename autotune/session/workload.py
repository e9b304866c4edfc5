"""A workload's near sizes share one entry. This groups them, and says what all of the calls should gain."""

import contextlib
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from foretune.autotune.review.figures import format_ratio, format_time, problem_columns, ratio
from foretune.autotune.tables import counted, print_line, print_table
from foretune.kernels.catalog import get_spec
from foretune.kernels.config import DeviceModel, Shape
from foretune.kernels.configs.config_file import read_config_file
from foretune.kernels.configs.fields import parse_problem, problem_fields
from foretune.kernels.configs.lookup import choose
from foretune.kernels.configs.shape_index import ShapeIndex, index_by_op_and_dtype
from foretune.kernels.configs.workload import Gradients
from foretune.kernels.dtypes import parse_dtype
from foretune.kernels.errors import UsageError
from foretune.kernels.factory.autograd import NODE_US, earns_node
from foretune.kernels.ops.registry import find_op
from foretune.kernels.problem import Kind, Problem

_NEAR = 1.5
_HEADERS = ("op", "dtype", "shape", "sizes", "calls", "ours", "total us", "share", "GFLOP/s", "vs default", "vs torch")
_TIMES = ("time_us", "default_us", "torch_us")


class Recorded(NamedTuple):
    calls: Mapping[Problem, int]
    gradients: Gradients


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


def workload_fields(recorded: Recorded, model: DeviceModel, path: Path) -> dict[str, Any]:
    """By the entries in the file at `path`. A size near an entry's is taken to cost in proportion.

    `default_us` is for mode `default`, which is what a program gets with no file.
    """
    calls, entries = recorded.calls, read_config_file(path).entries if path.exists() else {}
    with _searching_first(path.parent):
        (ours, nodes), untuned = _on_our_kernels(recorded, model, "tuned"), _on_our_kernels(recorded, model, "default")
    tuned, groups = index_by_op_and_dtype(entries), list[dict[str, Any]]()
    for head, members in group_workload(calls).items():
        spec, sums = get_spec(head.op), defaultdict[str, float](float)
        for each in members:
            shapes = (near_shape(problem.shape, tuned[head.kind]) for problem in (each, head))
            entry = next((entries[head.at(shape)] for shape in shapes if shape is not None), None)
            if not (entry and entry.torch_us and entry.time_us):
                continue
            scale, default_us = spec.cost(each) / spec.cost(entry.problem), entry.default_us or entry.time_us
            sums["torch_us"] += (torch_us := calls[each] * scale * entry.torch_us)
            # A file that sends calls to torch is believed even where lookup can't be asked.
            count = ours[each] = 0 if entry.problem == each and entry.use == "torch" else ours[each]
            sums["time_us"] += torch_us + count * scale * (entry.time_us - entry.torch_us) + nodes[each] * NODE_US
            sums["default_us"] += torch_us + untuned[0][each] * scale * (default_us - entry.torch_us)
            sums["default_us"] += untuned[1][each] * NODE_US
            if flops := spec.flops(entry.problem):
                sums.setdefault("gflop_per_s", flops / (entry.time_us if count else entry.torch_us) / 1e3)
        counts = {"calls": sum(calls[each] for each in members), "our_calls": sum(ours[each] for each in members)}
        groups.append(problem_fields(head) | {"shapes": [each.shape for each in members]} | counts | sums)
    return {"groups": groups, **{name: sum(group.get(name, 0) for group in groups) for name in _TIMES}}


def _on_our_kernels(recorded: Recorded, model: DeviceModel, mode: str) -> tuple[Counter[Problem], Counter[Problem]]:
    """How many of each problem's calls lookup will give our kernel, and how many of those our autograd node."""
    ours, nodes, choices = Counter(recorded.calls), Counter[Problem](), {}
    with contextlib.suppress(UsageError):  # The device is a cluster's, and its compiler isn't installed here.
        for problem in recorded.calls:
            if op := find_op(problem.op):
                choices[problem] = op, choose(op, parse_dtype(problem.dtype), problem.shape, model, mode)
                ours[problem] *= not choices[problem][1].uses_torch
    for (problem, backward), count in recorded.gradients.items():
        problems = () if backward == "torch" else backward
        if problem in choices and backward != "torch":
            op, choice = choices[problem]
            with contextlib.suppress(UsageError):  # The line names a backward op that isn't defined.
                if not choice.uses_torch and earns_node(op, problem, choice, problems, model):
                    nodes[problem] += count
                    continue
        # Torch's node runs torch's backward kernels.
        for each in (problem, *problems):
            ours[each] -= count
    return +ours, nodes


@contextlib.contextmanager
def _searching_first(folder: Path) -> Iterator[None]:
    name = "FORETUNE_CONFIG_DIR"
    before = os.environ.get(name)
    os.environ[name] = os.pathsep.join([str(folder), before or ""])
    try:
        yield
    finally:
        del os.environ[name]
        os.environ.update({} if before is None else {name: before})


def print_workload(fields: Mapping[str, Any]) -> None:
    groups, total_us = fields["groups"], fields["time_us"]
    problems = sum(len(group["shapes"]) for group in groups)
    title = f"{counted(problems, 'recorded problem')} in {counted(len(groups), 'group')}"
    rows = [_cells(group, total_us) for group in sorted(groups, key=lambda group: -group.get("time_us", 0))]
    print_line("")
    print_table(_HEADERS, rows, title=f"{title}; sizes within {_NEAR}x share the entry of the costliest")
    if total_us:
        untimed = sum("time_us" not in group for group in groups)
        ours, calls = (sum(group[name] for group in groups) for name in ("our_calls", "calls"))
        print_line(f"{ours:,} of {counted(calls, 'call')} will run our kernels, and only those count as a gain")
        default_us, torch_us = fields["default_us"], fields["torch_us"]
        print_line(
            f"expected gain on the recorded calls: {torch_us / total_us:.2f}x over torch, "
            f"{default_us / total_us:.2f}x over our default config "
            f"({total_us / 1e3:,.1f} ms against {torch_us / 1e3:,.1f} and {default_us / 1e3:,.1f})"
            + f", leaving out {counted(untimed, 'group')} with no time for torch" * bool(untimed)
            + "; the rest of the program takes as long as before"
        )


def _cells(group: Mapping[str, Any], total_us: float) -> list[str]:
    problem, time_us = parse_problem(group), group.get("time_us")
    return [
        *problem_columns(problem),
        str(len(group["shapes"])),
        f"{group['calls']:,}",
        f"{group['our_calls']:,}",
        format_time(time_us),
        f"{time_us / total_us:.1%}" if time_us else "-",
        f"{group['gflop_per_s']:.1f}" if "gflop_per_s" in group else "-",
        *(format_ratio(ratio(group.get(name), time_us)) for name in ("default_us", "torch_us")),
    ]
