"""What a qualifying run knows: its device, its folder, and what each job has found, now or in an earlier run."""

import itertools
import json
import os
import sys
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

import foretune
from foretune.autotune.arguments import locate_module
from foretune.autotune.benchmarks.harness import Bench
from foretune.autotune.processes.jobs import Ended
from foretune.autotune.session.folder import digest
from foretune.kernels.errors import UsageError

SIGNATURE = "Written by Foretune's qualifying script, which replaces this file as it goes on."
"""In both files of a report."""

Found = dict[str, Any]


class Progress:
    """`jobs` holds each job's status, cause and findings, by name. The first word of a name is the job's item."""

    def __init__(self, bench: Bench, folder: Path) -> None:
        self.bench, self.folder = bench, folder
        self.is_gpu = bench.model.backend != "cpu"
        # A stand-in then plays the GPU. Its files lie apart, so that none is taken for the real device's.
        self.is_rehearsal = self.is_gpu and bench.device.type == "cpu"
        self.data_folder = folder / "rehearsal" if self.is_rehearsal else folder
        sources = sorted(Path(foretune.__file__).with_name("kernels").rglob("*.py"))
        modules = (sys.modules[locate_module(name)[1]] for name in bench.imports)
        sources += sorted(Path(module.__file__) for module in modules if module.__file__)
        # These must be the same for an earlier run's findings to hold.
        self.conditions = {
            "device": asdict(bench.model),
            "rehearsal": self.is_rehearsal,
            "torch": str(torch.__version__),
            "compiler": bench.backend.compiler(),
            "kernels": digest([*map(Path.read_bytes, sources)]),
        }
        self.jobs = self._earlier_jobs()
        self._ended = {name for name, job in self.jobs.items() if job["status"] == "done"}

    def is_due(self, name: str) -> bool:
        """A job that failed in an earlier run gets another chance."""
        return name not in self._ended

    def record(self, name: str, found: Found, end: Ended) -> None:
        """What a job has `found` may include a status of its own."""
        job = end._asdict() | found
        if item_of(name) == "space" and found and end.status == "failed":  # That a config crashes is a finding.
            job["status"] = "done"
        if job["status"] != "out of time":
            self._ended.add(name)
        # An earlier failure or figure stays on the report until there is news.
        if found or name in self._ended or name not in self.jobs:
            self.jobs[name] = job

    def outdate(self, names: Iterable[str]) -> None:
        for name in self._ended.intersection(names):
            if self.jobs[name]["status"] == "done":
                self.jobs[name]["status"] = "older than its entry"
                self._ended.remove(name)

    def _earlier_jobs(self) -> dict[str, Found]:
        """Those of the folder's report. A report of other conditions has none that hold, and gets another name."""
        data, page = self.folder / "report.json", self.folder / "report.md"
        present = [path for path in (data, page) if os.path.lexists(path)]
        for path in present:
            if not path.is_file() or SIGNATURE.encode() not in path.read_bytes():
                raise UsageError(f"{path} is not a report of this script; move it, or give another --out")
        try:
            if (report := json.loads(data.read_bytes()))["conditions"] == self.conditions:
                return dict(report["jobs"])
        except (FileNotFoundError, ValueError, LookupError, TypeError):
            pass
        name = next(f"report-{n}" for n in itertools.count(1) if not any(self.folder.glob(f"report-{n}.*")))
        for path in present:
            path.rename(path.with_stem(name))
        return {}


def item_of(job_name: str) -> str:
    return job_name.split()[0]
