"""What torch's own autograd graph does with a call, found by running the call on a few numbers.

Where torch takes many steps, whether they hold an argument itself or only something made of it depends on the dtype,
the device and which tensors need gradients. Our one node must be as indifferent to later changes as those steps are.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from foretune.kernels.config import Shape
from foretune.kernels.expression.in_torch import evaluate_in_torch
from foretune.kernels.ops.base import Amends, Reference
from foretune.kernels.ops.expression_op import ExpressionOp
from foretune.kernels.ops.geometry import Tensors, as_tuple
from foretune.kernels.torch_internals import as_in_a_new_thread


class Argument(NamedTuple):
    shape: Shape
    dtype: torch.dtype
    requires_grad: bool


def amends_for(op: ExpressionOp, tensors: Tensors, given: Sequence[int]) -> Amends:
    """For a node that would save everything. `given` says which of the op's tensors the call passes."""
    return _amends_for(op, tensors[0].dtype, tensors[0].device, given, *[x.requires_grad for x in tensors])


@functools.lru_cache(maxsize=1024)
def _amends_for(
    op: ExpressionOp, dtype: torch.dtype, device: torch.device, given: Sequence[int], *needs: bool
) -> Amends:
    shapes, scalars, options = op.example((2,) * len(op.axes))
    needed = {position for position, is_needed in zip(given, needs, strict=True) if is_needed}
    dtypes = op.input_dtypes(dtype, len(shapes))
    arguments = [Argument(shape, dtypes[position], position in needed) for position, shape in enumerate(shapes)]
    found = observe(
        lambda *tensors: op.reference(*tensors, *scalars, *options), arguments, device, len(op.program.results)
    )
    constant = found.constant_results
    if constant:
        # A reference of the user's own may have no gradients at all, and then the expression's still count.
        own = observe(lambda *tensors: evaluate_in_torch(op.program, *tensors, *scalars), arguments, device)
        constant = tuple(index for index in constant if index in own.constant_results)
    copied = tuple(index for index, position in enumerate(given) if position in found.copied_operands)
    return Amends(copied, found.copied_results, constant)


def observe(function: Reference, arguments: Sequence[Argument], device: torch.device, results: int = 1) -> Amends:
    """The arguments and results that the graph of `function` doesn't hold, and the results that aren't in it."""
    saved: list[Tensor] = []
    try:
        with as_in_a_new_thread(), torch.autograd.graph.saved_tensors_hooks(saved.append, torch.as_tensor):
            inputs = [torch.ones(shape, dtype=own, device=device, requires_grad=on) for shape, own, on in arguments]
            outputs = as_tuple(function(*inputs))
            held = [x.untyped_storage() for x in saved]
            unheld = [
                tuple(index for index, x in enumerate(tensors) if x.untyped_storage() not in held)
                for tensors in (inputs, outputs)
            ]
    except Exception:
        # A copy always gives the right gradient.
        return Amends(tuple(range(len(arguments))), tuple(range(results)))
    finally:
        saved.clear()  # Its tensors' nodes refer back to it.
    return Amends(unheld[0], unheld[1], tuple(index for index, y in enumerate(outputs) if not y.requires_grad))
