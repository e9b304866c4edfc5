"""What a suite finds: rows of figures, and the summary drawn from them."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeVar

Key = TypeVar("Key", bound=Hashable)
Unit = Literal["ratio", "share", "seconds", "count"]


@dataclass(frozen=True)
class Row:
    """One line of a table. `labels` say what was measured, and a figure that wasn't measured is absent."""

    labels: Mapping[str, str]
    figures: Mapping[str, float]
    details: Mapping[str, object] = field(default_factory=dict)
    """Facts for the JSON that would crowd the table."""

    def __str__(self) -> str:
        return " ".join(filter(None, self.labels.values()))

    def with_figures(self, **figures: float) -> "Row":
        return Row(self.labels, {**self.figures, **figures}, self.details)


@dataclass(frozen=True)
class SummaryFigure:
    """One figure of a summary. `basis` is the row that it comes from, or how many rows."""

    name: str
    value: float
    unit: Unit
    basis: str


@dataclass(frozen=True)
class Chart:
    """Bars of one figure. The other fields name labels, and `bars` and `series` tell a panel's rows apart."""

    figure: str
    caption: str
    bars: tuple[str, ...]
    series: tuple[str, ...] = ("dtype",)
    panels: tuple[str, ...] = ()
    parity: float | None = 1.0
    """Where to draw the line that a bar should pass."""
    logarithmic: bool = False


def grouped(rows: Iterable[Row], key: Callable[[Row], Key]) -> dict[Key, list[Row]]:
    """The rows by key, in order of first appearance."""
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return dict(groups)


def by_labels(rows: Iterable[Row], *labels: str) -> dict[str, list[Row]]:
    """The rows by their values of `labels`, joined with spaces."""
    return grouped(rows, lambda row: " ".join(row.labels[label] for label in labels).strip())


# Each of these yields nothing where no row has the figure, so a summary never speaks of what wasn't measured.


def average(
    name: str,
    rows: Iterable[Row],
    figure: str,
    unit: Unit = "ratio",
    mean: Callable[[Sequence[float]], float] = statistics.geometric_mean,
) -> Iterator[SummaryFigure]:
    if values := [row.figures[figure] for row in rows if figure in row.figures]:
        yield SummaryFigure(name, mean(values), unit, f"{len(values)} case{'s' * (len(values) > 1)}")


def lowest(name: str, rows: Iterable[Row], figure: str, unit: Unit = "ratio") -> Iterator[SummaryFigure]:
    for row in _ranked(rows, figure)[:1]:
        yield SummaryFigure(name, row.figures[figure], unit, str(row))


def highest(name: str, rows: Iterable[Row], figure: str, unit: Unit = "ratio") -> Iterator[SummaryFigure]:
    for row in _ranked(rows, figure)[-1:]:
        yield SummaryFigure(name, row.figures[figure], unit, str(row))


def _ranked(rows: Iterable[Row], figure: str) -> list[Row]:
    return sorted((row for row in rows if figure in row.figures), key=lambda row: row.figures[figure])
