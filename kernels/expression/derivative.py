"""Derivatives of expressions, as expressions.

Slopes are carried forward from the argument. So a `where` chooses between finished slopes, and whatever the side
not taken holds does no harm. In the chain rule, zero times infinity is zero: a factor has reached zero because
its function has levelled off, and the infinity is an overflow or an infinite argument.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from foretune.kernels.expression import functions as fn
from foretune.kernels.expression import rows
from foretune.kernels.expression.program import Program, Step, trace
from foretune.kernels.expression.rows import varying_steps
from foretune.kernels.expression.value import CONDITIONS, REDUCTIONS, Term, Value, as_number, is_constant

_ZERO, _ONE = as_number(0), as_number(1)
# Unlike a slope that is written as zero, this one lets a NaN in the incoming gradient through.
_COMPUTED_ZERO = abs(_ZERO)
# How far back a value is examined. Giving up early costs a few instructions, never the result.
_DEPTH = 6


class _Dual(NamedTuple):
    value: Value
    slope: Value


def gradient(program: Program, position: int, grads: Sequence[Value], arguments: Sequence[Term]) -> Value:
    """The gradient of an elementwise program's tensor number `position` at `arguments`, given those of its results."""

    def differentiate(step: Step, operands: list[_Dual]) -> _Dual:
        if step.kind == "tensor":
            return _Dual(as_number(arguments[int(step.number)]), _ONE if step.number == position else _ZERO)
        if step.kind == "scalar":
            return _Dual(as_number(arguments[program.tensors + int(step.number)]), _ZERO)
        value = Value(step.kind, tuple(operand.value for operand in operands), step.number)
        if step.kind in CONDITIONS or all(is_constant(operand.slope, 0) for operand in operands):
            return _Dual(value, _ZERO)
        if step.kind == "sigmoid":
            return _sigmoid(*operands)
        return _Dual(value, _slope(value, *operands))

    results = zip(program.evaluate(differentiate), grads, strict=True)
    return functools.reduce(_plus, (_product(result.slope, grad, _multiply) for result, grad in results))


def row_gradients(program: Program, grads: Sequence[Value], arguments: Sequence[Term]) -> list[Value]:
    """The gradient of each tensor of a program with reductions, at `arguments`, given those of its results.

    These are carried backward from the results, as torch's are, so that each reduction costs one more.
    """
    values, varies = program.values(*arguments), varying_steps(program)
    # By step: what each element of a row passes back to it, and what the row passes back as a whole.
    by_element, by_row = [_ZERO] * len(values), [_ZERO] * len(values)
    for position, grad in zip(program.results, grads, strict=True):
        given = by_element if varies[position] else by_row
        given[position] = _plus(given[position], grad)
    found = [_ZERO] * program.tensors
    for position, step in reversed(list(enumerate(program.steps))):
        y = values[position]
        grad = by_element[position] if varies[position] else _plus(by_row[position], _total(by_element[position]))
        if step.kind == "tensor":
            found[int(step.number)] = grad
        elif not (is_constant(grad, 0) or step.kind == "shift" or step.kind in CONDITIONS):
            passed = by_element if varies[position] or step.kind in REDUCTIONS else by_row
            for place, operand in enumerate(step.args):
                passed[operand] = _plus(passed[operand], _passed_back(y, place, grad))
    return found


def _passed_back(y: Value, place: int, grad: Value) -> Value:
    """What `grad`, the gradient of `y`, adds to that of its operand number `place`."""
    x = y.args[place]
    if y.kind == "sum":
        return grad
    if y.kind == "amax":  # Equal maxima share it evenly.
        return (x == y) * (grad / rows.sum(x == y))
    if x.kind in CONDITIONS:
        return _ZERO
    if y.kind == "div":
        return grad / y.args[1] if place == 0 else -(grad * y) * (1 / x)
    duals = [_Dual(arg, _ONE if index == place else _ZERO) for index, arg in enumerate(y.args)]
    slope = _sigmoid(*duals).slope if y.kind == "sigmoid" else _slope(y, *duals)
    return _minus(grad) if is_constant(slope, -1) else _product(slope, grad, _multiply)


def _total(x: Value, depth: int = _DEPTH) -> Value:
    """The sum of `x` along the row. Factors that are the same for the whole row stay outside, which saves passes."""
    if is_constant(x, 0):
        return x
    if not _varies(x):
        return x * Value("columns")
    if depth and x.kind == "neg":
        return -_total(x.args[0], depth - 1)
    if depth and x.kind in ("mul", "div") and not _varies(x.args[1]):
        return Value(x.kind, (_total(x.args[0], depth - 1), x.args[1]))
    if depth and x.kind == "mul" and not _varies(x.args[0]):
        return x.args[0] * _total(x.args[1], depth - 1)
    if depth and x.kind == "add":
        return _total(x.args[0], depth - 1) + _total(x.args[1], depth - 1)
    return rows.sum(x)


def _varies(x: Value) -> bool:
    seen, pending = set(), [x]
    while pending:
        value = pending.pop()
        if value.kind in ("tensor", "column"):
            return True
        if value.kind not in REDUCTIONS and id(value) not in seen:
            seen.add(id(value))
            pending += value.args
    return False


def gradient_from_result(program: Program) -> Program | None:
    """The gradient as a program of `grad` and the result, if `program` is one step whose result tells its slope."""
    *leaves, last = program.steps
    if len(program.results) > 1 or program.tensors != 1 or program.scalars or any(step.args for step in leaves):
        return None
    if last.kind == "sigmoid":
        return trace(lambda grad, y: grad * (y * (1 - y)), 2)
    if last.kind == "tanh":
        return trace(lambda grad, y: grad * ((1 - y) * (1 + y)), 2)
    if last.kind in ("at_least", "at_most") and last.number == 0:
        # The result is at the bound just where the argument is at or beyond it.
        return trace(lambda grad, y: gradient(program, 0, [grad], [y]), 2)
    return None


def _slope(y: Value, *operands: _Dual) -> Value:
    """The slope of `y`, given its operands with theirs."""
    if y.kind == "where":
        return _choose(operands[0].value, operands[1].slope, operands[2].slope)
    if len(operands) == 1:
        return _UNARY[y.kind](*operands[0], y)
    (a, da), (b, db) = operands
    if y.kind == "add":
        return _plus(da, db)
    if y.kind == "sub":
        return _plus(da, _minus(db))
    if y.kind == "mul":
        return _plus(_times(da, b), _times(db, a))
    if y.kind == "div":
        if b.kind == "add" and any(term is a for term in b.args) and da is db:
            # a / (a + c) levels off at 1, where the quotient rule would cancel.
            return _times(_over(da, b), b.args[1 if b.args[0] is a else 0] / b)
        return _over(_plus(da, _minus(_times(db, y))), b)
    low, high = (a, b) if y.kind == "at_least" else (b, a)
    if y.number == 0:
        return _choose(low <= high, db, da)
    if y.number != 1:
        shared = _plus(_times(da, as_number(y.number)), _times(db, as_number(1 - y.number)))
        da = _choose(a == b, shared, da)
    return _choose(low < high, db, da)


def _sigmoid(x: _Dual) -> _Dual:
    # One exponential gives both, and the slope doesn't cancel as s * (1 - s) does.
    small = fn.exp(-abs(x.value))
    above = 1 / (1 + small)
    below = small * above
    return _Dual(fn.where(x.value < 0, below, above), _times(x.slope, below * above))


def _bell(x: Value, width: float, height: float) -> Value:
    return fn.exp(-abs(x * x * width)) * height


_UNARY: dict[str, Callable[[Value, Value, Value], Value]] = {
    "neg": lambda x, dx, y: _minus(dx),
    "abs": lambda x, dx, y: _choose(x == 0, _ZERO, _choose(x < 0, _minus(dx), dx)),
    "sqrt": lambda x, dx, y: _over(dx, y + y),
    "exp": lambda x, dx, y: _times(dx, y),
    "expm1": lambda x, dx, y: _times(dx, fn.exp(x)),
    "log": lambda x, dx, y: _over(dx, x),
    "log1p": lambda x, dx, y: _over(dx, 1 + x),
    "erf": lambda x, dx, y: _times(dx, _bell(x, 1, 2 / math.sqrt(math.pi))),
    "tanh": lambda x, dx, y: _times(dx, (1 - y) * (1 + y)),
    "normal_cdf": lambda x, dx, y: _times(dx, _bell(x, 0.5, 1 / math.sqrt(2 * math.pi))),
}


def _choose(condition: Value, a: Value, b: Value) -> Value:
    return a if a is b or (b.kind == "constant" and is_constant(a, b.number)) else fn.where(condition, a, b)


def _plus(a: Value, b: Value) -> Value:
    return b if is_constant(a, 0) else a if is_constant(b, 0) else a + b


def _minus(a: Value) -> Value:
    return a if is_constant(a, 0) else as_number(-a.number) if a.kind == "constant" else -a


def _times(slope: Value, factor: Value) -> Value:
    return _product(slope, factor, _multiply_keeping_zeros)


def _over(slope: Value, divisor: Value) -> Value:
    def divide(a: Value, b: Value) -> Value:
        return fn.where((a == 0) & (b == 0), _COMPUTED_ZERO, a / b) if _may_vanish(a) and _may_vanish(b) else a / b

    return _product(slope, divisor, divide)


def _product(slope: Value, other: Value, combine: Callable[[Value, Value], Value], depth: int = _DEPTH) -> Value:
    """`combine(slope, other)`, but zero wherever the slope is written as zero."""
    if is_constant(slope, 0):
        return _ZERO
    if depth and slope.kind == "where" and any(side.kind == "constant" for side in slope.args[1:]):
        condition, *sides = slope.args
        return _choose(condition, *(_product(side, other, combine, depth - 1) for side in sides))
    return combine(slope, other)


def _multiply(a: Value, b: Value) -> Value:
    return b if is_constant(a, 1) else a if is_constant(b, 1) else _ZERO if is_constant(b, 0) else a * b


def _multiply_keeping_zeros(a: Value, b: Value) -> Value:
    product = _multiply(a, b)
    if product.kind != "mul" or not any(_may_vanish(x) and _may_overflow(y) for x, y in ((a, b), (b, a))):
        return product
    # Of the factors whose product is NaN, only zero and infinity have a sum that isn't.
    total = a + b
    return fn.where((total == total) & (product != product), _COMPUTED_ZERO, product)


def _may_vanish(value: Value) -> bool:
    return value.kind != "constant" or value.number == 0


def _may_overflow(value: Value, depth: int = _DEPTH) -> bool:
    if value.kind == "constant":
        return math.isinf(value.number)
    if value.kind in ("sigmoid", "tanh", "erf", "normal_cdf") or value.kind in CONDITIONS:
        return False
    if value.kind == "exp":
        return not (value.args[0].kind == "neg" and value.args[0].args[0].kind == "abs")
    if depth and value.kind in ("neg", "abs", "where"):
        return any(_may_overflow(arg, depth - 1) for arg in value.args)
    return True
