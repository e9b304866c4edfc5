"""How a call's tensors lie in memory, in the few forms that kernels can walk. Strides count elements."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foretune.kernels.config import Shape

Tensors = tuple[Tensor, ...]
Scalars = tuple[float, ...]

Launch = Callable[[Any, Tensors, Scalars], object]
"""`launch(out, tensors, scalars)` runs a kernel. `out` is a tensor, or a tuple where the call has several outputs.

The caller vouches for dtype, device, shapes and strides, and that `out` overlaps no input, unless the op is
elementwise and `out` is exactly that input. Addresses, and so alignment, differ from call to call. Calls may
come from several threads at once.
"""


class Operand(NamedTuple):
    """Where one input of an elementwise expression is read, or one result is written.

    Element (plane, row, column) is `offset + dot(strides, (plane, row, column))` past the start of input or output
    number `source`. The column stride is 1, or 0 for an input that is constant along a row.
    """

    source: int
    offset: int
    strides: tuple[int, int, int]


class Walk(NamedTuple):
    """An elementwise call as `planes` x `rows` x `columns`, which is the order of the results in memory."""

    planes: int
    rows: int
    columns: int
    operands: tuple[Operand, ...]
    results: tuple[Operand, ...]
    """A lone result is dense."""

    @property
    def elements(self) -> int:
        return self.planes * self.rows * self.columns


class Fold(NamedTuple):
    """A reduction of a dense [outer, reduced, inner] input to a dense [outer, inner] output."""

    outer: int
    reduced: int
    inner: int


class Product(NamedTuple):
    """Dense `x[m, k] @ weight[n, k].T`, plus a dense `bias[n]` if there is one, into a dense [m, n] output."""

    m: int
    k: int
    n: int
    has_bias: bool
    transposed: bool = False
    """The weight lies in memory as a dense [k, n]."""


class Output(NamedTuple):
    """A tensor that a call returns. It has no gaps."""

    shape: Shape
    strides: Shape
    dtype: torch.dtype | None = None
    """None stands for the call's."""


class Arrangement(NamedTuple):
    """All that follows from the shapes and strides of a call's tensors. No size in it is zero."""

    shape: Shape
    """What the call is looked up by."""
    geometry: Any
    """What the family tells its templates, such as a `Walk`."""
    outputs: tuple[Output, ...]
    gather: Callable[[Tensors], Tensors] | None = None
    """Copies the inputs into the form that `geometry` describes, where they aren't in it already."""
    finish: Callable[..., None] | None = None
    """Called as `finish(launch, out, tensors, scalars)` in place of a kernel that doesn't give the outputs itself."""

    @classmethod
    def dense(cls, shape: Shape, geometry: Any, tensors: Tensors, *outputs: Shape) -> "Arrangement":
        """For a kernel that reads and writes contiguous tensors. Any other input is copied first."""
        gather = None if all(x.is_contiguous() for x in tensors) else lambda tensors: tuple(map(dense_copy, tensors))
        return cls(shape, geometry, tuple([Output(each, dense_strides(each)) for each in outputs]), gather)

    def around(self, launch: Launch) -> Launch:
        """The whole call, given the launch of its kernel."""
        gather = self.gather
        kernel = launch if gather is None else lambda out, tensors, scalars: launch(out, gather(tensors), scalars)
        return kernel if self.finish is None else functools.partial(self.finish, kernel)


def as_tuple(results: Any) -> Tensors:
    """A call's results, of which there may be just one."""
    return tuple(results) if isinstance(results, tuple | list) else (results,)


def dense_copy(x: Tensor) -> Tensor:
    # `as_strided` has torch's error for a storage that has been released. The copy alone would crash on one.
    return x.detach().as_strided(x.shape, x.stride()).contiguous()


def dense_strides(shape: Shape, order: list[int] | None = None) -> Shape:
    """The strides of a gapless tensor whose axes, fastest first, are `order`. By default it is row-major."""
    if order is None and 0 < len(shape) < 3:  # Most are, and each new shape of a call asks.
        return (*shape[1:], 1)
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape))) if order is None else order:
        strides[axis] = step
        step *= shape[axis]
    return tuple(strides)
