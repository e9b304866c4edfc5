"""The mode in work that autograd does later, in another thread."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import foretune
from foretune.kernels.modes import current_mode


def checkpointed(seen, use_reentrant=False):
    def layer(x):
        seen.append(current_mode())
        return x.sin()

    return checkpoint(layer, torch.ones(3, requires_grad=True), use_reentrant=use_reentrant).sum()


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_each_checkpoint_is_recomputed_in_its_own_mode_and_leaves_the_thread_as_it_was(use_reentrant):
    seen, loss = {"default": [], "torch": []}, 0
    for name, modes in seen.items():
        with foretune.mode(name):
            loss = loss + checkpointed(modes, use_reentrant)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(loss.backward).result()
        assert thread.submit(current_mode).result() == "tuned"
    assert seen == {"default": ["default"] * 2, "torch": ["torch"] * 2}


def test_checkpoint_from_outside_a_block_is_not_recomputed_in_that_blocks_mode():
    seen = []
    with foretune.mode("torch"), ThreadPoolExecutor(1) as thread:
        thread.submit(checkpointed, seen).result().backward()
    assert seen == ["tuned"] * 2
