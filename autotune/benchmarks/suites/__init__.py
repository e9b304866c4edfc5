"""The suites. Each is a module in this folder, named as the suite is, with its question as its docstring."""

import importlib
import pkgutil
from collections.abc import Iterator, Sequence
from typing import Protocol, cast

from foretune.autotune.benchmarks.harness import Bench
from foretune.autotune.benchmarks.results import Chart, Row, SummaryFigure
from foretune.kernels.errors import UsageError, unknown


class Suite(Protocol):
    """What a suite's module defines."""

    def measure(self, bench: Bench) -> Iterator[Row]:
        """Yield each row as soon as it is known, the most important first, since a run may be cut short."""

    def summarise(self, rows: Sequence[Row]) -> Iterator[SummaryFigure]:
        """The answer to the suite's question, from whichever rows there are."""

    def chart(self, rows: Sequence[Row]) -> Chart:
        """What `--plot` draws."""


def suite_names() -> list[str]:
    return [module.name.replace("_", "-") for module in pkgutil.iter_modules(__path__)]


def get_suite(name: str) -> Suite:
    """The suite called `name`, or a `UsageError` with a suggestion."""
    if name.replace("_", "-") not in suite_names():
        raise UsageError(unknown("suite", name, suite_names()))
    return cast(Suite, importlib.import_module(f"{__name__}.{name.replace('-', '_')}"))
