"""What torch.compile and wrap_triton hand to Inductor."""

import re

import pytest
import torch

triton = pytest.importorskip("triton")
from dataclasses import replace  # noqa: E402

from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table  # noqa: E402

import foretune  # noqa: E402
from foretune.kernels.configs.config_file import update_config_file  # noqa: E402
from foretune.kernels.configs.rejection import Rejection  # noqa: E402
from foretune.kernels.problem import Problem  # noqa: E402
from foretune.kernels.triton_kernels.source import source_hash  # noqa: E402
from support import user_kernels as user  # noqa: E402
from support.problems import problem_of  # noqa: E402
from support.recording_driver import H100  # noqa: E402
from support.user_kernels import autotuned, blocks, grid, save, sized, stored  # noqa: E402

pytestmark = [pytest.mark.triton, pytest.mark.filterwarnings("error::foretune.ForetuneWarning")]


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    # Without a GPU, Dynamo doesn't know a Triton kernel when it sees one.
    monkeypatch.setattr("torch.utils._triton.has_triton", lambda *args, **kwargs: True)
    torch.compiler.reset()
    with user.patched() as launches:
        yield launches


@pytest.fixture(params=["autotune", "tunable"])
def make(request, config_dir):
    """Makes a kernel whose entries have these blocks, by size."""

    def make(winners, **options):
        kernel = autotuned(**options) if request.param == "autotune" else user.define(**options)
        name = kernel if request.param == "autotune" else "double"
        problems = {n: sized(name, n) for n in winners}
        if options.get("key") == []:
            problems = {
                n: p.with_sizes({}, {"n": p.shape[1], "numel": p.shape[1], "grid": 1}) for n, p in problems.items()
            }
        save(config_dir, {problems[n]: stored(block) for n, block in winners.items()})
        return kernel

    return make


def doubling(kernel):
    def double(x):
        out = torch.empty_like(x)
        kernel[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, out, x.numel())
        return out

    return double


def compiled(function, **options):
    """The compiled function, and a list that gets the configs of each kernel that reaches a backend."""
    handed = []

    def note(graph, inputs):
        indices = [node.kwargs["kernel_idx"] for node in graph.graph.nodes if "kernel_idx" in node.kwargs]
        handed.extend(kernel_side_table.get_kernel(index).configs for index in indices)
        return graph

    from torch._dynamo.backends.common import aot_autograd

    return torch.compile(function, backend=aot_autograd(fw_compiler=note), **options), handed


def blocks_run(function, sizes, launches):
    used = []
    for n in sizes:
        assert function(torch.ones(n)).tolist() == [2] * n
        used.append(launches[-1]["BLOCK"])
    return used


def test_graph_has_exactly_the_tuned_config(make, launches):
    kernel = make({100: 64})
    function, handed = compiled(doubling(kernel), fullgraph=True)
    assert (blocks_run(function, [100], launches), handed) == ([64], [blocks(64)])
    assert kernel.best_config == blocks(64)[0]


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.any_triton
def test_dynamic_graph_is_compiled_again_only_where_another_entry_takes_over(make, launches, wrapped, request):
    kernel = make({100: 64, 400: 128}, key=[])
    double = doubling(kernel)
    if wrapped:

        def double(x: torch.Tensor) -> torch.Tensor:
            return doubling(torch.library.wrap_triton(kernel))(x)

        double = torch.library.triton_op(f"foretune_test::double{id(request)}", double, mutates_args=())
    function, handed = compiled(lambda x: double(x), fullgraph=True, dynamic=True)
    assert blocks_run(function, [100, 60, 256, 257, 900, 70], launches) == [64, 64, 64, 128, 128, 64]
    assert handed == [blocks(64), blocks(128)]


@pytest.mark.filterwarnings("ignore:no valid entry")
@pytest.mark.any_triton
def test_dynamic_graph_is_held_to_the_sizes_that_its_entry_was_checked_for(make, launches):
    # One step of the search for an entry's reach goes from the first of these to the second.
    function, _ = compiled(doubling(make({100: 64, 150: 64})), dynamic=True)
    assert blocks_run(function, [100, 120, 150], launches)[:2] == [64, 32]


@pytest.mark.filterwarnings("ignore:no valid entry")
@pytest.mark.any_triton
def test_dynamic_graph_does_not_reach_a_size_in_its_span_where_the_config_failed(config_dir, launches):
    kernel, problem = user.define(), Problem("double", "float32", (100,))
    save(config_dir, {problem: stored(64)})
    failure = Rejection(problem.at((200,)), stored(64), "wrong", source_hash(user.double))
    update_config_file(config_dir, H100, lambda file: replace(file, rejections=(failure,)))
    function, _ = compiled(doubling(kernel), dynamic=True)
    assert blocks_run(function, [100, 200], launches) == [64, 32]


def test_dynamic_graph_is_held_to_the_kernels_pruning(make, launches):
    def prune(configs, named, **_):
        return [config for config in configs if named["n"] % config.kwargs["BLOCK"] == 0][-1:] or configs[:1]

    function, _ = compiled(doubling(make({128: 128}, prune_configs_by={"early_config_prune": prune})), dynamic=True)
    assert blocks_run(function, [128, 130], launches) == [128, 32]


@pytest.mark.parametrize("how", ["static", "dynamic", "triton_op"])
def test_argument_is_zeroed_at_the_first_launch_of_a_key_as_in_triton(make, how, request, monkeypatch):
    monkeypatch.setattr("foretune.kernels.triton_kernels.compiling._zeroed", set())
    kernel = make({}, kernel=user.accumulate, reset_to_zero=["out"])

    def add(x: torch.Tensor, out: torch.Tensor) -> None:
        (torch.library.wrap_triton(kernel) if how == "triton_op" else kernel)[(1,)](x, out, x.numel())

    if how == "triton_op":
        add = torch.library.triton_op(f"foretune_test::add{id(request)}", add, mutates_args=["out"])
    function, handed = compiled(lambda x, out: add(x, out), fullgraph=True, dynamic=how != "static")
    outs = {n: torch.full((n,), 7.0) for n in (8, 9)}
    with foretune.mode("default"):
        for n in (8, 8, 9):
            function(torch.ones(n), outs[n])
    assert (outs[8].tolist(), outs[9].tolist(), handed[0]) == ([2] * 8, [1] * 9, blocks(32))


def test_launch_option_that_the_caller_gives_replaces_the_configs_as_torch_has_it(make):
    kernel = make({})

    def double(x):
        kernel[(1,)](x, out := torch.empty_like(x), 8, num_warps=1)
        return out

    function, handed = compiled(double, fullgraph=True)
    with foretune.mode("default"):
        function(torch.ones(8))
    assert handed == [blocks(32, num_warps=1)]


@pytest.mark.any_triton
def test_strict_mode_raises_its_own_error(make):
    function, _ = compiled(doubling(make({})))
    with foretune.mode("strict"), pytest.raises(foretune.NotTunedError):
        function(torch.ones(100))


@pytest.mark.any_triton
def test_function_that_reads_best_config_gets_that_of_its_own_launch(make):
    kernel = make({100: 64, 1000: 128})

    def block(x):
        kernel[grid](x, torch.empty_like(x), x.numel())
        return x[:1] * kernel.best_config.kwargs["BLOCK"]

    function, _ = compiled(block, dynamic=False)
    assert [function(torch.ones(n)).item() for n in (100, 1000, 100)] == [64, 128, 64]


def test_plain_kernel_gets_its_entrys_options(config_dir):
    problem = problem_of("support.user_kernels.double", "float32:BLOCK=64:FAULT=0:+n+numel+grid", (64, 64, 1))
    save(config_dir, {problem: {"num_warps": 8, "num_stages": 2}})

    def double(x):
        user.double[(1,)](x, out := torch.empty_like(x), 64, BLOCK=64, num_warps=2)
        return out

    function, handed = compiled(double, fullgraph=True)
    assert function(torch.ones(64)).tolist() == [2] * 64
    assert handed == [[triton.Config({}, num_warps=8, num_stages=2)]]


def test_inductor_generates_code_for_the_tuned_config_alone(config_dir, monkeypatch, tmp_path):
    def stop_at_the_code(graph):
        raise NotImplementedError(re.findall(r"configs=(\[.*\])", graph.codegen()[0].value))

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("torch._inductor.graph.GraphLowering.compile_to_module", stop_at_the_code)
    kernel = autotuned(kernel=user.accumulate)
    save(config_dir, {sized(kernel, 100): stored(64)})
    with pytest.raises(RuntimeError, match=re.escape("""["[{'BLOCK': 64, 'num_warps': 4, 'num_stages': 3}]"]""")):
        torch.compile(doubling(kernel), fullgraph=True, dynamic=True)(torch.ones(100))
