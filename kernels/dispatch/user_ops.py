"""`@foretune.elementwise`: a user's function as an op."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, overload

from foretune.kernels.errors import DefinitionError
from foretune.kernels.expression import Value
from foretune.kernels.factory import site_of
from foretune.kernels.ops import Op, find_op
from foretune.kernels.ops.backward import BACKWARDS, Reference, derive
from foretune.kernels.ops.define import Expression, define
from foretune.kernels.ops.pointwise import Elementwise
from foretune.kernels.ops.registry import register, unregister
from foretune.kernels.torch_internals import never_compiled_alone

# The user's ops and their backward ops, each with the name of the function that it came from.
_origins: dict[Op, str] = {}


class UserOp:
    """Call it as its function is written, on tensors, with `out=` if you like."""

    def __init__(self, op: Elementwise, doc: str | None) -> None:
        self._op, self._site = op, site_of(op)
        self.__name__ = self.__qualname__ = op.name
        self.__doc__ = doc
        out = inspect.Parameter("out", inspect.Parameter.KEYWORD_ONLY, default=None)
        self.__signature__ = op.signature.replace(parameters=[*op.signature.parameters.values(), out])

    @never_compiled_alone
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = self._op.bind(*args, **kwargs)
        arguments: tuple[Any, ...] = call.tensors + call.scalars
        for x in arguments:
            if type(x) is Value:  # Another op is being defined in terms of this one.
                return self._op.program.apply(*arguments)
        return self._site.call(*call)

    def __reduce__(self) -> str | tuple[Any, ...]:
        # By name, as a function is, where another process could import it.
        module = sys.modules.get(self.__module__)
        if self.__module__ != "__main__" and getattr(module, self.__qualname__, None) is self:
            return str(self.__qualname__)
        return _restore, (self._op, self.__doc__)

    def __deepcopy__(self, memo: object) -> "UserOp":
        return self

    def __repr__(self) -> str:
        return f"<foretune op {self._op.name}{self.__signature__}>"


@overload
def elementwise(function: Expression, /, *, reference: Reference | None = None) -> UserOp: ...
@overload
def elementwise(*, reference: Reference | None = None) -> Callable[[Expression], UserOp]: ...
def elementwise(
    function: Expression | None = None, /, *, reference: Reference | None = None
) -> UserOp | Callable[[Expression], UserOp]:
    """Turn a function written with `foretune.math` into a tunable, differentiable op of the same name.

    A parameter is a scalar if its default is a number or it is annotated `float`. The others are tensors, which
    come first and broadcast. `reference` takes the same arguments by position and computes the op in torch, in
    any floating dtype; by default it is derived from the function.
    """
    if function is None:
        return functools.partial(elementwise, reference=reference)
    op = define(function, reference=reference)
    _publish(op)
    result = UserOp(op, function.__doc__)
    result.__module__, result.__qualname__ = function.__module__, getattr(function, "__qualname__", op.name)
    return result


def _publish(op: Elementwise) -> None:
    """Register `op` and its backward ops, in place of an earlier definition's."""
    backward = derive(op)
    for new in (op, *backward.ops):
        old = find_op(new.name)
        if old is not None and _origins.get(old) != op.name:
            owner = f"the op {_origins[old]}" if old in _origins else "a built-in op"
            raise DefinitionError(f'{op.name}: the name "{new.name}" belongs to {owner}; rename the function')
    for old in [old for old, origin in _origins.items() if origin == op.name]:
        unregister(old.name)
        del _origins[old]
    BACKWARDS[op] = backward
    for new in (op, *backward.ops):
        _origins[register(new)] = op.name


def _restore(op: Elementwise, doc: str | None) -> UserOp:
    if find_op(op.name) is None:
        _publish(op)
    else:
        # Loading a model must not take the name from the definition in force.
        BACKWARDS[op] = derive(op)
    return UserOp(op, doc)
