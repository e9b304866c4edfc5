"""`Plan`: all the decisions about one kind of call, made once."""

import contextlib
import functools
import itertools
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from foretune.kernels import backends, torch_internals
from foretune.kernels.backends.base import Backend, Launch
from foretune.kernels.config import DeviceModel, Shape
from foretune.kernels.configs.lookup import Choice
from foretune.kernels.dtypes import DTYPES, dtype_name
from foretune.kernels.errors import CompileError, ForetuneWarning, UnknownTritonError, warn_once
from foretune.kernels.factory import collector
from foretune.kernels.modes import chosen_mode
from foretune.kernels.observe import hook
from foretune.kernels.ops import Op, Options
from foretune.kernels.ops.geometry import Output, Tensors
from foretune.kernels.problem import Problem

Chooser = Callable[[Op, torch.dtype, Shape, DeviceModel], Choice | None]
"""Gives a problem's config, or None to leave the call to torch."""

_UNWATCHED = contextlib.nullcontext()


@dataclass(slots=True)
class Plan:
    """How to run calls of one `kind` whose tensors `fit`."""

    kind: tuple[int, str | None, Options]
    """The number of tensors, `mode` and `options`, to be compared in one step."""
    fits: Callable[..., bool]
    options: Options
    mode: str | None
    problem: Problem
    choice: Choice
    outputs: tuple[Output, ...]
    has_gradients: bool
    may_overwrite: bool
    """Whether the kernel can write its result over an input."""
    allocate: Callable[[], Any]
    """Makes the output, or a tuple of several."""
    launch: Launch | None
    """None where the call goes to torch."""
    earns_node: bool | None = None
    """Whether a call that needs a gradient is worth a node of ours. None until one has asked."""
    _fits_out: Callable[..., bool] | None = None
    _works_in_place: bool | None = None

    def writes_to(self, out: Any, tensors: Tensors) -> bool:
        """Whether the kernel may write straight into `out`."""
        output = self.outputs[0]
        if len(self.outputs) > 1:
            return self._writes_to_each(out, tensors)
        if out is tensors[0] and len(tensors) == 1:
            # Then `fits` has vouched for it, and the answer is the same in every call.
            if self._works_in_place is None:
                self._works_in_place = self._may_share(out, out) and _is_like(out, output, out)
            return self._works_in_place
        if not _is_strided(out):
            return False
        if not (self._fits_out and self._fits_out(out)):
            if not _is_like(out, output, tensors[0]):
                return False
            self._fits_out = torch_internals.guard_for(out)
        return not [x for x in tensors if _overlap(x, out) and not self._may_share(x, out)]

    def _writes_to_each(self, outs: Any, tensors: Tensors) -> bool:
        outputs = self.outputs
        if type(outs) is not tuple or len(outs) != len(outputs) or not all(map(_is_strided, outs)):
            return False
        pairs = [*itertools.product(tensors, outs), *itertools.combinations(outs, 2)]
        fits = all(_is_like(out, output, tensors[0]) for out, output in zip(outs, outputs, strict=True))
        return fits and not any(itertools.starmap(_overlap, pairs))

    def _may_share(self, x: Tensor, out: Tensor) -> bool:
        """Such a kernel never reads an element after it has written that element."""
        if not self.may_overwrite:
            return False
        return x is out or (x.data_ptr() == out.data_ptr() and x.shape == out.shape and x.stride() == out.stride())


def make_plan(op: Op, tensors: Tensors, options: Options, choose: Chooser) -> Plan | None:
    """The plan for a call on tensors of plain types, or None if our kernels don't cover it."""
    dtype, device = tensors[0].dtype, tensors[0].device
    backend = _backend_covering(op, tensors)
    if backend is None or (arrangement := op.arrange(tensors, options)) is None:
        return None
    model = backend.identify(device)
    variant = op.variant_for(tensors)
    choice = choose(variant, dtype, arrangement.shape, model)
    if choice is None:
        return None
    problem = Problem(variant.name, dtype_name(dtype), arrangement.shape)
    launch = None
    try:
        if not choice.uses_torch:
            with hook.compiling() if hook.active else _UNWATCHED:
                launch = backend.template(op).prepare(op, dtype, choice.config, arrangement.geometry, device)
    except CompileError as error:
        if choice.source == "explicit":
            raise
        if isinstance(error, UnknownTritonError):
            warn_once(f"calls on the GPU go to torch: {error}")
        else:
            warnings.warn(f"{op.name} goes to torch: {error}", ForetuneWarning, stacklevel=2)
    launch = launch and arrangement.around(launch)
    plan = Plan(
        kind=(len(tensors), chosen_mode.get(), options),
        fits=torch_internals.guard_for(*tensors),
        options=options,
        mode=chosen_mode.get(),
        problem=problem,
        choice=choice,
        outputs=arrangement.outputs,
        has_gradients=True in [x.requires_grad for x in tensors],
        may_overwrite=op.is_local or op.works_in_place,
        allocate=_allocator(backend, arrangement.outputs, dtype, device),
        launch=launch,
    )
    collector.hide(plan, problem, choice, choice.config, plan.outputs, *plan.outputs)
    collector.hide_callables(plan.fits, plan.allocate, launch)
    return plan


def gain_us(choice: Choice, shape: Shape) -> float | None:
    """What a call of `shape` saves over torch's, in proportion to its entry. None if nothing was timed."""
    entry = choice.entry
    if not (entry and entry.torch_us and entry.time_us):
        return None
    scale = math.prod(shape) / math.prod(entry.problem.shape)
    return 0 if choice.uses_torch else (entry.torch_us - entry.time_us) * scale


def _backend_covering(op: Op, tensors: Tensors) -> Backend | None:
    dtype, device = tensors[0].dtype, tensors[0].device
    if dtype not in DTYPES or torch_internals.is_intercepted():
        return None
    for x, wanted in zip(tensors, op.input_dtypes(dtype, len(tensors)), strict=True):
        if not (x.dtype == wanted and x.device == device and torch_internals.is_plain(x) and x.numel()):
            return None
    backend = backends.backend_for(device)
    if backend is None:
        return None
    return None if op.autocasts and torch.is_autocast_enabled(device.type) else backend


def _allocator(
    backend: Backend, outputs: tuple[Output, ...], dtype: torch.dtype, device: torch.device
) -> Callable[[], Any]:
    each = [backend.allocator(shape, strides, own or dtype, device) for shape, strides, own in outputs]
    return each[0] if len(each) == 1 else functools.partial(_allocate_each, *each)


def _allocate_each(*allocators: Callable[[], Tensor]) -> Tensors:
    return tuple([allocate() for allocate in allocators])


def _is_strided(out: Any) -> bool:
    return type(out) in torch_internals.PLAIN_TYPES and out.layout == torch.strided and not out.is_nested


def _is_like(out: Tensor, output: Output, first: Tensor) -> bool:
    # Torch has the error for writing to an inference tensor outside inference mode.
    if not torch_internals.is_plain(out) or (out.is_inference() and not torch.is_inference_mode_enabled()):
        return False
    if (out.dtype, out.device, out.shape) != (output.dtype or first.dtype, first.device, output.shape):
        return False
    return all(size == 1 or a == b for size, a, b in zip(output.shape, out.stride(), output.strides, strict=True))


def _overlap(x: Tensor, out: Tensor) -> bool:
    """Whether the memory between the first and last elements of `x` meets the dense `out`."""
    start, out_start = x.data_ptr(), out.data_ptr()
    if start >= out_start:
        return start < out_start + out.nbytes
    if x.is_contiguous():
        return out_start < start + x.nbytes
    last = sum(map(math.prod, zip((size - 1 for size in x.shape), x.stride(), strict=True)))
    return out_start < start + (last + 1) * x.itemsize
