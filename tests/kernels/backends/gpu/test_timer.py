"""The timer's method, on a simulated device whose clock moves only when it is given work."""

import contextlib
import weakref
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton")

from foretune.autotune.failures import failure_of
from foretune.kernels.backends.gpu import timer

pytestmark = pytest.mark.triton

KERNEL_US, FLUSH_US, LAUNCH_US = 3.0, 100.0, 7.0


class Device:
    def __init__(self):
        self.device_us = self.host_us = 0.0
        self.captured, self.capturing, self.log = [], False, []
        self.eager_us = 0.0
        """How long the device takes over a call that isn't in a graph."""
        self.replay_us = 0.0
        """How long the host takes to queue a graph."""

    def call(self, *tensors):
        out = torch.empty_like(tensors[0])
        self.host_us += LAUNCH_US
        if self.capturing:
            self.captured.append(([weakref.ref(x) for x in tensors], weakref.ref(out)))
        else:
            self.work("eager", self.eager_us)
        return out

    def work(self, name, microseconds):
        self.log.append(name)
        self.device_us = max(self.device_us, self.host_us) + microseconds

    def replay(self):
        self.host_us += self.replay_us
        self.work("replay", KERNEL_US * len(self.captured))

    def wait(self):
        self.host_us = max(self.host_us, self.device_us)

    @contextlib.contextmanager
    def capture(self, graph, stream, capture_error_mode):
        self.capturing = True
        yield
        self.capturing = False

    def graph(self):
        return SimpleNamespace(replay=self.replay)

    def event(self, enable_timing):
        event = SimpleNamespace(synchronize=self.wait, elapsed_time=lambda end: (end.at - event.at) / 1e3)
        event.record = lambda: setattr(event, "at", max(self.device_us, self.host_us))
        event.query = lambda: event.at <= self.host_us
        return event


@pytest.fixture
def device(recorded, monkeypatch):
    device = Device()
    stand_ins = {
        "graph": device.capture,
        "CUDAGraph": device.graph,
        "Event": device.event,
        "Stream": lambda index: None,
        "stream": contextlib.nullcontext,
        "synchronize": lambda: setattr(device, "host_us", device.host_us + 1e6),
    }
    for name, value in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, value)
    device.timer = timer.GraphTimer(torch.device("cuda", 0), clock=lambda: device.host_us / 1e6)
    device.timer._ballast = SimpleNamespace(sum=lambda: device.work("flush", FLUSH_US))
    return device


def test_a_sample_follows_a_flush_and_counts_neither_it_nor_the_launches(device):
    sample = device.timer.sampler(device.call, (torch.zeros(8),))
    device.log.clear()
    assert [sample(), sample()] == pytest.approx([KERNEL_US] * 2)
    assert device.log == (["flush"] * 4 + ["replay"]) * 2


@pytest.mark.parametrize("replay_us", [150, 1000, 5000])
def test_a_host_that_is_slow_to_queue_the_graph_adds_nothing_to_the_time(device, replay_us):
    device.replay_us = replay_us
    sample = device.timer.sampler(device.call, (torch.zeros(8),))
    assert [sample(), sample()] == pytest.approx([KERNEL_US] * 2)


def test_a_host_that_is_always_late_still_gets_a_sample(device):
    device.replay_us = 1e6
    assert device.timer.sampler(device.call, (torch.zeros(8),))() > KERNEL_US


def test_each_call_in_the_graph_has_memory_of_its_own_that_outlives_the_capture(device):
    x = torch.zeros(8)
    sample = device.timer.sampler(device.call, (x, x))
    inputs = [[reference() for reference in references] for references, _ in device.captured]
    outputs = [out().data_ptr() for _, out in device.captured]
    assert all(first is second is not None for first, second in inputs)
    assert len({first.data_ptr() for first, _ in inputs}) == len(set(outputs)) == 128
    assert sample() > 0


def test_no_copies_are_made_where_memory_is_short(device, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda index: (1000, 1000))
    device.timer.sampler(device.call, (torch.zeros(1000),))
    assert len(device.captured) == 1


def test_host_time_leaves_out_the_wait_for_the_device(device):
    assert device.timer.host_sampler(device.call, (torch.zeros(8),))() == pytest.approx(LAUNCH_US)


@pytest.mark.parametrize(("eager_us", "expected"), [(KERNEL_US / 2, KERNEL_US / 2), (KERNEL_US * 2, KERNEL_US)])
def test_a_copy_that_a_graph_slows_down_counts_with_its_eager_time(device, eager_us, expected):
    device.eager_us = eager_us
    assert device.timer.alone_sampler(device.call, (torch.zeros(8),))() == pytest.approx(expected)


def test_any_error_during_a_capture_spoils_the_process(device):
    def call(x):
        if device.capturing:
            raise ValueError("no such tile")

    with pytest.raises(RuntimeError, match="no such tile") as raised:
        device.timer.sampler(call, (torch.zeros(8),))
    assert failure_of(raised.value).spoils_process
