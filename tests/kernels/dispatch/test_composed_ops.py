"""Ops that call built-in ones, and kernels with several results, on both backends."""

import contextlib
import pickle
import random

import pytest
import torch
import torch.nn.functional as F

import foretune
from foretune import math as fm
from foretune.kernels.dtypes import DTYPES
from foretune.kernels.errors import DefinitionError, UsageError
from foretune.kernels.ops import get_op, registry
from foretune.kernels.ops.activations import ACTIVATIONS
from foretune.kernels.ops.geometry import as_tuple
from support.beside_torch import on_our_kernels
from support.fenced import fenced, scrambled

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_OPS", dict(registry._OPS))
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.triton)])
def launched(request):
    """A function that lists the ops whose kernels have run."""
    if request.param == "cpu":
        with on_our_kernels() as launches:
            yield lambda: list(launches.elements())
        return
    pytest.importorskip("triton")
    from support.recording_driver import interpreting

    with interpreting() as gpu, on_our_kernels():
        yield lambda: [each.name.removeprefix("foretune_").removesuffix("_register_copy") for each in gpu.launches]


def product(a, b):
    return foretune.silu(a) * foretune.gelu(b)


def butterfly(a, b):
    return a + b, a - b


def polar(radius, slope, gain: float = 2.0):
    return radius * fm.tanh(slope), foretune.leaky_relu(radius, gain) * slope, radius


def in_float64(function, tensors, grads):
    wide = [x.detach().double().requires_grad_() for x in tensors]
    results = as_tuple(function(*wide))
    gradients = torch.autograd.grad(results, wide, [grad.double() for grad in grads])
    return [x.to(tensors[0].dtype) for x in (*results, *gradients)]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("function", "reference"),
    [
        (product, lambda a, b: F.silu(a) * F.gelu(b)),
        (butterfly, butterfly),
        (polar, lambda r, s: (r * s.tanh(), F.leaky_relu(r, 2.0) * s, r * 1)),
    ],
    ids=["product", "butterfly", "polar"],
)
def test_each_pass_is_one_kernel(launched, function, reference, dtype):
    tensors = [torch.randn(7, 301).to(dtype).requires_grad_() for _ in range(2)]
    results = as_tuple(foretune.elementwise(function)(*tensors))
    grads = [torch.randn_like(result) for result in results]
    gradients = torch.autograd.grad(results, tensors, grads)
    assert launched() == [function.__name__, f"{function.__name__}_backward"]
    torch.testing.assert_close([*results, *gradients], in_float64(reference, tensors, grads))


@pytest.mark.parametrize("shape", [(5, 64), (3, 2, 38), (9, 2), (2,), (2, 4098)], ids=str)
def test_gated_backward_pass_is_one_kernel(launched, shape):
    draw = random.Random(0)
    for attempt in range(4):
        x = scrambled(torch.randn(shape), draw).requires_grad_()
        result = foretune.silu_and_mul(x)
        grad = scrambled(torch.randn(result.shape), draw)
        found = [result, *torch.autograd.grad(result, x, grad)]
        torch.testing.assert_close(found, in_float64(get_op("silu_and_mul").reference, [x], [grad]))
        assert sorted(launched()) == sorted(["silu_and_mul", "silu_and_mul_backward"] * (attempt + 1))


def test_several_results_follow_broadcasting_and_strides(launched):
    op, draw = foretune.elementwise(butterfly), random.Random(1)
    for _ in range(12):
        shape = [draw.choice([1, 3, 16, 40]) for _ in range(3)]
        a, b = (scrambled(torch.randn([draw.choice([1, n, n]) for n in shape]), draw) for _ in range(2))
        torch.testing.assert_close(op(a, b), (a + b, a - b), check_stride=True)
    assert launched() == ["butterfly"] * 12


@pytest.mark.parametrize("at_end", [False, True])
def test_every_cpu_config_writes_each_result_and_nothing_beside_it(at_end):
    foretune.elementwise(butterfly)
    a, b = (fenced(torch.randn(1037), at_end)[0] for _ in range(2))
    for config in foretune.search_space("butterfly", torch.float32, 2**22, "cpu"):
        outs, rests = zip(*(fenced(torch.zeros(1037), at_end) for _ in range(2)), strict=True)
        foretune.get_kernel("butterfly", torch.float32, 1, "cpu", config=config)(a, b, out=outs)
        torch.testing.assert_close(outs, (a + b, a - b), rtol=0, atol=0)
        assert torch.cat(rests).isnan().all()


def test_outputs_may_be_the_inputs_and_must_be_as_many_as_the_results():
    op, a, b = foretune.elementwise(butterfly), torch.randn(99), torch.randn(99)
    expected = a + b, a - b
    op(a, b, out=(b, a))
    torch.testing.assert_close((b, a), expected)
    with pytest.raises(UsageError, match="a tuple of 2 tensors"):
        op(a, b, out=a)


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled autograd"])
def test_result_that_is_not_used_passes_no_gradient_back(is_compiled):
    @foretune.elementwise
    def pair(a, b):
        return a * a, a * fm.log(b)

    a, b = torch.ones(3, requires_grad=True), torch.zeros(3, requires_grad=True)
    with on_our_kernels() as launches:
        loss = pair(a, b)[0].sum()
    compiler = torch.compile(backend="eager", fullgraph=True)
    with torch._dynamo.compiled_autograd._enable(compiler) if is_compiled else contextlib.nullcontext():
        loss.backward()
    assert (a.grad.tolist(), b.grad, launches) == ([2] * 3, None, {"pair": 1})


def test_results_with_constant_slopes_save_nothing_as_in_torch():
    @foretune.elementwise
    def spread_out(a, b, c):
        return a - 2 * b, a + c

    a, b, c = (torch.ones(3, requires_grad=True) for _ in range(3))
    with on_our_kernels() as launches:
        loss = spread_out(hidden := a * 1, b, c)[0].sum()
        hidden.zero_()
        loss.backward()
    assert (a.grad.tolist(), b.grad.tolist(), c.grad, launches["spread_out"]) == ([1] * 3, [-2] * 3, None, 1)


@pytest.mark.parametrize("way", ["torch", "pickle", "compile"])
def test_results_are_separate_tensors_however_they_are_computed(way):
    @foretune.elementwise
    def thrice(a, b):
        return a + b, a + b, b

    a, b = torch.randn(2, 3), torch.randn(3)
    op = {"torch": thrice, "pickle": pickle.loads(pickle.dumps(thrice))}.get(way)
    with foretune.mode("torch") if way == "torch" else contextlib.nullcontext():
        results = op(a, b) if op else torch.compile(lambda: thrice(a, b), backend="eager", fullgraph=True)()
    torch.testing.assert_close(results, (a + b, a + b, b.expand(2, 3)))
    assert len({x.data_ptr() for x in (*results, b)}) == 4


@pytest.mark.parametrize("name", sorted(set(ACTIVATIONS) & set(foretune.__all__)))
def test_every_activation_can_be_called_in_an_op(name):
    @foretune.elementwise
    def doubled(x):
        return 2 * getattr(foretune, name)(x)

    x = torch.linspace(-6, 6, 999)
    with on_our_kernels() as launches:
        torch.testing.assert_close(doubled(x), 2 * ACTIVATIONS[name].reference(x))
    assert launches == {"doubled": 1}


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x: foretune.relu(x, inplace=True), "relu can't take inplace"),
        (lambda x: foretune.hardtanh(x, 1, -1), "hardtanh isn't defined for 1, -1"),
        (foretune.sum, "sum can't be part of an op"),
        (foretune.silu_and_mul, "silu_and_mul can't be part of an op"),
        (lambda x: (x,), "return one value, or a tuple of 2 to 15, not of 1"),
    ],
)
def test_what_cannot_be_composed_is_an_error_at_definition(body, message):
    def broken(x):
        return body(x)

    with pytest.raises(DefinitionError, match=f"^broken: {message}"):
        foretune.elementwise(broken)


@pytest.mark.parametrize("first", ["forward", "namesake"])
def test_op_and_another_ops_backward_op_may_not_share_a_name(first):
    def product_backward(x):
        return x + 1

    order = [product, product_backward][:: 1 if first == "forward" else -1]
    foretune.elementwise(order[0])
    with pytest.raises(DefinitionError, match='"product_backward" is taken'):
        foretune.elementwise(order[1])
