"""Values in the interpreter, whose `exp2` and reciprocal are made as rough as a GPU's may be."""

import math

import pytest
import torch

pytest.importorskip("triton")

from foretune.kernels.config import Config
from foretune.kernels.dtypes import DTYPES
from foretune.kernels.expression import functions as fn
from foretune.kernels.expression.value import normal_cdf
from foretune.kernels.ops import all_ops
from foretune.kernels.ops.activations import ACTIVATIONS
from support.gpu_calls import ONE_OF_EACH, check, run, users_op

pytestmark = pytest.mark.usefixtures("interpreted")

LARGE_BLOCKS = Config("register_copy", 1024, 32)
SPECIALS = [math.nan, math.inf, -math.inf, 0.0, -0.0, 100.0, -100.0, 1e4, -1e4, 1e-7, -1e-7]
OTHERS = [op for op in all_ops() if op.family == "elementwise" and op.name not in ACTIVATIONS]


def every_value(dtype):
    """All values of a half type; for float32, one bit pattern in 65,521 and a fine grid around zero."""
    if dtype != torch.float32:
        return torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    patterns = torch.arange(-(2**31), 2**31, 65521).to(torch.int32).view(dtype)
    return torch.cat([patterns, torch.linspace(-110, 110, 30001), torch.tensor(SPECIALS)])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation_is_accurate_over_the_whole_range(name, dtype):
    check(name, every_value(dtype), config=LARGE_BLOCKS)


@pytest.mark.parametrize("config", ONE_OF_EACH, ids=lambda config: config.strategy)
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_every_strategy_matches_torch_with_specials_at_both_ends(name, config):
    torch.manual_seed(0)
    ends = torch.tensor(SPECIALS)
    for dtype in DTYPES:
        check(name, torch.cat([ends, torch.randn(2049) * 3, ends.flip(0)]).to(dtype), config=config)


@pytest.mark.parametrize("op", OTHERS, ids=lambda op: op.name)
def test_fused_or_backward_op_matches_torch(op):
    torch.manual_seed(0)
    for dtype in DTYPES:
        check(
            op,
            *((torch.randn(shape) * 3).to(dtype) for shape in op.example(op.stored_shape((33, 72))).shapes),
        )


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("op", [op for op in OTHERS if "_backward" in op.name], ids=lambda op: op.name)
def test_half_precision_gradient_is_accurate_on_every_input(op, dtype):
    x = every_value(dtype)
    x = x[x.abs() < 6e4]
    grad, up = ((torch.randn(x.shape, generator=torch.Generator().manual_seed(i)) * 3).to(dtype) for i in range(2))
    count = len(op.parameters.tensors)
    tensors = (grad, torch.cat([x, up])) if count < op.program.tensors else (grad, x, up)[:count]
    check(op, *tensors, config=LARGE_BLOCKS)


@pytest.mark.triton
@pytest.mark.parametrize(
    ("name", "scalars"),
    [("elu", (1e3,)), ("leaky_relu", (-2,)), ("hardtanh", (-math.inf, 0.25)), ("softplus", (0.01, 5.0))],
)
def test_scalars_reach_the_kernel(name, scalars):
    check(name, torch.linspace(-800, 800, 4001) ** 3 / 800**2, scalars=scalars)


@pytest.mark.triton
@pytest.mark.parametrize(
    ("function", "reference", "ulps"),
    [
        (fn.exp, torch.exp, 6),
        (fn.expm1, torch.expm1, 8),
        (fn.log, torch.log, 4),
        (fn.log1p, torch.log1p, 4),
        (fn.sqrt, torch.sqrt, 1),
        (fn.rsqrt, torch.rsqrt, 2),
        (fn.erf, torch.erf, 8),
        (fn.tanh, torch.tanh, 8),
        (fn.sigmoid, lambda x: torch.exp(-torch.nn.functional.softplus(-x, threshold=40)), 8),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_users_function_has_float32_relative_accuracy_everywhere(function, reference, ulps):
    x = every_value(torch.float32)
    out = run(users_op(lambda x: function(x)), x, config=LARGE_BLOCKS)
    exact = reference(x.double())
    exact = torch.where(exact.float().isinf(), exact.float().double(), exact)
    torch.testing.assert_close(out.double(), exact, rtol=ulps * 2**-24, atol=2**-148, equal_nan=True)


def test_the_normal_tail_keeps_relative_accuracy_in_a_users_op():
    x = torch.linspace(-12, 6, 4001)
    exact = torch.special.erfc(-x.double() / math.sqrt(2)) / 2
    torch.testing.assert_close(run(users_op(lambda x: normal_cdf(x)), x).double(), exact, rtol=1e-5, atol=0)


@pytest.mark.triton
@pytest.mark.parametrize(
    "expression",
    [
        lambda x, y: x / y,
        lambda x, y: 1 / -(x * 0),
        lambda x, y: fn.where(((x < y) | (x == 0)) & ~(y >= 1), x, y * 1e-42),
        lambda x, y: fn.where(x != y, fn.maximum(x, y), fn.minimum(x, math.nan)),
        lambda x, y: fn.clamp(x, -math.inf, y) + 1 / (abs(y) * -0.0),
        lambda x, y: 2.5,
        lambda x, y: y,
    ],
)
def test_a_users_arithmetic_is_exactly_torchs(expression):
    values = torch.tensor([*SPECIALS, 3e38, 1e-41, 3.0, 7.0, 0.1])
    x, y = (axis.contiguous() for axis in torch.meshgrid(values, values, indexing="ij"))
    op = users_op(expression)
    torch.testing.assert_close(run(op, x, y), op.reference(x, y), rtol=0, atol=0, equal_nan=True)
