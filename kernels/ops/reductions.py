"""The reduction family: `sum` and `amax` over any axes."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from foretune.kernels.config import Shape
from foretune.kernels.ops.base import Call, Example, Op, Options
from foretune.kernels.ops.geometry import Arrangement, Fold, Tensors, dense_strides
from foretune.kernels.ops.registry import register


@dataclass(frozen=True, eq=False)
class Reduction(Op):
    """An op that folds axes with an associative step. Its options are `(dim, keepdim)`."""

    combine: Literal["add", "maximum"]
    """The step. A maximum is NaN if either side is."""
    identity: float

    family: ClassVar[str] = "reduction"
    axes: ClassVar[tuple[str, ...]] = ("outer", "reduced", "inner")
    default_shapes: ClassVar[tuple[Shape, ...]] = (
        (1, 25088, 16),
        (1, 6272, 32),
        (1, 1024, 4096),
        (32, 4, 1),
        (1024, 4096, 1),
        (1, 4194304, 1),
    )

    def bind(self, input: Tensor, dim: Any = None, keepdim: bool = False, *, out: Tensor | None = None) -> Call:
        return Call((input,), (), (tuple(dim) if isinstance(dim, list) else dim, keepdim), out)

    def arrange(self, tensors: Tensors, options: Options) -> Arrangement | None:
        (x,), (dim, keepdim) = tensors, options
        sizes = tuple(x.shape)
        if type(dim) is int and -len(sizes) <= dim < len(sizes) and type(keepdim) is bool and x.is_contiguous():
            # The usual call, which needs no search.
            before, after = sizes[:dim], sizes[dim:][1:]
            key, out_shape = (math.prod(before), sizes[dim], math.prod(after)), before + (1,) * keepdim + after
            return Arrangement(key, Fold(*key), out_shape, dense_strides(out_shape))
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
        outer, length, inner = (math.prod(sizes[a] for a in axes) for axes in (kept[:split], reduced, kept[split:]))
        gather = None if dense else lambda tensors: (tensors[0].detach().permute(order).contiguous(),)
        fold = Fold(outer, length, inner)
        return Arrangement((outer, length, inner), fold, out_shape, dense_strides(out_shape), gather)

    def example(self, shape: Shape) -> Example:
        return Example((shape,), (), (1, False))

    def traffic(self, shape: Shape) -> int:
        return math.prod(shape) + shape[0] * shape[2]

    def flops(self, shape: Shape) -> int:
        return math.prod(shape)


def _reduced_axes(dim: object, rank: int) -> list[int] | None:
    """The axes that `dim` names, or None if only torch can say what it means."""
    named = dim if isinstance(dim, tuple) else () if dim is None else (dim,)
    if rank == 0 or any(type(axis) is not int or not -rank <= axis < rank for axis in named):
        return None
    axes = sorted({axis % rank for axis in named})
    return None if len(axes) < len(named) else axes or list(range(rank))


def _amax(x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    return torch.amax(x, () if dim is None else dim, keepdim)


total = register(Reduction("sum", torch.sum, "add", 0.0))
amax = register(Reduction("amax", _amax, "maximum", -math.inf))
