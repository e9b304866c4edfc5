"""The CPU backend's parts, put together."""

from collections.abc import Callable

import torch
from torch import Tensor

from foretune.kernels.backends.base import Backend, Timer
from foretune.kernels.backends.cpu import compiler, host, memory
from foretune.kernels.backends.cpu.elementwise import ElementwiseTemplate
from foretune.kernels.backends.cpu.matmul.template import MatmulTemplate
from foretune.kernels.backends.cpu.reduction.template import ReductionTemplate
from foretune.kernels.backends.cpu.rowwise.template import RowwiseTemplate
from foretune.kernels.backends.cpu.timer import WallTimer
from foretune.kernels.config import DeviceModel, Shape


class CpuBackend(Backend):
    fresh_pages_from = memory.FRESH_PAGES_FROM

    def __init__(self) -> None:
        self.templates = {
            "elementwise": ElementwiseTemplate(),
            "reduction": ReductionTemplate(),
            "rowwise": RowwiseTemplate(),
            "matmul": MatmulTemplate(),
        }

    def identify(self, device: torch.device) -> DeviceModel:
        return host.host_model()

    def compiler(self) -> str:
        return compiler.VERSION

    def allocator(self, shape: Shape, strides: Shape, dtype: torch.dtype, device: torch.device) -> Callable[[], Tensor]:
        return memory.allocator(shape, strides, dtype)

    def timer(self, device: torch.device) -> Timer:
        return WallTimer()

    def free_memory(self, device: torch.device) -> int:
        return host.free_memory()


BACKEND = CpuBackend()
