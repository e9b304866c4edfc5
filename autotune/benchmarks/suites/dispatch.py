"""The suite that times the host's part of a call."""

import itertools
import math
import random
import time
from collections.abc import Iterator, Sequence
from unittest import mock

import torch
from torch import Tensor

from foretune.autotune.benchmarks.compare import SharedMemory, rates
from foretune.autotune.benchmarks.harness import Bench, Case, Function, Plan, Timed, ordinary_call
from foretune.autotune.benchmarks.results import Chart, Row, Summary, mean_and_worst, suite
from foretune.autotune.measure.timing import Timing
from foretune.kernels.factory import forget_plans
from foretune.kernels.ops.activations import ACTIVATIONS, relu
from foretune.kernels.ops.geometry import Tensors

_PLAN = dict.fromkeys(ACTIVATIONS, ((4096,),))
# The first two axes of these change from call to call.
_CHANGING_PLAN: Plan = {"relu": [(1,)], "bias_add": [(1, 1)], "sum": [(1, 1, 1)], "linear": [(1, 1, 64)]}
_ROWS, _COLUMNS = range(1, 101), range(16, 961, 16)
_CALLS, _CALLS_PER_TURN = 25_000, 500


class _Plain:
    def run(self, x: Tensor) -> Tensor:
        return x


class _Forwarding(torch.nn.Module):
    plain = _Plain()

    def forward(self, x: Tensor) -> Tensor:
        return self.plain.run(x)


def _cost(row: Row) -> float:
    return 1 / float(row["vs_torch"])


def _changes(row: Row) -> bool:
    return "slowest_us" in row


@suite(
    Chart("time_ns", "Nanoseconds per call", "{call}", panels="{shape}", parity=None),
    Summary(
        "{dtype} relu, time over F.relu's (lower is better)",
        _cost,
        max,
        lambda row: row["op"] == "relu" and not _changes(row),
    ),
    *mean_and_worst("{dtype} whole calls over torch:", "vs_torch", lambda row: not _changes(row)),
    Summary("changing shapes, mean time over torch's (lower is better): worst case", _cost, max, _changes),
    Summary("changing shapes, slowest call", lambda row: row["slowest_us"] / 1e6, max, _changes, "seconds"),
)
def dispatch(bench: Bench) -> Iterator[Row]:
    """What does a call cost the host, in nanoseconds?"""
    cases = bench.cases(_PLAN, (torch.float16,))
    yield from _overheads(bench, Case(relu, cases[0].dtype, (4096,)))
    for case in cases:
        inputs = SharedMemory(bench.device, case).inputs(case)
        calls = {"ours": (bench.call(case), inputs), "torch": (case.reference, inputs)}
        ours, torchs = bench.time(calls, on_host=True).values()
        row = _row(f"{'foretune.' if bench.public_function(case) else 'Kernel of '}{case.op.name}", case, ours)
        yield row | {"torch_ns": torchs.median * 1e3, "vs_torch": torchs.over(ours).median} | rates(case, ours.median)
    if not bench.shapes:
        yield from (_with_changing_shapes(bench, case) for case in bench.cases(_CHANGING_PLAN, (torch.float32,)))


def _overheads(bench: Bench, case: Case) -> list[Row]:
    inputs = SharedMemory(bench.device, case).inputs(case)
    calls: dict[str, Timed] = {
        "a bound method": (_Plain().run, inputs),
        "an nn.Module that forwards to it": (_Forwarding(), inputs),
        "torch.empty_like": (torch.empty_like, inputs),
    }
    # The whole path of a call, allocation included, but for the launch.
    with mock.patch.object(bench.backend.template(relu), "prepare", return_value=lambda out, tensors, scalars: None):
        try:
            forget_plans()
            calls["dispatch around an empty kernel"] = bench.call(case), inputs
            return [_row(name, case, timing) | {"op": ""} for name, timing in bench.time(calls, on_host=True).items()]
        finally:
            forget_plans()


def _with_changing_shapes(bench: Bench, case: Case) -> Row:
    """A user's calls, the first of each shape included. Each is timed alone, since a median would hide the pauses."""
    examples = [case.op.example((*sizes, *case.stored[2:])).shapes for sizes in itertools.product(_ROWS, _COLUMNS)]
    pools = [torch.randn(math.prod(shape), device=bench.device).to(case.dtype) for shape in examples[-1]]
    inputs = [
        tuple(pool[: math.prod(shape)].view(shape) for pool, shape in zip(pools, example, strict=True))
        for example in examples
    ]
    sides: dict[Function, list[int]] = {ordinary_call(case): [], case.reference: []}
    for function in sides:
        _each_time(function, inputs)  # Compiles every variant.
    forget_plans()
    calls = random.Random(0).sample(list(itertools.islice(itertools.cycle(inputs), _CALLS)), _CALLS)
    for start in range(0, _CALLS, _CALLS_PER_TURN):
        for function, times in sides.items():
            times += _each_time(function, calls[start : start + _CALLS_PER_TURN])
    forget_plans()
    ours, torchs = sides.values()
    labels = {"call": f"{case.op.name}, {_CALLS} calls over {len(inputs)} shapes", **case.labels, "shape": "changing"}
    means = {"time_ns": sum(ours) / _CALLS, "torch_ns": sum(torchs) / _CALLS, "vs_torch": sum(torchs) / sum(ours)}
    return {**labels, **means, "slowest_us": max(ours) / 1e3}


def _each_time(function: Function, calls: Sequence[Tensors]) -> list[int]:
    times = []
    for tensors in calls:
        started = time.perf_counter_ns()
        function(*tensors)
        times.append(time.perf_counter_ns() - started)
    return times


def _row(name: str, case: Case, timing: Timing) -> Row:
    return {"call": name, **case.labels, "time_ns": timing.median * 1e3, "spread": timing.spread}
