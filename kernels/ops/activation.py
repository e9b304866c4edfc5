"""`@activation`: a built-in op of one tensor, which is one node in torch too, with its backward op."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from foretune.kernels.config import Shape
from foretune.kernels.expression import Program
from foretune.kernels.expression.derivative import gradient_from_result
from foretune.kernels.ops.base import Forward, Gradients, Options, Problems, Reference, Rule
from foretune.kernels.ops.elementwise import Elementwise
from foretune.kernels.ops.elementwise_gradients import Derived, backward_op, derive
from foretune.kernels.ops.expression_op import Accuracy, Expression, read_definition
from foretune.kernels.ops.geometry import Tensors
from foretune.kernels.ops.gradients import LEAST_SIZE_ON_GPUS, by_reference
from foretune.kernels.ops.registry import register
from foretune.kernels.torch_internals import PLAIN_TYPES, is_intercepted, is_plain

# The sizes from which a CPU kernel repays a node. They differ because torch's kernels for these functions differ in
# speed. An op that only moves float32 memory gains too little at any size.
_LEAST_SIZES = {
    **dict.fromkeys(("exp", "expm1", "log", "log1p", "tanh"), 2**15),
    **dict.fromkeys(("erf", "sigmoid", "normal_cdf"), 2**17),
}
_LEAST_SIZE_IN_HALF_TYPES = 2**20


def activation(
    reference: Reference,
    backward: Reference | None = None,
    *,
    inplace: bool = False,
    accepts: Callable[..., bool] | None = None,
    autocasts: bool = False,
    torch_overflows: bool = False,
) -> Callable[[Expression], Elementwise]:
    """Define and register an activation. `backward` is the kernel of torch's node, where it has one.

    `inplace` says that `reference` takes that argument, and so should the op. `torch_overflows` says that torch's
    gradient is NaN at large inputs, where ours isn't.
    """

    def define(function: Expression) -> Elementwise:
        definition = read_definition(function)
        name, program, signature, scalars, doc = definition
        from_result = gradient_from_result(program)
        derived = Derived(from_result, (0,)) if from_result else derive(program, [0])
        if from_result:
            output = inspect.Parameter("output", inspect.Parameter.POSITIONAL_ONLY)
            definition = definition._replace(signature=inspect.Signature([output]))
        # A slope cancels near its zeros, and a large gradient magnifies what error is left.
        gradient = backward_op(definition, "", derived, Accuracy.OF_FLOAT32, backward)
        if inplace:
            flag = inspect.Parameter("inplace", inspect.Parameter.POSITIONAL_OR_KEYWORD, default=False)
            signature = signature.replace(parameters=[*signature.parameters.values(), flag])
        rule = ActivationRule(program, gradient, from_result is not None, torch_overflows)
        rules: dict[str, Any] = {"rule": rule, "accepts": accepts, "autocasts": autocasts}
        return register(Elementwise(name, reference, program, signature, scalars, Accuracy.OF_RESULT, doc, **rules))

    return define


def aten(name: str, *last: Any, **keywords: Any) -> Reference:
    """An ATen op, with its last arguments given."""
    return lambda *arguments: getattr(torch.ops.aten, name).default(*arguments, *last, **keywords)


class ActivationRule(Rule):
    """Like torch's node, it saves the input or the result."""

    def __init__(self, program: Program, gradient: Elementwise, saves_result: bool, torch_overflows: bool) -> None:
        self.gradient, self.ops, self.saves_result = gradient, [gradient], saves_result
        self.torch_overflows = torch_overflows
        self._least_size = min(_LEAST_SIZES.get(step.kind, torch.inf) for step in program.steps)

    def least_size(self, is_half: bool, on_cpu: bool) -> float:
        if self.torch_overflows:  # Size mustn't decide whether a gradient is NaN.
            return 0
        if not on_cpu:
            return LEAST_SIZE_ON_GPUS
        return min(self._least_size, _LEAST_SIZE_IN_HALF_TYPES if is_half else torch.inf)

    def save(self, forward: Forward, operands: Tensors, results: Tensors) -> Sequence[Any]:
        return results if self.saves_result else operands

    def gradients(self, forward: Forward, saved: Tensors, *grads: Any) -> Gradients:
        if torch.is_grad_enabled() and not self.saves_result:
            return by_reference(forward, grads, saved)
        result = forward.run(self.gradient, (grads[0], saved[0]), forward.scalars, ())
        return [_as_torch_lays_out(result, self.gradient, grads[0], saved[0])]

    def problems(self, tensors: Tensors, options: Options, result: Tensor, shape: Shape) -> Problems:
        yield self.gradient, (result.numel(),)


def _as_torch_lays_out(result: Tensor, op: Elementwise, grad: Tensor, operand: Tensor) -> Tensor:
    """The `result` of a backward op with torch's strides, which hooks see and later `view`s depend on.

    Where the two tensors lie differently, our kernels follow `grad`.
    """
    if is_dynamo_compiling() or result.stride() == operand.stride():
        return result
    if type(result) not in PLAIN_TYPES or not is_plain(result) or is_intercepted() or not _follows_operand(op):
        return result
    arrangement = op.arrange((operand, grad), ())
    if arrangement is None or (strides := arrangement.outputs[0].strides) == result.stride():
        return result
    return result.new_empty_strided(result.shape, strides).copy_(result)


@functools.cache
def _follows_operand(op: Elementwise) -> bool:
    """Torch's backward kernels differ in this, so it is asked."""
    rows = torch.ones(2, 2, dtype=torch.float32, device="cpu")
    return bool(op.reference(rows.t(), rows, *op.scalars).is_contiguous())
