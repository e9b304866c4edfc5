"""What the families' rules for right results share. A kernel is judged by torch's reference in float64."""

from typing import NamedTuple

import torch
from torch import Tensor

from foretune.kernels.ops.geometry import Tensors, as_tuple
from foretune.kernels.ops.parameters import Call, Reference

# The defaults of `torch.testing.assert_close`.
_RELATIVE = {torch.float16: 1e-3, torch.bfloat16: 1.6e-2, torch.float32: 1.3e-6}
_ABSOLUTE = 1e-5
_TIMES_TORCHS_ERROR = 4
_EPSILON = torch.finfo(torch.float32).eps


class Answers(NamedTuple):
    """Flat float64 `values` of one result, the exact ones first. An element is right within `allowance` of any."""

    values: Tensors
    allowance: Tensor


def computed_in(reference: Reference, call: Call, dtype: torch.dtype, is_flat: bool = True) -> Tensors:
    """The reference's results on inputs converted to `dtype`, as float64."""
    tensors = (x.to(dtype) if x.is_floating_point() else x for x in call.tensors)
    results = as_tuple(reference(*tensors, *call.scalars, *call.options))
    return tuple(y.reshape(-1 if is_flat else y.shape).double() for y in results)


def finite(error: Tensor) -> Tensor:
    return error.abs().nan_to_num(0.0, 0.0)


def close_to(exact: Tensor, dtype: torch.dtype) -> Answers:
    """Within the dtype's usual tolerance."""
    return Answers((exact, exact.to(dtype).double()), _ABSOLUTE + _RELATIVE[dtype] * finite(exact))


def _in_float32(reference: Reference, call: Call) -> list[Tensors]:
    """Torch's results in float32, and then those of inputs a few roundings away, since one reading may be lucky."""
    first, *rest = call.tensors
    nearby = [call._replace(tensors=(first.float() * (1 + step * _EPSILON), *rest)) for step in (0, -3, 2, 5)]
    return [computed_in(reference, each, torch.float32) for each in nearby]


def as_float32_computes(reference: Reference, call: Call, exacts: Tensors) -> list[Answers]:
    """`close_to`, and a few times what float32 costs torch at each element: an expression may cancel or overflow."""
    first, found = call.tensors[0], []
    for exact, *singles in zip(exacts, *_in_float32(reference, call), strict=True):
        values, allowance = close_to(exact, first.dtype)
        error = finite(torch.stack(singles) - exact).amax(0)
        found.append(Answers((*values, singles[0].to(first.dtype).double()), allowance + _TIMES_TORCHS_ERROR * error))
    return found


def as_float32_adds(reference: Reference, call: Call) -> Answers:
    """A few times torch's worst error, and no less than adding in float32 and rounding once can cost."""
    dtype, (exact,) = call.tensors[0].dtype, computed_in(reference, call, torch.float64)
    rounding = torch.finfo(dtype).eps * finite(exact).clamp(min=torch.finfo(dtype).tiny)
    # Torch accumulates the half types in float32 too, but many CPUs are slow at it.
    torchs = finite(computed_in(reference, call, torch.float32)[0] - exact).max()
    if exact.is_cuda and dtype != torch.float32:
        # A GPU's matrix units truncate as they add, for torch as for us, and float32 doesn't go through them.
        torchs = torch.maximum(torchs, (finite(computed_in(reference, call, dtype)[0] - exact) - rounding).max())
    (terms,) = computed_in(reference, call._replace(tensors=tuple(x.abs() for x in call.tensors)), torch.float32)
    allowance = torch.maximum(_TIMES_TORCHS_ERROR * torchs, 2 * _EPSILON * finite(terms)) + rounding
    return Answers((exact, exact.to(dtype).double()), allowance)


def as_float32_reduces(reference: Reference, call: Call) -> list[Answers]:
    """A few times torch's worst error in float32, and a few roundings at the size of a row's largest element.

    There is no absolute part, which would pass any softmax over a long row.
    """
    dtype, exacts, found = call.tensors[0].dtype, computed_in(reference, call, torch.float64, is_flat=False), []
    for shaped, *singles in zip(exacts, *_in_float32(reference, call), strict=True):
        exact = shaped.reshape(-1)
        sizes = finite(exact).view(-1, shaped.shape[-1] if shaped.dim() else 1)
        own = _RELATIVE[dtype] * sizes + 2 * _TIMES_TORCHS_ERROR * _EPSILON * sizes.amax(1, keepdim=True)
        spacing = torch.finfo(dtype).tiny * (torch.finfo(dtype).eps if dtype == torch.float16 else 1)
        allowance = own.view(-1) + _TIMES_TORCHS_ERROR * max(float(finite(y - exact).max()) for y in singles) + spacing
        found.append(Answers((exact, exact.to(dtype).double()), allowance))
    return found
