"""The CPU backend's parts, put together."""

import ctypes
import functools
import math
import mmap
from collections.abc import Callable

import torch
from torch import Tensor

from foretune.kernels import torch_internals
from foretune.kernels.backends.base import Backend, Timer, templates_in
from foretune.kernels.backends.cpu import compiler, families, host
from foretune.kernels.backends.cpu.timer import WallTimer
from foretune.kernels.config import DeviceModel, Shape

_HUGE_PAGE = 2**21
# Bytes. Glibc's malloc keeps smaller blocks for reuse.
_FRESH_PAGES_FROM = 2**25


class CpuBackend(Backend):
    templates = templates_in(families)
    fresh_pages_from = _FRESH_PAGES_FROM

    def identify(self, device: torch.device) -> DeviceModel:
        return host.host_model()

    def compiler(self) -> str:
        return compiler.VERSION

    def allocator(self, shape: Shape, strides: Shape, dtype: torch.dtype, device: torch.device) -> Callable[[], Tensor]:
        allocate = torch_internals.cpu_allocator(shape, strides, dtype)
        # On a block that is reused, the advice would only add a system call.
        if math.prod(shape) * dtype.itemsize < _FRESH_PAGES_FROM or not hasattr(mmap, "MADV_HUGEPAGE"):
            return allocate
        return functools.partial(_on_huge_pages, allocate)

    def timer(self, device: torch.device) -> Timer:
        return WallTimer()

    def free_memory(self, device: torch.device) -> int:
        return host.free_memory()


def _on_huge_pages(allocate: Callable[[], Tensor]) -> Tensor:
    """Fresh memory faults once per page, which takes longer than a kernel. The system may decline the advice."""
    out = allocate()
    start, end = -(-out.data_ptr() // _HUGE_PAGE) * _HUGE_PAGE, (out.data_ptr() + out.nbytes) // _HUGE_PAGE * _HUGE_PAGE
    _libc().madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_HUGEPAGE)
    return out


_libc = functools.cache(lambda: ctypes.CDLL(None))

BACKEND = CpuBackend()
