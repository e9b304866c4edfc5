"""Which launches a call takes, and the tile of each.

- Rows that fit in a block's tile take one launch, and stay in registers from pass to pass. Short ones share a tile.
- A block loops over a longer row once in each pass. The later passes find it in the L2 cache.
- A few long rows are cut into parts, with a launch for each pass. Each folds what the earlier ones left.

A sum over the rows needs a register for each column. So its block keeps to one tile's columns, and goes down the rows.
"""

import math
from typing import NamedTuple

import torch

from foretune.kernels.backends.gpu.launching import ceil_div
from foretune.kernels.backends.gpu.template import vector_width
from foretune.kernels.config import Config
from foretune.kernels.expression.rows import passes_before
from foretune.kernels.ops.rowwise import Extent, Rows, Rowwise

MOST_PARTS = 256
FEW_ROWS = 64
"""Fewer rows than this leave most of a device idle."""
_FEWEST_STEPS = 8
"""A row of no more tiles than this isn't worth further launches."""
_MOST_STEPS = 256
"""Rounding errors grow with the number of terms that one register adds up in a row."""
_THREADS_PER_UNIT = 2048
_ELEMENTS_PER_UNIT = 8192
"""About what a multiprocessor has registers for, in a backward pass."""


class RowTile(NamedTuple):
    """The elements that a block holds at a time."""

    threads: int
    rows: int
    columns: int
    width: int
    """The elements in one load."""
    is_ragged: bool
    """Whether rows begin inside vectors, so that their two ends are read apart."""


class RowLaunch(NamedTuple):
    """All of one launch that shapes its code."""

    tile: RowTile
    passes: range
    """Numbered from 1. Each works out some reductions, but for the last of the program's, which writes the results."""
    along_row: bool = False
    """Whether each pass is a loop along the row."""
    down_rows: bool = False
    """Whether a block takes one tile of rows after another."""
    stages: int = 1
    """For how many of those the loads are in flight."""
    in_parts: bool = False
    """Whether several blocks share a row."""
    folds_parts: bool = False
    """Whether earlier launches left a value for each part of a row, and not one for the row."""


class Grid(NamedTuple):
    """A launch has a block for each of the `parts` of a row, in each of its `groups` of rows."""

    groups: int
    parts: int
    span: int
    """The vectors in a part."""


def tile_width(columns: int) -> int:
    return 1 << (columns - 1).bit_length()


def kernels_of(op: Rowwise, dtype: torch.dtype, config: Config, geometry: Rows, aligned: bool) -> list[RowLaunch]:
    """The launches of a call, in order."""
    code, tile = geometry.code, _tile(dtype, config, geometry, aligned)
    last, sums_rows = max(passes_before(code.program)) + 1, Extent.COLUMN in code.results
    # The stages have room for the whole tensors of a usual call. A ragged row's weights are read anew for each row.
    streams = code.inputs.count(Extent.ELEMENT) + tile.is_ragged * code.inputs.count(Extent.COLUMN)
    can_stage = tile.width > 1 and streams <= op.extents.count(Extent.ELEMENT)
    stages = config.knobs.get("stages", 1) if can_stage else 1
    steps = ceil_div(geometry.columns, tile.columns)
    if steps == 1:
        return [RowLaunch(tile, range(1, last + 1), down_rows=sums_rows or stages > 1, stages=stages)]
    is_split = steps > (_FEWEST_STEPS if geometry.rows < FEW_ROWS else _MOST_STEPS)
    if not (is_split or sums_rows):
        return [RowLaunch(tile, range(1, last + 1), along_row=True)]
    runs = [range(number, number + 1) for number in range(1, last)] if is_split else [range(1, last)]
    kernels = [RowLaunch(tile, run, along_row=True, in_parts=is_split, folds_parts=is_split) for run in runs if run]
    final = RowLaunch(tile, range(last, last + 1), in_parts=set(code.results) != {Extent.ROW}, folds_parts=is_split)
    return [*kernels, final._replace(down_rows=True, stages=stages) if sums_rows else final._replace(along_row=True)]


def grid_of(kernel: RowLaunch, config: Config, geometry: Rows, units: int) -> Grid:
    """No block of it is idle. All the launches that leave reductions for later ones have the same parts."""
    tile = kernel.tile
    groups, steps = ceil_div(geometry.rows, tile.rows), ceil_div(geometry.columns, tile.columns)
    parts = steps if kernel.in_parts else 1
    if kernel.in_parts and kernel.along_row:
        to_fill = ceil_div(units * _THREADS_PER_UNIT, groups * tile.threads)
        parts = min(max(to_fill, ceil_div(steps, _MOST_STEPS)), steps, MOST_PARTS)
    steps_each = ceil_div(steps, parts)
    if kernel.down_rows:
        to_fill = units * config.knobs.get("blocks_per_unit", blocks_per_unit(tile.rows * tile.columns)) // parts
        groups = min(groups, max(to_fill, ceil_div(groups, _MOST_STEPS)))
    return Grid(groups, ceil_div(steps, steps_each), steps_each * tile.columns // tile.width)


def blocks_per_unit(tile_size: int) -> int:
    """How many blocks go down the rows on each multiprocessor, unless the config says."""
    return min(max(_ELEMENTS_PER_UNIT // tile_size, 1), 8)


def row_strides(geometry: Rows) -> list[int]:
    """Those of the inputs. A lone row has none, and counts as dense."""
    return list(geometry.strides) if geometry.rows > 1 else [geometry.columns] * len(geometry.strides)


def _tile(dtype: torch.dtype, config: Config, geometry: Rows, aligned: bool) -> RowTile:
    code, size = geometry.code, config.threads * config.elements_per_thread
    columns = min(tile_width(geometry.columns), size)
    strides = [s for s, extent in zip(row_strides(geometry), code.inputs, strict=True) if extent is Extent.ELEMENT]
    # The vectors of a row of one tensor must be those of every other's.
    width = math.gcd(vector_width(config, dtype) if aligned else 1, *(s - geometry.columns for s in strides))
    # In a ragged row a lane's column depends on the row, so it can't add up a column.
    if columns < size or Extent.COLUMN in code.results:
        width = math.gcd(width, geometry.columns)
    return RowTile(config.threads, size // columns, columns, width, geometry.columns % width > 0)
