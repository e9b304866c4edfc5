"""Who is watching calls, and what a call reports to them."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from foretune.kernels.configs.workload import BackwardPass
from foretune.kernels.problem import Problem

T = TypeVar("T")
_CPU = torch.device("cpu")

now: Callable[[], int] = time.perf_counter_ns


class ObservedCall(NamedTuple):
    """A call whose config is known, and whose kernel is about to run."""

    op: str
    source: str
    """`exact`, `nearest`, `default`, `explicit` or `torch`."""
    arguments: Sequence[Any]
    lookup_ns: int
    compile_ns: int | None
    problem: Problem | None
    why: str = ""
    """Why it goes to torch."""
    backward: BackwardPass | None = None
    """None unless it needs a gradient."""
    may_compile: bool = False
    """Whether the run itself may compile, as a Triton kernel's first launch does."""


class Observer:
    def watch(self, observed: ObservedCall, run: Callable[[], T]) -> T:
        """Call `run` once, and return its result."""
        return run()

    def note(self, problem: Problem) -> None:
        """Hear of a call that is done, and that an entry could apply to."""


class _Thread(threading.local):
    is_unseen = False
    """The tuner's calls are not the program's, and their times must not include an observer's."""
    compile_ns: int | None = None
    reported_ns = 0
    """The time of all reported calls so far. It tells a call how much of its own time went to others inside it."""
    last_op = ""


active: set[Observer] = set()
"""Those that are shown the calls of every thread. A call need report nothing while this is empty."""

thread = _Thread()


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """Hide this thread's calls from the observers."""
    before, thread.is_unseen = thread.is_unseen, True
    try:
        yield
    finally:
        thread.is_unseen = before


def start() -> int:
    """Mark the start of a call's lookup, for `report`."""
    thread.compile_ns = None
    return now()


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Count this part of a call's lookup as compiling."""
    started = now()
    try:
        yield
    finally:
        thread.compile_ns = (thread.compile_ns or 0) + now() - started


def report(
    problem: Problem | None,
    source: str,
    arguments: Sequence[Any],
    started: int,
    run: Callable[[], T],
    op: str = "",
    then: Callable[[T], None] | None = None,
    **details: Any,
) -> T:
    """Do a call by `run()`, in sight of the observers. The tensors in `arguments` are its traffic.

    `problem` is None where no entry could apply: our kernels don't cover the call, or its caller fixed the config.
    `then` gets the result of a call whose problem has been noted. `details` are further fields of an `ObservedCall`.
    """
    compile_ns, name = thread.compile_ns, op or (problem.op if problem else "")
    observed = ObservedCall(
        name, source, arguments, now() - started - (compile_ns or 0), compile_ns, problem, **details
    )
    for observer in tuple(active):
        run = functools.partial(observer.watch, observed, run)
    reported_ns, thread.last_op = thread.reported_ns, ""
    result = run()
    if problem and not came_back(observed):
        note([problem])
        if then:
            then(result)
    thread.reported_ns, thread.last_op = reported_ns + now() - started, name
    return result


def came_back(observed: ObservedCall) -> bool:
    """Whether a call that has just run in torch reached us again from below autograd, and was reported there."""
    return observed.source == "torch" and thread.last_op == observed.op


def device_of(arguments: Sequence[Any]) -> torch.device:
    """Where a call runs. A kernel on a GPU may also be given tensors of the host's."""
    for x in arguments:
        if isinstance(x, torch.Tensor) and not x.is_cpu:
            return x.device
    return _CPU


def note(problems: Sequence[Problem]) -> None:
    """Report problems that were solved, even where we couldn't watch, as in a backward pass of torch's."""
    for observer in () if thread.is_unseen else tuple(active):
        for problem in problems:
            observer.note(problem)
