"""The elementwise family: an op is a scalar expression, applied with broadcasting."""

import math
from typing import ClassVar

import torch
from torch import Tensor

from foretune.kernels.config import Shape
from foretune.kernels.ops import tolerance
from foretune.kernels.ops.broadcasting import View, arrange_rows, arrange_views, broadcast_shape
from foretune.kernels.ops.expression_op import Accuracy, ExpressionOp
from foretune.kernels.ops.geometry import Arrangement, Tensors
from foretune.kernels.ops.parameters import Call, Options
from foretune.kernels.ops.tolerance import Answers

_MAGNITUDES = (0.0, 1e-38, 1e-20, 1e-7, 1e-4, 0.005, 0.5, 1.0, 3.0, 6.0, 20.0, 88.0, 100.0, 1e4, math.inf)
_SPECIALS = (math.nan, *_MAGNITUDES, *(-x for x in _MAGNITUDES))
_RELATIVE_NEAR_ZERO = 1e-5


class Elementwise(ExpressionOp):
    """An op on tensors that broadcast together, looked up by the number of elements in a result."""

    family = "elementwise"
    axes: ClassVar[tuple[str, ...]] = ("elements",)
    default_shapes: ClassVar[tuple[Shape, ...]] = (*((rows * 4096,) for rows in (1, 16, 128, 1024)), (1024 * 11008,))
    filling_shapes: ClassVar[tuple[Shape, ...]] = ((2**26,),)
    is_local = True
    biases: ClassVar[frozenset[int]] = frozenset()
    """The inputs that are usually shared by every row."""

    def stored_shape(self, shape: Shape) -> Shape:
        return (math.prod(shape),)

    def arrange(self, tensors: Tensors, options: Options) -> Arrangement | None:
        first, starts = tuple(tensors[0].shape), []
        for index, x in enumerate(tensors):
            if x.is_contiguous() and (index == 0 or x.shape == first):
                starts.append((index, 0, 0))
        if len(starts) == len(tensors) and len(self.axes) == len(self.program.results) == 1:
            return arrange_rows((math.prod(first),), first, *starts)
        views = [View(index, 0, tuple(x.shape), x.stride()) for index, x in enumerate(tensors)]
        shape = broadcast_shape([view.shape for view in views])
        return None if shape is None else arrange_views(views, self.stored_shape(shape), len(self.program.results))

    def traffic(self, shape: Shape) -> int:
        return sum(map(math.prod, self.example(shape).shapes)) + math.prod(shape) * len(self.program.results)

    def answers(self, call: Call) -> list[Answers]:
        dtype, exacts = call.tensors[0].dtype, tolerance.computed_in(self.reference, call, torch.float64)
        if self.accuracy is not Accuracy.OF_RESULT:
            found = tolerance.as_float32_computes(self.reference, call, exacts)
        elif self.program.tensors == 1 and dtype == torch.float32:
            found = [_tight_near_zero(tolerance.close_to(exact, dtype), call.tensors[0]) for exact in exacts]
        else:
            found = [tolerance.close_to(exact, dtype) for exact in exacts]
        if not any(bool(tensor.isinf().any()) for tensor in call.tensors):
            return found
        # At an infinity torch may give NaN, and the mathematical limit is right too.
        far = call._replace(tensors=tuple(tensor.double().clamp(-1e100, 1e100) for tensor in call.tensors))
        limits = tolerance.computed_in(self.reference, far, torch.float64)
        return [
            Answers((*values, torch.where(values[0].isnan(), limit.to(dtype).double(), values[0])), allowance)
            for (values, allowance), limit in zip(found, limits, strict=True)
        ]

    def tiled_axes(self, shape: Shape) -> list[int]:
        return [axis for axis, size in enumerate(shape) if size == max(shape)]

    def plant_specials(self, tensors: Tensors) -> None:
        specials = torch.tensor(_SPECIALS).to(tensors[0])
        for index, tensor in enumerate(tensors):
            flat = tensor.mul_(3).view(-1)
            # A narrow bias keeps most of its ordinary values, or nothing else would be checked.
            count = min(len(specials), (len(flat) + 3) // 4)
            flat[:count] = flat[len(flat) - count :] = specials.roll(5 * index)[:count]


def _tight_near_zero(answers: Answers, x: Tensor) -> Answers:
    size = x.reshape(-1).abs()
    tight = torch.minimum(answers.allowance, _RELATIVE_NEAR_ZERO * answers.values[0].abs())
    return answers._replace(allowance=torch.where((size > 1e-30) & (size < 0.01), tight, answers.allowance))
