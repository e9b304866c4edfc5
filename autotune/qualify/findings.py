"""What each job of a qualifying run has found, in this run or an earlier one, and what follows from it."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from foretune.autotune.benchmarks.results import Row
from foretune.autotune.processes.jobs import Ended
from foretune.autotune.qualify.folder import earlier_jobs
from foretune.autotune.qualify.place import Place
from foretune.autotune.qualify.plan import Step, item_of
from foretune.autotune.qualify.work import Found
from foretune.autotune.selftest.checks import Outcome
from foretune.autotune.selftest.run import Tally
from foretune.kernels.configs.config_file import read_config_file
from foretune.kernels.ops import Op


@dataclass
class JobProgress:
    status: str = "not started"
    cause: str = ""
    found: Found = field(default_factory=dict)

    @property
    def has_ended(self) -> bool:
        return self.status in ("done", "failed")


class FamilyVerdict(NamedTuple):
    """A family's ops share their kernels' templates, so one that passes every check speaks for the templates."""

    family: str
    verdict: str
    ops_passed: int
    ops: int


class Findings:
    """`jobs` are by name. They start from the folder's report, if that is of the same conditions.

    `other_jobs` are those of that report which this run's options leave out. They are kept, and count for nothing.
    """

    def __init__(self, place: Place, ops: Sequence[Op], rounds: Sequence[Sequence[Step]]) -> None:
        self.place, self._ops = place, ops
        names = [[job.name for step in steps for job in step.jobs] for steps in rounds]
        self._first_round = set(names[0])
        self.jobs = {name: JobProgress() for own in names for name in own}
        self.other_jobs = earlier_jobs(place)
        for name in self.jobs.keys() & self.other_jobs.keys():
            with contextlib.suppress(TypeError):  # It only costs doing the work again.
                self.jobs[name] = JobProgress(**self.other_jobs.pop(name))
        # A job that failed gets another chance, and keeps its failure on the report until it does.
        self._to_retry = {name for name, job in self.jobs.items() if job.status == "failed"}
        self._running: set[str] = set()

    def is_due(self, name: str) -> bool:
        return name in self._to_retry or not self.jobs[name].has_ended

    def add(self, name: str, finding: object) -> None:
        if name not in self._running and finding != Ended("out of time"):
            self._running.add(name)
            self._to_retry.discard(name)
            self.jobs[name] = JobProgress("out of time")
        job = self.jobs[name]
        if isinstance(finding, dict):
            job.found |= finding
        elif isinstance(finding, Ended) and name in self._running:
            self._running.remove(name)
            job.status, job.cause = finding
            if job.found.get("is_cut_short"):
                job.status = "out of time"
            elif job.found.get("failed"):
                job.status = "failed"
            elif job.status == "failed" and "config" in job.found:  # That a config crashes is a finding.
                job.status, job.found["failure"] = "done", job.cause

    def outdate(self) -> None:
        """Make a bandwidth due again if tuning has found another config. Its figures stay until there are new ones."""
        entries = read_config_file(self.place.config_file).entries
        tuned = {str(problem): entry.config for problem, entry in entries.items()}
        for job in self.of_item("bandwidth").values():
            if job.status == "done":
                row = Row(**job.found)
                if tuned.get(str(row), row.details["config"]) != row.details["config"]:
                    job.status = "older than its entry"

    def of_item(self, item: str) -> dict[str, JobProgress]:
        return {name: job for name, job in self.jobs.items() if item_of(name) == item}

    def status_of(self, item: str) -> str:
        """An item is `done` once its jobs of the first round are, and none has failed."""
        jobs = self.of_item(item)
        if any(job.status == "failed" for job in jobs.values()):
            return "failed"
        is_done = all(job.has_ended for name, job in jobs.items() if name in self._first_round)
        if item == "space" and is_done and not any("time_ms" in job.found for job in jobs.values()):
            return "failed"
        return "not applicable" if not jobs else "done" if is_done else "incomplete"

    @property
    def verdict(self) -> str:
        """Compiling is no part of it: tuning compiles whatever is left, and reports whatever fails."""
        statuses = {job.status for name, job in self.jobs.items() if item_of(name) != "compiling"}
        statuses.add(self.status_of("space"))
        return "failed" if "failed" in statuses else "passed" if statuses == {"done"} else "incomplete"

    @property
    def selftest(self) -> Tally:
        tally = Tally()
        for name, job in self.of_item("selftest").items():
            tally.passed.update(job.found.get("passed", {}))
            for fields in (*job.found.get("failed", ()), *job.found.get("skipped", ())):
                tally.add(Outcome(**fields))
            if job.cause:
                op, dtype = name.split()[1:3]
                tally.add(Outcome(op, dtype, "", "the rest", "failed", job.cause))
        return tally

    @property
    def families(self) -> list[FamilyVerdict]:
        """For each: `failed` if any check did, `passed` if an op has been through them all, or else `incomplete`."""
        statuses: dict[str, set[str]] = {op.name: set() for op in self._ops}
        for name, job in self.of_item("selftest").items():
            statuses[name.split()[1]].add(job.status)
        verdicts = []
        for family in sorted({op.family for op in self._ops}):
            own = [statuses[op.name] for op in self._ops if op.family == family]
            passed = own.count({"done"})
            verdict = "failed" if "failed" in set().union(*own) else "passed" if passed else "incomplete"
            verdicts.append(FamilyVerdict(family, verdict, passed, len(own)))
        return verdicts

    @property
    def bandwidths(self) -> list[Row]:
        """A row for each case, which is the one with `torch.compile` unless only the other is up to date."""
        jobs = [job for job in self.of_item("bandwidth").values() if job.found]
        rows = [Row(**job.found) for job in (*jobs, *(job for job in jobs if job.status == "done"))]
        return list({str(row): row for row in rows}.values())

    @property
    def program(self) -> Found:
        return next((job.found for job in self.of_item("program").values()), {})

    @property
    def space(self) -> list[Found]:
        """Every config of the space, or none while any is left to time."""
        return [job.found for job in self.of_item("space").values()] if self.status_of("space") == "done" else []
