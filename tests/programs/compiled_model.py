"""Trains a compiled model for a step, on the stand-in GPU, and checks it against eager torch.

With a file's path as its argument it is two ranks, which meet there.
"""

import math
import os
import sys
from functools import partial

import torch
from torch._inductor.fx_passes import fuse_attention
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from support.pretend_inductor import inductor_on_the_stand_in

LENGTH, WIDTH = 64, 16
DOCUMENTS = torch.arange(LENGTH) // 32
# Inductor would spend a second on patterns for attention that is written out, and only the eager side has that.
fuse_attention._sfdp_init = lambda *arguments, **keywords: None


def same_document(batch, head, query, key):
    return DOCUMENTS[query] == DOCUMENTS[key]


def model(x, weight, bias, attend):
    hidden = (x @ weight).relu()[None, None]
    total = attend(hidden, bias).square().sum(-1)
    return torch.cond(total.sum() > 0, lambda x: x * 2, lambda x: -x, (total,))


def dense(x, bias):
    scores = x @ x.mT / math.sqrt(WIDTH) + bias
    return scores.masked_fill(DOCUMENTS[:, None] != DOCUMENTS, -torch.inf).softmax(-1) @ x


def flex(mask, x, bias):
    def biased(score, batch, head, query, key):
        return score + bias[key]

    return flex_attention(x, x, x, biased, mask, kernel_options={"FORCE_USE_FLEX_ATTENTION": True})


def step(function, attend):
    torch.manual_seed(0)
    x, *learned = torch.randn(LENGTH, WIDTH), torch.randn(WIDTH, WIDTH) / 4, torch.randn(LENGTH)
    out = function(x, *(tensor.requires_grad_() for tensor in learned), attend)
    return out, torch.autograd.grad(out, learned, torch.ones_like(out))


def main():
    mask = create_block_mask(same_document, None, None, LENGTH, LENGTH, "cpu", BLOCK_SIZE=32)
    with inductor_on_the_stand_in():
        found = step(torch.compile(model, mode="max-autotune-no-cudagraphs", fullgraph=True), partial(flex, mask))
    torch.testing.assert_close(found, step(model, dense), rtol=1e-4, atol=1e-3)


if sys.argv[1:]:
    child = os.fork()
    torch.distributed.init_process_group("gloo", f"file://{sys.argv[1]}", rank=int(child == 0), world_size=2)
    main()
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
    sys.exit(child and os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
main()
