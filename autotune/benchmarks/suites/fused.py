"""What does one pass over memory gain, where eager torch makes two?"""

from collections.abc import Iterator

from foretune.autotune.benchmarks.cases import PROMPT, WIDE_PROMPT
from foretune.autotune.benchmarks.compare import beside_torch
from foretune.autotune.benchmarks.harness import Bench
from foretune.autotune.benchmarks.results import Row
from foretune.autotune.benchmarks.summaries import chart_of_ops, per_op

_PLAN = {
    "silu_and_mul": [WIDE_PROMPT],
    "gelu_and_mul": [WIDE_PROMPT],
    "bias_add_relu": [(25088, 16), (6272, 32)],
    "bias_add_gelu": [PROMPT],
}

summarise, chart = per_op, chart_of_ops


def measure(bench: Bench) -> Iterator[Row]:
    return beside_torch(bench, _PLAN)
