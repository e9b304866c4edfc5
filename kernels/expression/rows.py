"""Expressions that reduce along a row, which is the last axis of their broadcast arguments.

A reduction's value is the same for the whole row, and may be used like any other value. A kernel therefore goes
over a row in passes: each works out the reductions whose operands are known by then, and the last writes results.
"""

from collections.abc import Collection

import torch

from foretune.kernels.expression.program import Program, Step
from foretune.kernels.expression.value import REDUCTIONS, Term, Value, apply

ROW_KINDS = REDUCTIONS | {"columns", "column", "shift"}


def sum(x: Term) -> Value:
    """The sum of `x` along the row."""
    return apply("sum", x)


def mean(x: Term) -> Value:
    """The mean of `x` along the row."""
    return sum(x) / Value("columns")


def amax(x: Term) -> Value:
    """The maximum of `x` along the row, or NaN if any element is."""
    return apply("amax", x)


def column() -> Value:
    """An element's position in its row."""
    return Value("column")


def shift(x: Term) -> Value:
    """`x`, as an offset that is there only to keep rounding small. No result depends on it, so it has no gradient."""
    return apply("shift", x)


def uses_rows(program: Program) -> bool:
    return any(step.kind in ROW_KINDS for step in program.steps)


def varying_steps(program: Program, per_row: Collection[int] = ()) -> list[bool]:
    """Which steps differ along a row, given the tensors that don't. An index never does."""

    def varies(step: Step, operands: list[bool]) -> bool:
        if step.kind == "tensor":
            return step.number not in per_row and program.input_type(int(step.number)) != torch.int64
        return step.kind == "column" or (step.kind not in REDUCTIONS and any(operands))

    return program.each_step(varies)


def passes_before(program: Program) -> list[int]:
    """For each step, how many passes must have ended before its value is known."""
    return program.each_step(lambda step, operands: max(operands, default=0) + (step.kind in REDUCTIONS))


def per_row_results(program: Program) -> list[bool]:
    """Which results are one value for each row."""
    varies, passes = varying_steps(program), passes_before(program)
    return [not varies[position] and passes[position] > 0 for position in program.results]


def reduction_kind(program: Program, position: int) -> str:
    """`sum` or `amax`, or `shift` for a maximum that may drop a NaN, since the NaN has its own way to the results."""
    kind, users = program.steps[position].kind, {step.kind for step in program.steps if position in step.args}
    return "shift" if kind == "amax" and users == {"shift"} and position not in program.results else kind
