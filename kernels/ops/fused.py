"""Ops that fuse an activation with a neighbour, to make one pass over memory."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from foretune.kernels import modes
from foretune.kernels.config import Shape
from foretune.kernels.errors import UsageError
from foretune.kernels.expression import Value, trace
from foretune.kernels.ops.activations import ACTIVATIONS
from foretune.kernels.ops.base import Backward, Example, Forward, Gradients, LeastSizes, Problems
from foretune.kernels.ops.broadcasting import View, arrange_rows, arrange_views, walk_views
from foretune.kernels.ops.elementwise import Elementwise
from foretune.kernels.ops.elementwise_gradients import as_torchs_gradient, derive
from foretune.kernels.ops.expression_op import Accuracy
from foretune.kernels.ops.geometry import Arrangement, Operand, Tensors, Walk, dense_strides
from foretune.kernels.ops.gradients import ByOneKernel
from foretune.kernels.ops.parameters import Options
from foretune.kernels.ops.reductions import sum_to, sums_to
from foretune.kernels.ops.registry import register
from foretune.kernels.torch_internals import is_intercepted, is_saving_hooked


class _ByRows(Elementwise):
    axes = ("rows", "columns")
    filling_shapes = ((16384, 4096),)

    def stored_shape(self, shape: Shape) -> Shape:
        return math.prod(shape[:-1]), shape[-1] if shape else 1


class Biased(_ByRows):
    """An op on a tensor and a bias along its last axis."""

    default_shapes = ((25088, 16), (6272, 32), (1, 4096), (128, 4096), (1024, 4096))
    biases = frozenset({1})

    def arrange(self, tensors: Tensors, options: Options) -> Arrangement | None:
        (x, bias), shape = tensors, tuple(tensors[0].shape)
        key = self.stored_shape(shape)
        if min(key) > 1 and bias.shape == key[1:] and bias.stride() == (1,) and x.stride() == dense_strides(shape):
            return arrange_rows(key, shape, (0, 0, key[1]), (1, 0, 0))
        return super().arrange(tensors, options)

    def example(self, shape: Shape) -> Example:
        return Example((shape, shape[1:]))


class _BiasedBackward(Backward):
    """Torch's add saves nothing, so neither argument is saved: an activation that reads its input gets their sum."""

    def __init__(self, activation: Elementwise | None) -> None:
        self._activation, self._inner = activation, activation.backward if activation else None
        self.saves_result = bool(self._inner and self._inner.saves_result)
        self.least_sizes = self._inner.least_sizes if self._inner else LeastSizes(math.inf, 2**20)
        self.extra_ops = [BIAS_ADDS[None]] if activation and not self.saves_result else []

    def intermediates(self, forward: Forward, operands: Tensors) -> Tensors:
        if not self.extra_ops:
            return ()
        # A strict program that never runs a backward pass has had no reason to tune this.
        with modes.mode("tuned") if modes.current_mode() == "strict" else contextlib.nullcontext():
            return (forward.run(self.extra_ops[0], operands, (), ()),)

    def save(self, forward: Forward, operands: Tensors, results: Tensors) -> Sequence[Any]:
        return results[-1:] if self._inner else ()

    def gradients(self, forward: Forward, saved: Tensors, *grads: Any) -> Gradients:
        grad = grads[0]
        if self._activation is not None and self._inner is not None and grad is not None:
            inner = Forward(self._activation, self._activation.scalars, (), forward.run, (True,), ())
            (grad,) = self._inner.gradients(inner, saved, grad)
        if len(grads) == 2 and grads[1] is not None:
            grad = grads[1] if grad is None else grad + grads[1]
        wanted = zip(forward.layouts, forward.needs, strict=True)
        return [sum_to(grad, shape, forward.run) if needed else None for shape, needed in wanted]

    def problems(self, tensors: Tensors, options: Options, result: Tensor, shape: Shape) -> Problems:
        yield from ((op, shape) for op in self.extra_ops)
        yield from self._inner.problems(tensors, options, result, shape) if self._inner else ()
        yield from sums_to([x for x in tensors if x.requires_grad], result)


def _bias_add(activation: Elementwise | None) -> Biased:
    def reference(x: Tensor, bias: Tensor) -> Any:
        total = torch.add(x, bias)
        if activation is None:
            return total
        # Relu's node saves only its result, so it may overwrite the sum, unless a tracer or a checkpoint has seen that.
        may_overwrite = activation.name == "relu" and type(total) is Tensor
        if may_overwrite and not (is_dynamo_compiling() or is_intercepted() or is_saving_hooked()):
            return activation.reference(total, inplace=True)
        return activation.reference(total)

    def expression(x: Value, bias: Value) -> Value:
        return activation.program.apply(x + bias, *activation.scalars)[0] if activation else x + bias

    return Biased.from_torch(
        reference,
        f"bias_add_{activation.name}" if activation else "bias_add",
        program=trace(expression, tensors=2),
        accuracy=Accuracy.OF_RESULT,
        backward=_BiasedBackward(activation),
        autocasts=bool(activation and activation.autocasts),
        has_function=False,
    )


class Gated(_ByRows):
    """An op on the two halves of its last tensor's last axis: the gate, then up."""

    default_shapes = ((1, 11008), (16, 11008), (128, 11008), (1024, 11008))

    def arrange(self, tensors: Tensors, options: Options) -> Arrangement | None:
        whole, strides = tuple(tensors[0].shape), tensors[0].stride()
        shape = (*whole[:-1], width := _half_width(self.name, whole))
        key = self.stored_shape(shape)
        if min(key) > 1 and strides == dense_strides(whole):
            return arrange_rows(key, shape, (0, 0, 2 * width), (0, width, 2 * width))
        return arrange_views(_halves(0, whole, strides), key)

    def example(self, shape: Shape) -> Example:
        return Example((*[shape] * (len(self.parameters.tensors) - 1), (shape[0], 2 * shape[1])))


class _GatedGradient(Gated):
    """It takes a gradient and a gated op's input, and its two results are the halves of one output."""

    def arrange(self, tensors: Tensors, options: Options) -> Arrangement | None:
        (grad, x), whole = tensors, tuple(tensors[1].shape)
        shape = (*whole[:-1], _half_width(self.name, whole))
        if grad.shape != shape:
            return None
        rows, width = key = self.stored_shape(shape)
        if not (grad.is_contiguous() and x.is_contiguous()):
            inputs = [View(0, 0, shape, grad.stride()), *_halves(1, whole, x.stride())]
            if walk := walk_views(inputs, _halves(0, whole, dense_strides(whole))):
                return Arrangement.dense(key, walk, (), whole)
        gate, up, *written = [Operand(source, at, (0, 2 * width, 1)) for source in (1, 0) for at in (0, width)]
        walk = Walk(1, rows, width, (Operand(0, 0, (0, width, 1)), gate, up), tuple(written))
        return Arrangement.dense(key, walk, tensors, whole)


def _halves(source: int, shape: Shape, strides: Shape) -> list[View]:
    width = shape[-1] // 2
    return [View(source, offset, (*shape[:-1], width), strides) for offset in (0, width * strides[-1])]


def _half_width(name: str, shape: Shape) -> int:
    if not shape or shape[-1] % 2:
        raise UsageError(f"{name} needs a last axis of even length (gate, then up), not shape {list(shape)}")
    return shape[-1] // 2


class _GatedBackward(ByOneKernel):
    def operands(self, tensors: Tensors) -> Tensors:
        return (tensors[0][...],)  # Torch saves views of the two halves.


def _and_mul(activation: Elementwise, **fields: Any) -> Gated:
    name, inner = f"{activation.name}_and_mul", activation.backward
    assert isinstance(inner, ByOneKernel)
    program = trace(lambda gate, up: activation.program.apply(gate)[0] * up, tensors=2)
    for_gate, for_up, for_both = (derive(program, positions).program for positions in ([0], [1], [0, 1]))
    of_gate = as_torchs_gradient(lambda grad, gate, up: inner.gradient.reference(grad * up, gate), for_gate)
    of_up = as_torchs_gradient(lambda grad, gate: grad * activation.reference(gate), for_up)

    def reference(x: Tensor) -> Any:
        """The activation of the gate, times up. The last axis of `x` is the gate and then up."""
        if isinstance(x, torch.fx.Proxy) or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            # These tracers can't branch on a size. The split refuses an odd one when their graph runs.
            halves: Tensors = x.split([x.size(-1) // 2] * 2, -1)
            return activation.reference(halves[0]) * halves[1]
        width = _half_width(name, x.shape)
        return activation.reference(x[..., :width]) * x[..., width:]

    def both(grad: Tensor, x: Tensor) -> Tensor:
        gate, up = x.chunk(2, -1)
        return torch.cat([of_gate(grad, gate, up), of_up(grad, gate)], -1).contiguous()

    # A large `up` magnifies whatever absolute error the activation has.
    fields |= {"accuracy": Accuracy.OF_FLOAT32, "autocasts": False}
    gradient = _GatedGradient.from_torch(both, f"{name}_backward", program=for_both, **fields)
    # An activation that is ours at any size stays so.
    backward = _GatedBackward(gradient, LeastSizes(2**13, 2**13) if any(inner.least_sizes) else inner.least_sizes)
    return Gated.from_torch(reference, name, program=program, backward=backward, **fields)


BIAS_ADDS: dict[str | None, Biased] = {None: register(_bias_add(None))}
"""By the name of the fused activation."""
BIAS_ADDS |= {name: register(_bias_add(activation)) for name, activation in ACTIVATIONS.items()}

silu_and_mul = register(_and_mul(ACTIVATIONS["silu"]))
gelu_and_mul = register(_and_mul(ACTIVATIONS["gelu"], has_function=False))
gelu_tanh_and_mul = register(_and_mul(ACTIVATIONS["gelu_tanh"], has_function=False))
