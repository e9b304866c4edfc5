"""A tuning space that was timed in full, read from a CSV file."""

import csv
import itertools
import math
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from foretune.kernels.errors import FileError

# A recorded deviation can exceed its mean, and a time must stay positive.
_LEAST_SHARE_OF_MEAN = 0.1


@dataclass(frozen=True)
class Recording:
    """Each valid config's mean time and standard deviation. A config that failed has an infinite time."""

    name: str
    space: dict[str, list[Any]]
    timings: dict[tuple[Any, ...], tuple[float, float]]

    def valid(self, config: Mapping[str, Any]) -> bool:
        """Say whether the file has a row for `config`."""
        return self._key(config) in self.timings

    def time(self, config: Mapping[str, Any]) -> float:
        """The recorded mean."""
        return self.timings[self._key(config)][0]

    def noisy(self, seed: int) -> Callable[[Mapping[str, Any]], float]:
        """Make a timer that adds the recorded noise. Under one seed, every search meets the same noise."""

        def measure(config: Mapping[str, Any]) -> float:
            mean, deviation = self.timings[self._key(config)]
            sample = random.Random(repr((seed, self._key(config)))).gauss(mean, deviation)
            return max(sample, mean * _LEAST_SHARE_OF_MEAN)

        return measure

    def winner(self) -> dict[str, Any]:
        """The fastest config."""
        return dict(zip(self.space, min(self.timings, key=self.timings.__getitem__), strict=True))

    def _key(self, config: Mapping[str, Any]) -> tuple[Any, ...]:
        return tuple(map(config.__getitem__, self.space))


def read_csv(path: Path) -> tuple[list[str], dict[int, list[str]]]:
    """The header, and the rows by their line. Spaces around a field, and empty rows and columns, are dropped."""
    try:
        with path.open(newline="", encoding="utf-8-sig") as file:
            lines = [[field.strip() for field in row] for row in csv.reader(file, skipinitialspace=True)]
    except (OSError, UnicodeError, csv.Error) as error:
        raise FileError(f"{path}: can't be read as CSV: {error}") from error
    rows = {line: row for line, row in enumerate(lines, start=1) if any(row)}
    first = min(rows, default=1)
    header = rows.get(first, [])
    if sum(map(bool, header)) < 2:
        raise FileError(f"{path}, line {first}: expected the names of the columns, with commas between them")
    for line, row in rows.items():
        if len(row) != len(header):
            raise FileError(f"{path}, line {line}: {len(row)} fields, but the header has {len(header)}")
    used = [any(column) for column in zip(*rows.values(), strict=True)]
    rows = {line: list(itertools.compress(row, used)) for line, row in rows.items()}
    header = rows.pop(first)
    if "" in header or len(set(header)) < len(header):
        raise FileError(f"{path}, line {first}: every column needs a name of its own")
    return header, rows


def read_recording(path: Path) -> Recording:
    """Read a header, then one row per valid config: its knobs, its time and that time's deviation."""
    header, rows = read_csv(path)
    if len(header) < 3 or not isinstance(field_value(header[-2]), str):
        raise FileError(f"{path}, line 1: expected names for the knobs, the time and its deviation")
    timings = {}
    for line, row in rows.items():
        timing = _timing(*row[-2:])
        if timing is None:
            raise FileError(f"{path}, line {line}: expected a positive time, or none, and then its deviation")
        if (config := tuple(map(field_value, row[:-2]))) in timings:
            raise FileError(f"{path}, line {line}: an earlier row has the same {', '.join(header[:-2])}; keep one")
        timings[config] = timing
    if not any(math.isfinite(time) for time, _ in timings.values()):
        raise FileError(f"{path}: no config has a time, so there is no optimum to score against")
    columns = zip(header, zip(*timings, strict=True), strict=False)
    space = {name: sorted(set(values), key=lambda v: (isinstance(v, str), v)) for name, values in columns}
    return Recording(path.stem, space, timings)


def _timing(time: str, deviation: str) -> tuple[float, float] | None:
    try:
        mean, spread = float(time or "inf"), float(deviation or 0)
    except ValueError:
        return None
    return (mean, spread) if mean > 0 and 0 <= spread < math.inf else None


def field_value(text: str) -> int | float | str:
    """The number that a field spells, as an int if it is whole, or else its text."""
    try:
        number = float(text)
    except ValueError:
        return text
    if not math.isfinite(number):
        return text
    return int(number) if number.is_integer() else number
