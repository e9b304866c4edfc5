"""The changes to torch that tuning a program needs, with their private names. Serving never imports this."""

import contextlib
import functools
import random
import sys
import threading
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

# All that takes or gives a timeout of a group or a store. A `wait` that is given its own is the program's way to poll.
_TIMED_FUNCTIONS = (
    *("init_process_group", "new_group", "split_group", "barrier", "monitored_barrier"),
    *("_new_process_group_helper", "_get_default_timeout", "_set_pg_timeout", "set_timeout"),
)
_TIMED_METHODS = {
    "Store": ("set_timeout",),
    "TCPStore": ("__init__",),
    "FileStore": ("__init__",),
    "ProcessGroup": ("set_timeout",),
    "Backend": ("set_timeout", "_set_default_timeout"),
    "ProcessGroupGloo": ("__init__", "_set_default_timeout"),
    "ProcessGroupNCCL": ("_set_default_timeout",),
}


def raise_timeouts(least: timedelta) -> None:
    """From now on, every timeout of a group or a store of `torch.distributed` is at least this long."""
    if not torch.distributed.is_available():
        return
    modules = [vars(module) for name, module in list(sys.modules.items()) if name.startswith("torch.distributed")]
    for name in _TIMED_FUNCTIONS:
        if torchs := getattr(torch.distributed.distributed_c10d, name, None):
            wrapped = _patient(torchs, least)
            for module in modules:
                if module.get(name) is torchs:
                    module[name] = wrapped
    for owner, names in _TIMED_METHODS.items():
        kind = getattr(torch._C._distributed_c10d, owner, None)
        for name in names:
            if name in getattr(kind, "__dict__", ()):
                setattr(kind, name, _patient(getattr(kind, name), least))


def _patient(function: Callable[..., Any], least: timedelta) -> Callable[..., Any]:
    def raised(value: Any) -> Any:
        return max(value, least) if isinstance(value, timedelta) else value

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        # torchrun never waits for a rank that is tuning, and its timeouts are how it learns that a node has died.
        if sys._getframe(1).f_globals.get("__name__", "").startswith("torch.distributed.elastic"):
            return function(*args, **kwargs)
        result = function(*map(raised, args), **{name: raised(value) for name, value in kwargs.items()})
        for store in (*args, *kwargs.values()):
            # A store has a timeout of its own, even where it was given none.
            if isinstance(store, torch._C._distributed_c10d.Store) and function.__name__ != "set_timeout":
                store.set_timeout(store.timeout)  # type: ignore[attr-defined]
        return raised(result)

    return call


@contextlib.contextmanager
def own_random_stream() -> Iterator[None]:
    """Have this thread draw from generators of its own: torch's, Python's and numpy's. Others go on as they were."""
    thread = threading.current_thread()

    def by_thread(own: Callable[..., Any], shared: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: (own if threading.current_thread() is thread else shared)(*args, **kwargs)

    with contextlib.ExitStack() as stack:
        # The functions of these modules are the methods of one global generator.
        for module, generator in ((random, random.Random(0)), (np.random, np.random.RandomState(0))):
            for name, shared in list(vars(module).items()):
                if type(getattr(shared, "__self__", None)) is type(generator):
                    stack.callback(setattr, module, name, shared)
                    setattr(module, name, by_thread(getattr(generator, shared.__name__), shared))
        # Not `with mode`, which sets flags for the whole process.
        torch._C._push_on_torch_dispatch_stack(_OwnGenerators())
        stack.callback(torch._C._pop_torch_dispatch_stack, None)
        yield


class _OwnGenerators(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._generator = functools.cache(torch.Generator)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # That would import the compiler.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        is_random = torch.Tag.nondeterministic_seeded in op.tags and kwargs.get("generator") is None
        if is_random and (seeded := _with_generator(op)):
            devices = [kwargs.get("device"), *(x.device for x in args if isinstance(x, torch.Tensor))]
            device = next(filter(None, devices), torch.device("cpu"))
            # A CUDA graph knows only the generators that it was told of.
            if device.type == "cpu" or (device.type == "cuda" and not torch.cuda.is_current_stream_capturing()):
                op, kwargs["generator"] = seeded, self._generator(device)
        return op(*args, **kwargs)


@functools.cache
def _with_generator(op: Any) -> Any:
    """The overload that takes what `op` does, and a generator."""

    def parameters(overload: Any) -> set[tuple[str, str]]:
        return {(argument.name, str(argument.type)) for argument in overload._schema.arguments}

    wanted = parameters(op) | {("generator", "Optional[Generator]")}
    overloads = (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())
    return next((overload for overload in overloads if parameters(overload) == wanted), None)
