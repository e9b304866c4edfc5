"""The timer's method, on a simulated device whose clock moves only when it is given work."""

import contextlib
import threading
import weakref
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton")

from foretune import ForetuneWarning
from foretune.autotune.failures import failure_of
from foretune.kernels import errors
from foretune.kernels.backends.gpu import timer

KERNEL_US, FLUSH_US, LAUNCH_US = 3.0, 100.0, 7.0


class Device:
    def __init__(self):
        self.device_us = self.host_us = 0.0
        self.captured, self.capturing, self.log = [], False, []
        self.eager_us = 0.0
        """How long the device takes over a call that isn't in a graph."""
        self.replay_us = 0.0
        """How long the host takes to queue a graph."""
        self.launch_us = LAUNCH_US
        self.breaks = 0
        """How many captures will be broken from outside."""
        self.capture_streams, self.open_pools, self.is_generator_stuck = [], set(), False

    def call(self, *tensors):
        out = torch.empty_like(tensors[0])
        self.host_us += self.launch_us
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
    def capture(self, graph, stream, capture_error_mode, pool=None):
        """As in torch 2.11, only a capture that succeeds releases the allocator and the generator."""
        self.capture_streams.append(stream)
        self.open_pools.add(pool)
        self.capturing = self.is_generator_stuck = True
        try:
            yield
        finally:
            self.capturing = False
        if self.breaks:
            self.breaks -= 1
            raise RuntimeError("HIP error: operation failed due to a previous error during capture")
        self.open_pools.remove(pool)
        self.is_generator_stuck = False

    def set_generator_state(self, state):
        self.is_generator_stuck = False

    def new_timer(self):
        made = timer.GraphTimer(torch.device("cuda", 0), clock=lambda: self.host_us / 1e6)
        made._ballast = SimpleNamespace(sum=lambda: self.work("flush", FLUSH_US))
        return made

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
        "graph_pool_handle": object,
        "default_generators": (SimpleNamespace(clone_state=object, graphsafe_set_state=device.set_generator_state),),
        "Event": device.event,
        "Stream": lambda index: None,
        "stream": contextlib.nullcontext,
        "synchronize": lambda: setattr(device, "host_us", device.host_us + 1e6),
    }
    for name, value in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, value)
    allocator = {
        "_cuda_endAllocateToPool": lambda index, pool: device.open_pools.remove(pool),
        "_cuda_releasePool": lambda index, pool: None,
    }
    for name, value in allocator.items():
        monkeypatch.setattr(torch._C, name, value, raising=False)
    monkeypatch.setattr(threading, "enumerate", lambda: [threading.current_thread()])
    timer.capture_stream.cache_clear()
    device.timer = device.new_timer()
    yield device
    timer.capture_stream.cache_clear()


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


def test_a_host_that_is_always_late_gets_a_sample_with_a_warning(device, monkeypatch):
    monkeypatch.setattr(errors, "_warned", set())
    device.replay_us = 1e6
    with pytest.warns(ForetuneWarning, match="times include the host's"):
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


def test_a_broken_capture_costs_no_config_its_time_and_leaves_torch_able_to_draw(device):
    device.eager_us, device.breaks = 4.0, 1
    assert device.timer.sampler(device.call, (torch.zeros(8),))() == pytest.approx(4.0)
    assert not device.is_generator_stuck
    assert not device.open_pools


def test_after_a_broken_capture_all_rivals_are_timed_alike(device):
    device.eager_us = 4.0
    earlier = device.timer.sampler(device.call, (torch.zeros(8),))
    device.breaks = 1
    broken, later = (device.timer.sampler(device.call, (torch.zeros(8),)) for _ in range(2))
    assert [earlier(), broken(), later()] == pytest.approx([4.0] * 3)


def test_a_call_that_also_fails_outside_a_capture_raises_its_own_error(device):
    def call(x):
        if device.log:
            raise ValueError("no such tile")
        device.call(x)

    with pytest.raises(ValueError, match="no such tile") as raised:
        device.timer.sampler(call, (torch.zeros(8),))
    assert not failure_of(raised.value).spoils_process


@pytest.mark.parametrize("launch_us", [LAUNCH_US, 500, 2000])
def test_beside_a_programs_thread_nothing_is_captured_and_no_launch_is_in_the_time(device, monkeypatch, launch_us):
    monkeypatch.setattr(threading, "enumerate", lambda: [threading.current_thread(), threading.Thread()])
    device.eager_us, device.launch_us = 4.0, launch_us
    assert device.new_timer().sampler(device.call, (torch.zeros(8),))() == pytest.approx(4.0)
    assert not device.capture_streams


def test_captures_share_a_stream_until_one_breaks(device, monkeypatch):
    monkeypatch.setattr(torch.cuda, "Stream", lambda index: object())
    for device.breaks in (0, 1, 0):
        device.new_timer().sampler(device.call, (torch.zeros(8),))
    first, broken, later = device.capture_streams
    assert first is broken is not later
