"""Compiled functions with a Triton kernel, `torch.cond` and a learned bias in `flex_attention`, without Inductor."""

import torch
import torch.utils._triton
from torch.nn.attention.flex_attention import flex_attention

from support.user_kernels import autotuned, grid

torch.utils._triton.has_triton = lambda *args, **kwargs: True  # Or Dynamo wouldn't know a kernel when it saw one.
kernel = autotuned()


def double(x):
    out = torch.empty_like(x)
    kernel[grid](x, out, x.numel())
    return out


@torch.compile(fullgraph=True, backend="aot_eager")
def step(x, z):
    return double(x), torch.cond(z.sum() > 0, double, lambda z: -z, (z,))


x, z = torch.randn(10), torch.rand(100)
torch.testing.assert_close(step(x, z), (2 * x, 2 * z))

weight = torch.randn(3, requires_grad=True)
torch.cond(x.sum() > 100, lambda x: x * weight, lambda x: x * weight * 2, (x[:3],)).sum().backward()
torch.testing.assert_close(weight.grad, 2 * x[:3])

exported = torch.export.export(torch.nn.Sequential(torch.nn.Tanh()), (x,), strict=True)
torch.testing.assert_close(exported.module()(x), x.tanh())

q, bias = torch.randn(1, 1, 4, 16), torch.randn(4, 4, requires_grad=True)
got = flex_attention(q, q, q, lambda score, b, h, i, j: score + bias[i, j])
wanted = (q @ q.mT / 4 + bias).softmax(-1) @ q
torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), bias) for out in (got, wanted)))
