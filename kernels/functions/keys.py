"""A function's `key`, and the problem that a call has by it.

The sizes are those of the key's tensors, and its whole numbers of 1 or more. Its other values are flags, as are the
knobs that the caller gave, options, autocast's dtype, and the arguments that get gradients or aren't contiguous.
An option is an argument that is None or a bool, or whose default is a string.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import SymInt, Tensor

from foretune.kernels.config import Shape
from foretune.kernels.errors import DefinitionError, UsageError, quote, unknown
from foretune.kernels.problem import Kind, Problem
from foretune.kernels.spec import Arguments
from foretune.kernels.triton_kernels.spelling import plain_value, read, text_of

BACKWARD, AUTOCAST, STRIDED = RESERVED = ("backward", "autocast", "strided")

Facts = tuple[tuple[tuple[str, tuple[torch.dtype, ...]], ...], tuple[tuple[str, Any], ...]]
"""The dtypes in each argument, and the flags' values."""


class FunctionKey:
    """`axes` has each argument in the key, with the names of its sizes if it was given as in `x[M, K]`."""

    def __init__(self, op: str, key: Iterable[str], defaults: Arguments, knobs: Collection[str]) -> None:
        """`defaults` has every parameter, even one without."""
        self._op, self._knobs, self.axes = op, tuple(knobs), dict[str, tuple[str, ...]]()
        self.options = tuple(name for name, value in defaults.items() if isinstance(value, str) and name not in knobs)
        for item in key:
            if not (match := re.fullmatch(r"(\w+)(?:\[( *[^\W\d]\w* *(?:, *[^\W\d]\w* *)*)\])?", str(item))):
                raise DefinitionError(f'key: {quote(str(item))} must be an argument, as in "x" or "x[M, K]"')
            if match[1] not in defaults or match[1] in knobs:
                raise DefinitionError(f"key: {unknown('argument', match[1], set(defaults) - set(knobs))}")
            self.axes[match[1]] = tuple((match[2] or "").replace(",", " ").split())
        if taken := [name for name in RESERVED if name in knobs or name in self.axes]:
            raise DefinitionError(f"no knob or item of key can be {quote(taken[0])}, a flag of ours; rename it")

    def describe(self, arguments: Arguments) -> tuple[Facts, dict[str, Any], torch.device]:
        """A call's facts, its sizes by name, and its device. `torch.compile` traces this, so sizes may be symbols."""
        flags: dict[str, Any] = {}
        sizes: dict[str, Any] = {}
        device, dtypes, trained, strided = torch.device("cpu"), [], [], []
        for name, value in arguments.items():
            tensors = tensors_of(value)
            for place in [value] if isinstance(value, torch.device) else [x.device for x in tensors]:
                device = place if device.type == "cpu" else device
            if isinstance(value, torch.nn.Module) or any(x.requires_grad for x in tensors):
                trained.append(name)
            if not all(x.layout == torch.strided and x.is_contiguous() for x in tensors):
                strided.append(name)
            is_option = name not in RESERVED and (value is None or isinstance(value, bool) or name in self.options)
            if tensors:
                dtypes.append((name, tuple([x.dtype for x in tensors])))
            elif is_option or name in self._knobs or (name in self.axes and not is_size(value)):
                flags[name] = value
        for name, axes in self.axes.items():
            if name in arguments and name not in flags:
                tensors = tensors_of(value := arguments[name])
                shape = [size for x in tensors if not x.is_nested for size in x.shape] if tensors else [value]
                axes = axes or (name,)
                if len(axes) != len(shape) or any(
                    sizes[a] != n for a, n in zip(axes, shape, strict=True) if a in sizes
                ):
                    axes, flags[f"{name}_ndim"] = _numbered(name, len(shape)), len(shape)
                sizes.update(zip(axes, shape, strict=True))
        flags[BACKWARD] = tuple(trained) if trained and torch.is_grad_enabled() else False
        if strided:
            flags[STRIDED] = tuple(strided)
        if device.type in ("cpu", "cuda") and torch.is_autocast_enabled(device.type):
            dtypes.append((AUTOCAST, (torch.get_autocast_dtype(device.type),)))
        return (tuple(dtypes), tuple(flags.items())), sizes, device

    def kind_of(self, facts: Facts) -> Kind:
        """Its main dtype is that of the first floating-point tensor."""
        dtypes, flags = facts
        present = [dtype for name, own in dtypes if name != AUTOCAST for dtype in own]
        main = next(map(text_of, sorted(present, key=lambda dtype: not dtype.is_floating_point)), "none")
        words = {name: "+".join(dict.fromkeys(map(text_of, own))) for name, own in dtypes}
        settings = {name: word for name, word in words.items() if word != main or name == AUTOCAST}
        return Kind.of(self._op, main, settings | {name: flag_text(name, value) for name, value in flags})

    def problem_at(self, kind: Kind, shape: Shape) -> Problem:
        """Any sizes to spare belong to the first argument whose sizes have no names."""
        flags, names = dict(kind.flags), list[str]()
        for name, axes in self.axes.items():
            rank = flags.get(f"{name}_ndim", "")
            names += () if name in flags else _numbered(name, int(rank)) if rank.isdigit() else axes or (name,)
        names = list(dict.fromkeys(names))
        wide = next((name for name in names if self.axes.get(name) == ()), None)
        if wide and len(shape) > len(names):
            rank = str(len(shape) - len(names) + 1)
            return self.problem_at(Kind.of(kind.op, kind.dtype, kind.settings | {f"{wide}_ndim": rank}), shape)
        if len(shape) != len(names):
            raise UsageError(
                f"a shape of {self._op} is [{', '.join(names)}], not {list(shape)}; "
                "a key that is no size goes after the dtype, as in float16:NAME=VALUE"
            )
        return kind.with_sizes(dict(zip(names, shape, strict=True)))

    def values_of(self, problem: Problem) -> dict[str, Any]:
        """The sizes and settings by name. A tensor whose sizes have no names has them as a tuple, under its own."""
        values = {name: read(text.removeprefix("torch.")) for name, text in problem.settings.items()}
        return self.with_sizes(values, dict(zip(problem.axes, problem.shape, strict=True)))

    def with_sizes(self, values: Arguments, sizes: Arguments) -> dict[str, Any]:
        ranks = [(name, values[f"{name}_ndim"]) for name in self.axes if f"{name}_ndim" in values]
        return {**values, **sizes, **{name: tuple([sizes[a] for a in _numbered(name, n)]) for name, n in ranks}}


def flag_text(name: str, value: Any) -> str:
    if name in RESERVED and value:
        return "+".join(value)
    # In full, since a bare dtype would stand for a tensor.
    return str(value) if isinstance(value, torch.dtype) else text_of(plain_value(value))


def tensors_of(value: Any) -> list[Tensor]:
    """The tensors that an argument is or lists."""
    if isinstance(value, tuple | list | Mapping):
        return [x for item in (value.values() if isinstance(value, Mapping) else value) for x in tensors_of(item)]
    return [value] if isinstance(value, Tensor) else []


def is_size(value: Any) -> bool:
    return isinstance(value, int | SymInt) and not isinstance(value, bool) and bool(0 < value < 2**63)


def _numbered(name: str, count: int) -> tuple[str, ...]:
    return tuple([f"{name}_{axis}" for axis in range(count)])
