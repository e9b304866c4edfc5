"""Op definitions. An op knows no backend."""

# Importing these registers the built-in ops.
from foretune.kernels.ops import activations, fused, matmul, reductions, row_ops
from foretune.kernels.ops.base import Call, Example, Op, Options, Scalars
from foretune.kernels.ops.registry import all_ops, find_op, get_op

__all__ = [
    "Call",
    "Example",
    "Op",
    "Options",
    "Scalars",
    "activations",
    "all_ops",
    "find_op",
    "fused",
    "get_op",
    "matmul",
    "reductions",
    "row_ops",
]
