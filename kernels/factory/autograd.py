"""Which eager calls are worth an autograd node of ours, and giving them one."""

import math
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from foretune.kernels import backends
from foretune.kernels.configs.lookup import choose
from foretune.kernels.factory import node
from foretune.kernels.factory.plan import Plan, gain_us
from foretune.kernels.observe import hook
from foretune.kernels.ops import Op, Scalars
from foretune.kernels.ops.base import NodeAdjustments, Rule, Run
from foretune.kernels.ops.geometry import Tensors, as_tuple
from foretune.kernels.problem import Problem
from foretune.kernels.torch_internals import is_saving_hooked, viewed_tensor

_NODE_US = 50
"""What a node written in Python costs more than torch's, over both passes."""


def takes(op: Op, plan: Plan, tensors: Tensors) -> bool:
    """Whether a call that has a launch, needs a gradient and allocates its result should go through `call`."""
    if op.rule is None:
        return False
    if plan.choice.source == "explicit":
        return True
    if plan.earns_node is None:
        plan.earns_node = _earns_its_node(op, op.rule, plan, tensors)
    # A checkpoint runs the call again, maybe under another mode, and expects the same tensors to be saved. Only
    # torch, which every mode allows, is sure to do that.
    return plan.earns_node and not is_saving_hooked()


def call(op: Op, plan: Plan, run: Run, adjustments: NodeAdjustments, tensors: Tensors, scalars: Scalars) -> Any:
    """Do a call so that its backward pass is ours, with its calls done by `run`."""
    rule, launch = op.rule, plan.launch
    assert rule is not None
    assert launch is not None
    # An explicit config runs under any mode, so a call that it leads to mustn't be refused as untuned.
    mode = "tuned" if plan.choice.source == "explicit" else plan.mode
    job = node.Job(op, rule, scalars, plan.options, run, mode, adjustments)
    operands = rule.operands(tensors)
    # The first operand is a view of the first tensor, or the dense copy that the launch would otherwise make again.
    result, inputs = plan.allocate(), (operands[0], *tensors[1:])
    if rule.saves_result:
        launch(result, inputs, scalars)
    attached = node.attach(job, lambda: result, operands)
    # Torch saves inputs before it computes. A checkpoint's second run stops at its last save, and so skips that work.
    if not rule.saves_result:
        launch(result, inputs, scalars)
    return attached


def note_backward(op: Op, plan: Plan, tensors: Tensors, results: Any) -> None:
    """When torch's node for the first of `results` runs, tell the recorder the problems that ours would have met.

    Otherwise they would never be tuned, and a call that only their entries make worth our node would stay torch's.
    """
    # The node of a view is dropped if the view is changed in place.
    result = as_tuple(results)[0]
    rule, torchs = op.rule, viewed_tensor(result).grad_fn
    if rule is None or torchs is None or plan.choice.source == "explicit" or is_saving_hooked():
        return
    problems = [
        Problem(each.name, plan.problem.dtype, shape)
        for each, shape in rule.problems(tensors, plan.options, result, plan.problem.shape)
    ]

    def note(grads: tuple[Tensor | None, ...]) -> None:
        if not is_dynamo_compiling() and grads[0] is not None:
            hook.note(problems)

    torchs.register_prehook(note)


def _earns_its_node(op: Op, rule: Rule, plan: Plan, tensors: Tensors) -> bool:
    """By the timings of both passes. A fixed size decides only where the forward call has none."""
    first, shape, entry = tensors[0], plan.problem.shape, plan.choice.entry
    least, gain = _least_size(rule, plan.problem.dtype, first.is_cpu), gain_us(plan.choice, shape)
    # On a GPU the entries time the device, and a node's cost is the host's.
    if least == 0 or (not first.is_cpu and math.prod(shape) >= least):
        return True
    if gain is None or entry is None or not op.variant_for(tensors).shares_verdict_with(entry.problem.op):
        return math.prod(shape) >= least
    model = backends.require_backend(first.device).identify(first.device)
    output = plan.outputs[0]
    result = first.new_empty_strided(output.shape, output.strides, device="meta")
    backward = 0.0
    for each, size in rule.problems(tensors, plan.options, result, shape):
        choice = choose(each, first.dtype, size, model)
        if choice.entry is None:  # Strict mode would refuse this call, so a gain elsewhere mustn't lead to it.
            return gain > _NODE_US
        if each in rule.extra_ops:
            backward -= (choice.entry.time_us or 0) * math.prod(size) / math.prod(choice.entry.problem.shape)
        elif each.shares_verdict_with(choice.entry.problem.op):
            backward += gain_us(choice, size) or 0
    return gain + backward > _NODE_US


def _least_size(rule: Rule, dtype: str, on_cpu: bool) -> float:
    return rule.least_size(dtype != "float32", on_cpu)
