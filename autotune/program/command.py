"""Starting the user's command, and in tuning watching over it."""

import contextlib
import fcntl
import os
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn

from foretune.autotune.failures import Failure
from foretune.autotune.program.session import Process, Session, TuningStep
from foretune.autotune.program.steps import FAULTS
from foretune.kernels.backends.cpu.host import unpinned
from foretune.kernels.errors import UsageError, quote

_Child = subprocess.Popen[bytes]
_STARTUP = str(Path(__file__).with_name("startup"))
_INTERRUPTIONS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_CRASH = Failure("crash", "it ended the process")
_POLL_S = 0.1
_WIND_DOWN_S = 10.0
"""How long the rest of a program gets to end by itself, after a candidate has ended one of its processes."""


class Death(NamedTuple):
    step: TuningStep
    failure: Failure


def environment_for(command: Sequence[str], changes: Mapping[str, str] | None = None) -> dict[str, str]:
    """The environment in which each Python process of `command` starts with our `sitecustomize`."""
    if not command:
        raise UsageError("give the command after --, as in `-- python train.py`")
    if shutil.which(command[0]) is None:
        advice = f"; did you mean `-- python {command[0]}`?" if command[0].endswith(".py") else ""
        raise UsageError(f"can't run {quote(command[0])}: it is not an executable file or on the PATH{advice}")
    others = [folder for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder not in ("", _STARTUP)]
    return {**os.environ, "PYTHONPATH": os.pathsep.join([_STARTUP, *others]), **(changes or {})}


def become(command: Sequence[str]) -> NoReturn:
    """Put `command` in this process's place, so that signals and the exit status are its own."""
    environment = environment_for(command)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    with unpinned():
        os.execvpe(command[0], list(command), environment)


class RunningCommand:
    """One start of the command. `deaths` are the steps that ended one of its processes.

    `suspects` are those at which one died with no sign that the step did it, as when it is killed.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self.deaths: list[Death] = []
        self.suspects: dict[TuningStep, Process] = {}
        self._ages: dict[Process, tuple[TuningStep | None, float]] = {}
        self._seen_alive: set[Process] = set()
        self.is_interrupted = False

    def run(
        self, command: Sequence[str], environment: Mapping[str, str], as_json: bool, on_poll: Callable[[], None]
    ) -> int:
        """The command's exit status, as a shell gives it. With `as_json`, its output goes to stderr."""
        sys.stdout.flush()

        def start() -> _Child:
            # It gets the descriptors that we were given, such as the one by which an MPI rank reaches its launcher.
            with unpinned():
                return subprocess.Popen(command, env=environment, stdout=2 if as_json else None, close_fds=False)

        since_death_s = 0.0
        with self._passing_on_signals(start) as process:
            try:
                # Counting polls, not reading a clock, keeps a suspended job from being found hung.
                while process.poll() is None and since_death_s < _WIND_DOWN_S:
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        process.wait(_POLL_S)
                    self._look()
                    on_poll()
                    since_death_s += _POLL_S * bool(self.deaths)
                self._look(has_ended=process.poll() is not None)
            finally:
                self._end(process)
        status = process.returncode
        for step, dead in list(self.suspects.items()):
            if dead.pid == process.pid and -status in FAULTS:  # A handler of the program's took the signal first.
                self._blame(step, _CRASH)
        return status if status >= 0 else 128 - status

    def _look(self, has_ended: bool = False) -> None:
        for process in self._session.processes():
            step, (last, age_s) = process.step(), self._ages.get(process, (None, 0.0))
            self._ages[process] = step, (age_s := age_s + _POLL_S if step == last else 0.0)
            if is_locked := _is_locked(process):
                self._seen_alive.add(process)
            if step is None or self.is_interrupted or step in (death.step for death in self.deaths):
                continue
            # Some cluster file systems don't show one node's locks to another.
            if not is_locked and (has_ended or process.pid or process in self._seen_alive):
                # Read again, since it may have gone on and ended in the meantime.
                if step := process.step():
                    self._judge(process, step)
            elif age_s > step.limit_s:
                self._blame(step, Failure("hang", f"no answer in {step.limit_s:g} s"))
                _kill(process)

    def _judge(self, dead: Process, step: TuningStep) -> None:
        if self.suspects.get(step) == dead:
            return
        ending = dead.ending_path.read_bytes()
        if ending and not ending.startswith(b"Fatal Python error"):
            return
        if step.failure:
            self._blame(step, Failure(*step.failure))  # type: ignore[arg-type]
        elif ending or self._session.suspect(step):
            self._blame(step, _CRASH)
        else:
            self.suspects[step] = dead

    def _blame(self, step: TuningStep, failure: Failure) -> None:
        self.suspects.pop(step, None)
        self._session.record_death(step, failure)
        self.deaths.append(Death(step, failure))

    def _end(self, process: _Child) -> None:
        if process.poll() is None:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_WIND_DOWN_S)
            process.kill()
            process.wait()
        # Ranks that wait for a dead one would hold their devices.
        for rank in filter(_is_locked, self._ages if self.deaths else ()):
            _kill(rank)

    @contextlib.contextmanager
    def _passing_on_signals(self, start: Callable[[], _Child]) -> Iterator[_Child]:
        process, early = None, []

        def pass_on(number: int, frame: object) -> None:
            self.is_interrupted |= number in _INTERRUPTIONS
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
