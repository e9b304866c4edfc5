"""`Value`: a symbolic number that remembers how it was computed."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any, NoReturn, TypeAlias

from foretune.kernels.errors import DefinitionError

CONDITIONS = frozenset({"lt", "le", "eq", "and", "or", "not"})
REDUCTIONS = frozenset({"sum", "amax"})

Term: TypeAlias = "Value | float"

_BAD_EXPONENT = "an exponent must be a constant multiple of 0.5, up to 64; for others write exp(y * log(x))"


def _operators(kind: str) -> tuple[Callable[[Value, Term], Value], Callable[[Value, Term], Value]]:
    """The method for a primitive of two operands, and the one that swaps them."""
    return lambda self, other: apply(kind, self, other), lambda self, other: apply(kind, other, self)


class Value:
    """One element of a tensor, a scalar argument, or anything computed from them.

    `kind` names a primitive and `args` are its operands. `number` is a constant's value, an input's position,
    or the slope of `at_least` and `at_most` where their operands are equal.
    """

    __slots__ = ("args", "kind", "number")

    def __init__(self, kind: str, args: tuple[Value, ...] = (), number: float = 0.0) -> None:
        self.kind, self.args, self.number = kind, args, number

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("sub")
    __mul__, __rmul__ = _operators("mul")
    __truediv__, __rtruediv__ = _operators("div")
    __lt__, __gt__ = _operators("lt")
    __le__, __ge__ = _operators("le")

    def __neg__(self) -> Value:
        return apply("neg", self)

    def __pos__(self) -> Value:
        return self

    def __abs__(self) -> Value:
        return apply("abs", self)

    def __pow__(self, exponent: float) -> Value:
        if not (isinstance(exponent, numbers.Real) and abs(exponent) <= 64 and exponent % 0.5 == 0):
            raise DefinitionError(_BAD_EXPONENT)
        if exponent < 0:
            return 1 / self**-exponent
        if exponent == 0:
            return as_number(1)
        if exponent == 0.5:
            return apply("sqrt", self)
        if exponent == 1:
            return as_number(self)
        if exponent % 2 == 0:
            root = self ** (exponent / 2)
            return root * root
        if exponent % 1 == 0:
            return self * self ** (exponent - 1)
        # The root's slope is infinite at zero, and the power's is not, so zero is kept away from the root.
        is_zero = self == 0
        base = Value("where", (is_zero, as_number(1), as_number(self)))
        return Value("where", (is_zero, as_number(0), base ** (exponent - 0.5) * base**0.5))

    def __rpow__(self, base: float) -> NoReturn:
        raise DefinitionError(_BAD_EXPONENT)

    def __eq__(self, other: Term) -> Value:  # type: ignore[override]
        return apply("eq", self, other)

    def __ne__(self, other: Term) -> Value:  # type: ignore[override]
        return ~(self == other)

    def __and__(self, other: Value) -> Value:
        return Value("and", (as_condition(self), as_condition(other)))

    def __or__(self, other: Value) -> Value:
        return Value("or", (as_condition(self), as_condition(other)))

    def __invert__(self) -> Value:
        return Value("not", (as_condition(self),))

    def __bool__(self) -> NoReturn:
        raise DefinitionError(
            "Python's if, while, and, or, min and max can't decide on a tensor's value; "
            "use foretune.math.where(condition, a, b), & and |, minimum and maximum"
        )

    def __float__(self) -> NoReturn:
        raise DefinitionError("a tensor's value is no Python number; use the functions in foretune.math")

    # With this, numpy's functions refuse a value, and its scalars leave arithmetic to the methods above.
    __array_ufunc__ = None

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise DefinitionError("numpy's functions can't be traced; use the functions in foretune.math")

    @classmethod
    def __torch_function__(cls, function: Any, *args: Any, **kwargs: Any) -> NoReturn:
        raise DefinitionError(f"torch's {function.__name__} can't be traced; use the functions in foretune.math")


def as_number(term: Term) -> Value:
    """`term` as a numeric value. A condition counts as 1 or 0, as a boolean tensor does."""
    if isinstance(term, Value):
        return Value("where", (term, as_number(1), as_number(0))) if term.kind in CONDITIONS else term
    if isinstance(term, numbers.Real):
        return Value("constant", number=float(term))
    raise DefinitionError(f"expected a number or a value computed from the arguments, not {type(term).__name__}")


def is_constant(value: Value, number: float) -> bool:
    return value.kind == "constant" and value.number == number


def as_condition(term: Value) -> Value:
    """`term`, which must be the result of a comparison."""
    if not isinstance(term, Value) or term.kind not in CONDITIONS:
        raise DefinitionError("expected a comparison of the arguments, such as x > 0")
    return term


def apply(kind: str, *terms: Term, number: float = 0.0) -> Value:
    """The primitive `kind` of numeric operands."""
    return Value(kind, tuple(map(as_number, terms)), number)


def at_least(x: Term, bound: Term, tie: float = 1.0) -> Value:
    """`bound if x < bound else x`: one instruction on a CPU, and a NaN in `x` passes through.

    `tie` is the slope in `x` where the two are equal. Torch's ops disagree on it, so each op says.
    """
    return apply("at_least", x, bound, number=tie)


def at_most(x: Term, bound: Term, tie: float = 1.0) -> Value:
    """`bound if x > bound else x`. See `at_least`."""
    return apply("at_most", x, bound, number=tie)


def normal_cdf(x: Term) -> Value:
    """The standard normal distribution function, good to an absolute error and not a relative one."""
    return apply("normal_cdf", x)
