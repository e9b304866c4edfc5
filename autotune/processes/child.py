"""The child's side: it runs the requests that arrive on its standard input, and never outlives its parent."""

import contextlib
import ctypes
import os
import pickle
import queue
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import IO, Any, NamedTuple, TypeVar

from foretune.autotune.arguments import import_modules
from foretune.autotune.failures import Failure, failure_of
from foretune.autotune.processes.steps import StepFile

Finding = TypeVar("Finding")
Request = Callable[[StepFile], Iterable[Finding]]
"""It can be pickled, and yields what it finds."""

_PR_SET_PDEATHSIG = 1


class Finished(NamedTuple):
    """The message that follows a request's findings."""

    failure: Failure | None = None


def send(pipe: IO[bytes], message: object) -> None:
    pipe.write(pickle.dumps(message))
    pipe.flush()


def listen(pipe: IO[bytes], on_close: Callable[[], object] = lambda: None) -> "queue.SimpleQueue[Any]":
    """A queue of the messages that arrive on `pipe`."""
    messages: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def read() -> None:
        # A process that dies in mid-message can make unpickling raise nearly anything.
        with contextlib.suppress(Exception), pipe:
            while True:
                messages.put(pickle.load(pipe))
        on_close()

    threading.Thread(target=read, name="foretune-listener", daemon=True).start()
    return messages


def serve(parent: int, steps_path: str, imports: Sequence[str]) -> None:
    """Each request arrives as the bytes of its pickle, since loading that may need the `imports`."""
    _die_with(parent)
    # Whatever a request prints or reads must stay out of the messages, and off the parent's stdout.
    requests = listen(os.fdopen(os.dup(0), "rb"), on_close=lambda: os._exit(0))
    answers, steps = os.fdopen(os.dup(1), "wb"), StepFile(os.fdopen(os.open(steps_path, os.O_WRONLY), "wb").fileno)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    with contextlib.suppress(OSError):  # Both sides have it open, and this way a killed parent leaves nothing.
        os.unlink(steps_path)
    while request := requests.get():
        try:
            import_modules(imports)
            for finding in pickle.loads(request)(steps):
                send(answers, finding)
            steps.write()
            finished = Finished()
        except Exception as error:
            finished = Finished(failure_of(error))
        sys.stdout.flush()
        send(answers, finished)


def _die_with(parent: int) -> None:
    # The closed pipe ends a child everywhere, but not one that hangs while it holds the interpreter's lock.
    if sys.platform == "linux":
        import resource

        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if os.getppid() != parent:
            os._exit(0)
