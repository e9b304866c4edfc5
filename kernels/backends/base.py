"""What a backend provides. Nothing outside its folder knows more about it than this."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, Literal, TypeVar

import torch
from torch import Tensor

from foretune.kernels.config import Config, DeviceModel, Shape
from foretune.kernels.ops import Op
from foretune.kernels.ops.geometry import Launch as Launch
from foretune.kernels.ops.geometry import Tensors

AnOp = TypeVar("AnOp", bound=Op)
AGeometry = TypeVar("AGeometry")

Sampler = Callable[[], float]
"""Takes one measurement: microseconds per call."""


class Template(ABC, Generic[AnOp, AGeometry]):
    """One family of ops on one backend. Only `prepare` and `warm` need the device to be present."""

    @abstractmethod
    def space(self, op: AnOp, dtype: torch.dtype, shape: Shape, model: DeviceModel) -> list[Config]:
        """The configs worth trying, the default among them."""

    @abstractmethod
    def default(self, op: AnOp, dtype: torch.dtype, shape: Shape, model: DeviceModel) -> Config:
        """The config used where no entry applies."""

    def trusts_default(self, op: AnOp, dtype: torch.dtype, shape: Shape, model: DeviceModel) -> bool:
        """Whether a call with no entry runs the default config, and not torch."""
        return True

    def is_alike(self, dtype: torch.dtype, shape: Shape, tuned: Shape) -> bool:
        """Whether a problem of `shape` runs the code that was timed for `tuned`, so that its verdict holds."""
        return True

    @abstractmethod
    def validate(self, op: AnOp, dtype: torch.dtype, config: Config, model: DeviceModel) -> None:
        """Raise a `UsageError` that names the cause, unless `config` can run, on tensors of any size."""

    @abstractmethod
    def kernel_hash(self, op: AnOp, dtype: torch.dtype, model: DeviceModel) -> str:
        """A short digest that changes when the op's or the template's code does, and is alike on every host."""

    @abstractmethod
    def emit(
        self, op: AnOp, dtype: torch.dtype, config: Config, model: DeviceModel, form: Literal["source", "asm"]
    ) -> str:
        """The generated code, for people to read."""

    @abstractmethod
    def prepare(
        self, op: AnOp, dtype: torch.dtype, config: Config, geometry: AGeometry, device: torch.device
    ) -> Launch:
        """A launch for one geometry, or a `CompileError`. Compiled code is kept, and shared between sizes."""

    @abstractmethod
    def warm(self, op: AnOp, dtype: torch.dtype, config: Config, device: torch.device) -> None:
        """Compile into the disk cache every variant of `config` that the op's calls are likely to need."""


class Timer(ABC):
    """Times calls on one device, ours and torch's by the same method."""

    @abstractmethod
    def sampler(self, call: Callable[..., object], tensors: Tensors) -> Sampler:
        """Warm `call(*tensors)` up, and return a sampler of its cost to a program. It may get copies of the tensors."""

    def pause(self, seconds: float) -> None:
        """Let time pass between two measurements, so that the same disturbance is unlikely to spoil both."""
        time.sleep(seconds)

    def cold_copies(self, tensor: Tensor) -> Sequence[Tensor]:
        """Copies of `tensor` for calls to take in turn, so that none finds it in a cache. Some timers need no more."""
        return [tensor]

    def host_sampler(self, call: Callable[..., object], tensors: Tensors) -> Sampler | None:
        """A sampler of the host's time per call, or None where `sampler` already counts it."""
        return None

    def alone_sampler(self, call: Callable[..., object], tensors: Tensors) -> Sampler:
        """A sampler of the call at its quickest, with no regard to what follows. It is for bandwidths and overheads."""
        return self.sampler(call, tensors)


class Backend(ABC):
    """A way to run kernels on a kind of device."""

    templates: Mapping[str, Template[Any, Any]]
    """By family."""

    fresh_pages_from: int | None = None
    """From this many bytes on, a new output usually lies on pages that the system has yet to map."""

    def template(self, op: Op) -> Template[Any, Any]:
        return self.templates[op.family]

    def filling_shapes(self, op: Op) -> tuple[Shape, ...]:
        """What is tuned and benchmarked after the op's default shapes, where those leave the device mostly idle."""
        return ()

    @abstractmethod
    def identify(self, device: torch.device) -> DeviceModel:
        """The model of a device that is present."""

    @abstractmethod
    def compiler(self) -> str:
        """The compiler's name and version, as an entry records it. Needs no device."""

    @abstractmethod
    def allocator(self, shape: Shape, strides: Shape, dtype: torch.dtype, device: torch.device) -> Callable[[], Tensor]:
        """The quickest way to make fresh outputs of one form."""

    @abstractmethod
    def timer(self, device: torch.device) -> Timer:
        """The device's timer."""

    @abstractmethod
    def free_memory(self, device: torch.device) -> int:
        """How many bytes can still be allocated."""

    def screen(
        self,
        op: Op,
        dtype: torch.dtype,
        shape: Shape,
        configs: Sequence[Config],
        device: torch.device,
        checked_on: Sequence[Shape] = (),
    ) -> dict[Config, str]:
        """Get candidates ready ahead of their timing, and return those not worth timing, with the reason.

        `checked_on` are the other shapes that each will run on, to have its results checked.
        """
        return {}
