"""`record` and `FORETUNE_RECORD`: counting a program's problems into a workload file."""

import atexit
import contextlib
import os
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from multiprocessing import util as process_exit
from typing import TypeVar

from foretune.kernels.configs.workload import add_to_workload
from foretune.kernels.errors import FileError, ForetuneWarning, UsageError
from foretune.kernels.observe import hook
from foretune.kernels.problem import Problem

T = TypeVar("T")

# Servers and pool workers are ended by a signal, which runs no exit handler. So a recorder also saves as it
# goes: at each new problem and every few seconds, while that has taken under a second plus 2% of its life.
_SAVE_INTERVAL_NS = 5 * 10**9
_FREE_SAVING_NS = 10**9
_SAVING_SHARE = 0.02


class _Recorder:
    """This process's counts for one file, however many blocks and threads record to it."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.users: set[object] = set()
        self.start_afresh()

    def start_afresh(self) -> None:
        self._lock = threading.RLock()
        self._save_lock = threading.RLock()
        self._unsaved: Counter[Problem] = Counter()
        self._in_flight: Counter[Problem] = Counter()
        self._seen: set[Problem] = set()
        self._started_ns = self._saved_ns = hook.now()
        self._saving_ns = 0

    def watch(self, observed: hook.ObservedCall, run: Callable[[], T]) -> T:
        result = run()
        if observed.problem is not None:
            self.note(observed.problem)
        return result

    def note(self, problem: Problem) -> None:
        if self._count(problem):
            # The counts are kept, and the last save reports the fault if it is still there.
            with contextlib.suppress(FileError):
                self.save()

    def _count(self, problem: Problem) -> bool:
        """Count a call, and say whether a save is due."""
        with self._lock:
            self._unsaved[problem] += 1
            _save_when_worker_ends()
            is_new = problem not in self._seen
            self._seen.add(problem)
        now = hook.now()
        is_affordable = self._saving_ns < _FREE_SAVING_NS + _SAVING_SHARE * (now - self._started_ns)
        return is_affordable and (is_new or now - self._saved_ns > _SAVE_INTERVAL_NS)

    def save(self) -> None:
        """However this ends, Ctrl-C included, each call is either in the file or still here, and never both."""
        with self._save_lock:
            started = self._saved_ns = hook.now()
            try:
                self._write()  # What an earlier save couldn't.
                with self._lock:
                    self._in_flight, self._unsaved = self._unsaved, Counter()
                self._write()
            finally:
                self._saving_ns += hook.now() - started

    def _write(self) -> None:
        if self._in_flight:
            add_to_workload(self.path, self._in_flight, self._in_flight.clear)

    def save_or_warn(self) -> None:
        try:
            self.save()
        except FileError as error:
            warnings.warn(f"{error}; recorded calls are lost", ForetuneWarning, stacklevel=2)


_recorders: dict[str, _Recorder] = {}
_lock = threading.RLock()
_finalizer: process_exit.Finalize | None = None


@contextlib.contextmanager
def record(path: str | os.PathLike[str]) -> Iterator[None]:
    """Add the problems that the block meets to the workload file `path`, for `foretune tune --workload`.

    It counts the calls of every thread, and of processes forked inside the block. A file that can't be written,
    or that holds something else, raises an error before the block starts.
    """
    user, has_finished = object(), False
    recorder = _join(path, user)
    try:
        yield
        has_finished = True
        _leave(recorder, user, recorder.save)
    except BaseException as error:
        # The block's own error, or an interrupt of the last save.
        if not (has_finished and isinstance(error, FileError)):
            _leave(recorder, user, recorder.save_or_warn)
        raise


def _join(path: str | os.PathLike[str], user: object) -> _Recorder:
    name = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(name, str) or not name or "\0" in name:
        raise UsageError(f'record needs the path of a file, such as "workload.json", not {path!r:.60}')
    # Resolved now, since the program may change its folder.
    try:
        file = os.path.realpath(os.path.expanduser(name))
    except FileNotFoundError:
        raise FileError(f"{name}: can't be saved: the working folder is gone") from None
    add_to_workload(file, {})
    with _lock:
        recorder = _recorders.setdefault(file, _Recorder(file))
        recorder.users.add(user)
        hook.attach(recorder)
    return recorder


def _leave(recorder: _Recorder, user: object, save: Callable[[], None]) -> None:
    """Safe to repeat. A recorder whose save is interrupted stays listed, so that it is saved again at exit."""
    with _lock:
        recorder.users.discard(user)
        if not recorder.users:
            hook.detach(recorder)
    try:
        save()
    except FileError:
        _forget(recorder)
        raise
    _forget(recorder)


def _forget(recorder: _Recorder) -> None:
    with _lock:
        if not recorder.users and _recorders.get(recorder.path) is recorder:
            del _recorders[recorder.path]


def _save_all() -> None:
    for recorder in list(_recorders.values()):
        try:
            recorder.save_or_warn()
        except KeyboardInterrupt:  # The process is ending anyway, and a second one does stop it.
            recorder.save_or_warn()


def _save_when_worker_ends() -> None:
    # A multiprocessing worker skips atexit. It also drops the finalizers that were made before it started, so
    # each call checks.
    global _finalizer
    if _finalizer is None or not _finalizer.still_active():
        _finalizer = process_exit.Finalize(None, _save_all, exitpriority=0)


def _after_fork() -> None:
    # The parent saves what it has counted, and a thread that held a lock doesn't exist here.
    global _lock
    _lock = threading.RLock()
    for recorder in _recorders.values():
        recorder.start_afresh()


def _follow_environment() -> None:
    if path := os.environ.get("FORETUNE_RECORD"):
        try:
            _join(path, "FORETUNE_RECORD")
        except FileError as error:
            warnings.warn(f"FORETUNE_RECORD: {error}; nothing is recorded", ForetuneWarning, stacklevel=2)


atexit.register(_save_all)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
_follow_environment()
