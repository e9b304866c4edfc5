import contextlib
import copy
import importlib
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import parametrize

import foretune
from foretune.kernels.nn import norm_probe
from support.beside_torch import WIDTH, on_our_kernels, quarters

pytest.importorskip("transformers")
X = quarters(2, 3, WIDTH) + 0.3
HALVES = (torch.float16, torch.bfloat16)


@pytest.fixture
def launches():
    with on_our_kernels() as counts:
        yield counts


def real(model, name, *arguments, **options):
    kind = getattr(importlib.import_module(f"transformers.models.{model}.modeling_{model}"), name)
    module = kind(*arguments or [WIDTH], **options)
    for weight in module.parameters():
        weight.data = quarters(WIDTH, seed=1) + 0.1
    return module


def llama():
    return real("llama", "LlamaRMSNorm", eps=0.25)


def normed(x, eps):
    return x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + eps)


def made_up(forward, **attributes):
    """A norm of a later transformers."""
    forward.__qualname__ = "NewRMSNorm.forward"
    module = type("NewRMSNorm", (nn.Module,), {"forward": forward, "__module__": __name__})()
    for name, value in {"weight": nn.Parameter(torch.ones(WIDTH)), "eps": 1e-6, **attributes}.items():
        setattr(module, name, value)
    return module


@pytest.fixture
def as_transformers(monkeypatch):
    """Has this file's classes taken for those of transformers."""
    monkeypatch.setitem(globals(), "__name__", "transformers.models.new")


def pair(module):
    ours = copy.deepcopy(module)
    assert foretune.patch(ours).swapped == {"": type(module).__name__}
    return ours, module


@pytest.mark.parametrize(
    ("model", "name"), [("llama", "LlamaRMSNorm"), ("t5", "T5LayerNorm"), ("olmo2", "Olmo2RMSNorm")]
)
@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
def test_each_form_runs_our_kernel(model, name, dtype, launches):
    ours, plain = pair(real(model, name, eps=0.25).to(dtype))
    with torch.no_grad():
        x = X.to(dtype)
        torch.testing.assert_close(ours(x), plain.float()(x.float()).to(dtype))
    assert launches == {"rms_norm": 1}


@pytest.mark.parametrize(
    ("model", "name", "reason"),
    [
        ("gemma", "GemmaRMSNorm", "scales by 1 + weight"),
        ("qwen3_next", "Qwen3NextRMSNormGated", "takes more than one argument"),
        ("cohere", "CohereLayerNorm", "computes another function"),
    ],
)
def test_other_forms_are_left_alone_with_their_reason(model, name, reason):
    module = real(model, name)
    nn.init.zeros_(module.weight)
    assert foretune.patch(module).skipped == {"": f"this {name} {reason}"}


def grouped(self, x):
    return (normed(x.unflatten(-1, (-1, self.group)), self.eps).flatten(-2) * self.weight).to(x.dtype)


def scaled_or_not(self, x):
    return (normed(x, self.eps) * (self.weight if self.with_scale else 1)).to(x.dtype)


NEAR_MISSES = {
    "eps outside the root": lambda self, x: (
        self.weight * x.float() / (x.float().square().mean(-1, keepdim=True).sqrt() + self.eps)
    ).to(x.dtype),
    "eps unused": lambda self, x: (self.weight * normed(x, 1e-6 + 0 * self.eps)).to(x.dtype),
    "float32 result": lambda self, x: self.weight * normed(x, self.eps),
    "squares in float16": lambda self, x: self.weight * x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.eps),
    "second axis": lambda self, x: (self.weight * normed(x.movedim(1, -1), self.eps).movedim(-1, 1)).to(x.dtype),
    "weight first": lambda self, x: normed(x.float() * self.weight, self.eps).to(x.dtype),
    "a tuple": lambda self, x: ((self.weight * normed(x, self.eps)).to(x.dtype), x),
    "groups": grouped,
}


@pytest.mark.parametrize("how", NEAR_MISSES)
def test_near_miss_is_left_alone(how, as_transformers):
    report = foretune.patch(made_up(NEAR_MISSES[how], group=WIDTH // 2))
    reason = "gives torch.float32 for torch.float16" if how == "float32 result" else "computes another function"
    assert report.skipped == {"": f"this NewRMSNorm {reason}"}


def test_bias_that_may_be_absent_is_noticed(as_transformers):
    def forward(self, x):
        return (self.weight * normed(x, self.eps) + getattr(self, "bias", 0)).to(x.dtype)

    assert foretune.patch(made_up(forward, bias=nn.Parameter(torch.zeros(WIDTH)))).skipped


def test_settings_that_change_after_the_swap_are_followed(as_transformers, launches):
    ours, plain = pair(made_up(grouped, group=WIDTH))
    for name, value, total in [("eps", 2.0, 1), ("group", 2, 1), ("group", WIDTH, 2), ("eps", torch.tensor(1.0), 2)]:
        setattr(ours, name, value)
        setattr(plain, name, value)
        torch.testing.assert_close(ours(X), plain(X))
        assert launches.total() == total


@pytest.mark.parametrize("weight", [None, nn.Parameter(quarters(WIDTH))])
def test_norm_that_uses_no_weight_takes_any_width(weight, as_transformers, launches):
    ours, plain = pair(made_up(scaled_or_not, weight=weight, with_scale=False))
    torch.testing.assert_close([ours(X), ours(X[..., :5])], [plain(X), plain(X[..., :5])])
    assert launches == {"rms_norm": 2}


def test_helper_replaced_on_the_class_or_the_instance_runs(monkeypatch):
    ours, plain = pair(real("moshi", "MoshiRMSNorm"))
    with monkeypatch.context() as patch:
        patch.setattr(type(plain), "_norm", lambda self, x: x)
        assert torch.equal(ours(X), X * plain.weight)
    ours._norm = torch.neg
    assert torch.equal(ours(X), -X * plain.weight)


@pytest.mark.parametrize("place", [lambda: torch.device("meta"), FakeTensorMode, lambda: torch.autocast("cpu")])
def test_a_model_costs_one_probe_which_needs_no_data_and_no_random_numbers(place):
    kind, state = type(llama()), torch.get_rng_state()
    norm_probe._verdict.cache_clear()
    with place():
        assert len(foretune.patch(nn.ModuleList(kind(WIDTH) for _ in range(100))).swapped) == 100
    assert norm_probe._verdict.cache_info().misses == 1
    assert torch.equal(torch.get_rng_state(), state)


def test_probe_leaves_the_module_untouched():
    module = llama()
    module.register_forward_pre_hook(lambda *_: pytest.fail("the module was called"))
    weight, values, version = module.weight, module.weight.clone(), module.weight._version
    norm_probe._verdict.cache_clear()
    assert foretune.patch(module).swapped
    assert (module.weight is weight, weight._version, module.variance_epsilon) == (True, version, 0.25)
    assert torch.equal(weight, values)


def compiled(module, x):
    torch.compiler.reset()
    return torch.compile(module, backend="eager", fullgraph=True)(x)


def inside(context):
    def run(module, x):
        with context():
            return module(x)

    return run


UNCOVERED = {
    "wider input": lambda module, x: module(x.float()),
    "wider weight": lambda module, x: module.float()(x),
    "float64": lambda module, x: module.double()(x.double()),
    "broadcast": lambda module, x: module(x[..., :1]),
    "empty": lambda module, x: module(x[:0]),
    "keyword": lambda module, x: module(hidden_states=x),
    "meta": lambda module, x: module.to("meta")(x.to("meta")),
    "autocast with a wider weight": lambda module, x: inside(lambda: torch.autocast("cpu"))(module.float(), x),
    "mode torch": inside(lambda: foretune.mode("torch")),
    "vmap": lambda module, x: torch.vmap(module)(x),
    "make_fx": lambda module, x: make_fx(module)(x)(x),
    "jit trace": lambda module, x: torch.jit.trace(module, x, check_trace=False)(x),
    "export": lambda module, x: torch.export.export(module, (x,)).module()(x),
    "compile": compiled,
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("how", UNCOVERED)
@pytest.mark.parametrize("is_watched", [False, True])
def test_call_that_our_kernel_does_not_run_is_the_originals_to_the_bit(how, is_watched, launches, tmp_path):
    # In a half type, Llama's two roundings differ from the one of torch's `rms_norm`.
    ours, plain = pair(llama().bfloat16())
    with foretune.record(tmp_path / "w.json") if is_watched else contextlib.nullcontext():
        result = UNCOVERED[how](ours, X.bfloat16())
    torch.testing.assert_close(result, UNCOVERED[how](plain, X.bfloat16()), rtol=0, atol=0)
    assert not launches


def test_copies_stay_patched_and_can_be_unpatched(launches):
    ours, plain = pair(llama())
    for clone in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert type(clone) is type(ours)
        torch.testing.assert_close(clone(X), plain(X))
        foretune.unpatch(clone)
        assert type(clone) is type(plain)
        assert b"foretune" not in pickle.dumps(clone)
    assert launches == {"rms_norm": 2}


def test_our_forward_may_be_put_on_the_original_class(launches, monkeypatch):
    ours, plain = pair(llama())
    expected = [plain(X), plain(X.double())]
    monkeypatch.setattr(type(plain), "forward", type(ours).forward)
    torch.testing.assert_close([plain(X), plain(X.double())], expected)
    assert launches == {"rms_norm": 1}


@pytest.mark.parametrize("rows", [63, 64])
def test_input_in_a_half_type_may_be_added_to_in_place_at_any_size(rows):
    def gradients(module):
        x = quarters(rows, 512).bfloat16().requires_grad_()
        hidden = x * 1
        hidden += module(hidden)
        return torch.autograd.grad(hidden, x, quarters(rows, 512, seed=1).bfloat16())

    ours, plain = pair(type(llama())(512).bfloat16())
    torch.testing.assert_close(gradients(ours), gradients(plain), rtol=1.6e-2, atol=1.6e-2)


def subclassed(module, **members):
    """As adapters and sharding do."""
    module.__class__ = type("Adapted", (type("Mixin", (), members), type(module)), {})
    return module


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_copy_keeps_a_subclass_that_was_made_at_run_time(duplicate, launches):
    ours, plain = pair(llama())
    clone = duplicate(subclassed(ours))
    assert type(clone) is type(ours)
    torch.testing.assert_close(clone(X), plain(X))
    assert launches == {"rms_norm": 1}


def test_pickle_refuses_a_subclass_that_it_cannot_find_as_it_does_unpatched():
    for module in pair(llama()):
        with pytest.raises(pickle.PicklingError, match="Adapted"):
            pickle.dumps(subclassed(module))


def test_helper_that_a_subclass_overrides_runs():
    ours, plain = (subclassed(module, _norm=lambda self, x: -x) for module in pair(real("moshi", "MoshiRMSNorm")))
    with torch.no_grad():
        assert torch.equal(ours(X), plain(X))


@pytest.mark.parametrize("names", [("llama", "LlamaRMSNorm"), ("t5", "T5LayerNorm")], ids=str)
@pytest.mark.parametrize("has_gradients", [False, True])
def test_parametrization_is_evaluated_as_often_as_unpatched(names, has_gradients):
    def run(module):
        parametrize.register_parametrization(module, "weight", nn.Dropout())
        with torch.random.fork_rng(), torch.set_grad_enabled(has_gradients):
            torch.manual_seed(0)
            return module(X), torch.rand(1)

    torch.testing.assert_close(*map(run, pair(real(*names))))


def refusing_threads(function):
    """As once the main thread has ended, and in an exit handler."""
    with mock.patch.object(threading.Thread, "start", side_effect=RuntimeError("can't create new thread")):
        function()


MOMENTS = {
    "no new threads": refusing_threads,
    "fake tensors": lambda function: inside(FakeTensorMode)(lambda _: function(), None),
    "inference mode": lambda function: torch.inference_mode()(function)(),
    "vmap": lambda function: torch.vmap(lambda x: function() or x)(X),
    "jit trace": lambda function: torch.jit.trace(lambda x: function() or -x, X, check_trace=False),
    "make_fx": lambda function: make_fx(lambda x: function() or -x, tracing_mode="fake")(X),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("when", MOMENTS)
def test_model_may_be_patched_at_any_moment(when):
    model, swapped = nn.Sequential(llama(), importlib.import_module("transformers.activations").ACT2FN["gelu_new"]), {}
    norm_probe._verdict.cache_clear()
    MOMENTS[when](lambda: swapped.update(foretune.patch(model).swapped))
    assert swapped == {"0": "LlamaRMSNorm", "1": "NewGELUActivation"}


def test_threads_that_patch_at_once_share_one_class(as_transformers):
    first, barrier = made_up(scaled_or_not, with_scale=True), threading.Barrier(2)
    models = [first, copy.deepcopy(first)]
    type(first).__init_subclass__ = classmethod(lambda kind: barrier.wait(60))
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(foretune.patch, models))
    assert all(foretune.unpatch(model).swapped for model in models)
