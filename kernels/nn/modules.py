"""Torch's modules with our kernels. Each adds no state, so a module can change between the two classes.

Each names the functions that torch's `forward` calls, and gives way if one of them is replaced. Saved models name
this file, so it can't be moved.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from foretune.kernels.dispatch import functional
from foretune.kernels.nn.standing_in import stands_in


@stands_in((F, "elu"))
class ELU(nn.ELU):
    """`torch.nn.ELU`, on `foretune.elu`."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.elu(input, self.alpha, self.inplace)


@stands_in((F, "gelu"))
class GELU(nn.GELU):
    """`torch.nn.GELU`, on `foretune.gelu`."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.gelu(input, approximate=self.approximate)


@stands_in((F, "hardsigmoid"))
class Hardsigmoid(nn.Hardsigmoid):
    """`torch.nn.Hardsigmoid`, on `foretune.hardsigmoid`."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.hardsigmoid(input, self.inplace)


@stands_in((F, "hardswish"))
class Hardswish(nn.Hardswish):
    """`torch.nn.Hardswish`, on `foretune.hardswish`."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.hardswish(input, self.inplace)


@stands_in((F, "hardtanh"))
class Hardtanh(nn.Hardtanh):
    """`torch.nn.Hardtanh`, on `foretune.hardtanh`."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.hardtanh(input, self.min_val, self.max_val, self.inplace)


@stands_in((F, "leaky_relu"))
class LeakyReLU(nn.LeakyReLU):
    """`torch.nn.LeakyReLU`, on `foretune.leaky_relu`."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.leaky_relu(input, self.negative_slope, self.inplace)


@stands_in((F, "linear"))
class Linear(nn.Linear):
    """`torch.nn.Linear`, on `foretune.linear`."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.linear(input, self.weight, self.bias)


@stands_in((F, "mish"))
class Mish(nn.Mish):
    """`torch.nn.Mish`, on `foretune.mish`."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.mish(input, self.inplace)


@stands_in((F, "relu"), (torch, "relu"), (torch, "relu_"))
class ReLU(nn.ReLU):
    """`torch.nn.ReLU`, on `foretune.relu`."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.relu(input, self.inplace)


@stands_in((F, "hardtanh"))
class ReLU6(nn.ReLU6):
    """`torch.nn.ReLU6`, on `foretune.hardtanh`."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.hardtanh(input, self.min_val, self.max_val, self.inplace)


@stands_in((F, "selu"), (torch, "selu"), (torch, "selu_"))
class SELU(nn.SELU):
    """`torch.nn.SELU`, on `foretune.selu`."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.selu(input, self.inplace)


@stands_in((F, "silu"))
class SiLU(nn.SiLU):
    """`torch.nn.SiLU`, on `foretune.silu`."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.silu(input, self.inplace)


@stands_in((torch, "sigmoid"))
class Sigmoid(nn.Sigmoid):
    """`torch.nn.Sigmoid`, on `foretune.sigmoid`."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.sigmoid(input)


@stands_in((F, "softplus"))
class Softplus(nn.Softplus):
    """`torch.nn.Softplus`, on `foretune.softplus`."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.softplus(input, self.beta, self.threshold)


@stands_in((torch, "tanh"))
class Tanh(nn.Tanh):
    """`torch.nn.Tanh`, on `foretune.tanh`."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.tanh(input)


def _has_dim(module: Any) -> bool:
    """Without one, torch chooses a dim and warns the caller."""
    return module.dim is not None


@stands_in((F, "softmax"), holds=_has_dim)
class Softmax(nn.Softmax):
    """`torch.nn.Softmax`, on `foretune.softmax`."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.softmax(input, self.dim)


@stands_in((F, "log_softmax"), holds=_has_dim)
class LogSoftmax(nn.LogSoftmax):
    """`torch.nn.LogSoftmax`, on `foretune.log_softmax`."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.log_softmax(input, self.dim)


@stands_in((F, "layer_norm"), (torch, "layer_norm"))
class LayerNorm(nn.LayerNorm):
    """`torch.nn.LayerNorm`, on `foretune.layer_norm`."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


@stands_in((F, "rms_norm"), (torch, "rms_norm"))
class RMSNorm(nn.RMSNorm):
    """`torch.nn.RMSNorm`, on `foretune.rms_norm`."""

    def forward(self, x: Tensor) -> Tensor:
        return functional.rms_norm(x, self.normalized_shape, self.weight, self.eps)


@stands_in((F, "cross_entropy"))
class CrossEntropyLoss(nn.CrossEntropyLoss):
    """`torch.nn.CrossEntropyLoss`, on `foretune.cross_entropy`."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        rest = self.weight, None, self.ignore_index, None, self.reduction, self.label_smoothing
        return functional.cross_entropy(input, target, *rest)


_ROWWISE = (CrossEntropyLoss, LayerNorm, LogSoftmax, RMSNorm, Softmax)
_ACTIVATIONS = (
    ELU,
    GELU,
    Hardsigmoid,
    Hardswish,
    Hardtanh,
    LeakyReLU,
    Mish,
    ReLU,
    ReLU6,
    SELU,
    SiLU,
    Sigmoid,
    Softplus,
    Tanh,
)

REPLACEMENTS: dict[type, type[nn.Module]] = {ours.__bases__[0]: ours for ours in (*_ACTIVATIONS, *_ROWWISE, Linear)}
"""Each class above, by torch's."""
