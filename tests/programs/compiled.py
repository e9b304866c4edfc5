"""Compiled functions with a Triton kernel, an op of ours, `torch.cond` and a learned bias in `flex_attention`."""

import torch
import torch.utils._triton
from torch.nn.attention.flex_attention import flex_attention

import foretune
from foretune.kernels.configs import lookup
from support.user_kernels import autotuned, grid

torch.utils._triton.has_triton = lambda *args, **kwargs: True  # Or Dynamo wouldn't know a kernel when it saw one.
kernel, met, tune = autotuned(), [], lookup.tuner.tune
# Tuning an op takes minutes in the interpreter, so it is only noted.
lookup.tuner.tune = lambda chooser: tune(chooser) if chooser.spec.needs_evidence else met.append(str(chooser.problem))


def double(x):
    out = torch.empty_like(x)
    kernel[grid](x, out, x.numel())
    return out


@torch.compile(fullgraph=True)
def step(x, y, z):
    return double(x), foretune.relu(y), torch.cond(z.sum() > 0, double, lambda z: -z, (z,))


torch.compiler.set_stance("default")
x, y, z = torch.randn(10), torch.randn(64), torch.rand(100)
torch.testing.assert_close(step(x, y, z), (2 * x, y.relu(), 2 * z))
assert met == ["relu float32 64"]

weight = torch.randn(3, requires_grad=True)
torch.cond(x.sum() > 100, lambda x: x * weight, lambda x: x * weight * 2, (x[:3],)).sum().backward()
torch.testing.assert_close(weight.grad, 2 * x[:3])

exported = torch.export.export(torch.nn.Sequential(torch.nn.Tanh()), (x,), strict=True)
torch.testing.assert_close(exported.module()(x), x.tanh())

q, bias = torch.randn(1, 1, 4, 16), torch.randn(4, 4, requires_grad=True)
got = torch.compile(flex_attention)(q, q, q, lambda score, b, h, i, j: score + bias[i, j])
wanted = (q @ q.mT / 4 + bias).softmax(-1) @ q
torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), bias) for out in (got, wanted)))
