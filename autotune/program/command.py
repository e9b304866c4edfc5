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
from foretune.autotune.program.session import Session, TuningStep
from foretune.kernels.backends.cpu.host import unpinned
from foretune.kernels.errors import UsageError, quote

_STARTUP = str(Path(__file__).with_name("startup"))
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
    """One start of the command. `deaths` are the steps that ended one of its processes."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self.deaths: list[Death] = []
        self._ages: dict[int, tuple[TuningStep | None, float]] = {}
        self._is_interrupted = False

    def run(
        self, command: Sequence[str], environment: Mapping[str, str], as_json: bool, on_poll: Callable[[], None]
    ) -> int:
        """The command's exit status, as a shell gives it. With `as_json`, its output goes to stderr."""
        sys.stdout.flush()
        with unpinned():
            process = subprocess.Popen(command, env=environment, stdout=2 if as_json else None)
        since_death_s = 0.0
        with self._passing_on_signals(process):
            try:
                # Counting polls, not reading a clock, keeps a suspended job from being found hung.
                while process.poll() is None and since_death_s < _WIND_DOWN_S:
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        process.wait(_POLL_S)
                    self._look()
                    on_poll()
                    since_death_s += _POLL_S * bool(self.deaths)
                self._look()
            finally:
                self._end(process)
        if self._is_interrupted:
            raise KeyboardInterrupt
        status = process.returncode
        return status if status >= 0 else 128 - status

    def _look(self) -> None:
        for pid, step in self._session.current_steps():
            last, age_s = self._ages.get(pid, (None, 0.0))
            self._ages[pid] = step, (age_s := age_s + _POLL_S if step == last else 0.0)
            if step is None or self._is_interrupted or step in (death.step for death in self.deaths):
                continue
            if not self._is_alive(pid):
                # Read again, since it may have gone on and ended in the meantime.
                step = dict(self._session.current_steps()).get(pid)
                if step and not self._session.terminated_path(pid).stat().st_size:
                    self._blame(step, Failure(*step.failure or ("crash", "it ended the process")))  # type: ignore[arg-type]
            elif age_s > step.limit_s:
                self._blame(step, Failure("hang", f"no answer in {step.limit_s:g} s"))
                _kill(pid)

    def _blame(self, step: TuningStep, failure: Failure) -> None:
        self._session.record_death(step, failure)
        self.deaths.append(Death(step, failure))

    def _is_alive(self, pid: int) -> bool:
        """By its lock, since its id may be a zombie's, or by now another process's."""
        with self._session.step_path(pid).open("rb") as file:
            try:
                fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except OSError:
                return True
        return False

    def _end(self, process: "subprocess.Popen[bytes]") -> None:
        if process.poll() is None:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_WIND_DOWN_S)
            process.kill()
            process.wait()
        # Ranks that wait for a dead one would hold their devices.
        for pid in filter(self._is_alive, self._ages if self.deaths else ()):
            _kill(pid)

    @contextlib.contextmanager
    def _passing_on_signals(self, process: "subprocess.Popen[bytes]") -> Iterator[None]:
        def pass_on(number: int, frame: object) -> None:
            self._is_interrupted = True
            if number != signal.SIGINT or not _is_in_the_foreground():  # A terminal's Ctrl-C has reached it too.
                process.send_signal(number)

        numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        is_main = threading.current_thread() is threading.main_thread()
        heeded = [number for number in numbers if is_main and signal.getsignal(number) != signal.SIG_IGN]
        before = {number: signal.signal(number, pass_on) for number in heeded}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


def _is_in_the_foreground() -> bool:
    try:
        with open("/dev/tty", "rb") as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def _kill(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)
