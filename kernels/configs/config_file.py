"""The file of winners for one device model."""

import contextlib
import os
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from foretune.kernels.catalog import get_spec
from foretune.kernels.config import DeviceModel
from foretune.kernels.configs.atomic import LOCK_TIMEOUT_S, update_file
from foretune.kernels.configs.document import FORMAT, Item, read_back, read_document, render_document, shown
from foretune.kernels.configs.entry import Entry, Fault, entry_fields, fault_in, parse_entry, sorted_lines
from foretune.kernels.configs.fields import is_count, is_name, take
from foretune.kernels.configs.migrate import migrated, users_name
from foretune.kernels.configs.rejection import REJECTED, Rejection, distinct, parse_rejections
from foretune.kernels.configs.rule import RULES, SizeRule, parse_rules, rule_texts
from foretune.kernels.configs.text import located
from foretune.kernels.errors import FileError, UsageError, quote, warn_once
from foretune.kernels.problem import Kind, Problem

AKind = TypeVar("AKind", bound=Kind)


@dataclass(frozen=True)
class ConfigFile:
    """What a config file holds. `extra` and `device_extra` are the fields that this version doesn't know."""

    path: Path
    device: DeviceModel
    entries: dict[Problem, Entry] = field(default_factory=dict)
    faults: tuple[Fault, ...] = ()
    extra: dict[str, Any] = field(default_factory=dict)
    device_extra: dict[str, Any] = field(default_factory=dict)
    rules: dict[Kind, SizeRule] = field(default_factory=dict)
    rule_faults: tuple[Fault[Kind, SizeRule], ...] = ()
    rejections: tuple[Rejection, ...] = ()
    format: int = field(default=FORMAT, compare=False)


def read_config_file(path: str | os.PathLike[str]) -> ConfigFile:
    """Read a file, or raise a `FileError`. A bad entry is a fault, and so is a problem's second entry."""
    path = Path(path)
    document = migrated(read_document(path, "config file", "entries", RULES, REJECTED))
    extra = {name: item.value for name, item in document.header.items() if name != "device"}
    device, device_extra = _parse_device(path, document.header.get("device"))
    entries: dict[Problem, Entry] = {}
    faults = []
    for item in document.lists["entries"]:
        try:
            if item.flaw:
                raise UsageError(item.flaw)
            entry = parse_entry(item.value, item.line)
        except UsageError as error:
            faults.append(fault_in(path, item, error))
            continue
        first = entries.setdefault(entry.problem, entry)
        if first is not entry:
            cause = f"duplicate entry for {quote(str(entry.problem))}; the one on line {first.line} is used"
            faults.append(fault_in(path, item, cause, duplicate=entry))
    rules, rejections = parse_rules(path, document.lists[RULES]), parse_rejections(path, document.lists[REJECTED])
    return ConfigFile(path, device, entries, tuple(faults), extra, device_extra, *rules, rejections, document.format)


def _parse_device(path: Path, item: Item | None) -> tuple[DeviceModel, dict[str, Any]]:
    if item is None:
        raise FileError(located(path, 0, 'this is not a config file: it has no "device"'))
    if not isinstance(item.value, dict):
        raise FileError(located(path, item.line, f'"device" must be an object, not {shown(item.value)}'))
    try:
        device = device_of(item.value)
    except UsageError as error:
        raise FileError(located(path, item.line, f"the device's {error}")) from None
    known = asdict(device)
    return device, {key: value for key, value in item.value.items() if key not in known}


def device_of(fields: dict[str, Any]) -> DeviceModel:
    """The device that a JSON object describes, or a `UsageError`."""
    backend, name, arch = (take(fields, key, "a name", is_name) for key in ("backend", "name", "arch"))
    return DeviceModel(backend, name, arch, take(fields, "units", "a whole number", is_count))


def render_config_file(file: ConfigFile) -> bytes:
    """The bytes that stand for `file`. They don't depend on the order of its entries."""
    header = {
        "device": asdict(file.device) | dict(sorted(file.device_extra.items())),
        **dict(sorted(file.extra.items())),
    }
    objects = {problem: entry_fields(entry) for problem, entry in file.entries.items()}
    lists = {"entries": sorted_lines(objects, file.faults)}
    if file.rejections:
        lists[REJECTED] = [rejection.text for rejection in distinct(file.rejections)]
    if rules := list(rule_texts(file.rules.values(), file.rule_faults)):
        lists[RULES] = rules
    return render_document(file.path, header, lists)


def update_config_file(
    folder: str | os.PathLike[str],
    device: DeviceModel,
    change: Callable[[ConfigFile], ConfigFile],
    wait_s: float = LOCK_TIMEOUT_S,
) -> Path:
    """Apply `change` to the device's file in `folder`, after at most `wait_s` for its lock. No change, no write."""
    path = Path(folder) / device.file_name

    def new_content() -> bytes | None:
        old = read_config_file(path) if path.exists() else ConfigFile(path, device)
        if old.device != device:
            cause = f"this file is for {quote(str(old.device))}, not {quote(str(device))}; move it away"
            raise FileError(located(path, 0, cause))
        content = render_config_file(change(old := _with_users_ops_apart(old)))
        return None if content == render_config_file(old) else content

    update_file(path, new_content, wait_s=wait_s)
    return path


def save_entries(folder: str | os.PathLike[str], device: DeviceModel, entries: Iterable[Entry]) -> Path:
    """Put `entries` in the device's file in `folder`, and return its path. After a `FileError` it is as it was."""
    return update_config_file(folder, device, lambda old: with_entries(old, entries))


def with_entries(file: ConfigFile, entries: Iterable[Entry]) -> ConfigFile:
    """Each entry replaces whatever the file has for its problem, faulty lines included.

    It inherits the old entry's unknown fields. A size with a new winner becomes outdated in its rule. All else is
    kept.
    """
    saved = {entry.problem: entry for entry in map(_as_stored, entries)}
    merged, rules = dict(file.entries), dict(file.rules)
    for problem, entry in saved.items():
        rule, is_new = rules.get(problem.kind), problem not in merged or merged[problem].config != entry.config
        if rule and is_new and problem.shape in rule.times:
            rules[rule.key] = replace(rule, outdated=rule.outdated | {problem.shape})
        merged[problem] = replace(entry, extra=merged.get(problem, entry).extra | entry.extra)
    faults = tuple(fault for fault in file.faults if fault.problem not in saved)
    return replace(file, entries=merged, faults=faults, rules=rules)


def with_rule(file: ConfigFile, key: Kind, rule: SizeRule | None) -> ConfigFile:
    """The rule for `key` is replaced, as an entry is by `with_entries`. None removes it."""
    rules = dict(file.rules)
    before = rules.pop(key, None)
    if rule:
        rules[key] = replace(rule, extra=before.extra if before else {})
    return replace(file, rules=rules, rule_faults=tuple(fault for fault in file.rule_faults if fault.problem != key))


def _with_users_ops_apart(file: ConfigFile) -> ConfigFile:
    """In format 1 a user's op could have a built-in's name. Its lines are renamed before tuning can overwrite them."""

    def renamed(kind: AKind, kernel_hash: str) -> AKind:
        name = users_name(kind.op)
        with contextlib.suppress(UsageError):  # The device's compiler isn't installed.
            if name != kind.op and kernel_hash not in ("", get_spec(kind.op).fingerprint(kind.at(()), file.device)):
                warn_once(f"{file.path}: lines for {quote(kind.op)} are for other code, and are kept as {quote(name)}")
                return replace(kind, op=name)
        return kind

    if file.format > 1:
        return file
    entries, rules = dict(file.entries), dict(file.rules)
    for problem, entry in file.entries.items():
        if (moved := renamed(problem, entry.kernel_hash)) not in entries:
            entries[moved] = replace(entries.pop(problem), problem=moved)
    for kind, rule in file.rules.items():
        if (other := renamed(kind, rule.kernel_hash)) not in rules:
            rules[other] = replace(rules.pop(kind), key=other)
    rejections = tuple(replace(each, problem=renamed(each.problem, each.kernel_hash)) for each in file.rejections)
    return replace(file, entries=entries, rules=rules, rejections=rejections)


def check_can_save(folder: str | os.PathLike[str], device: DeviceModel) -> Path:
    """Raise now the `FileError` that saving would, or return the path. Makes the folder but not the file."""
    return save_entries(folder, device, ())


def _as_stored(entry: Entry) -> Entry:
    try:
        return parse_entry(read_back(entry_fields(entry)))
    except (TypeError, ValueError) as error:
        raise UsageError(f"the entry for {quote(str(entry.problem))} can't be saved: {error}") from None
