"""Finding what is wrong with committed files, and the way to mend each thing."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from foretune.autotune.review.figures import with_names
from foretune.autotune.review.files import read_either
from foretune.autotune.review.rules import rule_notes, rule_standing
from foretune.kernels.catalog import find_spec
from foretune.kernels.config import DeviceModel
from foretune.kernels.configs.config_file import ConfigFile
from foretune.kernels.configs.entry import Entry, Fault
from foretune.kernels.configs.evidence import Objections
from foretune.kernels.configs.in_force import InForce
from foretune.kernels.configs.lookup import selecting_words
from foretune.kernels.configs.text import CONFLICT, located
from foretune.kernels.configs.validity import EntryState, is_for_other_torch, state_of, torch_version, typo_in
from foretune.kernels.configs.workload import WorkloadFile, read_workload_file
from foretune.kernels.errors import FileError, UsageError, quote
from foretune.kernels.problem import Kind, Problem

_EDIT_LINE = "correct or delete the line"
_EDIT_RULE = "correct the rule, or delete it and tune with --missing to learn it again"


@dataclass(frozen=True)
class Finding:
    kind: str
    path: Path
    message: str
    mend: str
    problem: Problem | None = None


@dataclass(frozen=True)
class Coverage:
    """How many of a workload's problems have their own entry on a device, a near one that applies, or none."""

    workload: Path
    device: DeviceModel
    exact: int = 0
    near: int = 0
    missing: int = 0


@dataclass
class Checker:
    """Gathers `findings`, which fail a check, and `notes`, which don't. Mends repeat `imports` to `tune`.

    `servable` has each config file, with only the entries and rules that calls may get.
    """

    imports: Sequence[str] = ()
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    entries_checked: int = 0
    entries_measured: int = 0
    servable: list[ConfigFile] = field(default_factory=list)
    coverage: list[Coverage] = field(default_factory=list)
    _workloads: set[Path] = field(default_factory=set)

    def check_file(self, path: Path, *, in_folder: bool) -> None:
        """Check a config file or a workload. Only one that was found in a folder must have lookup's name."""
        try:
            file = read_either(path)
        except FileError as error:
            self._unreadable(path, error)
            return
        if not isinstance(file, ConfigFile):
            self._check_workload(path, file)
            return
        merge = shlex.join(["foretune", "merge", str(path), "--out", str(path.parent)])
        if path not in file.device.paths_in(path.parent):
            message = located(path, 0, f"lookup reads this device's entries only from {file.device.file_name}")
            if in_folder:
                self.findings.append(Finding("misnamed", path, message, f"{merge}, then delete the file"))
            else:
                self.notes.append(message)
        faults: list[Fault[Any, Any]] = [*file.faults, *file.rule_faults]
        for fault in faults:
            problem = fault.problem if isinstance(fault.problem, Problem) else None
            renewal = f", or {self._renew(file, problem)}" if problem and find_spec(problem.op) else ""
            edit = _EDIT_RULE if fault in file.rule_faults else _EDIT_LINE + renewal
            kind, mend = ("duplicate", merge) if fault.duplicate else ("malformed", edit)
            self.findings.append(Finding(kind, path, fault.message, mend, problem))
        self.servable.append(sound := replace(file, entries={}, rules={}, faults=()))
        try:
            self._check_entries(file, sound)
            self._check_rules(file, sound)
        except UsageError as error:
            message = located(path, 0, f"the entries can't be checked: {error}")
            self.findings.append(Finding("unchecked", path, message, "correct the device, or install its compiler"))

    def check_coverage(self, workload: Path, exact: bool = False) -> None:
        """Check that the workload's devices have files, and that every device has entries for all of its problems."""
        try:
            self._check_workload(workload, recorded := read_workload_file(workload))
        except FileError as error:
            self._unreadable(workload, error)
            return

        def fail(kind: str, cause: str, mend: str, problem: Problem | None = None) -> None:
            self.findings.append(Finding(kind, workload, located(workload, 0, cause), mend, problem))

        words, devices = ("--workload", str(workload)), dict.fromkeys(file.device for file in self.servable)
        tune = shlex.join(["foretune", "tune", *words])
        if not (recorded.problems or recorded.faults):
            fail("empty", "it has no problem, so nothing is checked", "record again, with the program patched")
        elif not (devices or recorded.devices):
            fail("uncovered", "there is no readable config file to cover it", tune)
        for device in recorded.devices:
            if device not in devices:
                mend = f'run `{tune}` there, or take that device out of "recorded_on" if it will not serve'
                fail("uncovered", f"it was recorded on {device}, and there is no readable {device.file_name}", mend)
        for device in devices:
            in_force = InForce(files := [file for file in self.servable if file.device == device])
            counts = Counter[str]()
            for problem in sorted(recorded.problems):
                has_own = in_force.entry_for(problem) is not None
                counts[state := "missing" if not in_force.covers(problem) else "exact" if has_own else "near"] += 1
                if state == "missing":
                    # `tune` skips a line with a typo, so it would mend nothing.
                    mend = _EDIT_LINE if typo_in(problem) else self._renew(files[0], problem, *words)
                    fail("uncovered", f"{problem}: no entry applies on {device}", mend, problem)
                elif state == "near" and exact:
                    # By name, since a workload's near sizes share one entry.
                    mend = self._renew(files[0], problem, *selecting_words(problem))
                    fail("inexact", f"{problem}: only a near entry applies on {device}", mend, problem)
            self.coverage.append(Coverage(workload, device, **counts))

    def note_loss(self, file: ConfigFile, entry: Entry, kind: str, cause: str) -> None:
        """Add what measuring an entry has found."""
        self._fail(file, entry, kind, cause, self._tune(file, *selecting_words(entry.problem)))

    def _fail(self, file: ConfigFile, entry: Entry, kind: str, cause: str, mend: str) -> None:
        message = located(file.path, entry.line, f"{with_names(entry.problem)}: {cause}")
        self.findings.append(Finding(kind, file.path, message, mend, entry.problem))

    def _check_entries(self, file: ConfigFile, sound: ConfigFile) -> None:
        rejections = InForce(each for each in self.servable if each.device == file.device).rejections
        unjudged: dict[str, list[str]] = defaultdict(list)
        for problem, entry in file.entries.items():
            state = state_of(entry, file.device)
            if objection := Objections(rejections.get(problem.op, ()), entry.kernel_hash).bar(entry, problem):
                state = EntryState("invalid", f"the entry serves nothing, since tuning found {objection}")
            if not state.is_skipped:
                sound.entries[problem] = entry
            if state.kind in ("foreign", "unjudged"):
                unjudged[state.cause].append(problem.op)
                continue
            self.entries_checked += 1
            if state.kind != "current":
                self._fail(file, entry, *state, _EDIT_LINE if state.kind == "unusable" else self._renew(file, problem))
        # No fault, since only speed is at stake, and most verdicts outlast a release.
        if outdated := [entry for entry in sound.entries.values() if is_for_other_torch(entry)]:
            versions = f"torch {quote(str(outdated[0].torch_version))}, not {quote(torch_version())}"
            what = f"{len(outdated)} of the entries chose between our kernel and {versions}"
            self.notes.append(located(file.path, 0, f"{what}; to renew them: {self._tune(file, '--missing')}"))
        for cause, ops in unjudged.items():
            others = f" and {len(set(ops)) - 1} more kernels" if len(set(ops)) > 1 else ""
            what = f"the entries of {quote(ops[0])}{others} can't be judged ({len(ops)} in all)"
            self.notes.append(located(file.path, 0, f"{what}: {cause}"))

    def _check_rules(self, file: ConfigFile, sound: ConfigFile) -> None:
        tuned = {problem.kind for problem in file.entries}
        for kind, rule in file.rules.items():
            subject, renew = located(file.path, rule.line, str(rule)), self._renew(file, kind)
            if kind not in tuned:  # No tuning would renew it.
                self.notes.append(f"{subject} has no entry of its op and dtype, and is ignored; correct or delete it")
                continue
            if not (state := rule_standing(rule, file.device)).is_skipped:
                sound.rules[kind] = rule
            if state.kind not in ("current", "foreign", "unjudged"):
                mend = renew if state.kind == "stale" else _EDIT_RULE
                self.findings.append(Finding(state.kind, file.path, f"{subject}: {state.cause}", mend))
            self.notes += (f"{subject} {note}; to renew it: {renew}" for note in rule_notes(rule, file.entries))

    def _check_workload(self, path: Path, file: WorkloadFile) -> None:
        # A workload may be met twice: in a folder, and as the one to cover.
        if path.resolve() not in self._workloads:
            self._workloads.add(path.resolve())
            self.findings += (Finding("malformed", path, str(f), _EDIT_LINE, f.problem) for f in file.faults)
            self.notes += (located(path, 0, f"{p}: {typo.cause}") for p in file.problems if (typo := typo_in(p)))

    def _unreadable(self, path: Path, error: FileError) -> None:
        # Not `git restore`, which would bring back a fault that is staged already.
        mend = f"edit the file, or go back to the committed one: git checkout HEAD -- {shlex.quote(str(path))}"
        # Only its name tells an unreadable config file from a workload. Git keeps the other side's version as stage 3.
        if str(error).endswith(CONFLICT) and path.name.startswith(("cpu-", "cuda-", "hip-")):
            folder, name = shlex.quote(str(path.parent)), shlex.quote(f"./{path.name}")
            theirs = f"git -C {folder} show :3:{name}"
            mend = f"git -C {folder} checkout --ours {name} && {theirs} | foretune merge /dev/stdin --out {folder}"
        self.findings.append(Finding("malformed", path, str(error), mend))

    def _renew(self, file: ConfigFile, kind: Kind, *words: str) -> str:
        """One command for all of a file's entries, since an upgrade leaves hundreds stale at once."""
        if kind.unkeyed:
            return shlex.join(["foretune", "tune", "--missing", "--out", str(file.path.parent), "--", "COMMAND"])
        return self._tune(file, *words, "--missing")

    def _tune(self, file: ConfigFile, *words: str) -> str:
        imports = (word for module in self.imports for word in ("--import", module))
        where = "--device", "cpu" if file.device.backend == "cpu" else "cuda", "--out", str(file.path.parent)
        return shlex.join(["foretune", "tune", *imports, *words, *where])
