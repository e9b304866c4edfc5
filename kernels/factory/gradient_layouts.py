"""Giving a gradient the strides that torch's would have. Hooks see them, and later `view`s depend on them."""

import functools

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from foretune.kernels.ops.pointwise import Elementwise
from foretune.kernels.torch_internals import PLAIN_TYPES, is_intercepted, is_plain


def is_column_major(x: Tensor) -> bool:
    """Whether torch's products make the gradient of `x` column-major."""
    return bool(x.dim() == 2 and x.stride(0) == 1 and x.stride(1) == x.shape[0])


def lay_out(matrix: Tensor, column_major: bool) -> Tensor:
    """`matrix`, copied if it doesn't lie that way."""
    return matrix.t().contiguous().t() if column_major else matrix.contiguous()


def as_torch_lays_out(result: Tensor, op: Elementwise | None, grad: Tensor, operand: Tensor) -> Tensor:
    """The `result` of a backward op. Where its two tensors lie differently, our kernels follow `grad`."""
    if op is None or is_dynamo_compiling() or result.stride() == operand.stride():
        return result
    if type(result) not in PLAIN_TYPES or not is_plain(result) or is_intercepted() or not _follows_operand(op):
        return result
    arrangement = op.arrange((operand, grad), ())
    if arrangement is None or arrangement.out_strides == result.stride():
        return result
    return result.new_empty_strided(result.shape, arrangement.out_strides).copy_(result)


@functools.cache
def _follows_operand(op: Elementwise) -> bool:
    """Torch's backward kernels differ in this, so it is asked."""
    rows = torch.ones(2, 2, dtype=torch.float32, device="cpu")
    return op.reference(rows.t(), rows, *op.scalars).is_contiguous()
