"""The matmul family: `linear`."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from foretune.kernels.config import Shape
from foretune.kernels.ops.base import Call, Example, Op, Options
from foretune.kernels.ops.geometry import Arrangement, Product, Tensors, dense_strides
from foretune.kernels.ops.references import torchs
from foretune.kernels.ops.registry import register

# A narrower transposed weight fills no vectors as it lies, and is cheap to copy.
_LEAST_COLUMNS_IN_PLACE = 64


@dataclass(frozen=True, eq=False)
class Matmul(Op):
    """`x @ weight.T + bias`. A call has two tensors, or three with a bias."""

    family: ClassVar[str] = "matmul"
    axes: ClassVar[tuple[str, ...]] = ("m", "k", "n")
    default_shapes: ClassVar[tuple[Shape, ...]] = (
        (128, 256, 256),
        (1, 768, 3072),
        (16, 768, 3072),
        (128, 768, 3072),
    )

    def bind(self, input: Tensor, weight: Tensor, bias: Tensor | None = None, *, out: Tensor | None = None) -> Call:
        return Call((input, weight) if bias is None else (input, weight, bias), (), (), out)

    def arrange(self, tensors: Tensors, options: Options) -> Arrangement | None:
        x, weight, *bias = tensors
        if x.dim() == 0 or weight.dim() != 2 or x.shape[-1] != weight.shape[1]:
            return None
        n, k = weight.shape
        if bias and bias[0].shape != (n,):
            return None
        m, out_shape = math.prod(x.shape[:-1]), (*x.shape[:-1], n)
        # As in every input gradient. A copy would take many times as long as a product with few rows.
        transposed = n >= _LEAST_COLUMNS_IN_PLACE and _is_transposed(weight) and weight.stride(1) == n
        ready = [tensor.is_contiguous() or (transposed and index == 1) for index, tensor in enumerate(tensors)]

        def gather(tensors: Tensors) -> Tensors:
            return tuple(t if dense else _dense_copy(t) for t, dense in zip(tensors, ready, strict=True))

        product = Product(m, k, n, bool(bias), transposed)
        return Arrangement((m, k, n), product, out_shape, dense_strides(out_shape), None if all(ready) else gather)

    def matrices(self, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """The [m, k] and [k, n] factors, as the very tensors or the views that the reference multiplies."""
        return as_rows(x), weight.t()

    def is_transposed(self, weight: Tensor) -> bool:
        """Whether the weight is dense along n, and not along k."""
        return _is_transposed(weight)

    def example(self, shape: Shape) -> Example:
        m, k, n = shape
        return Example(((m, k), (n, k), (n,)))

    def traffic(self, shape: Shape) -> int:
        m, k, n = shape
        return m * k + n * k + n + m * n

    def flops(self, shape: Shape) -> int:
        return 2 * math.prod(shape)


@dataclass(frozen=True, eq=False)
class InOutMatmul(Matmul):
    """The same problem for a weight that is kept as [k, n], and that torch multiplies and saves as it is."""

    def arrange(self, tensors: Tensors, options: Options) -> Arrangement | None:
        def turned(tensors: Tensors) -> Tensors:
            return tensors[0], tensors[1].t(), *tensors[2:]

        plain = super().arrange(turned(tensors), options) if tensors[1].dim() == 2 else None
        if plain is None:
            return None
        gather = plain.gather
        return replace(plain, gather=turned if gather is None else lambda tensors: gather(turned(tensors)))

    def matrices(self, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        return as_rows(x)[...], weight

    def is_transposed(self, weight: Tensor) -> bool:
        return _is_transposed(weight.t())


def as_rows(x: Tensor) -> Tensor:
    """`x` with all but its last axis merged. A matrix is returned itself."""
    return x.unsqueeze(0) if x.dim() == 1 else x.flatten(0, -2)


def _dense_copy(x: Tensor) -> Tensor:
    # `as_strided` has torch's error for a storage that has been released. The copy alone would crash on one.
    return x.detach().as_strided(x.shape, x.stride()).contiguous()


def _is_transposed(weight: Tensor) -> bool:
    return weight.stride(0) == 1 and not weight.is_contiguous()


def _linear_in_out(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    rows = x.reshape(-1, x.size(-1))
    product = torch.mm(rows, weight) if bias is None else torch.addmm(bias, rows, weight)
    return product.view(x.size()[:-1] + weight.size()[1:])


linear = register(Matmul("linear", torchs(F, "linear")))
linear_in_out = InOutMatmul("linear", _linear_in_out)
"""Not registered: it shares the entries of `linear`."""
