# mypy: ignore-errors
"""Reduction kernels. A block folds tiles of `ROWS` x `COLUMNS` into float32 registers, and those at the end.

The reduced axis is cut into `parts` of `span` elements. With one part, results go to `out`. With more they go to
`partials`, as [outer, parts, inner], for a second launch to fold: atomics would add in a different order each time.

Sizes that arrive as counts of vectors are multiplied by `WIDTH` here, which shows the compiler that they divide.
"""

import triton
import triton.language as tl


@triton.jit
def maximum(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def combine(a, b, STEP: tl.constexpr):
    return a + b if STEP == "add" else maximum(a, b)


@triton.jit
def fold(tile, AXIS: tl.constexpr, STEP: tl.constexpr):
    # Not `tl.max`, which drops NaN.
    return tl.sum(tile, AXIS) if STEP == "add" else tl.reduce(tile, AXIS, maximum)


@triton.jit
def along_rows(
    out, partials, x, first_block, parts, span_vectors, outer, reduced,
    STEP: tl.constexpr, IDENTITY: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Fold each row of [outer, reduced]: the aligned vectors inside it, then the elements before and after them."""
    block = first_block + tl.program_id(0)
    part = block % parts
    rows = block // parts * ROWS + tl.arange(0, ROWS)
    present = rows < outer
    start, stop = rows * reduced, (rows + 1) * reduced
    first_vector = (start + (WIDTH - 1)) // WIDTH
    begin = part * span_vectors
    end = tl.minimum(begin + span_vectors, reduced // WIDTH)
    # A row that begins inside a vector may have one fewer than the others.
    own_end = tl.where(present, tl.minimum(end, stop // WIDTH - first_vector), 0)

    folded = tl.full((ROWS, COLUMNS), IDENTITY, tl.float32)
    lanes = tl.arange(0, COLUMNS)[None, :]
    for vector in range(begin, end, COLUMNS // WIDTH):
        left = tl.minimum(tl.maximum(own_end - vector, 0), COLUMNS // WIDTH).to(tl.int32) * WIDTH
        tile = tl.load(x + ((first_vector + vector) * WIDTH)[:, None] + lanes, lanes < left[:, None], IDENTITY)
        folded = combine(folded, tile.to(tl.float32), STEP)
    result = fold(folded, 1, STEP)
    if WIDTH > 1:  # noqa: SIM102 (this condition is decided at compile time, and the next at run time)
        if (part == 0) & (reduced % WIDTH != 0):
            head_stop = tl.minimum(first_vector * WIDTH, stop)
            tail_start = tl.maximum(stop // WIDTH * WIDTH, head_stop)
            head = short_runs(x, start, head_stop, present, IDENTITY, WIDTH)
            tail = short_runs(x, tail_start, stop, present, IDENTITY, WIDTH)
            result = combine(result, fold(combine(head, tail, STEP), 1, STEP), STEP)
    write(out, partials, parts, rows * parts + part, result, present)


@triton.jit
def short_runs(x, starts, stops, present, IDENTITY: tl.constexpr, WIDTH: tl.constexpr):
    """For each row, the fewer than `WIDTH` elements from its start to its stop."""
    offsets = starts[:, None] + tl.arange(0, WIDTH)[None, :]
    return tl.load(x + offsets, present[:, None] & (offsets < stops[:, None]), IDENTITY).to(tl.float32)


@triton.jit
def down_columns(
    out, partials, x, first_block, parts, span, reduced, inner_vectors, strips,
    STEP: tl.constexpr, IDENTITY: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Fold each column of each plane of [outer, reduced, inner], in `strips` of `COLUMNS`."""
    block = first_block + tl.program_id(0)
    slab = block // strips
    plane = slab // parts
    inner = inner_vectors * WIDTH
    columns = block % strips * COLUMNS + tl.arange(0, COLUMNS)
    present = columns < inner
    begin = slab % parts * span
    end = tl.minimum(begin + span, reduced)

    folded = tl.full((ROWS, COLUMNS), IDENTITY, tl.float32)
    lanes = tl.arange(0, ROWS)[:, None]
    pointers = x + ((plane * reduced + begin + lanes) * inner + columns[None, :])
    for row in range(begin, end, ROWS):
        left = tl.minimum(end - row, ROWS).to(tl.int32)
        tile = tl.load(pointers, (lanes < left) & present[None, :], IDENTITY)
        folded = combine(folded, tile.to(tl.float32), STEP)
        pointers += ROWS * inner
    write(out, partials, parts, slab * inner + columns, fold(folded, 0, STEP), present)


@triton.jit
def write(out, partials, parts, offsets, result, mask):
    if parts == 1:
        tl.store(out + offsets, result, mask)
    else:
        tl.store(partials + offsets, result, mask)
