"""The elementwise family on the CPU: its configs, and how one becomes a launch."""

import functools
import math
from typing import ClassVar

import torch

from foretune.kernels.backends.approximations import precision_of
from foretune.kernels.backends.base import cached_config, powers_of_two
from foretune.kernels.backends.cpu import compiler
from foretune.kernels.backends.cpu.families.elementwise.tiles import tiles_source
from foretune.kernels.backends.cpu.families.elementwise.walker import MAX_TILE, Walker, walker_parameters
from foretune.kernels.backends.cpu.host import is_like_zen_4, lanes_of
from foretune.kernels.backends.cpu.ir import CACHE_LINE
from foretune.kernels.backends.cpu.lowering import decompose
from foretune.kernels.backends.cpu.runtime import Binding
from foretune.kernels.backends.cpu.storage import Storage
from foretune.kernels.backends.cpu.template import CpuTemplate, thread_counts, threads_for
from foretune.kernels.config import Config, DeviceModel, Shape
from foretune.kernels.errors import UsageError
from foretune.kernels.ops.elementwise import Elementwise
from foretune.kernels.ops.geometry import Walk

# Read and written. Below this, streaming wins only while others crowd a shared cache, and loses more once they stop.
_BYTES_WORTH_STREAMING = 2**26
# Elements times instructions: a few microseconds, which is what waking a thread costs.
_WORK_PER_THREAD = 150_000
_COST_OF_A_MOVE, _ELEMENTS_PAST_THE_CACHES = 9, 3 * 2**20
_SHORT_STEP = 8


class ElementwiseTemplate(CpuTemplate[Elementwise, Walk]):
    elements_per_thread = powers_of_two(1, MAX_TILE)
    knobs: ClassVar = {"streaming": (False, True), "prefetch": (False, True)}

    def space(self, op: Elementwise, dtype: torch.dtype, shape: Shape, model: DeviceModel) -> list[Config]:
        lanes, configs = lanes_of(model.arch), []
        for threads in thread_counts(model.units):
            configs.append(Config("direct", threads))
            configs += [Config("explicit_parallel", threads, lanes * vectors) for vectors in (2, 4)]
            configs += [Config("register_copy", threads, lanes * vectors) for vectors in (1, 2, 4, 8)]
            if "avx512" in model.arch:
                steps = (_SHORT_STEP, lanes, 4 * lanes) if dtype == torch.float32 else (2 * lanes, 4 * lanes)
                configs += [Config("register_copy", threads, step, prefetch=False) for step in steps]
            if op.traffic(shape) * dtype.itemsize >= _BYTES_WORTH_STREAMING:
                sizes = [lanes * vectors for vectors in (2, 4, 8) if lanes * vectors * dtype.itemsize >= CACHE_LINE]
                configs += [Config("register_copy", threads, size, streaming=True) for size in sizes]
        return configs

    def default(self, op: Elementwise, dtype: torch.dtype, shape: Shape, model: DeviceModel) -> Config:
        elements, cost = math.prod(shape), _cost(op, dtype)
        threads = threads_for(elements * cost, _WORK_PER_THREAD, model)
        is_only_moving = cost <= _COST_OF_A_MOVE and elements >= _ELEMENTS_PAST_THE_CACHES
        # A Zen 4 is up to a third quicker when left to its own prefetcher.
        knobs = {"prefetch": False} if is_like_zen_4(model) else {}
        if is_only_moving and dtype == torch.float32 and (model.arch == "x86_64-avx2" or is_like_zen_4(model)):
            # Measured on a Zen 3 and a Zen 4, where longer steps take up to a fifth longer once memory sets the pace.
            return cached_config("register_copy", threads, _SHORT_STEP, **knobs)
        # Never streaming: only a measurement can tell whether the next op would have found the output in a cache.
        step = max(4 * lanes_of(model.arch), CACHE_LINE // dtype.itemsize)
        return cached_config("register_copy", threads, step, **knobs)

    def validate(self, op: Elementwise, dtype: torch.dtype, config: Config, model: DeviceModel) -> None:
        super().validate(op, dtype, config, model)
        fills_lines = config.elements_per_thread * dtype.itemsize >= CACHE_LINE
        if config.knobs.get("streaming") and not (config.strategy == "register_copy" and fills_lines):
            raise UsageError(f"streaming needs register_copy, with {CACHE_LINE} bytes or more per thread")

    def sources(self, op: Elementwise, dtype: torch.dtype, config: Config, arch: str) -> list[compiler.Source]:
        # A bias of one column is one value for a whole run.
        variants = [_code(op, dtype, config, arch, uniform) for uniform in dict.fromkeys([frozenset(), op.biases])]
        return [*(tiles for tiles, _ in variants), variants[0][1]]

    def specimens(self, dtype: torch.dtype, arch: str) -> list[Config]:
        return [Config("explicit_parallel", 1, 2), Config("register_copy", 1, 32, streaming=True)]

    def bind(self, op: Elementwise, dtype: torch.dtype, config: Config, geometry: Walk, arch: str) -> Binding:
        uniform = frozenset([index for index, operand in enumerate(geometry.operands) if operand.strides[2] == 0])
        tiles, walker = _code(op, dtype, config, arch, uniform)
        parameters = walker_parameters(compiler.load(tiles, "tiles"), dtype.itemsize, config, geometry)
        return Binding(walker, config.threads, geometry.elements, parameters, 0, geometry.results[-1].source + 1)


TEMPLATE = ElementwiseTemplate()


@functools.lru_cache(maxsize=1024)
def _code(
    op: Elementwise, dtype: torch.dtype, config: Config, arch: str, uniform: frozenset[int]
) -> tuple[compiler.Source, compiler.Source]:
    """The tile loop, and the walker that feeds it."""
    streaming, prefetch = config.knobs.get("streaming", False), config.knobs.get("prefetch", True)
    storage, lanes = Storage(dtype, arch), config.elements_per_thread
    tiles = tiles_source(op, storage, config.strategy, lanes, streaming, prefetch, uniform)
    return tiles, Walker.written(not prefetch).source


@functools.lru_cache(maxsize=1024)
def _cost(op: Elementwise, dtype: torch.dtype) -> int:
    """Roughly the instructions per element, with loads, stores and conversions."""
    return sum(1 for step in decompose(op.program, precision_of(op, dtype)).steps if step.args) + 6
