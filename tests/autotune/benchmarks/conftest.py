import pytest
import torch
from torch import Tensor

from foretune.kernels.backends import backend_named
from foretune.kernels.backends.base import Timer


class PricedTimer(Timer):
    """Makes each call once, and charges it by what ran: `price(config, elements)` for a kernel of ours."""

    def __init__(self):
        self.price = lambda config, elements: 10.0
        self.torch_us, self.copy_us = 30.0, 8.0
        self.launches, self.samples = [], []

    def sampler(self, call, tensors):
        self.launches.clear()
        call(*tensors)
        if self.launches:
            who, cost = "ours", self.price(*self.launches[0])
        else:
            who, cost = ("copy", self.copy_us) if call is Tensor.copy_ else ("torch", self.torch_us)

        def sample():
            self.samples.append(who)
            return cost

        return sample


@pytest.fixture
def timer(monkeypatch):
    """The CPU's timer for this test."""
    backend, priced = backend_named("cpu"), PricedTimer()
    monkeypatch.setattr(backend, "timer", lambda device: priced)

    def watch(prepare):
        def watched(op, dtype, config, geometry, device):
            launch = prepare(op, dtype, config, geometry, device)

            def noted(out, tensors, scalars):
                priced.launches.append((config, tensors[0].numel()))
                launch(out, tensors, scalars)

            return noted

        return watched

    for template in backend.templates.values():
        monkeypatch.setattr(template, "prepare", watch(template.prepare))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    return priced
