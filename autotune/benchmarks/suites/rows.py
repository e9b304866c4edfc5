"""What do softmax, the norms and cross-entropy gain by reading each row from memory once?"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from foretune.autotune.benchmarks.compare import SharedInputs
from foretune.autotune.benchmarks.harness import Bench, Timed
from foretune.autotune.benchmarks.memory import peak_tensor_bytes
from foretune.autotune.benchmarks.results import Chart, Row, SummaryFigure, average, highest, lowest
from foretune.autotune.benchmarks.rival import compiled
from foretune.kernels.ops import row_ops
from foretune.kernels.ops.geometry import Tensors, as_tuple

_OPS = ("softmax", "log_softmax", "layer_norm", "rms_norm", "add_rms_norm", "cross_entropy")
_PLAN = dict.fromkeys(_OPS, ((4096, 1024), (64, 32000)))


def measure(bench: Bench) -> Iterator[Row]:
    for case in bench.cases(bench.filling(_PLAN)):
        shared = SharedInputs([case], bench.device)
        inputs, ours, eager = shared.inputs(case), bench.call(case), case.on_tensors(case.op.reference)
        sides = {"ours": ours, "torch": eager}
        if bench.rivals:
            sides["compiled"] = compiled(eager)
            sides["compiled"](*inputs)  # A timer would take the compile for a slow call.
        calls: dict[tuple[str, str], Timed] = {
            (how, side): (call, inputs) for how in ("alone", "read") for side, call in sides.items()
        }
        calls["alone", "copy"] = shared.copy(case)
        if case.op.rule:
            grads = tuple(map(torch.ones_like, as_tuple(eager(*inputs))))
            calls |= {("step", side): (_step(sides[side], len(grads)), (*grads, *inputs)) for side in ("ours", "torch")}
        timings = bench.time(calls, alone=[name for name in calls if name[0] != "read"])
        gains = {name: timing.over(timings[name[0], "ours"]).median for name, timing in timings.items()}
        own, rivals = timings["alone", "ours"], list(sides)[1:]
        figures = {"time_us": own.median, "spread": own.spread, "of_copy": gains["alone", "copy"]}
        figures |= {f"vs_{side}": gains["alone", side] for side in rivals}
        figures["vs_best"] = min(gains["alone", side] for side in rivals)
        figures["vs_best_with_read"] = min(gains["read", side] for side in rivals)
        if case.op.rule:
            figures["vs_torch_both_passes"] = gains["step", "torch"]
        if case.op is row_ops.cross_entropy:
            figures["peak"] = _peak(*calls["step", "ours"])
        details = {"config": bench.choice(case).config.as_dict(), "source": bench.choice(case).source}
        yield Row(case.labels, figures, details)


def _step(function: Callable[..., Any], results: int) -> Callable[..., object]:
    """Forward and backward, as a function of the results' gradients and then the inputs."""

    def step(*tensors: Tensor) -> object:
        inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in tensors[results:]]
        with torch.enable_grad():
            return torch.autograd.grad(function(*inputs), [x for x in inputs if x.requires_grad], tensors[:results])

    return step


def _peak(step: Callable[..., object], tensors: Tensors) -> float:
    """The memory of the first input and all that both passes allocate, over that of the input and its gradient."""
    size = max(x.nbytes for x in tensors)
    return (size + peak_tensor_bytes(functools.partial(step, *tensors), tensors[0].device)) / (2 * size)


def summarise(rows: Sequence[Row]) -> Iterator[SummaryFigure]:
    rival = "the faster of eager and torch.compile" if any("vs_compiled" in row.figures for row in rows) else "eager"
    yield from average(f"forward alone over {rival}, geometric mean", rows, "vs_best")
    yield from lowest(f"forward and one read over {rival}, worst case", rows, "vs_best_with_read")
    yield from average("forward and backward over eager, geometric mean", rows, "vs_torch_both_passes")
    yield from highest("peak memory of cross_entropy over its logits and their gradient", rows, "peak")


def chart(rows: Sequence[Row]) -> Chart:
    return Chart("vs_best", "Speed-up over the fastest rival", ("op", "shape"), logarithmic=True)
