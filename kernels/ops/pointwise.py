"""The elementwise family: an op is a scalar expression, applied with broadcasting."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

from foretune.kernels.config import Shape
from foretune.kernels.errors import UsageError
from foretune.kernels.expression import Program
from foretune.kernels.ops.base import Call, Example, Op, Options, Scalars
from foretune.kernels.ops.broadcasting import View, arrange_rows, arrange_views, broadcast_shape
from foretune.kernels.ops.geometry import Arrangement, Tensors, dense_strides


@dataclass(frozen=True, eq=False)
class Elementwise(Op):
    """An op on tensors that broadcast together, looked up by its number of output elements."""

    program: Program
    signature: inspect.Signature
    """The tensors, then the scalars, then `inplace` if torch's function has it."""
    scalars: Scalars = ()
    """The scalars' defaults, with which the op is tuned."""
    vetted: bool = False
    """Tests check this op on every half-precision input, so its math need be no better than its output.

    Other expressions might magnify an error, as `exp(x) - 1` does, and always get float32 math in full.
    """
    accepts: Callable[..., bool] | None = None
    """Whether the expression holds for these scalars. If not, torch gives the result or the error."""
    autocasts: bool = False
    """Whether the reference is a user's, which may call anything that autocast acts on."""
    _unless_given: tuple[Any, ...] | None = field(init=False, repr=False)

    family: ClassVar[str] = "elementwise"
    axes: ClassVar[tuple[str, ...]] = ("elements",)
    default_shapes: ClassVar[tuple[Shape, ...]] = (
        *((rows * 4096,) for rows in (1, 16, 128, 1024)),
        (1024 * 11008,),
    )

    def __post_init__(self) -> None:
        scalars = list(self.signature.parameters.values())[self.tensor_count :]
        optional = all(parameter.default is not parameter.empty for parameter in scalars)
        object.__setattr__(self, "_unless_given", self.scalars if optional else None)

    @property
    def tensor_count(self) -> int:
        """How many tensors a call passes."""
        return self.program.tensors

    def follows_autocast(self) -> bool:
        # Of all the activations, torch lists only this one.
        return self.autocasts or self.name.endswith("softplus")

    def stored_shape(self, shape: Shape) -> Shape:
        return (math.prod(shape),)

    def bind(self, /, *args: Any, out: Any = None, **kwargs: Any) -> Call:
        count = self.tensor_count
        if not kwargs and len(args) == count and self._unless_given is not None:
            return Call(args, self._unless_given, (), out)
        try:
            bound = self.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.name}(): {error}") from None
        bound.apply_defaults()
        inplace = bool(bound.arguments.pop("inplace", False))
        values = tuple(bound.arguments.values())
        return Call(values[:count], values[count:], (), out, inplace)

    def arrange(self, tensors: Tensors, options: Options) -> Arrangement | None:
        first = tuple(tensors[0].shape)
        if len(self.axes) == 1 and all(x.is_contiguous() and x.shape == first for x in tensors):
            return arrange_rows((math.prod(first),), first, *[(index, 0, 0) for index in range(len(tensors))])
        views = [View(index, 0, tuple(x.shape), x.stride()) for index, x in enumerate(tensors)]
        shape = broadcast_shape([view.shape for view in views])
        return None if shape is None else arrange_views(views, self.stored_shape(shape))

    def example(self, shape: Shape) -> Example:
        return Example((shape,) * self.tensor_count, self.scalars)

    def traffic(self, shape: Shape) -> int:
        return sum(map(math.prod, self.example(shape).shapes)) + math.prod(shape)

    def flops(self, shape: Shape) -> int:
        return math.prod(shape) * sum(1 for step in self.program.steps if step.args)


@dataclass(frozen=True, eq=False)
class _ByRows(Elementwise):
    activation: Elementwise | None = None
    """The op that is fused in."""

    axes: ClassVar[tuple[str, ...]] = ("rows", "columns")

    def stored_shape(self, shape: Shape) -> Shape:
        return math.prod(shape[:-1]), shape[-1] if shape else 1


@dataclass(frozen=True, eq=False)
class Biased(_ByRows):
    """An op on a tensor and a bias along its last axis."""

    default_shapes: ClassVar[tuple[Shape, ...]] = (
        (25088, 16),
        (6272, 32),
        (1, 4096),
        (128, 4096),
        (1024, 4096),
    )

    def arrange(self, tensors: Tensors, options: Options) -> Arrangement | None:
        (x, bias), shape = tensors, tuple(tensors[0].shape)
        key = self.stored_shape(shape)
        if min(key) > 1 and bias.shape == key[1:] and bias.stride() == (1,) and x.stride() == dense_strides(shape):
            return arrange_rows(key, shape, (0, 0, key[1]), (1, 0, 0))
        return super().arrange(tensors, options)

    def example(self, shape: Shape) -> Example:
        return Example((shape, shape[1:]), self.scalars)


@dataclass(frozen=True, eq=False)
class Gated(_ByRows):
    """An op on the two halves of one tensor's last axis: the gate, then up."""

    default_shapes: ClassVar[tuple[Shape, ...]] = ((1, 11008), (16, 11008), (128, 11008), (1024, 11008))

    @property
    def tensor_count(self) -> int:
        return 1

    def arrange(self, tensors: Tensors, options: Options) -> Arrangement | None:
        (x,) = tensors
        shape = (*x.shape[:-1], half_width(self.name, x.shape))
        key, width = self.stored_shape(shape), shape[-1]
        if min(key) > 1 and x.stride() == dense_strides(x.shape):
            return arrange_rows(key, shape, (0, 0, 2 * width), (0, width, 2 * width))
        return arrange_views([View(0, offset, shape, x.stride()) for offset in (0, width * x.stride(-1))], key)

    def example(self, shape: Shape) -> Example:
        return Example(((shape[0], 2 * shape[1]),), self.scalars)


def half_width(name: str, shape: Shape) -> int:
    """The width of the gate in a gated op's input, or a `UsageError`."""
    if not shape or shape[-1] % 2:
        raise UsageError(f"{name} needs a last axis of even length (gate, then up), not shape {list(shape)}")
    return shape[-1] // 2
