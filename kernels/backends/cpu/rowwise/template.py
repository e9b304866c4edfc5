"""The row-wise family's configs, and how one becomes a launch.

- `direct` gives each lane a row of its own, which suits short rows.
- `register_copy` goes along a row in vectors, and keeps costly values in the cache from one pass to the next.
- `explicit_parallel` does the same with all threads on one row at a time, which suits a few long rows.
"""

import functools
import math
from typing import Any

import torch

from foretune.kernels.backends.approximations import Precision, precision_of
from foretune.kernels.backends.base import Launch
from foretune.kernels.backends.cpu import compiler, runtime
from foretune.kernels.backends.cpu.host import host_model, lanes_of
from foretune.kernels.backends.cpu.pieces import with_scratch
from foretune.kernels.backends.cpu.rowwise.task import RowKernel, schedule_of, task_source
from foretune.kernels.backends.cpu.storage import Storage
from foretune.kernels.backends.cpu.template import CpuTemplate, check_knobs, thread_counts, threads_for
from foretune.kernels.config import Config, DeviceModel, Shape
from foretune.kernels.ops.rowwise import RowProgram, Rows, Rowwise

_TILE_SIZES = [2**power for power in range(8)]
_ELEMENTS_PER_THREAD = 8192
# A shared row costs a wait for every thread in each pass.
_LEAST_COLUMNS_PER_THREAD = 4096
# Fetching a whole row ahead pays on tensors that outgrow the cache, if the row is short or there is much to compute.
_LEAST_BYTES_TO_PREFETCH, _SHORT_ROW_BYTES = 2**20, 2**15
# A sum over the rows is made in chunks of about this many, as far as their memory stays small.
_ROWS_PER_CHUNK, _MOST_CHUNKS = 256, 256


class RowwiseTemplate(CpuTemplate[Rowwise, Rows]):
    def space(self, op: Rowwise, dtype: torch.dtype, shape: Shape, model: DeviceModel) -> list[Config]:
        lanes, configs = lanes_of(model.arch), [self.default(op, dtype, shape, model)]
        sizes = [lanes * vectors for vectors in (1, 2, 4) if vectors == 1 or lanes * vectors <= shape[1]]
        for threads in thread_counts(model):
            configs.append(Config("direct", threads))
            configs += [Config("register_copy", threads, size) for size in sizes]
            configs += [Config("register_copy", threads, size, prefetch=True) for size in sizes if shape[0] > threads]
        configs += [
            Config("explicit_parallel", count, size) for count in thread_counts(model)[-2:] for size in sizes[-2:]
        ]
        return list(dict.fromkeys(configs))

    def default(self, op: Rowwise, dtype: torch.dtype, shape: Shape, model: DeviceModel) -> Config:
        (row_count, columns), lanes = shape, lanes_of(model.arch)
        threads = threads_for(math.prod(shape), _ELEMENTS_PER_THREAD, model)
        if columns < 2 * lanes:
            return Config("direct", threads)
        size = lanes * (2 if columns < 16 * lanes else 4)
        if row_count < threads and columns >= threads * _LEAST_COLUMNS_PER_THREAD:
            return Config("explicit_parallel", threads, size)
        is_worth_it = columns * dtype.itemsize <= _SHORT_ROW_BYTES or any(
            step.kind == "exp" for step in op.program.steps
        )
        prefetches = is_worth_it and math.prod(shape) * dtype.itemsize >= _LEAST_BYTES_TO_PREFETCH
        return Config("register_copy", threads, size, **({"prefetch": True} if prefetches else {}))

    def validate(self, op: Rowwise, dtype: torch.dtype, config: Config, model: DeviceModel) -> None:
        check_knobs(config, {"elements_per_thread": _TILE_SIZES, "prefetch": (False, True)})

    def sources(self, op: Rowwise, dtype: torch.dtype, config: Config, arch: str) -> list[compiler.Source]:
        return [task_source(_kernel(op, dtype, config, arch, code, max(_TILE_SIZES))) for code in op.likely_codes]

    def specimens(self, dtype: torch.dtype, arch: str) -> list[Config]:
        return [Config("direct", 1), Config("explicit_parallel", 1, 16, prefetch=True)]

    def prepare(self, op: Rowwise, dtype: torch.dtype, config: Config, geometry: Rows, device: torch.device) -> Launch:
        code, row_count, columns = geometry.code, geometry.rows, geometry.columns
        kernel = _kernel(op, dtype, config, host_model().arch, code, columns)
        shares = 1 if kernel.shares_rows else config.threads
        each = min(max(row_count // (shares * _ROWS_PER_CHUNK), 1), max(_MOST_CHUNKS // shares, 1))
        chunks = min(row_count, shares * (each if kernel.sums_rows else 1))
        threads = config.threads if kernel.shares_rows else min(config.threads, chunks)
        schedule = schedule_of(kernel, row_count, columns, threads, chunks)
        task = compiler.load(task_source(kernel), "task")
        launch = runtime.bind(task, threads, row_count * columns, (*schedule, *geometry.strides))
        launch = with_scratch(launch, 4 * schedule.size) if kernel.has_scratch else launch
        return runtime.with_several_outputs(launch) if code.results[1:] else launch


def _kernel(op: Rowwise, dtype: torch.dtype, config: Config, arch: str, code: RowProgram, columns: int) -> RowKernel:
    common, register = (code, precision_of(op, dtype), dtype, arch), lanes_of(arch)
    # Rows that are shorter than a register share one.
    if config.strategy == "direct" or columns < min(register, config.elements_per_thread):
        return _shared(*common, register, True)
    lanes = min(config.elements_per_thread, 1 << columns.bit_length() - 1)
    return _shared(*common, lanes, False, config.strategy == "explicit_parallel", bool(config.knobs.get("prefetch")))


@functools.lru_cache(maxsize=1024)
def _shared(code: RowProgram, precision: Precision, dtype: torch.dtype, arch: str, *rest: Any) -> RowKernel:
    return RowKernel(code, precision, Storage(dtype, arch), *rest)
