"""Are time and memory per element flat, from 32M to 320M elements?"""

import functools
import math
from collections.abc import Iterator, Sequence

from foretune.autotune.benchmarks.cases import FILLS_A_GPU, Case, elements
from foretune.autotune.benchmarks.compare import Contender, SharedInputs, compare
from foretune.autotune.benchmarks.harness import Bench
from foretune.autotune.benchmarks.memory import peak_bytes
from foretune.autotune.benchmarks.results import Chart, Row, SummaryFigure, by_labels, highest, lowest

_PLAN = {"relu": [(millions * 2**20,) for millions in (32, 64, 128, 320)]}
# An input, an existing output and a fresh one are 1.5 times the traffic. A timer may take copies too.
_MEMORY_PER_TRAFFIC = 4
_MEANT_TO_BE_FLAT = {
    "ns_per_element": "time per element",
    "out_ns_per_element": "time into an existing output",
    "peak_bytes_per_element": "peak memory per element",
}


def measure(bench: Bench) -> Iterator[Row]:
    groups: dict[object, list[Case]] = {}
    for case in bench.cases(_PLAN):
        if case.traffic * _MEMORY_PER_TRAFFIC > bench.backend.free_memory(bench.device):
            bench.note(f"left out, for want of memory: {case}")
        else:
            groups.setdefault((case.op, case.dtype), []).append(case)
    for cases in groups.values():
        rows = compare(bench, [Contender(case) for case in cases])
        shared = SharedInputs(cases, bench.device)
        for case, row in zip(cases, rows, strict=True):
            count = math.prod(case.stored)
            figures = {name: value for name, value in row.figures.items() if name != "relative"}
            figures["ns_per_element"] = figures["time_us"] * 1e3 / count
            figures["out_ns_per_element"] = figures["out_us"] * 1e3 / count
            call = functools.partial(bench.call(case), *shared.inputs(case))
            if (peak := peak_bytes(call, bench.device)) is not None:
                figures["peak_bytes_per_element"] = peak / count
            yield Row(row.labels, figures, row.details)
        del shared, call


def summarise(rows: Sequence[Row]) -> Iterator[SummaryFigure]:
    for figure, noun in _MEANT_TO_BE_FLAT.items():
        ranges = []
        for group in by_labels(rows, "op", "dtype").values():
            values = [row.figures[figure] for row in group if row.figures.get(figure)]
            if len(values) > 1:
                labels = {name: group[0].labels[name] for name in ("op", "dtype")}
                ranges.append(Row(labels, {figure: max(values) / min(values)}))
        yield from highest(f"{noun}, most over least of the sizes: worst case", ranges, figure)
    huge = [row for row in rows if elements(row.labels["shape"]) >= FILLS_A_GPU]
    yield from lowest("64M and up, share of copy bandwidth: worst case", huge, "of_copy", "share")
    yield from lowest("over eager torch: worst case", rows, "vs_torch")


def chart(rows: Sequence[Row]) -> Chart:
    return Chart("ns_per_element", "Nanoseconds per element", ("shape",), panels=("op",), parity=None)
