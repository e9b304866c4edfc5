"""A launch's key as a `Problem`, and back.

The shape holds the key's sizes, which are its whole numbers of 1 or more. The dtype field holds all that must match
exactly: the first floating-point tensor's dtype, then `name=value` for each tensor of another dtype, each pointer
that is None, and each key value that is no size, as in `float16:bias=None:CAUSAL=True`. A tuple of tensors is
always named, with its one dtype or with all of them: `float16:xs=float16:pair=float16+int32`.

A problem that was tuned inside a program has extra sizes after the key's, each rounded up to a power of two. The
dtype field ends with their names, as in `float16:+T+numel+grid`: the kernel's bounds that the key leaves out, the
elements of its largest tensor, and the programs in its grid.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from foretune.kernels.config import Problem, Shape, extra_axes
from foretune.kernels.dtypes import _SPELLINGS
from foretune.kernels.errors import UsageError, quote, unknown
from foretune.kernels.triton_kernels.spelling import plain_value, read, spell

Arguments = Mapping[str, Any]
"""A launch's arguments by name."""

_NO_TENSORS = "none"


@dataclass(frozen=True)
class KeyLayout:
    """`parameters` are those that a caller passes, in the kernel's order."""

    op: str
    key: tuple[str, ...]
    parameters: tuple[str, ...]
    constexprs: frozenset[str]
    has_sizes: bool = True
    """False if even the key's whole numbers must match exactly."""

    def with_extra_sizes(self, problem: Problem, arguments: Arguments, bounds: Iterable[str]) -> Problem:
        """The `problem` of a launch, with the sizes that its key leaves out."""
        sizes = [(name, arguments[name]) for name in bounds if type(arguments.get(name)) is int]
        tensors = (value for name, value in arguments.items() if name != "grid")
        sizes += [("numel", largest(tensors)), ("grid", programs_in(arguments.get("grid")))]
        rounded = (1 << (max(size, 1) - 1).bit_length() for _, size in sizes)
        return Problem(self.op, f"{problem.dtype}:+{'+'.join(name for name, _ in sizes)}", (*problem.shape, *rounded))

    def problems_of(self, arguments: Arguments) -> list[Problem]:
        """A launch's problem, and then what version 0.1.0 called it if that differs, whose entries still apply.

        That version didn't look inside tuples.
        """
        problem, tuples = self.problem_of(arguments), self._tuples(arguments)
        return [problem, self._problem(arguments, {})] if tuples else [problem]

    def problem_of(self, arguments: Arguments) -> Problem:
        """The problem of a launch. `arguments` includes the defaults."""
        return self._problem(arguments, self._tuples(arguments))

    def _tuples(self, arguments: Arguments) -> dict[str, list[Any]]:
        """The dtypes in each tuple of tensors, with None for a missing one. A tuple in the key is spelt in full."""
        tuples = {}
        for name in self.parameters:
            if isinstance(value := arguments.get(name), tuple | list) and name not in self.key:
                dtypes = [dtype_of(item) for item in flattened(value) if item is None or dtype_of(item) is not None]
                if any(dtype is not None for dtype in dtypes):
                    tuples[name] = dtypes
        return tuples

    def _problem(self, arguments: Arguments, tuples: Mapping[str, list[Any]]) -> Problem:
        sizes: dict[str, int] = {}
        dtypes = {n: dtype for n in self.parameters if (dtype := dtype_of(arguments.get(n))) is not None}
        present = [*dtypes.values(), *(dtype for inner in tuples.values() for dtype in inner if dtype is not None)]
        floats = [dtype for dtype in present if getattr(dtype, "is_floating_point", True)]
        first = next(map(spell, floats or present), _NO_TENSORS)
        settings = []
        for name in self.parameters:
            value = arguments.get(name)
            if name in dtypes:
                if spell(dtypes[name]) != first or name in self.key:
                    settings.append(f"{name}={spell(dtypes[name])}")
            elif name in tuples:
                words = list(map(spell, tuples[name]))
                settings.append(f"{name}={'+'.join(words) if len(set(words)) > 1 else words[0]}")
            elif name in self.key and self.has_sizes and _is_size(plain_value(value)):
                sizes[name] = plain_value(value)
            elif name in self.key or (value is None and name not in self.constexprs):
                settings.append(f"{name}={spell(value)}")
        shape = tuple(sizes[name] for name in self.key if name in sizes)
        return Problem(self.op, ":".join([first, *settings]), shape)

    def axes_of(self, dtype: str) -> list[str]:
        """The names of the key's sizes, in a problem with this dtype field."""
        settled = {pair.partition("=")[0] for pair in dtype.split(":")[1:]}
        return [name for name in self.key if name not in settled]

    def parse(self, dtype: str, shape: Shape) -> tuple[dict[str, Any], Any]:
        """The key's values with any further settings, and the leading dtype. Else a `UsageError`."""
        if extra := extra_axes(dtype):
            dtype, shape = dtype.rpartition(":")[0], shape[:-extra]
        first, settings = self.parse_dtype(dtype)
        axes = self.axes_of(dtype)
        if len(axes) != len(shape) or not all(map(_is_size, shape)):
            raise UsageError(
                f"a shape of {self.op} is [{', '.join(axes)}], each 1 or more, not {list(shape)}; "
                "a key that is no size goes after the dtype, as in float16:NAME=VALUE"
            )
        return dict(zip(axes, shape, strict=True)) | settings, first

    def parse_dtype(self, dtype: str) -> tuple[Any, dict[str, Any]]:
        """The leading dtype, and the settings that follow it."""
        word, *pairs = dtype.strip().split(":")
        first = _SPELLINGS.get(word.lower().removeprefix("torch.")) or read(word.removeprefix("torch."))
        if word == _NO_TENSORS:
            first = None
        elif type(first).__name__ != "dtype":
            known = {spell(value) for value in vars(torch).values() if isinstance(value, torch.dtype)}
            raise UsageError(unknown("dtype", word, known))
        settings = {}
        for pair in pairs:
            name, equals, value = pair.partition("=")
            if not equals:
                raise UsageError(f"malformed dtype {quote(dtype)}; write it like float16:NAME=VALUE")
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


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors that an argument is, wraps or lists."""
    return [tensor for item in flattened([value]) if isinstance(tensor := tensor_of(item), Tensor)]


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
    device = None
    for value in values:
        tensor = value if isinstance(value, Tensor) else getattr(value, "base", None)
        if isinstance(tensor, Tensor):
            device = tensor.device
            if not tensor.is_cpu:
                break
        elif isinstance(value, (tuple, list)):
            device = device_of(value) or device
            if device is not None and device.type != "cpu":
                break
    return device


def _is_size(value: Any) -> bool:
    return type(value) is int and 0 < value < 2**63
