"""The one flag that calls check, and what they report while the recorder or the profiler has set it."""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar, runtime_checkable

from torch import Tensor

from foretune.kernels.ops import Op, Options
from foretune.kernels.ops.geometry import Tensors
from foretune.kernels.problem import Problem

T = TypeVar("T")

active = False
"""Whether anything is watching. Read it as `hook.active`, since it changes."""

recorders: "tuple[Recorder, ...]" = ()
"""Those of the observers that `note` tells."""

now: Callable[[], int] = time.perf_counter_ns


class ObservedCall(NamedTuple):
    """A call whose config is known, and whose kernel is about to run."""

    op: str
    problem: Problem | None
    """None where no entry could apply: our kernels don't cover the call, or its caller fixed the config."""
    source: str
    """`exact`, `nearest`, `default`, `explicit` or `torch`."""
    arguments: Sequence[Any]
    lookup_ns: int
    compile_ns: int | None


class Observer(Protocol):
    def watch(self, observed: ObservedCall, run: Callable[[], T]) -> T:
        """Call `run` once, and return its result."""


@runtime_checkable
class Recorder(Protocol):
    def note(self, problem: Problem) -> None:
        """Count one call."""


class _ThisThread(threading.local):
    op: Op | None = None
    compile_ns: int | None = None


_thread = _ThisThread()
_observers: tuple[Observer, ...] = ()
_lock = threading.RLock()


def attach(observer: Observer, innermost: bool = False) -> None:
    """Show `observer` the calls of every thread. What the `innermost` one runs includes no other's work."""
    with _lock:
        if observer not in _observers:
            _set_observers((observer, *_observers) if innermost else (*_observers, observer))


def detach(observer: Observer) -> None:
    with _lock:
        _set_observers(tuple(other for other in _observers if other is not observer))


def _set_observers(observers: tuple[Observer, ...]) -> None:
    global _observers, active, recorders
    _observers, active, recorders = observers, bool(observers), tuple(o for o in observers if isinstance(o, Recorder))


def is_attached(observer: Observer) -> bool:
    return observer in _observers


def is_new(op: Op) -> bool:
    """Whether this call of `op` is still to be reported, and isn't the inside of one that has been."""
    return _thread.op is not op


def observe(
    op: Op,
    plan_for: Callable[[Tensors, Options], Any],
    call: Callable[..., Tensor],
    tensors: Tensors,
    scalars: tuple[Any, ...],
    options: Options,
    *rest: Any,
) -> Tensor:
    """Report a call site's call, which `call(tensors, scalars, options, *rest)` does."""
    started = start()
    plan = plan_for(tensors, options)
    problem, source = None, "torch"
    if plan is not None:
        problem = None if plan.choice.source == "explicit" else plan.problem
        source = "torch" if plan.launch is None else plan.choice.source
    outer, _thread.op = _thread.op, op
    try:
        run = functools.partial(call, tensors, scalars, options, *rest)
        return _show(op.name, problem, source, tensors, started, run)
    finally:
        _thread.op = outer


def start() -> int:
    """Mark the start of a call's lookup, for `report`."""
    _thread.compile_ns = None
    return now()


def report(problem: Problem, source: str, arguments: Sequence[Any], started: int, run: Callable[[], T]) -> T:
    """Report a call that has no call site, which `run()` does. The tensors in `arguments` are its traffic."""
    return _show(problem.op, problem, source, arguments, started, run)


def note(problems: Sequence[Problem]) -> None:
    """Report problems that torch solves where we can't watch, as in a backward pass of its own."""
    for recorder in recorders:
        for problem in problems:
            recorder.note(problem)


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Count this part of a call's lookup as compiling."""
    started = now()
    try:
        yield
    finally:
        _thread.compile_ns = (_thread.compile_ns or 0) + now() - started


def _show(
    op: str,
    problem: Problem | None,
    source: str,
    arguments: Sequence[Any],
    started: int,
    run: Callable[[], T],
) -> T:
    compile_ns = _thread.compile_ns
    observed = ObservedCall(op, problem, source, arguments, now() - started - (compile_ns or 0), compile_ns)
    for observer in _observers:
        run = functools.partial(observer.watch, observed, run)
    return run()


def _after_fork() -> None:
    # The thread that held the lock may not exist in the child.
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
