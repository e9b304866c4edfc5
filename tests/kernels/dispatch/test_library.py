import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

import foretune
from foretune import math as fm
from foretune.kernels.ops import registry


@pytest.fixture(autouse=True)
def _fresh(monkeypatch):
    monkeypatch.setattr(registry, "_OPS", dict(registry._OPS))
    torch.manual_seed(0)
    torch.compiler.reset()


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def compiled(function, graphs, **options):
    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    return torch.compile(function, backend=backend, fullgraph=True, **options)


def with_gradients(function, *tensors):
    result = function(*tensors)
    return result, torch.autograd.grad(result.sum(), tensors)


@pytest.mark.parametrize(
    ("name", "shapes", "rest"),
    [
        ("relu", [(3, 5)], ()),
        ("elu", [(3, 5)], (0.5,)),
        ("bias_add_gelu", [(3, 5), (5,)], ()),
        ("silu_and_mul", [(3, 6)], ()),
        ("sum", [(3, 5)], ([0], True)),
        ("amax", [(3, 5)], ()),
        ("linear", [(2, 3, 5), (4, 5), (4,)], ()),
        ("linear", [(3, 5), (4, 5)], ()),
    ],
    ids=str,
)
def test_registered_op_passes_opcheck(name, shapes, rest):
    op, tensors = getattr(torch.ops.foretune, name).default, [leaf(*shape) for shape in shapes]
    torch.library.opcheck(op, (*tensors, *rest))
    reference = registry.get_op(name).reference
    torch.testing.assert_close(
        with_gradients(lambda *x: op(*x, *rest), *tensors),
        with_gradients(lambda *x: reference(*x, *rest), *tensors),
    )


def tangent_by_duals(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent


def gradient_after_autocast(function, x):
    with torch.autocast("cpu"):
        result = function(x.requires_grad_())
    return result, torch.autograd.grad(result.sum(), x)


TRANSFORMS = {
    "duals": tangent_by_duals,
    "jvp": lambda function, x: torch.func.jvp(function, (x,), (x.cos(),)),
    "grad": lambda function, x: torch.func.grad(lambda x: function(x).sum())(x),
    "vmap": lambda function, x: torch.vmap(function)(torch.stack([x, -x])),
    "autocast": gradient_after_autocast,
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_registered_ops_give_torchs_results_under_transforms(transform, capfd):
    x, weight = torch.randn(3, 5), torch.randn(4, 5)

    def through(ops):
        return transform(lambda x: ops.gelu(ops.linear(x, weight)), x)

    torch.testing.assert_close(through(torch.ops.foretune), through(F))
    assert "batching rule" not in capfd.readouterr().err


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()

        @foretune.elementwise
        def capped(x, shift, cap: float = 30.0):
            return cap * fm.tanh(fm.maximum(x, -1) / cap) + shift

        self.capped, self.kernel = capped, foretune.get_kernel("leaky_relu", torch.float32, 8, device="cpu")
        self.weight, self.bias = (
            torch.nn.Parameter(torch.randn(12, 6) / 4),
            torch.nn.Parameter(torch.randn(12)),
        )

    def forward(self, x):
        x = foretune.bias_add(foretune.linear(x, self.weight), self.bias, "gelu")
        x = self.capped(self.capped(x, self.bias), shift=x, cap=2.0)
        x = self.kernel(self.kernel(foretune.silu_and_mul(x)), negative_slope=0.5)
        x = foretune.hardtanh(foretune.relu(x + 1, inplace=True), 0.0, 9.0)
        return foretune.sum(foretune.gelu(x, "tanh"), [1]) + foretune.amax(x, -1)


def test_model_compiles_to_one_graph_of_torchs_ops_for_every_size():
    block, graphs = Block(), []
    function = compiled(block, graphs, dynamic=True)
    function(leaf(3, 6))
    with torch.compiler.set_stance("fail_on_recompile"):
        for x in (leaf(3, 6), leaf(7, 6)):
            torch.testing.assert_close(with_gradients(function, x), with_gradients(block, x))
    assert "ops.foretune" not in graphs[0]


def test_out_is_written_under_compile():
    x, out = torch.randn(5), torch.empty(5)
    compiled(lambda x, out: foretune.silu(x, out=out), [])(x, out)
    torch.testing.assert_close(out, F.silu(x))


@pytest.mark.parametrize("strict", [False, True])
def test_exported_program_has_dynamic_shapes_and_needs_only_torch(strict):
    block, x = Block(), torch.randn(9, 6)
    rows = {"x": {0: torch.export.Dim("rows")}}
    program = torch.export.export(block, (torch.randn(4, 6),), dynamic_shapes=rows, strict=strict)
    assert "ops.foretune" not in program.graph_module.code
    torch.testing.assert_close(program.module()(x), block(x))
