"""Timing whole steps of a model by the wall clock, so that a GPU's figure counts the host's work too."""

import random
import time
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from foretune.autotune.measure.timing import Timing, interleave
from foretune.kernels.backends.base import Sampler

Step = Callable[[], Tensor]

# Quick steps get more rounds, which they need for a gap of a few percent to show.
_ROUND_US, _MOST_REPEATS = 400_000, 20
# Steps of seconds even out the noise by themselves.
_MOST_US, _FEWEST_ROUNDS = 30_000_000, 5
# A longer step hardly feels what ran before it.
_SETTLED_US = 100_000
# CPython keeps frames in chunks of 16 KiB, and from 3.11 may map and unmap one at each call across a chunk's end. At
# a few depths of the stack that slows a step by a third or more. This many small frames fill a chunk.
_DEPTHS = 192


def timed(step: Step) -> tuple[float, Tensor]:
    """One step's microseconds, until its device has finished, and its result."""
    started = time.perf_counter_ns()
    result = step()
    if result.is_cuda:
        torch.cuda.synchronize(result.device)
    return (time.perf_counter_ns() - started) / 1e3, result


def time_steps(steps: Mapping[str, Step], rounds: int) -> dict[str, Timing]:
    """Steps that have all run before, in about `rounds` interleaved rounds, each at its own depth of the stack."""
    first = {name: timed(step)[0] for name, step in steps.items()}

    def sampler(name: str) -> Sampler:
        depths = random.Random(0)

        def sample(depth: int) -> float:
            if depth:
                return sample(depth - 1)
            # Another runtime's threads may still be spinning, and this one's asleep.
            if len(steps) > 2 and first[name] < _SETTLED_US:
                steps[name]()
            return timed(steps[name])[0]

        return lambda: sample(depths.randrange(_DEPTHS))

    round_us = sum(first.values())
    repeats = min(max(int(_ROUND_US / round_us), 1), _MOST_REPEATS)
    affordable = max(int(_MOST_US / round_us), _FEWEST_ROUNDS)
    return interleave({name: sampler(name) for name in steps}, min(rounds * repeats, affordable))
