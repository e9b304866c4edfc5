import json

import pytest

from foretune.autotune.targets.registry import get_target
from foretune.kernels.backends.cpu.host import host_model
from foretune.kernels.config import Problem
from foretune.kernels.configs.config_file import save_entries
from foretune.kernels.configs.entry import Entry
from foretune.kernels.configs.workload import add_to_workload

PRODUCT, NEAR_PRODUCT = (Problem("linear_no_bias", "float32", (m, 1000, 1000)) for m in (100, 80))
RELU = Problem("relu", "float32", (64,))


@pytest.fixture
def command(config_dir, tmp_path):
    """Tunes a workload whose entries are all current, so that nothing is timed."""

    def entry(problem, use, time_us, torch_us):
        subject = get_target(problem.op).on_device(problem, host_model(), None)
        return Entry(
            problem, subject.default(), use, time_us, None, torch_us, subject.kernel_hash(), subject.compiler()
        )

    save_entries(config_dir, host_model(), [entry(PRODUCT, "kernel", 1000.0, 3000.0), entry(RELU, "torch", 9.0, 2.0)])
    add_to_workload(tmp_path / "w.json", {PRODUCT: 2, NEAR_PRODUCT: 1, RELU: 100})
    return "tune", "--workload", tmp_path / "w.json", "--missing", "--device", "cpu"


@pytest.mark.usefixtures("in_process")
def test_groups_and_the_gain_of_all_the_calls_are_reported(cli, command):
    workload = json.loads(cli(*command, "--json").out)["files"][0]["workload"]
    product, relu = workload["groups"]
    assert (product["shapes"], product["calls"]) == ([[100, 1000, 1000], [80, 1000, 1000]], 3)
    assert (product["gflop_per_s"], relu["time_us"], "gflop_per_s" in relu) == (200, 200, False)
    assert (workload["time_us"], workload["torch_us"]) == pytest.approx((3000, 8600), rel=1e-3)
    printed = cli(*command).out
    assert "3 recorded problems in 2 groups" in printed
    assert "expected gain on the recorded calls: 2.87x" in printed
