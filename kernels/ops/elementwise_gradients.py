"""The backward pass of an elementwise expression: derived ops, which are elementwise ops like any other."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foretune.kernels.config import Shape
from foretune.kernels.errors import DefinitionError
from foretune.kernels.expression import Program, trace
from foretune.kernels.expression.derivative import gradient
from foretune.kernels.expression.in_torch import evaluate_in_torch
from foretune.kernels.expression.rows import uses_rows
from foretune.kernels.ops.base import Backward, Forward, Gradients, LeastSizes, NodeAdjustments, Op, Problems
from foretune.kernels.ops.elementwise import Elementwise
from foretune.kernels.ops.expression_op import Definition, backward_parameters, gradient_names
from foretune.kernels.ops.geometry import Tensors, as_tuple
from foretune.kernels.ops.gradients import by_reference
from foretune.kernels.ops.parameters import Options, Reference
from foretune.kernels.ops.reductions import sum_to, sums_to
from foretune.kernels.ops.torchs_graph import adjustments_for


def elementwise_op(definition: Definition, reference: Reference | None = None) -> Elementwise:
    """A user's op, with its backward ops. None of them is registered yet."""
    name, parameters, program, doc = definition
    if uses_rows(program):
        raise DefinitionError(f"{name}: an elementwise op can't reduce along a row; use @foretune.rowwise")
    in_torch = reference or functools.partial(evaluate_in_torch, program)
    # A reference of the user's own may call anything that autocast acts on.
    op = Elementwise(name, in_torch, parameters, program, doc=doc, autocasts=reference is not None)
    op.backward = _ExpressionBackward(op, has_own_reference=reference is not None)
    return op


class Derived(NamedTuple):
    """A program of the results' gradients, then the op's tensors at the positions `reads`, then its scalars."""

    program: Program
    reads: tuple[int, ...]


def derive(forward: Program, positions: Sequence[int]) -> Derived:
    """The gradients of the tensors at `positions`."""
    count = len(forward.results)
    whole = trace(
        lambda *values: tuple(gradient(forward, position, values[:count], values[count:]) for position in positions),
        count + forward.tensors,
        forward.scalars,
    )
    reads = [position for position in whole.reads if position >= count]
    return Derived(whole.with_inputs([*range(count), *reads], {}), tuple(position - count for position in reads))


def as_torchs_gradient(torchs: Reference, program: Program) -> Reference:
    """The reference of a backward op, given what torch's own autograd runs, for tuning to compare with."""

    def reference(*arguments: Any) -> Any:
        result = torchs(*arguments)
        if result.dtype != torch.float64:
            return result
        # Results are judged by float64. At a NaN or an infinity torch has no one answer to judge by: its vector and
        # scalar loops differ.
        finite = functools.reduce(torch.logical_and, map(torch.isfinite, arguments[: program.tensors]))
        return torch.where(finite, result, evaluate_in_torch(program, *arguments))

    return reference


class _ExpressionBackward(Backward):
    """One kernel gives every gradient. Where only some are needed, each has a kernel of its own."""

    # Size mustn't decide: torch's gradient can be NaN where ours isn't, by an infinity on the side not taken.
    least_sizes = LeastSizes(0, 0, 0)

    def __init__(self, op: Elementwise, has_own_reference: bool) -> None:
        each = [derive(op.program, [position]) for position in range(op.program.tensors)]
        # By its text, a program finds a NaN constant equal to itself.
        texts = list(map(repr, each))
        self._first_alike = [texts.index(text) for text in texts]
        self._passes_on = {i: int(d.program.steps[0].number) for i, d in enumerate(each) if _is_leaf(d, "tensor")}
        # A reference of the user's own may give zeros where the expression has no slope, as `torch.sign` does.
        self._is_connected = [has_own_reference or not _is_leaf(derived, "constant") for derived in each]
        distinct = tuple(i for i in dict.fromkeys(self._first_alike) if len(each[i].program.steps) > 1)
        suffixes = {(i,): f"_{op.parameters.tensors[i]}" for i in distinct} | ({distinct: ""} if distinct else {})
        self._kernels = {gives: _backward_op(op, suffix, gives) for gives, suffix in suffixes.items()}
        self.results, self.ops = len(op.program.results), [kernel for kernel, _ in self._kernels.values()]
        self._saves = any(derived.reads for derived in each)
        every = range(self.results)
        self._results_reached = [[r for r in derived.program.reads if r in every] or every for derived in each]

    def operands(self, tensors: Tensors) -> Tensors:
        return tuple(x if is_on else x.detach() for x, is_on in zip(tensors, self._is_connected, strict=True))

    def adjustments(self, op: Op, tensors: Tensors, options: Options) -> NodeAdjustments:
        found = adjustments_for(op, tensors, range(len(tensors)))
        return found._replace(copied_operands=found.copied_operands if self._saves else (), copied_results=())

    def save(self, forward: Forward, operands: Tensors, results: Tensors) -> Sequence[Any]:
        return operands if self._saves else ()

    def gradients(self, forward: Forward, saved: Tensors, *grads: Any) -> Gradients:
        is_partial = any(grad is None for grad in grads)
        if is_partial:
            reached = [any(grads[result] is not None for result in results) for results in self._results_reached]
            needs = [needed and is_reached for needed, is_reached in zip(forward.needs, reached, strict=True)]
            if not any(needs):
                return [None] * len(needs)
            forward = forward._replace(needs=needs)
        if saved and (torch.is_grad_enabled() or is_partial):
            return by_reference(forward, grads, saved)
        if is_partial:
            # No slope depends on a tensor here, so none can be infinite and make NaN of a zero.
            zeros = torch.zeros_like(next(grad for grad in grads if grad is not None))
            grads = tuple(zeros if grad is None else grad for grad in grads)
        full = {position: grads[result] for position, result in self._passes_on.items()}
        for gives in self._kernels_for(forward.needs):
            op, reads = self._kernels[gives]
            results = forward.run(op, (*grads, *[saved[position] for position in reads]), forward.scalars, ())
            full.update(zip(gives, as_tuple(results), strict=True))
        return [
            sum_to(full[first], forward.layouts[i], forward.run) if forward.needs[i] and first in full else None
            for i, first in enumerate(self._first_alike)
        ]

    def problems(self, tensors: Tensors, options: Options, result: Tensor, shape: Shape) -> Problems:
        needs = [x.requires_grad for x in self.operands(tensors)]
        yield from ((self._kernels[gives][0], shape) for gives in self._kernels_for(needs))
        yield from sums_to([x for x, needed in zip(tensors, needs, strict=True) if needed], result)

    def _kernels_for(self, needs: Sequence[bool]) -> list[tuple[int, ...]]:
        """The kernels to run, each known by the tensors whose gradients it gives."""
        needed = {first for first, is_needed in zip(self._first_alike, needs, strict=True) if is_needed}
        wanted = tuple(position for position in sorted(needed) if (position,) in self._kernels)
        return [wanted] if wanted in self._kernels else [(position,) for position in wanted]


def _backward_op(op: Elementwise, suffix: str, positions: Sequence[int]) -> tuple[Elementwise, tuple[int, ...]]:
    """The op that gives the gradients at `positions`, and the tensors that it reads."""
    program, reads = derive(op.program, positions)
    parameters = backward_parameters(op, [*gradient_names(op), *(op.parameters.tensors[i] for i in reads)])
    reference = functools.partial(evaluate_in_torch, program)
    return Elementwise(f"{op.name}_backward{suffix}", reference, parameters, program, autocasts=False), reads


def _is_leaf(derived: Derived, kind: str) -> bool:
    return [step.kind for step in derived.program.steps] == [kind]
