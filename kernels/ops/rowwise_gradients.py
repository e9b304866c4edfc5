"""The backward pass of a row-wise op: one derived op, which gives every gradient that is needed.

It works the row's reductions out again, from cache, and so saves nothing of the row's length but what torch saves.
"""

import functools
import inspect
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
from foretune.kernels.expression.program import Type
from foretune.kernels.expression.simplify import simplified
from foretune.kernels.expression.value import as_number
from foretune.kernels.ops.base import (
    Call,
    Example,
    Forward,
    Gradients,
    NodeAdjustments,
    Op,
    Options,
    Problems,
    Reference,
    Rule,
)
from foretune.kernels.ops.expression_op import Accuracy, Definition, backward_signature
from foretune.kernels.ops.geometry import Tensors, as_tuple
from foretune.kernels.ops.gradients import LEAST_SIZE_ON_GPUS, by_reference
from foretune.kernels.ops.reductions import sum_to
from foretune.kernels.ops.rowwise import Extent, RowForm, RowProgram, Rowwise, Spread
from foretune.kernels.ops.torchs_graph import adjustments_for
from foretune.kernels.torch_internals import PLAIN_TYPES, constant_when_compiled, is_intercepted, is_plain

_LEAST_SIZE = 2**15
_FLOAT32: tuple[Type, ...] = ("float32",)


class FromResult(NamedTuple):
    """For an op whose node in torch saves a result, and not the first input."""

    result: int
    input: Callable[[Value], Value] = as_number
    """From that result, a first input that gives the same results."""
    is_normalised: bool = False
    """Whether, at that input, every `shift` may be 0 and every sum is then 1."""
    merged: tuple[int, ...] = ()
    """Inputs that are only ever added to the first. They count as 0, and share its gradient."""


@dataclass(frozen=True, eq=False)
class Derivation:
    """What a backward op is derived from. Its tensors are the forward op's, and then the results' gradients."""

    program: Program
    absent: dict[int, float]
    from_result: FromResult | None
    along_last_axis: Reference | None
    """The forward op in torch, with None for an absent tensor, if its gradients are quicker than the program's."""

    @functools.lru_cache(maxsize=1024)  # noqa: B019
    def gradients(self, given: tuple[int, ...], wanted: tuple[int, ...]) -> Program:
        """Those of the `wanted` tensors, as a program of the `given` ones and the scalars."""
        return self._derive(given, wanted)

    def _derive(self, given: tuple[int, ...], wanted: tuple[int, ...]) -> Program:
        forward, saved = self.program, self.from_result
        passed = [position for position in given if position < forward.tensors]

        def derive(*values: Value) -> tuple[Value, ...]:
            tensors: dict[int, Term] = {**self.absent, **dict(zip(given, values, strict=False))}
            tensors[0] = saved.input(values[0]) if saved else values[0]
            grads = [as_number(tensors.get(forward.tensors + i, 0)) for i in range(len(forward.results))]
            found = row_gradients(
                forward, grads, [*(tensors[i] for i in range(forward.tensors)), *values[len(given) :]]
            )
            return tuple(found[position] for position in wanted)

        types = [
            *map(forward.input_type, range(forward.tensors)),
            *map(forward.result_type, range(len(forward.results))),
        ]
        program = replace(trace(derive, len(given), forward.scalars), input_types=tuple(types[i] for i in given))
        return simplified(_normalised(program, len(passed)) if saved and saved.is_normalised else program)

    def in_torch(self, *arguments: Any) -> Any:
        """The backward op's reference."""
        *arguments_, axes, given, wanted = arguments
        tensors, scalars = arguments_[: len(given)], arguments_[len(given) :]
        flat = [x.unsqueeze(-1) if x.dtype == torch.int64 else _merged(x, axes) for x in tensors]
        places = [given.index(position) for position in wanted]
        if self.along_last_axis and are_untraced(tensors):
            found = self._by_autograd(dict(zip(given, flat, strict=True)), scalars, wanted)
        else:
            # The compiler warns of any cache that it traces into.
            program = (self._derive if is_dynamo_compiling() else self.gradients)(given, wanted)
            # A weight's gradient is summed before it is rounded.
            wide = as_tuple(evaluate_in_torch(replace(program, result_types=_FLOAT32 * len(wanted)), *flat, *scalars))
            found = tuple(y.sum_to_size(flat[i].shape).to(flat[i].dtype) for y, i in zip(wide, places, strict=True))
        results = tuple(y.reshape(tensors[place].shape) for y, place in zip(found, places, strict=True))
        return results if len(results) > 1 else results[0]

    def _by_autograd(self, tensors: dict[int, Tensor], scalars: Sequence[Any], wanted: tuple[int, ...]) -> Tensors:
        assert self.along_last_axis is not None
        count = self.program.tensors
        inputs = {i: x.detach().requires_grad_(i in wanted) for i, x in tensors.items() if i < count}
        with torch.enable_grad(), torch.autocast(inputs[0].device.type, enabled=False):
            results = as_tuple(self.along_last_axis(*map(inputs.get, range(count)), *scalars))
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

    results = trace(lambda *_: tuple(value for value, _ in program.evaluate(rebuild)), program.tensors, program.scalars)
    return replace(results, input_types=program.input_types)


@dataclass(frozen=True, eq=False)
class RowwiseBackward(Rowwise):
    """Its options are a `RowForm` and the tensors whose gradients are `wanted`, each with its tensor's extent."""

    derivation: Derivation = field(kw_only=True)
    usual: Options = field(kw_only=True)

    def bind(self, /, *args: Any, **kwargs: Any) -> Call:
        return super().bind(*args, **kwargs)._replace(options=self.usual)

    def arguments(self, call: Call) -> tuple[Any, ...]:
        return *call.tensors, *call.scalars

    def form(self, count: int, options: Options) -> RowForm:
        return RowForm(*options[:2])

    def results_of(
        self, form: RowForm, options: Options, spreads: Sequence[Spread], shape: Shape
    ) -> tuple[RowProgram, list[Shape]]:
        code = _specialised(self.derivation, form.given, options[2], tuple([spread.extent for spread in spreads]))
        return code, [spreads[form.given.index(position)].shape for position in options[2]]

    @functools.cached_property
    def likely_codes(self) -> list[RowProgram]:
        """With every gradient, and with the first alone, as where the weights are frozen."""
        _, given, wanted = self.usual
        return [
            _specialised(self.derivation, given, some, self.extents) for some in dict.fromkeys([wanted, wanted[:1]])
        ]

    def example(self, shape: Shape) -> Example:
        return super().example(shape)._replace(options=self.usual)

    def traffic(self, shape: Shape) -> int:
        sizes, (_, given, wanted) = list(map(math.prod, self.example(shape).shapes)), self.usual
        return sum(sizes) + sum(sizes[given.index(position)] for position in wanted)

    def plant_specials(self, tensors: Tensors) -> None:
        # At an infinity, where NaN appears in a gradient depends on how its formula is arranged.
        tensors[0][0, 0] = tensors[0][-1, -1] = math.nan

    def repeats_by_slices(self) -> bool:
        return Extent.COLUMN not in self.extents


@functools.lru_cache(maxsize=1024)
def _specialised(
    derivation: Derivation, given: tuple[int, ...], wanted: tuple[int, ...], inputs: tuple[Extent, ...]
) -> RowProgram:
    program, results = derivation.gradients(given, wanted), tuple(inputs[given.index(i)] for i in wanted)

    def summed(*values: Value) -> tuple[Value, ...]:
        return tuple(
            rows.sum(y) if e is Extent.ROW else y for y, e in zip(program.apply(*values), results, strict=True)
        )

    whole = trace(summed, program.tensors, program.scalars)
    return RowProgram(replace(whole, input_types=program.input_types), inputs, results)


class RowwiseRule(Rule):
    """`is_one_node` says that torch's op saves its arguments themselves, or what `from_result` says."""

    works_in_place = False
    """Whether the backward op may write the first input's gradient over that input."""

    def __init__(
        self,
        forward: Definition,
        extents: tuple[Extent, ...],
        accuracy: Accuracy,
        along_last_axis: Reference | None,
        absent: dict[int, float] | None = None,
        from_result: FromResult | None = None,
        is_one_node: bool = True,
    ) -> None:
        program, merged = forward.program, from_result.merged if from_result else ()
        self.results, self.saves_result = len(program.results), from_result is not None
        self._from_result, self._merged, self._is_one_node = from_result, merged, is_one_node
        self._per_row, self._count = rows.per_row_results(program), program.tensors
        self._derivation = Derivation(
            program, (absent or {}) | dict.fromkeys(merged, 0.0), from_result, along_last_axis
        )
        saved = [position for position in range(program.tensors) if position not in merged]
        given = (*saved, *range(program.tensors, program.tensors + self.results))
        wanted = self._connected(given, saved)
        parameters = list(backward_signature(forward, self.results, forward.tensor_names).parameters.values())
        grads, names, scalars = (
            parameters[: self.results],
            parameters[self.results : self.results + program.tensors],
            parameters[self.results + program.tensors :],
        )
        self.gradient = RowwiseBackward(
            f"{forward.name}_backward",
            self._derivation.in_torch,
            self._derivation.gradients(given, wanted),
            inspect.Signature([*(names[position] for position in saved), *grads, *scalars]),
            forward.scalars,
            accuracy,
            extents=(*(extents[i] for i in saved), *(Extent.ROW if own else Extent.ELEMENT for own in self._per_row)),
            derivation=self._derivation,
            usual=(1, given, wanted),
            keeps_order=False,
            autocasts=False,
            works_in_place=self.works_in_place,
        )
        self.ops = [self.gradient] if wanted else []

    def least_size(self, is_half: bool, on_cpu: bool) -> float:
        return _LEAST_SIZE if on_cpu else LEAST_SIZE_ON_GPUS

    def adjustments(self, op: Op, tensors: Tensors, options: Options) -> NodeAdjustments:
        assert isinstance(op, Rowwise)
        found = adjustments_for(op, tensors, op.form(len(tensors), options).given)
        if self._from_result is None:
            return found._replace(copied_results=())
        return found._replace(
            copied_operands=tuple([position for position in found.copied_operands if position > len(self._merged)]),
            copied_results=tuple(
                [position for position in found.copied_results if position == self._from_result.result]
            ),
        )

    def save(self, forward: Forward, operands: Tensors, results: Tensors) -> Sequence[Any]:
        if self._from_result:
            return results[self._from_result.result], *operands[1 + len(self._merged) :]
        return operands

    def gradients(self, forward: Forward, saved: Tensors, *grads: Any) -> Gradients:
        count = len(forward.needs)
        if torch.is_grad_enabled() and not (self.saves_result or is_dynamo_compiling()):
            return by_reference(forward, grads, saved[:count])
        assert isinstance(forward.op, Rowwise)
        axes, passed = forward.op.form(count, forward.options)
        owners = [0 if position in self._merged else position for position in passed]
        seeds = {self._count + index: grad for index, grad in enumerate(grads) if grad is not None}
        given = (*dict.fromkeys(owners), *seeds)
        wanted = self._connected(given, sorted({i for i, needed in zip(owners, forward.needs, strict=True) if needed}))
        if not wanted:
            return [None] * count
        kept = saved[: len(given) - len(seeds)]
        tensors = (*kept, *[self.seed(forward, saved, i - self._count, grad) for i, grad in seeds.items()])
        results = as_tuple(self.run_gradient(forward, tensors, (axes, given, wanted)))
        found = dict(zip(wanted, results, strict=True))
        if self._is_one_node and forward.op.keeps_order and 0 in found:
            found[0] = _laid_out_as(found[0], tensors[len(kept)])
        return [
            sum_to(found[owner], shape, forward.run) if needed and owner in found else None
            for owner, shape, needed in zip(owners, forward.layouts, forward.needs, strict=True)
        ]

    def run_gradient(self, forward: Forward, tensors: Tensors, options: Options) -> Any:
        return forward.run(self.gradient, tensors, forward.scalars, options)

    def seed(self, forward: Forward, saved: Tensors, result: int, grad: Tensor) -> Tensor:
        """The gradient of one of the op's results, as the backward op takes it."""
        has_row_axis = grad.dim() == max([x.dim() for x in saved])
        return grad.unsqueeze(-1) if self._per_row[result] and not has_row_axis else grad

    def problems(self, tensors: Tensors, options: Options, result: Tensor, shape: Shape) -> Problems:
        yield from ((op, shape) for op in self.ops)

    @constant_when_compiled
    def _connected(self, given: tuple[int, ...], needed: Sequence[int]) -> tuple[int, ...]:
        """Those of the `needed` tensors that any gradient reaches."""
        return _connected(self._derivation, given, tuple(needed))


def _laid_out_as(gradient: Tensor, grad: Tensor) -> Tensor:
    """Where torch's op is many elementwise steps, its input's gradient follows the strides of its result's."""
    if is_dynamo_compiling() or grad.is_contiguous() or grad.shape != gradient.shape or 0 in grad.stride():
        return gradient
    return torch.empty_like(grad, dtype=gradient.dtype).copy_(gradient)


@functools.lru_cache(maxsize=1024)
def _connected(derivation: Derivation, given: tuple[int, ...], needed: tuple[int, ...]) -> tuple[int, ...]:
    numeric = [position for position in needed if derivation.program.input_type(position) != "index"]
    return tuple(position for position in numeric if derivation.gradients(given, (position,)).reads)


def rowwise_op(definition: Definition, reference: Reference | None = None) -> Rowwise:
    """A user's op, with its backward op. Neither is registered yet."""
    name, program, signature, scalars, doc = definition
    # A weight broadcasts where a whole tensor was meant, but a reference may refuse a whole tensor for a weight.
    extents = (Extent.ELEMENT, *[Extent.COLUMN] * (program.tensors - 1))
    own = reference or functools.partial(evaluate_in_torch, program)
    rule = RowwiseRule(definition, extents, Accuracy.AS_WRITTEN, own, is_one_node=False)
    rules: dict[str, Any] = {"doc": doc, "extents": extents, "rule": rule, "autocasts": reference is not None}
    return Rowwise(name, own, program, signature, scalars, **rules)
