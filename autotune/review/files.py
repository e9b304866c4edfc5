"""Finding the files that a command was given."""

import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from foretune.kernels.config import DeviceModel
from foretune.kernels.configs.config_file import ConfigFile, read_config_file
from foretune.kernels.configs.entry import Entry, Fault
from foretune.kernels.configs.rule import Rule, RuleFault
from foretune.kernels.configs.text import located
from foretune.kernels.configs.validity import typo_in
from foretune.kernels.configs.workload import WorkloadFile, read_workload_file
from foretune.kernels.errors import FileError, UsageError, warn
from foretune.kernels.problem import Kind, Problem


def files_in(folder: Path) -> list[Path]:
    """The JSON files directly inside `folder`, less hidden ones such as the `._` files that macOS leaves."""
    try:
        return sorted(path for path in folder.iterdir() if path.suffix == ".json" and path.name[0] != ".")
    except OSError as error:
        raise FileError(located(folder, 0, f"can't be read: {error.strerror}")) from error


def is_folder(path: Path) -> bool:
    """Whether a path from the command line is a folder. One that isn't there is a `UsageError`."""
    try:
        path.stat()
    except OSError as error:
        raise UsageError(located(path, 0, f"can't be read: {error.strerror}")) from error
    return path.is_dir()


def expand(paths: Iterable[Path]) -> list[Path]:
    """The named files and those in the named folders, each once."""
    found: dict[str, Path] = {}
    for path in paths:
        for file in files_in(path) if is_folder(path) else [path]:
            found.setdefault(os.path.realpath(file), file)
    return list(found.values())


def read_either(path: Path) -> ConfigFile | WorkloadFile:
    """Read a config file, or a workload that is kept beside one."""
    try:
        return read_config_file(path)
    except FileError:
        # A pipe can't be read twice.
        if path.is_file():
            with suppress(FileError):
                return read_workload_file(path)
        raise


def read_configs(paths: Iterable[Path]) -> list[ConfigFile]:
    """The config files among `paths`."""
    return [file for file in map(read_either, paths) if isinstance(file, ConfigFile)]


def warn_of(faults: Iterable[Fault | RuleFault], outcome: str) -> None:
    for fault in faults:
        print(f"warning: {fault}; {outcome}", file=sys.stderr)


def warn_of_typos(files: Iterable[ConfigFile]) -> None:
    warn_of_typos_in((entry, file.path) for file in files for entry in file.entries.values())


def warn_of_typos_in(entries: Iterable[tuple[Entry, Path]]) -> None:
    for entry, path in entries:
        if typo := typo_in(entry.problem):
            warn(located(path, entry.line, f"lookup ignores the entry: {typo.cause}"))


def entries_by_device(files: Iterable[ConfigFile]) -> dict[DeviceModel, dict[Problem, Entry]]:
    """Each model's entries. Where two files have one problem, the earlier file's counts, as in lookup."""
    entries: dict[DeviceModel, dict[Problem, Entry]] = {}
    for file in files:
        entries[file.device] = file.entries | entries.get(file.device, {})
    return entries


def rules_of(device: DeviceModel, files: Iterable[ConfigFile]) -> dict[Kind, Rule]:
    """A model's rules. As in lookup, the earliest file's counts."""
    return {key: rule for file in reversed(list(files)) if file.device == device for key, rule in file.rules.items()}
