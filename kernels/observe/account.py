"""The counts and times behind `foretune run --report`, which each of the command's processes keeps in a file.

The counters are mapped into memory, so a call makes no system call, and a process that is killed loses nothing.
After them come lines of JSON: the key of each row in turn, and what is to be said of the config files.
"""

import atexit
import contextlib
import json
import mmap
import os
import tempfile
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from foretune.kernels.configs.in_force import files_read
from foretune.kernels.errors import warn_once
from foretune.kernels.observe import hook
from foretune.kernels.observe.profiler import AddTime, Stopwatch

VARIABLE = "FORETUNE_REPORT"
"""Names the folder for the files."""

Key = tuple[str, str, str]
"""An op, the source of its config, and why it went to torch."""

_FIELDS = ("calls", "run_ns", "setup_ns")
# The first row is the process's own: when its first call began and its last ended, and the host's time in calls.
_FIRST, _LAST, _INSIDE = range(3)
_ROWS = 2048
_BYTES = 8 * len(_FIELDS) * _ROWS


class Accountant(Stopwatch):
    def __init__(self, folder: str) -> None:
        self._folder = folder
        super().__init__()

    def start_afresh(self) -> None:
        super().start_afresh()
        self._rows: dict[Key, int] = {}
        self._counters: Any = None

    def count(self, observed: hook.ObservedCall, result: Any, host_ns: int) -> AddTime:
        key = observed.op, observed.source, observed.why
        row, counters = self._rows.get(key) or self._new_row(key), self._counters
        # A repeated call's lookup is done only for the observers, so it is no cost of ours.
        setup_ns = 0 if observed.compile_ns is None else observed.compile_ns + observed.lookup_ns
        counters[row] += 1
        counters[row + 2] += setup_ns
        counters[_INSIDE] += host_ns + setup_ns
        counters[_LAST] = now = hook.now()
        counters[_FIRST] = counters[_FIRST] or now - host_ns - setup_ns

        def add_time(ns: int) -> None:
            counters[row + 1] += ns

        return add_time

    def _new_row(self, key: Key) -> int:
        try:
            if self._counters is None or len(self._rows) + 1 == _ROWS:
                self._open()
            with open(self._path, "a") as file:
                file.write(json.dumps([key, files_read()]) + "\n")
        except OSError as error:  # The command may have left this process behind.
            warn_once(f"a process is left out of the report: {error}", VARIABLE)
            hook.active.discard(self)
            self._counters = [0] * (_BYTES // 8)
        return self._rows.setdefault(key, len(_FIELDS) * (len(self._rows) + 1))

    def _open(self) -> None:
        self._rows = {}
        descriptor, self._path = tempfile.mkstemp(dir=self._folder)
        with open(descriptor, "r+b") as file:
            # Written out, since a full disk would otherwise show as a bus error in a call.
            file.write(bytes(_BYTES))
            file.flush()
            self._counters = memoryview(mmap.mmap(descriptor, _BYTES)).cast("q")

    def finish(self) -> None:
        with contextlib.suppress(RuntimeError):  # The program has left its GPU in a state of error.
            self.read_events(wait=True)


@dataclass
class Account:
    """The sums over a command's processes. `outside_ns` counts only from each one's first call to its last."""

    rows: dict[Key, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    files: set[str] = field(default_factory=set)
    processes: int = 0
    outside_ns: int = 0


def read_account(folder: Path) -> Account:
    account = Account()
    for content in map(Path.read_bytes, folder.iterdir()):
        # A process may have been killed before its first line, or in the middle of one.
        if not (lines := content[_BYTES:].split(b"\n")[:-1]):
            continue
        counters = memoryview(content[:_BYTES]).cast("q")
        for number, ((op, source, why), files) in enumerate(map(json.loads, lines), 1):
            account.rows[op, source, why].update(dict(zip(_FIELDS, counters[len(_FIELDS) * number :], strict=False)))
            account.files.update(files)
        span_ns = counters[_LAST] - counters[_FIRST]
        account.processes += 1
        account.outside_ns += max(span_ns - counters[_INSIDE], 0)  # The calls of several threads may overlap.
    return account


def follow_environment() -> None:
    if folder := os.environ.get(VARIABLE):
        hook.active.add(accountant := Accountant(folder))
        os.register_at_fork(after_in_child=accountant.start_afresh)
        atexit.register(accountant.finish)
