import json
import os
import textwrap

import pytest
import torch

from foretune.autotune.cli import main
from foretune.autotune.selftest.checks import Outcome, _each_strategy, check_huge, check_op
from foretune.kernels.backends import backend_named
from foretune.kernels.config import STRATEGIES, Config
from foretune.kernels.configs.config_file import save_entries
from foretune.kernels.configs.entry import Entry
from foretune.kernels.ops import all_ops, get_op
from foretune.kernels.problem import Problem

CPU = torch.device("cpu")


def outcomes(findings):
    return [finding for finding in findings if isinstance(finding, Outcome)]


def failed(findings):
    return [outcome for outcome in outcomes(findings) if outcome.status == "failed"]


@pytest.fixture
def spoil(monkeypatch):
    """`spoil(fault)` has `fault(out, tensors, config)` follow every elementwise launch."""
    template = backend_named("cpu").templates["elementwise"]
    prepare = template.prepare

    def install(fault):
        def faulty(op, dtype, config, geometry, device):
            launch = prepare(op, dtype, config, geometry, device)
            return lambda out, tensors, scalars: (launch(out, tensors, scalars), fault(out, tensors, config))

        monkeypatch.setattr(template, "prepare", faulty)

    return install


@pytest.mark.parametrize("name", ["gelu", "bias_add_relu", "silu_and_mul", "sum", "amax", "linear"])
def test_sound_kernels_of_each_kind_pass_in_every_strategy_that_they_have(name):
    op, backend = get_op(name), backend_named("cpu")
    found = outcomes(check_op(name, torch.bfloat16, CPU))
    assert not failed(found)
    space = backend.template(op).space(
        op, torch.bfloat16, max(op.default_shapes, key=op.traffic), backend.identify(CPU)
    )
    for config in space:
        assert any(config.strategy in outcome.config for outcome in found)


def loses_nan(out, tensors, config):
    out.nan_to_num_(0.0, torch.inf, -torch.inf)


def needs_alignment(out, tensors, config):
    if tensors[0].data_ptr() % 16:
        out.zero_()


def ignores_strides(out, tensors, config):
    x, bias = tensors
    if x.dim() == 2 and x.stride(0) == x.shape[1] + 3:
        torch.add(x.as_strided(x.shape, (x.shape[1], 1)), bias, out=out)


def reads_after_writing(out, tensors, config):
    torch.add(*tensors, out=out)


@pytest.mark.parametrize(
    ("fault", "check"),
    [(needs_alignment, "misaligned"), (ignores_strides, "padded rows"), (reads_after_writing, "in place")],
)
def test_fault_that_needs_one_layout_fails_that_check_alone_in_every_strategy(spoil, fault, check):
    spoil(fault)
    failures = failed(check_op("bias_add", torch.float32, CPU))
    assert {failure.check for failure in failures} == {check}
    assert all(any(strategy in failure.config for failure in failures) for strategy in STRATEGIES)


def test_kernel_that_loses_nan_is_caught(spoil):
    spoil(loses_nan)
    assert "not nan" in failed(check_op("relu", torch.float16, CPU))[0].cause


def test_wrong_tail_in_one_strategy_is_blamed_on_that_strategy(spoil):
    spoil(lambda out, tensors, config: config.strategy == "direct" and out.view(-1)[-1:].fill_(7))
    failures = failed(check_op("relu", torch.float32, CPU))
    assert len(failures) > 3
    assert all("direct" in failure.config for failure in failures)


def test_switch_that_only_large_problems_are_offered_is_checked_too(spoil):
    spoil(lambda out, tensors, config: config.knobs.get("streaming") and out.fill_(7))
    failures = failed(check_op("relu", torch.bfloat16, CPU))
    assert failures
    assert all("streaming" in failure.config for failure in failures)


def test_config_on_file_is_checked_too(spoil, config_dir):
    odd = Config("register_copy", 1, 2)
    entry = Entry(Problem("relu", "float32", (64,)), odd.as_dict())
    save_entries(config_dir, backend_named("cpu").identify(CPU), [entry])
    spoil(lambda out, tensors, config: config == odd and out.fill_(7))
    assert {failure.config for failure in failed(check_op("relu", torch.float32, CPU))} == {str(odd)}


def test_huge_check_reaches_past_its_limit_or_says_why_not(spoil):
    assert {o.status for o in outcomes(check_huge("relu", torch.float16, CPU, 2**19))} == {"passed"}
    spoil(lambda out, tensors, config: out[2**19 :].zero_())
    assert {o.status for o in outcomes(check_huge("relu", torch.float16, CPU, 2**19))} == {"failed"}
    assert [o.status for o in outcomes(check_huge("relu", torch.float16, CPU, 2**50))] == ["skipped"]


def test_command_reports_a_wrong_op_and_a_crash_and_goes_on(tmp_path, capsys):
    (tmp_path / "faulty_kernels.py").write_text(
        textwrap.dedent(f"""
        import os
        from foretune.kernels.backends import backend_named
        from foretune.kernels.ops import get_op

        template = backend_named("cpu").templates["elementwise"]
        prepare = template.prepare

        def faulty(op, *rest):
            if op.name == "erf":
                return lambda *arguments: os.kill(os.getpid(), 9)
            return prepare(get_op("silu") if op.name == "gelu" else op, *rest)

        if os.getpid() != {os.getpid()}:
            template.prepare = faulty
        """)
    )
    options = ["--dtype", "float16", "--device", "cpu", "--import", str(tmp_path / "faulty_kernels.py")]
    assert main(["selftest", "--op", "gelu,erf,relu", "--json", *options]) == 1
    result = json.loads(capsys.readouterr().out)
    causes = {failure["op"]: failure["cause"] for failure in result["failed"]}
    assert set(causes) == {"gelu", "erf"}
    assert "register_copy" in causes["erf"]
    assert "signal 9" in causes["erf"]
    assert result["passed"]["relu"] > 20


@pytest.mark.gpu
def test_gpu_passes_on_a_side_stream_and_under_graph_capture():
    found = outcomes(check_op("relu", torch.float16, torch.device("cuda", 0)))
    assert {"side stream", "graph capture"} <= {outcome.check for outcome in found}
    assert not failed(found)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_streaming_is_checked_for_every_elementwise_op(dtype):
    streams = {
        op.name: any(config.knobs.get("streaming") for config in _each_strategy(op, dtype, CPU))
        for op in all_ops()
        if op.family == "elementwise"
    }
    assert {"relu", "bias_add"} <= streams.keys()
    assert [name for name, is_checked in streams.items() if not is_checked] == []
