"""How fast is each activation, beside eager torch and torch.compile?"""

from collections.abc import Iterator, Sequence

from foretune.autotune.benchmarks.cases import FILLS_A_GPU, MODEL_SHAPES, PROMPT, elements
from foretune.autotune.benchmarks.compare import beside_torch
from foretune.autotune.benchmarks.harness import Bench
from foretune.autotune.benchmarks.results import Chart, Row, SummaryFigure, average, lowest
from foretune.autotune.benchmarks.summaries import RIVALS
from foretune.kernels.ops.activations import ACTIVATIONS

_COMMONEST = ("relu", "gelu", "silu")


def measure(bench: Bench) -> Iterator[Row]:
    return beside_torch(bench, dict.fromkeys(ACTIVATIONS, MODEL_SHAPES))


def summarise(rows: Sequence[Row]) -> Iterator[SummaryFigure]:
    large = _from_size(rows, PROMPT[0] * PROMPT[1])
    for figure, rival in RIVALS.items():
        yield from average(f"4M and up, over {rival}: geometric mean", large, figure)
        yield from lowest(f"4M and up, over {rival}: worst case", large, figure)
    figure = _strongest(rows)
    small = [row for row in rows if row not in large]
    yield from average(f"under 4M, over {RIVALS[figure]}: geometric mean", small, figure)
    huge = _from_size(rows, FILLS_A_GPU)
    yield from average("64M and up, over eager torch: geometric mean", huge, "vs_torch")
    yield from lowest("64M and up, over eager torch: worst case", huge, "vs_torch")
    for op in _COMMONEST:
        own = [row for row in huge if row.labels["op"] == op]
        yield from lowest(f"{op} at 64M and up, share of copy bandwidth: worst case", own, "of_copy", "share")


def chart(rows: Sequence[Row]) -> Chart:
    figure = _strongest(rows)
    return Chart(figure, f"Speed-up over {RIVALS[figure]}", ("op",), panels=("shape",), logarithmic=True)


def _from_size(rows: Sequence[Row], least: int) -> list[Row]:
    return [row for row in rows if elements(row.labels["shape"]) >= least]


def _strongest(rows: Sequence[Row]) -> str:
    return "vs_best" if any("vs_best" in row.figures for row in rows) else "vs_torch"
