"""What do our bias add and relu do to a training step, the first time and once it is warm?"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from foretune.autotune.benchmarks.cases import Case
from foretune.autotune.benchmarks.end_to_end import Step, beside_torch, timed
from foretune.autotune.benchmarks.harness import Bench
from foretune.autotune.benchmarks.results import Chart, Row, SummaryFigure, average, by_labels, highest
from foretune.kernels.dispatch.functional import bias_add
from foretune.kernels.dtypes import dtype_name
from foretune.kernels.errors import ForetuneError
from foretune.kernels.factory import Kernel
from foretune.kernels.ops import get_op

BATCH, CHANNELS_IN, CHANNELS_OUT, SIDE, KERNEL, STRIDE, PADDING = 32, 16, 32, 28, 3, 2, 1
OUT_SHAPE = (BATCH, CHANNELS_OUT, *[(SIDE + 2 * PADDING - KERNEL) // STRIDE + 1] * 2)
REPLAYS = 5

Layer = Callable[[Tensor, Tensor, Tensor], Tensor]


def in_torch(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.relu(F.conv2d(x, weight, bias, STRIDE, PADDING))


def _fused(bias_add_relu: Callable[[Tensor, Tensor], Tensor]) -> Layer:
    return lambda x, weight, bias: bias_add_relu(F.conv2d(x, weight, None, STRIDE, PADDING), bias.view(-1, 1, 1))


def _our_kernel(bench: Bench, dtype: torch.dtype) -> Kernel:
    """With the config in force given explicitly, since an ordinary call this small may go to torch."""
    op = get_op("bias_add_relu")
    tensors = torch.empty(OUT_SHAPE, device="meta"), torch.empty(CHANNELS_OUT, 1, 1, device="meta")
    arrangement = op.arrange(tensors, ())
    assert arrangement is not None
    return bench.kernel(Case(op, dtype, arrangement.shape))


def measure(bench: Bench) -> Iterator[Row]:
    for dtype in bench.selection.dtypes or (torch.float32,):
        trainer = functools.partial(_trainer, dtype=dtype, device=bench.device)
        # What the convolution and Adam set up once is charged to neither side.
        trainer(in_torch)()
        ours, theirs = trainer(_fused(_our_kernel(bench, dtype))), trainer(in_torch)
        for number in range(1 + REPLAYS):
            step = f"replay {number}" if number else "first"
            (time_us, result), (torch_us, torch_result) = timed(ours), timed(theirs)
            loss, torch_loss = result.item(), torch_result.item()
            # A loss is rounded to the dtype, and so are the weights that the earlier steps left.
            if not math.isclose(loss, torch_loss, rel_tol=max(1e-5, 2 * torch.finfo(dtype).eps)):
                raise ForetuneError(f"{dtype_name(dtype)}, {step}: the loss is {loss}, and torch's is {torch_loss}")
            figures = {"time_us": time_us, "torch_us": torch_us, "vs_torch": torch_us / time_us}
            yield Row({"dtype": dtype_name(dtype), "step": step}, figures | {"loss": loss, "torch_loss": torch_loss})
        yield Row({"dtype": dtype_name(dtype), "step": "steady"}, beside_torch(ours, theirs, bench.rounds))
        ordinary = trainer(_fused(functools.partial(bias_add, activation="relu")))
        ordinary()
        yield Row(
            {"dtype": dtype_name(dtype), "step": "ordinary call"},
            beside_torch(ordinary, theirs, bench.rounds),
        )


def summarise(rows: Sequence[Row]) -> Iterator[SummaryFigure]:
    for dtype, group in by_labels(rows, "dtype").items():
        for kind in ("first", "replay", "steady", "ordinary call"):
            steps = [row for row in group if row.labels["step"].startswith(kind)]
            yield from average(f"{dtype} {kind} over eager torch", steps, "vs_torch")
    gaps = [
        row.with_figures(gap=abs(row.figures["loss"] / row.figures["torch_loss"] - 1))
        for row in rows
        if "loss" in row.figures
    ]
    yield from highest("largest relative difference from torch's loss", gaps, "gap", "count")


def chart(rows: Sequence[Row]) -> Chart:
    return Chart("vs_torch", "A training step's speed over eager torch", ("step",))


def _trainer(layer: Layer, dtype: torch.dtype, device: torch.device) -> Step:
    """A function that takes one step and returns the loss. Every trainer starts from the same numbers."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int, scale: float = 1.0) -> Tensor:
        return (torch.randn(shape, generator=generator) * scale).to(device, dtype)

    x, target = random(BATCH, CHANNELS_IN, SIDE, SIDE), random(*OUT_SHAPE)
    weight = random(CHANNELS_OUT, CHANNELS_IN, KERNEL, KERNEL, scale=0.1).requires_grad_()
    bias = random(CHANNELS_OUT, scale=0.1).requires_grad_()
    # Adam's usual epsilon is zero in float16.
    optimizer = torch.optim.Adam([weight, bias], eps=1e-3 if dtype == torch.float16 else 1e-8)

    def step() -> Tensor:
        optimizer.zero_grad()
        loss = F.mse_loss(layer(x, weight, bias), target)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step
