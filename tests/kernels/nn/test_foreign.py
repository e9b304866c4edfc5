import copy
import pickle

import pytest
import torch

import foretune
from foretune.kernels import backends
from foretune.kernels.configs.workload import read_workload
from support.beside_torch import on_our_kernels

transformers = pytest.importorskip("transformers")
activations = pytest.importorskip("transformers.activations")
Conv1D = pytest.importorskip("transformers.pytorch_utils").Conv1D

X = torch.linspace(-12, 12, 960).view(2, 60, 8)
OPS = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_accurate": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "mish": "mish",
    "silu": "silu",
}


@pytest.mark.parametrize(("name", "op"), OPS.items())
def test_activation_is_swapped_for_the_op_that_it_computes(name, op, tmp_path):
    module = activations.ACT2FN[name]
    original, expected = type(module), module(X.double()).float()
    assert foretune.patch(module).swapped == {"": original.__name__}
    assert isinstance(module, original)
    with foretune.record(tmp_path / "w.json"):
        torch.testing.assert_close(module(X), expected)
    assert [problem.op for problem in read_workload(tmp_path / "w.json")] == [op]
    for clone in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert type(clone) is type(module)
        foretune.unpatch(clone)
        assert type(clone) is original
        torch.testing.assert_close(clone(X), expected)


def test_module_that_holds_its_own_forward_can_be_pickled():
    module = activations.ACT2FN["silu"]
    module._old_forward = module.forward
    foretune.patch(module)
    clone = pickle.loads(pickle.dumps(module))
    assert clone._old_forward == clone.forward


def test_names_in_saved_models_still_load():
    ours = pickle.loads(b"cforetune.kernels.nn.modules\nReLU\n.")
    foreign = pickle.loads(b"cforetune.kernels.nn.foreign\n_blank\n(ctransformers.pytorch_utils\nConv1D\ntR.")
    assert ours is foretune.nn.ReLU
    assert type(foreign).__bases__ == (Conv1D,)


@pytest.mark.parametrize("name", ["gelu_10", "quick_gelu", "relu2", "laplace", "linear"])
def test_activation_that_we_have_no_op_for_is_left_alone(name):
    assert not foretune.patch(activations.ACT2FN[name]).swapped


@pytest.mark.parametrize("act", [activations.ACT2FN["gelu_new"].forward, lambda x: x.no_such_method()])
def test_known_class_that_computes_something_else_is_left_alone(act):
    module = activations.ACT2FN["gelu"]
    module.act = act
    assert "another function" in foretune.patch(module).skipped[""]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("restrided", [False, True])
def test_conv1d_keeps_its_weight_as_it_lies_and_sees_changes_to_it(dtype, restrided, tmp_path):
    module, x = Conv1D(24, 8).to(dtype), X.to(dtype)
    if restrided:
        module.weight.data = module.weight.data.t().contiguous().t()
    layout = module.weight.data_ptr(), module.weight.stride()
    assert foretune.patch(module).swapped
    with torch.no_grad(), foretune.record(tmp_path / "w.json"), on_our_kernels() as launches:
        for _ in range(2):
            module.weight.data.mul_(2)
            module.bias.data.add_(1)
            torch.testing.assert_close(module(x), (x.double() @ module.weight.double() + module.bias).to(dtype))
    assert launches == {"linear": 2}
    assert (module.weight.data_ptr(), module.weight.stride()) == layout
    assert [problem.shape for problem in read_workload(tmp_path / "w.json")] == [(120, 8, 24)]


def test_report_leaves_conv1d_to_torch_off_the_cpu(monkeypatch):
    monkeypatch.setattr(backends, "backend_for", lambda device: backends.backend_named("cpu"))
    assert "would copy the transposed weight" in foretune.patch(Conv1D(24, 8).to("meta")).kernels[""]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_patched_foreign_modules_can_be_scripted():
    model = torch.nn.Sequential(Conv1D(4, 8), *(activations.ACT2FN[n] for n in ("gelu_new", "silu")))
    expected = model(X)
    foretune.patch(model)
    torch.testing.assert_close(torch.jit.script(model)(X), expected)


def test_patched_gpt2_trains_as_before_and_saves_a_checkpoint_that_loads_unpatched(tmp_path):
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_layer=1, n_head=2, n_embd=16, vocab_size=50, bos_token_id=0, eos_token_id=0)
    model, tokens = transformers.GPT2LMHeadModel(config).eval(), torch.arange(6)[None]

    def gradients():
        return torch.autograd.grad(model(tokens, labels=tokens).loss, list(model.parameters()))

    expected = gradients()
    assert set(foretune.patch(model).swapped.values()) == {"Conv1D", "LayerNorm", "Linear", "NewGELUActivation"}
    torch.testing.assert_close(gradients(), expected)
    model.save_pretrained(tmp_path)
    loaded = transformers.GPT2LMHeadModel.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["gelu_new", "gelu_python"])
@pytest.mark.parametrize("dtype", [torch.int64, torch.float64])
def test_dtype_that_we_have_no_kernel_for_gets_the_originals_result(name, dtype):
    ours, plain = activations.ACT2FN[name], activations.ACT2FN[name]
    foretune.patch(ours)
    assert torch.equal(ours(X.to(dtype)), plain(X.to(dtype)))


def test_formula_runs_once_its_constant_is_changed():
    ours, plain = activations.ACT2FN["gelu_accurate"], activations.ACT2FN["gelu_accurate"]
    foretune.patch(ours)
    ours.precomputed_constant = plain.precomputed_constant = 0.5
    assert torch.equal(ours(X), plain(X))


def test_formula_runs_under_a_gpus_autocast_which_widens_its_result(monkeypatch):
    ours, plain = activations.ACT2FN["gelu_new"], activations.ACT2FN["gelu_new"]
    foretune.patch(ours)
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda device: device == "cuda")
    assert torch.equal(ours(X.bfloat16()), plain(X.bfloat16()))


def test_conv1d_evaluates_its_parametrizations_in_the_originals_order():
    def run(module):
        for name in ("weight", "bias"):
            torch.nn.utils.parametrize.register_parametrization(module, name, torch.nn.Dropout())
        with torch.random.fork_rng():
            torch.manual_seed(0)
            return module(X)

    ours = copy.deepcopy(plain := Conv1D(24, 8))
    foretune.patch(ours)
    torch.testing.assert_close(run(ours), run(plain))
