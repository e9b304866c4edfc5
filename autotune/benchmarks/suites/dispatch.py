"""What does a call cost the host, in nanoseconds?"""

from collections.abc import Iterator, Sequence
from unittest import mock

import torch
from torch import Tensor

from foretune.autotune.benchmarks.cases import Case
from foretune.autotune.benchmarks.compare import SharedInputs
from foretune.autotune.benchmarks.harness import Bench, Timed
from foretune.autotune.benchmarks.results import Chart, Row, SummaryFigure, average, by_labels, highest, lowest
from foretune.autotune.measure.timing import Timing
from foretune.kernels.factory import forget_plans
from foretune.kernels.ops.activations import ACTIVATIONS, relu

_PLAN = dict.fromkeys(ACTIVATIONS, ((4096,),))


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


def summarise(rows: Sequence[Row]) -> Iterator[SummaryFigure]:
    whole = [row for row in rows if "vs_torch" in row.figures]
    for dtype, group in by_labels(whole, "dtype").items():
        costs = [r.with_figures(cost=1 / r.figures["vs_torch"]) for r in group if r.labels["op"] == "relu"]
        yield from highest(f"{dtype} relu, time over F.relu's (lower is better)", costs, "cost")
        yield from average(f"{dtype} whole calls over torch: geometric mean", group, "vs_torch")
        yield from lowest(f"{dtype} whole calls over torch: worst case", group, "vs_torch")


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


def _empty_kernel(out: Tensor, tensors: object, scalars: object) -> None:
    pass


def _row(name: str, case: Case, timing: Timing) -> Row:
    return Row({"call": name, **case.labels}, {"time_ns": timing.median * 1e3, "spread": timing.spread})
