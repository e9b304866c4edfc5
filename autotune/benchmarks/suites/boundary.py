"""Does a length that is no multiple of the block cost more?"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from foretune.autotune.benchmarks.compare import Contender, compare
from foretune.autotune.benchmarks.harness import Bench
from foretune.autotune.benchmarks.results import Chart, Row, SummaryFigure, average, highest

_PLAN = dict.fromkeys(("relu", "gelu"), ((2_048_000,),))
_EXTRAS = (0, 1, 127)
# The differences in question are smaller than the noise of a few rounds.
_TIMES_THE_ROUNDS = 5


def measure(bench: Bench) -> Iterator[Row]:
    patient = replace(bench, rounds=bench.rounds * _TIMES_THE_ROUNDS)
    for case in bench.cases(_PLAN):
        *lead, length = case.stored
        cases = [replace(case, shape=(*lead, length + extra)) for extra in _EXTRAS]
        # Each length has the config that lookup gives it, so that a cliff in lookup shows too.
        contenders = [Contender(c, None, {"extra": f"+{n}"}) for c, n in zip(cases, _EXTRAS, strict=True)]
        # By chance malloc may reuse memory for one length and map fresh pages for the next, for torch as for us.
        for longer, row in zip(cases, compare(patient, contenders, allocating=False), strict=True):
            per_element = row.figures["relative"] * case.traffic / longer.traffic
            labels = {**row.labels, "shape": case.labels["shape"]}
            yield replace(row, labels=labels).with_figures(relative=per_element, ragged_cost=per_element - 1)


def summarise(rows: Sequence[Row]) -> Iterator[SummaryFigure]:
    ragged = [row for row in rows if row.labels["extra"] != "+0"]
    for mean in average("cost of a ragged length: geometric mean", ragged, "relative", "share"):
        yield replace(mean, value=mean.value - 1)
    yield from highest("cost of a ragged length: worst case", ragged, "ragged_cost", "share")


def chart(rows: Sequence[Row]) -> Chart:
    return Chart("relative", "Time per element, over the round length's", ("op", "dtype"), ("extra",), ("shape",))
