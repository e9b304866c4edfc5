"""How much does the thread count matter?"""

from collections.abc import Iterator, Sequence

from foretune.autotune.benchmarks.cases import PROMPT, TOKEN
from foretune.autotune.benchmarks.harness import Bench
from foretune.autotune.benchmarks.results import Chart, Row, SummaryFigure
from foretune.autotune.benchmarks.sweep import summarise_sweep, sweep

_PLAN = dict.fromkeys(("relu", "erf", "mish"), (TOKEN, (16, 4096), PROMPT))


def measure(bench: Bench) -> Iterator[Row]:
    return sweep(bench, bench.cases(_PLAN), "threads", lambda config: config.threads)


def summarise(rows: Sequence[Row]) -> Iterator[SummaryFigure]:
    return summarise_sweep(rows, "threads", "shape")


def chart(rows: Sequence[Row]) -> Chart:
    return Chart("gb_per_s", "GB/s by thread count", ("op", "dtype"), ("threads",), ("shape",), parity=None)
