"""Which GPU a device is, and what follows from its architecture."""

import re
from typing import NamedTuple

import torch

from foretune.kernels.config import DeviceModel
from foretune.kernels.errors import UsageError, quote

MAX_THREADS = 1024
"""Per block, on every GPU. Triton compiles for more without complaint, and the launch fails."""

VECTOR_BYTES = 16
"""The widest load, and the alignment that it needs."""

# KiB that one block may ask for, where that is more than its vendor's least.
_SHARED_MEMORY = {80: 163, 87: 163, 90: 227, 100: 227, 103: 227, "gfx950": 160}


class GpuArchitecture(NamedTuple):
    """What a kernel is compiled for. The fields are those of Triton's `GPUTarget`."""

    backend: str
    arch: int | str
    warp_size: int

    @property
    def shared_memory(self) -> int:
        """The bytes of shared memory that a search should count on. The driver has the last word."""
        least = 99 if isinstance(self.arch, int) and self.arch >= 80 else 64
        return 1024 * _SHARED_MEMORY.get(self.arch, least)


def target_of(model: DeviceModel) -> GpuArchitecture:
    """The target of a model, which need not be present, or a `UsageError`."""
    if model.backend == "cuda" and (match := re.fullmatch(r"sm_([0-9]{2,3})", model.arch)):
        return GpuArchitecture("cuda", int(match[1]), 32)
    if model.backend == "hip" and (match := re.fullmatch(r"gfx([0-9]{1,2})[0-9a-f]{2}", model.arch)):
        return GpuArchitecture("hip", model.arch, 32 if int(match[1]) >= 10 else 64)
    form = "gfx942" if model.backend == "hip" else "sm_90"
    raise UsageError(f"unknown {model.backend} architecture {quote(model.arch)}; it is written like {form}")


def index_of(device: torch.device) -> int:
    """The device's number. A device with none is the current one."""
    index: int | None = device.index
    return torch.cuda.current_device() if index is None else index


def identify(device: torch.device) -> DeviceModel:
    """The model of a GPU that is present. A MIG slice reports its own name and its own share of the units."""
    properties = torch.cuda.get_device_properties(index_of(device))
    if torch.version.hip:
        # What follows the colon, as in `gfx942:sramecc+:xnack-`, is how the machine is set up.
        backend, arch = "hip", properties.gcnArchName.partition(":")[0]
    else:
        backend, arch = "cuda", f"sm_{properties.major}{properties.minor}"
    name = " ".join(properties.name.split()) or arch
    return DeviceModel(backend, name, arch, properties.multi_processor_count)
