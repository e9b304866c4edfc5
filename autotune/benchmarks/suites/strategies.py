"""Is the default strategy the right one?"""

from collections.abc import Iterator, Sequence

from foretune.autotune.benchmarks.cases import MODEL_SHAPES
from foretune.autotune.benchmarks.harness import Bench
from foretune.autotune.benchmarks.results import Chart, Row, SummaryFigure
from foretune.autotune.benchmarks.sweep import summarise_sweep, sweep


def measure(bench: Bench) -> Iterator[Row]:
    cases = bench.cases(dict.fromkeys(("relu", "gelu", "gelu_tanh"), MODEL_SHAPES))
    return sweep(bench, cases, "strategy", lambda config: config.strategy)


def summarise(rows: Sequence[Row]) -> Iterator[SummaryFigure]:
    return summarise_sweep(rows, "strategy")


def chart(rows: Sequence[Row]) -> Chart:
    return Chart("gb_per_s", "GB/s by strategy", ("op", "dtype"), ("strategy",), ("shape",), parity=None)
