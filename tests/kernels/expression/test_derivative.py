import functools
import math

import pytest
import torch

from foretune import math as fm
from foretune.kernels.expression import trace
from foretune.kernels.expression.derivative import gradient
from foretune.kernels.expression.in_torch import evaluate_in_torch


def slope(function, *tensors, position=0):
    forward = trace(function, len(tensors))
    program = trace(lambda grad, *values: gradient(forward, position, [grad], values), len(tensors) + 1)
    return evaluate_in_torch(program, torch.ones_like(tensors[0]), *tensors)


EXPRESSIONS = [
    lambda m, a, b: a * b - b / (a * a + 1) + -a,
    lambda m, a, b: m.exp(a) * m.expm1(b * a),
    lambda m, a, b: m.log(a * a + 1) + m.log1p(b * b) * m.sqrt(a * a + 2),
    lambda m, a, b: m.erf(a * b) + m.tanh(a - b) * m.sigmoid(b + a) + m.rsqrt(b * b + 1),
    lambda m, a, b: m.maximum(a, b) * 2 + m.minimum(a, b * b),
    lambda m, a, b: m.clamp(a, -1, 1) * m.abs(b),
    lambda m, a, b: m.where(a > b, a**3, b * a),
    lambda m, a, b: (e := m.exp(a * b)) / (e + 2) + a / (a + (b * b + 7)),
    lambda m, a, b: (e := m.exp(a)) / (e + e),
]


@pytest.mark.parametrize("position", [0, 1])
@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_slope_is_torchs_at_kinks_and_between(expression, position):
    grid = torch.arange(-2, 2.25, 0.25, dtype=torch.float64)
    tensors = [column.clone().requires_grad_() for column in torch.cartesian_prod(grid, grid).t()]
    (expected,) = torch.autograd.grad(expression(torch, *tensors).sum(), tensors[position], materialize_grads=True)
    torch.testing.assert_close(slope(functools.partial(expression, fm), *tensors, position=position), expected)


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (lambda x: fm.where(x > 0, fm.log(x), 0), [0, -1, 2], [0, 0, 0.5]),
        (lambda x: fm.where(x > 20, x, fm.log1p(fm.exp(x))), [100, math.inf, -math.inf], [1, 1, 0]),
        (lambda x: fm.sqrt(fm.clamp(x, min=0)), [-1, -math.inf, 4], [0, 0, 0.25]),
        (lambda x: x / (1 + fm.exp(-x)), [-100, -1e30, 1e30], [0, 0, 1]),
        (lambda x: x * fm.tanh(x * x * x), [1e30, -1e30, math.inf], [1, -1, 1]),
        (lambda x: fm.exp(-x * x), [3e38, -math.inf], [0, 0]),
        (lambda x: x * fm.sigmoid(x), [math.nan, math.inf, -math.inf], [math.nan, 1, 0]),
    ],
)
def test_overflow_and_the_side_not_taken_give_no_nan(function, x, expected):
    got = slope(function, torch.tensor(x, dtype=torch.float32))
    torch.testing.assert_close(got, torch.tensor(expected, dtype=torch.float32), equal_nan=True)


def test_long_chain_of_kinks_is_differentiated():
    def chain(x):
        for _ in range(400):
            x = fm.clamp(x, -1, 1)
        return x

    assert slope(chain, torch.tensor([0.5, 2.0])).tolist() == [1, 0]
