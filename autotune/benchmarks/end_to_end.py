"""Timing whole steps of a model by the wall clock, so that a GPU's figure counts the host's work too."""

import time
from collections.abc import Callable

import torch
from torch import Tensor

from foretune.autotune.measure.timing import interleave

Step = Callable[[], Tensor]

# Quick steps get more rounds, which they need for a gap of a few percent to show.
_ROUND_US, _MOST_REPEATS = 400_000, 20


def timed(step: Step) -> tuple[float, Tensor]:
    """One step's microseconds, until its device has finished, and its result."""
    started = time.perf_counter_ns()
    result = step()
    if result.is_cuda:
        torch.cuda.synchronize(result.device)
    return (time.perf_counter_ns() - started) / 1e3, result


def beside_torch(ours: Step, theirs: Step, rounds: int) -> dict[str, float]:
    """A row's figures for two steps that have both run before, from at least `rounds` interleaved rounds."""
    repeats = int(_ROUND_US / (timed(ours)[0] + timed(theirs)[0]))
    samplers = {"ours": lambda: timed(ours)[0], "torch": lambda: timed(theirs)[0]}
    timings = interleave(samplers, rounds * min(max(repeats, 1), _MOST_REPEATS))
    return {
        "time_us": timings["ours"].median,
        "spread": timings["ours"].spread,
        "torch_us": timings["torch"].median,
        "vs_torch": timings["torch"].over(timings["ours"]).median,
    }
