"""What a qualifying run has found so far, and the two files that say so."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

from foretune.autotune.benchmarks.printing import row_json, row_table, summary_table
from foretune.autotune.benchmarks.results import Row, SummaryFigure
from foretune.autotune.benchmarks.suites import get_suite
from foretune.autotune.selftest.run import HEADERS, Tally
from foretune.autotune.tables import markdown_table, markdown_text
from foretune.kernels.config import DeviceModel
from foretune.kernels.configs.atomic import update_file
from foretune.kernels.configs.config_file import read_config_file
from foretune.kernels.ops import Op


@dataclass
class JobProgress:
    """How far a job got."""

    status: str = "not started"
    cause: str = ""
    rows: list[Row] = field(default_factory=list)


class FamilyVerdict(NamedTuple):
    """A family's ops share their kernels' templates, so one that passes every check speaks for the templates."""

    family: str
    verdict: str
    ops_passed: int
    ops: int


@dataclass
class QualifyingReport:
    """`tuning` and `benchmarks` are by the name of the job."""

    folder: Path
    model: DeviceModel
    compiler: str
    budget: float
    ops: Sequence[Op]
    selftest: Tally = field(default_factory=Tally)
    tuning: dict[str, JobProgress] = field(default_factory=dict)
    benchmarks: dict[str, JobProgress] = field(default_factory=dict)

    @property
    def verdict(self) -> str:
        """`failed`, or `passed` if everything ran, or else `incomplete`."""
        statuses = {job.status for job in (*self.tuning.values(), *self.benchmarks.values())}
        if self.selftest.failed or "failed" in statuses:
            return "failed"
        is_whole = self.selftest.passed and not self.selftest.unfinished and statuses == {"done"}
        return "passed" if is_whole else "incomplete"

    @property
    def families(self) -> list[FamilyVerdict]:
        """For each: `failed` if any check did, `passed` if an op has been through them all, or else `incomplete`."""
        failed = {outcome.op for outcome in self.selftest.failed}
        passed = set(self.selftest.passed) - failed - {job.split()[0] for job in self.selftest.unfinished}
        verdicts = []
        for family in dict.fromkeys(op.family for op in self.ops):
            names = {op.name for op in self.ops if op.family == family}
            verdict = "failed" if names & failed else "passed" if names & passed else "incomplete"
            verdicts.append(FamilyVerdict(family, verdict, len(names & passed), len(names)))
        return verdicts

    def save(self, seconds: float) -> None:
        """Replace both files, each in one step, so that whenever the run is killed they are whole."""
        entries = len(read_config_file(self.folder / self.model.file_name).entries)
        facts = {
            "verdict": self.verdict,
            "torch": str(torch.__version__),
            "compiler": self.compiler,
            "budget_s": self.budget,
            "elapsed_s": round(seconds, 1),
            "config_file": self.model.file_name,
            "entries": entries,
        }
        data, page = json.dumps(self._as_json(facts), indent=2), "\n\n".join(self._paragraphs(facts))
        update_file(self.folder / "report.json", f"{data}\n".encode)
        update_file(self.folder / "report.md", f"{page}\n".encode)

    def _as_json(self, facts: dict[str, Any]) -> dict[str, Any]:
        return {
            "device": asdict(self.model),
            **facts,
            "families": [verdict._asdict() for verdict in self.families],
            "selftest": self.selftest.as_json(),
            "tuning": {name: {"status": job.status, "cause": job.cause} for name, job in self.tuning.items()},
            "benchmarks": {
                name: {
                    "status": job.status,
                    "cause": job.cause,
                    "rows": list(map(row_json, job.rows)),
                    "summary": list(map(asdict, _summary(name, job))),
                }
                for name, job in self.benchmarks.items()
            },
        }

    def _paragraphs(self, facts: dict[str, Any]) -> Iterator[str]:
        yield f"# {markdown_text(self.model)}"
        yield markdown_table(("fact", "value"), facts.items())
        yield f"## Selftest\n\n{self.selftest}."
        yield markdown_table(("family", "verdict", "ops that passed every check", "ops"), self.families)
        if notable := self.selftest.failed + self.selftest.skipped:
            yield markdown_table(HEADERS, notable)
        if self.selftest.unfinished:
            yield f"Not finished: {markdown_text(', '.join(self.selftest.unfinished))}."
        yield "## Tuning"
        yield from _statuses(self.tuning)
        yield "## Benchmarks"
        yield from _statuses(self.benchmarks)
        for name, job in self.benchmarks.items():
            if job.rows:
                yield f"### {name}" + ("" if job.status == "done" else " (unfinished)")
                if findings := _summary(name, job):
                    yield markdown_table(*summary_table(findings))
                yield markdown_table(*row_table(job.rows))


def _summary(name: str, job: JobProgress) -> list[SummaryFigure]:
    return list(get_suite(name.split()[0]).summarise(job.rows)) if job.rows else []


def _statuses(jobs: dict[str, JobProgress]) -> Iterator[str]:
    if begun := [(name, job.status, job.cause) for name, job in jobs.items() if job.status != "not started"]:
        yield markdown_table(("job", "status", "cause"), begun)
    if waiting := [name for name, job in jobs.items() if job.status == "not started"]:
        yield f"Not started: {markdown_text(', '.join(waiting))}."
