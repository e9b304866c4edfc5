"""The row-wise family's configs, and how one becomes launches.

A block's tile holds `threads * elements_per_thread` elements, and is as wide as the row where that is enough.
`schedule` shares a call out among launches, and `source` writes the kernel of each.
"""

from typing import ClassVar

import torch

from foretune.kernels.backends.base import cached_config, powers_of_two
from foretune.kernels.backends.gpu.families.reduction import column_sum
from foretune.kernels.backends.gpu.families.rowwise import schedule
from foretune.kernels.backends.gpu.families.rowwise.source import variant_of
from foretune.kernels.backends.gpu.launching import SCRATCH, KernelCall, ceil_div, load
from foretune.kernels.backends.gpu.targets import MAX_THREADS, VECTOR_BYTES, identify, target_of
from foretune.kernels.backends.gpu.template import GpuTemplate
from foretune.kernels.backends.gpu.variant import Variant
from foretune.kernels.config import Config, DeviceModel, Shape
from foretune.kernels.errors import UsageError
from foretune.kernels.expression.value import REDUCTIONS
from foretune.kernels.ops.rowwise import Extent, Rows, Rowwise

_MOST_ELEMENTS = 64
_MOST_HELD = 2**15
"""The float32 values that a block can keep: half of a multiprocessor's registers."""
_FOLDING_BYTES = 8192
"""The shared memory that is left for reductions."""
_LEAST_TILE = 1024


class RowwiseTemplate(GpuTemplate[Rowwise, Rows]):
    elements_per_thread = powers_of_two(1, _MOST_ELEMENTS)
    knobs: ClassVar = {"stages": range(1, 5), "blocks_per_unit": range(1, 33)}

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
            config = cached_config("register_copy", threads, size // threads)
        elif shape[0] < schedule.FEW_ROWS and width > _MOST_HELD:
            return cached_config("register_copy", 256, 8)
        else:
            # Large blocks keep few rows in flight, and so each stays in the cache between its passes.
            config = cached_config("register_copy", 512 if _sums_rows(op) else 1024, VECTOR_BYTES // dtype.itemsize)
        staged = _with(config, stages=3)
        return staged if _sums_rows(op) and _can_stage(op, dtype, staged, model) else config

    def validate(self, op: Rowwise, dtype: torch.dtype, config: Config, model: DeviceModel) -> None:
        super().validate(op, dtype, config, model)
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
                for call in self.bind(op, dtype, config, Rows(rows, columns, strides, code), True, model.units):
                    load(call.variant, device)

    def variants_for(
        self, op: Rowwise, dtype: torch.dtype, config: Config, shape: Shape, aligned: bool = True
    ) -> list[Variant]:
        variants = super().variants_for(op, dtype, config, shape, aligned)
        own = [variant for variant in variants if variant.module == "rowwise"]
        return [*reversed(own), *dict.fromkeys(variants[len(own) :])]

    def bind(
        self, op: Rowwise, dtype: torch.dtype, config: Config, geometry: Rows, aligned: bool, units: int
    ) -> list[KernelCall]:
        code, rows, columns = geometry.code, geometry.rows, geometry.columns
        kernels = schedule.kernels_of(op, dtype, config, geometry, aligned)
        width, grids = kernels[0].tile.width, [schedule.grid_of(kernel, config, geometry, units) for kernel in kernels]
        steps = zip(schedule.row_strides(geometry), code.inputs, strict=True)
        strides = [stride // width if extent is Extent.ELEMENT else stride for stride, extent in steps]

        # Scratch holds the groups' sums for each result that is per column, and then the saved reductions.
        summed = [index for index, extent in enumerate(code.results) if extent is Extent.COLUMN]
        sums_bytes = ceil_div(4 * grids[-1].groups * columns, VECTOR_BYTES) * VECTOR_BYTES
        tensors = range(len(code.results) + len(code.inputs))
        buffers = [*(SCRATCH if i in summed else i for i in tensors), SCRATCH]
        offsets = [*(summed.index(i) * sums_bytes if i in summed else 0 for i in tensors), len(summed) * sums_bytes]
        reductions = sum(step.kind in REDUCTIONS for step in code.program.steps) if kernels[1:] else 0
        scratch = offsets[-1] // 4 + reductions * rows * grids[0].parts

        calls = []
        for kernel, (groups, parts, span) in zip(kernels, grids, strict=True):
            variant = variant_of(op, dtype, config.strategy, code, kernel)
            numbers = (groups, rows, columns, columns // width, parts, span, grids[0].parts, *strides)
            calls.append(KernelCall(variant, groups * parts, buffers, numbers, offsets, scratch))
        return calls + [column_sum(dtype, grids[-1].groups, columns, index, offsets[index]) for index in summed]


TEMPLATE = RowwiseTemplate()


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
