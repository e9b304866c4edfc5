"""Which eager calls are worth an autograd node of ours, and giving them one."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from foretune.kernels.config import DeviceModel, Shape
from foretune.kernels.configs.entry import Entry
from foretune.kernels.configs.lookup import Choice, choose
from foretune.kernels.configs.workload import BackwardPass
from foretune.kernels.dtypes import dtype_name, parse_dtype
from foretune.kernels.factory import node
from foretune.kernels.factory.plan import Plan
from foretune.kernels.observe import hook
from foretune.kernels.ops import Op, Scalars, get_op
from foretune.kernels.ops.base import Backward, NodeAdjustments, Run
from foretune.kernels.ops.geometry import Tensors, as_tuple
from foretune.kernels.problem import Problem
from foretune.kernels.torch_internals import is_saving_hooked, viewed_tensor

NODE_US = 50
"""What a node written in Python costs more than torch's, over both passes."""


def takes(plan: Plan, tensors: Tensors) -> bool:
    """Whether a call that has a launch, needs a gradient and allocates its result should go through `call`."""
    if plan.earns_node is None:
        plan.earns_node = earns_node(plan.variant, plan.problem, plan.choice, _problems(plan, tensors), plan.form.model)
    # A checkpoint runs the call again, maybe under another mode, and expects the same tensors to be saved. Only
    # torch, which every mode allows, is sure to do that.
    return plan.earns_node and (plan.choice.source == "explicit" or not is_saving_hooked())


def call(plan: Plan, run: Run, adjustments: NodeAdjustments, tensors: Tensors, scalars: Scalars) -> Any:
    """Do a call so that its backward pass is ours, with its calls done by `run`."""
    form, backward, launch = plan.form, plan.form.op.backward, plan.launch
    assert backward is not None
    assert launch is not None
    # An explicit config runs under any mode, so a call that it leads to mustn't be refused as untuned.
    mode = "tuned" if plan.choice.source == "explicit" else form.mode
    job = node.Job(form.op, backward, scalars, form.options, run, mode, adjustments)
    operands = backward.operands(tensors)
    # The first operand is a view of the first tensor, or the dense copy that the launch would otherwise make again.
    result, inputs = plan.allocate(), (operands[0], *tensors[1:])
    if backward.saves_result:
        launch(result, inputs, scalars)
    attached = node.attach(job, lambda: result, operands)
    # Torch saves inputs before it computes. A checkpoint's second run stops at its last save, and so skips that work.
    if not backward.saves_result:
        launch(result, inputs, scalars)
    return attached


def backward_pass(plan: Plan, tensors: Tensors) -> BackwardPass:
    """For a call that needs a gradient and allocates its result."""
    return "torch" if plan.form.op.backward is None or is_saving_hooked() else _problems(plan, tensors)


def _problems(plan: Plan, tensors: Tensors) -> tuple[Problem, ...]:
    form = plan.form
    if plan.backward is None and form.op.backward:
        shape, strides, _ = plan.outputs(tensors)[0]
        result = tensors[0].new_empty_strided(shape, strides, device="meta")
        calls = form.op.backward.problems(tensors, form.options, result, plan.shape)
        plan.backward = tuple([Problem(op.name, dtype_name(form.dtype), size) for op, size in calls])
    return plan.backward or ()


def note_backward(problems: Sequence[Problem], results: Any) -> None:
    """When torch's node for the first of `results` runs, tell the recorder the problems that ours would have met.

    Otherwise they would never be tuned, and a call that only their entries make worth our node would stay torch's.
    """

    def note(grads: tuple[Tensor | None, ...]) -> None:
        if not is_dynamo_compiling() and grads[0] is not None:
            hook.note(problems)

    # The node of a view is dropped if the view is changed in place.
    if torchs := viewed_tensor(as_tuple(results)[0]).grad_fn:
        torchs.register_prehook(note)


def time_us(entry: Entry, shape: Shape) -> float:
    """What our kernel takes at `shape`, in proportion to its entry."""
    return (entry.time_us or 0) * math.prod(shape) / math.prod(entry.problem.shape)


def gain_us(choice: Choice, shape: Shape) -> float | None:
    """What a call of `shape` saves over torch's, in proportion to its entry. None if nothing was timed."""
    entry = choice.entry
    if not (entry and entry.torch_us and entry.time_us):
        return None
    return 0 if choice.uses_torch else (entry.torch_us / entry.time_us - 1) * time_us(entry, shape)


def earns_node(op: Op, problem: Problem, choice: Choice, problems: Sequence[Problem], model: DeviceModel) -> bool:
    """By the timings of a call and of its backward `problems`. A fixed size decides only where the call has none."""
    entry, dtype, on_cpu = choice.entry, parse_dtype(problem.dtype), model.backend == "cpu"
    if (backward := (op.variant_of or op).backward) is None or choice.source == "explicit":
        return backward is not None
    least, gain = _least_size(backward, dtype, on_cpu), gain_us(choice, problem.shape)
    is_large = math.prod(problem.shape) >= least
    # On a GPU the entries time the device, and a node's cost is the host's.
    if least == 0 or (is_large and not on_cpu):
        return True
    if gain is None or entry is None or not op.shares_verdict_with(entry.problem.op):
        return is_large
    total = gain
    for each in problems:
        other, size = get_op(each.op), each.shape
        choice = choose(other, dtype, size, model)
        if choice.entry is None:  # Strict mode would refuse this call, so a gain elsewhere mustn't lead to it.
            return gain > NODE_US
        if other in backward.extra_ops:
            total -= time_us(choice.entry, size)
        elif other.shares_verdict_with(choice.entry.problem.op):
            total += gain_us(choice, size) or 0
    return total > NODE_US


def _least_size(backward: Backward, dtype: torch.dtype, on_cpu: bool) -> float:
    return backward.least_size(dtype != torch.float32, on_cpu)
