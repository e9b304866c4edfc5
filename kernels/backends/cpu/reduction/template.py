"""The reduction family's configs, and how one becomes a launch."""

import math

import torch

from foretune.kernels.backends.base import Launch
from foretune.kernels.backends.cpu import compiler, runtime
from foretune.kernels.backends.cpu.host import host_model, lanes_of
from foretune.kernels.backends.cpu.pieces import with_scratch
from foretune.kernels.backends.cpu.reduction.schedule import RUN, Layout, schedule_of
from foretune.kernels.backends.cpu.reduction.steps import Steps
from foretune.kernels.backends.cpu.reduction.tasks import scratch_size, task_source
from foretune.kernels.backends.cpu.storage import Storage
from foretune.kernels.backends.cpu.template import CpuTemplate, check_knobs, thread_counts, threads_for
from foretune.kernels.config import Config, DeviceModel, Shape
from foretune.kernels.ops.geometry import Fold
from foretune.kernels.ops.reductions import Reduction

_TILE_SIZES = [2**power for power in range(9)]
_ELEMENTS_PER_THREAD = 50_000
# Delivering an output takes about as long as reading this many elements.
_ELEMENTS_PER_SLICE = 32


class ReductionTemplate(CpuTemplate[Reduction, Fold]):
    def space(self, op: Reduction, dtype: torch.dtype, shape: Shape, model: DeviceModel) -> list[Config]:
        lanes, configs = lanes_of(model.arch), []
        for threads in thread_counts(model):
            configs.append(Config("direct", threads))
            configs += [Config("explicit_parallel", threads, lanes * vectors) for vectors in (2, 4, 8)]
            configs += [Config("register_copy", threads, lanes * vectors) for vectors in (1, 2, 4, 8)]
        return configs

    def default(self, op: Reduction, dtype: torch.dtype, shape: Shape, model: DeviceModel) -> Config:
        threads = threads_for(_work(shape), _ELEMENTS_PER_THREAD, model)
        return Config("register_copy", threads, 4 * lanes_of(model.arch))

    def validate(self, op: Reduction, dtype: torch.dtype, config: Config, model: DeviceModel) -> None:
        check_knobs(config, {"elements_per_thread": _TILE_SIZES})

    def sources(self, op: Reduction, dtype: torch.dtype, config: Config, arch: str) -> list[compiler.Source]:
        variants = [(Layout.ROW, False), (Layout.COLUMNS, False), (Layout.COLUMNS, True)]
        if config.elements_per_thread > 1:
            variants.append((Layout.SHORT_ROWS, True))
        sources = (task_source(_steps(op, dtype, config, arch, narrow), layout) for layout, narrow in variants)
        return list(dict.fromkeys(sources))

    def specimens(self, dtype: torch.dtype, arch: str) -> list[Config]:
        return [Config("explicit_parallel", 1, 2), Config("register_copy", 1, 32)]

    def prepare(
        self, op: Reduction, dtype: torch.dtype, config: Config, geometry: Fold, device: torch.device
    ) -> Launch:
        shape = (geometry.outer, geometry.reduced, geometry.inner)
        arch = host_model().arch
        layout, narrow = _variant(geometry, config.elements_per_thread, lanes_of(arch))
        steps, dealt = _steps(op, dtype, config, arch, narrow), config.strategy == "explicit_parallel"
        schedule = schedule_of(geometry, layout, steps.lanes, config.threads, dealt)
        task = compiler.load(task_source(steps, layout), "task")
        launch = runtime.bind(task, min(config.threads, schedule.items), _work(shape), schedule)
        return with_scratch(launch, scratch_size(schedule, steps)) if schedule.chunk_bits else launch


def _work(shape: Shape) -> int:
    return math.prod(shape) + shape[0] * _ELEMENTS_PER_SLICE


def _variant(fold: Fold, tile: int, register: int) -> tuple[Layout, bool]:
    """The layout, and whether to narrow the tile to one register, because most of it would be idle."""
    if fold.inner > 1:
        return Layout.COLUMNS, fold.inner < tile and fold.reduced * fold.inner < RUN * tile
    short = tile > 1 and fold.reduced <= RUN * min(tile, register)
    return Layout.SHORT_ROWS if short else Layout.ROW, short


def _steps(op: Reduction, dtype: torch.dtype, config: Config, arch: str, narrow: bool) -> Steps:
    lanes = min(config.elements_per_thread, lanes_of(arch)) if narrow else config.elements_per_thread
    return Steps(op, Storage(dtype, arch), config.strategy, lanes)
