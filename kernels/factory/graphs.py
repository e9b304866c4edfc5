"""Which calls stay in a compiled graph as ops of ours. The rest are traced as torch's, for the compiler to fuse.

The verdict is part of the traced graph, so no cache on disk can confuse two verdicts. It is also a guard of that
graph, so a change of file or mode that overturns it has the graph compiled again, and any other change doesn't.
"""

import ast
import math
import weakref
from collections.abc import Callable
from typing import Any

import torch

from foretune.kernels import backends, torch_internals
from foretune.kernels.compiler_internals import is_exporting
from foretune.kernels.config import DeviceModel, Shape
from foretune.kernels.configs.in_force import in_force
from foretune.kernels.configs.lookup import Choice, choose, has_verdict
from foretune.kernels.dtypes import DTYPES
from foretune.kernels.factory.autograd import gain_us, time_us
from foretune.kernels.modes import current_mode
from foretune.kernels.ops import GRAPH_OPS, Call, Op, Options
from foretune.kernels.ops.geometry import Tensors

# What the step from a graph to Python and back costs: for one call, and for a product with its two gradients.
_STEP_US, _TRAINING_STEP_US = 5, 75
# The compiler packs frozen weights, and saves torch's product about this share of its time.
_PACKING_GAIN = 0.1
# Bytes that a pass over memory moves in a microsecond, as on two cores of a Zen 4. Caches and more cores are quicker.
_BYTES_PER_US = 30_000
# With fewer elements in its weight, or else its input, no call repays that step.
_LEAST_ELEMENTS = 2**15
# What a weight may be applied to, where the number of rows is dynamic and no entry is near the first call's.
_OTHER_ROWS = (4, 16, 64, 256, 1024, 4096)
_MAY_BE_OURS = "()"

on_new_files: list[Callable[[], None]] = []
"""Called when a graph finds that the files have changed."""

_verdicts: "weakref.WeakKeyDictionary[object, dict[tuple[str, str], bool]]" = weakref.WeakKeyDictionary()


def keeps(op: Op, tensors: Tensors, options: Options) -> bool:
    """Whether the call that is being traced should be `node`. A verdict on speed adds no guard on a size."""
    # An exported program must run where Foretune isn't installed.
    if is_exporting() or torch_internals.is_transformed() or torch.is_autocast_enabled("cpu"):
        return False
    first = tensors[0]
    for x in tensors:
        if not torch_internals.is_strided(x) or not x.is_cpu:
            return False
    if first.dtype not in DTYPES or not op.takes_dtypes(tensors):
        return False
    is_training = torch.is_grad_enabled()
    if op.is_opaque:  # Nothing is lost by keeping it, so its entries can decide at each call.
        needs_gradient = is_training and any(x.requires_grad for x in tensors)
        return not needs_gradient and op.covers(tensors, options) and bool(getattr(_guarded, _MAY_BE_OURS))
    # Inductor fuses a local op into a convolution or a backward pass, and may lay images out as it likes.
    if op.is_local and (is_training or first.dim() > 3):
        return False
    layouts, is_dynamic = torch_internals.traced_layouts(tensors)
    if math.prod(layouts[op.weight or 0][0]) < _LEAST_ELEMENTS:
        return False
    return bool(getattr(_guarded, repr((op.graph_name, DTYPES.index(first.dtype), layouts, is_dynamic, is_training))))


def node(op: Op, tensors: Tensors, options: Options) -> Any:
    """The call as one node of a graph. Its config is looked up when the graph runs."""
    overloads = getattr(torch.ops.foretune, str(op.graph_name))
    if op.is_opaque:
        return overloads.inference(*op.arguments(Call(tensors, (), options)))
    return (overloads.default if torch.is_grad_enabled() else overloads.inference)(*tensors)


def choose_in_graph(op: Op, dtype: torch.dtype, shape: Shape, model: DeviceModel) -> Choice:
    """Strict mode refuses nothing here, as it doesn't see the calls that the compiler has taken either."""
    mode = current_mode()
    return choose(op, dtype, shape, model, "tuned" if mode == "strict" else mode)


def _verdict(question: str) -> bool:
    """Runs before each call of a graph that has asked."""
    backend = backends.backend_for(_CPU)
    if backend is None:
        return False
    model = backend.identify(_CPU)
    files = in_force(model, may_lag=bool(_verdicts))
    known = _verdicts.get(files)
    if known is None:
        known = _verdicts[files] = {}
        for notify in on_new_files:
            notify()
    key = question, current_mode()
    if key not in known:
        known[key] = key[1] != "torch" if question == _MAY_BE_OURS else _wins(model, *ast.literal_eval(question))
    return known[key]


def _wins(model: DeviceModel, name: str, number: int, layouts: Any, is_dynamic: bool, is_training: bool) -> bool:
    op, dtype, mode = GRAPH_OPS[name], DTYPES[number], current_mode()
    tensors = tuple(torch.empty_strided(*layout, dtype=dtype, device="meta") for layout in layouts)
    if not all(x.numel() for x in tensors) or (op.is_local and not tensors[0].is_contiguous()):
        return False
    if (arrangement := op.arrange(tensors, ())) is None:
        return False
    op, shapes = op.variant_for(tensors), [arrangement.shape]
    # The backward pass's calls are ordinary ones, so an entry for this one mustn't lead strict mode to refuse them.
    if mode == "strict":
        mode = "default" if is_training else "tuned"
    if is_dynamic and op.weight is not None:
        first, *rest = arrangement.shape
        shapes += [(rows, *rest) for rows in sorted(_OTHER_ROWS, key=lambda rows: abs(math.log(rows / first)))]
    for shape in shapes:
        choice = choose(op, dtype, shape, model, mode)
        if choice.entry and has_verdict(choice.entry, op):
            if not (gain := gain_us(choice, shape)):
                return gain is None and not choice.uses_torch
            step_us = _TRAINING_STEP_US if is_training else _STEP_US
            return gain > step_us + _compilers_gain_us(op, dtype, shape, time_us(choice.entry, shape))
    # Only in half types is a default known to be far enough ahead, and only of work that isn't fused.
    return not op.is_local and dtype != torch.float32 and not choose(op, dtype, shapes[0], model, mode).uses_torch


def _compilers_gain_us(op: Op, dtype: torch.dtype, shape: Shape, ours_us: float) -> float:
    """What the compiler would have saved over eager torch, had the call been left to it."""
    if op.is_local:  # Fused, it would have made no pass of its own over memory. Its arithmetic would have remained.
        return min(ours_us, op.traffic(shape) * dtype.itemsize / _BYTES_PER_US)
    return 0 if op.weight is None else ours_us * _PACKING_GAIN


_CPU = torch.device("cpu")
_guarded = torch_internals.guarded_answers(_verdict)
