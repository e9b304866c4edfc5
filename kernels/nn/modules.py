"""Torch's modules with our kernels. Saved models name this file, so it can't be moved.

Each line has torch's class, our `forward`, and the functions that torch's `forward` calls.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from foretune.kernels.dispatch import functional as ours
from foretune.kernels.dispatch.takeover import below_autograd, is_for_training
from foretune.kernels.nn.standing_in import SUBCLASSES, stand_in


def _linear(m: Any, input: Tensor) -> Any:
    weight, bias = m.weight, m.bias
    if is_for_training(input, weight, bias):
        return below_autograd(F.linear, input, weight, bias)
    return ours.linear(input, weight, bias)


def _hardtanh(m: Any, input: Tensor) -> Any:
    return ours.hardtanh(input, m.min_val, m.max_val, m.inplace)


def _leaky_relu(m: Any, input: Tensor) -> Any:
    return ours.leaky_relu(input, m.negative_slope, m.inplace)


def _layer_norm(m: Any, input: Tensor) -> Any:
    return ours.layer_norm(input, m.normalized_shape, m.weight, m.bias, m.eps)


def _rms_norm(m: Any, x: Tensor) -> Any:
    return ours.rms_norm(x, m.normalized_shape, m.weight, m.eps)


def _cross_entropy(m: Any, input: Tensor, target: Tensor) -> Any:
    return ours.cross_entropy(input, target, m.weight, None, m.ignore_index, None, m.reduction, m.label_smoothing)


def _has_dim(m: Any) -> bool:
    """Without one, torch chooses a dim and warns the caller."""
    return m.dim is not None


def _by_way_of_torch(name: str) -> list[tuple[Any, str]]:
    """For a function of `F` that calls torch's of that name, or its form that works in place."""
    return [(F, name), *[(torch, each) for each in (name, f"{name}_") if hasattr(torch, each)]]


CrossEntropyLoss = stand_in(nn.CrossEntropyLoss, _cross_entropy, (F, "cross_entropy"))
ELU = stand_in(nn.ELU, lambda m, input: ours.elu(input, m.alpha, m.inplace), (F, "elu"))
GELU = stand_in(nn.GELU, lambda m, input: ours.gelu(input, m.approximate), (F, "gelu"))
Hardsigmoid = stand_in(nn.Hardsigmoid, lambda m, input: ours.hardsigmoid(input, m.inplace), (F, "hardsigmoid"))
Hardswish = stand_in(nn.Hardswish, lambda m, input: ours.hardswish(input, m.inplace), (F, "hardswish"))
Hardtanh = stand_in(nn.Hardtanh, _hardtanh, (F, "hardtanh"))
LayerNorm = stand_in(nn.LayerNorm, _layer_norm, *_by_way_of_torch("layer_norm"))
LeakyReLU = stand_in(nn.LeakyReLU, _leaky_relu, (F, "leaky_relu"))
Linear = stand_in(nn.Linear, _linear, (F, "linear"))
LogSoftmax = stand_in(
    nn.LogSoftmax, lambda m, input: ours.log_softmax(input, m.dim), (F, "log_softmax"), holds=_has_dim
)
Mish = stand_in(nn.Mish, lambda m, input: ours.mish(input, m.inplace), (F, "mish"))
RMSNorm = stand_in(nn.RMSNorm, _rms_norm, *_by_way_of_torch("rms_norm"))
ReLU = stand_in(nn.ReLU, lambda m, input: ours.relu(input, m.inplace), *_by_way_of_torch("relu"))
ReLU6 = stand_in(nn.ReLU6, _hardtanh, (F, "hardtanh"))
SELU = stand_in(nn.SELU, lambda m, input: ours.selu(input, m.inplace), *_by_way_of_torch("selu"))
SiLU = stand_in(nn.SiLU, lambda m, input: ours.silu(input, m.inplace), (F, "silu"))
Sigmoid = stand_in(nn.Sigmoid, lambda m, input: ours.sigmoid(input), (torch, "sigmoid"))
Softmax = stand_in(nn.Softmax, lambda m, input: ours.softmax(input, m.dim), (F, "softmax"), holds=_has_dim)
Softplus = stand_in(nn.Softplus, lambda m, input: ours.softplus(input, m.beta, m.threshold), (F, "softplus"))
Tanh = stand_in(nn.Tanh, lambda m, input: ours.tanh(input), (torch, "tanh"))

CLASSES = {kind.__name__: kind for kind in SUBCLASSES.values() if kind.__module__ == __name__}
