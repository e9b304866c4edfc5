"""Sums of one row, of which only the first is right for every block and size."""

import torch
import triton
import triton.language as tl


@triton.jit
def looping_sum(x, out, n, BLOCK: tl.constexpr):
    sums = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, n, BLOCK):
        i = start + tl.arange(0, BLOCK)
        sums += tl.load(x + i, i < n, other=0.0)
    tl.store(out, tl.sum(sums))


@triton.jit
def one_tile_sum(x, out, n, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    tl.store(out, tl.sum(tl.load(x + i, i < n, other=0.0)))


@triton.jit
def whole_tiles_sum(x, out, n, BLOCK: tl.constexpr):
    sums = tl.zeros((BLOCK,), tl.float32)
    for tile in range(n // BLOCK):
        sums += tl.load(x + tile * BLOCK + tl.arange(0, BLOCK))
    tl.store(out, tl.sum(sums))


def total(kernel, n, **options):
    """What `kernel` makes of `n` ones."""
    out = torch.empty(1)
    kernel[(1,)](torch.ones(n), out, n, **options)
    return out.item()


@triton.jit
def one_tile_max(x, out, n, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    tl.store(out, tl.max(tl.load(x + i, i < n, other=0.0)))


@triton.jit
def one_tile_shares(x, out, n, BLOCK: tl.constexpr):
    """Its outputs add up to 1, however many it loses."""
    i = tl.arange(0, BLOCK)
    row = tl.load(x + i, i < n, other=0.0)
    tl.store(out + i, row / tl.sum(row), i < n)


@triton.jit
def tile_a_row_sum(x, out, m, n, BLOCK: tl.constexpr):
    """With a loop over `m`, it is right only where `n <= m * BLOCK`."""
    sums = tl.zeros((BLOCK,), tl.float32)
    for tile in range(m):
        i = tile * BLOCK + tl.arange(0, BLOCK)
        sums += tl.load(x + i, i < n, other=0.0)
    tl.store(out, tl.sum(sums))
