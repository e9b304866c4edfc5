"""What the CPU's templates share. A template says which task a call takes, and the rest follows."""

import bisect
import functools
from abc import abstractmethod
from collections.abc import Iterable

import torch

from foretune.kernels.backends.base import AGeometry, AnOp, Form, Launch, Template, example_geometry, powers_of_two
from foretune.kernels.backends.cpu import compiler, runtime
from foretune.kernels.backends.cpu.host import host_model
from foretune.kernels.config import STRATEGIES, Config, DeviceModel


class CpuTemplate(Template[AnOp, AGeometry]):
    @abstractmethod
    def bind(self, op: AnOp, dtype: torch.dtype, config: Config, geometry: AGeometry, arch: str) -> runtime.Binding:
        """The task of a call, on a processor with this instruction set."""

    def likely_geometries(self, op: AnOp, dtype: torch.dtype, config: Config) -> Iterable[AGeometry]:
        """Calls that between them reach every task of `config`. The one most worth reading is first."""
        return [example_geometry(op, dtype, shape) for shape in op.default_shapes]

    def specimens(self, dtype: torch.dtype, arch: str) -> list[Config]:
        """Configs whose code, between them, shows any change to the template."""
        return [Config(strategy, 1) for strategy in STRATEGIES]

    def sources(self, op: AnOp, dtype: torch.dtype, config: Config, arch: str) -> list[compiler.Source]:
        """Every module that `config` is likely to need."""
        geometries = self.likely_geometries(op, dtype, config)
        return list(dict.fromkeys(self.bind(op, dtype, config, geometry, arch).source for geometry in geometries))

    def kernel_hash(self, op: AnOp, dtype: torch.dtype, model: DeviceModel) -> str:
        return _hash_of_code(self, op, dtype, model.arch)

    def emit(self, op: AnOp, dtype: torch.dtype, config: Config, model: DeviceModel, form: Form) -> str:
        source = self.sources(op, dtype, config, model.arch)[0]
        return source.ir if form == "source" else compiler.assembly(source, compiler.host_target())

    def prepare(
        self, op: AnOp, dtype: torch.dtype, config: Config, geometry: AGeometry, device: torch.device
    ) -> Launch:
        return runtime.launch_of(self.bind(op, dtype, config, geometry, host_model().arch))

    def warm(self, op: AnOp, dtype: torch.dtype, config: Config, device: torch.device) -> None:
        runtime.warm()
        for source in self.sources(op, dtype, config, host_model().arch):
            compiler.object_code(source)


@functools.lru_cache(maxsize=1024)
def _hash_of_code(template: CpuTemplate[AnOp, AGeometry], op: AnOp, dtype: torch.dtype, arch: str) -> str:
    # Of the generated code, so that a comment or a refactoring makes no entry stale.
    configs = template.specimens(dtype, arch)
    sources = [source for config in configs for source in template.sources(op, dtype, config, arch)]
    return compiler.digest(*(source.ir for source in sources))[:12]


@functools.cache
def thread_counts(cores: int) -> tuple[int, ...]:
    """Powers of two, half the cores (which may be the physical ones), and all of them."""
    return tuple(sorted({*powers_of_two(1, cores), max(cores // 2, 1), cores}))


def threads_for(work: float, grain: float, model: DeviceModel) -> int:
    """The most threads that each get `grain` of `work`."""
    counts = thread_counts(model.units)
    return counts[max(bisect.bisect_right(counts, work // grain) - 1, 0)]
