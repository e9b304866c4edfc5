"""The reduction family's configs, and how a reduction is cut into items of work.

Chunks, groups and runs set the order of the additions, so they follow from the shape and the tile alone. Only
panels and blocks, which change no bit of the result, heed the number of threads.
"""

import math

import torch

from foretune.kernels.backends.base import cached_config, powers_of_two
from foretune.kernels.backends.cpu.families.reduction import tasks
from foretune.kernels.backends.cpu.families.reduction.tasks import MAX_PANEL, RUN, Schedule
from foretune.kernels.backends.cpu.host import lanes_of
from foretune.kernels.backends.cpu.pieces import pieces_in, round_up
from foretune.kernels.backends.cpu.runtime import Binding
from foretune.kernels.backends.cpu.storage import Storage
from foretune.kernels.backends.cpu.template import CpuTemplate, thread_counts, threads_for
from foretune.kernels.config import Config, DeviceModel, Shape
from foretune.kernels.ops.geometry import Fold
from foretune.kernels.ops.reductions import Reduction

_ELEMENTS_PER_THREAD = 50_000
# Delivering an output takes about as long as reading this many elements.
_ELEMENTS_PER_SLICE = 32
# Outputs are cut into chunks until there are this many, as long as a chunk dwarfs the total that it leaves.
_ENOUGH_ITEMS = 256
_LEAST_CHUNK_ELEMENTS = 32768
_LEAST_CHUNK_ROWS = 256
_DEALT_ELEMENTS = 32768
_LEAST_PANEL = 256
# Rows a page or more apart compete for the same 8 ways of the cache.
_RUN_OF_FAR_ROWS, _FAR = 8, 512


class ReductionTemplate(CpuTemplate[Reduction, Fold]):
    elements_per_thread = powers_of_two(1, 256)

    def space(self, op: Reduction, dtype: torch.dtype, shape: Shape, model: DeviceModel) -> list[Config]:
        lanes, configs = lanes_of(model.arch), []
        for threads in thread_counts(model.units):
            configs.append(Config("direct", threads))
            configs += [Config("explicit_parallel", threads, lanes * vectors) for vectors in (2, 4, 8)]
            configs += [Config("register_copy", threads, lanes * vectors) for vectors in (1, 2, 4, 8)]
        return configs

    def default(self, op: Reduction, dtype: torch.dtype, shape: Shape, model: DeviceModel) -> Config:
        threads = threads_for(_work(shape), _ELEMENTS_PER_THREAD, model)
        return cached_config("register_copy", threads, 4 * lanes_of(model.arch))

    def likely_geometries(self, op: Reduction, dtype: torch.dtype, config: Config) -> list[Fold]:
        return [Fold(1, 4096, 1), Fold(1, 1, 4096), Fold(1, 1, 2), Fold(1, 1, 1)]

    def specimens(self, dtype: torch.dtype, arch: str) -> list[Config]:
        return [Config("explicit_parallel", 1, 2), Config("register_copy", 1, 32)]

    def bind(self, op: Reduction, dtype: torch.dtype, config: Config, geometry: Fold, arch: str) -> Binding:
        outer, reduced, inner, lanes = geometry.outer, geometry.reduced, geometry.inner, config.elements_per_thread
        # A tile that would be mostly idle is narrowed to one register.
        narrow = min(lanes, lanes_of(arch))
        if inner == 1 and lanes > 1 and reduced <= RUN * narrow:
            task: type[tasks.Reducer] = tasks.AlongShortRows
            lanes, block = narrow, pieces_in(_DEALT_ELEMENTS, reduced * narrow)
            schedule = Schedule(outer, reduced, 1, 0, reduced, 1, RUN, 1, 1, pieces_in(outer, lanes), block)
        else:
            task = tasks.AlongRows if inner == 1 else tasks.DownColumns
            lanes = narrow if 1 < inner < lanes and reduced * inner < RUN * lanes else lanes
            schedule = _schedule(outer, reduced, inner, lanes, config.threads)
        source = task.written(op, Storage(dtype, arch), config.strategy, lanes).source
        # The float64 totals of all chunks, and room for a last tile to reach past them.
        scratch = 2 * ((outer * inner << schedule.chunk_bits) + lanes) if schedule.chunk_bits else 0
        return Binding(source, min(config.threads, schedule.items), _work((outer, reduced, inner)), schedule, scratch)


TEMPLATE = ReductionTemplate()


def _work(shape: Shape) -> int:
    return math.prod(shape) + shape[0] * _ELEMENTS_PER_SLICE


def _schedule(outer: int, reduced: int, inner: int, lanes: int, threads: int) -> Schedule:
    most = min(_ENOUGH_ITEMS // outer, reduced * inner // _LEAST_CHUNK_ELEMENTS, reduced // _LEAST_CHUNK_ROWS)
    chunk_bits = max(most, 1).bit_length() - 1
    rows = pieces_in(reduced, 1 << chunk_bits)
    group = lanes if inner == 1 else _group(rows, inner, lanes)
    width, slices = group * inner, outer << chunk_bits
    panels = 1
    if group == 1:
        panels = max(pieces_in(width, MAX_PANEL), min(pieces_in(threads, slices), width // _LEAST_PANEL))
        if 1 < panels * slices < 4 * threads and slices % threads:
            panels = round_up(panels, pieces_in(threads, slices))
    panel = round_up(pieces_in(width, panels), lanes)
    panels = pieces_in(width, panel)
    block = pieces_in(_DEALT_ELEMENTS * panels, rows * inner)
    run = _RUN_OF_FAR_ROWS if width >= _FAR else RUN
    chunk = round_up(rows, group)
    return Schedule(outer, reduced, inner, chunk_bits, chunk, group, run, panel, panels, slices * panels, block)


def _group(rows: int, inner: int, lanes: int) -> int:
    """The group that takes the fewest steps. Three columns, say, fill whole tiles when `lanes` rows are one."""

    def steps(group: int) -> int:
        tiles = pieces_in(group * inner, lanes)
        return pieces_in(rows, group) * tiles + 4 * (tiles + group * pieces_in(inner, lanes))

    return min(range(1, max(min(lanes, rows, _FAR // inner), 1) + 1), key=steps)
