"""One device's entries as a page: speed-ups, winning strategies and coverage."""

import contextlib
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from statistics import geometric_mean
from typing import Any

from foretune.autotune.review.figures import (
    format_config,
    format_ratio,
    format_time,
    format_winner,
    problem_columns,
    ratio,
)
from foretune.autotune.tables import markdown_table, markdown_text
from foretune.kernels.catalog import all_specs
from foretune.kernels.configs.config_file import ConfigFile
from foretune.kernels.configs.entry import Entry
from foretune.kernels.configs.fields import problem_fields
from foretune.kernels.configs.rule import rule_fields
from foretune.kernels.configs.size_table import slowdowns
from foretune.kernels.dtypes import DTYPES, dtype_name
from foretune.kernels.errors import UsageError
from foretune.kernels.problem import Kind

_DTYPE_NAMES = tuple(map(dtype_name, DTYPES))


def speed_up(entry: Entry) -> float | None:
    """Torch's time over our own kernel's, whichever of them calls go to."""
    return ratio(entry.torch_us, entry.time_us)


def winners(file: ConfigFile) -> dict[tuple[str, str], Counter[str]]:
    """By op and dtype, how many entries each strategy won."""
    counts: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for problem, entry in sorted(file.entries.items()):
        counts[problem.op, problem.types][_winner(entry)] += 1
    return counts


def _winner(entry: Entry) -> str:
    return "torch" if entry.use == "torch" else str(entry.config.get("strategy", "own knobs"))


def _coverage(file: ConfigFile) -> dict[Kind, tuple[int, int]]:
    """How many of each kernel's usual problems have entries, and of how many."""
    found: dict[Kind, list[bool]] = defaultdict(list)
    for spec in all_specs():
        with contextlib.suppress(UsageError):  # It has no usual ones.
            for problem in spec.problems([], []):
                found[problem.kind].append(problem in file.entries)
    return {kind: (sum(marks), len(marks)) for kind, marks in found.items()}


def as_json(file: ConfigFile) -> dict[str, Any]:
    entries = [
        {**problem_fields(problem), "winner": _winner(entry), "speed_up": speed_up(entry)}
        for problem, entry in sorted(file.entries.items())
    ]
    coverage = [
        {"op": kind.op, "dtype": kind.dtype, "tuned": tuned, "default_shapes": total}
        for kind, (tuned, total) in _coverage(file).items()
    ]
    rules = [rule_fields(rule) for _, rule in sorted(file.rules.items())]
    return {"device": asdict(file.device), "entries": entries, "coverage": coverage, "rules": rules}


def as_markdown(file: ConfigFile, charts: Mapping[str, Sequence[str]]) -> str:
    """The page. `charts` has the file names of the pictures of each topic, if there are any."""

    def pictures(topic: str) -> list[str]:
        return [f"![Chart of {markdown_text(topic)}]({name})" for name in charts.get(topic, ())]

    strategies = [
        [*key, ", ".join(f"{strategy} ({count})" for strategy, count in counts.most_common())]
        for key, counts in winners(file).items()
    ]
    timings = [
        [*problem_columns(problem), format_winner(entry), *map(format_time, (entry.time_us, entry.torch_us))]
        + [format_ratio(ratio(other, entry.time_us)) for other in (entry.torch_us, entry.default_us)]
        for problem, entry in sorted(file.entries.items())
    ]
    blocks = [
        f"# {markdown_text(file.device)}",
        _summary(list(file.entries.values())),
        "## Winning strategies",
        *pictures("winners"),
        markdown_table(("op", "dtype", "winners (entries)"), strategies),
        "## Coverage",
        "Under each dtype: how many of the op's default shapes have an entry.",
        _coverage_table(file),
        "## Speed-up over torch by size",
        "The ratios are those of our own best kernel, also where torch won and calls go to torch.",
        *pictures("speed-up"),
        markdown_table(("op", "dtype", "shape", "winner", "our us", "torch us", "over torch", "over default"), timings),
    ]
    if file.rules:
        blocks += ["## Kept configs by size", "Each time is a multiple of the fastest kept config's at that size."]
    for op in sorted({kind.op for kind in file.rules}):
        blocks += [f"### {markdown_text(op)}", *pictures(f"sizes of {op}")]
        for rule in (rule for kind, rule in sorted(file.rules.items()) if kind.op == op):
            rows = [
                [rule.key.at(shape).sizes, *("fails" if x == math.inf else format_ratio(x) for x in slowdowns(row))]
                for shape, row in sorted(rule.times.items())
            ]
            blocks.append(markdown_table((rule.key.types, *map(format_config, rule.configs)), rows))
    return "\n\n".join(blocks)


def _summary(entries: Sequence[Entry]) -> str:
    to_torch = sum(entry.use == "torch" for entry in entries)
    lines = [f"- Entries: {len(entries)}, of which {to_torch} send calls to torch"]
    if gains := list(filter(None, map(speed_up, entries))):
        least, most, mean = map(format_ratio, (min(gains), max(gains), geometric_mean(gains)))
        figures = f"{least} to {most}, geometric mean {mean}"
        lines.append(f"- Our kernels over torch, in the {len(gains)} with both times: {figures}")
    if compilers := sorted({entry.compiler for entry in entries} - {""}):
        lines.append(f"- Compiled by: {markdown_text(', '.join(compilers))}")
    return "\n".join(lines)


def _coverage_table(file: ConfigFile) -> str:
    per_op = Counter(problem.op for problem in file.entries)
    shares = {(kind.op, kind.dtype): f"{tuned} of {total}" for kind, (tuned, total) in _coverage(file).items()}
    rows = [[op, per_op[op], *(shares.get((op, dtype), "-") for dtype in _DTYPE_NAMES)] for op in sorted(per_op)]
    table = markdown_table(("op", "entries", *_DTYPE_NAMES), rows)
    untuned = ", ".join(sorted({op for op, _ in shares} - per_op.keys()))
    return f"{table}\n\nOps with no entry: {markdown_text(untuned)}." if untuned else table
