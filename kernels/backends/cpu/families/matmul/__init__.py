"""The matmul family's configs, and how one becomes a launch."""

import functools
import itertools
import math
from typing import ClassVar

import torch

from foretune.kernels.backends.base import Launch, cached_config
from foretune.kernels.backends.cpu import compiler
from foretune.kernels.backends.cpu.families.matmul.blocks import ProductTask, registers_of
from foretune.kernels.backends.cpu.families.matmul.copies import MAX_BLOCK_K, reads_x_in_place
from foretune.kernels.backends.cpu.families.matmul.in_place import MAX_ROWS, TRANSPOSED_BLOCK_N, Dots, ScaledRows
from foretune.kernels.backends.cpu.families.matmul.packed import MAX_BLOCK_N, Packed
from foretune.kernels.backends.cpu.families.matmul.subnormals import scanner_source, with_subnormals
from foretune.kernels.backends.cpu.host import host_model, is_like_zen_4, lanes_of, usable_cores
from foretune.kernels.backends.cpu.pieces import pieces_in
from foretune.kernels.backends.cpu.runtime import Binding
from foretune.kernels.backends.cpu.storage import Storage
from foretune.kernels.backends.cpu.template import CpuTemplate, thread_counts, threads_for
from foretune.kernels.config import Config, DeviceModel, Shape, parse_config
from foretune.kernels.errors import UsageError
from foretune.kernels.ops.geometry import Product
from foretune.kernels.ops.matmul import Matmul

_TILED = ("explicit_parallel", "register_copy")
# The narrowest dot product takes four pairs.
_PAIRED_WIDTH = 8
_BLOCKS = {
    "block_m": (16, 32, 64, 128, 256, 512),
    "block_k": (32, 64, 128, 256, MAX_BLOCK_K),
    "block_n": (16, 32, 64, 128, 256, 512, MAX_BLOCK_N),
}
_USUAL_BLOCKS = {"block_m": 128, "block_k": 256, "block_n": 256}
# Each step of k is then on a page of its own, and a deeper panel outruns the caches of addresses and data.
_USUAL_WHEN_TRANSPOSED = _USUAL_BLOCKS | {"block_k": 128}
# The largest x that was measured to lose nothing by being read again for each tile of columns.
_CACHED_BYTES = 2**21
# Multiplications: a few microseconds, which is what waking a thread costs.
_WORK_PER_THREAD = 200_000
_LEAST_TRUSTED_WORK = 256
# The bounds within which float32 was measured to be ahead, on Zen 3, Zen 4 and Ice Lake.
_LEAST_TRUSTED_WIDTH, _LEAST_WEIGHT_OF_A_MODEL = 64, 2**16
_FEW_ROWS, _MOST_ROWS_ON_INTEL, _MOST_ROWS_ON_AMD, _WEIGHTS_PER_ROW = 16, 64, 512, 2048
# With dot products, oneDNN catches up sooner on a weight with a short axis.
_LEAST_WIDE, _MOST_NARROW_ROWS = 256, 64
# The thin products of a low-rank adapter.
_MOST_RANK, _LEAST_ADAPTED = 32, 128
# Reading a weight takes as long as multiplying it by this many rows.
_ROWS_PER_READ = 4
# With more rows, copying the weights pays.
_MOST_ROWS_IN_PLACE, _MOST_PAIRED_ROWS_IN_PLACE = 8, 24
# Widening keeps up with memory for so few rows, and needs no search for subnormal numbers.
_MOST_ROWS_WIDENED = 2


class MatmulTemplate(CpuTemplate[Matmul, Product]):
    elements_per_thread = (1, 4, 8, 12, 16, 24, 32, 48, 64)
    knobs: ClassVar = {**_BLOCKS, "dot_products": (False, True)}

    def space(self, op: Matmul, dtype: torch.dtype, shape: Shape, model: DeviceModel) -> list[Config]:
        default, lanes = self.default(op, dtype, shape, model), lanes_of(model.arch)
        counts = thread_counts(model.units)
        place = counts.index(default.threads)
        config = functools.partial(_config, _can_pair(dtype, model.arch))
        configs = [default, Config("direct", default.threads)]
        for threads in counts[max(place - 1, 0) : place + 2]:
            configs += [config(strategy, threads, 2 * lanes) for strategy in _TILED]
        configs += [Config(strategy, default.threads, 2 * lanes) for strategy in _TILED]
        if min(shape[0], shape[2]) <= 4 * _MOST_ROWS_IN_PLACE:
            for vectors, block_n in itertools.product((1, 2, 4), (64, 1024)):
                configs.append(config("explicit_parallel", default.threads, vectors * lanes, block_n=block_n))
        # A larger block than the first that holds the whole axis is that block again.
        choices = [
            [size for size in sizes if size == sizes[0] or size < 2 * length]
            for sizes, length in zip(((128, 256), (128, 256, 512), (128, 256, 512)), shape, strict=True)
        ]
        # A wider tile loads less for each multiplication, as long as the registers leave it some height.
        widths = (2, 3, 4) if registers_of(model.arch) >= 32 else (2, 3)
        if "block_n" in default.knobs:
            narrow = {"block_k": MAX_BLOCK_K, "block_n": 2 * lanes}
            configs += [config("register_copy", default.threads, vectors * lanes, **narrow) for vectors in widths]
        for vectors, sizes in itertools.product(widths, itertools.product(*choices)):
            knobs = {name: size for name, size in zip(_BLOCKS, sizes, strict=True) if size != _USUAL_BLOCKS[name]}
            if vectors == 2 or "block_n" not in knobs:
                configs.append(config("register_copy", default.threads, vectors * lanes, **knobs))
        return list(dict.fromkeys(configs))

    def default(self, op: Matmul, dtype: torch.dtype, shape: Shape, model: DeviceModel) -> Config:
        (m, k, n), width = shape, 2 * lanes_of(model.arch)
        threads = threads_for(_work(m, k, n), _WORK_PER_THREAD, model)
        is_zen_4 = is_like_zen_4(model)
        # Only AMD's dot products have been measured. Intel's are left to tuning.
        paired = is_zen_4 and dtype == torch.bfloat16 and m > _MOST_ROWS_WIDENED
        most_rows = _MOST_PAIRED_ROWS_IN_PLACE if paired and not op.transposed else _MOST_ROWS_IN_PLACE
        # Short dot products spend their time on adding up lanes.
        in_place = min(m, n) <= min(most_rows, k // width)
        if in_place:
            return _config(paired, "explicit_parallel", threads, width)
        blocks = {}
        if is_zen_4 and n <= width // 2:
            width //= 2
        if is_zen_4 and not op.transposed and k > _USUAL_BLOCKS["block_k"]:
            blocks["block_k"] = MAX_BLOCK_K
            # With narrow blocks, threads end together even if one is slowed. But each block reads x again.
            is_cached = m * k * dtype.itemsize <= _CACHED_BYTES
            if is_cached and reads_x_in_place(Storage(dtype, model.arch), width, k, paired):
                blocks["block_n"] = width
        return _config(paired, "register_copy", threads, width, **blocks)

    def trusts_default(self, op: Matmul, dtype: torch.dtype, shape: Shape, model: DeviceModel) -> bool:
        """Only on instruction sets where ours was measured to win. The rest is left to tuning."""
        m, k, n = shape
        # Torch is quicker to start, and quicker at a lone dot product, which leaves most of a tile idle.
        if math.prod(shape) < _LEAST_TRUSTED_WORK or max(m, n) < MAX_ROWS or "-avx" not in model.arch:
            return False
        if is_like_zen_4(model) and min(k, n) <= _MOST_RANK and max(k, n) >= _LEAST_ADAPTED and m <= _MOST_ROWS_ON_AMD:
            return True
        if dtype == torch.float32:
            return _beats_mkl(op, shape, model)
        if dtype == torch.bfloat16 and is_like_zen_4(model):
            return m <= (_MOST_ROWS_ON_AMD if min(k, n) >= _LEAST_WIDE else _MOST_NARROW_ROWS)
        # Torch has no fast product of half types without instructions for them.
        if model.arch in ("x86_64-avx2", "x86_64-avx512") or is_like_zen_4(model):
            return True
        # With bfloat16 dot products oneDNN is up to twice as fast as ours without them, but not on one row.
        return dtype == torch.bfloat16 and m == 1 and not op.transposed and not model.arch.endswith("-amx")

    def validate(self, op: Matmul, dtype: torch.dtype, config: Config, model: DeviceModel) -> None:
        super().validate(op, dtype, config, model)
        if config.elements_per_thread == 1 and config.strategy != "direct":
            raise UsageError(f"{config.strategy} needs an elements_per_thread of 4 or more")
        if "block_k" in config.knobs and config.strategy != "register_copy":
            raise UsageError(f"block_k needs register_copy, since {config.strategy} copies nothing; leave it out")

    def likely_geometries(self, op: Matmul, dtype: torch.dtype, config: Config) -> list[Product]:
        width = config.elements_per_thread
        shapes = [*((m, width, width) for m in range(1, MAX_ROWS + 1)), (1, 1, 1)]
        return [Product(*shape, False, transposed) for transposed in (False, True) for shape in shapes]

    def specimens(self, dtype: torch.dtype, arch: str) -> list[Config]:
        paired = [Config(strategy, 1, 16, dot_products=True) for strategy in _TILED if _can_pair(dtype, arch)]
        return [*(Config(strategy, 1, 16) for strategy in _TILED), *paired]

    def bind(self, op: Matmul, dtype: torch.dtype, config: Config, geometry: Product, arch: str) -> Binding:
        m, k, n, task = geometry.m, geometry.k, geometry.n, _task(Storage(dtype, arch), config, geometry)
        knobs = (_USUAL_WHEN_TRANSPOSED if geometry.transposed else _USUAL_BLOCKS) | config.knobs
        widest = TRANSPOSED_BLOCK_N if isinstance(task, ScaledRows) else knobs["block_n"]
        threads = min(config.threads, usable_cores())
        deepest = knobs["block_k"] * (1 + task.paired)
        block_m, block_k, block_n = task.block_shape(m, k, n, [knobs["block_m"], deepest, widest], threads)
        threads = min(threads, pieces_in(m, block_m) * pieces_in(n, block_n))
        scratch = threads * task.floats_per_thread(block_m, block_n) if isinstance(task, Packed) else 0
        parameters = (m, k, n, geometry.has_bias, block_m, block_k, block_n)
        return Binding(task.source, threads, _work(m, k, n) // _ROWS_PER_READ, parameters, scratch)

    def prepare(
        self, op: Matmul, dtype: torch.dtype, config: Config, geometry: Product, device: torch.device
    ) -> Launch:
        launch = super().prepare(op, dtype, config, geometry, device)
        if not ("dot_products" in config.knobs and _task(Storage(dtype, host_model().arch), config, geometry).paired):
            return launch
        unpaired = parse_config(config.as_dict() | {"dot_products": False})
        return with_subnormals(launch, lambda: self.prepare(op, dtype, unpaired, geometry, device), geometry)

    def warm(self, op: Matmul, dtype: torch.dtype, config: Config, device: torch.device) -> None:
        super().warm(op, dtype, config, device)
        if config.knobs.get("dot_products"):
            compiler.object_code(scanner_source())


TEMPLATE = MatmulTemplate()


def _config(paired: bool, strategy: str, threads: int, width: int, **blocks: int) -> Config:
    return cached_config(strategy, threads, width, **blocks, **({"dot_products": True} if paired else {}))


def _can_pair(dtype: torch.dtype, arch: str) -> bool:
    # Not with AMX, whose name doesn't say: a virtual machine may hide the one feature and show the other.
    return dtype == torch.bfloat16 and arch == "x86_64-avx512-bf16"


def _beats_mkl(op: Matmul, shape: Shape, model: DeviceModel) -> bool:
    """MKL copies the weight before it multiplies, which costs it more the fewer rows there are to share that."""
    m, k, n = shape
    if min(k, n) < _LEAST_TRUSTED_WIDTH:
        return False
    copy_is_dear = k * n >= m * _WEIGHTS_PER_ROW * (4 if op.transposed else 1)
    is_a_models_weight = not op.transposed and k * n >= _LEAST_WEIGHT_OF_A_MODEL
    if "intel" in model.name.lower() and model.arch == "x86_64-avx512":
        return m <= _MOST_ROWS_ON_INTEL and copy_is_dear and is_a_models_weight
    if "AMD" in model.name and m <= _MOST_ROWS_ON_AMD:
        return m <= _FEW_ROWS or copy_is_dear or (is_a_models_weight and lanes_of(model.arch) == 16)
    return False


def _work(m: int, k: int, n: int) -> int:
    return (m + _ROWS_PER_READ) * k * n


def _task(storage: Storage, config: Config, product: Product) -> ProductTask:
    width, wants_pairs = config.elements_per_thread, config.knobs.get("dot_products", False)
    # No error, since a program may pin the config that it was given, and use it for any dtype on any machine.
    paired = wants_pairs and width % _PAIRED_WIDTH == 0 and _can_pair(storage.dtype, storage.arch)
    if config.strategy == "register_copy":
        x_in_place = reads_x_in_place(storage, width, product.k, paired)
        return Packed.written(storage, width, product.transposed, paired, x_in_place)
    height = pieces_in(product.m, pieces_in(product.m, MAX_ROWS))
    if width == 1 or (product.n if product.transposed else product.k) < width:
        width, height, paired = 1, 1, False
    if product.transposed:
        return ScaledRows.written(storage, width, height)
    return Dots.written(storage, width, height, paired)
