"""The elementwise family on the CPU: its configs, and how one becomes a launch."""

import functools
import math

import torch

from foretune.kernels.backends.approximations import precision_of
from foretune.kernels.backends.base import Launch
from foretune.kernels.backends.cpu import compiler, runtime
from foretune.kernels.backends.cpu.host import host_model, is_like_zen_4, lanes_of
from foretune.kernels.backends.cpu.lowering import decompose
from foretune.kernels.backends.cpu.storage import Storage
from foretune.kernels.backends.cpu.template import CpuTemplate, check_knobs, thread_counts, threads_for
from foretune.kernels.backends.cpu.tiles import CACHE_LINE, Tiles, tiles_source
from foretune.kernels.backends.cpu.walker import MAX_TILE, walker_parameters, walker_source
from foretune.kernels.config import Config, DeviceModel, Shape
from foretune.kernels.errors import UsageError
from foretune.kernels.ops.elementwise import Elementwise
from foretune.kernels.ops.geometry import Walk

_TILE_SIZES = [2**power for power in range(MAX_TILE.bit_length())]
# Read and written. Below this, streaming wins only while others crowd a shared cache, and loses more once they stop.
_BYTES_WORTH_STREAMING = 2**26
# Elements times instructions: a few microseconds, which is what waking a thread costs.
_WORK_PER_THREAD = 150_000
_COST_OF_A_MOVE, _ELEMENTS_PAST_THE_CACHES = 9, 3 * 2**20
_SHORT_STEP = 8


class ElementwiseTemplate(CpuTemplate[Elementwise, Walk]):
    def space(self, op: Elementwise, dtype: torch.dtype, shape: Shape, model: DeviceModel) -> list[Config]:
        lanes, configs = lanes_of(model.arch), []
        for threads in thread_counts(model):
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
        threads = threads_for(math.prod(shape) * _cost(op, dtype), _WORK_PER_THREAD, model)
        is_only_moving = _cost(op, dtype) <= _COST_OF_A_MOVE and math.prod(shape) >= _ELEMENTS_PAST_THE_CACHES
        # A Zen 4 is up to a third quicker when left to its own prefetcher.
        knobs = {"prefetch": False} if is_like_zen_4(model) else {}
        if is_only_moving and dtype == torch.float32 and (model.arch == "x86_64-avx2" or is_like_zen_4(model)):
            # Measured on a Zen 3 and a Zen 4, where longer steps take up to a fifth longer once memory sets the pace.
            return Config("register_copy", threads, _SHORT_STEP, **knobs)
        # Never streaming: only a measurement can tell whether the next op would have found the output in a cache.
        return Config("register_copy", threads, max(4 * lanes_of(model.arch), CACHE_LINE // dtype.itemsize), **knobs)

    def validate(self, op: Elementwise, dtype: torch.dtype, config: Config, model: DeviceModel) -> None:
        check_knobs(config, {"elements_per_thread": _TILE_SIZES, "streaming": (False, True), "prefetch": (False, True)})
        fills_lines = config.elements_per_thread * dtype.itemsize >= CACHE_LINE
        if config.knobs.get("streaming") and not (config.strategy == "register_copy" and fills_lines):
            raise UsageError(f"streaming needs register_copy, with {CACHE_LINE} bytes or more per thread")

    def sources(self, op: Elementwise, dtype: torch.dtype, config: Config, arch: str) -> list[compiler.Source]:
        # A bias of one column is one value for a whole run.
        variants = dict.fromkeys([frozenset(), op.biases])
        return [
            *(tiles_source(_tiles(op, dtype, config, arch, uniform)) for uniform in variants),
            walker_source(not config.knobs.get("prefetch", True)),
        ]

    def specimens(self, dtype: torch.dtype, arch: str) -> list[Config]:
        return [Config("explicit_parallel", 1, 2), Config("register_copy", 1, 32, streaming=True)]

    def prepare(
        self, op: Elementwise, dtype: torch.dtype, config: Config, geometry: Walk, device: torch.device
    ) -> Launch:
        uniform = frozenset(index for index, operand in enumerate(geometry.operands) if operand.strides[2] == 0)
        tiles = _tiles(op, dtype, config, host_model().arch, uniform)
        parameters = walker_parameters(tiles, compiler.load(tiles_source(tiles), "tiles"), geometry)
        walker = compiler.load(walker_source(not tiles.prefetch), "task")
        launch = runtime.bind(walker, config.threads, geometry.elements, parameters)
        return runtime.with_several_outputs(launch) if geometry.results[-1].source else launch


def _tiles(
    op: Elementwise, dtype: torch.dtype, config: Config, arch: str, uniform: frozenset[int] = frozenset()
) -> Tiles:
    streaming, prefetch = config.knobs.get("streaming", False), config.knobs.get("prefetch", True)
    return Tiles(op, Storage(dtype, arch), config.strategy, config.elements_per_thread, streaming, uniform, prefetch)


@functools.lru_cache(maxsize=1024)
def _cost(op: Elementwise, dtype: torch.dtype) -> int:
    """Roughly the instructions per element, with loads, stores and conversions."""
    return sum(1 for step in decompose(op.program, precision_of(op, dtype)).steps if step.args) + 6
