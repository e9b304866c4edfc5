"""Timing on a GPU: the device's time with a cold cache, and apart from it the host's."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Sized

import torch
from torch import Tensor

from foretune.kernels import torch_internals
from foretune.kernels.backends.base import Sampler, Timer
from foretune.kernels.backends.gpu.launching import ceil_div
from foretune.kernels.backends.gpu.targets import index_of
from foretune.kernels.errors import warn_once
from foretune.kernels.ops.geometry import Tensors

_MOST_CALLS = 128
"""In one graph. This many kernels of 2 us are long beside an event's resolution of about 0.5 us."""
_EAGER_CALLS = 16
"""Without a graph. On an H100 the longest flush leaves the host about a millisecond to queue each."""
_HOST_CALLS = 32
"""Too few to fill the launch queue, which would make the host wait for the device."""
_FLUSHES = (4, 16, 64, 512)
"""Passes over the ballast in each attempt at a sample. One takes an H100 about as long as it takes to queue a graph."""
_INFINITY_CACHE = 256 * 2**20
"""The largest of the caches that AMD's GPUs have behind L2, and don't report."""


class GraphTimer(Timer):
    """Replays a CUDA graph of calls between two events, so that no launch is in the time.

    The cache is flushed before each replay, and each call in it has inputs and an output of its own. Inside a program,
    and after a capture breaks, the calls are queued one by one while the flush keeps the device busy.
    """

    def __init__(self, device: torch.device, clock: Callable[[], float] = time.perf_counter) -> None:
        self._device, self._index, self._clock = device, index_of(device), clock
        reported: int = torch.cuda.get_device_properties(self._index).L2_cache_size
        self._cache_bytes = max(reported, _INFINITY_CACHE if torch.version.hip else 1)
        # During a capture, other threads' waits and random draws on the GPU would fail. Inside a program there is
        # always such a thread: the one that waits for the tuner still runs signal handlers, and may go on.
        others = set(threading.enumerate()) - {threading.current_thread()}
        self._uses_graphs = all(thread.name.startswith("foretune-") for thread in others)

    @functools.cached_property
    def _ballast(self) -> Tensor:
        # At least 128 MiB, so that reading it takes the device longer than asking for that takes the host.
        size = max(2 * self._cache_bytes, 2**27)
        return torch.zeros(size // 4, dtype=torch.float32, device=self._device)

    def sampler(self, call: Callable[..., object], tensors: Tensors) -> Sampler:
        with torch.cuda.device(self._index):
            rounds = self._rounds(call, tensors)
            eager = self._eager(call, rounds[:_EAGER_CALLS])
            # Outputs are held, or the allocator would give every call the same one, warm in the cache.
            captured = self._uses_graphs and _capture(self._index, lambda: [(x, call(*x)) for x in rounds])
            if not captured:
                self._uses_graphs = False
                eager()  # If the call itself is at fault, it fails here too, with its own error.
                return eager
            graph, calls = captured
            graph.replay()  # The first replay also uploads the graph.
        replayed = self._sampling(graph.replay, calls)
        # Rivals must be timed alike, so one broken capture ends the use of the earlier graphs too.
        return lambda: replayed() if self._uses_graphs else eager()

    def alone_sampler(self, call: Callable[..., object], tensors: Tensors) -> Sampler:
        """The quicker of a graph and eager calls. A graph turns `copy_` into a node of its own, which may be slower."""
        with torch.cuda.device(self._index):
            eager = self._eager(call, self._rounds(call, tensors))
        captured = self.sampler(call, tensors)
        return lambda: min(eager(), captured())

    def _eager(self, call: Callable[..., object], rounds: list[Tensors]) -> Sampler:
        return self._sampling(lambda: [call(*inputs) for inputs in rounds], rounds)

    def _rounds(self, call: Callable[..., object], tensors: Tensors) -> list[Tensors]:
        """Make a first call, and give the inputs of each call in a sample."""
        torch.cuda.synchronize()
        with torch.cuda.stream(capture_stream(self._index) if self._uses_graphs else None):
            # Compiles, and a library's set-up for this stream, can't happen during a capture.
            result = call(*tensors)
        torch.cuda.synchronize()
        touched = {id(x): x.nbytes for x in (*tensors, result) if isinstance(x, Tensor)}
        del result
        return [tensors, *(_copies(tensors) for _ in range(self._calls(sum(touched.values())) - 1))]

    def _sampling(self, queue: Callable[[], object], calls: Sized) -> Sampler:
        """A sampler of the work that `queue` gives the device, which is that of `calls`."""
        ballast = self._ballast
        begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

        def sample() -> float:
            with torch.cuda.device(self._index):
                for flushes in _FLUSHES:
                    # By reading: a flush that wrote would leave the timed calls to write its lines back.
                    for _ in range(flushes):
                        ballast.sum()
                    begin.record()
                    queue()
                    end.record()
                    # If the device is already past `begin`, it may have waited for the host inside the time.
                    host_was_late = begin.query()
                    end.synchronize()
                    if not host_was_late:
                        break
                else:
                    warn_once(
                        "the GPU ran out of work while a timed call was being launched, so some times include the "
                        "host's and configs may tie; remove any wait for the GPU from the call and its hooks, "
                        "or tune on a less busy host"
                    )
                # Naming `calls` here keeps the graph's inputs alive, and its outputs from counting as free memory.
                return float(begin.elapsed_time(end)) * 1e3 / len(calls)

        return sample

    def _calls(self, size: int) -> int:
        """Enough calls of `size` bytes that most writes reach memory within the time, if there is room."""
        wanted = ceil_div(8 * self._cache_bytes, max(size, 1))
        return max(1, min(wanted, _MOST_CALLS, free_memory(self._index) // 8 // max(size, 1)))

    def host_sampler(self, call: Callable[..., object], tensors: Tensors) -> Sampler:
        def sample() -> float:
            with torch.cuda.device(self._index):
                torch.cuda.synchronize()
                begin = self._clock()
                for _ in range(_HOST_CALLS):
                    call(*tensors)
                elapsed = self._clock() - begin
                torch.cuda.synchronize()
            return elapsed * 1e6 / _HOST_CALLS

        sample()
        return sample


def free_memory(index: int) -> int:
    """The bytes that the device has left, with those that torch holds and isn't using."""
    spare = torch.cuda.memory_reserved(index) - torch.cuda.memory_allocated(index)
    return torch.cuda.mem_get_info(index)[0] + spare


def _copies(tensors: Tensors) -> Tensors:
    """A tensor that is passed twice, as in a call in place, stays one tensor."""
    copies = {key: tensor.detach().clone() for key, tensor in {id(x): x for x in tensors}.items()}
    return tuple(copies[id(tensor)] for tensor in tensors)


@functools.cache
def capture_stream(index: int) -> torch.cuda.Stream:
    """Always the same one, since libraries such as cuBLAS keep a workspace for each stream."""
    return torch.cuda.Stream(index)


def _capture(index: int, work: Callable[[], Sized]) -> tuple[torch.cuda.CUDAGraph, Sized] | None:
    """A graph of `work` and its result, or None if the capture broke, which says nothing about `work`."""
    graph, pool, stream = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle(), capture_stream(index)
    capturing = torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local")
    with contextlib.suppress(Exception):
        # A capture that fails doesn't restore the current stream by itself.
        with torch.cuda.stream(stream), capturing:
            result = work()
        return graph, result
    torch_internals.leave_graph_pool(index, pool)
    capture_stream.cache_clear()  # The stream may be left unusable.
    # Torch's generator may be left in mid-capture, where it refuses to draw. A copy of its state isn't.
    for generator in torch.cuda.default_generators[index : index + 1]:
        generator.graphsafe_set_state(generator.clone_state())
    return None
