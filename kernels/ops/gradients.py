"""What the families' backward passes share."""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from foretune.kernels.ops.base import Backward, Forward, Gradients, LeastSizes, Op
from foretune.kernels.ops.geometry import Tensors, as_tuple
from foretune.kernels.torch_internals import torchs_own_kernels


class ByOneKernel(Backward):
    """`gradient` takes the result's gradient, the saved tensors and the scalars, and gives each tensor's gradient."""

    def __init__(self, gradient: Op, least_sizes: LeastSizes, saves_result: bool = False) -> None:
        self.gradient, self.ops, self.least_sizes, self.saves_result = gradient, [gradient], least_sizes, saves_result

    def gradients(self, forward: Forward, saved: Tensors, *grads: Tensor) -> Gradients:
        if torch.is_grad_enabled() and not self.saves_result:
            return by_reference(forward, grads, saved)
        return self.run_gradient(forward, grads[0], saved)

    def run_gradient(self, forward: Forward, grad: Tensor, saved: Tensors) -> Tensors:
        return as_tuple(forward.run(self.gradient, (grad, *saved), forward.scalars, forward.options))


def by_reference(forward: Forward, grads: Gradients, tensors: Tensors) -> Gradients:
    """Torch's own gradients, with their graph under grad mode."""
    if is_dynamo_compiling():
        return _by_vjp(forward, grads, tensors)
    has_graph = torch.is_grad_enabled()
    # New handles keep apart the gradients of a tensor that is passed twice, or of one input computed from another.
    inputs = [x.view_as(x) if has_graph else x.detach() for x in tensors]
    for x, needed in zip(inputs, forward.needs, strict=True):
        if needed and not has_graph:
            x.requires_grad_()
    # The forward call wasn't cast, wherever the backward pass is started from.
    with torch.enable_grad(), torch.autocast(tensors[0].device.type, enabled=False), torchs_own_kernels():
        results = as_tuple(forward.op.reference(*inputs, *forward.scalars, *forward.options))
    given = [(y, grad) for y, grad in zip(results, grads, strict=False) if grad is not None and y.requires_grad]
    if not given:
        return [None] * len(inputs)
    wanted = [torch.autograd.graph.get_gradient_edge(x) for x, on in zip(inputs, forward.needs, strict=True) if on]
    outputs, seeds = zip(*given, strict=True)
    found = iter(torch.autograd.grad(outputs, wanted, seeds, create_graph=has_graph, allow_unused=True))
    return [next(found) if needed else None for needed in forward.needs]


def _by_vjp(forward: Forward, grads: Gradients, tensors: Tensors) -> Gradients:
    """For compiled autograd, which can't trace `torch.autograd.grad`. Each tensor that is needed gets a gradient."""

    def used_results(*inputs: Tensor) -> list[Tensor]:
        results = as_tuple(forward.op.reference(*inputs, *forward.scalars, *forward.options))
        return [y for y, grad in zip(results, grads, strict=False) if grad is not None]

    found = torch.func.vjp(used_results, *tensors)[1]([grad for grad in grads if grad is not None])
    return [gradient if needed else None for gradient, needed in zip(found, forward.needs, strict=True)]
