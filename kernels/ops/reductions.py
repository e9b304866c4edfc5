"""The reduction family: `sum` and `amax` over any axes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from foretune.kernels.config import Shape
from foretune.kernels.ops import tolerance
from foretune.kernels.ops.base import Backward, Example, Forward, Gradients, Op, Problems, Run
from foretune.kernels.ops.geometry import Arrangement, Fold, Output, Tensors, dense_strides
from foretune.kernels.ops.parameters import Call, Options
from foretune.kernels.ops.registry import register

Dim = int | Sequence[int] | None

_torchs_sum, _torchs_amax = torch.sum, torch.amax


@dataclass(eq=False)
class Reduction(Op):
    """An op that folds axes with an associative step. Its options are `(dim, keepdim)`."""

    combine: Literal["add", "maximum"]
    """The step. A maximum is NaN if either side is."""
    identity: float

    family = "reduction"
    axes = ("outer", "reduced", "inner")
    default_shapes = ((1, 25088, 16), (1, 6272, 32), (1, 1024, 4096), (32, 4, 1), (1024, 4096, 1), (1, 4194304, 1))
    filling_shapes = ((16384, 4096, 1), (1, 16384, 4096), (1, 2**26, 1))
    has_large_results = False

    def inputs_for(self, out: Any, tensors: Tensors) -> Tensors:
        # Torch adds up in the dtype of `out`, so a wider one holds a sum that the input's own can't.
        if self.combine == "add" and isinstance(out, Tensor) and isinstance(tensors[0], Tensor):
            return (tensors[0].to(out.dtype),)
        return tensors

    def arrange(self, tensors: Tensors, options: Options) -> Arrangement | None:
        (x,), (dim, keepdim) = tensors, options
        sizes = tuple(x.shape)
        if type(dim) is int and -len(sizes) <= dim < len(sizes) and type(keepdim) is bool and x.is_contiguous():
            # The usual call, which needs no search.
            before, after = sizes[:dim], sizes[dim:][1:]
            key, out_shape = (math.prod(before), sizes[dim], math.prod(after)), before + (1,) * keepdim + after
            return Arrangement(key, Fold(*key), (Output(out_shape, dense_strides(out_shape)),))
        reduced = _reduced_axes(dim, x.dim())
        if reduced is None or not isinstance(keepdim, bool):
            return None
        kept = [axis for axis in range(x.dim()) if axis not in reduced]
        out_shape = tuple(1 if a in reduced else sizes[a] for a in (range(x.dim()) if keepdim else kept))
        # The kept axes stay in order, since the output is row-major. The reduced ones go between them, in their
        # own memory order, at whichever place makes the whole dense. If none does, the input is copied.
        by_stride = sorted(reduced, key=x.stride, reverse=True)
        long = [axis for axis in reduced if sizes[axis] > 1] or reduced
        nearest = sum(axis < max(long) for axis in kept)
        for split in (nearest, *range(len(kept) + 1), nearest):
            order = [*kept[:split], *by_stride, *kept[split:]]
            strides = dense_strides(sizes, order[::-1])
            if dense := all(sizes[axis] == 1 or x.stride(axis) == strides[axis] for axis in order):
                break
        fold = Fold(*(math.prod(sizes[axis] for axis in axes) for axes in (kept[:split], reduced, kept[split:])))
        gather = None if dense else lambda tensors: (tensors[0].detach().permute(order).contiguous(),)
        return Arrangement(tuple(fold), fold, (Output(out_shape, dense_strides(out_shape)),), gather)

    def example(self, shape: Shape) -> Example:
        return self.example_call(shape, dim=1)

    def traffic(self, shape: Shape) -> int:
        return math.prod(shape) + shape[0] * shape[2]

    def answers(self, call: Call) -> list[tolerance.Answers]:
        if self.combine == "add":
            return [tolerance.as_float32_adds(self.reference, call)]
        (exact,) = tolerance.computed_in(self.reference, call, torch.float64)
        return [tolerance.Answers((exact,), torch.zeros_like(exact))]

    def tiled_axes(self, shape: Shape) -> Sequence[int]:
        return [axis for axis, size in enumerate(shape) if size == max(shape)]

    def plant_specials(self, tensors: Tensors) -> None:
        if self.combine == "maximum":
            tensors[0].abs_().neg_()  # Below the zero that a careless kernel starts from or pads with.
        super().plant_specials(tensors)


def _reduced_axes(dim: object, rank: int) -> list[int] | None:
    """The axes that `dim` names, or None if only torch can say what it means."""
    named = dim if isinstance(dim, tuple) else () if dim is None else (dim,)
    if rank == 0 or any(type(axis) is not int or not -rank <= axis < rank for axis in named):
        return None
    axes = sorted({axis % rank for axis in named})
    return None if len(axes) < len(named) else axes or list(range(rank))


class _ReductionBackward(Backward):
    """A sum saves nothing, and a maximum its input and its result."""

    def __init__(self, saves_result: bool) -> None:
        self.saves_result = saves_result

    def save(self, forward: Forward, operands: Tensors, results: Tensors) -> Sequence[Any]:
        return (*operands, *results) if self.saves_result else ()

    def gradients(self, forward: Forward, saved: Tensors, *grads: Any) -> Gradients:
        shape, (dim, keepdim) = forward.layouts[0], forward.options
        axes = _reduced_axes(dim, len(shape)) or []

        def with_axes(result: Tensor) -> Tensor:
            for axis in () if keepdim else axes:
                result = result.unsqueeze(axis)
            return result

        if not self.saves_result:
            return [with_axes(grads[0]).expand(shape)]
        # Equal maxima share the gradient evenly.
        is_maximum = with_axes(saved[1]) == saved[0]
        return [with_axes(grads[0]) / is_maximum.sum(axes, True) * is_maximum]


def _sum(input: Tensor, dim: Dim = None, keepdim: bool = False) -> Tensor:
    """The sum over `dim`, or over everything. One config always adds in one order."""
    return _torchs_sum(input, dim, keepdim)  # type: ignore[arg-type]


def _amax(input: Tensor, dim: Dim = (), keepdim: bool = False) -> Tensor:
    """The maximum over `dim`, or over everything. It is NaN where any element is."""
    return _torchs_amax(input, () if dim is None else dim, keepdim)  # type: ignore[arg-type]


total = register(Reduction.from_torch(_sum, "sum", combine="add", identity=0.0, backward=_ReductionBackward(False)))
amax = register(
    Reduction.from_torch(_amax, "amax", combine="maximum", identity=-math.inf, backward=_ReductionBackward(True))
)


def sum_to(grad: Tensor, shape: Shape, run: Run) -> Tensor:
    """Undo the broadcasting of an operand of `shape`. Compiled autograd does that itself, and needs no guard."""
    if is_dynamo_compiling() or grad.shape == shape:
        return grad
    axes = _spread_axes(shape, grad.dim())
    summed: Tensor = grad.sum(axes) if _lie_apart(axes, grad) else run(total, (grad,), (), (axes, False))
    return summed.reshape(shape) if 1 in shape else summed


def sums_to(tensors: Sequence[Tensor], result: Tensor) -> Problems:
    """The problems that `sum_to` meets for these operands."""
    for x in tensors:
        options = _spread_axes(x.shape, result.dim()), False
        if x.shape == result.shape or _lie_apart(options[0], result):
            continue
        if arrangement := total.arrange((result,), options):
            yield total, arrangement.shape


def _lie_apart(axes: tuple[int, ...], x: Tensor) -> bool:
    """Whether another axis lies between these, as an image's channels do. Our sum would then copy `x` first."""
    return len(axes) > 1 and axes[-1] - axes[0] >= len(axes) and x.is_contiguous()


def _spread_axes(shape: Shape, rank: int) -> tuple[int, ...]:
    """The axes along which `shape` is repeated when it is broadcast to `rank` axes."""
    extra = rank - len(shape)
    return *range(extra), *[axis for axis, size in enumerate(shape, extra) if size == 1]
