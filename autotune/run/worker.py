"""The tuner's side of the worker: start it, hold it to a time limit, and replace it when it is spoilt."""

import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from typing import Any

from foretune.autotune.failures import Failure
from foretune.autotune.run.worker_main import listen, send
from foretune.autotune.targets.base import DeviceProblem
from foretune.kernels.backends.cpu.host import unpinned

# Not multiprocessing, which would run the user's main script a second time.
_LAUNCH = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from foretune.autotune.run.worker_main import serve; serve(int(sys.argv[2]), sys.argv[3])"
)
_POLL_S = 0.25
# For starting up, making inputs and compiling a whole space, none of which is one candidate's doing.
_LONG_LIMIT_S = 900.0


class Stopped(BaseException):
    """The run is ending. Not an `Exception`, so that it is never recorded against a candidate."""


class ProblemFailed(BaseException):
    """No candidate can be tried. Not an `Exception`, so that it ends a search."""


class StepFailed(Exception):
    """A request failed. `culprit` names the contender that was running, or is empty."""

    def __init__(self, failure: Failure, culprit: str) -> None:
        super().__init__(str(failure))
        self.failure, self.culprit = failure, culprit


class Worker:
    """A long-lived process that runs a `Bench`. It starts when it is first needed.

    One thread makes the requests, and any may call `close`. On Linux the process ends with that one thread.
    """

    def __init__(self, imports: Sequence[str] = ()) -> None:
        self._imports = imports
        self._process: _Process | None = None
        self._opened: DeviceProblem | None = None
        self._closed = threading.Event()

    def ask(self, subject: DeviceProblem, method: str, *arguments: Any) -> Any:
        """Call a method of a `Bench` that has `subject` open, or raise `StepFailed`."""
        try:
            if self._process is None:
                self._process, self._opened = _Process(self._closed), None
                self._request("import", (self._imports,), _LONG_LIMIT_S)
                self._process.unlink_marks()
            if self._opened is not subject:
                self._request("open", (subject.problem, subject.model, subject.device), _LONG_LIMIT_S)
                self._opened = subject
        except (StepFailed, OSError) as error:
            self._discard()
            raise ProblemFailed(str(error)) from None
        return self._request(method, arguments, _LONG_LIMIT_S if method == "screen" else subject.time_limit_s)

    def close(self) -> None:
        """End the process. A request in progress raises `Stopped`."""
        self._closed.set()
        self._discard()

    def _request(self, method: str, arguments: tuple[Any, ...], limit_s: float) -> Any:
        process = self._process
        if process is None:
            raise Stopped
        try:
            return process.request(method, arguments, limit_s)
        except StepFailed as error:
            if error.failure.spoils_process:
                self._discard()
            raise
        except BaseException:
            self._discard()
            raise

    def _discard(self) -> None:
        process, self._process = self._process, None
        if process:
            process.kill()


class _Process:
    def __init__(self, closed: threading.Event) -> None:
        if closed.is_set():
            raise Stopped
        self._closed = closed
        try:
            descriptor, self._marks_path = tempfile.mkstemp(prefix="foretune-worker-")
        except OSError:  # Tuning can go on with a full disk, only with less to say about a death.
            descriptor, self._marks_path = os.open(os.devnull, os.O_RDONLY), os.devnull
        self._marks = os.fdopen(descriptor, "rb", buffering=0)
        path = json.dumps([os.path.abspath(folder) for folder in sys.path])
        # A session of its own keeps Ctrl-C away from it, and lets us end the compilers that it starts.
        with unpinned():
            self._popen = subprocess.Popen(
                [sys.executable, "-c", _LAUNCH, path, str(os.getpid()), self._marks_path],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                start_new_session=True,
            )
        assert self._popen.stdin is not None
        assert self._popen.stdout is not None
        self._requests, self._answers = self._popen.stdin, listen(self._popen.stdout)

    def unlink_marks(self) -> None:
        """Once both sides have the file open it needs no name, and then a killed tuner leaves nothing."""
        if self._marks_path != os.devnull:
            with contextlib.suppress(OSError):
                os.unlink(self._marks_path)

    def request(self, method: str, arguments: tuple[Any, ...], limit_s: float) -> Any:
        before = self._last_mark()
        with contextlib.suppress(OSError, ValueError):  # If it is dead, the wait says how it died.
            send(self._requests, (method, arguments))
        result, failure = self._wait(limit_s)
        mark = self._last_mark()
        if self._closed.is_set():
            raise Stopped
        if failure:
            raise StepFailed(failure, "" if mark == before else mark.partition(" ")[2])
        return result

    def _wait(self, limit_s: float) -> tuple[Any, Failure | None]:
        # Counting polls, not reading a clock, keeps a suspended tuner from finding its worker hung.
        mark, idle_s = self._last_mark(), 0.0
        while idle_s < limit_s and not self._closed.is_set():
            try:
                answer: tuple[Any, Failure | None] | None = self._answers.get(timeout=_POLL_S)
            except queue.Empty:
                if self._popen.poll() is not None:  # A child of its own may still hold the pipe open.
                    return None, self._death()
                last, mark = mark, self._last_mark()
                idle_s = idle_s + _POLL_S if mark == last else 0.0
            else:
                return answer or (None, self._death())
        return None, Failure("hang", f"no answer in {limit_s:g} s")

    def _last_mark(self) -> str:
        try:
            self._marks.seek(0)
            return self._marks.read().partition(b"\n")[0].decode(errors="replace")
        except (OSError, ValueError):
            return ""

    def _death(self) -> Failure:
        try:
            status = self._popen.wait(timeout=10)
        except subprocess.TimeoutExpired:
            return Failure("crash", "the worker stopped answering")
        if status >= 0:
            return Failure("crash", f"the worker exited with status {status}")
        if -status == signal.SIGKILL:
            return Failure("crash", "the worker was killed, perhaps for want of memory")
        return Failure("crash", f"the worker died of signal {-status} ({signal.strsignal(-status)})")

    def kill(self) -> None:
        with contextlib.suppress(OSError):
            if sys.platform != "win32":
                os.killpg(self._popen.pid, signal.SIGKILL)
            self._popen.kill()
        # A process that is stuck in a driver may never be reaped.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._popen.wait(timeout=30)
        with contextlib.suppress(OSError):
            self._requests.close()
        self._marks.close()
        self.unlink_marks()
