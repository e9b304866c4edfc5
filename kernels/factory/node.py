"""The autograd node of our ops, for eager calls and for `torch.ops.foretune.*` alike."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from foretune.kernels.modes import call_in_mode
from foretune.kernels.ops import Op, Options, Scalars
from foretune.kernels.ops.base import NO_ADJUSTMENTS, Backward, Forward, Gradients, NodeAdjustments, Run
from foretune.kernels.ops.geometry import Tensors, as_tuple
from foretune.kernels.torch_internals import bare_apply, never_compiled_alone, wanted_gradients


class Job(NamedTuple):
    """A call that gets a node."""

    op: Op
    backward: Backward
    scalars: Scalars
    options: Options
    run: Run
    """Does the backward pass's calls."""
    mode: str | None
    """The mode that they run under."""
    adjustments: NodeAdjustments


def attach(job: Job, compute: Callable[[], Any], operands: Tensors) -> Any:
    """The result of `compute()`, with gradients for the call's `Backward.operands`."""
    if job.adjustments is NO_ADJUSTMENTS:
        results: Tensors = _apply((job, compute), *operands)
    else:
        results = _apply((job, compute), *_with_copies(operands, job.adjustments.copied_operands))
        results = _with_copies(results, job.adjustments.copied_results)
    return results[: job.backward.results] if job.backward.results > 1 else results[0]


def _with_copies(tensors: Tensors, positions: tuple[int, ...]) -> Tensors:
    return tuple([x.clone() if position in positions else x for position, x in enumerate(tensors)])


def _snapshots(saved: Sequence[Any], adjustments: NodeAdjustments, operands: Tensors, results: Tensors) -> list[Any]:
    """For each saved tensor a copy or None, or an empty list if none needs a copy."""
    if not (adjustments.snapshot_operands or adjustments.snapshot_results):
        return []
    wanted = {id(operands[position]) for position in adjustments.snapshot_operands}
    wanted |= {id(results[position]) for position in adjustments.snapshot_results}
    return [x.clone() if id(x) in wanted else None for x in saved]


def _as_it_was(x: Tensor, snapshot: Tensor | None) -> Tensor:
    """The values of `snapshot`, if there is one. Second derivatives still flow back to `x`."""
    if snapshot is None:
        return x
    if not (torch.is_grad_enabled() and x.requires_grad):
        return snapshot
    restored = x.clone()
    restored.data = snapshot
    return restored


class ForetuneOp(torch.autograd.Function):
    """Transforms and tangents never reach this: a call under them goes to torch."""

    @staticmethod
    def forward(ctx: Any, task: tuple[Job, Callable[[], Any]], *operands: Tensor) -> Tensors:
        (op, backward, scalars, options, run, mode, adjustments), compute = task
        forward = Forward(op, scalars, options, run, ctx.needs_input_grad[1:], [backward.layout(x) for x in operands])
        results = *as_tuple(compute()), *backward.intermediates(forward, operands)
        saved = backward.save(forward, operands, results)
        ctx.save_for_backward(*saved, *_snapshots(saved, adjustments, operands, results))
        if adjustments.constant_results:
            ctx.mark_non_differentiable(*[results[index] for index in adjustments.constant_results])
        # Zeros in place of an absent gradient would let an optimizer decay weights that took no part.
        ctx.set_materialize_grads(False)
        # As in torch, a node that has saved nothing may be run any number of times. Reading `saved_tensors` may not.
        ctx.job = backward, mode, forward, len(saved), None if [x for x in saved if x is not None] else saved
        return results

    @staticmethod
    @never_compiled_alone
    def backward(ctx: Any, *grads: Tensor | None) -> Gradients:
        backward, mode, (op, scalars, options, run, needs, layouts), count, saved = ctx.job
        if saved is None:
            saved = ctx.saved_tensors
            if len(saved) > count:
                saved = tuple(map(_as_it_was, saved[:count], saved[count:]))
        if not [grad for grad in grads if grad is not None]:
            return (None,) * (1 + len(needs))
        if is_dynamo_compiling():
            # Compiled autograd. Like any compiled graph, it gets torch's ops.
            return None, *backward.gradients(Forward(op, scalars, options, _in_torch, needs, layouts), saved, *grads)
        forward = Forward(op, scalars, options, run, wanted_gradients(ctx, needs), layouts)
        # This may be another thread, or long after the forward call's `with mode(...)`.
        return None, *call_in_mode(mode, backward.gradients, forward, saved, *grads)


_apply = bare_apply(ForetuneOp)


def _in_torch(op: Op, tensors: Tensors, scalars: Scalars, options: Options) -> Any:
    return op.reference(*tensors, *scalars, *options)
