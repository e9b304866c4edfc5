# mypy: ignore-errors
"""Elementwise kernels with several results. `compute(arguments, first, lanes, mask)` stores them itself."""

import triton
import triton.language as tl

# Generated code locates and reads its operands with these.
from foretune.kernels.backends.gpu.device_code.elementwise import divide, groups, read  # noqa: F401


@triton.jit
def each_block(compute, arguments, count, BLOCK: tl.constexpr):
    first = tl.program_id(0).to(tl.int64) * BLOCK
    lanes = tl.arange(0, BLOCK)
    # A mask against an arbitrary count splits every vector into single loads, so only the last block has one.
    if first + BLOCK <= count:
        compute(arguments, first, lanes, None)
    else:
        compute(arguments, first, lanes, lanes < (count - first).to(tl.int32))
