"""Work that is cut into pieces: their sizes, their ragged ends, and the memory in which they meet."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from foretune.kernels import torch_internals
from foretune.kernels.backends.base import Launch
from foretune.kernels.backends.cpu.ir import Reg, split
from foretune.kernels.ops import Scalars
from foretune.kernels.ops.geometry import Tensors

Count = TypeVar("Count", int, Reg)

_BYTES = {"i16": 2, "float": 4, "double": 8}


def pieces_in(length: Count, piece: Count | int) -> Count:
    """How many pieces cover `length`."""
    return (length + piece - 1) // piece


def round_up(length: Count, piece: Count | int) -> Count:
    return (length + piece - 1) // piece * piece


def halves(values: Reg) -> tuple[Reg, Reg]:
    lanes = values.lanes
    if lanes == 2:
        return values.lane(0), values.lane(1)
    return values.shuffle(range(lanes // 2)), values.shuffle(range(lanes // 2, lanes))


def joined(parts: Sequence[Reg]) -> Reg:
    """One vector of `parts`, which are alike and number a power of two."""
    if len(parts) == 1:
        return parts[0]
    low, high = joined(parts[: len(parts) // 2]), joined(parts[len(parts) // 2 :])
    return low.shuffle(range(2 * low.lanes), high)


def interleaved(values: Reg) -> Reg:
    """A vector of the even elements and then the odd ones, put back in the order that they have in memory."""
    return values.shuffle([lane // 2 + lane % 2 * (values.lanes // 2) for lane in range(values.lanes)])


def lanes_below(count: Reg, lanes: int) -> Reg:
    """A mask of the first `count` lanes."""
    f = count.function
    numbers = f.pack([f.constant("i32", lane) for lane in range(lanes)])
    return numbers < count.intrinsic("smin", lanes).cast("trunc", "i32").splat(lanes)


def store_first(pointer: Reg, values: Reg, count: Reg) -> None:
    """Write the first `count` lanes, or all if there are fewer."""
    f, size = pointer.function, _BYTES[split(values.type)[1]]
    with f.when(count >= values.lanes):
        pointer.store(values)
    if values.lanes > 1:
        with f.when(count < values.lanes):
            spare = f.buffer(values.lanes * size)
            spare.store(values)
            f.copy(pointer, spare, count * size)


def with_scratch(launch: Launch, size: int) -> Launch:
    """`launch`, with `size` bytes of its own in each call as its first tensor."""
    allocate = torch_internals.cpu_allocator((pieces_in(size, 4),), (1,), torch.float32)
    return functools.partial(_launch_with_scratch, launch, allocate)


def _launch_with_scratch(
    launch: Launch, allocate: Callable[[], Tensor], out: Any, tensors: Tensors, scalars: Scalars
) -> None:
    launch(out, (allocate(), *tensors), scalars)
