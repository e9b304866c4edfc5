"""What a suite declares, and what it finds: rows of figures, and the summary drawn from them."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from foretune.autotune.benchmarks.harness import Bench, Case
from foretune.autotune.measure.timing import Timing

Row = dict[str, Any]
"""One line of a table. Its strings say what was measured, and a figure that wasn't measured is absent."""
Figure = str | Callable[[Row], float]
"""The name of a row's figure, or a way to compute one."""
Measure = Callable[[Bench], Iterable[Row]]
Unit = Literal["ratio", "share", "seconds", "count"]

_JSON_ONLY = ("config", "source", "is_first", "relative_difference", "greedy_tokens")
_HEADERS = {
    "time_us": "us",
    "time_ns": "ns",
    "gb_per_s": "GB/s",
    "gflop_per_s": "GFLOP/s",
    "out_us": "out= us",
    "time_compiled_us": "both us",
}


class Finding(NamedTuple):
    """One line of a summary. `basis` is the row that it comes from, or how many rows."""

    name: str
    value: float
    unit: Unit
    basis: str


@dataclass(frozen=True)
class Summary:
    """Reduces a figure over the rows `where` selects. A field in `name`, such as `{op}`, makes a line per value."""

    name: str
    figure: Figure
    reduce: Callable[[list[float]], float] = statistics.geometric_mean
    where: Callable[[Row], object] = bool
    unit: Unit = "ratio"

    def __call__(self, rows: Sequence[Row]) -> Iterator[Finding]:
        measured = (row for row in rows if self.where(row) and (callable(self.figure) or self.figure in row))
        for name, group in grouped(measured, self.name).items():
            value = self.reduce(values := [value_of(row, self.figure) for row in group])
            count = f"{len(group)} case{'s' * (len(group) > 1)}"
            basis = title(group[values.index(value)]) if self.reduce in (min, max) else count
            yield Finding(name, value, self.unit, basis)


class Chart(NamedTuple):
    """Bars of one figure. `bars`, `series` and `panels` have fields for a row's labels. A bar should pass `parity`."""

    figure: Figure
    caption: str
    bars: str
    series: str = "{dtype}"
    panels: str = ""
    parity: float | None = 1.0
    logarithmic: bool = False


class Suite(NamedTuple):
    measure: Measure
    chart: Chart
    summaries: Sequence[Callable[[Sequence[Row]], Iterable[Finding]]]

    def summarise(self, rows: Sequence[Row]) -> list[Finding]:
        return [finding for summary in self.summaries for finding in summary(rows)]


SUITES: dict[str, Suite] = {}


def suite(chart: Chart, *summaries: Callable[[Sequence[Row]], Iterable[Finding]]) -> Callable[[Measure], Suite]:
    """Declare a suite. The function's name is the suite's, and its docstring is the question that the suite answers."""
    return lambda measure: SUITES.setdefault(measure.__name__.replace("_", "-"), Suite(measure, chart, summaries))


def mean_and_worst(
    subject: str, figure: str, where: Callable[[Row], object] = bool, unit: Unit = "ratio"
) -> tuple[Summary, Summary]:
    mean = Summary(f"{subject} geometric mean", figure, where=where, unit=unit)
    return mean, Summary(f"{subject} worst case", figure, min, where, unit)


def versus(ours: Timing, torchs: Timing) -> Row:
    """The figures that most rows start with."""
    ratio = torchs.over(ours).median
    return {"time_us": ours.median, "spread": ours.spread, "torch_us": torchs.median, "vs_torch": ratio}


def labelled(row: Row, case: Case, **more: str) -> Row:
    """`row` with the labels of `case`, and `more` of them, ahead of its figures."""
    return case.labels | more | row | case.labels


def value_of(row: Row, figure: Figure) -> float:
    return figure(row) if callable(figure) else float(row[figure])


def elements(row: Row) -> int:
    return math.prod(map(int, row["shape"].split("x")))


def title(row: Row) -> str:
    return " ".join(value for name, value in row.items() if value and isinstance(value, str) and name not in _JSON_ONLY)


def grouped(rows: Iterable[Row], template: str) -> dict[str, list[Row]]:
    """The rows by what their labels make of `template`, in order of first appearance."""
    groups = defaultdict(list)
    for row in rows:
        groups[template.format_map(row).strip()].append(row)
    return groups


def row_table(rows: Sequence[Row]) -> tuple[list[str], list[list[str]]]:
    """Headers and cells."""
    names = list(dict.fromkeys(name for row in rows for name in row if name not in _JSON_ONLY))
    cells = [[formatted(row.get(name, "-"), _unit_of(name)) for name in names] for row in rows]
    return [_HEADERS.get(name, name.replace("_", " ")) for name in names], cells


def formatted(value: float | str, unit: Unit) -> str:
    if isinstance(value, str):
        return value
    number = f"{value:.0f}" if abs(value) >= 1000 else f"{value:.3g}"
    return {"share": f"{value:.1%}", "ratio": f"{value:.2f}x", "seconds": f"{number} s", "count": number}[unit]


def _unit_of(figure: str) -> Unit:
    if figure.startswith("vs_"):
        return "ratio"
    return "share" if figure.startswith("of_") or figure.endswith(("spread", "_cost")) else "count"
