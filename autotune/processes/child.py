"""The child's side: it runs the requests that arrive on its standard input, and never outlives its parent."""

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
from typing import IO, Any, NamedTuple

from foretune.autotune.failures import Failure, failure_of

_PR_SET_PDEATHSIG = 1

_answers: IO[bytes]
_steps_file: int
_step_numbers = itertools.count()


class Interim(NamedTuple):
    """Something that a request has found on its way."""

    finding: object


class Answer(NamedTuple):
    """How a request ended."""

    result: Any = None
    failure: Failure | None = None


def send_interim(finding: object) -> None:
    """From a request, pass `finding` to the parent at once."""
    send(_answers, Interim(finding))


def mark_step(name: str) -> None:
    """From a request, say what a failure from here on is due to. It also shows that the request hasn't hung."""
    # In a file, since a message would wake the parent in the middle of a timing.
    with contextlib.suppress(OSError):
        os.lseek(_steps_file, 0, os.SEEK_SET)
        os.write(_steps_file, f"{next(_step_numbers)} {name}\n".encode())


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

    threading.Thread(target=read, name="foretune-listener", daemon=True).start()
    return messages


def serve(parent: int, steps_path: str) -> None:
    """Call each request, which arrives as the bytes of a pickled function, and send its `Answer`."""
    global _answers, _steps_file
    _die_with(parent)
    # Whatever a request prints or reads must stay out of the messages, and off the parent's stdout.
    requests = listen(os.fdopen(os.dup(0), "rb"), on_close=lambda: os._exit(0))
    _answers, _steps_file = os.fdopen(os.dup(1), "wb"), os.open(steps_path, os.O_WRONLY)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    while request := requests.get():
        try:
            answer = Answer(pickle.loads(request)())
        except Exception as error:
            answer = Answer(failure=failure_of(error))
        sys.stdout.flush()
        send(_answers, answer)


def _die_with(parent: int) -> None:
    # The closed pipe ends a child everywhere, but not one that hangs while it holds the interpreter's lock.
    if sys.platform == "linux":
        import resource

        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if os.getppid() != parent:
            os._exit(0)
