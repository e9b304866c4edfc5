"""Loading a variant on a device, and starting it there."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from foretune.kernels import triton_internals
from foretune.kernels.backends.gpu.targets import identify, index_of, target_of
from foretune.kernels.backends.gpu.variant import Variant
from foretune.kernels.errors import CompileError

Start = Callable[..., None]
"""`start(blocks, *arguments)`, with addresses as integers. It checks nothing, and never waits for the device."""

THREADS_PER_LAUNCH = 2**30
"""A larger job takes several launches. This keeps inside every vendor's limit on a grid."""

# Never emptied: Triton unloads a kernel when it is collected, and a CUDA graph may still refer to it.
_LOADED: dict[tuple[Variant, int], Any] = {}


def is_loaded(variant: Variant, device: torch.device) -> bool:
    return (variant, index_of(device)) in _LOADED


def load(variant: Variant, device: torch.device) -> Any:
    """Triton's `CompiledKernel`, ready to run on `device`, or a `CompileError`."""
    index = index_of(device)
    if not is_loaded(variant, device):
        from foretune.kernels.backends.gpu.cache import our_cache
        from foretune.kernels.backends.gpu.compiler import cause_of, compile_variant

        kernel = compile_variant(variant, target_of(identify(device)))
        try:
            with our_cache(), torch.cuda.device(index):
                kernel[1, 1, 1]  # Asking for a runner loads the binary, and checks that a block fits.
        except Exception as error:
            raise CompileError(f"{variant.title} can't launch on cuda:{index}: {cause_of(error)}") from error
        _LOADED.setdefault((variant, index), kernel)
    return _LOADED[variant, index]


def starter(variant: Variant, device: torch.device) -> Start:
    """What starts `variant` on `device`, in whichever stream is current there at the time."""
    kernel, index = load(variant, device), index_of(device)
    run, function, metadata = triton_internals.attributes(kernel, "run", "function", "packed_metadata")
    driver = triton_internals.driver.active
    current_device, current_stream = triton_internals.attributes(driver, "get_current_device", "get_current_stream")

    def start(blocks: int, *arguments: float) -> None:
        # The three Nones are a profiler's metadata and hooks, which Triton's own runner prepares on every call.
        if current_device() == index:
            run(blocks, 1, 1, current_stream(index), function, metadata, None, None, None, *arguments)
        else:
            with torch.cuda.device(index):
                run(blocks, 1, 1, current_stream(index), function, metadata, None, None, None, *arguments)

    return start


def batches(blocks: int, threads: int) -> Iterator[tuple[int, int]]:
    """The first block and the number of blocks of each launch that a job takes."""
    limit = THREADS_PER_LAUNCH // threads
    return ((first, min(limit, blocks - first)) for first in range(0, blocks, limit))


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)
