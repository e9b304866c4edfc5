"""Spending a limited time well: what to cover first, and where searching further should gain the most."""

import math
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from foretune.autotune.review.figures import ratio, time_in_force
from foretune.kernels.catalog import get_spec
from foretune.kernels.configs.entry import Entry
from foretune.kernels.problem import Problem

COARSE_TRIALS = 5
now = time.monotonic

# The interpreter has started before the clock does, and has to end after it.
_OVERHEAD_S = 5.0
_LEAST_ROOM, _MOST_ROOM = 0.15, 0.5


def deadline_of(budget_s: float) -> float:
    """When to stop measuring, for the command to end on time."""
    return now() + budget_s - min(budget_s / 2, _OVERHEAD_S)


def breadth_first(problems: Sequence[Problem]) -> list[Problem]:
    """One problem of every op, then one of each of its other dtypes, and so on, from its middling sizes outwards."""
    by_op: dict[str, list[Problem]] = defaultdict(list)
    for problem in problems:
        by_op[problem.op].append(problem)
    turns: dict[Problem, int] = {}
    for op, own in by_op.items():
        costs = {problem: math.log(get_spec(op).cost(problem)) for problem in own}
        middle, seen = statistics.median_low(costs.values()), Counter[str]()
        places = {}
        for problem in sorted(own, key=lambda problem: abs(costs[problem] - middle)):
            places[problem] = seen[problem.dtype]
            seen[problem.dtype] += 1
        turns |= {problem: turn for turn, problem in enumerate(sorted(places, key=places.__getitem__))}
    return sorted(problems, key=turns.__getitem__)


def by_possible_gain(entries: Sequence[Entry], calls: Mapping[Problem, int]) -> list[Problem]:
    """The problems of coarse entries, by the time that a full search might save over all their calls."""

    def gain_us(entry: Entry) -> float:
        # Where a few configs have beaten the default by much, more configs are likely to matter too.
        found = 1 - (ratio(entry.time_us, entry.default_us) or 1)
        hoped_us = (entry.time_us or 0) * (1 - min(_LEAST_ROOM + max(found, 0), _MOST_ROOM))
        # That is negative where torch is out of reach.
        return calls.get(entry.problem, 1) * ((time_in_force(entry) or 0) - hoped_us)

    return [entry.problem for entry in sorted(entries, key=gain_us, reverse=True)]
