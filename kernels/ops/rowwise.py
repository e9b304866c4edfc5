"""The row-wise family: an expression that mixes elementwise math with reductions along the last axes."""

import enum
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from foretune.kernels.config import Shape
from foretune.kernels.expression import Program, rows
from foretune.kernels.expression.simplify import simplified
from foretune.kernels.ops.base import Example
from foretune.kernels.ops.broadcasting import broadcast_shape
from foretune.kernels.ops.expression_op import ExpressionOp
from foretune.kernels.ops.geometry import Arrangement, Output, Tensors, as_tuple, dense_copy, dense_strides
from foretune.kernels.ops.parameters import Options
from foretune.kernels.torch_internals import torchs_own_kernels

MOST_COLUMNS = 2**24
"""Up to here float32 holds every position in a row exactly."""


class Extent(enum.IntEnum):
    """What a tensor has one value for."""

    ELEMENT = enum.auto()
    ROW = enum.auto()
    COLUMN = enum.auto()
    """As an input, a weight that all rows share. As a result, the sum of its expression over the rows."""


@dataclass(frozen=True, eq=False)
class RowProgram:
    """All of a call that shapes a kernel's code. Tensors, scalars and results are the call's, by position."""

    program: Program
    inputs: tuple[Extent, ...]
    results: tuple[Extent, ...]
    """One that is per row doesn't vary along the row."""

    @property
    def per_row(self) -> list[int]:
        return [position for position, extent in enumerate(self.inputs) if extent is Extent.ROW]


class Rows(NamedTuple):
    """A call on `rows` x `columns`. Outputs are dense, and so is each row of an input."""

    rows: int
    columns: int
    strides: tuple[int, ...]
    """From one row to the next, for each input. It may be 0, and is for one that is per column."""
    code: RowProgram


class RowForm(NamedTuple):
    """What a call's options say about its tensors."""

    axes: int
    """How many of the last axes make up a row."""
    given: tuple[int, ...]
    """Which of the program's tensors the call passes."""
    wanted: tuple[int, ...] = ()
    """For a backward op, which of them get gradients. Each gradient is shaped like its tensor."""


class Spread(NamedTuple):
    """How an input covers the call's shape."""

    extent: Extent
    shape: Shape
    """Its own shape, or the larger one that it must be expanded to."""


class _Layout(NamedTuple):
    """How a call's tensors, broadcast to `shape`, lie as rows."""

    shape: Shape
    spreads: list[Spread]
    strides: tuple[int, ...]
    order: list[int] | None = None
    """The results' axes, slowest first. None is row-major."""
    gather: Callable[[Tensors], Tensors] | None = None


@dataclass(eq=False)
class Rowwise(ExpressionOp):
    """An op on tensors that broadcast together, looked up by its rows and columns."""

    _: KW_ONLY
    extents: tuple[Extent, ...]
    """Of the program's tensors, in a usual call."""
    absent: Mapping[int, float] = field(default_factory=dict)
    """The value of each tensor that a call may leave out."""
    keeps_order: bool = False
    """Whether torch lays the results out in the order of the first input's strides, and not row-major."""

    family = "rowwise"
    axes = ("rows", "columns")
    default_shapes = ((1, 4096), (128, 768), (16384, 64), (4096, 1024), (64, 32000))
    filling_shapes = ((16384, 4096), (2112, 32000))

    def stored_shape(self, shape: Shape) -> Shape:
        return math.prod(shape[:-1]), shape[-1] if shape else 1

    def form(self, count: int, options: Options) -> RowForm:
        """Of a call with `count` tensors that is covered."""
        return RowForm(1, tuple(range(count)))

    def arrange(self, tensors: Tensors, options: Options) -> Arrangement | None:
        if not self.covers(tensors, options):
            return None
        axes, given, wanted = self.form(len(tensors), options)
        layout = (axes == 1 and _usual_layout(tensors)) or _any_layout(tensors, axes, self.keeps_order)
        if not layout:
            return None
        shape, spreads, strides, order, gather = layout
        code = self.code(given, wanted, tuple([spread.extent for spread in spreads]))
        results = [spreads[given.index(position)].shape for position in wanted] or [
            shape[:-axes] + (1,) * axes * self.keeps_axis if extent is Extent.ROW else shape for extent in code.results
        ]
        outputs = [_output(own, order, code.program.result_type(index)) for index, own in enumerate(results)]
        key = math.prod(shape[:-axes]), math.prod(shape[-axes:])
        return Arrangement(key, Rows(*key, strides, code), tuple(outputs), gather)

    @functools.lru_cache(maxsize=1024)  # noqa: B019
    def code(self, given: tuple[int, ...], wanted: tuple[int, ...], inputs: tuple[Extent, ...]) -> RowProgram:
        """For calls of one `RowForm`, whose tensors have these extents."""
        return RowProgram(simplified(self.program.with_inputs(given, self.absent)), inputs, self.result_extents)

    @functools.cached_property
    def result_extents(self) -> tuple[Extent, ...]:
        return tuple(Extent.ROW if is_per_row else Extent.ELEMENT for is_per_row in rows.per_row_results(self.program))

    @functools.cached_property
    def likely_codes(self) -> list[RowProgram]:
        """That of the op's example, and then of each call that leaves tensors out."""
        optional = (subset for n in range(len(self.absent) + 1) for subset in itertools.combinations(self.absent, n))
        givens = [tuple(i for i in range(len(self.extents)) if i not in left_out) for left_out in optional]
        return [self.code(given, (), tuple(self.extents[i] for i in given)) for given in givens]

    @functools.cached_property
    def keeps_axis(self) -> bool:
        """Whether a result that is per row has an axis of length 1 for the row. A reference may go either way."""
        tensors = [torch.ones(shape, dtype=torch.float32, device="cpu") for shape in self.example((2, 3)).shapes]
        with torchs_own_kernels():
            return all(y.dim() == 2 for y in as_tuple(self.reference(*tensors, *self.scalars)))

    def example(self, shape: Shape) -> Example:
        of = {Extent.ELEMENT: shape, Extent.ROW: (shape[0], 1), Extent.COLUMN: shape[1:]}
        shapes = (shape[:1] if self.program.input_type(i) == torch.int64 else of[e] for i, e in enumerate(self.extents))
        return Example(tuple(shapes), self.scalars)

    def traffic(self, shape: Shape) -> int:
        written = (shape[0] if extent is Extent.ROW else math.prod(shape) for extent in self.result_extents)
        return sum(map(math.prod, self.example(shape).shapes)) + sum(written)

    def plant_specials(self, tensors: Tensors) -> None:
        x = tensors[0]
        x[1::3].sub_(8)  # Below the zero that a careless kernel starts from or pads with.
        x[len(x) // 2, 1::2] = -math.inf
        super().plant_specials(tensors)

    def axis_to_shorten(self, shape: Shape) -> int:
        # A row keeps its length for as long as it can, since that decides the code that runs.
        return 0 if shape[0] > 1 else 1


def _usual_layout(tensors: Tensors) -> _Layout | None:
    """A shortcut for dense tensors that each have the whole shape, or are a weight or an index."""
    shape, spreads, strides = tuple(tensors[0].shape), [], []
    if not shape or shape[-1] > MOST_COLUMNS:
        return None
    for x in tensors:
        if x.dtype == torch.int64:
            extent, own, stride = Extent.ROW, shape[:-1], 1
        elif x.dim() == len(shape):
            extent, own, stride = Extent.ELEMENT, shape, shape[-1]
        else:
            extent, own, stride = Extent.COLUMN, shape[-1:], 0
        if x.shape != own or not x.is_contiguous():
            return None
        spreads.append(Spread(extent, own))
        strides.append(stride)
    return _Layout(shape, spreads, tuple(strides))


def _any_layout(tensors: Tensors, axes: int, keeps_order: bool) -> _Layout | None:
    # An index tensor has no axis for the row.
    shapes = [(*x.shape, 1) if x.dtype == torch.int64 else tuple(x.shape) for x in tensors]
    shape, first = broadcast_shape(shapes), tensors[0]
    if shape is None or len(shape) < axes or (columns := math.prod(shape[-axes:])) > MOST_COLUMNS:
        return None
    lead, order = len(shape) - axes, list(range(len(shape)))
    if keeps_order and first.shape == shape and not first.is_contiguous() and 0 not in first.stride():
        order.sort(key=first.stride().__getitem__, reverse=True)
        if [axis for axis in order if shape[axis] > 1][-1] < lead and columns > 1:
            return None
        order = [axis for axis in order if axis < lead] + list(range(lead, len(shape)))
    spreads = [_spread(own, shape, lead, x.dtype == torch.int64) for own, x in zip(shapes, tensors, strict=True)]
    found = [_row_stride(x, own, s, shape, order, lead) for x, own, s in zip(tensors, shapes, spreads, strict=True)]
    copied, dense = [stride is None for stride in found], {Extent.ELEMENT: columns, Extent.ROW: 1, Extent.COLUMN: 0}
    strides = tuple(dense[s.extent] if step is None else step for step, s in zip(found, spreads, strict=True))
    gather = functools.partial(_gather, spreads, copied, order) if any(copied) else None
    return _Layout(shape, spreads, strides, order, gather)


def _spread(own: Shape, shape: Shape, lead: int, is_index: bool) -> Spread:
    padded = (1,) * (len(shape) - len(own)) + own
    per_row = (*shape[:lead], *[1] * (len(shape) - lead))
    if padded[lead:] == shape[lead:] and not is_index:
        if own == shape or (len(own) > len(shape) - lead and padded == shape):
            return Spread(Extent.ELEMENT, own)
        if math.prod(padded[:lead]) == 1:
            return Spread(Extent.COLUMN, own)
    elif math.prod(padded[lead:]) == 1:
        return Spread(Extent.ROW, per_row)
    return Spread(Extent.ELEMENT, shape)


def _row_stride(x: Tensor, own: Shape, spread: Spread, shape: Shape, order: list[int], lead: int) -> int | None:
    """The step between the rows of `x` when they are taken in `order`, or None if it must be copied."""
    missing = len(shape) - len(own)
    strides = [0] * missing + [step if size > 1 else 0 for size, step in zip(own, (*x.stride(), 0), strict=False)]
    row = zip(shape[lead:], strides[lead:], dense_strides(shape[lead:]), strict=True)
    if spread.extent is not Extent.ROW and any(size > 1 and step != dense for size, step, dense in row):
        return None
    long = [axis for axis in order[:lead] if shape[axis] > 1]
    if any(strides[slow] != strides[fast] * shape[fast] for slow, fast in itertools.pairwise(long)):
        return None
    return strides[long[-1]] if long else 0


def _output(shape: Shape, order: list[int] | None, dtype: torch.dtype | None) -> Output:
    # A result with fewer axes is per column, or per row without an axis for the row.
    own = order and order[: len(shape)][::-1]
    return Output(shape, dense_strides(shape, own if own and max(own) < len(shape) else None), dtype)


def _gather(spreads: Sequence[Spread], copied: Sequence[bool], order: list[int], tensors: Tensors) -> Tensors:
    def copy(x: Tensor, spread: Spread) -> Tensor:
        x = (x.unsqueeze(-1) if x.dtype == torch.int64 else x).expand(spread.shape)
        return dense_copy(x.permute(order) if x.dim() == len(order) else x)

    return tuple(copy(x, s) if is_copied else x for x, s, is_copied in zip(tensors, spreads, copied, strict=True))
