"""A tuning space that was timed in full, read from a CSV file."""

import csv
import itertools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from foretune.kernels.errors import FileError

Row = tuple[Any, ...]
"""A config's values, in the order of the columns."""


class Recording(NamedTuple):
    """Each valid config's mean time and standard deviation. A config that failed has an infinite time."""

    name: str
    space: dict[str, list[Any]]
    timings: dict[Row, tuple[float, float]]

    def row(self, config: Mapping[str, Any]) -> Row:
        return tuple(config[knob] for knob in self.space)

    def config(self, row: Row) -> dict[str, Any]:
        return dict(zip(self.space, row, strict=True))

    def valid(self, config: Mapping[str, Any]) -> bool:
        return self.row(config) in self.timings

    def winner(self) -> dict[str, Any]:
        return self.config(min(self.timings, key=self.timings.__getitem__))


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
        mean, deviation = math.inf if row[-2] in ("", "inf") else field_value(row[-2]), field_value(row[-1] or "0")
        if isinstance(mean, str) or isinstance(deviation, str) or mean <= 0 or deviation < 0:
            raise FileError(f"{path}, line {line}: expected a positive time, or none, and then its deviation")
        if (config := tuple(map(field_value, row[:-2]))) in timings:
            raise FileError(f"{path}, line {line}: an earlier row has the same {', '.join(header[:-2])}; keep one")
        timings[config] = (mean, deviation)
    if not any(math.isfinite(time) for time, _ in timings.values()):
        raise FileError(f"{path}: no config has a time, so there is no optimum to score against")
    columns = zip(header, zip(*timings, strict=True), strict=False)
    space = {name: sorted(set(values), key=lambda v: (isinstance(v, str), v)) for name, values in columns}
    return Recording(path.stem, space, timings)


def field_value(text: str) -> int | float | str:
    """The number that a field spells, as an int if it is whole, or else its text."""
    try:
        number = float(text)
    except ValueError:
        return text
    if not math.isfinite(number):
        return text
    return int(number) if number.is_integer() else number
