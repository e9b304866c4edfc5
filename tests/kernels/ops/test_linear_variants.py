import pytest
import torch

import foretune
from foretune.autotune.selection import Selection
from foretune.autotune.targets.registry import on_device
from foretune.kernels.backends.cpu import timer
from foretune.kernels.backends.cpu.families.matmul import MatmulTemplate
from foretune.kernels.backends.cpu.host import host_model
from foretune.kernels.configs.config_file import save_entries
from foretune.kernels.configs.entry import Entry
from foretune.kernels.configs.workload import read_workload
from foretune.kernels.factory import site_of
from foretune.kernels.ops import get_op, matmul
from foretune.kernels.problem import Problem
from support.rules import save_tuned

SHAPE = M, K, N = 3, 8, 64
CONFIG = foretune.Config("register_copy", 1, 24)
each_form = pytest.mark.parametrize(
    ("name", "has_bias", "transposed"),
    [
        ("linear", True, False),
        ("linear_no_bias", False, False),
        ("linear_transposed", True, True),
        ("linear_transposed_no_bias", False, True),
    ],
)


def tensors_of(has_bias, transposed):
    return torch.ones(M, K), torch.ones(K, N).t() if transposed else torch.ones(N, K), *[torch.ones(N)] * has_bias


@each_form
def test_call_is_recorded_as_the_problem_whose_example_is_like_it(name, has_bias, transposed, tmp_path):
    x, weight, *bias = tensors = tensors_of(has_bias, transposed)
    with foretune.record(tmp_path / "w.json"):
        foretune.linear(*tensors)
        site_of(matmul.linear_in_out).call((x, weight.t(), *bias))
    assert read_workload(tmp_path / "w.json") == {Problem(name, "float32", SHAPE): 2}
    op = get_op(name)
    example = tuple(map(torch.ones, op.example(SHAPE).shapes))
    assert op.arrange(example, ()).geometry == matmul.linear.arrange(tensors, ()).geometry


@each_form
def test_entry_of_plain_linear_serves_in_strict_mode_until_the_form_has_its_own(name, has_bias, transposed, config_dir):
    def problem_in_force():
        site = foretune.kernels.factory.CallSite(matmul.linear)
        with foretune.mode("strict"):
            return site._plan_for(
                tensors_of(has_bias, transposed), (2 + has_bias, "strict", ())
            ).choice.entry.problem.op

    for op in ("linear", name):
        save_entries(config_dir, host_model(), [Entry(Problem(op, "float32", SHAPE), CONFIG.as_dict())])
        assert problem_in_force() == op


@pytest.mark.parametrize("is_trusted", [False, True])
@pytest.mark.parametrize(("name", "shape"), [("linear_transposed", SHAPE), ("linear", (M, K, 64 * N))])
def test_other_layout_or_far_size_lends_its_config_but_not_its_verdict(
    name, shape, is_trusted, config_dir, monkeypatch
):
    monkeypatch.setattr(MatmulTemplate, "trusts_default", lambda *problem: is_trusted)
    monkeypatch.setattr(MatmulTemplate, "default", lambda *problem: foretune.Config("direct", 1))
    times = {SHAPE: [2.0], (2 * M, K, N): [2.0]}
    torchs = dict.fromkeys(times, 1.0 if is_trusted else 4.0)
    save_tuned(config_dir, host_model(), ("linear", "float32"), [CONFIG.as_dict()], times, torchs)
    assert foretune.get_kernel("linear", "float32", SHAPE, "cpu").uses_torch == is_trusted
    kernel = foretune.get_kernel(name, "float32", shape, "cpu")
    assert (kernel.config, kernel.uses_torch) == (CONFIG, not is_trusted)


def test_variants_pass_a_filter_for_linear_but_are_not_among_all_ops():
    problem = Problem("linear_transposed", "float32", SHAPE)
    assert [Selection([op]).admits(problem) for op in ("linear", "all", "relu")] == [True, True, False]
    assert {p.op for p in Selection(["all"]).problems() if p.op.startswith("linear")} == {"linear"}


@each_form
def test_ours_and_torchs_are_timed_on_weights_that_take_turns(name, has_bias, transposed, monkeypatch):
    monkeypatch.setattr(timer, "_COLD_BYTES", 3 * 4 * K * N)
    subject = on_device(Problem(name, "float32", SHAPE), host_model(), torch.device("cpu"))
    subject.open()
    subject.verify(CONFIG.as_dict())
    for number in range(3):
        next(subject._weights).fill_(number)
    for call, tensors in (subject.timed(CONFIG.as_dict()), subject.baseline()):
        results = [call(*tensors)[0, 0].item() for _ in range(6)]
        assert len(set(results)) == 3
        assert results[:3] == results[3:]
