"""How fast are the small, memory-bound ops of a training step, with a plain fill as the floor?"""

from collections.abc import Iterator

from foretune.autotune.benchmarks.cases import Plan
from foretune.autotune.benchmarks.compare import beside_torch
from foretune.autotune.benchmarks.harness import Bench
from foretune.autotune.benchmarks.results import Row
from foretune.autotune.benchmarks.summaries import chart_of_ops, per_op

_PLAN: Plan = {
    "relu": [(401_408,), (200_704,), (100_352,), (4096,)],
    "bias_add": [(25088, 16), (6272, 32)],
    "sum": [(1, 25088, 16), (1, 6272, 32)],
    "amax": [(32, 4, 1), (1024, 4096, 1)],
}

summarise, chart = per_op, chart_of_ops


def measure(bench: Bench) -> Iterator[Row]:
    return beside_torch(bench, _PLAN, floor=True)
