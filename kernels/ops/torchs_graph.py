"""What torch's own autograd graph does with a call, found by running the call on a few numbers.

Where torch takes many steps, whether they hold an argument itself or only something made of it depends on the dtype,
the device and which tensors need gradients. Our one node must be as indifferent to later changes as those steps are.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from foretune.kernels.config import Shape
from foretune.kernels.expression.in_torch import evaluate_in_torch
from foretune.kernels.ops.base import NodeAdjustments, Op
from foretune.kernels.ops.expression_op import ExpressionOp
from foretune.kernels.ops.geometry import Tensors, as_tuple
from foretune.kernels.ops.parameters import Reference
from foretune.kernels.torch_internals import as_in_a_new_thread


class Argument(NamedTuple):
    shape: Shape
    dtype: torch.dtype
    requires_grad: bool


def adjustments_for(op: Op, tensors: Tensors, given: Sequence[int]) -> NodeAdjustments:
    """For a node that would save everything. `given` says which of the op's tensors the call passes."""
    return _adjustments_for(op, tensors[0].dtype, tensors[0].device, given, *[x.requires_grad for x in tensors])


@functools.lru_cache(maxsize=1024)
def _adjustments_for(
    op: ExpressionOp, dtype: torch.dtype, device: torch.device, given: Sequence[int], *needs: bool
) -> NodeAdjustments:
    shapes, scalars, options = op.example((2,) * len(op.axes))
    needed = {position for position, is_needed in zip(given, needs, strict=True) if is_needed}
    dtypes = op.input_dtypes(dtype, len(shapes))
    arguments = [Argument(shape, dtypes[position], position in needed) for position, shape in enumerate(shapes)]
    found = adjustments_to_match(
        lambda *tensors: op.reference(*tensors, *scalars, *options), arguments, device, len(op.program.results)
    )
    constant = found.constant_results
    if constant:
        # A reference of the user's own may have no gradients at all, and then the expression's still count.
        own = adjustments_to_match(
            lambda *tensors: evaluate_in_torch(op.program, *tensors, *scalars), arguments, device
        )
        constant = tuple(index for index in constant if index in own.constant_results)
    return found._replace(
        copied_operands=tuple(index for index, position in enumerate(given) if position in found.copied_operands),
        snapshot_operands=tuple(index for index, position in enumerate(given) if position in found.snapshot_operands),
        constant_results=constant,
    )


def adjustments_to_match(
    function: Reference, arguments: Sequence[Argument], device: torch.device, results: int = 1
) -> NodeAdjustments:
    """What a node that saves every argument and result must do to pass for the graph of `function`."""
    try:
        with as_in_a_new_thread():
            *tensors, saved = _run(function, arguments, device)
            held = [x.untyped_storage() for x in saved]
            unheld = [tuple(i for i, x in enumerate(each) if x.untyped_storage() not in held) for each in tensors]
            constant = tuple(index for index, y in enumerate(tensors[1]) if not y.requires_grad)
            # The graph shows what a saved tensor was computed from only if everything is in it.
            *tensors, saved = _run(function, [each._replace(requires_grad=True) for each in arguments], device)
            snapshots = [
                tuple(i for i, x in enumerate(each) if i not in copied and _is_source(x, saved))
                for each, copied in zip(tensors, unheld, strict=True)
            ]
    except Exception:
        # A copy always gives the right gradient.
        return NodeAdjustments(tuple(range(len(arguments))), tuple(range(results)))
    return NodeAdjustments(unheld[0], unheld[1], constant, snapshots[0], snapshots[1])


def _run(function: Reference, arguments: Sequence[Argument], device: torch.device) -> list[Sequence[Tensor]]:
    """The inputs of a call on ones, its results, and what its graph saves."""
    saved: list[Tensor] = []
    try:
        with torch.autograd.graph.saved_tensors_hooks(saved.append, torch.as_tensor):
            inputs = [torch.ones(shape, dtype=own, device=device, requires_grad=on) for shape, own, on in arguments]
            return [inputs, as_tuple(function(*inputs)), saved.copy()]
    finally:
        saved.clear()  # Its tensors' nodes refer back to it.


def _is_source(x: Tensor, saved: Sequence[Tensor]) -> bool:
    """Whether any of `saved` may have been computed from `x`. A mask has no history, so it may come from anything."""
    if any(each.dtype == torch.bool for each in saved):
        return True
    earlier: set[Node] = set()
    nodes = [each.grad_fn for each in saved if each.grad_fn]
    while nodes:
        new = {node for node, _ in nodes.pop().next_functions if node} - earlier
        earlier |= new
        nodes += new
    return x.requires_grad and get_gradient_edge(x).node in earlier
