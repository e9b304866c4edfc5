"""What the families share. A family says which variants a config needs, and the rest follows."""

import hashlib
import re
from abc import abstractmethod
from collections.abc import Collection
from typing import Literal, cast

import torch

from foretune.kernels.backends.base import AGeometry, AnOp, Template
from foretune.kernels.backends.gpu.launching import load
from foretune.kernels.backends.gpu.targets import MAX_THREADS, VECTOR_BYTES, identify, target_of
from foretune.kernels.backends.gpu.variant import Variant, device_code
from foretune.kernels.config import Config, DeviceModel, Shape
from foretune.kernels.errors import UsageError, quote, unknown

# Docstrings and comments, whose change should make no entry stale.
_PROSE = re.compile(r'""".*?"""|#[^\n]*', re.DOTALL)
# Directives that only tie instructions to lines of source, and the labels that they refer to.
_DEBUG_LINE = re.compile(r"^\s*(\.loc\s|\.file\s|\.cfi_|(\$L__|\.L)(tmp|func_begin)\d+:).*\n", re.MULTILINE)


class GpuTemplate(Template[AnOp, AGeometry]):
    @abstractmethod
    def variants(
        self, op: AnOp, dtype: torch.dtype, config: Config, geometry: AGeometry, aligned: bool
    ) -> list[Variant]:
        """The kernels of a call whose tensors are, or are not, all aligned. The one that works most is first."""

    @abstractmethod
    def likely_shapes(self, op: AnOp) -> list[Shape]:
        """Problems that between them reach every variant of a call on dense tensors. The most usual is first."""

    def variants_for(
        self, op: AnOp, dtype: torch.dtype, config: Config, shape: Shape, aligned: bool = True
    ) -> list[Variant]:
        """The kernels that the op's example of `shape` runs."""
        example = op.example(shape)
        dtypes = op.input_dtypes(dtype, len(example.shapes))
        tensors = tuple(
            torch.empty(size, dtype=own, device="meta") for size, own in zip(example.shapes, dtypes, strict=True)
        )
        arrangement = op.arrange(tensors, example.options)
        assert arrangement is not None
        return self.variants(op, dtype, config, cast(AGeometry, arrangement.geometry), aligned)

    def kernel_hash(self, op: AnOp, dtype: torch.dtype, model: DeviceModel) -> str:
        shapes = self.likely_shapes(op)
        config = self.default(op, dtype, shapes[0], model)
        variants = [variant for shape in shapes for variant in self.variants_for(op, dtype, config, shape)]
        modules = dict.fromkeys([op.family, *(variant.module for variant in variants)])
        code = _PROSE.sub("", "".join([*map(device_code, modules), *(variant.source for variant in variants)]))
        return hashlib.sha256(" ".join(code.split()).encode()).hexdigest()[:12]

    def emit(
        self, op: AnOp, dtype: torch.dtype, config: Config, model: DeviceModel, form: Literal["source", "asm"]
    ) -> str:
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
            return f"# {summary}\n{variant.source}\n\n# device_code/{variant.module}.py\n{device_code(variant.module)}"
        code = re.split(r"^\s*\.section\s+\.debug", assembly(kernel), maxsplit=1, flags=re.MULTILINE)[0]
        return f"{'//' if model.backend == 'cuda' else ';'} {summary}\n{_DEBUG_LINE.sub('', code)}"

    def warm(self, op: AnOp, dtype: torch.dtype, config: Config, device: torch.device) -> None:
        self.validate(op, dtype, config, identify(device))
        for shape in self.likely_shapes(op):
            for aligned in (True, False):
                # Loaded as well as compiled, since Triton builds its C launchers only then.
                for variant in self.variants_for(op, dtype, config, shape, aligned):
                    load(variant, device)


def powers_of_two(low: int, high: int) -> list[int]:
    return [1 << bit for bit in range(high.bit_length()) if 1 << bit >= low]


def require_power_of_two(name: str, value: object, low: int, high: int) -> None:
    if type(value) is not int or value not in powers_of_two(low, high):
        raise UsageError(f"{name} must be a power of two from {low} to {high} on this GPU, not {value!r:.40}")


def validate_block(config: Config, model: DeviceModel, most_elements: int, knobs: Collection[str] = ()) -> None:
    """The checks that every family makes."""
    require_power_of_two("threads", config.threads, target_of(model).warp_size, MAX_THREADS)
    require_power_of_two("elements_per_thread", config.elements_per_thread, 1, most_elements)
    for name in config.knobs:
        if name not in knobs:
            raise UsageError(unknown("knob", name, knobs) if knobs else f"this op has no knob {quote(name)} on a GPU")


def vector_width(config: Config, dtype: torch.dtype) -> int:
    """How many elements one load takes from an aligned tensor."""
    if config.strategy != "register_copy":
        return 1
    return min(config.elements_per_thread, VECTOR_BYTES // dtype.itemsize)
