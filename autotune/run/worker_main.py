"""The worker's process: it answers requests on its standard streams, and never outlives the tuner."""

import contextlib
import ctypes
import itertools
import os
import pickle
import queue
import signal
import sys
import threading
from collections.abc import Callable
from typing import IO, Any

from foretune.autotune.arguments import import_modules
from foretune.autotune.failures import Failure, failure_of
from foretune.autotune.run.bench import Bench

_PR_SET_PDEATHSIG = 1


def send(pipe: IO[bytes], message: object) -> None:
    pipe.write(pickle.dumps(message))
    pipe.flush()


def listen(pipe: IO[bytes], on_close: Callable[[], object] | None = None) -> "queue.SimpleQueue[Any]":
    """A queue of the messages that arrive on `pipe`, and then None."""
    messages: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def read() -> None:
        # A process that dies in mid-message can make unpickling raise nearly anything.
        with contextlib.suppress(Exception), pipe:
            while True:
                messages.put(pickle.load(pipe))
        messages.put(None)
        if on_close:
            on_close()

    threading.Thread(target=read, daemon=True).start()
    return messages


def serve(tuner: int, marks_path: str) -> None:
    """Run requests, `(method of Bench, arguments)`, and answer each with `(result, failure)`."""
    _die_with(tuner)
    # Whatever a kernel prints or reads must stay out of the conversation.
    requests = listen(os.fdopen(os.dup(0), "rb"), on_close=lambda: os._exit(0))
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    bench = Bench(_marker(marks_path))
    while request := requests.get():
        method, arguments = request
        try:
            run = import_modules if method == "import" else getattr(bench, method)
            answer: tuple[object, Failure | None] = run(*arguments), None
        except Exception as error:
            answer = None, failure_of(error)
        sys.stdout.flush()
        send(answers, answer)


def _die_with(tuner: int) -> None:
    # The closed pipe ends a worker everywhere, but not one that hangs while it holds the interpreter's lock.
    if sys.platform == "linux":
        import resource

        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if os.getppid() != tuner:
            os._exit(0)


def _marker(path: str) -> Callable[[str], None]:
    """Note each step in a file. A message would wake the tuner in the middle of a timing."""
    file, steps = os.open(path, os.O_WRONLY), itertools.count()

    def mark(name: str) -> None:
        with contextlib.suppress(OSError):
            os.lseek(file, 0, os.SEEK_SET)
            os.write(file, f"{next(steps)} {name}\n".encode())

    return mark
