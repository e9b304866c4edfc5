"""An op's expression as the source of a Triton function."""

import functools
import math

import torch

from foretune.kernels.backends import float32
from foretune.kernels.backends.gpu.functions import decompose
from foretune.kernels.backends.gpu.variant import jit_function
from foretune.kernels.expression import Step
from foretune.kernels.ops.expression_op import ExpressionOp

_PRIMITIVES = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "reciprocal": "libdevice.fast_dividef(1.0, {0})",
    "rounded_div": "tl.div_rn({0}, {1})",
    "fma": "tl.fma({0}, {1}, {2})",
    # Triton 3.6 negates by subtracting from zero, which loses the sign of a zero.
    "neg": "{0} * -1.0",
    "shift": "{0}",
    "abs": "tl.abs({0})",
    # Comparisons, so that NaN passes through; a plain max instruction would drop it.
    "at_least": "tl.where({0} < {1}, {1}, {0})",
    "at_most": "tl.where({0} > {1}, {1}, {0})",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "eq": "{0} == {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "not": "{0} == 0",
    "where": "tl.where({0}, {1}, {2})",
    "exp2": "tl.exp2({0})",
    # These two may take a subnormal operand for zero.
    "normal_log": "tl.log({0})",
    "normal_sqrt": "tl.sqrt_rn({0})",
}


@functools.lru_cache(maxsize=1024)
def expression_source(op: ExpressionOp, dtype: torch.dtype) -> str:
    """`expression(x0, ..., s0, ...)`, which takes float32 and returns each result in float32."""
    program = decompose(op, dtype, op.program)
    names: list[str] = []
    lines = []
    for position, step in enumerate(program.steps):
        if step.kind in ("tensor", "scalar"):
            names.append(f"{'x' if step.kind == 'tensor' else 's'}{int(step.number)}")
            continue
        names.append(f"v{position}")
        lines.append(f"v{position} = {step_source(step, [names[operand] for operand in step.args])}")
    parameters = [f"x{i}" for i in range(program.tensors)] + [f"s{i}" for i in range(program.scalars)]
    return jit_function("expression", parameters, [*lines, f"return {', '.join(names[i] for i in program.results)}"])


def step_source(step: Step, operands: list[str]) -> str:
    """A constant or a primitive, given the names of its operands."""
    return _constant(step.number) if step.kind == "constant" else _PRIMITIVES[step.kind].format(*operands)


def _constant(number: float) -> str:
    # Typed, since Triton takes a bare literal outside float32's normal range for a float64.
    single, bits = float32.rounded(number), float32.bits(number)
    if float32.SMALLEST_NORMAL <= abs(single) < math.inf or bits == 0:
        return f"tl.full((), {single!r}, tl.float32)"
    return f"tl.full((), {bits:#x}, tl.uint32).to(tl.float32, bitcast=True)"
