import copy
import inspect
import math
import pickle
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import foretune
from foretune import math as fm
from foretune.autotune.verify.verifier import make_case
from foretune.kernels import backends
from foretune.kernels.configs.entry import Entry
from foretune.kernels.configs.validity import state_of
from foretune.kernels.errors import DefinitionError
from foretune.kernels.ops import find_op, get_op, registry
from foretune.kernels.problem import Problem

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_OPS", dict(registry._OPS))


@pytest.fixture
def blend():
    @foretune.elementwise
    def blend(a, b, weight: float = 0.25):
        """Mix."""
        return a * fm.tanh(b) * weight + b

    return blend


def blended(a, b, weight=0.25):
    return a * torch.tanh(b) * weight + b


def test_op_has_its_functions_signature_and_doc_plus_out(blend):
    assert (blend.__name__, blend.__doc__) == ("blend", "Mix.")
    assert str(inspect.signature(blend)) == "(a, b, weight=0.25, *, out=None)"
    a, b, out = torch.randn(5, 7), torch.randn(7), torch.empty(5, 7)
    assert blend(b=b, a=a, weight=2, out=out) is out
    torch.testing.assert_close(out, blended(a, b, 2))
    with pytest.raises(TypeError, match=r"blend\(\) missing 1 required positional argument: 'b'"):
        blend(a)


@pytest.mark.parametrize(
    "b",
    [
        torch.tensor([0.5, 2.0]).half(),
        torch.tensor([1, 2]),
        torch.tensor(0.5).double(),
        torch.ones(3, 1).double(),
    ],
)
def test_mixed_dtypes_follow_torchs_promotion(blend, b):
    a = torch.randn(3, 2)
    got = blend(a, b)
    assert got.dtype == blended(a, b).dtype
    torch.testing.assert_close(got, blended(a.double(), b.double()).to(got.dtype))


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (torch.arange(3), torch.tensor(0.5).double()),
        (torch.arange(3), torch.tensor(0.5).half()),
        (torch.ones(3), torch.tensor(1j)),
        (torch.ones(3).double(), torch.tensor(1j)),
    ],
)
def test_tensor_with_no_axes_may_make_the_result_floating_or_complex(blend, a, b):
    torch.testing.assert_close(blend(a, b), blended(a, b))


@pytest.mark.parametrize("mode", ["default", "torch"])
@pytest.mark.parametrize("bound", [1e300, 3.4028235e38, math.inf, 10**40])
def test_number_beyond_float32_is_rounded_in_every_mode(bound, mode):
    @foretune.elementwise
    def masked(x, bound: float):
        return fm.where(x < 0, -1e300, bound)

    with foretune.mode(mode):
        result = masked(torch.tensor([-1.0, 1.0]), bound)
    assert torch.equal(result, torch.tensor([-1e300, float(bound)], dtype=torch.float64).float())


@pytest.mark.parametrize("mode", ["default", "torch"])
@pytest.mark.parametrize("exponent", [1.5, 2.5, 3.5])
def test_fractional_power_has_torchs_gradient_at_zero(exponent, mode):
    @foretune.elementwise
    def power(x):
        return x**exponent

    x = torch.tensor([0.0, -0.0, 0.25, 4.0], requires_grad=True)
    with foretune.mode(mode):
        ours, torchs = power(x), x**exponent
    assert not ours.signbit().any()
    torch.testing.assert_close(ours, torchs)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (ours, torchs)))


def test_parameter_annotated_bool_is_a_scalar():
    @foretune.elementwise
    def flipped(x, flip: bool):
        return fm.where(flip > 0, -x, x)

    assert get_op("flipped").parameters.tensors == ("x",)
    assert [flipped(torch.ones(1), flip).item() for flip in (False, True)] == [1, -1]


def test_number_may_stand_for_a_tensor_and_tensor_for_a_scalar(blend):
    b, weight = torch.randn(4), torch.tensor(3.0, requires_grad=True)
    torch.testing.assert_close(blend(2, b), blended(2, b))
    blend(b, b, weight).sum().backward()
    torch.testing.assert_close(weight.grad, (b * b.tanh()).sum())


def test_given_reference_does_what_kernels_dont():
    seen = []

    @foretune.elementwise(reference=lambda x: seen.append(x.dtype) or x.square())
    def square(x):
        return x * x

    assert square(torch.tensor([3.0])).item() == square(torch.tensor([3.0]).double()).item() == 9
    assert seen == [torch.float64]


def test_op_can_be_written_with_another(blend):
    @foretune.elementwise
    def twice(x):
        return blend(1, x, weight=x) * 2 + blend(3, 0.5, weight=x)

    x = torch.randn(9)
    torch.testing.assert_close(twice(x), blended(1, x, x) * 2 + blended(3, torch.tensor(0.5), x))


def test_gradients_are_reduced_to_each_inputs_shape(blend):
    inputs = torch.randn(4, 1, 5, requires_grad=True), torch.randn(3, 1, requires_grad=True)
    grad = torch.randn(4, 3, 5)
    result = blend(*inputs, 1.5)
    assert "Foretune" in result.grad_fn.name()
    expected = torch.autograd.grad(blended(*inputs, 1.5), inputs, grad)
    torch.testing.assert_close(torch.autograd.grad(result, inputs, grad), expected)


def test_there_is_one_backward_op_for_each_distinct_derivative_that_needs_a_kernel(blend):
    @foretune.elementwise
    def residual(a, b, skip, mask):
        return fm.tanh(a + b) * (mask > 0) + skip

    names = [name for name in registry._OPS if name.startswith(("blend", "residual"))]
    assert names == ["blend", "blend_backward_a", "blend_backward_b", "blend_backward", "residual", "residual_backward"]
    assert list(get_op("blend_backward_a").parameters.signature.parameters) == ["grad", "b", "weight"]
    for name in names:
        kernel = foretune.get_kernel(name, torch.float32, 999, device="cpu")
        make_case(get_op(name), torch.float32, (999,), CPU, special=True).check(kernel.call)
    a, b, skip, mask = (torch.randn(6, requires_grad=True) for _ in range(4))
    residual(a, b, skip, mask).sum().backward()
    torch.testing.assert_close((a.grad, b.grad), [(1 - (a + b).tanh() ** 2) * (mask > 0)] * 2)
    assert (skip.grad.tolist(), mask.grad) == ([1] * 6, None)


def test_small_call_has_no_nan_gradient_from_the_side_not_taken():
    @foretune.elementwise
    def entropy(p):
        return fm.where(p > 0, -p * fm.log(p), 0)

    p = torch.tensor([0.0, 1.0], requires_grad=True)
    entropy(p).sum().backward()
    assert p.grad.tolist() == [0, -1]


def test_redefinition_takes_effect_and_makes_entries_stale():
    def define(factor):
        @foretune.elementwise
        def scaled(x):
            return x if factor is None else x * factor

        return scaled

    backend, x = backends.backend_named("cpu"), torch.ones(3, requires_grad=True)
    model, first = backend.identify(CPU), define(2)
    entries = [
        Entry(
            Problem(name, "float32", (3,)),
            foretune.Config("direct", 1).as_dict(),
            kernel_hash=backend.template(get_op(name)).kernel_hash(get_op(name), torch.float32, model),
            compiler=backend.compiler(),
        )
        for name in ("scaled", "scaled_backward")
    ]
    define(2)
    assert not any(state_of(entry, model, in_space=False).kind == "stale" for entry in entries)
    second = define(3)
    assert all(state_of(entry, model, in_space=False).kind == "stale" for entry in entries)
    for op, factor in ((first, 2), (second, 3), (foretune.get_kernel("scaled", x.dtype, 3, device="cpu"), 3)):
        assert op(x).tolist() == torch.autograd.grad(op(x).sum(), x)[0].tolist() == [factor] * 3
    define(None)
    assert find_op("scaled_backward") is None


@pytest.mark.parametrize(
    ("name", "owner"),
    [("relu", "a built-in op"), ("silu_backward", "a built-in op"), ("blend_backward_a", "the op blend")],
)
def test_name_of_another_op_is_refused(blend, name, owner):
    def function(x):
        return x + 1

    function.__name__, before = name, get_op(name)
    with pytest.raises(DefinitionError, match=f'"{name}" is taken by {owner}; rename'):
        foretune.elementwise(function)
    assert get_op(name) is before


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x: x if x > 0 else 0, "Python's if"),
        (lambda x: max(x, 0), "Python's if"),
        (math.exp, "no Python number"),
        (torch.exp, "torch's exp can't be traced"),
        (torch.nn.functional.silu, "torch's silu can't be traced"),
        (lambda x: torch.ones(1) * x, "not Tensor"),
        (np.exp, "functions in foretune.math"),
        (lambda x: np.clip(x, 0, 1), "numpy's functions"),
        (lambda x: x.exp(), "functions in foretune.math"),
        (lambda x: x % 2, "functions in foretune.math"),
        (lambda x: x**0.3, "exponent"),
        (lambda x: 2**x, "exponent"),
        (lambda x: x ** torch.tensor(2.0), "exponent"),
        (lambda x: None, "not NoneType"),
    ],
)
def test_what_cannot_be_traced_is_an_error_at_definition(body, message):
    def broken(x):
        return body(x)

    with pytest.raises(DefinitionError, match=f"^broken: .*{message}"):
        foretune.elementwise(broken)
    assert find_op("broken") is None


@pytest.mark.parametrize("thing", [lambda x: x, "name", 3])
def test_only_a_named_function_is_an_op(thing):
    with pytest.raises(DefinitionError, match="made by def"):
        foretune.elementwise(thing)


def test_numpy_scalars_are_constants():
    @foretune.elementwise
    def halved(x):
        return np.float32(0.5) * x + np.sqrt(4)

    assert halved(torch.tensor([2.0])).item() == 3


def test_local_op_is_pickled_with_its_expression(blend):
    pickled = pickle.dumps(blend)
    registry.unregister("blend")
    restored, a = pickle.loads(pickled), torch.randn(5, requires_grad=True)
    torch.testing.assert_close(
        torch.autograd.grad(restored(a, a).sum(), a), torch.autograd.grad(blended(a, a).sum(), a)
    )
    assert find_op("blend") is not None
    assert copy.deepcopy(blend) is blend


def test_importable_op_is_pickled_by_name(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "examples")
    op = __import__("my_ops").soft_cap
    try:
        assert pickle.loads(pickle.dumps(op)) is op
    finally:
        del sys.modules["my_ops"]


def test_example_runs(capsys):
    runpy.run_path(str(Path(__file__).parents[3] / "examples" / "my_ops.py"), run_name="__main__")
    assert "agree with torch" in capsys.readouterr().out
