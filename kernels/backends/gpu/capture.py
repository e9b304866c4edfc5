"""Capturing a CUDA graph in a process that may be somebody's program, and leaving it sound if the capture breaks."""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable
from typing import TypeVar

import torch

from foretune.kernels import torch_internals

Result = TypeVar("Result")

_NON_BLOCKING = 1
_MENDING_ATTEMPTS = 3


def may_capture() -> bool:
    """Whether no other thread can be using the GPU. During a capture its waits and random draws would fail.

    A process group has threads that Python doesn't see.
    """
    others = set(threading.enumerate()) - {threading.current_thread()}
    is_a_rank = torch.distributed.is_available() and torch.distributed.is_initialized()
    return not is_a_rank and all(thread.name.startswith("foretune-") for thread in others)


@functools.cache
def own_stream(index: int) -> torch.cuda.Stream:
    """A stream of the current GPU, which is `index`. Torch's own come from a pool, which the program draws on too."""
    handle, name = ctypes.c_void_p(), f"{'hip' if torch.version.hip else 'cuda'}StreamCreateWithFlags"
    # Not torch's binding of cudaStreamCreate: capturing on a blocking stream makes any use of the default one an error.
    create = getattr(ctypes.CDLL(torch._C.__file__), name, None)
    if create is None or create(ctypes.byref(handle), _NON_BLOCKING) or handle.value is None:
        return torch.cuda.Stream(index)
    return torch.cuda.ExternalStream(handle.value, index)


def capture(index: int, work: Callable[[], Result]) -> tuple[torch.cuda.CUDAGraph, Result] | None:
    """A graph of `work` and its result, or None if the capture broke, which says nothing about `work`."""
    if captured := _attempt(index, work):
        return captured
    # Torch's generator may be left in mid-capture, where it refuses to draw. A capture that succeeds ends that.
    if not any(_attempt(index, lambda: torch.zeros(1, device=index)) for _ in range(_MENDING_ATTEMPTS)):
        # So does a copy of its state, but the program's own graphs would go on drawing from the original.
        for generator in torch.cuda.default_generators[index : index + 1]:
            generator.graphsafe_set_state(generator.clone_state())
    return None


def _attempt(index: int, work: Callable[[], Result]) -> tuple[torch.cuda.CUDAGraph, Result] | None:
    graph, pool, stream = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle(), own_stream(index)
    capturing = torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local")
    with contextlib.suppress(Exception):
        # A capture that fails doesn't restore the current stream by itself.
        with torch.cuda.stream(stream), capturing:
            result = work()
        return graph, result
    torch_internals.leave_graph_pool(index, pool)
    own_stream.cache_clear()  # The stream may be left unusable.
    return None
