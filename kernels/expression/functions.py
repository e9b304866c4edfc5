"""The functions that an op's expression may use. Each means what torch's function of that name means."""

import builtins
import math

from foretune.kernels.errors import DefinitionError, unknown
from foretune.kernels.expression.value import Term, Value, apply, as_condition, as_number, at_least, at_most

__all__ = [
    "Value",
    "abs",
    "clamp",
    "erf",
    "exp",
    "expm1",
    "log",
    "log1p",
    "maximum",
    "minimum",
    "rsqrt",
    "sigmoid",
    "sqrt",
    "tanh",
    "where",
]


def where(condition: Value, if_true: Term, if_false: Term) -> Value:
    """Choose per element. Both sides are computed, and a NaN on the side not chosen does no harm."""
    return Value("where", (as_condition(condition), as_number(if_true), as_number(if_false)))


def maximum(a: Term, b: Term) -> Value:
    """The larger of two values, or NaN if either is."""
    a, b = (b, a) if _is_plain_constant(a) else (a, b)
    return _or_nan(at_least(a, b, tie=0.5), b)


def minimum(a: Term, b: Term) -> Value:
    """The smaller of two values, or NaN if either is."""
    a, b = (b, a) if _is_plain_constant(a) else (a, b)
    return _or_nan(at_most(a, b, tie=0.5), b)


def clamp(x: Term, min: "Term | None" = None, max: "Term | None" = None) -> Value:
    """`x` held between the bounds, either of which may be left out. NaN stays NaN."""
    if min is None and max is None:
        raise DefinitionError("clamp needs a lower or an upper bound")
    if min is not None:
        x = _or_nan(at_least(x, min), min)
    if max is not None:
        x = _or_nan(at_most(x, max), max)
    return as_number(x)


def abs(x: Term) -> Value:
    """The magnitude of `x`."""
    return builtins.abs(as_number(x))


def exp(x: Term) -> Value:
    """e to the power `x`."""
    return apply("exp", x)


def expm1(x: Term) -> Value:
    """`exp(x) - 1`, without cancellation near zero."""
    return apply("expm1", x)


def log(x: Term) -> Value:
    """The natural logarithm."""
    return apply("log", x)


def log1p(x: Term) -> Value:
    """`log(1 + x)`, without cancellation near zero."""
    return apply("log1p", x)


def sqrt(x: Term) -> Value:
    """The square root."""
    return apply("sqrt", x)


def rsqrt(x: Term) -> Value:
    """`1 / sqrt(x)`."""
    return 1 / sqrt(x)


def erf(x: Term) -> Value:
    """The error function."""
    return apply("erf", x)


def tanh(x: Term) -> Value:
    """The hyperbolic tangent."""
    return apply("tanh", x)


def sigmoid(x: Term) -> Value:
    """`1 / (1 + exp(-x))`."""
    return apply("sigmoid", x)


def _is_plain_constant(term: Term) -> bool:
    value = as_number(term)
    return value.kind == "constant" and not math.isnan(value.number)


def _or_nan(result: Value, bound: Term) -> Value:
    """`at_least` and `at_most` keep a NaN in their first operand only."""
    value = as_number(bound)
    return result if _is_plain_constant(value) else where(value == value, result, value)


def __getattr__(name: str) -> object:
    raise AttributeError(f"foretune.math: {unknown('function', name, {*__all__, 'amax', 'mean', 'sum'} - {'Value'})}")
