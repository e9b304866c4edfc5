"""The parent's side: start a child, hold it to a time limit, and replace it when it can't be trusted."""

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
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TypeVar

from foretune.autotune.arguments import import_modules
from foretune.autotune.failures import CandidateError, Failure, failure_of
from foretune.autotune.processes.child import Answer, Interim, listen, send
from foretune.kernels.backends.cpu.host import unpinned

Result = TypeVar("Result")

SETUP_LIMIT_S = 900.0
"""For starting up, making inputs and compiling a whole space, none of which is one candidate's doing."""

# Not multiprocessing, which would run the user's main script a second time.
_LAUNCH = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from foretune.autotune.processes.child import serve; serve(int(sys.argv[2]), sys.argv[3])"
)
_POLL_S = 0.25
# A process frees its device memory as it ends, but one that is stuck in a driver may never end.
_END_LIMIT_S = 30.0


class Stopped(BaseException):
    """The run is ending. Not an `Exception`, so that it is never recorded against a candidate."""


class RequestError(CandidateError):
    """A request failed. `step` is the last that it marked, or is empty."""

    def __init__(self, failure: Failure, step: str = "") -> None:
        super().__init__(failure)
        self.step = step


class Supervisor:
    """Keeps one child process, which starts when it is needed and first imports the modules `imports`.

    `variables` are added to its environment. One thread makes the requests, and any may call `close`.
    On Linux the child ends with that one thread.
    """

    def __init__(self, imports: Sequence[str] = (), variables: Mapping[str, str] | None = None) -> None:
        self._imports, self._variables = imports, variables or {}
        self._process: _Process | None = None
        self._closed = threading.Event()

    @property
    def has_child(self) -> bool:
        """Whether the next request will find what earlier ones left in the child."""
        return self._process is not None

    def call(
        self, request: Callable[[], Result], limit_s: float, on_interim: Callable[[object], None] | None = None
    ) -> Result:
        """Call `request`, which can be pickled, in the child, or raise `RequestError`.

        It has hung if it neither marks a step nor sends a finding for `limit_s`.
        """
        if self._closed.is_set():
            raise Stopped
        try:
            return (self._process or self._start()).call(request, limit_s, on_interim)
        except RequestError as error:
            if error.failure.spoils_process:
                self.end_child()
            raise
        except BaseException:
            self.end_child()
            raise

    def _start(self) -> "_Process":
        try:
            self._process = process = _Process(self._variables, self._closed)
            process.call(partial(import_modules, self._imports), SETUP_LIMIT_S)
        except (RequestError, OSError) as error:
            self.end_child()
            raise RequestError(failure_of(error)) from None
        process.unlink_steps()
        return process

    def end_child(self, limit_s: float = _END_LIMIT_S) -> None:
        """Kill the child, so that the next request gets a new one."""
        process, self._process = self._process, None
        if process:
            process.kill(limit_s)

    def close(self, limit_s: float = _END_LIMIT_S) -> None:
        """Kill the child for good. A request in progress raises `Stopped`."""
        self._closed.set()
        self.end_child(limit_s)


class _Process:
    def __init__(self, variables: Mapping[str, str], closed: threading.Event) -> None:
        self._closed = closed
        try:
            descriptor, self._steps_path = tempfile.mkstemp(prefix="foretune-worker-")
        except OSError:  # Work can go on with a full disk, only with less to say about a death.
            descriptor, self._steps_path = os.open(os.devnull, os.O_RDONLY), os.devnull
        self._steps = os.fdopen(descriptor, "rb", buffering=0)
        path = json.dumps([os.path.abspath(folder) for folder in sys.path])
        # A session of its own keeps Ctrl-C away from it, and lets us end the compilers that it starts.
        with unpinned():
            self._popen = subprocess.Popen(
                [sys.executable, "-c", _LAUNCH, path, str(os.getpid()), self._steps_path],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env={**os.environ, **variables},
                start_new_session=True,
            )
        assert self._popen.stdin is not None
        assert self._popen.stdout is not None
        self._requests, self._messages = self._popen.stdin, listen(self._popen.stdout)

    def unlink_steps(self) -> None:
        """Once both sides have the file open it needs no name, and then a killed parent leaves nothing."""
        if self._steps_path != os.devnull:
            with contextlib.suppress(OSError):
                os.unlink(self._steps_path)

    def call(
        self, request: Callable[[], Result], limit_s: float, on_interim: Callable[[object], None] | None = None
    ) -> Result:
        before, pickled = self._last_step(), pickle.dumps(request)
        with contextlib.suppress(OSError, ValueError):  # If it is dead, the wait says how it died.
            send(self._requests, pickled)
        while isinstance(message := self._receive(limit_s), Interim):
            if on_interim:
                on_interim(message.finding)
        step = self._last_step()
        if self._closed.is_set():
            raise Stopped
        if message.failure:
            raise RequestError(message.failure, "" if step == before else step.partition(" ")[2])
        result: Result = message.result
        return result

    def _receive(self, limit_s: float) -> Interim | Answer:
        # Counting polls, not reading a clock, keeps a suspended parent from finding its child hung.
        step, idle_s = self._last_step(), 0.0
        while idle_s < limit_s and not self._closed.is_set():
            try:
                message: Interim | Answer | None = self._messages.get(timeout=_POLL_S)
            except queue.Empty:
                if self._popen.poll() is not None:  # A child of its own may still hold the pipe open.
                    return self._death()
                last, step = step, self._last_step()
                idle_s = idle_s + _POLL_S if step == last else 0.0
            else:
                return message or self._death()
        return Answer(failure=Failure("hang", f"no answer in {limit_s:g} s"))

    def _last_step(self) -> str:
        try:
            self._steps.seek(0)
            return self._steps.read().partition(b"\n")[0].decode(errors="replace")
        except (OSError, ValueError):
            return ""

    def _death(self) -> Answer:
        try:
            status = self._popen.wait(timeout=0 if self._closed.is_set() else 10)
        except subprocess.TimeoutExpired:
            cause = "stopped answering"
        else:
            cause = f"exited with status {status}"
            if status < 0:
                cause = f"died of signal {-status} ({signal.strsignal(-status)})"
                cause += ", perhaps for want of memory" * (-status == signal.SIGKILL)
        return Answer(failure=Failure("crash", f"the worker {cause}"))

    def kill(self, limit_s: float) -> None:
        with contextlib.suppress(OSError):
            if sys.platform != "win32":
                os.killpg(self._popen.pid, signal.SIGKILL)
            self._popen.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._popen.wait(timeout=limit_s)
        with contextlib.suppress(OSError):
            self._requests.close()
        self._steps.close()
        self.unlink_steps()
