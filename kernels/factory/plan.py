"""`Plan`: all the decisions about one kind of call, made once."""

import contextlib
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from foretune.kernels import backends, torch_internals
from foretune.kernels.backends.base import Backend, Launch
from foretune.kernels.config import DeviceModel, Problem, Shape
from foretune.kernels.configs.lookup import Choice
from foretune.kernels.dtypes import DTYPES, dtype_name
from foretune.kernels.errors import CompileError, ForetuneWarning, UnknownTritonError, warn_once
from foretune.kernels.factory import collector
from foretune.kernels.modes import chosen_mode
from foretune.kernels.observe import hook
from foretune.kernels.ops import Op, Options, Scalars
from foretune.kernels.ops.geometry import Tensors, Walk
from foretune.kernels.ops.matmul import Matmul

Chooser = Callable[[torch.dtype, Shape, DeviceModel], Choice | None]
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
    out_shape: Shape
    out_strides: Shape
    is_elementwise: bool
    has_gradients: bool
    allocate: Callable[[], Tensor]
    launch: Launch | None
    """None where the call goes to torch."""
    _fits_out: Callable[..., bool] | None = None
    _works_in_place: bool | None = None

    def writes_to(self, out: Tensor, tensors: Tensors) -> bool:
        """Whether the kernel may write straight into `out`."""
        if out is tensors[0] and len(tensors) == 1:
            # Then `fits` has vouched for it, and the answer is the same in every call.
            if self._works_in_place is None:
                self._works_in_place = self._may_share(out, out) and self._is_like_output(out, out)
            return self._works_in_place
        if type(out) not in torch_internals.PLAIN_TYPES or out.layout != torch.strided or out.is_nested:
            return False
        if not (self._fits_out and self._fits_out(out)):
            if not self._is_like_output(out, tensors[0]):
                return False
            self._fits_out = torch_internals.guard_for(out)
        return not [x for x in tensors if _overlap(x, out) and not self._may_share(x, out)]

    def _is_like_output(self, out: Tensor, first: Tensor) -> bool:
        # Torch has the error for writing to an inference tensor outside inference mode.
        if not torch_internals.is_plain(out) or (out.is_inference() and not torch.is_inference_mode_enabled()):
            return False
        shape, strides = self.out_shape, self.out_strides
        if (out.dtype, out.device, out.shape) != (first.dtype, first.device, shape):
            return False
        return all(size == 1 or a == b for size, a, b in zip(shape, out.stride(), strides, strict=True))

    def _may_share(self, x: Tensor, out: Tensor) -> bool:
        """An elementwise kernel reads each element before it writes that element, and no other."""
        if not self.is_elementwise:
            return False
        return x is out or (x.data_ptr() == out.data_ptr() and x.shape == out.shape and x.stride() == out.stride())


def make_plan(op: Op, tensors: Tensors, options: Options, choose: Chooser) -> Plan | None:
    """The plan for a call on tensors of plain types, or None if our kernels don't cover it."""
    dtype, device = tensors[0].dtype, tensors[0].device
    backend = _backend_covering(op, tensors)
    if backend is None or (arrangement := op.arrange(tensors, options)) is None:
        return None
    model = backend.identify(device)
    choice = choose(dtype, arrangement.shape, model)
    if choice is None:
        return None
    if choice.entry and isinstance(op, Matmul) and op.is_transposed(tensors[1]):
        # Entries are measured on [n, k], and torch's speed on the other layout is nothing like it.
        is_ahead = backend.template(op).trusts_default(op, dtype, arrangement.shape, model)
        choice = replace(choice, uses_torch=not is_ahead)
    problem = Problem(op.name, dtype_name(dtype), arrangement.shape)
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
    if launch and arrangement.gather:
        launch = _after_gathering(launch, arrangement.gather)
    plan = Plan(
        kind=(len(tensors), chosen_mode.get(), options),
        fits=torch_internals.guard_for(*tensors),
        options=options,
        mode=chosen_mode.get(),
        problem=problem,
        choice=choice,
        out_shape=arrangement.out_shape,
        out_strides=arrangement.out_strides,
        is_elementwise=isinstance(arrangement.geometry, Walk),
        has_gradients=any(x.requires_grad for x in tensors),
        allocate=backend.allocator(arrangement.out_shape, arrangement.out_strides, dtype, device),
        launch=launch,
    )
    collector.hide(plan, problem, choice, choice.config)
    collector.hide_callables(plan.fits, plan.allocate, launch)
    return plan


def _backend_covering(op: Op, tensors: Tensors) -> Backend | None:
    dtype, device = tensors[0].dtype, tensors[0].device
    if dtype not in DTYPES or torch_internals.is_intercepted():
        return None
    for x in tensors:
        if not (x.dtype == dtype and x.device == device and torch_internals.is_plain(x) and x.numel()):
            return None
    backend = backends.backend_for(device)
    if backend is None or op.family not in backend.templates:
        return None
    return None if op.follows_autocast() and torch.is_autocast_enabled(device.type) else backend


def _after_gathering(launch: Launch, gather: Callable[[Tensors], Tensors]) -> Launch:
    def gather_and_launch(out: Tensor, tensors: Tensors, scalars: Scalars) -> None:
        launch(out, gather(tensors), scalars)

    return gather_and_launch


def _overlap(x: Tensor, out: Tensor) -> bool:
    """Whether the memory between the first and last elements of `x` meets the dense `out`."""
    start, out_start = x.data_ptr(), out.data_ptr()
    if start >= out_start:
        return start < out_start + out.nbytes
    if x.is_contiguous():
        return out_start < start + x.nbytes
    last = sum(map(math.prod, zip((size - 1 for size in x.shape), x.stride(), strict=True)))
    return out_start < start + (last + 1) * x.itemsize
