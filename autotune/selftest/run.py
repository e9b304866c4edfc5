"""The selftest as a whole: its jobs, and the tally of what they find."""

import functools
import os
from collections import Counter
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from foretune.autotune.processes.jobs import ChildJob, Ended, run_jobs
from foretune.autotune.selftest.checks import HUGE, Outcome, check_huge, check_op
from foretune.kernels.backends import require_backend
from foretune.kernels.dtypes import dtype_name
from foretune.kernels.ops import Op

HEADERS = ("op", "dtype", "config", "check", "status", "cause")

# Each holds a context on the GPU, and a reference in float64.
_MOST_PROCESSES = 12
_MEMORY_PER_PROCESS = 4 * 2**30


@dataclass
class Tally:
    """What a selftest has found so far. `unfinished` names the jobs that haven't run to their end."""

    passed: Counter[str] = field(default_factory=Counter)
    """By op."""
    failed: list[Outcome] = field(default_factory=list)
    skipped: list[Outcome] = field(default_factory=list)
    unfinished: list[str] = field(default_factory=list)

    def add(self, outcome: Outcome) -> None:
        if outcome.status == "passed":
            self.passed[outcome.op] += 1
        else:
            (self.failed if outcome.status == "failed" else self.skipped).append(outcome)

    def as_json(self) -> dict[str, Any]:
        return {
            "passed": dict(self.passed),
            "failed": [outcome._asdict() for outcome in self.failed],
            "skipped": [outcome._asdict() for outcome in self.skipped],
            "unfinished": self.unfinished,
        }

    def __str__(self) -> str:
        return f"{self.passed.total()} checks passed, {len(self.failed)} failed, {len(self.skipped)} skipped"


def selftest(
    tally: Tally,
    ops: Sequence[Op],
    dtypes: Sequence[torch.dtype],
    device: torch.device,
    imports: Sequence[str] = (),
) -> Generator[str, None, None]:
    """Check `ops` in order, adding to `tally`. Yields a line of progress as each op and dtype ends."""
    jobs = selftest_jobs(ops, dtypes, device)
    tally.unfinished = [job.name for job in jobs]
    for job, finding in run_jobs(jobs, imports, processes_for(device)):
        if isinstance(finding, Outcome):
            tally.add(finding)
        elif isinstance(finding, Ended):
            op_name, dtype = job.name.split()[:2]
            if finding.status == "failed":
                tally.add(Outcome(op_name, dtype, "", "the rest", "failed", finding.cause))
            tally.unfinished.remove(job.name)
            yield f"{job.name}: {'FAILED' if any(o[:2] == (op_name, dtype) for o in tally.failed) else 'ok'}"


def selftest_jobs(ops: Sequence[Op], dtypes: Sequence[torch.dtype], device: torch.device) -> list[ChildJob]:
    jobs, kinds = [], set()
    for op in ops:
        names = [f"{op.name} {dtype_name(dtype)}" for dtype in dtypes]
        jobs += [
            ChildJob(n, functools.partial(check_op, op.name, d, device)) for n, d in zip(names, dtypes, strict=True)
        ]
        # Indexing belongs to the template, so one op of each kind stands for the rest.
        if device.type == "cuda" and type(op) not in kinds:
            kinds.add(type(op))
            huge = functools.partial(check_huge, op.name, dtypes[0], device)
            jobs.append(ChildJob(f"{names[0]} over {HUGE} elements", huge, exclusive=True))
    return jobs


def processes_for(device: torch.device) -> int:
    """A GPU's checks wait on the compiler, so they share the host's cores. A CPU's use all cores already."""
    if device.type == "cpu":
        return 1
    room = require_backend(device).free_memory(device) // _MEMORY_PER_PROCESS
    return max(1, min(len(os.sched_getaffinity(0)) * 3 // 4, room, _MOST_PROCESSES))
