"""`Program`: an expression as a flat list of steps, which backends walk."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias, TypeVar

import torch

from foretune.kernels.expression.value import Term, Value, as_number

T = TypeVar("T")

Terms: TypeAlias = "Term | tuple[Term, ...]"


class Step(NamedTuple):
    """One primitive. `args` are positions of earlier steps; see `Value` for the other fields."""

    kind: str
    args: tuple[int, ...]
    number: float


@dataclass(frozen=True)
class Program:
    """Steps in order of evaluation, each distinct one once.

    The kinds of step are
    - leaves: `tensor` and `scalar` (an argument, by position among its kind), `constant`;
    - arithmetic: `add`, `sub`, `mul`, `div`, `neg`, `abs`, `sqrt`, `at_least`, `at_most`;
    - conditions: `lt`, `le`, `eq`, `and`, `or`, `not`, consumed by `where`;
    - functions: `exp`, `expm1`, `log`, `log1p`, `erf`, `tanh`, `sigmoid`, `normal_cdf`;
    - along a row: the reductions `sum` and `amax`, the leaves `columns` and `column`, and `shift`. See `rows.py`.
    """

    tensors: int
    scalars: int
    steps: tuple[Step, ...]
    results: tuple[int, ...] = (-1,)
    """The positions of the steps that are the results."""
    input_types: tuple[torch.dtype | None, ...] = ()
    result_types: tuple[torch.dtype | None, ...] = ()
    """How each is stored: in float32, in int64, or by default in the call's dtype. In a kernel all are float32."""

    def input_type(self, position: int) -> torch.dtype | None:
        return self.input_types[position] if position < len(self.input_types) else None

    def result_type(self, position: int) -> torch.dtype | None:
        return self.result_types[position] if position < len(self.result_types) else None

    @functools.cached_property
    def reads(self) -> tuple[int, ...]:
        """The tensors on which a result depends."""
        return tuple(sorted(int(step.number) for step in self.steps if step.kind == "tensor"))

    def each_step(self, compute: Callable[[Step, list[T]], T]) -> list[T]:
        """What `compute(step, operands)` gives for every step."""
        values: list[T] = []
        for step in self.steps:
            values.append(compute(step, [values[index] for index in step.args]))
        return values

    def evaluate(self, compute: Callable[[Step, list[T]], T]) -> tuple[T, ...]:
        """What `compute(step, operands)` gives for the results."""
        values = self.each_step(compute)
        return tuple(values[position] for position in self.results)

    def values(self, *arguments: Term) -> list[Value]:
        """Every step as an expression of other values: the program's tensors, and then its scalars."""

        def rebuild(step: Step, operands: list[Value]) -> Value:
            if step.kind in ("tensor", "scalar"):
                return as_number(arguments[int(step.number) + (self.tensors if step.kind == "scalar" else 0)])
            return Value(step.kind, tuple(operands), step.number)

        return self.each_step(rebuild)

    def apply(self, *arguments: Term) -> tuple[Value, ...]:
        """The results as expressions of other values."""
        values = self.values(*arguments)
        return tuple(values[position] for position in self.results)

    def with_inputs(self, given: Sequence[int], absent: Mapping[int, float]) -> Program:
        """The program as a function of the `given` tensors. The others have their `absent` values, or else 0."""

        def of_given(*values: Value) -> tuple[Value, ...]:
            tensors: dict[int, Term] = {**absent, **dict(zip(given, values, strict=False))}
            return self.apply(*(tensors.get(position, 0) for position in range(self.tensors)), *values[len(given) :])

        types = tuple(map(self.input_type, given))
        return replace(trace(of_given, len(given), self.scalars), input_types=types, result_types=self.result_types)

    def rewrite(self, rules: Mapping[str, Callable[..., Value]]) -> Program:
        """The program with each step of a kind in `rules` replaced by `rule(*operands)`.

        What a rule returns is not rewritten again.
        """

        def rebuild(step: Step, operands: list[Value]) -> Value:
            if step.kind in rules:
                return rules[step.kind](*operands)
            return Value(step.kind, tuple(operands), step.number)

        steps, results = _flatten(self.evaluate(rebuild))
        return replace(self, steps=steps, results=results)


def trace(function: Callable[..., Terms], tensors: int, scalars: int = 0) -> Program:
    """The program of `function(*tensors, *scalars)`, which returns a value or a tuple of them."""
    arguments = [Value("tensor", number=index) for index in range(tensors)]
    arguments += [Value("scalar", number=index) for index in range(scalars)]
    returned = function(*arguments)
    results = returned if isinstance(returned, tuple) else (returned,)
    return Program(tensors, scalars, *_flatten(tuple(map(as_number, results))))


def _flatten(results: Sequence[Value]) -> tuple[tuple[Step, ...], tuple[int, ...]]:
    steps: list[Step] = []
    by_content: dict[tuple[str, Sequence[int], str], int] = {}
    by_identity: dict[int, int] = {}
    pending = list(reversed(results))  # An explicit stack, since a loop in a user's function can nest deeply.
    while pending:
        value = pending[-1]
        missing = [arg for arg in value.args if id(arg) not in by_identity]
        if missing:
            pending.extend(reversed(missing))
            continue
        step = Step(value.kind, tuple(by_identity[id(arg)] for arg in value.args), value.number)
        # By its text, a number tells -0.0 from 0.0 and finds NaN equal to itself.
        position = by_content.setdefault((step.kind, step.args, repr(step.number)), len(steps))
        if position == len(steps):
            steps.append(step)
        by_identity[id(pending.pop())] = position
    return tuple(steps), tuple(by_identity[id(result)] for result in results)
