"""Everything that can be tuned, by name: the ops, and the kernels that others wrote."""

from typing import TypeVar

from foretune.kernels.errors import UsageError, unknown
from foretune.kernels.ops.base import Op
from foretune.kernels.spec import KernelSpec

Named = TypeVar("Named", bound=Op | KernelSpec)

_OPS: dict[str, Op | KernelSpec] = {}


def register(op: Named) -> Named:
    """Make `op` and any backward ops of it known by their names, in place of whatever had them."""
    named: list[Op | KernelSpec] = [op, *(op.backward.ops if isinstance(op, Op) and op.backward else ())]
    _OPS.update({each.name: each for each in named})
    return op


def unregister(name: str) -> None:
    """Forget whatever is called `name`."""
    _OPS.pop(name, None)


def find(name: str) -> Op | KernelSpec | None:
    """Whatever is called `name`. Of kernels that share it, the latest."""
    return _OPS.get(name)


def all_names() -> tuple[str, ...]:
    """Every name, in the order of definition."""
    return tuple(_OPS)


def find_op(name: str) -> Op | None:
    """The op called `name`, if there is one."""
    found = find(name)
    return found if isinstance(found, Op) else None


def base_name(name: str) -> str:
    """`name`, or that of the op which it is a variant of. Options that filter by the one take in the other."""
    op = find_op(name)
    return (op.variant_of or op).name if op else name


def get_op(name: str) -> Op:
    """The op called `name`, or a `UsageError` with a suggestion."""
    op = find_op(name)
    if op is None:
        raise UsageError(unknown("op", str(name), (known.name for known in all_ops())))
    return op


def all_ops() -> list[Op]:
    """Every op but the variants, in the order of definition."""
    return [op for op in _OPS.values() if isinstance(op, Op) and op.variant_of is None]
