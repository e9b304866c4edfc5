"""How close do the tuner's winner and the default come to an exhaustive sweep, and in what time?"""

import contextlib
import statistics
import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import replace

from foretune.autotune.benchmarks.cases import PROMPT, TOKEN, Case
from foretune.autotune.benchmarks.compare import Contender, compare
from foretune.autotune.benchmarks.harness import Bench
from foretune.autotune.benchmarks.results import Chart, Row, SummaryFigure, average, by_labels, lowest
from foretune.autotune.benchmarks.sweep import rank_configs
from foretune.autotune.run.device_tuner import LocalTuner
from foretune.autotune.run.task import TuningTask
from foretune.kernels.config import Config, parse_config
from foretune.kernels.dtypes import dtype_name
from foretune.kernels.errors import ForetuneError
from foretune.kernels.problem import Problem

_PLAN = dict.fromkeys(("relu", "gelu", "mish"), (TOKEN, (128, 4096), PROMPT))
_FINALISTS = 5
# The contenders are close, so telling them apart takes more rounds than usual.
_TIMES_THE_ROUNDS = 2


def measure(bench: Bench) -> Iterator[Row]:
    cases, patient = bench.cases(_PLAN), replace(bench, rounds=bench.rounds * _TIMES_THE_ROUNDS)
    with contextlib.closing(LocalTuner(bench.device, bench.imports, bench.note)) as tuner:
        for case in cases[:1]:
            _tune(tuner, case, trials=1)  # Starting the tuner's process is no part of a problem's time.
        for case in cases:
            start = time.perf_counter()
            winner, trials = _tune(tuner, case)
            tuned = time.perf_counter()
            ranking = list(rank_configs(bench, case, bench.space(case), bench.rounds))
            best = next(iter(rank_configs(bench, case, ranking[:_FINALISTS], patient.rounds)))
            efforts = {
                "exhaustive": {"configs": len(ranking), "search_s": time.perf_counter() - tuned},
                "winner": {"configs": trials, "search_s": tuned - start},
            }
            configs = {"exhaustive": best, "winner": winner, "default": bench.default(case)}
            if (choice := bench.choice(case)).entry:
                configs["on file"] = choice.config
            # In new rounds: the samples that chose a config flatter it.
            distinct = list(dict.fromkeys(configs.values()))
            rows = compare(patient, [Contender(case, config) for config in distinct])
            for name, config in configs.items():
                row = rows[distinct.index(config)]
                figures = dict(row.figures)
                figures["of_best"] = 1 / figures.pop("relative", 1.0)
                yield Row({**row.labels, "choice": name}, figures | efforts.get(name, {}), row.details)


def summarise(rows: Sequence[Row]) -> Iterator[SummaryFigure]:
    choices = by_labels(rows, "choice")
    for name in ("winner", "default", "on file"):
        # Capped, so that a case where the sweep was unlucky can't make up for a real miss elsewhere.
        capped = [row.with_figures(of_best=min(row.figures["of_best"], 1)) for row in choices.get(name, ())]
        subject = f"{name}, share of the exhaustive best"
        yield from average(f"{subject}: mean", capped, "of_best", "share", statistics.mean)
        yield from lowest(f"{subject}: worst case", capped, "of_best", "share")
    yield from average("time to tune", choices.get("winner", ()), "search_s", "seconds", sum)
    yield from average("time to sweep", choices.get("exhaustive", ()), "search_s", "seconds", sum)


def chart(rows: Sequence[Row]) -> Chart:
    return Chart("of_best", "Speed, as a share of the exhaustive best's", ("op", "dtype"), ("choice",), ("shape",))


def _tune(tuner: LocalTuner, case: Case, trials: int | None = None) -> tuple[Config, int]:
    """The tuner's winner from a standing start, and how many configs it measured. Nothing is saved."""
    run = f"bench-{uuid.uuid4().hex}"
    try:
        outcome = tuner.tune(TuningTask(Problem(case.op.name, dtype_name(case.dtype), case.stored), run, trials))
    finally:
        tuner.finish(run)
    if outcome.entry is None:
        raise ForetuneError(f"tuning {case} failed: {outcome.cause}")
    return parse_config(outcome.entry.config), outcome.trials
