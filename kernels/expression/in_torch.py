"""An expression evaluated by torch, which is the reference of an op that names none."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

from foretune.kernels.expression.program import Program
from foretune.kernels.expression.rows import per_row_results
from foretune.kernels.expression.value import REDUCTIONS

_LARGEST_FLOAT32 = torch.finfo(torch.float32).max

_SAME_NAMES = (
    *("add", "sub", "mul", "div", "neg", "abs", "sqrt", "lt", "le", "eq", "where"),
    *("exp", "expm1", "log", "log1p", "erf", "tanh", "sigmoid"),
)
_PRIMITIVES: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in _SAME_NAMES},
    "and": torch.logical_and,
    "or": torch.logical_or,
    "not": torch.logical_not,
    "normal_cdf": torch.special.ndtr,
    "shift": torch.detach,
}


def evaluate_in_torch(program: Program, *arguments: Any) -> Any:
    """`program` of its tensors and then its scalars, with torch's broadcasting and type promotion.

    Like a kernel, it computes half types in float32 and rounds once.
    """
    tensors = [x for x in arguments[: program.tensors] if not isinstance(x, int | float)]
    if not tensors or not all(torch.overrides.is_tensor_like(x) for x in tensors):
        raise TypeError(f"expected tensors, not {', '.join(type(x).__name__ for x in arguments)}")
    dtype, wide, device = _traced_types(tensors) if any(isinstance(x, Proxy) for x in arguments) else _types(tensors)

    def widen(x: Any) -> Any:
        if isinstance(x, Tensor | Proxy):
            return x.to(wide)
        if isinstance(x, int | float) and abs(x) > _LARGEST_FLOAT32:
            # `full` refuses a number that arithmetic, and a kernel, would round.
            return torch.ones((), dtype=wide, device=device) * float(x)
        return torch.full((), x, dtype=wide, device=device)

    whole: list[Tensor] = []

    def spread(x: Tensor) -> Tensor:
        if not whole:
            # Stand-ins with the tensors' shapes, since `broadcast_tensors` refuses a batch of gradients.
            zero = widen(0)
            whole.append(torch.broadcast_tensors(*[zero.expand_as(each) for each in tensors])[0])
        return x.expand_as(whole[0])

    results: list[Tensor] = []
    # The tensors whose shapes a step is sure to have broadcast with, since some tracers can't compare shapes.
    covered: list[set[int]] = []
    for kind, positions, number in program.steps:
        operands = [results[position] for position in positions]
        inherited = [] if kind in REDUCTIONS else [index for position in positions for index in covered[position]]
        covered.append({int(number)} if kind == "tensor" else set(inherited))
        if kind == "tensor":
            results.append(widen(arguments[int(number)]))
        elif kind == "scalar":
            results.append(widen(arguments[program.tensors + int(number)]))
        elif kind == "constant":
            results.append(widen(number))
        elif kind in ("at_least", "at_most"):
            results.append(_bound(kind, operands[0], operands[1], tie=number))
        elif kind in REDUCTIONS:
            results.append(getattr(spread(operands[0]), kind)(-1, keepdim=True))
        elif kind == "columns":
            results.append(widen(1) * spread(tensors[0]).size(-1))
        elif kind == "column":
            results.append(torch.arange(spread(tensors[0]).size(-1), dtype=wide, device=device))
        else:
            results.append(_PRIMITIVES[kind](*operands))
    returned = []
    for index, (position, is_per_row) in enumerate(zip(program.results, per_row_results(program), strict=True)):
        result, stored = results[position], dtype if program.result_type(index) is None else wide
        # A result is new memory of the full shape, even if the expression ignores or just returns an argument.
        is_partial = not is_per_row and len(covered[position]) < program.tensors
        is_shared = program.steps[position].kind == "tensor" or position in program.results[:index]
        result = spread(result) if is_partial else result
        returned.append(result.to(stored, copy=True) if is_partial or is_shared else result.to(stored))
    return tuple(returned) if len(returned) > 1 else returned[0]


def _types(tensors: list[Tensor]) -> tuple[torch.dtype, torch.dtype, torch.device]:
    """The result's dtype, the one to compute in, and the device."""
    dtype = _result_dtype(tensors)
    return dtype, torch.promote_types(dtype, torch.float32), _leading(tensors)[0].device


def _traced_types(tensors: list[Any]) -> tuple[Any, Any, Any]:
    """`_types` as steps of an fx graph, which learns its dtypes only when it runs: torch promotes empty tensors."""
    like = functools.reduce(torch.add, [x.new_zeros((0,) * x.dim()) for x in tensors]) * 1.0
    return like.dtype, (like.new_empty(0) + like.new_empty(0, dtype=torch.float32)).dtype, like.device


def _leading(tensors: list[Tensor]) -> list[Tensor]:
    return [x for x in tensors if x.dim() > 0] or tensors


def _result_dtype(tensors: list[Tensor]) -> torch.dtype:
    """As in torch, a tensor with no axes can make the result floating or complex, but not wider."""
    inexact = [x for x in tensors if x.is_floating_point() or x.is_complex()]
    if not inexact:
        return torch.get_default_dtype()
    dtype = functools.reduce(torch.promote_types, [x.dtype for x in _leading(inexact)])
    return torch.promote_types(dtype, torch.complex64) if any(x.is_complex() for x in inexact) else dtype


def _bound(kind: str, x: Tensor, bound: Tensor, tie: float) -> Tensor:
    beyond = x < bound if kind == "at_least" else x > bound
    result = torch.where(beyond, bound, x)
    if tie == 1:
        return result
    # The same value either way: this only steers the gradient at the kink.
    return torch.where(x == bound, bound if tie == 0 else torch.maximum(x, bound), result)
