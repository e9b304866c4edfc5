import copy
import dataclasses
import functools
import io
import pickle
from unittest.mock import Mock

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import foretune
from foretune.kernels.backends.cpu.families.matmul import MatmulTemplate
from foretune.kernels.backends.cpu.host import host_model
from foretune.kernels.configs import lookup
from foretune.kernels.configs.config_file import save_entries
from foretune.kernels.configs.entry import Entry
from foretune.kernels.configs.workload import read_workload
from foretune.kernels.problem import Problem
from support.rules import save_tuned

# A module with arguments that aren't the defaults, and the op that it must reach.
CASES = [
    ("ELU", (0.3,), "elu"),
    ("GELU", (), "gelu"),
    ("GELU", ("tanh",), "gelu_tanh"),
    ("Hardsigmoid", (), "hardsigmoid"),
    ("Hardswish", (), "hardswish"),
    ("Hardtanh", (-0.5, 2.0), "hardtanh"),
    ("LayerNorm", (8, 0.5), "layer_norm"),
    ("LayerNorm", ((5, 8), 0.5, False), "layer_norm"),
    ("LayerNorm", (8, 0.5, True, False), "layer_norm"),
    ("LogSoftmax", (1,), "log_softmax"),
    ("RMSNorm", (8,), "rms_norm"),
    ("RMSNorm", ((5, 8), 0.5, False), "rms_norm"),
    ("Softmax", (-1,), "softmax"),
    ("LeakyReLU", (0.2,), "leaky_relu"),
    ("Linear", (8, 3), "linear"),
    ("Linear", (8, 3, False), "linear_no_bias"),
    ("Mish", (), "mish"),
    ("ReLU", (), "relu"),
    ("ReLU6", (), "hardtanh"),
    ("SELU", (), "selu"),
    ("SiLU", (), "silu"),
    ("Sigmoid", (), "sigmoid"),
    ("Softplus", (2.0, 3.0), "softplus"),
    ("Tanh", (), "tanh"),
]
X = torch.linspace(-8, 8, 40).view(5, 8)


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Sequential(nn.Linear(8, 8), nn.ReLU()), nn.Dropout(0))


def classes(model):
    return [type(module) for module in model.modules()]


def test_every_public_module_has_a_case():
    # The loss takes two tensors, and has its cases in test_row_modules.py.
    assert {name for name, _, _ in CASES} | {"CrossEntropyLoss"} == set(foretune.nn.__all__)


@pytest.mark.parametrize(("name", "arguments", "op"), CASES)
def test_patched_module_reaches_our_op_with_torchs_values_and_gradients(name, arguments, op, tmp_path):
    module, x = getattr(nn, name)(*arguments), X.clone().requires_grad_()
    expected = module(x)
    assert foretune.patch(module).swapped == {"": name}
    assert type(module) is getattr(foretune.nn, name)
    with foretune.record(tmp_path / "w.json"), torch.no_grad():
        torch.testing.assert_close(module(**{"x" if name == "RMSNorm" else "input": X}), expected)
    assert [problem.op for problem in read_workload(tmp_path / "w.json")] == [op]
    torch.testing.assert_close(torch.autograd.grad(module(x).sum(), x), torch.autograd.grad(expected.sum(), x))


@pytest.mark.parametrize(
    "name",
    ["ELU", "Hardsigmoid", "Hardswish", "Hardtanh", "LeakyReLU", "Mish", "ReLU", "ReLU6", "SELU", "SiLU"],
)
def test_inplace_module_changes_its_input(name):
    x = X.clone()
    assert getattr(foretune.nn, name)(inplace=True)(x) is x
    torch.testing.assert_close(x, getattr(nn, name)()(X))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("convert", [torch.jit.script, lambda m: torch.jit.trace(m, X), torch.fx.symbolic_trace])
def test_scripting_and_tracing_give_torchs_modules(convert):
    for name, arguments, _ in CASES:
        module = getattr(nn, name)(*arguments)
        expected = module(X * 0.5)
        foretune.patch(module)
        torch.testing.assert_close(convert(module)(X * 0.5), expected)


def test_report_names_what_was_swapped_and_a_second_patch_swaps_nothing(config_dir):
    model = mlp()
    report = foretune.patch(model)
    assert report.swapped == {"0": "Linear", "1": "GELU", "2.0": "Linear", "2.1": "ReLU"}
    assert report.left == {"3": "Dropout"}
    assert str(report).splitlines() == [
        "swapped 2 Linear, 1 GELU, 1 ReLU",
        "  2 Linear: torch's kernels, until tuning finds ours faster",
        "  1 GELU, 1 ReLU: our kernels, except at sizes where tuning has found torch's faster",
        "left to torch: 1 Dropout",
        f"no config file for {host_model()}, so no call has an entry; `foretune tune` makes {host_model().file_name}",
    ]
    path = save_entries(config_dir, host_model(), [Entry(Problem("tanh", "float32", (8,)), {})])
    assert str(report).endswith(f"\nconfigs from {path}")
    assert str(foretune.patch(model)) == "swapped nothing\nleft to torch: 1 Dropout"


def test_state_dict_tied_weights_hooks_and_identities_are_unaffected():
    model, seen = mlp(), []
    model[2][0].weight = model[0].weight
    handle = model[1].register_forward_hook(lambda module, *_: seen.append(module))
    modules, state, text = list(model.modules()), model.state_dict(keep_vars=True), repr(model)
    foretune.patch(model)
    assert list(model.modules()) == modules
    assert repr(model) == text
    assert [(k, id(v)) for k, v in model.state_dict(keep_vars=True).items()] == [(k, id(v)) for k, v in state.items()]
    assert model[2][0].weight is model[0].weight
    model(X)
    handle.remove()
    model(X)
    assert seen == [model[1]]


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), saved_and_loaded])
def test_copy_is_patched_and_can_be_unpatched_alone(clone):
    model = mlp()
    foretune.patch(model)
    other = clone(model)
    assert classes(other) == classes(model)
    torch.testing.assert_close(other(X), model(X))
    foretune.unpatch(other)
    assert classes(other) == classes(mlp()) != classes(model)


def test_unpatch_leaves_no_trace_and_spares_modules_that_were_built_as_ours():
    model = nn.Sequential(mlp(), foretune.nn.ReLU())
    assert not foretune.patch(model).skipped
    assert len(foretune.unpatch(model).swapped) == 4
    assert type(model[1]) is foretune.nn.ReLU
    assert b"foretune" not in pickle.dumps(model[0])


def test_unknown_subclasses_are_left_alone_and_reported():
    class Doubled(nn.ReLU):
        def forward(self, x):
            return 2 * super().forward(x)

    normed = nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))
    model = nn.Sequential(Doubled(), Doubled(), normed, nn.LazyLinear(2))
    before = classes(model)
    report = foretune.patch(model)
    assert classes(model) == before
    assert list(report.skipped) == ["0", "1", "2", "3"]
    assert "skipped 0 and 1 more: Doubled is an unknown subclass of ReLU" in str(report)


def test_module_parametrized_after_patching_works_and_unpatches_once_that_is_removed():
    module = nn.Linear(8, 8)
    foretune.patch(module)
    parametrize.register_parametrization(module, "weight", nn.Softmax(1))
    torch.testing.assert_close(module(X), X @ module.weight.T + module.bias)
    assert "ParametrizedLinear" in foretune.unpatch(module).skipped[""]
    parametrize.remove_parametrizations(module, "weight")
    foretune.unpatch(module)
    assert type(module) is nn.Linear


def test_replaced_forward_is_left_alone():
    module = nn.ReLU()
    module.forward = torch.neg
    assert foretune.patch(module).skipped == {"": "its forward has been replaced"}
    assert type(module) is nn.ReLU


def test_wrapper_that_saved_the_forward_calls_whichever_is_in_force():
    module = nn.ReLU()
    module._old_forward = module.forward
    module.forward = functools.partial(lambda self, x: self._old_forward(x) + 1, module)
    foretune.patch(module)
    assert module._old_forward.__func__ is foretune.nn.ReLU.forward
    torch.testing.assert_close(module(X), X.relu() + 1)
    foretune.unpatch(module)
    assert module._old_forward.__func__ is nn.ReLU.forward


@pytest.mark.parametrize("training", [False, True])
def test_torchs_encoder_layer_keeps_its_values_and_its_fused_path(training, monkeypatch):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, activation=nn.GELU(), batch_first=True)
    fused, calls = torch._transformer_encoder_layer_fwd, []
    monkeypatch.setattr(torch, "_transformer_encoder_layer_fwd", lambda *args: calls.append(1) or fused(*args))
    with torch.no_grad():
        expected = layer.train(training)(X[None])
        assert list(foretune.patch(layer).swapped) == ["linear1", "linear2", "norm1", "norm2", "activation"]
        torch.testing.assert_close(layer(X[None]), expected)
    assert len(calls) == (0 if training else 2)


@pytest.mark.parametrize("function", [foretune.patch, foretune.unpatch])
@pytest.mark.parametrize("model", [None, nn.ReLU, [nn.ReLU()]])
def test_what_is_not_a_module_is_refused(function, model):
    with pytest.raises(foretune.ForetuneError, match=r"takes a torch\.nn\.Module"):
        function(model)


def test_report_says_at_which_sizes_a_linear_layer_is_ours(config_dir, monkeypatch):
    monkeypatch.setattr(MatmulTemplate, "trusts_default", lambda self, op, dtype, shape, model: shape[0] == 1)
    model = nn.Sequential(nn.Linear(64, 32, bias=False), nn.Linear(32, 64), nn.Linear(8, 8).double())
    report, config = foretune.patch(model), foretune.Config("direct", 1).as_dict()
    save_entries(config_dir, host_model(), [Entry(Problem("linear_no_bias", "float32", (64, 64, 32)), config)])
    with foretune.mode("strict"):
        assert report.kernels == {
            "0": "our kernels at about 1 or 16 to 256 rows; otherwise torch's, until tuning finds ours faster",
            "1": "our kernels at about 1 row; otherwise torch's, until tuning finds ours faster",
            "2": "torch's kernels, since we have none for float64",
        }
    with foretune.mode("torch"):
        assert set(report.kernels.values()) == {"torch's kernels, since the mode is torch"}
    assert foretune.patch(nn.Linear(2, 2, device="meta")).kernels == {
        "": "torch's kernels, since we have none for meta"
    }


def test_report_follows_a_rule_as_calls_do_and_has_nothing_tuned(config_dir, monkeypatch):
    monkeypatch.setattr(MatmulTemplate, "trusts_default", lambda *problem: False)
    times, config = {(1, 8, 8): [1.0], (4096, 8, 8): [9.0]}, foretune.Config("direct", 1).as_dict()
    save_tuned(config_dir, host_model(), ("linear", "float32"), [config], times, dict.fromkeys(times, 99.0))
    monkeypatch.setattr(lookup, "tuner", tuner := Mock())
    assert foretune.patch(nn.Linear(8, 8)).kernels == {"": "our kernels"}
    assert {call.args[0].is_real for call in tuner.tune.call_args_list} == {False}


def test_fields_of_a_report_are_plain_data():
    report = foretune.patch(nn.Sequential(nn.Linear(8, 8), nn.Dropout()))
    fields = {"swapped": {"0": "Linear"}, "skipped": {}, "left": {"1": "Dropout"}, "attending": {}}
    assert dataclasses.asdict(report) == fields
