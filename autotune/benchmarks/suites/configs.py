"""Suites that set configs of one kernel beside each other."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from foretune.autotune.benchmarks.compare import SharedMemory, compare
from foretune.autotune.benchmarks.harness import MODEL_SHAPES, PROMPT, TOKEN, Bench, Case, nearest_first
from foretune.autotune.benchmarks.results import Chart, Row, Summary, labelled, mean_and_worst, suite
from foretune.autotune.tables import say
from foretune.kernels.config import Config
from foretune.kernels.errors import CompileError, ForetuneError

_RANKING_ROUNDS, _CANDIDATES_PER_VALUE, _FINALISTS = 3, 4, 5
# A GPU's sampler holds several caches' worth of tensors, so a whole space of them wouldn't fit.
_MOST_AT_ONCE = 24


def _ranked(bench: Bench, case: Case, configs: Sequence[Config], rounds: int) -> list[Config]:
    """Those that can run, fastest first. The samples that choose a config flatter it, so they are never reported."""
    dropped = bench.backend.screen(case.op, case.dtype, case.stored, configs, bench.device)
    inputs, calls = SharedMemory(bench.device, case).inputs(case), []
    for config in (config for config in configs if config not in dropped):
        try:
            (call := bench.call(case, config))(*inputs)
            calls.append((config, (call, inputs)))
        except CompileError as error:
            say(f"{case}: left out {config}: {error}")
    quick, batches = replace(bench, rounds=rounds, warmup=0), range(0, len(calls), _MOST_AT_ONCE)
    times = {config: t for at in batches for config, t in quick.time(dict(calls[at : at + _MOST_AT_ONCE])).items()}
    return sorted(times, key=lambda config: times[config].median)


def _sweep(bench: Bench, cases: Sequence[Case], label: str, knob: str) -> Iterator[Row]:
    """For each case, a row for each value that `knob` takes in the search space."""
    for case in cases:
        space = nearest_first(bench.space(case), bench.choice(case).config)
        values = sorted({getattr(config, knob) for config in space})
        # Holding the other knobs still would favour the value that they were tuned with.
        near = [c for value in values for c in [c for c in space if getattr(c, knob) == value][:_CANDIDATES_PER_VALUE]]
        best = {getattr(config, knob): config for config in reversed(_ranked(bench, case, near, _RANKING_ROUNDS))}
        rows = compare(bench, [(case, best[value]) for value in sorted(best)], relative="time") if best else []
        fastest = min((row["relative"] for row in rows), default=1)
        for value, row in zip(sorted(best), rows, strict=True):
            row["of_best"] = fastest / row.pop("relative")
            is_default = value == getattr(bench.choice(case, "default").config, knob)
            yield labelled(row, case, **{label: str(value)}, default="yes" * is_default)


def _shares(label: str, subject: str) -> list[Summary]:
    defaults = mean_and_worst(f"the default's {label}: share of the best,", "of_best", lambda r: r["default"], "share")
    return [Summary(f"{subject}: share of the best, geometric mean", "of_best", unit="share"), *defaults]


@suite(
    Chart("gb_per_s", "GB/s by strategy", "{op} {dtype}", "{strategy}", "{shape}", parity=None),
    *_shares("strategy", "strategy {strategy}"),
)
def strategies(bench: Bench) -> Iterator[Row]:
    """Is the default strategy the right one?"""
    cases = bench.cases(dict.fromkeys(("relu", "gelu", "gelu_tanh"), MODEL_SHAPES))
    return _sweep(bench, cases, "strategy", "strategy")


@suite(
    Chart("gb_per_s", "GB/s by thread count", "{op} {dtype}", "{threads}", "{shape}", parity=None),
    *_shares("threads", "{shape} threads {threads}"),
)
def threads(bench: Bench) -> Iterator[Row]:
    """How much does the thread count matter?"""
    cases = bench.cases(dict.fromkeys(("relu", "erf", "mish"), (TOKEN, (16, 4096), PROMPT)))
    return _sweep(bench, cases, "threads", "threads")


@suite(
    Chart("gb_per_s", "GB/s by elements per thread", "{elements}", panels="{op} {shape}", parity=None),
    *_shares("elements", "{dtype} elements {elements}"),
)
def elements(bench: Bench) -> Iterator[Row]:
    """How many elements should a thread take, in float32 and in float16?"""
    cases = bench.cases(dict.fromkeys(("relu", "gelu"), ((1_000_000,),)), (torch.float32, torch.float16))
    return _sweep(bench, cases, "elements", "elements_per_thread")


def _capped(row: Row) -> float:
    """So that a case where the sweep was unlucky can't make up for a real miss elsewhere."""
    return float(min(row["of_best"], 1))


def _is_judged(row: Row) -> bool:
    return bool(row["choice"] != "exhaustive")


@suite(
    Chart("of_best", "Speed, as a share of the exhaustive best's", "{op} {dtype}", "{choice}", "{shape}"),
    Summary("{choice}, share of the exhaustive best: mean", _capped, statistics.mean, _is_judged, "share"),
    Summary("{choice}, share of the exhaustive best: worst case", _capped, min, _is_judged, "share"),
    Summary("time to tune", "search_s", sum, _is_judged, "seconds"),
    Summary("time to sweep", "search_s", sum, lambda row: not _is_judged(row), "seconds"),
)
def tuning(bench: Bench) -> Iterator[Row]:
    """How close do the tuner's winner and the default come to an exhaustive sweep, and in what time?"""
    # The contenders are close, so telling them apart takes more rounds than usual.
    patient = replace(bench, rounds=bench.rounds * 2)
    for case in bench.cases(dict.fromkeys(("relu", "gelu", "mish"), (TOKEN, (128, 4096), PROMPT))):
        tuned, started = _tune(bench, case), time.perf_counter()
        ranking = _ranked(bench, case, bench.space(case), bench.rounds)
        best = _ranked(bench, case, ranking[:_FINALISTS], patient.rounds)[0]
        efforts = {
            "exhaustive": {"configs": len(ranking), "search_s": time.perf_counter() - started},
            "winner": {"configs": tuned["trials"], "search_s": tuned["seconds"]},
        }
        default = bench.choice(case, "default").config
        configs = {"exhaustive": best, "winner": Config(**tuned["config"]), "default": default}
        if (choice := bench.choice(case)).entry:
            configs["on file"] = choice.config
        distinct = list(dict.fromkeys(configs.values()))
        rows = compare(patient, [(case, config) for config in distinct], relative="time")
        for name, config in configs.items():
            row = labelled(rows[distinct.index(config)], case, choice=name)
            row["of_best"] = 1 / row.pop("relative")
            yield row | efforts.get(name, {})


def _tune(bench: Bench, case: Case) -> Row:
    """What `foretune tune` finds, in a folder that is thrown away."""
    options = [f"--{name}={value}" for name, value in (case.labels | {"device": str(bench.device)}).items()]
    options += (f"--import={name}" for name in bench.imports)
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "foretune", "tune", "--json", "--out", folder, *options]
        tuner = subprocess.run(command, stdout=subprocess.PIPE)
    if tuner.returncode:
        raise ForetuneError(f"tuning {case} failed with status {tuner.returncode}, for the cause above")
    return dict(json.loads(tuner.stdout)["files"][0]["results"][0])
