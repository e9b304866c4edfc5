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
from foretune.kernels.ops.elementwise_gradients import elementwise_op
from foretune.kernels.ops.expression_op import Definition, Expression, read_definition
from foretune.kernels.ops.parameters import Parameters, Reference
from foretune.kernels.ops.registry import register, unregister
from foretune.kernels.ops.rowwise_gradients import rowwise_op
from foretune.kernels.torch_internals import never_compiled_alone

_BUILDERS = {"elementwise": elementwise_op, "rowwise": rowwise_op}
# The user's ops and their backward ops, each with the name of the function that it came from.
_origins: dict[Op, str] = {}


class UserOp:
    """Call it as its function is written, on tensors, with `out=` if you like."""

    def __init__(self, family: str, definition: Definition, reference: Reference | None) -> None:
        self._op = op = _BUILDERS[family](definition, reference)
        self._site, self._reference = site_of(op), reference
        self.__name__ = self.__qualname__ = op.name
        self.__doc__, self.__signature__ = op.doc, inspect.signature(op.bind)

    @never_compiled_alone
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._site.call(*self._op.bind(*args, **kwargs))

    def __reduce__(self) -> str | tuple[Any, ...]:
        # By name, as a function is, where another process could import it.
        module = sys.modules.get(self.__module__)
        if self.__module__ != "__main__" and getattr(module, self.__qualname__, None) is self:
            return str(self.__qualname__)
        op = self._op
        signature, steps, results = op.parameters.signature, tuple(map(tuple, op.program.steps)), op.program.results
        return _rebuild, (op.family, op.name, signature, op.scalars, op.doc, steps, results, self._reference)

    def __deepcopy__(self, memo: object) -> "UserOp":
        return self

    def __repr__(self) -> str:
        return f"<foretune op {self._op.name}{self.__signature__}>"


class _Decorator:
    """Turns a function written with `foretune.math` into a tunable, differentiable op of the same name.

    A parameter is a scalar if its default is a number or it is annotated `float`. The others are tensors, which come
    first and broadcast. The function may call activations and other such ops, and may return a tuple. A `rowwise`
    one may also use `sum`, `mean` and `amax` of `foretune.math`, which reduce along the last axis.

    `reference` takes the same arguments by position and computes the op in torch, in any floating dtype. By default
    it is derived from the function.
    """

    def __init__(self, family: str) -> None:
        self._family = family

    @overload
    def __call__(self, function: Expression, /, *, reference: Reference | None = None) -> UserOp: ...
    @overload
    def __call__(self, /, *, reference: Reference | None = None) -> Callable[[Expression], UserOp]: ...
    def __call__(self, function: Expression | None = None, /, *, reference: Reference | None = None) -> Any:
        if function is None:
            return functools.partial(self, reference=reference)
        made = UserOp(self._family, read_definition(function, reference), reference)
        _publish(made._op)
        made.__module__, made.__qualname__ = function.__module__, getattr(function, "__qualname__", made.__name__)
        return made


elementwise, rowwise = _Decorator("elementwise"), _Decorator("rowwise")


def _publish(op: Op) -> None:
    """Register `op` and its backward ops, in place of an earlier definition's."""
    assert op.backward is not None
    new_ops = (op, *op.backward.ops)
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
    names, tensors = list(signature.parameters), len(signature.parameters) - len(scalars)
    parameters = Parameters(signature, dict(zip(names[tensors:], scalars, strict=True)), names[:tensors])
    program = Program(tensors, len(scalars), tuple(Step(*step) for step in steps), results)
    result = UserOp(family, Definition(users_name(name), parameters, program, doc), reference)
    # Loading a model must not take the name from the definition in force.
    if find_op(result._op.name) is None:
        with contextlib.suppress(DefinitionError):
            _publish(result._op)
    return result
