"""Making the subclass that stands in for a module's class, and knowing when the original's `forward` must run.

Ours computes what the original class does as its library ships it. A program may replace that class's `forward`,
or a function that it calls, at any time. So each call checks, and otherwise does what an unpatched module would.
"""

from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from foretune.kernels.ops.references import as_shipped
from foretune.kernels.torch_internals import filed_under_torch, function_modes, is_rewritten, never_compiled_alone

MARK = "_foretune_patched"
"""Tells a swapped module from one that was built as a `foretune.nn` class, also in copies and pickles."""

SUBCLASSES: dict[type, type[nn.Module]] = {}
"""Ours, by the class that each was made for."""

_FOR_EVERY_INSTANCE: dict[type, Callable[[], Any]] = {}
_DISPLACED: dict[type, Any] = {}
"""The own `forward` of each class that `patch_every_instance` has changed."""


def stand_in(
    original: Any,
    ours: Callable[..., Any],
    *calls: tuple[Any, str],
    holds: Callable[[Any], bool] | None = None,
    scripted: Callable[..., Any] | None = None,
    **members: Any,
) -> type[nn.Module]:
    """The subclass of `original` whose `forward` is `ours`. It adds no state, so a module can change between the two.

    `calls` are the functions that the original's `forward` looks up, each as an owner and a name. `holds` says whether
    ours is right for an instance. TorchScript compiles `scripted`, or else the original's `forward`.
    """
    ours, inherited = never_compiled_alone(ours), original.forward
    watched = tuple((owner, name, as_shipped(owner, name)) for owner, name in ((original, "forward"), *calls))
    called = watched[1:]

    @never_compiled_alone
    def is_intact(module: nn.Module, watched: tuple[Any, ...] = watched) -> bool:
        for owner, name, shipped in watched:
            if getattr(owner, name) is not shipped and not _is_restored(owner, name, kind):
                return False
        return not (function_modes() and is_rewritten()) and (holds is None or holds(module))

    # A replacement may take other arguments. These can use no global, since they are given those of `source`.
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_intact(self):
            return ours(self, *args, **kwargs)
        # A program may have put this very function on the original class, to patch every instance at once.
        theirs = inherited if original.forward is kind.forward else original.forward
        return theirs(self, *args, **kwargs)

    # Whatever replaces this on the original class may call it in turn.
    def on_the_original(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return (ours if is_intact(self, called) else inherited)(self, *args, **kwargs)

    def prepare_scriptable(self: nn.Module) -> nn.Module:
        # TorchScript reads source and runs no check, so it must be shown the class that has the replacement.
        if type(self) is kind and not is_intact(self):
            self.__class__ = original
            vars(self).pop(MARK, None)
        return self

    members |= {"__module__": ours.__module__, "__doc__": f"`{original.__name__}`, on Foretune's kernels."}
    kind: Any = type(original.__name__, (original,), members | {"__prepare_scriptable__": prepare_scriptable})
    source = scripted or (inherited if isinstance(inherited, FunctionType) else ours)
    kind.forward = _passing_for(source, forward, kind)
    _FOR_EVERY_INSTANCE[original] = lambda: _passing_for(source, on_the_original, kind)
    # Threads that make one at the same time must all get the same.
    return SUBCLASSES.setdefault(original, kind)


def patch_every_instance(original: Any) -> None:
    """Give our `forward` to a class that has a stand-in, unless the program has given it another."""
    if own := as_shipped(original, "forward"):
        _DISPLACED[original], original.forward = own, _FOR_EVERY_INSTANCE[original]()


def forward_of(original: Any) -> Any:
    """The `forward` of a class on which we or the program may have put our own."""
    if original in _DISPLACED:
        return _DISPLACED[original]
    return getattr(original.forward, "__wrapped__", original.forward)


def _passing_for(source: Callable[..., Any], forward: Any, kind: type) -> Any:
    """A copy of `forward` that TorchScript and fx take for `source`, and `torch.compile` treats as the original's."""
    # The compiler keeps its graphs, and counts recompiles, by code object and by name.
    code = forward.__code__.replace(co_name=f"{kind.__name__}_forward")
    copy = FunctionType(code, source.__globals__, "forward", None, forward.__closure__)
    copy.__module__, copy.__qualname__ = kind.__module__, f"{kind.__qualname__}.forward"
    vars(copy)["__wrapped__"] = source
    is_torchs = kind.__bases__[0].__module__.startswith("torch.")
    return filed_under_torch(copy) if is_torchs else copy


def _is_restored(owner: Any, name: str, kind: type[nn.Module]) -> bool:
    """For a function that was a replacement when Foretune was imported, or that is now our own."""
    return not is_dynamo_compiling() and (getattr(owner, name) is kind.forward or bool(as_shipped(owner, name)))
