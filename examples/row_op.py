"""Two row ops of your own.

Run them:   python examples/row_op.py
Tune them:  cd examples && foretune tune --import row_op --op gemma_norm,gemma_norm_backward --shape 128x4096
"""

import torch
import torch.nn.functional as F

import foretune
from foretune import math as fm


@foretune.rowwise
def gemma_norm(x: fm.Value, weight: fm.Value, eps: float = 1e-6) -> fm.Value:
    """An RMS norm that scales by `1 + weight`."""
    return x * fm.rsqrt(fm.mean(x * x) + eps) * (1 + weight)


@foretune.rowwise
def softmax_and_lse(x: fm.Value) -> tuple[fm.Value, fm.Value]:
    """Probabilities, and each row's log of the sum of exponentials."""
    largest = fm.amax(x)
    e = fm.exp(x - largest)
    return e / fm.sum(e), largest + fm.log(fm.sum(e))


def main() -> None:
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(128, 4096, generator=generator, requires_grad=True)
    weight = torch.randn(4096, generator=generator, requires_grad=True)

    ours = softmax_and_lse(gemma_norm(x, weight))
    normed = F.rms_norm(x, [4096], 1 + weight, eps=1e-6)
    torchs = normed.softmax(-1), normed.logsumexp(-1, keepdim=True)
    torch.testing.assert_close(ours, torchs)

    grads = [torch.randn(result.shape, generator=generator) for result in ours]
    torch.testing.assert_close(
        torch.autograd.grad(ours, (x, weight), grads),
        torch.autograd.grad(torchs, (x, weight), grads),
        rtol=1e-4,
        atol=1e-5,
    )
    print("Results and gradients agree with torch.")

    kernel = foretune.get_kernel("gemma_norm", x.dtype, x.shape, device=x.device)
    print(f"gemma_norm runs with {kernel.config} ({kernel.source}).")


if __name__ == "__main__":
    main()
