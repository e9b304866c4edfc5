import math
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402

import foretune  # noqa: E402
from foretune.kernels.configs.size_range import SizeRange  # noqa: E402
from foretune.kernels.configs.workload import read_workload  # noqa: E402
from foretune.kernels.errors import DefinitionError, NotTunedError, UsageError  # noqa: E402
from foretune.kernels.problem import Problem  # noqa: E402
from foretune.kernels.triton_kernels.choosing import LaunchChooser  # noqa: E402
from foretune.kernels.triton_kernels.source import source_hash  # noqa: E402
from support import user_kernels as user  # noqa: E402
from support.recording_driver import A100, H100, interpreting, recording  # noqa: E402
from support.rules import save_tuned  # noqa: E402
from support.user_kernels import blocks, define, grid, launch, save, stored  # noqa: E402

pytestmark = [pytest.mark.triton, pytest.mark.filterwarnings("error::foretune.ForetuneWarning")]


@pytest.fixture(autouse=True)
def _own_registry():
    with user.own_registry():
        yield


@pytest.fixture
def untuned_sizes():
    """For a test that also launches sizes which no entry covers."""
    warnings.filterwarnings("ignore", "no valid entry for")


@pytest.fixture
def gpu():
    with interpreting() as gpu:
        yield gpu


def at(n, dtype="float32", op="double"):
    return Problem(op, dtype, (n,))


@pytest.mark.usefixtures("gpu")
class TestLookup:
    def test_exact_then_nearest_span_then_default(self, config_dir, untuned_sizes):
        save(config_dir, {at(100): stored(64), at(200): stored(128)})
        kernel = define()
        assert [launch(kernel, n) for n in (100, 200, 120, 700, 900, 20)] == [64, 128, 64, 128, 32, 64]
        assert launch(kernel, 100, torch.float16) == 32

    def test_rule_ranks_the_configs_that_were_checked_and_lends_none_beyond(self, config_dir, untuned_sizes):
        times = {(16,): [1.0, 1.02], (1024,): [3.0, 1.0]}
        key, code = ("double", "float32"), user.as_tuned(at(1))["kernel_hash"]
        span = {"checked": SizeRange((1,), (2000,)), "ranges": [((16,), (1024,))]}
        save_tuned(config_dir, H100, key, [stored(128), stored(64)], times, kernel_hash=code, **span)
        kernel = define()
        assert [launch(kernel, n) for n in (16, 60, 2000, 2001)] == [128, 64, 64, 32]

    def test_span_is_no_evidence_where_the_kernel_allows_no_checked_config(self, config_dir):
        save(config_dir, {at(128): stored(128), at(256): stored(64)})
        kernel = define(valid=lambda meta: meta["n"] % meta["BLOCK"] == 0)
        with foretune.mode("strict"):
            assert launch(kernel, 192) == 64
            with pytest.raises(NotTunedError):
                launch(kernel, 160)

    def test_another_models_file_is_not_used(self, config_dir):
        save(config_dir, {at(100): stored(64)}, A100)
        assert launch(define(), 100) == 32

    @pytest.mark.parametrize("by_pruning", [False, True])
    def test_nearest_entry_that_is_invalid_here_is_passed_over_but_not_forgotten(
        self, config_dir, by_pruning, untuned_sizes
    ):
        def prune(configs, named_args, **kwargs):
            return [config for config in configs if named_args["n"] % config.kwargs["BLOCK"] == 0]

        save(config_dir, {at(256): stored(128), at(64): stored(64)})
        rule = {"valid": lambda meta: meta["n"] % meta["BLOCK"] == 0}
        kernel = define(**{"prune_configs_by": {"early_config_prune": prune}} if by_pruning else rule)
        assert [launch(kernel, n) for n in (192, 224, 256)] == [64, 32, 128]

    def test_rule_holds_for_arguments_outside_the_key(self):
        kernel = define(key=[], valid=lambda meta: meta["BLOCK"] >= meta["n"])
        assert [launch(kernel, n) for n in (20, 100)] == [32, 128]
        with pytest.raises(UsageError, match="no config is valid"):
            launch(kernel, 200)

    @pytest.mark.parametrize("space", [{}, {"space": {"BLOCK": [32, 64]}}])
    def test_launch_that_the_rule_keeps_from_an_entry_does_not_keep_later_ones_from_it(self, config_dir, space):
        save(config_dir, {Problem("double", "float32", ()): {"BLOCK": 64} if space else stored(64)})
        kernel = define(key=[], valid=lambda meta: meta["n"] % meta["BLOCK"] == 0, **space)
        with pytest.warns(foretune.ForetuneWarning, match="not valid for this launch") as caught:
            assert [launch(kernel, n) for n in (96, 128, 96, 128)] == [32, 64, 32, 64]
        assert len(caught) == 1

    def test_entry_that_is_no_candidate_gives_one_warning_and_the_default(self, config_dir):
        save(config_dir, {at(100): stored(48)})
        kernel = define()
        with pytest.warns(foretune.ForetuneWarning, match="line 5.*not among the kernel's configs") as caught:
            assert [launch(kernel, n) for n in (100, 100, 101)] == [32, 32, 32]
        assert len(caught) == 1

    def test_a_key_is_looked_up_once(self, monkeypatch):
        calls, real = [], LaunchChooser.choices
        monkeypatch.setattr(LaunchChooser, "choices", lambda *args: calls.append(args[0].problem.keyed) or real(*args))
        kernel = define()
        for n in (10, 10, 11, 10, 11):
            launch(kernel, n)
        assert calls == [at(10), at(11)]

    def test_modes(self, config_dir):
        save(config_dir, {at(100): stored(64)})
        kernel = define(reference=lambda args: {"out": args["x"] * 7})
        assert launch(kernel, 100) == 64
        with foretune.mode("default"):
            assert launch(kernel, 100) == 32
        with foretune.mode("strict"):
            assert launch(kernel, 110) == 64
            with pytest.raises(foretune.NotTunedError, match="--op double --dtype float32 --shape 500`"):
                launch(kernel, 500)
        x, out = torch.ones(100), torch.zeros(100)
        with foretune.mode("torch"):
            kernel.warmup(x, out, 100, grid=grid)
            kernel[grid](x, out, 100)
            assert launch(define(reference=None), 100) == 32
        assert torch.equal(out, 7 * x)

    def test_mode_torch_still_writes_the_outputs_that_the_reference_leaves_out(self):
        x, out = torch.ones(100), torch.zeros(100)
        with foretune.mode("torch"):
            define(reference=lambda args: {"x": args["out"]})[grid](x, out, 100)
        assert (set(x.tolist()), set(out.tolist())) == ({0}, {2})

    def test_space_gives_its_named_default_else_its_first_valid_config(self, config_dir):
        space = {"BLOCK": [16, 32, 64], "num_warps": [2, 8]}
        assert launch(define(space=space, valid=lambda meta: meta["BLOCK"] > 16), 9) == 32
        kernel = define(space=space, default={"BLOCK": 64})
        assert (launch(kernel, 9), kernel.best_config.num_warps) == (64, 2)
        save(config_dir, {at(9): {"BLOCK": 16, "num_warps": 8}})
        assert (launch(kernel, 9), kernel.best_config.num_warps) == (16, 8)

    def test_performance_model_picks_the_default(self):
        pruning = {"perf_model": lambda n, BLOCK, **others: abs(n - BLOCK), "top_k": 1}
        assert launch(define(prune_configs_by=pruning), 70) == 64

    def test_config_that_the_performance_model_rules_out_is_not_served_from_an_entry(self, config_dir):
        pruning = {"perf_model": lambda n, BLOCK, **others: BLOCK if n <= BLOCK else math.inf, "top_k": 2}
        kernel, x, out = define(prune_configs_by=pruning), torch.ones(60), torch.zeros(60)
        save(config_dir, {at(60): stored(32)}, kernel_hash=kernel.launcher.spec.kernel_hash)
        with pytest.warns(foretune.ForetuneWarning):
            kernel[(1,)](x, out, 60)
        assert out.tolist() == [2] * 60

    def test_invalid_config_takes_none_of_the_performance_models_places(self):
        pruning = {"perf_model": lambda BLOCK, **others: BLOCK, "top_k": 1}
        assert launch(define(prune_configs_by=pruning, valid=lambda meta: meta["BLOCK"] > 32), 70) == 64

    def test_mode_reaches_a_launch_in_the_backward_pass_of_its_block_and_no_other_threads(self):
        kernel = define(default={"BLOCK": 64})

        class Doubled(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: 2 * x)
            backward = staticmethod(lambda ctx, gradient: gradient * launch(kernel, 9))

        x = torch.ones((), requires_grad=True)
        outside = Doubled.apply(x)
        with foretune.mode("strict"), ThreadPoolExecutor(1) as thread:
            with pytest.raises(NotTunedError):
                thread.submit(Doubled.apply(x).backward).result()
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                thread.submit(outside.backward).result()
                assert (thread.submit(launch, kernel, 9).result(), x.grad.item()) == (64, 64)

    def test_namesakes_warn_and_use_only_their_own_entries(self, config_dir):
        first = define()
        save(config_dir, {at(100): stored(64)}, kernel_hash=first.launcher.spec.kernel_hash)
        with pytest.warns(foretune.ForetuneWarning, match="share the name"):
            second = define(user.accumulate, name="double")
        second[grid](torch.ones(100), torch.ones(100), 100)
        assert (second.best_config.kwargs["BLOCK"], launch(first, 100)) == (32, 64)


@pytest.mark.usefixtures("gpu")
class TestAsInTriton:
    @pytest.mark.parametrize("space", [{}, {"space": {"BLOCK": [32, 64]}}])
    def test_argument_is_zeroed_at_the_first_launch_of_a_key_in_whatever_mode(self, space):
        def reference(args):
            return {"out": args["out"] + args["x"]}

        kernel, out = (
            define(user.accumulate, reset_to_zero=["out"], reference=reference, **space),
            torch.full((9,), 7.0),
        )
        kernel.warmup(out, out, 9, grid=grid)
        assert out.tolist() == [7] * 9
        for count, mode in enumerate(["torch", "tuned", "default"], 1):
            with foretune.mode(mode):
                kernel[grid](torch.ones(9), out, 9)
            assert out.tolist() == [count] * 9

    def test_each_tensor_in_the_key_is_a_new_key_where_that_decides_what_is_zeroed(self):
        kernel, x = define(user.accumulate, key=["out"], reset_to_zero=["out"]), torch.ones(9)
        outs = [torch.full((9,), 7.0) for _ in range(2)]
        for out in outs * 2:
            kernel[grid](x, out, 9)
        assert [out.tolist() for out in outs] == [[2] * 9] * 2

    def test_configs_pre_hook_runs_at_every_launch(self):
        seen = []
        kernel = define(configs=blocks(32, 64, pre_hook=lambda args: seen.append((args["n"], args["BLOCK"]))))
        for _ in range(2):
            launch(kernel, 9)
        assert seen == [(9, 32)] * 2

    def test_keywords_and_positions_name_the_same_problem(self, config_dir):
        save(config_dir, {at(100): stored(128)})
        kernel, x, out = define(), torch.ones(100), torch.zeros(100)
        kernel[(1,)](n=100, out=out, x=x)
        assert kernel.best_config == blocks(128)[0]
        assert torch.equal(out, 2 * x)

    def test_passing_a_knob_is_an_error(self):
        with pytest.raises(ValueError, match="launched with BLOCK, which its configs set"):
            define()[grid](torch.ones(4), torch.ones(4), 4, BLOCK=32)

    def test_heuristics_above_feed_the_key_and_those_below_see_the_config(self, config_dir):
        save(config_dir, {at(100): stored(64)})
        seen = []
        below = triton.heuristics({"FAULT": lambda args: seen.append(args["BLOCK"]) or 0})(user.double)
        above = triton.heuristics({"n": lambda args: len(args["x"])})(define(below, key=["n", "FAULT"]))
        x, out = torch.ones(100), torch.zeros(100)
        above[grid](x, out)
        assert seen == [64]
        assert torch.equal(out, 2 * x)

    def test_torch_compile_breaks_its_graph_around_a_kernel_with_hooks(self, config_dir):
        save(config_dir, {at(100): stored(64)})
        kernel = define(configs=blocks(32, 64, pre_hook=lambda args: None))

        @torch.compile(backend="eager")
        def model(x):
            out = torch.empty_like(x)
            kernel[(2,)](x + 1, out, 100)
            return out + 1

        assert model(torch.ones(100)).tolist() == [5.0] * 100
        assert kernel.best_config.kwargs["BLOCK"] == 64

    def test_launches_are_recorded_but_warm_ups_are_not(self, tmp_path):
        kernel = define()
        with foretune.record(tmp_path / "workload.json"):
            for n in (10, 10, 20):
                launch(kernel, n)
            kernel.warmup(torch.float32, torch.float32, 30, grid=(1,))
        assert read_workload(tmp_path / "workload.json") == {at(10): 2, at(20): 1}


@triton.jit
def picky(x, out, n, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK == 64)
    tl.store(out + tl.arange(0, BLOCK), 0.0)


def test_config_that_triton_refuses_is_passed_over(config_dir, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    save(config_dir, {at(100, op="picky"): stored(128)}, kernel_hash=source_hash(picky))
    kernel, x = define(picky), torch.ones(100)
    with recording() as gpu:
        with pytest.warns(foretune.ForetuneWarning, match="can't be launched"):
            kernel[grid](x, x, 100)
        kernel[grid](x, x, 100)
    assert [run.arguments["BLOCK"] for run in gpu.launches] == [64, 64]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"key": ["m"]}, 'key: unknown argument "m"'),
        ({"restore_value": ["outt"]}, 'did you mean "out"'),
        ({"configs": None}, "either configs"),
        ({"configs": [{"BLOCK": 32}]}, "triton.Config objects"),
        ({"space": {"BLOCK": 32}}, "list of its values"),
        ({"space": {"BLOCK": []}}, "no values"),
        ({"space": {"BLOCK": [32]}, "prune_configs_by": {"top_k": 1}}, "give valid="),
        ({"prune_configs_by": {"early_prune": len}}, 'did you mean "early_config_prune"'),
        ({"prune_configs_by": {"perf_model": len, "top_k": 0}}, "top_k must be"),
        ({"default": {"BLOCK": 48}}, "default is no candidate"),
        ({"refrence": len}, 'did you mean "reference"'),
        ({"inputs": {}}, "inputs must be a function"),
        ({"tolerance": 2}, "tolerance is relative"),
        ({"dtypes": ["float61"]}, "unknown dtype"),
        ({"name": "relu"}, "is taken"),
        ({"name": "a b"}, "one word"),
        ({"kernel": user.grid}, "above @triton.jit"),
        ({"kernel": triton.autotune(blocks(32), [])(user.double)}, "tuned twice"),
    ],
)
def test_wrong_definition_is_refused_when_it_is_made(options, words):
    with pytest.raises(DefinitionError, match=words):
        define(**options)


def test_tritons_timing_options_are_accepted_and_redefining_is_silent():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(2):
            kernel = foretune.tunable(blocks(32, 64), ["n"], warmup=5, cache_results=True)(user.double)
    assert (kernel.configs, kernel.keys, kernel.fn) == (blocks(32, 64), ["n"], user.double)
