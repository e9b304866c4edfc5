"""The row-wise family's configs, and how one becomes launches.

A block's tile holds `threads * elements_per_thread` elements, and is as wide as the row where that is enough.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from foretune.kernels.backends.base import Launch
from foretune.kernels.backends.gpu.launching import batches, ceil_div, load, starter
from foretune.kernels.backends.gpu.reduction import column_summer, column_summing_variant
from foretune.kernels.backends.gpu.rowwise import schedule
from foretune.kernels.backends.gpu.rowwise.source import has_vectors, variant_of
from foretune.kernels.backends.gpu.targets import MAX_THREADS, VECTOR_BYTES, identify, target_of
from foretune.kernels.backends.gpu.template import GpuTemplate, powers_of_two, validate_block
from foretune.kernels.backends.gpu.variant import Variant
from foretune.kernels.config import Config, DeviceModel, Shape
from foretune.kernels.errors import UsageError
from foretune.kernels.expression.value import REDUCTIONS
from foretune.kernels.ops import Scalars
from foretune.kernels.ops.geometry import Tensors, as_tuple
from foretune.kernels.ops.rowwise import Extent, Rows, Rowwise

_MOST_ELEMENTS = 64
_KNOBS = {"stages": 4, "blocks_per_unit": 32}
"""The most that each may be."""
_MOST_HELD = 2**15
"""The float32 values that a block can keep: half of a multiprocessor's registers."""
_FOLDING_BYTES = 8192
"""The shared memory that is left for reductions."""
_LEAST_TILE = 1024


class GpuRowwiseTemplate(GpuTemplate[Rowwise, Rows]):
    def space(self, op: Rowwise, dtype: torch.dtype, shape: Shape, model: DeviceModel) -> list[Config]:
        width, warp = schedule.tile_width(shape[1]), target_of(model).warp_size

        def tiles(size: int, counts: list[int]) -> list[Config]:
            fitting = [count for count in counts if warp <= size // count <= MAX_THREADS]
            return [Config("register_copy", size // count, count) for count in fitting]

        # Tiles that hold whole rows, and tiles that go along one.
        sizes = [size for size in (max(width, _LEAST_TILE // 2) << bit for bit in range(3)) if size <= max(width, 4096)]
        whole = [c for size in sizes if size <= _widest(op) for c in tiles(size, powers_of_two(8, _MOST_ELEMENTS))]
        along = [c for size in (2048, 4096, 8192, 16384) if size < width > 8192 for c in tiles(size, [8, 16, 32])]
        staged = [_with(config, stages=stages) for config in whole for stages in (3, 4)[: 1 + (len(whole) <= 5)]]
        staged += [_with(c, stages=3) for c in along if _sums_rows(op) and c.elements_per_thread == 8]
        staged = [config for config in staged if _can_stage(op, dtype, config, model)]
        default = self.default(op, dtype, shape, model)
        usual = schedule.blocks_per_unit(default.threads * default.elements_per_thread)
        counts = (ceil_div(usual, 2), usual * 3 // 2, usual * 2) if _sums_rows(op) else ()
        spread = [_with(default, blocks_per_unit=count) for count in counts if count != usual]
        threads = min(max(width, 128), MAX_THREADS)
        plain = [Config("direct", threads), Config("explicit_parallel", max(threads // 2, warp), 8)]
        return list(dict.fromkeys([*plain, *whole, *along, *staged, *spread, default]))

    def default(self, op: Rowwise, dtype: torch.dtype, shape: Shape, model: DeviceModel) -> Config:
        width = schedule.tile_width(shape[1])
        if width <= min(_widest(op), _MOST_HELD // 2):
            size = max(width, _LEAST_TILE)
            threads = min(max(size // (8 if _sums_rows(op) else 16), 128), 512)
            config = Config("register_copy", threads, size // threads)
        elif shape[0] < schedule.FEW_ROWS and width > _MOST_HELD:
            return Config("register_copy", 256, 8)
        else:
            # Large blocks keep few rows in flight, and so each stays in the cache between its passes.
            config = Config("register_copy", 512 if _sums_rows(op) else 1024, VECTOR_BYTES // dtype.itemsize)
        staged = _with(config, stages=3)
        return staged if _sums_rows(op) and _can_stage(op, dtype, staged, model) else config

    def validate(self, op: Rowwise, dtype: torch.dtype, config: Config, model: DeviceModel) -> None:
        validate_block(config, model, _MOST_ELEMENTS, _KNOBS)
        for name, value in config.knobs.items():
            if type(value) is not int or not 1 <= value <= _KNOBS[name]:
                raise UsageError(f"{name} must be a whole number from 1 to {_KNOBS[name]}, not {value!r:.40}")
        if config.knobs.get("stages", 1) > 1 and not _can_stage(op, dtype, config, model):
            raise UsageError("this GPU can't stage that many tiles in shared memory; lower stages or the tile's size")

    def likely_shapes(self, op: Rowwise) -> list[Shape]:
        return [(4096, 4096), (4096, 64), (4096, 50257), (1, 256000)]

    def warm(self, op: Rowwise, dtype: torch.dtype, config: Config, device: torch.device) -> None:
        # Each width of tile is a compile, so a config gets only those at which it can be tuned.
        model = identify(device)
        self.validate(op, dtype, config, model)
        shapes = [*self.likely_shapes(op), *((4096, width) for width in powers_of_two(4, 2 * _MOST_HELD))]
        for rows, columns in (shape for shape in shapes if config in self.space(op, dtype, shape, model)):
            for code in op.likely_codes:
                strides = tuple(columns * (extent is Extent.ELEMENT) for extent in code.inputs)
                for variant in self.variants(op, dtype, config, Rows(rows, columns, strides, code), True):
                    load(variant, device)

    def variants(self, op: Rowwise, dtype: torch.dtype, config: Config, geometry: Rows, aligned: bool) -> list[Variant]:
        kernels = reversed(schedule.kernels_of(op, dtype, config, geometry, aligned))
        variants = [variant_of(op, dtype, config.strategy, geometry.code, kernel) for kernel in kernels]
        return variants + [column_summing_variant(dtype)] * (Extent.COLUMN in geometry.code.results)

    def prepare(self, op: Rowwise, dtype: torch.dtype, config: Config, geometry: Rows, device: torch.device) -> Launch:
        plain = functools.cache(lambda: _launch(op, dtype, config, geometry, device, None))
        return _launch(op, dtype, config, geometry, device, plain)


def _launch(
    op: Rowwise,
    dtype: torch.dtype,
    config: Config,
    geometry: Rows,
    device: torch.device,
    if_misaligned: Callable[[], Launch] | None,
) -> Launch:
    """`if_misaligned()` gives the launch for tensors that aren't aligned. Without it, this is that launch."""
    code, row_count, columns = geometry.code, geometry.rows, geometry.columns
    kernels = schedule.kernels_of(op, dtype, config, geometry, if_misaligned is not None)
    tile, grids = kernels[0].tile, [schedule.grid_of(k, config, geometry, identify(device).units) for k in kernels]
    steps = zip(schedule.row_strides(geometry), code.inputs, strict=True)
    strides = [stride // tile.width if extent is Extent.ELEMENT else stride for stride, extent in steps]
    calls = [
        (
            starter(variant_of(op, dtype, config.strategy, code, kernel), device),
            blocks,
            (first, groups, row_count, columns, columns // tile.width, parts, span, grids[0].parts, *strides),
        )
        for kernel, (groups, parts, span) in zip(kernels, grids, strict=True)
        for first, blocks in batches(groups * parts, tile.threads)
    ]
    aligned = [place for place, extent in enumerate((*code.results, *code.inputs)) if has_vectors(extent, tile)]

    # The scratch memory holds the groups' sums for each result that is per column, and then the saved reductions.
    summed = [index for index, extent in enumerate(code.results) if extent is Extent.COLUMN]
    sums_bytes = ceil_div(4 * grids[-1].groups * columns, VECTOR_BYTES) * VECTOR_BYTES
    sum_columns = column_summer(dtype, grids[-1].groups, columns, device) if summed else None
    reductions = sum(step.kind in REDUCTIONS for step in code.program.steps) if kernels[1:] else 0
    scratch_size = len(summed) * sums_bytes // 4 + reductions * row_count * grids[0].parts

    def launch(out: Any, tensors: Tensors, scalars: Scalars) -> None:
        outs = as_tuple(out)
        addresses = [x.data_ptr() for x in (*outs, *tensors)]
        for place in aligned:
            if addresses[place] % VECTOR_BYTES and if_misaligned:
                if_misaligned()(out, tensors, scalars)
                return
        # From torch's allocator on each call, which is what makes it safe among streams and in graphs.
        scratch = outs[0].new_empty(scratch_size, dtype=torch.float32) if scratch_size else outs[0]
        free = scratch.data_ptr()
        for index in summed:
            addresses[index], free = free, free + sums_bytes
        for start, blocks, numbers in calls:
            start(blocks, *addresses, free, *scalars, *numbers)
        if sum_columns:
            for index in summed:
                sum_columns(outs[index].data_ptr(), addresses[index])

    return launch


def _with(config: Config, **knobs: int) -> Config:
    return Config(config.strategy, config.threads, config.elements_per_thread, **{**config.knobs, **knobs})


def _sums_rows(op: Rowwise) -> bool:
    return Extent.COLUMN in op.likely_codes[0].results


def _widest(op: Rowwise) -> int:
    """The longest row that a block can keep in registers, with its sums over the rows."""
    code = op.likely_codes[0]
    return _MOST_HELD // schedule.tile_width(code.inputs.count(Extent.ELEMENT) + code.results.count(Extent.COLUMN))


def _can_stage(op: Rowwise, dtype: torch.dtype, config: Config, model: DeviceModel) -> bool:
    """Whether the tiles that are loaded ahead fit in shared memory. Only NVIDIA's GPUs copy there by themselves."""
    tile_bytes = config.threads * config.elements_per_thread * dtype.itemsize * op.extents.count(Extent.ELEMENT)
    needed: int = (config.knobs["stages"] - 1) * tile_bytes + _FOLDING_BYTES
    return model.backend == "cuda" and needed <= target_of(model).shared_memory
