"""A search as an Optuna study. Its trials are all the state there is, so a stored study can be taken up again."""

import contextlib
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.storages import BaseStorage, InMemoryStorage, JournalStorage
from optuna.trial import FrozenTrial, TrialState, create_trial

from foretune.autotune.failures import Failure
from foretune.autotune.sampler.chooser import PointChooser
from foretune.autotune.sampler.pool import Pool
from foretune.autotune.sampler.space import Point, Space

Result = float | Failure
"""A config's time, or why it has none."""


class Study:
    """The trials of one space, in memory or in a `storage` that holds nothing else.

    A trial's params are its knobs, and its value is its time. One that failed has the user attributes `kind` and
    `cause`, and is pruned if it was dropped without being run. One that was interrupted stays running, and is ignored.
    """

    def __init__(self, space: Space, storage: BaseStorage | None = None) -> None:
        self._space, self._distributions = space, _distributions(space)
        self._study = create_study_quietly(optuna.samplers.RandomSampler(), storage)

    def results(self) -> dict[Point, Result]:
        """What is known of each config, in the order first tried. A config's last trial counts."""
        return _results(self._study, self._space)

    def add(self, point: Point, result: Result) -> None:
        """Add a trial that the sampler didn't choose."""
        state, value, notes = _fields(result)
        known: dict[str, Any] = {"params": self._space.params(point), "distributions": self._distributions}
        self._study.add_trial(create_trial(state=state, value=value, user_attrs=notes, **known))

    def extend(
        self,
        measure: Callable[[Point], Result],
        trials: int,
        seed: int,
        valid: Callable[[dict[str, Any]], object] | None,
        start: Sequence[Mapping[str, Any]],
        is_late: Callable[[], bool] = lambda: False,
        stops_early: bool = False,
    ) -> bool:
        """Measure untried valid configs, those of `start` first, until the study has `trials` or none is left.

        A search that `stops_early` is also complete once more trials are unlikely to pay, unless
        `trials` are enough to measure every config.
        Returns False if it stopped before it was complete, because it `is_late`.
        """
        rng = np.random.default_rng(seed)
        pool = Pool(self._space, valid, rng)
        known = self.results()
        measured = times_of(known)
        dropped = known.keys() - measured.keys()
        first = [p for p in dict.fromkeys(map(pool.complete, start)) if p is not None and p not in dropped]
        chooser = PointChooser(self._space, pool, rng, trials, first)
        self._study.sampler = _Sampler(self._space, chooser)
        pool.take(known)
        stops_early = stops_early and len(measured) + len(pool.untried()) > trials
        for _ in range(trials - len(measured)):
            if not pool.replenish() or (stops_early and chooser.is_settled(times_of(self.results()))):
                break
            if is_late():
                return False
            trial = self._study.ask(self._distributions)
            point = self._space.point_of_params(trial.params)
            pool.take([point])
            state, value, notes = _fields(measure(point))
            for name, text in notes.items():
                trial.set_user_attr(name, text)
            self._study.tell(trial, value, state)
        return True


def times_of(results: Mapping[Point, Result]) -> dict[Point, float]:
    """The times of the configs that were run, and so cost a trial. A failure's time is infinite."""
    return {
        point: math.inf if isinstance(result, Failure) else result
        for point, result in results.items()
        if not isinstance(result, Failure) or result.kind != "dropped"
    }


def _distributions(space: Space) -> dict[str, BaseDistribution]:
    # Optuna goes through all the choices of a categorical knob at every trial, and a range may be long.
    return {
        name: IntDistribution(min(labels), max(labels))
        if {*map(type, labels)} == {int}
        else CategoricalDistribution(labels)
        for name, labels in space.labels.items()
    }


def _fields(result: Result) -> tuple[TrialState, float | None, dict[str, str]]:
    if isinstance(result, Failure):
        return TrialState.PRUNED if result.kind == "dropped" else TrialState.FAIL, None, result._asdict()
    return TrialState.COMPLETE, result, {}


def _results(study: optuna.Study, space: Space) -> dict[Point, Result]:
    return {
        space.point_of_params(trial.params): Failure(**trial.user_attrs) if trial.value is None else trial.value
        for trial in study.get_trials(deepcopy=False)
        if trial.state.is_finished()
    }


class _Sampler(optuna.samplers.BaseSampler):
    """Picks all knobs at once from the study's finished trials, since a config is valid or not as a whole."""

    def __init__(self, space: Space, chooser: PointChooser) -> None:
        self._space, self._chooser, self._distributions = space, chooser, _distributions(space)

    def infer_relative_search_space(self, study: optuna.Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return self._distributions

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        return self._space.params(self._chooser.choose(times_of(_results(study, self._space))))

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        raise AssertionError(f"knob {param_name} was left out of the joint sample")


def create_study_quietly(sampler: optuna.samplers.BaseSampler, storage: BaseStorage | None = None) -> optuna.Study:
    """The one study of `storage`. Drops Optuna's announcement of it, without touching the user's verbosity."""

    def is_important(record: logging.LogRecord) -> bool:
        return record.levelno > logging.INFO

    with contextlib.ExitStack() as stack:
        for announcer in (optuna.Study, InMemoryStorage, JournalStorage):
            logger = logging.getLogger(announcer.__module__)
            logger.addFilter(is_important)
            stack.callback(logger.removeFilter, is_important)
        pruner = optuna.pruners.NopPruner()
        return optuna.create_study(
            storage=storage, sampler=sampler, pruner=pruner, study_name="foretune", load_if_exists=True
        )
