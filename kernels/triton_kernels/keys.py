"""A launch's arguments, and its key as a `Problem`.

The sizes are the key's whole numbers of 1 or more. The main dtype is that of the first floating-point tensor. The
settings are each tensor of another dtype, each tuple of tensors, each pointer that is None, and each key value that
is no size. The unkeyed sizes are the kernel's bounds, the elements of its largest tensor, and the programs in its grid.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from foretune.kernels.errors import UsageError, unknown
from foretune.kernels.problem import Kind, Problem
from foretune.kernels.spec import Arguments
from foretune.kernels.triton_kernels.spelling import plain_value, read, spell, text_of

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
TritonConfig = Any

_NO_TENSORS = "none"


class Launch(dict[str, Any]):
    """A launch's arguments by name, with the `defaults` of those that it leaves out. `kwargs` has its grid."""

    is_made_up = False
    """Whether `inputs` built it, so that nobody knows which arguments a caller would pass by position."""
    pruned: list[TritonConfig] | None = None
    """What pruning made of the kernel's configs, once it has been asked."""

    def __init__(self, names: Sequence[str], defaults: Arguments, args: Args, kwargs: Kwargs) -> None:
        self.args, self.kwargs, self.positional = args, kwargs, dict(zip(names, args, strict=False))
        super().__init__({**defaults, **self.positional, **kwargs})

    def for_hooks(self, config: TritonConfig) -> Kwargs:
        """What Triton gives a hook."""
        return {**self.positional, **self.kwargs, **config.all_kwargs()}


@dataclass(frozen=True)
class KeyLayout:
    """`parameters` are those that a caller passes, in the kernel's order."""

    op: str
    key: tuple[str, ...]
    parameters: tuple[str, ...]
    constexprs: frozenset[str]
    has_sizes: bool = True
    """False if even the key's whole numbers must match exactly."""

    def problem_of(self, arguments: Arguments) -> Problem:
        """The problem of a launch, by its key alone."""
        dtypes = {n: dtype for n in self.parameters if (dtype := dtype_of(arguments.get(n))) is not None}
        # A tuple in the key is spelt in full.
        tuples = {n: inner for n in self.parameters if n not in self.key and (inner := _dtypes_in(arguments.get(n)))}
        present = [dtype for dtype in flattened([*dtypes.values(), *tuples.values()]) if dtype is not None]
        floats = [dtype for dtype in present if getattr(dtype, "is_floating_point", True)]
        first = next(map(spell, floats or present), _NO_TENSORS)
        settings, sizes = {}, {}
        for name in self.parameters:
            value = arguments.get(name)
            if name in dtypes:
                if spell(dtypes[name]) != first or name in self.key:
                    settings[name] = text_of(dtypes[name])
            elif name in tuples:
                words = list(map(spell, tuples[name]))
                settings[name] = "+".join(words) if len(set(words)) > 1 else words[0]
            elif name in self.key and self.has_sizes and _is_size(plain_value(value)):
                sizes[name] = plain_value(value)
            elif name in self.key or (value is None and name not in self.constexprs):
                settings[name] = text_of(plain_value(value))
        return Kind.of(self.op, first, settings).with_sizes({name: sizes[name] for name in self.key if name in sizes})

    def axes_of(self, kind: Kind) -> list[str]:
        """The names of the key's sizes, in a problem of this kind."""
        return [name for name in self.key if name not in kind.settings]

    def parse(self, problem: Problem) -> tuple[dict[str, Any], Any]:
        """The key's values with any further settings, and the main dtype. Else a `UsageError`."""
        (first, settings), axes, shape = self.parse_kind(problem), self.axes_of(problem), problem.keyed.shape
        if len(axes) != len(shape) or not all(map(_is_size, shape)):
            raise UsageError(
                f"a shape of {self.op} is [{', '.join(axes)}], each 1 or more, not {list(shape)}; "
                "a key that is no size goes after the dtype, as in float16:NAME=VALUE"
            )
        return dict(zip(axes, shape, strict=True)) | settings, first

    def parse_kind(self, kind: Kind) -> tuple[Any, dict[str, Any]]:
        """The main dtype, and the values of the settings."""
        first = None if kind.dtype == _NO_TENSORS else read(kind.dtype)
        if kind.dtype != _NO_TENSORS and type(first).__name__ != "dtype":
            known = {spell(value) for value in vars(torch).values() if isinstance(value, torch.dtype)}
            raise UsageError(unknown("dtype", kind.dtype, known))
        settings = {}
        for name, value in kind.settings.items():
            if name not in self.parameters:
                raise UsageError(unknown(f"argument of {self.op}", name, self.parameters))
            # Outside the key, a value with a plus can only be a tuple's dtypes.
            is_tuple = "+" in value and name not in self.key
            settings[name] = tuple(map(read, value.split("+"))) if is_tuple else read(value)
        return first, settings


def dtype_of(value: Any) -> Any:
    """The dtype of a tensor, a reinterpreted tensor or a tensor descriptor. None for anything else."""
    tensor = tensor_of(value)
    return None if tensor is None else getattr(value, "dtype", None) or tensor.dtype


def tensor_of(value: Any) -> Any:
    """The tensor that an argument is or wraps, if any. For a warm-up it may be Triton's mock of one."""
    if isinstance(base := getattr(value, "base", None), Tensor):
        return base
    return value if hasattr(value, "data_ptr") and hasattr(value, "dtype") else None


def flattened(values: Iterable[Any]) -> Iterator[Any]:
    """`values`, with the items of each tuple or list in its place."""
    for value in values:
        if isinstance(value, tuple | list):
            yield from flattened(value)
        else:
            yield value


def tensors_in(*values: Any) -> list[Tensor]:
    """The tensors that arguments are, wrap or list."""
    return [tensor for item in flattened(values) if isinstance(tensor := tensor_of(item), Tensor)]


def largest(values: Iterable[Any]) -> int:
    """The elements of the largest tensor among `values`, and at least 1."""
    tensors = map(tensor_of, flattened(values))
    return max([1, *(tensor.numel() for tensor in tensors if hasattr(tensor, "numel"))])


def programs_in(grid: Any) -> int:
    """How many programs a grid has. One that is a function of the config counts as 1."""
    count = math.prod(grid) if type(grid) is tuple or type(grid) is list else 1
    return count if type(count) is int and count > 0 else 1


def device_of(values: Iterable[Any]) -> torch.device | None:
    """The device of the first tensor that is not in the host's memory, else of any."""
    devices = [tensor.device for tensor in tensors_in(*values)]
    return min(devices, key=lambda device: device.type == "cpu", default=None)


def _dtypes_in(value: Any) -> list[Any]:
    """The dtypes in a tuple of tensors, with None for a missing one. Empty for anything else."""
    items = flattened(value) if isinstance(value, tuple | list) else ()
    dtypes = [dtype_of(item) for item in items if item is None or dtype_of(item) is not None]
    return dtypes if any(dtype is not None for dtype in dtypes) else []


def _is_size(value: Any) -> bool:
    return type(value) is int and 0 < value < 2**63
