"""Which eager calls are worth an autograd node of ours, and giving them one."""

import functools
import math

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from foretune.kernels.config import Problem
from foretune.kernels.factory import node
from foretune.kernels.factory.gradients import Run, rule_of
from foretune.kernels.factory.plan import Plan
from foretune.kernels.observe import hook
from foretune.kernels.ops import Op, Scalars
from foretune.kernels.ops.activations import ACTIVATIONS
from foretune.kernels.ops.geometry import Tensors
from foretune.kernels.ops.pointwise import Biased, Elementwise, Gated
from foretune.kernels.torch_internals import is_saving_hooked, viewed_tensor

_NODE_US = 50
"""What a node written in Python costs more than torch's, over both passes."""

# With no timings on file, these are the sizes (the product of a problem's shape) from which a CPU kernel earns
# that back. Ops that only move float32 memory gain too little at any size.
_SIZE_FOR_GATED = 2**13
_SIZE_FOR_SLOW_FUNCTIONS = 2**15
_SIZE_FOR_QUICK_FUNCTIONS = 2**17
_SIZE_FOR_HALF_ARITHMETIC = 2**20
_SIZE_FOR_HALF_PRODUCTS = 2**17
# On a GPU the node's cost is the host's, and is hidden only behind a kernel that runs as long.
_SIZE_FOR_GPUS = 2**23
_SIZE_FOR_GPU_PRODUCTS = 2**33

# By how torch does them.
_SLOW_FUNCTIONS = frozenset({"exp", "expm1", "log", "log1p", "tanh"})
_QUICK_FUNCTIONS = frozenset({"erf", "sigmoid", "normal_cdf"})


def takes(op: Op, plan: Plan, first: Tensor) -> bool:
    """Whether a call that allocates its result should go through `call`, and not to torch."""
    if not (plan.has_gradients and torch.is_grad_enabled()):
        return False
    if plan.choice.source == "explicit":
        return plan.launch is not None and rule_of(op) is not None
    # A checkpoint runs the call again, maybe under another mode, and expects the same tensors to be saved. Only
    # torch, which every mode allows, is sure to do that.
    return plan.launch is not None and _earns_its_node(op, plan, first.is_cpu) and not is_saving_hooked()


def call(op: Op, plan: Plan, run: Run, tensors: Tensors, scalars: Scalars) -> Tensor:
    """Do a call so that its backward pass is ours, with its calls done by `run`."""
    rule, launch = rule_of(op), plan.launch
    assert rule is not None
    assert launch is not None
    # An explicit config runs under any mode, so a call that it leads to mustn't be refused as untuned.
    job = node.Job(op, rule, scalars, plan.options, run, "tuned" if plan.choice.source == "explicit" else plan.mode)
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


def note_backward(op: Op, plan: Plan, tensors: Tensors, result: Tensor) -> None:
    """When torch's node for `result` runs, tell the recorder the problems that ours would have met.

    Otherwise they would never be tuned, and a call that only their entries make worth our node would stay torch's.
    """
    # The node of a view is dropped if the view is changed in place.
    rule, torchs = rule_of(op), viewed_tensor(result).grad_fn
    if rule is None or torchs is None or plan.choice.source == "explicit" or is_saving_hooked():
        return
    problems = [
        Problem(each.name, plan.problem.dtype, shape)
        for each, shape in rule.problems(tensors, result, plan.problem.shape)
    ]

    def note(grads: tuple[Tensor | None, ...]) -> None:
        if not is_dynamo_compiling() and grads[0] is not None:
            hook.note(problems)

    torchs.register_prehook(note)


def _earns_its_node(op: Op, plan: Plan, on_cpu: bool) -> bool:
    size, entry = math.prod(plan.problem.shape), plan.choice.entry
    if size >= _least_size(op, plan.problem.dtype, on_cpu):
        return True
    if not (entry and entry.torch_us and entry.time_us):
        return False
    gain_us = (entry.torch_us - entry.time_us) * size / math.prod(entry.problem.shape)
    return gain_us > _NODE_US and rule_of(op) is not None


@functools.cache
def _least_size(op: Op, dtype: str, on_cpu: bool) -> float:
    is_half = dtype != "float32"
    if rule_of(op) is None or not (isinstance(op, Elementwise) or op.family == "matmul"):
        return math.inf
    if not isinstance(op, Elementwise):
        return _SIZE_FOR_GPU_PRODUCTS if not on_cpu else _SIZE_FOR_HALF_PRODUCTS if is_half else math.inf
    # Where torch's gradient can be NaN and ours isn't, size mustn't decide: a user's expression may have an
    # infinity on the side not taken, and torch's tanh form of gelu overflows from 2e19 on.
    activation = op.activation if isinstance(op, Biased | Gated) else op
    if not (op.vetted or isinstance(op, Gated)) or activation is ACTIVATIONS["gelu_tanh"]:
        return 0
    if not on_cpu:
        return _SIZE_FOR_GPUS
    if isinstance(op, Gated):
        return _SIZE_FOR_GATED
    kinds = {step.kind for step in op.program.steps}
    if kinds & _SLOW_FUNCTIONS:
        return _SIZE_FOR_SLOW_FUNCTIONS
    if kinds & _QUICK_FUNCTIONS:
        return _SIZE_FOR_QUICK_FUNCTIONS
    return _SIZE_FOR_HALF_ARITHMETIC if is_half else math.inf
