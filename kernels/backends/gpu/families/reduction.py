"""The reduction family.

A block's tile holds `threads * elements_per_thread` elements, and the knob `tile_columns` is its width along the
axis that is contiguous in memory. Where the outputs are too few to fill the device, the reduced axis is cut into
parts, and a second launch folds their float32 results in a fixed order.
"""

import functools
import math
from typing import ClassVar, NamedTuple

import torch

from foretune.kernels.backends.base import cached_config, powers_of_two, require
from foretune.kernels.backends.gpu.launching import SCRATCH, KernelCall, ceil_div
from foretune.kernels.backends.gpu.targets import MAX_THREADS, VECTOR_BYTES, target_of
from foretune.kernels.backends.gpu.template import GpuTemplate, vector_width
from foretune.kernels.backends.gpu.variant import Variant, pointer, sizes
from foretune.kernels.config import Config, DeviceModel, Shape
from foretune.kernels.ops.geometry import Fold
from foretune.kernels.ops.reductions import Reduction, total

_MOST_ELEMENTS = 32
_THREADS_PER_UNIT = 1024
"""Enough loads in flight to keep the memory busy."""
_FEWEST_STEPS = 4
"""A shorter part isn't worth the second launch."""
_MOST_STEPS = 256
"""Rounding errors grow with the number of terms that one register adds up in a row."""
_FOLDING_STEPS = 3
"""What it costs a block to fold its tile's rows together, in steps of its loop."""
# Work per element. Within the first ratio of the best a tile fits as well, and past the second torch is faster.
_AS_GOOD_A_FIT, _POOR_FIT = 1.25, 1.5
_FREE_WORK = 2**22
"""This much takes no longer than a launch."""


class _Tile(NamedTuple):
    threads: int
    rows: int
    columns: int
    width: int
    """The elements in one load."""
    along_rows: bool


_FINISHING_ROWS, _FINISHING_COLUMNS = _Tile(256, 4, 256, 1, True), _Tile(256, 64, 16, 1, False)


class ReductionTemplate(GpuTemplate[Reduction, Fold]):
    elements_per_thread = powers_of_two(1, _MOST_ELEMENTS)
    knobs: ClassVar = {"tile_columns": powers_of_two(1, MAX_THREADS * _MOST_ELEMENTS)}

    def space(self, op: Reduction, dtype: torch.dtype, shape: Shape, model: DeviceModel) -> list[Config]:
        outer, reduced, inner = shape
        rows, columns = (outer, reduced) if inner == 1 else (reduced, inner)
        vector = VECTOR_BYTES // dtype.itemsize
        counts = {"direct": [1], "explicit_parallel": [4, 16], "register_copy": powers_of_two(vector, 32)}
        configs = []
        for strategy, choices in counts.items():
            for threads in powers_of_two(max(64, target_of(model).warp_size), 512):
                for count in choices:
                    # From the widest tile that the rows fill, down to where a tile is too tall or too narrow.
                    size = threads * count
                    widest = min(size, 1 << (columns - 1).bit_length())
                    widths = [w for w in (widest // 4, widest // 16, 64) if 16 <= w < widest and size // w <= rows]
                    configs += [Config(strategy, threads, count, tile_columns=w) for w in (widest, *widths)]
        return list(dict.fromkeys([*configs, self.default(op, dtype, shape, model)]))

    def default(self, op: Reduction, dtype: torch.dtype, shape: Shape, model: DeviceModel) -> Config:
        count, fold = 2 * VECTOR_BYTES // dtype.itemsize, Fold(*shape)
        # Few widths, since each is a compile.
        widths = (128, 16, 1024, 256 * count, 4)
        configs = {width: cached_config("register_copy", 256, count, tile_columns=width) for width in widths}
        if fold.inner == 1:
            # A few steps along a short row beat one wide step, whose lanes would all have to be folded together.
            limits = ((4, 16), (16, 128), (128, 256 * count))
            return configs[next((width for width, limit in limits if fold.reduced < limit), 256 * count)]
        work = {config: _work(fold, _tile(config, dtype, fold, True)) for config in configs.values()}
        return next(config for config in work if work[config] <= min(work.values()) * _AS_GOOD_A_FIT)

    def trusts_default(self, op: Reduction, dtype: torch.dtype, shape: Shape, model: DeviceModel) -> bool:
        fold = Fold(*shape)
        work = _work(fold, _tile(self.default(op, dtype, shape, model), dtype, fold, True))
        # Along rows torch has the same trouble with short ones. Down columns it doesn't.
        return fold.inner == 1 or work <= max(math.prod(shape) * _POOR_FIT, _FREE_WORK)

    def validate(self, op: Reduction, dtype: torch.dtype, config: Config, model: DeviceModel) -> None:
        super().validate(op, dtype, config, model)
        require("tile_columns", _columns(config), powers_of_two(1, config.threads * config.elements_per_thread))

    def likely_shapes(self, op: Reduction) -> list[Shape]:
        return [(64, 4096, 1), (1, 4096, 64)]

    def bind(
        self, op: Reduction, dtype: torch.dtype, config: Config, geometry: Fold, aligned: bool, units: int
    ) -> list[KernelCall]:
        tile = _tile(config, dtype, geometry, aligned)
        blocks, step = _extent(geometry, tile)
        steps, to_fill = ceil_div(geometry.reduced, step), units * _THREADS_PER_UNIT // (blocks * tile.threads)
        # Parts are whole tiles, and none is empty.
        span = ceil_div(steps, max(min(to_fill, steps // _FEWEST_STEPS), ceil_div(steps, _MOST_STEPS))) * step
        main = _call(op, config.strategy, dtype, dtype, geometry, tile, span)
        rest = Fold(geometry.outer, ceil_div(geometry.reduced, span), geometry.inner)
        finish = _finish(op, dtype, rest, _FINISHING_ROWS if tile.along_rows else _FINISHING_COLUMNS)
        # A second kernel that isn't needed is loaded all the same, so that no size causes a compile.
        return [main, finish if rest.reduced > 1 else finish._replace(blocks=0, scratch=0)]


TEMPLATE = ReductionTemplate()


def column_sum(dtype: torch.dtype, rows: int, columns: int, output: int, offset: int) -> KernelCall:
    """Adds up the [rows, columns] that lie `offset` bytes into scratch, in a fixed order. Other families use it."""
    finish = _finish(total, dtype, Fold(1, rows, columns), _FINISHING_COLUMNS)
    return finish._replace(buffers=(output, SCRATCH, SCRATCH), offsets=(0, 0, offset))


def _finish(op: Reduction, dtype: torch.dtype, rest: Fold, tile: _Tile) -> KernelCall:
    step = _extent(rest, tile)[1]
    call = _call(op, "finish", torch.float32, dtype, rest, tile, ceil_div(rest.reduced, step) * step)
    return call._replace(buffers=(0, SCRATCH, SCRATCH), scratch=rest.outer * rest.reduced * rest.inner)


def _columns(config: Config) -> int:
    columns: int = config.knobs.get("tile_columns", 32 * config.elements_per_thread)
    return columns


def _tile(config: Config, dtype: torch.dtype, fold: Fold, aligned: bool) -> _Tile:
    columns = _columns(config)
    width = min(vector_width(config, dtype), columns)
    # Going down columns, vectors need every row to begin on one. Along rows, the ragged ends are read apart.
    has_vectors = aligned and (fold.inner == 1 or fold.inner % width == 0)
    rows = config.threads * config.elements_per_thread // columns
    return _Tile(config.threads, rows, columns, width if has_vectors else 1, fold.inner == 1)


def _extent(fold: Fold, tile: _Tile) -> tuple[int, int]:
    """How many blocks cover the outputs, and how far one tile reaches along the reduced axis."""
    if tile.along_rows:
        return ceil_div(fold.outer, tile.rows), tile.columns
    return fold.outer * ceil_div(fold.inner, tile.columns), tile.rows


def _work(fold: Fold, tile: _Tile) -> int:
    """What going down the columns costs, in elements read. The lanes that hang over an edge count too."""
    blocks, step = _extent(fold, tile)
    return blocks * (ceil_div(fold.reduced, step) + _FOLDING_STEPS * (tile.rows > 1)) * tile.rows * tile.columns


def _call(
    op: Reduction, role: str, source: torch.dtype, result: torch.dtype, fold: Fold, tile: _Tile, span: int
) -> KernelCall:
    """The kernel that folds the input in parts of `span` elements."""
    parts = ceil_div(fold.reduced, span)
    down = span, fold.reduced, fold.inner // tile.width, ceil_div(fold.inner, tile.columns)
    numbers = (span // tile.width, fold.outer, fold.reduced) if tile.along_rows else down
    variant = _variant(op, role, source, result, tile)
    return KernelCall(variant, _extent(fold, tile)[0] * parts, (0, SCRATCH, 1), (parts, *numbers))


@functools.lru_cache(maxsize=1024)
def _variant(op: Reduction, role: str, source: torch.dtype, result: torch.dtype, tile: _Tile) -> Variant:
    kernel = "along_rows" if tile.along_rows else "down_columns"
    numbers = ("span_vectors", "outer", "reduced") if tile.along_rows else ("span", "reduced", "inner", "strips")
    pointers = pointer("out", result), pointer("partials", torch.float32), pointer("x", source, tile.width > 1)
    parameters = (*pointers, *sizes("first_block", "parts", *numbers))
    call = (
        f"reduction.{kernel}({', '.join(parameter.name for parameter in parameters)}, {op.combine!r}, "
        f'IDENTITY=float("{op.identity}"), ROWS={tile.rows}, COLUMNS={tile.columns}, WIDTH={tile.width})'
    )
    return Variant(f"{op.name} {role} {kernel}", parameters, call, tile.threads, module="reduction")
