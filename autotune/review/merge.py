"""Uniting config files of one device model."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from foretune.autotune.review.figures import time_in_force
from foretune.autotune.review.rules import unite_rules, version_of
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
from foretune.kernels.ops import find_op
from foretune.kernels.problem import Problem


@dataclass(frozen=True)
class Merged:
    """The united file. `conflicts` has each contested problem's entries, the kept one first."""

    file: ConfigFile
    conflicts: dict[Problem, list[Entry]]


def merge_into(folder: Path, files: Sequence[ConfigFile]) -> Merged:
    """Unite `files` with the device's file in `folder`, if there is one, and save the result there."""
    first = files[0]
    for file in files:
        if file.device != first.device:
            devices = f"{quote(str(file.device))}, and an earlier one for {quote(str(first.device))}"
            raise FileError(located(file.path, 0, f"this file is for {devices}; merge one model at a time"))
    results = []

    def change(existing: ConfigFile) -> ConfigFile:
        results.append(unite([existing, *files]))
        return results[0].file

    update_config_file(folder, first.device, change)
    return results[0]


def unite(files: Sequence[ConfigFile]) -> Merged:
    """The union of files of one model, at the first one's path. The order of the others makes no difference."""
    rivals: dict[Problem, dict[str, Entry]] = defaultdict(dict)
    for file in files:
        for entry in (*file.entries.values(), *(fault.duplicate for fault in file.faults if fault.duplicate)):
            rivals[entry.problem][dump(entry_fields(entry))] = entry
    entries, conflicts = {}, {}
    for problem, by_text in sorted(rivals.items()):
        ranked = [by_text[text] for text in sorted(by_text)]
        if len(ranked) > 1:
            code = _current_code(ranked, files[0])
            ranked.sort(key=lambda entry: _merit(entry, code, files[0].device), reverse=True)
            conflicts[problem] = ranked
        entries[problem] = replace(ranked[0], extra=_union(entry.extra for entry in ranked))
    unreadable = {fault.text: fault for file in files for fault in file.faults if not fault.duplicate}
    bad_rules = {fault.text: fault for file in files for fault in file.rule_faults if not fault.duplicate}
    united = replace(
        files[0],
        entries=entries,
        faults=tuple(unreadable[text] for text in sorted(unreadable)),
        rejections=distinct(rejection for file in files for rejection in file.rejections),
        rule_faults=tuple(bad_rules[text] for text in sorted(bad_rules)),
        extra=_union(sorted((file.extra for file in files), key=dump)),
        device_extra=_union(sorted((file.device_extra for file in files), key=dump)),
    )
    return Merged(replace(united, rules=unite_rules(files, united)), conflicts)


def _current_code(rivals: Sequence[Entry], destination: ConfigFile) -> str | None:
    """Which of the rivals' kernel hashes is the current one. Neither a time nor a compiler's version can tell."""
    hashes, problem = {entry.kernel_hash for entry in rivals} - {""}, rivals[0].problem
    if all(is_for_code(stored, max(hashes)) for stored in hashes):
        return max(hashes, default=None)
    with contextlib.suppress(UsageError):  # The device's compiler isn't installed.
        todays = (
            spec.fingerprint(rivals[0].problem, destination.device) if (spec := find_spec(rivals[0].problem.op)) else ""
        )
        if current := [stored for stored in hashes if is_for_code(stored, todays)]:
            return max(current)
    if find_op(problem.op):  # Its entries serve all the same, so merit may decide.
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
        standing = state_of(entry, device)
    except UsageError:
        # Without the device's compiler, what the files say has to decide.
        standing = EntryState("foreign")
    time = time_in_force(entry)
    return (
        not standing.is_skipped,
        entry.kernel_hash == code,
        version_of(entry.compiler),
        standing.kind == "current",
        not entry.is_coarse,
        entry.checked is not None,
        time is not None,
        -(time or 0),
    )


def _union(mappings: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """Every field, with the value of the first mapping that has it."""
    return {name: value for mapping in reversed(list(mappings)) for name, value in mapping.items()}
