"""The row-wise ops on the CPU, against torch in float64."""

import functools
import itertools
import math
import pickle
import random

import pytest
import torch
import torch.nn.functional as F

import foretune
from foretune import Config
from foretune import math as fm
from foretune.autotune.benchmarks.memory import peak_tensor_bytes
from foretune.autotune.failures import WrongResultError
from foretune.autotune.verify.verifier import Verifier, make_case
from foretune.kernels.backends.cpu import compiler, runtime
from foretune.kernels.backends.cpu.backend import BACKEND
from foretune.kernels.dtypes import DTYPES
from foretune.kernels.errors import DefinitionError
from foretune.kernels.ops import all_ops, get_op, registry
from foretune.kernels.ops.geometry import as_tuple
from support.beside_torch import on_our_kernels
from support.fenced import OTHER_TARGETS, fenced, scrambled

CPU = torch.device("cpu")
OPS = [op for op in all_ops() if op.family == "rowwise"]
STRATEGIES = [Config("direct", 2), Config("register_copy", 2, 32, prefetch=True), Config("explicit_parallel", 3, 16)]


def add_rms_norm(x, residual, weight=None, eps=None):
    return F.rms_norm(x + residual, x.shape[-1:], weight, eps), x + residual


def torchs(name):
    return add_rms_norm if name == "add_rms_norm" else getattr(F, name)


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    monkeypatch.setattr(registry, "_OPS", dict(registry._OPS))
    torch.manual_seed(0)
    with on_our_kernels() as counts:
        yield counts


def both_passes(function, arguments, keywords=None, dtype=None):
    """The results, and the gradients of every floating tensor."""
    arguments = [x.detach().to(dtype or x.dtype).requires_grad_() if is_floating(x) else x for x in arguments]
    results, generator = as_tuple(function(*arguments, **keywords or {})), torch.Generator().manual_seed(1)
    grads = [(torch.randint(-8, 9, y.shape, generator=generator) / 4).to(y.dtype) for y in results]
    return [*results, *torch.autograd.grad(results, list(filter(is_floating, arguments)), grads, allow_unused=True)]


def is_floating(x):
    return isinstance(x, torch.Tensor) and x.is_floating_point()


def assert_as_float64(ours, reference, *arguments, **keywords):
    """Within a rounding of the result, and a few times what float32 costs torch."""
    found = both_passes(ours, arguments, keywords)
    exacts, singles = (both_passes(reference, arguments, keywords, dtype) for dtype in (torch.float64, torch.float32))
    for got, exact, single in zip(found, exacts, singles, strict=True):
        if exact is None:
            assert got is None
            continue
        assert got.dtype == arguments[0].dtype
        largest = float(exact.detach().nan_to_num(0, 0, 0).abs().max()) if exact.numel() else 0
        error = float((single - exact).detach().nan_to_num(0, 0, 0).abs().max()) if exact.numel() else 0
        # The gradients of a few ops are computed from their rounded results, as torch's are.
        eps = torch.finfo(got.dtype).eps
        atol = 4 * error + (8 if got.dtype == torch.float32 else 2) * eps * max(
            largest, 1 if exact.grad_fn is None else 0
        )
        torch.testing.assert_close(got.double(), exact, rtol=2 * eps, atol=atol + 1e-7, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_every_strategy_passes_the_tuners_check(op, dtype):
    shapes = [(1, 1), (37, 4), (600, 70), (2, 50257)] if dtype == torch.float32 else [(9, 131)]
    cases = [make_case(op, dtype, shape, CPU, special=special) for shape in shapes for special in (False, True)]
    for config in STRATEGIES:
        for case in cases:
            case.check(foretune.get_kernel(op.name, dtype, (1, 1), "cpu", config=config).call)


def test_check_notices_an_error_that_is_small_beside_one():
    case = make_case(get_op("softmax"), torch.float32, (3, 50257), CPU)
    with pytest.raises(WrongResultError):
        case.check(lambda tensors, scalars, options, out: out.copy_(tensors[0].softmax(-1) * 1.001))


def drawn_call(name, dtype, draw):
    shape = [draw.choice([1, 2, 5, 9]) for _ in range(draw.randrange(3))] + [draw.choice([3, 4, 8, 17, 32, 100, 1031])]

    def tensor(*size):
        return scrambled((torch.randn(size) * 2).to(dtype), draw)

    if "softmax" in name:
        return tensor(*shape), draw.choice([-1, len(shape) - 1, draw.randrange(len(shape))])
    if name == "cross_entropy":
        target = torch.randint(-1, shape[-1], (2 * math.prod(shape[:-1]),))[::2]
        return tensor(len(target), shape[-1]), target, None, None, -1, None, draw.choice(["none", "sum", "mean"])
    row = shape[-draw.choice([1, 1, 2]) :] if name != "add_rms_norm" else shape[-1:]
    weights = [tensor(*row) if draw.random() < 0.7 else None for _ in range(1 + (name == "layer_norm"))]
    return tensor(*shape), tensor(*shape) if name == "add_rms_norm" else row, *weights, 1e-5


@pytest.mark.parametrize("name", [op.name for op in OPS if op.backward])
def test_any_shape_strides_dim_and_config_agree_with_float64(name, launches):
    draw, calls = random.Random(name), 40
    for _ in range(calls):
        dtype = draw.choice([torch.float32, torch.float32, torch.bfloat16])
        config = draw.choice([*STRATEGIES, Config("register_copy", 1, 8)])
        kernel = foretune.get_kernel(name, dtype, (1, 1), "cpu", config=config)
        assert_as_float64(kernel, torchs(name), *drawn_call(name, dtype, draw))
    assert launches[name] == launches[f"{name}_backward"] > calls / 2


def awkward_rows(dtype):
    x = torch.randn(7, 100)
    x[0], x[1, 40], x[2, ::2], x[3], x[4] = -math.inf, math.nan, -math.inf, x[3] + 1e4, x[4] * 1e4
    x[5] = 12345.678
    return x.to(dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ["softmax", "log_softmax", "layer_norm", "rms_norm", "cross_entropy"])
def test_awkward_rows_have_torchs_values(name, dtype, launches):
    x, target = awkward_rows(dtype), torch.tensor([0, 1, 3, 5, 7, 9, 99])
    rest = {"layer_norm": ([100],), "rms_norm": ([100], None, 1e-6), "cross_entropy": (target,)}.get(name, (-1,))
    keywords = {"reduction": "none"} if name == "cross_entropy" else {}
    exact = torchs(name)(x.double(), *rest, **keywords).to(dtype)
    torch.testing.assert_close(getattr(foretune, name)(x, *rest, **keywords), exact, equal_nan=True)
    assert launches == {name: 1}


@pytest.mark.parametrize("shape", [(0, 8), (3, 0)])
def test_empty_tensors_give_what_torch_gives(shape):
    x = torch.zeros(shape)
    for name, rest in [("softmax", (-1,)), ("layer_norm", (shape[1:],)), ("add_rms_norm", (x,))]:
        torch.testing.assert_close(getattr(foretune, name)(x, *rest), torchs(name)(x, *rest))
    assert foretune.cross_entropy(torch.zeros(0, 8), torch.zeros(0, dtype=torch.int64)).isnan()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_default_epsilon_is_torchs(dtype, launches):
    x = (torch.randn(3, 40) * 3e-4).to(dtype)
    torch.testing.assert_close(foretune.rms_norm(x, [40]), F.rms_norm(x, [40]))
    assert launches == {"rms_norm": 1}


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_loss_with_every_row_ignored_is_torchs(reduction, launches):
    assert_as_float64(
        foretune.cross_entropy, F.cross_entropy, torch.randn(4, 50), torch.full((4,), -100), reduction=reduction
    )
    assert launches == {"cross_entropy": 1, "cross_entropy_backward": 1}


@pytest.mark.parametrize("target", [50, -1, 2**24 + 1, 2**62, -(2**63)])
def test_target_out_of_range_is_torchs_error(target, launches):
    with pytest.raises(IndexError, match=f"^Target {target} is out of bounds"):
        foretune.cross_entropy(fenced(torch.randn(2, 50), True)[0], torch.tensor([3, target]))
    assert launches == {"cross_entropy": 1}


@pytest.mark.parametrize(
    ("name", "rest", "keywords"),
    [
        ("softmax", (0,), {}),
        ("log_softmax", (-1,), {"dtype": torch.float64}),
        ("layer_norm", ([5], torch.ones(1)), {}),
        ("layer_norm", ([4],), {}),
        ("layer_norm", (5,), {}),
        ("rms_norm", ([5], torch.ones(3, 5)), {}),
        ("cross_entropy", (torch.tensor([0, 1, 2]), torch.rand(5)), {}),
        ("cross_entropy", (torch.tensor([0, 1, 2]),), {"label_smoothing": 0.1}),
        ("cross_entropy", (torch.tensor([0, 1, 2]),), {"reduction": "average"}),
        ("cross_entropy", (torch.tensor([0]),), {}),
        ("cross_entropy", (torch.rand(3, 5),), {}),
    ],
)
def test_what_the_kernels_do_not_cover_gets_torchs_result_or_error(name, rest, keywords, launches):
    def outcome(function):
        try:
            return function(x, *rest, **keywords).tolist()
        except (RuntimeError, TypeError, ValueError) as error:
            return type(error), str(error)

    x = torch.randn(3, 5)
    assert outcome(getattr(foretune, name)) == outcome(torchs(name))
    assert not launches


def test_cross_entropy_needs_little_more_memory_than_its_gradient():
    x, target = torch.randn(64, 32000).bfloat16().requires_grad_(), torch.randint(32000, (64,))
    peak = peak_tensor_bytes(lambda: foretune.cross_entropy(x, target).backward(), CPU)
    assert x.nbytes <= peak <= 1.1 * x.nbytes


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_gradient_of_the_loss_may_be_written_over_the_logits_by_any_config(dtype):
    op = get_op("cross_entropy_backward")
    for config, shape in itertools.product(STRATEGIES, [(11, 3), (11, 37), (3, 4099)]):
        x, *rest = op.random_inputs(shape, dtype, torch.Generator().manual_seed(0))
        kernel = foretune.get_kernel(op.name, dtype, shape, "cpu", config=config)
        expected = kernel(x, *rest)
        assert torch.equal(kernel(x, *rest, out=x), expected)


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("target", [50, -1, 2**62])
def test_target_out_of_range_fails_an_assert_on_a_gpu_without_a_wait(target, reduction, launches, monkeypatch):
    x, loss = torch.randn(3, 50), functools.partial(foretune.cross_entropy, reduction=reduction)
    expected = loss(x, valid := torch.tensor([49, -100, 0]))
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    for name in ("__bool__", "__float__", "__int__", "item"):
        monkeypatch.setattr(torch.Tensor, name, lambda self: pytest.fail("the host waited"))
    assert torch.equal(loss(x, valid), expected)
    with pytest.raises(RuntimeError, match="target is out of bounds"):
        loss(x, torch.tensor([3, -100, target]))
    assert launches == {"cross_entropy": 3}


def test_default_epsilon_is_that_of_the_sum_where_its_terms_differ_in_dtype():
    x, residual = torch.randn(3, 40) * 1e-4, torch.zeros(3, 40, dtype=torch.float64)
    torch.testing.assert_close(foretune.add_rms_norm(x, residual), add_rms_norm(x, residual))


@pytest.mark.parametrize("strategy", ["register_copy", "explicit_parallel"])
def test_weights_gradient_has_the_same_bits_on_any_number_of_threads(strategy, monkeypatch):
    monkeypatch.setattr(runtime, "usable_cores", lambda: 64)
    arguments, before, found = (
        (torch.randn(2100, 90), [90], torch.randn(90), torch.randn(90)),
        torch.get_num_threads(),
        [],
    )
    try:
        for threads in (1, 3, 4):
            torch.set_num_threads(threads)
            kernel = foretune.get_kernel("layer_norm", torch.float32, (1, 1), "cpu", config=Config(strategy, 4, 16))
            found.append(both_passes(kernel, arguments))
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(found[1:], [found[0]] * 2, rtol=0, atol=0)


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("shape", [(3, 5), (11, 37)])
def test_nothing_beside_the_tensors_is_touched(shape, at_end):
    op = get_op("layer_norm_backward")
    case = make_case(op, torch.bfloat16, shape, CPU)
    tensors = tuple(fenced(x, at_end)[0] for x in case.call.tensors)
    for config in STRATEGIES:
        outs, rests = zip(*(fenced(tensors[0].new_zeros(output.shape), at_end) for output in case.outputs), strict=True)
        foretune.get_kernel(op.name, torch.bfloat16, shape, "cpu", config=config).call(tensors, *case.call[1:3], outs)
        assert [expected.mismatch(out) for expected, out in zip(case.expected, outs, strict=True)] == [None] * 3
        assert torch.cat(rests).isnan().all()


@pytest.mark.parametrize("arch", OTHER_TARGETS)
def test_code_compiles_for_other_processors(arch):
    op = get_op("cross_entropy_backward")
    for config in STRATEGIES:
        source = BACKEND.template(op).sources(op, torch.float16, config, arch)[0]
        assert compiler.compile_for(source, OTHER_TARGETS[arch])


@pytest.mark.parametrize(
    ("name", "rest"),
    [
        ("softmax", lambda: (-1,)),
        ("layer_norm", lambda: ([5], None, torch.randn(5, requires_grad=True))),
        ("add_rms_norm", lambda: (torch.randn(3, 5, requires_grad=True), torch.randn(5, requires_grad=True))),
        ("cross_entropy", lambda: (torch.tensor([1, -100, 4]),)),
    ],
)
def test_registered_op_passes_opcheck(name, rest):
    arguments, op = (torch.randn(3, 5, requires_grad=True), *rest()), getattr(torch.ops.foretune, name).default
    torch.library.opcheck(op, arguments)
    torch.testing.assert_close(both_passes(op, arguments), both_passes(torchs(name), arguments))


def mixed(x, weight, gain, eps: float = 0.5):
    top = fm.amax(x * weight)
    return foretune.silu(x - top) * gain / (fm.sum(x * x) + eps), fm.mean(x * gain) + top


def mixed_in_torch(x, weight, gain, eps=0.5):
    x, weight, gain = torch.broadcast_tensors(x, weight, gain)
    top = (x * weight).amax(-1, True)
    return F.silu(x - top) * gain / (x.square().sum(-1, True) + eps), (x * gain).mean(-1, True) + top


@pytest.mark.parametrize("config", STRATEGIES, ids=lambda config: config.strategy)
@pytest.mark.parametrize(
    "shapes",
    [
        [(6, 70), (70,), (6, 1)],
        [(2, 3, 70), (2, 3, 70), ()],
        [(2, 3, 5), (2, 1, 5), (3, 1)],
        [(70,), (4, 70), (1, 70)],
    ],
    ids=str,
)
def test_users_op_follows_broadcasting_in_both_passes(shapes, config, launches):
    foretune.rowwise(mixed)
    kernel = foretune.get_kernel("mixed", torch.float32, (1, 1), "cpu", config=config)
    assert_as_float64(kernel, mixed_in_torch, *map(torch.randn, shapes))
    assert (launches["mixed"], launches["mixed_backward"]) == (1, 1)


def test_users_op_is_tunable_and_survives_a_pickle():
    op = foretune.rowwise(mixed)
    for name in ("mixed", "mixed_backward"):
        case = make_case(get_op(name), torch.float32, (9, 131), CPU, special=True)
        case.check(foretune.get_kernel(name, torch.float32, (9, 131), "cpu").call)
    assert_as_float64(pickle.loads(pickle.dumps(op)), mixed_in_torch, torch.randn(4, 9), torch.randn(9), torch.randn(9))


def test_equal_maxima_share_their_gradient_and_a_nan_is_the_maximum(launches):
    @foretune.rowwise(reference=lambda x: x.amax(-1))
    def top(x):
        return fm.amax(x)

    x = torch.tensor([[1.0, 3, 3, 0] * 9, [2.0] * 36])
    assert_as_float64(top, lambda x: x.amax(-1), x)
    x[0, 5] = math.nan
    torch.testing.assert_close(top(x), x.amax(-1), equal_nan=True)
    assert launches["top"] == 2


def test_unused_sum_or_norm_passes_no_gradient_back():
    x, residual, weight = (torch.randn(shape, requires_grad=True) for shape in ((3, 9), (3, 9), (9,)))
    for used in range(2):
        ours, theirs = (
            torch.autograd.grad(function(x, residual, weight)[used].sum(), (x, residual, weight), allow_unused=True)
            for function in (foretune.add_rms_norm, add_rms_norm)
        )
        torch.testing.assert_close(ours, theirs)


def test_elementwise_op_that_reduces_is_told_of_rowwise():
    def shares(x):
        return x / fm.sum(x)

    with pytest.raises(DefinitionError, match=r"use @foretune\.rowwise"):
        foretune.elementwise(shares)


def test_registered_op_has_torchs_gradient_for_options_that_the_kernels_do_not_cover():
    x, target = torch.randn(3, 5), torch.tensor([0, 1, 2])
    torch.testing.assert_close(both_passes(torch.ops.foretune.softmax, (x, 0)), both_passes(F.softmax, (x, 0)))
    ours, theirs = (
        both_passes(function, (x, target), {"label_smoothing": 0.2})
        for function in (torch.ops.foretune.cross_entropy, F.cross_entropy)
    )
    torch.testing.assert_close(ours, theirs)


def test_quick_check_keeps_the_length_of_a_row():
    assert all(columns >= 32000 for _, columns in Verifier(get_op("softmax"), torch.float16, (2112, 32000), CPU).shapes)


@pytest.mark.parametrize("name", ["softmax", "layer_norm", "rms_norm", "add_rms_norm"])
def test_results_have_torchs_strides_for_any_order_of_the_axes(name):
    for order in itertools.permutations(range(4)):
        x = torch.randn(2, 3, 4, 5).permute(order)
        rest = {"softmax": -1, "add_rms_norm": torch.randn(x.shape)}.get(name, x.shape[-1:])
        torch.testing.assert_close(getattr(foretune, name)(x, rest), torchs(name)(x, rest), check_stride=True)
