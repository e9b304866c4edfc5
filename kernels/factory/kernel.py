"""`get_kernel`: one problem's kernel, with the config that it was given and why."""

import contextlib
import operator
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from foretune.kernels import backends
from foretune.kernels.config import Config, DeviceModel, Shape
from foretune.kernels.configs.entry import Entry
from foretune.kernels.configs.lookup import Choice, Source, choose
from foretune.kernels.dtypes import DTYPES, parse_dtype
from foretune.kernels.errors import UsageError
from foretune.kernels.factory.call_site import CallSite
from foretune.kernels.modes import current_mode
from foretune.kernels.ops import Op, get_op
from foretune.kernels.problem import Problem
from foretune.kernels.spec import Knobs
from foretune.kernels.torch_internals import never_compiled_alone

Device = str | int | torch.device | None

# What a kernel reports where no backend has a config to offer.
_UNCOVERED = Choice(Config("direct", 1), "default", uses_torch=True)


class Kernel:
    """An op with its config fixed. Call it as you would the op; tensors of any size and layout are fine."""

    def __init__(self, op: Op, choice: Choice, backend: str) -> None:
        self._op, self._choice, self._backend = op, choice, backend

        def fixed(variant: Op, dtype: torch.dtype, shape: Shape, model: DeviceModel) -> Choice | None:
            if model.backend != backend:
                return None
            try:
                backends.backend_named(backend).template(op).validate(op, dtype, choice.config, model)
            except UsageError:
                if choice.source == "explicit":
                    raise
                # It was chosen for another dtype or model, and what a file says must never stop a call.
                return choose(op, dtype, shape, model, "torch" if choice.uses_torch else "default")
            return choice

        self.call = CallSite(op, fixed).call

    @property
    def config(self) -> Config:
        """The best config that is known for our own kernel."""
        return self._choice.config

    @property
    def source(self) -> Source:
        """Where the config came from: `exact`, `nearest`, `default` or `explicit`."""
        return self._choice.source

    @property
    def path(self) -> Path | None:
        """The file that the config came from, if one did."""
        return self._choice.path

    @property
    def uses_torch(self) -> bool:
        """Whether calls go to torch."""
        return self._choice.uses_torch

    @never_compiled_alone
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.call(*self._op.bind(*args, **kwargs))

    def __reduce__(self) -> tuple[Any, ...]:
        config, entry, path = self.config.as_dict(), self._choice.entry, self.path and str(self.path)
        timed = entry and (entry.problem.op, entry.problem.dtype, entry.problem.shape, entry.time_us, entry.torch_us)
        return _rebuild, (self._op.name, self._backend, config, self.source, path, self.uses_torch, timed)

    def __repr__(self) -> str:
        return f"Kernel({self._op.name}, {self.config}, source={self.source!r}, uses_torch={self.uses_torch})"


def _rebuild(op: str, backend: str, config: Knobs, source: Source, path: Any, uses_torch: bool, timed: Any) -> Kernel:
    """Pickles name this function, so its path and parameters can't change. `timed` is a problem and two times."""
    entry = timed and Entry(Problem(*timed[:3]), config, time_us=timed[3], torch_us=timed[4])
    return Kernel(get_op(op), Choice(Config(**config), source, path and Path(path), uses_torch, entry), backend)


def get_kernel(
    op: str,
    dtype: torch.dtype | str,
    shape: int | Sequence[int],
    device: Device = None,
    *,
    config: Config | None = None,
) -> Kernel:
    """The kernel for a problem, as the files and the mode say, or with `config` whatever they say.

    `device` is by default the current GPU, else the CPU. Code is compiled at the kernel's first call.
    """
    definition = get_op(op)
    stored = definition.stored_shape(_parse_shape(shape))
    if config is None and _goes_to_torch(dtype, device):
        return Kernel(definition, _UNCOVERED, backend="")
    dtype, model = parse_dtype(dtype), _model(device)
    if config is None:
        return Kernel(definition, choose(definition, dtype, stored, model, current_mode()), model.backend)
    if not isinstance(config, Config):
        raise UsageError(f"config must be a foretune.Config, not {type(config).__name__}")
    backends.backend_named(model.backend).template(definition).validate(definition, dtype, config, model)
    return Kernel(definition, Choice(config, "explicit"), model.backend)


def search_space(op: str, dtype: torch.dtype | str, shape: int | Sequence[int], device: Device = None) -> list[Config]:
    """The configs that the tuner chooses from."""
    definition = get_op(op)
    model = _model(device)
    template = backends.backend_named(model.backend).template(definition)
    return template.space(definition, parse_dtype(dtype), definition.stored_shape(_parse_shape(shape)), model)


def _goes_to_torch(dtype: torch.dtype | str, device: Device) -> bool:
    """Whether one of these is known to torch and to no backend. The other must still make sense."""
    is_foreign_dtype = isinstance(dtype, torch.dtype) and dtype not in DTYPES
    if not is_foreign_dtype:
        parse_dtype(dtype)
    with contextlib.suppress(RuntimeError):
        if isinstance(device, str | torch.device) and torch.device(device).type not in ("cpu", "cuda", "hip"):
            return True
    if is_foreign_dtype:
        backends.parse_device(device)
    return is_foreign_dtype


def _model(spelling: Device) -> DeviceModel:
    device = backends.parse_device(spelling)
    return backends.require_backend(device).identify(device)


def _parse_shape(shape: Any) -> Shape:
    is_several = isinstance(shape, Sequence) and not isinstance(shape, str | bytes)
    try:
        sizes = tuple(map(operator.index, shape if is_several else [shape]))
    except TypeError:
        raise UsageError(f"a shape is whole numbers, such as (1024, 4096), not {shape!r:.60}") from None
    if any(size < 0 for size in sizes):
        raise UsageError(f"a shape has no negative sizes, unlike {sizes}")
    return sizes
