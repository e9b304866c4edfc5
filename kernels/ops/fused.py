"""Ops that fuse an activation with a neighbour, to make one pass over memory."""

import inspect

import torch
from torch import Tensor

from foretune.kernels.expression import Value, trace
from foretune.kernels.ops.activations import ACTIVATIONS
from foretune.kernels.ops.geometry import Tensors
from foretune.kernels.ops.pointwise import Biased, Elementwise, Gated, half_width
from foretune.kernels.ops.registry import register


def _bias_add(activation: Elementwise) -> Biased:
    def reference(x: Tensor, bias: Tensor) -> Tensor:
        return activation.reference(torch.add(x, bias))

    program = trace(lambda x, bias: activation.program.apply(x + bias, *activation.scalars), tensors=2)
    name, signature = f"bias_add_{activation.name}", inspect.signature(reference)
    return Biased(name, reference, program, signature, vetted=True, activation=activation)


def _and_mul(activation: Elementwise) -> Gated:
    name = f"{activation.name}_and_mul"

    def reference(x: Tensor) -> Tensor:
        if isinstance(x, torch.fx.Proxy) or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            # These tracers can't branch on a size. The split refuses an odd one when their graph runs.
            halves: Tensors = x.split([x.size(-1) // 2] * 2, -1)
            return activation.reference(halves[0]) * halves[1]
        width = half_width(name, x.shape)
        return activation.reference(x[..., :width]) * x[..., width:]

    # Not vetted: a large `up` magnifies whatever absolute error the activation has.
    program = trace(lambda gate, up: activation.program.apply(gate, *activation.scalars) * up, tensors=2)
    return Gated(name, reference, program, inspect.signature(reference), activation=activation)


def _add(x: Tensor, bias: Tensor) -> Tensor:
    return torch.add(x, bias)


BIAS_ADDS: dict[str | None, Biased] = {
    None: register(Biased("bias_add", _add, trace(Value.__add__, 2), inspect.signature(_add), vetted=True)),
    **{name: register(_bias_add(activation)) for name, activation in ACTIVATIONS.items()},
}
"""By the name of the fused activation."""

silu_and_mul = register(_and_mul(ACTIVATIONS["silu"]))
gelu_and_mul = register(_and_mul(ACTIVATIONS["gelu"]))
gelu_tanh_and_mul = register(_and_mul(ACTIVATIONS["gelu_tanh"]))
