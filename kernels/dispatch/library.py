"""The built-in ops as `torch.ops.foretune.*`, for graphs. An eager call never passes through them.

Under `torch.compile` an op is normally traced as its torch reference, which the compiler can fuse with its
neighbours. Only `linear` stays opaque, and only where our kernel is known to be far ahead of torch's.
"""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor

from foretune.kernels import backends, torch_internals
from foretune.kernels.factory import node
from foretune.kernels.factory.call_site import run_shared
from foretune.kernels.modes import chosen_mode
from foretune.kernels.ops import Op, Options, Scalars, all_ops, matmul
from foretune.kernels.ops.base import Rule
from foretune.kernels.ops.geometry import Tensors
from foretune.kernels.ops.registry import ASIDE
from foretune.kernels.torch_internals import never_compiled_alone

# With a smaller weight, a product may take less time than the step from the graph to Python and back.
_LEAST_WEIGHT = 2**15
# Sizes may be symbolic, so this problem stands for all.
_TYPICAL_PRODUCT = (128, 256, 256)

_library = torch.library.Library("foretune", "DEF")


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Our linear as one node of a graph. Its config is looked up when the graph runs."""
    result: Tensor = torch.ops.foretune.linear.default(input, weight, bias)
    return result


def linear_in_out(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`linear` for an [in, out] weight. It differs only in what is saved, and is `linear` once it is differentiated."""
    result: Tensor = torch.ops.foretune.linear.in_out(input, weight, bias)
    return result


def graph_gains_by_linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether the call that is being compiled should be `linear`, and not torch's."""
    # An exported program must run where Foretune isn't installed.
    if torch.compiler.is_exporting() or torch_internals.is_transformed() or torch.is_autocast_enabled("cpu"):
        return False
    for x in (input, weight) if bias is None else (input, weight, bias):
        if type(x) not in torch_internals.PLAIN_TYPES or x.layout != torch.strided or x.is_nested:
            return False
        if x.dtype != input.dtype or x.device.type != "cpu":
            return False
    return weight.dim() == 2 and _is_far_ahead(input.dtype) and weight.numel() >= _LEAST_WEIGHT


@torch_internals.constant_when_compiled
def _is_far_ahead(dtype: torch.dtype) -> bool:
    """In float32 the vendor's library is close enough that fusing around it is worth more."""
    device = torch.device("cpu")
    backend = backends.backend_for(device)
    if dtype not in (torch.float16, torch.bfloat16) or not backend or "matmul" not in backend.templates:
        return False
    template = backend.template(matmul.linear)
    return template.trusts_default(matmul.linear, dtype, _TYPICAL_PRODUCT, backend.identify(device))


@never_compiled_alone
def _run(op: Op, *arguments: Any) -> Any:
    call = op.bind(*arguments)
    # Gradients are the dispatcher's job here. A graph relies on the strides, so they mustn't depend on whether
    # a kernel or torch did the call.
    with torch.no_grad():
        return _row_major(run_shared(op, call.tensors, call.scalars, call.options))


@never_compiled_alone
def _by_reference(op: Op, *arguments: Any) -> Any:
    call = op.bind(*arguments)
    return _row_major(op.reference(*call.tensors, *call.scalars, *call.options))


def _row_major(results: Any) -> Any:
    return tuple(x.contiguous() for x in results) if isinstance(results, tuple) else results.contiguous()


def _run_in_graph(op: Op, tensors: Tensors, scalars: Scalars, options: Options) -> Any:
    return linear(*tensors) if op is matmul.linear else run_shared(op, tensors, scalars, options)


@never_compiled_alone
def _with_autograd(op: Op, rule: Rule, *arguments: Any) -> Any:
    # Not `torch.library.register_autograd`, which drops tangents silently and fails under `torch.func.grad`.
    if torch_internals.is_transformed():
        return _by_reference(op, *arguments)
    needs_node = torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in arguments)
    is_checkpointed = rule.is_known_to_checkpoints and torch_internals.is_saving_hooked()
    if not (needs_node or is_checkpointed):
        return _without_autograd(op, arguments)
    call = op.bind(*arguments)
    if not op.covers(call.tensors, call.options):
        return _by_reference(op, *arguments)
    operands = rule.operands(call.tensors)
    torchs = rule.as_torchs_op(call.tensors, operands) if is_checkpointed else None
    with torch_internals.shown_to_checkpoints_as(*torchs) if torchs else contextlib.nullcontext():
        if not needs_node:
            return _without_autograd(op, arguments)
        job = node.Job(op, rule, call.scalars, call.options, _run_in_graph, chosen_mode.get())
        return node.attach(job, functools.partial(_without_autograd, op, arguments), operands)


def _without_autograd(op: Op, arguments: tuple[Any, ...]) -> Any:
    with torch_internals.below_autograd():
        if op is matmul.linear_in_out:
            return linear(arguments[0], arguments[1].t(), *arguments[2:])
        # An op may have given its name to one of the user's since it was registered.
        return getattr(torch.ops.foretune, op.name.removeprefix(ASIDE)).default(*arguments)


def _register(op: Op, rule: Rule) -> None:
    _library.define(op.name + op.schema())
    _library.impl(op.name, functools.partial(_run, op), "CompositeExplicitAutograd")
    _library.impl(op.name, functools.partial(_with_autograd, op, rule), "Autograd")
    # Fake tensors use the meta kernel. `register_fake` would add only a walk of the stack to every import.
    _library.impl(op.name, lambda *arguments: _row_major(op.on_meta(op.bind(*arguments))), "Meta")
    keys = ["FuncTorchBatchedDecomposition"]
    if op.autocasts:
        keys += ["AutocastCPU", "AutocastCUDA"]
    for key in keys:
        _library.impl(op.name, functools.partial(_by_reference, op), key)


for _op in all_ops():
    if _op.rule:
        _register(_op, _op.rule)

if _rule := matmul.linear_in_out.rule:
    _library.define("linear.in_out(Tensor input, Tensor weight, Tensor? bias) -> Tensor")
    _library.impl(
        "linear.in_out", functools.partial(_with_autograd, matmul.linear_in_out, _rule), "CompositeImplicitAutograd"
    )
