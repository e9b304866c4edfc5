"""`Profiler`: the time and traffic of calls, summed by module, op and stage."""

import math
import os
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypedDict, TypeGuard, TypeVar

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from foretune.kernels.observe import hook
from foretune.kernels.observe.callers import find_caller, tag
from foretune.kernels.torch_internals import PLAIN_TYPES

T = TypeVar("T")


class StageRow(TypedDict):
    """One stage of one op in one module."""

    module: str
    op: str
    stage: str
    """`forward` or `backward`, alone or followed by `/lookup`, `/compile` or `/kernel`."""
    calls: int
    total_us: float
    mean_us: float
    bytes: int
    gb_per_s: float | None
    share: float
    """Of the parent stage, or for `forward` and `backward` of all the time that was profiled."""
    sources: dict[str, int]
    """Calls by where their config came from."""


@dataclass
class _Stage:
    ns: float = 0
    bytes: int = 0
    sources: Counter[str] = field(default_factory=Counter)

    def add(self, source: str, ns: float, moved: int = 0) -> None:
        self.sources[source] += 1
        self.ns += ns
        self.bytes += moved


@dataclass
class _Account:
    lookup: _Stage = field(default_factory=_Stage)
    compile: _Stage = field(default_factory=_Stage)
    kernel: _Stage = field(default_factory=_Stage)

    @property
    def whole(self) -> _Stage:
        ns = self.lookup.ns + self.compile.ns + self.kernel.ns
        return _Stage(ns, self.kernel.bytes, self.kernel.sources)


class Profiler:
    """Watches the calls of every thread while it is attached to the hook."""

    def __init__(self) -> None:
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._lock = threading.RLock()
        self._accounts: dict[tuple[str, str, str], _Account] = {}
        self._in_flight: deque[tuple[_Stage, Any, Any]] = deque()
        """Kernels on a GPU, each with the events before and after it."""

    def watch(self, observed: hook.ObservedCall, run: Callable[[], T]) -> T:
        stream = _gpu_stream(observed.arguments)
        if stream is not None and torch.cuda.is_current_stream_capturing():
            return run()  # Nothing runs now, and an event in a graph can't be read.
        caller = find_caller()
        if stream is None:
            started = hook.now()
            result = run()
            ns = hook.now() - started
        else:
            before, after = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            before.record(stream)
            result, ns = run(), 0
            after.record(stream)
        tag(result, caller)
        source = "torch" if _has_torchs_node(result) else observed.source
        moved = sum(map(_bytes_of, (*observed.arguments, result)))
        with self._lock:
            key = (caller.module, observed.op, caller.stage)
            account = self._accounts.get(key) or self._accounts.setdefault(key, _Account())
            account.lookup.add(source, observed.lookup_ns)
            if observed.compile_ns is not None:
                account.compile.add(source, observed.compile_ns)
            account.kernel.add(source, ns, moved)
            if stream is not None:
                self._in_flight.append((account.kernel, before, after))
                self._read_events(wait=False)
        return result

    def collect(self, reset: bool) -> list[StageRow]:
        """The rows, costliest first, each followed by its parts."""
        with self._lock:
            self._read_events(wait=True)
            rows = list(_rows(self._accounts))
            if reset:
                self.reset()
        return rows

    def reset(self) -> None:
        with self._lock:
            self._accounts, self._in_flight = {}, deque()

    def _read_events(self, wait: bool) -> None:
        while self._in_flight:
            stage, before, after = self._in_flight[0]
            if wait:
                after.synchronize()
            elif not after.query():
                return
            stage.ns += before.elapsed_time(after) * 1e6
            self._in_flight.popleft()


def _rows(accounts: dict[tuple[str, str, str], _Account]) -> Iterator[StageRow]:
    total_ns = sum(account.whole.ns for account in accounts.values())
    for (module, op, stage), account in sorted(accounts.items(), key=lambda item: -item[1].whole.ns):
        yield _row(module, op, stage, account.whole, total_ns)
        for name, part in vars(account).items():
            if part.sources:
                yield _row(module, op, f"{stage}/{name}", part, account.whole.ns)


def _row(module: str, op: str, name: str, stage: _Stage, parent_ns: float) -> StageRow:
    calls = stage.sources.total()
    return StageRow(
        module=module,
        op=op,
        stage=name,
        calls=calls,
        total_us=stage.ns / 1e3,
        mean_us=stage.ns / 1e3 / calls,
        bytes=stage.bytes,
        gb_per_s=stage.bytes / stage.ns if stage.bytes and stage.ns else None,
        share=stage.ns / parent_ns if parent_ns else 0.0,
        sources=dict(stage.sources.most_common()),
    )


def _gpu_stream(arguments: Iterable[object]) -> Any:
    """The stream that a call on `arguments` runs on, or None if the host does the work."""
    device = next((x.device for x in arguments if _is_dense(x) and x.is_cuda), None)
    return None if device is None else torch.cuda.current_stream(device)


def _has_torchs_node(result: object) -> bool:
    """Whether the call went to torch for its gradient's sake, as one in place does, whatever config it found."""
    node = result.grad_fn if isinstance(result, Tensor) and torch.is_grad_enabled() else None
    return node is not None and not isinstance(node, BackwardCFunction)


def _is_dense(x: Any) -> TypeGuard[Tensor]:
    return type(x) in PLAIN_TYPES and x.layout == torch.strided and not x.is_nested


def _bytes_of(x: object) -> int:
    """What it takes to read or write `x` once. An expanded axis repeats the same memory."""
    if not (_is_dense(x) and x.numel()):
        return 0
    return x.itemsize * math.prod(size for size, step in zip(x.shape, x.stride(), strict=True) if step)


PROFILER = Profiler()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=PROFILER._start_afresh)
