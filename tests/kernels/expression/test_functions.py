import math

import pytest
import torch

import foretune
from foretune import math as fm
from foretune.kernels.configs.lookup import Choice
from foretune.kernels.errors import DefinitionError
from foretune.kernels.expression import trace
from foretune.kernels.expression.in_torch import evaluate_in_torch
from foretune.kernels.factory import CallSite
from support.expressions import define

pytestmark = pytest.mark.usefixtures("never_torch")

UNARY = ["abs", "erf", "exp", "expm1", "log", "log1p", "rsqrt", "sigmoid", "sqrt", "tanh"]
SPECIALS = torch.tensor([math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0, 1e-45, -1e-45, 3.4e38, -3.4e38, 2.5])
CONFIGS = [foretune.Config("register_copy", 1, 16), foretune.Config("direct", 1)]


def on_cpu(function, config=CONFIGS[0]):
    site = CallSite(define(function), lambda *problem: Choice(config, "explicit"))
    return lambda *tensors: site.call(tensors)


@pytest.fixture(scope="module")
def every_magnitude():
    """A comb through all bit patterns, and every float near the places where a formula changes."""
    comb = torch.arange(-(2**31), 2**31, 8191).to(torch.int32)
    edges = torch.tensor([2.0**-126, 2.0**-24, 0.3465736, 0.5, 0.70710677, 1, 4, 9, 30, 87.33655, 88.72284, 103.972])
    near = torch.cat([edges, -edges]).view(torch.int32)[:, None] + torch.arange(-200, 200, dtype=torch.int32)
    return torch.cat([comb.view(torch.float32), near.view(torch.float32).flatten(), SPECIALS])


@pytest.mark.parametrize("config", CONFIGS, ids=lambda config: config.strategy)
@pytest.mark.parametrize("name", UNARY)
def test_function_is_within_a_few_ulp_over_all_of_float32(name, config, every_magnitude):
    def function(x):
        return getattr(fm, name)(x)

    got, exact = on_cpu(function, config)(every_magnitude), getattr(torch, name)(every_magnitude.double())
    exact = torch.where(exact.float().isinf(), exact.float().double(), exact)
    # Like torch's, sigmoid may be zero where its result is subnormal. The others get two of the smallest steps.
    floor = 2.0**-126 if name == "sigmoid" else 2.0**-148
    torch.testing.assert_close(got.double(), exact, rtol=5e-7, atol=floor, equal_nan=True)
    at_zero = (every_magnitude == 0) & ~exact.isnan()
    assert torch.equal(got[at_zero].signbit(), exact[at_zero].signbit())


def test_every_public_function_is_tested():
    in_the_tests_of_rows = {"amax", "mean", "sum"}
    assert set(fm.__all__) == {*UNARY, *in_the_tests_of_rows, "Value", "clamp", "maximum", "minimum", "where"}


@pytest.mark.parametrize(
    ("ours", "torchs"),
    [
        (lambda a, b, c: fm.maximum(a, b), lambda a, b, c: torch.maximum(a, b)),
        (lambda a, b, c: fm.minimum(a, b), lambda a, b, c: torch.minimum(a, b)),
        (lambda a, b, c: fm.maximum(1, a), lambda a, b, c: torch.maximum(torch.ones_like(a), a)),
        (fm.clamp, torch.clamp),
        (lambda a, b, c: fm.clamp(a, max=c), lambda a, b, c: a.clamp(max=c)),
        (
            lambda a, b, c: fm.where((a < b) | ~(b >= c), a, c),
            lambda a, b, c: a.where((a < b) | ~(b >= c), c),
        ),
        (lambda a, b, c: ((a != b) & (b == c)) * 2, lambda a, b, c: ((a != b) & (b == c)) * 2.0),
        (lambda a, b, c: a**3 / b**-2, lambda a, b, c: a**3 / b**-2),
    ],
)
def test_kernel_and_derived_reference_agree_with_torch_on_special_values(ours, torchs):
    def function(a, b, c):
        return ours(a, b, c)

    tensors = [column.contiguous() for column in torch.cartesian_prod(SPECIALS, SPECIALS, SPECIALS).t()]
    torch.testing.assert_close(on_cpu(function)(*tensors), torchs(*tensors), equal_nan=True)
    torch.testing.assert_close(evaluate_in_torch(trace(ours, 3), *tensors), torchs(*tensors), equal_nan=True)


def test_unknown_function_is_named_with_a_suggestion():
    def typo(x):
        return fm.tahn(x)

    with pytest.raises(DefinitionError, match=r'typo: foretune\.math: unknown function "tahn"; did you mean "tanh"'):
        define(typo)
