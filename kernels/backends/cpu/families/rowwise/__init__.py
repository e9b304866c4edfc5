"""The row-wise family's configs, and how one becomes a launch.

- `direct` gives each lane a row of its own, which suits short rows.
- `register_copy` goes along a row in vectors, and keeps costly values in the cache from one pass to the next.
- `explicit_parallel` does the same with all threads on one row at a time, which suits a few long rows.
"""

import itertools
import math
from typing import ClassVar

import torch

from foretune.kernels.backends.approximations import precision_of
from foretune.kernels.backends.base import cached_config, powers_of_two
from foretune.kernels.backends.cpu.families.rowwise.task import RowTask
from foretune.kernels.backends.cpu.host import lanes_of
from foretune.kernels.backends.cpu.runtime import Binding
from foretune.kernels.backends.cpu.storage import Storage
from foretune.kernels.backends.cpu.template import CpuTemplate, thread_counts, threads_for
from foretune.kernels.config import Config, DeviceModel, Shape
from foretune.kernels.ops.rowwise import Rows, Rowwise

_MAX_TILE = 128
_ELEMENTS_PER_THREAD = 8192
# A shared row costs a wait for every thread in each pass.
_LEAST_COLUMNS_PER_THREAD = 4096
# Fetching a whole row ahead pays on tensors that outgrow the cache, if the row is short or there is much to compute.
_LEAST_BYTES_TO_PREFETCH, _SHORT_ROW_BYTES = 2**20, 2**15
# A sum over the rows is made in chunks of about this many, as far as their memory stays small.
_ROWS_PER_CHUNK, _MOST_CHUNKS = 256, 256


class RowwiseTemplate(CpuTemplate[Rowwise, Rows]):
    elements_per_thread = powers_of_two(1, _MAX_TILE)
    knobs: ClassVar = {"prefetch": (False, True)}

    def space(self, op: Rowwise, dtype: torch.dtype, shape: Shape, model: DeviceModel) -> list[Config]:
        lanes, configs = lanes_of(model.arch), [self.default(op, dtype, shape, model)]
        sizes = [lanes * vectors for vectors in (1, 2, 4) if vectors == 1 or lanes * vectors <= shape[1]]
        for threads in thread_counts(model.units):
            configs.append(Config("direct", threads))
            configs += [Config("register_copy", threads, size) for size in sizes]
            configs += [Config("register_copy", threads, size, prefetch=True) for size in sizes if shape[0] > threads]
        shared = itertools.product(thread_counts(model.units)[-2:], sizes[-2:])
        configs += [Config("explicit_parallel", threads, size) for threads, size in shared]
        return list(dict.fromkeys(configs))

    def default(self, op: Rowwise, dtype: torch.dtype, shape: Shape, model: DeviceModel) -> Config:
        (row_count, columns), lanes = shape, lanes_of(model.arch)
        threads = threads_for(math.prod(shape), _ELEMENTS_PER_THREAD, model)
        if columns < 2 * lanes:
            return cached_config("direct", threads)
        size = lanes * (2 if columns < 16 * lanes else 4)
        if row_count < threads and columns >= threads * _LEAST_COLUMNS_PER_THREAD:
            return cached_config("explicit_parallel", threads, size)
        is_short = columns * dtype.itemsize <= _SHORT_ROW_BYTES
        is_worth_it = is_short or any(step.kind == "exp" for step in op.program.steps)
        prefetches = is_worth_it and math.prod(shape) * dtype.itemsize >= _LEAST_BYTES_TO_PREFETCH
        return cached_config("register_copy", threads, size, **({"prefetch": True} if prefetches else {}))

    def likely_geometries(self, op: Rowwise, dtype: torch.dtype, config: Config) -> list[Rows]:
        return [Rows(1, _MAX_TILE, (), code) for code in op.likely_codes]

    def specimens(self, dtype: torch.dtype, arch: str) -> list[Config]:
        return [Config("direct", 1), Config("explicit_parallel", 1, 16, prefetch=True)]

    def bind(self, op: Rowwise, dtype: torch.dtype, config: Config, geometry: Rows, arch: str) -> Binding:
        rows, columns, size, register = geometry.rows, geometry.columns, config.elements_per_thread, lanes_of(arch)
        # Rows that are shorter than a register share one.
        if config.strategy == "direct" or columns < min(register, size):
            tiling = "direct", register, False
        else:
            tiling = config.strategy, min(size, 1 << columns.bit_length() - 1), bool(config.knobs.get("prefetch"))
        task = RowTask.written(geometry.code, precision_of(op, dtype), Storage(dtype, arch), *tiling)
        shares = 1 if task.shares_rows else config.threads
        each = min(max(rows // (shares * _ROWS_PER_CHUNK), 1), max(_MOST_CHUNKS // shares, 1)) if task.sums else 1
        chunks = min(rows, shares * each)
        threads = config.threads if task.shares_rows else min(config.threads, chunks)
        # A cache line more, so that buffers of a round length don't all meet in one set of the cache.
        width = (columns + task.lanes + 31) & -16
        kept_at = chunks * width * len(task.sums)
        partials_at = kept_at + width * len(task.kept) * (1 if task.shares_rows else threads)
        scratch = partials_at + 2 * len(task.reductions) * threads * task.shares_rows + 1
        parameters = (rows, columns, chunks, threads, width, kept_at, partials_at, scratch, *geometry.strides)
        outputs = len(geometry.code.results)
        return Binding(task.source, threads, rows * columns, parameters, scratch * task.has_scratch, outputs)


TEMPLATE = RowwiseTemplate()
