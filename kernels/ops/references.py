"""Torch's functions as torch ships them. A program may have replaced one before it imports us."""

from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor


def torchs(module: ModuleType, name: str) -> Callable[..., Tensor]:
    """Torch's function of this name, or the ATen op behind it if the function has been replaced."""

    def aten(*args: Any, inplace: bool = False, **kwargs: Any) -> Tensor:
        result: Tensor = getattr(torch.ops.aten, f"{name}_" if inplace else name)(*args, **kwargs)
        return result

    return as_shipped(module, name) or aten


def as_shipped(owner: Any, name: str) -> Any:
    """The function of this name in a class or Python module, if it is the one that was defined there, else None."""
    function = getattr(owner, name)
    if type(function) is BuiltinFunctionType:
        return function if function.__name__ == name else None
    if type(function) is not FunctionType:
        return None
    # `functools.wraps` copies a function's names, but not its globals.
    home = function.__globals__.get("__name__"), function.__qualname__
    if isinstance(owner, type):
        return function if home in [(c.__module__, f"{c.__qualname__}.{name}") for c in owner.__mro__] else None
    return function if home == (owner.__name__, name) else None
