"""Capturing a CUDA graph in a process of Foretune's own, and leaving it able to go on if the capture breaks."""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import TypeVar

import torch

from foretune.kernels import torch_internals

Result = TypeVar("Result")


def may_capture() -> bool:
    """Whether no other thread can be using the GPU. During a capture its waits and random draws would fail.

    That is never so inside a program. Its thread that waits for the tuner still runs signal handlers, and may go on.
    """
    others = set(threading.enumerate()) - {threading.current_thread()}
    return all(thread.name.startswith("foretune-") for thread in others)


@functools.cache
def capture_stream(index: int) -> torch.cuda.Stream:
    """Always the same one, since libraries such as cuBLAS keep a workspace for each stream."""
    return torch.cuda.Stream(index)


def capture(index: int, work: Callable[[], Result]) -> tuple[torch.cuda.CUDAGraph, Result] | None:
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
