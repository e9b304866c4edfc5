import contextlib
import copy
import inspect
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

import foretune
from foretune import Config
from foretune.kernels import torch_internals
from foretune.kernels.backends.cpu import compiler
from foretune.kernels.errors import CompileError
from foretune.kernels.ops.activations import ACTIVATIONS


def torch_ops(call):
    """The torch ops that `call` runs, other than allocations."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call()
    return {event.name for event in profile.events() if event.name.startswith("aten::") and "empty" not in event.name}


def test_a_plain_call_runs_our_kernel_and_mode_torch_does_not():
    x = torch.randn(100)
    assert torch_ops(lambda: foretune.mish(x)) == set()
    with foretune.mode("torch"):
        assert torch_ops(lambda: foretune.mish(x)) == {"aten::mish"}
    with torch.inference_mode():
        assert torch_ops(lambda: foretune.mish(x)) == set()


@pytest.mark.parametrize("name", sorted(set(ACTIVATIONS) - {"gelu_tanh"}))
def test_functions_have_torchs_signature_and_values(name):
    ours, theirs = getattr(foretune, name), ACTIVATIONS[name].reference
    if inspect.isfunction(theirs):
        defaults = [{p.name: p.default for p in inspect.signature(f).parameters.values()} for f in (ours, theirs)]
        assert list(defaults[0].items()) == [*defaults[1].items(), ("out", None)]
    x = torch.randn(3, 70)
    torch.testing.assert_close(ours(input=x), theirs(x))
    torch.testing.assert_close(ours(x, out=torch.empty(3, 70)), theirs(x))


class Subclass(torch.Tensor):
    pass


UNCOVERED = {
    "float64": lambda x: x.double(),
    "integers": lambda x: x.int(),
    "subclass": lambda x: x.as_subclass(Subclass),
    "negative view": lambda x: x._neg_view(),
    "sparse": lambda x: x.to_sparse(),
    "compressed": lambda x: x.to_sparse_csr(),
    "nested": lambda x: torch.nested.nested_tensor(list(x)),
    "meta": lambda x: x.to("meta"),
    "zero tensor": lambda x: torch._efficientzerotensor(x.shape),
    "empty": lambda x: x[:0],
}


@pytest.mark.parametrize("kind", UNCOVERED)
def test_what_kernels_do_not_cover_gets_torchs_result(kind):
    plain = torch.randn(4, 8)
    foretune.relu(plain)  # A plan for the same shape must not be taken.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        x = UNCOVERED[kind](plain)
        result, expected = foretune.relu(x), F.relu(x)
        assert (type(result), repr(result)) == (type(expected), repr(expected))


@pytest.mark.parametrize(
    "call",
    [
        lambda f: f.relu([1.0]),
        lambda f: f.gelu(torch.ones(3, dtype=torch.int64)),
        lambda f: f.gelu(torch.ones(3), approximate="quick"),
        lambda f: f.hardtanh(torch.ones(3), 2.0, 1.0),
        lambda f: f.elu(torch.ones(3), "one"),
        lambda f: f.relu(torch.ones(1).expand(9), inplace=True),
        lambda f: f.relu(torch.ones(3, requires_grad=True), inplace=True),
        lambda f: f.relu(torch.inference_mode()(torch.ones)(3), inplace=True),
    ],
)
def test_a_wrong_call_gets_torchs_kind_of_error(call):
    with pytest.raises(Exception) as theirs:  # noqa: PT011
        call(F)
    with pytest.raises(theirs.type):
        call(foretune)


def test_out_follows_torchs_rules():
    x = torch.randn(4, 5)
    assert foretune.tanh(x, out=torch.empty(0)).shape == (4, 5)
    torch.testing.assert_close(foretune.tanh(x, out=torch.empty(4, 5).double()).float(), x.tanh())
    with pytest.raises(RuntimeError, match="cast"):
        foretune.tanh(x, out=torch.empty(4, 5, dtype=torch.int32))
    with pytest.raises(RuntimeError, match="automatic differentiation"):
        foretune.tanh(x, out=torch.empty(4, 5, requires_grad=True))
    with pytest.raises(foretune.ForetuneError, match="not both"):
        foretune.relu(x, inplace=True, out=x)


@pytest.mark.parametrize("mode", ["default", "torch"])
@pytest.mark.parametrize(("dtype", "wider"), [(torch.float16, torch.float32), (torch.bfloat16, torch.float64)])
def test_a_sum_is_made_in_the_dtype_of_out(mode, dtype, wider):
    x = torch.full((3, 4001), 100, dtype=dtype)
    with foretune.mode(mode):
        assert foretune.sum(x, 1, out=torch.empty(3, dtype=wider)).tolist() == [400100] * 3


@pytest.mark.parametrize("write", [lambda y: foretune.relu(y, inplace=True), lambda y: foretune.relu(-y, out=y)])
def test_autograd_notices_that_a_saved_tensor_was_overwritten(write):
    weight, y = torch.ones(9, requires_grad=True), torch.randn(9)
    loss = (weight * y).sum()
    write(y)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_gradient_is_not_lost_after_calls_that_needed_none():
    x = torch.randn(9, requires_grad=True)
    foretune.silu(x.detach())
    with torch.no_grad():
        assert not foretune.silu(x).requires_grad
    torch.testing.assert_close(*(torch.autograd.grad(f(x).sum(), x) for f in (foretune.silu, F.silu)))


@pytest.mark.parametrize(
    "trace",
    [lambda f, x: make_fx(f)(x), lambda f, x: make_fx(f, pre_dispatch=True)(x), torch.jit.trace],
    ids=["make_fx", "pre_dispatch", "jit"],
)
@pytest.mark.filterwarnings("ignore")
def test_tracers_see_the_op(trace):
    x, other = torch.randn(9), torch.randn(9)
    foretune.silu(x)
    torch.testing.assert_close(trace(lambda x: foretune.silu(x), x)(other), F.silu(other))


def test_a_default_device_does_not_move_the_output():
    x = torch.randn(9)
    with torch.device("meta"):
        assert torch.equal(foretune.relu(x), x.relu())


def test_one_tensor_may_be_given_twice():
    x, y = torch.randn(2, 9)
    for a, b in [(x, x), (x, y), (x, x)]:
        assert torch.equal(foretune.bias_add(a, b), a + b)


def test_a_failed_compile_stops_only_an_explicit_kernel(monkeypatch):
    def fail(*args):
        raise CompileError("no room")

    monkeypatch.setattr(compiler, "load", fail)
    x = torch.randn(9)
    with pytest.warns(foretune.ForetuneWarning, match="no room"):
        assert torch.equal(foretune.relu(x), x.relu())
    with pytest.raises(CompileError):
        foretune.get_kernel("relu", x.dtype, 9, "cpu", config=Config("direct", 1))(x)


def test_an_explicit_kernel_is_ours_in_every_mode():
    x = torch.randn(9)
    with foretune.mode("torch"):
        kernel = foretune.get_kernel("elu", "fp32", 9, "cpu", config=Config("direct", 1))
        assert (kernel.source, kernel.uses_torch, kernel.path) == ("explicit", False, None)
        assert torch_ops(lambda: kernel(x, alpha=2)) == set()


def test_a_kernel_can_be_pickled_and_copied():
    kernel, x = foretune.get_kernel("relu", "fp32", 9, "cpu"), torch.randn(9)
    kernel(x)
    for twin in (pickle.loads(pickle.dumps(kernel)), copy.deepcopy(kernel)):
        assert twin.config == kernel.config
        assert torch.equal(twin(x), x.relu())


@pytest.mark.parametrize(("dtype", "device"), [(torch.float64, "cpu"), (torch.float32, "meta")])
def test_a_kernel_for_what_is_not_covered_uses_torch(dtype, device):
    kernel = foretune.get_kernel("relu", dtype, 9, device)
    assert kernel.uses_torch
    assert kernel(torch.ones(9, dtype=dtype, device=device)).dtype == dtype


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"op": "rellu"}, 'did you mean "relu"'),
        ({"dtype": "flaot16"}, 'did you mean "float16"'),
        ({"device": "cdua"}, 'did you mean "cuda"'),
        ({"device": "cuda:99"}, "GPU"),
        ({"shape": (4, -1)}, "negative"),
        ({"shape": "4x4"}, "whole numbers"),
        ({"shape": ""}, "whole numbers"),
        ({"dtype": "flaot16", "device": "meta"}, 'did you mean "float16"'),
        ({"dtype": torch.float64, "device": "cdua"}, 'did you mean "cuda"'),
        ({"dtype": torch.float64, "device": "cuda:99"}, "GPU"),
        ({"op": "sum"}, r"\[outer, reduced, inner\]"),
        ({"config": Config("register_copy", 1, 24)}, "elements_per_thread must be one of"),
        ({"config": Config("register_copy", 1, 32, streming=True)}, 'did you mean "streaming"'),
        ({"config": Config("direct", 1, streaming=True)}, "needs register_copy"),
    ],
)
def test_the_factory_names_what_is_wrong(arguments, message):
    with pytest.raises(foretune.ForetuneError, match=message):
        foretune.get_kernel(**{"op": "relu", "dtype": "half", "shape": (4, 4), "device": "cpu", **arguments})


def test_a_mode_ends_with_its_block_even_on_an_error():
    with contextlib.suppress(KeyError), foretune.mode("strict"):
        raise KeyError
    assert foretune.get_kernel("relu", "half", 9, "cpu").source == "default"


def test_output_is_allocated_publicly_where_torch_has_no_quicker_way(monkeypatch):
    monkeypatch.setattr(torch_internals, "_guards", None)
    x = torch.randn(4, 9).t()
    with torch.device("meta"):
        torch.testing.assert_close(foretune.relu(x), x.relu(), check_stride=True)
