"""The most memory that a call holds at once."""

import contextlib
import itertools
import re
from collections.abc import Callable
from pathlib import Path

import torch


def peak_bytes(call: Callable[[], object], device: torch.device) -> int | None:
    """The peak during `call`, above what was held before it, or None where the system doesn't tell."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    with contextlib.suppress(OSError, IndexError):
        Path("/proc/self/clear_refs").write_text("5")  # Resets this process's high-water mark.
        before = _high_water_mark()
        call()
        return _high_water_mark() - before
    return None


def peak_tensor_bytes(call: Callable[[], object], device: torch.device) -> int:
    """The same for torch's allocations alone, which is exact where the system would reuse freed memory unseen."""
    if device.type == "cuda":
        return peak_bytes(call, device) or 0
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=False) as profile:
        call()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(max(itertools.accumulate(changes), default=0))


def _high_water_mark() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])
