"""The summary and the chart of suites that set each op beside eager torch and `torch.compile`."""

from collections.abc import Iterator, Sequence

from foretune.autotune.benchmarks.results import Chart, Row, SummaryFigure, average, by_labels

RIVALS = {
    "vs_best": "the faster of eager and torch.compile",
    "vs_torch": "eager torch",
    "vs_compiled": "torch.compile",
}


def per_op(rows: Sequence[Row]) -> Iterator[SummaryFigure]:
    """Each op's geometric means, over its shapes and dtypes."""
    for op, group in by_labels(rows, "op").items():
        yield from speed_ups(op, group)


def speed_ups(subject: str, rows: Sequence[Row]) -> Iterator[SummaryFigure]:
    for figure in ("vs_torch", "vs_compiled"):
        yield from average(f"{subject} over {RIVALS[figure]}, geometric mean", rows, figure)


def chart_of_ops(rows: Sequence[Row]) -> Chart:
    return Chart("vs_torch", "Speed-up over eager torch", ("op", "shape"), logarithmic=True)
