"""`@foretune.elementwise` and `@foretune.rowwise`: a user's function as an op."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, overload

from foretune.kernels.configs.migrate import users_name
from foretune.kernels.errors import DefinitionError
from foretune.kernels.expression import Program, Step
from foretune.kernels.factory import site_of
from foretune.kernels.ops import Op, find_op
from foretune.kernels.ops.base import Reference
from foretune.kernels.ops.elementwise_gradients import elementwise_op
from foretune.kernels.ops.expression_op import Definition, Expression, ExpressionOp, read_definition
from foretune.kernels.ops.registry import register, unregister
from foretune.kernels.ops.rowwise_gradients import rowwise_op
from foretune.kernels.torch_internals import never_compiled_alone

_BUILDERS: dict[str, Callable[[Definition, Reference | None], ExpressionOp]] = {
    "elementwise": elementwise_op,
    "rowwise": rowwise_op,
}
# The user's ops and their backward ops, each with the name of the function that it came from.
_origins: dict[Op, str] = {}


class UserOp:
    """Call it as its function is written, on tensors, with `out=` if you like."""

    def __init__(self, family: str, definition: Definition, reference: Reference | None) -> None:
        self._op = op = _BUILDERS[family](definition, reference)
        self._site, self._reference = site_of(op), reference
        self.__name__ = self.__qualname__ = op.name
        self.__doc__ = op.doc
        out = inspect.Parameter("out", inspect.Parameter.KEYWORD_ONLY, default=None)
        self.__signature__ = op.signature.replace(parameters=[*op.signature.parameters.values(), out])

    @never_compiled_alone
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._site.call(*self._op.bind(*args, **kwargs))

    def __reduce__(self) -> str | tuple[Any, ...]:
        # By name, as a function is, where another process could import it.
        module = sys.modules.get(self.__module__)
        if self.__module__ != "__main__" and getattr(module, self.__qualname__, None) is self:
            return str(self.__qualname__)
        op, program = self._op, self._op.program
        steps = tuple(map(tuple, program.steps))
        return _rebuild, (op.family, op.name, op.signature, op.scalars, op.doc, steps, program.results, self._reference)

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
    come first and broadcast. The function may call activations and other such ops, and may return a tuple.
    `reference` takes the same arguments by position and computes the op in torch, in
    any floating dtype; by default it is derived from the function.
    """
    if function is None:
        return functools.partial(elementwise, reference=reference)
    return _define("elementwise", function, reference)


@overload
def rowwise(function: Expression, /, *, reference: Reference | None = None) -> UserOp: ...
@overload
def rowwise(*, reference: Reference | None = None) -> Callable[[Expression], UserOp]: ...
def rowwise(
    function: Expression | None = None, /, *, reference: Reference | None = None
) -> UserOp | Callable[[Expression], UserOp]:
    """As `elementwise`, for a function that may also use `sum`, `mean` and `amax` of `foretune.math`.

    Those reduce along the last axis of the broadcast tensors, and their values can be used like any other.
    """
    if function is None:
        return functools.partial(rowwise, reference=reference)
    return _define("rowwise", function, reference)


def _define(family: str, function: Expression, reference: Reference | None) -> UserOp:
    result = UserOp(family, read_definition(function, reference), reference)
    _publish(result._op)
    result.__module__, result.__qualname__ = function.__module__, getattr(function, "__qualname__", result.__name__)
    return result


def _publish(op: Op) -> None:
    """Register `op` and its backward ops, in place of an earlier definition's."""
    assert op.rule is not None
    new_ops = (op, *op.rule.ops)
    for new in new_ops:
        old = find_op(new.name)
        if old and _origins.get(old) != op.name:
            owner = f"the op {_origins[old]}" if old in _origins else "a built-in op"
            cause = f'the name "{new.name}" is taken by {owner}'
            raise DefinitionError(f"{op.name}: {cause}; rename the function, as to my_{op.name}")
    for old in [old for old, origin in _origins.items() if origin == op.name]:
        unregister(old.name)
        del _origins[old]
    register(op)
    _origins.update(dict.fromkeys(new_ops, op.name))


def _rebuild(
    family: str,
    name: str,
    signature: inspect.Signature,
    scalars: tuple[float, ...],
    doc: str | None,
    steps: tuple[tuple[str, tuple[int, ...], float], ...],
    results: tuple[int, ...],
    reference: Reference | None,
) -> UserOp:
    """Pickles name this function, so its path and parameters can't change."""
    tensors = len(signature.parameters) - len(scalars)
    program = Program(tensors, len(scalars), tuple(Step(*step) for step in steps), results)
    result = UserOp(family, Definition(users_name(name), program, signature, scalars, doc), reference)
    # Loading a model must not take the name from the definition in force.
    if find_op(result._op.name) is None:
        with contextlib.suppress(DefinitionError):
            _publish(result._op)
    return result


def _restore(op: Any, doc: str | None) -> UserOp:
    """What the pickles of 0.1.0 name. There `autocasts` says whether the reference is the user's own."""
    reference = op.reference if op.autocasts else None
    return _rebuild("elementwise", op.name, op.signature, op.scalars, doc, op.program.steps, (-1,), reference)
