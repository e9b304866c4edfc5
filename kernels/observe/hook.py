"""Who is watching calls, and what a call reports to them."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from foretune.kernels.problem import Problem

T = TypeVar("T")

now: Callable[[], int] = time.perf_counter_ns


class ObservedCall(NamedTuple):
    """A call whose config is known, and whose kernel is about to run."""

    op: str
    source: str
    """`exact`, `nearest`, `default`, `explicit` or `torch`."""
    arguments: Sequence[Any]
    lookup_ns: int
    compile_ns: int | None


class Observer:
    def watch(self, observed: ObservedCall, run: Callable[[], T]) -> T:
        """Call `run` once, and return its result."""
        return run()

    def note(self, problem: Problem) -> None:
        """Hear of a call that is done, and that an entry could apply to."""


class _Lookup(threading.local):
    compile_ns: int | None = None


active: set[Observer] = set()
"""Those that are shown the calls of every thread. A call need report nothing while this is empty."""

_lookup = _Lookup()


def start() -> int:
    """Mark the start of a call's lookup, for `report`."""
    _lookup.compile_ns = None
    return now()


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Count this part of a call's lookup as compiling."""
    started = now()
    try:
        yield
    finally:
        _lookup.compile_ns = (_lookup.compile_ns or 0) + now() - started


def report(
    problem: Problem | None, source: str, arguments: Sequence[Any], started: int, run: Callable[[], T], op: str = ""
) -> T:
    """Do a call by `run()`, in sight of the observers. The tensors in `arguments` are its traffic.

    `problem` is None where no entry could apply: our kernels don't cover the call, or its caller fixed the config.
    """
    compile_ns, name = _lookup.compile_ns, op or (problem.op if problem else "")
    observed = ObservedCall(name, source, arguments, now() - started - (compile_ns or 0), compile_ns)
    for observer in tuple(active):
        run = functools.partial(observer.watch, observed, run)
    result = run()
    note([problem] if problem else [])
    return result


def note(problems: Sequence[Problem]) -> None:
    """Report problems that were solved, even where we couldn't watch, as in a backward pass of torch's."""
    for observer in tuple(active):
        for problem in problems:
            observer.note(problem)
