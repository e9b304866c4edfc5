"""`tune` and `show` on real kernels."""

import json
import re
from dataclasses import replace

import pytest
import torch

import foretune
from foretune.autotune.selection import Selection
from foretune.kernels.backends import backend_named
from foretune.kernels.backends.base import Timer
from foretune.kernels.configs.config_file import save_entries
from foretune.kernels.configs.workload import add_to_workload
from foretune.kernels.factory import forget_plans
from foretune.kernels.ops import all_ops
from foretune.kernels.problem import Problem
from support.tuning import saved

CPU = backend_named("cpu")
RELU = ("--op", "relu", "--dtype", "fp32", "--device", "cpu")


class EvenTimer(Timer):
    def sampler(self, call, tensors):
        call(*tensors)
        return lambda: 10.0


@pytest.fixture
def _even_times(in_process, monkeypatch):
    monkeypatch.setattr(CPU, "timer", lambda device: EvenTimer())


def test_users_own_op_is_tuned_in_a_real_worker_and_then_looked_up(cli, config_dir, tmp_path, monkeypatch):
    monkeypatch.setattr("foretune.kernels.ops.registry._OPS", {op.name: op for op in all_ops()})
    module = tmp_path / "tuned_for_real.py"
    module.write_text("import foretune\nprint('hello')\n@foretune.elementwise\ndef twice(x):\n    return x * 2\n")
    ran = cli("tune", "--import", module, "--op", "twice", "--dtype", "half", "--shape", "2x512", "--device", "cpu")
    assert ran.status == 0, ran.err
    (entry,) = saved(config_dir)
    forget_plans()
    kernel = foretune.get_kernel("twice", torch.float16, (1024,), device="cpu")
    assert (kernel.source, kernel.config.as_dict()) == ("exact", entry.config)
    assert f"saved in {kernel.path}" in ran.out
    assert "GB/s" in ran.out


@pytest.mark.usefixtures("_even_times")
@pytest.mark.parametrize("op", [op for op in all_ops() if op.name in ("bias_add", "silu_and_mul", "sum", "linear")])
def test_each_family_is_tuned_by_the_same_command(cli, config_dir, op):
    shape = (5, 40, 24)[: len(op.axes)]
    ran = cli("tune", "--op", op.name, "--dtype", "bf16", "--shape", str(shape), "--trials", 2, "--device", "cpu")
    assert (ran.status, "warning" in ran.err) == (0, False), ran.err
    assert [entry.problem for entry in saved(config_dir)] == [Problem(op.name, "bfloat16", shape)]
    assert cli("check").status == 0


@pytest.mark.usefixtures("_even_times")
def test_candidate_that_skips_the_tail_is_rejected(cli, monkeypatch):
    template = CPU.templates["elementwise"]
    prepare = template.prepare

    def careless(op, dtype, config, geometry, device):
        if config.strategy == "register_copy":
            geometry = geometry._replace(columns=geometry.columns // 8 * 8)
        return prepare(op, dtype, config, geometry, device)

    monkeypatch.setattr(template, "prepare", careless)
    (result,) = json.loads(cli("tune", *RELU, "--shape", 4096, "--json").out)["files"][0]["results"]
    assert result["config"]["strategy"] != "register_copy"
    assert {(failure["config"]["strategy"], failure["kind"]) for failure in result["failures"]} == {
        ("register_copy", "wrong")
    }


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize(("fresh_pages_from", "winner"), [(4 * 4096, "explicit_parallel"), (4 * 4096 + 1, "direct")])
def test_config_that_is_only_fast_on_fresh_pages_loses(cli, config_dir, monkeypatch, fresh_pages_from, winner):
    fresh = {"direct": 80.0, "explicit_parallel": 90.0, "register_copy": 100.0, None: 400.0}
    used = {"direct": 70.0, "explicit_parallel": 42.0, "register_copy": 40.0}
    template, launched = CPU.templates["elementwise"], []
    prepare = template.prepare

    def telling(op, dtype, config, geometry, device):
        launch = prepare(op, dtype, config, geometry, device)
        return lambda *arguments: (launched.append(config.strategy), launch(*arguments))

    class PagingTimer(Timer):
        def sampler(self, call, tensors):
            launched[:] = [None]
            time = (used if call(*tensors) is call(*tensors) else fresh)[launched[-1]]
            return lambda: time

    monkeypatch.setattr(template, "prepare", telling)
    monkeypatch.setattr(CPU, "timer", lambda device: PagingTimer())
    monkeypatch.setattr(CPU, "fresh_pages_from", 2**40)
    assert cli("tune", *RELU, "--shape", 4096).status == 0
    assert saved(config_dir)[0].config["strategy"] == "direct"
    monkeypatch.setattr(CPU, "fresh_pages_from", fresh_pages_from)
    assert cli("tune", *RELU, "--shape", 4096).status == 0
    assert saved(config_dir)[0].config["strategy"] == winner


@pytest.mark.triton
@pytest.mark.usefixtures("in_process")
def test_gpu_winner_is_the_config_that_is_then_launched(cli, config_dir, monkeypatch):
    pytest.importorskip("triton")
    from support.recording_driver import interpreting

    class WarpTimer(Timer):
        """The more warps a launch has, the faster it is."""

        def sampler(self, call, tensors):
            before = len(gpu.launches)
            call(*tensors)
            time = 100 / gpu.launches[-1].warps if len(gpu.launches) > before else 1000
            return lambda: time

    monkeypatch.setattr("foretune.autotune.verify.verifier._MOST_TRAFFIC", 4096)
    monkeypatch.setattr(backend_named("cuda"), "timer", lambda device: WarpTimer())
    with interpreting() as gpu:
        ran = cli("tune", *RELU, "--shape", 4096, "--trials", 10)
        assert (ran.status, "warning" in ran.err) == (0, False), ran.err
        most = max(launch.warps for launch in gpu.launches)
        forget_plans()
        gpu.launches.clear()
        foretune.relu(torch.ones(4096))
        assert [launch.warps for launch in gpu.launches] == [most]
    assert saved(config_dir)[0].config["threads"] == 32 * most > 256
    assert next(config_dir.iterdir()).name.startswith("cuda-")


@pytest.mark.usefixtures("in_process")
def test_shape_that_does_not_fit_in_memory_is_refused_in_one_line(cli):
    ran = cli("tune", *RELU, "--shape", "1Mx1M")
    assert ran.status == 1
    assert "GiB is free; choose a smaller shape" in ran.err.splitlines()[-1]


@pytest.mark.usefixtures("_even_times")
def test_workload_skips_what_cannot_be_tuned_with_one_warning(cli, config_dir, tmp_path):
    good = Problem("relu", "float32", (64,))
    bad = [
        replace(good, op="theirs"),
        replace(good, dtype="int8"),
        replace(good, shape=(0,)),
        replace(good, op="sum"),
    ]
    add_to_workload(tmp_path / "w.json", dict.fromkeys([good, *bad], 1))
    ran = cli("tune", "--workload", tmp_path / "w.json", "--trials", 1, "--device", "cpu")
    assert (ran.status, ran.err.count("warning"), "and 2 more" in ran.err) == (0, 1, True), ran.err
    assert [entry.problem for entry in saved(config_dir)] == [good]


def test_an_activation_has_fifteen_usual_problems_and_all_is_every_op():
    assert len(Selection.parse(["relu"], None, None).problems()) == 15
    assert {p.op for p in Selection.parse(["all"], None, None).problems()} >= {op.name for op in all_ops()}
    fitting = {p.op for p in Selection.parse(["all"], None, ["8x8"]).problems()}
    assert {"relu", "bias_add", "linear"} & fitting == {"relu", "bias_add"}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "say what to tune"),
        ("--op rleu", 'did you mean "relu"'),
        ("--op relu --dtype flaot16", 'did you mean "float16"'),
        ("--op relu --dtype int8", "no kernels for int8"),
        ("--op relu --shape 4x", "malformed shape"),
        ("--op linear --shape 4x4", "[m, k, n]"),
        ("--op relu --device cpuu", 'did you mean "cpu"'),
        ("--op relu --device cuda:99", '"cuda:99"'),
        ("--op relu --trials 0", "1 or more"),
        ("--op relu --trails 5", 'did you mean "--trials"'),
        ("--op relu --import no_such_module", "can't import"),
        ("--op relu --out best.json", "takes a folder"),
    ],
)
def test_wrong_call_is_one_line_and_writes_nothing(cli, config_dir, arguments, words):
    ran = cli("tune", *arguments.split())
    (line,) = ran.err.splitlines()
    assert (ran.status, ran.out, list(config_dir.iterdir())) == (2, "", [])
    assert words in line


@pytest.mark.usefixtures("_even_times")
def test_show_lists_entries_and_explains_each_source(cli, config_dir, monkeypatch):
    assert "no entry matches" in cli("show", "--device", "cpu").out
    cli("tune", *RELU, "--shape", 4096, "--trials", 1)
    assert cli("show", *RELU).out.split()[-1] == "current"
    save_entries(config_dir, CPU.identify(torch.device("cpu")), [replace(saved(config_dir)[0], compiler="old")])
    (listed,) = json.loads(cli("show", *RELU, "--json").out)["entries"]
    assert (listed["state"], listed["shape"]) == ("stale", [4096])
    assert json.loads(cli("show", "--op", "gelu", "--device", "cpu", "--json").out)["entries"] == []
    shapes = ("--shape", "64x64", "--shape", 5000, "--shape", "1M")
    choices = json.loads(cli("show", *RELU, *shapes, "--json").out)["choices"]
    assert [choice["source"] for choice in choices] == ["exact", "nearest", "default"]
    monkeypatch.setenv("FORETUNE_MODE", "strict")
    text = cli("show", *RELU, *shapes).out
    assert all(words in text for words in ('tuned with "old"', "relu float32 4096)", "run `foretune tune"))


@pytest.mark.usefixtures("in_process")
def test_shape_too_large_in_every_dtype_is_one_error_with_readable_sizes(cli):
    ran = cli("tune", "--device", "cpu", "--op", "relu", "--shape", "900G")
    [error] = [line for line in ran.err.splitlines() if line.startswith("error")]
    assert ran.status == 1
    assert re.search(r"and 2 more were not tuned: .* about \d+,\d{3}\.\d GiB", error)
