"""What the child processes do. A job yields dicts for JSON, which add to or replace what it has found so far."""

import contextlib
import functools
import io
import json
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from foretune.autotune import cli
from foretune.autotune.benchmarks.cases import Case
from foretune.autotune.benchmarks.compare import Contender, compare
from foretune.autotune.benchmarks.harness import Bench
from foretune.autotune.failures import failure_of
from foretune.autotune.selftest.checks import Outcome
from foretune.autotune.selftest.run import Tally
from foretune.autotune.verify.verifier import OpCase, Verifier, make_case
from foretune.kernels.backends import require_backend
from foretune.kernels.config import Config
from foretune.kernels.configs.workload import add_to_workload
from foretune.kernels.dtypes import parse_dtype
from foretune.kernels.errors import ForetuneError
from foretune.kernels.ops import get_op
from foretune.kernels.problem import Problem

Found = dict[str, Any]


def tally(checks: Callable[[], Iterable[object]]) -> Iterator[object]:
    so_far = Tally()
    for finding in checks():
        if isinstance(finding, Outcome):
            so_far.add(finding)
            yield so_far.as_json()
        else:
            yield finding


def compile_configs(problem: Problem, configs: Sequence[Config], device: torch.device) -> Iterator[Found]:
    """Fill the disk cache with all that tuning these configs will launch."""
    case, bench = _case(problem), _bench(device)
    probes = Verifier(case.op, case.dtype, case.stored, device, bench.model.units).shapes
    bench.backend.screen(case.op, case.dtype, case.stored, configs, device, probes)
    return iter(())


def tune(calls: Mapping[Problem, int], workload: Path, options: Sequence[str], deadline: float) -> Iterator[Found]:
    """Under a budget the tuner first gives every problem a coarse entry, and a later run goes on from those."""
    workload.unlink(missing_ok=True)
    add_to_workload(workload, calls)
    budget = f"{max(deadline - time.monotonic(), 1):.0f}s"
    (file,) = json.loads(foretune("tune", "--json", "--workload", str(workload), "--budget", budget, *options))["files"]
    yield {"is_cut_short": any(file["left"].values())}


def foretune(*argv: str) -> str:
    """The output of a command, which runs in this process to spare an import of torch."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = cli.main(argv)
    if status:
        causes = []
        with contextlib.suppress(ValueError):
            results = (result for file in json.loads(output.getvalue())["files"] for result in file["results"])
            causes = [f"{result['op']}: {result['cause']}" for result in results if "cause" in result]
        raise ForetuneError("; ".join([f"`foretune {argv[0]}` exited with status {status}", *causes]))
    return output.getvalue()


def measure(problem: Problem, device: torch.device, rivals: bool) -> Iterator[Found]:
    """The config in force beside a copy and eager torch, and with `rivals` beside `torch.compile`."""
    (row,) = compare(_bench(device), [Contender(_case(problem))], rivals)
    yield asdict(row)


def time_config(problem: Problem, device: torch.device, config: Config) -> Iterator[Found]:
    """Check and time one config. One that fails is left with no time, even if it takes the process with it."""
    case, bench, check = _case(problem), _bench(device), _check(problem, device)
    yield {"problem": str(case), "config": config.as_dict()}
    try:
        check.check(bench.kernel(case, config).call)
        samples = bench.time({config: (bench.call(case, config), check.call.tensors)})[config].samples
    except Exception as error:
        if (failure := failure_of(error)).spoils_process:
            raise
        yield {"failure": str(failure)}
    else:
        yield {"time_ms": statistics.fmean(samples) / 1e3, "stdev_ms": statistics.stdev(samples) / 1e3}


def _case(problem: Problem) -> Case:
    return Case(get_op(problem.op), parse_dtype(problem.dtype), problem.shape)


@functools.cache
def _bench(device: torch.device) -> Bench:
    return Bench(device, require_backend(device).timer(device))


@functools.lru_cache(maxsize=1)
def _check(problem: Problem, device: torch.device) -> OpCase:
    return make_case(get_op(problem.op), parse_dtype(problem.dtype), problem.shape, device)
