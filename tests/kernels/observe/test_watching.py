"""Profiling and recording don't change which backward pass runs."""

import pytest
import torch

import foretune
from foretune.kernels.configs.workload import read_workload
from foretune.kernels.factory import autograd
from support.beside_torch import MODULES, OPS, WIDTH, on_our_kernels, quarters


@pytest.mark.parametrize("rows", [4, 4096])
def test_watched_call_gets_the_node_that_an_unwatched_one_does(rows, tmp_path):
    x = quarters(rows, 64).requires_grad_()
    unwatched = foretune.silu(x).grad_fn.name()
    with foretune.record(tmp_path / "w.json"):
        recorded = foretune.silu(x).grad_fn.name()
    foretune.profile.enable()
    try:
        profiled = foretune.silu(x).grad_fn.name()
    finally:
        foretune.profile.disable()
        foretune.profile.reset()
    assert unwatched == recorded == profiled == ("SiluBackward0" if rows == 4 else "ForetuneOpBackward")


@pytest.mark.parametrize("subject", OPS + MODULES, ids=lambda subject: subject.name)
@pytest.mark.parametrize("trains_input", [True, False])
def test_recorder_notes_the_same_problems_whichever_node_runs(subject, trains_input, tmp_path, monkeypatch):
    def recorded(name):
        with foretune.record(tmp_path / name):
            y = module(quarters(2, 3, WIDTH).requires_grad_(trains_input))
            if y.requires_grad:
                y.backward(torch.ones_like(y))
        return read_workload(tmp_path / name)

    module, _ = subject.build()
    with on_our_kernels() as launches:
        expected = recorded("ours.json")
        assert launches.total() == sum(expected.values()) > 0
        monkeypatch.setattr(autograd, "earns_node", lambda *call: False)
        assert recorded("torchs.json") == expected


def test_backward_problems_are_noted_only_once_the_backward_pass_runs(tmp_path):
    x, weight = quarters(2, 3, 8).requires_grad_(), quarters(5, 8)
    with foretune.record(tmp_path / "w.json"):
        foretune.silu(x)
        foretune.linear(x, weight, quarters(5)).add_(1).sum().backward()
    problems = {(problem.op, problem.shape) for problem in read_workload(tmp_path / "w.json")}
    assert problems == {("silu", (48,)), ("linear", (6, 8, 5)), ("linear_transposed_no_bias", (6, 5, 8))}
