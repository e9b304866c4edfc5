"""`foretune diff`: what changed between two versions of a config file, or of a folder of them."""

import argparse
import contextlib
import math
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from foretune.autotune.review.figures import format_time, format_winner, problem_columns, ratio, time_in_force
from foretune.autotune.review.files import expand, read_configs, warn_of_faults
from foretune.autotune.review.rules import diff_rules
from foretune.autotune.tables import markdown_table, markdown_text, print_json, print_line, print_table, print_text, say
from foretune.kernels.configs.config_file import ConfigFile, read_config_file
from foretune.kernels.configs.entry import Entry, entry_fields
from foretune.kernels.configs.fields import kind_fields, problem_fields
from foretune.kernels.configs.rule import rule_fields
from foretune.kernels.errors import UsageError, quote
from foretune.kernels.problem import Problem

_HEADERS = ("op", "dtype", "shape", "change", "old winner", "new winner", "old us", "new us", "time")
_RULE_HEADERS = ("op", "dtype", "rule", "what differs")
_KINDS = {
    "added": "added",
    "removed": "removed",
    "winner": "with a new winner",
    "time": "with a new time",
    "other": "changed in other fields only",
}


class _Change(NamedTuple):
    problem: Problem
    old: Entry | None
    new: Entry | None
    kind: str
    percent_slower: float | None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("old", metavar="OLD", type=Path, help="a config file, or a folder of them")
    add("new", metavar="NEW", type=Path, help="its later version")
    add("--fail-slower", metavar="PERCENT", type=_percent, help="exit with 1 if any time grew by more")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--markdown", action="store_true", help="print Markdown, for a pull request")
    form.add_argument("--json", action="store_true", help="print JSON")


def _percent(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= (percent := float(text.removesuffix("%"))) < math.inf:
            return percent
    raise argparse.ArgumentTypeError(f"give a percentage of 0 or more, such as 5, not {quote(text)}")


def run(args: argparse.Namespace) -> int:
    pairs, limit, failures = _pairs(args.old, args.new), args.fail_slower, []
    for old, new in pairs:
        if old.device != new.device:
            devices = f"{quote(str(old.device))} and {quote(str(new.device))}"
            raise UsageError(f"the files are for two device models, {devices}; compare two versions of one")
        for file in (old, new):
            warn_of_faults(file, "not compared")
        for change in _changes(old, new) if limit is not None else ():
            if (percent := change.percent_slower or 0) > limit:
                failures.append(f"{change.problem} on {new.device} is {percent:.4g}% slower; the limit is {limit:g}%")
        if limit is not None and (new.faults or new.rule_faults):
            failures.append(f"the new file for {new.device} has lines that can't be compared; run `foretune check`")
    if args.json:
        print_json({"devices": [_as_json(old, new) for old, new in pairs]})
    else:
        for old, new in pairs:
            _print_diff(old, new, args.markdown)
    for failure in failures:
        say(failure)
    return 1 if failures else 0


def _pairs(old: Path, new: Path) -> list[tuple[ConfigFile, ConfigFile]]:
    """Two files, or the files of like name in two folders. An absent file counts as empty."""
    listings = expand([old]), expand([new])
    if old.is_dir() != new.is_dir():
        raise UsageError("one path is a file and the other a folder; give two files or two folders")
    if not old.is_dir():
        return [(read_config_file(old), read_config_file(new))]
    before, after = ({file.path.name: file for file in read_configs(paths)} for paths in listings)
    empty = {name: ConfigFile(file.path, file.device) for name, file in (before | after).items()}
    if not empty:
        raise UsageError("there is no config file in either folder")
    return [(before.get(name, empty[name]), after.get(name, empty[name])) for name in sorted(empty)]


def _changes(old: ConfigFile, new: ConfigFile) -> list[_Change]:
    """One of kind `other` leaves a call as it was: a new compiler version, say, or a new time for the default."""
    changes = []
    for problem in sorted(old.entries.keys() | new.entries.keys()):
        before, after = old.entries.get(problem), new.entries.get(problem)
        if before is None or after is None:
            changes.append(_Change(problem, before, after, "added" if after else "removed", None))
        elif before != after:
            times = time_in_force(after), time_in_force(before)
            is_new_winner = (before.config, before.use) != (after.config, after.use)
            kind = "winner" if is_new_winner else "time" if times[0] != times[1] else "other"
            # Rounded so that 10 to 11 is 10 percent, and not a hair over a limit of 10.
            percent = (slowdown := ratio(*times)) and round((min(slowdown, 1e300) - 1) * 100, 6)
            changes.append(_Change(problem, before, after, kind, percent))
    return changes


def _print_diff(old: ConfigFile, new: ConfigFile, as_markdown: bool) -> None:
    changes = _changes(old, new)
    rows = [_row(change) for change in changes if change.kind != "other"]
    rules = [[change.key.op, change.key.types, change.kind, str(change)] for change in diff_rules(old, new)]
    counts = Counter(change.kind for change in changes)
    parts = [f"{counts[kind]} {words}" for kind, words in _KINDS.items() if counts[kind]]
    if rules:
        parts.append(f"{len(rules)} rule{'s differ' if rules[1:] else ' differs'}")
    title = f"{new.device}: {', '.join(parts) or 'no changes'}"
    tables = [(headers, body) for headers, body in ((_HEADERS, rows), (_RULE_HEADERS, rules)) if body]
    if as_markdown:
        print_text("\n\n".join([f"### {markdown_text(title)}", *(markdown_table(*table) for table in tables)]) + "\n")
    else:
        print_line(title)
        for table in tables:
            print_table(*table)


def _row(change: _Change) -> list[str]:
    sides = change.old, change.new
    times = (format_time(time_in_force(entry) if entry else None) for entry in sides)
    percent = "-" if change.percent_slower is None else f"{change.percent_slower:+.1f}%"
    return [*problem_columns(change.problem), change.kind, *map(format_winner, sides), *times, percent]


def _as_json(old: ConfigFile, new: ConfigFile) -> dict[str, Any]:
    changes = [
        problem_fields(change.problem)
        | {"change": change.kind, "percent_slower": change.percent_slower}
        | {"old": change.old and entry_fields(change.old), "new": change.new and entry_fields(change.new)}
        for change in _changes(old, new)
    ]
    rules = [
        kind_fields(change.key)
        | {"change": change.kind}
        | {"old": change.old and rule_fields(change.old), "new": change.new and rule_fields(change.new)}
        for change in diff_rules(old, new)
    ]
    return {"device": asdict(new.device), "changes": changes, "rules": rules}
