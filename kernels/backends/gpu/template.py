"""What the GPU's templates share. A template says which kernels a call takes, and the rest follows."""

import functools
import hashlib
import re
from abc import abstractmethod
from collections.abc import Sequence

import torch

from foretune.kernels.backends import base
from foretune.kernels.backends.base import AGeometry, AnOp, Form, Launch
from foretune.kernels.backends.gpu.launching import KernelCall, Launcher, load
from foretune.kernels.backends.gpu.targets import MAX_THREADS, VECTOR_BYTES, identify, target_of
from foretune.kernels.backends.gpu.variant import Variant, device_code
from foretune.kernels.config import Config, DeviceModel, Shape

# Docstrings and comments, whose change should make no entry stale.
_PROSE = re.compile(r'""".*?"""|#[^\n]*', re.DOTALL)
# Directives that only tie instructions to lines of source, and the labels that they refer to.
_DEBUG_LINE = re.compile(r"^\s*(\.loc\s|\.file\s|\.cfi_|(\$L__|\.L)(tmp|func_begin)\d+:).*\n", re.MULTILINE)


class GpuTemplate(base.Template[AnOp, AGeometry]):
    @abstractmethod
    def bind(
        self, op: AnOp, dtype: torch.dtype, config: Config, geometry: AGeometry, aligned: bool, units: int
    ) -> list[KernelCall]:
        """The kernels of a call, in order, on a GPU of `units` multiprocessors.

        If an address is not as a variant's parameter promises, the call takes the kernels that aren't `aligned`.
        """

    def likely_shapes(self, op: AnOp) -> Sequence[Shape]:
        """Problems that between them reach every variant of a call on dense tensors. The most usual is first."""
        return op.default_shapes

    def variants_for(
        self, op: AnOp, dtype: torch.dtype, config: Config, shape: Shape, aligned: bool = True
    ) -> list[Variant]:
        """The kernels that the op's example of `shape` runs. The one that works most is first."""
        geometry = base.example_geometry(op, dtype, shape)
        return [call.variant for call in self.bind(op, dtype, config, geometry, aligned, 1)]

    def validate(self, op: AnOp, dtype: torch.dtype, config: Config, model: DeviceModel) -> None:
        base.require("threads", config.threads, base.powers_of_two(target_of(model).warp_size, MAX_THREADS))
        super().validate(op, dtype, config, model)

    def prepare(
        self, op: AnOp, dtype: torch.dtype, config: Config, geometry: AGeometry, device: torch.device
    ) -> Launch:
        bind = functools.partial(self.bind, op, dtype, config, geometry, units=identify(device).units)
        return Launcher(bind, device).launch

    def kernel_hash(self, op: AnOp, dtype: torch.dtype, model: DeviceModel) -> str:
        shapes = self.likely_shapes(op)
        config = self.default(op, dtype, shapes[0], model)
        variants = [variant for shape in shapes for variant in self.variants_for(op, dtype, config, shape)]
        modules = dict.fromkeys([op.family, *(variant.module for variant in variants)])
        code = _PROSE.sub("", "".join([*map(device_code, modules), *(variant.source for variant in variants)]))
        return hashlib.sha256(" ".join(code.split()).encode()).hexdigest()[:12]

    def emit(self, op: AnOp, dtype: torch.dtype, config: Config, model: DeviceModel, form: Form) -> str:
        from foretune.kernels.backends.gpu.compiler import assembly, compile_variant, resources

        self.validate(op, dtype, config, model)
        variant = self.variants_for(op, dtype, config, self.likely_shapes(op)[0])[0]
        kernel = compile_variant(variant, target_of(model))
        used = resources(kernel)
        summary = (
            f"{variant.name} for {model.arch}: {used.registers} registers, {used.spilled} bytes spilled, "
            f"{used.shared} bytes of shared memory"
        )
        if form == "source":
            imported = f"\n\n# device_code/{variant.module}.py\n{device_code(variant.module)}" if variant.module else ""
            return f"# {summary}\n{variant.source}{imported}"
        code = re.split(r"^\s*\.section\s+\.debug", assembly(kernel), maxsplit=1, flags=re.MULTILINE)[0]
        return f"{'//' if model.backend == 'cuda' else ';'} {summary}\n{_DEBUG_LINE.sub('', code)}"

    def warm(self, op: AnOp, dtype: torch.dtype, config: Config, device: torch.device) -> None:
        self.validate(op, dtype, config, identify(device))
        for shape in self.likely_shapes(op):
            for aligned in (True, False):
                # Loaded as well as compiled, since Triton builds its C launchers only then.
                for variant in self.variants_for(op, dtype, config, shape, aligned):
                    load(variant, device)


def vector_width(config: Config, dtype: torch.dtype) -> int:
    """How many elements one load takes from an aligned tensor."""
    if config.strategy != "register_copy":
        return 1
    return min(config.elements_per_thread, VECTOR_BYTES // dtype.itemsize)
