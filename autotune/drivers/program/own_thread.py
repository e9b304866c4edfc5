"""The thread in which a problem is tuned, while the program's own waits.

It has none of that thread's modes, profilers or current stream, and none of the program's signal handlers runs in it.
Its OpenMP team ends with it. One that stayed would hang torch in any process that the program forks later.
"""

import atexit
import contextvars
import functools
import os
import threading
import time
from collections.abc import Callable
from typing import Any

from foretune.autotune.drivers.program.session import Session
from foretune.autotune.drivers.program.steps import ProgramSteps
from foretune.autotune.failures import Stopped
from foretune.kernels.backends import forks
from foretune.kernels.backends.cpu.host import openmp_functions
from foretune.kernels.observe import hook

_POLL_S = 0.5
# How long the step in progress gets to end: when the program is to go on, to fork, and to exit.
_STOP_LIMIT_S, _FORK_LIMIT_S, _EXIT_LIMIT_S = 2.0, 5.0, 10.0
_OMP_PAUSE_SOFT = 1

_latest: "TuningThread | None" = None
_forking = threading.RLock()
_is_forking = _is_exiting = False


class TuningThread(threading.Thread):
    def __init__(self, session: Session, is_late: Callable[[], bool]) -> None:
        super().__init__(name="foretune-tuning", daemon=True)
        self.steps = ProgramSteps(session, self.should_stop)
        self._is_late, self._is_told_to_stop = is_late, False
        self._ended, self._resting = threading.Event(), threading.Event()
        self._error: BaseException | None = None

    def finish(self, work: Callable[["TuningThread"], None]) -> bool:
        """Do `work` in this thread, and say whether it came to its end. If not, it may still be in a long step."""
        global _latest
        if _is_exiting:
            return False
        # In the caller's context, since Triton keeps the program's allocator there.
        self._work: Callable[[], None] | None = functools.partial(contextvars.copy_context().run, work, self)
        _latest = self
        _dismiss_openmp_team()
        with self.steps.noting_signals():
            try:
                self.start()
                while not (self._ended.wait(_POLL_S) or self._is_late()):
                    self.steps.end_if_blamed()
            finally:  # Also if one of the program's signal handlers has raised.
                self.stop(_STOP_LIMIT_S)
        if _is_exiting and threading.current_thread().daemon:
            time.sleep(_EXIT_LIMIT_S)  # A thread that is in torch as the interpreter ends aborts the process.
        error, self._error = self._error, None
        if error and not isinstance(error, Stopped):
            raise error
        return self._ended.is_set() and error is None

    def run(self) -> None:
        try:
            assert self._work is not None
            with hook.unseen():
                self._work()
        except BaseException as error:
            self._error = Stopped() if isinstance(error, Stopped) else error  # Its traceback holds the copies.
        finally:
            self._work, self._is_late = None, lambda: False  # They hold the program's tensors.
            self._ended.set()
            self._resting.set()

    def should_stop(self) -> bool:
        """For this thread to ask between steps and while it waits. It lets any fork happen first."""
        if _is_forking:
            self._resting.set()
            with _forking:
                self._resting.clear()
        return self._is_told_to_stop or self._is_late()

    def stop(self, limit_s: float) -> None:
        self._is_told_to_stop = True
        if self.is_alive():
            self._ended.wait(limit_s)

    def wait_for_rest(self) -> None:
        if self.is_alive() and not is_tuner():
            self._resting.wait(_FORK_LIMIT_S)


def is_tuner() -> bool:
    """Whether the caller is the tuner itself."""
    return isinstance(threading.current_thread(), TuningThread)


def heed_forks_and_exits() -> None:
    """Let the program fork or end in any of its threads, while another is waiting for a problem to be tuned."""
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
    atexit.register(_at_exit)
    for name in ("_exit", "execv", "execve"):  # These skip atexit, and multiprocessing's children end so.
        setattr(os, name, _blaming_no_config(getattr(os, name)))


def _dismiss_openmp_team() -> None:
    """With two teams alive OpenMP stops spinning, and threaded configs would seem slow. It comes back when needed."""
    if not forks.in_child:  # There it would wait for the parent's threads.
        for pause in openmp_functions("omp_pause_resource_all").values():
            pause(_OMP_PAUSE_SOFT)


def _before_fork() -> None:
    """In the middle of a step, tuning may hold a lock that the child needs, such as that of an import."""
    global _is_forking
    _forking.acquire()
    _is_forking = True
    if _latest:
        _latest.wait_for_rest()


def _after_fork() -> None:
    global _is_forking
    _is_forking = False
    _forking.release()


def _in_child() -> None:
    global _latest, _forking, _is_forking
    if _latest:
        _latest.steps.stop_noting_signals()
    _latest, _forking, _is_forking = None, threading.RLock(), False


def _at_exit() -> None:
    global _is_exiting
    _is_exiting = True
    if _latest:
        _latest.steps.note_ending()
        _latest.stop(_EXIT_LIMIT_S)


def _blaming_no_config(end: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(end)
    def note_and_end(*args: Any, **kwargs: Any) -> Any:
        if _latest and not is_tuner():
            _latest.steps.note_ending()
        return end(*args, **kwargs)

    return note_and_end
