import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

import foretune
from support.beside_torch import MODULES, WIDTH, on_our_kernels, quarters
from support.programs import run_after_torch

X = quarters(6, WIDTH)
every_module = pytest.mark.parametrize("subject", MODULES, ids=lambda subject: subject.name)


@pytest.fixture
def launches():
    with on_our_kernels() as counts:
        yield counts


def shifted(function):
    @functools.wraps(function)
    def replacement(*args, shift=1, **kwargs):
        return function(*args, **kwargs) + shift

    return replacement


@every_module
@pytest.mark.parametrize("when", ["before", "after"])
def test_forward_replaced_on_the_class_runs_with_its_own_arguments_until_it_is_put_back(subject, when, launches):
    module, plain = subject.build()
    # ReLU6 inherits its forward.
    owner = next(kind for kind in type(plain).__mro__ if "forward" in vars(kind))
    expected = plain(X)
    with pytest.MonkeyPatch.context() as patch:
        if when == "before":
            foretune.unpatch(module)
        patch.setattr(owner, "forward", shifted(owner.forward))
        foretune.patch(module)
        torch.testing.assert_close([module(X), module(X, shift=3)], [expected + 1, expected + 3])
    assert not launches
    foretune.patch(module)
    torch.testing.assert_close(module(X), expected)
    assert launches


@every_module
@pytest.mark.parametrize("mode", ["tuned", "torch"])
def test_each_function_that_the_original_calls_may_be_replaced(subject, mode, launches):
    module, plain = subject.build()
    names = "linear addmm elu gelu hardsigmoid hardswish hardtanh leaky_relu mish relu selu sigmoid silu softplus"
    names += " softmax log_softmax layer_norm rms_norm rsqrt"
    expected, noticed = plain(X), hasattr(plain, "act")
    for owner, name in [(o, n) for o in (F, torch) for n in (*names.split(), "tanh", "pow") if hasattr(o, n)]:
        with pytest.MonkeyPatch.context() as patch, foretune.mode(mode):
            patch.setattr(owner, name, shifted(getattr(owner, name)))
            torch.testing.assert_close(module(X), plain(X), msg=f"{owner.__name__}.{name}")
            noticed |= not torch.equal(plain(X), expected)
    assert noticed


@pytest.mark.parametrize("subject", [s for s in MODULES if hasattr(s.build()[1], "act")], ids=lambda s: s.name)
def test_function_kept_in_an_attribute_may_be_replaced(subject):
    module, _ = subject.build()
    module.act = torch.neg
    assert torch.equal(module(X), -X)


@every_module
def test_function_mode_sees_the_originals_calls_and_a_default_device_keeps_our_kernel(subject, launches):
    class Listing(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen[-1].append(function)
            return function(*args, **kwargs or {})

    modules, seen = subject.build(), []
    for module in modules:
        seen.append([])
        with Listing():
            module(X)
    assert seen[0] == seen[1] != []
    with torch.device("cpu"):
        modules[0](X)
    assert launches


def doubled(self, input: torch.Tensor) -> torch.Tensor:
    return 2 * F.linear(input, self.weight, self.bias)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "convert", [torch.jit.script, torch.fx.symbolic_trace, lambda m: torch.compile(m, backend="eager", fullgraph=True)]
)
def test_compilers_get_the_replacement(convert, monkeypatch):
    torch.compiler.reset()
    # A width of its own, since TorchScript keeps what it has compiled by class and constants.
    model = nn.Sequential(nn.Linear(WIDTH, 13))
    expected = 2 * model(X)
    foretune.patch(model)
    monkeypatch.setattr(nn.Linear, "forward", doubled)
    torch.testing.assert_close(convert(model)(X), expected)


def test_compiled_model_notices_a_later_replacement(monkeypatch):
    torch.compiler.reset()
    foretune.patch(model := nn.Sequential(nn.Linear(WIDTH, 3)))
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    expected = compiled(X)
    monkeypatch.setattr(F, "linear", shifted(F.linear))
    torch.testing.assert_close(compiled(X), expected + 1)


@pytest.mark.parametrize(
    ("owner", "name", "ours"), [(F, "silu", foretune.silu), (nn.SiLU, "forward", foretune.nn.SiLU.forward)]
)
def test_replacement_may_be_our_own(owner, name, ours, launches, monkeypatch):
    expected = F.silu(X)
    monkeypatch.setattr(owner, name, ours)
    torch.testing.assert_close([nn.SiLU()(X), foretune.nn.SiLU()(X)], [expected] * 2)
    assert launches["silu"] == 2


def test_subclass_may_call_our_forward_under_compile():
    class Doubled(foretune.nn.SiLU):
        def forward(self, x):
            return 2 * super().forward(x)

    torch.testing.assert_close(torch.compile(Doubled(), backend="eager", fullgraph=True)(X), 2 * F.silu(X))


def test_replacement_made_before_the_import_runs_until_it_is_put_back():
    program = """
import torch
forward, silu = torch.nn.ReLU.forward, torch.nn.functional.silu
torch.nn.ReLU.forward = lambda self, x: x + 1
torch.nn.functional.silu = lambda x, inplace=False: x + 2
import foretune
model, x = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.SiLU()), torch.zeros(1)
foretune.patch(model)
print(model(x).item())
torch.nn.ReLU.forward, torch.nn.functional.silu = forward, silu
foretune.profile.enable()
with foretune.mode("torch"):
    print(model(x).item(), *sorted({row["op"] for row in foretune.profile.collect()}))
"""
    assert run_after_torch(program).split() == ["3.0", "0.0", "relu", "silu"]
