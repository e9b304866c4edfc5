"""A fused mixture-of-experts layer with vLLM's and SGLang's knobs: align, two products, and a sum.

`BLOCK_SIZE_M` is both the kernel's tile and the multiple that each expert's rows are padded to, so the whole layer is
tuned, and not its launches.

python examples/triton_moe.py
foretune tune --import examples/triton_moe.py --op fused_moe --shape M=1..4096,K=4096,E=8,N=14336,top=2
foretune export --format vllm-moe --op fused_moe --out moe-configs
"""

import os

import torch

# Triton reads this when it is imported.
if __name__ == "__main__" and not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

import torch.nn.functional as F
import triton
import triton.language as tl

import foretune

# The 1,920 configs that vLLM's script times for each batch size.
SPACE = {
    "BLOCK_SIZE_M": [16, 32, 64, 128, 256],
    "BLOCK_SIZE_N": [32, 64, 128, 256],
    "BLOCK_SIZE_K": [64, 128, 256],
    "GROUP_SIZE_M": [1, 16, 32, 64],
    "num_warps": [4, 8],
    "num_stages": [2, 3, 4, 5],
}


@triton.jit
def expert_product(
    x,
    weights,
    out,
    slots,
    experts,
    pairs,
    pairs_per_row,
    blocks,
    N,
    K,
    BLOCK_SIZE_M: tl.constexpr,
    BLOCK_SIZE_N: tl.constexpr,
    BLOCK_SIZE_K: tl.constexpr,
    GROUP_SIZE_M: tl.constexpr,
):
    """For each pair of a token and an expert, `out[pair] = weights[expert] @ x[pair // pairs_per_row]`."""
    # Programs go down a group of blocks before they go across, so that they share weights in the cache.
    tiles = (N + BLOCK_SIZE_N - 1) // BLOCK_SIZE_N
    group, place = tl.program_id(0) // (GROUP_SIZE_M * tiles), tl.program_id(0) % (GROUP_SIZE_M * tiles)
    height = tl.minimum(blocks - group * GROUP_SIZE_M, GROUP_SIZE_M)
    block, tile = group * GROUP_SIZE_M + place % height, place // height
    expert = tl.load(experts + block)
    if expert >= 0:
        pair = tl.load(slots + block * BLOCK_SIZE_M + tl.arange(0, BLOCK_SIZE_M))[:, None]
        column = (tile * BLOCK_SIZE_N + tl.arange(0, BLOCK_SIZE_N))[None, :]
        total = tl.full((BLOCK_SIZE_M, BLOCK_SIZE_N), 0.0, tl.float32)
        for start in range(0, K, BLOCK_SIZE_K):
            k = start + tl.arange(0, BLOCK_SIZE_K)
            rows = tl.load(x + pair // pairs_per_row * K + k[None, :], (pair < pairs) & (k[None, :] < K), 0.0)
            weight = tl.load(weights + (expert * N + column) * K + k[:, None], (column < N) & (k[:, None] < K), 0.0)
            total = tl.dot(rows, weight, total, input_precision="ieee")
        tl.store(out + pair * N + column, total, (pair < pairs) & (column < N))


def align(chosen, experts, block):
    """Sort the pairs by expert, and pad each expert's to whole blocks. Gives each slot's pair, and each block's expert.

    Padding has a pair past the last, and a spare block the expert -1. Nothing here waits for the GPU.
    """
    pairs, device = chosen.numel(), chosen.device
    owners, order = chosen.flatten().long().sort(stable=True)
    firsts = torch.searchsorted(owners, torch.arange(experts + 1, device=device))
    padded = (firsts.diff() + block - 1) // block * block
    places = (padded.cumsum(0) - padded - firsts[:-1])[owners] + torch.arange(pairs, device=device)
    blocks = pairs // block + min(experts, pairs)
    slots = torch.full((blocks * block,), pairs, device=device).scatter_(0, places, order)
    return slots, torch.full((blocks,), -1, device=device).scatter_(0, places // block, owners)


def make_inputs(key, dtype, device):
    M, K, E, N = (key[name] for name in "MKEN")
    scores, chosen = torch.randn(M, E, device=device).softmax(1).topk(key["top"])
    return {
        "x": torch.randn(M, K, dtype=dtype, device=device),
        "w1": torch.randn(E, 2 * N, K, dtype=dtype, device=device).div_(K**0.5),
        "w2": torch.randn(E, K, N, dtype=dtype, device=device).div_(N**0.5),
        "scores": scores,
        "chosen": chosen.int(),
    }


def in_torch(x, w1, w2, scores, chosen):
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in range(len(w1)):
        token, place = (chosen == expert).nonzero(as_tuple=True)
        gate, up = (x[token] @ w1[expert].T).chunk(2, 1)
        out.index_add_(0, token, (F.silu(gate) * up) @ w2[expert].T * scores[token, place, None])
    return out.to(x.dtype)


@foretune.tunable(
    space=SPACE,
    key=["x[M, K]", "w2[E, K, N]", "chosen[M, top]"],
    probe=["M"],
    inputs=make_inputs,
    reference=in_torch,
    dtypes=["bfloat16"],
)
def fused_moe(
    x,
    w1,
    w2,
    scores,
    chosen,
    *,
    BLOCK_SIZE_M=64,
    BLOCK_SIZE_N=64,
    BLOCK_SIZE_K=64,
    GROUP_SIZE_M=1,
    num_warps=4,
    num_stages=3,
):
    """Each token's sum over its `chosen` experts, weighted by their `scores`. All tensors are contiguous."""
    slots, experts = align(chosen, len(w1), BLOCK_SIZE_M)

    def product(rows, weights, pairs_per_row):
        _, N, K = weights.shape
        out = rows.new_empty(chosen.numel(), N)
        expert_product[(len(experts) * triton.cdiv(N, BLOCK_SIZE_N),)](
            *(rows, weights, out, slots, experts, len(out), pairs_per_row, len(experts), N, K),
            *(BLOCK_SIZE_M, BLOCK_SIZE_N, BLOCK_SIZE_K, GROUP_SIZE_M),
            num_warps=num_warps,
            num_stages=num_stages,
        )
        return out

    gate, up = product(x, w1, chosen.shape[1]).chunk(2, 1)
    by_expert = product(F.silu(gate) * up, w2, 1).unflatten(0, chosen.shape)
    return (by_expert * scores[..., None]).sum(1).to(x.dtype)


if __name__ == "__main__":
    on_gpu = torch.cuda.is_available()
    if not on_gpu:
        print("There is no GPU, so this runs in Triton's interpreter, with the default config.")
    sizes = {"M": 37, "K": 96, "E": 4, "N": 80, "top": 2}
    arguments = make_inputs(sizes, torch.float32, "cuda" if on_gpu else "cpu")
    torch.testing.assert_close(fused_moe(**arguments), in_torch(**arguments), rtol=1e-4, atol=1e-4)
    print("The layer matches torch's.")
