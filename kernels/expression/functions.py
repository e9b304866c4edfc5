"""The functions that an op's expression may use. Each means what torch's function of that name means."""

import math
from collections.abc import Callable

from foretune.kernels.errors import DefinitionError, unknown
from foretune.kernels.expression.rows import amax, mean, sum
from foretune.kernels.expression.value import Term, Value, apply, as_condition, as_number, at_least, at_most

__all__ = ["abs", "erf", "exp", "expm1", "log", "log1p", "rsqrt", "sigmoid", "sqrt", "tanh"]
__all__ += ["clamp", "maximum", "minimum", "where"]
__all__ += ["Value", "amax", "mean", "sum"]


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


def _primitive(kind: str, doc: str) -> Callable[[Term], Value]:
    def function(x: Term) -> Value:
        return apply(kind, x)

    function.__name__, function.__qualname__, function.__doc__ = kind, kind, doc
    return function


abs = _primitive("abs", "The magnitude of `x`.")
exp = _primitive("exp", "e to the power `x`.")
expm1 = _primitive("expm1", "`exp(x) - 1`, without cancellation near zero.")
log = _primitive("log", "The natural logarithm.")
log1p = _primitive("log1p", "`log(1 + x)`, without cancellation near zero.")
sqrt = _primitive("sqrt", "The square root.")
erf = _primitive("erf", "The error function.")
tanh = _primitive("tanh", "The hyperbolic tangent.")
sigmoid = _primitive("sigmoid", "`1 / (1 + exp(-x))`.")


def rsqrt(x: Term) -> Value:
    """`1 / sqrt(x)`."""
    return 1 / sqrt(x)


def _is_plain_constant(term: Term) -> bool:
    value = as_number(term)
    return value.kind == "constant" and not math.isnan(value.number)


def _or_nan(result: Value, bound: Term) -> Value:
    """`at_least` and `at_most` keep a NaN in their first operand only."""
    value = as_number(bound)
    return result if _is_plain_constant(value) else where(value == value, result, value)


def __getattr__(name: str) -> object:
    raise AttributeError(f"foretune.math: {unknown('function', name, set(__all__) - {'Value'})}")
