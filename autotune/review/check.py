"""Finding what is wrong with committed files, and the way to mend each thing."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from foretune.autotune.review.files import read_either
from foretune.autotune.review.rules import rule_notes, rule_standing
from foretune.kernels.config import DeviceModel
from foretune.kernels.configs.config_file import ConfigFile
from foretune.kernels.configs.entry import Entry, Fault
from foretune.kernels.configs.evidence import Objections
from foretune.kernels.configs.in_force import InForce
from foretune.kernels.configs.lookup import selecting_words
from foretune.kernels.configs.rejection import Rejection
from foretune.kernels.configs.text import CONFLICT, located
from foretune.kernels.configs.validity import EntryState, advice_on, state_of, typo_in
from foretune.kernels.configs.workload import WorkloadFile, read_workload_file
from foretune.kernels.errors import FileError, UsageError, quote
from foretune.kernels.ops.registry import find
from foretune.kernels.problem import Problem

_EDIT_LINE = "correct or delete the line"
_EDIT_RULE = "correct the rule, or delete it and tune with --missing to learn it again"
# Only its name tells an unreadable config file from a workload.
_CONFIG_FILE_STARTS = ("cpu-", "cuda-", "hip-")


@dataclass(frozen=True)
class Finding:
    kind: str
    path: Path
    message: str
    mend: str
    problem: Problem | None = None


@dataclass
class Checker:
    """Gathers `findings`, which fail a check, and `notes`, which don't. Mends repeat `imports` to `tune`.

    `servable` has each file with those of its entries that calls may get.
    """

    imports: Sequence[str] = ()
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    entries_checked: int = 0
    entries_measured: int = 0
    servable: list[tuple[ConfigFile, list[Entry]]] = field(default_factory=list)
    _workloads: set[Path] = field(default_factory=set)
    _folders: dict[DeviceModel, Path] = field(default_factory=dict)
    _usable: dict[DeviceModel, list[ConfigFile]] = field(default_factory=lambda: defaultdict(list))
    _rejections: dict[tuple[DeviceModel, str], list[Rejection]] = field(default_factory=lambda: defaultdict(list))

    def check_file(self, path: Path, *, in_folder: bool) -> None:
        """Check a config file or a workload. Only one that was found in a folder must have lookup's name."""
        try:
            file = read_either(path)
        except FileError as error:
            self._unreadable(path, error)
            return
        if not isinstance(file, ConfigFile):
            self._workload_faults(path, file)
            return
        self._folders.setdefault(file.device, path.parent)
        if path not in file.device.paths_in(path.parent):
            message = located(path, 0, f"lookup reads this device's entries only from {file.device.file_name}")
            if in_folder:
                self.findings.append(Finding("misnamed", path, message, f"{_merge(path)}, then delete the file"))
            else:
                self.notes.append(message)
        self.findings += (self._of_fault(file, fault) for fault in file.faults)
        try:
            self._check_entries(file)
            self._check_rules(file)
        except UsageError as error:
            message = located(path, 0, f"the entries can't be checked: {error}")
            self.findings.append(Finding("unchecked", path, message, "correct the device, or install its compiler"))

    def check_coverage(self, workload: Path) -> None:
        """Check that each device met so far has an entry that applies to each of a workload's problems."""
        try:
            file = read_workload_file(workload)
        except FileError as error:
            self._unreadable(workload, error)
            return
        self._workload_faults(workload, file)
        if not self._folders:
            message = located(workload, 0, "there is no readable config file to cover it")
            mend = shlex.join(["foretune", "tune", "--workload", str(workload)])
            self.findings.append(Finding("uncovered", workload, message, mend))
        for device, folder in self._folders.items():
            mend = self._tune(device, folder, "--workload", str(workload), "--missing")
            in_force = InForce(self._usable[device])
            for problem in sorted(file.problems):
                if not in_force.covers(problem):
                    # `tune` skips a line with a typo, so it would mend nothing.
                    way_out = _EDIT_LINE if typo_in(problem) else _tune_program(folder) if problem.unkeyed else mend
                    message = located(workload, 0, f"{problem}: no entry applies on {device}")
                    self.findings.append(Finding("uncovered", workload, message, way_out, problem))

    def note_loss(self, file: ConfigFile, entry: Entry, kind: str, cause: str) -> None:
        """Add what measuring an entry has found."""
        mend = self._tune(file.device, file.path.parent, *selecting_words(entry.problem))
        message = located(file.path, entry.line, f"{entry.problem}: {cause}")
        self.findings.append(Finding(kind, file.path, message, mend, entry.problem))

    def _check_entries(self, file: ConfigFile) -> None:
        for rejection in file.rejections:
            self._rejections[file.device, rejection.problem.op].append(rejection)
        self.servable.append((file, []))
        self._usable[file.device].append(replace(file, entries={}, rules={}, faults=()))
        foreign: Counter[str] = Counter()
        unjudged: dict[str, list[str]] = defaultdict(list)
        for problem, entry in file.entries.items():
            standing = state_of(entry, file.device)
            if objection := Objections(self._rejections[file.device, problem.op], entry.kernel_hash).bar(
                entry, problem
            ):
                standing = EntryState("invalid", f"the entry serves nothing, since tuning found {objection}")
            if not standing.is_skipped:
                self._usable[file.device][-1].entries[problem] = entry
                self.servable[-1][1].append(entry)
            if standing.kind == "foreign":
                foreign[problem.op] += 1
                continue
            if standing.kind == "unjudged":
                unjudged[standing.cause].append(problem.op)
                continue
            self.entries_checked += 1
            if standing.kind != "current":
                mend = _EDIT_LINE if standing.kind == "unusable" else self._renew(file, problem)
                message = located(file.path, entry.line, f"{problem}: {standing.cause}")
                self.findings.append(Finding(standing.kind, file.path, message, mend, problem))
        for cause, ops in unjudged.items():
            others = f" and {len(set(ops)) - 1} more kernels" * (len(set(ops)) > 1)
            what = f"the configs and code of {quote(ops[0])}{others} can't be judged ({len(ops)} entries)"
            self.notes.append(located(file.path, 0, f"{what}: {cause}"))
        for op, count in foreign.items():
            cause = f"op {quote(op)} is not defined, so its entries ({count}) are not checked; {advice_on(op)}"
            self.notes.append(located(file.path, 0, cause))

    def _check_rules(self, file: ConfigFile) -> None:
        for fault in file.rule_faults:
            kind, mend = ("duplicate", _merge(file.path)) if fault.duplicate else ("malformed", _EDIT_RULE)
            self.findings.append(Finding(kind, file.path, fault.message, mend))
        tuned = {problem.kind for problem in file.entries}
        for key, rule in file.rules.items():
            if key not in tuned:  # No tuning would renew it.
                note = f"{rule} has no entry of its op and dtype, and is ignored; correct or delete it"
                self.notes.append(located(file.path, rule.line, note))
                continue
            standing, renew = rule_standing(rule, file.device), self._renew(file, key.at(()))
            if not standing.is_skipped:
                self._usable[file.device][-1].rules[key] = rule
            if standing.kind in ("stale", "outside", "invalid", "unusable"):
                mend = renew if standing.kind == "stale" else _EDIT_RULE
                message = located(file.path, rule.line, f"{rule}: {standing.cause}")
                self.findings.append(Finding(standing.kind, file.path, message, mend))
            notes = rule_notes(rule, file.entries)
            self.notes += (located(file.path, rule.line, f"{rule} {note}; to renew it: {renew}") for note in notes)

    def _of_fault(self, file: ConfigFile, fault: Fault) -> Finding:
        if fault.duplicate:
            return Finding("duplicate", file.path, fault.message, _merge(file.path), fault.problem)
        mend = _EDIT_LINE
        if fault.problem and find(fault.problem.op):
            mend += f", or {self._renew(file, fault.problem)}"
        return Finding("malformed", file.path, fault.message, mend, fault.problem)

    def _unreadable(self, path: Path, error: FileError) -> None:
        # Not `git restore`, which would bring back a fault that is staged already.
        mend = f"edit the file, or go back to the committed one: git checkout HEAD -- {shlex.quote(str(path))}"
        if str(error).endswith(CONFLICT) and path.name.startswith(_CONFIG_FILE_STARTS):
            mend = _unite_sides(path)
        self.findings.append(Finding("malformed", path, str(error), mend))

    def _workload_faults(self, path: Path, file: WorkloadFile) -> None:
        # A workload may be met twice: in a folder, and as the one to cover.
        if path.resolve() not in self._workloads:
            self._workloads.add(path.resolve())
            self.findings += (Finding("malformed", path, str(f), _EDIT_LINE, f.problem) for f in file.faults)
            self.notes += (located(path, 0, f"{p}: {typo.cause}") for p in file.problems if (typo := typo_in(p)))

    def _renew(self, file: ConfigFile, problem: Problem) -> str:
        """One command for all of a file's entries, since an upgrade leaves hundreds stale at once."""
        if problem.unkeyed:
            return _tune_program(file.path.parent)
        return self._tune(file.device, file.path.parent, "--missing")

    def _tune(self, device: DeviceModel, folder: Path, *words: str) -> str:
        imports = (word for module in self.imports for word in ("--import", module))
        where = ("--device", "cpu" if device.backend == "cpu" else "cuda", "--out", str(folder))
        return shlex.join(["foretune", "tune", *imports, *words, *where])


def _tune_program(folder: Path) -> str:
    return shlex.join(["foretune", "tune", "--missing", "--out", str(folder), "--", "COMMAND"])


def _merge(path: Path) -> str:
    return shlex.join(["foretune", "merge", str(path), "--out", str(path.parent)])


def _unite_sides(path: Path) -> str:
    """Resolve a git conflict by merging their version, which git keeps as stage 3, into ours."""
    folder, name = shlex.quote(str(path.parent)), shlex.quote(f"./{path.name}")
    theirs = f"git -C {folder} show :3:{name}"
    return f"git -C {folder} checkout --ours {name} && {theirs} | foretune merge /dev/stdin --out {folder}"
