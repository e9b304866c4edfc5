"""The built-in row-wise ops, each as an expression."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch.nn.functional as F

from foretune.kernels.expression import Value, rows
from foretune.kernels.expression.functions import exp, log, rsqrt, where
from foretune.kernels.expression.program import Type
from foretune.kernels.expression.rows import amax, column, mean, shift
from foretune.kernels.expression.value import at_least
from foretune.kernels.ops import row_calls as calls
from foretune.kernels.ops.base import Reference
from foretune.kernels.ops.expression_op import Accuracy, Expression, read_definition
from foretune.kernels.ops.references import torchs
from foretune.kernels.ops.registry import register
from foretune.kernels.ops.rowwise import MOST_COLUMNS, Extent, Rowwise
from foretune.kernels.ops.rowwise_gradients import FromResult, RowwiseRule

_ELEMENT, _ROW, _COLUMN = Extent.ELEMENT, Extent.ROW, Extent.COLUMN


def _built_in(
    kind: type[Rowwise],
    reference: Reference,
    extents: tuple[Extent, ...],
    along_last_axis: Reference | None = None,
    *,
    absent: dict[int, float] | None = None,
    from_result: FromResult | None = None,
    rule: type[RowwiseRule] = RowwiseRule,
    types: tuple[tuple[Type, ...], tuple[Type, ...]] = ((), ()),
    **fields: Any,
) -> Callable[[Expression], Rowwise]:
    def define(function: Expression) -> Rowwise:
        definition = read_definition(function)
        program = replace(definition.program, input_types=types[0], result_types=types[1])
        definition = definition._replace(program=program)
        backward = rule(definition, extents, Accuracy.OF_FLOAT32, along_last_axis, absent, from_result)
        shared: dict[str, Any] = {"extents": extents, "absent": absent or {}, "keeps_order": False} | fields
        name, _, signature, scalars, doc = definition
        op = kind(name, reference, program, signature, scalars, Accuracy.OF_RESULT, doc, rule=backward, **shared)
        return register(op)

    return define


@_built_in(calls.Softmax, torchs(F, "softmax"), (_ELEMENT,), from_result=FromResult(0, log, is_normalised=True))
def softmax(input: Value) -> Value:
    e = exp(input - shift(amax(input)))
    return e * (1 / rows.sum(e))


@_built_in(calls.Softmax, torchs(F, "log_softmax"), (_ELEMENT,), from_result=FromResult(0, is_normalised=True))
def log_softmax(input: Value) -> Value:
    x = input - shift(amax(input))
    return x - log(rows.sum(exp(x)))


@_built_in(
    calls.LayerNorm,
    calls.norm_reference(calls.layer_norm, 3),
    (_ELEMENT, _COLUMN, _COLUMN),
    calls.along_last_axis(calls.layer_norm),
    absent={1: 1.0, 2: 0.0},
)
def layer_norm(input: Value, weight: Value, bias: Value, eps: float = 1e-5) -> Value:
    # Where the mean is far larger than the deviation, its rounding matters. The second mean takes that out.
    x = input - shift(mean(input))
    rest = mean(x)
    scale = rsqrt(at_least(mean(x * x) - rest * rest, 0) + eps)
    return (x * scale - rest * scale) * weight + bias


@_built_in(
    calls.RmsNorm,
    calls.norm_reference(calls.rms_norm, 2),
    (_ELEMENT, _COLUMN),
    calls.along_last_axis(calls.rms_norm),
    absent={1: 1.0},
    keeps_order=True,
)
def rms_norm(input: Value, weight: Value, eps: float = 1e-6) -> Value:
    return input * rsqrt(mean(input * input) + eps) * weight


@_built_in(
    calls.AddRmsNorm,
    calls.norm_reference(calls.add_rms_norm, 3),
    (_ELEMENT, _ELEMENT, _COLUMN),
    lambda total, _, weight, eps: (calls.rms_norm(total, weight, calls.LAST_AXIS, eps), total.view_as(total)),
    absent={2: 1.0},
    from_result=FromResult(1, merged=(1,)),
    keeps_order=True,
)
def add_rms_norm(input: Value, residual: Value, weight: Value, eps: float = 1e-6) -> tuple[Value, Value]:
    total = input + residual
    return rms_norm.program.apply(total, weight, eps)[0], total


@_built_in(
    calls.CrossEntropy,
    calls.cross_entropy,
    (_ELEMENT, _ROW),
    calls.losses_by_row,
    rule=calls.CrossEntropyRule,
    types=(("data", "index"), ("float32",)),
    accepts=lambda ignore_index: type(ignore_index) is int and abs(ignore_index) < MOST_COLUMNS,
)
def cross_entropy(input: Value, target: Value, ignore_index: float = -100) -> Value:
    x = input - shift(amax(input))
    # The target is compared with positions and is never an address, so no value of it reaches outside the row.
    loss = log(rows.sum(exp(x))) - rows.sum(where(column() == target, x, 0))
    return where(target == ignore_index, 0, where((target >= 0) & (target < Value("columns")), loss, math.nan))
