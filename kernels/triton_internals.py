"""Every name that we use from outside Triton's documented API. Each is imported when it is first asked for.

If one is gone, asking for it raises `UnknownTritonError`. Our ops then go to torch, and `patch_triton` does nothing.
"""

import importlib
from typing import Any

from foretune.kernels.errors import UnknownTritonError

_MODULES = {
    "ASTSource": "triton.compiler",
    "Autotuner": "triton.runtime.autotuner",
    "CompileTimeAssertionFailure": "triton.compiler.errors",
    "FileCacheManager": "triton.runtime.cache",
    "GPUTarget": "triton.backends.compiler",
    "Heuristics": "triton.runtime.autotuner",
    "JITFunction": "triton.runtime.jit",
    "MockTensor": "triton.runtime.jit",
    "OutOfResources": "triton.runtime.errors",
    "PTXASError": "triton.runtime.errors",
    "TritonError": "triton.errors",
    "driver": "triton.runtime",
    "knobs": "triton",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(name)
    try:
        return getattr(importlib.import_module(_MODULES[name]), name)
    except (ImportError, AttributeError) as error:
        raise _lacks(f"{_MODULES[name]}.{name}") from error


def attributes(owner: Any, *names: str) -> list[Any]:
    """These attributes of one of Triton's objects or classes."""
    for name in names:
        if not hasattr(owner, name):
            raise _lacks(f"{getattr(owner, '__name__', type(owner).__name__)}.{name}")
    return [getattr(owner, name) for name in names]


def refusals() -> tuple[type[Exception], ...]:
    """The errors after which Triton's autotuner goes on to another config. Each comes before anything has run."""
    return tuple(map(__getattr__, ("OutOfResources", "CompileTimeAssertionFailure", "PTXASError")))


def _lacks(name: str) -> UnknownTritonError:
    return UnknownTritonError(f"this Triton has no {name}; upgrade Foretune, or install a Triton from 3.6 to 3.9")
