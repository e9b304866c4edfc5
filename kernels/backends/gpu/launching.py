"""Loading variants on a device, and starting them there.

It goes around Triton's JIT, which would compile anew for sizes and alignments, and bind the arguments on every call.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from foretune.kernels import triton_internals
from foretune.kernels.backends.gpu.targets import VECTOR_BYTES, identify, index_of, target_of
from foretune.kernels.backends.gpu.variant import Variant
from foretune.kernels.errors import CompileError
from foretune.kernels.ops.geometry import Scalars, Tensors

THREADS_PER_LAUNCH = 2**30
"""A larger job takes several launches. This keeps inside every vendor's limit on a grid."""

SCRATCH = -1
"""Among a `KernelCall`'s buffers, the float32 memory that the kernels of one call share."""

# Never emptied: Triton unloads a kernel when it is collected, and a CUDA graph may still refer to it.
_LOADED: dict[tuple[Variant, int], Any] = {}


class KernelCall(NamedTuple):
    """One kernel of a call, on a grid with one axis.

    Its parameters are its pointers, the op's scalars if it has any `fp32` parameter, `first_block` if the grid may be
    too large for one launch, and then the `numbers`.
    """

    variant: Variant
    blocks: int
    buffers: Sequence[int]
    """For each of two or more pointers, a position among the call's outputs followed by its inputs, or `SCRATCH`."""
    numbers: Sequence[int]
    offsets: Sequence[int] = ()
    """How many bytes into its buffer each points, unless they all point at the start."""
    scratch: int = 0
    """The floats of scratch that it needs."""


def is_loaded(variant: Variant, device: torch.device) -> bool:
    return (variant, index_of(device)) in _LOADED


def load(variant: Variant, device: torch.device) -> Any:
    """Triton's `CompiledKernel`, ready to run on `device`, or a `CompileError`."""
    index = index_of(device)
    if (loaded := _LOADED.get((variant, index))) is not None:
        return loaded
    from foretune.kernels.backends.gpu.cache import our_cache
    from foretune.kernels.backends.gpu.compiler import cause_of, compile_variant

    kernel = compile_variant(variant, target_of(identify(device)))
    try:
        with our_cache(), torch.cuda.device(index):
            kernel[1, 1, 1]  # Asking for a runner loads the binary, and checks that a block fits.
    except Exception as error:
        raise CompileError(f"{variant.title} can't launch on cuda:{index}: {cause_of(error)}") from error
    return _LOADED.setdefault((variant, index), kernel)


class Launcher:
    """Starts the kernels that `bind(aligned)` gives, in the device's current stream. It never waits for the device.

    A call lists addresses: that of scratch, those of its outputs and inputs, and last each that has an offset.
    """

    def __init__(self, bind: Callable[[bool], list[KernelCall]], device: torch.device, aligned: bool = True) -> None:
        self._bind, self._device, self._index, calls = bind, device, index_of(device), bind(aligned)
        self._scratch = max([call.scratch for call in calls])
        self._shifts: list[tuple[int, int]] = []
        self._must_be_aligned: list[int] = []
        self._launches: list[tuple[Any, ...]] = []
        for variant, blocks, buffers, numbers, offsets, _ in calls:
            places = [buffer + 1 for buffer in buffers]
            for pointer, offset in enumerate(offsets):
                if offset:
                    self._shifts.insert(0, (places[pointer], offset))
                    places[pointer] = -len(self._shifts)
            self._must_be_aligned += [place for place, p in zip(places, variant.parameters, strict=False) if p.aligned]
            kernel = triton_internals.attributes(load(variant, device), "run", "function", "packed_metadata")
            pick = operator.itemgetter(*places)
            limit = THREADS_PER_LAUNCH // variant.threads if variant.is_batched else max(blocks, 1)
            for first in range(0, blocks, limit):
                rest = (first, *numbers) if variant.is_batched else numbers
                self._launches.append((*kernel, min(limit, blocks - first), pick, variant.takes_scalars, rest))
        self._current_device, self._current_stream = triton_internals.attributes(
            triton_internals.driver.active, "get_current_device", "get_current_stream"
        )

    @functools.cached_property
    def _unaligned(self) -> "Launcher":
        return Launcher(self._bind, self._device, aligned=False)

    def launch(self, out: Any, tensors: Tensors, scalars: Scalars) -> None:
        if self._current_device() != self._index:
            with torch.cuda.device(self._index):
                self.launch(out, tensors, scalars)
            return
        outs = out if type(out) is tuple else (out,)
        # From torch's allocator on each call, which is what makes it safe among streams and in graphs.
        scratch = outs[0].new_empty(self._scratch, dtype=torch.float32) if self._scratch else None
        addresses = [0 if scratch is None else scratch.data_ptr()]
        for tensor in (*outs, *tensors):
            addresses.append(tensor.data_ptr())
        for place, offset in self._shifts:
            addresses.append(addresses[place] + offset)
        for place in self._must_be_aligned:
            if addresses[place] % VECTOR_BYTES:
                self._unaligned.launch(out, tensors, scalars)
                return
        stream = self._current_stream(self._index)
        for run, function, metadata, blocks, pick, takes_scalars, numbers in self._launches:
            rest = (*scalars, *numbers) if scalars and takes_scalars else numbers
            # The three Nones are a profiler's metadata and hooks, which Triton's own runner prepares on every call.
            run(blocks, 1, 1, stream, function, metadata, None, None, None, *pick(addresses), *rest)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)
