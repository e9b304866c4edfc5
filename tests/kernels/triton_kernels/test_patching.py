"""Serving kernels that don't know of Foretune."""

import math
from unittest import mock

import pytest
import torch

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402
from triton.runtime.autotuner import Autotuner, Heuristics  # noqa: E402

import foretune  # noqa: E402
from foretune.kernels.problem import Problem  # noqa: E402
from foretune.kernels.triton_kernels.definition import name_of  # noqa: E402
from foretune.kernels.triton_kernels.source import source_hash  # noqa: E402
from foretune.kernels.triton_kernels.usage import usage_of  # noqa: E402
from support import user_kernels as user  # noqa: E402
from support.problems import problem_of  # noqa: E402
from support.user_kernels import autotuned, blocks, grid, launch, save, sized, stored  # noqa: E402
from support.work import calls_made  # noqa: E402

pytestmark = [pytest.mark.triton, pytest.mark.filterwarnings("error::foretune.ForetuneWarning")]


@pytest.fixture(autouse=True)
def launches():
    with user.patched() as launches:
        yield launches


def test_entry_for_the_key_else_the_default_with_one_warning(config_dir):
    kernel = autotuned()
    save(config_dir, {sized(kernel, 100): stored(64), sized(kernel, 1000): stored(128)})
    assert [launch(kernel, n) for n in (100, 1000, 100)] == [64, 128, 64]
    with pytest.warns(foretune.ForetuneWarning, match="no valid entry.*foretune tune -- COMMAND") as caught:
        assert [launch(kernel, n) for n in (5, 101)] == [32, 32]
    assert len(caught) == 1
    with foretune.mode("strict"), pytest.raises(foretune.NotTunedError):
        launch(kernel, 5)


def test_length_that_the_key_leaves_out_tells_entries_apart_and_the_nearest_serves_any_other(config_dir):
    kernel = autotuned(key=[])
    at = lambda n: problem_of(name_of(kernel), "float32:+n+numel+grid", (n, n, 1))  # noqa: E731
    save(config_dir, {at(64): stored(64), at(1024): stored(128)})
    with foretune.mode("strict"):
        assert [launch(kernel, n) for n in (50, 1000, 2, 9000, 64)] == [64, 128, 64, 128, 64]


def test_tunable_takes_an_entry_by_its_key_alone_unless_one_from_a_program_is_as_exact(config_dir):
    kernel = user.define()
    save(config_dir, {Problem("double", "float32", (100,)): stored(64), sized("double", 120): stored(128)})
    assert [launch(kernel, n) for n in (100, 120)] == [64, 128]


def test_near_entry_must_survive_pruning_which_gets_its_arguments_as_from_triton(config_dir):
    def prune(configs, named, grid, warmup):
        return [config for config in configs if named["n"] % config.kwargs["BLOCK"] == 0 or config is configs[0]]

    kernel = autotuned(blocks(16, 32, 64, 128), key=[], prune_configs_by={"early_config_prune": prune})
    at = lambda n: problem_of(name_of(kernel), "float32:+n+numel+grid", (n, n, 1))  # noqa: E731
    save(config_dir, {at(256): stored(128), at(512): stored(64)})
    with foretune.mode("strict"):
        assert [launch(kernel, n) for n in (256, 320, 7)] == [128, 64, 16]
    assert kernel.best_config is kernel.configs[0]


class Subclass(Autotuner):
    def run(self, *args, **kwargs):
        return super().run(*args, **kwargs)


class OwnRun(Autotuner):
    def run(self, *args, **kwargs):
        self.nargs = dict(zip(self.arg_names, args, strict=False))
        self.best_config = min(self.prune_configs(kwargs), key=lambda c: self._bench(*args, config=c, **kwargs))
        return self.fn.run(*args, **kwargs, **self.best_config.all_kwargs())


@pytest.mark.parametrize("kind", [Subclass, OwnRun])
def test_subclass_is_served(config_dir, kind, launches):
    kernel = kind(user.double, user.double.arg_names, blocks(32, 64), ["n"], None, None, do_bench=user.no_timing)
    save(config_dir, {sized(kernel, 100): stored(64)})
    assert launch(kernel, 100) == 64
    assert [run["BLOCK"] for run in launches if not run["warmup"]] == [64]


class Remembering(Autotuner):
    """Keeps the times, and takes the best config that runs."""

    def run(self, *args, **kwargs):
        self.nargs = dict(zip(self.arg_names, args, strict=False))
        self.times = {c.kwargs["BLOCK"]: self._bench(*args, config=c, **kwargs)[0] for c in self.prune_configs(kwargs)}
        block = min((block for block, time in self.times.items() if math.isfinite(time)), key=self.times.get)
        self.best_config = blocks(block)[0]
        return self.fn.run(*args, **kwargs, BLOCK=block)


@pytest.mark.parametrize(
    ("refused", "times"),
    [((), {64: 0.005}), ((64,), {64: math.inf, 32: 7}), ((64, 32), {64: math.inf, 32: math.inf, 128: 7})],
)
def test_subclass_gets_a_config_that_runs_and_only_true_times(config_dir, refused, times):
    def refuse(args):
        if args["BLOCK"] in refused:
            raise triton.OutOfResources(2, 1, "shared memory")
        return 0

    inner, timer = triton.heuristics({"FAULT": refuse})(user.double), lambda call, quantiles: call() or [7] * 3
    kernel = Remembering(inner, inner.arg_names, blocks(32, 64, 128), ["n"], None, None, do_bench=timer)
    save(config_dir, {sized(kernel, 100): stored(64)}, time_us=5.0, kernel_hash=source_hash(user.double))
    assert launch(kernel, 100) == list(times)[-1]
    assert {block: time for block, time in kernel.times.items() if not math.isnan(time)} == times


@mock.patch.object(triton.JITFunction, "run", user.do_nothing)
def test_plain_kernel_with_no_entries_makes_no_more_calls_than_in_triton():
    x, counts = torch.ones(4), []
    for change in (foretune.patch_triton, foretune.unpatch_triton):
        change()
        user.double[(1,)](x, x, 4, BLOCK=4)
        counts.append(calls_made(lambda: user.double[(1,)](x, x, 4, BLOCK=4)))
    assert counts[0] <= counts[1]


def test_argument_is_zeroed_at_the_first_launch_of_a_key_as_in_triton(config_dir):
    kernel, out = autotuned(kernel=user.accumulate, reset_to_zero=["out"]), torch.full((9,), 7.0)
    save(config_dir, {sized(kernel, 9): stored(64)})
    for _ in range(2):
        kernel[grid](torch.ones(9), out, 9)
    assert out.tolist() == [2] * 9
    kernel.configs = list(reversed(kernel.configs))  # Launches choose afresh, but the key isn't new.
    kernel[grid](torch.ones(9), out, 9)
    assert out.tolist() == [3] * 9


def test_unpatching_restores_triton_and_patching_forgets_what_triton_timed(config_dir):
    def methods():
        return [dict(vars(kind)) for kind in (Autotuner, Heuristics, triton.JITFunction)]

    kernel = autotuned(do_bench=lambda call, quantiles: [1, 1, 1])
    save(config_dir, {sized(kernel, 100): stored(64)})
    foretune.unpatch_triton()
    # They needn't be Triton's own: flash-linear-attention wraps `run` when it is imported.
    before = methods()
    foretune.patch_triton()
    assert (launch(kernel, 100), methods() == before) == (64, False)
    foretune.unpatch_triton()
    assert (launch(kernel, 100), methods()) == (32, before)
    foretune.patch_triton()
    assert launch(kernel, 100) == 64


def test_wrapper_that_a_library_adds_after_the_patch_outlives_it(config_dir):
    kernel, calls = autotuned(do_bench=lambda call, quantiles: [1, 1, 1]), []
    save(config_dir, {sized(kernel, 100): stored(64)})
    foretune.unpatch_triton()
    with pytest.MonkeyPatch.context() as restoring:
        restoring.setattr(Autotuner, "run", Autotuner.run)
        foretune.patch_triton()
        ours = Autotuner.run
        Autotuner.run = lambda *args, **kwargs: calls.append(1) or ours(*args, **kwargs)
        assert launch(kernel, 100) == 64
        foretune.unpatch_triton()
        assert (launch(kernel, 100), len(calls)) == (32, 2)


def test_triton_that_we_do_not_understand_gets_one_warning_and_is_left_alone(monkeypatch):
    foretune.unpatch_triton()
    monkeypatch.delattr(Autotuner, "prune_configs")
    before = dict(vars(Autotuner))
    with pytest.warns(foretune.ForetuneWarning, match="left as it is.*prune_configs") as caught:
        assert [foretune.patch_triton() for _ in range(2)] == [None, None]
    assert (len(caught), dict(vars(Autotuner))) == (1, before)


@pytest.mark.parametrize("with_heuristics", [False, True])
def test_plain_kernel_takes_an_entry_only_for_the_same_constexprs(config_dir, launches, with_heuristics):
    problem = problem_of("support.user_kernels.double", "float32:BLOCK=64:FAULT=0:+n+numel+grid", (64, 64, 1))
    save(config_dir, {problem: {"num_warps": 8, "num_stages": 2}})

    def options(block, n):
        x, out = torch.ones(n), torch.zeros(n)
        if with_heuristics:
            triton.heuristics({"BLOCK": lambda args: block})(user.double)[(1,)](x, out, n, num_warps=2)
        else:
            user.double[(1,)](x, out, n, BLOCK=block, num_warps=2)
        assert out.tolist() == [2] * n
        return launches[-1]["num_warps"], launches[-1].get("num_stages")

    assert [options(64, 64), options(64, 3)] == [(8, 2), (8, 2)]
    with pytest.warns(foretune.ForetuneWarning, match="no valid entry"):
        assert options(128, 64) == (2, None)
    with foretune.mode("strict"):
        user.accumulate[(1,)](torch.ones(4), torch.ones(4), 4, BLOCK=4)
    assert "num_warps" not in launches[-1]


def test_autotuners_of_one_function_have_names_of_their_own():
    names = [name_of(autotuned(blocks(32, size))) for size in (64, 64, 128)]
    assert names[0] == names[1] != names[2]
    assert names[0].startswith("support.user_kernels.double-")


@mock.patch.object(triton.JITFunction, "run", user.do_nothing)
def test_new_length_and_seed_cost_no_lookup():
    kernel, x = autotuned(key=[]), torch.ones(128)
    with foretune.mode("default"):
        kernel[grid](x, x, 100)
        assert calls_made(lambda: kernel[grid](x, x, 101)) == calls_made(lambda: kernel[grid](x, x, 100))


@triton.jit
def _put(pointer, value, i, limit):
    tl.store(pointer + i, value, i < limit)


@triton.jit
def gather(x, index, out, count, rows, length, stride, seed, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    for row in range(rows):
        source = x + tl.load(index + row) * stride
        _put(out + row * stride, tl.load(source + i) + tl.rand(seed, i), i, limit=length)
    tl.atomic_add(count, 1)


def test_source_tells_outputs_from_inputs_and_lengths_from_strides_and_seeds():
    usage, tensors = usage_of(gather), {"x", "index", "out", "count"}
    assert (usage.read & tensors, usage.written & tensors) == ({"x", "index", "count"}, {"out", "count"})
    assert usage.bounds == {"rows", "length"}
