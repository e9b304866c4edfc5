"""The attention family's configs, and how one becomes a launch. There is one strategy, `register_copy`."""

import itertools
import math
import struct
from typing import ClassVar

import torch

from foretune.kernels.backends.base import cached_config, example_geometry
from foretune.kernels.backends.cpu.families.attention.task import MASK_DTYPES, AttentionTask
from foretune.kernels.backends.cpu.families.matmul.blocks import registers_of
from foretune.kernels.backends.cpu.host import is_like_zen_4
from foretune.kernels.backends.cpu.pieces import pieces_in, round_up
from foretune.kernels.backends.cpu.runtime import Binding
from foretune.kernels.backends.cpu.storage import Storage
from foretune.kernels.backends.cpu.template import CpuTemplate, thread_counts, threads_for
from foretune.kernels.config import Config, DeviceModel, Shape
from foretune.kernels.errors import UsageError
from foretune.kernels.ops.attention import Attention, Heads

_STRATEGY = "register_copy"
_HEIGHTS = (1, 3, 4)
"""Those of the tiles that don't fill the registers. Each is code of its own."""
_BLOCKS = (32, 64, 128, 256, 512)
_USUAL_BLOCK_M, _USUAL_BLOCK_N, _BLOCK_N_FOR_FEW_ROWS, _FEW_ROWS = 256, 256, 32, 16
# Copying a key and its value takes as long as using them for this many rows.
_ROWS_PER_COPY = 4
_WORK_PER_THREAD = 50_000
# A thread takes about this much at a time. In a short call it then keeps to one stretch of memory, as in torch's ops.
_WORK_PER_SHARE = 2_000_000
# With fewer blocks of rows than this for each thread, some thread would idle for much of the call.
_BLOCKS_PER_THREAD, _LEAST_ROWS = 4, 64


class AttentionTemplate(CpuTemplate[Attention, Heads]):
    knobs: ClassVar = {"block_m": _BLOCKS, "block_n": _BLOCKS, "dot_products": (False, True)}

    def default(self, op: Attention, dtype: torch.dtype, shape: Shape, model: DeviceModel) -> Config:
        # Only AMD's dot products have been measured. Intel's are left to tuning.
        pairs = {"dot_products": True} if dtype == torch.bfloat16 and is_like_zen_4(model) else {}
        return cached_config(_STRATEGY, threads_for(_work(*shape), _WORK_PER_THREAD, model), **pairs)

    def space(self, op: Attention, dtype: torch.dtype, shape: Shape, model: DeviceModel) -> list[Config]:
        default, counts = self.default(op, dtype, shape, model), thread_counts(model.units)
        place, (_, rows, keys, _) = counts.index(default.threads), shape
        threads, pairs = counts[max(place - 1, 0) : place + 2], (False, True)[: 1 + _can_pair(dtype, model.arch)]
        configs = [default, *(Config(_STRATEGY, count, **default.knobs) for count in threads)]
        # A larger block than the first that holds the whole axis is that block again.
        heights = [{}, *({"block_m": size} for size in (128, 512) if rows > min(size, _USUAL_BLOCK_M))]
        # With few rows, a longer block gains 4% on keys in the cache, as they are when timed, and loses 15% on others.
        widths = [{}, *({"block_n": size} for size in (64, 128, 512) if keys > min(size, _USUAL_BLOCK_N))]
        for height, width, paired in itertools.product(heights, widths if rows > _FEW_ROWS else [{}], pairs):
            knobs = height | width | ({"dot_products": True} if paired else {})
            configs.append(Config(_STRATEGY, default.threads, **knobs))
        return list(dict.fromkeys(configs))

    def trusts_default(self, op: Attention, dtype: torch.dtype, shape: Shape, model: DeviceModel) -> bool:
        """Only where ours was measured to win. The rest is left to tuning."""
        # With one row for each key head, torch's float32 reads the keys once too, and AVX2 is slow to turn them.
        is_close = dtype == torch.float32 and shape[1] == 1 and "avx512" not in model.arch
        return "AMD" in model.name and "-avx" in model.arch and not is_close

    def validate(self, op: Attention, dtype: torch.dtype, config: Config, model: DeviceModel) -> None:
        super().validate(op, dtype, config, model)
        if config.strategy != _STRATEGY:
            raise UsageError(f"attention has only the strategy {_STRATEGY}, not {config.strategy}")

    def likely_geometries(self, op: Attention, dtype: torch.dtype, config: Config) -> list[Heads]:
        return [example_geometry(op, dtype, (1, rows, 1, 1)) for rows in (_FEW_ROWS + 1, *_HEIGHTS, max(_HEIGHTS) + 1)]

    def specimens(self, dtype: torch.dtype, arch: str) -> list[Config]:
        return [Config(_STRATEGY, 1, dot_products=paired) for paired in (False, True)[: 1 + _can_pair(dtype, arch)]]

    def bind(self, op: Attention, dtype: torch.dtype, config: Config, geometry: Heads, arch: str) -> Binding:
        batch, heads, group, queries, keys, width, value_width, is_causal, _, scale, mask_dtype, strides = geometry
        rows, knobs, threads = group * queries, config.knobs, config.threads
        height = next((each for each in _HEIGHTS if each >= rows), 8 if registers_of(arch) >= 32 else 6)
        paired = bool(knobs.get("dot_products")) and _can_pair(dtype, arch)
        task = AttentionTask.written(Storage(dtype, arch), height, paired, rows <= height)
        # The queries in a block are a power of two, so that no block lies across an edge of torch's.
        fair = max(batch * heads * rows // (threads * _BLOCKS_PER_THREAD), _LEAST_ROWS)
        most = min(int(knobs.get("block_m", _USUAL_BLOCK_M)), fair) // group or 1
        block_queries = min(1 << most.bit_length() - 1, queries)
        usual = _BLOCK_N_FOR_FEW_ROWS if rows <= _FEW_ROWS else _USUAL_BLOCK_N
        block_keys = min(int(knobs.get("block_n", usual)), round_up(keys, _BLOCKS[0]))
        blocks = batch * heads * pieces_in(queries, block_queries)
        # Few blocks, as in generation, are shared out evenly by cutting their keys into spans.
        spans = 1 if is_causal or blocks >= _BLOCKS_PER_THREAD * threads else threads // math.gcd(blocks, threads)
        span = round_up(pieces_in(keys, spans), task.lanes)
        spans = pieces_in(keys, span)
        threads, work = min(threads, blocks * spans), _work(batch * heads, rows, keys, width)
        share = pieces_in(blocks * spans, threads * (work // (threads * _WORK_PER_SHARE) or 1))
        *own, state = task.sizes(block_queries * group, block_keys, width, value_width)
        scratch = threads * sum(own) + state * (threads if spans == 1 else blocks * spans)
        parameters = (
            *(heads, group, queries, keys, width, value_width, block_queries, block_keys, span, blocks, share),
            *(threads, is_causal, geometry.gives_logsumexp, MASK_DTYPES.index(mask_dtype), *strides),
            *struct.unpack("i", struct.pack("f", scale)),
        )
        return Binding(task.source, threads, work // _ROWS_PER_COPY, parameters, scratch, 1 + geometry.gives_logsumexp)


TEMPLATE = AttentionTemplate()


def _can_pair(dtype: torch.dtype, arch: str) -> bool:
    return dtype == torch.bfloat16 and arch == "x86_64-avx512-bf16"


def _work(heads: int, rows: int, keys: int, width: int) -> int:
    return heads * (rows + _ROWS_PER_COPY) * keys * width
