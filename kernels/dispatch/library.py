"""The built-in ops as `torch.ops.foretune.*`, for graphs. An eager call never passes through them.

`factory.graphs` decides which calls a compiled graph keeps. With no gradients in play, those are the `inference`
overloads, which skip autograd's Python kernel.
"""

import contextlib
import functools
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from foretune.kernels import torch_internals
from foretune.kernels.compiler_internals import when_inductor_is_imported
from foretune.kernels.factory import graphs, node
from foretune.kernels.factory.call_site import CallSite, run_shared
from foretune.kernels.inductor.lowering import lower_product
from foretune.kernels.modes import chosen_mode
from foretune.kernels.observe import hook
from foretune.kernels.ops import FORWARD_OPS, GRAPH_OPS, Call, Op, Options, Scalars
from foretune.kernels.ops.geometry import Tensors
from foretune.kernels.ops.matmul import Matmul
from foretune.kernels.torch_internals import never_compiled_alone

_library = torch.library.Library("foretune", "DEF")


def _bind(op: Op, arguments: tuple[Any, ...]) -> Call:
    """The dispatcher passes everything by position."""
    return op.bind(**dict(zip(op.parameters.signature.parameters, arguments, strict=False)))


@never_compiled_alone
def _run(op: Op, *arguments: Any) -> Any:
    call = _bind(op, arguments)
    # Gradients are the dispatcher's job here. A graph relies on the strides, so they mustn't depend on whether
    # a kernel or torch did the call.
    with torch.no_grad():
        return _row_major(run_shared(op, call.tensors, call.scalars, call.options))


@never_compiled_alone
def _by_reference(op: Op, *arguments: Any) -> Any:
    call = _bind(op, arguments)
    return _row_major(op.reference(*call.tensors, *call.scalars, *call.options))


def _row_major(results: Any) -> Any:
    return tuple(x.contiguous() for x in results) if isinstance(results, tuple) else results.contiguous()


def _run_in_graph(op: Op, tensors: Tensors, *rest: Any) -> Any:
    """Do a call of a backward pass, so that a graph keeps it if it could keep that op's forward calls."""
    return (
        getattr(torch.ops.foretune, op.graph_name).default(*tensors)
        if op.graph_name
        else run_shared(op, tensors, *rest)
    )


@never_compiled_alone
def _with_autograd(op: Op, name: str, *arguments: Any) -> Any:
    # Not `torch.library.register_autograd`, which drops tangents silently and fails under `torch.func.grad`.
    def without_autograd() -> Any:
        with torch_internals.below_autograd():
            return getattr(torch.ops.foretune, name).default(*arguments)

    if torch_internals.is_transformed():
        return _by_reference(op, *arguments)
    backward, call = op.backward, _bind(op, arguments)
    needs_node = torch.is_grad_enabled() and any(x.requires_grad for x in call.tensors)
    is_checkpointed = backward and backward.is_known_to_checkpoints and torch_internals.is_saving_hooked()
    if not (needs_node or is_checkpointed):
        return without_autograd()
    if not (backward and op.covers(call.tensors, call.options)):
        return _by_reference(op, *arguments)
    operands = backward.operands(call.tensors)
    torchs = backward.as_torchs_op(call.tensors, operands) if is_checkpointed else None
    with torch_internals.shown_to_checkpoints_as(*torchs) if torchs else contextlib.nullcontext():
        if not needs_node:
            return without_autograd()
        adjustments = backward.adjustments(op, call.tensors, call.options)
        job = node.Job(op, backward, call.scalars, call.options, _run_in_graph, chosen_mode.get(), adjustments)
        return node.attach(job, without_autograd, operands)


def _register(name: str, op: Op) -> None:
    _library.define(name + op.parameters.schema())
    _library.impl(name, functools.partial(_run, op), "CompositeExplicitAutograd")
    _library.impl(name, functools.partial(_with_autograd, op, name), "Autograd")
    # Fake tensors use the meta kernel. `register_fake` would add only a walk of the stack to every import.
    _library.impl(name, lambda *arguments: _row_major(op.on_meta(_bind(op, arguments))), "Meta")
    for key in ["FuncTorchBatchedDecomposition", *["AutocastCPU", "AutocastCUDA"] * op.autocasts]:
        _library.impl(name, functools.partial(_by_reference, op), key)


class _GraphSite(CallSite):
    def __init__(self, op: Op) -> None:
        super().__init__(op, graphs.choose_in_graph)
        graphs.on_new_files.append(self.forget_plans)

    @never_compiled_alone
    def into(self, *tensors: Tensor, out: Tensor) -> None:
        """Do a call of Inductor's code, whose tensors are plain, and whose `out` is dense and its own."""
        plan = self._recent
        if plan and plan.launch and not hook.active and plan.form.mode == chosen_mode.get() and plan.fits(*tensors):
            plan.launch(out, tensors, ())
        else:
            out.copy_(self.call(tensors))

    def by_torch(self, tensors: Tensors, scalars: Scalars, options: Options) -> Any:
        """With the strides that the graph was built for."""
        result = super().by_torch(tensors, scalars, options)
        if not self.op.is_opaque:
            return result.contiguous()
        like = self.op.on_meta(Call(tensors, scalars, options))
        return result if like.stride() == result.stride() else like.copy_(result)


def _register_for_inference(name: str, op: Op) -> None:
    overload, call = f"{name}.inference", op.parameters.forwarding(name, _GraphSite(op).call)
    run = never_compiled_alone((lambda x: call(x).contiguous()) if op.is_local else call)
    on_meta = (lambda *args: op.on_meta(op.bind(*args))) if op.is_opaque else functools.partial(_by_reference, op)
    _library.define(overload + op.parameters.schema())
    _library.impl(overload, run, "CPU")
    _library.impl(overload, torch.library.fallthrough_kernel, "Autograd")
    _library.impl(overload, on_meta, "Meta")
    # The way through the dispatcher and back to Python takes longer than reading a small layer's weight.
    overloads = getattr(torch.ops.foretune, name)
    torch_internals.bypass_dispatcher(overloads.inference, run)
    if isinstance(op, Matmul):
        # Graphs in Inductor's cache on disk name this. Each layout has a site, whose last plan then fits.
        overloads.into = defaultdict(lambda: _GraphSite(op).into)
        table = f"torch.ops.foretune.{name}.into"
        when_inductor_is_imported(lambda: lower_product(overloads.inference, table, op.transposed))


for _name, _op in ({op.name: op for op in FORWARD_OPS} | GRAPH_OPS).items():
    _register(_name, _op)
    if _op.graph_name:
        _register_for_inference(_name, _op)
