"""Do the cheapest activations keep up with torch in ordinary calls, tuned and untuned?"""

from collections.abc import Iterator, Sequence

import torch

from foretune.autotune.benchmarks.compare import SharedInputs
from foretune.autotune.benchmarks.harness import Bench
from foretune.autotune.benchmarks.results import Chart, Row, SummaryFigure, average, by_labels, lowest
from foretune.kernels.configs.lookup import choose
from foretune.kernels.modes import mode

# From a size that fits in two cores' caches to one that is past what malloc reuses.
_PLAN = dict.fromkeys(("relu", "leaky_relu", "hardtanh"), ((256, 4096), (1024, 4096), (2752, 4096)))


def measure(bench: Bench) -> Iterator[Row]:
    for case in bench.cases(_PLAN, (torch.bfloat16, torch.float32)):
        inputs = SharedInputs([case], bench.device).inputs(case)
        for name in ("tuned", "default"):
            choice = choose(case.op, case.dtype, case.stored, bench.model, name)
            with mode(name):
                calls = case.as_users_call(bench.ordinary_function(case)), case.on_tensors(case.op.reference)
                timings = bench.time({side: (call, inputs) for side, call in enumerate(calls)})
            ours, torchs = timings.values()
            yield Row(
                {**case.labels, "mode": name, "ran": "torch" if choice.uses_torch else "kernel"},
                {
                    "time_us": ours.median,
                    "spread": ours.spread,
                    "torch_us": torchs.median,
                    "vs_torch": torchs.over(ours).median,
                },
                {"config": choice.config.as_dict(), "source": choice.source},
            )


def summarise(rows: Sequence[Row]) -> Iterator[SummaryFigure]:
    for name, group in by_labels(rows, "mode").items():
        ours = [row for row in group if row.labels["ran"] == "kernel"]
        yield SummaryFigure(f"mode {name}: cases that ran our kernel", len(ours), "count", f"{len(group)} cases")
        yield from average(f"mode {name}, those over eager torch: geometric mean", ours, "vs_torch")
        yield from lowest(f"mode {name}, all over eager torch: worst case", group, "vs_torch")


def chart(rows: Sequence[Row]) -> Chart:
    return Chart("vs_torch", "Speed-up over eager torch", ("op", "shape"), panels=("mode",), logarithmic=True)
