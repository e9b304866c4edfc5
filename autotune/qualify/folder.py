"""What is in the output folder before a run. Nothing there is deleted, and only this run's own report is replaced."""

import itertools
import json
import os
from pathlib import Path
from typing import Any

from foretune.autotune.qualify.place import Place
from foretune.kernels.configs.atomic import update_file
from foretune.kernels.errors import FileError, UsageError

SIGNATURE = "Written by Foretune's qualifying script, which replaces this file as it goes on."
"""In both files of a report."""


def earlier_jobs(place: Place) -> dict[str, Any]:
    """The jobs of the folder's report. A report of other conditions has none that hold, and gets another name."""
    data, page = place.folder / "report.json", place.folder / "report.md"
    present = [path for path in (data, page) if os.path.lexists(path)]
    try:
        for path in present:
            if not path.is_file() or SIGNATURE.encode() not in path.read_bytes():
                raise UsageError(f"{path} is not a report of this script; move it, or give another --out")
        if (jobs := _jobs_under(place.conditions, data)) is not None:
            return jobs
        names = (f"report-{number}" for number in itertools.count(1))
        name = next(name for name in names if not any(os.path.lexists(path.with_stem(name)) for path in (data, page)))
        for path in present:
            path.rename(path.with_stem(name))
    except OSError as error:
        raise FileError(f"{error.filename}: {error.strerror}; give another --out") from error
    return {}


def _jobs_under(conditions: dict[str, Any], path: Path) -> dict[str, Any] | None:
    try:
        report = json.loads(path.read_bytes())
        return dict(report["jobs"]) if all(report[name] == value for name, value in conditions.items()) else None
    except (FileNotFoundError, ValueError, LookupError, TypeError):
        return None


def save_new(path: Path, content: bytes) -> Path:
    """The file that has `content`. It is `path`, or has a number in its name if that file holds something else."""
    found, numbers = path, itertools.count(2)
    while os.path.lexists(found) and not (found.is_file() and found.read_bytes() == content):
        found = path.with_stem(f"{path.stem}-{next(numbers)}")
    if not found.exists():
        update_file(found, lambda: content)
    return found
