"""The built-in ops as `torch.ops.foretune.*`, for graphs. An eager call never passes through them.

`factory.graphs` decides which calls a compiled graph keeps. With no gradients in play, those are the `inference`
overloads, which skip autograd's Python kernel.
"""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor

from foretune.kernels import torch_internals
from foretune.kernels.factory import graphs, node
from foretune.kernels.factory.call_site import CallSite, run_shared
from foretune.kernels.modes import chosen_mode
from foretune.kernels.ops import Op, all_ops, matmul
from foretune.kernels.ops.base import Rule
from foretune.kernels.ops.geometry import Tensors
from foretune.kernels.torch_internals import never_compiled_alone

_library = torch.library.Library("foretune", "DEF")


def _linear(*tensors: Tensor | None) -> Any:
    return torch.ops.foretune.linear.default(*tensors)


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


def _run_in_graph(op: Op, tensors: Tensors, *rest: Any) -> Any:
    return _linear(*tensors) if op is matmul.linear else run_shared(op, tensors, *rest)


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
        adjustments = rule.adjustments(op, call.tensors, call.options)
        job = node.Job(op, rule, call.scalars, call.options, _run_in_graph, chosen_mode.get(), adjustments)
        return node.attach(job, functools.partial(_without_autograd, op, arguments), operands)


def _without_autograd(op: Op, arguments: tuple[Any, ...]) -> Any:
    with torch_internals.below_autograd():
        if op is matmul.linear_in_out:
            return _linear(arguments[0], arguments[1].t(), *arguments[2:])
        return getattr(torch.ops.foretune, op.name).default(*arguments)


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


def _register_for_inference(name: str, op: Op) -> None:
    site, overload = CallSite(op, graphs.choose_in_graph), f"{name}.inference"
    graphs.on_new_files.append(site.forget_plans)

    @never_compiled_alone
    def run(*tensors: Tensor) -> Any:
        # The dispatcher leaves out a bias that is None.
        return site.call(tensors).contiguous()

    _library.define(overload + (op.schema() if op is matmul.linear else "(Tensor input) -> Tensor"))
    _library.impl(overload, run, "CPU")
    _library.impl(overload, torch.library.fallthrough_kernel, "Autograd")
    _library.impl(overload, functools.partial(_by_reference, op), "Meta")


for _op in all_ops():
    if _op.rule:
        _register(_op, _op.rule)

for _name, _op in graphs.CANDIDATES.items():
    if _op is not matmul.linear_in_out:
        _register_for_inference(_name, _op)

if _rule := matmul.linear_in_out.rule:
    _library.define("linear.in_out(Tensor input, Tensor weight, Tensor? bias=None) -> Tensor")
    _library.impl(
        "linear.in_out", functools.partial(_with_autograd, matmul.linear_in_out, _rule), "CompositeImplicitAutograd"
    )
