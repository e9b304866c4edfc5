"""Everything that can be tuned, by name, as a `KernelSpec`."""

import functools
from collections.abc import Callable

from foretune.kernels.errors import UsageError, unknown
from foretune.kernels.op_spec import OpSpec
from foretune.kernels.ops import Op, registry
from foretune.kernels.spec import KernelSpec

spec_of = functools.lru_cache(maxsize=1024)(OpSpec)

finders: list[Callable[[str], KernelSpec | None]] = []
"""Each finds, among the imported modules, kernels that never register because they don't know of Foretune."""


def find_spec(name: str) -> KernelSpec | None:
    """The kernel called `name`, if there is one."""
    found = registry.find(name) or next(filter(None, (find(name) for find in finders)), None)
    return spec_of(found) if isinstance(found, Op) else found


def get_spec(name: str) -> KernelSpec:
    """The kernel called `name`, or a `UsageError` with a suggestion."""
    if (spec := find_spec(name)) is None:
        raise UsageError(unknown("op", str(name), registry.all_names()))
    return spec


def all_specs() -> list[KernelSpec]:
    """What `--op all` means."""
    return [get_spec(name) for name in registry.all_names() if registry.base_name(name) == name]
