"""A language model's feed-forward block in three `triton.autotune` kernels. It knows nothing of Foretune.

    foretune tune --out tuned_configs -- python examples/triton_mlp.py
    FORETUNE_CONFIG_DIR=tuned_configs FORETUNE_MODE=strict foretune run -- python examples/triton_mlp.py

It needs a GPU. scripts/qualify_device.py measures its cold start and its step, with Foretune and without.
"""

import torch
import triton
import triton.language as tl

TILES = [
    triton.Config({"TILE_M": m, "TILE_N": n, "TILE_K": 64}, num_warps=warps, num_stages=stages)
    for m, n, warps in [(64, 64, 4), (64, 128, 4), (128, 128, 8), (128, 256, 8)]
    for stages in (3, 4)
]


@triton.autotune([triton.Config({}, num_warps=warps) for warps in (2, 4, 8, 16)], key=["WIDTH"])
@triton.jit
def rms_norm(x, weight, out, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)
    places = tl.program_id(0) * WIDTH + columns
    row = tl.load(x + places).to(tl.float32)
    scale = tl.rsqrt(tl.sum(row * row, 0) / WIDTH + 1e-6)
    tl.store(out + places, row * scale * tl.load(weight + columns))


@triton.autotune(TILES, key=["M", "N", "K"])
@triton.jit
def linear(x, weight, out, M, N, K, TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr):
    rows = (tl.program_id(0) * TILE_M + tl.arange(0, TILE_M))[:, None]
    columns = (tl.program_id(1) * TILE_N + tl.arange(0, TILE_N))[None, :]
    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    for start in range(0, K, TILE_K):  # K is a multiple of TILE_K.
        inner = start + tl.arange(0, TILE_K)
        left = tl.load(x + rows * K + inner[None, :], rows < M, 0.0)
        right = tl.load(weight + columns * K + inner[:, None], columns < N, 0.0)
        total = tl.dot(left, right, total)
    tl.store(out + rows * N + columns, total, (rows < M) & (columns < N))


@triton.autotune(
    [triton.Config({"BLOCK": block}, num_warps=warps) for block in (512, 1024, 2048) for warps in (4, 8)], key=["width"]
)
@triton.jit
def silu_and_mul(x, out, width, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(x + 2 * row * width + columns, columns < width).to(tl.float32)
    up = tl.load(x + (2 * row + 1) * width + columns, columns < width)
    tl.store(out + row * width + columns, gate * tl.sigmoid(gate) * up, columns < width)


def project(x, weight):
    (m, k), n = x.shape, len(weight)
    out = x.new_empty(m, n)
    linear[lambda meta: (triton.cdiv(m, meta["TILE_M"]), triton.cdiv(n, meta["TILE_N"]))](x, weight, out, m, n, k)
    return out


def feed_forward(x, scale, gate_and_up, down):
    (tokens, width), inner = x.shape, down.shape[1]
    normed, gated = torch.empty_like(x), x.new_empty(tokens, inner)
    rms_norm[(tokens,)](x, scale, normed, width)
    silu_and_mul[lambda meta: (tokens, triton.cdiv(inner, meta["BLOCK"]))](project(normed, gate_and_up), gated, inner)
    return project(gated, down)


def make_inputs():
    """TinyLlama's sizes on a GPU, and otherwise ones that suit an interpreter."""
    device, tokens, width, inner = ("cuda", 8192, 2048, 5632) if torch.cuda.is_available() else ("cpu", 2, 64, 64)
    torch.manual_seed(0)
    shapes = [(tokens, width), (width,), (2 * inner, width), (width, inner)]
    x, scale, *weights = (torch.randn(shape, dtype=torch.bfloat16, device=device) for shape in shapes)
    return x, scale, *(weight * weight.shape[1] ** -0.5 for weight in weights)


def make_step():
    inputs = make_inputs()
    return lambda: feed_forward(*inputs)


if __name__ == "__main__":
    print(f"The result's norm is {make_step()().float().norm():.5g}.")
