"""The built-in row-wise ops. Each is an expression with the parameters of torch's function."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from foretune.kernels.config import Shape
from foretune.kernels.expression import Value, rows
from foretune.kernels.expression.functions import exp, log, rsqrt, where
from foretune.kernels.expression.rows import amax, column, mean, shift
from foretune.kernels.expression.value import at_least
from foretune.kernels.ops.base import Example, Forward, NodeAdjustments, Op
from foretune.kernels.ops.expression_op import Accuracy, Expression, traced
from foretune.kernels.ops.geometry import Arrangement, Launch, Output, Scalars, Tensors
from foretune.kernels.ops.parameters import Call, Options, Parameters, Reference
from foretune.kernels.ops.references import torchs
from foretune.kernels.ops.registry import register
from foretune.kernels.ops.rowwise import MOST_COLUMNS, Extent, RowForm, Rowwise
from foretune.kernels.ops.rowwise_gradients import FromResult, RowBackward, are_untraced
from foretune.kernels.torch_internals import assert_on_device, is_last_backward_pass, is_transformed

# By a parameter's name: its extent if it isn't a whole tensor, and its value in a call that leaves it out.
_EXTENTS = {"weight": Extent.COLUMN, "bias": Extent.COLUMN, "target": Extent.ROW}
# Torch's `rms_norm` takes the epsilon of the dtype in which it computes, and for a kernel that is float32.
_UNLESS_GIVEN = {"weight": 1.0, "bias": 0.0, "eps": torch.finfo(torch.float32).eps}
_SCALARS = ("eps", "ignore_index")
_ABSENT: Any = None

_layer_norm, _rms_norm, _cross_entropy = (torchs(F, name) for name in ("layer_norm", "rms_norm", "cross_entropy"))


def _built_in(
    kind: type[Rowwise], in_torch: Reference, backward: Callable[[Rowwise], RowBackward], **fields: Any
) -> Callable[[Expression], Rowwise]:
    """Define and register an op. Its kernels read the parameters that are annotated `Value`, and the `_SCALARS`."""

    def define(function: Expression) -> Rowwise:
        signature = inspect.signature(function)
        read = [p for p in signature.parameters.values() if p.annotation is Value]
        scalars = {x: p.default or _UNLESS_GIVEN[x] for x, p in signature.parameters.items() if x in _SCALARS}
        parameters = Parameters(signature, scalars)
        program = traced(function, parameters).with_inputs(range(len(read)), {})
        fields["extents"] = tuple(_EXTENTS.get(p.name, Extent.ELEMENT) for p in read)
        fields["absent"] = {position: _UNLESS_GIVEN[p.name] for position, p in enumerate(read) if p.default is None}
        reference = parameters.as_reference(in_torch)
        op = kind(function.__name__, reference, parameters, program, Accuracy.OF_RESULT, doc=function.__doc__, **fields)
        op.backward = backward(op)
        return register(op)

    return define


class _Softmax(Rowwise):
    autocasts_on_cpus = False

    def express(self, call: Call) -> Any:
        return super().express(call._replace(options=()) if call.options[0] == -1 else call)

    def covers(self, tensors: Tensors, options: Options) -> bool:
        (x,), (dim, _, dtype) = tensors, options
        return type(dim) is int and x.dim() > 0 and dim in (-1, x.dim() - 1) and dtype in (None, x.dtype)

    def example(self, shape: Shape) -> Example:
        return self.example_call(shape, dim=-1)


@_built_in(_Softmax, torchs(F, "softmax"), lambda op: RowBackward(op, None, FromResult(0, log, is_normalised=True)))
def softmax(input: Value, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None) -> Value:
    """`exp(x) / sum(exp(x))` along `dim`."""
    e = exp(input - shift(amax(input)))
    return e * (1 / rows.sum(e))


@_built_in(_Softmax, torchs(F, "log_softmax"), lambda op: RowBackward(op, None, FromResult(0, is_normalised=True)))
def log_softmax(input: Value, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None) -> Value:
    """`x - log(sum(exp(x)))` along `dim`."""
    x = input - shift(amax(input))
    return x - log(rows.sum(exp(x)))


class _Norm(Rowwise):
    """Its options are the `normalized_shape`, unless that is always the last axis, and then what a call left out."""

    autocasts_on_cpus = False

    def covers(self, tensors: Tensors, options: Options) -> bool:
        whole = tensors[0].shape
        row = options[0] if len(options) > 1 else whole[-1:]
        if not (isinstance(row, tuple) and set(map(type, row)) == {int} and whole[-len(row) :] == row):
            return False
        # Where the axes lie in another order, torch's `rms_norm` and transformers' lay their results out differently.
        if self.keeps_order and not (tensors[0].is_contiguous() or all(map(_is_row_major, tensors))):
            return False
        given = self.form(len(tensors), options).given
        return [x.shape for x in tensors] == [row if self.extents[i] is Extent.COLUMN else whole for i in given]

    def form(self, count: int, options: Options) -> RowForm:
        given = [position for position, name in enumerate(self.parameters.tensors) if name not in options[-1]]
        return RowForm(len(options[0]) if len(options) > 1 else 1, tuple(given))

    def example(self, shape: Shape) -> Example:
        return super().example(shape)._replace(options=(*[shape[1:] for _ in self.parameters.options], ()))


def _is_row_major(x: Tensor) -> bool:
    """Gaps and repeats aside."""
    steps = [step for size, step in zip(x.shape, x.stride(), strict=True) if size > 1 and step]
    return steps == sorted(steps, reverse=True)


def _along_last_axis(norm: Reference) -> Reference:
    return lambda x, *rest: norm(x, [x.size(-1)], *rest)


def _add_rms_norm(input: Tensor, residual: Tensor, weight: Tensor | None, eps: float | None) -> Tensors:
    total = torch.add(input, residual)
    return _rms_norm(total, [total.size(-1)], weight, eps), total


def _of_the_sum(total: Tensor, residual: None, weight: Tensor | None, eps: float) -> Tensors:
    return _rms_norm(total, [total.size(-1)], weight, eps), total.view_as(total)


@_built_in(_Norm, _layer_norm, lambda op: RowBackward(op, _along_last_axis(_layer_norm)))
def layer_norm(
    input: Value, normalized_shape: Sequence[int], weight: Value = _ABSENT, bias: Value = _ABSENT, eps: float = 1e-5
) -> Value:
    """`(x - mean(x)) / sqrt(var(x) + eps) * weight + bias`, over the last axes, which have `normalized_shape`."""
    # Where the mean is far larger than the deviation, its rounding matters. The second mean takes that out.
    x = input - shift(mean(input))
    rest = mean(x)
    scale = rsqrt(at_least(mean(x * x) - rest * rest, 0) + eps)
    return (x * scale - rest * scale) * weight + bias


@_built_in(_Norm, _rms_norm, lambda op: RowBackward(op, _along_last_axis(_rms_norm)), keeps_order=True)
def rms_norm(input: Value, normalized_shape: Sequence[int], weight: Value = _ABSENT, eps: float = _ABSENT) -> Value:
    """`x / sqrt(mean(x * x) + eps) * weight`, over the last axes, which have `normalized_shape`."""
    return input * rsqrt(mean(input * input) + eps) * weight


@_built_in(_Norm, _add_rms_norm, lambda op: RowBackward(op, _of_the_sum, FromResult(1, merged=(1,))), keeps_order=True)
def add_rms_norm(input: Value, residual: Value, weight: Value = _ABSENT, eps: float = _ABSENT) -> tuple[Value, Value]:
    """The `rms_norm` of `input + residual` along the last axis, and that sum."""
    total = input + residual
    return rms_norm.program.apply(total, weight, eps)[0], total


class _CrossEntropy(Rowwise):
    """The kernel gives each row's loss, and torch adds those up."""

    keeps_axis = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.program = replace(self.program, input_types=(None, torch.int64), result_types=(torch.float32,))
        self.accepts = lambda ignore_index: type(ignore_index) is int and abs(ignore_index) < MOST_COLUMNS

    def covers(self, tensors: Tensors, options: Options) -> bool:
        (x, target, *weight), (size_average, reduce, reduction, label_smoothing, _) = tensors, options
        is_plain = reduction in ("none", "sum", "mean") and (size_average, reduce, label_smoothing) == (None, None, 0)
        return is_plain and not weight and x.dim() == 2 and target.dtype == torch.int64 and target.shape == x.shape[:1]

    def arrange(self, tensors: Tensors, options: Options) -> Arrangement | None:
        if (by_row := super().arrange(tensors, options)) is None:
            return None
        output = Output(by_row.shape[:1], (1,)) if options[2] == "none" else Output((), ())
        return by_row._replace(outputs=(output,), finish=_FINISHES[options[2]])

    def on_meta(self, call: Call) -> Any:
        # Torch's own loss can't run on meta tensors whose sizes are symbols.
        if not self.covers(call.tensors, call.options):
            return super().on_meta(call)
        return call.tensors[0].new_empty(call.tensors[1].shape if call.options[2] == "none" else ())

    def example(self, shape: Shape) -> Example:
        return self.example_call(shape, shape[:1], reduction="none")

    def random_inputs(self, shape: Shape, dtype: torch.dtype, generator: torch.Generator) -> Tensors:
        x, target = super().random_inputs(shape, dtype, generator)
        target[2::5] = int(self.scalars[0])
        return x, target


def _reduce_losses(reduction: str, launch: Launch, out: Tensor, tensors: Tensors, scalars: Scalars) -> None:
    x, target = tensors
    losses = torch.empty(len(target), dtype=torch.float32, device=x.device)
    launch(losses, tensors, scalars)
    total = losses.sum() if x.is_cpu or reduction != "none" else losses
    # A target that is out of range gives NaN. Reading that would make a GPU's host wait.
    if not x.is_cpu or math.isnan(total):
        is_valid = (target.clamp(0, x.shape[1] - 1) == target) | (target == scalars[0])
        if not x.is_cpu:
            assert_on_device(is_valid.all(), "cross_entropy: a target is out of bounds")
        elif not is_valid.all():
            raise IndexError(f"Target {int(target[~is_valid][0])} is out of bounds.")
    if reduction == "mean":
        total = total / torch.count_nonzero(target != scalars[0])
    out.data.copy_(losses if reduction == "none" else total)


_FINISHES = {reduction: functools.partial(_reduce_losses, reduction) for reduction in ("none", "sum", "mean")}


class _CrossEntropyBackward(RowBackward):
    """Torch doesn't save the logits, so the node has a copy. That becomes their gradient, and so costs no memory."""

    def __init__(self, op: Rowwise) -> None:
        super().__init__(op, lambda x, y, ignored: _cross_entropy(x, y[..., 0], ignore_index=ignored, reduction="none"))
        self.gradient.works_in_place = True

    def adjustments(self, op: Op, tensors: Tensors, options: Options) -> NodeAdjustments:
        return NodeAdjustments(copied_operands=(0,))

    def save(self, forward: Forward, operands: Tensors, results: Tensors) -> Sequence[Any]:
        is_mean = forward.options[2] == "mean"
        return *operands, torch.count_nonzero(operands[1] != forward.scalars[0]) if is_mean else None

    def run_gradient(self, forward: Forward, tensors: Tensors, options: Options) -> Any:
        copy = tensors[0]
        if are_untraced(tensors) and is_last_backward_pass() and copy.is_contiguous() and not is_transformed():
            return forward.run(self.gradient, tensors, forward.scalars, options, copy.detach())
        return super().run_gradient(forward, tensors, options)

    def seed(self, saved: Tensors, result: int, grad: Tensor) -> Tensor:
        each = grad.float() if saved[2] is None else grad.float() / saved[2]
        return each.expand(saved[1].shape).unsqueeze(-1)


@_built_in(_CrossEntropy, _cross_entropy, _CrossEntropyBackward)
def cross_entropy(
    input: Value,
    target: Value,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Value:
    """The loss of logits against class numbers. It keeps no probabilities for the backward pass."""
    x = input - shift(amax(input))
    # The target is compared with positions and is never an address, so no value of it reaches outside the row.
    loss = log(rows.sum(exp(x))) - rows.sum(where(column() == target, x, 0))
    return where(target == ignore_index, 0, where((target >= 0) & (target < Value("columns")), loss, math.nan))
