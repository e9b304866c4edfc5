"""What the families' backward passes share.

A program can tell which tensor a node saved: it may overwrite one, or swap its `.data`, between the passes. So
each rule saves what torch's node would, be that an argument, a view of one or an intermediate result.
"""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from foretune.kernels.ops.base import Forward, Gradients
from foretune.kernels.ops.geometry import Tensors, as_tuple

LEAST_SIZE_ON_GPUS = 2**23
"""There a node's cost is the host's, and is hidden only behind a kernel that runs as long."""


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
    with torch.enable_grad(), torch.autocast(tensors[0].device.type, enabled=False):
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
