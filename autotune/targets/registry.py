"""Finding what can be tuned by its name, alike in the tuner and in its worker."""

from collections.abc import Callable, Iterable

from foretune.autotune.targets.base import TuningTarget
from foretune.autotune.targets.op import OpTarget
from foretune.autotune.targets.triton_kernel import tunable_targets
from foretune.kernels.errors import UsageError, unknown
from foretune.kernels.ops import all_ops, find_op

SOURCES: list[Callable[[], Iterable[TuningTarget]]] = [tunable_targets]
"""Each lists the targets of one kind other than ops. It is asked after `--import` has run."""


def all_targets() -> list[TuningTarget]:
    """What `--op all` means."""
    return [*map(OpTarget, all_ops()), *_other_targets()]


def find_target(name: str) -> TuningTarget | None:
    """The target called `name`, if there is one."""
    op = find_op(name)
    return OpTarget(op) if op else next((other for other in _other_targets() if other.name == name), None)


def get_target(name: str) -> TuningTarget:
    """The target called `name`, or a `UsageError` with a suggestion."""
    target = find_target(name)
    if target is None:
        raise UsageError(unknown("op", name, (known.name for known in all_targets())))
    return target


def _other_targets() -> list[TuningTarget]:
    return [target for source in SOURCES for target in source()]
