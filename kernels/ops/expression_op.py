"""Ops that are written as an expression, and turning a Python function of `Value`s into one."""

import enum
import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from foretune.kernels.config import Shape
from foretune.kernels.errors import DefinitionError
from foretune.kernels.expression import Program, Terms, Value, trace
from foretune.kernels.ops.base import Op
from foretune.kernels.ops.parameters import Call, Parameters

MAX_ARGUMENTS = 15
"""The most tensors, the most scalars and the most results that an op has."""

Expression = Callable[..., Terms]


class Accuracy(enum.Enum):
    """How exact an op's arithmetic must be, which decides the shortcuts that a backend may take."""

    OF_RESULT = "as good as the result's dtype: tests check such an op on every half-precision input"
    OF_FLOAT32 = "float32 in full, since a later step may magnify an error; a half result needs no subnormal steps"
    AS_WRITTEN = "each step as torch rounds it in float32, over the whole range"


@dataclass(eq=False)
class ExpressionOp(Op):
    """An op whose kernels are generated from `program`."""

    program: Program
    accuracy: Accuracy = Accuracy.AS_WRITTEN

    def input_dtypes(self, dtype: torch.dtype, count: int) -> tuple[torch.dtype, ...]:
        return tuple([self.program.input_type(index) or dtype for index in range(count)])

    def express(self, call: Call) -> Any:
        if call.options or len(call.tensors) != self.program.tensors:
            return super().express(call)
        if call.inplace or call.out is not None:
            raise DefinitionError(f"{self.name} can't take inplace=True or out= inside an op; use its result")
        if self.accepts and not any(isinstance(x, Value) for x in call.scalars) and not self.accepts(*call.scalars):
            raise DefinitionError(f"{self.name} isn't defined for {', '.join(map(str, call.scalars))}")
        results = self.program.apply(*call.tensors, *call.scalars)  # type: ignore[arg-type]
        return results if results[1:] else results[0]

    def flops(self, shape: Shape) -> int:
        return math.prod(shape) * sum(1 for step in self.program.steps if step.args)


class Definition(NamedTuple):
    """What a function says of its op."""

    name: str
    parameters: Parameters
    program: Program
    doc: str | None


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
    parameters = _read_parameters(name, list(inspect.signature(function).parameters.values()))
    try:
        return Definition(name, parameters, traced(function, parameters), function.__doc__)
    except DefinitionError as error:
        raise DefinitionError(f"{name}: {error}") from error
    except (TypeError, AttributeError) as error:
        advice = "an op may use + - * / **, comparisons, & | ~ and the functions in foretune.math"
        raise DefinitionError(f"{name}: {(str(error) or repr(error)).splitlines()[0]} ({advice})") from error


def traced(function: Expression, parameters: Parameters) -> Program:
    """The program of a function that has these parameters. It gets None for each option."""

    def call(*values: Value) -> Terms:
        args, kwargs = parameters.arguments(*values, *[None] * len(parameters.options), ())
        returned = function(*args, **kwargs)
        if isinstance(returned, tuple) and not 2 <= len(returned) <= MAX_ARGUMENTS:
            raise DefinitionError(f"return one value, or a tuple of 2 to {MAX_ARGUMENTS}, not of {len(returned)}")
        return returned

    return trace(call, len(parameters.tensors), len(parameters.scalars))


def _read_parameters(name: str, parameters: list[inspect.Parameter]) -> Parameters:
    scalars = {}
    for parameter in parameters:
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise DefinitionError(f"{name}: name each argument; *args and **kwargs can't be traced")
        if parameter.name in ("out", "inplace"):
            raise DefinitionError(f'{name}: the argument name "{parameter.name}" is reserved; choose another')
        if isinstance(parameter.default, int | float):
            scalars[parameter.name] = parameter.default
        elif parameter.default is not parameter.empty:
            raise DefinitionError(f'{name}: the default of "{parameter.name}" must be a number, a Python int or float')
        elif parameter.annotation in (float, int, bool, "float", "int", "bool"):
            scalars[parameter.name] = 1.0  # It is tuned at 1, which is as fast as any other value.
    tensors = [parameter.name for parameter in parameters[: len(parameters) - len(scalars)]]
    if not tensors or scalars.keys() & tensors:
        raise DefinitionError(f"{name}: an op takes one or more tensors first, and then its scalars")
    if max(len(tensors), len(scalars)) > MAX_ARGUMENTS:
        raise DefinitionError(f"{name}: an op takes at most {MAX_ARGUMENTS} tensors and as many scalars")
    return Parameters(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]), scalars, tensors)


def gradient_names(forward: ExpressionOp) -> list[str]:
    """What a backward op calls the gradients of the results."""
    stem, results = "grad", len(forward.program.results)
    while any(name.startswith(stem) for name in forward.parameters.signature.parameters):
        stem = f"_{stem}"
    return [stem] if results == 1 else [f"{stem}{index}" for index in range(results)]


def backward_parameters(forward: ExpressionOp, tensors: Sequence[str]) -> Parameters:
    """A backward op takes these tensors, and then all of its op's scalars."""
    scalars = forward.parameters.scalars
    every = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in tensors]
    every += [inspect.Parameter(x, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=scalars[x]) for x in scalars]
    return Parameters(inspect.Signature(every), scalars, tensors)
