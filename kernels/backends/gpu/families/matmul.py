"""The matmul family.

A block computes `threads * elements_per_thread` outputs, in `tile_m` rows. It takes `tile_k` of the inner axis at a
step, and has the loads of `stages` steps in flight.
"""

import functools
import itertools
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from foretune.kernels.backends.base import Launch, cached_config, powers_of_two, require
from foretune.kernels.backends.gpu.launching import KernelCall, ceil_div
from foretune.kernels.backends.gpu.targets import VECTOR_BYTES, target_of
from foretune.kernels.backends.gpu.template import GpuTemplate
from foretune.kernels.backends.gpu.variant import Variant, pointer, sizes
from foretune.kernels.config import Config, DeviceModel, Shape
from foretune.kernels.errors import UsageError
from foretune.kernels.ops.geometry import Product, Scalars, Tensors
from foretune.kernels.ops.matmul import Matmul

_SMALLEST = 16
"""The shortest side of a tile that `tl.dot` takes on every GPU."""
_SIDES = powers_of_two(_SMALLEST, 256)

# Rows, columns and warps.
_OUTPUT_TILES = (
    *((16, 16, 2), (16, 32, 2), (16, 64, 4), (16, 128, 4), (32, 32, 4), (32, 64, 4), (64, 32, 4)),
    *((64, 64, 4), (64, 128, 4), (128, 64, 4), (128, 128, 4), (128, 128, 8), (128, 256, 8), (256, 128, 8)),
)


class _Tiling(NamedTuple):
    m: int
    n: int
    k: int
    stages: int


class MatmulTemplate(GpuTemplate[Matmul, Product]):
    elements_per_thread = powers_of_two(1, 256)
    knobs: ClassVar = {"tile_m": _SIDES, "tile_k": _SIDES, "stages": range(1, 9)}

    def space(self, op: Matmul, dtype: torch.dtype, shape: Shape, model: DeviceModel) -> list[Config]:
        target = target_of(model)
        m, k, n = (max(_SMALLEST, 2 * size - 1) for size in shape)  # The longest sides that are half full.
        # float32 runs without tensor cores, where a deep or a large tile takes more registers than there are.
        depths, most_outputs = ((16, 32), 64) if dtype == torch.float32 else ((32, 64, 128), 128)
        stage_counts = (2, 3, 4) if target.backend == "cuda" else (1, 2)
        configs = [
            _config("direct", 256, _Tiling(16, 16, depths[0], 1)),
            _config("explicit_parallel", 128, _Tiling(32, 32, depths[0], 1)),
            self.default(op, dtype, shape, model),
        ]
        for (rows, columns, warps), depth, stages in itertools.product(_OUTPUT_TILES, depths, stage_counts):
            threads = warps * target.warp_size
            fits = (rows + columns) * depth * dtype.itemsize * stages <= target.shared_memory
            useful = rows <= m and columns <= n and depth <= max(k, depths[0])
            if fits and useful and rows * columns <= most_outputs * threads:
                configs.append(_config("register_copy", threads, _Tiling(rows, columns, depth, stages)))
        return list(dict.fromkeys(configs))

    def default(self, op: Matmul, dtype: torch.dtype, shape: Shape, model: DeviceModel) -> Config:
        target = target_of(model)
        tiling = _Tiling(64, 64, 64 // dtype.itemsize, 3 if target.backend == "cuda" else 2)
        return _config("register_copy", 4 * target.warp_size, tiling)

    def trusts_default(self, op: Matmul, dtype: torch.dtype, shape: Shape, model: DeviceModel) -> bool:
        # The vendor's library is ahead until tuning shows otherwise.
        return False

    def is_alike(self, dtype: torch.dtype, shape: Shape, tuned: Shape) -> bool:
        # Rows that aren't whole vectors are read one element at a time, and a tile that was tuned for vectors spills.
        width = VECTOR_BYTES // dtype.itemsize
        return (shape[1] % width == 0) == (tuned[1] % width == 0)

    def validate(self, op: Matmul, dtype: torch.dtype, config: Config, model: DeviceModel) -> None:
        super().validate(op, dtype, config, model)
        if config.threads * config.elements_per_thread < _SMALLEST**2:
            raise UsageError(f"threads * elements_per_thread must be {_SMALLEST**2} or more: a tile of outputs")
        require("threads * elements_per_thread / tile_m", _tiling(config).n, _SIDES)

    def likely_shapes(self, op: Matmul) -> list[Shape]:
        return [(64, 64, 64), (64, 64, 63)]

    def bind(
        self, op: Matmul, dtype: torch.dtype, config: Config, geometry: Product, aligned: bool, units: int
    ) -> list[KernelCall]:
        tiling, m, k, n, vector = _tiling(config), geometry.m, geometry.k, geometry.n, VECTOR_BYTES // dtype.itemsize
        # The elements in one load of the inputs, which `prepare` keeps aligned, and in one store.
        k_width = vector if config.strategy == "register_copy" and k % vector == 0 else 1
        n_width = k_width if aligned and n % vector == 0 else 1
        parameters = (
            pointer("out", dtype, n_width > 1),
            pointer("x", dtype, k_width > 1),
            pointer("weight", dtype, k_width > 1),
            pointer("bias", dtype),
            *sizes("first_block", "bias_length", "m", "k_vectors", "n_vectors"),
        )
        call = (
            f"matmul.tiled_product({', '.join(parameter.name for parameter in parameters)}, "
            f"TILE_M={tiling.m}, TILE_N={tiling.n}, TILE_K={tiling.k}, K_WIDTH={k_width}, N_WIDTH={n_width})"
        )
        title = f"{op.name} {config.strategy}"
        variant = Variant(
            title, parameters, call, config.threads, module="matmul", stages=tiling.stages, contracts=True
        )
        tiles, numbers = ceil_div(m, tiling.m) * ceil_div(n, tiling.n), (m, k // k_width, n // n_width)
        # With no bias the last tensor is the weight, which the kernel then doesn't read as one.
        return [KernelCall(variant, tiles, (0, 1, 2, 2 + geometry.has_bias), (n * geometry.has_bias, *numbers))]

    def prepare(
        self, op: Matmul, dtype: torch.dtype, config: Config, geometry: Product, device: torch.device
    ) -> Launch:
        return functools.partial(_on_aligned_inputs, super().prepare(op, dtype, config, geometry, device), geometry)


TEMPLATE = MatmulTemplate()


def _on_aligned_inputs(launch: Launch, product: Product, out: Tensor, tensors: Tensors, scalars: Scalars) -> None:
    x, weight = tensors[0], tensors[1].detach().contiguous() if product.transposed else tensors[1]
    if (x.data_ptr() | weight.data_ptr()) % VECTOR_BYTES:
        # With single loads a tile that was tuned for vectors spills, which costs far more than a copy.
        x, weight = (t.detach().clone() if t.data_ptr() % VECTOR_BYTES else t for t in (x, weight))
    launch(out, (x, weight, *tensors[2:]), scalars)


def _config(strategy: str, threads: int, tiling: _Tiling) -> Config:
    count = tiling.m * tiling.n // threads
    return cached_config(strategy, threads, count, tile_m=tiling.m, tile_k=tiling.k, stages=tiling.stages)


def _tiling(config: Config) -> _Tiling:
    knobs, outputs = config.knobs, config.threads * config.elements_per_thread
    rows = knobs.get("tile_m", 1 << (outputs.bit_length() - 1) // 2)
    return _Tiling(rows, outputs // rows, knobs.get("tile_k", 32), knobs.get("stages", 2))
