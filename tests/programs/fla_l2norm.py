"""flash-linear-attention's L2 norm, forward and backward. Its kernels use a subclass of Triton's autotuner."""

import torch
import torch.nn.functional as F
from fla.modules.norm.l2norm import l2norm

x, weights = torch.randn(5, 32, requires_grad=True), torch.randn(5, 32)
got, wanted = l2norm(x), F.normalize(x, dim=-1)
torch.testing.assert_close(got, wanted)
torch.testing.assert_close(*(torch.autograd.grad(y, x, weights) for y in (got, wanted)))
