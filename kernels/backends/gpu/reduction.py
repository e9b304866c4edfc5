"""The reduction family.

A block's tile holds `threads * elements_per_thread` elements, and the knob `tile_columns` is its width along the
axis that is contiguous in memory. Where the outputs are too few to fill the device, the reduced axis is cut into
parts, and a second launch folds their float32 results in a fixed order.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, cast

import torch
from torch import Tensor

from foretune.kernels.backends.base import Launch
from foretune.kernels.backends.gpu.launching import batches, ceil_div, starter
from foretune.kernels.backends.gpu.targets import VECTOR_BYTES, identify, target_of
from foretune.kernels.backends.gpu.template import (
    GpuTemplate,
    powers_of_two,
    require_power_of_two,
    validate_block,
    vector_width,
)
from foretune.kernels.backends.gpu.variant import Variant, pointer, sizes
from foretune.kernels.config import Config, DeviceModel, Shape
from foretune.kernels.ops import Scalars, get_op
from foretune.kernels.ops.geometry import Fold, Tensors
from foretune.kernels.ops.reductions import Reduction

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


class GpuReductionTemplate(GpuTemplate[Reduction, Fold]):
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
        configs = {
            width: Config("register_copy", 256, count, tile_columns=width) for width in (128, 16, 1024, 256 * count, 4)
        }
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
        validate_block(config, model, _MOST_ELEMENTS, ["tile_columns"])
        require_power_of_two("tile_columns", _columns(config), 1, config.threads * config.elements_per_thread)

    def likely_shapes(self, op: Reduction) -> list[Shape]:
        return [(64, 4096, 1), (1, 4096, 64)]

    def variants(
        self, op: Reduction, dtype: torch.dtype, config: Config, geometry: Fold, aligned: bool
    ) -> list[Variant]:
        along = geometry.inner == 1
        tile = _tile(config, dtype, geometry, aligned)
        return [
            _variant(op, config.strategy, dtype, dtype, along, tile),
            _variant(op, "finish", torch.float32, dtype, along, _finishing_tile(along)),
        ]

    def prepare(
        self, op: Reduction, dtype: torch.dtype, config: Config, geometry: Fold, device: torch.device
    ) -> Launch:
        units = identify(device).units

        def build(aligned: bool) -> Launch:
            start, finish = (starter(v, device) for v in self.variants(op, dtype, config, geometry, aligned))
            tile = _tile(config, dtype, geometry, aligned)
            parts, calls = _calls(geometry, tile, _parts(geometry, tile, units))
            rest = Fold(geometry.outer, parts, geometry.inner)
            finishing_calls = _calls(rest, _finishing_tile(geometry.inner == 1), 1)[1] if parts > 1 else []

            def launch(out: Tensor, tensors: Tensors, scalars: Scalars) -> None:
                # From torch's allocator on each call, which is what makes it safe among streams and in graphs.
                partials = out.new_empty(out.numel() * parts, dtype=torch.float32) if parts > 1 else out
                result, scratch, source = out.data_ptr(), partials.data_ptr(), tensors[0].data_ptr()
                for blocks, numbers in calls:
                    start(blocks, result, scratch, source, *numbers)
                for blocks, numbers in finishing_calls:
                    finish(blocks, result, scratch, scratch, *numbers)

            return launch

        usual, plain = build(True), functools.cache(lambda: build(False))
        return lambda out, tensors, scalars: (plain() if tensors[0].data_ptr() % VECTOR_BYTES else usual)(
            out, tensors, scalars
        )


def column_summing_variant(dtype: torch.dtype) -> Variant:
    """The kernel that finishes a sum down columns, which other families use too."""
    return _variant(cast(Reduction, get_op("sum")), "finish", torch.float32, dtype, False, _finishing_tile(False))


def column_summer(dtype: torch.dtype, rows: int, columns: int, device: torch.device) -> Callable[[int, int], None]:
    """What adds up float32 [rows, columns] in a fixed order, given the addresses of its result and of those."""
    start, tile = starter(column_summing_variant(dtype), device), _finishing_tile(False)
    strips = ceil_div(columns, tile.columns)
    calls = [(blocks, (first, 1, rows, rows, columns, strips)) for first, blocks in batches(strips, tile.threads)]

    def launch(result: int, partials: int) -> None:
        for blocks, numbers in calls:
            start(blocks, result, partials, partials, *numbers)

    return launch


def _columns(config: Config) -> int:
    columns: int = config.knobs.get("tile_columns", 32 * config.elements_per_thread)
    return columns


def _tile(config: Config, dtype: torch.dtype, fold: Fold, aligned: bool) -> _Tile:
    columns = _columns(config)
    width = min(vector_width(config, dtype), columns)
    # Going down columns, vectors need every row to begin on one. Along rows, the ragged ends are read apart.
    has_vectors = aligned and (fold.inner == 1 or fold.inner % width == 0)
    rows = config.threads * config.elements_per_thread // columns
    return _Tile(config.threads, rows, columns, width if has_vectors else 1)


def _finishing_tile(along: bool) -> _Tile:
    return _Tile(256, 4, 256, 1) if along else _Tile(256, 64, 16, 1)


def _extent(fold: Fold, tile: _Tile) -> tuple[int, int]:
    """How many blocks cover the outputs, and how far one tile reaches along the reduced axis."""
    if fold.inner == 1:
        return ceil_div(fold.outer, tile.rows), tile.columns
    return fold.outer * ceil_div(fold.inner, tile.columns), tile.rows


def _work(fold: Fold, tile: _Tile) -> int:
    """What going down the columns costs, in elements read. The lanes that hang over an edge count too."""
    blocks, step = _extent(fold, tile)
    return blocks * (ceil_div(fold.reduced, step) + _FOLDING_STEPS * (tile.rows > 1)) * tile.rows * tile.columns


def _parts(fold: Fold, tile: _Tile, units: int) -> int:
    blocks, step = _extent(fold, tile)
    steps = ceil_div(fold.reduced, step)
    to_fill = units * _THREADS_PER_UNIT // (blocks * tile.threads)
    return max(min(to_fill, steps // _FEWEST_STEPS), ceil_div(steps, _MOST_STEPS))


def _calls(fold: Fold, tile: _Tile, most_parts: int) -> tuple[int, list[tuple[int, tuple[int, ...]]]]:
    """The number of parts, and each launch's blocks and sizes. Parts are whole tiles, and none is empty."""
    blocks, step = _extent(fold, tile)
    span = ceil_div(fold.reduced, most_parts * step) * step
    parts = ceil_div(fold.reduced, span)
    numbers: tuple[int, ...]
    if fold.inner == 1:
        numbers = span // tile.width, fold.outer, fold.reduced
    else:
        numbers = span, fold.reduced, fold.inner // tile.width, ceil_div(fold.inner, tile.columns)
    return parts, [(count, (first, parts, *numbers)) for first, count in batches(blocks * parts, tile.threads)]


def _variant(op: Reduction, role: str, source: torch.dtype, result: torch.dtype, along: bool, tile: _Tile) -> Variant:
    kernel = "along_rows" if along else "down_columns"
    names = ("span_vectors", "outer", "reduced") if along else ("span", "reduced", "inner", "strips")
    parameters = (
        pointer("out", result),
        pointer("partials", torch.float32),
        pointer("x", source, tile.width > 1),
        *sizes("first_block", "parts", *names),
    )
    call = (
        f"reduction.{kernel}({', '.join(parameter.name for parameter in parameters)}, {op.combine!r}, "
        f'IDENTITY=float("{op.identity}"), ROWS={tile.rows}, COLUMNS={tile.columns}, WIDTH={tile.width})'
    )
    return Variant(op.family, f"{op.name} {role} {kernel}", parameters, call, tile.threads)
