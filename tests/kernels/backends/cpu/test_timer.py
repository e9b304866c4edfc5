"""What the CPU's timer and defaults count as a call's cost."""

from types import SimpleNamespace

import pytest
import torch

from foretune.kernels.backends import backend_named
from foretune.kernels.backends.cpu import timer
from foretune.kernels.config import DeviceModel
from foretune.kernels.ops import get_op


def test_a_quick_call_whose_result_is_slow_to_read_loses_unless_it_is_timed_alone(monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(timer, "time", SimpleNamespace(perf_counter_ns=lambda: clock.now))

    class Result(torch.Tensor):
        def sum(self):
            clock.now += self.read_us * 1000

    def kernel(call_us, read_us):
        def call(x):
            clock.now += call_us * 1000
            result = x.as_subclass(Result)
            result.read_us = read_us
            return result

        return call, (torch.zeros(1),)

    wall, streaming, cached = timer.WallTimer(), kernel(33, 27), kernel(36, 4)
    assert [wall.sampler(*timed)() for timed in (streaming, cached)] == [60, 40]
    assert [wall.alone_sampler(*timed)() for timed in (streaming, cached)] == [33, 36]


@pytest.mark.parametrize(
    ("name", "dtype", "elements", "is_tried"),
    [
        ("relu", torch.float32, 2**20, False),
        ("relu", torch.float32, 2**22, False),
        ("relu", torch.float32, 2**23, True),
        ("relu", torch.float32, 2**28, True),
        ("relu", torch.bfloat16, 11_272_192, False),
        ("relu_backward", torch.bfloat16, 11_272_192, True),
    ],
)
def test_streaming_is_tried_only_far_past_the_caches_and_is_never_the_default(name, dtype, elements, is_tried):
    op = get_op(name)
    template = backend_named("cpu").template(op)
    problem = (op, dtype, (elements,), DeviceModel("cpu", "any", "x86_64-avx512", 2))
    assert any(config.knobs.get("streaming") for config in template.space(*problem)) == is_tried
    assert not template.default(*problem).knobs.get("streaming")
