"""Allocating outputs."""

import ctypes
import functools
import math
import mmap
from collections.abc import Callable

import torch
from torch import Tensor

from foretune.kernels import torch_internals
from foretune.kernels.config import Shape

FRESH_PAGES_FROM = 2**25
"""Bytes. Glibc's malloc keeps smaller blocks for reuse."""

_HUGE_PAGE = 2**21


def allocator(shape: Shape, strides: Shape, dtype: torch.dtype) -> Callable[[], Tensor]:
    allocate = torch_internals.cpu_allocator(shape, strides, dtype)
    size = math.prod(shape) * dtype.itemsize
    # On a block that is reused, the advice would only add a system call.
    if size < FRESH_PAGES_FROM or not hasattr(mmap, "MADV_HUGEPAGE"):
        return allocate
    madvise = _madvise()

    def allocate_on_huge_pages() -> Tensor:
        # Fresh memory faults once per page, which takes longer than the kernel itself. If the system declines
        # the advice, nothing else changes.
        out = allocate()
        address = out.data_ptr()
        start, end = -(-address // _HUGE_PAGE) * _HUGE_PAGE, (address + size) // _HUGE_PAGE * _HUGE_PAGE
        madvise(start, end - start, mmap.MADV_HUGEPAGE)
        return out

    return allocate_on_huge_pages


@functools.cache
def _madvise() -> Callable[[int, int, int], int]:
    prototype = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return prototype(("madvise", ctypes.CDLL(None)))
