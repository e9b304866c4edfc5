"""Liger's softmax, forward and backward. Its kernels are plain, and it picks their `num_warps` by hand."""

import torch
from liger_kernel.ops.softmax import LigerSoftmaxFunction

x, weights = torch.randn(2, 40, requires_grad=True), torch.randn(2, 40)
got, wanted = LigerSoftmaxFunction.apply(x), x.softmax(-1)
torch.testing.assert_close(got, wanted)
torch.testing.assert_close(*(torch.autograd.grad(y, x, weights) for y in (got, wanted)))
