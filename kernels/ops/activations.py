"""The activations. Parameters have torch's names and defaults, and kinks have torch's slopes."""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from foretune.kernels.expression import Term, Value
from foretune.kernels.expression import functions as fn
from foretune.kernels.expression.value import at_least, at_most, normal_cdf
from foretune.kernels.ops.activation import activation, aten
from foretune.kernels.ops.elementwise import Elementwise
from foretune.kernels.ops.references import torchs
from foretune.kernels.ops.registry import all_ops

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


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


@activation(torchs(F, "gelu"), aten("gelu_backward"))
def gelu(input: Value) -> Value:
    """`x * P(X <= x)` for a standard normal X."""
    return input * normal_cdf(input)


@activation(
    functools.partial(torchs(F, "gelu"), approximate="tanh"),
    aten("gelu_backward", approximate="tanh"),
    torch_overflows=True,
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


ACTIVATIONS = {op.name: op for op in all_ops() if isinstance(op, Elementwise) and op.rule}
"""The ops above, which are the first to be registered."""
