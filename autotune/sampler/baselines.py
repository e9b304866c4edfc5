"""The searches that ours is scored against. Each gives the config that it measured as fastest."""

import math
import random
import warnings
from collections.abc import Callable
from typing import Any

import optuna

from foretune.autotune.sampler.recording import Recording
from foretune.autotune.sampler.study import create_study_quietly

Measure = Callable[[dict[str, Any]], float]

# Optuna's samplers can propose configs that cost no trial for ever.
_PROPOSALS_PER_TRIAL = 20


def random_search(recording: Recording, measure: Measure, trials: int, seed: int) -> dict[str, Any]:
    """Measure distinct valid configs, all equally likely."""
    rows = random.Random(seed).sample(list(recording.timings), min(trials, len(recording.timings)))
    return min((dict(zip(recording.space, row, strict=True)) for row in rows), key=measure)


def stock_tpe(recording: Recording, measure: Measure, trials: int, seed: int) -> dict[str, Any]:
    """Run Optuna's `TPESampler`."""
    return _stock_search(optuna.samplers.TPESampler(seed=seed), recording, measure, trials)


def stock_gp(recording: Recording, measure: Measure, trials: int, seed: int) -> dict[str, Any]:
    """Run Optuna's `GPSampler`, which needs SciPy."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Clip non-finite values")  # It takes a failure as the slowest time seen.
        return _stock_search(optuna.samplers.GPSampler(seed=seed), recording, measure, trials)


def _stock_search(
    sampler: optuna.samplers.BaseSampler, recording: Recording, measure: Measure, trials: int
) -> dict[str, Any]:
    """Minimise the logarithm of the time, over categorical knobs. Repeats and invalid configs cost no trial."""
    study = create_study_quietly(sampler)
    measured: set[tuple[Any, ...]] = set()
    for _ in range(trials * _PROPOSALS_PER_TRIAL):
        trial = study.ask()
        config = {name: trial.suggest_categorical(name, values) for name, values in recording.space.items()}
        if recording.valid(config):
            measured.add(tuple(config.values()))
        study.tell(trial, math.log(measure(config)) if recording.valid(config) else math.inf)
        if len(measured) >= min(trials, len(recording.timings)):
            break
    return study.best_params
