"""The decisions about a call, each made once: a `CallForm` has those that hold at every size, and a `Plan` the rest.

A program may make thousands of plans. Each holds few objects of its own, since the cycle collector pauses the program
whenever long-lived objects have grown by a quarter.
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from foretune.kernels import backends
from foretune.kernels.backends.base import Backend, Template
from foretune.kernels.config import DeviceModel, Shape
from foretune.kernels.configs.lookup import Choice
from foretune.kernels.dtypes import DTYPES, dtype_name
from foretune.kernels.errors import CompileError, UnknownTritonError, warn, warn_once
from foretune.kernels.observe import hook
from foretune.kernels.ops import Op, Options
from foretune.kernels.ops.geometry import Arrangement, Launch, Output, Tensors
from foretune.kernels.problem import Problem
from foretune.kernels.torch_internals import guard_for, is_intercepted, is_plain, is_strided

Chooser = Callable[[Op, torch.dtype, Shape, DeviceModel], Choice | None]
"""Gives a problem's config, or None to leave the call to torch."""

FormKey = tuple[int, str | None, Options]
"""A call's number of tensors, chosen mode and options, to be compared in one step."""


class CallForm:
    """What calls of an op have in common if they differ only in sizes and strides."""

    def __init__(self, op: Op, tensors: Tensors, key: FormKey, backend: Backend) -> None:
        self.op, self.key = op, key
        _, self.mode, self.options = key
        self.fits = guard_for(*tensors, any_size=True)
        self.dtype, self.device = tensors[0].dtype, tensors[0].device
        self.has_gradients = True in [x.requires_grad for x in tensors]
        self.backend, self.model = backend, backend.identify(self.device)
        self.template: Template[Any, Any] = backend.template(op)


@dataclass(slots=True)
class Plan:
    """How to run the calls of one form for whose tensors `fits` holds."""

    form: CallForm
    fits: Callable[..., bool]
    variant: Op
    shape: Shape
    choice: Choice
    launch: Launch | None = None
    """None where the call goes to torch."""
    allocate: Any = None
    """Makes a launch's output, or a tuple of several."""
    older: "Plan | None" = None
    """The next plan to try for tensors of the same shapes, and `depth` counts those."""
    depth: int = 0
    earns_node: bool | None = None
    """Whether a call that needs a gradient is worth a node of ours. None until one has asked."""
    backward: tuple[Problem, ...] | None = None
    """What that node would solve. None until a call has asked."""
    _outputs: tuple[Output, ...] = ()
    _fits_out: Callable[..., bool] | None = None
    _works_in_place: bool = False

    @property
    def problem(self) -> Problem:
        return Problem(self.variant.name, dtype_name(self.form.dtype), self.shape)

    def outputs(self, tensors: Tensors) -> tuple[Output, ...]:
        """The layouts of the results. Few calls ask, so they are found again and not kept from the start."""
        if not self._outputs and (arrangement := self.form.op.arrange(tensors, self.form.options)):
            self._outputs = arrangement.outputs
        return self._outputs

    def writes_to(self, out: Any, tensors: Tensors) -> bool:
        """Whether the kernel may write straight into `out`."""
        # `fits` has vouched for such a tensor, so the answer is the same in every call.
        is_only_input = out is tensors[0] and len(tensors) == 1
        if is_only_input and self._works_in_place:
            return True
        outputs = self._outputs or self.outputs(tensors)
        outs = out if len(outputs) > 1 and type(out) is tuple else (out,)
        for x in outs:
            if len(outs) != len(outputs) or not is_strided(x):
                return False
        if not (self._fits_out and self._fits_out(*outs)):
            if not all(map(self._is_like, outs, outputs)):
                return False
            self._fits_out = guard_for(*outs)
        if len(outs) > 1:
            pairs = *itertools.product(tensors, outs), *itertools.combinations(outs, 2)
            return not any(itertools.starmap(_overlap, pairs))
        for x in tensors:
            if _overlap(x, out) and not self._may_overwrite(x, out):
                return False
        self._works_in_place |= is_only_input
        return True

    def _is_like(self, out: Tensor, output: Output) -> bool:
        # Torch has the error for writing to an inference tensor outside inference mode.
        if not is_plain(out) or (out.is_inference() and not torch.is_inference_mode_enabled()):
            return False
        if (out.dtype, out.device, out.shape) != (output.dtype or self.form.dtype, self.form.device, output.shape):
            return False
        return all(size == 1 or a == b for size, a, b in zip(output.shape, out.stride(), output.strides, strict=True))

    def _may_overwrite(self, x: Tensor, out: Tensor) -> bool:
        """Only a kernel that never reads an element after it has written that element may."""
        is_same = x is out or (x.data_ptr() == out.data_ptr() and x.shape == out.shape and x.stride() == out.stride())
        return is_same and (self.form.op.is_local or self.form.op.works_in_place)


def make_form(op: Op, tensors: Tensors, key: FormKey) -> CallForm | None:
    """The form of a call on strided tensors, or None if our kernels cover no call like it."""
    dtype, device = tensors[0].dtype, tensors[0].device
    if dtype not in DTYPES or is_intercepted() or not op.takes_dtypes(tensors):
        return None
    for x in tensors:
        if not (x.device == device and is_plain(x)):
            return None
    backend = backends.backend_for(device)
    if backend is None or op.family not in backend.templates:
        return None
    if op.is_cast(device):
        return None
    return CallForm(op, tensors, key, backend)


def make_plan(form: CallForm, tensors: Tensors, choose: Chooser) -> Plan | None:
    """The plan for a call of that form, or None if our kernels don't cover its sizes."""
    op = form.op
    for x in tensors:
        if not x.numel():
            return None
    if (arrangement := op.arrange(tensors, form.options)) is None:
        return None
    variant = op.variant_for(tensors, form.options)
    if (choice := choose(variant, form.dtype, arrangement.shape, form.model)) is None:
        return None
    plan = Plan(form, guard_for(*tensors), variant, arrangement.shape, choice)
    if choice.uses_torch:
        return plan
    try:
        prepare = hook.compiling()(form.template.prepare) if hook.active else form.template.prepare
        launch = prepare(op, form.dtype, choice.config, arrangement.geometry, form.device)
        plan.launch, plan.allocate = arrangement.around(launch), _allocator(form, arrangement)
    except CompileError as error:
        if choice.source == "explicit":
            raise
        if isinstance(error, UnknownTritonError):
            warn_once(f"calls on the GPU go to torch: {error}")
        else:
            warn(f"{op.name} goes to torch: {error}")
    return plan


def _allocator(form: CallForm, arrangement: Arrangement) -> Callable[[], Any]:
    each = []
    for shape, strides, dtype in arrangement.outputs:
        each.append(form.backend.allocator(shape, strides, dtype or form.dtype, form.device))
    return each[0] if len(each) == 1 else functools.partial(_allocate_each, *each)


def _allocate_each(*allocators: Callable[[], Tensor]) -> Tensors:
    return tuple([allocate() for allocate in allocators])


def _overlap(x: Tensor, out: Tensor) -> bool:
    """Whether the memory between the first and last elements of `x` meets the dense `out`."""
    start, out_start = x.data_ptr(), out.data_ptr()
    if start >= out_start:
        return start < out_start + out.nbytes
    if x.is_contiguous():
        return out_start < start + x.nbytes
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return out_start < start + (last + 1) * x.itemsize
