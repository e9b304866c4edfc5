"""While one rank tunes, the others may wait for it for longer than the program allows."""

import datetime
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from foretune.kernels import torch_overrides

_PATIENCE = datetime.timedelta(days=1)


def let_ranks_wait() -> None:
    """Raise every timeout of groups and stores to a day. If one is missed, `foretune tune` explains it afterwards."""
    if torch.distributed.is_available():
        torch_overrides.wrap_timeouts(_patient)


def _patient(function: Callable[..., Any]) -> Callable[..., Any]:
    from torch.distributed import Store  # type: ignore[attr-defined]

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        # torchrun never waits for a rank that is tuning, and its timeouts are how it learns that a node has died.
        if sys._getframe(1).f_globals.get("__name__", "").startswith("torch.distributed.elastic"):
            return function(*args, **kwargs)
        result = function(*map(_raised, args), **{name: _raised(value) for name, value in kwargs.items()})
        # A store has a timeout of its own, even where it was given none.
        if function.__name__ != "set_timeout":
            stores: list[Any] = [value for value in (*args, *kwargs.values()) if isinstance(value, Store)]
            for store in stores:
                store.set_timeout(store.timeout)
        return _raised(result)

    return call


def _raised(value: Any) -> Any:
    return max(value, _PATIENCE) if isinstance(value, datetime.timedelta) else value
