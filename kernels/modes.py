"""The mode, which says where a call's config comes from."""

import contextlib
import contextvars
import functools
import os
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch.autograd.function import BackwardCFunction

from foretune.kernels.errors import UsageError, unknown
from foretune.kernels.torch_internals import never_compiled_alone, wrap_recomputations

MODES = ("tuned", "default", "torch", "strict")

# None outside every `with mode(...)`. A context variable, so that threads and tasks don't see each other's.
chosen_mode: contextvars.ContextVar[str | None] = contextvars.ContextVar("foretune.mode", default=None)


@contextlib.contextmanager
def mode(name: str) -> Iterator[None]:
    """Use mode `name` in this thread or task, until the block ends, and in the backward pass of what it computes.

    `tuned` follows the config files, `default` ignores them, `torch` sends every call to torch, and `strict` is
    like `tuned` but raises `NotTunedError` where no valid entry applies.
    """
    if name not in MODES:
        raise UsageError(unknown("mode", str(name), MODES))
    _follow_autograd()
    token = chosen_mode.set(name)
    try:
        yield
    finally:
        chosen_mode.reset(token)


def current_mode() -> str:
    """The mode of the innermost `with mode(...)`, else `FORETUNE_MODE`, else `tuned`."""
    name = chosen_mode.get() or os.environ.get("FORETUNE_MODE", "").strip().lower() or "tuned"
    if name not in MODES:
        raise UsageError(f"FORETUNE_MODE: {unknown('mode', name, MODES)}")
    return name


@functools.cache
def _follow_autograd() -> None:
    """Carry the forward pass's mode to the Python that autograd runs later, on a GPU in a thread of torch's.

    It waits for the first `with mode(...)`, so that a program with none pays nothing.
    """
    BackwardCFunction.__init__ = _carry_mode_to_backward  # type: ignore[assignment, method-assign]
    wrap_recomputations(lambda recompute: functools.partial(call_in_mode, chosen_mode.get(), recompute))


def _carry_mode_to_backward(node: BackwardCFunction) -> None:
    """Called in the forward pass of each `autograd.Function`."""
    if name := chosen_mode.get():
        # A weak reference, or a cycle would keep the node's saved tensors alive.
        vars(node)["apply"] = functools.partial(_apply_in_mode, name, type(node).apply, weakref.ref(node))


@never_compiled_alone
def _apply_in_mode(name: str, apply: Callable[..., Any], node: Callable[[], Any], *gradients: Any) -> Any:
    return call_in_mode(name, apply, node(), *gradients)


def call_in_mode(name: str | None, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` as from inside `with mode(name)`, or for None from outside every such block."""
    token = chosen_mode.set(name)
    try:
        return function(*arguments)
    finally:
        chosen_mode.reset(token)
