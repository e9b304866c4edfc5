"""The changes to torch that tuning a program needs, with their private names. Serving never imports this."""

import contextlib
import functools
import random
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from foretune.kernels.errors import UsageError
from foretune.kernels.torch_internals import is_plain, is_strided, running_node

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
def own_random_stream() -> Iterator["Draws"]:
    """Have this thread draw from generators of its own: torch's, Python's and numpy's. Others go on as they were.

    They start alike each time. A generator that an op is given is put back afterwards.
    """
    thread, mode = threading.current_thread(), Draws()

    def by_thread(own: Callable[..., Any], shared: Callable[..., Any]) -> Callable[..., Any]:
        def draw(*args: Any, **kwargs: Any) -> Any:
            mode.has_drawn |= (is_own := threading.current_thread() is thread)
            return (own if is_own else shared)(*args, **kwargs)

        return draw

    with contextlib.ExitStack() as stack:
        # The functions of these modules are the methods of one global generator.
        for module, generator in ((random, random.Random(0)), (np.random, np.random.RandomState(0))):
            for name, shared in list(vars(module).items()):
                if type(getattr(shared, "__self__", None)) is type(generator):
                    stack.callback(setattr, module, name, shared)
                    setattr(module, name, by_thread(getattr(generator, shared.__name__), shared))
        stack.callback(mode.rewind)
        with mode.in_this_thread():
            yield mode


def storages_among(objects: Iterable[Any]) -> dict[int, Any]:
    """Those of the plain tensors among `objects`, by id."""
    storages = (x.untyped_storage() for x in objects if is_strided(x) and is_plain(x))
    return {id(storage): storage for storage in storages}


def on_trial(storages: Mapping[int, Any], poison: Callable[[torch.dtype], float]) -> AbstractContextManager[None]:
    """Have an op of this thread's raise, and not run, if it writes to one of `storages` or talks to other ranks.

    Uninitialised tensors are filled with `poison`, since fresh memory may still hold an earlier run's right answer.
    """
    return _OnTrial(storages, poison).in_this_thread()


class _ThreadsMode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # That would import the compiler.

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Otherwise a compiled function would run eagerly.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not isinstance(op, torch._ops.HigherOrderOperator):
            return self._call(op, args, kwargs or {})
        # The ops within are hidden from a mode. Those of attention neither draw nor write.
        if not op.name().startswith("flex_attention"):
            raise UsageError(f"it calls {op.name()}, within which nothing can be checked; tune a part without that")
        return op(*args, **kwargs or {})

    def _call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    @contextlib.contextmanager
    def in_this_thread(self) -> Iterator[None]:
        # Not `with mode`, which sets flags for the whole process.
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            yield
        finally:
            torch._C._pop_torch_dispatch_stack(None)


class _OnTrial(_ThreadsMode):
    def __init__(self, storages: Mapping[int, Any], poison: Callable[[torch.dtype], float]) -> None:
        super().__init__()
        self._storages, self._poison = storages, poison

    def _call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if "c10d" in op.namespace:
            raise UsageError(f"it calls {op}, and no other rank is there to answer; tune the part before or after that")
        given = _by_name(op, args, kwargs)
        written = [each.name for each in op._schema.arguments if each.alias_info and each.alias_info.is_write]
        # Batch norm's schema doesn't say that it updates these.
        written += ["running_mean", "running_var"] if given.get("training") else []
        # A node with a `variable` is about to set that tensor's `grad`.
        changed = [*tree_leaves([given.get(name) for name in written]), getattr(running_node(), "variable", None)]
        if self._storages.keys() & storages_among(changed):
            raise UsageError(f"{op} would change a tensor that is not among its arguments; pass that tensor in")
        result = op(*args, **kwargs)
        if op.namespace == "aten" and op.__name__.startswith(("empty", "new_empty")) and is_strided(result):
            result.fill_(self._poison(result.dtype))
        return result


class Draws(_ThreadsMode):
    """Afterwards `ends` has the states that torch's generators had got to."""

    def __init__(self) -> None:
        super().__init__()
        self._generator, self._starts = functools.cache(torch.Generator), dict[torch.Generator, torch.Tensor]()
        self.has_drawn, self.ends = False, set[bytes]()

    def rewind(self) -> None:
        self.ends = {g.get_state().numpy().tobytes() for g, at in self._starts.items() if not at.equal(g.get_state())}
        for generator, start in reversed(self._starts.items()):
            generator.set_state(start)

    def _call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        is_random = torch.Tag.nondeterministic_seeded in op.tags
        if not is_random or ("attention" in op.__name__ and not _by_name(op, args, kwargs).get("dropout_p")):
            return op(*args, **kwargs)
        devices = [kwargs.get("device"), *(x.device for x in args if isinstance(x, torch.Tensor))]
        device, self.has_drawn = next(filter(None, devices), torch.device("cpu")), True
        # A CUDA graph knows only the generators that it was told of.
        if device.type != "cpu" and (device.type != "cuda" or torch.cuda.is_current_stream_capturing()):
            return op(*args, **kwargs)
        given = _by_name(op, args, kwargs).get("generator")
        if (own := given or self._generator(device)) not in self._starts:
            self._starts[own] = own.get_state()
        if given:
            return op(*args, **kwargs)
        if seeded := _with_generator(op):
            return seeded(*args, **kwargs | {"generator": own})
        # Fused dropout takes no generator, so the global one gets our state for that one op.
        index = None if device.type == "cpu" else torch.cuda._utils._get_device_index(device, optional=True)
        shared = torch.default_generator if index is None else torch.cuda.default_generators[index]
        state = shared.get_state()
        try:
            shared.set_state(own.get_state())
            return op(*args, **kwargs)
        finally:
            own.set_state(shared.get_state())
            shared.set_state(state)


def _by_name(op: Any, args: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {**dict(zip((each.name for each in op._schema.arguments), args, strict=False)), **kwargs}


@functools.cache
def _with_generator(op: Any) -> Any:
    """The overload that takes what `op` does, and a generator."""

    def parameters(overload: Any) -> set[tuple[str, str]]:
        return {(argument.name, str(argument.type)) for argument in overload._schema.arguments}

    wanted = parameters(op) | {("generator", "Optional[Generator]")}
    overloads = (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())
    return next((overload for overload in overloads if parameters(overload) == wanted), None)
