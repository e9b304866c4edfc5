"""How close to float64 an op's output must be."""

import torch
from torch import Tensor

from foretune.autotune.verify.tolerance import WithinBounds
from foretune.kernels.ops import Call, Op
from foretune.kernels.ops.pointwise import Elementwise

# The defaults of `torch.testing.assert_close`.
_RELATIVE = {torch.float16: 1e-3, torch.bfloat16: 1.6e-2, torch.float32: 1.3e-6}
_ABSOLUTE = 1e-5
_RELATIVE_NEAR_ZERO = 1e-5
_TIMES_TORCHS_ERROR = 4
_EPSILON = torch.finfo(torch.float32).eps


def expect(op: Op, call: Call) -> WithinBounds:
    """What `call` must give. Its tensors may have any layout."""
    dtype = call.tensors[0].dtype
    exact = _reference(op, call, torch.float64)
    answers = [exact, exact.to(dtype).double()]
    if not isinstance(op, Elementwise):
        return WithinBounds(tuple(answers), _accumulation_error(op, call, exact))
    allowance = _ABSOLUTE + _RELATIVE[dtype] * _finite(exact)
    if op.vetted and op.program.tensors == 1 and dtype == torch.float32:
        size = call.tensors[0].reshape(-1).abs()
        tight = torch.minimum(allowance, _RELATIVE_NEAR_ZERO * exact.abs())
        allowance = torch.where((size > 1e-30) & (size < 0.01), tight, allowance)
    if not op.vetted:
        # An expression is computed as it is written, so it may cancel or overflow as float32 does.
        single = _reference(op, call, torch.float32)
        answers.append(single.to(dtype).double())
        allowance = allowance + _TIMES_TORCHS_ERROR * _expression_error(op, call, exact, single)
    if any(bool(tensor.isinf().any()) for tensor in call.tensors):
        answers.append(_limit(op, call, exact))
    return WithinBounds(tuple(answers), allowance)


def _reference(op: Op, call: Call, dtype: torch.dtype) -> Tensor:
    tensors = (tensor.to(dtype) for tensor in call.tensors)
    return op.reference(*tensors, *call.scalars, *call.options).reshape(-1).double()


def _finite(error: Tensor) -> Tensor:
    return error.abs().nan_to_num(0.0, 0.0)


def _limit(op: Op, call: Call, exact: Tensor) -> Tensor:
    """The mathematical limit at an infinity, where torch may give NaN."""
    far = tuple(tensor.double().clamp(-1e100, 1e100) for tensor in call.tensors)
    limit = _reference(op, call._replace(tensors=far), torch.float64).to(call.tensors[0].dtype).double()
    return torch.where(exact.isnan(), limit, exact)


def _expression_error(op: Op, call: Call, exact: Tensor, single: Tensor) -> Tensor:
    """What float32 costs the expression at each element. One reading may be lucky, so there are several."""
    error = _finite(single - exact)
    for step in (-3, 2, 5):
        first, *rest = call.tensors
        nearby = call._replace(tensors=(first.float() * (1 + step * _EPSILON), *rest))
        error = torch.maximum(error, _finite(_reference(op, nearby, torch.float32) - exact))
    return error


def _accumulation_error(op: Op, call: Call, exact: Tensor) -> Tensor:
    """A few times torch's worst error, and no less than adding in float32 and rounding once can cost."""
    dtype = call.tensors[0].dtype
    if getattr(op, "combine", None) == "maximum":
        return torch.zeros_like(exact)
    rounding = torch.finfo(dtype).eps * _finite(exact).clamp(min=torch.finfo(dtype).tiny)
    # Torch accumulates the half types in float32 too, but many CPUs are slow at it.
    torchs = _finite(_reference(op, call, torch.float32) - exact).max()
    if exact.is_cuda and dtype != torch.float32:
        # A GPU's matrix units truncate as they add, for torch as for us, and float32 doesn't go through them.
        torchs = torch.maximum(torchs, (_finite(_reference(op, call, dtype) - exact) - rounding).max())
    terms = _reference(op, call._replace(tensors=tuple(x.abs() for x in call.tensors)), torch.float32)
    return torch.maximum(_TIMES_TORCHS_ERROR * torchs, 2 * _EPSILON * _finite(terms)) + rounding
