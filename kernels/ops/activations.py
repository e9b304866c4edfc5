"""The activations. Parameters have torch's names and defaults, and kinks have torch's slopes."""

import functools
import math

import torch
import torch.nn.functional as F

from foretune.kernels.expression import Term, Value
from foretune.kernels.expression import functions as fn
from foretune.kernels.expression.value import at_least, at_most, normal_cdf
from foretune.kernels.ops.define import elementwise
from foretune.kernels.ops.pointwise import Elementwise
from foretune.kernels.ops.references import torchs
from foretune.kernels.ops.registry import all_ops


def _clip(x: Value, low: Term, high: Term) -> Value:
    """A clamp that is flat at both kinks."""
    return at_most(at_least(x, low, tie=0), high, tie=0)


def _elu(x: Value, alpha: Term, scale: float | None = None) -> Value:
    # Saying that the argument isn't positive spares expm1 its overflow cases.
    return fn.where(x > 0, x if scale is None else x * scale, alpha * fn.expm1(at_most(x, 0)))


@elementwise(reference=torchs(F, "relu"), inplace=True)
def relu(input: Value) -> Value:
    return at_least(input, 0, tie=0)


@elementwise(reference=torchs(F, "gelu"))
def gelu(input: Value) -> Value:
    return input * normal_cdf(input)


@elementwise(reference=functools.partial(torchs(F, "gelu"), approximate="tanh"))
def gelu_tanh(input: Value) -> Value:
    # (1 + tanh(u)) / 2 is sigmoid(2u), which doesn't cancel for negative u.
    slope = 2 * math.sqrt(2 / math.pi)
    return input * fn.sigmoid(input * (input * input * (0.044715 * slope) + slope))


@elementwise(reference=torchs(F, "silu"), inplace=True)
def silu(input: Value) -> Value:
    return input * fn.sigmoid(input)


@elementwise(reference=torchs(F, "mish"), inplace=True)
def mish(input: Value) -> Value:
    # tanh(log(1 + e)) is n / (n + 2), and from x = 10 on that is 1 in float32.
    e = fn.exp(at_most(input, 10))
    n = e * (e + 2)
    return input * (n / (n + 2))


@elementwise(reference=torchs(F, "selu"), inplace=True)
def selu(input: Value) -> Value:
    alpha, scale = 1.6732632423543772, 1.0507009873554805
    return _elu(input, alpha * scale, scale)


@elementwise(reference=torchs(F, "elu"), inplace=True)
def elu(input: Value, alpha: float = 1.0) -> Value:
    return _elu(input, alpha)


@elementwise(reference=torchs(F, "leaky_relu"), inplace=True)
def leaky_relu(input: Value, negative_slope: float = 0.01) -> Value:
    return fn.where(input > 0, input, input * negative_slope)


@elementwise(reference=torchs(F, "hardtanh"), inplace=True, accepts=lambda min_val, max_val: min_val <= max_val)
def hardtanh(input: Value, min_val: float = -1.0, max_val: float = 1.0) -> Value:
    return _clip(input, min_val, max_val)


@elementwise(reference=torchs(F, "hardswish"), inplace=True)
def hardswish(input: Value) -> Value:
    return input * ((_clip(input, -3, 3) + 3) * (1 / 6))


@elementwise(reference=torchs(F, "hardsigmoid"), inplace=True)
def hardsigmoid(input: Value) -> Value:
    return (_clip(input, -3, 3) + 3) * (1 / 6)


@elementwise(reference=torchs(F, "softplus"))
def softplus(input: Value, beta: float = 1.0, threshold: float = 20.0) -> Value:
    z = input * beta
    return fn.where(z > threshold, input, (fn.maximum(z, 0) + fn.log1p(fn.exp(-abs(z)))) * (1 / beta))


@elementwise(reference=torchs(torch, "erf"))
def erf(input: Value) -> Value:
    return fn.erf(input)


@elementwise(reference=torchs(torch, "sigmoid"))
def sigmoid(input: Value) -> Value:
    return fn.sigmoid(input)


@elementwise(reference=torchs(torch, "tanh"))
def tanh(input: Value) -> Value:
    return fn.tanh(input)


ACTIVATIONS = {op.name: op for op in all_ops() if isinstance(op, Elementwise)}
"""The ops above, which are the first to be registered."""
