"""A process writes down each step before it takes it, so that another can tell which one hung or ended it.

Steps go in a file, since a message would wake the watcher in the middle of a timing.
"""

import contextlib
import itertools
import json
import os
import sys
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from foretune.autotune.failures import Failure

SETUP_LIMIT_S = 900.0
"""For starting up, making inputs and compiling a whole space, none of which is one candidate's doing."""

_SPOILT_STATUS = 70
_numbers = itertools.count()


class Step(NamedTuple):
    """`name` is empty between steps, and `number` is new each time. A `failure` is why the process is ending itself.

    In a program, `key` and `problem` say what is being tuned.
    """

    name: str = ""
    limit_s: float = SETUP_LIMIT_S
    number: int = 0
    key: str = ""
    problem: str = ""
    failure: Failure | None = None

    @staticmethod
    def parse(content: bytes) -> "Step":
        with contextlib.suppress(ValueError, TypeError):
            step = Step(*json.loads(content.partition(b"\n")[0]))
            return step._replace(failure=step.failure and Failure(*step.failure))
        return Step()


class StepFile:
    """The side that works. `fileno` gives the file's descriptor."""

    def __init__(self, fileno: Callable[[], int]) -> None:
        self._fileno, self.step = fileno, Step()

    def write(self, name: str = "", limit_s: float = SETUP_LIMIT_S, failure: Failure | None = None) -> None:
        self.step = self.step._replace(name=name, limit_s=limit_s, number=next(_numbers), failure=failure)
        with contextlib.suppress(OSError):  # The watcher may have ended before this process.
            os.lseek(descriptor := self._fileno(), 0, os.SEEK_SET)
            os.write(descriptor, f"{json.dumps(self.step)}\n".encode())

    def end_process(self, failure: Failure) -> NoReturn:
        """The device can't be trusted now. An exception would let a program save a checkpoint from it."""
        self.write(self.step.name, failure=failure)
        self.exit()

    def exit(self) -> NoReturn:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        os._exit(_SPOILT_STATUS)


class Watchdog:
    """The side that watches one process. It counts polls, since a clock would find a suspended job hung."""

    def __init__(self, poll_s: float) -> None:
        self._poll_s, self._step, self._age_s = poll_s, Step(), 0.0

    def poll(self, step: Step) -> Failure | None:
        """The hang, if the process has been at `step` for too long."""
        self._step, self._age_s = step, self._age_s + self._poll_s if step == self._step else 0.0
        return Failure("hang", f"no answer in {step.limit_s:g} s") if self._age_s > step.limit_s else None
