"""The node's contract where an ordinary eager call doesn't reach: explicit configs, registered ops, compiled graphs."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import foretune
from foretune.kernels.ops import get_op
from support.beside_torch import Calling, on_our_kernels, quarters, with_products


@pytest.fixture
def launches():
    torch.compiler.reset()
    with on_our_kernels() as counts:
        yield counts


def explicit_linear():
    config = foretune.get_kernel("linear", torch.float32, (6, 8, 5), device="cpu").config
    return foretune.get_kernel("linear", torch.float32, (6, 8, 5), device="cpu", config=config)


@pytest.mark.parametrize("shapes", [[(5, 8), (5,)], [(5, 8)]], ids=["bias", "no bias"])
def test_explicit_linear_saves_torchs_tensors_and_a_checkpoint_does_as_many_products(shapes, launches):
    def observe(function):
        module, x, packed = Calling(function, shapes, ()), quarters(2, 3, 8).requires_grad_(), []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: packed.append((t.shape, t.stride())) or t, lambda t: t):
            module(x)
        step = checkpoint(module, x, use_reentrant=False).sum().backward
        return packed, with_products(launches, step)[1], x.grad.tolist()

    assert observe(explicit_linear()) == observe(F.linear)
    assert launches["linear"] == 4


@pytest.mark.parametrize(("name", "shapes"), [("linear", [(5, 8), (5,)]), ("bias_add_gelu", [(8,)])])
def test_registered_op_follows_torch_for_swapped_weights_and_absent_gradients(name, shapes, launches):
    def observe(function):
        module, x = Calling(function, shapes, ()), quarters(6, 8).requires_grad_()
        torch._C._functions.UndefinedGrad()(module(x)).sum().backward()
        y = module(x)
        module.p0.data = -module.p0.data
        return x.grad, module.p0.grad, torch.autograd.grad(y.sum(), x)

    torch.testing.assert_close(observe(getattr(torch.ops.foretune, name)), observe(get_op(name).reference))
    # Two forward calls, and a linear's input gradient is a third.
    assert launches[name] == (3 if name == "linear" else 2)


def test_fused_bias_add_needs_no_further_entry_for_a_strict_forward_pass(monkeypatch, launches):
    kernel = foretune.get_kernel("bias_add_gelu", torch.float32, (6, 8), device="cpu")
    x, bias = quarters(6, 8).requires_grad_(), quarters(8)
    with foretune.mode("strict"):
        torch.testing.assert_close(kernel(x, bias), F.gelu(x + bias))
    assert launches["bias_add_gelu"] == 1


def wide_layer(kind):
    layer = nn.Linear(256, 256, bias=kind == "bias")
    if kind == "Conv1D":
        layer = pytest.importorskip("transformers.pytorch_utils").Conv1D(256, 256)
    # Few and small whole numbers, whose sums are exact in any order.
    for seed, parameter in enumerate(layer.parameters()):
        parameter.data = (quarters(*parameter.shape, seed=seed) / 3.4).trunc().bfloat16()
    return layer


@pytest.mark.parametrize(("kind", "saved"), [("bias", "addmm"), ("bias", "mm"), ("no bias", "mm"), ("Conv1D", "addmm")])
def test_compiled_selective_checkpoint_saves_our_product_where_it_would_save_torchs(kind, saved, launches):
    contexts = functools.partial(create_selective_checkpoint_contexts, [getattr(torch.ops.aten, saved).default])
    model = nn.Sequential(wide_layer(kind), nn.ReLU(), wide_layer(kind), nn.ReLU())

    def observe():
        x = (quarters(8, 256) / 3.4).trunc().bfloat16().requires_grad_()
        function = torch.compile(
            lambda x: checkpoint(model, x, use_reentrant=False, context_fn=contexts),
            backend="aot_eager_decomp_partition",
            fullgraph=True,
        )
        function(x).sum().backward()
        return with_products(launches, function(x).sum().backward)[1], x.grad

    expected = observe()
    foretune.patch(model)
    torch.testing.assert_close(observe(), expected)
    assert expected[0] == (6 if (kind, saved) == ("bias", "mm") else 4)
    assert launches["linear"] == 2 * (2 + expected[0])


@pytest.mark.parametrize("kind", ["bias", "Conv1D"])
def test_compiled_layer_follows_torch_for_a_swapped_weight(kind, launches):
    def observe(is_patched):
        layer, x = wide_layer(kind), quarters(8, 256).bfloat16().requires_grad_()
        if is_patched:
            foretune.patch(layer)
        y = torch.compile(layer, backend="aot_eager", fullgraph=True)(x)
        layer.weight.data = -layer.weight.data
        return torch.autograd.grad(y.sum(), x)

    torch.testing.assert_close(observe(True), observe(False))
    assert launches["linear"] == 3


def test_function_and_kernel_that_are_compiled_alone_make_a_graph():
    graphs, x = [], quarters(6, 8)
    torch.compiler.reset()
    for function in (foretune.silu, foretune.get_kernel("silu", torch.float32, 48, device="cpu")):
        compiled = torch.compile(function, backend=lambda graph, inputs: graphs.append(graph) or graph, fullgraph=True)
        torch.testing.assert_close(compiled(x), F.silu(x))
    assert len(graphs) == 2
