"""The backward pass of a row-wise op: one derived op, which gives every gradient that is needed.

It works the row's reductions out again, from cache, and so saves nothing of the row's length but what torch saves.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from foretune.kernels.config import Shape
from foretune.kernels.expression import Program, Step, Term, Value, rows, trace
from foretune.kernels.expression.derivative import row_gradients
from foretune.kernels.expression.in_torch import evaluate_in_torch
from foretune.kernels.expression.simplify import simplified
from foretune.kernels.expression.value import as_number
from foretune.kernels.ops.base import Backward, Forward, Gradients, LeastSizes, NodeAdjustments, Op
from foretune.kernels.ops.expression_op import Accuracy, Definition, backward_parameters, gradient_names
from foretune.kernels.ops.geometry import Tensors, as_tuple
from foretune.kernels.ops.gradients import by_reference
from foretune.kernels.ops.parameters import Options, Reference
from foretune.kernels.ops.reductions import sum_to
from foretune.kernels.ops.rowwise import Extent, RowForm, RowProgram, Rowwise
from foretune.kernels.ops.torchs_graph import adjustments_for
from foretune.kernels.torch_internals import (
    PLAIN_TYPES,
    constant_when_compiled,
    is_intercepted,
    is_plain,
    torchs_own_kernels,
)

Positions = tuple[int, ...]


class FromResult(NamedTuple):
    """For an op whose node in torch saves a result, and not the first input."""

    result: int
    input: Callable[[Value], Value] = as_number
    """From that result, a first input that gives the same results."""
    is_normalised: bool = False
    """Whether, at that input, every `shift` may be 0 and every sum is then 1."""
    merged: Positions = ()
    """Inputs that are only ever added to the first. They count as 0, and share its gradient."""


class RowBackward(Backward):
    """Its backward op's tensors are numbered as the forward op's, and then come the results' gradients.

    `along_last_axis` is the forward op in torch, with None for an absent tensor, if its gradients are quicker than
    the program's.
    """

    least_sizes = LeastSizes(2**15, 2**15)

    def __init__(self, op: Rowwise, along_last_axis: Reference | None, from_result: FromResult | None = None) -> None:
        self.results, self.saves_result = len(op.program.results), from_result is not None
        self._op, self._along_last_axis, self._from_result = op, along_last_axis, from_result
        self._count, self._merged = op.program.tensors, from_result.merged if from_result else ()
        self._per_row = rows.per_row_results(op.program)
        self.program_for = functools.cache(self._derive)
        given = tuple(position for position in range(self._count + self.results) if position not in self._merged)
        self.usual = RowForm(1, given, self._connected(given, given[: -self.results]))
        names, extents = (*op.parameters.tensors[: self._count], *gradient_names(op)), op.extents + op.result_extents
        self.gradient = _RowGradient(
            f"{op.name}_backward",
            self._in_torch,
            backward_parameters(op, [names[position] for position in given]),
            self.program_for(given, self.usual.wanted),
            Accuracy.OF_FLOAT32 if op.accuracy is Accuracy.OF_RESULT else Accuracy.AS_WRITTEN,
            extents=tuple(extents[position] for position in given),
            autocasts=False,
            owner=self,
        )
        self.follows_grad = op.keeps_order
        """Whether torch lays the input's gradient out as the result's, as a run of elementwise steps does."""
        self.ops = [self.gradient] if self.usual.wanted else []

    def adjustments(self, op: Op, tensors: Tensors, options: Options) -> NodeAdjustments:
        found = adjustments_for(op, tensors, self._op.form(len(tensors), options).given)
        if self._from_result is None:
            return found._replace(copied_results=())
        return found._replace(
            copied_operands=tuple([position for position in found.copied_operands if position > len(self._merged)]),
            copied_results=tuple([index for index in found.copied_results if index == self._from_result.result]),
        )

    def save(self, forward: Forward, operands: Tensors, results: Tensors) -> Sequence[Any]:
        if self._from_result:
            return results[self._from_result.result], *operands[1 + len(self._merged) :]
        return operands

    def gradients(self, forward: Forward, saved: Tensors, *grads: Any) -> Gradients:
        count = len(forward.needs)
        if torch.is_grad_enabled() and not (self.saves_result or is_dynamo_compiling()):
            return by_reference(forward, grads, saved[:count])
        axes, passed, _ = self._op.form(count, forward.options)
        owners = [0 if position in self._merged else position for position in passed]
        seeds = {self._count + index: grad for index, grad in enumerate(grads) if grad is not None}
        given = (*dict.fromkeys(owners), *seeds)
        wanted = self._connected(given, sorted({i for i, needed in zip(owners, forward.needs, strict=True) if needed}))
        if not wanted:
            return [None] * count
        kept = saved[: len(given) - len(seeds)]
        tensors = (*kept, *[self.seed(saved, position - self._count, grad) for position, grad in seeds.items()])
        found = dict(zip(wanted, as_tuple(self.run_gradient(forward, tensors, (axes, given, wanted))), strict=True))
        if self.follows_grad and 0 in found:
            found[0] = _laid_out_as(found[0], tensors[len(kept)])
        return [
            sum_to(found[owner], shape, forward.run) if needed and owner in found else None
            for owner, shape, needed in zip(owners, forward.layouts, forward.needs, strict=True)
        ]

    def run_gradient(self, forward: Forward, tensors: Tensors, options: Options) -> Any:
        return forward.run(self.gradient, tensors, forward.scalars, options)

    def seed(self, saved: Tensors, result: int, grad: Tensor) -> Tensor:
        """The gradient of one of the op's results, as the backward op takes it."""
        has_row_axis = grad.dim() == max([x.dim() for x in saved])
        return grad.unsqueeze(-1) if self._per_row[result] and not has_row_axis else grad

    @constant_when_compiled
    def _connected(self, given: Positions, needed: Sequence[int]) -> Positions:
        """Those of the `needed` tensors that any gradient reaches."""
        numeric = [position for position in needed if self._op.program.input_type(position) != torch.int64]
        return tuple([position for position in numeric if self.program_for(given, (position,)).reads])

    def _derive(self, given: Positions, wanted: Positions) -> Program:
        """The gradients of the `wanted` tensors, as a program of the `given` ones and the scalars."""
        forward, saved, count = self._op.program, self._from_result, self._count

        def derive(*values: Value) -> tuple[Value, ...]:
            tensors: dict[int, Term] = {**self._op.absent, **dict(zip(given, values, strict=False))}
            tensors[0] = saved.input(values[0]) if saved else values[0]
            every = [as_number(tensors.get(position, 0)) for position in range(count + self.results)]
            found = row_gradients(forward, every[count:], [*every[:count], *values[len(given) :]])
            return tuple(found[position] for position in wanted)

        program = trace(derive, len(given), forward.scalars)
        if saved and saved.is_normalised:
            program = _normalised(program, sum(position < count for position in given))
        types = tuple(forward.input_type(i) if i < count else forward.result_type(i - count) for i in given)
        return simplified(replace(program, input_types=types))

    def _in_torch(self, *arguments: Any) -> Any:
        """The backward op's reference."""
        axes, given, wanted = arguments[-3:] if isinstance(arguments[-1], tuple) else self.usual
        tensors, scalars = arguments[: len(given)], arguments[len(given) :][: len(self._op.scalars)]
        flat = [x.unsqueeze(-1) if x.dtype == torch.int64 else _merged(x, axes) for x in tensors]
        places = [given.index(position) for position in wanted]
        if self._along_last_axis and are_untraced(tensors):
            found = _by_autograd(
                self._along_last_axis, dict(zip(given, flat, strict=True)), self._count, scalars, wanted
            )
        else:
            # The compiler warns of any cache that it traces into.
            program = (self._derive if is_dynamo_compiling() else self.program_for)(given, wanted)
            # A weight's gradient is summed before it is rounded.
            unrounded = replace(program, result_types=(torch.float32,) * len(wanted))
            wide = as_tuple(evaluate_in_torch(unrounded, *flat, *scalars))
            found = tuple(y.sum_to_size(flat[i].shape).to(flat[i].dtype) for y, i in zip(wide, places, strict=True))
        results = tuple(y.reshape(tensors[place].shape) for y, place in zip(found, places, strict=True))
        return results if len(results) > 1 else results[0]


@dataclass(eq=False)
class _RowGradient(Rowwise):
    """Its options are the fields of a `RowForm`. A call with none has every tensor, and wants every gradient."""

    owner: RowBackward = field(kw_only=True)

    def form(self, count: int, options: Options) -> RowForm:
        return RowForm(*options) if options else self.owner.usual

    @functools.lru_cache(maxsize=1024)  # noqa: B019
    def code(self, given: Positions, wanted: Positions, inputs: tuple[Extent, ...]) -> RowProgram:
        program, results = self.owner.program_for(given, wanted), tuple(inputs[given.index(i)] for i in wanted)

        def summed(*values: Value) -> tuple[Value, ...]:
            pairs = zip(program.apply(*values), results, strict=True)
            return tuple(rows.sum(y) if extent is Extent.ROW else y for y, extent in pairs)

        whole = trace(summed, program.tensors, program.scalars)
        return RowProgram(replace(whole, input_types=program.input_types), inputs, results)

    @functools.cached_property
    def likely_codes(self) -> list[RowProgram]:
        """With every gradient, and with the first alone, as where the weights are frozen."""
        _, given, wanted = self.owner.usual
        return [self.code(given, some, self.extents) for some in dict.fromkeys([wanted, wanted[:1]])]

    def traffic(self, shape: Shape) -> int:
        sizes, (_, given, wanted) = list(map(math.prod, self.example(shape).shapes)), self.owner.usual
        return sum(sizes) + sum(sizes[given.index(position)] for position in wanted)

    def plant_specials(self, tensors: Tensors) -> None:
        # At an infinity, where NaN appears in a gradient depends on how its formula is arranged.
        tensors[0][0, 0] = tensors[0][-1, -1] = math.nan

    def repeats_by_slices(self) -> bool:
        return Extent.COLUMN not in self.extents


def _by_autograd(
    function: Reference, tensors: dict[int, Tensor], count: int, scalars: Any, wanted: Positions
) -> Tensors:
    inputs = {i: x.detach().requires_grad_(i in wanted) for i, x in tensors.items() if i < count}
    with torch.enable_grad(), torch.autocast(inputs[0].device.type, enabled=False), torchs_own_kernels():
        results = as_tuple(function(*map(inputs.get, range(count)), *scalars))
    pairs = [(y, tensors[i].reshape(y.shape).to(y.dtype)) for i, y in enumerate(results, count) if i in tensors]
    outputs, seeds = zip(*[pair for pair in pairs if pair[0].requires_grad], strict=True)
    return torch.autograd.grad(outputs, [inputs[i] for i in wanted], seeds, materialize_grads=True)


def _merged(x: Tensor, axes: int) -> Tensor:
    """`x.flatten(-axes)`, which a batch of gradients doesn't have."""
    return x.reshape(*x.shape[:-axes], math.prod(x.shape[-axes:])) if axes > 1 else x


def are_untraced(tensors: Sequence[Tensor]) -> bool:
    """Whether no tracer, transform or autograd graph will see what is done with them."""
    if is_dynamo_compiling() or is_intercepted() or torch.is_inference_mode_enabled():
        return False
    has_graph = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    return not has_graph and all(type(x) in PLAIN_TYPES and is_plain(x) and not x.is_inference() for x in tensors)


def _normalised(program: Program, inputs: int) -> Program:
    """`program` with 0 for each shift, and 1 for each of the forward op's sums: those that read no gradient."""

    def rebuild(step: Step, operands: list[tuple[Value, bool]]) -> tuple[Value, bool]:
        reads_gradient = (step.kind == "tensor" and step.number >= inputs) or any(reads for _, reads in operands)
        if step.kind == "shift" or (step.kind == "sum" and not reads_gradient):
            return as_number(step.kind == "sum"), False
        return Value(step.kind, tuple(value for value, _ in operands), step.number), reads_gradient

    return trace(lambda *_: tuple(value for value, _ in program.evaluate(rebuild)), program.tensors, program.scalars)


def _laid_out_as(gradient: Tensor, grad: Tensor) -> Tensor:
    if is_dynamo_compiling() or grad.is_contiguous() or grad.shape != gradient.shape or 0 in grad.stride():
        return gradient
    return torch.empty_like(grad, dtype=gradient.dtype).copy_(gradient)


def rowwise_op(definition: Definition, reference: Reference | None = None) -> Rowwise:
    """A user's op, with its backward op. Neither is registered yet."""
    name, parameters, program, doc = definition
    # A weight broadcasts where a whole tensor was meant, but a reference may refuse a whole tensor for a weight.
    extents = (Extent.ELEMENT, *[Extent.COLUMN] * (program.tensors - 1))
    own, autocasts = reference or functools.partial(evaluate_in_torch, program), reference is not None
    op = Rowwise(name, own, parameters, program, doc=doc, extents=extents, keeps_order=True, autocasts=autocasts)
    op.backward = backward = RowBackward(op, own)
    backward.follows_grad = False
    return op
