"""An op's expression as the source of a Triton function, in terms of what a GPU has instructions for.

A GPU's `exp2` and reciprocal are good to two units in the last place, but take subnormal numbers for zero.
Where an op's `Accuracy` doesn't allow that, it gets the further instructions that keep the whole range right.
"""

import functools
import math
from collections.abc import Callable

import torch

from foretune.kernels.backends import approximations, float32
from foretune.kernels.backends.approximations import Precision
from foretune.kernels.backends.gpu.variant import jit_function
from foretune.kernels.expression import Program, Step, Value
from foretune.kernels.expression.bounds import bounds
from foretune.kernels.expression.functions import where
from foretune.kernels.expression.value import apply, at_least, at_most
from foretune.kernels.ops.expression_op import Accuracy, ExpressionOp

_LN2 = math.log(2)
_LN2_HIGH = float32.rounded(_LN2)

# Below what magnitude `exp(x) - 1` cancels too much, and how many terms of the series suffice up to there.
_EXPM1_SERIES = {Precision.FULL: (1.0, 11), Precision.FAST: (0.5, 7), Precision.COARSE: (0.125, 4)}

Rules = dict[str, Callable[..., Value]]

_PRIMITIVES = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "reciprocal": "libdevice.fast_dividef(1.0, {0})",
    "rounded_div": "tl.div_rn({0}, {1})",
    "fma": "tl.fma({0}, {1}, {2})",
    # Triton 3.6 negates by subtracting from zero, which loses the sign of a zero.
    "neg": "{0} * -1.0",
    "shift": "{0}",
    "abs": "tl.abs({0})",
    # Comparisons, so that NaN passes through; a plain max instruction would drop it.
    "at_least": "tl.where({0} < {1}, {1}, {0})",
    "at_most": "tl.where({0} > {1}, {1}, {0})",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "eq": "{0} == {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "not": "{0} == 0",
    "where": "tl.where({0}, {1}, {2})",
    "exp2": "tl.exp2({0})",
    # These two may take a subnormal operand for zero.
    "normal_log": "tl.log({0})",
    "normal_sqrt": "tl.sqrt_rn({0})",
}


@functools.lru_cache(maxsize=1024)
def expression_source(op: ExpressionOp, dtype: torch.dtype) -> str:
    """`expression(x0, ..., s0, ...)`, which takes float32 and returns each result in float32."""
    program = decompose(op, dtype, op.program)
    arguments = {"tensor": "x", "scalar": "s"}
    steps = list(enumerate(program.steps))
    names = [f"{arguments[s.kind]}{int(s.number)}" if s.kind in arguments else f"v{i}" for i, s in steps]
    lines = [f"v{i} = {step_source(s, [names[arg] for arg in s.args])}" for i, s in steps if s.kind not in arguments]
    parameters = [f"x{i}" for i in range(program.tensors)] + [f"s{i}" for i in range(program.scalars)]
    return jit_function("expression", parameters, [*lines, f"return {', '.join(names[i] for i in program.results)}"])


def step_source(step: Step, operands: list[str]) -> str:
    """A constant or a primitive, given the names of its operands."""
    return _constant(step.number) if step.kind == "constant" else _PRIMITIVES[step.kind].format(*operands)


def _constant(number: float) -> str:
    # Typed, since Triton takes a bare literal outside float32's normal range for a float64.
    single, bits = float32.rounded(number), float32.bits(number)
    if float32.SMALLEST_NORMAL <= abs(single) < math.inf or bits == 0:
        return f"tl.full((), {single!r}, tl.float32)"
    return f"tl.full((), {bits:#x}, tl.uint32).to(tl.float32, bitcast=True)"


def decompose(op: ExpressionOp, dtype: torch.dtype, program: Program) -> Program:
    """A program of the op's, in steps that each have a Triton form."""
    precision = approximations.precision_of(op, dtype)
    quick = op.accuracy is Accuracy.OF_RESULT or (op.accuracy is Accuracy.OF_FLOAT32 and dtype != torch.float32)
    exact: Rules = {} if quick else {"div": functools.partial(apply, "rounded_div")}
    composite: Rules = {
        "erf": lambda x: approximations.erf(x, precision),
        "tanh": lambda x: approximations.tanh(x, precision),
        "normal_cdf": lambda x: approximations.normal_cdf(x, precision),
        "expm1": lambda x: _expm1(x, precision),
        "log1p": lambda x: _log1p(x, precision),
        "sigmoid": (lambda x: 1 / (apply("exp2", x * (-1 / _LN2)) + 1)) if quick else _sigmoid,
    }
    basic: Rules = {
        "exp": (lambda x: apply("exp2", x * (1 / _LN2))) if quick else _exp,
        "log": _log,
        "sqrt": _sqrt,
        # For a divisor between 2^-126 and 2^126 in magnitude. Outside that, it counts as zero or infinity.
        "div": lambda a, b: a * apply("reciprocal", b),
    }
    return program.rewrite(exact | composite).rewrite(basic)


def _exp(x: Value) -> Value:
    # Beyond these the result is 0 or infinity already, and an infinite x would make the residue NaN.
    low, high = bounds(x)
    x = at_least(x, -110) if low < -110 else x
    x = at_most(x, 90) if high > 90 else x
    power = x * (1 / _LN2)
    # Rounding `power` lost up to 7 bits of the result. They are in `residue`, whose exponential is 1 + residue.
    residue = apply("fma", power, _LN2_HIGH - _LN2, apply("fma", power, -_LN2_HIGH, x))
    subnormal = power < -126
    result = apply("exp2", where(subnormal, power + 64, power)) * (residue + 1)
    return where(subnormal, result * 2.0**-64, result)


def _sigmoid(x: Value) -> Value:
    small = apply("exp", -abs(x))
    return where(x < 0, small, 1) / (small + 1)


def _expm1(x: Value, precision: Precision) -> Value:
    reach, terms = _EXPM1_SERIES[precision]
    series = approximations.polynomial(x, [1 / math.factorial(n + 1) for n in range(terms)])
    return where(abs(x) < reach, x * series, apply("exp", x) - 1)


def _log1p(x: Value, precision: Precision) -> Value:
    low, high = bounds(x)
    if low >= 0 and high <= 1:
        return approximations.log1p_unit(x, precision)
    rounded = x + 1
    logarithm = apply("normal_log", rounded)
    # What rounding took from the sum, times the slope of the logarithm. It only matters near zero.
    corrected = apply("fma", x - (rounded - 1), 1 / rounded, logarithm)
    return where((rounded > 0) & (rounded < 2.0**24), corrected, logarithm)


def _log(x: Value) -> Value:
    subnormal = x < float32.SMALLEST_NORMAL
    return apply("normal_log", where(subnormal, x * 2.0**32, x)) - where(subnormal, 32 * _LN2, 0)


def _sqrt(x: Value) -> Value:
    subnormal = x < float32.SMALLEST_NORMAL
    return apply("normal_sqrt", where(subnormal, x * 2.0**32, x)) * where(subnormal, 2.0**-16, 1)
