"""What does a first call cost, with empty caches and with full ones, and does a new size compile?"""

import contextlib
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import torch

from foretune.autotune.benchmarks.cases import Case
from foretune.autotune.benchmarks.first_calls import Compiler, FirstCall, first_calls
from foretune.autotune.benchmarks.harness import Bench
from foretune.autotune.benchmarks.results import Chart, Row, SummaryFigure, average
from foretune.autotune.processes.supervisor import SETUP_LIMIT_S, RequestError, Supervisor
from foretune.kernels.dtypes import dtype_name
from foretune.kernels.errors import ForetuneError
from foretune.kernels.problem import Problem

# Inductor keeps its precompiled headers in the temporary folder, whatever its cache is set to.
_CACHES = ("FORETUNE_CACHE_DIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH", "TMPDIR")
_SIZES = [(1000 * 2**power,) for power in range(10)]
# The further ops show what a compile costs once the compiler is loaded, even if no new size needs one.
_PLAN = {"gelu": _SIZES, **dict.fromkeys(("silu", "mish", "erf"), _SIZES[:1])}


def measure(bench: Bench) -> Iterator[Row]:
    cases = bench.cases(_PLAN, (torch.float16,))
    compilers: list[Compiler] = ["foretune", "torch.compile"] if bench.rivals else ["foretune"]
    for compiler in compilers if cases else ():
        with tempfile.TemporaryDirectory(prefix="foretune-", ignore_cleanup_errors=True) as caches:
            cold, warm = (_in_new_process(bench, compiler, cases, Path(caches)) for _ in "ab")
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


def _in_new_process(bench: Bench, compiler: Compiler, cases: Sequence[Case], caches: Path) -> list[FirstCall]:
    folders = {name: str(caches / name.lower()) for name in _CACHES}
    for folder in folders.values():
        Path(folder).mkdir(exist_ok=True)
    problems = [Problem(case.op.name, dtype_name(case.dtype), case.shape) for case in cases]
    with contextlib.closing(Supervisor(bench.imports, folders)) as supervisor:
        try:
            return supervisor.call(partial(first_calls, compiler, problems, bench.device), SETUP_LIMIT_S)
        except RequestError as error:
            raise ForetuneError(f"the first calls through {compiler} failed: {error.failure.cause}") from None


def _compiling(rows: Sequence[Row]) -> list[Row]:
    return [row for row in rows if row.figures["compiles"]]
