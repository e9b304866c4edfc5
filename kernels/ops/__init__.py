"""Op definitions. An op knows no backend."""

import importlib
import pkgutil

from foretune.kernels.ops.base import Example, Op
from foretune.kernels.ops.geometry import Scalars
from foretune.kernels.ops.parameters import Call, Options
from foretune.kernels.ops.registry import all_ops, find_op, get_op

__all__ = ["FORWARD_OPS", "GRAPH_OPS", "Call", "Example", "Op", "Options", "Scalars", "all_ops", "find_op", "get_op"]

# Importing a file here registers its ops, so a new family needs no mention.
_MODULES = {each.name: importlib.import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__)}
_BACKWARD_OPS = {each for op in all_ops() if op.backward for each in op.backward.ops}

FORWARD_OPS = [op for op in all_ops() if op not in _BACKWARD_OPS]
"""The built-in ops that programs call."""
GRAPH_OPS = {op.graph_name: op for op in (*FORWARD_OPS, _MODULES["matmul"].linear_in_out) if op.graph_name}
"""Those that a compiled graph may keep, by their names in `torch.ops.foretune`."""
