"""Inductor's Triton kernels, with the interpreter's values and scripted times."""

import importlib
import json
import os
import re
import subprocess
import sys
import warnings
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402
from torch._inductor.runtime.hints import ReductionHint  # noqa: E402

import foretune  # noqa: E402
from foretune.autotune.cli import main  # noqa: E402
from foretune.autotune.drivers.program.command import environment_for  # noqa: E402
from foretune.autotune.targets.base import DeviceProblem  # noqa: E402
from foretune.kernels.backends.base import Timer  # noqa: E402
from foretune.kernels.configs.config_file import save_entries  # noqa: E402
from foretune.kernels.inductor import hooks  # noqa: E402
from support import pretend_gpu, pretend_inductor  # noqa: E402
from support import user_kernels as user  # noqa: E402
from support.recording_driver import H100  # noqa: E402
from support.tuning import loopback_only, saved  # noqa: E402

X = torch.arange(256.0) - 100


def cost(knobs):
    """The fastest is a config that only coordinate descent would reach."""
    return 10 + abs(knobs.get("XBLOCK", knobs.get("BLOCK", 64)) - 64) + (knobs["num_warps"] != 2)


@pytest.fixture
def kernels(monkeypatch, tmp_path):
    """The name and constants of each kernel that Inductor has compiled."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    monkeypatch.setattr(DeviceProblem, "timer", lambda subject: user.ScriptedTimer(cost))
    with user.patched(), pretend_inductor.inductor_on_the_stand_in() as compiled:
        yield compiled


def blocks_of(kernels):
    blocks = [constants["XBLOCK"] for _, constants in kernels]
    kernels.clear()
    return blocks


def scaled(x):
    return x.relu() * 3


def test_generated_kernel_is_tuned_despite_warm_caches_and_only_the_winner_is_compiled(
    kernels, compiled, tuning, config_dir, capsys
):
    with pytest.warns(foretune.ForetuneWarning, match="Inductor's untimed default") as caught:
        compiled(scaled, X)
    assert (len(blocks_of(kernels)), sum(w.category is foretune.ForetuneWarning for w in caught)) == (1, 1)
    with (
        foretune.mode("strict"),
        pytest.raises(foretune.NotTunedError, match=r"no valid entry for inductor\.pointwise"),
    ):
        compiled(scaled, X)

    with tuning():
        compiled(scaled, X)
    [entry] = saved(config_dir)
    assert (entry.problem.sizes, entry.config) == ("xnumel=256", {"XBLOCK": 64, "num_warps": 2, "num_stages": 1})
    kernels.clear()
    compiled(scaled, X)
    assert blocks_of(kernels) == [64]

    # An unrelated edit changes the kernel's name and number, and not its key.
    with foretune.mode("strict"):
        compiled(lambda other, x: (other @ other, scaled(x)), torch.eye(2).double(), X)
    assert blocks_of(kernels) == [64]

    assert main(["show", "--device", "cpu"]) == main(["check", str(config_dir)]) == 0
    assert "mul_relu" in capsys.readouterr().out

    save_entries(config_dir, H100, [replace(entry, config=entry.config | {"XBLOCK": 32}, compiler="torch 2.0")])
    with foretune.mode("strict"):
        compiled(scaled, X)
    assert (blocks_of(kernels), main(["check", str(config_dir)])) == ([32], 1)
    with tuning(missing=True, trials=2):
        compiled(scaled, X)
    assert main(["check", str(config_dir)]) == 0


def test_candidate_with_wrong_values_is_rejected(kernels, compiled, tuning, config_dir):
    run = pretend_inductor.Interpreted.run

    def skipping_a_block(kernel, x, *rest):
        run(kernel, x - (rest[-1] == 64), *rest)

    with mock.patch.object(pretend_inductor.Interpreted, "run", skipping_a_block), tuning():
        compiled(scaled, X)
    assert (saved(config_dir)[0].config["XBLOCK"], "rejected (wrong)" in tuning.said) == (32, True)


def test_entry_for_a_dynamic_size_serves_the_others(kernels, compiled, tuning):
    with tuning():
        compiled(scaled, X, dynamic=True)
    kernels.clear()
    with foretune.mode("strict"):
        compiled(scaled, torch.randn(1000), dynamic=True)
    assert blocks_of(kernels) == [64]


@pytest.mark.parametrize("make", [user.autotuned, lambda: user.define(space={"BLOCK": [32, 64, 128]}, inputs=None)])
def test_users_kernel_in_a_graph_is_tuned_at_each_size_that_it_meets(make, kernels, tuning, config_dir):
    kernel = make()

    def double(x):
        out = torch.empty_like(x)
        kernel[user.grid](x, out, len(x), FAULT=0)
        return out

    def run():
        torch.compiler.reset()
        function = torch.compile(double, fullgraph=True, dynamic=True)
        assert all(torch.equal(function(X[:size].clone()), 2 * X[:size]) for size in (100, 200))

    with tuning():
        run()
    assert [(entry.problem.shape[0], entry.config["BLOCK"]) for entry in saved(config_dir)] == [(100, 64), (200, 64)]
    kernels.clear()
    with foretune.mode("strict"):
        run()
    assert {constants["BLOCK"] for _, constants in kernels} == {64}


@triton.jit
def strided(x, stride, unused, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, 2 * tl.load(x + i * stride, i < n), i < n)


def test_users_kernel_in_a_graph_is_tuned_with_the_ones_and_nones_that_inductor_compiles_in(
    kernels, tuning, config_dir
):
    kernel = user.autotuned(kernel=strided)

    def double(x):
        out = torch.empty_like(x)
        kernel[user.grid](x, x.stride(0), None, out, len(x))
        return out

    with tuning():
        assert torch.equal(torch.compile(double, fullgraph=True)(X), 2 * X)
    assert [entry.config["BLOCK"] for entry in saved(config_dir)] == [64]


def test_users_kernel_still_saves_the_binary_that_a_cpp_wrapper_needs_while_tuning(kernels, tuning):
    kernel, out, tuner = (
        user.autotuned(),
        torch.empty_like(X),
        torch._inductor.runtime.triton_heuristics.CachingAutotuner,
    )
    save = mock.Mock()
    with mock.patch.multiple(tuner, create=True, save_gpu_kernel=save, save_cpu_kernel=save), tuning():
        torch.compile(lambda: kernel[user.grid](X, out, len(X), FAULT=0), options={"triton.store_cubin": True})()
    assert (save.call_count, torch.equal(out, 2 * X)) == (1, True)


def test_foreach_kernel_is_tuned(kernels, compiled, tuning, config_dir):
    with tuning():
        compiled(lambda x, y: torch._foreach_mul([x, y], 2.0), X, X[:100].clone())
    assert [(entry.problem.op, entry.config["num_warps"]) for entry in saved(config_dir)] == [("inductor.foreach", 2)]


def test_split_scan_gets_no_block_that_overruns_its_workspace(kernels):
    from foretune.kernels.inductor.internals import TritonKernel

    with mock.patch.object(torch._inductor.ir.Scan, "num_splits", return_value=(ReductionHint.INNER, 8)):
        code = torch._inductor.utils.get_code(torch.compile(lambda x: x.cumsum(0)), torch.ones(2**14))[0]
    kernel = TritonKernel(*re.search(r"async_compile.triton\('(triton_spl\w+)', '''(.*?)'''", code, re.DOTALL).groups())
    blocks = [size for size in kernel.values("R0_BLOCK") if kernel.allows(kernel.configs[0] | {"R0_BLOCK": size})]
    assert min(blocks) == torch._inductor.config.triton.min_split_scan_rblock


def test_split_of_a_reduction_and_default_of_flex_attention_are_inductors_untimed_ones(kernels):
    from torch._inductor import choices, compile_fx, config  # noqa: F401
    from torch._inductor.runtime.coordinate_descent_tuner import CoordescTuner

    assert CoordescTuner.autotune_single_field(user.no_timing, 32, 8) == 32
    [default] = choices.InductorChoices().get_flex_decode_configs(64, torch.float32, "cpu")
    with config.patch(max_autotune=True):
        first, *others = choices.InductorChoices().get_flex_decode_configs(64, torch.float32, "cpu")
    assert (first, len(others) > 1) == (default, True)


def test_key_of_a_template_holds_no_device_index_and_no_example_of_a_dynamic_size():
    from foretune.kernels.inductor import internals, templates

    def key(rows, index):
        node = torch.fx.Graph().call_function(torch.ones, (), {"device": torch.device("cuda", index)})
        selection = SimpleNamespace(_graph=SimpleNamespace(module=None), _node=node)
        x = internals.Operand(torch.float32, (rows, 64), (64, 1), (True, False))
        weight = internals.Operand(torch.float32, (64, 64), (64, 1), (False, False))
        problem = templates._problem("mm", [x, x, weight], internals.Selection.computation(selection))
        return problem.kind, len(problem.shape)

    assert key(64, 0) == key(32, 3)


def test_timing_by_any_other_path_is_an_error_that_names_the_kernel(kernels):
    """A graph that was compiled while nothing was patched has kernels that time at their first launch."""
    foretune.unpatch_triton()
    code = torch._inductor.utils.get_code(torch.compile(scaled, mode="max-autotune-no-cudagraphs"), X)[0]
    module = torch._inductor.codecache.PyCodeCache.load(code)
    foretune.patch_triton()
    with foretune.mode("strict"):
        with pytest.raises(foretune.NotTunedError, match="Inductor times triton_poi_fused_mul_relu_0"):
            module.call([X.clone()])
        with pytest.raises(foretune.NotTunedError, match=r"Triton times support\.user_kernels\.double"):
            user.autotuned()._bench(X, X.clone(), len(X), config=user.blocks(32)[0], grid=user.grid)


def test_unknown_torch_is_left_alone_with_one_warning_or_in_strict_mode_an_error(kernels, monkeypatch):
    compiler, selector = sys.modules["torch._inductor.compile_fx"], torch._inductor.select_algorithm
    monkeypatch.setattr(compiler, "compile_fx", lambda: "torch's")
    monkeypatch.delattr(selector.AlgorithmSelectorCache, "get_inputs")
    for name in ("internals", "generated", "templates"):
        monkeypatch.delitem(sys.modules, f"foretune.kernels.inductor.{name}")
        monkeypatch.delattr(importlib.import_module("foretune.kernels.inductor"), name)
    hooks._hook()
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert [compiler.compile_fx(), compiler.compile_fx()] == ["torch's"] * 2
    assert ["get_inputs has changed" in str(warning.message) for warning in caught] == [True]
    with foretune.mode("strict"), pytest.raises(foretune.NotTunedError, match="unknown to us"):
        compiler.compile_fx()


def test_two_ranks_tune_a_training_step_and_serve_it_with_the_scripted_winners(
    config_dir, tmp_path, monkeypatch, capfd
):
    program = Path(__file__).parents[2] / "programs" / "compiled_model.py"
    command = [*loopback_only(), sys.executable, pretend_gpu.__file__, sys.executable, os.fspath(program)]
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))

    monkeypatch.setenv("PRETEND_GPU_LOG", str(log := tmp_path / "launches"))

    def take_launches():
        launches = [json.loads(line) for line in log.read_text().splitlines()]
        log.unlink()
        return launches

    assert main(["tune", "--trials", "3", "--", *command, str(tmp_path / "first")]) == 0, "".join(capfd.readouterr())
    timed = [launch for launch in take_launches() if launch["timed"]]
    kinds = ("mm", "pointwise", "persistent_reduction", "flex_attention", "flex_attention_backward")
    assert {entry.problem.op for entry in saved(config_dir)} == {f"inductor.{kind}" for kind in kinds}
    # Each block of queries sees one block of keys in the program's mask, and both in the one that Inductor makes up.
    assert {launch["blocks"] for launch in timed if "blocks" in launch} == {2}

    fastest = {}
    for launch in sorted(timed, key=lambda each: -pretend_gpu.scripted_time(each["kernel"], each["settings"])):
        fastest[launch["kernel"]] = launch["settings"]
    strict = environment_for(command, False) | {"FORETUNE_MODE": "strict"}
    subprocess.run([*command, tmp_path / "second"], env=strict, check=True)
    by_rank = defaultdict(list)
    for launch in take_launches():
        by_rank[launch["pid"]].append((launch["kernel"], launch["settings"], launch["timed"]))
    first, second = by_rank.values()
    assert first == second
    assert len(first) >= 6
    assert all(settings in fastest.values() and not is_timed for _, settings, is_timed in first)


class EvenTimer(Timer):
    def sampler(self, call, tensors):
        return lambda: 1.0


def test_integer_product_is_not_checked_on_zeros(kernels, compiled, tuning, monkeypatch):
    monkeypatch.setattr(pretend_inductor.Interpreted, "run", lambda kernel, *values: values[-1].zero_())
    monkeypatch.setattr(DeviceProblem, "timer", lambda subject: EvenTimer())
    monkeypatch.setattr(DeviceProblem, "trials", 2)
    with tuning():
        compiled(torch._int_mm, *torch.ones(2, 32, 32, dtype=torch.int8))
    assert "rejected (wrong)" in tuning.said, tuning.said
