"""A process's steps and the way that it ends, so that `foretune tune` can tell whether a config ended it."""

import contextlib
import ctypes
import faulthandler
import fcntl
import functools
import os
import signal
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NoReturn

from foretune.autotune.drivers.program.session import Process, Session
from foretune.autotune.failures import Failure, ProblemError, Stopped
from foretune.autotune.processes.steps import SETUP_LIMIT_S, Step, StepFile

# What launchers, schedulers and users end a process with. No kernel raises these.
_SENT_BY_OTHERS = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
FAULTS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT)

# Unlike `signal.getsignal`, these see handlers that were installed from C.
_handler_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(("PyOS_setsig", ctypes.pythonapi))


class ProgramSteps(StepFile):
    """This process's files, while it tunes one problem. Once it `should_stop`, the next step raises `Stopped`."""

    def __init__(self, session: Session, should_stop: Callable[[], bool]) -> None:
        steps, self._ending = _open(session.steps, os.getpid())
        super().__init__(steps.fileno)
        os.ftruncate(self._ending.fileno(), 0)
        self._session, self._should_stop, self._last_seen = session, should_stop, Step()
        self._noted: dict[int, object] = {}
        self._notes_faults = False

    @contextlib.contextmanager
    def about(self, key: str, problem: str) -> Iterator[None]:
        self.step = Step(key=key, problem=problem)
        try:
            yield
        finally:
            super().write()

    def write(self, name: str = "", limit_s: float = SETUP_LIMIT_S, failure: Failure | None = None) -> None:
        # Also as a step ends, since the program may have gone on, and changed what the config was compared with.
        if not failure and self._should_stop():
            raise Stopped
        super().write(name, limit_s, failure)

    def end_process(self, failure: Failure) -> NoReturn:
        if failure.kind == "out of memory":
            raise ProblemError(f"its copies don't fit beside the program's tensors ({failure})")
        super().end_process(failure)

    def end_if_blamed(self) -> None:
        """`foretune tune` can't kill a hung process on another machine."""
        step, last, self._last_seen = self.step, self._last_seen, self.step
        if step.name and step == last and step.name in self._session.deaths(step.key):
            self.exit()

    def note_ending(self) -> None:
        """Say that the process is ending for a reason of the program's."""
        with contextlib.suppress(OSError):
            os.write(self._ending.fileno(), b"\n")

    @contextlib.contextmanager
    def noting_signals(self) -> Iterator[None]:
        """Have a fault or a signal from outside leave a note, and then do what it would have done.

        Unlike a handler in Python, faulthandler's can be set from any thread, and runs while a kernel holds the GIL.
        """
        # It has only one registration for a signal, so the program's own must stay.
        left_alone = (int(signal.SIG_IGN), _faulthandlers_handler())
        self._noted = {n: signal.getsignal(n) for n in _SENT_BY_OTHERS if _handler_of(n) not in left_alone}
        for number in self._noted:
            faulthandler.register(number, self._ending, all_threads=False, chain=True)
        self._notes_faults = not any(map(_handler_of, FAULTS))
        if self._notes_faults:
            faulthandler.enable(self._ending, all_threads=False)
        try:
            yield
        finally:
            self.stop_noting_signals()

    def stop_noting_signals(self) -> None:
        if self._notes_faults:
            faulthandler.disable()
        noted, self._noted, self._notes_faults = self._noted, {}, False
        for number, programs in noted.items():
            handler = _handler_of(number)
            faulthandler.unregister(number)
            # A handler that the program has set meanwhile stays. One from C doesn't: LLVM sets its own at Triton's
            # first compile, and would pass each signal on to faulthandler's, which now ignores it.
            if signal.getsignal(number) is not programs:
                _set_handler(number, handler)


@functools.cache
def _faulthandlers_handler() -> int:
    faulthandler.register(signal.SIGURG, 2, chain=True)
    address: int = _handler_of(signal.SIGURG)
    faulthandler.unregister(signal.SIGURG)
    return address


class _LockedFile:
    """It stays open for the life of the process, though the program may close it and reuse its descriptor."""

    def __init__(self, path: Path, flags: int) -> None:
        self._path, self._flags = path, flags
        self._open()

    def _open(self) -> None:
        self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT | self._flags, 0o666)
        fcntl.lockf(self._descriptor, fcntl.LOCK_EX)

    def fileno(self) -> int:
        with contextlib.suppress(OSError):
            # By the path, since a removed file's inode may have gone to one of the program's.
            if os.path.samestat(os.fstat(self._descriptor), self._path.stat()):
                return self._descriptor
        self._open()
        return self._descriptor


@functools.cache
def _open(folder: str, pid: int) -> tuple[_LockedFile, _LockedFile]:
    process = Process.new(folder, pid)
    ending = _LockedFile(process.ending_path, os.O_APPEND)
    return _LockedFile(process.step_path, 0), ending
