"""How does our matrix kernel stand against the vendor's library?"""

from collections.abc import Iterator, Sequence

from foretune.autotune.benchmarks.compare import beside_torch
from foretune.autotune.benchmarks.harness import Bench
from foretune.autotune.benchmarks.results import Chart, Row, SummaryFigure
from foretune.autotune.benchmarks.summaries import chart_of_ops, speed_ups

SHAPE = (128, 256, 256)


def measure(bench: Bench) -> Iterator[Row]:
    return beside_torch(bench, {"linear": [SHAPE]})


def summarise(rows: Sequence[Row]) -> Iterator[SummaryFigure]:
    # Many CPUs have no half-precision matrix instructions, so one mean over both would describe neither.
    yield from speed_ups("float32", [row for row in rows if row.labels["dtype"] == "float32"])
    yield from speed_ups("half types", [row for row in rows if row.labels["dtype"] != "float32"])


def chart(rows: Sequence[Row]) -> Chart:
    return chart_of_ops(rows)
