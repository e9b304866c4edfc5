import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import foretune
from foretune import profile
from foretune.kernels import backends
from foretune.kernels.configs.config_file import save_entries
from foretune.kernels.configs.entry import Entry
from foretune.kernels.observe import hook, profiler
from foretune.kernels.problem import Problem
from support.beside_torch import on_our_kernels

X = torch.ones(4, 8)
PROBLEM = Problem("mine", "float32", (32,))


@pytest.fixture(autouse=True)
def _profiling():
    profile.enable()
    yield
    profile.disable()
    profile.reset()


def rows():
    return {(row["module"], row["op"], row["stage"]): row for row in profile.collect()}


def whole_stages():
    return {key: row["calls"] for key, row in rows().items() if "/" not in key[2]}


def patched(*modules):
    foretune.patch(model := nn.Sequential(*modules))
    return model


def test_times_bytes_and_shares_follow_the_clock(monkeypatch):
    clock = [0]
    monkeypatch.setattr(hook, "now", lambda: clock[0])

    def spend(us):
        clock[0] += 1000 * us

    for op, compile_us in (("mine", 10), ("mine", 0), ("other", 0)):
        started = hook.start()
        spend(1)
        if compile_us:
            with hook.compiling():
                spend(compile_us)
        hook.report(replace(PROBLEM, op=op), "exact", [X, 3, X[0].expand(4, 8)], started, lambda: spend(4))
    figures = [(r["stage"], r["calls"], r["total_us"], r["mean_us"], r["bytes"], r["share"]) for r in profile.collect()]
    assert figures[:5] == [
        ("forward", 2, 20, 10, 320, 0.8),
        ("forward/lookup", 2, 2, 1, 0, 0.1),
        ("forward/compile", 1, 10, 10, 0, 0.5),
        ("forward/kernel", 2, 8, 4, 320, 0.4),
        ("forward", 1, 5, 5, 160, 0.2),
    ]
    assert rows()["", "mine", "forward/kernel"]["gb_per_s"] == 320 / 8000
    assert profile.format().splitlines()[1].split() == (
        ["-", "mine", "forward", "2", "20.0", "10.0", "320", "0.02", "80.0%", "exact"]
    )


def test_only_the_first_call_compiles_and_bytes_count_input_and_output():
    for _ in range(3):
        foretune.relu(X)
    assert rows()["", "relu", "forward/compile"]["calls"] == 1
    assert rows()["", "relu", "forward/kernel"]["bytes"] == 3 * 2 * X.nbytes


def test_each_source_of_a_config_is_told_apart(config_dir):
    cpu = torch.device("cpu")
    config = foretune.Config("direct", 1).as_dict()
    entries = [
        Entry(Problem("relu", "float32", (size,)), config, use=use, time_us=1.0)
        for size, use in ((32, "kernel"), (4096, "torch"))
    ]
    save_entries(config_dir, backends.require_backend(cpu).identify(cpu), entries)
    for x in (X, torch.ones(33), torch.ones(1), torch.ones(4096), X.double(), X.to_sparse()):
        foretune.relu(x)
    assert rows()["", "relu", "forward"]["sources"] == {"exact": 1, "nearest": 1, "default": 1, "torch": 3}
    assert "torch 3, exact 1" in profile.format()


@on_our_kernels()
def test_forward_and_backward_belong_to_their_module_even_in_another_thread():
    model = patched(nn.SiLU(), nn.Sequential(nn.Tanh()))
    y = model(X.clone().requires_grad_())
    with ThreadPoolExecutor(1) as pool:
        pool.submit(y.backward, X).result()
    foretune.relu(X)
    assert whole_stages() == {
        ("Sequential.0", "silu", "forward"): 1,
        ("Sequential.0", "silu_backward", "backward"): 1,
        ("Sequential.1.0", "tanh", "forward"): 1,
        ("Sequential.1.0", "tanh_backward", "backward"): 1,
        ("", "relu", "forward"): 1,
    }


@on_our_kernels()
def test_recomputed_forward_counts_as_backward_under_the_same_name():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.block = patched(nn.SiLU())

        def forward(self, x):
            return checkpoint(self.block, x, use_reentrant=True)

    model = Model()
    model(X.clone().requires_grad_()).backward(X)
    assert set(whole_stages()) == {
        ("Model.block.0", "silu", "forward"),
        ("Model.block.0", "silu", "backward"),
        ("Model.block.0", "silu_backward", "backward"),
    }


def test_collect_is_plain_data_and_resets_only_when_asked():
    foretune.relu(X)
    data = profile.collect()
    assert json.loads(json.dumps(data, allow_nan=False)) == data == profile.collect(reset=True) != []
    assert profile.collect() == []
    assert "no calls" in profile.format()
    assert "relu" in profile.format(data)


def test_when_off_nothing_is_counted_and_format_says_how_to_turn_it_on():
    foretune.relu(X)
    profile.enable()
    profile.disable()
    assert not hook.active
    foretune.relu(X)
    assert whole_stages() == {("", "relu", "forward"): 1}
    profile.reset()
    assert profile.format() == "The profiler is off. Call foretune.profile.enable() to turn it on."


def test_call_that_fails_is_not_counted_and_hides_no_later_call():
    with pytest.raises(RuntimeError):
        foretune.relu(X.clone().requires_grad_(), inplace=True)
    foretune.relu(X)
    assert whole_stages() == {("", "relu", "forward"): 1}


def test_gpu_calls_are_timed_by_events_that_only_collect_waits_for(monkeypatch):
    log, capturing = [], [False]

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self, stream):
            log.append(stream)

        def query(self):
            return False

        def synchronize(self):
            log.append("wait")

        def elapsed_time(self, other):
            return 0.25

    monkeypatch.setattr(profiler, "_gpu_stream", lambda arguments: "event")
    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: capturing[0])
    for capturing[0] in (False, False, True):
        hook.report(PROBLEM, "default", [X], hook.start(), lambda: log.append("launch"))
    assert log == ["event", "launch", "event"] * 2 + ["launch"]
    assert rows()["", "mine", "forward/kernel"]["total_us"] == 500
    assert log[-1] == "wait"


@pytest.mark.gpu
def test_real_gpu_calls_have_a_time():
    foretune.relu(X.cuda())
    assert rows()["", "relu", "forward/kernel"]["total_us"] > 0


@on_our_kernels()
def test_call_that_goes_to_torch_for_its_gradient_is_shown_as_torchs():
    x = X.clone().requires_grad_()
    foretune.relu(x + 1, inplace=True)
    checkpoint(foretune.gelu, x, use_reentrant=False)
    foretune.silu(x)
    y = x + 1
    with torch.no_grad():
        foretune.elu(y, inplace=True)
    sources = {op: list(rows()["", op, "forward"]["sources"]) for op in ("relu", "gelu", "silu", "elu")}
    assert sources == {"relu": ["torch"], "gelu": ["torch"], "silu": ["default"], "elu": ["default"]}


def test_format_opens_with_totals_by_op_and_lists_only_the_costliest_modules():
    patched(*[nn.ReLU() for _ in range(12)], nn.Tanh())(X)
    totals, modules = (table.splitlines()[1:] for table in profile.format().split("\n\n"))
    (relu,) = (line.split() for line in totals if "relu" in line)
    total_us = sum(row["total_us"] for key, row in rows().items() if key[1:] == ("relu", "forward"))
    assert (len(totals), relu[:6]) == (2, ["all", "12", "relu", "forward", "12", f"{total_us:,.1f}"])
    assert sum("Sequential." in line for line in modules) == 10
    assert modules[-1].startswith("and 3 more")
    assert profile.format(profile.collect()).split("\n\n")[1].count("Sequential.") == 13
