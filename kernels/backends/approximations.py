"""The functions that no device has an instruction for, as expressions that every backend can lower.

They use one primitive that ops don't: `fma(a, b, c)`, which a backend may or may not round twice.
"""

import enum
from collections.abc import Sequence

import torch

from foretune.kernels.backends import coefficients as fitted
from foretune.kernels.expression import Term, Value
from foretune.kernels.expression import functions as fn
from foretune.kernels.expression.value import apply, as_number, at_least, at_most
from foretune.kernels.ops.expression_op import Accuracy, ExpressionOp


class Precision(enum.Enum):
    FULL = "a few float32 ulp, relative, over the whole range"
    FAST = "as good, but results under 1e-38 may be zero, and the normal tail's error is absolute"
    COARSE = "1e-4 relative: a fifth of float16's own rounding"


def precision_of(op: ExpressionOp, dtype: torch.dtype) -> Precision:
    """The cheapest math with which `op` keeps its accuracy."""
    if op.accuracy is not Accuracy.OF_RESULT:
        return Precision.FULL
    return Precision.FAST if dtype == torch.float32 else Precision.COARSE


def fma(a: Term, b: Term, c: Term) -> Value:
    return apply("fma", a, b, c)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Horner's rule. The lowest power comes first."""
    result = as_number(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, coefficient)
    return result


def erf(x: Value, precision: Precision) -> Value:
    if precision is Precision.COARSE:
        return _saturating(x, 3.0, *fitted.ERF_COARSE, precision)
    return _saturating(x, 4.0, *fitted.ERF_FULL, precision)


def tanh(x: Value, precision: Precision) -> Value:
    if precision is Precision.COARSE:
        return _saturating(x, 5.0, *fitted.TANH_COARSE, precision)
    return _saturating(x, 9.0, *fitted.TANH_FULL, precision)


def _saturating(x: Value, limit: float, above: Sequence[float], below: Sequence[float], precision: Precision) -> Value:
    """An odd function that is 1 from `limit` on."""
    x = at_most(at_least(x, -limit), limit)
    square = x * x
    result = x * polynomial(square, above) / polynomial(square, below)
    if precision is Precision.COARSE:  # Rounding to a half type makes the far end 1.
        return result
    return at_most(at_least(fn.where(square >= limit * limit, x, result), -1), 1)


def normal_cdf(x: Value, precision: Precision) -> Value:
    """At full precision the result holds an `exp`, for the backend to lower in its turn."""
    if precision is Precision.FULL:
        # The exponential is the density's own, so a gradient that has both computes it once.
        a = at_most(abs(x), 15)
        tail = fn.exp(-abs(x * x * 0.5)) * (polynomial(a, fitted.MILLS[0]) / polynomial(a, fitted.MILLS[1]))
    else:
        # The tail's eighth root is nearly a polynomial. It stays negative past its zero, so the tail is exactly 0.
        root = polynomial(abs(x), fitted.TAIL_COARSE if precision is Precision.COARSE else fitted.TAIL_FAST)
        tail = at_least(root, 0) ** 8
    return fn.where(x < 0, tail, 1 - tail)


def log1p_unit(x: Value, precision: Precision) -> Value:
    """`log1p(x)` for x from -0.5 to 1; at coarse precision, from 0 to 1."""
    if precision is Precision.COARSE:
        return x * polynomial(x, fitted.LOG1P_COARSE)
    s = x / (x + 2)
    return s * polynomial(s * s, fitted.ATANH)
