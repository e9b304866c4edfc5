"""How many elements should a thread take, in float32 and in float16?"""

from collections.abc import Iterator, Sequence

import torch

from foretune.autotune.benchmarks.harness import Bench
from foretune.autotune.benchmarks.results import Chart, Row, SummaryFigure
from foretune.autotune.benchmarks.sweep import summarise_sweep, sweep

_PLAN = dict.fromkeys(("relu", "gelu"), ((1_000_000,),))


def measure(bench: Bench) -> Iterator[Row]:
    cases = bench.cases(_PLAN, (torch.float32, torch.float16))
    return sweep(bench, cases, "elements", lambda config: config.elements_per_thread)


def summarise(rows: Sequence[Row]) -> Iterator[SummaryFigure]:
    return summarise_sweep(rows, "elements", "dtype")


def chart(rows: Sequence[Row]) -> Chart:
    return Chart("gb_per_s", "GB/s by elements per thread", ("elements",), panels=("op", "shape"), parity=None)
