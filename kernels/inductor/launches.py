"""While tuning: seeing the real arguments of a kernel in a compiled graph, with the graph just as it is when served.

Whoever wants them puts a word in the kernel's source, and the kernel is known by that when it is compiled.
"""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

Watcher = Callable[[Any, Sequence[Any]], bool]
"""Gets the `TritonKernel` and a launch's arguments, and says whether it has made the launch itself."""

_WORD = re.compile(r"foretune_watcher_(\d+)")
_watchers: list[Watcher] = []


def watch(watcher: Watcher) -> str:
    """The word to put in the source."""
    _watchers.append(watcher)
    return f"foretune_watcher_{len(_watchers) - 1}"


def watcher_of(source: str) -> Watcher | None:
    return _watchers[int(found[1])] if (found := _WORD.search(source)) and _watchers else None


class Watched:
    """Stands in for the kernel that `make()` gives. `look(args)` gets launches until it leaves one to the kernel."""

    def __init__(self, make: Callable[[], Any], look: Callable[[Sequence[Any]], bool]) -> None:
        self._make, self._look = make, look

    @functools.cached_property
    def _kernel(self) -> Any:
        return self._make()

    def run(self, *args: Any, **kwargs: Any) -> Any:
        if "_kernel" not in vars(self) and self._look(args):
            return None
        return self._kernel.run(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._make(), name)
