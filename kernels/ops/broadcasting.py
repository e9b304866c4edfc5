"""Arranging an elementwise call: torch's broadcasting and output strides, then the fewest axes."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from foretune.kernels.config import Shape
from foretune.kernels.ops.geometry import Arrangement, Operand, Output, Tensors, Walk, dense_strides

_CHANNELS_LAST = [1, 3, 2, 0]


class View(NamedTuple):
    """An input of the expression, as a window on tensor number `source` of the call."""

    source: int
    offset: int
    shape: Shape
    strides: Shape


def arrange_views(views: Sequence[View], key: Shape, results: int = 1) -> Arrangement:
    """Arrange `views`, which must broadcast, for a call that is looked up by `key`."""
    shape = broadcast_shape([view.shape for view in views])
    assert shape is not None
    spread = [_spread(view, shape) for view in views]
    out_strides = _shared_strides(shape, views) or dense_strides(shape, _axis_order(shape, spread))
    order = _fastest_first(out_strides)
    outputs = (Output(shape, out_strides),) * results
    written = [View(index, 0, shape, out_strides) for index in range(results)]
    walk = walk_views(spread, written)
    if walk is not None:
        return Arrangement(key, walk, outputs)
    # Copy the inputs whose fastest axis has gaps, and if that isn't enough then all that are unlike the output.
    fastest = next(axis for axis in order if shape[axis] > 1)
    for copied in (
        [view.strides[fastest] > 1 for view in spread],
        [any(view.strides[axis] != out_strides[axis] for axis in order if shape[axis] > 1) for view in spread],
    ):
        gathered = [
            View(index, 0, shape, out_strides if copy else view.strides)
            for index, (view, copy) in enumerate(zip(spread, copied, strict=True))
        ]
        if walk := walk_views(gathered, written):
            break
    assert walk is not None
    return Arrangement(key, walk, outputs, functools.partial(_gather, spread, copied, out_strides))


def arrange_rows(key: Shape, shape: Shape, *starts: tuple[int, int, int]) -> Arrangement:
    """A shortcut past `arrange_views`, for row-major inputs and one result.

    `key` is rows and columns, or elements alone. Each input is a tensor's number, an offset and the stride of its rows.
    """
    rows = key[0] if len(key) == 2 else 1
    operands, results = _along_rows(starts, key[-1] * (rows > 1))
    return Arrangement(key, Walk(1, rows, key[-1], operands, results), (Output(shape, dense_strides(shape)),))


@functools.lru_cache(maxsize=1024)
def _along_rows(starts: tuple[tuple[int, int, int], ...], width: int) -> tuple[tuple[Operand, ...], ...]:
    """The inputs and the result. Calls that differ only in their number of rows share them."""
    operands = tuple(Operand(source, offset, (0, stride, 1)) for source, offset, stride in starts)
    return operands, (Operand(0, 0, (0, width, 1)),)


def broadcast_shape(shapes: Sequence[Shape]) -> Shape | None:
    """The shape that all of `shapes` broadcast to, or None if there is none."""
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if size != 1:
                if result[axis] not in (1, size):
                    return None
                result[axis] = size
    return tuple(result)


def _spread(view: View, shape: Shape) -> View:
    if view.shape == shape:
        return view
    missing = len(shape) - len(view.shape)
    pairs = zip(view.shape, view.strides, shape[missing:], strict=True)
    strides = (0,) * missing + tuple(stride if size == full else 0 for size, stride, full in pairs)
    return View(view.source, view.offset, shape, strides)


def _fastest_first(strides: Shape) -> list[int]:
    return sorted(range(len(strides)), key=strides.__getitem__)


def _shared_strides(shape: Shape, views: Sequence[View]) -> Shape | None:
    """The output's strides where all the inputs have its shape and one dense layout, by torch's shortcuts.

    They differ from the sorted order only along axes of length 1, but from those a convolution tells channels-last.
    """
    if any(view.shape != shape for view in views):
        return None

    def lie_as(strides: Shape) -> bool:
        return all(n == 1 or a == b for v in views for n, a, b in zip(shape, v.strides, strides, strict=True))

    for order in (None, _CHANNELS_LAST) if len(shape) == len(_CHANNELS_LAST) else (None,):
        if lie_as(strides := dense_strides(shape, order)):
            return strides
    first = views[0].strides
    is_dense = lie_as(dense_strides(shape, _fastest_first(first)))
    return first if is_dense and all(view.strides == first for view in views) else None


def _axis_order(shape: Shape, views: Sequence[View]) -> list[int]:
    """The output's axes, fastest first, as torch orders them: the first input with an opinion decides."""
    order = list(reversed(range(len(shape))))

    def slower(first: int, second: int) -> bool | None:
        for view in views:
            a, b = view.strides[first], view.strides[second]
            if a and b and (a != b or shape[first] > shape[second]):
                return a >= b
        return None

    # The comparison is no total order, so the sort must be the same insertion sort as torch's.
    for start in range(1, len(order)):
        moving = start
        for other in reversed(range(start)):
            verdict = slower(order[other], order[moving])
            if verdict:
                order[other], order[moving] = order[moving], order[other]
                moving = other
            elif verdict is not None:
                break
    return order


def walk_views(inputs: Sequence[View], results: Sequence[View]) -> Walk | None:
    """The walk over views of one shape, in the results' order, if there is one."""
    shape, views = results[0].shape, [*inputs, *results]
    sizes: list[int] = []
    strides: list[list[int]] = []  # By merged axis, fastest first, then by view.
    for axis in _fastest_first(results[0].strides):
        if shape[axis] == 1:
            continue
        steps = [view.strides[axis] for view in views]
        if sizes and steps == [step * sizes[-1] for step in strides[-1]]:
            sizes[-1] *= shape[axis]
        else:
            sizes.append(shape[axis])
            strides.append(steps)
    if not sizes:
        sizes, strides = [1], [[1] * len(views)]
    if len(sizes) > 3 or max(strides[0]) > 1:
        return None
    columns, rows, planes = [*sizes, 1, 1][:3]
    column, row, plane = [*strides, [0] * len(views), [0] * len(views)][:3]
    operands = tuple(Operand(v.source, v.offset, (plane[i], row[i], column[i])) for i, v in enumerate(views))
    return Walk(planes, rows, columns, operands[: len(inputs)], operands[len(inputs) :])


def _gather(views: Sequence[View], copied: Sequence[bool], strides: Shape, tensors: Tensors) -> Tensors:
    def take(view: View, copy: bool) -> Tensor:
        source = tensors[view.source].detach()
        window = source.as_strided(view.shape, view.strides, source.storage_offset() + view.offset)
        if not copy:
            return window
        return torch.empty_strided(view.shape, strides, dtype=source.dtype, device=source.device).copy_(window)

    return tuple(map(take, views, copied))
