"""The built-in row-wise ops as torch has them: the arguments of each function, and its reference."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from foretune.kernels.config import Shape
from foretune.kernels.ops.base import Call, Example, Forward, NodeAdjustments, Op, Options, Reference, Scalars
from foretune.kernels.ops.geometry import Arrangement, Launch, Output, Tensors
from foretune.kernels.ops.references import torchs
from foretune.kernels.ops.rowwise import Extent, RowForm, RowProgram, Rowwise, Spread
from foretune.kernels.ops.rowwise_gradients import RowwiseRule, are_untraced
from foretune.kernels.torch_internals import assert_on_device, is_last_backward_pass, is_transformed

LAST_AXIS = "last axis"
"""In place of a `normalized_shape`."""

_torchs_layer_norm, _torchs_rms_norm = torchs(F, "layer_norm"), torchs(F, "rms_norm")
_torchs_cross_entropy = torchs(F, "cross_entropy")


@dataclass(frozen=True, eq=False)
class Softmax(Rowwise):
    """Its options are `(dim, _stacklevel, dtype)`."""

    def bind(self, input: Tensor, dim: Any = None, _stacklevel: int = 3, dtype: Any = None, *, out: Any = None) -> Call:
        return Call((input,), (), (dim, _stacklevel, dtype), out)

    def schema(self) -> str:
        return "(Tensor input, int dim) -> Tensor"

    def express(self, call: Call) -> Any:
        return super().express(call) if call.options[0] == -1 else Op.express(self, call)

    def covers(self, tensors: Tensors, options: Options) -> bool:
        (x,), (dim, _, dtype) = tensors, options
        return (
            type(dim) is int and -x.dim() <= dim < x.dim() and dim % x.dim() == x.dim() - 1 and dtype in (None, x.dtype)
        )

    def example(self, shape: Shape) -> Example:
        return Example((shape,), (), (-1, 3, None))


@dataclass(frozen=True, eq=False)
class _Norm(Rowwise):
    """Its options are `(normalized_shape, given)`, and then None if that is the call's eps and its scalar a default."""

    default_eps: ClassVar[Any] = torch.finfo(torch.float32).eps
    """Torch's `rms_norm` takes the epsilon of the dtype in which it computes, and for a kernel that is float32."""

    def call(self, tensors: Sequence[Tensor | None], shape: Any, eps: float | None, out: Any) -> Call:
        given = tuple([position for position, x in enumerate(tensors) if x is not None or position not in self.absent])
        passed: list[Any] = [tensors[position] for position in given]
        row = tuple(shape) if isinstance(shape, list) else shape
        if eps is None:
            return Call(tuple(passed), (self.default_eps,), (row, given, None), out)
        return Call(tuple(passed), (eps,), (row, given), out)

    def arguments(self, call: Call) -> tuple[Any, ...]:
        return call.tensors[0], call.tensors[0].shape[-1:], *call.tensors[1:], *call.scalars

    def express(self, call: Call) -> Any:
        return Op.express(self, call)

    def covers(self, tensors: Tensors, options: Options) -> bool:
        (shape, given), whole = options[:2], tensors[0].shape
        row = whole[-1:] if _is_last_axis(shape) else shape
        if not (isinstance(row, tuple) and set(map(type, row)) == {int} and whole[-len(row) :] == row):
            return False
        # Where the axes lie in another order, torch's `rms_norm` and transformers' lay their results out differently.
        if self.keeps_order and not (tensors[0].is_contiguous() or all(map(_is_row_major, tensors))):
            return False
        return [x.shape for x in tensors] == [row if self.extents[i] is Extent.COLUMN else whole for i in given]

    def form(self, count: int, options: Options) -> RowForm:
        return RowForm(1 if _is_last_axis(options[0]) else len(options[0]), options[1])

    def example(self, shape: Shape) -> Example:
        return super().example(shape)._replace(options=(LAST_AXIS, tuple(range(len(self.extents)))))


@dataclass(frozen=True, eq=False)
class LayerNorm(_Norm):
    default_eps: ClassVar[Any] = None

    def bind(
        self,
        input: Tensor,
        normalized_shape: Any,
        weight: Any = None,
        bias: Any = None,
        eps: Any = 1e-5,
        *,
        out: Any = None,
    ) -> Call:
        return self.call((input, weight, bias), normalized_shape, eps, out)

    def schema(self) -> str:
        rest = "Tensor? weight=None, Tensor? bias=None, float eps=1e-05"
        return f"(Tensor input, SymInt[] normalized_shape, {rest}) -> Tensor"


@dataclass(frozen=True, eq=False)
class RmsNorm(_Norm):
    def bind(
        self, input: Tensor, normalized_shape: Any, weight: Any = None, eps: Any = None, *, out: Any = None
    ) -> Call:
        return self.call((input, weight), normalized_shape, eps, out)

    def schema(self) -> str:
        return "(Tensor input, SymInt[] normalized_shape, Tensor? weight=None, float? eps=None) -> Tensor"


@dataclass(frozen=True, eq=False)
class AddRmsNorm(_Norm):
    def bind(self, input: Tensor, residual: Tensor, weight: Any = None, eps: Any = None, *, out: Any = None) -> Call:
        return self.call((input, residual, weight), LAST_AXIS, eps, out)

    def arguments(self, call: Call) -> tuple[Any, ...]:
        return *call.tensors, *call.scalars

    def schema(self) -> str:
        return "(Tensor input, Tensor residual, Tensor? weight=None, float? eps=None) -> (Tensor, Tensor)"


def _is_row_major(x: Tensor) -> bool:
    """Gaps and repeats aside."""
    steps = [step for size, step in zip(x.shape, x.stride(), strict=True) if size > 1 and step]
    return steps == sorted(steps, reverse=True)


def _is_last_axis(shape: Any) -> bool:
    # A tracer's stand-in for a shape can't be compared.
    return type(shape) is str and shape == LAST_AXIS


def norm_reference(function: Callable[..., Any], count: int) -> Reference:
    """From `function(*tensors, shape, eps)`, with None for each of its `count` tensors that a call leaves out."""

    def reference(*arguments: Any) -> Any:
        if arguments[-1] is None:
            *tensors, _, shape, given, eps = arguments
        else:
            *tensors, eps, shape, given = arguments
        every = [tensors[given.index(position)] if position in given else None for position in range(count)]
        return function(*every, shape, eps)

    return reference


def _row_of(x: Tensor, shape: Any) -> Any:
    return [x.size(-1)] if _is_last_axis(shape) else shape


def layer_norm(x: Tensor, weight: Any, bias: Any, shape: Any, eps: Any) -> Any:
    return _torchs_layer_norm(x, _row_of(x, shape), weight, bias, eps)


def rms_norm(x: Tensor, weight: Any, shape: Any, eps: Any) -> Any:
    return _torchs_rms_norm(x, _row_of(x, shape), weight, eps)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Any, shape: Any, eps: Any) -> Any:
    total = torch.add(x, residual)
    return rms_norm(total, weight, shape, eps), total


@dataclass(frozen=True, eq=False)
class CrossEntropy(Rowwise):
    """The kernel gives each row's loss. Its options are `(reduction, size_average, reduce, label_smoothing)`."""

    def bind(
        self,
        input: Tensor,
        target: Tensor,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        *,
        out: Any = None,
    ) -> Call:
        tensors = (input, target) if weight is None else (input, target, weight)
        return Call(tensors, (ignore_index,), (reduction, size_average, reduce, label_smoothing), out)

    def arguments(self, call: Call) -> tuple[Any, ...]:
        return *call.tensors, None, None, *call.scalars, None, call.options[0]

    def schema(self) -> str:
        unused = "Tensor? weight=None, bool? size_average=None, int ignore_index=-100, bool? reduce=None"
        return f'(Tensor input, Tensor target, {unused}, str reduction="mean", float label_smoothing=0.0) -> Tensor'

    def express(self, call: Call) -> Any:
        return Op.express(self, call)

    def covers(self, tensors: Tensors, options: Options) -> bool:
        is_plain = len(tensors) == 2 and options[0] in tuple(_FINISHES) and options[1:] == (None, None, 0)
        x, target = tensors[:2]
        return is_plain and x.dim() == 2 and target.dtype == torch.int64 and target.shape == x.shape[:1]

    def results_of(
        self, form: RowForm, options: Options, spreads: Sequence[Spread], shape: Shape
    ) -> tuple[RowProgram, list[Shape]]:
        return self.code_for(form, spreads), [shape[:1]]

    def arrange(self, tensors: Tensors, options: Options) -> Arrangement | None:
        by_row = super().arrange(tensors, options)
        if by_row is None:
            return None
        output = Output(by_row.shape[:1], (1,)) if options[0] == "none" else Output((), ())
        return Arrangement(by_row.shape, by_row.geometry, (output,), by_row.gather, _FINISHES[options[0]])

    def on_meta(self, call: Call) -> Any:
        # Torch's own loss can't run on meta tensors whose sizes are symbols.
        if not self.covers(call.tensors, call.options):
            return super().on_meta(call)
        return call.tensors[0].new_empty(call.tensors[1].shape if call.options[0] == "none" else ())

    def example(self, shape: Shape) -> Example:
        return super().example(shape)._replace(options=("none", None, None, 0.0))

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
    out.data.copy_(
        losses if reduction == "none" else total if reduction == "sum" else total / _counted(target, scalars)
    )


_FINISHES = {reduction: functools.partial(_reduce_losses, reduction) for reduction in ("none", "sum", "mean")}


def _counted(target: Tensor, scalars: Scalars) -> Tensor:
    return torch.count_nonzero(target != scalars[0])


def cross_entropy(x: Tensor, target: Tensor, *arguments: Any) -> Any:
    *weight, ignore_index, reduction, size_average, reduce, smoothing = arguments
    weight_ = weight[0] if weight else None
    return _torchs_cross_entropy(x, target, weight_, size_average, ignore_index, reduce, reduction, smoothing)


def losses_by_row(x: Tensor, target: Tensor, ignore_index: int) -> Any:
    return _torchs_cross_entropy(x, target.squeeze(-1), ignore_index=ignore_index, reduction="none")


class CrossEntropyRule(RowwiseRule):
    """Torch doesn't save the logits, so the node has a copy. That becomes their gradient, and so costs no memory."""

    works_in_place = True

    def adjustments(self, op: Op, tensors: Tensors, options: Options) -> NodeAdjustments:
        return NodeAdjustments(copied_operands=(0,))

    def save(self, forward: Forward, operands: Tensors, results: Tensors) -> Sequence[Any]:
        return *operands, _counted(operands[1], forward.scalars) if forward.options[0] == "mean" else None

    def run_gradient(self, forward: Forward, tensors: Tensors, options: Options) -> Any:
        copy = tensors[0]
        if are_untraced(tensors) and is_last_backward_pass() and copy.is_contiguous() and not is_transformed():
            return forward.run(self.gradient, tensors, forward.scalars, options, copy.detach())
        return super().run_gradient(forward, tensors, options)

    def seed(self, forward: Forward, saved: Tensors, result: int, grad: Tensor) -> Tensor:
        each = grad.float() if saved[2] is None else grad.float() / saved[2]
        return each.expand(saved[1].shape).unsqueeze(-1)


def along_last_axis(function: Callable[..., Any]) -> Reference:
    return lambda *arguments: function(*arguments[:-1], LAST_AXIS, arguments[-1])
