"""`Profiler`: the time and traffic of calls, summed by module, op and stage."""

import math
import os
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypedDict

import torch

from foretune.kernels.observe import hook
from foretune.kernels.observe.callers import find_caller, tag
from foretune.kernels.torch_internals import is_strided


class StageRow(TypedDict):
    """One stage of one op in one module. The manual describes the fields."""

    module: str
    op: str
    stage: str
    calls: int
    total_us: float
    mean_us: float
    bytes: int
    gb_per_s: float | None
    share: float
    sources: dict[str, int]


@dataclass
class Tally:
    """The time and traffic of some calls, and how many had each source of config."""

    us: float = 0
    bytes: int = 0
    sources: Counter[str] = field(default_factory=Counter)

    def add(self, us: float, moved: int, sources: dict[str, int]) -> None:
        self.us += us
        self.bytes += moved
        self.sources.update(sources)

    def row(self, module: str, op: str, stage: str, share: float) -> StageRow:
        return StageRow(
            module=module,
            op=op,
            stage=stage,
            calls=self.sources.total(),
            total_us=self.us,
            mean_us=self.us / self.sources.total(),
            bytes=self.bytes,
            gb_per_s=self.bytes / self.us / 1e3 if self.bytes and self.us else None,
            share=share,
            sources=dict(self.sources.most_common()),
        )


class Profiler(hook.Observer):
    def __init__(self) -> None:
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._lock = threading.RLock()
        self._parts: dict[tuple[str, str, str], dict[str, Tally]] = defaultdict(lambda: defaultdict(Tally))
        self._in_flight: deque[tuple[Tally, Any, Any]] = deque()
        """Kernels on a GPU, each with the events before and after it."""

    def watch(self, observed: hook.ObservedCall, run: Callable[[], hook.T]) -> hook.T:
        stream = _gpu_stream(observed.arguments)
        if stream is not None and torch.cuda.is_current_stream_capturing():
            return run()  # Nothing runs now, and an event in a graph can't be read.
        module, stage = find_caller()
        if stream is None:
            started, result = hook.now(), run()
            kernel_ns = hook.now() - started
        else:
            before, after = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            before.record(stream)
            result, kernel_ns = run(), 0
            after.record(stream)
        tag(result, module)
        moved = sum(map(_bytes_of, (*observed.arguments, result)))
        with self._lock:
            parts = self._parts[module, observed.op, stage]
            for name, ns in ("lookup", observed.lookup_ns), ("compile", observed.compile_ns), ("kernel", kernel_ns):
                if ns is not None:
                    parts[name].add(ns / 1e3, moved * (name == "kernel"), {observed.source: 1})
            if stream is not None:
                self._in_flight.append((parts["kernel"], before, after))
                self._read_events(wait=False)
        return result

    def collect(self, reset: bool) -> list[StageRow]:
        """The rows, costliest first, each followed by its parts."""
        with self._lock:
            self._read_events(wait=True)
            times = {key: sum(part.us for part in parts.values()) for key, parts in self._parts.items()}
            rows, total_us = [], sum(times.values())
            for (module, op, stage), us in sorted(times.items(), key=lambda item: -item[1]):
                parts = self._parts[module, op, stage]
                whole = Tally(us, parts["kernel"].bytes, parts["kernel"].sources)
                rows.append(whole.row(module, op, stage, us and us / total_us))
                for name in filter(parts.__contains__, ("lookup", "compile", "kernel")):
                    rows.append(parts[name].row(module, op, f"{stage}/{name}", us and parts[name].us / us))
            if reset:
                self.reset()
        return rows

    def reset(self) -> None:
        with self._lock:
            self._parts.clear()
            self._in_flight.clear()

    def _read_events(self, wait: bool) -> None:
        while self._in_flight and (wait or self._in_flight[0][2].query()):
            tally, before, after = self._in_flight.popleft()
            after.synchronize()
            tally.us += before.elapsed_time(after) * 1e3


def _gpu_stream(arguments: Iterable[Any]) -> Any:
    """The stream that a call on `arguments` runs on, or None if the host does the work."""
    device = next((x.device for x in arguments if is_strided(x) and x.is_cuda), None)
    return None if device is None else torch.cuda.current_stream(device)


def _bytes_of(x: Any) -> int:
    """What it takes to read or write `x` once. An expanded axis repeats the same memory."""
    if not (is_strided(x) and x.numel()):
        return 0
    return int(x.itemsize * math.prod(size for size, step in zip(x.shape, x.stride(), strict=True) if step))


PROFILER = Profiler()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=PROFILER._start_afresh)
