"""The searches that ours is scored against. Each gives the config that it measured as fastest."""

import math
import random
from collections.abc import Callable
from typing import Any

import optuna

from foretune.autotune.sampler.recording import Recording
from foretune.autotune.sampler.study import create_study_quietly

Measure = Callable[[dict[str, Any]], float]

# TPE can propose configs that cost no trial for ever.
_PROPOSALS_PER_TRIAL = 20


def random_search(recording: Recording, measure: Measure, trials: int, seed: int) -> dict[str, Any]:
    """Measure distinct valid configs, all equally likely."""
    rows = random.Random(seed).sample(list(recording.timings), min(trials, len(recording.timings)))
    return min((dict(zip(recording.space, row, strict=True)) for row in rows), key=measure)


def stock_tpe(recording: Recording, measure: Measure, trials: int, seed: int) -> dict[str, Any]:
    """Run Optuna's TPE over categorical knobs. Repeats and invalid configs cost no trial."""
    study = create_study_quietly(optuna.samplers.TPESampler(seed=seed))
    measured: set[tuple[Any, ...]] = set()
    for _ in range(trials * _PROPOSALS_PER_TRIAL):
        trial = study.ask()
        config = {name: trial.suggest_categorical(name, values) for name, values in recording.space.items()}
        if recording.valid(config):
            measured.add(tuple(config.values()))
        study.tell(trial, measure(config) if recording.valid(config) else math.inf)
        if len(measured) >= min(trials, len(recording.timings)):
            break
    return study.best_params
