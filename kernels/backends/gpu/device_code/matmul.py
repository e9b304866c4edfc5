# mypy: ignore-errors
"""`x[m, k] @ weight[n, k].T + bias[n]`, with one tile of the output per block.

`k` and `n` arrive as counts of vectors, and multiplying them here shows the compiler that they divide.
"""

import triton
import triton.language as tl

# Blocks go down this many rows of tiles before they move right, so that those running together share inputs in L2.
BAND = tl.constexpr(8)


@triton.jit
def tiled_product(
    out, x, weight, bias, first_block, bias_length, m, k_vectors, n_vectors,
    TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr, K_WIDTH: tl.constexpr, N_WIDTH: tl.constexpr,
):  # fmt: skip
    k = k_vectors * K_WIDTH
    n = n_vectors * N_WIDTH
    block = first_block + tl.program_id(0)
    per_band = BAND * ((n + (TILE_N - 1)) // TILE_N)
    top = block // per_band * BAND
    height = tl.minimum((m + (TILE_M - 1)) // TILE_M - top, BAND)
    rows = (top + block % per_band % height) * TILE_M + tl.arange(0, TILE_M)
    columns = block % per_band // height * TILE_N + tl.arange(0, TILE_N)
    has_row = (rows < m)[:, None]
    has_column = (columns < n)[None, :]

    depth = tl.arange(0, TILE_K)
    left = x + (rows[:, None] * k + depth[None, :])
    right = weight + (columns[None, :] * k + depth[:, None])
    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    # If the loop might not run, ptxas makes each of Hopper's matrix instructions wait for the one before.
    tl.assume(k_vectors > 0)
    for vector in range(0, k_vectors, TILE_K // K_WIDTH):
        remaining = tl.minimum(k_vectors - vector, TILE_K // K_WIDTH).to(tl.int32) * K_WIDTH
        a = tl.load(left, has_row & (depth[None, :] < remaining), 0.0)
        b = tl.load(right, has_column & (depth[:, None] < remaining), 0.0)
        # Left to itself, Triton rounds float32 operands to TF32.
        total = tl.dot(a, b, total, input_precision="ieee")
        left += TILE_K
        right += TILE_K
    total += tl.load(bias + columns, columns < bias_length, 0.0).to(tl.float32)[None, :]
    tl.store(out + (rows[:, None] * n + columns[None, :]), total, has_row & has_column)
