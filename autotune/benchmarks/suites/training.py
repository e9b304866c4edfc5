"""The suite that times a training step."""

import math
from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from foretune.autotune.benchmarks.harness import Bench, Case, Function
from foretune.autotune.benchmarks.results import Chart, Row, Summary, suite, versus
from foretune.autotune.benchmarks.steps import Step, time_steps, timed
from foretune.kernels.dispatch.functional import bias_add
from foretune.kernels.dtypes import dtype_name
from foretune.kernels.errors import ForetuneError
from foretune.kernels.ops import get_op

_INPUT, _WEIGHT, _OUTPUT = (32, 16, 28, 28), (32, 16, 3, 3), (32, 32, 14, 14)
_REPLAYS = 5


@suite(
    Chart("vs_torch", "A training step's speed over eager torch", "{step}"),
    Summary("{dtype} {step} over eager torch", "vs_torch", where=lambda row: "replay" not in row["step"]),
    Summary("{dtype} replay over eager torch", "vs_torch", where=lambda row: "replay" in row["step"]),
    Summary(
        "largest relative difference from torch's loss",
        lambda row: abs(row["loss"] / row["torch_loss"] - 1),
        max,
        lambda row: "loss" in row,
        "count",
    ),
)
def training(bench: Bench) -> Iterator[Row]:
    """What do our bias add and relu do to a training step, the first time and once it is warm?"""
    for dtype in bench.dtypes or (torch.float32,):
        trainer, name = partial(_trainer, bench.device, dtype), dtype_name(dtype)
        trainer(None)()  # What the convolution and Adam set up once is charged to neither side.
        ours, theirs = trainer(_our_kernel(bench, dtype)), trainer(None)
        for step in ("first", *(f"replay {number + 1}" for number in range(_REPLAYS))):
            (time_us, result), (torch_us, torch_result) = timed(ours), timed(theirs)
            loss, torch_loss = result.item(), torch_result.item()
            # A loss is rounded to the dtype, and so are the weights that the earlier steps left.
            if not math.isclose(loss, torch_loss, rel_tol=max(1e-5, 2 * torch.finfo(dtype).eps)):
                raise ForetuneError(f"{name}, {step}: the loss is {loss}, and torch's is {torch_loss}")
            times = {"time_us": time_us, "torch_us": torch_us, "vs_torch": torch_us / time_us}
            yield {"dtype": name, "step": step, **times, "loss": loss, "torch_loss": torch_loss}
        for step, own in (("steady", ours), ("ordinary call", trainer(partial(bias_add, activation="relu")))):
            own()
            timings = time_steps({"ours": own, "torch": theirs}, bench.rounds)
            yield {"dtype": name, "step": step, **versus(*timings.values())}


def _our_kernel(bench: Bench, dtype: torch.dtype) -> Function:
    """With the config in force given explicitly, since an ordinary call this small may go to torch."""
    op, shapes = get_op("bias_add_relu"), (_OUTPUT, (_OUTPUT[1], 1, 1))
    arrangement = op.arrange(tuple(torch.empty(shape, device="meta") for shape in shapes), ())
    assert arrangement is not None
    return bench.kernel(Case(op, dtype, arrangement.shape))


def _trainer(device: torch.device, dtype: torch.dtype, bias_add_relu: Function | None) -> Step:
    """A function that takes one step and returns the loss. Every trainer starts from the same numbers."""
    generator = torch.Generator().manual_seed(0)
    scales = ((_INPUT, 1), (_OUTPUT, 1), (_WEIGHT, 0.1), (_WEIGHT[:1], 0.1))
    x, target, weight, bias = ((torch.randn(shape, generator=generator) * by).to(device, dtype) for shape, by in scales)
    # Adam's usual epsilon is zero in float16.
    epsilon = 1e-3 if dtype == torch.float16 else 1e-8
    optimizer = torch.optim.Adam([weight.requires_grad_(), bias.requires_grad_()], eps=epsilon)

    def step() -> Tensor:
        optimizer.zero_grad()
        y = F.conv2d(x, weight, None if bias_add_relu else bias, stride=2, padding=1)
        loss = F.mse_loss(bias_add_relu(y, bias.view(-1, 1, 1)) if bias_add_relu else F.relu(y), target)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step
