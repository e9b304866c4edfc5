"""Torch's modules with our kernels. Each adds no state, so a module can change between the two classes.

Each names the functions that torch's `forward` calls, and gives way if one of them is replaced. Saved models name
this file, so it can't be moved.
"""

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

REPLACEMENTS: dict[type, type[nn.Module]] = {ours.__bases__[0]: ours for ours in (*_ACTIVATIONS, Linear)}
"""Each class above, by torch's."""
