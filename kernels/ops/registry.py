"""Everything that can be tuned, by name: the ops, and the kernels that others wrote."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar, TypeVar

from foretune.kernels.config import DeviceModel, Knob, Problem
from foretune.kernels.errors import UsageError, unknown
from foretune.kernels.ops.base import Op
from foretune.kernels.ops.old_names import PREFIX


class UserKernel(ABC):
    """A kernel whose code and configs are its author's. This is what judging its entries takes."""

    name: str

    is_adopted: ClassVar[bool] = False
    """Whether its author knows nothing of Foretune. Its code and configs may then depend on the device at import."""

    @property
    @abstractmethod
    def kernel_hash(self) -> str:
        """A digest that changes when the kernel's code does."""

    @abstractmethod
    def validate_device(self, model: DeviceModel) -> None:
        """Raise a `UsageError` if it can't be tuned for `model`."""

    @abstractmethod
    def validate_problem(self, problem: Problem) -> None:
        """Raise a `UsageError` if no launch could have this problem."""

    @abstractmethod
    def validate_config(self, knobs: Mapping[str, Knob]) -> None:
        """Raise a `UsageError` if no launch could have this config."""

    @property
    def clash(self) -> str | None:
        """The message for the user, if several kernels have this one's name."""
        return None


Named = TypeVar("Named", bound=Op | UserKernel)

_OPS: dict[str, Op | UserKernel] = {}


def register(op: Named) -> Named:
    """Make `op` and any backward ops of it known by their names, in place of whatever had them."""
    named: list[Op | UserKernel] = [op, *(op.rule.ops if isinstance(op, Op) and op.rule else ())]
    _OPS.update({each.name: each for each in named})
    return op


def unregister(name: str) -> None:
    """Forget whatever is called `name`."""
    _OPS.pop(name, None)


def find(name: str) -> Op | UserKernel | None:
    """Whatever is called `name`. Of kernels that share it, the latest."""
    return _OPS.get(name) or _OPS.get(str(name).removeprefix(PREFIX))


def all_names() -> tuple[str, ...]:
    """Every name, in the order of definition."""
    return tuple(_OPS)


def find_user_kernel(name: str) -> UserKernel | None:
    """The user's kernel called `name`, if there is one. If there are several, a `UsageError`."""
    found = find(name)
    if not isinstance(found, UserKernel):
        return None
    if found.clash:
        raise UsageError(found.clash)
    return found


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
