"""The tuner's view of each name in the registry."""

from foretune.autotune.targets.base import TuningTarget
from foretune.autotune.targets.op import OpTarget
from foretune.autotune.targets.triton_kernel import TritonTarget
from foretune.kernels.errors import UsageError, unknown
from foretune.kernels.ops import Op, registry
from foretune.kernels.triton_kernels.definition import Tunable


def all_targets() -> list[TuningTarget]:
    """What `--op all` means."""
    return [get_target(name) for name in registry.all_names() if registry.base_name(name) == name]


def find_target(name: str) -> TuningTarget | None:
    """The target called `name`, if there is one. A user's kernel of another kind may be its own target."""
    found = registry.find(name)
    if isinstance(found, Op):
        return OpTarget(found)
    if isinstance(found, Tunable):
        return TritonTarget(name)
    return found if isinstance(found, TuningTarget) else None


def get_target(name: str) -> TuningTarget:
    """The target called `name`, or a `UsageError` with a suggestion."""
    target = find_target(name)
    if target is None:
        raise UsageError(unknown("op", name, registry.all_names()))
    return target
