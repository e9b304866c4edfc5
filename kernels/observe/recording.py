"""`record` and `FORETUNE_RECORD`: counting a program's problems into a workload file."""

import atexit
import contextlib
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from multiprocessing import util as workers

import torch

from foretune.kernels.backends import backend_for
from foretune.kernels.configs.workload import Gradients, add_to_workload
from foretune.kernels.errors import FileError, UsageError, warn
from foretune.kernels.observe import hook
from foretune.kernels.problem import Problem

# Servers and pool workers are ended by a signal, which runs no exit handler. So a recorder also saves as it
# goes: at each new problem and every few seconds, while that has taken under a second plus 2% of its life.
_SAVE_INTERVAL_NS, _FREE_SAVING_NS, _SAVING_SHARE = 5 * 10**9, 10**9, 0.02


class _Recorder(hook.Observer):
    """This process's counts for one file, however many blocks and threads record to it."""

    def __init__(self, path: str, is_temporary: bool) -> None:
        self._path, self._is_temporary, self.users = path, is_temporary, 0
        self.start_afresh()

    def start_afresh(self) -> None:
        self._lock = threading.RLock()
        self._unsaved: Counter[Problem] = Counter()
        self._gradients = Gradients()
        self._devices: set[torch.device] = set()
        self._start_pacing()

    def _start_pacing(self) -> None:
        self._seen: set[Problem] = set()
        self._started_ns = self._saved_ns = hook.now()
        self._saving_ns = 0

    def join(self) -> None:
        with self._lock:
            self.users += 1
            if self not in hook.active:
                self._start_pacing()
                hook.active.add(self)

    def watch(self, observed: hook.ObservedCall, run: Callable[[], hook.T]) -> hook.T:
        result = run()
        if observed.problem and not hook.came_back(observed):
            with self._lock:
                self._devices.add(hook.device_of(observed.arguments))
                if observed.backward is not None:
                    self._gradients[observed.problem, observed.backward] += 1
        return result

    def note(self, problem: Problem) -> None:
        with self._lock:
            self._unsaved[problem] += 1
            now = hook.now()
            is_due = problem not in self._seen or now - self._saved_ns > _SAVE_INTERVAL_NS
            self._seen.add(problem)
            if is_due and self._saving_ns < _FREE_SAVING_NS + _SAVING_SHARE * (now - self._started_ns):
                # The counts are kept, and the last save reports the fault if it is still there.
                with contextlib.suppress(FileError):
                    self._save()
                self._saved_ns, self._saving_ns = now, self._saving_ns + hook.now() - now

    def leave(self, may_raise: bool = False) -> None:
        """Save for a user that is done. Counts that two interrupts keep from the file are saved at exit."""
        with self._lock:
            self.users -= 1
            if self.users <= 0:
                hook.active.discard(self)
            try:
                try:
                    self._save()
                except KeyboardInterrupt:
                    self._save()
                    raise
            except FileError as error:
                if self.users <= 0:
                    self._clear()
                if may_raise:
                    raise
                warn(f"{error}; recorded calls are lost")

    def _save(self) -> None:
        """However this ends, Ctrl-C included, each call is either in the file or still here, and never both."""
        if self._unsaved and (not self._is_temporary or os.path.exists(self._path)):
            models = [backend.identify(device) for device in self._devices if (backend := backend_for(device))]
            add_to_workload(self._path, self._unsaved, self._clear, self._gradients, models)

    def _clear(self) -> None:
        self._unsaved.clear()
        self._gradients.clear()


_recorders: dict[str, _Recorder] = {}


@contextlib.contextmanager
def record(path: str | os.PathLike[str]) -> Iterator[None]:
    """Add the problems that the block meets to the workload file `path`, for `foretune tune --workload`.

    It counts the calls of every thread, and of processes forked inside the block. A file that can't be written,
    or that holds something else, raises an error before the block starts.
    """
    recorder, has_finished = join(path), False
    try:
        yield
        has_finished = True
    finally:
        recorder.leave(may_raise=has_finished)


def join(path: str | os.PathLike[str], is_temporary: bool = False) -> _Recorder:
    """Record to `path` from now on. A temporary file is not made again once it has been removed."""
    name = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(name, str) or not name or "\0" in name:
        raise UsageError(f'record needs the path of a file, such as "workload.json", not {path!r:.60}')
    # Resolved now, since the program may change its folder.
    try:
        file = os.path.realpath(os.path.expanduser(name))
    except FileNotFoundError:
        raise FileError(f"{name}: can't be saved: the working folder is gone") from None
    add_to_workload(file, {})
    recorder = _recorders.setdefault(file, _Recorder(file, is_temporary))
    recorder.join()
    return recorder


def _save_all() -> None:
    while _recorders:
        _, recorder = _recorders.popitem()
        with contextlib.suppress(KeyboardInterrupt):  # The process is ending anyway.
            recorder.leave()


def _save_when_worker_ends(_: object = None) -> None:
    """A multiprocessing worker skips atexit, and drops the finalizers that were made before it started."""
    workers.Finalize(None, _save_all, exitpriority=0)


def _after_fork() -> None:
    # The parent saves what it has counted, and a thread that held a lock doesn't exist here.
    for recorder in _recorders.values():
        recorder.start_afresh()


def _follow_environment() -> None:
    if path := os.environ.get("FORETUNE_RECORD"):
        try:
            join(path)
        except FileError as error:
            warn(f"FORETUNE_RECORD: {error}; nothing is recorded")


atexit.register(_save_all)
_save_when_worker_ends()
workers.register_after_fork(_save_all, _save_when_worker_ends)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
_follow_environment()
