"""`foretune merge`: uniting config files of one device model."""

import argparse
import contextlib
from collections import ChainMap, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from foretune.autotune.arguments import add_options, import_modules
from foretune.autotune.review.figures import format_time, format_winner, problem_columns, time_in_force
from foretune.autotune.review.files import expand, read_configs, warn_of_faults
from foretune.autotune.review.rules import unite_rules, version_of
from foretune.autotune.tables import print_json, print_line, print_table
from foretune.kernels.catalog import find_spec
from foretune.kernels.config import DeviceModel
from foretune.kernels.configs.config_file import ConfigFile, update_config_file
from foretune.kernels.configs.document import dump
from foretune.kernels.configs.entry import Entry, entry_fields
from foretune.kernels.configs.evidence import is_for_code
from foretune.kernels.configs.rejection import distinct
from foretune.kernels.configs.text import located
from foretune.kernels.configs.validity import EntryState, state_of
from foretune.kernels.errors import FileError, UsageError, quote, warn_once
from foretune.kernels.problem import Problem


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", metavar="FILE", nargs="+", type=Path, help="config files, or folders of them")
    add("--out", metavar="DIR", type=Path, required=True, help="where to save; a file already there takes part")
    add_options(parser, "import", "json")


def run(args: argparse.Namespace) -> int:
    import_modules(args.imports)
    if not (files := read_configs(expand(args.paths))):
        raise UsageError("there is no config file among the paths, so there is nothing to merge")
    merged, conflicts = files[0], list[list[Entry]]()
    if other := next((file for file in files if file.device != merged.device), None):
        devices = f"{quote(str(other.device))}, and an earlier one for {quote(str(merged.device))}"
        raise FileError(located(other.path, 0, f"this file is for {devices}; merge one model at a time"))

    def change(existing: ConfigFile) -> ConfigFile:
        nonlocal merged, conflicts
        merged, conflicts = unite([existing, *files])
        return merged

    update_config_file(args.out, merged.device, change)
    warn_of_faults(merged, "kept as it is")
    if args.json:
        fates = [{"kept": entry_fields(kept), "dropped": list(map(entry_fields, rest))} for kept, *rest in conflicts]
        print_json({"path": merged.path, "entries": len(merged.entries), "conflicts": fates})
        return 0
    if rows := [_row(entry, rank) for ranked in conflicts for rank, entry in enumerate(ranked)]:
        print_table(("op", "dtype", "shape", "fate", "winner", "us", "compiler"), rows)
    print_line(f"{merged.path}: {len(merged.entries)} entries, {len(conflicts)} in conflict")
    return 0


def _row(entry: Entry, rank: int) -> list[str]:
    fate, time = "dropped" if rank else "kept", format_time(time_in_force(entry))
    return [*problem_columns(entry.problem), fate, format_winner(entry), time, entry.compiler or "-"]


def unite(files: Sequence[ConfigFile]) -> tuple[ConfigFile, list[list[Entry]]]:
    """The union of `files` at the first one's path, and each contested problem's entries, the kept one first.

    The order of the other files makes no difference.
    """
    rivals: dict[Problem, dict[str, Entry]] = defaultdict(dict)
    for file in files:
        for entry in (*file.entries.values(), *(fault.duplicate for fault in file.faults if fault.duplicate)):
            rivals[entry.problem][dump(entry_fields(entry))] = entry
    rankings = [[by_text[text] for text in sorted(by_text)] for _, by_text in sorted(rivals.items())]
    conflicts = [ranked for ranked in rankings if ranked[1:]]
    for ranked in conflicts:
        code = _current_code(ranked, files[0])
        ranked.sort(key=lambda entry: _merit(entry, code, files[0].device), reverse=True)
    winners = (replace(ranked[0], extra=dict(ChainMap(*(entry.extra for entry in ranked)))) for ranked in rankings)
    unreadable = {fault.text: fault for file in files for fault in file.faults if not fault.duplicate}
    bad_rules = {fault.text: fault for file in files for fault in file.rule_faults if not fault.duplicate}
    united = replace(
        files[0],
        entries={entry.problem: entry for entry in winners},
        faults=tuple(unreadable[text] for text in sorted(unreadable)),
        rejections=distinct(rejection for file in files for rejection in file.rejections),
        rule_faults=tuple(bad_rules[text] for text in sorted(bad_rules)),
        extra=dict(ChainMap(*sorted((file.extra for file in files), key=dump))),
        device_extra=dict(ChainMap(*sorted((file.device_extra for file in files), key=dump))),
    )
    return replace(united, rules=unite_rules(files, united)), conflicts


def _current_code(rivals: Sequence[Entry], destination: ConfigFile) -> str | None:
    """Which of the rivals' kernel hashes is the current one. Neither a time nor a compiler's version can tell."""
    hashes, problem = {entry.kernel_hash for entry in rivals} - {""}, rivals[0].problem
    if all(is_for_code(stored, max(hashes)) for stored in hashes):
        return max(hashes, default=None)
    if spec := find_spec(problem.op):
        with contextlib.suppress(UsageError):  # The device's compiler isn't installed.
            todays = spec.fingerprint(problem, destination.device)
            if current := [stored for stored in hashes if is_for_code(stored, todays)]:
                return max(current)
        if not spec.needs_evidence:  # Its entries serve all the same, so merit may decide.
            return None
    what = f"entries for {quote(problem.op)} are for different code, and nothing here says which is current"
    duplicates = {fault.problem for fault in destination.faults if fault.duplicate}
    if problem not in destination.entries or problem in duplicates:
        raise FileError(f"{what}; name the kernel's module with --import, or merge the current file first, by itself")
    warn_once(f"{what}, so those in {destination.path} stay; to judge them, name the kernel's module with --import")
    return destination.entries[problem].kernel_hash


def _merit(entry: Entry, code: str | None, device: DeviceModel) -> tuple[Any, ...]:
    """Times compare only between like compilers and kernels, so they come last."""
    try:
        state = state_of(entry, device)
    except UsageError:  # Without the device's compiler, what the files say has to decide.
        state = EntryState("foreign")
    time = time_in_force(entry)
    return (
        not state.is_skipped,
        entry.kernel_hash == code,
        version_of(entry.compiler),
        state.kind == "current",
        not entry.is_coarse,
        entry.checked is not None,
        time is not None,
        -(time or 0),
    )
