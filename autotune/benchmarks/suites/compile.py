"""What does a first call cost, with empty caches and with full ones, and does a new size compile?"""

import statistics
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from foretune.autotune.benchmarks.first_calls import Compiler, first_calls
from foretune.autotune.benchmarks.harness import Bench
from foretune.autotune.benchmarks.results import Chart, Row, SummaryFigure, average

_SIZES = [(1000 * 2**power,) for power in range(10)]
# The further ops show what a compile costs once the compiler is loaded, even if no new size needs one.
_PLAN = {"gelu": _SIZES, **dict.fromkeys(("silu", "mish", "erf"), _SIZES[:1])}


def measure(bench: Bench) -> Iterator[Row]:
    cases = bench.cases(_PLAN, (torch.float16,))
    compilers: list[Compiler] = ["foretune", "torch.compile"] if bench.rivals else ["foretune"]
    for compiler in compilers if cases else ():
        with tempfile.TemporaryDirectory(prefix="foretune-", ignore_cleanup_errors=True) as caches:
            cold, warm = (first_calls(compiler, cases, bench.device, Path(caches), bench.imports) for _ in "ab")
        seen = set()
        for case, first, again in zip(cases, cold, warm, strict=True):
            figures = {"cold_s": first.seconds, "warm_s": again.seconds, "compiles": int(first.compiled)}
            if compiler == "foretune":
                kernel = (case.op, case.dtype, first.config)
                figures |= {"new_config": int(kernel not in seen), "warm_compiles": int(again.compiled)}
                seen.add(kernel)
            yield Row({"compiler": compiler, **case.labels}, figures, {"config": first.config})


def summarise(rows: Sequence[Row]) -> Iterator[SummaryFigure]:
    ours, theirs = ([r for r in rows if r.labels["compiler"] == c] for c in ("foretune", "torch.compile"))
    # A process's first call also loads the compiler, so it is reported apart from the later compiles.
    for name, figure, mine, other in (
        ("a process's first call, empty caches", "cold_s", ours[:1], theirs[:1]),
        ("a later call that compiles, median", "cold_s", _compiling(ours[1:]), _compiling(theirs[1:])),
        ("a process's first call, full caches", "warm_s", ours[:1], theirs[:1]),
    ):
        times = [
            *average(f"{name}: foretune", mine, figure, "seconds", statistics.median),
            *average(f"{name}: torch.compile", other, figure, "seconds", statistics.median),
        ]
        yield from times
        if len(times) == 2:
            yield SummaryFigure(f"{name}: times quicker", times[1].value / times[0].value, "ratio", "the two above")
    known = [row for row in ours if not row.figures["new_config"]]
    yield from average("compiles in all", ours, "compiles", "count", sum)
    yield from average("compiles for a new size whose config was compiled", known, "compiles", "count", sum)
    yield from average("compiles with full caches", ours, "warm_compiles", "count", sum)


def chart(rows: Sequence[Row]) -> Chart:
    caption = "Seconds for each first call, in one process that starts with empty caches"
    return Chart("cold_s", caption, ("op", "shape"), ("compiler",), ("dtype",), None, logarithmic=True)


def _compiling(rows: Sequence[Row]) -> list[Row]:
    return [row for row in rows if row.figures["compiles"]]
