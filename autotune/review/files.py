"""Finding and reading the files that a command was given."""

import fnmatch
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from foretune.autotune.tables import print_warning
from foretune.kernels.configs.config_file import ConfigFile, read_config_file
from foretune.kernels.configs.entry import Entry
from foretune.kernels.configs.text import located
from foretune.kernels.configs.validity import typo_in
from foretune.kernels.configs.workload import WorkloadFile, read_workload_file
from foretune.kernels.errors import FileError, UsageError
from foretune.kernels.folders import warn_of_lost_folders


def expand(paths: Sequence[Path], usual_folders: Sequence[Path] = ()) -> list[Path]:
    """The named files and the JSON files in the named folders, each once. No paths means the `usual_folders`."""
    if usual_folders and not paths:
        warn_of_lost_folders()
    found: dict[str, Path] = {}
    for path in paths or filter(os.path.isdir, usual_folders):
        try:
            path.stat()
            # Not hidden ones, such as the `._` files that macOS leaves.
            names = sorted(fnmatch.filter(os.listdir(path), "[!.]*.json")) if path.is_dir() else [""]
            for file in (path / name for name in names):
                found.setdefault(os.path.realpath(file), file)
        except OSError as error:
            message = located(path, 0, f"can't be read: {error.strerror}")
            raise (FileError if os.path.isdir(path) else UsageError)(message) from error
    return list(found.values())


def read_either(path: Path) -> ConfigFile | WorkloadFile:
    """Read a config file, or a workload that is kept beside one."""
    try:
        return read_config_file(path)
    except FileError:
        if path.is_file():  # A pipe can't be read twice.
            with suppress(FileError):
                return read_workload_file(path)
        raise


def read_configs(paths: Iterable[Path]) -> list[ConfigFile]:
    """The config files among `paths`."""
    files = [file for file in map(read_either, paths) if isinstance(file, ConfigFile)]
    warn_of_typos((entry, file.path) for file in files for entry in file.entries.values())
    return files


def warn_of_faults(file: ConfigFile, outcome: str) -> None:
    for fault in (*file.faults, *file.rule_faults):
        print_warning(f"{fault}; this line is {outcome}")


def warn_of_typos(entries: Iterable[tuple[Entry, Path]]) -> None:
    """Once for each slip in a file, however many lines have it."""
    lines: dict[tuple[Path, str], list[int]] = {}
    for entry, path in entries:
        if typo := typo_in(entry.problem):
            lines.setdefault((path, typo.cause), []).append(entry.line)
    for (path, cause), (first, *others) in lines.items():
        more = f" and {len(others)} more" if others else ""
        print_warning(located(path, first, f"lookup ignores the entry{more}: {cause}"))
