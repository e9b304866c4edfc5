"""What the CPU's templates share."""

import functools
from abc import abstractmethod
from collections.abc import Collection, Mapping
from typing import Literal

import torch

from foretune.kernels.backends.base import AGeometry, AnOp, Template
from foretune.kernels.backends.cpu import code_cache, compiler, runtime
from foretune.kernels.backends.cpu.host import host_model
from foretune.kernels.config import Config, DeviceModel, Knob
from foretune.kernels.errors import UsageError, unknown


class CpuTemplate(Template[AnOp, AGeometry]):
    """A template whose code is a list of LLVM modules."""

    @abstractmethod
    def sources(self, op: AnOp, dtype: torch.dtype, config: Config, arch: str) -> list[compiler.Source]:
        """Every module that `config` is likely to need, the one most worth reading first."""

    @abstractmethod
    def specimens(self, dtype: torch.dtype, arch: str) -> list[Config]:
        """Configs whose code, between them, shows any change to the template."""

    def kernel_hash(self, op: AnOp, dtype: torch.dtype, model: DeviceModel) -> str:
        return _hash_of_code(self, op, dtype, model.arch)

    def emit(
        self, op: AnOp, dtype: torch.dtype, config: Config, model: DeviceModel, form: Literal["source", "asm"]
    ) -> str:
        source = self.sources(op, dtype, config, model.arch)[0]
        return source.ir if form == "source" else compiler.assembly(source, compiler.host_target())

    def warm(self, op: AnOp, dtype: torch.dtype, config: Config, device: torch.device) -> None:
        runtime.warm()
        for source in self.sources(op, dtype, config, host_model().arch):
            compiler.object_code(source)


@functools.lru_cache(maxsize=1024)
def _hash_of_code(template: CpuTemplate[AnOp, AGeometry], op: AnOp, dtype: torch.dtype, arch: str) -> str:
    # Of the generated code, so that a comment or a refactoring makes no entry stale.
    configs = template.specimens(dtype, arch)
    sources = [source for config in configs for source in template.sources(op, dtype, config, arch)]
    return code_cache.key_of(*(source.ir for source in sources))[:12]


def thread_counts(model: DeviceModel) -> list[int]:
    """Powers of two, half the cores (which may be the physical ones), and all of them."""
    return sorted({*[2**power for power in range(model.units.bit_length())], max(model.units // 2, 1), model.units})


def threads_for(work: float, grain: float, model: DeviceModel) -> int:
    """The most threads that each get `grain` of `work`."""
    return max([count for count in thread_counts(model) if count == 1 or count * grain <= work])


def check_knobs(config: Config, allowed: Mapping[str, Collection[Knob]]) -> None:
    """Raise a `UsageError` unless `elements_per_thread` and every knob has one of its allowed values."""
    for name, value in {"elements_per_thread": config.elements_per_thread, **config.knobs}.items():
        if name not in allowed:
            raise UsageError(unknown("knob", name, allowed))
        if not any(value == choice and type(value) is type(choice) for choice in allowed[name]):
            raise UsageError(f"{name} must be one of {', '.join(map(str, allowed[name]))}, not {value!r:.40}")
