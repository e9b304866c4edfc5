"""From configs' times at several sizes to the few configs worth keeping."""

import math
from collections.abc import Mapping

from foretune.kernels.config import Shape
from foretune.kernels.configs.size_table import Times, all_round_order, slowdowns

MOST_KEPT = 8
# A further config costs a compile, so it must gain this share of the speed at one size, on average or outright.
_LEAST_MEAN_GAIN, _LEAST_GAIN = 0.001, 0.02
_LEAST_GUESS = 0.25


def losses(times: Mapping[Shape, Times]) -> dict[Shape, list[float]]:
    """The share of the best speed that each config loses. An unknown loss is taken to be the config's worst."""
    known = {shape: [s if s is None else 1 - 1 / s for s in slowdowns(row)] for shape, row in times.items()}
    worst = [max((x for x in column if x is not None), default=1.0) for column in zip(*known.values(), strict=True)]
    return {
        shape: [max(most, _LEAST_GUESS) if loss is None else loss for loss, most in zip(row, worst, strict=True)]
        for shape, row in known.items()
    }


def keep(times: Mapping[Shape, Times]) -> tuple[list[int], dict[Shape, Times]]:
    """The columns to keep, and their times at the sizes where any of them has run.

    The best all-round is first. Then come, one by one, those that most cut the loss of each size's best kept.
    """
    if not (times := _timed(times)):
        return [], {}
    rows, order = list(losses(times).values()), all_round_order(times)
    kept = [order[0]]
    while len(kept) < MOST_KEPT:
        left = [min(row[column] for column in kept) for row in rows]
        gains = {c: math.fsum(max(loss - row[c], 0) for loss, row in zip(left, rows, strict=True)) for c in order}
        best = max(order, key=gains.__getitem__)
        if gains[best] < max(_LEAST_GAIN, _LEAST_MEAN_GAIN * len(rows)):
            break
        kept.append(best)
    return kept, _timed({shape: [row[column] for column in kept] for shape, row in times.items()})


def _timed(times: Mapping[Shape, Times]) -> dict[Shape, Times]:
    return {shape: row for shape, row in sorted(times.items()) if any(time and time < math.inf for time in row)}
