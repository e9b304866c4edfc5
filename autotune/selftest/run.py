"""The selftest as a whole: its jobs, and the tally of what they find."""

import os
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from foretune.autotune.arguments import parse_ops
from foretune.autotune.processes.jobs import ChildJob
from foretune.autotune.selftest.checks import HUGE, Outcome, check_huge, check_op
from foretune.kernels.backends import require_backend
from foretune.kernels.dtypes import dtype_name
from foretune.kernels.ops import Op, all_ops

# Each holds a context on the GPU, and a reference in float64.
_MOST_PROCESSES = 12
_MEMORY_PER_PROCESS = 4 * 2**30


def ops_to_check(names: Sequence[str] | None, device: torch.device) -> list[Op]:
    """Those that `--op` names, or else all, but for any that always go to torch on this device."""
    return [op for op in parse_ops(names) or all_ops() if op.family in require_backend(device).templates]


def selftest_jobs(ops: Sequence[Op], dtypes: Sequence[torch.dtype], device: torch.device) -> list[ChildJob]:
    """Each one's name starts with its op and dtype."""
    jobs: list[ChildJob] = []
    kinds = set()
    for op in ops:
        jobs += (ChildJob(f"{op.name} {dtype_name(d)}", partial(check_op, op.name, d, device)) for d in dtypes)
        # Indexing belongs to the template, so one op of each kind stands for the rest.
        if device.type == "cuda" and type(op) not in kinds:
            kinds.add(type(op))
            name = f"{op.name} {dtype_name(dtypes[0])} over {HUGE} elements"
            jobs.append(ChildJob(name, partial(check_huge, op.name, dtypes[0], device), exclusive=True))
    return jobs


def processes_for(device: torch.device) -> int:
    """A GPU's checks wait on the compiler, so they share the host's cores. A CPU's use all cores already."""
    if device.type == "cpu":
        return 1
    room = require_backend(device).free_memory(device) // _MEMORY_PER_PROCESS
    return max(1, min(len(os.sched_getaffinity(0)) * 3 // 4, room, _MOST_PROCESSES))


def tally(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    """How many checks of each op have `passed`, and which have `failed` or were `skipped`."""
    others = {status: [o._asdict() for o in outcomes if o.status == status] for status in ("failed", "skipped")}
    return {"passed": Counter(outcome.op for outcome in outcomes if outcome.status == "passed"), **others}
