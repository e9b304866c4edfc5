"""From the tuner to the driver. Kernels are compiled, and run in the interpreter; their times are scripted."""

import pytest
import torch

pytest.importorskip("triton")

import foretune
from foretune.autotune.measure.measurer import Measurer
from foretune.autotune.session.search import tune_problem
from foretune.autotune.session.task import TuningTask
from foretune.autotune.targets.base import DeviceProblem
from foretune.autotune.targets.registry import on_device
from foretune.kernels.backends.base import Timer
from foretune.kernels.backends.gpu.backend import BACKEND
from foretune.kernels.config import Config, DeviceModel
from foretune.kernels.configs.config_file import save_entries
from foretune.kernels.factory import forget_plans
from foretune.kernels.problem import Problem
from foretune.kernels.spec import knobs_key
from support.recording_driver import recording
from support.tuning import StepsInMemory

MODEL = DeviceModel("cuda", "Fictional GPU", "sm_90", 1)
PROBLEM = Problem("relu", "float16", (50000,))
CANDIDATES = [Config("direct", 1024), Config("explicit_parallel", 512, 16), Config("register_copy", 1024, 32)]


class ScriptedTimer(Timer):
    """Goes by what a call launches, so a config wins only if it is the one that reaches the driver."""

    def __init__(self, gpu, our_host_us):
        self._gpu, self._our_host_us = gpu, our_host_us

    def _launched(self, call, tensors):
        before = len(self._gpu.launches)
        call(*tensors)
        return [(launch.name, launch.grid, launch.warps) for launch in self._gpu.launches[before:]]

    def sampler(self, call, tensors):
        wins = self._launched(call, tensors) == [("foretune_relu_explicit_parallel", (7, 1, 1), 16)]
        return lambda: 5.0 if wins else 8.0

    def host_sampler(self, call, tensors):
        ours = self._launched(call, tensors)
        return lambda: self._our_host_us if ours else 4.0


@pytest.mark.parametrize(("our_host_us", "use"), [(4.0, "kernel"), (20.0, "torch")])
def test_the_tuners_winner_is_launched_unless_the_host_is_too_slow(config_dir, monkeypatch, tmp_path, our_host_us, use):
    cannot_launch = Config("direct", 2048)
    monkeypatch.setattr(BACKEND.templates["elementwise"], "space", lambda *_: [*CANDIDATES, cannot_launch])
    # The interpreter would take seconds over the usual probe, in blocks this small.
    monkeypatch.setattr("foretune.autotune.verify.verifier._TRAFFIC_PER_UNIT", 2**14)
    with recording(MODEL, run=True) as gpu:
        monkeypatch.setattr(DeviceProblem, "timer", lambda subject: ScriptedTimer(gpu, our_host_us))
        subject = on_device(PROBLEM, MODEL, torch.device("cpu"))
        outcome = tune_problem(TuningTask(PROBLEM, run=tmp_path.name), lambda mark: subject, StepsInMemory())
        assert outcome.entry, outcome.cause
        assert (outcome.entry.config, outcome.entry.use) == (CANDIDATES[1].as_dict(), use)
        assert outcome.entry.compiler == BACKEND.compiler()
        assert [(config, failure.kind) for config, failure in outcome.failures] == [
            (cannot_launch.as_dict(), "dropped")
        ]
        assert {launch.warps for launch in gpu.launches} == {8, 16, 32}
        assert {(launch.device, launch.stream) for launch in gpu.launches} == {(0, 1000)}

        save_entries(config_dir, MODEL, [outcome.entry])
        forget_plans()
        gpu.launches.clear()
        x = torch.randn(PROBLEM.shape).half()
        assert torch.equal(foretune.relu(x), x.relu())
        assert [launch.warps for launch in gpu.launches] == ([16] if use == "kernel" else [])


@pytest.mark.parametrize("stage", ["host", "device"])
def test_a_crowded_host_counts_only_while_the_hosts_time_is_taken(monkeypatch, stage):
    waited = [0.0]

    class CrowdedTimer(Timer):
        def sampler(self, call, tensors, own="device"):
            return lambda: waited.append(waited[-1] + 100 * (own == stage)) or 5.0

        def host_sampler(self, call, tensors):
            return self.sampler(call, tensors, "host")

    monkeypatch.setattr("foretune.autotune.measure.crowding.waited_s", lambda: waited[-1])
    monkeypatch.setattr(DeviceProblem, "timer", lambda subject: CrowdedTimer())
    with recording(MODEL):
        measurer = Measurer(on_device(PROBLEM, MODEL, torch.device("cpu")), lambda name: None)
        name = knobs_key(CANDIDATES[0].as_dict())
        measurer.per_call(name, measurer.finals([name], [], 0, is_coarse=False, is_rematch=False))
    assert measurer.crowding() == (stage == "host")
