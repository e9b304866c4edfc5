"""Pruning rules, tuple arguments and the autotuner's attributes."""

import warnings
from unittest import mock

import pytest
import torch

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402

import foretune  # noqa: E402
from foretune.autotune.cli import main  # noqa: E402
from foretune.autotune.targets.base import DeviceProblem  # noqa: E402
from foretune.kernels.configs.workload import read_workload  # noqa: E402
from foretune.kernels.problem import Problem  # noqa: E402
from support import user_kernels as user  # noqa: E402
from support.recording_driver import interpreting  # noqa: E402
from support.tuning import saved, without_workers  # noqa: E402
from support.user_kernels import blocks, define, grid, launch, save, stored  # noqa: E402
from support.work import calls_made  # noqa: E402

pytestmark = [pytest.mark.triton, pytest.mark.filterwarnings("error::foretune.ForetuneWarning")]


@pytest.fixture(autouse=True)
def _pretended_gpu(monkeypatch):
    timer = user.ScriptedTimer(lambda knobs: 10 + abs(knobs["BLOCK"] - 64) - knobs.get("UNROLL", 0))
    monkeypatch.setattr(DeviceProblem, "timer", lambda subject: timer)
    without_workers(monkeypatch)
    user.without_probes(monkeypatch)
    with user.own_registry(), interpreting():
        yield


def at(n, dtype="float32", op="double"):
    return Problem(op, dtype, (n,))


def pruned_by(rule):
    return {"prune_configs_by": {"early_config_prune": rule}}


def keeping(allows):
    return pruned_by(lambda configs, named, **_: [c for c in configs if allows(c.kwargs["BLOCK"], named)])


@triton.jit
def row_sum(x, out, width, other, BLOCK: tl.constexpr):
    total = tl.zeros([BLOCK], tl.float32)
    for start in range(128 // BLOCK):
        total += tl.load(x + start * BLOCK + tl.arange(0, BLOCK)) * (start * BLOCK < width)
    tl.store(out, tl.sum(total))


READERS = {
    "argument": lambda named: named["width"],
    "shape": lambda named: named["x"].shape[0],
    "stride": lambda named: named["other"].stride(0),
    "value": lambda named: named["out"].item(),
}


class TestPruning:
    @pytest.mark.parametrize("read", READERS)
    def test_rule_holds_for_whatever_it_reads_outside_the_key(self, read):
        rule = keeping(lambda block, named: block <= READERS[read](named))
        kernel = define(row_sum, key=[], configs=blocks(128, 32), **rule)
        for width in (128, 32, 128):
            # Only what this rule reads changes between launches.
            given = dict.fromkeys(READERS, 128) | {read: width}
            x, other = torch.ones(128)[: given["shape"]], torch.ones(256)[:: given["stride"]][:2]
            out = torch.full((1,), float(given["value"]))
            kernel[(1,)](x, out, given["argument"], other)
            assert (kernel.best_config.kwargs["BLOCK"], out.item()) == (width, given["argument"])

    def test_rule_is_not_asked_again_for_a_launch_that_looks_the_same(self):
        asked = []
        kernel = define(**keeping(lambda block, named: asked.append(named["x"].numel() * named["x"].shape[0]) or 1))
        launch(kernel, 9)
        asked.clear()
        kernel[lambda meta: (1,)](torch.ones(9), torch.ones(9), 9)
        assert asked == []

    def test_entry_that_the_rule_excludes_for_one_launch_serves_the_next(self, config_dir):
        save(config_dir, {Problem("double", "float32", ()): stored(128)})
        kernel = define(key=[], **keeping(lambda block, named: block <= named["n"]))
        with pytest.warns(foretune.ForetuneWarning, match="not valid for this launch") as caught:
            assert [launch(kernel, n) for n in (40, 128, 41, 128)] == [32, 128, 32, 128]
        assert len(caught) == 1


@triton.jit
def unrolled(x, out, n, BLOCK: tl.constexpr, UNROLL: tl.constexpr = 1):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, i < n) * 2, i < n)


@triton.jit
def must_unroll(x, out, n, BLOCK: tl.constexpr, UNROLL: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, i < n) * 2, i < n)


def add_unroll(configs, named, **_):
    return [triton.Config({**config.kwargs, "UNROLL": unroll}) for config in configs for unroll in (2, 4)]


@pytest.mark.parametrize("function", [unrolled, must_unroll])
def test_knob_that_a_rule_adds_is_tuned_checked_and_launched(function, config_dir):
    kernel = define(function, name="double", **pruned_by(add_unroll))
    assert main(["tune", "--op", "double", "--dtype", "float32", "--shape", "64"]) == 0
    assert main(["check"]) == 0
    with foretune.mode("strict"):
        assert (launch(kernel, 64), kernel.best_config.kwargs["UNROLL"]) == (64, 4)
    with pytest.raises(ValueError, match="launched with UNROLL"):
        kernel[grid](torch.ones(4), torch.ones(4), 4, UNROLL=1)


@triton.jit
def paired(pair, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(pair[1] + i, tl.load(pair[0] + i, i < n) * 2, i < n)


def pair_inputs(key, dtype, device):
    dtypes = key.get("pair", dtype or torch.float32)
    first, second = dtypes if isinstance(dtypes, tuple) else (dtypes, dtypes)
    x = torch.arange(key["n"], device=device).to(first)
    return {"grid": grid, "pair": (x, torch.zeros_like(x, dtype=second)), "n": key["n"]}


def launch_pair(kernel, *dtypes):
    pair = tuple(torch.ones(64, dtype=dtype) for dtype in dtypes)
    kernel[grid](pair, 64)
    assert pair[1].tolist() == [2] * 64
    return kernel.best_config.kwargs["BLOCK"]


class TestTuples:
    @pytest.fixture
    def kernel(self):
        def reference(args):
            return {"pair": (args["pair"][0], args["pair"][0].to(args["pair"][1].dtype) * 2)}

        return define(paired, inputs=pair_inputs, reference=reference, restore_value=["pair"])

    def test_each_mix_of_dtypes_is_a_problem_that_can_be_tuned(self, kernel, tmp_path, config_dir):
        mixes = [(torch.float16,) * 2, (torch.float32,) * 2, (torch.float16, torch.float32)]
        with foretune.record(tmp_path / "w.json"):
            assert [launch_pair(kernel, *mix) for mix in mixes] == [32] * 3
        dtypes = {"float16:pair=float16", "float32:pair=float32", "float16:pair=float16+float32"}
        assert {problem.typed for problem in read_workload(tmp_path / "w.json")} == dtypes
        assert main(["tune", "--workload", str(tmp_path / "w.json")]) == 0
        assert {entry.problem.typed for entry in saved(config_dir)} == dtypes
        with foretune.mode("strict"):
            assert [launch_pair(kernel, *mix) for mix in mixes] == [64] * 3

    def test_entry_for_one_dtype_does_not_serve_another(self, kernel):
        assert main(["tune", "--op", "paired", "--dtype", "float16", "--shape", "64"]) == 0
        with pytest.warns(foretune.ForetuneWarning, match="no valid entry for paired float32"):
            assert [launch_pair(kernel, dtype, dtype) for dtype in (torch.float16, torch.float32)] == [64, 32]


class TestAttributes:
    def test_configs_can_be_replaced_or_edited(self):
        kernel = define()
        assert launch(kernel, 9) == 32
        kernel.configs = mine = blocks(16, 64)
        assert launch(kernel, 9) == 16
        del kernel.configs[0]
        assert launch(kernel, 9) == 64
        mine[:] = blocks(8)
        assert launch(kernel, 9) == 8

    def test_new_configs_are_what_is_tuned(self, config_dir):
        define().configs = blocks(16, 256)
        assert main(["tune", "--op", "double", "--dtype", "float32", "--shape", "64"]) == 0
        assert [entry.config["BLOCK"] for entry in saved(config_dir)] == [16]

    def test_entry_applies_again_once_its_config_is_back(self, config_dir):
        save(config_dir, {at(9): stored(64)})
        kernel = define()
        whole, kernel.configs = kernel.configs, blocks(16)
        with pytest.warns(foretune.ForetuneWarning, match="not among the kernel's configs"):
            assert launch(kernel, 9) == 16
        kernel.configs = whole
        assert launch(kernel, 9) == 64

    def test_cache_has_the_keys_that_tritons_has(self):
        ours = define()
        theirs = triton.autotune(blocks(32, 64), ["n"], do_bench=lambda call, quantiles: [1, 1, 1])(user.double)
        for kernel in (ours, theirs):
            launch(kernel, 9)
            kernel[grid](out=torch.ones(5), n=5, x=torch.ones(5).half())
        assert ours.cache == theirs.cache

    def test_clearing_the_cache_chooses_again_and_a_config_put_there_is_used(self):
        least = [32]
        kernel = define(**keeping(lambda block, named: block >= least[0]))
        assert launch(kernel, 9) == 32
        least[0] = 64
        kernel.cache.clear()
        assert launch(kernel, 9) == 64
        [key] = kernel.cache
        kernel.cache[key] = blocks(128)[0]
        assert launch(kernel, 9) == 128
        kernel.cache = {key: blocks(32)[0]}  # Triton prunes only for a key that isn't there.
        assert launch(kernel, 9) == 32

    def test_config_that_is_edited_in_place_is_launched_as_it_is_now(self):
        seen = []
        kernel = define(triton.heuristics({"FAULT": lambda args: seen.append(args["BLOCK"]) or 0})(user.double))
        launch(kernel, 9)
        kernel.configs[0].kwargs["BLOCK"] = 16
        launch(kernel, 9)
        assert seen == [32, 16]

    def test_rules_and_keys_can_be_set(self, config_dir):
        kernel = define()
        assert (launch(kernel, 9), kernel.early_config_prune, kernel.reset_to_zero) == (32, None, [])
        kernel.early_config_prune = lambda configs, named, **_: configs[1:]
        assert (launch(kernel, 9), kernel.prune_configs({"n": 9})) == (64, blocks(64, 128))
        kernel.keys = []
        save(config_dir, {Problem("double", "float32", ()): stored(128)})
        assert launch(kernel, 9) == 128
        with pytest.raises(TypeError, match='did you mean "out"'):
            kernel.restore_value = ["outt"]


@pytest.mark.parametrize("valid", [None, lambda meta: meta["BLOCK"] < 128])
@mock.patch.object(triton.JITFunction, "run", user.do_nothing)
def test_new_size_costs_about_the_same_among_a_hundred_times_the_entries(config_dir, valid):
    kernel, x, work = define(valid=valid), torch.ones(1), []
    for count in (10, 1000):
        save(config_dir, {at(2000): stored(64)} | {at(1000 + 2 * n): stored(128) for n in range(count) if n != 500})
        kernel[grid](x, x, 1001)
        work.append(calls_made(lambda: kernel[grid](x, x, 1003)))
        assert kernel.best_config.kwargs["BLOCK"] == (64 if valid else 128)
    assert work[1] < 1.5 * work[0]


def test_entry_with_a_typo_is_named_at_a_launch(config_dir, monkeypatch):
    monkeypatch.setattr("foretune.kernels.errors._warned", set())
    save(config_dir, {at(9, "flaot32"): stored(64)})
    kernel = define()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [launch(kernel, n) for n in (9, 10)] == [32, 32]
    typo, miss = (str(warning.message) for warning in caught if warning.category is foretune.ForetuneWarning)
    assert 'did you mean "float32"?' in typo
    assert "runs with its default config" in miss
