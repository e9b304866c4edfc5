"""Ops that fuse an activation with a neighbour, to make one pass over memory."""

import contextlib
import inspect
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from foretune.kernels import modes
from foretune.kernels.config import Shape
from foretune.kernels.errors import UsageError
from foretune.kernels.expression import Value, trace
from foretune.kernels.ops.activation import ActivationRule
from foretune.kernels.ops.activations import ACTIVATIONS
from foretune.kernels.ops.base import Call, Example, Forward, Gradients, Op, Options, Problems, Rule
from foretune.kernels.ops.broadcasting import View, arrange_rows, arrange_views, walk_views
from foretune.kernels.ops.elementwise import Elementwise
from foretune.kernels.ops.elementwise_gradients import backward_op, derive
from foretune.kernels.ops.expression_op import Accuracy, read_definition
from foretune.kernels.ops.geometry import Arrangement, Operand, Output, Tensors, Walk, dense_copy, dense_strides
from foretune.kernels.ops.gradients import LEAST_SIZE_ON_GPUS, by_reference
from foretune.kernels.ops.reductions import sum_to, sums_to
from foretune.kernels.ops.registry import register
from foretune.kernels.torch_internals import is_intercepted, is_saving_hooked

_LEAST_GATED_SIZE = 2**13
_LEAST_BIASED_SIZE = 2**20


@dataclass(frozen=True, eq=False)
class _ByRows(Elementwise):
    axes: ClassVar[tuple[str, ...]] = ("rows", "columns")
    filling_shapes: ClassVar[tuple[Shape, ...]] = ((16384, 4096),)

    def stored_shape(self, shape: Shape) -> Shape:
        return math.prod(shape[:-1]), shape[-1] if shape else 1


@dataclass(frozen=True, eq=False)
class Biased(_ByRows):
    """An op on a tensor and a bias along its last axis."""

    default_shapes: ClassVar[tuple[Shape, ...]] = ((25088, 16), (6272, 32), (1, 4096), (128, 4096), (1024, 4096))
    biases: ClassVar[frozenset[int]] = frozenset({1})

    def arrange(self, tensors: Tensors, options: Options) -> Arrangement | None:
        (x, bias), shape = tensors, tuple(tensors[0].shape)
        key = self.stored_shape(shape)
        if min(key) > 1 and bias.shape == key[1:] and bias.stride() == (1,) and x.stride() == dense_strides(shape):
            return arrange_rows(key, shape, (0, 0, key[1]), (1, 0, 0))
        return super().arrange(tensors, options)

    def example(self, shape: Shape) -> Example:
        return Example((shape, shape[1:]), self.scalars)


class _BiasedRule(Rule):
    """Torch's add saves nothing, so neither argument is saved: an activation that reads its input gets their sum."""

    def __init__(self, activation: Elementwise | None) -> None:
        self._activation, self._rule = activation, activation.rule if activation else None
        self.saves_result = bool(self._rule and self._rule.saves_result)

    @property
    def extra_ops(self) -> Sequence[Op]:  # type: ignore[override]
        return [BIAS_ADDS[None]]

    def least_size(self, is_half: bool, on_cpu: bool) -> float:
        if self._rule:
            return self._rule.least_size(is_half, on_cpu)
        return LEAST_SIZE_ON_GPUS if not on_cpu else _LEAST_BIASED_SIZE if is_half else torch.inf

    def intermediates(self, forward: Forward, operands: Tensors) -> Tensors:
        if self._rule is None or self.saves_result:
            return ()
        # A strict program that never runs a backward pass has had no reason to tune this.
        with modes.mode("tuned") if modes.current_mode() == "strict" else contextlib.nullcontext():
            return (forward.run(BIAS_ADDS[None], operands, (), ()),)

    def save(self, forward: Forward, operands: Tensors, results: Tensors) -> Sequence[Any]:
        return results[-1:] if self._rule else ()

    def gradients(self, forward: Forward, saved: Tensors, *grads: Any) -> Gradients:
        grad = grads[0]
        if self._activation is not None and self._rule is not None and grad is not None:
            inner = Forward(self._activation, self._activation.scalars, (), forward.run, (True,), ())
            (grad,) = self._rule.gradients(inner, saved, grad)
        if len(grads) == 2 and grads[1] is not None:
            grad = grads[1] if grad is None else grad + grads[1]
        wanted = zip(forward.layouts, forward.needs, strict=True)
        return [sum_to(grad, shape, forward.run) if needed else None for shape, needed in wanted]

    def problems(self, tensors: Tensors, options: Options, result: Tensor, shape: Shape) -> Problems:
        if self._rule is not None:
            yield from [] if self.saves_result else [(BIAS_ADDS[None], shape)]
            yield from self._rule.problems(tensors, options, result, shape)
        yield from sums_to([x for x in tensors if x.requires_grad], result)


def _is_watched() -> bool:
    return is_dynamo_compiling() or is_intercepted() or is_saving_hooked()


def _bias_add(activation: Elementwise | None) -> Biased:
    def reference(x: Tensor, bias: Tensor) -> Any:
        total = torch.add(x, bias)
        if activation is None:
            return total
        # Relu's node saves only its result, so it may overwrite the sum, unless a tracer or a checkpoint has seen that.
        if activation.name == "relu" and type(total) is Tensor and not _is_watched():
            return activation.reference(total, inplace=True)
        return activation.reference(total)

    def expression(x: Value, bias: Value) -> Value:
        return activation.program.apply(x + bias, *activation.scalars)[0] if activation else x + bias

    return Biased(
        f"bias_add_{activation.name}" if activation else "bias_add",
        reference,
        trace(expression, tensors=2),
        inspect.signature(reference),
        accuracy=Accuracy.OF_RESULT,
        rule=_BiasedRule(activation),
        autocasts=bool(activation and activation.autocasts),
    )


@dataclass(frozen=True, eq=False)
class Gated(_ByRows):
    """An op on the two halves of its last tensor's last axis: the gate, then up."""

    default_shapes: ClassVar[tuple[Shape, ...]] = ((1, 11008), (16, 11008), (128, 11008), (1024, 11008))

    @property
    def tensor_count(self) -> int:
        return self.program.tensors - 1

    def express(self, call: Call) -> Any:
        return Op.express(self, call)

    def arrange(self, tensors: Tensors, options: Options) -> Arrangement | None:
        whole, strides = tuple(tensors[0].shape), tensors[0].stride()
        shape = (*whole[:-1], width := _half_width(self.name, whole))
        key = self.stored_shape(shape)
        if min(key) > 1 and strides == dense_strides(whole):
            return arrange_rows(key, shape, (0, 0, 2 * width), (0, width, 2 * width))
        return arrange_views(_halves(self.name, 0, whole, strides), key)

    def example(self, shape: Shape) -> Example:
        return Example((*[shape] * (self.tensor_count - 1), (shape[0], 2 * shape[1])), self.scalars)


@dataclass(frozen=True, eq=False)
class _GatedBackward(Gated):
    """It takes a gradient and a gated op's input, and its two results are the halves of one output."""

    def arrange(self, tensors: Tensors, options: Options) -> Arrangement | None:
        (grad, x), whole = tensors, tuple(tensors[1].shape)
        shape, outputs = (*whole[:-1], _half_width(self.name, whole)), (Output(whole, dense_strides(whole)),)
        if grad.shape != shape:
            return None
        rows, width = key = self.stored_shape(shape)
        is_dense = grad.is_contiguous() and x.is_contiguous()
        if not is_dense:
            inputs = [View(0, 0, shape, grad.stride()), *_halves(self.name, 1, whole, x.stride())]
            if walk := walk_views(inputs, _halves(self.name, 0, whole, outputs[0].strides)):
                return Arrangement(key, walk, outputs)
        gate, up, *written = [Operand(source, at, (0, 2 * width, 1)) for source in (1, 0) for at in (0, width)]
        walk = Walk(1, rows, width, (Operand(0, 0, (0, width, 1)), gate, up), tuple(written))
        return Arrangement(key, walk, outputs, None if is_dense else lambda tensors: tuple(map(dense_copy, tensors)))


def _halves(name: str, source: int, shape: Shape, strides: Shape) -> list[View]:
    width = _half_width(name, shape)
    return [View(source, offset, (*shape[:-1], width), strides) for offset in (0, width * strides[-1])]


def _half_width(name: str, shape: Shape) -> int:
    if not shape or shape[-1] % 2:
        raise UsageError(f"{name} needs a last axis of even length (gate, then up), not shape {list(shape)}")
    return shape[-1] // 2


class _GatedRule(Rule):
    def __init__(self, gradient: _GatedBackward, parts: Sequence[Elementwise], torch_overflows: bool) -> None:
        self._gradient, self.ops, self._torch_overflows = gradient, [gradient, *parts], torch_overflows

    def least_size(self, is_half: bool, on_cpu: bool) -> float:
        return 0 if self._torch_overflows else _LEAST_GATED_SIZE if on_cpu else LEAST_SIZE_ON_GPUS

    def operands(self, tensors: Tensors) -> Tensors:
        # Torch saves views of the two halves.
        return (tensors[0][...],)

    def save(self, forward: Forward, operands: Tensors, results: Tensors) -> Sequence[Any]:
        return operands

    def gradients(self, forward: Forward, saved: Tensors, *grads: Any) -> Gradients:
        if torch.is_grad_enabled():
            return by_reference(forward, grads, saved)
        return [forward.run(self._gradient, (grads[0], saved[0]), (), ())]

    def problems(self, tensors: Tensors, options: Options, result: Tensor, shape: Shape) -> Problems:
        yield self._gradient, shape


def _and_mul(activation: Elementwise) -> Gated:
    name, rule = f"{activation.name}_and_mul", activation.rule
    assert isinstance(rule, ActivationRule)

    def expression(gate: Value, up: Value) -> Value:
        return activation.program.apply(gate, *activation.scalars)[0] * up

    def reference(x: Tensor) -> Any:
        if isinstance(x, torch.fx.Proxy) or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            # These tracers can't branch on a size. The split refuses an odd one when their graph runs.
            halves: Tensors = x.split([x.size(-1) // 2] * 2, -1)
            return activation.reference(halves[0]) * halves[1]
        width = _half_width(name, x.shape)
        return activation.reference(x[..., :width]) * x[..., width:]

    def both(grad: Tensor, x: Tensor) -> Tensor:
        gate, up = x.chunk(2, -1)
        return torch.cat([of_gate.reference(grad, gate, up), of_up.reference(grad, gate)], -1).contiguous()

    # A large `up` magnifies whatever absolute error the activation has.
    definition, accuracy = read_definition(expression)._replace(name=name), Accuracy.OF_FLOAT32
    program = definition.program
    # Files and programs may name these two, and their entries stand in for those of the kernel that does both.
    of_gate = backward_op(
        definition, "_gate", derive(program, [0]), accuracy, lambda dy, gate, up: rule.gradient.reference(dy * up, gate)
    )
    of_up = backward_op(
        definition, "_up", derive(program, [1]), accuracy, lambda dy, gate: dy * activation.reference(gate)
    )
    shared: dict[str, Any] = {"accuracy": accuracy, "autocasts": False}
    whole, signature = derive(program, [0, 1]).program, inspect.signature(both)
    gradient = _GatedBackward(f"{name}_backward", both, whole, signature, part=of_gate, **shared)
    own_rule = _GatedRule(gradient, [of_gate, of_up], rule.torch_overflows)
    return Gated(name, reference, program, inspect.signature(reference), rule=own_rule, **shared)


BIAS_ADDS: dict[str | None, Biased] = {
    name: register(_bias_add(activation)) for name, activation in [(None, None), *ACTIVATIONS.items()]
}
"""By the name of the fused activation."""

silu_and_mul = register(_and_mul(ACTIVATIONS["silu"]))
gelu_and_mul = register(_and_mul(ACTIVATIONS["gelu"]))
gelu_tanh_and_mul = register(_and_mul(ACTIVATIONS["gelu_tanh"]))
