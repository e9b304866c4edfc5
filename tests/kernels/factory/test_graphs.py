import pytest
import torch
import torch.nn.functional as F

import foretune
from foretune import Config
from foretune.kernels.backends.cpu.families.elementwise import ElementwiseTemplate
from foretune.kernels.backends.cpu.families.matmul import MatmulTemplate
from foretune.kernels.backends.cpu.host import host_model
from foretune.kernels.configs.config_file import save_entries
from foretune.kernels.configs.entry import Entry
from foretune.kernels.factory import site_of
from foretune.kernels.ops import matmul
from foretune.kernels.problem import Problem
from support.beside_torch import on_our_kernels
from support.rules import save_tuned

K, N = 128, 256
CONFIG = Config("register_copy", 1, 16)


@pytest.fixture(autouse=True)
def _fresh(monkeypatch):
    torch.manual_seed(0)
    torch.compiler.reset()
    monkeypatch.setattr(MatmulTemplate, "trusts_default", lambda *problem: False)
    monkeypatch.setattr("foretune.kernels.configs.in_force._LAG_S", 0)
    with torch.no_grad():
        yield


@pytest.fixture
def tune(config_dir):
    def save(shape, op="linear_no_bias", torch_us=400.0, use="kernel", config=CONFIG):
        entry = Entry(Problem(op, "float32", shape), config.as_dict(), use, time_us=100.0, torch_us=torch_us)
        save_entries(config_dir, host_model(), [entry])

    return save


class Compiled:
    """`kept` says of each graph so far whether an op of ours is in it."""

    def __init__(self, function, **options):
        self.kept, self.function = [], torch.compile(function, backend=self._backend, fullgraph=True, **options)

    def _backend(self, graph, inputs):
        self.kept.append("ops.foretune" in graph.code)
        # Only an op of ours has anything to show to the later stages.
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs) if self.kept[-1] else graph

    def __call__(self, *tensors):
        return self.function(*tensors)


def whole(*shape, dtype=torch.float32):
    """Small whole numbers, whose products are exact in any order."""
    return torch.randint(-1, 2, shape).to(dtype)


def product(x, weight):
    return foretune.linear(x, weight)


def run(compiled, rows=8):
    x, weight = whole(rows, K), whole(N, K)
    assert torch.equal(compiled(x, weight), F.linear(x, weight))
    return compiled.kept


@pytest.mark.parametrize(
    ("entry", "kept"),
    [
        ({}, True),
        ({"op": "linear"}, True),
        ({"torch_us": None}, True),
        ({"torch_us": 105.0}, False),
        ({"use": "torch"}, False),
        ({"op": "linear_transposed_no_bias"}, False),
    ],
    ids=str,
)
def test_product_stays_where_its_entry_wins_by_enough(tune, entry, kept):
    tune((8, K, N), **entry)
    assert run(Compiled(product)) == [kept]


@pytest.mark.parametrize(
    ("dtype", "trusted", "width", "kept"),
    [
        (torch.bfloat16, True, N, True),
        (torch.bfloat16, False, N, False),
        (torch.bfloat16, True, 8, False),
        (torch.float32, True, N, False),
    ],
)
def test_untuned_product_stays_only_in_half_types_that_are_known_to_win(monkeypatch, dtype, trusted, width, kept):
    monkeypatch.setattr(MatmulTemplate, "trusts_default", lambda *problem: trusted)
    compiled = Compiled(product, dynamic=True)
    for rows in (3, 5):
        tensors = [whole(n, K, dtype=dtype).requires_grad_() for n in (rows, width)]
        with torch.enable_grad():
            got, expected = ((y := f(*tensors), torch.autograd.grad(y.sum(), tensors)) for f in (compiled, F.linear))
        torch.testing.assert_close(got, expected)
    assert compiled.kept == [kept]


def test_weight_kept_as_in_by_out_goes_by_the_transposed_entry(tune):
    site, x, weight, bias = site_of(matmul.linear_in_out), whole(2, 4, K), whole(K, N), whole(N)
    compiled = Compiled(lambda *tensors: site.call(tensors))
    for op in ("linear", "linear_transposed"):
        tune((8, K, N), op)
        assert torch.equal(compiled(x, weight, bias), x @ weight + bias)
    assert compiled.kept == [False, True]


@pytest.mark.parametrize("op", [matmul.linear, matmul.linear_in_out], ids=["out_in", "in_out"])
def test_kept_product_and_both_of_its_gradients_run_our_kernel_and_equal_torchs(tune, op):
    tune((8, K, N), "linear_transposed" if op.transposed else "linear")
    site, weight = site_of(op), whole(K, N) if op.transposed else whole(N, K)
    compiled, tensors = Compiled(lambda *tensors: site.call(tensors)), [whole(2, 4, K), weight, whole(N)]
    with torch.enable_grad(), on_our_kernels() as launches:
        tensors = [x.requires_grad_() for x in tensors]
        got, expected = ((y := f(*tensors), torch.autograd.grad(y.sum(), tensors)) for f in (compiled, op.reference))
    torch.testing.assert_close(got, expected, check_stride=True)
    assert (compiled.kept, launches) == ([True], {"linear": 3})


def test_graph_is_compiled_again_only_when_a_file_or_mode_overturns_its_verdict(tune):
    compiled = Compiled(product)
    assert run(compiled) == [False]
    tune((8, K, N))
    assert run(compiled) == [False, True]
    tune((8, K, N), torch_us=900.0)
    with foretune.mode("strict"):
        assert run(compiled) == [False, True]


@pytest.mark.parametrize("change", ["file", "mode"])
def test_overturned_graph_drops_our_op(tune, change):
    tune((8, K, N))
    assert run(compiled := Compiled(product)) == [True]
    if change == "file":
        tune((8, K, N), use="torch")
    with foretune.mode("torch" if change == "mode" else "tuned"):
        assert run(compiled) == [True, False]


def test_kept_call_follows_a_new_config(tune, monkeypatch):
    seen, prepare = [], MatmulTemplate.prepare
    monkeypatch.setattr(MatmulTemplate, "prepare", lambda *call: seen.append(call[3]) or prepare(*call))
    compiled, configs = Compiled(product), [CONFIG, Config("register_copy", 2, 16)]
    for config in configs:
        tune((8, K, N), config=config)
        assert run(compiled) == [True]
    assert seen == configs


def test_one_dynamic_graph_serves_sizes_with_and_without_entries_even_in_strict_mode(tune):
    tune((256, K, N))
    compiled = Compiled(product, dynamic=True)
    with foretune.mode("strict"):
        for rows in (2, 200, 3000):
            assert run(compiled, rows) == [True]


def test_size_that_depends_on_data_is_no_obstacle(tune):
    tune((256, K, N))
    compiled, x, weight = Compiled(lambda x, w: product(x[x[:, 0] > 0], w)), whole(40, K), whole(N, K)
    assert torch.equal(compiled(x, weight), F.linear(x[x[:, 0] > 0], weight))
    assert compiled.kept == [True]


def test_entry_does_not_lead_strict_training_to_an_untuned_backward_pass(tune):
    tune((8, K, N))
    for mode, kept in (("tuned", True), ("strict", False)):
        torch.compiler.reset()
        compiled, x, weight = Compiled(product), whole(8, K).requires_grad_(), whole(N, K)
        with torch.enable_grad(), foretune.mode(mode):
            compiled(x, weight).sum().backward()
        assert compiled.kept == [kept]
        assert torch.equal(x.grad, weight.sum(0).expand(8, K))


@pytest.mark.parametrize(
    ("torch_us", "shape", "kept"),
    [
        # Of our 100 us, a pass over memory is 17 at this size, and all at the next.
        (125.0, (256, 256), True),
        (120.0, (256, 256), False),
        (210.0, (1024, 1024), True),
        (190.0, (1024, 1024), False),
        (400.0, (4, 4, 64, 64), False),
    ],
)
def test_activation_stays_where_it_wins_more_than_fusing_would(tune, torch_us, shape, kept):
    compiled, x = Compiled(lambda x: foretune.gelu(x)), torch.randn(shape)
    tune((x.numel(),), "gelu", torch_us)
    torch.testing.assert_close(compiled(x), F.gelu(x))
    assert compiled.kept == [kept]


@pytest.mark.parametrize(("size", "kept"), [(2**15, True), (2**18, False)])
def test_activation_far_from_every_tuned_size_has_no_timings_to_keep_it(config_dir, monkeypatch, size, kept):
    times, torchs = {(2**13,): [10.0], (2**14,): [20.0]}, {(2**13,): 50.0, (2**14,): 100.0}
    save_tuned(config_dir, host_model(), ("relu", "float32"), [CONFIG.as_dict()], times, torchs)
    monkeypatch.setattr(ElementwiseTemplate, "default", lambda *problem: CONFIG)
    assert foretune.get_kernel("relu", "float32", size, "cpu").source == "nearest"
    (compiled := Compiled(lambda x: foretune.relu(x)))(torch.ones(size))
    assert compiled.kept == [kept]


@pytest.mark.parametrize("strict", [False, True])
def test_exported_program_has_only_torchs_ops_whatever_the_entries_say(tune, strict):
    tune((8, K, N), "linear")
    program = torch.export.export(foretune.nn.Linear(K, N), (whole(8, K),), strict=strict)
    assert "ops.foretune" not in program.graph_module.code


@pytest.mark.parametrize(("name", "shapes"), [("linear", [(2, 3, 5), (4, 5), (4,)]), ("silu", [(3, 5)])])
def test_inference_overload_passes_opcheck(name, shapes):
    torch.library.opcheck(getattr(torch.ops.foretune, name).inference, tuple(map(torch.randn, shapes)))


def test_inductor_calls_kept_products_into_its_own_buffers_at_every_size_and_verdict(tune):
    from torch._inductor.utils import run_and_get_code

    for op in ("linear", "linear_transposed"):
        tune((8, K, N), op=op)
        tune((512, K, N), op=op, use="torch")
    site, weight, bias = site_of(matmul.linear_in_out), whole(N, K), whole(N)

    def both(x, weight, turned, bias):
        return foretune.linear(x, weight, bias), site.call((x, turned, bias))

    compiled = torch.compile(both, dynamic=True, fullgraph=True)
    others = weight, weight.t().contiguous(), bias
    _, (code,) = run_and_get_code(compiled, whole(2, 4, K), *others)
    assert code.count(".into[") == 2
    for rows in (4, 5, 5, 256, 256, 4):
        x = whole(2, rows, K)
        assert all(torch.equal(y, F.linear(x, weight, bias)) for y in compiled(x, *others))
