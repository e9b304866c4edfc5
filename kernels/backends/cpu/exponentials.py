"""exp, log and their relatives, as arithmetic that vectorises.

They use four primitives that only this backend has. `copysign` is C's, `power_of_two(t)` is the float whose exponent
field is the low bits of `t`, and a positive normal x is `mantissa(x) * 2 ** exponent(x)`, with the mantissa within a
factor of sqrt(2) of 1.
"""

import math
from collections.abc import Sequence

from foretune.kernels.backends import coefficients as fitted
from foretune.kernels.backends.approximations import Precision, fma, log1p_unit, polynomial
from foretune.kernels.expression import Value
from foretune.kernels.expression.bounds import bounds
from foretune.kernels.expression.functions import where
from foretune.kernels.expression.value import apply, at_least, at_most

_LN2 = math.log(2)
# A short leading part, whose product with any exponent is exact, and the rest.
_LN2_HIGH = 0.693359375
_LN2_LOW = _LN2 - _LN2_HIGH
# Adding this rounds to a whole number, and leaves that number plus the exponent bias in the low bits.
_SHIFTER = 1.5 * 2**23 + 127


def exp(x: Value, precision: Precision) -> Value:
    if precision is Precision.FULL or bounds(x)[1] > 88:
        return _full_exp(x)
    scale, rest = _reduce(_within(x, -88, 88), 1)
    return scale * _two_to_the(rest, precision)


def sigmoid(x: Value, precision: Precision) -> Value:
    if precision is Precision.FULL:
        # Half the exponential, which is in range for as long as the result is anything but 0 or 1.
        whole, rest = _reduce_exactly(-_within(x, -89.4, 80))
        return 0.5 / fma(_power_of_two(whole, -1), _exp_of_rest(rest), 0.5)
    # An exponential that overflows a little early, or vanishes, makes no difference here.
    scale, rest = _reduce(_within(x, -88.7, 88), -1)
    return 1 / fma(scale, _two_to_the(rest, precision), 1)


def expm1(x: Value, precision: Precision) -> Value:
    if precision is not Precision.FULL and bounds(x)[1] <= 0:
        scale, rest = _reduce(_within(x, -30, 0), 1)
        terms = fitted.EXPM1_COARSE if precision is Precision.COARSE else fitted.EXPM1_FULL
        # The sum would turn -0.0 into 0.0.
        return apply("copysign", fma(scale * rest, polynomial(rest, _in_base_two(terms)), scale - 1), x)
    # One power of two is held back, so that the last finite results don't overflow on the way.
    whole, rest = _reduce_exactly(_within(x, -30, 89))
    half_scale = _power_of_two(whole, -1)
    ratio = polynomial(rest, fitted.EXPM1_FULL)
    # Where `whole` is 0, `rest` is x but for the sign of a zero.
    return where(whole == 0, x * ratio, fma(half_scale, rest * ratio, half_scale - 0.5) * 2)


def log(x: Value, precision: Precision) -> Value:
    subnormal = x < 2.0**-126
    normal = where(subnormal, x * 2.0**24, x)
    exponent = apply("exponent", normal) - where(subnormal, 24, 0)
    result = fma(exponent, _LN2, log1p_unit(apply("mantissa", normal) - 1, Precision.FULL))
    return where((x > 0) & (x < math.inf), result, where(x == 0, -math.inf, where(x < 0, math.nan, x)))


def log1p(x: Value, precision: Precision) -> Value:
    low, high = bounds(x)
    if low >= 0 and high <= 1:
        return log1p_unit(x, precision)
    # Past these bounds, rounding 1 + x costs under an ulp of the result.
    return where(
        (x > -0.5) & (x < 1),
        where(abs(x) < 2.0**-24, x, log1p_unit(x, Precision.FULL)),
        log(1 + x, precision),
    )


def _full_exp(x: Value) -> Value:
    # Scaling in two steps reaches both the subnormal results and the last finite ones.
    whole, rest = _reduce_exactly(_within(x, -104.5, 89))
    if bounds(x)[1] <= 0:
        return _exp_of_rest(rest) * _power_of_two(whole, 32) * 2.0**-32
    half = fma(whole, 0.5, _SHIFTER) - _SHIFTER
    return _exp_of_rest(rest) * _power_of_two(half) * _power_of_two(whole - half)


def _exp_of_rest(rest: Value) -> Value:
    return polynomial(rest, (1, *fitted.EXPM1_FULL))


def _reduce(x: Value, sign: int) -> tuple[Value, Value]:
    """`scale` and `rest` such that exp(sign * x) is scale * 2 ** rest, with |rest| at most 1/2."""
    shifted = fma(x, sign / _LN2, _SHIFTER)
    return apply("power_of_two", shifted), fma(x, sign / _LN2, _SHIFTER - shifted)


def _reduce_exactly(x: Value) -> tuple[Value, Value]:
    """`whole` and `rest` such that exp(x) is 2 ** whole * exp(rest), with no error that grows with x."""
    whole = fma(x, 1 / _LN2, _SHIFTER) - _SHIFTER
    return whole, fma(whole, -_LN2_LOW, fma(whole, -_LN2_HIGH, x))


def _power_of_two(whole: Value, extra: int = 0) -> Value:
    return apply("power_of_two", whole + (_SHIFTER + extra))


def _two_to_the(x: Value, precision: Precision) -> Value:
    terms = fitted.EXP_COARSE if precision is Precision.COARSE else fitted.EXP_FAST
    return polynomial(x, (1, *_in_base_two(terms)))


def _in_base_two(terms: Sequence[float]) -> list[float]:
    """From a polynomial for (exp(u) - 1) / u, the one for (2 ** r - 1) / r."""
    return [term * _LN2 ** (power + 1) for power, term in enumerate(terms)]


def _within(x: Value, low: float, high: float) -> Value:
    """`x` clamped, on the sides where it can need it."""
    least, greatest = bounds(x)
    x = at_least(x, low) if least < low else x
    return at_most(x, high) if greatest > high else x
