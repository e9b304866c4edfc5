# mypy: ignore-errors
"""What generated row-wise kernels share. A tile is [rows, columns], or has one axis where a block takes one row."""

import triton
import triton.language as tl


@triton.jit
def maximum(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def larger(a, b):
    """One instruction on every GPU, which may drop a NaN."""
    return tl.maximum(a, b)


@triton.jit
def combine(a, b, STEP: tl.constexpr):
    return a + b if STEP == "sum" else maximum(a, b) if STEP == "amax" else larger(a, b)


@triton.jit
def fold(tile, AXIS: tl.constexpr, STEP: tl.constexpr):
    if STEP == "sum":
        folded = tl.sum(tile, AXIS)
    elif STEP == "amax":
        folded = tl.reduce(tile, AXIS, maximum)
    else:
        folded = tl.reduce(tile, AXIS, larger)
    return folded


@triton.jit
def fold_parts(partials, parts, IDENTITY: tl.constexpr, STEP: tl.constexpr, MOST: tl.constexpr):
    """A row's reduction, from what an earlier launch found in each of its parts. Every block gets the same bits."""
    lanes = tl.arange(0, MOST)
    return fold(tl.load(partials + lanes, lanes < parts, IDENTITY), 0, STEP)


@triton.jit
def aligned_inside(row, vectors, rest, WIDTH: tl.constexpr):
    """Where the aligned vectors lie in a row of `vectors * WIDTH + rest` elements.

    Returns how many vectors past `row * vectors` they begin, how many elements precede them, and their number.
    """
    carry = (row * rest + (WIDTH - 1)) // WIDTH
    head = (carry * WIDTH - row * rest).to(tl.int32)
    return carry, head, vectors - (head > rest).to(tl.int32)


@triton.jit
def ends(head, inside, columns, WIDTH: tl.constexpr):
    """The columns before and after a row's aligned vectors, and which of those exist."""
    lanes = tl.arange(0, 2 * WIDTH)
    column = tl.where(lanes < head, lanes, lanes + inside * WIDTH)
    return column, column < columns
