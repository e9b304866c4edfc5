"""`foretune diff`."""

import argparse
import json
import math
import sys
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

from foretune.autotune.review.diff import Change, DeviceDiff, diff_paths
from foretune.autotune.review.figures import format_time, format_winner, problem_columns, time_in_force
from foretune.autotune.review.files import warn_of
from foretune.autotune.tables import markdown_table, markdown_text, plain, print_line, print_table, print_text
from foretune.kernels.configs.entry import entry_fields
from foretune.kernels.configs.fields import kind_fields, problem_fields
from foretune.kernels.configs.rule import rule_fields
from foretune.kernels.errors import UsageError, quote

_HEADERS = ("op", "dtype", "shape", "change", "old winner", "new winner", "old us", "new us", "time")
_RULE_HEADERS = ("op", "dtype", "rule", "what differs")
_COUNTED = {
    "added": "added",
    "removed": "removed",
    "winner": "with a new winner",
    "time": "with a new time",
    "other": "changed in other fields only",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", metavar="OLD", type=Path, help="a config file, or a folder of them")
    parser.add_argument("new", metavar="NEW", type=Path, help="its later version")
    parser.add_argument("--fail-slower", metavar="PERCENT", help="exit with 1 if any time grew by more")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--markdown", action="store_true", help="print Markdown, for a pull request")
    form.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    limit = None if args.fail_slower is None else _parse_percent(args.fail_slower)
    diffs = diff_paths(args.old, args.new)
    for diff in diffs:
        warn_of(diff.old_faults + diff.new_faults, "this line is not compared")
    if args.json:
        print(json.dumps({"devices": [_as_json(diff) for diff in diffs]}, indent=2))
    else:
        for diff in diffs:
            _print_diff(diff, args.markdown)
    failures = [] if limit is None else [failure for diff in diffs for failure in _failures(diff, limit)]
    for failure in failures:
        print(plain(failure), file=sys.stderr)
    return 1 if failures else 0


def _parse_percent(text: str) -> float:
    try:
        percent = float(text.removesuffix("%"))
    except ValueError:
        percent = math.nan
    if not 0 <= percent < math.inf:
        raise UsageError(f"--fail-slower takes a percentage of 0 or more, such as 5, not {quote(text)}")
    return percent


def _failures(diff: DeviceDiff, limit: float) -> list[str]:
    failures = [
        f"{change.problem} on {diff.device} is {percent:.4g}% slower; the limit is {limit:g}%"
        for change in diff.changes
        if (percent := change.percent_slower) is not None and percent > limit
    ]
    if diff.new_faults:
        failures.append(f"the new file for {diff.device} has lines that can't be compared; run `foretune check`")
    return failures


def _print_diff(diff: DeviceDiff, as_markdown: bool) -> None:
    counts = Counter[str](change.kind for change in diff.changes)
    parts = [f"{counts[kind]} {words}" for kind, words in _COUNTED.items() if counts[kind]]
    rules = [[change.key.op, change.key.types, change.kind, str(change)] for change in diff.rule_changes]
    parts += [f"{len(rules)} rule{'s differ' if rules[1:] else ' differs'}"] * bool(rules)
    title = f"{diff.device}: {', '.join(parts) or 'no changes'}"
    rows = [_row(change) for change in diff.changes if change.kind != "other"]
    if as_markdown:
        print_text(f"### {markdown_text(title)}\n" + (f"\n{markdown_table(_HEADERS, rows)}\n" if rows else ""))
    elif rows:
        print_table(_HEADERS, rows, title)
    else:
        print_line(title)
    if rules and as_markdown:
        print_text(f"{markdown_table(_RULE_HEADERS, rules)}\n")
    elif rules:
        print_table(_RULE_HEADERS, rules)


def _row(change: Change) -> list[str]:
    sides, percent = (change.old, change.new), change.percent_slower
    return [
        *problem_columns(change.problem),
        change.kind,
        *map(format_winner, sides),
        *(format_time(time_in_force(entry) if entry else None) for entry in sides),
        "-" if percent is None else f"{percent:+.1f}%",
    ]


def _as_json(diff: DeviceDiff) -> dict[str, Any]:
    changes = [
        {
            **problem_fields(change.problem),
            "change": change.kind,
            "percent_slower": change.percent_slower,
            "old": change.old and entry_fields(change.old),
            "new": change.new and entry_fields(change.new),
        }
        for change in diff.changes
    ]
    rules = [
        {
            **kind_fields(change.key),
            "change": change.kind,
            "old": change.old and rule_fields(change.old),
            "new": change.new and rule_fields(change.new),
        }
        for change in diff.rule_changes
    ]
    return {"device": asdict(diff.device), "changes": changes, "rules": rules}
