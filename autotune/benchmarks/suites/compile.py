"""The suite that times first calls. Its child processes import this, which must load no compiler."""

import os
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from unittest import mock

import torch

from foretune.autotune.benchmarks.compare import compiled
from foretune.autotune.benchmarks.harness import Bench, Case
from foretune.autotune.benchmarks.results import Chart, Finding, Row, Summary, suite
from foretune.autotune.processes.jobs import ChildJob, Ended, run_jobs
from foretune.autotune.verify.verifier import random_call
from foretune.kernels.errors import ForetuneError

# Inductor keeps its precompiled headers in the temporary folder, whatever its cache is set to.
_CACHES = ("FORETUNE_CACHE_DIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH", "TMPDIR")
_SIZES = [(1000 * 2**power,) for power in range(10)]
# The further ops show what a compile costs once the compiler is loaded, even if no new size needs one.
_PLAN = {"gelu": _SIZES, **dict.fromkeys(("silu", "mish", "erf"), _SIZES[:1])}


def _medians(rows: Sequence[Row]) -> Iterator[Finding]:
    # A process's first call also loads the compiler, so it is reported apart from the later compiles.
    for name, figure, some in (
        ("a process's first call, empty caches", "cold_s", [row for row in rows if row["is_first"]]),
        ("a later call that compiles, median", "cold_s", [r for r in rows if r["compiles"] and not r["is_first"]]),
        ("a process's first call, full caches", "warm_s", [row for row in rows if row["is_first"]]),
    ):
        yield from (times := list(Summary(name + ": {compiler}", figure, statistics.median, unit="seconds")(some)))
        if len(times) == 2:
            yield Finding(f"{name}: times quicker", times[1].value / times[0].value, "ratio", "the two above")


@suite(
    Chart(
        "cold_s", "Seconds for each first call, from empty caches", "{op} {shape}", "{compiler}", "{dtype}", None, True
    ),
    _medians,
    Summary("compiles in all", "compiles", sum, lambda row: row["compiler"] == "foretune", "count"),
    Summary(
        "compiles for a new size whose config was compiled",
        "compiles",
        sum,
        lambda r: r.get("new_config") == 0,
        "count",
    ),
    Summary("compiles with full caches", "warm_compiles", sum, unit="count"),
)
def compile(bench: Bench) -> Iterator[Row]:
    """What does a first call cost, with empty caches and with full ones, and does a new size compile?"""
    cases, seen = bench.cases(_PLAN, (torch.float16,)), set()
    for compiler in ["foretune", "torch.compile"] if bench.compiles else ["foretune"]:
        with tempfile.TemporaryDirectory(prefix="foretune-", ignore_cleanup_errors=True) as caches:
            job = ChildJob(compiler, partial(_first_calls, compiler, cases, bench.device, Path(caches)))
            with mock.patch.dict(os.environ, {name: tempfile.mkdtemp(dir=caches) for name in _CACHES}):
                cold, warm = _in_new_process(job, bench), _in_new_process(job, bench)
        for case, first, again in zip(cases, cold, warm, strict=True):
            row = {
                "compiler": compiler,
                **case.labels,
                **first,
                "warm_s": again["cold_s"],
                "is_first": case is cases[0],
            }
            if compiler == "foretune":
                kernel = (case.op, case.dtype, first["config"])
                row |= {"new_config": int(kernel not in seen), "warm_compiles": again["compiles"]}
                seen.add(kernel)
            yield row


def _in_new_process(job: ChildJob, bench: Bench) -> list[Row]:
    findings = [finding for _, finding in run_jobs([job], bench.imports)]
    if isinstance(end := findings[-1], Ended) and end.status != "done":
        raise ForetuneError(f"the first calls through {job.name} failed: {end.cause}")
    return [finding for finding in findings if isinstance(finding, dict)]


def _first_calls(compiler: str, cases: Sequence[Case], device: torch.device, caches: Path) -> Iterator[Row]:
    """A call counts as a compile if it adds a file to the caches."""
    synchronize = torch.get_device_module(device).synchronize
    for case in cases:
        inputs, found = random_call(case.op, case.dtype, case.stored, device).tensors, {}
        files = set(caches.rglob("*"))
        synchronize(device)
        start = time.perf_counter()
        if compiler == "foretune":
            kernel = Bench(device).kernel(case)
            case.on_tensors(kernel)(*inputs)
            found["config"] = str(kernel.config)
        else:
            compiled(case.reference, *inputs)
        synchronize(device)
        seconds = time.perf_counter() - start
        yield {"cold_s": seconds, "compiles": int(any(map(Path.is_file, set(caches.rglob("*")) - files))), **found}
