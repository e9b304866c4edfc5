"""Every name that we use from outside Triton's documented API. Each is imported when it is first asked for.

If one is gone, asking for it raises `UnknownTritonError`. Our ops then go to torch, and `patch_triton` does nothing.
"""

import functools
import importlib
from types import SimpleNamespace
from typing import Any

from foretune.kernels.errors import UnknownTritonError

_MODULES = {
    "ASTSource": "triton.compiler",
    "Autotuner": "triton.runtime.autotuner",
    "AutotunerError": "triton.runtime.errors",
    "CompileTimeAssertionFailure": "triton.compiler.errors",
    "FileCacheManager": "triton.runtime.cache",
    "GPUTarget": "triton.backends.compiler",
    "Heuristics": "triton.runtime.autotuner",
    "JITFunction": "triton.runtime.jit",
    "MockTensor": "triton.runtime.jit",
    "OutOfResources": "triton.runtime.errors",
    "PTXASError": "triton.runtime.errors",
    "TensorDescriptor": "triton.tools.tensor_descriptor",
    "TritonError": "triton.errors",
    "driver": "triton.runtime",
    "knobs": "triton",
}
_AUTOTUNERS_FIELDS = (
    *("fn", "arg_names", "configs", "keys", "cache", "reset_to_zero", "restore_value", "early_config_prune"),
    *("perf_model", "pre_hook", "post_hook", "user_defined_pre_hook", "user_defined_post_hook"),
)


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


def load(kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Compile a launch and load it, which alone shows whether the device has the resources. It doesn't run."""
    compiled = kernel.run(*args, **kwargs | {"warmup": True})
    if hasattr(compiled, "_init_handles"):
        compiled._init_handles()
    return compiled


def bench(autotuner: Any, config: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What the autotuner's `do_bench` makes of one config between its hooks. It is infinite for a refused one."""
    return autotuner._bench(*args, config=config, **kwargs)


def has_own_bench(autotuner: Any) -> bool:
    return type(autotuner)._bench is not __getattr__("Autotuner")._bench


@functools.cache
def times_a_lone_config() -> bool:
    """Whether the autotuner times, and so resets tensors, where pruning leaves one config. 3.6 does, and 3.9 doesn't.

    Finding out also shows whether it is an autotuner that we can stand in for.
    """
    import triton

    timed: list[object] = []
    kernel = SimpleNamespace(fn=lambda: None, run=lambda **settings: None)
    configs = [triton.Config({}, num_warps=count) for count in (1, 2)]
    try:
        sample = __getattr__("Autotuner")(kernel, [], configs, [], None, None)
        attributes(sample, *_AUTOTUNERS_FIELDS)
        sample.cache_results, sample.early_config_prune = False, lambda configs, named: configs[:1]
        sample._bench = lambda config: timed.append(config)
        with __getattr__("knobs").autotuning.scope():
            __getattr__("knobs").autotuning.print = False
            sample.run()
    except (TypeError, AttributeError) as error:
        raise UnknownTritonError(f"this Triton's autotuner is not one that we know ({error})") from error
    return bool(timed)


def _lacks(name: str) -> UnknownTritonError:
    return UnknownTritonError(f"this Triton has no {name}; upgrade Foretune, or install a Triton from 3.6 to 3.9")
