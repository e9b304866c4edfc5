import math

import pytest
import torch

import foretune
from foretune.autotune.verify.verifier import make_case
from foretune.kernels.ops import all_ops, get_op
from foretune.kernels.ops.activations import ACTIVATIONS

pytestmark = pytest.mark.usefixtures("never_torch")

CONFIG = foretune.Config("register_copy", 1, 16)
NAMES = [op.name for op in all_ops() if "_backward" in op.name and op.family == "elementwise"]
KINKS = [0.0, -0.0, 1.0, -1.0, 3.0, -3.0, 10.0, 20.0]


def kernel(name, dtype=torch.float32):
    return foretune.get_kernel(name, dtype, (1, 1), device="cpu", config=CONFIG)


def test_each_activation_has_one_backward_op_and_bias_adds_have_none():
    gated = [f"{name}_and_mul_backward" for name in ("silu", "gelu", "gelu_tanh")]
    assert [f"{name}_backward" for name in ACTIVATIONS] + gated == NAMES


@pytest.mark.parametrize("name", NAMES)
def test_backward_op_passes_the_tuners_check(name):
    op = get_op(name)
    make_case(op, torch.float32, op.stored_shape((31, 133)), torch.device("cpu"), special=True).check(kernel(name).call)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_backward_op_is_close_to_float64_autograd(name, dtype):
    op, generator = ACTIVATIONS[name], torch.Generator().manual_seed(0)
    x = torch.cat([torch.linspace(-25, 25, 20001), torch.tensor(KINKS * 16), torch.tensor([-6e4, 6e4])]).to(dtype)
    grad = (torch.randn(x.shape, generator=generator) * 3).to(dtype)
    if op.backward.saves_result:
        x = op.reference(x)
        exact = get_op(f"{name}_backward").reference(grad.double(), x.double())
    else:
        wide = x.double().requires_grad_()
        (exact,) = torch.autograd.grad(op.reference(wide), wide, grad.double())
    torch.testing.assert_close(kernel(f"{name}_backward", dtype)(grad, x), exact.to(dtype))


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_gradient_at_large_and_infinite_inputs_is_the_limit(name):
    far = torch.tensor([1e3, -1e3], dtype=torch.float64, requires_grad=True)
    (limits,) = torch.autograd.grad(ACTIVATIONS[name].reference(far).sum(), far)
    x = torch.tensor([[size, -size] for size in (100, 1e4, 1e13, 1e20, 3.4e38, math.inf)], requires_grad=True)
    kernel(name)(x).backward(torch.ones_like(x))
    torch.testing.assert_close(x.grad, limits.float().expand_as(x))
