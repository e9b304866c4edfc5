"""Choosing a config for a launch whose sizes are symbols, as they are under dynamic shapes.

The choice goes by the sizes that are being traced. Guards then hold each symbol to the range in which the files give
the same config, so the graph is compiled again only where another entry takes over, and hold the key to the sizes
that the entry was checked for. The kernel's own rules get the symbols themselves, and so add their own guards.
"""

import itertools
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import SymBool, SymFloat, SymInt

from foretune.kernels.compiler_internals import Symbols, always_holds, evaluate
from foretune.kernels.configs.entry import Entry
from foretune.kernels.triton_kernels.choosing import LaunchChooser
from foretune.kernels.triton_kernels.definition import TritonSpec
from foretune.kernels.triton_kernels.keys import Launch, dtype_of, flattened, tensor_of

# Dynamo compiles sizes of 0 and 1 apart.
_SMALLEST, _LARGEST = 2, 2**40
_STEP = 1.5
_GUESSED_SIZE = 4096
"""For a size that depends on a tensor's values."""


def chooser_for_symbols(spec: TritonSpec, launch: Launch, mode: str) -> LaunchChooser:
    layout = spec.layout
    for name in layout.key:
        # These must match exactly, and asking for the value guards on it.
        if isinstance(value := launch.get(name), SymBool | SymFloat):
            launch[name] = bool(value) if isinstance(value, SymBool) else float(value)
        elif isinstance(value, SymInt) and name in layout.constexprs:
            launch[name] = int(value)
    counted = {*layout.key, *spec.bounds, "grid"}
    sized = {name: value for name, value in launch.items() if name in counted or not isinstance(value, SymInt)}
    sizes = (value if tensor_of(value) is None else tensor_of(value).numel() for value in flattened(sized.values()))
    symbols = Symbols(size for size in sizes if isinstance(size, SymInt))
    values = {symbol: _GUESSED_SIZE if size is None else size for symbol, size in symbols.traced.items()}

    def confine(entry: Entry) -> bool:
        key = entry.problem.keyed
        spans = zip(map(launch.get, layout.axes_of(key)), *(entry.checked or (key.shape, key.shape)), strict=True)
        return all(always_holds(n >= a) and always_holds(n <= b) for n, a, b in spans if isinstance(n, SymInt))

    def chooser_at(changes: Mapping[Any, int]) -> LaunchChooser:
        concrete = {name: _concrete(value, {**values, **changes}) for name, value in sized.items()}
        return LaunchChooser(spec, launch, concrete=launch | concrete, confine=confine)

    # An exported program must hold for the whole range that its author declared.
    if mode in ("tuned", "strict") and not torch.compiler.is_exporting():
        here = chooser_at({}).config_on_file()
        for symbol, traced in symbols.traced.items():

            def is_alike(size: int, symbol: Any = symbol) -> bool:
                return chooser_at({symbol: size}).config_on_file() == here

            if traced is not None and (low := _reach(is_alike, traced, 1 / _STEP)) is not None:
                symbols.guard(symbol, symbol >= low)
            if traced is not None and (high := _reach(is_alike, traced, _STEP)) is not None:
                symbols.guard(symbol, symbol <= high)
    return chooser_at({})


def _concrete(value: Any, values: Mapping[Any, int]) -> Any:
    """As much of an argument as its problem depends on, with `values` in place of the symbols."""
    if isinstance(value, SymInt):
        return evaluate(value, values)
    if isinstance(value, tuple | list):
        return tuple(_concrete(item, values) for item in value)
    if (tensor := tensor_of(value)) is not None:
        count = _concrete(tensor.numel(), values)
        return SimpleNamespace(dtype=dtype_of(value), numel=lambda: count, data_ptr=None)
    return value


def _reach(is_alike: Callable[[int], bool], start: int, step: float) -> int | None:
    """The last size that is alike, going from `start` by factors of `step`. None if all are."""
    good = start
    for count in itertools.count(1):
        bad = min(max(round(max(start, 1) * step**count), _SMALLEST), _LARGEST)
        if (bad - start) * (step - 1) >= 0 and not is_alike(bad):
            break
        if bad in (_SMALLEST, _LARGEST):
            return None
        good = bad
    while abs(bad - good) > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if is_alike(middle) else (good, middle)
    return good
