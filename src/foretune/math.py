"""The functions that users' ops are written with. Each means what torch's function of that name means."""

from foretune.kernels.expression import functions as _functions
from foretune.kernels.expression.functions import (
    Value,
    abs,
    clamp,
    erf,
    exp,
    expm1,
    log,
    log1p,
    maximum,
    minimum,
    rsqrt,
    sigmoid,
    sqrt,
    tanh,
    where,
)
from foretune.kernels.expression.rows import amax, mean, sum

__all__ = [
    "Value",
    "abs",
    "amax",
    "clamp",
    "erf",
    "exp",
    "expm1",
    "log",
    "log1p",
    "maximum",
    "mean",
    "minimum",
    "rsqrt",
    "sigmoid",
    "sqrt",
    "sum",
    "tanh",
    "where",
]


def __getattr__(name: str) -> object:
    return _functions.__getattr__(name)
