"""The Optuna study, and the sampler that connects it to the chooser."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from foretune.autotune.sampler.chooser import Chooser
from foretune.autotune.sampler.pool import SCAN_LIMIT, Pool
from foretune.autotune.sampler.result import Trial
from foretune.autotune.sampler.space import OneOf, Point, Space
from foretune.kernels.errors import UsageError


class _Sampler(optuna.samplers.BaseSampler):
    """Picks all knobs at once from the study's finished trials. A parameter is a value's position."""

    def __init__(self, space: Space, chooser: Chooser) -> None:
        self._chooser = chooser
        self.distributions: dict[str, BaseDistribution] = {
            knob.name: IntDistribution(0, len(knob.values) - 1) for knob in space.knobs
        }

    def point(self, params: Mapping[str, int]) -> Point:
        return tuple(params[name] for name in self.distributions)

    def params(self, point: Point) -> dict[str, int]:
        return dict(zip(self.distributions, point, strict=True))

    def infer_relative_search_space(self, study: optuna.Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return self.distributions

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        finished = study.get_trials(deepcopy=False, states=(TrialState.COMPLETE, TrialState.FAIL))
        points = [self.point(past.params) for past in finished]
        times = [math.inf if past.value is None else past.value for past in finished]
        return self.params(self._chooser.choose(points, times))

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        raise AssertionError(f"knob {param_name} was left out of the joint sample")


def run_study(
    attempt: Callable[[dict[str, Any]], Trial],
    space: Space,
    trials: int,
    seed: int,
    valid: Callable[[dict[str, Any]], object] | None,
    start: Sequence[Mapping[str, Any]],
) -> list[Trial]:
    """Attempt up to `trials` distinct valid configs, those of `start` first."""
    rng = np.random.default_rng(seed)
    pool = Pool(space, valid, rng)
    first = [point for point in dict.fromkeys(map(pool.complete, start)) if point is not None]
    sampler = _Sampler(space, Chooser(space, pool, rng, trials, len(first)))
    study = create_study_quietly(sampler)
    for point in first[:trials]:
        study.enqueue_trial(sampler.params(point))

    history: list[Trial] = []
    while len(history) < trials and pool.replenish():
        asked = study.ask(sampler.distributions)
        point = sampler.point(asked.params)
        pool.take(point)
        trial = attempt(space.config(point))
        study.tell(asked, trial.time, TrialState.FAIL if trial.time is None else TrialState.COMPLETE)
        history.append(trial)
    if history:
        return history
    if space.size <= SCAN_LIMIT or isinstance(valid, OneOf):
        raise UsageError("valid allows no config of the space; loosen the rule or add knob values")
    raise UsageError(
        f"valid allows none of {SCAN_LIMIT:,} configs drawn from {space.size:,}; "
        "narrow the space, or give a valid config in start"
    )


def create_study_quietly(sampler: optuna.samplers.BaseSampler) -> optuna.Study:
    """Drop Optuna's announcement of the study, without touching the verbosity that the user set."""
    logger = logging.getLogger(optuna.storages.InMemoryStorage.__module__)

    def is_important(record: logging.LogRecord) -> bool:
        return record.levelno > logging.INFO

    logger.addFilter(is_important)
    try:
        return optuna.create_study(sampler=sampler, pruner=optuna.pruners.NopPruner())
    finally:
        logger.removeFilter(is_important)
