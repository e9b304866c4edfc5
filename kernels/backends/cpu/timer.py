"""Timing on the CPU: the wall time of a whole call, and of the next op's read of its result."""

import time
from collections.abc import Callable, Sequence

from torch import Tensor

from foretune.kernels.backends.base import Sampler, Timer
from foretune.kernels.ops.geometry import Tensors, as_tuple

# Long enough for the clock, and short enough that most samples see no interruption.
_SAMPLE_NS = 300_000
# A small model's weights, which is more than a processor's caches hold. No model has more layers than this.
_COLD_BYTES, _MOST_COPIES = 2**28, 512


class WallTimer(Timer):
    def sampler(self, call: Callable[..., object], tensors: Tensors) -> Sampler:
        # A kernel can be quick and yet leave its result outside the cache, or with the wrong core. The next op pays.
        def call_and_read(*tensors: Tensor) -> None:
            for result in as_tuple(call(*tensors)):
                if isinstance(result, Tensor):
                    result.sum()

        return self.alone_sampler(call_and_read, tensors)

    def cold_copies(self, tensor: Tensor) -> Sequence[Tensor]:
        return [tensor, *(tensor.clone() for _ in range(min(_COLD_BYTES // tensor.nbytes, _MOST_COPIES) - 1))]

    def alone_sampler(self, call: Callable[..., object], tensors: Tensors) -> Sampler:
        def elapsed(calls: int) -> int:
            start = time.perf_counter_ns()
            for _ in range(calls):
                call(*tensors)
            return time.perf_counter_ns() - start

        call(*tensors)
        calls = 1
        while (taken := elapsed(calls)) < _SAMPLE_NS // 2:
            calls *= 2
        # Samplers take turns, so a sample starts with one call that brings back its own data and threads.
        settles = taken < 100 * _SAMPLE_NS

        def sample() -> float:
            if settles:
                call(*tensors)
            return elapsed(calls) / calls / 1000

        return sample
