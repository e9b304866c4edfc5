"""`Profiler`: the time and traffic of calls, summed by module, op and stage."""

import math
import os
import threading
from abc import ABC, abstractmethod
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict

import torch

from foretune.kernels.observe import hook
from foretune.kernels.observe.callers import find_caller, tag
from foretune.kernels.torch_internals import is_strided

AddTime = Callable[[int], None]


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


class Stopwatch(hook.Observer, ABC):
    """Times each call's run, apart from the calls inside it. On a GPU that is the time between two events."""

    def __init__(self) -> None:
        self.start_afresh()

    def start_afresh(self) -> None:
        self._lock = threading.RLock()
        self._in_flight: deque[tuple[AddTime, Any, Any]] = deque()
        """Kernels on a GPU, each with the events before and after it."""

    @abstractmethod
    def count(self, observed: hook.ObservedCall, result: Any, host_ns: int) -> AddTime:
        """Count a call that is done, with the lock held. What it returns is given the kernel's time, if it has one."""

    def watch(self, observed: hook.ObservedCall, run: Callable[[], hook.T]) -> hook.T:
        if (stream := _gpu_stream(observed.arguments)) is not None:
            if torch.cuda.is_current_stream_capturing():
                return run()  # Nothing runs now, and an event in a graph can't be read.
            before, after = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            before.record(stream)
        reported_ns, started, result = hook.thread.reported_ns, hook.now(), run()
        elapsed_ns, inner_ns = hook.now() - started, hook.thread.reported_ns - reported_ns
        if stream is not None:
            after.record(stream)
        if hook.came_back(observed):
            return result
        own_ns = elapsed_ns - inner_ns
        if observed.may_compile:
            observed, own_ns = observed._replace(compile_ns=(observed.compile_ns or 0) + own_ns), 0
        with self._lock:
            add_time = self.count(observed, result, own_ns)
            if stream is None:
                add_time(own_ns)
            elif not (inner_ns or observed.may_compile):
                self._in_flight.append((add_time, before, after))
                self.read_events(wait=False)
        return result

    def read_events(self, wait: bool) -> None:
        with self._lock:
            while self._in_flight and (wait or self._in_flight[0][2].query()):
                add_time, before, after = self._in_flight.popleft()
                after.synchronize()
                add_time(round(before.elapsed_time(after) * 1e6))


class Profiler(Stopwatch):
    def start_afresh(self) -> None:
        super().start_afresh()
        self._parts: dict[tuple[str, str, str], dict[str, Tally]] = defaultdict(lambda: defaultdict(Tally))

    def count(self, observed: hook.ObservedCall, result: Any, host_ns: int) -> AddTime:
        module, stage = find_caller()
        tag(getattr(result, "grad_fn", None), module)
        moved, parts = sum(map(_bytes_of, (*observed.arguments, result))), self._parts[module, observed.op, stage]
        for name, ns in ("lookup", observed.lookup_ns), ("compile", observed.compile_ns), ("kernel", 0):
            if ns is not None:
                parts[name].add(ns / 1e3, moved * (name == "kernel"), {observed.source: 1})
        return lambda ns: parts["kernel"].add(ns / 1e3, 0, {})

    def collect(self, reset: bool) -> list[StageRow]:
        """The rows, costliest first, each followed by its parts."""
        with self._lock:
            self.read_events(wait=True)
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


def _gpu_stream(arguments: Sequence[Any]) -> Any:
    """The stream that a call on `arguments` runs on, or None if the host does the work."""
    device = hook.device_of(arguments)
    return torch.cuda.current_stream(device) if device.type == "cuda" and torch.cuda.is_initialized() else None


def _bytes_of(x: Any) -> int:
    """What it takes to read or write `x` once. An expanded axis repeats the same memory."""
    if not (is_strided(x) and x.numel()):
        return 0
    return int(x.itemsize * math.prod(size for size, step in zip(x.shape, x.stride(), strict=True) if step))


PROFILER = Profiler()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=PROFILER.start_afresh)
