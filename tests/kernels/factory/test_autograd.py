import concurrent.futures
import contextlib
import functools

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import foretune
from foretune.kernels import backends
from foretune.kernels.configs.config_file import save_entries
from foretune.kernels.configs.entry import Entry
from foretune.kernels.factory import autograd
from foretune.kernels.observe import hook
from foretune.kernels.ops import get_op
from foretune.kernels.ops.activations import ACTIVATIONS
from foretune.kernels.problem import Problem

CONFIG = foretune.Config("register_copy", 1, 16)
CALLS = [
    *[(name, [(3, 37)], ()) for name in ACTIVATIONS],
    ("elu", [(37,)], (0.3,)),
    ("leaky_relu", [(37,)], (-2.0,)),
    ("hardtanh", [(37,)], (-0.5, 2.0)),
    ("softplus", [(37,)], (-2.0, 1.0)),
    *[(f"bias_add{tail}", [(2, 5, 8), (8,)], ()) for tail in ("", "_relu", "_gelu", "_elu", "_tanh")],
    ("bias_add_silu", [(2, 1, 4, 4), (3, 1, 1)], ()),
    *[(f"{name}_and_mul", [(2, 3, 10)], ()) for name in ("silu", "gelu", "gelu_tanh")],
    *[(name, [(3, 4, 5)], rest) for name in ("sum", "amax") for rest in [(), (-1,), ((0, 2), True)]],
    ("linear", [(2, 3, 6), (4, 6), (4,)], ()),
    ("linear", [(6,), (4, 6), (4,)], ()),
    ("linear", [(5, 6), (6, 6)], ()),
]


def leaves(*shapes, dtype=torch.float32):
    """Quarters, so that there are ties and values on the kinks."""
    generator = torch.Generator().manual_seed(0)
    return [(torch.randint(-14, 15, shape, generator=generator) / 4).to(dtype).requires_grad_() for shape in shapes]


def explicit(name, dtype=torch.float32):
    shape = get_op(name).default_shapes[0]
    config = foretune.get_kernel(name, dtype, shape, device="cpu").config if len(shape) == 3 else CONFIG
    return foretune.get_kernel(name, dtype, shape, device="cpu", config=config)


def is_ours(result):
    return "Foretune" in result.grad_fn.name()


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(autograd, "_least_size", lambda *problem: 0)


@contextlib.contextmanager
def watching():
    class Watcher(hook.Observer):
        def watch(self, observed, run):
            seen.append((observed.op, observed.source))
            return run()

    seen = []
    hook.active.add(watcher := Watcher())
    try:
        yield seen
    finally:
        hook.active.discard(watcher)


@pytest.mark.parametrize(("name", "shapes", "rest"), CALLS, ids=str)
def test_first_and_second_gradients_are_torchs(name, shapes, rest):
    def gradients(function, create_graph):
        tensors = leaves(*shapes)
        result = function(*tensors, *rest)
        (grad,) = leaves(result.shape)
        first = torch.autograd.grad(result, tensors, grad, create_graph=create_graph)
        if not create_graph:
            return first
        try:
            return first, torch.autograd.grad(
                sum(g.square().sum() for g in first), [*tensors, grad], materialize_grads=True
            )
        except RuntimeError as error:
            return first, float("not implemented" in str(error))

    assert is_ours(explicit(name)(*leaves(*shapes), *rest))
    torch.testing.assert_close(gradients(explicit(name), False), gradients(get_op(name).reference, False))
    # Sums of squared gradients reach the thousands.
    got, expected = gradients(explicit(name), True), gradients(get_op(name).reference, True)
    torch.testing.assert_close(got, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("needs", [(True, False, False), (False, True, False), (False, False, True)])
def test_linear_saves_and_computes_only_what_is_needed(needs):
    tensors = [x.requires_grad_(need) for x, need in zip(leaves((5, 6), (4, 6), (4,)), needs, strict=True)]
    result, wanted = explicit("linear")(*tensors), tensors[needs.index(True)]
    assert [x is not None for x in result.grad_fn.saved_tensors] == [needs[1], needs[0]]
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), wanted) for y in (result, F.linear(*tensors))))


def test_small_call_is_torchs_and_large_call_is_ours():
    small, large = leaves((8, 8), (512, 1024))
    assert [is_ours(foretune.silu(x)) for x in (small, large)] == [False, True]
    with foretune.mode("torch"):
        assert not is_ours(foretune.silu(large))


@pytest.mark.parametrize(("torch_us", "expected"), [(20.0, False), (200.0, True)])
def test_call_is_ours_where_its_entry_gains_more_than_a_node_costs(config_dir, torch_us, expected):
    entry = Entry(Problem("relu", "float32", (64,)), CONFIG.as_dict(), time_us=10.0, torch_us=torch_us)
    save_entries(config_dir, backends.backend_named("cpu").identify(torch.device("cpu")), [entry])
    assert is_ours(foretune.relu(*leaves((64,)))) == expected


def put_times(folder, *timed):
    entries = [
        Entry(Problem(op, "float32", shape), CONFIG.as_dict(), time_us=ours, torch_us=torchs)
        for op, shape, ours, torchs in timed
    ]
    save_entries(folder, backends.backend_named("cpu").identify(torch.device("cpu")), entries)


@pytest.mark.parametrize(("backward_us", "expected"), [(None, False), (20.0, False), (200.0, True)])
def test_timings_of_both_passes_decide_in_place_of_the_size(config_dir, backward_us, expected):
    put_times(config_dir, ("silu", (2**19,), 10.0, 20.0))
    if backward_us:
        put_times(config_dir, ("silu_backward", (2**19,), 10.0, backward_us))
    assert is_ours(foretune.silu(*leaves((512, 1024)))) == expected


@pytest.mark.parametrize(("add_us", "expected"), [(10.0, True), (80.0, False)])
def test_second_bias_add_counts_against_the_node(config_dir, add_us, expected):
    timed = ("bias_add_silu", (4, 8), 10.0, 110.0), ("silu_backward", (32,), 10.0, 10.0)
    put_times(config_dir, *timed, ("bias_add", (4, 8), add_us, 500.0))
    assert is_ours(foretune.bias_add(*leaves((4, 8)), torch.ones(8), "silu")) == expected


def test_bias_of_channels_gets_its_gradient_without_a_copy_for_our_sum():
    x, bias = leaves((2, 3, 4, 5), (3, 1, 1))
    with watching() as seen:
        got = torch.autograd.grad(explicit("bias_add_relu")(x, bias).square().sum(), bias)
    torch.testing.assert_close(got, torch.autograd.grad((x + bias).relu().square().sum(), bias))
    assert [op for op, _ in seen] == ["bias_add_relu", "relu_backward"]


def test_small_tanh_gelu_has_no_nan_gradient_where_torchs_overflows():
    x = torch.tensor([1e30, -1e30], requires_grad=True)
    foretune.gelu(x, "tanh").sum().backward()
    assert x.grad.tolist() == [1, 0]


def test_explicit_config_carries_over_to_the_backward_pass_under_any_mode():
    with foretune.mode("strict"), watching() as seen:
        explicit("bias_add_relu")(*leaves((4, 8), (8,))).sum().backward()
    assert seen[:2] == [("bias_add_relu", "explicit"), ("relu_backward", "explicit")]


def test_mode_carries_over_to_a_backward_pass_in_another_thread(any_size, monkeypatch):
    (x,) = leaves((9,))
    monkeypatch.setenv("FORETUNE_MODE", "strict")
    with foretune.mode("default"):
        loss = foretune.silu(x).sum()
    with concurrent.futures.ThreadPoolExecutor() as pool, watching() as seen:
        pool.submit(loss.backward).result()
    assert seen[:] == [("silu_backward", "default")]


@pytest.mark.parametrize("name", ["relu", "sigmoid", "tanh", "silu"])
def test_what_may_be_overwritten_before_backward_is_as_in_torch(name):
    def outcome(function, overwrite):
        (leaf,) = leaves((9,))
        x = leaf * 1
        result = function(x)
        (x if overwrite == "input" else result).mul_(2)
        try:
            return torch.autograd.grad(result.sum(), leaf)[0]
        except RuntimeError as error:
            return float("modified by an inplace operation" in str(error))

    for overwrite in ("input", "result"):
        torch.testing.assert_close(outcome(explicit(name), overwrite), outcome(get_op(name).reference, overwrite))


def test_in_place_and_out_follow_torch(any_size):
    (x,) = leaves((9,))
    hidden = x * 1
    assert foretune.silu(hidden, inplace=True) is hidden
    torch.testing.assert_close(torch.autograd.grad(hidden.sum(), x), torch.autograd.grad(F.silu(x).sum(), x))
    with pytest.raises(RuntimeError, match="leaf Variable"):
        foretune.relu(x, inplace=True)
    with pytest.raises(RuntimeError, match="don't support automatic differentiation"):
        foretune.relu(x, out=torch.empty(9))


def test_tensor_passed_twice_gets_both_gradients_under_create_graph():
    (x,) = leaves((9,))
    results = explicit("bias_add_silu")(x, x), F.silu(x + x)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x, create_graph=True) for y in results))


def _tangent(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, torch.ones_like(x)))).tangent


def _under_autocast(function, x):
    with torch.autocast("cpu", torch.bfloat16):
        result = function(x)
    return result, torch.autograd.grad(result.sum(), x)


def _checkpointed(function, x, reentrant, mode="tuned"):
    with foretune.mode(mode):
        result = checkpoint(function, x, use_reentrant=reentrant)
    result.square().sum().backward()
    return x.grad


@pytest.mark.parametrize(
    "transform",
    [
        _tangent,
        lambda function, x: torch.vmap(function)(x),
        lambda function, x: torch.func.hessian(lambda x: function(x).sum())(x),
        lambda function, x: torch.autograd.functional.jacobian(function, x, vectorize=True),
        _under_autocast,
        functools.partial(_checkpointed, reentrant=True),
        functools.partial(_checkpointed, reentrant=False),
        functools.partial(_checkpointed, reentrant=False, mode="torch"),
    ],
)
def test_transforms_give_torchs_results(transform, any_size):
    weight, bias = (x.detach() / 8 for x in leaves((6, 6), (6,)))

    def ours(x):
        return foretune.relu(foretune.bias_add(foretune.linear(x, weight), bias, "gelu"))

    def torchs(x):
        return F.relu(F.gelu(F.linear(x, weight) + bias))

    torch.testing.assert_close(transform(ours, *leaves((6, 6))), transform(torchs, *leaves((6, 6))))


def test_half_precision_linear_stays_ours_under_grad_mode_where_it_is_ahead():
    tensors = leaves((32, 256), (256, 256), dtype=torch.bfloat16)
    result = foretune.linear(*tensors)
    assert is_ours(result) != foretune.get_kernel("linear", torch.bfloat16, (32, 256, 256), device="cpu").uses_torch
    (grad,) = leaves((32, 256), dtype=torch.bfloat16)
    exact = grad.float() @ tensors[1].float(), grad.float().t() @ tensors[0].float()
    torch.testing.assert_close(torch.autograd.grad(result, tensors, grad), [x.bfloat16() for x in exact])
