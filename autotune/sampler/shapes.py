"""The search across shapes: a search at each, its winners timed at the others, and a few of them kept."""

import inspect
import itertools
import math
import numbers
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from foretune.autotune.failures import Failure
from foretune.autotune.sampler.keeping import keep
from foretune.autotune.sampler.search import AllTrialsFailedError, Trial, check_function, check_whole, try_measuring
from foretune.autotune.sampler.space import Point, Space
from foretune.kernels.config import Shape
from foretune.kernels.configs.shape_index import ShapeIndex
from foretune.kernels.configs.size_table import SizeTable, Times
from foretune.kernels.errors import UsageError, quote

_MOST_COMPARED = 12
"""How many winners are timed at every shape."""
_NEIGHBOURS = 3

Winner = TypeVar("Winner", bound=Hashable)
_Valid = Callable[[dict[str, Any], Any], object]
_Results = dict[Point, float | Failure]


class ShapesResult:
    """`configs` are the few that were kept, the best all-round first."""

    def __init__(self, configs: Sequence[dict[str, Any]], times: Mapping[Shape, Times], valid: _Valid | None) -> None:
        from foretune.autotune.sampler.fitting import fit_table  # NumPy takes long to import.

        self.configs = [dict(config) for config in configs]
        self._configs, self._valid, self._rank = configs, valid, len(next(iter(times)))
        self._table = SizeTable(fit_table(times), times)

    def choose(self, shape: Sequence[int] | int) -> dict[str, Any]:
        """The kept config that should be fastest at `shape`, among those that `valid` allows there."""
        if len(sizes := _sizes(shape)) != self._rank:
            raise UsageError(f"shape {list(sizes)} has {len(sizes)} axes, but the tuned shapes have {self._rank}")
        order, is_far, *_ = self._table.read(sizes)
        for config in self._configs if is_far else (self._configs[column] for column in order):
            if self._valid is None or self._valid(dict(config), shape):
                return dict(config)
        raise UsageError(f"valid allows none of the kept configs at shape {list(sizes)}; search a shape like it too")

    def __setstate__(self, state: dict[str, Any]) -> None:
        if times := state.get("_predictor"):  # As `old_pickles` reads it.
            ShapesResult.__init__(self, state["_configs"], times, state["_valid"])
        else:
            vars(self).update(state)

    def __repr__(self) -> str:
        return f"ShapesResult(configs={self.configs})"


def search_shapes(
    measure: Callable[[dict[str, Any], Any], float],
    space: Mapping[str, Iterable[Any]],
    shapes: Iterable[Sequence[int] | int],
    *,
    trials: int = 100,
    seed: int = 0,
    valid: Callable[..., object] | None = None,
) -> ShapesResult:
    """Keep at most 8 configs of `space` that serve all of `shapes` well, and learn which to use at any shape.

    Args:
        measure: As for `search`, but it is called as `measure(config, shape)`, and its times must be positive.
            It never sees a pair twice.
        space: Each knob's name and values.
        shapes: Sequences of sizes, all of one length, or single sizes. `measure` gets them as they are given.
        trials: The most configs to measure at each shape.
        seed: The same seed and the same measurements give the same result.
        valid: Says whether a config may be used, as `valid(config)` or as `valid(config, shape)`.

    Raises:
        UsageError: An argument is wrong, or no config is valid at any shape.
        ForetuneError: Every measured config failed. The error's `trials` hold the causes.
    """
    check_function("measure", measure)
    check_whole("trials", trials, least=1)
    check_whole("seed", seed, least=0)
    knobs, given, rule = Space(space), _distinct(shapes), _with_shape(valid)
    results: dict[Shape, _Results] = {shape: {} for shape in given}

    def take(shape: Shape, point: Point) -> float | Failure:
        result = try_measuring(lambda config: measure(config, given[shape]), knobs.config(point))
        if not isinstance(result, Failure) and result <= 0:
            result = Failure("error", f"measure returned {result!r}, and times are compared by their ratios")
        results[shape][point] = result
        return result

    def allows(shape: Shape, config: dict[str, Any]) -> bool:
        return rule is None or bool(rule(config, given[shape]))

    winners: dict[Shape, Point] = {}
    if knobs.size <= trials:
        compared = list(itertools.product(*map(range, knobs.shape)))
    else:
        # Optuna and NumPy take long to import.
        from foretune.autotune.sampler.study import Study

        held_back, searched = min(_MOST_COMPARED, len(given) - 1, int(trials) // 2), ShapeIndex()
        for shape in given:
            starts = [knobs.config(winners[other]) for _, other in searched.closest(shape, _NEIGHBOURS)]
            Study(knobs).extend(
                partial(take, shape), int(trials) - held_back, int(seed), partial(allows, shape), starts
            )
            if timed := {point: time for point, time in results[shape].items() if not isinstance(time, Failure)}:
                winners[shape] = min(timed, key=timed.__getitem__)
                searched.add(shape)
        compared = shortlist(winners)

    def time_of(shape: Shape, point: Point) -> float | None:
        if point not in results[shape]:
            if not allows(shape, knobs.config(point)):
                return math.inf
            if len(results[shape]) >= trials:
                return None
            take(shape, point)
        result = results[shape][point]
        return math.inf if isinstance(result, Failure) else result

    kept, times = keep({shape: [time_of(shape, point) for point in compared] for shape in given})
    if kept:
        return ShapesResult([knobs.config(compared[column]) for column in kept], times, rule)
    measured = (pair for at_shape in results.values() for pair in at_shape.items())
    if failed := [Trial(knobs.config(p), None, result.cause) for p, result in measured if isinstance(result, Failure)]:
        raise AllTrialsFailedError(failed)
    raise UsageError("valid allows no config of the space at any shape; loosen the rule or add knob values")


def shortlist(winners: Mapping[Shape, Winner], count: int = _MOST_COMPARED) -> list[Winner]:
    """The winners worth timing at every shape: the most frequent, and then those from shapes unlike the ones taken."""
    wins = Counter(winners[shape] for shape in sorted(winners))
    taken: list[Winner] = []
    gaps = dict.fromkeys(sorted(winners), math.inf)
    places = {shape: [math.log1p(size) for size in shape] for shape in winners}
    while gaps and len(taken) < count:
        taken.append(winners[max(gaps, key=lambda shape: (wins[winners[shape]] * gaps[shape], wins[winners[shape]]))])
        served = [places[shape] for shape in gaps if winners[shape] == taken[-1]]
        gaps = {
            shape: min(gap, *(math.dist(places[shape], place) for place in served))
            for shape, gap in gaps.items()
            if winners[shape] != taken[-1]
        }
    return taken


def _sizes(shape: object) -> Shape:
    sizes = tuple(shape) if isinstance(shape, Iterable) and not isinstance(shape, str | bytes) else (shape,)
    if not sizes or any(isinstance(n, bool) or not isinstance(n, numbers.Integral) or int(n) < 0 for n in sizes):
        raise UsageError(f"shape {quote(repr(shape))} is not one; give whole sizes, such as (1024, 4096)")
    return tuple(map(int, sizes))


def _distinct(shapes: Iterable[Sequence[int] | int]) -> dict[Shape, Any]:
    listed = list(shapes) if isinstance(shapes, Iterable) and not isinstance(shapes, str | bytes) else []
    if not listed:
        raise UsageError(f"shapes is {quote(repr(shapes))}; give a list of shapes, such as [(1, 4096), (64, 4096)]")
    given = {_sizes(shape): shape for shape in listed}
    if len(set(map(len, given))) > 1:
        raise UsageError("the shapes differ in their number of axes; search each kind by itself")
    return dict(sorted(given.items()))


def _with_shape(valid: Callable[..., object] | None) -> _Valid | None:
    if valid is None:
        return None
    check_function("valid", valid)
    try:
        inspect.signature(valid).bind({})
    except TypeError:
        return valid
    return partial(_whatever_the_shape, valid)


def _whatever_the_shape(valid: Callable[..., object], config: dict[str, Any], shape: object) -> object:
    return valid(config)
