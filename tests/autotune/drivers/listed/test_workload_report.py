import json
from dataclasses import replace

import pytest
import torch

import foretune
from foretune.autotune.targets.registry import on_device
from foretune.kernels.backends.cpu.host import host_model
from foretune.kernels.configs.config_file import read_config_file, save_entries
from foretune.kernels.configs.entry import Entry
from foretune.kernels.configs.fields import problem_fields
from foretune.kernels.configs.workload import add_to_workload
from foretune.kernels.problem import Problem

PRODUCT, NEAR_PRODUCT = (Problem("linear_no_bias", "float32", (m, 1000, 1000)) for m in (100, 80))
RELU = Problem("relu", "float32", (64,))


def current_entry(problem, use, time_us, torch_us, default_us=None):
    subject = on_device(problem, host_model(), None)
    times = time_us, default_us, torch_us
    return Entry(problem, subject.default(), use, *times, subject.kernel_hash(), subject.compiler())


@pytest.fixture
def command(config_dir, tmp_path):
    """Tunes a workload whose entries are all current, so that nothing is timed."""
    entries = current_entry(PRODUCT, "kernel", 1000.0, 3000.0), current_entry(RELU, "torch", 9.0, 2.0)
    save_entries(config_dir, host_model(), entries)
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


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize(
    ("torch_us", "ours", "time_us"), [(30, [1, 0], 10 + 5 * 30), (210, [3, 2], 5 * 10 + 2 * 50 + 210)]
)
def test_calls_that_need_a_gradient_gain_only_where_our_node_will_pay(cli, tmp_path, torch_us, ours, time_us):
    forward, backward = (Problem(op, "float32", (64,)) for op in ("silu", "silu_backward"))
    entries = [current_entry(each, "kernel", 10.0, torch_us, 20.0) for each in (forward, backward)]
    save_entries(out := tmp_path / "not searched", host_model(), entries)
    x = torch.ones(64, requires_grad=True)
    for _ in range(2):  # The counts of two recordings add up.
        with foretune.record(path := tmp_path / "w.json"):
            foretune.silu(x).sum().backward()
    with foretune.record(path):
        foretune.silu(x.detach())
        foretune.silu(x + 1, inplace=True)
    said = cli("tune", "--workload", path, "--missing", "--device", "cpu", "--out", out, "--json")
    workload = json.loads(said.out)["files"][0]["workload"]
    assert [group["our_calls"] for group in workload["groups"]] == ours
    # With no file, only the call that needs no gradient is ours at this size.
    expected = time_us, 20 + 5 * torch_us, 6 * torch_us
    assert (workload["time_us"], workload["default_us"], workload["torch_us"]) == pytest.approx(expected)


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize(("version", "is_renewed"), [("", False), ("{}.{}.99", False), ("1.13.0", True)])
def test_entry_that_was_timed_against_another_torch_is_noted_and_renewed(cli, config_dir, version, is_renewed):
    version = version.format(*torch.__version__.split("."))
    path = save_entries(config_dir, host_model(), [replace(current_entry(RELU, "torch", 9, 2), torch_version=version)])
    checked = cli("check", path)
    assert (checked.status, 'our kernel and torch "1.13.0"' in checked.err) == (0, is_renewed)
    assert cli("tune", "--missing", "--device", "cpu", "--trials", "1").status == 0
    expected = torch.__version__.partition("+")[0] if is_renewed else version
    assert read_config_file(path).entries[RELU].torch_version == expected


@pytest.mark.usefixtures("in_process")
def test_gated_backward_pass_of_a_released_workload_is_tuned_and_counted_as_the_op_that_now_runs(cli, config_dir):
    forward, fused = (Problem(f"silu_and_mul{end}", "float32", (4, 16)) for end in ("", "_backward"))
    gate, up = (Problem(f"silu_and_mul_backward_{half}", "float32", (64,)) for half in ("gate", "up"))
    save_entries(config_dir, host_model(), [current_entry(forward, "kernel", 1.0, 2.0)])
    lines = [problem_fields(problem) | {"calls": calls} for problem, calls in ((forward, 5), (gate, 3), (up, 3))]
    (path := config_dir / "w.json").write_text(json.dumps({"format": 1, "problems": lines}))
    command = "tune", "--workload", path, "--missing", "--device", "cpu", "--trials", "1"
    assert "expected gain" in cli(*command).out
    file = json.loads(cli(*command, "--json").out)["files"][0]
    calls = {group["op"]: group["calls"] for group in file["workload"]["groups"]}
    assert calls == {forward.op: 5, fused.op: 3}
    assert fused in read_config_file(config_dir / host_model().file_name).entries
