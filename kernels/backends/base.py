"""What a backend provides. Nothing outside its folder knows more about it than this."""

import functools
import importlib
import pkgutil
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from types import ModuleType
from typing import Any, ClassVar, Generic, Literal, NoReturn, TypeVar

import torch
from torch import Tensor

from foretune.kernels.config import Config, DeviceModel, Knob, Shape
from foretune.kernels.errors import UsageError, quote, unknown
from foretune.kernels.ops import Op
from foretune.kernels.ops.geometry import Launch as Launch
from foretune.kernels.ops.geometry import Tensors

AnOp = TypeVar("AnOp", bound=Op)
AGeometry = TypeVar("AGeometry")

Form = Literal["source", "asm"]
Sampler = Callable[[], float]
"""Takes one measurement: microseconds per call."""

cached_config = functools.lru_cache(maxsize=1024, typed=True)(Config)
"""For defaults, which every new shape asks for. Building a config takes several times as long as finding it."""


class Template(ABC, Generic[AnOp, AGeometry]):
    """One family of ops on one backend. Only `prepare` and `warm` need the device to be present."""

    elements_per_thread: ClassVar[Collection[int]] = (1,)
    """The values that a config may have."""
    knobs: ClassVar[Mapping[str, Collection[Knob]]] = {}
    """The further knobs that a config may set, and the values of each."""

    @abstractmethod
    def default(self, op: AnOp, dtype: torch.dtype, shape: Shape, model: DeviceModel) -> Config:
        """The config used where no entry applies."""

    def space(self, op: AnOp, dtype: torch.dtype, shape: Shape, model: DeviceModel) -> list[Config]:
        """The configs worth trying, the default among them."""
        return [self.default(op, dtype, shape, model)]

    def trusts_default(self, op: AnOp, dtype: torch.dtype, shape: Shape, model: DeviceModel) -> bool:
        """Whether a call with no entry runs the default config, and not torch."""
        return True

    def is_alike(self, dtype: torch.dtype, shape: Shape, tuned: Shape) -> bool:
        """Whether a problem of `shape` runs the code that was timed for `tuned`, so that its verdict holds."""
        return True

    def validate(self, op: AnOp, dtype: torch.dtype, config: Config, model: DeviceModel) -> None:
        """Raise a `UsageError` that names the cause, unless `config` can run, on tensors of any size."""
        require("elements_per_thread", config.elements_per_thread, self.elements_per_thread)
        for name, value in config.knobs.items():
            if name not in self.knobs:
                none = f"this op has no knob {quote(name)} on this device"
                raise UsageError(unknown("knob", name, self.knobs) if self.knobs else none)
            require(name, value, self.knobs[name])

    @abstractmethod
    def kernel_hash(self, op: AnOp, dtype: torch.dtype, model: DeviceModel) -> str:
        """A short digest that changes when the op's or the template's code does, and is alike on every host."""

    @abstractmethod
    def emit(self, op: AnOp, dtype: torch.dtype, config: Config, model: DeviceModel, form: Form) -> str:
        """The generated code, for people to read."""

    @abstractmethod
    def prepare(
        self, op: AnOp, dtype: torch.dtype, config: Config, geometry: AGeometry, device: torch.device
    ) -> Launch:
        """A launch for one geometry, or a `CompileError`. Compiled code is kept, and shared between sizes."""

    @abstractmethod
    def warm(self, op: AnOp, dtype: torch.dtype, config: Config, device: torch.device) -> None:
        """Compile into the disk cache every variant of `config` that the op's calls are likely to need."""


class _NoTemplate(Template[Op, Any]):
    """Stands in for a template that a backend lacks. Calls go to torch, and asking for a kernel is an error."""

    def default(self, op: Op, dtype: torch.dtype, shape: Shape, model: DeviceModel) -> Config:
        return Config("direct", 1)

    def trusts_default(self, op: Op, dtype: torch.dtype, shape: Shape, model: DeviceModel) -> bool:
        return False

    def _refuse(self, op: Op, *args: Any, **kwargs: Any) -> NoReturn:
        raise UsageError(f"{op.name} goes to torch on this device, since the {op.family} family has no template for it")

    space = validate = kernel_hash = emit = prepare = warm = _refuse


def templates_in(package: ModuleType) -> dict[str, Any]:
    """The `TEMPLATE` of each module in `package`, by the module's name, which is that of its family."""
    names = [module.name for module in pkgutil.iter_modules(package.__path__)]
    return {name: importlib.import_module(f"{package.__name__}.{name}").TEMPLATE for name in names}


def example_geometry(op: Op, dtype: torch.dtype, shape: Shape) -> Any:
    """The geometry of the call that stands for a problem."""
    example = op.example(shape)
    inputs = zip(example.shapes, op.input_dtypes(dtype, len(example.shapes)), strict=True)
    arrangement = op.arrange(tuple(torch.empty(size, dtype=of, device="meta") for size, of in inputs), example.options)
    assert arrangement is not None
    return arrangement.geometry


def powers_of_two(low: int, high: int) -> list[int]:
    return [1 << bit for bit in range(high.bit_length()) if 1 << bit >= low]


def require(name: str, value: Knob, allowed: Collection[Knob]) -> None:
    """Raise a `UsageError` unless `value` is allowed. `True` is no number, and 1 no flag."""
    if not any(value == choice and type(value) is type(choice) for choice in allowed):
        choices = f"one of {', '.join(map(str, allowed))}"
        wanted = f"a whole number from {allowed[0]} to {allowed[-1]}" if isinstance(allowed, range) else choices
        raise UsageError(f"{name} must be {wanted}, not {value!r:.40}")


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

    templates: dict[str, Template[Any, Any]]
    """By family."""

    fresh_pages_from: int | None = None
    """From this many bytes on, a new output usually lies on pages that the system has yet to map."""

    def template(self, op: Op) -> Template[Any, Any]:
        return self.templates.get(op.family) or _NoTemplate()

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
