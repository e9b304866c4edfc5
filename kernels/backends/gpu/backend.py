"""The Triton backend."""

import contextlib
import functools
import importlib.util
import itertools
import os
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import cast

import torch
from torch import Tensor

from foretune.kernels import torch_internals
from foretune.kernels.backends.base import Backend, Timer, templates_in
from foretune.kernels.backends.gpu import families, targets
from foretune.kernels.backends.gpu.launching import is_loaded, load
from foretune.kernels.backends.gpu.template import GpuTemplate
from foretune.kernels.backends.gpu.timer import GraphTimer, free_memory
from foretune.kernels.backends.gpu.variant import Variant
from foretune.kernels.config import Config, DeviceModel, Shape
from foretune.kernels.errors import CompileError, UsageError
from foretune.kernels.ops import Op

_allocate_on_current_gpu = torch_internals.empty_strided_cuda


class GpuBackend(Backend):
    templates = templates_in(families)

    def identify(self, device: torch.device) -> DeviceModel:
        return targets.identify(device)

    def filling_shapes(self, op: Op) -> tuple[Shape, ...]:
        # The default shapes take little longer than a launch.
        return op.filling_shapes

    def compiler(self) -> str:
        return f"triton {_triton_version()}"

    def allocator(self, shape: Shape, strides: Shape, dtype: torch.dtype, device: torch.device) -> Callable[[], Tensor]:
        anywhere = functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)
        if device.type != "cuda" or _allocate_on_current_gpu is None:
            return anywhere
        here = functools.partial(_allocate_on_current_gpu, tuple(shape), tuple(strides), dtype)
        index, current_device = targets.index_of(device), torch.cuda.current_device
        if torch.cuda.device_count() == 1:
            return here
        return lambda: here() if current_device() == index else anywhere()

    def timer(self, device: torch.device) -> Timer:
        return GraphTimer(device)

    def free_memory(self, device: torch.device) -> int:
        return free_memory(targets.index_of(device))

    def screen(
        self,
        op: Op,
        dtype: torch.dtype,
        shape: Shape,
        configs: Sequence[Config],
        device: torch.device,
        checked_on: Sequence[Shape] = (),
    ) -> dict[Config, str]:
        template, model = cast(GpuTemplate[Op, object], self.template(op)), self.identify(device)
        rejected: dict[Config, str] = {}
        needs: dict[Config, list[Variant]] = {}
        for config in configs:
            try:
                template.validate(op, dtype, config, model)
                needs[config] = template.variants_for(op, dtype, config, shape)
            except UsageError as error:
                rejected[config] = str(error)
        _compile_together({variant for variants in needs.values() for variant in variants}, device)

        for config, variants in needs.items():
            try:
                words = max(load(variant, device).n_spills for variant in variants)
            except CompileError as error:
                rejected[config] = str(error)
                continue
            # The default is what every winner is compared with, so it is timed whatever it does.
            if words and config != template.default(op, dtype, shape, model):
                rejected[config] = f"spills {4 * words} bytes of registers per thread"
        kept = [config for config in configs if config not in rejected]
        pairs = itertools.product(kept, checked_on)
        _compile_together({variant for pair in pairs for variant in template.variants_for(op, dtype, *pair)}, device)
        return rejected


def _compile_together(variants: set[Variant], device: torch.device) -> None:
    """Fill the disk cache on all cores. Threads will do, since Triton's passes and ptxas release the GIL."""
    from foretune.kernels.backends.gpu.compiler import compile_variant

    target = targets.target_of(targets.identify(device))

    def compile_one(variant: Variant) -> None:
        with contextlib.suppress(CompileError):  # Loading it will try again, and say why it fails.
            compile_variant(variant, target)

    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 32), "foretune-compile") as pool:
        list(pool.map(compile_one, [variant for variant in variants if not is_loaded(variant, device)]))


@functools.cache
def _triton_version() -> str:
    # From its source: importing Triton is slow, and its distribution has several names.
    spec = importlib.util.find_spec("triton")
    text = Path(spec.origin).read_text(encoding="utf-8") if spec and spec.origin else ""
    match = re.search(r"""^__version__ = ['"](.+)['"]""", text, re.MULTILINE)
    return match[1] if match else str(importlib.import_module("triton").__version__)


BACKEND = GpuBackend()
