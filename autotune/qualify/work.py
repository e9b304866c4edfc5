"""What the child processes do. A job yields dicts for JSON, which add to or replace what it has found so far."""

import contextlib
import functools
import io
import json
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import torch

from foretune.autotune import cli
from foretune.autotune.benchmarks.harness import Bench, Case
from foretune.autotune.failures import failure_of
from foretune.autotune.qualify.progress import Found
from foretune.autotune.selftest.checks import Outcome
from foretune.autotune.selftest.run import tally
from foretune.autotune.verify.verifier import Verifier, make_case
from foretune.kernels.config import Config
from foretune.kernels.configs.workload import add_to_workload
from foretune.kernels.errors import ForetuneError
from foretune.kernels.ops.activations import ACTIVATIONS
from foretune.kernels.problem import Problem

# One config's job follows another's in the same process, which spares a timer and a reference for each.
_bench, _reference = functools.cache(Bench), functools.lru_cache(maxsize=1)(make_case)


def foretune(*argv: str) -> Found:
    """The JSON of a command, which runs in this process to spare an import of torch."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = cli.main([argv[0], "--json", *argv[1:]])
    found: Found = json.loads(output.getvalue() or "{}")
    if status:
        results = (result for file in found.get("files", ()) for result in file["results"])
        causes = (f"{result['op']}: {result['cause']}" for result in results if "cause" in result)
        raise ForetuneError("; ".join([f"`foretune {argv[0]}` exited with status {status}", *causes]))
    return found


def check(checks: Callable[[], Iterable[object]]) -> Iterator[object]:
    outcomes = []
    for finding in checks():
        if isinstance(finding, Outcome):
            outcomes.append(finding)
            finding = (found := tally(outcomes)) | ({"status": "failed"} if found["failed"] else {})
        yield finding


def compile_configs(case: Case, configs: Sequence[Config], device: torch.device) -> Iterator[Found]:
    """Fill the disk cache with all that tuning these configs will launch."""
    probes = Verifier(*case, device, _bench(device).model.units).shapes
    _bench(device).backend.screen(*case, configs, device, probes)
    return iter(())


def tune(cases: Sequence[Case], scratch: Path, options: Sequence[str], deadline: float) -> Iterator[Found]:
    """Under a budget the tuner first gives every problem a coarse entry, and a later run goes on from those."""
    # It spends a short budget on what is called most, and the goal is the activations'.
    calls = {Problem(c.op.name, c.labels["dtype"], c.shape): 1000 if c.op.name in ACTIVATIONS else 1 for c in cases}
    (workload := scratch / "workload.json").unlink(missing_ok=True)
    add_to_workload(workload, calls)
    budget = f"--budget={max(deadline - time.monotonic(), 1):.0f}s"
    if any(foretune("tune", f"--workload={workload}", budget, *options)["files"][0]["left"].values()):
        yield {"status": "out of time"}


def measure(case: Case, options: Sequence[str]) -> Iterator[Found]:
    selection = (f"--{name}={value}" for name, value in case.labels.items())
    yield {"row": foretune("bench", "activations", *selection, *options)["rows"][0]}


def time_config(case: Case, config: Config, device: torch.device) -> Iterator[Found]:
    """Check and time one config. One that fails is left with no time, even if it takes the process with it."""
    bench, reference = _bench(device), _reference(*case, device)
    yield {"problem": str(case), "config": config.as_dict()}
    try:
        reference.check(bench.kernel(case, config).call)
        samples = bench.time({config: (bench.call(case, config), reference.call.tensors)})[config].samples
    except Exception as error:
        if (failure := failure_of(error)).spoils_process:
            raise
        yield {"cause": str(failure)}
    else:
        yield {"time_ms": statistics.fmean(samples) / 1e3, "stdev_ms": statistics.stdev(samples) / 1e3}
