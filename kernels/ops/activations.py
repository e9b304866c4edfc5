"""The activations. Parameters have torch's names and defaults, and kinks have torch's slopes."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from foretune.kernels.expression import Term, Value
from foretune.kernels.expression import functions as fn
from foretune.kernels.expression.derivative import gradient_from_result
from foretune.kernels.expression.value import at_least, at_most, normal_cdf
from foretune.kernels.ops.base import Forward, LeastSizes
from foretune.kernels.ops.elementwise import Elementwise
from foretune.kernels.ops.elementwise_gradients import as_torchs_gradient, derive
from foretune.kernels.ops.expression_op import Accuracy, Expression, backward_parameters, read_definition
from foretune.kernels.ops.geometry import Tensors
from foretune.kernels.ops.gradients import ByOneKernel
from foretune.kernels.ops.parameters import Parameters, Reference
from foretune.kernels.ops.references import torchs
from foretune.kernels.ops.registry import register
from foretune.kernels.torch_internals import PLAIN_TYPES, is_intercepted, is_plain

ACTIVATIONS: dict[str, Elementwise] = {}

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805
_INPLACE = inspect.Parameter("inplace", inspect.Parameter.POSITIONAL_OR_KEYWORD, default=False)
# The sizes from which a CPU kernel repays a node. They differ because torch's kernels for these functions differ in
# speed. An op that only moves float32 memory gains too little at any size.
_LEAST_SIZES = {
    **dict.fromkeys(("exp", "expm1", "log", "log1p", "tanh"), 2**15),
    **dict.fromkeys(("erf", "sigmoid", "normal_cdf"), 2**17),
}
_LEAST_SIZE_IN_HALF_TYPES = 2**20


def activation(
    reference: Reference, torchs_gradient: Reference, inplace: bool = False, overflows: bool = False, **fields: Any
) -> Callable[[Expression], Elementwise]:
    """Define and register an op of one tensor that is one node in torch too, with its backward op.

    `inplace` says that `reference` takes that argument, and so should the op. `overflows` says that torch's gradient
    is NaN at large inputs, where ours isn't.
    """

    def define(function: Expression) -> Elementwise:
        name, parameters, program, doc = read_definition(function)
        signature = inspect.Signature([*parameters.signature.parameters.values(), *[_INPLACE] * inplace])
        parameters = Parameters(signature, parameters.scalars, parameters.tensors)
        op = ACTIVATIONS[name] = Elementwise(name, reference, parameters, program, Accuracy.OF_RESULT, **fields)
        op.doc, op.autocasts, op.graph_name = doc, fields.get("autocasts", False), None if op.scalars else name
        from_result = gradient_from_result(program)
        slope = from_result or derive(program, [0]).program
        gradient = Elementwise(
            f"{name}_backward",
            as_torchs_gradient(torchs_gradient, slope),
            backward_parameters(op, ["grad", "output" if from_result else "input"]),
            slope,
            Accuracy.OF_FLOAT32,  # A slope cancels near its zeros, and a large gradient magnifies what error is left.
            autocasts=False,
        )
        least = min(_LEAST_SIZES.get(step.kind, math.inf) for step in program.steps)
        # Size mustn't decide whether a gradient is NaN.
        sizes = LeastSizes(0, 0, 0) if overflows else LeastSizes(least, min(least, _LEAST_SIZE_IN_HALF_TYPES))
        op.backward = _ActivationBackward(gradient, sizes, saves_result=from_result is not None)
        return register(op)

    return define


class _ActivationBackward(ByOneKernel):
    def run_gradient(self, forward: Forward, grad: Tensor, saved: Tensors) -> Tensors:
        """With torch's strides, which hooks see and later `view`s depend on. Our kernels follow those of `grad`."""
        (result,), (operand,) = super().run_gradient(forward, grad, saved), saved
        if is_dynamo_compiling() or result.stride() == operand.stride():
            return (result,)
        if type(result) not in PLAIN_TYPES or not is_plain(result) or is_intercepted() or not self._follows_operand:
            return (result,)
        arrangement = self.gradient.arrange((operand, grad), ())
        if arrangement is None or (strides := arrangement.outputs[0].strides) == result.stride():
            return (result,)
        return (result.new_empty_strided(result.shape, strides).copy_(result),)

    @functools.cached_property
    def _follows_operand(self) -> bool:
        """Torch's backward kernels differ in this, so it is asked."""
        rows = torch.ones(2, 2, dtype=torch.float32, device="cpu")
        return bool(self.gradient.reference(rows.t(), rows, *self.gradient.scalars).is_contiguous())


def aten(name: str, *last: Any, **keywords: Any) -> Reference:
    """An ATen op, with its last arguments given."""
    return lambda *arguments: getattr(torch.ops.aten, name).default(*arguments, *last, **keywords)


def _clip(x: Value, low: Term, high: Term) -> Value:
    """A clamp that is flat at both kinks."""
    return at_most(at_least(x, low, tie=0), high, tie=0)


def _elu(x: Value, alpha: Term, scale: float | None = None) -> Value:
    # Saying that the argument isn't positive spares expm1 its overflow cases.
    return fn.where(x > 0, x if scale is None else x * scale, alpha * fn.expm1(at_most(x, 0)))


def _elu_backward(grad: Tensor, x: Tensor, alpha: float, scale: float = 1.0) -> object:
    return aten("elu_backward")(grad, alpha, scale, 1, False, x)


@activation(torchs(F, "relu"), aten("threshold_backward", 0), inplace=True)
def relu(input: Value) -> Value:
    """`max(x, 0)`."""
    return at_least(input, 0, tie=0)


@activation(torchs(F, "gelu"), aten("gelu_backward"), has_function=False)
def gelu(input: Value) -> Value:
    """`x * P(X <= x)` for a standard normal X."""
    return input * normal_cdf(input)


@activation(
    functools.partial(torchs(F, "gelu"), approximate="tanh"),
    aten("gelu_backward", approximate="tanh"),
    overflows=True,
    has_function=False,
)
def gelu_tanh(input: Value) -> Value:
    """The approximation of `gelu` by a hyperbolic tangent."""
    # (1 + tanh(u)) / 2 is sigmoid(2u), which doesn't cancel for negative u.
    slope = 2 * math.sqrt(2 / math.pi)
    return input * fn.sigmoid(input * (input * input * (0.044715 * slope) + slope))


@activation(torchs(F, "silu"), aten("silu_backward"), inplace=True)
def silu(input: Value) -> Value:
    """`x * sigmoid(x)`."""
    return input * fn.sigmoid(input)


@activation(torchs(F, "mish"), aten("mish_backward"), inplace=True)
def mish(input: Value) -> Value:
    """`x * tanh(softplus(x))`."""
    # tanh(log(1 + e)) is n / (n + 2), and from x = 10 on that is 1 in float32.
    e = fn.exp(at_most(input, 10))
    n = e * (e + 2)
    return input * (n / (n + 2))


@activation(torchs(F, "selu"), lambda grad, x: _elu_backward(grad, x, _SELU_ALPHA, _SELU_SCALE), inplace=True)
def selu(input: Value) -> Value:
    """The scaled exponential linear unit."""
    return _elu(input, _SELU_ALPHA * _SELU_SCALE, _SELU_SCALE)


@activation(torchs(F, "elu"), _elu_backward, inplace=True)
def elu(input: Value, alpha: float = 1.0) -> Value:
    """`x` if it is positive, else `alpha * (exp(x) - 1)`."""
    return _elu(input, alpha)


@activation(torchs(F, "leaky_relu"), aten("leaky_relu_backward", False), inplace=True)
def leaky_relu(input: Value, negative_slope: float = 0.01) -> Value:
    """`x` if it is positive, else `negative_slope * x`."""
    return fn.where(input > 0, input, input * negative_slope)


@activation(
    torchs(F, "hardtanh"), aten("hardtanh_backward"), inplace=True, accepts=lambda min_val, max_val: min_val <= max_val
)
def hardtanh(input: Value, min_val: float = -1.0, max_val: float = 1.0) -> Value:
    """`x` clamped to the bounds."""
    return _clip(input, min_val, max_val)


@activation(torchs(F, "hardswish"), aten("hardswish_backward"), inplace=True)
def hardswish(input: Value) -> Value:
    """`x * hardsigmoid(x)`."""
    return input * ((_clip(input, -3, 3) + 3) * (1 / 6))


@activation(torchs(F, "hardsigmoid"), aten("hardsigmoid_backward"), inplace=True)
def hardsigmoid(input: Value) -> Value:
    """`clamp(x / 6 + 1 / 2, 0, 1)`."""
    return (_clip(input, -3, 3) + 3) * (1 / 6)


@activation(torchs(F, "softplus"), aten("softplus_backward"), autocasts=True)
def softplus(input: Value, beta: float = 1.0, threshold: float = 20.0) -> Value:
    """`log(1 + exp(beta * x)) / beta`, or `x` where `beta * x > threshold`."""
    z = input * beta
    return fn.where(z > threshold, input, (fn.maximum(z, 0) + fn.log1p(fn.exp(-abs(z)))) * (1 / beta))


@activation(torchs(torch, "erf"), lambda grad, x: 2 / math.pi**0.5 * torch.exp(-(x**2)) * grad)
def erf(input: Value) -> Value:
    """The error function."""
    return fn.erf(input)


@activation(torchs(torch, "sigmoid"), aten("sigmoid_backward"))
def sigmoid(input: Value) -> Value:
    """`1 / (1 + exp(-x))`."""
    return fn.sigmoid(input)


@activation(torchs(torch, "tanh"), aten("tanh_backward"))
def tanh(input: Value) -> Value:
    """The hyperbolic tangent."""
    return fn.tanh(input)
