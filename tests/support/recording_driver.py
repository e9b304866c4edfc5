"""A stand-in for a GPU's driver, which records what Triton asks of it.

    with recording() as gpu:            # Triton's real compiler and CompiledKernel; nothing runs
        foretune.relu(x)
    gpu.launches[0].grid

`run=True` also runs each launch in the interpreter, and `interpreting()` does that without compiling. In all three,
CPU tensors count as the GPU's: calls on them go to the Triton backend. Both Foretune's kernels and an ordinary
`kernel[grid](...)` work. Triton's C launcher is the one part that is left out.
"""

import contextlib
import dataclasses
import functools
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from foretune.kernels import backends
from foretune.kernels.backends.gpu import compiler, launching
from foretune.kernels.backends.gpu.backend import BACKEND
from foretune.kernels.backends.gpu.targets import target_of
from foretune.kernels.config import DeviceModel
from foretune.kernels.factory import forget_plans
from support.interpreter import interpret, typed

H100 = DeviceModel("cuda", "NVIDIA H100 80GB HBM3", "sm_90", 132)
A100 = DeviceModel("cuda", "NVIDIA A100-SXM4-80GB", "sm_80", 108)
B200 = DeviceModel("cuda", "NVIDIA B200", "sm_100", 148)
MI300X = DeviceModel("hip", "AMD Instinct MI300X", "gfx942", 304)


@dataclasses.dataclass(frozen=True)
class Launch:
    name: str
    grid: tuple
    warps: int
    arguments: dict
    """By parameter name."""
    device: int
    stream: int
    source: str
    """Of the kernel's entry point."""


class RecordingDriver:
    """What Triton calls `driver.active`. Tests read `launches` and `compiles`, and may set `current` and `streams`."""

    def __init__(self, models, run):
        self.models, self.run = models, run
        self.launches, self.compiles = [], []
        self.current = 0
        self.streams = [1000 + index for index in range(len(models))]
        self.utils = SimpleNamespace(load_binary=self._load, get_device_properties=self._limits)

    def get_current_device(self):
        return self.current

    def get_current_stream(self, device):
        return self.streams[device]

    def get_current_target(self):
        return GPUTarget(*target_of(self.models[self.current]))

    def launcher_cls(self, source, metadata):
        def launch(x, y, z, stream, function, packed, launch_metadata, enter_hook, exit_hook, *values):
            assert function.device == self.current, "the kernel was loaded on another device"
            assert max(y, z) <= 65535, "the grid is too large"
            assert 0 <= x * metadata.num_warps * metadata.warp_size < 2**32, "the grid is too large"
            for (position, *_), hints in source.attrs.items():
                if ["tt.divisibility", 16] in hints and isinstance(values[position], int):
                    assert values[position] % 16 == 0, f"argument {position} was promised to be aligned"
            arguments = dict(zip(source.signature, values, strict=True))
            self.launches.append(
                Launch(source.name, (x, y, z), metadata.num_warps, arguments, self.current, stream, source.fn.src)
            )
            if self.run:
                interpret(source.fn, (x, y, z), *map(typed, values, source.signature.values()))

        return launch

    def _limits(self, device):
        model = self.models[device or 0]
        return {"max_shared_mem": target_of(model).shared_memory, "multiprocessor_count": model.units}

    def _load(self, name, binary, shared, device):
        kernel = next((kernel for kernel in self.compiles if kernel.kernel == binary), None)
        registers, spilled, _ = compiler.resources(kernel) if kernel else (0, 0, 0)
        # No module, so that Triton won't ask a driver that is gone by then to unload it.
        return None, SimpleNamespace(device=device), registers, spilled // 4, 1024

    def _compile(self, real, source, target, options):
        kernel = real(source, target=target, options=options)
        self.compiles.append(kernel)
        return kernel

    def _properties(self, device=None):
        model = self.models[device if isinstance(device, int) else getattr(device, "index", None) or self.current]
        major, minor = divmod(target_of(model).arch, 10) if model.backend == "cuda" else (9, 4)
        return SimpleNamespace(
            name=model.name,
            major=major,
            minor=minor,
            gcnArchName=f"{model.arch}:sramecc+:xnack-" if model.backend == "hip" else model.name,
            multi_processor_count=model.units,
            L2_cache_size=50 * 2**20,
            shared_memory_per_block=48 * 2**10,
            shared_memory_per_block_optin=target_of(model).shared_memory,
        )

    def _device_class(self):
        """`torch.cuda.device`, which libraries also use as a type."""
        gpu = self

        class Device:
            def __init__(self, index):
                self._index = index if isinstance(index, int) and index >= 0 else None

            def __enter__(self):
                self._before, gpu.current = gpu.current, gpu.current if self._index is None else self._index

            def __exit__(self, *error):
                gpu.current = self._before

        return Device


class _Uncompiled:
    """As much of a `CompiledKernel` as a launch reads."""

    packed_metadata, n_spills = None, 0

    def __init__(self, driver, source, target, options):
        self._driver = driver
        self.run = driver.launcher_cls(source, SimpleNamespace(warp_size=target.warp_size, **options))

    def __getitem__(self, grid):
        self.function = SimpleNamespace(device=self._driver.current)


@contextlib.contextmanager
def recording(*models, run=False):
    """A machine with these GPUs, by default one H100."""
    gpu = RecordingDriver(models or (H100,), run)
    patches = [
        (triton.runtime.driver, "_active", gpu),
        (triton, "compile", functools.partial(gpu._compile, triton.compile)),
        (launching, "_LOADED", {}),
        (torch.version, "hip", "6.4" if gpu.models[0].backend == "hip" else None),
        (torch.cuda, "current_device", gpu.get_current_device),
        (torch.cuda, "device", gpu._device_class()),
        (torch.cuda, "get_device_properties", gpu._properties),
        (torch.cuda, "mem_get_info", lambda device=None: (80 * 2**30,) * 2),
        (torch.cuda, "memory_reserved", lambda device=None: 0),
        (torch.cuda, "memory_allocated", lambda device=None: 0),
        (backends, "backend_named", lambda name: BACKEND),
    ]
    with contextlib.ExitStack() as stack:
        stack.callback(_forget)
        for owner, name, value in patches:
            stack.enter_context(mock.patch.object(owner, name, value))
        _forget()
        yield gpu


@contextlib.contextmanager
def interpreting(*models):
    """Like `recording(run=True)`, but much quicker, since nothing is compiled."""

    def run_directly(kernel, *args, grid, warmup, **kwargs):
        return None if warmup else interpret(kernel, grid, *args, **kwargs)

    with (
        recording(*models, run=True) as gpu,
        mock.patch.object(triton, "compile", functools.partial(_Uncompiled, gpu)),
        mock.patch.object(JITFunction, "run", run_directly),
    ):
        yield gpu


def _forget():
    triton.compiler.compiler.max_shared_mem.cache_clear()
    forget_plans()
