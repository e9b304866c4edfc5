"""What range a value can have, so that a backend can leave out the cases that can't occur."""

import math

from foretune.kernels.expression.value import Value

_ANYTHING = (-math.inf, math.inf)


def bounds(value: Value, depth: int = 8) -> tuple[float, float]:
    """The least and greatest that `value` can be when it isn't NaN, looking `depth` steps back."""
    if value.kind == "constant" and not math.isnan(value.number):
        return value.number, value.number
    if value.kind == "sub" and _is_maximum_of(*value.args):
        return -math.inf, 0.0
    if depth == 0 or value.kind not in ("neg", "abs", "at_least", "at_most", "exp"):
        return _ANYTHING
    low, high = bounds(value.args[0], depth - 1)
    if value.kind == "neg":
        return -high, -low
    if value.kind == "abs":
        return 0.0, max(-low, high)
    if value.kind == "exp":
        return 0.0, 1.0 if high <= 0 else math.inf
    bound = value.args[1]
    if bound.kind != "constant" or math.isnan(bound.number):
        return _ANYTHING
    pick = max if value.kind == "at_least" else min
    return pick(low, bound.number), pick(high, bound.number)


def _is_maximum_of(x: Value, other: Value) -> bool:
    other = other.args[0] if other.kind == "shift" else other
    return other.kind == "amax" and other.args[0] is x
