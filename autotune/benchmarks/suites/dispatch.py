"""What does a call cost the host, in nanoseconds?"""

import itertools
import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from unittest import mock

import torch
from torch import Tensor

from foretune.autotune.benchmarks.cases import Case, Plan
from foretune.autotune.benchmarks.compare import SharedInputs
from foretune.autotune.benchmarks.harness import Bench, Timed
from foretune.autotune.benchmarks.results import Chart, Row, SummaryFigure, average, by_labels, highest, lowest
from foretune.autotune.measure.timing import Timing
from foretune.kernels.factory import forget_plans
from foretune.kernels.ops.activations import ACTIVATIONS, relu
from foretune.kernels.ops.geometry import Tensors

_PLAN = dict.fromkeys(ACTIVATIONS, ((4096,),))

# The first two axes of these change from call to call.
_CHANGING_PLAN: Plan = {"relu": [(1,)], "bias_add": [(1, 1)], "sum": [(1, 1, 1)], "linear": [(1, 1, 64)]}
_ROWS, _COLUMNS = range(1, 101), range(16, 961, 16)
_CALLS, _CALLS_PER_TURN = 25_000, 500
_CHANGING = "changing"


class _Plain:
    def run(self, x: Tensor) -> Tensor:
        return x


class _Forwarding(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.plain = _Plain()

    def forward(self, x: Tensor) -> Tensor:
        return self.plain.run(x)


def measure(bench: Bench) -> Iterator[Row]:
    cases = bench.cases(_PLAN, (torch.float16,))
    if cases:
        yield from _overheads(bench, Case(relu, cases[0].dtype, (4096,)))
    for case in cases:
        inputs = SharedInputs([case], bench.device).inputs(case)
        ours = bench.call(case)
        name = f"{'foretune.' if bench.public_function(case) else 'Kernel of '}{case.op.name}"
        calls = {"ours": (ours, inputs), "torch": (case.on_tensors(case.op.reference), inputs)}
        timings = bench.time(calls, on_host=True)
        yield _row(name, case, timings["ours"]).with_figures(
            torch_ns=timings["torch"].median * 1e3,
            gb_per_s=case.traffic / timings["ours"].median / 1e3,
            gflop_per_s=case.op.flops(case.stored) / timings["ours"].median / 1e3,
            vs_torch=timings["torch"].over(timings["ours"]).median,
        )
    if not bench.selection.shapes:
        for case in bench.cases(_CHANGING_PLAN, (torch.float32,)):
            yield _with_changing_shapes(bench, case)


def summarise(rows: Sequence[Row]) -> Iterator[SummaryFigure]:
    changing = [row for row in rows if row.labels["shape"] == _CHANGING]
    whole = [row for row in rows if "vs_torch" in row.figures and row not in changing]
    for dtype, group in by_labels(whole, "dtype").items():
        costs = [r.with_figures(cost=1 / r.figures["vs_torch"]) for r in group if r.labels["op"] == "relu"]
        yield from highest(f"{dtype} relu, time over F.relu's (lower is better)", costs, "cost")
        yield from average(f"{dtype} whole calls over torch: geometric mean", group, "vs_torch")
        yield from lowest(f"{dtype} whole calls over torch: worst case", group, "vs_torch")
    costs = [r.with_figures(cost=1 / r.figures["vs_torch"], slowest=r.figures["slowest_us"] / 1e6) for r in changing]
    yield from highest("changing shapes, mean time over torch's (lower is better): worst case", costs, "cost")
    yield from highest("changing shapes, slowest call", costs, "slowest", "seconds")


def chart(rows: Sequence[Row]) -> Chart:
    return Chart("time_ns", "Nanoseconds per call", ("call",), panels=("shape",), parity=None)


def _overheads(bench: Bench, case: Case) -> list[Row]:
    inputs = SharedInputs([case], bench.device).inputs(case)
    calls: dict[str, Timed] = {
        "a bound method": (_Plain().run, inputs),
        "an nn.Module that forwards to it": (_Forwarding(), inputs),
        "torch.empty_like": (torch.empty_like, inputs),
    }
    # The whole path of a call, allocation included, but for the launch.
    with mock.patch.object(bench.backend.template(relu), "prepare", return_value=_empty_kernel):
        try:
            forget_plans()
            calls["dispatch around an empty kernel"] = bench.call(case), inputs
            timings = bench.time(calls, on_host=True)
        finally:
            forget_plans()
    rows = [_row(name, case, timing) for name, timing in timings.items()]
    return [Row({**row.labels, "op": ""}, row.figures) for row in rows]


def _with_changing_shapes(bench: Bench, case: Case) -> Row:
    """A user's calls, the first of each shape included. Each is timed alone, since a median would hide the pauses."""
    shapes = [(*sizes, *case.stored[2:]) for sizes in itertools.product(_ROWS, _COLUMNS)]
    examples = [case.op.example(shape).shapes for shape in shapes]
    pools = [torch.randn(math.prod(shape), device=bench.device).to(case.dtype) for shape in examples[-1]]
    inputs = [
        tuple(pool[: math.prod(shape)].view(shape) for pool, shape in zip(pools, example, strict=True))
        for example in examples
    ]
    functions = {"ours": case.as_users_call(bench.ordinary_function(case)), "torch": case.on_tensors(case.op.reference)}
    for function in functions.values():
        _each_time(function, inputs)  # Compiles every variant.
    forget_plans()
    calls = random.Random(0).sample(list(itertools.islice(itertools.cycle(inputs), _CALLS)), _CALLS)
    times: dict[str, list[int]] = {name: [] for name in functions}
    for start in range(0, _CALLS, _CALLS_PER_TURN):
        for name, function in functions.items():
            times[name] += _each_time(function, calls[start : start + _CALLS_PER_TURN])
    forget_plans()
    ours, torchs = sum(times["ours"]) / _CALLS, sum(times["torch"]) / _CALLS
    return Row(
        {"call": f"{case.op.name}, {_CALLS} calls over {len(shapes)} shapes", **case.labels, "shape": _CHANGING},
        {"time_ns": ours, "torch_ns": torchs, "vs_torch": torchs / ours, "slowest_us": max(times["ours"]) / 1e3},
    )


def _each_time(function: Callable[..., Tensor], calls: Sequence[Tensors]) -> list[int]:
    times = []
    for tensors in calls:
        started = time.perf_counter_ns()
        function(*tensors)
        times.append(time.perf_counter_ns() - started)
    return times


def _empty_kernel(out: Tensor, tensors: object, scalars: object) -> None:
    pass


def _row(name: str, case: Case, timing: Timing) -> Row:
    return Row({"call": name, **case.labels}, {"time_ns": timing.median * 1e3, "spread": timing.spread})
