"""A problem's trials, as an Optuna study that is stored one by one. A search that was cut off goes on from them."""

import contextlib
import functools
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from optuna.storages import JournalStorage
from optuna.storages.journal import BaseJournalBackend

from foretune.autotune.failures import Failure, ProblemError
from foretune.autotune.sampler.space import Point, Space
from foretune.autotune.sampler.study import Result, Study
from foretune.autotune.session.folder import digest, in_cache
from foretune.autotune.targets.base import DeviceProblem
from foretune.kernels.folders import cache_folder, open_in_cache
from foretune.kernels.spec import Knobs, knobs_key


class Trials:
    """The study knows a config as a point of its space. Here it goes by its `knobs_key`."""

    def __init__(self, subject: DeviceProblem, run: str) -> None:
        candidates, default = subject.candidates(), subject.default()
        if isinstance(candidates, list):
            self._listed, self._space, self._valid = candidates, Space.of([*candidates, default]), None
        else:
            self._listed, self._space, self._valid = [], Space(candidates.values), candidates.valid
        # A point has every knob, and a listed config may have fewer.
        self._names = {self._space.point(config): knobs_key(config) for config in (*self._listed, default)}
        self.default = knobs_key(default)
        if self._space.point(default) is None:
            raise ProblemError(f"the default config, {self.default}, is outside the space")
        # Optuna doesn't let a knob's values change within a study.
        key = subject.model, subject.problem, subject.kernel_hash(), subject.compiler(), [*self._space.labels.items()]
        try:
            self._open(Journal(run, key))
        except Exception:  # Whatever the damage, it only costs measuring again.
            self._open(Journal(run, key, resume=False))

    def _open(self, journal: "Journal") -> None:
        self.journal, self._study = journal, Study(self._space, JournalStorage(journal))
        self.results = {self._name(point): result for point, result in self._study.results().items()}

    def _name(self, point: Point) -> str:
        return self._names.get(point) or knobs_key(self._space.config(point))

    def name_of(self, config: Knobs) -> str | None:
        """None if it is outside the space."""
        point = self._space.point(config)
        return None if point is None else self._name(point)

    def times(self) -> dict[str, float]:
        """The candidates that are still in."""
        return {name: result for name, result in self.results.items() if not isinstance(result, Failure)}

    def failures(self) -> dict[str, Failure]:
        return {name: result for name, result in self.results.items() if isinstance(result, Failure)}

    def count(self) -> int:
        """How many configs have been run."""
        return len(self.results) - sum(failure.kind == "dropped" for failure in self.failures().values())

    def add(self, name: str, result: Result) -> None:
        point = self._space.point(json.loads(name))
        assert point is not None
        self._study.add(point, result)
        self.results[name] = result

    def drop(self, config: Knobs, reason: str) -> None:
        """Keep `config` from being tried."""
        if (name := self.name_of(config)) and name not in self.results:
            self.add(name, Failure("dropped", reason))

    def extend(
        self, measure: Callable[[str], Result], trials: int, seed: int, starts: Sequence[Knobs], **options: Any
    ) -> bool:
        """As `Study.extend`."""

        def measure_point(point: Point) -> Result:
            self.results[self._name(point)] = result = measure(self._name(point))
            return result

        dropped = len(self.results) - self.count()
        if len(self._names) - dropped <= trials:  # All will be measured, so there is nothing to choose.
            unset = dict.fromkeys(self._space.values)
            starts = [*starts, *(unset | config for config in self._listed)]
        return self._study.extend(measure_point, trials, seed, self._valid, starts, **options)


class Journal(BaseJournalBackend):
    """A file of JSON lines with one writer, which is the format of Optuna's `JournalFileBackend` too.

    That backend would wait out a lock that a killed tuner left, and stop the run on a full disk. This one goes on in
    memory, and has a `warning`.
    """

    def __init__(self, run: str, key: object, resume: bool = True) -> None:
        self._run, self._name, self.warning = run, f"{digest(key)}.log", ""
        self._logs: list[dict[str, Any]] = []
        self._bytes_kept = 0
        with contextlib.suppress(OSError, ValueError):
            whole_lines = self._path.read_bytes().rpartition(b"\n")[0] if resume else b""
            self._logs = [json.loads(line) for line in whole_lines.splitlines()]
            self._bytes_kept = len(whole_lines) + bool(whole_lines)

    @functools.cached_property
    def _path(self) -> Path:
        return in_cache(self._run).path / self._name

    def read_logs(self, log_number_from: int) -> list[dict[str, Any]]:
        return self._logs[log_number_from:]

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        lines = [json.dumps(log) for log in logs]
        self._logs += map(json.loads, lines)
        if self.warning:
            return
        try:
            with open_in_cache(self._path, "ab") as file:
                file.truncate(self._bytes_kept)  # Drops a line that a kill cut short.
                self._bytes_kept += file.write("".join(f"{line}\n" for line in lines).encode())
        except OSError as error:
            self.warning = f"{cache_folder()}: {error.strerror}; tuning goes on, but can't resume if it is interrupted"
