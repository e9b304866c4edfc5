"""Comparing the values of one knob, each with the best settings of the others."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from foretune.autotune.benchmarks.cases import Case
from foretune.autotune.benchmarks.compare import Contender, SharedInputs, compare
from foretune.autotune.benchmarks.harness import Bench
from foretune.autotune.benchmarks.results import Row, SummaryFigure, average, by_labels, lowest
from foretune.autotune.measure.timing import Timing
from foretune.kernels.config import Config
from foretune.kernels.errors import CompileError

_RANKING_ROUNDS = 3
_CANDIDATES_PER_VALUE = 4
# A GPU's sampler holds several caches' worth of tensors, so a whole space of them wouldn't fit.
_MOST_AT_ONCE = 24


def rank_configs(bench: Bench, case: Case, configs: Sequence[Config], rounds: int) -> dict[Config, Timing]:
    """Time those of `configs` that can run, fastest first. Such samples choose, and are never reported."""
    dropped = bench.backend.screen(case.op, case.dtype, case.stored, configs, bench.device)
    inputs, calls = SharedInputs([case], bench.device).inputs(case), {}
    for config in configs:
        if config not in dropped:
            try:
                call = bench.call(case, config)
                call(*inputs)
            except CompileError as error:
                bench.note(f"{case}: left out {config}: {error}")
            else:
                calls[config] = call, inputs
    timed = list(calls.items())
    timings: dict[Config, Timing] = {}
    for start in range(0, len(timed), _MOST_AT_ONCE):
        timings |= replace(bench, rounds=rounds, warmup=0).time(dict(timed[start : start + _MOST_AT_ONCE]))
    return dict(sorted(timings.items(), key=lambda item: item[1].median))


def sweep(bench: Bench, cases: Iterable[Case], label: str, knob: Callable[[Config], int | str]) -> Iterator[Row]:
    """For each case, a row for each value that `knob` takes in the search space."""
    for case in cases:
        default, chosen = bench.default(case), bench.choice(case).config
        space = nearest_first(bench.space(case), chosen)
        values = sorted(set(map(knob, space)))
        # Holding the other knobs still would favour the value that they were tuned with.
        near = [[c for c in space if knob(c) == value][:_CANDIDATES_PER_VALUE] for value in values]
        ranking = rank_configs(bench, case, [config for configs in near for config in configs], _RANKING_ROUNDS)
        best = {knob(config): config for config in reversed(ranking)}
        contenders = [
            Contender(case, best[value], {label: str(value), "default": "yes" * (value == knob(default))})
            for value in values
            if value in best
        ]
        rows = compare(bench, contenders) if contenders else []
        for row in rows:
            figures = dict(row.figures)
            fastest = min(other.figures.get("relative", 1.0) for other in rows)
            figures["of_best"] = fastest / figures.pop("relative", 1.0)
            yield Row(row.labels, figures, row.details)


def summarise_sweep(rows: Sequence[Row], label: str, *within: str) -> Iterator[SummaryFigure]:
    """How each value of the knob, and the default's, does against the best value for each case."""
    for group in by_labels(rows, *within, label).values():
        subject = " ".join([*(group[0].labels[name] for name in within), label, group[0].labels[label]])
        yield from average(f"{subject}: share of the best, geometric mean", group, "of_best", "share")
    defaults = [row for row in rows if row.labels["default"]]
    yield from average(f"the default's {label}: share of the best, geometric mean", defaults, "of_best", "share")
    yield from lowest(f"the default's {label}: share of the best, worst case", defaults, "of_best", "share")


def nearest_first(configs: Iterable[Config], anchor: Config) -> list[Config]:
    """`configs`, from the most to the least like `anchor`."""
    return sorted(configs, key=lambda config: _distance(config, anchor))


def _distance(config: Config, other: Config) -> tuple[int, float]:
    """How many knobs differ, then how far apart the tiles are."""
    mine, theirs = config.as_dict(), other.as_dict()
    ratio = config.elements_per_thread / other.elements_per_thread
    return sum(mine.get(name) != theirs.get(name) for name in mine | theirs), max(ratio, 1 / ratio)
