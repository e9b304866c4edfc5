"""Choosing a config for a launch whose sizes are symbols, as they are under dynamic shapes.

The choice goes by the sizes that are being traced. Guards then hold each symbol to the range in which the files give
the same config, so the graph is compiled again only where another entry takes over, and hold the key to the sizes
that the entry was checked for. The kernel's own rules get the symbols themselves, and so add their own guards.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import SymBool, SymFloat, SymInt

from foretune.kernels.config import DeviceModel
from foretune.kernels.configs.entry import Entry
from foretune.kernels.triton_kernels.choosing import LaunchChooser
from foretune.kernels.triton_kernels.definition import Tunable
from foretune.kernels.triton_kernels.keys import dtype_of, flattened, tensor_of
from foretune.kernels.triton_kernels.pruning import LaunchArguments

# Dynamo compiles sizes of 0 and 1 apart.
_SMALLEST, _LARGEST = 2, 2**40
_STEP = 1.5
_GUESSED_SIZE = 4096
"""For a size that depends on a tensor's values, and so has no example."""


def chooser_for_symbols(
    tunable: Tunable, arguments: LaunchArguments, model: DeviceModel | None, mode: str
) -> LaunchChooser:
    layout = tunable.layout
    for name in layout.key:
        # These must match exactly, and asking for the value guards on it.
        if isinstance(value := arguments.get(name), SymBool | SymFloat):
            arguments[name] = bool(value) if isinstance(value, SymBool) else float(value)
        elif isinstance(value, SymInt) and name in layout.constexprs:
            arguments[name] = int(value)
    counted = {*layout.key, *tunable.bounds, "grid"}
    sized = {name: value for name, value in arguments.items() if name in counted or not isinstance(value, SymInt)}
    environments = {symbol: size.node.shape_env for size in _sizes(sized) for symbol in size.node.expr.free_symbols}
    examples = {symbol: _example(symbol, environment) for symbol, environment in environments.items()}
    values = {symbol: _GUESSED_SIZE if example is None else example for symbol, example in examples.items()}

    def confine(entry: Entry) -> bool:
        from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

        # An exported program may get no guard, so it takes an entry only if its declared range lies in the span.
        holds = statically_known_true if torch.compiler.is_exporting() else guard_or_false
        key = entry.problem.keyed
        sizes = [arguments[name] for name in layout.axes_of(key)]
        bounds = zip(sizes, *(entry.checked or (key.shape, key.shape)), strict=True)
        return all(holds(size >= low) and holds(size <= high) for size, low, high in bounds if isinstance(size, SymInt))

    def chooser_at(changes: Mapping[Any, int]) -> LaunchChooser:
        concrete = {name: _concrete(value, values | dict(changes)) for name, value in sized.items()}
        return LaunchChooser(tunable, arguments, model, concrete={**arguments, **concrete}, confine=confine)

    # An exported program must hold for the whole range that its author declared.
    if mode in ("tuned", "strict") and not torch.compiler.is_exporting():
        here = chooser_at({}).configs_on_file()
        for symbol in sorted(examples, key=str):
            if (example := examples[symbol]) is not None:

                def is_alike(size: int, symbol: Any = symbol) -> bool:
                    return chooser_at({symbol: size}).configs_on_file() == here

                if (low := _reach(is_alike, example, 1 / _STEP)) is not None:
                    environments[symbol].evaluate_expr(symbol >= low)
                if (high := _reach(is_alike, example, _STEP)) is not None:
                    environments[symbol].evaluate_expr(symbol <= high)
    return chooser_at({})


def _sizes(arguments: Mapping[str, Any]) -> Iterator[SymInt]:
    for value in flattened(arguments.values()):
        size = value if (tensor := tensor_of(value)) is None else tensor.numel()
        if isinstance(size, SymInt):
            yield size


def _example(symbol: Any, environment: Any) -> int | None:
    known = environment.backed_var_to_val if hasattr(environment, "backed_var_to_val") else environment.var_to_val
    return int(known[symbol]) if symbol in known else None


def _concrete(value: Any, values: Mapping[Any, int]) -> Any:
    """As much of an argument as its problem depends on, with `values` in place of the symbols."""
    if isinstance(value, SymInt):
        return int(value.node.expr.xreplace(values))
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
