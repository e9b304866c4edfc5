"""Ops that are written as an expression, and turning a Python function of `Value`s into one."""

import enum
import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from foretune.kernels.config import Shape
from foretune.kernels.errors import DefinitionError
from foretune.kernels.expression import Program, Term, Terms, Value, trace
from foretune.kernels.ops.base import Call, Op, Scalars

MAX_ARGUMENTS = 15
"""The most tensors, the most scalars and the most results that an op has."""

Expression = Callable[..., Terms]


class Accuracy(enum.Enum):
    """How exact an op's arithmetic must be, which decides the shortcuts that a backend may take."""

    OF_RESULT = "as good as the result's dtype: tests check such an op on every half-precision input"
    OF_FLOAT32 = "float32 in full, since a later step may magnify an error; a half result needs no subnormal steps"
    AS_WRITTEN = "each step as torch rounds it in float32, over the whole range"


@dataclass(frozen=True, eq=False)
class ExpressionOp(Op):
    """An op whose kernels are generated from `program`."""

    program: Program
    signature: inspect.Signature
    """The tensors, then the scalars, then `inplace` if torch's function has it."""
    scalars: Scalars = ()
    """The scalars' defaults, with which the op is tuned."""
    accuracy: Accuracy = Accuracy.AS_WRITTEN
    doc: str | None = None
    _unless_given: tuple[Any, ...] | None = field(init=False, repr=False)

    def __post_init__(self) -> None:
        scalars = list(self.signature.parameters.values())[self.tensor_count :]
        optional = all(parameter.default is not parameter.empty for parameter in scalars)
        object.__setattr__(self, "_unless_given", self.scalars if optional else None)

    @property
    def tensor_count(self) -> int:
        """How many tensors a call passes."""
        return self.program.tensors

    def bind(self, /, *args: Any, **kwargs: Any) -> Call:
        count, out = self.tensor_count, kwargs.pop("out", None)
        if not kwargs and len(args) == count and self._unless_given is not None:
            return Call(args, self._unless_given, (), out)
        try:
            bound = self.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.name}(): {error}") from None
        bound.apply_defaults()
        inplace = bool(bound.arguments.pop("inplace", False))
        values = tuple(bound.arguments.values())
        return Call(values[:count], values[count:], (), out, inplace)

    def schema(self) -> str:
        names = list(self.signature.parameters)
        scalars = [f"float {name}={x!r}" for name, x in zip(names[self.tensor_count :], self.scalars, strict=False)]
        return f"({', '.join([f'Tensor {name}' for name in names[: self.tensor_count]] + scalars)}) -> Tensor"

    def input_dtypes(self, dtype: torch.dtype, count: int) -> tuple[torch.dtype, ...]:
        if not self.program.input_types:
            return (dtype,) * count
        return tuple([stored_dtype(self.program.input_type(index), dtype) for index in range(count)])

    def express(self, call: Call) -> Any:
        if call.inplace or call.out is not None:
            raise DefinitionError(f"{self.name} can't take inplace=True or out= inside an op; use its result")
        if self.accepts and not any(isinstance(x, Value) for x in call.scalars) and not self.accepts(*call.scalars):
            raise DefinitionError(f"{self.name} isn't defined for {', '.join(map(str, call.scalars))}")
        arguments: tuple[Any, ...] = (*call.tensors, *call.scalars)
        results = self.program.apply(*arguments)
        return results if results[1:] else results[0]

    def flops(self, shape: Shape) -> int:
        return math.prod(shape) * sum(1 for step in self.program.steps if step.args)


def stored_dtype(kind: str, dtype: torch.dtype) -> torch.dtype:
    """The dtype of a tensor of this `Type`, in a call of `dtype`."""
    return {"data": dtype, "float32": torch.float32, "index": torch.int64}[kind]


class Definition(NamedTuple):
    """What a function says of its op."""

    name: str
    program: Program
    signature: inspect.Signature
    scalars: Scalars
    doc: str | None

    @property
    def tensor_names(self) -> list[str]:
        return list(self.signature.parameters)[: self.program.tensors]


def read_definition(function: Expression, reference: object = None) -> Definition:
    """Trace `function`, or raise a `DefinitionError`.

    A parameter is a scalar if it has a number as its default or is annotated `float`, `int` or `bool`. The others
    are tensors, and come first.
    """
    name = getattr(function, "__name__", "")
    if not (callable(function) and name.isidentifier() and name.isascii()):
        raise DefinitionError(f"an op is a function made by def, with an ASCII name, not {function!r:.60}")
    if not (reference is None or callable(reference)):
        raise DefinitionError(f"{name}: reference must be a function of tensors, not {reference!r:.60}")
    parameters = list(inspect.signature(function).parameters.values())
    tensors = _count_tensors(name, parameters)
    names = [parameter.name for parameter in parameters]
    positional = sum(parameter.kind != parameter.KEYWORD_ONLY for parameter in parameters)

    def call(*values: Term) -> Terms:
        returned = function(*values[:positional], **dict(zip(names[positional:], values[positional:], strict=True)))
        if isinstance(returned, tuple) and not 2 <= len(returned) <= MAX_ARGUMENTS:
            raise DefinitionError(f"return one value, or a tuple of 2 to {MAX_ARGUMENTS}, not of {len(returned)}")
        return returned

    try:
        program = trace(call, tensors, len(parameters) - tensors)
    except DefinitionError as error:
        raise DefinitionError(f"{name}: {error}") from error
    except (TypeError, AttributeError) as error:
        advice = "an op may use + - * / **, comparisons, & | ~ and the functions in foretune.math"
        raise DefinitionError(f"{name}: {(str(error) or repr(error)).splitlines()[0]} ({advice})") from error
    # A scalar with no default is tuned at 1, which is as fast as any other value.
    scalars = tuple(1.0 if p.default is p.empty else p.default for p in parameters[tensors:])
    signature = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])
    return Definition(name, program, signature, scalars, function.__doc__)


def backward_signature(forward: Definition, results: int, operands: list[str]) -> inspect.Signature:
    """A backward op takes the results' gradients, then the named tensors, then all of its op's scalars."""
    parameters = forward.signature.parameters
    stem = "grad"
    while any(name.startswith(stem) for name in parameters):
        stem = f"_{stem}"
    grads = [stem] if results == 1 else [f"{stem}{index}" for index in range(results)]
    tensors = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in (*grads, *operands)]
    return inspect.Signature(tensors + list(parameters.values())[forward.program.tensors :][: len(forward.scalars)])


def _count_tensors(name: str, parameters: list[inspect.Parameter]) -> int:
    is_scalar = []
    for parameter in parameters:
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise DefinitionError(f"{name}: name each argument; *args and **kwargs can't be traced")
        if parameter.name in ("out", "inplace"):
            raise DefinitionError(f'{name}: the argument name "{parameter.name}" is reserved; choose another')
        has_default = parameter.default is not parameter.empty
        if has_default and not isinstance(parameter.default, int | float):
            raise DefinitionError(f'{name}: the default of "{parameter.name}" must be a number, a Python int or float')
        is_scalar.append(has_default or parameter.annotation in (float, int, bool, "float", "int", "bool"))
    tensors = is_scalar.count(False)
    if tensors == 0 or any(is_scalar[:tensors]):
        raise DefinitionError(f"{name}: an op takes one or more tensors first, and then its scalars")
    if max(tensors, len(parameters) - tensors) > MAX_ARGUMENTS:
        raise DefinitionError(f"{name}: an op takes at most {MAX_ARGUMENTS} tensors and as many scalars")
    return tensors
