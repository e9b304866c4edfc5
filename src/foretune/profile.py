"""Where the time of Foretune's calls goes, by module, op and stage."""

from collections.abc import Sequence

from foretune.kernels.observe import hook
from foretune.kernels.observe.profile_table import profile_table
from foretune.kernels.observe.profiler import PROFILER, StageRow

__all__ = ["collect", "disable", "enable", "format", "reset"]

_MODULES_SHOWN = 10


def enable() -> None:
    """Start profiling the calls of every thread. Figures add up until `reset`."""
    hook.active.add(PROFILER)


def disable() -> None:
    """Stop profiling. The figures so far are kept."""
    hook.active.discard(PROFILER)


def reset() -> None:
    """Forget the figures so far."""
    PROFILER.reset()


def collect(reset: bool = False) -> list[StageRow]:
    """The figures so far as plain dicts, costliest first. It waits for kernels that a GPU is still running."""
    return PROFILER.collect(reset)


def format(rows: Sequence[StageRow] | None = None) -> str:
    """Totals by op, and then the costliest modules so far, or all of `rows` from `collect`."""
    if rows is not None:
        return profile_table(rows)
    table = profile_table(rows, _MODULES_SHOWN) if (rows := collect()) else ""
    if PROFILER in hook.active:
        return table or "The profiler is on, and has seen no calls. Is the model patched, and not compiled?"
    return f"{table}\nThe profiler is off. Call foretune.profile.enable() to turn it on.".lstrip("\n")
