"""The search's entry point: checks the arguments and takes the measurements."""

import math
import numbers
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from foretune.autotune.failures import Failure
from foretune.autotune.sampler.space import Space
from foretune.kernels.errors import ForetuneError, UsageError, quote


@dataclass(frozen=True)
class Trial:
    """One measured config. It has either a `time` or the `cause` of its failure."""

    config: dict[str, Any]
    time: float | None
    cause: str | None = None


@dataclass(frozen=True)
class SearchResult:
    """The fastest config, its time in `measure`'s own unit, and every trial in the order measured."""

    best: dict[str, Any]
    time: float
    trials: tuple[Trial, ...] = field(repr=False)


class AllTrialsFailedError(ForetuneError):
    """No config could be measured. `trials` holds each config and its cause."""

    def __init__(self, trials: Sequence[Trial]) -> None:
        self.trials = tuple(trials)
        super().__init__(self.trials)  # As the only argument, they survive pickling between processes.

    def __str__(self) -> str:
        counts = Counter(trial.cause or "" for trial in self.trials)
        causes = [f"{count} x {quote(cause)}" for cause, count in counts.most_common()]
        shown = ", ".join(causes[:3]) + (f", {len(causes[3:])} more" if causes[3:] else "")
        return f"every config that was tried failed ({shown}); fix the cause, or rule such configs out of the space"


def search(
    measure: Callable[[dict[str, Any]], float],
    space: Mapping[str, Iterable[Any]],
    trials: int = 100,
    seed: int = 0,
    valid: Callable[[dict[str, Any]], object] | None = None,
    start: Iterable[Mapping[str, Any]] = (),
) -> SearchResult:
    """Find the config of `space` for which `measure` returns the least time.

    Args:
        measure: Gives a config's time. To fail the config, it raises an `Exception` or returns NaN or an
            infinity. It never sees a config twice. `KeyboardInterrupt` and its like pass through.
        space: Each knob's name and values.
        trials: How many configs to measure, failures included. The search stops sooner if none is left.
        seed: The same seed and the same measurements give the same configs in the same order.
        valid: Says whether a config may be measured. It costs no trial and is called often.
        start: Configs to measure first. Missing knobs are filled in and unknown ones ignored; a config
            that is invalid, or has a value outside the space, is skipped.

    Raises:
        UsageError: An argument is wrong, or no config is valid.
        ForetuneError: Every measured config failed. The error's `trials` hold the causes.
    """
    check_function("measure", measure)
    if valid is not None:
        check_function("valid", valid)
    check_whole("trials", trials, least=1)
    check_whole("seed", seed, least=0)
    knobs, first = Space(space), list(start) if isinstance(start, Iterable) else [start]
    if isinstance(start, Mapping) or not all(isinstance(config, Mapping) for config in first):
        raise UsageError(f'start is {quote(repr(start))}; give a list of configs, such as [{{"block": 64}}]')

    # Optuna and NumPy take long to import, and most commands never search.
    from foretune.autotune.sampler.pool import SCAN_LIMIT
    from foretune.autotune.sampler.study import Study

    study = Study(knobs)
    study.extend(lambda point: try_measuring(measure, knobs.config(point)), int(trials), int(seed), valid, first)
    history = [
        Trial(knobs.config(point), None, result.cause)
        if isinstance(result, Failure)
        else Trial(knobs.config(point), result)
        for point, result in study.results().items()
    ]
    if not history and knobs.size <= SCAN_LIMIT:
        raise UsageError("valid allows no config of the space; loosen the rule or add knob values")
    if not history:
        raise UsageError(
            f"valid allows none of {SCAN_LIMIT:,} configs drawn from {knobs.size:,}; "
            "narrow the space, or give a valid config in start"
        )
    timed = [(trial.time, index) for index, trial in enumerate(history) if trial.time is not None]
    if not timed:
        raise AllTrialsFailedError(history)
    time, index = min(timed)
    return SearchResult(dict(history[index].config), time, tuple(history))


def try_measuring(measure: Callable[[dict[str, Any]], float], config: dict[str, Any]) -> float | Failure:
    try:
        answer = measure(config)
    except Exception as error:
        return Failure("error", f"{type(error).__name__}: {error}".removesuffix(": "))
    try:
        time = math.nan if isinstance(answer, str | bytes | bool) else float(answer)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        time = math.nan
    return time if math.isfinite(time) else Failure("error", f"measure returned {answer!r}, which is not a time")


def check_function(name: str, value: object) -> None:
    if not callable(value):
        raise UsageError(f"{name} is {quote(repr(value))}; give a function that takes a dict of knob values")


def check_whole(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise UsageError(f"{name} is {quote(repr(value))}; give a whole number, {least} or more")
