"""What changed between two versions of a config file, or of a folder of them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from foretune.autotune.review.figures import ratio, time_in_force
from foretune.autotune.review.files import files_in, is_folder, read_configs
from foretune.autotune.review.rules import RuleChange, diff_rules
from foretune.kernels.config import DeviceModel
from foretune.kernels.configs.config_file import ConfigFile, read_config_file
from foretune.kernels.configs.entry import Entry, Fault
from foretune.kernels.configs.rule import RuleFault
from foretune.kernels.errors import UsageError, quote
from foretune.kernels.problem import Problem


@dataclass(frozen=True)
class Change:
    problem: Problem
    old: Entry | None
    new: Entry | None

    @property
    def kind(self) -> Literal["added", "removed", "winner", "time", "other"]:
        """`other` leaves a call as it was: a new compiler version, say, or a new time for the default."""
        if self.old is None:
            return "added"
        if self.new is None:
            return "removed"
        if (self.old.config, self.old.use) != (self.new.config, self.new.use):
            return "winner"
        return "time" if time_in_force(self.old) != time_in_force(self.new) else "other"

    @property
    def percent_slower(self) -> float | None:
        """How much longer a call takes, or None without both times. Negative is faster."""
        if self.old is None or self.new is None:
            return None
        slowdown = ratio(time_in_force(self.new), time_in_force(self.old))
        # Rounded so that 10 to 11 is 10 percent, and not a hair over a limit of 10.
        return None if slowdown is None else round((min(slowdown, 1e300) - 1) * 100, 6)


@dataclass(frozen=True)
class DeviceDiff:
    device: DeviceModel
    changes: list[Change]
    rule_changes: list[RuleChange]
    old_faults: tuple[Fault | RuleFault, ...]
    new_faults: tuple[Fault | RuleFault, ...]


def diff_files(old: ConfigFile, new: ConfigFile) -> DeviceDiff:
    if old.device != new.device:
        devices = f"{quote(str(old.device))} and {quote(str(new.device))}"
        raise UsageError(f"the files are for two device models, {devices}; compare two versions of one")
    changes = [
        Change(problem, old.entries.get(problem), new.entries.get(problem))
        for problem in sorted(old.entries.keys() | new.entries.keys())
        if old.entries.get(problem) != new.entries.get(problem)
    ]
    return DeviceDiff(
        new.device, changes, diff_rules(old, new), old.faults + old.rule_faults, new.faults + new.rule_faults
    )


def diff_paths(old: Path, new: Path) -> list[DeviceDiff]:
    """Compare two files, or the files of like name in two folders. An absent file counts as empty."""
    if is_folder(old) != is_folder(new):
        raise UsageError("one path is a file and the other a folder; give two files or two folders")
    if not old.is_dir():
        return [diff_files(read_config_file(old), read_config_file(new))]
    before, after = ({file.path.name: file for file in read_configs(files_in(side))} for side in (old, new))
    if not before and not after:
        raise UsageError("there is no config file in either folder")
    diffs = []
    for name, file in sorted((before | after).items()):
        absent = ConfigFile(file.path, file.device)
        diffs.append(diff_files(before.get(name, absent), after.get(name, absent)))
    return diffs
