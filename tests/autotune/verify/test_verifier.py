import dataclasses
import math

import pytest
import torch

from foretune.autotune.failures import WrongResultError
from foretune.autotune.verify.verifier import Verifier, expect, make_case, random_call
from foretune.kernels.dtypes import DTYPES
from foretune.kernels.expression import functions as fn
from foretune.kernels.ops import Call, get_op
from support.expressions import define

CPU = torch.device("cpu")
SHAPES = {"bias_add_gelu": (300, 16), "silu_and_mul": (3, 500), "sum": (1, 5000, 4), "amax": (7, 1025, 1)}
SHAPES |= {"linear": (9, 256, 40)}


def verifier(name, dtype=torch.float32):
    return Verifier(get_op(name), dtype, SHAPES.get(name, (4096,)), CPU)


def computing(function):
    return lambda tensors, scalars, options, out: out.copy_(function(*tensors, *scalars, *options))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["mish", "selu", "hardswish", *SHAPES])
def test_float32_arithmetic_rounded_once_passes(name, dtype, monkeypatch):
    # With AVX-512, oneDNN's gelu of infinity is NaN, which the check is right to reject.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)

    def run(tensors, scalars, options, out):
        out.copy_(get_op(name).reference(*(x.float() for x in tensors), *scalars, *options))

    checker = verifier(name, dtype)
    checker.check(run)
    checker.check_in_full(run)


def in_tf32(x):
    return (x.view(torch.int32) & -(2**13)).view(torch.float32)


def sum_in_half(x, dim, keepdim):
    total = torch.zeros_like(x[:, 0])
    for part in x.split(256, dim):
        total += part.sum(dim)
    return total


@pytest.mark.parametrize(
    ("name", "dtype", "function"),
    [
        ("relu", torch.float32, lambda x: torch.fmax(x, torch.zeros(()))),
        ("softplus", torch.float32, lambda x, *_: x.exp().log1p()),
        ("elu", torch.float32, lambda x, alpha: torch.where(x > 0, x, x.exp() - 1)),
        ("gelu", torch.float16, get_op("gelu_tanh").reference),
        ("amax", torch.float32, lambda x, dim, _: x.nan_to_num(-math.inf, math.inf).amax(dim)),
        ("amax", torch.float32, lambda x, dim, _: x.amax(dim).clamp(min=0)),
        ("sum", torch.bfloat16, lambda x, dim, _: x[:, :-1].sum(dim)),
        ("sum", torch.float16, sum_in_half),
        ("linear", torch.float32, lambda x, weight, bias: in_tf32(x) @ in_tf32(weight).T + bias),
    ],
    ids=["lost NaN", "overflow", "cancels", "rough", "amax NaN", "amax from 0", "tail", "narrow", "TF32"],
)
def test_subtly_wrong_math_is_rejected(name, dtype, function):
    with pytest.raises(WrongResultError):
        verifier(name, dtype).check(computing(function))


@pytest.mark.parametrize(
    ("slip", "words"),
    [
        (lambda x, out: out[:-1].copy_(x[:-1].relu()), "never written"),
        (lambda x, out: out.as_strided((len(x) + 1,), (1,)).fill_(0), "outside its tensors"),
        (lambda x, out: out.copy_(x.relu_()), "changed its input"),
    ],
)
def test_wrong_writes_are_rejected_even_after_a_good_candidate(slip, words):
    checker, good = verifier("relu"), computing(torch.relu)
    checker.check(good)
    with pytest.raises(WrongResultError, match=words):
        checker.check(lambda tensors, scalars, options, out: slip(tensors[0], out))
    checker.check(good)


@pytest.mark.parametrize("index", [0, 700_001, 999_999])
def test_one_wrong_element_anywhere_in_a_large_output_is_found(index):
    case = make_case(get_op("relu"), torch.bfloat16, (1_000_000,), CPU)
    case.check(computing(torch.relu), offset=1)
    with pytest.raises(WrongResultError, match=f"element {index} of 1000000 is 77"):
        case.check(computing(lambda x: x.relu().index_fill_(0, torch.tensor(index), 77)))


def test_limit_at_infinity_is_as_good_as_torchs_nan():
    expected = expect(get_op("silu"), Call((torch.tensor([-math.inf]),)))[0]
    assert [expected.mismatch(torch.tensor([y])) is None for y in (0.0, math.nan, 1.0)] == [True, True, False]


def test_users_expression_may_cancel_as_float32_does_and_no_more():
    def steep(x):
        return (fn.exp(x * 0.001) - 1) * 1000

    op = define(steep)
    checker = Verifier(op, torch.float32, (4096,), CPU)
    checker.check(computing(op.reference))
    checker.check(computing(lambda x: ((x * 0.001 / math.log(2)).exp2() - 1) * 1000))
    with pytest.raises(WrongResultError):
        checker.check(computing(lambda x: op.reference(x) + 0.01))


def test_a_gpus_long_product_may_err_as_torchs_own_does_there_but_not_lose_a_term(monkeypatch):
    def truncating(x, weight, bias):
        if x.dtype != torch.float16:
            return torch.nn.functional.linear(x, weight, bias)
        total = torch.zeros(len(x), len(weight), dtype=torch.float64)
        for left, right in zip(x.double().split(8, 1), weight.double().split(8, 1), strict=True):
            total = (torch.addmm(total, left, right.T).view(torch.int64) >> 29 << 29).view(torch.float64)
        return (total + bias).half()

    op = dataclasses.replace(get_op("linear"), reference=truncating)
    call = random_call(op, torch.float16, (64, 16384, 64), CPU)
    x, weight, bias = call.tensors
    assert expect(op, call)[0].mismatch(truncating(x, weight, bias))
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    on_a_gpu = expect(op, call)[0]
    assert on_a_gpu.mismatch(truncating(x, weight, bias)) is None
    assert on_a_gpu.mismatch(truncating(x[:, 1:], weight[:, 1:], bias))


def test_inputs_have_the_examples_shapes():
    call = random_call(get_op("bias_add"), torch.float16, (100_001, 16), CPU)
    assert [(x.shape, x.dtype) for x in call.tensors] == [
        ((100_001, 16), torch.float16),
        ((16,), torch.float16),
    ]
    assert float(call.tensors[0][-1000:].float().std()) == pytest.approx(1, abs=0.05)
