"""The parent's side: start a child, hold its steps to their time limits, and replace it after a failure."""

import contextlib
import json
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from foretune.autotune.failures import Failure, StepError, Stopped, failure_of
from foretune.autotune.processes.child import Finding, Finished, Request, listen, send
from foretune.autotune.processes.steps import Step, Watchdog
from foretune.kernels.backends.cpu.host import unpinned

# Not multiprocessing, which would run the user's main script a second time.
_LAUNCH = (
    "import json, sys; sys.path[:], *settings = json.loads(sys.argv[1]); "
    "from foretune.autotune.processes.child import serve; serve(*settings)"
)
_POLL_S = 0.25
# A process frees its device memory as it ends, but one that is stuck in a driver may never end.
_END_LIMIT_S = 30.0
# Steps are kept in memory where they can be, so that a full disk doesn't stop the work.
_STEPS_FOLDER = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None


class Supervisor:
    """Keeps one child process, which starts when it is needed and first imports the modules `imports`.

    `variables` are added to its environment. One thread at a time makes requests, and any may call `close`.
    On Linux the child ends with the thread that started it.
    """

    def __init__(self, imports: Sequence[str] = (), variables: Mapping[str, str] = {}) -> None:
        self._imports, self._variables = imports, variables
        self._child: _Child | None = None
        self.closed = threading.Event()

    def run(self, request: Request[Finding]) -> Iterator[Finding]:
        """Yield what `request` finds in the child. A failure raises `StepError`, and ends the child."""
        try:
            if not self.closed.is_set():
                child = self._child = self._child or _Child(self._imports, self._variables)
                yield from child.run(request, self.closed)
        except (StepError, OSError) as error:
            self._end_child(_END_LIMIT_S)
            if not self.closed.is_set():
                raise error if isinstance(error, StepError) else StepError(failure_of(error)) from None
        if self.closed.is_set():
            raise Stopped

    def close(self, limit_s: float = _END_LIMIT_S) -> None:
        """Kill the child for good. A request in progress raises `Stopped`."""
        self.closed.set()
        self._end_child(limit_s)

    def _end_child(self, limit_s: float) -> None:
        child, self._child = self._child, None
        if child:
            child.kill(limit_s)


class _Child:
    def __init__(self, imports: Sequence[str], variables: Mapping[str, str]) -> None:
        descriptor, steps_path = tempfile.mkstemp(prefix="foretune-worker-", dir=_STEPS_FOLDER)
        self._steps = os.fdopen(descriptor, "rb", buffering=0)
        weakref.finalize(self, Path(steps_path).unlink, missing_ok=True)  # In case the child never gets to do that.
        settings = [[*map(os.path.abspath, sys.path)], os.getpid(), steps_path, [*imports]]
        # A session of its own keeps Ctrl-C away from it, and lets us end the compilers that it starts.
        with unpinned():
            self._process: Any = subprocess.Popen(
                [sys.executable, "-c", _LAUNCH, json.dumps(settings)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env={**os.environ, **variables},
                start_new_session=True,
            )
        assert self._process.stdout is not None
        self._messages = listen(self._process.stdout)

    def run(self, request: Request[Any], closed: threading.Event) -> Iterator[Any]:
        pickled, watchdog = pickle.dumps(request), Watchdog(_POLL_S)
        with contextlib.suppress(OSError, ValueError):  # If it is dead, the wait says how it died.
            send(self._process.stdin, pickled)
        while True:
            try:
                message = self._messages.get(timeout=_POLL_S)
            except queue.Empty:
                failure = self._death() or watchdog.poll(self._step())
                if not (failure or closed.is_set()):
                    continue
                message = Finished(failure or Failure("crash", "the worker was stopped"))
            if not isinstance(message, Finished):
                yield message
            elif message.failure:
                raise StepError(message.failure, self._step().name)
            else:
                return

    def _step(self) -> Step:
        with contextlib.suppress(OSError, ValueError):  # Another thread may have closed the file.
            self._steps.seek(0)
            return Step.parse(self._steps.read())
        return Step()

    def _death(self) -> Failure | None:
        if (status := self._process.poll()) is None:
            return None
        cause = f"exited with status {status}"
        if status < 0:
            cause = f"died of signal {-status} ({signal.strsignal(-status)})"
            cause += ", perhaps for want of memory" * (-status == signal.SIGKILL)
        return self._step().failure or Failure("crash", f"the worker {cause}")

    def kill(self, limit_s: float) -> None:
        with contextlib.suppress(OSError):
            if sys.platform != "win32":
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout=limit_s)
        self._steps.close()
        with contextlib.suppress(OSError):
            self._process.stdin.close()
