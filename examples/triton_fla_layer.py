"""A training step of a flash-linear-attention layer. It needs a GPU and `pip install fla-core`.

foretune tune --out tuned_configs -- python examples/triton_fla_layer.py
python scripts/qualify_device.py --out results --program examples/triton_fla_layer.py
"""

import sys

import torch

BATCH, LENGTH, HEADS, HEAD_SIZE = 8, 4096, 16, 128
WIDTH = HEADS * HEAD_SIZE


def make_step():
    from fla.ops.delta_rule import chunk_delta_rule

    torch.manual_seed(0)
    layers = torch.nn.ModuleList(torch.nn.Linear(WIDTH, size, bias=False) for size in (3 * WIDTH, HEADS, WIDTH))
    qkv, beta, out = layers.to("cuda", torch.bfloat16)
    x = torch.randn(BATCH, LENGTH, WIDTH, device="cuda", dtype=torch.bfloat16)

    def step():
        layers.zero_grad()
        q, k, v = torch.nn.functional.silu(qkv(x)).unflatten(-1, (3, HEADS, HEAD_SIZE)).unbind(-3)
        mixed, _ = chunk_delta_rule(q, k, v, beta(x).sigmoid(), use_qk_l2norm_in_kernel=True)
        out(mixed.flatten(-2)).float().square().mean().backward()
        return qkv.weight.grad

    return step


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("this example needs a GPU, and torch finds none")
    print(f"The gradient's norm is {make_step()().float().norm():.5g}.")
