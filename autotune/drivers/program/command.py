"""Starting the user's command, and in tuning watching over it."""

import contextlib
import fcntl
import os
import shutil
import signal
import subprocess
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NoReturn

from foretune.autotune.drivers.program.session import Process, Session
from foretune.autotune.drivers.program.steps import FAULTS
from foretune.autotune.failures import Failure
from foretune.autotune.processes.steps import Step, Watchdog
from foretune.autotune.session.folder import digest
from foretune.kernels.backends.cpu.host import unpinned
from foretune.kernels.errors import UsageError, quote

_Child = subprocess.Popen[bytes]
_STARTUP = str(Path(__file__).with_name("startup"))
_INTERRUPTIONS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_CRASH = Failure("crash", "it ended the process")
_POLL_S = 0.1
_WIND_DOWN_S = 10.0
"""How long the rest of a program gets to end by itself, after a candidate has ended one of its processes."""


def environment_for(command: Sequence[str], patches: bool) -> dict[str, str]:
    """The environment in which each Python process of `command` starts with our `sitecustomize`."""
    if not command:
        raise UsageError("give the command after --, as in `-- python train.py`")
    if shutil.which(command[0]) is None:
        advice = f"; did you mean `-- python {command[0]}`?" if command[0].endswith(".py") else ""
        raise UsageError(f"can't run {quote(command[0])}: it is not an executable file or on the PATH{advice}")
    others = [folder for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder not in ("", _STARTUP)]
    return {**os.environ, "PYTHONPATH": os.pathsep.join([_STARTUP, *others]), "FORETUNE_PATCH": "1" * patches}


def become(command: Sequence[str], patches: bool) -> NoReturn:
    """Put `command` in this process's place, so that signals and the exit status are its own."""
    environment = environment_for(command, patches)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    with unpinned():
        os.execvpe(command[0], list(command), environment)


class RunningCommand:
    """One start of the command. `status` is as a shell gives it, and `deaths` are the steps that ended a process.

    `suspects` are those at which one died with no sign that the step did it, as when it is killed.
    """

    def __init__(self, session: Session) -> None:
        self._session, self.status, self._signals = session, 0, list[int]()
        self.deaths: dict[Step, Failure] = {}
        self.suspects: dict[Step, Process] = {}
        self._watchdogs: dict[Process, Watchdog] = defaultdict(lambda: Watchdog(_POLL_S))
        self._seen_alive: set[Process] = set()

    @property
    def is_interrupted(self) -> bool:
        return any(number in _INTERRUPTIONS for number in self._signals)

    def run(
        self, command: Sequence[str], variables: dict[str, str], as_json: bool, on_poll: Callable[[], None]
    ) -> None:
        """With `as_json`, the command's output goes to stderr."""
        sys.stdout.flush()
        environment, since_death_s = variables | self._session.as_variable(), 0.0

        def start() -> _Child:
            # It gets the descriptors that we were given, such as the one by which an MPI rank reaches its launcher.
            with unpinned():
                return subprocess.Popen(command, env=environment, stdout=2 if as_json else None, close_fds=False)

        with passing_on_signals(start, self._signals) as process:
            try:
                while process.poll() is None and since_death_s < _WIND_DOWN_S:
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        process.wait(_POLL_S)
                    self._look()
                    on_poll()
                    since_death_s += _POLL_S * bool(self.deaths)
                self._look(has_ended=process.poll() is not None)
            finally:
                self._end(process)
        for step, dead in list(self.suspects.items()):
            if dead.pid == process.pid and -process.returncode in FAULTS:  # A handler of the program's came first.
                self._blame(step, _CRASH)
        self.status = process.returncode if process.returncode >= 0 else 128 - process.returncode

    def _look(self, has_ended: bool = False) -> None:
        for process in map(Process, Path(self._session.steps).glob("*.step")):
            # The lock comes first, so that the step of a process that has ended is its last.
            is_locked, step = _is_locked(process), Step.parse(process.step_path.read_bytes())
            hang = self._watchdogs[process].poll(step)
            if is_locked:
                self._seen_alive.add(process)
            if not step.name or self.is_interrupted or step in self.deaths or self.suspects.get(step) == process:
                continue
            # Some cluster file systems don't show one node's locks to another.
            if not is_locked and (has_ended or process.pid or process in self._seen_alive):
                self._judge(process, step)
            elif hang:
                self._blame(step, hang)
                _kill(process)

    def _judge(self, dead: Process, step: Step) -> None:
        ending, folder = dead.ending_path.read_bytes(), self._session.folder
        if ending and not ending.startswith(b"Fatal Python error"):
            return
        if step.failure or ending or folder.read(note := f"{digest((step.key, step.name))}.suspect"):
            self._blame(step, step.failure or _CRASH)
        else:
            folder.write(note, True)
            self.suspects[step] = dead

    def _blame(self, step: Step, failure: Failure) -> None:
        self.suspects.pop(step, None)
        self.deaths[step] = failure
        self._session.folder.write(f"{step.key}.deaths", self._session.deaths(step.key) | {step.name: failure})

    def _end(self, process: _Child) -> None:
        if process.poll() is None:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_WIND_DOWN_S)
            process.kill()
            process.wait()
        # Ranks that wait for a dead one would hold their devices.
        for rank in filter(_is_locked, self._watchdogs if self.deaths else ()):
            _kill(rank)


@contextlib.contextmanager
def passing_on_signals(start: Callable[[], _Child], heard: list[int] | None = None) -> Iterator[_Child]:
    """Start a child that gets the signals which are sent to this process. They are added to `heard`."""
    process, early = None, []

    def pass_on(number: int, frame: object) -> None:
        if heard is not None:
            heard.append(number)
        if process is None:
            early.append(number)
        # A terminal's Ctrl-C has reached it too.
        elif number not in (signal.SIGINT, signal.SIGQUIT) or not _is_in_the_foreground():
            process.send_signal(number)

    # A scheduler sends the last two to warn a job of its end.
    numbers = (*_INTERRUPTIONS, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
    is_main = threading.current_thread() is threading.main_thread()
    heeded = [number for number in numbers if is_main and signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, pass_on) for number in heeded}
    try:
        process = start()
        for number in early:
            process.send_signal(number)
        yield process
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _is_in_the_foreground() -> bool:
    try:
        with open("/dev/tty", "rb") as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def _is_locked(process: Process) -> bool:
    """This tells whether it lives, since its id may be a zombie's, or by now another process's."""
    with process.step_path.open("rb") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError:
            return True
    return False


def _kill(process: Process) -> None:
    """One on another machine ends itself if it finds that it was blamed, and is otherwise left to its launcher."""
    if process.pid:
        with contextlib.suppress(ProcessLookupError):
            os.kill(process.pid, signal.SIGKILL)
