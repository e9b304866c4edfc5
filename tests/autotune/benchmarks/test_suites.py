import json
import math

import pytest
import torch

import foretune
from foretune.autotune.benchmarks import compare
from foretune.autotune.benchmarks.memory import peak_tensor_bytes
from foretune.autotune.benchmarks.results import SUITES
from foretune.autotune.benchmarks.suites import configs
from foretune.autotune.cli import main
from foretune.kernels.backends import backend_named
from foretune.kernels.config import Config
from foretune.kernels.configs.config_file import save_entries
from foretune.kernels.configs.entry import Entry
from foretune.kernels.problem import Problem

CPU = torch.device("cpu")
SMALL = ("--op", "relu", "--dtype", "float16", "--shape", "4096")


@pytest.fixture
def bench(timer, capsys):
    def run(*argv, rivals=False):
        assert main(["bench", *argv, "--json", *(() if rivals else ("--no-compile",))]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def figure(summary, words):
    (value,) = [finding["value"] for finding in summary if words in finding["name"]]
    return value


def summary_of(suite, *rows):
    return [finding._asdict() for finding in SUITES[suite].summarise(rows)]


def row(op, dtype, shape, **figures):
    return {"op": op, "dtype": dtype, "shape": shape, **figures}


def test_row_holds_the_rates_and_ratios_of_its_times(bench):
    (found,) = bench("activations", *SMALL)["rows"]
    expected = {"time_us": 10, "spread": 0, "gb_per_s": 4096 * 4 / 1e4, "of_copy": 0.8, "vs_torch": 3}
    assert {name: found[name] for name in expected} == pytest.approx(expected)
    assert found["gflop_per_s"] == pytest.approx(foretune.kernels.ops.get_op("relu").flops((4096,)) / 1e4)
    assert "vs_compiled" not in found


def test_best_rival_is_the_faster_of_the_two(bench, timer, monkeypatch):
    def rival(x):
        timer.launches.append(("rival", 0))

    monkeypatch.setattr(compare, "compiled", lambda function, *inputs: rival)
    for rival_us, best in ((20, 2), (50, 3)):
        timer.price = lambda config, elements, us=rival_us: us if config == "rival" else 10
        (found,) = bench("activations", *SMALL, rivals=True)["rows"]
        assert (found["vs_compiled"], found["vs_best"]) == (rival_us / 10, best)


def test_every_contender_is_sampled_once_in_each_round(bench, timer):
    bench("activations", *SMALL, "--iters", "3", "--warmup", "2")
    rounds = [sorted(timer.samples[start : start + 4]) for start in range(0, len(timer.samples), 4)]
    assert rounds == [["copy", "ours", "ours", "torch"]] * 5


@pytest.mark.parametrize("suite", ["activations", "dispatch"])
@pytest.mark.parametrize("reason", ["entry", "mode"])
def test_our_kernel_is_timed_even_where_calls_go_to_torch(bench, timer, config_dir, monkeypatch, suite, reason):
    config = Config("explicit_parallel", 1, 16)
    entry = Entry(Problem("relu", "float16", (4096,)), config.as_dict(), "torch" if reason == "entry" else "kernel")
    save_entries(config_dir, backend_named("cpu").identify(CPU), [entry])
    monkeypatch.setenv("FORETUNE_MODE", "torch" if reason == "mode" else "tuned")
    timer.price = lambda launched, elements: 5.0 if launched == config else 99.0
    assert bench(suite, *SMALL)["rows"][-1]["vs_torch"] == 6


def test_headline_counts_every_activation_and_leaves_out_small_sizes():
    summary = summary_of(
        "activations",
        row("relu", "float16", "1024x4096", vs_best=2, of_copy=0.1),
        row("relu", "float32", "16384x4096", vs_best=8, of_copy=0.9),
        row("relu", "float16", "1x4096", vs_best=0.1),
        row("tanh", "float16", "1024x4096", vs_best=0.5),
    )
    assert figure(summary, "up, over the faster of eager and torch.compile: geometric") == pytest.approx(2)
    assert figure(summary, "up, over the faster of eager and torch.compile: worst") == 0.5
    assert figure(summary, "under 4M") == pytest.approx(0.1)
    assert figure(summary, "share of copy") == 0.9


def test_ratios_count_the_next_op_and_bandwidths_do_not(bench, timer):
    timer.alone_sampler = lambda call, tensors: lambda: 6.0 if call is torch.Tensor.copy_ else 4.0
    (found,) = bench("activations", *SMALL)["rows"]
    expected = {"time_us": 10, "vs_torch": 3, "gb_per_s": 4096 * 4 / 4e3, "of_copy": 1.5}
    assert {name: found[name] for name in expected} == pytest.approx(expected)


def test_memory_bound_makes_ordinary_calls_and_credits_us_with_none_that_went_to_torch(bench, config_dir):
    entry = Entry(Problem("relu", "float16", (4096,)), Config("direct", 1).as_dict(), "torch")
    save_entries(config_dir, backend_named("cpu").identify(CPU), [entry])
    result = bench("memory-bound", *SMALL)
    found = [(r["mode"], r["ran"], r["vs_torch"]) for r in result["rows"]]
    assert found == [("tuned", "torch", 1), ("default", "kernel", 3)]
    assert figure(result["summary"], "tuned: cases that ran our kernel") == 0
    assert figure(result["summary"], "geometric mean") == pytest.approx(3)


def test_a_device_that_the_usual_shapes_leave_idle_gets_larger_ones_too(bench, monkeypatch):
    monkeypatch.setattr("foretune.autotune.benchmarks.suites.ops.LINEAR_SHAPE", (2, 3, 4))
    monkeypatch.setattr(backend_named("cpu"), "filling_shapes", lambda op: ((9, 9, 9),))
    assert [r["shape"] for r in bench("linear", "--dtype", "float32")["rows"]] == ["2x3x4", "9x9x9"]
    assert [r["shape"] for r in bench("linear", "--dtype", "float32", "--m", "5")["rows"]] == ["5x3x4"]


def test_each_op_and_each_dtype_of_linear_has_a_mean_of_its_own():
    rows = [
        row("sum", "float32", "1x8x8", vs_torch=1),
        row("sum", "float16", "1x8x8", vs_torch=9),
        row("amax", "bfloat16", "1x8x8", vs_torch=4),
    ]
    assert [finding["value"] for finding in summary_of("flat-ops", *rows)] == pytest.approx([3, 4])
    assert [finding["value"] for finding in summary_of("linear", *rows)] == pytest.approx([1, 9, 4])


def test_strategies_says_how_far_the_default_is_from_the_best(bench, timer):
    prices = {"direct": 40.0, "explicit_parallel": 10.0, "register_copy": 20.0}
    timer.price = lambda config, elements: prices[config.strategy]
    result = bench("strategies", *SMALL)
    assert {r["strategy"]: r["time_us"] for r in result["rows"]} == prices
    assert figure(result["summary"], "default's strategy: share of the best, worst") == 0.5


@pytest.mark.parametrize(("suite", "knob"), [("threads", "threads"), ("elements", "elements_per_thread")])
def test_sweep_has_a_row_for_each_value_in_the_space(bench, timer, suite, knob):
    timer.price = lambda config, elements: getattr(config, knob)
    values = sorted({getattr(c, knob) for c in foretune.search_space("relu", "float16", 4096, "cpu")})
    assert [(int(r[suite]), r["time_us"]) for r in bench(suite, *SMALL)["rows"]] == [(v, v) for v in values]


def test_boundary_finds_a_cliff_and_ignores_the_added_elements(bench, timer):
    timer.price = lambda config, elements: elements * (1.5 if elements == 4097 else 1)
    result = bench("boundary", *SMALL)
    assert [r["ragged_cost"] for r in result["rows"]] == pytest.approx([0, 0.5, 0])
    assert figure(result["summary"], "worst") == pytest.approx(0.5)
    assert figure(result["summary"], "mean") == pytest.approx(math.sqrt(1.5) - 1)


def test_scaling_finds_a_time_that_grows_faster_than_the_size(bench, timer):
    timer.price = lambda config, elements: elements**2
    result = bench("scaling", *SMALL, "--shape", "12288", "--shape", "1e15")
    assert [r["shape"] for r in result["rows"]] == ["4096", "12288"]
    assert figure(result["summary"], "time per element") == pytest.approx(3)
    assert figure(result["summary"], "existing output") == pytest.approx(3)
    assert [r["peak_bytes_per_element"] for r in result["rows"]] == [2, 2]


def test_peak_memory_counts_a_temporary_that_is_gone_by_the_end():
    assert 2**22 <= peak_tensor_bytes(lambda: torch.ones(2**20).sum(), CPU) < 1.1 * 2**22


def test_dispatch_puts_the_real_kernel_back_after_the_empty_one(bench):
    result = bench("dispatch", *SMALL)
    assert [r["time_ns"] for r in result["rows"][-2:]] == [30_000, 10_000]  # The empty one launches nothing.
    assert figure(result["summary"], "time over F.relu") == pytest.approx(1 / 3)
    x = torch.randn(4096).half()
    assert torch.equal(foretune.relu(x), x.relu())


def test_tuning_measures_winner_and_default_against_the_sweep(bench, timer, monkeypatch):
    prices = {"direct": 10.0, "explicit_parallel": 20.0, "register_copy": 40.0}
    timer.price = lambda config, elements: prices[config.strategy]
    tuned = {"config": Config("explicit_parallel", 1, 16).as_dict(), "trials": 7, "seconds": 2.0}
    monkeypatch.setattr(configs, "_tune", lambda bench, case: tuned)
    summary = bench("tuning", *SMALL)["summary"]
    assert figure(summary, "winner, share of the exhaustive best: mean") == 0.5
    assert figure(summary, "default, share of the exhaustive best: mean") == 0.25


def test_tuning_runs_the_real_tuner_and_saves_nothing(bench, config_dir):
    rows = {r["choice"]: r for r in bench("tuning", *SMALL, "--iters", "1")["rows"]}
    space = foretune.search_space("relu", "float16", 4096, "cpu")
    assert Config(**rows["winner"]["config"]) in space
    assert rows["exhaustive"]["configs"] == len(space)
    assert rows["winner"]["search_s"] > 0
    assert not list(config_dir.iterdir())


def test_compile_counts_a_cold_compile_and_none_for_a_new_size_or_a_full_cache(bench):
    foretune.relu(torch.ones(4096).half())  # This process's cache must not count.
    rows = bench("compile", *SMALL, "--shape", "4000")["rows"]
    assert [(r["compiles"], r["warm_compiles"]) for r in rows] == [(1, 0), (0, 0)]


def test_compile_sets_first_calls_and_later_compiles_beside_the_rivals():
    rows = [
        {"compiler": compiler, "cold_s": s, "compiles": compiles, "new_config": new, "is_first": not number}
        for compiler, calls in (
            ("foretune", [(0.2, 1, 1), (0.001, 0, 0), (0.02, 1, 0)]),
            ("torch.compile", [(10, 1, None), (2, 1, None)]),
        )
        for number, (s, compiles, new) in enumerate(calls)
    ]
    summary = summary_of("compile", *rows)
    assert figure(summary, "empty caches: times quicker") == pytest.approx(50)
    assert figure(summary, "median: times quicker") == pytest.approx(100)
    assert figure(summary, "whose config was compiled") == 1


def test_rival_compiles_each_case_apart_and_never_runs_eagerly(monkeypatch):
    graphs, real = [], torch.compile

    def record(graph, inputs):
        graphs.append(inputs[0].shape)
        return graph

    monkeypatch.setattr(torch, "compile", lambda function, **options: real(function, backend=record, **options))
    for size in range(2, 14):  # More than Dynamo's recompile limit.
        compare.compiled(torch.relu, torch.ones(size))
    assert graphs == [(size,) for size in range(2, 14)]
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    with pytest.raises(foretune.ForetuneError, match="eagerly"):
        compare.compiled(torch.relu, torch.ones(2))


@pytest.mark.parametrize("name", SUITES)
def test_summary_of_no_rows_claims_nothing(name):
    assert summary_of(name) == []


@pytest.mark.parametrize(
    "argv",
    [
        *([suite, *SMALL] for suite in ("activations", "strategies", "threads", "elements", "boundary")),
        *([suite, *SMALL] for suite in ("scaling", "dispatch", "memory-bound")),
        ["flat-ops", "--dtype", "float32", "--shape", "5x7x3"],
        ["rows", "--op", "softmax,cross_entropy", "--dtype", "float32", "--shape", "5x7"],
        ["fused", "--dtype", "float32", "--shape", "5x7"],
    ],
    ids=lambda argv: argv[0],
)
def test_suite_prints_a_table_and_draws_a_png(timer, capsys, tmp_path, argv):
    pytest.importorskip("matplotlib")
    assert main(["bench", *argv, "--no-compile", "--plot", str(tmp_path / "chart.png")]) == 0
    assert "vs torch" in capsys.readouterr().out
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_linear_takes_its_shape_axis_by_axis(bench):
    (found,) = bench("linear", "--m", "3", "--n", "5", "--dtype", "float32")["rows"]
    assert (found["shape"], found["gflop_per_s"]) == ("3x256x5", pytest.approx(2 * 3 * 256 * 5 / 1e4))


@pytest.mark.parametrize(
    ("argv", "words"),
    [
        (["activation"], 'did you mean "activations"'),
        (["activations", "--op", "rleu"], 'did you mean "relu"'),
        (["linear", "--shape", "3x4"], "[m, k, n]"),
        (["flat-ops", "--op", "relu,sum", "--shape", "3x4"], "[outer, reduced, inner]"),
        (["activations", "--m", "3"], "linear suite"),
        (["activations", "--iters", "0"], "1 or more"),
        (["activations", "--plot", "chart.svg"], ".png"),
        (["activations", "--plot", "no/such/folder.png"], "not a folder"),
    ],
)
def test_wrong_call_is_refused_before_anything_is_timed(timer, capsys, argv, words):
    assert main(["bench", *argv]) == 2
    assert words in capsys.readouterr().err
    assert not timer.samples
