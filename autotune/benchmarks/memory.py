"""The most memory that a call holds at once."""

import itertools
from collections.abc import Callable

import torch


def peak_tensor_bytes(call: Callable[[], object], device: torch.device) -> int:
    """The peak of torch's allocations during `call`, above what was held before it."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=False) as profile:
        call()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(max(itertools.accumulate(changes), default=0))
