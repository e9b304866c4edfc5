"""The matmul family: `linear`, and its variants for calls with no bias or a transposed weight."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from foretune.kernels.config import Shape
from foretune.kernels.ops import tolerance
from foretune.kernels.ops.base import Backward, Example, Forward, Gradients, LeastSizes, Op, Problems
from foretune.kernels.ops.geometry import Arrangement, Output, Product, Tensors, dense_copy, dense_strides
from foretune.kernels.ops.parameters import Call, Options
from foretune.kernels.ops.reductions import sum_to, sums_to
from foretune.kernels.ops.references import torchs
from foretune.kernels.ops.registry import register
from foretune.kernels.torch_internals import is_batched

# A narrower transposed weight fills no vectors as it lies, and is cheap to copy.
_LEAST_COLUMNS_IN_PLACE = 64

_torchs_linear = torchs(F, "linear")


@dataclass(eq=False)
class Matmul(Op):
    """`x @ weight.T + bias`. A call has two tensors, or three with a bias."""

    has_bias: bool = True
    """Whether the call that stands for a problem has one."""

    family = "matmul"
    axes = ("m", "k", "n")
    default_shapes = ((128, 256, 256), (1, 768, 3072), (16, 768, 3072), (128, 768, 3072))
    filling_shapes = ((16384, 4096, 4096),)
    has_large_results = False
    weight = 1
    transposed: ClassVar[bool] = False
    """Whether that call's weight lies in memory as [k, n]."""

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
            return tuple(t if dense else dense_copy(t) for t, dense in zip(tensors, ready, strict=True))

        product, output = Product(m, k, n, bool(bias), transposed), Output(out_shape, dense_strides(out_shape))
        return Arrangement((m, k, n), product, (output,), None if all(ready) else gather)

    def variant_for(self, tensors: Tensors, options: Options = ()) -> Op:
        return _VARIANTS[len(tensors) == 3, _is_transposed(tensors[1])]

    def shares_verdict_with(self, name: str) -> bool:
        # Torch's speed on one layout is nothing like its speed on the other.
        return any(op.name == name and op.transposed == self.transposed for op in _VARIANTS.values())

    def example(self, shape: Shape) -> Example:
        m, k, n = shape
        return Example(((m, k), (k, n) if self.transposed else (n, k), *[(n,)] * self.has_bias))

    def traffic(self, shape: Shape) -> int:
        m, k, n = shape
        return m * k + n * k + n * self.has_bias + m * n

    def flops(self, shape: Shape) -> int:
        return 2 * math.prod(shape)

    def answers(self, call: Call) -> list[tolerance.Answers]:
        return [tolerance.as_float32_adds(self.reference, call)]


class InOutMatmul(Matmul):
    """The same problem for a weight that is kept as [k, n], and that torch multiplies and saves as it is."""

    transposed = True

    def arrange(self, tensors: Tensors, options: Options) -> Arrangement | None:
        def turned(tensors: Tensors) -> Tensors:
            return tensors[0], tensors[1].t(), *tensors[2:]

        plain = super().arrange(turned(tensors), options) if tensors[1].dim() == 2 else None
        # A launch reads only addresses, so the weight is turned only to be copied.
        if plain is None or (gather := plain.gather) is None:
            return plain
        return plain._replace(gather=lambda tensors: gather(turned(tensors)))

    def variant_for(self, tensors: Tensors, options: Options = ()) -> Op:
        return _VARIANTS[len(tensors) == 3, _is_transposed(tensors[1].t())]


class _MatmulBackward(Backward):
    """The node stands for torch's `addmm` or `mm`, and gets the same two matrices: [m, k] and [k, n]."""

    is_known_to_checkpoints = True
    least_sizes = LeastSizes(math.inf, 2**17, 2**33)  # In float32 on a CPU, torch's products are too close at any size.

    def __init__(self, matrices: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]) -> None:
        """`matrices(x, weight)` gives them as the very tensors or the views that the reference multiplies."""
        self._matrices = matrices

    def as_torchs_op(self, tensors: Tensors, operands: Tensors) -> tuple[Any, ...] | None:
        if len(operands) == 3 and (tensors[0].dim() == 2 or tensors[0].is_contiguous()):
            return torch.ops.aten.addmm.default, operands[2], *operands[:2]
        return torch.ops.aten.mm.default, *operands[:2]

    def operands(self, tensors: Tensors) -> Tensors:
        return *self._matrices(tensors[0], tensors[1]), *tensors[2:]

    def layout(self, operand: Tensor) -> Any:
        """Its shape, and whether torch's products make its gradient column-major."""
        return operand.shape, bool(operand.dim() == 2 and operand.stride() == (1, operand.shape[0]))

    def save(self, forward: Forward, operands: Tensors, results: Tensors) -> Sequence[Any]:
        saved = operands[0] if forward.needs[1] else None, operands[1] if forward.needs[0] else None
        # `mm` saves its second matrix first, and a checkpoint pairs the tensors of its two runs by their order.
        return saved if len(operands) == 3 else saved[::-1]

    def gradients(self, forward: Forward, saved: Tensors, *grads: Any) -> Gradients:
        needs, run = forward.needs, forward.run

        def multiply(x: Tensor, weight: Tensor) -> Any:
            # For a batch of gradients, `F.linear` would take one product for each.
            return x.mm(weight.t()) if is_batched(grads[0]) else run(linear, (x, weight), (), ())

        left, right = saved if len(needs) == 3 else saved[::-1]
        grad = as_rows(grads[0])
        gradients: list[Tensor | None] = [None] * len(needs)
        if needs[0]:
            # Making a view checks the storage, and so gives torch's error for a weight that is still released.
            product = multiply(grad, right.t().t())
            gradients[0] = product.t().contiguous().t() if forward.layouts[0][1] else product.contiguous()
        if needs[1]:
            # Always as [n, k], whichever way the weight lies, since that is the problem that files have entries for.
            product = multiply(grad.t(), left.t())
            gradients[1] = product.contiguous().t() if forward.layouts[1][1] else product.t().contiguous()
        if len(needs) == 3 and needs[2]:
            gradients[2] = sum_to(grads[0], forward.layouts[2][0], run)
        return gradients

    def problems(self, tensors: Tensors, options: Options, result: Tensor, shape: Shape) -> Problems:
        m, k, n = shape
        if tensors[0].requires_grad:
            yield _VARIANTS[False, _is_transposed(self._matrices(tensors[0], tensors[1])[1])], (m, n, k)
        if tensors[1].requires_grad:
            yield _VARIANTS[False, _is_transposed(as_rows(tensors[0]).t())], (n, m, k)
        yield from sums_to([bias for bias in tensors[2:] if bias.requires_grad], result)


def as_rows(x: Tensor) -> Tensor:
    """`x` with all but its last axis merged. A matrix is returned itself."""
    if x.dim() <= 2:
        return x if x.dim() == 2 else x.unsqueeze(0)
    # Not `flatten`, which fails on a batch of gradients.
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _is_transposed(weight: Tensor) -> bool:
    return weight.stride(0) == 1 and not weight.is_contiguous()


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input @ weight.T + bias`."""
    return _torchs_linear(input, weight, bias)


def _linear_in_out(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    rows = input.reshape(-1, input.size(-1))
    product = torch.mm(rows, weight) if bias is None else torch.addmm(bias, rows, weight)
    return product.view(input.size()[:-1] + weight.size()[1:])


linear = register(Matmul.from_torch(_linear, "linear", graph_name="linear"))
linear.backward = _MatmulBackward(lambda x, w: (as_rows(x), w.t()))
linear_in_out = InOutMatmul.from_torch(_linear_in_out, "linear", graph_name="linear_in_out")
"""Not registered: its calls have the problems of `linear` and its variants."""
linear_in_out.backward = _MatmulBackward(lambda x, w: (as_rows(x)[...], w))


def _variant(has_bias: bool, transposed: bool) -> Matmul:
    name, like = f"linear{'_transposed' * transposed}{'_no_bias' * (not has_bias)}", (linear, linear_in_out)[transposed]
    return register(replace(like, name=name, has_bias=has_bias, variant_of=linear, backward=None, graph_name=None))


_VARIANTS = {(True, False): linear, **{key: _variant(*key) for key in [(False, False), (True, True), (False, True)]}}
"""By whether there is a bias, and whether the weight is transposed."""
