"""From configs' times at several sizes to the few configs worth keeping, and to the features that tell them apart."""

import math
from collections.abc import Mapping, Sequence

from foretune.kernels.config import Shape
from foretune.kernels.configs.predictor import (
    MOST_SIZES,
    NOISE,
    GaussianProcess,
    Times,
    Weights,
    all_round_order,
    features,
    losses,
)

MOST_KEPT = 8
# A further config costs a compile, so it must gain this share of the speed at one size, on average or outright.
_LEAST_MEAN_GAIN, _LEAST_GAIN = 0.001, 0.02
# Configs' losses move together, so the columns hold about this many independent pieces of evidence.
_INDEPENDENT_COLUMNS = 3
_LOG_STEPS = (1.0, 0.7, 0.4)


def keep(table: Mapping[Shape, Times], most: int = MOST_KEPT) -> list[int]:
    """The best all-round column, and then one by one those that most cut the loss of each size's best kept."""
    rows, order = list(losses(table).values()), all_round_order(table)
    kept = order[:1]
    while len(kept) < most:
        left = [min(row[column] for column in kept) for row in rows]
        gains = {c: math.fsum(max(loss - row[c], 0) for loss, row in zip(left, rows, strict=True)) for c in order}
        best = max(order, key=gains.__getitem__)
        if gains[best] < max(_LEAST_GAIN, _LEAST_MEAN_GAIN * len(rows)):
            break
        kept.append(best)
    return kept


def only(table: Mapping[Shape, Times], columns: Sequence[int]) -> dict[Shape, Times]:
    return {shape: [times[column] for column in columns] for shape, times in table.items()}


def fit_weights(table: Mapping[Shape, Times]) -> Weights:
    """The most probable weights, under a log-normal prior around 1. A feature that never varies gets none."""
    shapes = sorted(table)
    all_losses = losses(table)
    rows = {shape: all_losses[shape] for shape in shapes[:: math.ceil(len(shapes) / MOST_SIZES)]}
    varies = [len(set(values)) > 1 for values in zip(*map(features, shapes), strict=True)]
    evidence = min(_INDEPENDENT_COLUMNS, len(all_losses[shapes[0]]) - 1)

    def weights(logs: Sequence[float]) -> Weights:
        scales = (round(math.exp(log), 2) * counts for log, counts in zip(logs, varies, strict=False))
        return Weights(tuple(scales), round(NOISE * math.exp(2 * logs[-1]), 4))

    def cost(logs: Sequence[float]) -> float:
        return evidence * GaussianProcess(rows, weights(logs)).surprise() + math.fsum(log**2 for log in logs) / 2

    logs = [0.0] * (len(varies) + 1)
    if evidence and len(rows) > 2:
        least = cost(logs)
        for step in _LOG_STEPS:
            for index in (index for index, counts in enumerate([*varies, True]) if counts):
                for change in (step, -step):
                    tried = [log + change * (place == index) for place, log in enumerate(logs)]
                    if (found := cost(tried)) < least:
                        least, logs = found, tried
                        break
    return weights(logs)
