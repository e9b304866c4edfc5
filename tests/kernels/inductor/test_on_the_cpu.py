"""Inductor's C++ templates, and our own ops inside its graphs, on this processor."""

import itertools
import shutil

import pytest
import torch
from torch._dynamo.utils import counters

import foretune
from foretune.autotune.targets.base import DeviceProblem
from foretune.kernels.backends.base import Timer
from support.tuning import saved


class CountingProducts(Timer):
    """A call takes longer for each of torch's products in it, so a template wins."""

    def sampler(self, call, tensors):
        with torch.profiler.profile() as profile:
            call(*tensors)
        return itertools.repeat(
            1 + sum("mm" in event.name or "linear" in event.name for event in profile.events())
        ).__next__


@pytest.fixture
def patched():
    foretune.patch_triton()
    yield
    foretune.unpatch_triton()


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_template_that_wins_is_served_with_no_timing(patched, compiled, tuning, config_dir, monkeypatch):
    monkeypatch.setattr(DeviceProblem, "timer", lambda subject: CountingProducts())
    model, x = torch.nn.Linear(64, 48, bias=False).eval(), torch.randn(32, 64)
    with torch.no_grad(), torch._inductor.config.patch(freezing=True):
        with tuning():
            compiled(model, x)
        [entry] = saved(config_dir)
        assert (entry.config["kernel"][:4], entry.example) == ("cpp_", {"stands_for": "aten.mm in Linear"}), tuning.said
        counters.clear()
        with foretune.mode("strict"):
            compiled(model, x)
    assert counters["inductor"]["cpp_templated_kernel_counter"] == 1
    assert not [name for name in counters["inductor"] if "benchmark" in name or "autotune" in name]


def test_our_op_in_a_graph_is_tuned_before_the_graph_takes_or_leaves_it(compiled, tuning, config_dir):
    x, weight = torch.randn(4, 256), torch.randn(256, 256) / 16
    with torch.no_grad(), tuning(trials=2):
        compiled(foretune.linear, x, weight, mode=None, backend="aot_eager")
    [entry] = saved(config_dir)
    assert (str(entry.problem), entry.time_us > 0) == ("linear_no_bias float32 4x256x256", True)
