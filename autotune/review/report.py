"""One device's entries as a Markdown page: speed-ups, winning strategies and coverage."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import geometric_mean

from foretune.autotune.review.figures import format_time, format_winner, kept_configs, problem_columns, ratio
from foretune.autotune.tables import markdown_table, markdown_text
from foretune.kernels.config import DeviceModel, Shape
from foretune.kernels.configs.entry import Entry
from foretune.kernels.configs.predictor import slowdowns
from foretune.kernels.configs.rule import Rule
from foretune.kernels.configs.size_range import spell
from foretune.kernels.dtypes import DTYPES, dtype_name
from foretune.kernels.ops import all_ops
from foretune.kernels.problem import Kind, Problem


def speed_up(entry: Entry) -> float | None:
    """Torch's time over our own kernel's, whichever of them calls go to."""
    return ratio(entry.torch_us, entry.time_us)


def winning_strategy(entry: Entry) -> str:
    return "torch" if entry.use == "torch" else str(entry.config.get("strategy", "own knobs"))


@dataclass(frozen=True)
class DeviceReport:
    device: DeviceModel
    entries: dict[Problem, Entry]
    rules: dict[Kind, Rule] = field(default_factory=dict)

    def kept_times(self, rule: Rule) -> dict[Shape, list[float | None]]:
        """At each size, the microseconds of each kept config and then of torch. See `Times`."""
        entries = ((self.entries.get(rule.key.at(shape)), row) for shape, row in sorted(rule.times.items()))
        return {
            entry.problem.shape: [*(ratio and ratio * entry.time_us for ratio in row), entry.torch_us or None]
            for entry, row in entries
            if entry and entry.time_us and 1e-9 < entry.time_us < 1e18
        }

    def groups(self) -> dict[tuple[str, str], list[Entry]]:
        """The entries by op and dtype, in order."""
        groups = defaultdict(list)
        for problem, entry in sorted(self.entries.items()):
            groups[problem.op, problem.types].append(entry)
        return dict(groups)

    def winners(self) -> dict[tuple[str, str], Counter[str]]:
        return {key: Counter(map(winning_strategy, entries)) for key, entries in self.groups().items()}

    def coverage(self) -> dict[str, dict[str, tuple[int, int]]]:
        """By op and dtype: how many of the op's default shapes have entries, and of how many."""
        return {
            op.name: {
                dtype: (
                    sum(Problem(op.name, dtype, shape) in self.entries for shape in op.default_shapes),
                    len(op.default_shapes),
                )
                for dtype in map(dtype_name, DTYPES)
            }
            for op in all_ops()
        }


def render_report(report: DeviceReport, charts: Mapping[str, Sequence[str]]) -> str:
    """The page. `charts` has the file names of the pictures of each topic, if there are any."""

    def pictures(topic: str) -> list[str]:
        return [f"![Chart of {topic}]({name})" for name in charts.get(topic, ())]

    winners = [
        [*key, ", ".join(f"{strategy} ({count})" for strategy, count in counts.most_common())]
        for key, counts in report.winners().items()
    ]
    timings = [
        [*problem_columns(problem), format_winner(entry), *map(format_time, (entry.time_us, entry.torch_us))]
        + [_format_ratio(ratio(other, entry.time_us)) for other in (entry.torch_us, entry.default_us)]
        for problem, entry in sorted(report.entries.items())
    ]
    blocks = [
        f"# {markdown_text(report.device)}",
        _summary(report),
        "## Winning strategies",
        *pictures("winners"),
        markdown_table(("op", "dtype", "winners (entries)"), winners),
        "## Coverage",
        *_coverage(report),
        "## Speed-up over torch by size",
        "The ratios are those of our own best kernel, also where torch won and calls go to torch.",
        *pictures("speed-up"),
        markdown_table(("op", "dtype", "shape", "winner", "our us", "torch us", "over torch", "over default"), timings),
    ]
    if report.rules:
        blocks += ["## Kept configs by size", "Each time is a multiple of the fastest kept config's at that size."]
    for op in sorted({kind.op for kind in report.rules}):
        blocks += [f"### {markdown_text(op)}", *pictures(f"sizes of {markdown_text(op)}")]
        blocks += (_kept_table(rule) for key, rule in sorted(report.rules.items()) if key.op == op)
    return "\n\n".join(blocks) + "\n"


def _kept_table(rule: Rule) -> str:
    rows = [
        [spell(shape), *("fails" if slowdown == math.inf else _format_ratio(slowdown) for slowdown in slowdowns(row))]
        for shape, row in sorted(rule.times.items())
    ]
    return markdown_table((rule.key.types, *kept_configs(rule)), rows)


def _format_ratio(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}x"


def _summary(report: DeviceReport) -> str:
    entries = report.entries.values()
    to_torch = sum(entry.use == "torch" for entry in entries)
    lines = [f"- Entries: {len(entries)}, of which {to_torch} send calls to torch"]
    if ratios := [value for value in map(speed_up, entries) if value is not None]:
        lines.append(
            f"- Our kernels over torch, in the {len(ratios)} with both times: {_format_ratio(min(ratios))} to "
            f"{_format_ratio(max(ratios))}, geometric mean {_format_ratio(geometric_mean(ratios))}"
        )
    if compilers := sorted({entry.compiler for entry in entries} - {""}):
        lines.append(f"- Compiled by: {markdown_text(', '.join(compilers))}")
    return "\n".join(lines)


def _coverage(report: DeviceReport) -> list[str]:
    per_op = Counter(problem.op for problem in report.entries)
    coverage, dtypes = report.coverage(), list(map(dtype_name, DTYPES))
    rows = [
        [op, count, *("{} of {}".format(*coverage[op][dtype]) if op in coverage else "-" for dtype in dtypes)]
        for op, count in sorted(per_op.items())
    ]
    blocks = [
        "Under each dtype: how many of the op's default shapes have an entry.",
        markdown_table(("op", "entries", *dtypes), rows),
    ]
    if untuned := sorted(coverage.keys() - per_op.keys()):
        blocks.append(f"Ops with no entry: {markdown_text(', '.join(untuned))}.")
    return blocks
